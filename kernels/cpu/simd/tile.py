"""The register tile of a micro-kernel: a small matrix held in vector registers, as a Numba value.

Its shape is a compile-time constant, and each operation is unrolled over it. Each row has a pointer of its own, so
rows may lie anywhere. Only the last vector of a row can be partial, and it is then masked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_model

from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.conversions import PAIR, emit_load_scalar, narrow_dtype
from hotloop.kernels.cpu.jit.memory import I32, I64, call_llvm, emit_prefetch, primitive, stored_size
from hotloop.kernels.cpu.tuning import LINE_BYTES

from .pairs import emit_pair_dot, emit_unpaired
from .vector import (
    RegisterModel,
    VectorType,
    emit_converted,
    emit_first_lanes,
    emit_fma,
    emit_join,
    emit_load,
    emit_load_stored,
    emit_shuffle,
    emit_splat,
    emit_store,
    emit_store_stored,
)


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
    """Prefetch the memory that the tile will be stored to."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        size = stored_size(rows.dtype)
        for row in cgutils.unpack_tuple(builder, args[1]):
            for offset in range(0, tile.vectors * tile.vector.lanes, LINE_BYTES // size):
                emit_prefetch(builder, builder.gep(row, [I64(offset)]))

    return types.void(tile, rows), emit


@primitive
def prefetch_lines(_: Any, address: Any, count: Any) -> Any:
    """Prefetch a constant number of cache lines into L2."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        for line in range(count.literal_value):
            emit_prefetch(builder, builder.inttoptr(builder.add(args[0], I64(line * LINE_BYTES)), I64.as_pointer()), 2)

    return types.void(types.int64, count), emit


def emit_pin(builder: ir.IRBuilder, values: list[ir.Value]) -> None:
    """Have the vectors computed before any later load. LLVM would load far ahead, and run out of registers."""
    if (target.IS_X86 or target.IS_ARM) and target.VECTOR_BITS <= target.NATIVE_BITS:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        registers = ("w," if target.IS_ARM else "v,") * len(values)
        builder.asm(signature, "", registers + "~{memory}", values, side_effect=True)


def _emit_products_by_broadcast(builder: ir.IRBuilder, tile: TileType, args: Any, count: int, spacing: int) -> ir.Value:
    """Rank-1 updates that hold a row of b in registers, and broadcast each element of a as it is loaded."""
    kind, sums = tile.vector, _registers(builder, tile, args[0])
    multiply_add = emit_pair_dot if narrow_dtype(args[3]) is PAIR else emit_fma
    starts = [builder.gep(row, [args[2]]) for row in cgutils.unpack_tuple(builder, args[1])]
    for k in range(count):
        right = _vectors_at(builder, kind, builder.gep(args[3], [I64(k * tile.vectors * kind.lanes)]), tile.vectors)
        for r, start in enumerate(starts):
            left = emit_splat(builder, emit_load_scalar(builder, builder.gep(start, [I64(k * spacing)])), kind.lanes)
            for v, i in enumerate(range(r * tile.vectors, (r + 1) * tile.vectors)):
                sums[i] = multiply_add(builder, kind, left, right[v], sums[i])
    return cgutils.pack_array(builder, sums)


def _emit_held_terms(builder: ir.IRBuilder, kind: VectorType, pointer: ir.Value, count: int, paired: bool) -> Any:
    """Load one term, or a whole vector of them, into a NEON register. Returns each of them in all lanes.

    A fence, which is no instruction, hides the load from LLVM, which then leaves each broadcast to a multiply-add.
    """
    if count == 1:
        held = builder.insert_element(kind.llvm(ir.Undefined), emit_load_scalar(builder, pointer), I32(0))
    else:
        held = emit_load(builder, kind, pointer)
    held = emit_unpaired(builder, held) if paired else held
    held = call_llvm(builder, f"llvm.arithmetic.fence.{'v8bf16' if paired else kind.suffix}", held.type, held)
    parts = held.type.count // kind.lanes
    return [emit_shuffle(builder, held, held, [*range(k * parts, (k + 1) * parts)] * kind.lanes) for k in range(count)]


def _emit_products_by_lane(builder: ir.IRBuilder, tile: TileType, args: Any, count: int, spacing: int) -> ir.Value:
    """Rank-1 updates for NEON, whose multiply-add takes one factor from any lane of a register.

    Each row of a has a register, with a whole vector of its terms if they are contiguous, and else with one. Those and
    the sums leave two registers, through which b passes.
    """
    kind, sums, paired = tile.vector, _registers(builder, tile, args[0]), narrow_dtype(args[3]) is PAIR
    multiply_add = emit_pair_dot if paired else emit_fma
    starts = [builder.gep(row, [args[2]]) for row in cgutils.unpack_tuple(builder, args[1])]
    terms = kind.lanes if spacing == 1 and count % kind.lanes == 0 else 1
    for k in range(count):
        if k % terms == 0:
            places = [builder.gep(start, [I64(k * spacing)]) for start in starts]
            left = [_emit_held_terms(builder, kind, place, terms, paired) for place in places]
        for first in range(0, tile.vectors, 2):
            place, updated = builder.gep(args[3], [I64((k * tile.vectors + first) * kind.lanes)]), []
            for v, right in enumerate(_vectors_at(builder, kind, place, min(tile.vectors - first, 2)), first):
                for r, i in enumerate(range(v, len(sums), tile.vectors)):
                    sums[i] = multiply_add(builder, kind, left[r][k % terms], right, sums[i])
                    updated.append(sums[i])
            emit_pin(builder, updated)
    return cgutils.pack_array(builder, sums)


_emit_unrolled = _emit_products_by_lane if target.IS_ARM and target.VECTOR_BITS == 128 else _emit_products_by_broadcast


@primitive
def rank1(_: Any, tile: Any, rows: Any, column: Any, b: Any) -> Any:
    """A rank-1 update, one step of a GEMM: `tile[r, :] + rows[r][column] * b[:]`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return _emit_products_by_broadcast(builder, tile, args, 1, 0)

    return tile(tile, rows, types.int64, b), emit


@primitive
def rank_n(_: Any, tile: Any, rows: Any, column: Any, b: Any, count: Any, spacing: Any) -> Any:
    """A constant `count` of rank-1 updates, for adjacent rows of b and columns that are a constant `spacing` apart."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return _emit_unrolled(builder, tile, args, count.literal_value, spacing.literal_value)

    return tile(tile, rows, types.int64, b, count, spacing), emit


@primitive
def rank_listed(_: Any, tile: Any, rows: Any, columns: Any, b: Any, count: Any) -> Any:
    """A constant `count` of rank-1 updates, for adjacent rows of b and the columns that a table lists."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        sums = args[0]
        for k in range(count.literal_value):
            column = builder.load(builder.gep(args[2], [I64(k)]))
            right = builder.gep(args[3], [I64(k * tile.vectors * tile.vector.lanes)])
            sums = _emit_unrolled(builder, tile, (sums, args[1], column, right), 1, 0)
        return sums

    return tile(tile, rows, columns, b, count), emit


def _vectors_at(builder: ir.IRBuilder, kind: VectorType, pointer: ir.Value, count: int) -> list[ir.Value]:
    return [emit_load(builder, kind, builder.gep(pointer, [I64(v * kind.lanes)])) for v in range(count)]


@primitive
def multiply_lanes(_: Any, tile: Any, rows: Any, column: Any, b: Any) -> Any:
    """`tile[r, v] + rows[r][column:] * b[v]` lane by lane: dot products, whose lanes `store_lane_sums` adds up."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        kind, sums = tile.vector, _registers(builder, tile, args[0])
        right = _vectors_at(builder, kind, args[3], tile.vectors)
        for r, row in enumerate(cgutils.unpack_tuple(builder, args[1])):
            left = emit_load(builder, kind, builder.gep(row, [args[2]]))
            for v, i in enumerate(range(r * tile.vectors, (r + 1) * tile.vectors)):
                sums[i] = emit_fma(builder, kind, left, right[v], sums[i])
        return cgutils.pack_array(builder, sums)

    return tile(tile, rows, types.int64, b), emit


def _emit_zip(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, q: int, run: int, half: int) -> ir.Value:
    """Runs of a and b in turn, from one half of each 128-bit piece, which has `q` lanes."""
    n = a.type.count
    order = [j // q * q + half * q // 2 + j % q // (2 * run) * run + j % run + n * (j // run % 2) for j in range(n)]
    return emit_shuffle(builder, a, b, order)


def _emit_lane_sums(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    """A 128-bit vector of the horizontal sums of as many registers as it has lanes.

    It adds within 128-bit pieces first, two registers at a time, since shuffles across them are slow.
    """
    n, q = values[0].type.count, len(values)
    while len(values) > 1:
        pairs, run = zip(values[::2], values[1::2], strict=True), q // len(values)
        values = [builder.fadd(*(_emit_zip(builder, a, b, q, run, half) for half in (0, 1))) for a, b in pairs]
    total = values[0]
    while n > q:
        n //= 2
        total = builder.fadd(*(emit_shuffle(builder, total, total, list(range(i, i + n))) for i in (0, n)))
    return total


@primitive
def store_lane_sums(_: Any, tile: Any, rows: Any, bias: Any, add: Any) -> Any:
    """Set `rows[r][v]`, or add to it, the horizontal sum of `tile[r, v]` plus `bias[v]`. `bias` may be null.

    The tile is at most four vectors wide. All rows are read before any is written, so they may repeat.
    """
    width, q = tile.vectors, 128 // tile.dtype.bitwidth
    kind, alignment = ir.VectorType(tile.vector.llvm.element, width).as_pointer(), tile.dtype.bitwidth // 8

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        values, pointers = _registers(builder, tile, args[0]), cgutils.unpack_tuple(builder, args[1])
        values += values[-1:] * (-len(values) % q)
        totals = [_emit_lane_sums(builder, values[i : i + q]) for i in range(0, len(values), q)]
        slots = []
        for first in range(0, tile.rows * width, width):
            low, high = totals[first // q], totals[(first + width - 1) // q]
            row = emit_shuffle(builder, low, high, [first % q + v for v in range(width)])
            slots.append(cgutils.alloca_once_value(builder, row))
        for condition, terms in (args[2], [args[2]] * tile.rows), (args[3], pointers):
            with builder.if_then(cgutils.is_not_null(builder, condition)):
                for slot, pointer in zip(slots, terms, strict=True):
                    term = builder.load(builder.bitcast(pointer, kind), align=alignment)
                    builder.store(builder.fadd(builder.load(slot), term), slot)
        for slot, pointer in zip(slots, pointers, strict=True):
            builder.store(builder.load(slot), builder.bitcast(pointer, kind), align=alignment)

    return types.void(tile, rows, bias, types.int64), emit


def _with_rows(combine: Callable[..., ir.Value]) -> Callable[..., Any]:
    """Make the primitive `(tile, rows, width)`, which gives `combine(builder, tile[r, :width], rows[r][:width])`."""

    def definition(_: Any, tile: Any, rows: Any, width: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            slots = [cgutils.alloca_once_value(builder, value) for value in _registers(builder, tile, args[0])]

            def update(i: int, address: ir.Value, mask: ir.Value | None) -> None:
                operand = emit_load(builder, tile.vector, address, mask)
                builder.store(combine(builder, builder.load(slots[i]), operand), slots[i])

            _for_each_vector(builder, tile, args[1], args[2], update)
            return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

        return tile(tile, rows, types.int64), emit

    return primitive(definition)


def _emit_gate(builder: ir.IRBuilder, value: ir.Value, gate: ir.Value) -> ir.Value:
    zero = ir.Constant(value.type, None)
    return builder.select(builder.fcmp_ordered("<=", gate, zero), zero, value)


add_rows = _with_rows(ir.IRBuilder.fadd)  # `tile[r, :width] + rows[r][:width]`
gate_by_rows = _with_rows(_emit_gate)  # the tile, with zeros where `rows[r][:width] <= 0`


@primitive
def scale_columns(_: Any, tile: Any, b: Any, scales: Any, width: Any) -> Any:
    """`tile[r, :width] * scales[:width]` if the sums are products with a b of int8, and otherwise the tile itself."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        if stored_size(b) > 1:
            return args[0]
        kind, last = tile.vector, tile.vectors - 1
        mask = emit_first_lanes(builder, kind, builder.sub(args[3], I64(last * kind.lanes)))
        factors = _vectors_at(builder, kind, args[2], last)
        factors.append(emit_load(builder, kind, builder.gep(args[2], [I64(last * kind.lanes)]), mask))
        pairs = zip(_registers(builder, tile, args[0]), factors * tile.rows, strict=True)
        return cgutils.pack_array(builder, [builder.fmul(*pair) for pair in pairs])

    return tile(tile, b, scales, types.int64), emit


def _bounded(sign: str) -> Callable[..., Any]:
    def definition(_: Any, tile: Any, bound: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            limit, values = emit_splat(builder, args[1], tile.vector.lanes), _registers(builder, tile, args[0])
            return cgutils.pack_array(
                builder, [builder.select(builder.fcmp_ordered(sign, limit, value), limit, value) for value in values]
            )

        return tile(tile, tile.dtype), emit

    return primitive(definition)


# `(tile, bound)`: the maximum and the minimum of each element and a number. A NaN in the tile is kept.
at_least, at_most = _bounded(">"), _bounded("<")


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
def transpose_square(_: Any, source: Any, source_step: Any, dest: Any, dest_step: Any, size: Any) -> Any:
    """Copy a square of a constant number of loaded bytes each way, 16 or a whole vector, to the columns of `dest`.

    Shuffles across 128-bit lanes are slow, so each register is loaded in such pieces, and shuffled only within them.
    """
    n, q = (bytes_ * 8 // source.dtype.bitwidth for bytes_ in (size.literal_value, 16))

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        def at(base: ir.Value, step: ir.Value, row: int, column: int) -> ir.Value:
            return builder.gep(base, [builder.add(builder.mul(I64(row), step), I64(column))])

        def pieces(first: int, column: int) -> ir.Value:
            loaded = [emit_load_stored(builder, q, at(args[0], args[1], r, column)) for r in range(first, n, q)]
            return emit_converted(builder, emit_join(builder, loaded), args[0], args[2])

        for column in range(0, n, q):
            rows = [pieces(first, column) for first in range(q)]
            rows = [_emit_zip(builder, rows[r], rows[r + 1], q, 1, half) for half in (0, 1) for r in range(0, q, 2)]
            if q == 4:
                rows = [_emit_zip(builder, rows[r], rows[r + 1], q, 2, half) for r in (0, 2) for half in (0, 1)]
            for r, value in enumerate(rows):
                emit_store_stored(builder, at(args[2], args[3], column + r, 0), value)

    return types.void(source, types.int64, dest, types.int64, size), emit
