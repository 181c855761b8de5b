"""A micro-kernel for a B that is not packed and has contiguous columns, as transposed weights have.

Each element of the result is a dot product, with the lanes along the sum. A tile has up to three rows of A and four
columns of B. Its lanes are added at the end, in an order that does not depend on the tile's height.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, is_narrow, itemsize, prefetch, primitive
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.simd.tile import TileType
from hotloop.kernels.cpu.simd.vector import emit_first_lanes, emit_fma, emit_join, emit_load, emit_shuffle, lanes
from hotloop.kernels.cpu.tuning import LINE_BYTES

from .microkernel import ROW_WORDS

_COLUMNS = 4


def _products(partial: bool) -> Callable[..., Any]:
    def definition(_: Any, sums: TileType, rows: Any, columns: Any, k: Any, count: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            mask = emit_first_lanes(builder, sums.vector, args[4]) if partial else None
            left, right = (
                [emit_load(builder, sums.vector, builder.gep(start, [args[3]]), mask) for start in starts]
                for starts in (cgutils.unpack_tuple(builder, args[1]), cgutils.unpack_tuple(builder, args[2]))
            )
            total = args[0]
            for j, b in enumerate(right):
                for i, a in enumerate(left):
                    old = builder.extract_value(total, i * _COLUMNS + j)
                    total = builder.insert_value(total, emit_fma(builder, sums.vector, a, b, old), i * _COLUMNS + j)
            return total

        return sums(sums, rows, columns, types.int64, types.int64), emit

    return primitive(definition)


# `(sums, rows, columns, k, count)`: add a vector of terms from `k` on to each sum. The second reads only `count` lanes.
_add_whole, _add_partial = _products(partial=False), _products(partial=True)


@primitive
def _store_sums(_: Any, sums: TileType, rows: Any) -> Any:
    """Add up the lanes of each register, and store each row's sums, or as many of them as a vector has lanes."""
    n, piece = sums.vector.lanes, 128 // sums.dtype.bitwidth

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        def paired(a: ir.Value, b: ir.Value, run: int) -> ir.Value:
            """In each 128-bit piece, runs of a and b in turn, with the piece's two halves added."""
            order = [j // piece * piece + j % piece // (2 * run) * run + j % run + n * (j // run % 2) for j in range(n)]
            return builder.fadd(*(emit_shuffle(builder, a, b, [j + half for j in order]) for half in (0, piece // 2)))

        def folded(value: ir.Value) -> ir.Value:
            pieces = [emit_shuffle(builder, value, value, list(range(j, j + piece))) for j in range(0, n, piece)]
            return functools.reduce(builder.fadd, pieces)

        for i, row in enumerate(cgutils.unpack_tuple(builder, args[1])):
            values = [builder.extract_value(args[0], i * _COLUMNS + j) for j in range(min(n, _COLUMNS))]
            for run in range(1, piece // 2 + 1):
                values = [paired(a, b, run) for a, b in zip(values[::2], values[1::2], strict=True)]
            result = emit_join(builder, [folded(value) for value in values])
            builder.store(result, builder.bitcast(row, result.type.as_pointer()), align=4)

    return types.void(sums, rows), emit


def _tile_of(height: int) -> Callable[..., None]:
    @inline
    def multiply(a: Ptr, rows: Ints, terms: int, columns: Any, c: Ptr, ahead: Ptr, pitch: int, share: int) -> None:
        sums, step = tile.zeros(a, height, _COLUMNS), lanes(a)
        a_rows, k = tile.listed_rows(sums, a, rows, ROW_WORDS), 0
        while k + step <= terms:
            if not is_narrow(ahead) or k * itemsize(ahead) % LINE_BYTES == 0:
                prefetch(ahead + k)
                if share > 1:
                    prefetch(ahead + (pitch + k))
                if share > 2:
                    prefetch(ahead + (2 * pitch + k))
                    prefetch(ahead + (3 * pitch + k))
            sums = _add_whole(sums, a_rows, columns, k, step)
            k += step
        if k < terms:
            sums = _add_partial(sums, a_rows, columns, k, terms - k)
        _store_sums(sums, tile.listed_rows(sums, c, rows + 1, ROW_WORDS))

    return multiply


_one, _two, _three = map(_tile_of, (1, 2, 3))


@inline
def dot_width(like: Ptr) -> int:
    """The number of columns that `multiply_columns` takes. It divides the number of lanes."""
    return min(_COLUMNS, lanes(like))


@inline
def multiply_columns(a: Ptr, rows: Ints, count: int, terms: int, b: Ptr, pitch: int, width: int, c: Ptr) -> None:
    """Multiply the listed rows of A, which are contiguous, by `dot_width` columns of B, and store the results in c.

    If fewer columns exist, only `width`, the last is repeated. Each tile prefetches a share of the next call's.
    """
    columns = b, b + min(1, width - 1) * pitch, b + min(2, width - 1) * pitch, b + min(3, width - 1) * pitch
    done, ahead, share = 0, 0, 4 if count <= 3 else 2 if count <= 9 else 1
    while done < count:
        left, listed, following = count - done, rows + done * ROW_WORDS, b + (_COLUMNS + ahead) * pitch
        if left == 1:
            _one(a, listed, terms, columns, c, following, pitch, share)
        elif left == 2 or left == 4:
            _two(a, listed, terms, columns, c, following, pitch, share)
        else:
            _three(a, listed, terms, columns, c, following, pitch, share)
        done, ahead = done + (2 if left == 4 else 3), (ahead + share) % _COLUMNS
