"""The GEMM micro-kernel for users: packing b, and multiplying by it with the tables filled in on the stack."""

from typing import Any

from numba import types

from hotloop.kernels.cpu import copying
from hotloop.kernels.cpu.gemm.microkernel import (
    RANGE_WORDS,
    ROW_WORDS,
    close_rows,
    extend_ranges,
    set_row,
    tile_microkernel,
)
from hotloop.kernels.cpu.jit.compiler import inline, linked, routine
from hotloop.kernels.cpu.jit.integers import even_size, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, local_ints, null, wide_size
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import DEPTH, TILE_BYTES, TILE_ROWS

from .arguments import Definition, forwarded, integer, offsets, public, reals, written

_microkernel = linked(tile_microkernel)
_BLOCK_ROWS = 12 * TILE_ROWS  # of a, whose `DEPTH` terms stay in L2 while the panels go by
_TABLE_WORDS = _BLOCK_ROWS * ROW_WORDS


@inline
def packed_size(depth: int, columns: int) -> int:
    """The number of reals that hold a packed matrix of this shape, in any dtype. It can be called from Python too."""
    return depth * round_up(columns, VECTOR_BYTES // 4)


@routine
def _multiply_blocks(
    a: Ptr, a_rows: Ints, a_row: int, rows: int, a_columns: Ints, packed: Ptr, depth: int, c: Ptr, c_rows: Ints,
    c_row: int, columns: int, add: int,
) -> None:  # fmt: skip
    """Call the micro-kernel for each k-tile, block of rows and panel. The tables are all null for a plain matrix."""
    table, adjacent, ranges = local_ints(_TABLE_WORDS), local_ints(DEPTH), local_ints(RANGE_WORDS)
    is_plain, panel, k_tile = address_of(a_rows) == 0, TILE_BYTES // wide_size(c), even_size(depth, DEPTH, 1)
    extend_ranges(ranges, 0, k_tile, 0)
    for k in range(k_tile if is_plain else 0):
        adjacent[k] = k
    for i in range(0, rows, _BLOCK_ROWS):
        count = min(rows - i, _BLOCK_ROWS)
        for r in range(i, i + count):
            set_row(table, r - i, r * a_row if is_plain else a_rows[r], r * c_row if is_plain else c_rows[r], 0)
        close_rows(table, count)
        for k in range(0, max(depth, 1), k_tile):
            left, terms = (a + k, adjacent) if is_plain else (a, a_columns + k)
            for j in range(0, columns, panel):
                width = min(panel, columns - j)
                b = packed + (j * depth + k * round_up(width, lanes(c)))
                _microkernel(
                    left, table, count, terms, 0, min(k_tile, depth - k), ranges, b, c + j, width, null(table),
                    add | k, int(is_plain),
                )  # fmt: skip


@inline
def _pack(b: Ptr, b_row: int, b_column: int, depth: int, columns: int, packed: Ptr) -> None:
    if depth > 0 and columns > 0:
        copying.pack_panels(b, b_row, b_column, depth, columns, packed, depth, 0)


@inline
def _multiply(
    a: Ptr, a_row: int, rows: int, packed: Ptr, depth: int, c: Ptr, c_row: int, columns: int, add: int
) -> None:
    none = null(local_ints(1))
    _multiply_blocks(a, none, a_row, rows, none, packed, depth, c, none, c_row, columns, add)


@inline
def _multiply_listed(
    a: Ptr, a_rows: Ints, rows: int, a_columns: Ints, packed: Ptr, depth: int, c: Ptr, c_rows: Ints, columns: int,
    add: int,
) -> None:  # fmt: skip
    _multiply_blocks(a, a_rows, 0, rows, a_columns, packed, depth, c, c_rows, 0, columns, add)


def _integers(**given: Any) -> list[Any]:
    return [integer(name, kind) for name, kind in given.items()]


def _flag(add: Any) -> Any:
    return types.boolean if add is False else integer("add", add)


@public
def pack_panels(_: Any, b: Any, b_row: Any, b_column: Any, depth: Any, columns: Any, packed: Any) -> Definition:
    """Copy `b[k * b_row + j * b_column]`, for k below `depth` and j below `columns`, into the micro-kernel's order."""
    source, sizes = reals("b", b), _integers(b_row=b_row, b_column=b_column, depth=depth, columns=columns)
    return forwarded(_pack, source, *sizes, written("packed", packed, source))


@public
def multiply(
    _: Any, a: Any, a_row: Any, rows: Any, packed: Any, depth: Any, c: Any, c_row: Any, columns: Any, add: Any = False
) -> Definition:
    """Set `c[i * c_row + j]` to the sum over k of `a[i * a_row + k] * b[k, j]`, or add that, for a packed b."""
    left = reals("a", a)
    return forwarded(
        _multiply, left, *_integers(a_row=a_row, rows=rows), reals("packed", packed, left), integer("depth", depth),
        written("c", c, left), *_integers(c_row=c_row, columns=columns), _flag(add),
    )  # fmt: skip


@public
def multiply_listed(
    _: Any, a: Any, a_rows: Any, rows: Any, a_columns: Any, packed: Any, depth: Any, c: Any, c_rows: Any, columns: Any,
    add: Any = False,
) -> Definition:  # fmt: skip
    """As `multiply`, with tables: `c[c_rows[i] + j]` gets the sum of `a[a_rows[i] + a_columns[k]] * b[k, j]`."""
    left = reals("a", a)
    return forwarded(
        _multiply_listed, left, offsets("a_rows", a_rows), integer("rows", rows), offsets("a_columns", a_columns),
        reals("packed", packed, left), integer("depth", depth), written("c", c, left), offsets("c_rows", c_rows),
        integer("columns", columns), _flag(add),
    )  # fmt: skip
