"""All passes of a depthwise convolution on channels-first images, for the common filters.

A thread has one channel, and a tile of results that is some rows of one quad of columns. Its neighbours have the next
quads. It takes that tile through several images, so that the filter, or its gradient, and the bounds stay in registers.
The filter's size, the stride and the remainder of the padding by 4 are compiled in.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import dtypes, layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, clip, even_size
from hotloop.kernels.core.problems import Convolution, Slide
from hotloop.kernels.cuda.epilogue import inlined
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.indexing import Divisor, dot
from hotloop.kernels.cuda.jit.intrinsics import (
    I32,
    I64,
    PTX_HALVES,
    Quad,
    Value,
    at_least,
    at_most,
    cast,
    choose,
    exchanged,
    fma,
    i32,
    load_aligned,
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
from hotloop.kernels.cuda.tuning import (
    DEPTHWISE_BLOCKS,
    DEPTHWISE_IMAGES,
    DEPTHWISE_LONGEST,
    DEPTHWISE_ROWS,
    DEPTHWISE_THREADS,
)
from hotloop.kernels.formulas.epilogue import Epilogue

from . import loads
from .loads import Raw
from .strips import NARROW

_WARP = 32
Window = dict[tuple[int, int], Value]  # by (row, column)


class Side(NamedTuple):
    """One axis of a tile. Result i and tap t meet at `(shift + i * stride + t) / spread` in the source's window."""

    results: int
    taps: int
    stride: int
    spread: int  # the stride, in the data gradient, where only some pairs meet
    shift: int

    def pairs(self) -> list[tuple[int, int, int]]:
        """The result, the tap and the place of each pair that meets."""
        pairs = itertools.product(range(self.results), range(self.taps))
        found = ((i, tap, *divmod(self.shift + i * self.stride + tap, self.spread)) for i, tap in pairs)
        return [(i, tap, place) for i, tap, place, rest in found if not rest]

    def places(self) -> list[int]:
        return sorted({place for _, _, place in self.pairs()})


Tile = tuple[Side, Side]  # down the rows, and along them


def _products(tile: Tile) -> Iterator[Any]:
    """The result, the tap and the place of each product, all as (row, column), in the order of the window's rows."""
    down, along = tile
    for vertical in sorted(down.pairs(), key=lambda pair: pair[2]):
        for horizontal in along.pairs():
            yield zip(vertical, horizontal, strict=True)


class Plan(NamedTuple):
    """Sizes are (rows, columns), and an array's steps are those of (image, channel, row, column)."""

    tiles: tuple[Divisor, Divisor]  # along a row, and down a plane
    outer: Divisor  # the channels; or in the weight gradient, the warps of a channel
    channels: Any
    images: Any
    run: Any  # the images of a thread
    origin: tuple[Any, Any]  # of the first tile's window
    source_size: tuple[Any, Any]
    result_size: tuple[Any, Any]
    is_whole: Any  # whether the rows of both are made of whole quads
    source: tuple[Any, ...]
    result: tuple[Any, ...]
    operands: tuple[tuple[Any, ...], ...] = ()  # of the epilogue


class _Patch(NamedTuple):
    """The part of each image that a thread reads or writes."""

    start: Value  # in the first image
    steps: tuple[Value, ...]
    corner: tuple[Value, ...]
    size: tuple[Value, ...]

    def mask(self, axis: int, count: int) -> Value:
        """A bit for each of the first places on an axis, which is set if that is inside the image."""
        corner, size = i32(self.corner[axis]), i32(self.size[axis])
        start, stop = (at_most(at_least(end, 0), count) for end in (-corner, size - corner))
        start, stop = (cast(end, I32 if count < 32 else I64) for end in (start, stop))
        return (1 << stop) - (1 << start)

    def row(self, image: Value, number: int) -> Value:
        return self.start + image * self.steps[0] + i32(self.steps[2]) * number


class _Reader:
    """Reads some rows and columns of a patch. With `in_quads`, each quad is inside the image or outside as a whole."""

    def __init__(self, patch: _Patch, rows: Sequence[int], columns: Sequence[int], in_quads: bool) -> None:
        vertical, horizontal = patch.mask(0, rows[-1] + 1), patch.mask(1, columns[-1] + 1)
        self.patch, self.masks = patch, {i: where(_bit(vertical, i), horizontal, 0) for i in rows}
        groups = [[*group] for _, group in itertools.groupby(columns, lambda j: j // 4 if in_quads else j)]
        spans = [(first // 4 * 4, 4) if others else (first, 1) for first, *others in groups]
        self.pieces = [(i, j, lanes) for i in rows for j, lanes in spans]  # one for each load
        self.columns = [group[0] for _ in rows for group in groups]  # whose bit tells whether a piece is inside
        self.blank = tuple(loads.blank(patch.start, lanes) for _, _, lanes in self.pieces)

    def fetch(self, image: Value, old: tuple[Raw, ...]) -> tuple[Raw, ...]:
        """The pieces of one image. Those outside it keep the zeros in `old`, which saves clearing them each time.

        In 16 bits they are cleared all the same, since to keep both the raw and the widened values would spill.
        """
        old = self.blank if self.patch.start.type.pointee in PTX_HALVES else old
        return tuple(
            loads.fetch(self.patch.row(image, i) + j, _bit(self.masks[i], column), raw)
            for (i, j, _), column, raw in zip(self.pieces, self.columns, old, strict=True)
        )

    def values(self, fetched: tuple[Raw, ...]) -> Window:
        return {
            (i, column): value
            for (i, j, _), raw in zip(self.pieces, fetched, strict=True)
            for column, value in enumerate(loads.widened(self.patch.start, raw), j)
        }


def _bit(mask: Value, number: int) -> Value:
    return mask & 1 << number != 0


def _patches(tile: Tile, plan: Plan, source: Value, result: Value, channel: Value, numbers: Any) -> list[_Patch]:
    """A thread's window of the source and its tile of the result. `numbers` are the tile's, down and along."""
    corner = tuple(number * side.results for number, side in zip(numbers, tile, strict=True))
    origin = tuple(
        start + number * (side.results * side.stride // side.spread)
        for start, number, side in zip(plan.origin, numbers, tile, strict=True)
    )
    return [
        _Patch(array + (dot((channel, first[0]), steps[1:3]) + first[1]), steps, first, size)
        for array, steps, first, size in (
            (source, plan.source, origin, plan.source_size),
            (result, plan.result, corner, plan.result_size),
        )
    ]


def _while_inside(mask: Value | None, count: int, body: Callable[[int, Any], Any], state: Any, i: int = 0) -> Any:
    """`state = body(i, state)` for each of a tile's rows or columns that is in the image, as the first always is."""
    state = body(i, state)
    if i + 1 == count:
        return state
    rest = functools.partial(_while_inside, mask, count, body, state, i + 1)
    return rest() if mask is None else when(_bit(mask, i + 1), rest, state)


def _over_images(plan: Plan, run: Value, body: Callable[[Value, Any], Any], state: Any) -> Any:
    """`state = body(image, state)` for a run of images."""
    return loop(run * plan.run, at_most((run + 1) * plan.run, plan.images), 1, body, state)


def _in_quads_if_possible(plan: Plan, arrays: Sequence[Value], work: Callable[[bool], Any]) -> Any:
    """`work(in_quads)`, which is compiled both ways, since only a run knows whether the arrays are aligned."""
    is_ragged = ~((plan.is_whole != 0) & loads.are_aligned(arrays))
    return choose(is_ragged, lambda: work(False), lambda: work(True))


@variants
def _convolver(dtype: DType, tile: Tile, is_reversed: bool, add: bool, epilogue: str, operand_count: int) -> Kernel:
    (down, along), finished = tile, inlined(epilogue)
    taps = [*itertools.product(range(down.taps), range(along.taps))][:: -1 if is_reversed else 1]

    @unrolled
    def run(plan: Plan, n: Value, source: Value, w: Value, bias: Value, dest: Value, operands: Any) -> None:
        column, row, channel, number = indexing.digits(n, (*plan.tiles, plan.outer))
        reads, writes = _patches(tile, plan, source, dest, channel, (row, column))
        weights = {tap: (w + channel * len(taps))[i] for i, tap in enumerate(taps)}
        shift = when(bias.present, lambda: bias[channel], bias.zero)
        rows, count = writes.mask(0, down.results), i32(plan.result_size[1] - writes.corner[1])

        def store(in_quads: bool, image: Value, row: int, sums: Window) -> None:
            place, quad = writes.row(image, row), tuple(sums[row, i] for i in range(4))
            indices = image, channel, writes.corner[0] + row, writes.corner[1]
            pairs = zip(operands, plan.operands, strict=True)
            quad = finished(quad, [(operand + dot(indices, steps), steps[3]) for operand, steps in pairs], count)
            if add:
                quad = tuple(map(Value.__add__, quad, load_aligned(place) if in_quads else load_quad(place, 1, count)))
            return store_aligned(place, quad) if in_quads else store_quad(place, 1, count, quad)

        def convolve_images(in_quads: bool) -> None:
            reader = _Reader(reads, down.places(), along.places(), in_quads and along.spread == 1)

            def convolve_image(image: Value, old: tuple[Raw, ...]) -> tuple[Raw, ...]:
                window = reader.values(fetched := reader.fetch(image, old))
                sums: dict[tuple[int, int], Any] = dict.fromkeys(
                    itertools.product(range(down.results), range(4)), shift
                )
                for result, tap, place in _products(tile):
                    sums[result] = fma(window[place], weights[tap], sums[result])
                _while_inside(rows, down.results, lambda row, _: store(in_quads, image, row, sums), None)
                return fetched

            _over_images(plan, number, convolve_image, reader.blank)

        _in_quads_if_possible(plan, (source, dest), convolve_images)

    @cuda.jit
    def slide(plan: Plan, source: Ptr, w: Ptr, bias: Ptr, dest: Ptr, operands: tuple[Ptr, ...]) -> None:
        run(plan, cuda.blockIdx.x * DEPTHWISE_THREADS + cuda.threadIdx.x, source, w, bias, dest, operands)

    return Kernel(slide, DEPTHWISE_THREADS)


@variants
def _correlator(dtype: DType, tile: Tile) -> Kernel:
    """The weight gradient. A warp has one channel, and leaves its sums in `parts`: (channels, warps, taps)."""
    down, along = tile
    taps = [*itertools.product(range(down.taps), range(along.taps))]

    @unrolled
    def run(plan: Plan, n: Value, dy: Value, x: Value, parts: Value) -> None:
        warp, lane = n // _WARP, n % _WARP
        channel, rank = indexing.divided(warp, plan.outer)
        column, row, number = indexing.digits(rank * _WARP + lane, plan.tiles)
        inputs, outputs = _patches(tile, plan, x, dy, channel, (row, column))

        def add_tile(in_quads: bool, upstream: Window, window: Window, sums: Quad) -> Any:
            """A result beyond the image is left out, since its 0 times an infinite x would be NaN."""

            def add_result(i: int, j: int, totals: Quad) -> Quad:
                values = {tap: window[place] for result, tap, place in _products(tile) if result == (i, j)}
                return tuple(fma(values[tap], upstream[i, j], total) for tap, total in zip(taps, totals, strict=True))

            def add_row(i: int, totals: Quad) -> Any:
                columns = None if in_quads else outputs.mask(1, 4)
                return _while_inside(columns, 4, functools.partial(add_result, i), totals)

            return _while_inside(outputs.mask(0, down.results), down.results, add_row, sums)

        def add_images(in_quads: bool) -> Any:
            of_dy = _Reader(outputs, range(down.results), range(4), in_quads)
            of_x = _Reader(inputs, down.places(), along.places(), in_quads)

            def add_image(image: Value, state: Any) -> Any:
                upstream, window = of_dy.fetch(image, state[1]), of_x.fetch(image, state[2])
                return add_tile(in_quads, of_dy.values(upstream), of_x.values(window), state[0]), upstream, window

            return _over_images(plan, number, add_image, ((x.zero,) * len(taps), of_dy.blank, of_x.blank))[0]

        def work() -> None:
            sums = _in_quads_if_possible(plan, (dy, x), add_images)
            for distance in 16, 8, 4, 2, 1:
                sums = tuple(total + exchanged(total, distance) for total in sums)

            def store() -> None:
                for i, total in enumerate(sums):
                    (parts + warp * len(taps))[i] = total

            when(lane == 0, store)

        when(channel < plan.channels, work)

    @cuda.jit
    def correlate(plan: Plan, dy: Ptr, x: Ptr, parts: Ptr) -> None:
        run(plan, cuda.blockIdx.x * DEPTHWISE_THREADS + cuda.threadIdx.x, dy, x, parts)

    return Kernel(correlate, DEPTHWISE_THREADS)


def can_run(g: Convolution, first: Array, second: Array) -> bool:
    """Whether these kernels take a depthwise convolution with these two images: x or dx, and y or dy."""
    slide, rank = g.axes[0], len(g.axes)
    is_common = (rank == 1 and slide.taps <= DEPTHWISE_LONGEST) or (rank == 2 and slide.taps in DEPTHWISE_ROWS)
    return (
        is_common
        and g.filters == g.channels
        and dtypes.widened(first.dtype).itemsize == 4
        and slide.stride <= 2
        and all((s.taps, s.stride, s.dilation) == (slide.taps, slide.stride, 1) for s in g.axes)
        and all(s.size + abs(s.before) + s.out < NARROW // 2 for s in g.axes)
        and all(_steps(image)[3] == 1 and abs(_steps(image)[2]) < NARROW // 32 for image in (first, second))
    )


def _steps(image: Array) -> tuple[int, ...]:
    """Those of (image, channel, row, column). A sequence is one row."""
    return indexing.steps(image if image.ndim == 4 else image[:, :, None])


def _side(slide: Slide, backward: bool, results: int, alignment: int) -> tuple[Side, int]:
    """A side, and the start of the first window. The data gradient convolves dy, spread out, with the reversed taps."""
    stride, spread = (1, slide.stride) if backward else (slide.stride, 1)
    origin, shift = divmod(slide.before - slide.taps + 1 if backward else -slide.before, alignment * spread)
    return Side(results, slide.taps, stride, spread, shift), origin * alignment


def _cut(g: Convolution, backward: bool, source: Array, result: Array) -> tuple[Tile, Plan, int]:
    """The tile, the plan with the channels as `outer`, and the threads of a channel."""
    row, is_spread = g.axes[-1], backward and g.axes[-1].stride > 1
    along, left = _side(row, backward, 4, 1 if is_spread else 4)  # a spread window is too short for whole quads
    down, top = Side(1, 1, 1, 1, 0), 0
    if len(g.axes) == 2:
        down, top = _side(g.axes[0], backward, DEPTHWISE_ROWS[row.taps] * along.spread // along.stride, 1)
    sizes: Any = [(1, *image.shape[2:])[-2:] for image in (source, result)]
    source_size, (height, width) = sizes
    tiles = ceil_div(width, 4), ceil_div(height, down.results)
    run = math.prod(tiles) * g.channels * g.batch // (DEPTHWISE_BLOCKS * DEPTHWISE_THREADS)
    run = even_size(g.batch, clip(run, *DEPTHWISE_IMAGES), 1)
    steps = _steps(source), _steps(result)
    in_quads = [math.gcd(size[1], *step[:3]) % 4 == 0 for size, step in zip(sizes, steps, strict=True)]
    is_whole = int((is_spread or in_quads[0]) and in_quads[1])
    divisors: Any = tuple(map(indexing.divisor, tiles))
    counts = indexing.divisor(g.channels), g.channels, g.batch, run
    plan = Plan(divisors, *counts, (top, left), source_size, (height, width), is_whole, *steps)
    return (down, along), plan, math.prod(tiles) * ceil_div(g.batch, run)


def convolve(
    backward: bool, g: Convolution, source: Array, w: Array, dest: Array, bias: Array | None, epilogue: Epilogue,
    add: bool,
) -> None:  # fmt: skip
    """The forward pass or the data gradient, from `source` into `dest`."""
    tile, plan, threads = _cut(g, backward, source, dest)
    plan = plan._replace(operands=tuple(map(_steps, epilogue.operands)))
    kernel = _convolver(dtypes.widened(source.dtype), tile, backward, add, epilogue.source, len(epilogue.operands))
    w, bias = layout.dense(w, layout.row_major(w.ndim)), None if bias is None else layout.dense(bias, (0,))
    launch = Launch(kernel, plan, ceil_div(threads * g.channels, DEPTHWISE_THREADS))
    launch.add_step(source, w, bias, dest, epilogue.operands)


def partial_gradients(g: Convolution, dy: Array, x: Array) -> Array:
    """An array (parts, channels, *taps) whose sum over the parts is the weight gradient."""
    tile, plan, threads = _cut(g, False, x, dy)
    warps = ceil_div(threads, _WARP)
    parts = layout.empty((g.channels, warps, *(slide.taps for slide in g.axes)), layout.widened(x))
    kernel, blocks = _correlator(parts.dtype, tile), ceil_div(g.channels * warps * _WARP, DEPTHWISE_THREADS)
    Launch(kernel, plan._replace(outer=indexing.divisor(warps)), blocks).add_step(dy, x, parts)
    return parts.swapaxes(0, 1)
