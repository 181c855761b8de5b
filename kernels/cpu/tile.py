"""A small matrix held in vector registers, as a Numba value.

Its shape is a compile-time constant, and each operation is unrolled over it. Each row has a pointer of its own, so
rows may lie anywhere. Only the last vector of a row can be partial, and it is then masked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_model

from .memory import I64, emit_prefetch, primitive
from .tuning import LINE_BYTES
from .vector import RegisterModel, VectorType, emit_first_lanes, emit_fma, emit_load, emit_splat, emit_store


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: types.Float, rows: int, vectors: int) -> None:
        self.dtype, self.rows, self.vectors = dtype, rows, vectors
        self.vector = VectorType(dtype)
        self.llvm = ir.ArrayType(self.vector.llvm, rows * vectors)
        super().__init__(f"Tile({dtype}, {rows}, {vectors})")


register_model(TileType)(RegisterModel)


def _registers(builder: ir.IRBuilder, kind: TileType, tile: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(tile, i) for i in range(kind.rows * kind.vectors)]


def _for_each_vector(
    builder: ir.IRBuilder, kind: TileType, rows: ir.Value, width: ir.Value, visit: Callable[..., None]
) -> None:
    """Emit `visit(register number, address, mask or None)` over the tile: for whole rows, and for partial ones."""
    lanes, last = kind.vector.lanes, kind.vectors - 1
    with builder.if_else(builder.icmp_signed(">=", width, I64(kind.vectors * lanes)), likely=True) as branches:
        for branch, partial in zip(branches, (False, True), strict=True):
            with branch:
                mask = (
                    emit_first_lanes(builder, kind.vector, builder.sub(width, I64(last * lanes))) if partial else None
                )
                for r, row in enumerate(cgutils.unpack_tuple(builder, rows)):
                    for v in range(kind.vectors):
                        visit(r * kind.vectors + v, builder.gep(row, [I64(v * lanes)]), mask if v == last else None)


@primitive
def zeros(_: Any, like: Any, rows: Any, vectors: Any) -> Any:
    """A tile of zeros, in the dtype of the pointer `like`."""
    kind = TileType(like.dtype, rows.literal_value, vectors.literal_value)
    return kind(like, rows, vectors), lambda c, b, s, args: ir.Constant(kind.llvm, None)


@primitive
def listed_rows(_: Any, tile: Any, base: Any, table: Any, step: Any) -> Any:
    """The pointers `base + table[r * step]`, one for each row of `tile`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        offsets = [builder.load(builder.gep(args[2], [builder.mul(I64(r), args[3])])) for r in range(tile.rows)]
        return cgutils.pack_array(builder, [builder.gep(args[1], [offset]) for offset in offsets])

    return types.UniTuple(base, tile.rows)(tile, base, table, types.int64), emit


@primitive
def spaced_rows(_: Any, tile: Any, base: Any, step: Any) -> Any:
    """The pointers `base + r * step`, one for each row of `tile`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return cgutils.pack_array(
            builder, [builder.gep(args[1], [builder.mul(I64(r), args[2])]) for r in range(tile.rows)]
        )

    return types.UniTuple(base, tile.rows)(tile, base, types.int64), emit


@primitive
def prefetch_rows(_: Any, tile: Any, rows: Any) -> Any:
    """Ask for the memory that the tile would be stored to."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        size = tile.dtype.bitwidth // 8
        for row in cgutils.unpack_tuple(builder, args[1]):
            for offset in range(0, tile.vectors * tile.vector.lanes, LINE_BYTES // size):
                emit_prefetch(builder, builder.gep(row, [I64(offset)]))

    return types.void(tile, rows), emit


@primitive
def rank1(_: Any, tile: Any, rows: Any, column: Any, b: Any) -> Any:
    """`tile[r, :] + rows[r][column] * b[:]`: one step of a matrix product."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        kind, sums = tile.vector, _registers(builder, tile, args[0])
        right = [emit_load(builder, kind, builder.gep(args[3], [I64(v * kind.lanes)])) for v in range(tile.vectors)]
        for r, row in enumerate(cgutils.unpack_tuple(builder, args[1])):
            left = emit_splat(builder, builder.load(builder.gep(row, [args[2]])), kind.lanes)
            for v, i in enumerate(range(r * tile.vectors, (r + 1) * tile.vectors)):
                sums[i] = emit_fma(builder, kind, left, right[v], sums[i])
        return cgutils.pack_array(builder, sums)

    return tile(tile, rows, types.int64, b), emit


@primitive
def multiply_lanes(_: Any, tile: Any, rows: Any, column: Any, b: Any) -> Any:
    """`tile[r, :] + rows[r][column:] * b[:]`: as `rank1`, but each lane has an A of its own."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        kind, sums = tile.vector, _registers(builder, tile, args[0])
        for v in range(tile.vectors):
            right = emit_load(builder, kind, builder.gep(args[3], [I64(v * kind.lanes)]))
            for r, row in enumerate(cgutils.unpack_tuple(builder, args[1])):
                left = emit_load(builder, kind, builder.gep(builder.gep(row, [args[2]]), [I64(v * kind.lanes)]))
                sums[r * tile.vectors + v] = emit_fma(builder, kind, left, right, sums[r * tile.vectors + v])
        return cgutils.pack_array(builder, sums)

    return tile(tile, rows, types.int64, b), emit


@primitive
def add_rows(_: Any, tile: Any, rows: Any, width: Any) -> Any:
    """`tile[r, :width] + rows[r][:width]`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        slots = [cgutils.alloca_once_value(builder, value) for value in _registers(builder, tile, args[0])]

        def add(i: int, address: ir.Value, mask: ir.Value | None) -> None:
            term = emit_load(builder, tile.vector, address, mask)
            builder.store(builder.fadd(builder.load(slots[i]), term), slots[i])

        _for_each_vector(builder, tile, args[1], args[2], add)
        return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

    return tile(tile, rows, types.int64), emit


@primitive
def store_rows(_: Any, tile: Any, rows: Any, width: Any) -> Any:
    """Set `rows[r][:width]` to `tile[r, :width]`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        values = _registers(builder, tile, args[0])

        def put(i: int, address: ir.Value, mask: ir.Value | None) -> None:
            emit_store(builder, tile.vector, address, values[i], mask)

        _for_each_vector(builder, tile, args[1], args[2], put)

    return types.void(tile, rows, types.int64), emit


@primitive
def transpose_square(_: Any, source: Any, source_step: Any, dest: Any, dest_step: Any) -> Any:
    """Copy as many rows as a vector has lanes, of one vector each, to the columns of `dest`."""
    kind = VectorType(source.dtype)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        def row(base: ir.Value, step: ir.Value, r: int) -> ir.Value:
            return builder.gep(base, [builder.mul(I64(r), step)])

        def pick(a: ir.Value, b: ir.Value, order: list[int]) -> ir.Value:
            return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), kind.lanes), order))

        n = kind.lanes
        rows = [emit_load(builder, kind, row(args[0], args[1], r)) for r in range(n)]
        size = n // 2
        while size:  # swap the off-diagonal blocks of every 2 x 2 group of blocks, for each block size
            upper = [n + j - size if j & size else j for j in range(n)]
            lower = [n + j if j & size else j + size for j in range(n)]
            for r in (r for r in range(n) if not r & size):
                rows[r], rows[r + size] = pick(rows[r], rows[r + size], upper), pick(rows[r], rows[r + size], lower)
            size //= 2
        for r, value in enumerate(rows):
            emit_store(builder, kind, row(args[2], args[3], r), value)

    return types.void(source, types.int64, dest, types.int64), emit
