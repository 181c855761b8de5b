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
from torch import Tensor
from torch.autograd import forward_ad

from . import scope
from .scope import KEY, KEY_NAME, current, switch

F = TypeVar("F", bound=Callable[..., Any])
Kernel: TypeAlias = Callable[..., Any]

_ORDINARY_KEYS = "CPU", "AutogradCPU", "AutogradOther", "ADInplaceOrView", "BackendSelect", KEY_NAME
_UNUSUAL = ~functools.reduce(
    int.__or__, [torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr() for name in _ORDINARY_KEYS]
)
_ALWAYS_ON = "AutogradCPU", "CPU"  # the first key that a CPU's tensor has, without and with `inference_mode`
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks

_FALLBACK = torch.library.Library("_", "IMPL")
_FALLBACK.fallback(torch.library.fallthrough_kernel, KEY_NAME)
_IN_SCOPE = torch.library.Library("aten", "IMPL")
_kernel_makers: dict[Any, Callable[..., Kernel]] = {}
_everywhere: torch.library.Library | None = None
_changing = threading.Lock()


def _why_unusual(x: Tensor) -> str:
    if not x.is_cpu:
        return f"it is on {x.device.type}, not the CPU"
    return "it is being traced, counted or transformed, or a tensor is no plain one"


def _kernel(replacement: Kernel, is_convolution: bool, original: Kernel, function: Kernel | None = None) -> Kernel:
    """What the dispatcher calls. `original(keys, *args)` goes on to the kernel that it would have called otherwise.

    `function` is PyTorch's own binding of the operator. With the key off it does the same, in half the time.
    """

    @scope.hidden_from_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        if (mark := current.mark) is False:
            return original(keys, *args)
        if keys.raw_repr() & _UNUSUAL:
            if mark:
                mark.reason = _why_unusual(args[0])
            moved, result = mark.moved if mark else 0, original(keys, *args)
            if is_convolution and torch._C._are_functorch_transforms_active():
                # A transform calls the operator again, on plain tensors. Its backward pass can do the same.
                if mark and mark.moved > moved:
                    mark.reason = None
                for tensor in result if isinstance(result, tuple) else [result]:
                    if tensor is not None:
                        scope.extend_to_backward(tensor)
            return result
        if forward_ad._current_level >= 0:
            result = "forward-mode differentiation is on"
        elif torch.is_autocast_enabled("cpu"):
            result = "autocast is on"
        elif not (is_convolution or (mark and mark.is_known) or _saving_hooks(False) is None):
            # A checkpoint may run this again outside the scope, and only a convolution saves what PyTorch's does.
            result = "it is within a checkpoint, and outside a module of torch.nn"
        else:
            try:
                result = replacement(*args)
            except (TypeError, ValueError) as error:
                result = str(error)
        if type(result) is not str:
            if mark:
                mark.moved += 1
            return result
        if mark:
            mark.reason = result
        if function is None:
            return original(keys, *args)
        try:
            switch(KEY, False)
            return function(*args)
        finally:
            switch(KEY, True)

    return kernel


def replaces(*names: str) -> Callable[[F], F]:
    """Decorates the replacement for ATen's operators with these names, such as "avg_pool2d" or "lstm.input".

    Trailing arguments that have their default values are not passed, so the replacement needs the same defaults.
    """

    def register(replacement: F) -> F:
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _kernel_makers[op] = functools.partial(_kernel, replacement, name.startswith("convolution"))
            redispatch = op._handle.redispatch_boxed
            function = getattr(torch._C._VariableFunctions, packet, None) or getattr(torch._C._nn, packet, None)
            kernel = _kernel_makers[op](lambda keys, *args, on=redispatch: on(keys.remove(KEY), *args), function)
            _IN_SCOPE.impl(op, kernel, KEY_NAME, with_keyset=True)
        return replacement

    return register


def _forget_resolved_kernels() -> None:
    """The dispatcher in Python, which the compiler uses, keeps the kernel that it has found for each key."""
    for op in _kernel_makers:
        op._dispatch_cache.clear()


def enable() -> None:
    """From now on, all code in all threads uses our kernels where they are faster. Call it while no model runs."""
    global _everywhere
    with _changing, warnings.catch_warnings(action="ignore"):  # PyTorch warns of a kernel that is overridden
        if _everywhere is None:
            originals = {(op, key): torch.library.get_kernel(op, key) for op in _kernel_makers for key in _ALWAYS_ON}
            _everywhere = torch.library.Library("aten", "IMPL")
            for (op, key), original in originals.items():
                _everywhere.impl(op, _kernel_makers[op](original.call_boxed), key, with_keyset=True)
            _forget_resolved_kernels()


def disable() -> None:
    """Undo `enable`. Accelerated models stay so."""
    global _everywhere
    with _changing:
        if _everywhere is not None:
            _everywhere._destroy()
            _everywhere = None
            _forget_resolved_kernels()
