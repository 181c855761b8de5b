"""The numbers that a graph's symbolic sizes stand for in one call, and so the layouts of its fake tensors."""

import functools
import types
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_symbols
from torch.utils._sympy.printers import PythonPrinter

from hotloop.kernels.graph.ir import Value

from ..attention import operator as attention
from ..precision import DTYPES

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_ATTENTIONS = attention.op, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = [getattr(torch.ops.aten, name).default for name in ("addmm", "baddbmm", "bmm", "convolution", "mm")]


def has_layout(traced: Any) -> bool:
    """Whether an input is a strided tensor. An empty vector may be a token that orders effects, and comes as None."""
    if not isinstance(traced, Tensor) or traced.layout is not torch.strided:
        return False
    return not (traced.ndim == 1 and type(traced.shape[0]) is int and traced.shape[0] == 0)


def _symbols(traced: Any) -> set[Any]:
    return {*free_symbols(traced)} if has_layout(traced) or isinstance(traced, SYMBOLIC) else set()


def cache_lengths(graph: fx.Graph) -> frozenset[Any]:
    """The symbols on which no size of a product depends, if the length of attention's keys is among them.

    They grow with each token that a model generates, and a plan for each would take longer than the step itself. So a
    program leaves them open, as it does the sizes that depend on data.
    """
    products = [node for target in _PRODUCTS for node in graph.find_nodes(op="call_function", target=target)]
    calls = [node for target in _ATTENTIONS for node in graph.find_nodes(op="call_function", target=target)]
    lengths = {symbol for node in calls if products for symbol in _symbols(node.args[1].meta["val"].shape[2])}
    given = {symbol for node in graph.find_nodes(op="placeholder") for symbol in _symbols(node.meta.get("val"))}
    others = given.difference(*[_symbols(node.meta["val"]) for node in products])
    return frozenset(others if others & lengths else ())


def is_open(traced: Any, symbols: Collection[Any]) -> bool:
    """Whether a fake value depends on any of these symbols."""
    return bool(symbols) and not _symbols(traced).isdisjoint(symbols)


@functools.lru_cache(maxsize=4096)
def _compiled(expression: Any) -> types.CodeType:
    """A symbolic expression as Python's code, as in Dynamo's guards. That runs far quicker than SymPy substitutes."""
    return compile(PythonPrinter().doprint(expression), "<a size>", "eval")


class Sizes:
    def __init__(self, traced: Sequence[Any], given: Sequence[Any], unknown: Collection[Any]) -> None:
        """`traced` has the fake value of each input, and `given` the real one. The symbols `unknown` get no value."""
        pairs = [*zip(traced, given, strict=True)]
        tensors = [(fake, real) for fake, real in pairs if has_layout(fake)]
        pairs += [pair for fake, real in tensors for pair in zip(fake.shape, real.shape, strict=True)]
        numbers = [(fake, real) for fake, real in pairs if isinstance(fake, SYMBOLIC) and not is_open(fake, unknown)]
        self._known = {fake.node.expr: real for fake, real in numbers}
        self._symbols = {str(symbol.name): real for symbol, real in self._known.items() if symbol.is_Symbol}

    def number(self, traced: Any) -> Any:
        """The value of a symbolic or a plain number; or None if it depends on what a tensor holds."""
        if not isinstance(traced, SYMBOLIC):
            return traced
        if (written := traced.node._expr) not in self._known:  # `expr`, which applies what is known since, is slow
            kind = int if isinstance(traced, torch.SymInt) else float if isinstance(traced, torch.SymFloat) else bool
            value = self._known.get(expression := traced.node.expr)
            if value is None and all(symbol.name in self._symbols for symbol in expression.free_symbols):
                value = eval(_compiled(expression), {**SYMPY_INTERP}, self._symbols)
            self._known[written] = None if value is None else kind(value)
        return self._known[written]

    def numbers(self, traced: Sequence[Any]) -> tuple[int, ...] | None:
        values = tuple([entry if type(entry) is int else self.number(entry) for entry in traced])
        return None if None in values else values

    def value(self, traced: Any) -> Value:
        """A new value with a fake tensor's layout. It has no dtype unless our kernels can read it."""
        if isinstance(traced, Tensor) and traced.layout is torch.strided and traced.device.type == "cpu":
            dtype, shape, strides = (
                DTYPES.get(traced.dtype),
                self.numbers(traced.shape),
                self.numbers(traced.stride()),
            )
            if not (dtype is None or shape is None or strides is None or 0 in shape or traced.is_neg()):
                return Value(shape, dtype, tuple([stride * dtype.itemsize for stride in strides]))
        return Value((), None)

    def fills_its_memory(self, traced: Tensor) -> bool:
        """Whether a fake tensor starts where its memory does, and has no gaps."""
        value = self.value(traced)
        return value.dtype is not None and value.is_dense and self.number(traced.storage_offset()) == 0
