"""The inner loops of all depthwise convolutions, over some rows of outputs.

A lane is a channel, and a tile is up to eight neighbouring pixels. A *term* is a run of taps that read neighbouring
pixels of one source row, and so share their loads. A table lists, for each row of outputs, the number of its terms, and
then each one's offset in the source and among the weights. So the rows may lie anywhere: in the image, or in a ring.

Where a vector holds whole groups of g channels, a tile goes through its terms g times, and is rotated within each group
after each round. In round r, lane l pairs input l of its group with output (l + r) % g.
"""

from collections.abc import Callable
from typing import NamedTuple

from hotloop.kernels.cpu.gemm.epilogue import ADDS_SKIP, HAS_GATE, HAS_HIGH, HAS_LOW, HIGH, LOW, STEPS, in_tile
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, null, pointer_at
from hotloop.kernels.cpu.simd.tile import at_least, at_most
from hotloop.kernels.cpu.simd.vector import lanes, load_first, splat
from hotloop.kernels.cpu.window import inside

from .prefetching import take_turn
from .tiles import add_pixels_to, correlate, filled, loaded, rotated, slide, store_pixels

TERM_WORDS = 2
TILE_PIXELS = 8
_TERM_SHAPES = [(3, 1), (3, 2), (2, 1), (1, 1), (5, 1), (5, 2), (7, 1)]  # the taps and strides that have a loop
_SHAPE_BITS = sum(1 << 8 * stride + taps for taps, stride in _TERM_SHAPES)


@inline
def is_one_term(taps: int, stride: int) -> bool:
    """Whether there is a loop for terms with so many taps, at this stride."""
    return taps < 8 and stride <= 2 and _SHAPE_BITS >> 8 * stride + taps & 1 == 1


@inline
def open_row(terms: Ints) -> None:
    """Start the list of terms for a row of outputs."""
    terms[0] = 0


@inline
def add_term(terms: Ints, source: int, weights: int) -> None:
    term = after_row(terms)
    term[0], term[1] = source, weights
    terms[0] += 1


@inline
def after_row(terms: Ints) -> Ints:
    """Where the next row's list starts."""
    return terms + (1 + terms[0] * TERM_WORDS)


@inline
def clamp_of(epilogue: Ints) -> Ints:
    """The epilogue if it only clamps, which can be done in registers wherever the sums go; and else null."""
    return (
        epilogue if address_of(in_tile(epilogue)) and not epilogue[STEPS] & (ADDS_SKIP | HAS_GATE) else null(epilogue)
    )


class Source(NamedTuple):
    """Output o reads, through tap t of a term, pixel `origin + o * stride + t` of a row that has `size` pixels."""

    data: Ptr
    per_pixel: int
    per_vector: int
    origin: int
    size: int


class Filters(NamedTuple):
    """The packed weights and the bias, which may be null; or the sums of their gradients, in whole vectors."""

    data: Ptr
    per_tap: int
    per_vector: int
    group: int  # channels; the weights of a tap's rounds are adjacent vectors
    bias: Ptr
    clamp: Ints  # what `clamp_of` returns


class Outputs(NamedTuple):
    """Rows of results, or of dy. Their channels are contiguous, and have room for whole vectors."""

    data: Ptr
    per_pixel: int
    per_row: int
    rows: int
    pixels: int
    channels: int


_Tiles = Callable[[int, Source, Ints, Filters, Outputs, int, Ints], None]
_Loop = Callable[[int, int, Source, Ints, Filters, Outputs, int, Ints], None]


def _filtering_tiles(pixels: int, taps: int, stride: int) -> _Tiles:
    @inline
    def tiles(at: int, x: Source, terms: Ints, w: Filters, y: Outputs, add: int, prefetchers: Ints) -> None:
        first, step = x.origin + at * stride, lanes(y.data)
        for j in range(y.rows):
            source, weights, dest = x.data + first * x.per_pixel, w.data, y.data + (j * y.per_row + at * y.per_pixel)
            stop = after_row(terms)
            for c in range(0, y.channels, step):
                take_turn(prefetchers)
                if add:
                    sums = loaded(dest + c, y.per_pixel, pixels)
                else:
                    start = load_first(w.bias + c, y.channels - c) if address_of(w.bias) else splat(dest, 0.0)
                    sums = filled(start, pixels)
                turn = 0
                while True:
                    term = terms + 1
                    while address_of(term) != address_of(stop):
                        row = source + term[0], x.per_pixel, -first, x.size - first
                        sums = slide(sums, row, weights + (term[1] + turn * step), w.per_tap, taps, stride)
                        term += TERM_WORDS
                    if w.group == 1:
                        break
                    sums, turn = rotated(sums, w.group), turn + 1
                    if turn == w.group:
                        break
                if address_of(w.clamp):
                    if w.clamp[STEPS] & HAS_LOW:
                        sums = at_least(sums, pointer_at(address_of(w.clamp + LOW), dest)[0])
                    if w.clamp[STEPS] & HAS_HIGH:
                        sums = at_most(sums, pointer_at(address_of(w.clamp + HIGH), dest)[0])
                store_pixels(sums, dest + c, y.per_pixel)
                source, weights = source + x.per_vector, weights + w.per_vector
            terms = stop

    return tiles


def _gradient_tiles(pixels: int, taps: int, stride: int) -> _Tiles:
    @inline
    def tiles(at: int, x: Source, terms: Ints, dw: Filters, dy: Outputs, again: int, prefetchers: Ints) -> None:
        first, step = x.origin + at * stride, lanes(dy.data)
        for j in range(dy.rows):
            source, sums = x.data + first * x.per_pixel, dw.data
            stop, gradients = after_row(terms), dy.data + (j * dy.per_row + at * dy.per_pixel)
            for c in range(0, dy.channels, step):
                take_turn(prefetchers)
                factors, turn = loaded(gradients + c, dy.per_pixel, pixels), 0
                if address_of(dw.bias) and not again:
                    add_pixels_to(factors, dw.bias + c)
                while True:
                    term = terms + 1
                    while address_of(term) != address_of(stop):
                        row = source + term[0], x.per_pixel, -first, x.size - first
                        correlate(factors, row, sums + (term[1] + turn * step), dw.per_tap, taps, stride)
                        term += TERM_WORDS
                    turn += 1
                    if turn == dw.group:
                        break
                    factors = rotated(factors, dw.group)
                source, sums = source + x.per_vector, sums + dw.per_vector
            terms = stop

    return tiles


def _loop_for(name: str, tiles_of: Callable[[int, int, int], _Tiles], taps: int, stride: int) -> Callable[..., None]:
    eight, seven, four, one = (tiles_of(pixels, taps, stride) for pixels in (TILE_PIXELS, 7, 4, 1))

    def loop(
        x_data: Ptr, x_pixel: int, x_vector: int, origin: int, size: int, terms: Ints, w_data: Ptr, w_tap: int,
        w_vector: int, group: int, bias: Ptr, clamp: Ints, y_data: Ptr, y_pixel: int, y_row: int, rows: int,
        pixels: int, channels: int, again: int, prefetchers: Ints,
    ) -> None:  # fmt: skip
        """Cut the rows into tiles. Only a tile of one pixel may have its middle tap in the padding."""
        x, w = Source(x_data, x_pixel, x_vector, origin, size), Filters(w_data, w_tap, w_vector, group, bias, clamp)
        y, at = Outputs(y_data, y_pixel, y_row, rows, pixels, channels), 0
        first, stop = inside(origin + taps // 2, stride, pixels, size + 1 - taps % 2)
        while at < pixels:
            left = stop - at if at >= first else 0
            if left >= TILE_PIXELS and left != 7 * ceil_div(left, TILE_PIXELS):
                eight(at, x, terms, w, y, again, prefetchers)
                at += TILE_PIXELS
            elif left >= 7:
                seven(at, x, terms, w, y, again, prefetchers)
                at += 7
            elif left >= 4:
                four(at, x, terms, w, y, again, prefetchers)
                at += 4
            else:
                one(at, x, terms, w, y, again, prefetchers)
                at += 1

    loop.__name__ = f"{name}_{taps}_taps_at_stride_{stride}"
    return routine(loop)


def _by_shape(name: str, tiles_of: Callable[[int, int, int], _Tiles], shapes: list[tuple[int, int]]) -> _Loop:
    """A function that calls the loop for the taps and the stride that it is given, which are among `shapes`."""
    if not shapes:
        return inline(lambda taps, stride, x, terms, w, y, again, prefetchers: None)
    (loop_taps, loop_stride), *rest = shapes
    loop, others = _loop_for(name, tiles_of, loop_taps, loop_stride), _by_shape(name, tiles_of, rest)

    @inline
    def choose(
        taps: int, stride: int, x: Source, terms: Ints, w: Filters, y: Outputs, again: int, prefetchers: Ints
    ) -> None:
        if taps == loop_taps and stride == loop_stride:
            loop(
                x.data, x.per_pixel, x.per_vector, x.origin, x.size, terms, w.data, w.per_tap, w.per_vector, w.group,
                w.bias, w.clamp, y.data, y.per_pixel, y.per_row, y.rows, y.pixels, y.channels, again, prefetchers,
            )  # fmt: skip
        else:
            others(taps, stride, x, terms, w, y, again, prefetchers)

    return choose


# Both take `(taps, stride, source, terms, filters, outputs, again, prefetchers)`, and give the prefetchers a turn for
# each tile. `again` says that other terms of these outputs came before: the bias is then left out, and results add up.
filter_rows = _by_shape("filter", _filtering_tiles, _TERM_SHAPES)
add_gradients = _by_shape("gradient", _gradient_tiles, _TERM_SHAPES)
