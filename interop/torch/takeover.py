"""Taking over operators of PyTorch's in its dispatcher, below all of a model's Python.

A *replacement* has the arguments of an ATen operator. It is given only ordinary tensors on the CPU, and returns the
operator's result, or as a string the reason why PyTorch's kernel should run. It may also decline by raising TypeError
or ValueError, as our operations do, before it has changed anything.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch.autograd import forward_ad

from hotloop.kernels.ops.records import Named

from . import scope
from .scope import KEY, KEY_NAME, Mark, current, switch

F = TypeVar("F", bound=Callable[..., Any])
Kernel: TypeAlias = Callable[..., Any]

_ORDINARY_KEYS = "CPU", "AutogradCPU", "AutogradOther", "ADInplaceOrView", "BackendSelect", KEY_NAME
_UNUSUAL = ~functools.reduce(
    int.__or__, [torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr() for name in _ORDINARY_KEYS]
)
_WATCHED = "it is being traced, counted or transformed, or a tensor is no plain one"
_CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default
_BACKEND_SELECT: Any = torch._C._parse_dispatch_key("BackendSelect")
_saving_hooks, _is_tracing = torch._C._autograd._top_saved_tensors_default_hooks, torch._C._is_tracing

_FALLBACK = torch.library.Library("_", "IMPL")
_FALLBACK.fallback(torch.library.fallthrough_kernel, KEY_NAME)
_IN_SCOPE = torch.library.Library("aten", "IMPL")
_replacements: dict[Any, Kernel] = {}  # by ATen's operator
_everywhere: torch.library.Library | None = None
_changing = threading.Lock()


def _pass_on(is_convolution: bool, original: Kernel, keys: Any, args: tuple[Any, ...], options: Named) -> Any:
    """Leave a call with unusual tensors to PyTorch. A transform of `torch.func` calls again, with plain ones."""
    mark, x = current.mark or Mark(), args[0]
    mark.reason = _WATCHED if x.is_cpu else f"it is on {x.device.type}, not the CPU"
    moved, result = mark.moved, original(keys, *args, **options)
    if is_convolution and torch._C._are_functorch_transforms_active():
        if mark.moved > moved:
            mark.reason = None
        for tensor in result if isinstance(result, tuple) else [result]:
            if tensor is not None:
                scope.extend_to_backward(tensor)
    return result


def _attempt(replacement: Kernel, is_convolution: bool, args: tuple[Any, ...], options: Named) -> Any:
    """The result for ordinary tensors, or the reason why PyTorch's kernel should run."""
    if _is_tracing():
        return _WATCHED
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if not (is_convolution or _saving_hooks(False) is None):
        # A checkpoint may run this again on PyTorch's kernel, and only a convolution saves the same tensors as that.
        return "a checkpoint or another hook handles its saved tensors"
    try:
        return replacement(*args, **options)
    except (TypeError, ValueError) as error:
        return str(error)


def _kernel(op: Any, replacement: Kernel, original: Kernel, function: Kernel | None = None) -> Kernel:
    """What the dispatcher calls. `original(keys, *args)` goes on to the kernel that it would have called otherwise.

    `function` is PyTorch's own binding of the operator. With the key off it does the same, in half the time.
    """
    is_convolution = op in _CONVOLUTIONS

    @scope.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if (mark := current.mark) is False:
            return original(keys, *args, **options)
        if keys.raw_repr() & _UNUSUAL:
            return _pass_on(is_convolution, original, keys, args, options)
        if type(result := _attempt(replacement, is_convolution, args, options)) is not str:
            if mark:
                mark.moved += 1
            return result
        if mark:
            mark.reason = result
        if function is None:
            return original(keys, *args, **options)
        try:
            switch(KEY, False)
            return function(*args, **options)
        finally:
            switch(KEY, True)

    return kernel


def _below(op: Any, key: Any) -> Kernel:
    """A function that goes on to an operator's next kernel after the one for this key."""
    redispatch = op._handle.redispatch_boxed
    return lambda keys, *args, **options: redispatch(keys.remove(key), *args, **options)


def replaces(*names: str) -> Callable[[F], F]:
    """Decorates the replacement for ATen's operators with these names, such as "avg_pool2d" or "lstm.input".

    Trailing arguments that have their default values are not passed, so the replacement needs the same defaults.
    """

    def register(replacement: F) -> F:
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            function = getattr(torch._C._VariableFunctions, packet, None) or getattr(torch._C._nn, packet, None)
            _IN_SCOPE.impl(op, _kernel(op, replacement, _below(op, KEY), function), KEY_NAME, with_keyset=True)
            _replacements[op] = replacement
        return replacement

    return register


def _forget_resolved_kernels() -> None:
    """The dispatcher in Python, which the compiler uses, keeps the kernel that it has found for each key."""
    for op in _replacements:
        op._dispatch_cache.clear()


def _kernels_for_all_threads(op: Any) -> dict[str, Kernel]:
    """By dispatch key: one kernel above autograd, and one for calls that pass autograd by, as in `inference_mode`."""
    replacement = _replacements[op]
    kernels = {"AutogradCPU": _kernel(op, replacement, torch.library.get_kernel(op, "AutogradCPU").call_boxed)}
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        # With a kernel for the CPU, export and the compiler would no longer take such an operator apart.
        key, original = "BackendSelect", _below(op, _BACKEND_SELECT)
    else:
        key, original = "CPU", torch.library.get_kernel(op, "CPU").call_boxed
    return kernels | {key: _kernel(op, torch.no_grad()(replacement), original)}


def enable() -> None:
    """From now on, all code in all threads uses our kernels where they are faster. Call it while no model runs."""
    global _everywhere
    with _changing, warnings.catch_warnings(action="ignore"):  # PyTorch warns of a kernel that is overridden
        if _everywhere is None:
            _everywhere = torch.library.Library("aten", "IMPL")
            for op in _replacements:
                for key, kernel in _kernels_for_all_threads(op).items():
                    _everywhere.impl(op, kernel, key, with_keyset=True)
            _forget_resolved_kernels()


def disable() -> None:
    """Undo `enable`. Accelerated models stay so."""
    global _everywhere
    with _changing:
        if _everywhere is not None:
            _everywhere._destroy()
            _everywhere = None
            _forget_resolved_kernels()
