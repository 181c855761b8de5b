"""The weight gradient of a depthwise convolution on channels-last images.

A thread owns one tile of taps in one row of the filter, and sums it over a run of strips of dy. It goes down the rows
of a strip's column, so that the bounds along a row stay the same. A second launch adds the runs.
"""

import functools
import math
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, clip, even_size
from hotloop.kernels.core.problems import Convolution, Slide
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.indexing import Divisor, dot
from hotloop.kernels.cuda.jit.intrinsics import (
    Value,
    at_least,
    at_most,
    below,
    fma,
    loop,
    store_quad,
    unrolled,
    when,
    where,
)
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Kernel, Launch, Ptr, variants
from hotloop.kernels.cuda.tuning import DEPTHWISE_BLOCKS, DEPTHWISE_STRIPS, DEPTHWISE_THREADS
from hotloop.kernels.cuda.window import image_steps

from . import strips
from .strips import Geometry, Row, Tile


class Runs(NamedTuple):
    """A run is some rows of some columns. A column is a strip's place in a row, with a plane and an image."""

    rows: Any
    columns: Any
    all_columns: Any
    planes: Divisor  # of dy
    stride: Divisor  # between its rows, in x


class Plan(NamedTuple):
    """An array's steps are those of (channel, w, h, d, image)."""

    geometry: Geometry
    lengths: tuple[Divisor, ...]  # of the digits of a thread's number
    runs: Runs
    is_whole: Any  # whether dy and x have whole quads
    dy: tuple[Any, ...]
    x: tuple[Any, ...]
    parts: tuple[Any, ...]  # with the runs in place of the images


def _multiply(tile: Tile, sums: Row, window: Row, strip: Row, present: Any) -> Any:
    """Add the products of one strip to a row of taps. An absent result must not spread a NaN, as a 0 would."""

    def added(condition: Value | None, a: Value, b: Value, total: Value) -> Value:
        return fma(a, b, total) if condition is None else where(condition, fma(a, b, total), total)

    for result, condition in enumerate(present):
        pairs = zip(window[result * tile.stride :], sums, strict=False)
        sums = tuple(tuple(map(functools.partial(added, condition), x, strip[result], total)) for x, total in pairs)
    return sums


def _run(tile: Tile, plan: Plan, dy: Value, x: Value, channel: Value, taps: Any, top: Value, first: Value) -> Any:
    """The sums of the tile that starts at the taps (w, h, d), over the run from row `top` and column `first` on."""
    g, runs = plan.geometry, plan.runs
    row, height, depth = g.axes
    origins = [axis.origin + tap * axis.tap_move for axis, tap in zip(g.axes, taps, strict=True)]
    low, high = strips.inside(origins[1], runs.stride, height.size, at_most(top + runs.rows, height.results))

    def sums(lane: Any, lanes: int) -> Row:
        def add_column(column: Value, totals: Row) -> Any:
            phase, number, d, image = indexing.digits(column, (*g.columns, runs.planes))
            start = g.start(phase, number, tile)
            place, plane = origins[0] + start * row.move, origins[2] + d * depth.move
            present = None, *strips.each_inside(start, g.pitch, row.results, tile.results)[1:]
            within = strips.each_inside(place, g.gap, row.size, tile.window)

            def add_strip(h: Value, state: tuple[Row, Row, Row]) -> Any:
                """What is not present stays zero from one strip to the next, which saves clearing it each time."""
                totals, window, strip = state
                at = dy + dot((channel + lane, start, h, d, image), plan.dy)
                strip = strips.fetch_row(at, g.pitch.value * plan.dy[1], present, strip)
                at = x + dot((channel + lane, place, origins[1] + h * height.move, plane, image), plan.x)
                window = strips.fetch_row(at, g.gap.value * plan.x[1], within, window)
                totals = _multiply(tile, totals, strips.widened(x, window), strips.widened(dy, strip), present)
                return totals, window, strip

            state = totals, strips.blanks(x, tile.window, lanes), strips.blanks(dy, tile.results, lanes)
            exists = (start < row.results) & below(plane, depth.size)
            return loop(at_least(low, top), where(exists, high, 0), 1, add_strip, state)[0]

        stop = at_most(first + runs.columns, runs.all_columns)
        return loop(first, stop, 1, add_column, strips.zeros(x, tile.taps, lanes))

    return strips.over_channels(plan.is_whole, (dy, x), g.channels - channel, tile.taps, sums)


@variants
def _kernel(dtype: DType, tile: Tile) -> Kernel:
    @unrolled
    def run(plan: Plan, n: Value, dy: Value, x: Value, parts: Value) -> None:
        # The runs and their sums can outnumber the elements of the images, so they keep 64 bits.
        digits, steps = indexing.digits(n, plan.lengths), plan.parts
        number = digits[-1] * plan.lengths[-1].value + digits[-2]
        plan, (quad, chunk, *outer, block, down, across) = strips.narrowed((plan, digits), tile)
        g, runs = plan.geometry, plan.runs
        channel, taps, first = g.channel(quad, block), (chunk * tile.taps, *outer), across * runs.columns
        count = g.channels - channel

        def work() -> None:
            for i, sums in enumerate(_run(tile, plan, dy, x, channel, taps, down * runs.rows, first)):
                place = parts + dot((channel, taps[0] + i, *outer, number), steps)
                store_quad(place, 1, where(taps[0] + i < g.axes[0].taps, count, 0), sums)

        when((first < runs.all_columns) & (count > 0), work)

    @cuda.jit
    def correlate(plan: Plan, dy: Ptr, x: Ptr, parts: Ptr) -> None:
        run(plan, cuda.blockIdx.x * DEPTHWISE_THREADS + cuda.threadIdx.x, dy, x, parts)

    return Kernel(correlate, DEPTHWISE_THREADS)


def _parts(slides: tuple[Slide, ...], dy: Array, x: Array) -> Array:
    """The sums of each run, as an array (runs, channels, *taps). dy has one filter for each channel of x."""
    channels, taps = x.shape[1], [slide.taps for slide in slides]
    tile, geometry = strips.cut(slides, False, channels, x.dtype, [dy, x])
    (_, height, depth), (quads, blocks) = geometry.axes, geometry.quads
    owners = quads, geometry.chunks, indexing.divisor(height.taps), indexing.divisor(depth.taps), blocks
    threads = math.prod(length.value for length in owners)  # of one run
    columns = math.prod(length.value for length in geometry.columns) * depth.results * len(x)
    length = clip(threads * columns * height.results // (DEPTHWISE_BLOCKS * DEPTHWISE_THREADS), *DEPTHWISE_STRIPS)
    rows = even_size(height.results, length, 1)
    runs = Runs(rows, length // rows, columns, *map(indexing.divisor, (depth.results, height.move)))
    down = ceil_div(height.results, rows)
    count = down * ceil_div(columns, runs.columns)
    parts = layout.empty((count, channels, *taps), layout.widened(x), layout.channels_last(x.ndim))
    steps = map(image_steps, (dy, x, parts))
    plan = Plan(geometry, (*owners, indexing.divisor(down)), runs, int(strips.has_whole_quads(dy, x)), *steps)
    Launch(_kernel(parts.dtype, tile), plan, ceil_div(count * threads, DEPTHWISE_THREADS)).add_step(dy, x, parts)
    return parts


def partial_gradients(g: Convolution, dy: Array, x: Array) -> Array:
    """An array (parts, channels, *taps) whose sum over the parts is the gradient of one filter for each channel."""
    if len(g.axes) > 1:
        return _parts(g.axes, dy, x)
    batch = Slide(g.batch, 1, 1, 1, 0, 0, g.batch)  # the sequences become the rows of one image, so a column has many
    return _parts((batch, *g.axes), dy.swapaxes(0, 1)[None], x.swapaxes(0, 1)[None])[:, :, 0]
