"""Taking over operators of PyTorch's in its dispatcher, below all of a model's Python.

A *replacement* has the arguments of an ATen operator. It is given only ordinary tensors on the CPU, and returns the
operator's result, or as a string the reason why PyTorch's kernel should run. It may also decline by raising TypeError
or ValueError, as our operations do, before it has changed anything.

Autocast lies below our keys. Where it has a rule for an operator, it casts the tensors and calls the operator again, so
a replacement gets the tensors that PyTorch's kernel would, from the same cache of cast weights.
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
from .precision import HALVES
from .scope import KEY, KEY_NAME, PRODUCTS_KEY, PRODUCTS_KEY_NAME, Mark, current, switch

F = TypeVar("F", bound=Callable[..., Any])
Kernel: TypeAlias = Callable[..., Any]


def _bits(*names: str) -> int:
    keys = [torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr() for name in names]
    return functools.reduce(int.__or__, keys)


_UNUSUAL = ~_bits(
    "CPU", "AutogradCPU", "AutogradOther", "ADInplaceOrView", "BackendSelect", KEY_NAME, PRODUCTS_KEY_NAME
)
_AUTOCAST = _bits("AutocastCPU")
_WATCHED = "it is being traced, counted or transformed, or a tensor is no plain one"
_CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default
_BACKEND_SELECT: Any = torch._C._parse_dispatch_key("BackendSelect")
_saving_hooks, _is_tracing = torch._C._autograd._top_saved_tensors_default_hooks, torch._C._is_tracing

_FALLBACK = torch.library.Library("_", "IMPL")
_FALLBACK.fallback(torch.library.fallthrough_kernel, KEY_NAME)
_FALLBACK.fallback(torch.library.fallthrough_kernel, PRODUCTS_KEY_NAME)
_IN_SCOPE = torch.library.Library("aten", "IMPL")
_replacements: dict[Any, Kernel] = {}  # by ATen's operator
_products: set[Any] = set()  # those of the operators that move only in 16 bits
_everywhere: torch.library.Library | None = None
_changing = threading.Lock()


def _pass_on(key: Any, is_multilinear: bool, original: Kernel, keys: Any, args: tuple[Any, ...], options: Named) -> Any:
    """Leave a call with unusual tensors to PyTorch. A transform of `torch.func` calls again, with plain ones."""
    mark, x = current.mark or Mark(), args[0]
    mark.reason = _WATCHED if x.is_cpu else f"it is on {x.device.type}, not the CPU"
    moved, result = mark.moved, original(keys, *args, **options)
    if is_multilinear and torch._C._are_functorch_transforms_active():
        if mark.moved > moved:
            mark.reason = None
        for tensor in result if isinstance(result, tuple) else [result]:
            if tensor is not None:
                scope.extend_to_backward(tensor, key)
    return result


def _attempt(replacement: Kernel, is_multilinear: bool, args: tuple[Any, ...], options: Named) -> Any:
    """The result for ordinary tensors, or the reason why PyTorch's kernel should run."""
    if _is_tracing():
        return _WATCHED
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if not (is_multilinear or _saving_hooks(False) is None):
        # A checkpoint may run this again on PyTorch's kernel, and only the multilinear operators save the same tensors.
        return "a checkpoint or another hook handles its saved tensors"
    try:
        return replacement(*args, **options)
    except (TypeError, ValueError) as error:
        return str(error)


def _kernel(op: Any, replacement: Kernel, original: Kernel, function: Kernel | None = None) -> Kernel:
    """What the dispatcher calls. `original(keys, *args)` goes on to the kernel that it would have called otherwise.

    `function` is PyTorch's own binding of the operator. With the key off it does the same, in half the time.
    """
    is_product = op in _products
    key = PRODUCTS_KEY if is_product else KEY
    is_multilinear = is_product or op in _CONVOLUTIONS  # so its gradients are operators that we replace too

    @scope.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        may_move = not is_product or args[0].dtype in HALVES
        if (mark := current.mark) is False:
            return original(keys, *args, **options)
        if unusual := keys.raw_repr() & _UNUSUAL:
            if may_move and unusual != _AUTOCAST:
                return _pass_on(key, is_multilinear, original, keys, args, options)
            return original(keys, *args, **options)
        if may_move:
            result = None
            try:
                if type(result := _attempt(replacement, is_multilinear, args, options)) is not str:
                    return result
            finally:  # a checkpoint ends its second run by an exception, as soon as the last tensor is saved
                if mark and type(result) is not str:
                    mark.moved += 1
            if mark:
                mark.reason = result
        if function is None:
            return original(keys, *args, **options)
        try:
            switch(key, False)
            return function(*args, **options)
        finally:
            switch(key, True)

    return kernel


def _below(op: Any, key: Any) -> Kernel:
    """A function that goes on to an operator's next kernel after the one for this key."""
    redispatch = op._handle.redispatch_boxed
    return lambda keys, *args, **options: redispatch(keys.remove(key), *args, **options)


def replaces(*names: str, is_product: bool = False) -> Callable[[F], F]:
    """Decorates the replacement for ATen's operators with these names, such as "avg_pool2d" or "lstm.input".

    Trailing arguments that have their default values are not passed, so the replacement needs the same defaults.
    That for a matrix product is given only calls in 16 bits.
    """
    key, key_name = (PRODUCTS_KEY, PRODUCTS_KEY_NAME) if is_product else (KEY, KEY_NAME)

    def register(replacement: F) -> F:
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            function = getattr(torch._C._VariableFunctions, packet, None) or getattr(torch._C._nn, packet, None)
            if is_product:
                _products.add(op)
            _IN_SCOPE.impl(op, _kernel(op, replacement, _below(op, key), function), key_name, with_keyset=True)
            _replacements[op] = replacement
        return replacement

    return register


def _forget_resolved_kernels() -> None:
    """The dispatcher in Python, which the compiler uses, keeps the kernel that it has found for each key."""
    for op in _replacements:
        op._dispatch_cache.clear()


def _kernels_for_all_threads(op: Any) -> dict[str, Kernel]:
    """By dispatch key: one kernel above autograd, and one for calls that pass autograd by, as in `inference_mode`.

    A product needs only the second, since PyTorch's own gradients of it are products.
    """
    replacement, kernels = _replacements[op], {}
    if op not in _products:
        kernels["AutogradCPU"] = _kernel(op, replacement, torch.library.get_kernel(op, "AutogradCPU").call_boxed)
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
