"""Making tiles, moving them between memory and registers, and mapping and reducing them there."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AttributeTemplate, infer_getattr

from hotloop.kernels.cpu.jit.conversions import emit_load_scalar
from hotloop.kernels.cpu.jit.memory import I64, primitive
from hotloop.kernels.cpu.simd import tile as inner
from hotloop.kernels.cpu.simd import vector
from hotloop.kernels.cpu.simd.tile import TileType
from hotloop.kernels.cpu.simd.vector import VectorType, emit_reduction, emit_splat

from .arguments import Definition, callee, forwarded, integer, offsets, public, reals, refusal, starred, vector_like
from .lanewise import define_operator, lanewise
from .lifetimes import emit_lasting_pointer
from .vectors import emit_larger, emit_smaller


def _a_tile(given: Any) -> TileType:
    if not isinstance(given, TileType):
        raise refusal("tile", "a tile, such as zero_tile makes", given)
    return given


def _row_pointers(tile: Any, rows: Any) -> Any:
    if not isinstance(rows, types.UniTuple) or len(rows) != _a_tile(tile).rows:
        raise refusal("rows", "a pointer for each of the tile's rows, from spaced_rows or listed_rows", rows)
    if reals("each of rows", rows.dtype, tile) != rows.dtype:
        raise refusal("rows", "a tuple of pointers, and not of arrays", rows)
    return rows


@infer_getattr
class _PublicConstants(AttributeTemplate):  # type: ignore[misc]
    """Makes `primitives.TILE_ROWS` and its kin constants in plain `@njit` code, as global integers are."""

    key = types.Module

    def generic_resolve(self, module: types.Module, name: str) -> types.Type | None:
        is_ours = module.pymod.__name__ == "hotloop.kernels.primitives"
        return types.literal(value) if is_ours and type(value := getattr(module.pymod, name, None)) is int else None


@primitive
def zero_tile(_: Any, like: Any, rows: Any, vectors: Any) -> Definition:
    """A tile of zeros in the dtype of `like`, with constant numbers of rows and of vectors in a row."""
    for name, size in ("rows", rows), ("vectors", vectors):
        if not isinstance(size, types.IntegerLiteral) or size.literal_value < 1:
            raise refusal(name, "a constant above 0", size, "write a number, or the name of a global integer")
    kind = TileType(vector_like("like", like).dtype, rows.literal_value, vectors.literal_value)
    return kind(like, rows, vectors), lambda c, b, s, args: ir.Constant(kind.llvm, None)


def _rows_from(function: Any, tile: Any, base: Any, *others: Any) -> Definition:
    pointer = reals("base", base, _a_tile(tile))
    signature, emit_call = callee(function, tile, pointer, *others)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        start = emit_lasting_pointer(context, builder, base, pointer, args[1])
        return emit_call(context, builder, [args[0], start, *args[2:]])

    return signature.return_type(tile, base, *others), emit


@primitive
def spaced_rows(_: Any, tile: Any, base: Any, step: Any) -> Definition:
    """The pointers `base + r * step`, one for each row of `tile`."""
    return _rows_from(inner.spaced_rows, tile, base, integer("step", step))


@primitive
def listed_rows(_: Any, tile: Any, base: Any, table: Any, step: Any) -> Definition:
    """The pointers `base + table[r * step]`, one for each row of `tile`."""
    return _rows_from(inner.listed_rows, tile, base, offsets("table", table), integer("step", step))


@primitive
def rank1(_: Any, tile: Any, rows: Any, column: Any, b: Any) -> Definition:
    """A rank-1 update, one step of a GEMM: `tile[r, :] + rows[r][column] * b[:]`."""
    return forwarded(inner.rank1, tile, _row_pointers(tile, rows), integer("column", column), reals("b", b, tile))


@primitive
def add_rows(_: Any, tile: Any, rows: Any, width: Any) -> Definition:
    """`tile[r, :width] + rows[r][:width]`. Only the last vector of a row may be partial."""
    return forwarded(inner.add_rows, tile, _row_pointers(tile, rows), integer("width", width))


@primitive
def store_rows(_: Any, tile: Any, rows: Any, width: Any) -> Definition:
    """Set `rows[r][:width]` to `tile[r, :width]`. Only the last vector of a row may be partial."""
    return forwarded(inner.store_rows, tile, _row_pointers(tile, rows), integer("width", width))


@public
def per_row(_: Any, tile: Any, pointer: Any) -> Definition:
    """A tile one vector wide that has `pointer[r]` in row r, for each row of `tile`."""
    result = TileType(_a_tile(tile).dtype, tile.rows, 1)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        numbers = [emit_load_scalar(builder, builder.gep(args[1], [I64(r)])) for r in range(tile.rows)]
        return cgutils.pack_array(builder, [emit_splat(builder, number, tile.vector.lanes) for number in numbers])

    return result(tile, reals("pointer", pointer, tile)), emit


@public
def per_column(_: Any, tile: Any, pointer: Any, width: Any) -> Definition:
    """A tile of one row, as wide as `tile`, that has `pointer[:width]` and then zeros."""
    source = reals("pointer", pointer, _a_tile(tile))
    emit_load = callee(vector.load_first, source, types.int64)[1]

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        starts = [I64(v * tile.vector.lanes) for v in range(tile.vectors)]
        places = [(builder.gep(args[1], [start]), builder.sub(args[2], start)) for start in starts]
        return cgutils.pack_array(builder, [emit_load(context, builder, place) for place in places])

    return TileType(tile.dtype, 1, tile.vectors)(tile, source, integer("width", width)), emit


def _constant_tile(tile: TileType, rows: int, vectors: int, registers: list[list[int]]) -> Definition:
    kind = TileType(tile.dtype, rows, vectors)
    constants = [ir.Constant(tile.vector.llvm, [*map(float, register)]) for register in registers]
    return kind(tile), lambda c, b, s, args: ir.Constant(kind.llvm, constants)


@public
def row_numbers(_: Any, tile: Any) -> Definition:
    """A tile one vector wide that has r in row r, for each row of `tile`."""
    return _constant_tile(_a_tile(tile), tile.rows, 1, [[r] * tile.vector.lanes for r in range(tile.rows)])


@public
def column_numbers(_: Any, tile: Any) -> Definition:
    """A tile of one row, as wide as `tile`, that has 0, 1, 2, ..."""
    lanes = _a_tile(tile).vector.lanes
    return _constant_tile(tile, 1, tile.vectors, [[*range(v * lanes, (v + 1) * lanes)] for v in range(tile.vectors)])


@public
def map_tile(_: Any, tile: Any, function: Any, *operands: Any) -> Definition:
    """`function(vector, *operands)` for each register of `tile`. The operands are broadcast, and come as vectors."""
    if not isinstance(function, types.Callable):
        raise refusal("function", "a primitive, or be decorated with @inline or @formula", function)
    signature, emit_map = lanewise(function, _a_tile(tile), *operands)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return emit_map(context, builder, signature, [args[0], *args[2:]])

    return starred((signature.return_type(tile, function, *signature.args[1:]), emit), 2)


def _along_rows(combine: Callable[..., ir.Value], tile: Any) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        def reduced(row: int) -> ir.Value:
            registers = [builder.extract_value(args[0], row * tile.vectors + v) for v in range(tile.vectors)]
            joined = functools.reduce(functools.partial(combine, builder), registers)
            return emit_splat(builder, emit_reduction(builder, combine, joined), tile.vector.lanes)

        return cgutils.pack_array(builder, [*map(reduced, range(tile.rows))])

    return TileType(_a_tile(tile).dtype, tile.rows, 1)(tile), emit


@public
def row_sum(_: Any, tile: Any) -> Definition:
    """A tile one vector wide that has the sum of each row in all of that row's lanes."""
    return _along_rows(ir.IRBuilder.fadd, tile)


@public
def row_max(_: Any, tile: Any) -> Definition:
    """A tile one vector wide that has the maximum of each row in all of that row's lanes. A NaN may be missed."""
    return _along_rows(emit_larger, tile)


@public
def row_min(_: Any, tile: Any) -> Definition:
    """A tile one vector wide that has the minimum of each row in all of that row's lanes. A NaN may be missed."""
    return _along_rows(emit_smaller, tile)


def _emit_choices(builder: ir.IRBuilder, tile: TileType, row: ir.Value, column: ir.Value) -> list[ir.Value]:
    """For each register, whether it is the chosen one. Constant indices leave no instruction."""
    number = builder.add(builder.mul(row, I64(tile.vectors)), column)
    return [builder.icmp_signed("==", number, I64(i)) for i in range(tile.rows * tile.vectors)]


def _register_of(tile: Any, index: Any) -> Definition:
    if len(index) != 2 or not all(isinstance(part, types.Integer) for part in index):
        raise refusal("a tile's index", "two integers: a row, and a vector in it", index)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        result = ir.Constant(tile.vector.llvm, None)
        for i, is_chosen in enumerate(_emit_choices(builder, tile, *cgutils.unpack_tuple(builder, args[1]))):
            result = builder.select(is_chosen, builder.extract_value(args[0], i), result)
        return result

    return tile.vector(tile, types.UniTuple(types.int64, 2)), emit


@public
def with_register(_: Any, tile: Any, row: Any, column: Any, value: Any) -> Definition:
    """A copy of the tile that has the vector `value` at `[row, column]`."""
    if value != _a_tile(tile).vector:
        raise refusal("value", f"a vector of {tile.dtype}", value)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        choices = enumerate(_emit_choices(builder, tile, args[1], args[2]))
        registers = [builder.select(is_chosen, args[3], builder.extract_value(args[0], i)) for i, is_chosen in choices]
        return cgutils.pack_array(builder, registers)

    return tile(tile, integer("row", row), integer("column", column), value), emit


def _refuse_assignment(tile: Any, index: Any, value: Any) -> Definition:
    raise TypingError("a tile cannot be changed in place: write tile = with_register(tile, r, v, value)")


define_operator(operator.getitem, [(TileType, types.BaseTuple)], _register_of)
define_operator(operator.setitem, [(TileType, types.BaseTuple, VectorType)], _refuse_assignment)
