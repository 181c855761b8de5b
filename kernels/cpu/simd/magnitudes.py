"""The largest absolute values of runs of memory. A NaN counts as infinite.

Magnitudes are compared by their bits, as integers: that takes one instruction, and puts a NaN above everything else.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Ptr, primitive

from .formulas import for_each, places_from, repeated
from .vector import (
    Vec,
    VectorType,
    at_least,
    at_most,
    emit_join,
    emit_shuffle,
    keep_first,
    lane_max,
    lanes,
    load,
    load_first,
    splat,
    store,
    where,
)

PIXELS_AT_ONCE = 8  # that `measure_pixels` reduces together, and so the most that it writes beyond the last


def _emit_bits(builder: ir.IRBuilder, kind: VectorType, value: ir.Value) -> ir.Value:
    return builder.bitcast(value, ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.lanes))


def _emit_larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@primitive
def _larger(_: Any, magnitude: Any, value: Any) -> Any:
    """In each lane, the larger of a magnitude and `abs(value)`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        known, bits = (_emit_bits(builder, value, arg) for arg in args)
        without_sign = ir.Constant(bits.type, [(1 << value.dtype.bitwidth - 1) - 1] * value.lanes)
        return builder.bitcast(_emit_larger(builder, known, builder.and_(bits, without_sign)), value.llvm)

    return value(magnitude, value), emit


@primitive
def _store_largest_lanes(_: Any, pointer: Any, magnitudes: Any) -> Any:
    """Store the largest lane of each vector in a tuple, side by side."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        vectors = cgutils.unpack_tuple(builder, args[1])
        joined = emit_join(builder, [_emit_bits(builder, magnitudes[0], vector) for vector in vectors])
        while (count := joined.type.count) > len(vectors):
            even, odd = (emit_shuffle(builder, joined, joined, list(range(first, count, 2))) for first in (0, 1))
            joined = _emit_larger(builder, even, odd)
        builder.store(joined, builder.bitcast(args[0], joined.type.as_pointer()), align=pointer.dtype.bitwidth // 8)

    return types.void(pointer, magnitudes), emit


_take_vectors = for_each(lambda largest, offset, row: _larger(largest, load(row + offset)))
_take_lanes = for_each(lambda largest, offset, row, count: _larger(largest, load_first(row + offset, count)))
_scaled = for_each(lambda place, step: place * step)


@inline
def _without_nan(magnitude: Vec) -> Vec:
    return where(magnitude == magnitude, magnitude, math.inf)


@routine
def measure_pixels(
    source: Ptr, row_step: int, rows: int, pixel_step: int, pixels: int, channels: int, magnitudes: Ptr
) -> None:
    """Set `magnitudes[row * pixels + pixel]` to the largest of each pixel's contiguous channels, or to a NaN."""
    if row_step == pixels * pixel_step:
        rows, pixels = min(rows, 1), rows * pixels
    whole = channels - channels % lanes(source)
    for i in range(rows):
        row = source + i * row_step
        for first in range(0, pixels, PIXELS_AT_ONCE):
            offsets = _scaled(places_from(first, 1, pixels - 1, PIXELS_AT_ONCE), pixel_step)
            largest, c = repeated(splat(source, 0.0), PIXELS_AT_ONCE), 0
            while c < whole:
                largest = _take_vectors(largest, offsets, row + c)
                c += lanes(source)
            if whole < channels:
                largest = _take_lanes(largest, offsets, row + whole, channels - whole)
            _store_largest_lanes(magnitudes + (i * pixels + first), largest)


@inline
def merge(parts: Ptr, count: int, apart: int, length: int, merged: Ptr) -> None:
    """Set whole vectors of `merged` to the largest of `count` arrays of magnitudes, which are `apart` apart."""
    for i in range(0, length, lanes(merged)):
        largest = load(parts + i)
        for part in range(1, count):
            largest = _larger(largest, load(parts + (part * apart + i)))
        store(merged + i, _without_nan(largest))


class Extremes(NamedTuple):
    smallest: float
    smallest_positive: float  # infinite if all are zero
    largest: float


@inline
def extremes(magnitudes: Ptr, planes: int, plane: int, rows: int, row: int, length: int) -> Extremes:
    """The extremes of a box of merged magnitudes, whose planes and rows are `plane` and `row` apart."""
    zero, infinite = splat(magnitudes, 0.0), splat(magnitudes, math.inf)
    smallest, smallest_positive, largest = infinite, infinite, zero
    for x in range(0, length, lanes(magnitudes)):
        low, positive, high = infinite, infinite, zero
        for z in range(planes):
            for y in range(rows):
                values = load(magnitudes + (z * plane + y * row + x))
                low, high = at_most(low, values), at_least(high, values)
                positive = at_most(positive, where(values == 0.0, math.inf, values))
        smallest = at_most(smallest, keep_first(low, length - x, math.inf))
        smallest_positive = at_most(smallest_positive, keep_first(positive, length - x, math.inf))
        largest = at_least(largest, keep_first(high, length - x, 0.0))
    return Extremes(-lane_max(-smallest), -lane_max(-smallest_positive), lane_max(largest))


@inline
def largest_of(values: Ptr, step: int, count: int) -> float:
    """The largest magnitude of `count` values that are `step` apart."""
    largest = splat(values, 0.0)
    if step == 1:
        whole, other = count - count % (2 * lanes(values)), largest  # two chains hide the comparison's latency
        for i in range(0, whole, 2 * lanes(values)):
            largest, other = _larger(largest, load(values + i)), _larger(other, load(values + (i + lanes(values))))
        values, count, largest = values + whole, count - whole, _larger(largest, other)
    for i in range(count):
        largest = _larger(largest, splat(values, values[i * step]))
    return lane_max(_without_nan(largest))
