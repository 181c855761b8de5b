"""A few rows of a times a b that is not packed. Packing would take longer than the product, so b is read where it is.

Each element of b comes from memory once, in b's own order, and is prefetched while the ones before it are in use.
"""

from collections.abc import Callable

from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Ptr, address_of, itemsize, local_ints
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.tuning import (
    FEW_ROWS_DEPTH,
    LINE_BYTES,
    MOST_DOT_ROWS,
    STRIP_BYTES,
    TILE_BYTES,
    TILE_HEIGHTS,
    TILE_ROWS,
    TILE_VECTORS,
)

from .dots import dot_width, multiply_columns
from .matvec import matvec
from .microkernel import ROW_WORDS, set_row

SUM_ROW_BYTES = STRIP_BYTES + 5 * LINE_BYTES  # the pitch of the sums, which puts their rows in different cache sets
LEAST_RUN_BYTES = 1 << 10  # of the contiguous side of b, below which only a lone row reads it in place
_RUN = 8  # rows of b that are read side by side: no more than the ways of L1, in case they share a set
_TILE_LINES = max(TILE_BYTES // LINE_BYTES, 1)
_TABLE_WORDS = MOST_DOT_ROWS * ROW_WORDS


def _tile_of(height: int) -> Callable[..., None]:
    @inline
    def add_run(x: Ptr, b: Ptr, pitch: int, y: Ptr) -> None:
        """Add the terms of one run of b's rows to a tile of the sums."""
        sums, width = tile.zeros(x, height, TILE_VECTORS), TILE_BYTES // itemsize(x)
        x_rows = tile.spaced_rows(sums, x, FEW_ROWS_DEPTH)
        y_rows = tile.spaced_rows(sums, y, SUM_ROW_BYTES // itemsize(x))
        sums = tile.add_rows(sums, y_rows, width)
        for k in range(_RUN):
            sums = tile.rank1(sums, x_rows, k, b + k * pitch)
        tile.store_rows(sums, y_rows, width)

    return add_run


_LOW, _MIDDLE = TILE_HEIGHTS[:2]
_add_low, _add_middle, _add_full = map(_tile_of, TILE_HEIGHTS)


@inline
def _add_rows(x: Ptr, count: int, depth: int, b: Ptr, pitch: int, width: int, y: Ptr) -> None:
    """The product for a b with contiguous rows. Tiles move along a run of them, and `matvec` takes the edges."""
    panel, y_row = TILE_BYTES // itemsize(y), SUM_ROW_BYTES // itemsize(y)
    columns, terms = width - width % panel, depth - depth % _RUN
    for i in range(count):
        if terms < depth:
            matvec(x + (i * FEW_ROWS_DEPTH + terms), depth - terms, b + terms * pitch, pitch, 1, columns, y + i * y_row)
        else:
            fill(y + i * y_row, columns, 0.0)
        if columns < width:
            matvec(x + i * FEW_ROWS_DEPTH, depth, b + columns, pitch, 1, width - columns, y + (i * y_row + columns))
    for k in range(0, terms, _RUN):
        for j in range(0, columns, panel):
            run = b + (k * pitch + j)
            for ahead in range(_RUN, 2 * _RUN):
                tile.prefetch_lines(address_of(run + ahead * pitch), _TILE_LINES)
            for i in range(0, count, TILE_ROWS):
                left, sums = x + (i * FEW_ROWS_DEPTH + k), y + (i * y_row + j)
                if count - i <= _LOW:
                    _add_low(left, run, pitch, sums)
                elif count - i <= _MIDDLE:
                    _add_middle(left, run, pitch, sums)
                else:
                    _add_full(left, run, pitch, sums)


@inline
def _dot_columns(a: Ptr, a_row: int, count: int, depth: int, b: Ptr, pitch: int, width: int, y: Ptr) -> None:
    """The product for a b with contiguous columns."""
    rows = local_ints(_TABLE_WORDS)
    for i in range(count):
        set_row(rows, i, i * a_row, i * SUM_ROW_BYTES // itemsize(y), 0)
    for j in range(0, width, dot_width(b)):
        multiply_columns(a, rows, count, depth, b + j * pitch, pitch, width - j, y + j)


@routine
def multiply_few_rows(
    a: Ptr, a_row: int, a_column: int, count: int, depth: int, b: Ptr, b_row: int, b_column: int, width: int, x: Ptr,
    y: Ptr,
) -> None:  # fmt: skip
    """`y = a @ b`, for a (count, depth) and b (depth, width) with one stride of 1.

    The rows of y are `SUM_ROW_BYTES` apart. x has room for a lone row. Several rows must be contiguous; and if b's are
    too, the depth is at most `FEW_ROWS_DEPTH`, which is the pitch of x, and x and y have an even number of rows.
    """
    is_long = b_row == 1 and a_column == 1 and depth * itemsize(y) >= LEAST_RUN_BYTES  # and so worth prefetching
    if count == 1 and not is_long:
        copy_block(a, 0, a_column, x, 0, 1, 1, depth, 0)
        matvec(x, depth, b, b_row, b_column, width, y)
    elif b_row == 1:
        _dot_columns(a, a_row, count, depth, b, b_column, width, y)
    else:
        copy_block(a, a_row, 1, x, FEW_ROWS_DEPTH, 1, count, depth, 0)
        _add_rows(x, count, depth, b, b_row, width, y)
