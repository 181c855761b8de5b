"""The register tile that all passes of a depthwise convolution share on channels-last images.

A thread has a quad of channels, and a *strip* of results along a row. For some taps of one row of the filter, it loads
the *window* of the source that the strip reads, once, and multiplies each value by every tap that meets it. Only the
number of those taps and a stride of 1 or 2 are compiled in. Dilation spaces out the strip and the window alike, which
keeps that pattern. Any other geometry takes one tap at a time.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import dtypes, layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, even_size
from hotloop.kernels.core.problems import Slide
from hotloop.kernels.core.strides import byte_span
from hotloop.kernels.cuda.jit.indexing import Divisor, divided, divisor, rounded_up
from hotloop.kernels.cuda.jit.intrinsics import (
    Tree,
    Value,
    at_most,
    choose,
    i32,
    loop,
    when,
    where,
)
from hotloop.kernels.cuda.tuning import DEPTHWISE_QUADS, DEPTHWISE_RESULTS, DEPTHWISE_TAPS
from hotloop.kernels.cuda.window import image_steps

from . import loads

NARROW = 1 << 30  # coordinates and offsets below this are computed in 32 bits
Row = tuple[tuple[Value, ...], ...]  # for each pixel or tap, its lanes: a quad of channels, or one channel


class Tile(NamedTuple):
    """What is compiled in. Result i of a strip and tap t meet at `(i * stride + t) / spread` in the window."""

    results: int
    taps: int = 1
    stride: int = 1
    spread: int = 1  # 2 in the data gradient of a stride of 2, where only every other pair meets
    certain: int = 0  # the taps that always exist. Each later one is tested
    is_chunked: bool = True  # whether a row of the filter may have more taps than the tile
    is_wide: bool = False  # whether indices need 64 bits

    @property
    def window(self) -> int:
        return ((self.results - 1) * self.stride + self.taps - 1) // self.spread + 1

    def place(self, result: int, tap: int) -> int | None:
        """Where in the window a result and a tap meet, if they do."""
        place, rest = divmod(result * self.stride + tap, self.spread)
        return None if rest else place


class Axis(NamedTuple):
    """Result i and tap t meet the source at `origin + (offset + i * move + t * tap_move) / spread`, if that is whole.

    The taps that a result meets are `period` apart, and their places in the source `advance`.
    """

    results: Any
    taps: Any
    size: Any  # of the source
    origin: Any
    offset: Any
    move: Any
    tap_move: Any
    spread: Divisor
    period: Divisor
    advance: Divisor


def _axis(slide: Slide, backward: bool) -> Axis:
    """The data gradient convolves dy, spread out by the stride, with the taps in reverse order."""
    size, taps, stride, dilation, before, _, out = slide
    if not backward:
        return Axis(out, taps, size, -before, 0, stride, dilation, *map(divisor, (1, 1, dilation)))
    common, start = math.gcd(stride, dilation), divmod(before - (taps - 1) * dilation, stride)
    return Axis(size, taps, out, *start, 1, dilation, *map(divisor, (stride, stride // common, dilation // common)))


class Geometry(NamedTuple):
    """How a convolution is cut into strips. Along a row, an axis's `period` and `advance` are those of a whole tile."""

    axes: tuple[Axis, ...]  # three, from the fastest on
    chunks: Divisor  # the tiles of taps in a row of the filter
    pitch: Divisor  # between the results of a strip
    gap: Divisor  # between the places of a window
    first: Any  # the result at which the first strip starts: 0 or -1
    columns: tuple[Divisor, Divisor]  # the strips of a row: those that interleave, and the sets of them
    channels: Any
    quads: tuple[Divisor, Divisor]  # in a channel block, and the blocks

    def start(self, phase: Value, number: Value, tile: Tile) -> Value:
        """The first result of the strip that has these two digits of `columns`."""
        return self.first + phase + number * tile.results * self.pitch.value

    def channel(self, quad: Value, block: Value) -> Value:
        """The first channel of the quad that has these two digits of `quads`."""
        return 4 * (block * self.quads[0].value + quad)


def _needs_64_bits(axes: Sequence[Axis], results: int, arrays: Iterable[Array]) -> bool:
    """The coordinates include those of a strip's results beyond the end of the row."""
    spans = [byte_span(array.shape, layout.element_strides(array), 1) for array in arrays]
    sizes = [stop - start for start, stop in spans]
    for a in axes:
        beyond = 2 * results * max(a.spread.value, a.tap_move)
        sizes.append(a.size + abs(a.origin) + (a.results + beyond) * a.move + a.taps * a.tap_move)
    return max(sizes) >= NARROW


def cut(
    slides: Sequence[Slide], backward: bool, channels: int, dtype: DType, arrays: Iterable[Array]
) -> tuple[Tile, Geometry]:
    """The tile and the strips of a pass. `arrays` are all that its kernel indexes."""
    row, *others = (_axis(s, backward) for s in [*slides[::-1], *[Slide(1, 1, 1, 1, 0, 0, 1)] * (3 - len(slides))])
    itemsize, spread, common = dtypes.widened(dtype).itemsize, row.spread.value, math.gcd(row.move, row.tap_move)
    results, widths = DEPTHWISE_RESULTS[itemsize], DEPTHWISE_TAPS[itemsize]
    is_wide, stride, pitch = _needs_64_bits([row, *others], results, arrays), row.move // common, row.tap_move // common
    has_pattern = stride <= 2 if spread == 1 else spread == 2 and row.tap_move == 1
    fills_strips = pitch == 1 or 2 * row.results >= results * pitch
    if has_pattern and fills_strips and row.taps > 1 and not is_wide:
        taps = next((width for width in widths if width >= row.taps), widths[-1])
        fewest = max([1, *(width for width in widths if width < taps)]) + 1
        tile = Tile(results, taps, stride, spread, 1 if taps == widths[-1] else fewest, taps == widths[-1])
        period = taps if row.taps <= taps else taps - taps % spread  # each chunk must start on a place of the source
        row = row._replace(period=divisor(period), advance=divisor(period * row.tap_move // spread))
        gap, first = row.tap_move, -row.offset
    else:
        tile, pitch, gap, first = Tile(results, is_wide=is_wide), spread, row.move, 0
    columns = divisor(min(pitch, row.results)), divisor(ceil_div(row.results - first, pitch * results))
    block = even_size(quads := ceil_div(channels, 4), DEPTHWISE_QUADS, min(quads, 2))  # two fill a sector of memory
    chunks, blocks = divisor(ceil_div(row.taps, row.period.value)), (divisor(block), divisor(ceil_div(quads, block)))
    return tile, Geometry((row, *others), chunks, divisor(pitch), divisor(gap), first, columns, channels, blocks)


def has_whole_quads(*images: Array) -> bool:
    """Whether every quad of these arrays (N, C, *spatial) is complete and contiguous, and aligned if the first is."""
    layouts = [(image.shape[1], *image_steps(image)) for image in images]
    return all(step == 1 and math.gcd(channels, *others) % 4 == 0 for channels, step, *others in layouts)


# Within a kernel.


def narrowed(tree: Tree, tile: Tile) -> Tree:
    """A kernel's integers in 32 bits, unless the tile is wide."""
    if tile.is_wide:
        return tree
    if isinstance(tree, Divisor):
        return tree._replace(value=i32(tree.value))
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([narrowed(part, tile) for part in tree])
    return i32(tree)


def first_tap(axis: Axis, result: Value) -> tuple[Value, Value]:
    """The first tap that a result meets, or the number of taps if there is none; and its place in the source."""
    start = axis.offset + result * axis.move

    def search() -> tuple[Value, Value]:
        def attempt(tap: Value, found: Value) -> Value:
            return where(divided(start + tap * axis.tap_move, axis.spread)[1] == 0, tap, found)

        tap = loop(start.zero, at_most(axis.period.value, axis.taps), 1, attempt, axis.taps)
        return tap, divided(start + tap * axis.tap_move, axis.spread)[0]

    tap, place = when(axis.spread.value > 1, search, (start.zero, start))
    return tap, axis.origin + place


def inside(place: Value, advance: Divisor, size: Value, count: Any) -> tuple[Value, Value]:
    """The range of those n below `count` for which `place + n * advance` is in the source."""
    stop = at_most(rounded_up(size - place, advance), count)
    return at_most(rounded_up(-place, advance), stop), stop


def each_inside(place: Value, advance: Divisor, size: Value, count: int) -> list[Value]:
    """`inside` as a truth value for each n. They are bits of one word, which one instruction turns into predicates."""
    start, stop = map(i32, inside(place, advance, size, count))
    mask = (1 << stop) - (1 << start)
    return [mask & 1 << n != 0 for n in range(count)]


def zeros(like: Value, count: int, lanes: int) -> Row:
    return ((like.zero,) * lanes,) * count


def blanks(array: Value, count: int, lanes: int) -> Row:
    return (loads.blank(array, lanes),) * count


def fetch_row(pointer: Value, step: Value, present: Iterable[Value | None], otherwise: Row) -> Row:
    """Raw pixels or taps that are `step` apart, and `otherwise` where they are not present. None stands for true."""
    found = []
    for condition, default in zip(present, otherwise, strict=True):
        found.append(loads.fetch(pointer, condition, default))
        pointer += step
    return tuple(found)


def widened(array: Value, row: Row) -> Row:
    return tuple(loads.widened(array, raw) for raw in row)


def over_channels(
    is_whole: Value, pointers: Sequence[Value], count: Value, size: int, sums: Callable[[Any, int], Row]
) -> Row:
    """The `size` quads that `sums(first lane, lanes)` gives, of which `count` lanes exist.

    All four lanes are computed at once if the arrays have whole quads and aligned addresses, and otherwise in turn.
    """

    def one_lane(lane: Value, quads: Row) -> Row:
        pairs = zip(sums(lane, 1), quads, strict=True)
        return tuple(tuple(where(lane == i, new, old) for i, old in enumerate(quad)) for (new,), quad in pairs)

    at_once = (is_whole != 0) & loads.are_aligned(pointers)
    start = zeros(pointers[0], size, 4)
    return choose(at_once, lambda: sums(0, 4), lambda: loop(count.zero, at_most(count, 4), 1, one_lane, start))
