"""Separable linear maps of the spatial axes, vectorised over the channels. Memory bandwidth bounds them.

An item owns a block of columns and channels in some rows of y. For each row, it first blends the rows of x that this
reads into a stage, unless it only copies one. It then makes each pixel as a weighted sum of the stage's pixels.
The stage and the weights are float32 for 16-bit arrays.
"""

import math

import numpy as np

from hotloop.kernels.core.axis_maps import Table, Taps
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import widened

from .copying import copy_run
from .jit.compiler import inline, routine
from .jit.integers import ceil_div, clip, even_size, round_up
from .jit.memory import Ints, Ptr, Struct, address_of, as_ints, null, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import Vec, first_lane, fma, lanes, load, load_first, splat, store, store_first
from .tuning import BLOCK_BYTES, ITEM_WORK, ITEMS, LINE_BYTES, STREAM_BYTES, SUM_TERMS
from .window import Strides, offset, strides_of

_STAGE_BYTES = 16 << 10  # stays in L1 between the two steps
_LEAST_COLUMNS = 8  # in an item, since its neighbours blend the inputs at its edges again


@struct
class Plan(Struct):
    x: Strides
    y: Strides
    depth: int  # of y
    height: int
    width: int
    rows: int  # of y, in all images
    channels: int
    item_rows: int
    item_columns: int
    item_channels: int
    only_copies: int  # whether each column copies one column of x
    shifted: int  # a range of columns that copy neighbouring ones, as the inside of a padded image does
    shifted_stop: int
    weights_at: int  # in scratch, in elements: after the offsets of the rows that are blended come their weights ...
    stage_at: int  # ... and the stage


@inline
def _sum_four(source: Ptr, step: int, indices: Ints, weights: Ptr, first: int, stop: int) -> tuple[Vec, Vec, Vec, Vec]:
    a = b = c = d = splat(source, 0.0)
    for t in range(first, stop):
        at, weight, n = source + indices[t] * step, weights[t], lanes(source)
        a, b = fma(load(at), weight, a), fma(load(at + n), weight, b)
        c, d = fma(load(at + 2 * n), weight, c), fma(load(at + 3 * n), weight, d)
    return a, b, c, d


@inline
def _sum_one(source: Ptr, step: int, indices: Ints, weights: Ptr, first: int, stop: int, width: int) -> Vec:
    total = splat(source, 0.0)
    for t in range(first, stop):
        total = fma(load_first(source + indices[t] * step, width), weights[t], total)
    return total


@routine
def _long_sum(source: Ptr, step: int, indices: Ints, weights: Ptr, first: int, stop: int, dest: Ptr, n: int) -> None:
    """`_sum` in two levels, so that many terms lose little to rounding."""
    for i in range(0, n, lanes(dest)):
        total = splat(source, 0.0)
        for t in range(first, stop, SUM_TERMS):
            total += _sum_one(source + i, step, indices, weights, t, min(t + SUM_TERMS, stop), n - i)
        store_first(dest + i, total, n - i)


@inline
def _sum(source: Ptr, step: int, indices: Ints, weights: Ptr, first: int, stop: int, dest: Ptr, n: int) -> None:
    """`dest[:n]` is the sum of `weights[t] * source[indices[t] * step :][:n]` over a range of t."""
    width, done = lanes(dest), 0
    if stop - first == 2 and n >= width:  # linear interpolation, with its weights in registers
        left, right = source + indices[first] * step, source + indices[first + 1] * step
        a, b = splat(source, weights[first]), splat(source, weights[first + 1])
        for i in range(0, n - width, width):
            store(dest + i, fma(load(right + i), b, load(left + i) * a))
        store(dest + (n - width), fma(load(right + (n - width)), b, load(left + (n - width)) * a))
    elif stop - first > SUM_TERMS:
        _long_sum(source, step, indices, weights, first, stop, dest, n)
    elif n < width:
        store_first(dest, _sum_one(source, step, indices, weights, first, stop, n), n)
    else:
        while done + 4 * width <= n:
            for vector in _sum_four(source + done, step, indices, weights, first, stop):
                store(dest + done, vector)
                done += width
        while done < n:
            at = min(done, n - width)  # the last vector overlaps the one before it, and so needs no mask
            store(dest + at, _sum_one(source + at, step, indices, weights, first, stop, width))
            done += width


@routine
def _map_columns(
    source: Ptr, step: int, starts: Ints, indices: Ints, weights: Ptr, count: int, dest: Ptr, pitch: int, n: int
) -> None:
    """Make `count` pixels of n channels, `pitch` apart. Without weights, each copies the pixel of its one tap."""
    if not address_of(weights):
        indices += starts[0]
        if n == 1:
            for k in range(count):
                dest[k * pitch] = source[indices[k] * step]
        else:
            for k in range(count):
                copy_run(source + indices[k] * step, dest + k * pitch, n)
    elif n >= lanes(dest):
        for k in range(count):
            _sum(source, step, indices, weights, starts[k], starts[k + 1], dest + k * pitch, n)
    else:
        # Masked stores are slow, so a pixel spills into the following ones, where those are still to be made.
        spilling = count - ceil_div(lanes(dest), n) if pitch == n else 0
        for k in range(count):
            first, stop = starts[k], starts[k + 1]
            if stop - first > SUM_TERMS:
                _long_sum(source, step, indices, weights, first, stop, dest + k * pitch, n)
            elif n == 1:
                total = splat(source, 0.0)
                for t in range(first, stop):
                    total = fma(splat(source, source[indices[t] * step]), weights[t], total)
                dest[k * pitch] = first_lane(total)
            else:
                total = _sum_one(source, step, indices, weights, first, stop, n)
                store_first(dest + k * pitch, total, lanes(dest) if k < spilling else n)


@inline
def _map_row(
    p: Plan,
    source: Ptr,
    step: int,
    columns: Ints,
    indices: Ints,
    weights: Ptr,
    first: int,
    stop: int,
    dest: Ptr,
    n: int,
) -> None:
    """Make a range of the pixels of one row of y, from a row of x or from the stage."""
    shifted, shifted_stop = clip(p.shifted, first, stop), clip(p.shifted_stop, first, stop)
    k = first
    if shifted < shifted_stop and step == n and p.y.w == n:
        _map_columns(source, n, columns + k, indices, weights, shifted - k, dest + k * n, n, n)
        copy_run(source + indices[columns[shifted]] * n, dest + shifted * n, (shifted_stop - shifted) * n)
        k = shifted_stop
    _map_columns(source, step, columns + k, indices, weights, stop - k, dest + k * p.y.w, p.y.w, n)


@Kernel
def map_rows(item: Item, p: Plan, starts: Ints, indices: Ints, weights: Ptr, spans: Ints, x: Ptr, y: Ptr) -> None:
    """`spans` has, for each block of columns, the first of the columns of x that it reads, and their number."""
    rest, channel_block = divmod(item.number, ceil_div(p.channels, p.item_channels))
    row_block, column_block = divmod(rest, ceil_div(p.width, p.item_columns))
    channel, first, first_row = channel_block * p.item_channels, column_block * p.item_columns, row_block * p.item_rows
    n, stop = min(p.item_channels, p.channels - channel), min(first + p.item_columns, p.width)
    offsets, factors, stage = as_ints(item.scratch), item.scratch + p.weights_at, item.scratch + p.stage_at
    low, length, columns = spans[2 * column_block], spans[2 * column_block + 1], starts + (p.depth + p.height)
    column_weights = null(weights) if p.only_copies else weights
    rest, j = divmod(first_row, p.height)
    image, i = divmod(rest, p.depth)
    for _ in range(min(p.item_rows, p.rows - first_row)):
        count = 0
        for a in range(starts[i], starts[i + 1]):
            for b in range(starts[p.depth + j], starts[p.depth + j + 1]):
                offsets[count], factors[count] = offset(p.x, image, indices[a], indices[b], 0), weights[a] * weights[b]
                count += 1
        source, step, dest = x + channel, p.x.w, y + (offset(p.y, image, i, j, 0) + channel)
        if count == 1 and factors[0] == 1:
            _map_row(p, source + offsets[0], step, columns, indices, column_weights, first, stop, dest, n)
        else:
            pieces, size = (1, length * n) if step == n else (length, n)
            for k in range(pieces):
                _sum(source + (low + k) * step, 1, offsets, factors, 0, count, stage + k * n, size)
            _map_row(p, stage + -low * n, n, columns, indices, column_weights, first, stop, dest, n)
        j += 1
        if j == p.height:
            image, i, j = (image, i + 1, 0) if i + 1 < p.depth else (image + 1, 0, 0)


def _copied(taps: Taps) -> Table:
    """The input that each position copies, or -1 where it has another number of taps or another weight than 1."""
    firsts = np.minimum(taps.starts[:-1], len(taps.indices) - 1)
    return np.where((np.diff(taps.starts) == 1) & (taps.weights[firsts] == 1), taps.indices[firsts], -1)


def _longest_shift(copied: Table) -> tuple[int, int]:
    """The longest range of positions that copy neighbouring inputs. It is empty if that is too short to matter."""
    edges = np.flatnonzero(np.concatenate([[True], (np.diff(copied) != 1) | (copied[:-1] < 0), [True]]))
    first, stop = edges[np.diff(edges).argmax() :][:2].tolist()
    return (first, stop) if stop - first >= _LEAST_COLUMNS else (0, 0)


def _spans(taps: Taps, width: int, item_columns: int) -> Table:
    firsts, indices = taps.starts[-width - 1 : -1 : item_columns], np.append(taps.indices, taps.indices[-1])
    lows = np.minimum.reduceat(indices, firsts)
    return np.stack([lows, np.maximum.reduceat(indices, firsts) + 1 - lows], 1)


def resample(taps: Taps, x: Array, y: Array) -> None:
    """Plan the maps from x to a non-empty y. In both, the channels of a pixel are adjacent."""
    size, channels = widened(x.dtype).itemsize, x.shape[1]
    depth, height, width = (1, 1, *y.shape[2:])[-3:]
    rows, line = len(y) * depth * height, LINE_BYTES // x.itemsize
    p = Plan(strides_of(x.strides, x.itemsize), strides_of(y.strides, y.itemsize), depth, height, width, rows, channels)
    copied, counts = _copied(taps), np.split(np.diff(taps.starts), [depth, depth + height])
    blends, p.only_copies = bool(copied[:-width].min() < 0), bool(copied[-width:].min() >= 0)
    p.shifted, p.shifted_stop = _longest_shift(copied[-width:])

    blended = len(y) * int(counts[0].sum()) * int(counts[1].sum()) * x.shape[-1] * blends
    work = (blended + rows * (int(counts[2].sum()) + width)) * ceil_div(channels * size, VECTOR_BYTES) * 2
    items = max(min(work // (2 * ITEM_WORK), ITEMS), max(x.nbytes, y.nbytes) // STREAM_BYTES, 1)
    staged = max(_STAGE_BYTES * width // (x.shape[-1] * channels * size), _LEAST_COLUMNS) if blends else width
    p.item_columns = even_size(width, min(staged, max(width * rows // items, _LEAST_COLUMNS)), 1)
    spans = _spans(taps, width, p.item_columns)
    stage = int(spans[:, 1].max()) * blends
    p.item_rows = even_size(rows, max(rows * len(spans) // items, 1), 1)
    boxes = ceil_div(rows, p.item_rows) * len(spans)
    most_channels = min(channels // max(items // boxes, 1), BLOCK_BYTES // (max(stage, 1) * size))
    p.item_channels = even_size(channels, max(most_channels, 4 * line), line)

    most_rows = math.prod(int(count.max()) for count in counts[:2])
    p.weights_at = most_rows * 8 // size
    p.stage_at = round_up(p.weights_at + most_rows, line)
    schedule = Schedule(boxes * ceil_div(channels, p.item_channels), work=work)
    schedule.scratch_bytes = (p.stage_at + stage * p.item_channels) * size
    map_rows.add_step(x.dtype, schedule, p, *taps, spans, x, y)
