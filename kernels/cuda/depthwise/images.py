"""The forward pass and the data gradient of a depthwise convolution on channels-last images, in one kernel.

A thread owns a strip of the result, and goes through the rows of the filter that reach it. The threads of a block have
neighbouring rows of the result, so they find most rows of the source in the L1 cache.
"""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

from hotloop.kernels.core import dtypes, layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.cuda.epilogue import inlined
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.indexing import Divisor, divided, dot, rounded_up
from hotloop.kernels.cuda.jit.intrinsics import (
    Quad,
    Value,
    at_most,
    choose,
    fma,
    load_quad,
    loop,
    store_aligned,
    store_quad,
    unrolled,
    when,
    where,
)
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Kernel, Launch, Ptr, variants
from hotloop.kernels.cuda.tuning import DEPTHWISE_THREADS
from hotloop.kernels.cuda.window import image_steps
from hotloop.kernels.formulas.epilogue import Epilogue

from . import loads, strips
from .strips import Geometry, Row, Tile


class Plan(NamedTuple):
    """An array's steps are those of (channel, w, h, d, image)."""

    geometry: Geometry
    lengths: tuple[Divisor, ...]  # of the digits of a thread's number
    images: Any
    multiplier: Any  # the neighbouring channels of the source that are summed into one of the result
    loads_whole: Any  # whether the source and the weights have whole quads
    stores_whole: Any
    add: Any
    source: tuple[Any, ...]
    w: tuple[Any, ...]  # with a filter for each of the `multiplier` in place of the images
    dest: tuple[Any, ...]
    operands: tuple[tuple[Any, ...], ...]  # of the epilogue


def _multiply(tile: Tile, sums: Row, window: Row, weights: Row, present: Any) -> Any:
    """Add the products of one row of taps to a strip. A tap that is not present must not spread a NaN as a 0 would."""

    def with_tap(sums: Row, tap: int) -> Row:
        places = [tile.place(result, tap) for result in range(tile.results)]
        return tuple(
            total if place is None else tuple(map(fma, window[place], weights[tap], total))
            for place, total in zip(places, sums, strict=True)
        )

    for tap, condition in enumerate(present):
        added = functools.partial(with_tap, sums, tap)
        sums = added() if condition is None else when(condition, added, sums)
    return sums


def _strip(tile: Tile, plan: Plan, source: Value, w: Value, channel: Value, position: Any, image: Value) -> Any:
    """The sums of the strip that starts at a position (w, h, d), as a quad for each result."""
    g = plan.geometry
    row = g.axes[0]
    firsts = [strips.first_tap(axis, result) for axis, result in zip(g.axes[1:], position[1:], strict=True)]
    rows, planes = (
        strips.inside(place, axis.advance, axis.size, rounded_up(axis.taps - tap, axis.period))
        for axis, (tap, place) in zip(g.axes[1:], firsts, strict=True)
    )
    if tile.taps == 1:
        firsts.insert(0, strips.first_tap(row, position[0]))
    else:
        firsts.insert(0, (channel.zero, row.origin + (row.offset + position[0] * row.move) // tile.spread))
    chunks = g.chunks.value if tile.is_chunked else 1

    def sums(lane: Any, lanes: int) -> Row:
        def add_row(filter_number: Value, plane: Value, n: Value, totals: Row) -> Any:
            counts = *(divided(n, g.chunks)[::-1] if tile.is_chunked else (0, n)), plane
            taps = [tap + i * a.period.value for (tap, _), i, a in zip(firsts, counts, g.axes, strict=True)]
            places = [place + i * a.advance.value for (_, place), i, a in zip(firsts, counts, g.axes, strict=True)]
            left = at_most(row.taps - taps[0], row.period.value)
            present = [None if tap < tile.certain else left > tap for tap in range(tile.taps)]
            within = strips.each_inside(places[0], g.gap, row.size, tile.window)
            start = source + dot(((channel + lane) * plan.multiplier + filter_number, *places, image), plan.source)
            window = strips.fetch_row(
                start, g.gap.value * plan.source[1], within, strips.blanks(source, tile.window, lanes)
            )
            start = w + dot((channel + lane, *taps, filter_number), plan.w)
            weights = strips.fetch_row(start, plan.w[1], present, strips.blanks(w, tile.taps, lanes))
            return _multiply(tile, totals, strips.widened(source, window), strips.widened(w, weights), present)

        def add_plane(filter_number: Value, plane: Value, totals: Row) -> Any:
            return loop(rows[0] * chunks, rows[1] * chunks, 1, functools.partial(add_row, filter_number, plane), totals)

        def add_filter(filter_number: Value, totals: Row) -> Any:
            return loop(*planes, 1, functools.partial(add_plane, filter_number), totals)

        return loop(channel.zero, plan.multiplier, 1, add_filter, strips.zeros(source, tile.results, lanes))

    return strips.over_channels(plan.loads_whole, (source, w), g.channels - channel, tile.results, sums)


def _plus(a: Quad, b: Quad) -> Quad:
    return tuple(map(operator.add, a, b))


def _store(tile: Tile, plan: Plan, epilogue: str, sums: Any, first: Any, dest: Value, operands: Any) -> None:
    """Apply the epilogue to a strip, and store or add it. `first` has its indices (channel, w, h, d, image)."""
    g, step = plan.geometry, plan.dest[0]
    present = strips.each_inside(first[1], g.pitch, g.axes[0].results, tile.results)
    counts = [where(condition, g.channels - first[0], 0) for condition in present]

    def along(array: Value, steps: Any) -> list[Value]:
        return [
            *itertools.accumulate([g.pitch.value * steps[1]] * (tile.results - 1), initial=array + dot(first, steps))
        ]

    def added() -> tuple[Quad, ...]:
        return tuple(
            map(_plus, results, [load_quad(at, step, count) for at, count in zip(places, counts, strict=True)])
        )

    def at_once() -> None:
        for condition, place, quad in zip(present, places, quads, strict=True):
            when(condition, functools.partial(store_aligned, place, quad))

    def in_parts() -> None:
        for count, place, quad in zip(counts, places, quads, strict=True):
            store_quad(place, step, count, quad)

    places, finished = along(dest, plan.dest), inlined(epilogue)
    others = [(along(operand, steps), steps[0]) for operand, steps in zip(operands, plan.operands, strict=True)]
    results = tuple(finished(quad, [(row[i], step) for row, step in others], counts[i]) for i, quad in enumerate(sums))
    quads = when(plan.add != 0, added, results)
    choose((plan.stores_whole != 0) & loads.are_aligned([dest]), at_once, in_parts)


@variants
def _kernel(dtype: DType, tile: Tile, epilogue: str, operand_count: int) -> Kernel:
    @unrolled
    def run(plan: Plan, n: Value, source: Value, w: Value, bias: Value, dest: Value, operands: Any) -> None:
        plan, n = strips.narrowed((plan, n), tile)
        g = plan.geometry
        quad, h, phase, number, block, d, image = indexing.digits(n, plan.lengths)
        channel, column = g.channel(quad, block), g.start(phase, number, tile)
        count = g.channels - channel

        def work() -> None:
            shift = load_quad(bias + channel, 1, where(bias.present, count, 0))
            sums = tuple(_plus(quad, shift) for quad in _strip(tile, plan, source, w, channel, (column, h, d), image))
            _store(tile, plan, epilogue, sums, (channel, column, h, d, image), dest, operands)

        when((image < plan.images) & (count > 0), work)

    @cuda.jit
    def slide(plan: Plan, source: Ptr, w: Ptr, bias: Ptr, dest: Ptr, operands: tuple[Ptr, ...]) -> None:
        run(plan, cuda.blockIdx.x * DEPTHWISE_THREADS + cuda.threadIdx.x, source, w, bias, dest, operands)

    return Kernel(slide, DEPTHWISE_THREADS)


def _add_step(
    backward: bool, g: Convolution, source: Array, w: Array, dest: Array, bias: Array | None, epilogue: Epilogue,
    add: bool,
) -> None:  # fmt: skip
    """`w` is (filters for a channel, channels, *taps), in the order in which the kernel meets the taps."""
    tile, geometry = strips.cut(g.axes, backward, g.channels, source.dtype, [source, w, dest, *epilogue.operands])
    (_, height, depth), (quads, blocks) = geometry.axes, geometry.quads
    lengths = quads, indexing.divisor(height.results), *geometry.columns, blocks, indexing.divisor(depth.results)
    operands = tuple((indexing.steps(v)[1], *image_steps(v)[1:]) for v in epilogue.operands)  # a channel step may be 0
    flags = int(len(w) == 1 and strips.has_whole_quads(source, w)), int(strips.has_whole_quads(dest)), int(add)
    steps = image_steps(source), image_steps(w), image_steps(dest)
    plan = Plan(geometry, lengths, g.batch, len(w), *flags, *steps, operands)
    threads = g.batch * math.prod(length.value for length in lengths)
    kernel = _kernel(dtypes.widened(source.dtype), tile, epilogue.source, len(operands))
    Launch(kernel, plan, ceil_div(threads, DEPTHWISE_THREADS)).add_step(source, w, bias, dest, epilogue.operands)


def convolve(
    backward: bool, g: Convolution, source: Array, w: Array, dest: Array, bias: Array | None, epilogue: Epilogue,
    add: bool,
) -> None:  # fmt: skip
    """The forward pass or the data gradient, from `source` into `dest`. The channels of both are contiguous.

    Forward, each of a channel's several filters is a launch.
    """
    w = layout.dense(w.reshape(g.channels, -1, *w.shape[2:]).swapaxes(0, 1), layout.channels_last(w.ndim))
    if backward:
        return _add_step(True, g, source, w[:, :, *[slice(None, None, -1)] * len(g.axes)], dest, bias, epilogue, add)
    for j in range(multiplier := len(w)):
        filters = operator.itemgetter((slice(None), slice(j, None, multiplier)))
        shift = None if bias is None else layout.dense(bias[j::multiplier], (0,))
        _add_step(False, g, source, w[j : j + 1], filters(dest), shift, epilogue.viewed(filters), add)
