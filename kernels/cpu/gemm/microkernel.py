"""The GEMM micro-kernel under matmul, the recurrent cells and all passes of the convolution.

    c[row.c + j] = sum over k of a[row.a + columns[k]] * b[k, j]

It keeps a tile of c in registers. A is never laid out as a matrix: two tables of offsets say where its rows and columns
are. With pixels for rows and (tap, channel) pairs for columns, that is a convolution with no im2col buffer; the other
way round, it is the weight gradient.

Padding is skipped by bit masks. The columns are cut into ranges, and each row and each range has a *padding mask*.
Where the two masks share a bit, A is zero. A tile skips the ranges that share a bit with all of its rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import ROW_VECTORS, TILE_HEIGHTS, TILE_ROWS, TILE_VECTORS

ROW_WORDS = 3  # a row's offset in a, its offset in c, and its padding mask
RANGE_WORDS = 2  # the column at which a range stops, and its padding mask
STRETCH = 8  # columns in one turn of the unrolled loop


@inline
def row_table_words(count: int) -> int:
    return round_up(count, TILE_ROWS) * ROW_WORDS


@inline
def set_row(rows: Ints, index: int, a_offset: int, c_offset: int, mask: int) -> None:
    row = rows + index * ROW_WORDS
    row[0], row[1], row[2] = a_offset, c_offset, mask


@inline
def close_rows(rows: Ints, count: int) -> None:
    """Make a table of `count` >= 1 rows ready for the micro-kernel.

    The last tile is filled with copies of the last row, which compute and store the same values again. The first row
    of each tile gets the bits that the masks of the tile's rows have in common.
    """
    for word in range(count * ROW_WORDS, row_table_words(count)):
        rows[word] = rows[word - ROW_WORDS]
    for first in range(0, count, TILE_ROWS):
        for r in range(first + 1, first + TILE_ROWS):
            rows[first * ROW_WORDS + 2] &= rows[r * ROW_WORDS + 2]


@inline
def extend_ranges(ranges: Ints, count: int, stop: int, mask: int) -> int:
    """Make a table of `count` column ranges cover the columns up to `stop`. Returns the new count."""
    if count == 0 or ranges[count * RANGE_WORDS - 1] != mask:
        count += 1
    ranges[count * RANGE_WORDS - 2], ranges[count * RANGE_WORDS - 1] = stop, mask
    return count


@inline
def list_matrix(
    rows: Ints, count: int, a_row: int, c_row: int, columns: Ints, terms: int, a_column: int, ranges: Ints
) -> None:
    """Fill in the tables of a plain matrix A, with `count` rows and `terms` columns."""
    for i in range(count):
        set_row(rows, i, i * a_row, i * c_row, 0)
    close_rows(rows, count)
    for k in range(terms):
        columns[k] = k * a_column
    extend_ranges(ranges, 0, terms, 0)


class _Arguments(NamedTuple):
    a: Ptr
    columns: Ints
    first: int
    stop: int
    ranges: Ints
    b: Ptr
    c: Ptr
    width: int
    bias: Ptr
    add: int
    spacing: int


_Tiles = Callable[[Ints, int, _Arguments], None]


@inline
def _is_stretch(columns: Ints, k: int, end: int, spacing: int) -> bool:
    return k + STRETCH <= end and columns[k + STRETCH - 1] - columns[k] == (STRETCH - 1) * spacing


def _tiles_of(height: int, vectors: int) -> _Tiles:
    # Evenly spaced columns need no table. That saves an eighth of the instructions, which shows on a shared core.
    widest = vectors == (ROW_VECTORS if height == 1 else TILE_VECTORS)
    unrolls, unrolls_panels = widest and height != TILE_HEIGHTS[0], widest and height == TILE_ROWS

    @inline
    def singly(sums: Any, rows: Any, columns: Ints, k: int, end: int, b: Ptr, spacing: int) -> Any:
        """Add columns `k` up to `end` to the sums, which stay in registers. This and the next are the hot loops."""
        while k < end:
            sums = tile.rank1(sums, rows, columns[k], b + k * vectors * lanes(b))
            k += 1
        return sums

    @inline
    def in_stretches(sums: Any, rows: Any, columns: Ints, k: int, end: int, b: Ptr, spacing: int) -> Any:
        pitch = vectors * lanes(b)
        while k < end:
            stop = end
            if spacing == 1:
                while _is_stretch(columns, k, end, 1):
                    sums = tile.rank_n(sums, rows, columns[k], b + k * pitch, STRETCH, 1)
                    k += STRETCH
                stop = min(k + 1, end)
            elif unrolls_panels and spacing == TILE_ROWS:
                while _is_stretch(columns, k, end, TILE_ROWS):
                    sums = tile.rank_n(sums, rows, columns[k], b + k * pitch, STRETCH, TILE_ROWS)
                    k += STRETCH
            while k < stop:
                sums = tile.rank1(sums, rows, columns[k], b + k * pitch)
                k += 1
        return sums

    multiply = in_stretches if unrolls else singly

    @inline
    def tiles(rows: Ints, count: int, arguments: _Arguments) -> None:
        a, columns, first, stop, ranges, b, c, width, bias, add, spacing = arguments
        while count > 0:
            sums = tile.zeros(a, height, vectors)
            a_rows = tile.listed_rows(sums, a, rows, ROW_WORDS)
            tile.prefetch_rows(sums, tile.listed_rows(sums, c, rows + 1, ROW_WORDS))
            k, column_range, mask = first, ranges, rows[2]
            while k < stop:
                end, skip = stop, 0
                if mask:
                    end, skip = min(column_range[0], stop), column_range[1] & mask
                    column_range += RANGE_WORDS
                if not skip:
                    sums = multiply(sums, a_rows, columns, k, end, b, spacing)
                k = end
            c_rows = tile.listed_rows(sums, c, rows + 1, ROW_WORDS)
            if address_of(bias):
                sums = tile.add_rows(sums, tile.spaced_rows(sums, bias, 0), width)
            if add:
                sums = tile.add_rows(sums, c_rows, width)
            tile.store_rows(sums, c_rows, width)
            rows += height * ROW_WORDS
            count -= height

    return tiles


def _first_that_fits(shapes: list[tuple[int, int]]) -> _Tiles:
    """The tile loop of the first (height, vectors) in `shapes` that is large enough. The last must always be."""
    (height, vectors), *rest = shapes
    tiles = _tiles_of(height, vectors)
    if not rest:
        return tiles
    larger = _first_that_fits(rest)

    @inline
    def choose(rows: Ints, count: int, arguments: _Arguments) -> None:
        if min(count, TILE_ROWS) <= height and arguments.width <= vectors * lanes(arguments.a):
            tiles(rows, count, arguments)
        else:
            larger(rows, count, arguments)

    return choose


@inline
def _next_rows(rows: Ints, count: int) -> int:
    """How many rows to take with one height of tile: the whole tiles, and then the rest.

    The lowest tile has too few sums to keep the FMA units busy. So it and the last whole tile become two of the middle
    height, unless the second of those would start on a row with a mask, which would be that row's alone.
    """
    low, middle, rest = TILE_HEIGHTS[0], TILE_HEIGHTS[1], count % TILE_ROWS
    whole = count - rest
    if whole and 0 < rest <= low and not rows[(whole - TILE_ROWS + middle) * ROW_WORDS + 2]:
        return whole - TILE_ROWS or middle
    return whole or rest


def _microkernel(name: str, tiles: _Tiles) -> Routine:
    def multiply(
        a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, ranges: Ints, b: Ptr, c: Ptr, width: int,
        bias: Ptr, add: int, spacing: int,
    ) -> None:  # fmt: skip
        """Multiply `count` rows of A, in columns `first` up to `stop`, by one packed panel `b` of `width` columns.

        `bias` may be null. The result is added to `c` if `add`, and else replaces it. `ranges` must cover the columns.
        `spacing` is 0, or the distance between columns, if that is the same in stretches of at least `STRETCH`.
        """
        while first < stop and ranges[0] <= first:
            ranges += RANGE_WORDS
        while count > 0:
            part = _next_rows(rows, count)
            tiles(rows, part, _Arguments(a, columns, first, stop, ranges, b, c, width, bias, add, spacing))
            rows += part * ROW_WORDS
            count -= part

    return Routine(multiply, name)


# Kernels are given the address of one of these. Both add a result's terms in the same order. The second has a tile of
# one row, and takes wider panels.
tile_microkernel = _microkernel(
    "tile_microkernel", _first_that_fits([(height, v) for v in range(1, TILE_VECTORS + 1) for height in TILE_HEIGHTS])
)
row_microkernel = _microkernel("row_microkernel", _first_that_fits([(1, v) for v in range(1, ROW_VECTORS + 1)]))
