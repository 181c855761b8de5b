"""The geometry of a sliding window, for convolution and pooling. There are always three spatial axes: d, h and w."""

from typing import NamedTuple

from hotloop.kernels.core.problems import Slide
from hotloop.kernels.core.strides import Shape

from .jit.compiler import inline
from .jit.integers import ceil_div
from .jit.memory import Struct, struct


@struct
class Axis(Struct):
    """Output `o` reads, through tap `t`, the input at `o * stride + t * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    out: int


@struct
class Window(Struct):
    batch: int
    channels: int
    d: Axis
    h: Axis
    w: Axis


@struct
class Strides(Struct):
    """The element strides of an array with five axes."""

    n: int
    c: int
    d: int
    h: int
    w: int


@struct
class Grid(Struct):
    """Images of one size, cut into boxes of pixels."""

    batch: int
    depth: int
    height: int
    width: int
    n: int  # the size of a box
    d: int
    h: int
    w: int


class Span(NamedTuple):
    first: int
    length: int


class Box(NamedTuple):
    n: Span
    d: Span
    h: Span
    w: Span


@inline
def set_grid(grid: Grid, batch: int, depth: int, height: int, width: int) -> None:
    """Start with one box that holds everything."""
    grid.batch, grid.depth, grid.height, grid.width = batch, depth, height, width
    grid.n, grid.d, grid.h, grid.w = batch, depth, height, width


@inline
def box_pixels(grid: Grid) -> int:
    return grid.n * grid.d * grid.h * grid.w


@inline
def box_count(grid: Grid) -> int:
    images = ceil_div(grid.batch, grid.n)
    return images * ceil_div(grid.depth, grid.d) * ceil_div(grid.height, grid.h) * ceil_div(grid.width, grid.w)


@inline
def _smaller(total: int, size: int) -> int:
    """The next smaller size that cuts `total` into even parts."""
    return ceil_div(total, ceil_div(total, size - 1 - size // 16))


@inline
def shrink_box(grid: Grid) -> None:
    """Make a box of several pixels a little smaller: fewer images first, and then towards rows that are not short."""
    if grid.n > 1:
        grid.n = _smaller(grid.batch, grid.n)
    elif grid.d > 1 and grid.d >= grid.h and 8 * grid.d >= grid.w:
        grid.d = _smaller(grid.depth, grid.d)
    elif grid.h > 1 and 8 * grid.h >= grid.w:
        grid.h = _smaller(grid.height, grid.h)
    else:
        grid.w = _smaller(grid.width, grid.w)


@inline
def _span(number: int, total: int, size: int) -> tuple[int, Span]:
    rest, part = divmod(number, ceil_div(total, size))
    return rest, Span(part * size, min(size, total - part * size))


@inline
def box_at(grid: Grid, number: int) -> Box:
    number, w = _span(number, grid.width, grid.w)
    number, h = _span(number, grid.height, grid.h)
    number, d = _span(number, grid.depth, grid.d)
    return Box(_span(number, grid.batch, grid.n)[1], d, h, w)


@inline
def offset(strides: Strides, n: int, d: int, h: int, w: int) -> int:
    return n * strides.n + d * strides.d + h * strides.h + w * strides.w


@inline
def inside(origin: int, step: int, count: int, size: int) -> tuple[int, int]:
    """The range of i, within `range(count)`, for which `0 <= origin + i * step < size`. `step` is positive."""
    first = 0 if origin >= 0 else min(ceil_div(-origin, step), count)
    stop = count if origin + (count - 1) * step < size else max(ceil_div(size - origin, step), first)
    return first, stop


def window_of(batch: int, channels: int, axes: tuple[Slide, ...]) -> Window:
    return Window(batch, channels, *[Axis(1, 1, 1, 1, 0, 0, 1)] * (3 - len(axes)), *(Axis(*axis) for axis in axes))


def strides_of(in_bytes: Shape, itemsize: int) -> Strides:
    n, c, *spatial = (stride // itemsize for stride in in_bytes)
    return Strides(n, c, *[0] * (3 - len(spatial)), *spatial)
