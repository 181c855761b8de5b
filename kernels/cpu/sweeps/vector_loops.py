"""Loops, loads, stores and running totals on the sweeps' vectors, written with LLVM's builder."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from hotloop.kernels.cpu.jit.conversions import emit_load_scalar, emit_rounded
from hotloop.kernels.cpu.jit.memory import I64
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.simd.vector import (
    VectorType,
    emit_first_lanes,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store_stored,
)
from hotloop.kernels.cpu.tuning import LINE_BYTES
from hotloop.kernels.formulas.rows import STARTS

# The formulas work on two registers at once, unless one is a whole cache line. That hides the latency of their steps.
REGISTERS = min(LINE_BYTES // VECTOR_BYTES, 2)
WIDE_BYTES = REGISTERS * VECTOR_BYTES
F64 = ir.DoubleType()
Count: TypeAlias = ir.Value | None  # of the lanes that hold elements, unless all do


def filled(kind: ir.Type, number: float) -> ir.Constant:
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def combine(kind: str, builder: ir.IRBuilder, total: ir.Value, term: ir.Value) -> ir.Value:
    if kind == "max":
        return builder.select(builder.fcmp_ordered(">", term, total), term, total)
    return builder.fadd(total, term)


class VectorLoops:
    """Emits code for vectors of `REGISTERS` registers. It knows nothing of row programs."""

    def __init__(self, builder: Any, dtype: Any) -> None:
        self.builder, self.vector = builder, VectorType(dtype, REGISTERS)
        self.lanes = self.vector.lanes

    def at(self, pointer: ir.Value, index: ir.Value, step: ir.Value | None = None) -> ir.Value:
        return self.builder.gep(pointer, [index if step is None else self.builder.mul(index, step)])

    def word(self, table: ir.Value, index: int) -> ir.Value:
        return self.builder.load(self.at(table, I64(index)))

    # Control flow.

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    @contextlib.contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: ir.Value | None = None) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, step or I64(1)) as (index, _):
            yield index

    @contextlib.contextmanager
    def pieces(self, count: ir.Value, size: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """A loop over the start and the stop of each piece of a range."""
        with self.loop(I64(0), count, size) as start:
            yield start, self.least(self.builder.add(start, size), count)

    def whole(self, count: ir.Value) -> ir.Value:
        """How many of so many elements lie in whole vectors."""
        return self.builder.and_(count, I64(-self.lanes))

    def remainder(self, count: ir.Value, body: Callable[[ir.Value, Count], None]) -> None:
        """Emits the body for a last vector that is not whole, if there is one."""
        rest = self.builder.and_(count, I64(self.lanes - 1))
        with self.builder.if_then(cgutils.is_true(self.builder, rest)):
            body(self.whole(count), rest)

    def vectors(self, count: ir.Value, body: Callable[[ir.Value, Count], None]) -> None:
        with self.loop(I64(0), self.whole(count), I64(self.lanes)) as j:
            body(j, None)
        self.remainder(count, body)

    # Values.

    def cast(self, value: ir.Value, kind: ir.Type) -> ir.Value:
        """Reals in another precision. The builder leaves out a cast to the same type."""
        return (self.builder.fpext if getattr(kind, "element", kind) == F64 else self.builder.fptrunc)(value, kind)

    def splat(self, value: ir.Value) -> ir.Value:
        return emit_splat(self.builder, self.cast(value, self.vector.llvm.element), self.lanes)

    def mask(self, count: Count) -> ir.Value | None:
        return None if count is None else emit_first_lanes(self.builder, self.vector, count)

    def words(self, value: ir.Value) -> ir.Value:
        return emit_splat(self.builder, self.builder.trunc(value, ir.IntType(self.vector.dtype.bitwidth)), self.lanes)

    def load(self, pointer: ir.Value, count: Count = None) -> ir.Value:
        return emit_load(self.builder, self.vector, pointer, self.mask(count))

    def load_splat(self, pointer: ir.Value) -> ir.Value:
        return self.splat(emit_load_scalar(self.builder, pointer))

    def store(self, pointer: ir.Value, value: ir.Value, count: Count = None) -> None:
        """A part of a vector is stored as a half, a quarter and so on, since masked stores are slow on some CPUs."""
        builder, size = self.builder, self.lanes
        value = emit_rounded(builder, value, pointer)
        if count is None:
            emit_store_stored(builder, pointer, value)
        while count is not None and (size := size // 2):
            low, high = (emit_shuffle(builder, value, value, [*range(first, first + size)]) for first in (0, size))
            stored = builder.and_(count, I64(size))
            with builder.if_then(is_due := cgutils.is_true(builder, stored)):
                emit_store_stored(builder, pointer, low)
            value, pointer = builder.select(is_due, high, low), self.at(pointer, stored)

    def variables(self, kinds: Iterable[str], of: ir.Type) -> list[ir.Value]:
        """A pointer to a new total for each of these kinds of reduction."""
        return [cgutils.alloca_once_value(self.builder, filled(of, STARTS[kind])) for kind in kinds]

    def add(self, kinds: list[str], totals: Iterable[ir.Value], terms: Iterable[ir.Value]) -> None:
        """Reduce each term into the total at a pointer, in that total's precision."""
        for kind, total, term in zip(kinds, totals, terms, strict=True):
            old = self.builder.load(total, align=4)
            self.builder.store(combine(kind, self.builder, old, self.cast(term, old.type)), total, align=4)
