"""Sums that stay accurate at any length: of a whole array, and along an axis."""

import math
from collections.abc import Sequence

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Shape, broadcast_steps, dense_strides, merged
from hotloop.kernels.core.views import planner_of

from .copying import stream_span
from .jit.compiler import inline
from .jit.integers import ceil_div, clip, even_size
from .jit.memory import Doubles, Ptr, address_of, as_doubles, itemsize, null, prefetch
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import Vec, lane_sum, lanes, load_first, scalar_sqrt, splat, store, store_first, where
from .simd.wide import lanes_of, load_like, store_lanes, wide_zeros
from .tuning import LINE_BYTES, STREAM_BYTES, STRIP_BYTES, SUM_TERMS

_TERMS = "values", "nonzeros", "magnitudes", "squares"  # what `total` can add up
VALUES, NONZEROS, MAGNITUDES, SQUARES = range(len(_TERMS))
_WIDE, _LEAST_ROWS = 4, 4  # the registers of columns, and the rows, that are summed together


@inline
def _term(x: Vec, kind: int) -> Vec:
    if kind == NONZEROS:
        return where(x == 0.0, x, 1.0)
    return x if kind == VALUES else abs(x) if kind == MAGNITUDES else x * x


@inline
def _add_exactly(high: Vec, low: Vec, term: Vec) -> tuple[Vec, Vec]:
    """Knuth's two-sum, for vectors or scalars: `low` collects the rounding error of `high`."""
    total = high + term
    kept = total - high
    return total, low + ((high - (total - kept)) + (term - kept))


@inline
def _sum_exactly(terms: Ptr, count: int) -> tuple[float, float]:
    high = low = 0.0
    for i in range(count):
        high, low = _add_exactly(high, low, terms[i] + 0.0)
    return high, low


@inline
def _item_sum(item: Item, x: Ptr, count: int, kind: int, scale: float) -> tuple[float, float]:
    """The sum of an item's terms of `x * scale`, and its rounding error. It needs two vectors of scratch."""
    first, length = stream_span(item, count)
    high = low = splat(x, 0.0)
    for i in range(first, first + length, lanes(x)):
        high, low = _add_exactly(high, low, _term(load_first(x + i, count - i) * scale, kind))
    store(item.scratch, high)
    store(item.scratch + lanes(x), low)
    return _sum_exactly(item.scratch, 2 * lanes(x))


@Kernel
def compensated_sum(item: Item, x: Ptr, count: int, kind: int, items: int, result: Doubles) -> None:
    """A sum over `x` in twice its precision, so that terms which cancel give 0."""
    parts = as_doubles(item.shared)
    if item.phase == 1:
        rounded, rest = _sum_exactly(parts, 2 * items)
        result[0] = rounded + rest
    else:
        parts[2 * item.number], parts[2 * item.number + 1] = _item_sum(item, x, count, kind, 1.0)


@Kernel
def extend_norm(item: Item, x: Ptr, count: int, items: int, shrunk: float, earlier: Doubles, result: Doubles) -> None:
    """The L2 norm of x and of any `earlier[0]`. Phase 0 takes each item's norm, and phase 1 the norm of those."""
    norms = as_doubles(item.shared)
    for scale in 1.0, shrunk:  # the second, only if the squares overflow
        if item.phase == 0:
            squares = _item_sum(item, x, count, SQUARES, scale)[0]
        else:
            squares = (earlier[0] * scale) * (earlier[0] * scale) if address_of(earlier) else 0.0
            for i in range(items):
                squares += (norms[i] * scale) * (norms[i] * scale)
        found = scalar_sqrt(squares) / scale
        if squares < math.inf:
            break
    (result if item.phase else norms + item.number)[0] = found


@inline
def _add_rows(zero: Vec, start: Ptr, rows: Ptr, pitch: int, count: int, ahead: int, dest: Ptr, j: int, n: int) -> None:
    """Sum n columns from j on, of some rows and of `start` unless that is null. It prefetches unless `ahead` is 0."""
    total, rows = zero, rows + j
    for k in range(count):
        for line in range(0, lanes_of(zero) if ahead else 0, LINE_BYTES // itemsize(rows)):
            prefetch(rows + (k * pitch + ahead + line))
        total += load_like(zero, rows + k * pitch, n)
    store_lanes(dest + j, total + load_like(zero, start + j, n) if address_of(start) else total, n)


@inline
def _column_sums(rows: Ptr, width: int, count: int) -> Vec:
    """The sum of adjacent rows that are at most one vector wide."""
    total = splat(rows, 0.0)
    for k in range(count):
        total += load_first(rows + k * width, width)
    return total


@inline
def _sum_rows(source: Ptr, pitch: int, terms: int, tile: int, width: int, partial: Ptr, dest: Ptr) -> None:
    """Sum rows of `width` elements, a tile of them at a time, so that they are read nearly in their order."""
    wide, narrow = wide_zeros(source, _WIDE), wide_zeros(source, 1)
    in_wide, in_whole = width & -lanes_of(wide), width & -lanes_of(narrow)
    start = null(partial)
    while terms > 0:
        count, sums = min(tile, terms), partial if tile < terms else dest
        for j in range(0, in_wide, lanes_of(wide)):
            _add_rows(wide, start, source, pitch, count, tile * pitch, sums, j, lanes_of(wide))
        for j in range(in_wide, in_whole, lanes_of(narrow)):
            _add_rows(narrow, start, source, pitch, count, 0, sums, j, lanes_of(narrow))
        if in_whole < width:
            _add_rows(narrow, start, source, pitch, count, 0, sums, in_whole, width - in_whole)
        start, source, terms = partial, source + tile * pitch, terms - tile


@Kernel
def sum_runs(
    item: Item, x: Ptr, out: Ptr, outer: int, length: int, inner: int, run: int, tile: int, width: int, per_item: int
) -> None:
    """`out[i, r, j]` is the sum of `x[i, r * run : (r + 1) * run, j]`, for a dense x of shape (outer, length, inner).

    An item takes `per_item` pairs of (i, r), and up to `width` values of j, for which it needs scratch.
    """
    runs = ceil_div(length, run)
    block, strip = divmod(item.number, ceil_div(inner, width))
    first, j = block * per_item, strip * width
    i, r = divmod(first, runs)
    for pair in range(first, min(first + per_item, outer * runs)):
        source, terms, dest = x + (i * length + r * run) * inner, min(run, length - r * run), out + pair * inner
        if inner == 1:
            part = splat(x, 0.0)
            for k in range(0, terms, lanes(x)):
                part += load_first(source + k, terms - k)
            dest[0] = lane_sum(part)
        elif inner <= lanes(x):
            store_first(dest, _column_sums(source, inner, terms), inner)
        else:
            _sum_rows(source + j, inner, terms, tile, min(width, inner - j), item.scratch, dest + j)
        i, r = (i, r + 1) if r + 1 < runs else (i + 1, 0)


def _schedule(x: Array) -> Schedule:
    nbytes = x.size * layout.widened(x).itemsize
    items, work = ceil_div(nbytes, STREAM_BYTES), nbytes // VECTOR_BYTES * 8
    return Schedule(items, 1, scratch_bytes=2 * VECTOR_BYTES, shared_bytes=16 * items, work=work)


def total(x: Array, of: str) -> Array:
    """Plan the sum of a dense array's "values", "nonzeros", "magnitudes" or "squares", as a float64 vector of one."""
    schedule, result = _schedule(x), planner_of(x).empty((1,), np.dtype(np.float64))
    compensated_sum.add_step(x.dtype, schedule, x, x.size, _TERMS.index(of), schedule.first, result)
    return result


def norm(vectors: Sequence[Array], shrunk: float) -> Array:
    """Plan the L2 norm of all vectors together, in float64. Squares that overflow are taken of `x * shrunk`."""
    result = planner_of(vectors).empty((), np.dtype(np.float64))
    for i, x in enumerate(vectors):
        schedule = _schedule(x)
        extend_norm.add_step(x.dtype, schedule, x, x.size, schedule.first, shrunk, result if i else None, result)
    return result


def broadcast_axes(full: Shape, small: Shape, order: layout.Order) -> list[tuple[int, ...]]:
    """The merged axes of `full` from the fastest on, each with the step of a dense `small`, which may be 0."""
    steps = broadcast_steps(small, dense_strides(small, order, 1), len(full))
    return merged((full[axis], steps[axis]) for axis in reversed(order))


def sum_to(x: Array, shape: Shape, order: layout.Order) -> Array:
    """Sum a non-empty `x` over the axes that are 1 in `shape`. The result is dense in `order`, and may be x.

    The sums of a 16-bit x are float32. Short runs are summed, and then runs of those sums, so the error grows with the
    logarithm of the length.
    """
    x, size = layout.dense(x, order), layout.widened(x).itemsize
    if x.shape == shape:
        return x
    axes = broadcast_axes(x.shape, shape, order)[::-1]
    wide, lengths = _WIDE * VECTOR_BYTES // size, [length for length, _ in axes]
    for axis in sorted((i for i, (_, step) in enumerate(axes) if not step), key=lambda i: -lengths[i]):
        while (length := lengths[axis]) > 1:
            outer, inner = math.prod(lengths[:axis]), math.prod(lengths[axis + 1 :])
            together = wide // math.gcd(wide, inner)  # narrow rows that fill whole vectors, and are summed apart
            if not 1 < inner < wide or length % together or length < together * SUM_TERMS:
                together = 1
            length, inner = length // together, inner * together
            run = min(length, SUM_TERMS * (VECTOR_BYTES // size if inner == 1 else 1))
            lengths[axis] = ceil_div(length, run) * together
            width = even_size(inner, STRIP_BYTES // size, _WIDE * LINE_BYTES // size)
            tile = run if inner <= wide else clip(STRIP_BYTES // (inner * size), _LEAST_ROWS, run)
            per_item = max(STREAM_BYTES // (run * min(inner, width) * size), 1)
            items = ceil_div(outer * ceil_div(length, run), per_item) * ceil_div(inner, width)
            sums = layout.empty((math.prod(lengths),), layout.widened(x))
            schedule = Schedule(items, scratch_bytes=width * size, work=x.size * size // VECTOR_BYTES * 3)
            sum_runs.add_step(x.dtype, schedule, x, sums, outer, length, inner, run, tile, width, per_item)
            x = sums
    return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
