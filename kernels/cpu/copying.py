"""Strided copies: packing, changes of memory order or of dtype, and adding one array to another."""

import math
from collections.abc import Callable

import numpy as np

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.core.layout import element_strides
from hotloop.kernels.core.strides import merged
from hotloop.kernels.core.views import as_array

from .jit.compiler import inline, routine
from .jit.integers import ceil_div, even_size, round_up
from .jit.memory import Ints, Ptr, address_of, as_bytes, itemsize, prefetch, wide_size
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.tile import transpose_square
from .simd.vector import copy_vector, fma, lanes, load_first, splat, store_first
from .tuning import LINE_BYTES, STREAM_BYTES, TILE_BYTES

_ROWS_AHEAD = 4  # the hardware prefetcher does not follow rows that are far apart
_LEAST_BLOCK = 256  # elements that repay the cost of finding an item's place


@inline
def fill(dest: Ptr, count: int, value: float) -> None:
    for i in range(0, count, lanes(dest)):
        store_first(dest + i, splat(dest, value), count - i)


@inline
def copy_run(source: Ptr, dest: Ptr, count: int) -> None:
    step = lanes(dest)
    if count < step:
        for i in range(count):
            dest[i] = source[i]
    else:
        for i in range(0, count - step, step):
            copy_vector(source + i, dest + i)
        copy_vector(source + (count - step), dest + (count - step))  # overlaps the vector before it: no mask needed


def _transposer(size: int) -> Callable[..., None]:
    @inline
    def transpose(source: Ptr, source_step: int, dest: Ptr, dest_step: int, rows: int, columns: int) -> None:
        """`dest[j, i] = source[i, j]`, with at least `size` bytes each way. The last squares overlap the others.

        It runs along the longer side, so that few memory streams are open, and prefetches those of the next run.
        """
        step, down = size // wide_size(dest), rows > columns
        short, long, apart = (columns, rows, dest_step) if down else (rows, columns, source_step)
        streams, width = (as_bytes(dest), itemsize(dest)) if down else (as_bytes(source), itemsize(source))
        for run in range(0, short, step):
            across = min(run, short - step)
            for place in range(0, long, step):
                if place * width % LINE_BYTES == 0:
                    for stream in range(run + step, min(run + 2 * step, short)):
                        prefetch(streams + (stream * apart + place) * width)
                i, j = (min(place, long - step), across) if down else (across, min(place, long - step))
                transpose_square(
                    source + (i * source_step + j), source_step, dest + (j * dest_step + i), dest_step, size
                )

    return transpose


_transpose, _transpose_small = _transposer(VECTOR_BYTES), _transposer(16)


@routine
def copy_block(
    source: Ptr, s_row: int, s_column: int, dest: Ptr, d_row: int, d_column: int, rows: int, columns: int, add: int
) -> None:
    """Set (or add to) `dest[i * d_row + j * d_column]` from `source[i * s_row + j * s_column]`."""
    if columns == 1 or (d_row == 1 and rows > 1):  # let the columns be dest's contiguous axis, if it has one
        rows, columns, s_row, s_column, d_row, d_column = columns, rows, s_column, s_row, d_column, d_row
    if s_column == 1 and d_column == 1:
        if s_row == columns and d_row == columns:
            rows, columns = 1, rows * columns
        for i in range(rows):
            s, d = source + i * s_row, dest + i * d_row
            if add:
                for j in range(0, columns, lanes(dest)):
                    store_first(d + j, load_first(d + j, columns - j) + load_first(s + j, columns - j), columns - j)
            else:
                copy_run(s, d, columns)
    elif s_row == 1 and d_column == 1 and min(rows, columns) >= lanes(dest) and not add:
        _transpose(source, s_column, dest, d_row, columns, rows)
    elif s_row == 1 and d_column == 1 and min(rows, columns) * wide_size(dest) >= 16 and not add:
        _transpose_small(source, s_column, dest, d_row, columns, rows)
    elif s_column == 0 and d_column == 1 and not add:
        for i in range(rows):
            fill(dest + i * d_row, columns, source[i * s_row])
    else:
        if columns < min(rows, lanes(dest)):  # keep the inner loop long
            rows, columns, s_row, s_column, d_row, d_column = columns, rows, s_column, s_row, d_column, d_row
        for i in range(rows):
            s, d = source + i * s_row, dest + i * d_row
            for j in range(columns):
                d[j * d_column] = d[j * d_column] + s[j * s_column] if add else s[j * s_column]


@inline
def deal_columns(source: Ptr, s_row: int, rows: int, columns: int, dest: Ptr, width: int, apart: int) -> int:
    """Cut contiguous rows into dense matrices `width` wide and `apart` apart, reading the source in its own order.

    `width` is a constant number of whole vectors. Returns how many columns filled whole matrices; the rest is left.
    """
    done = columns // width * width
    for i in range(rows):
        s, d = source + i * s_row, dest + i * width
        for j in range(0, done, width):
            prefetch(s + (j + _ROWS_AHEAD * s_row))
            copy_run(s + j, d, width)
            d += apart
    return done


@routine
def pack_panels(
    source: Ptr, s_row: int, s_column: int, rows: int, columns: int, dest: Ptr, depth: int, at: int
) -> None:
    """Copy a matrix to rows `at` onwards of a packed B that has `depth` rows.

    A packed B is a row of panels, each a row-major matrix one tile wide; the last is only as many whole vectors wide as
    it needs to be. The lanes beyond `columns` hold anything: they feed only lanes of a tile that are never stored.
    """
    step, full = lanes(dest), TILE_BYTES // wide_size(dest)
    done = 0
    if s_column == 1:
        done = deal_columns(source, s_row, rows, columns, dest + at * full, full, full * depth)
    for j in range(done, columns, full):
        width = min(full, columns - j)
        pitch = round_up(width, step)
        copy_block(source + j * s_column, s_row, s_column, dest + (j * depth + at * pitch), pitch, 1, rows, width, 0)


@Kernel
def strided(item: Item, source: Ptr, dest: Ptr, axes: Ints, rank: int, rows: int, columns: int, add: int) -> None:
    """Copy or add an array of `rank` >= 2 axes. `axes` holds each one's length, source stride and dest stride.

    An item is a block of `rows` x `columns` in the last two axes.
    """
    row, column = axes + 3 * (rank - 2), axes + 3 * (rank - 1)
    rest, j = divmod(item.number, ceil_div(column[0], columns))
    rest, i = divmod(rest, ceil_div(row[0], rows))
    i, j = i * rows, j * columns
    source += i * row[1] + j * column[1]
    dest += i * row[2] + j * column[2]
    for axis in range(rank - 3, -1, -1):
        rest, index = divmod(rest, axes[3 * axis])
        source += index * axes[3 * axis + 1]
        dest += index * axes[3 * axis + 2]
    height, width = min(rows, row[0] - i), min(columns, column[0] - j)
    copy_block(source, row[1], column[1], dest, row[2], column[2], height, width, add)


@inline
def stream_span(item: Item, count: int) -> tuple[int, int]:
    """The first element and the length of an element-wise kernel's item, in arrays of `count` elements."""
    size = STREAM_BYTES // itemsize(item.scratch)
    return item.number * size, min(size, count - item.number * size)


@Kernel
def scaled_sum(item: Item, x: Ptr, a: float, y: Ptr, b: float, out: Ptr, count: int) -> None:
    """`out = a * x + b * y`, on contiguous arrays. `out` may be either input, and y null."""
    first, length = stream_span(item, count)
    for i in range(first, first + length, lanes(x)):
        n = count - i
        value = load_first(x + i, n) * a
        store_first(out + i, fma(load_first(y + i, n), b, value) if address_of(y) else value, n)


def copy(source: Array, dest: Array, add: bool) -> None:
    """Set, or add to, `dest` from an array of the same shape. Any strides will do."""
    if not dest.size:
        return
    given = zip(dest.shape, element_strides(source), element_strides(dest), strict=True)
    axes = merged(sorted(given, key=lambda axis: abs(axis[2])))[::-1]
    axes = [(1, 0, 0)] * (2 - len(axes)) + axes
    # The last axis is the fastest of dest. Put the source's fastest before it, so that a block is local in both.
    fastest = min(axes[:-1], key=lambda axis: abs(axis[1]) or math.inf)
    if min(fastest[0], axes[-1][0]) < 4:  # too short to transpose in registers, so it may as well make a larger block
        fastest = min(axes[:-1], key=lambda axis: (-min(axis[0] * axes[-1][0], _LEAST_BLOCK), abs(axis[1]) or math.inf))
    axes.remove(fastest)
    axes.insert(-1, fastest)
    height, width, block = axes[-2][0], axes[-1][0], STREAM_BYTES // dest.itemsize
    columns = even_size(width, block // min(height, 64), 16)
    rows = even_size(height, block // columns, 16 if height > 1 else 1)
    items = math.prod(axis[0] for axis in axes[:-2]) * ceil_div(height, rows) * ceil_div(width, columns)
    schedule = Schedule(items, work=dest.size * widened(dest.dtype).itemsize // VECTOR_BYTES * 4)
    strided.add_step(dest.dtype, schedule, source, dest, np.array(axes, np.int64), len(axes), rows, columns, bool(add))


def fill_with(dest: Array, value: float) -> None:
    """Set every element to a number, which may be a run-time one."""
    copy(np.broadcast_to(as_array(value, dest), dest.shape), dest, False)


def combine(x: Array, a: float, y: Array | None, b: float, out: Array) -> None:
    """`out = a * x + b * y`, for contiguous vectors."""
    schedule = Schedule(ceil_div(out.nbytes, STREAM_BYTES), work=out.nbytes // VECTOR_BYTES * 4)
    scaled_sum.add_step(out.dtype, schedule, x, a, y, b, out, out.size)
