"""Vectors of several registers, so that one loop body serves runs of several widths.

A wide vector shares a loop's counting among its registers, and their dependency chains overlap.
"""

from typing import Any

from llvmlite import ir
from numba import types

from hotloop.kernels.cpu.jit.memory import I64, primitive

from .vector import VectorType, emit_first_lanes, emit_load, emit_store


@primitive
def wide_zeros(_: Any, like: Any, registers: Any) -> Any:
    """A vector of a constant number of registers, in the dtype of the pointer `like`."""
    kind = VectorType(like.dtype, registers.literal_value)
    return kind(like, registers), lambda c, b, s, args: ir.Constant(kind.llvm, None)


@primitive
def lanes_of(_: Any, vector: Any) -> Any:
    """The number of lanes in all of a vector's registers: a constant."""
    return types.int64(vector), lambda c, b, s, args: I64(vector.lanes)


@primitive
def load_like(_: Any, like: Any, pointer: Any, count: Any) -> Any:
    """Load a vector as wide as `like`, with zeros after `count` lanes. A constant `lanes_of(like)` costs no mask."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return emit_load(builder, like, args[1], emit_first_lanes(builder, like, args[2]))

    return like(like, pointer, types.int64), emit


@primitive
def store_lanes(_: Any, pointer: Any, value: Any, count: Any) -> Any:
    """Store the first `count` lanes of a vector of any width."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        emit_store(builder, value, args[0], args[1], emit_first_lanes(builder, value, args[2]))

    return types.void(pointer, value, types.int64), emit
