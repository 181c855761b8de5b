"""The GEMM micro-kernel under matmul, the recurrent cells and all passes of the convolution.

    c[row.c + j] = sum over k of a[row.a + columns[k]] * b[k, j]

It keeps a tile of c in registers. A is never laid out as a matrix: two tables of offsets say where its rows and columns
are. With pixels for rows and (tap, channel) pairs for columns, that is a convolution with no im2col buffer; the other
way round, it is the weight gradient.

Padding is skipped by bit masks. The columns are cut into ranges, and each row and each range has a *padding mask*.
Where the two masks share a bit, A is zero. A tile skips the ranges that share a bit with all of its rows.

A call may have *extras*: a bias, the tile steps of an epilogue, and a region of memory to prefetch.

B may be narrow, and is then widened as it is loaded. With a B of int8, each column of the sums is scaled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ints,
    Ptr,
    address_of,
    as_bytes,
    call,
    itemsize,
    local_ints,
    null,
    pointer_at,
)
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import ROW_VECTORS, TILE_HEIGHTS, TILE_ROWS, TILE_VECTORS

from .epilogue import ADDS_SKIP, GATE, HAS_GATE, HAS_HIGH, HAS_LOW, HIGH, LOW, RESULT, SKIP, STEPS
from .prefetching import REGION_WORDS, Region, describe, describe_nothing, prefetch_turn

ROW_WORDS = 3  # a row's offset in a, its offset in c, and its padding mask
RANGE_WORDS = 2  # the column at which a range stops, and its padding mask
STRETCH = 8  # columns in one turn of the unrolled loop
_LISTED = 4  # and of the one for columns that are not evenly spaced
BIAS, _EPILOGUE, _SCALES, _REGION = range(4)  # the words of the extras, as the micro-kernel is given them
_EXTRA_WORDS = _REGION + REGION_WORDS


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
        r = first + 1
        while rows[first * ROW_WORDS + 2] and r < first + TILE_ROWS:
            rows[first * ROW_WORDS + 2] &= rows[r * ROW_WORDS + 2]
            r += 1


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


class Extras(NamedTuple):
    """What a call does besides the product."""

    bias: Ptr  # or null
    epilogue: Ints  # null, or what `in_tile` returns, for the call that adds the last terms
    ahead: Ptr
    ahead_bytes: int  # how much to prefetch from there


@inline
def multiply_scaled(
    microkernel: int, a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, ranges: Ints,
    b: Ptr | Bytes, c: Ptr, width: int, bias: Ptr, epilogue: Ints, ahead: Region, add: int, spacing: int, scales: Ptr,
) -> None:  # fmt: skip
    """Call the micro-kernel at an address, with a bias and an epilogue as in `Extras`, and a region to prefetch.

    The address is that of the variant for b. Only the one for int8 reads the `scales`.
    """
    words, turns = local_ints(_EXTRA_WORDS), (stop - first) // STRETCH if spacing else (stop - first) // _LISTED
    words[BIAS], words[_EPILOGUE], words[_SCALES] = address_of(bias), address_of(epilogue), address_of(scales)
    describe(ahead, ceil_div(count, TILE_ROWS) * turns, words + _REGION)
    call(microkernel, a, rows, count, columns, first, stop, ranges, as_bytes(b), c, width, words, add, spacing)


@inline
def multiply_and_fetch(
    microkernel: int, a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, ranges: Ints, b: Ptr,
    c: Ptr, width: int, bias: Ptr, epilogue: Ints, ahead: Region, add: int, spacing: int,
) -> None:  # fmt: skip
    """The same, for a b without scales."""
    multiply_scaled(
        microkernel, a, rows, count, columns, first, stop, ranges, b, c, width, bias, epilogue, ahead, add, spacing,
        null(c),
    )  # fmt: skip


@inline
def multiply(
    microkernel: int, a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, ranges: Ints, b: Ptr,
    c: Ptr, width: int, extras: Extras, add: int, spacing: int,
) -> None:  # fmt: skip
    """The same, where what is to be prefetched is contiguous."""
    bias, epilogue = extras.bias, extras.epilogue
    ahead = Region(extras.ahead, 1, extras.ahead_bytes // itemsize(extras.ahead), 0)
    multiply_and_fetch(
        microkernel, a, rows, count, columns, first, stop, ranges, b, c, width, bias, epilogue, ahead, add, spacing
    )


class _Arguments(NamedTuple):
    a: Ptr
    columns: Ints
    first: int
    stop: int
    ranges: Ints
    b: Ptr
    c: Ptr
    width: int
    add: int
    spacing: int
    bias: Ptr
    scales: Ptr
    epilogue: Ints
    region: Ints


_Tiles = Callable[[Ints, int, _Arguments], None]


@inline
def _is_stretch(columns: Ints, k: int, end: int, spacing: int) -> bool:
    return k + STRETCH <= end and columns[k + STRETCH - 1] - columns[k] == (STRETCH - 1) * spacing


@inline
def _operand_rows(sums: Any, rows: Ints, c: Ptr, epilogue: Ints, word: int) -> Any:
    """A tile's rows in an operand that is laid out like the result."""
    return tile.listed_rows(sums, pointer_at(address_of(c) - epilogue[RESULT] + epilogue[word], c), rows + 1, ROW_WORDS)


@inline
def prefetch_operands(sums: Any, rows: Ints, c: Ptr, epilogue: Ints) -> None:
    """Prefetch what `take_steps` will read for the tile of the listed rows."""
    if epilogue[STEPS] & ADDS_SKIP:
        tile.prefetch_rows(sums, _operand_rows(sums, rows, c, epilogue, SKIP))
    if epilogue[STEPS] & HAS_GATE:
        tile.prefetch_rows(sums, _operand_rows(sums, rows, c, epilogue, GATE))


@inline
def take_steps(sums: Any, rows: Ints, c: Ptr, width: int, epilogue: Ints) -> Any:
    """Apply an epilogue's tile steps to the sums of the listed rows."""
    steps = epilogue[STEPS]
    if steps & ADDS_SKIP:
        sums = tile.add_rows(sums, _operand_rows(sums, rows, c, epilogue, SKIP), width)
    if steps & HAS_GATE:
        sums = tile.gate_by_rows(sums, _operand_rows(sums, rows, c, epilogue, GATE), width)
    if steps & HAS_LOW:
        sums = tile.at_least(sums, pointer_at(address_of(epilogue + LOW), c)[0])
    if steps & HAS_HIGH:
        sums = tile.at_most(sums, pointer_at(address_of(epilogue + HIGH), c)[0])
    return sums


def _tiles_of(height: int, vectors: int) -> _Tiles:
    # Evenly spaced columns need no table. That saves an eighth of the instructions, which shows on a shared core.
    widest = vectors == (ROW_VECTORS if height == 1 else TILE_VECTORS)
    unrolls, is_full = widest and height != TILE_HEIGHTS[0], widest and height == TILE_ROWS
    has_extras = height > 1

    @inline
    def singly(sums: Any, rows: Any, k: int, end: int, given: _Arguments) -> Any:
        """Add columns `k` up to `end` to the sums, which stay in registers. This and the next are the hot loops."""
        while k < end:
            sums = tile.rank1(sums, rows, given.columns[k], given.b + k * vectors * lanes(given.b))
            k += 1
        return sums

    @inline
    def in_stretches(sums: Any, rows: Any, k: int, end: int, given: _Arguments) -> Any:
        columns, b, spacing = given.columns, given.b, given.spacing
        pitch = vectors * lanes(b)
        while k < end:
            stop = end
            if spacing == 1:
                while _is_stretch(columns, k, end, 1):
                    if has_extras:
                        prefetch_turn(given.region)
                    sums = tile.rank_n(sums, rows, columns[k], b + k * pitch, STRETCH, 1)
                    k += STRETCH
                stop = min(k + 1, end)
            elif is_full and spacing == TILE_ROWS:
                while _is_stretch(columns, k, end, TILE_ROWS):
                    prefetch_turn(given.region)
                    sums = tile.rank_n(sums, rows, columns[k], b + k * pitch, STRETCH, TILE_ROWS)
                    k += STRETCH
            elif is_full:
                while k + _LISTED <= end:
                    prefetch_turn(given.region)
                    sums = tile.rank_listed(sums, rows, columns + k, b + k * pitch, _LISTED)
                    k += _LISTED
            while k < stop:
                sums = tile.rank1(sums, rows, columns[k], b + k * pitch)
                k += 1
        return sums

    add_columns = in_stretches if unrolls else singly

    @inline
    def tiles(rows: Ints, count: int, given: _Arguments) -> None:
        c, width, stop, epilogue = given.c, given.width, given.stop, given.epilogue
        while count > 0:
            sums = tile.zeros(c, height, vectors)
            a_rows = tile.listed_rows(sums, given.a, rows, ROW_WORDS)
            tile.prefetch_rows(sums, tile.listed_rows(sums, c, rows + 1, ROW_WORDS))
            if has_extras and address_of(epilogue):
                prefetch_operands(sums, rows, c, epilogue)
            k, column_range, mask = given.first, given.ranges, rows[2]
            while k < stop:
                end, skip = stop, 0
                if mask:
                    end, skip = min(column_range[0], stop), column_range[1] & mask
                    column_range += RANGE_WORDS
                if not skip:
                    sums = add_columns(sums, a_rows, k, end, given)
                k = end
            sums = tile.scale_columns(sums, given.b, given.scales, width)
            c_rows = tile.listed_rows(sums, c, rows + 1, ROW_WORDS)
            if has_extras and address_of(given.bias):
                sums = tile.add_rows(sums, tile.spaced_rows(sums, given.bias, 0), width)
            if given.add:
                sums = tile.add_rows(sums, c_rows, width)
            if has_extras and address_of(epilogue):
                sums = take_steps(sums, rows, c, width, epilogue)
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
    def choose(rows: Ints, count: int, given: _Arguments) -> None:
        if min(count, TILE_ROWS) <= height and given.width <= vectors * lanes(given.a):
            tiles(rows, count, given)
        else:
            larger(rows, count, given)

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
    def microkernel(
        a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, ranges: Ints, b: Ptr, c: Ptr, width: int,
        extras: Ints, add: int, spacing: int,
    ) -> None:  # fmt: skip
        """Multiply `count` rows of A, in columns `first` up to `stop`, by one packed panel `b` of `width` columns.

        The result is added to `c` if `add`, and else replaces it. `ranges` must cover the columns. `extras` is null,
        or comes from `multiply`.
        `spacing` is 0, or the distance between columns, if that is the same in stretches of at least `STRETCH`.
        """
        while first < stop and ranges[0] <= first:
            ranges += RANGE_WORDS
        bias, scales, epilogue, region = null(c), null(c), null(extras), local_ints(REGION_WORDS)
        describe_nothing(region)
        if address_of(extras):
            bias, epilogue = pointer_at(extras[BIAS], c), pointer_at(extras[_EPILOGUE], extras)
            scales, region = pointer_at(extras[_SCALES], c), extras + _REGION
        given = _Arguments(a, columns, first, stop, ranges, b, c, width, add, spacing, bias, scales, epilogue, region)
        while count > 0:
            part = _next_rows(rows, count)
            tiles(rows, part, given)
            rows += part * ROW_WORDS
            count -= part

    return Routine(microkernel, name)


# Kernels are given the address of one of these. Both add a result's terms in the same order. The second has a tile of
# one row, takes wider panels, and of the extras uses only the scales.
tile_microkernel = _microkernel(
    "tile_microkernel", _first_that_fits([(height, v) for v in range(1, TILE_VECTORS + 1) for height in TILE_HEIGHTS])
)
row_microkernel = _microkernel("row_microkernel", _first_that_fits([(1, v) for v in range(1, ROW_VECTORS + 1)]))
