"""The register tile of a depthwise convolution: one vector of channels for each of a few neighbouring pixels.

The pixels that a tile reads along a row are numbered from its first. Those from `low` up to `high` exist, and the rest
are padding, which is skipped. A tile of one pixel tests each. A wider one tests only `taps // 2` at either end.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit.conversions import element_bytes, stored_vector
from hotloop.kernels.cpu.jit.memory import I8, I64, primitive
from hotloop.kernels.cpu.simd.tile import TileType, emit_pin
from hotloop.kernels.cpu.simd.vector import emit_fma, emit_load, emit_shuffle, emit_store
from hotloop.kernels.cpu.tuning import SMALL_GROUP

_FEW_TAPS = 3  # up to here, each tap's gradient is summed in two halves, which hides the latency of an FMA


def _spaced(builder: ir.IRBuilder, pointer: ir.Value, step: ir.Value, count: int) -> list[ir.Value]:
    """Pointers `step` apart. They go in threes, which x86 addresses with one base and one scaled index register."""
    base, pointers = builder.bitcast(pointer, I8.as_pointer()), list[ir.Value]()
    apart = builder.mul(step, I64(element_bytes(stored_vector(pointer, 1))))
    while len(pointers) < count:
        twice = builder.gep(builder.bitcast(base, ir.IntType(16).as_pointer()), [apart])
        pointers += base, builder.gep(base, [apart]), builder.bitcast(twice, base.type)
        base = builder.gep(base, [builder.mul(apart, I64(3))])
    return [builder.bitcast(place, pointer.type) for place in pointers[:count]]


def _for_each_product(
    builder: ir.IRBuilder, tile: TileType, row: Any, taps: int, stride: int, visit: Callable[..., ir.Value]
) -> None:
    """Load each pixel of a `row` (x, step, low, high) once, and have `visit(value, output, tap)` add each product."""
    x, step, low, high = cgutils.unpack_tuple(builder, row)
    count = (tile.rows - 1) * stride + taps

    def use(i: int, pointer: ir.Value) -> None:
        value = emit_load(builder, tile.vector, pointer)
        emit_pin(builder, [visit(value, r, i - r * stride) for r in range(tile.rows) if 0 <= i - r * stride < taps])

    for i, pointer in enumerate(_spaced(builder, x, step, count)):
        after_low, before_high = builder.icmp_signed("<=", low, I64(i)), builder.icmp_signed(">", high, I64(i))
        if tile.rows > 1 and taps // 2 <= i < count - taps // 2:
            use(i, pointer)
            continue
        exists = builder.and_(after_low, before_high) if tile.rows == 1 else after_low if i < taps // 2 else before_high
        with builder.if_then(exists, likely=True):
            use(i, pointer)


@primitive
def filled(_: Any, value: Any, pixels: Any) -> Any:
    """A tile with `value` for each of a constant number of pixels."""
    kind = TileType(value.dtype, pixels.literal_value, 1)
    return kind(value, pixels), lambda c, b, s, args: cgutils.pack_array(b, [args[0]] * kind.rows)


@primitive
def loaded(_: Any, source: Any, step: Any, pixels: Any) -> Any:
    """The tile of a constant number of pixels, which are `step` apart."""
    kind = TileType(source.dtype, pixels.literal_value, 1)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        pointers = _spaced(builder, args[0], args[1], kind.rows)
        return cgutils.pack_array(builder, [emit_load(builder, kind.vector, pointer) for pointer in pointers])

    return kind(source, types.int64, pixels), emit


@primitive
def store_pixels(_: Any, tile: Any, dest: Any, step: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        for i, pointer in enumerate(_spaced(builder, args[1], args[2], tile.rows)):
            emit_store(builder, tile.vector, pointer, builder.extract_value(args[0], i))

    return types.void(tile, dest, types.int64), emit


def _add_to(builder: ir.IRBuilder, tile: TileType, pointer: ir.Value, values: list[ir.Value]) -> None:
    while len(values) > 1:
        values = [*values[2:], builder.fadd(values[0], values[1])]
    emit_store(builder, tile.vector, pointer, builder.fadd(emit_load(builder, tile.vector, pointer), values[0]))


@primitive
def add_pixels_to(_: Any, tile: Any, total: Any) -> Any:
    """Add all of a tile's pixels to one vector in memory."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        _add_to(builder, tile, args[1], cgutils.unpack_tuple(builder, args[0], tile.rows))

    return types.void(tile, total), emit


@primitive
def slide(_: Any, tile: Any, row: Any, w: Any, w_step: Any, taps: Any, stride: Any) -> Any:
    """`tile[r] + x[r * stride + t] * w[t]`, summed over a constant number of taps t."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        kind, count = tile.vector, taps.literal_value
        sums = [
            cgutils.alloca_once_value(builder, value) for value in cgutils.unpack_tuple(builder, args[0], tile.rows)
        ]
        weights = [emit_load(builder, kind, pointer) for pointer in _spaced(builder, args[2], args[3], count)]

        def add(value: ir.Value, output: int, tap: int) -> ir.Value:
            builder.store(
                total := emit_fma(builder, kind, value, weights[tap], builder.load(sums[output])), sums[output]
            )
            return total

        _for_each_product(builder, tile, args[1], count, stride.literal_value, add)
        return cgutils.pack_array(builder, [builder.load(place) for place in sums])

    return tile(tile, row, w, types.int64, taps, stride), emit


@primitive
def correlate(_: Any, tile: Any, row: Any, w: Any, w_step: Any, taps: Any, stride: Any) -> Any:
    """Add `x[r * stride + t] * tile[r]`, summed over the pixels r, to `w[t]` for a constant number of taps t."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        kind, count, zero = tile.vector, taps.literal_value, ir.Constant(tile.vector.llvm, None)
        halves = 2 if count <= _FEW_TAPS and tile.rows > 4 else 1
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(halves)] for _ in range(count)]

        def add(value: ir.Value, output: int, tap: int) -> ir.Value:
            place, factor = sums[tap][output % halves], builder.extract_value(args[0], output)
            builder.store(total := emit_fma(builder, kind, value, factor, builder.load(place)), place)
            return total

        _for_each_product(builder, tile, args[1], count, stride.literal_value, add)
        for pointer, parts in zip(_spaced(builder, args[2], args[3], count), sums, strict=True):
            _add_to(builder, tile, pointer, [builder.load(part) for part in parts])

    return types.void(tile, row, w, types.int64, taps, stride), emit


@primitive
def rotated(_: Any, tile: Any, group: Any) -> Any:
    """The tile in which each lane has the value of the next lane in its group. `group` is a small power of two."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        lanes, result = tile.vector.lanes, cgutils.alloca_once_value(builder, args[0])
        for size in (1 << power for power in range(1, min(lanes, SMALL_GROUP).bit_length())):
            with builder.if_then(builder.icmp_signed("==", args[1], I64(size))):
                order = [lane // size * size + (lane + 1) % size for lane in range(lanes)]
                values = cgutils.unpack_tuple(builder, args[0], tile.rows)
                builder.store(cgutils.pack_array(builder, [emit_shuffle(builder, v, v, order) for v in values]), result)
        return builder.load(result)

    return tile(tile, types.int64), emit
