"""Which code runs on our kernels: the calls of marked modules, and the inside of `enabled`.

PyTorch's dispatcher has a spare key, which a thread can switch on for itself. `takeover` registers our kernels under
it, and all other operators fall through it. So code outside the scope never enters Python on our account.

Matrix products move only in 16 bits, and the dispatcher does not look at dtypes. So they have a second key, which a
marked module switches on only where it computes in 16 bits, and the products of a float32 model stay out of Python.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .precision import HALVES, HAS_AMX, HAS_INSTRUCTIONS, is_autocasting

F = TypeVar("F", bound=Callable[..., Any])

KEY_NAME = "TESTING_ONLY_GenericMode"  # above autograd, autocast and `torch.func`, and used by nothing in PyTorch
KEY: Any = torch._C._parse_dispatch_key(KEY_NAME)
PRODUCTS_KEY_NAME = "TESTING_ONLY_GenericWrapper"  # the next below
PRODUCTS_KEY: Any = torch._C._parse_dispatch_key(PRODUCTS_KEY_NAME)
# The attribute of a module that holds its `Mark`, or False if it is excluded. Pickles have this name in them.
MARK = "hotloop_mark"
SLOWER = "PyTorch's kernel is as fast for this shape and mode"
_LASTING_REASONS = frozenset([SLOWER, HAS_AMX, HAS_INSTRUCTIONS])  # which hold for each call with the same input

# The classes of `torch.nn` that call an operator which can move, and always in the same way for the same input.
MOVABLE_CLASSES = (
    nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.HuberLoss,
    nn.modules.pooling._MaxPoolNd, nn.modules.pooling._AvgPoolNd, nn.modules.pooling._LPPoolNd, nn.MultiheadAttention,
    nn.Linear,
)  # fmt: skip
_STOCK = {kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)} - {nn.Module}
_MOVABLE = frozenset(kind for kind in _STOCK if issubclass(kind, MOVABLE_CLASSES))
_PRODUCT_CLASSES = frozenset([nn.Linear, nn.Bilinear, nn.TransformerEncoderLayer])  # watched only in 16 bits
IMMOVABLE_CLASSES = frozenset(_STOCK - _MOVABLE - _PRODUCT_CLASSES)  # they have nothing to move, and are not watched

_ENTRANCE = "_compiled_call_impl"
_wants_grad, _is_tracing = torch.is_grad_enabled, torch._C._is_tracing
_is_on = torch._C._dispatch_tls_is_dispatch_key_included
switch = torch._C._dispatch_tls_set_dispatch_key_included


class Mark:
    """What an accelerated module carries. It tells what became of the operators that its last call ran itself."""

    __slots__ = "called", "declined_input", "has_no_exclusions", "moved", "reason"
    changes = 0  # how often the marks of any model have changed

    def __init__(self) -> None:
        self.called, self.moved = False, 0
        self.reason: str | None = None  # why an operator ran on PyTorch's kernel, if one did
        self.declined_input: tuple[Any, ...] | None = None  # of a movable class: an input for which nothing moves
        self.has_no_exclusions = -1, False  # the count of changes when that was last looked up, and the answer

    def __deepcopy__(self, memo: Any) -> "Mark":
        return Mark()


# What a module's call is under: its mark; False if it is excluded; or None if it has not been accelerated.
Marking: TypeAlias = Mark | Literal[False] | None


class _Current(threading.local):
    mark: Marking = None  # that of the innermost module; False also while PyTorch stands in for us
    enabled = 0  # how many `enabled` blocks are open. Those of asynchronous tasks may end in any order.


current = _Current()


def hidden_from_dynamo(function: F, calls_too: bool = True) -> F:
    """Keeps `torch.compile` from taking a function for the user's, when it runs between two compiled graphs."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if calls_too else actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@contextlib.contextmanager
def _block(mark: Marking, opened: int) -> Iterator[None]:
    outer, took_products = current.mark, _is_on(PRODUCTS_KEY)
    try:
        current.mark, current.enabled = mark, current.enabled + opened
        switch(KEY, mark is not False)
        switch(PRODUCTS_KEY, mark is not False)
        yield
    finally:
        current.mark, current.enabled = outer, current.enabled - opened
        switch(KEY, current.enabled > 0 if outer is None else bool(outer))
        switch(PRODUCTS_KEY, current.enabled > 0 if outer is None else took_products)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Within a `with`, or in a decorated function, all code of this thread uses our kernels where they are faster."""
    with contextlib.nullcontext() if is_dynamo_compiling() else _block(current.mark or None, 1):
        yield


def on_pytorch() -> contextlib.AbstractContextManager[None]:
    """Within a `with`, nothing is taken over."""
    return contextlib.nullcontext() if is_dynamo_compiling() else _block(False, 0)


@hidden_from_dynamo
def _switch_on(key: Any, gradients: Any) -> None:
    switch(key, True)  # autograd's engine puts the thread's keys back after each node


def extend_to_backward(result: Tensor, key: Any) -> None:
    """Let the node of PyTorch's that made this tensor use our kernels too, in a backward pass outside the scope."""
    if (node := result.grad_fn) is not None:
        node.register_prehook(functools.partial(_switch_on, key))


@hidden_from_dynamo
def _has_no_exclusions(module: nn.Module, mark: Mark) -> bool:
    """Whether no part of a module is left out. A compiled graph does not know its modules, so it moves only if so."""
    if mark.has_no_exclusions[0] != Mark.changes:
        mark.has_no_exclusions = Mark.changes, all(vars(part).get(MARK) for part in module.modules())
    return mark.has_no_exclusions[1]


def _computes_in_halves(module: Any, args: tuple[Any, ...] = ()) -> bool:
    """Whether autocast is on or a module's real input has 16 bits, on the CPU. Without one, a parameter stands in."""
    if is_autocasting():
        return True
    if args and type(x := args[0]) is Tensor and (dtype := x.dtype).is_floating_point:
        return dtype in HALVES and x.is_cpu
    while module is not None:
        for parameter in module._parameters.values():
            if parameter is not None:
                return parameter.dtype in HALVES and parameter.is_cpu
        module = next(iter(module._modules.values()), None)
    return False


def _input_key(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All that decides whether the call of a movable class moves; or None if it has no plain input."""
    if not args or type(x := args[0]) is not Tensor or x.is_nested or _is_tracing():
        return None
    key = x.shape, x.is_contiguous(), x.dtype, x.requires_grad, module.training, _wants_grad(), is_autocasting()
    if type(module) is not nn.MultiheadAttention:
        return key
    has_plain_keys = len(args) > 1 and type(args[1]) is Tensor and not args[1].is_nested
    return (*key, args[1].shape) if has_plain_keys else None


def _call_under(mark: Marking, on: bool, products_too: bool, call: Callable[..., Any], args: Any, options: Any) -> Any:
    """Makes a call with the key on or off. The products' key follows it if `products_too`, or else stays as it is."""
    outer, was_on = current.mark, _is_on(KEY)
    switches_products = products_too and on is not _is_on(PRODUCTS_KEY)
    try:
        current.mark = mark
        if on is not was_on:
            switch(KEY, on)
        if switches_products:
            switch(PRODUCTS_KEY, on)
        return call(*args, **options)
    finally:
        current.mark = outer
        switch(KEY, was_on)
        if switches_products:
            switch(PRODUCTS_KEY, not on)


def _call(module: Any, /, *args: Any, **options: Any) -> Any:
    """Calls a module as PyTorch would, with the key switched on if the module is marked, and otherwise off."""
    if not (mark := module.__dict__.get(MARK)):
        return _call_under(mark, mark is None and current.enabled > 0, True, module._call_impl, args, options)
    in_halves = _computes_in_halves(module, args)
    if is_movable := type(module) in _MOVABLE:
        if mark.declined_input and mark.declined_input == _input_key(module, args):
            return _call_under(mark, False, in_halves, module._call_impl, args, options)
        on = True
    else:
        on = eval_frame.get_eval_frame_callback() is None or _has_no_exclusions(module, mark)
    if on:
        mark.called, mark.moved, mark.reason = True, 0, None
    result = _call_under(mark, on, in_halves or not on, module._call_impl, args, options)
    if on and is_movable:
        # Handing an operator back takes longer than a small kernel, so the next such call is not taken over at all.
        mark.declined_input = _input_key(module, args) if mark.reason in _LASTING_REASONS and not mark.moved else None
    return result


@hidden_from_dynamo
def _with_backward(results: Any, products_too: bool) -> Any:
    for result in tree_leaves(results):
        if isinstance(result, Tensor) and result.grad_fn and result.grad_fn.name() == "CompiledFunctionBackward":
            for key in (KEY, PRODUCTS_KEY)[: 1 + products_too]:
                extend_to_backward(result, key)
    return results


def _call_compiled(module: Any, compiled: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Calls a marked module's compiled form, whose graphs call PyTorch's operators for what they do not fuse."""
    if not ((mark := module.__dict__[MARK]) and _has_no_exclusions(module, mark)):
        return _call_under(False, False, True, compiled, args, options)
    mark.called, mark.moved, mark.reason = True, 0, None
    in_halves = _computes_in_halves(module, args)
    return _with_backward(_call_under(mark, True, in_halves, compiled, args, options), in_halves)


class _Entrance:
    """Stands in `nn.Module._compiled_call_impl`, which a module calls in place of its usual call unless it is None.

    A hook would do as well, but scripting, fusing and the fast paths of PyTorch's transformers all look at hooks. And
    a function that was bound to the module would still call the original from a shallow copy.
    """

    def __get__(self, module: Any, kind: Any = None) -> Callable[..., Any] | None:
        if module is None:
            return None
        attributes = module.__dict__
        if (compiled := attributes.get(_ENTRANCE)) is not None:  # by `Module.compile`
            is_marked = MARK in attributes and not is_dynamo_compiling()
            return functools.partial(_call_compiled, module, compiled) if is_marked else compiled
        if kind in IMMOVABLE_CLASSES or is_dynamo_compiling():
            return None
        if kind in _PRODUCT_CLASSES and not _computes_in_halves(module):
            if (mark := attributes.get(MARK)) and mark.called:  # it was watched in its last call
                attributes[MARK] = Mark()
            return None
        if kind.__name__ == "OptimizedModule" and MARK in module._orig_mod.__dict__:  # from `torch.compile`
            return functools.partial(_call_compiled, module._orig_mod, module._call_impl)
        if MARK in attributes or not (current.mark is None or isinstance(module, GraphModule)):
            return types.MethodType(_call, module)
        return None

    def __set__(self, module: Any, compiled: Callable[..., Any] | None) -> None:
        module.__dict__[_ENTRANCE] = compiled


for _function in is_autocasting, _computes_in_halves, _input_key, _call_under, _call, _call_compiled, _Entrance.__get__:
    hidden_from_dynamo(_function, calls_too=False)


def watch_modules() -> None:
    """From now on, a module's mark is heeded when the module is called."""
    Mark.changes += 1
    if not isinstance(vars(nn.Module)[_ENTRANCE], _Entrance):
        setattr(nn.Module, _ENTRANCE, _Entrance())
