"""Max, average and sum pooling and their gradients, vectorised over the channels, which are adjacent in memory.

Forward, an item owns a box of outputs. Backward, it owns a box of inputs: it clears them and goes through the windows
that reach into the box, in order, so overlapping windows need no atomics. Maxima are found again rather than stored.
A 16-bit gradient is summed in a float32 stage, one image of the box at a time, and then rounded.
"""

import math
from collections.abc import Callable
from typing import Any

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import HALVES, widened
from hotloop.kernels.core.problems import AVERAGE, MAX, SUM, Slide

from .copying import copy_run, fill
from .jit.compiler import inline
from .jit.integers import ceil_div, even_size, round_up
from .jit.memory import Ints, Ptr, Struct, address_of, as_ints, if_narrow, is_narrow, itemsize, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.tile import prefetch_lines
from .simd.vector import Vec, at_least, lanes, splat, where
from .simd.wide import lanes_of, load_like, store_lanes, wide_zeros
from .tuning import BLOCK_BYTES, ITEM_WORK, ITEMS, LINE_BYTES, STREAM_BYTES, UNCACHED_BYTES
from .window import (
    Axis,
    Box,
    Grid,
    Span,
    Strides,
    Window,
    box_at,
    box_count,
    box_pixels,
    inside,
    offset,
    set_grid,
    shrink_box,
    strides_of,
    window_of,
)

_WIDE = 4  # registers of channels that go through a window together
_MOST_READS = 4  # where more windows read each pixel, prefetching for each one costs more than it saves
_FEWEST_ROWS = 8  # of outputs, for whole rows to make enough items
_ELSEWHERE = -1 << 63  # in place of the offset of a pixel that another item owns


@struct
class Plan(Struct):
    kind: int
    window: Window
    x: Strides
    y: Strides  # or of dy
    dx: Strides
    sums: Strides  # of the memory in which dx is summed: dx itself, or the stage
    grid: Grid
    block: int  # channels in an item
    ahead: int  # elements from a window to the one that is prefetched meanwhile, or 0
    most_taps: int  # the most taps of one window that fall inside the image
    stage_at: int  # in scratch, in elements
    schedule: Schedule


def _streams(p: Plan, size: int) -> bool:
    """Whether the forward pass is bound by reading x from memory. The gaps of a slice of channels count too."""
    v = p.window
    spanned = v.batch * v.d.size * v.h.size * v.w.size * p.x.w * size
    reads = p.most_taps / (v.d.stride * v.h.stride * v.w.stride)
    has_whole_lines = v.channels * size >= LINE_BYTES
    return spanned > UNCACHED_BYTES and has_whole_lines and reads <= _MOST_READS and v.h.out >= _FEWEST_ROWS


def _plan(kind: int, slides: tuple[Slide, ...], x: Array, y: Array, dx: Array | None) -> Plan:
    size, is_backward = widened(x.dtype).itemsize, dx is not None
    strides = (strides_of(array.strides, array.itemsize) for array in (x, y, dx, dx) if array is not None)
    p = Plan(kind, window_of(len(y), y.shape[1], slides), *strides)
    v = p.window
    axes = v.d, v.h, v.w
    p.most_taps = math.prod(min(axis.taps, axis.size) for axis in axes)
    set_grid(p.grid, v.batch, *(axis.size if is_backward else axis.out for axis in axes))
    # Backward, a window is visited by each box that it touches, so boxes are much larger than windows.
    pixel = v.channels * size
    most = (
        max(BLOCK_BYTES // pixel, 16 * p.most_taps) if is_backward else max(STREAM_BYTES // (pixel * p.most_taps), 16)
    )
    while box_pixels(p.grid) > most:
        shrink_box(p.grid)
    if not is_backward and _streams(p, x.itemsize):  # boxes are whole rows, and each row of windows prefetches the next
        p.grid.w, p.grid.h = v.w.out, even_size(v.h.out, p.grid.h * p.grid.w // v.w.out, 1)
        p.ahead = v.h.stride * p.x.h
    vectors = v.batch * math.prod(axis.out for axis in axes) * ceil_div(v.channels * size, VECTOR_BYTES)
    work = vectors * (p.most_taps + 2) * 4
    blocks = ceil_div(min(work // (16 * ITEM_WORK) + 1, ITEMS // 2), box_count(p.grid))  # if windows are few and large
    staged = p.grid.d * p.grid.h * p.grid.w if dx is not None and dx.dtype in HALVES else 0  # pixels
    blocks = max(blocks, staged * pixel // BLOCK_BYTES)
    p.block = even_size(v.channels, ceil_div(v.channels, blocks), LINE_BYTES // x.itemsize)
    if staged:
        pitch = min(p.block, v.channels)
        p.sums = Strides(0, 1, p.grid.h * p.grid.w * pitch, p.grid.w * pitch, pitch)
    p.schedule = Schedule(box_count(p.grid) * ceil_div(v.channels, p.block), work=work)
    p.stage_at = round_up(_WIDE * VECTOR_BYTES + 16 * p.most_taps, LINE_BYTES) // size
    p.schedule.scratch_bytes = (p.stage_at + staged * p.sums.w) * size
    return p


@inline
def _taps(axis: Axis, output: int, within: Span) -> Span:
    """The first input, and the number of inputs, that an output's window has within a span."""
    origin = output * axis.stride - axis.before
    first, stop = inside(origin - within.first, axis.dilation, axis.taps, within.length)
    return Span(origin + first * axis.dilation, stop - first)


@inline
def _list_window(v: Window, strides: Strides, n: int, i: int, j: int, k: int, within: Box, offsets: Ints) -> int:
    """List the offsets of the pixels of one output's window, as far as they lie in a box. Returns their number."""
    d, h, w = _taps(v.d, i, within.d), _taps(v.h, j, within.h), _taps(v.w, k, within.w)
    count = 0
    for a in range(d.length):
        for b in range(h.length):
            row = offset(strides, n, d.first + a * v.d.dilation, h.first + b * v.h.dilation, w.first)
            for c in range(w.length):
                offsets[count] = row + c * v.w.dilation * strides.w
                count += 1
    return count


@inline
def _holds(span: Span, position: int) -> bool:
    return (position >= span.first) & (position < span.first + span.length)


@inline
def _list_routes(p: Plan, n: int, i: int, j: int, k: int, box: Box, offsets: Ints, routes: Ints) -> int:
    """`_list_window` for x. It also lists where each pixel is in dx's sums, if it lies in the box."""
    v, whole = p.window, _whole(p.window)
    d, h, w = _taps(v.d, i, whole.d), _taps(v.h, j, whole.h), _taps(v.w, k, whole.w)
    count = 0
    for a in range(d.length):
        for b in range(h.length):
            plane, row = d.first + a * v.d.dilation, h.first + b * v.h.dilation
            source, dest = offset(p.x, n, plane, row, 0), offset(p.sums, n, plane, row, 0)
            owns_row = _holds(box.d, plane) & _holds(box.h, row)
            for c in range(w.length):
                column = w.first + c * v.w.dilation
                offsets[count] = source + column * p.x.w
                routes[count] = dest + column * p.sums.w if owns_row & _holds(box.w, column) else _ELSEWHERE
                count += 1
    return count


@inline
def _share(p: Plan, item: int) -> tuple[Box, int, int]:
    """An item's box, first channel and number of channels."""
    number, block = divmod(item, ceil_div(p.window.channels, p.block))
    return box_at(p.grid, number), block * p.block, min(p.block, p.window.channels - block * p.block)


@inline
def _whole(v: Window) -> Box:
    return Box(Span(0, v.batch), Span(0, v.d.size), Span(0, v.h.size), Span(0, v.w.size))


@inline
def _padded_taps(axis: Axis, output: int) -> int:
    return _taps(axis, output, Span(-axis.before, axis.before + axis.size + axis.after)).length


@inline
def _divisor(p: Plan, i: int, j: int, k: int, count: int) -> float:
    v = p.window
    if p.kind == SUM:
        return 1.0
    return count if p.kind == AVERAGE else float(_padded_taps(v.d, i)) * _padded_taps(v.h, j) * _padded_taps(v.w, k)


def _over_channels(body: Callable[..., None]) -> Callable[..., None]:
    """A loop that calls `body(zero, channel, width, operands)`, where `zero` has the type of the vectors to use."""
    body = inline(body)

    @inline
    def loop(channels: int, operands: Any) -> None:
        wide, double, narrow = wide_zeros(operands[0], _WIDE), wide_zeros(operands[0], 2), wide_zeros(operands[0], 1)
        if channels >= lanes_of(double):
            for c in range(0, channels - lanes_of(wide) + 1, lanes_of(wide)):
                body(wide, c, lanes_of(wide), operands)
            if channels & lanes_of(double):
                body(double, channels & -lanes_of(wide), lanes_of(double), operands)
        if channels & lanes_of(narrow):
            body(narrow, channels & -lanes_of(double), lanes_of(narrow), operands)
        rest = channels & lanes_of(narrow) - 1
        if rest:
            body(narrow, channels - rest, rest, operands)

    return loop


@inline
def _maximum(zero: Vec, x: Ptr, offsets: Ints, count: int, width: int) -> Vec:
    best, magnitudes = splat(zero, -math.inf), zero  # their sum is NaN only if a value is, and costs less than a test
    for t in range(count):
        value = load_like(zero, x + offsets[t], width)
        best, magnitudes = at_least(best, value), magnitudes + abs(value)
    return where(magnitudes != magnitudes, magnitudes, best)


@_over_channels
def _store_maximum(zero: Vec, c: int, width: int, operands: tuple[Ptr, Ints, int, Ptr]) -> None:
    x, offsets, count, y = operands
    store_lanes(y + c, _maximum(zero, x + c, offsets, count, width), width)


@_over_channels
def _store_mean(zero: Vec, c: int, width: int, operands: tuple[Ptr, Ints, int, float, Ptr]) -> None:
    x, offsets, count, divisor, y = operands
    total = zero
    for first in range(0, count, 64):  # in two levels, so that a large window loses little to rounding
        part = zero
        for t in range(first, min(first + 64, count)):
            part += load_like(zero, x + (c + offsets[t]), width)
        total += part
    store_lanes(y + c, total / divisor, width)


@inline
def _unclipped(axis: Axis, within: Span, outputs: Span) -> tuple[int, int]:
    """The range of `outputs` whose windows lie wholly within a span."""
    origin = outputs.first * axis.stride - axis.before - within.first
    first, stop = inside(origin, axis.stride, outputs.length, within.length - (axis.taps - 1) * axis.dilation)
    return outputs.first + first, outputs.first + stop


@inline
def _prefetch_window(x: Ptr, offsets: Ints, count: int, channels: int) -> None:
    for t in range(count):
        for line in range(0, channels * itemsize(x), LINE_BYTES):
            prefetch_lines(address_of(x + offsets[t]) + line, 1)


@Kernel
def forward(item: Item, p: Plan, x: Ptr, y: Ptr) -> None:
    v, (box, first, width), offsets = p.window, _share(p, item.number), as_ints(item.scratch)
    whole, is_max, x_step, y_step = _whole(v), p.kind == MAX, v.w.stride * p.x.w, p.y.w
    x, y = x + first, y + first
    inner, inner_stop = _unclipped(v.w, whole.w, box.w)
    count, divisor = 0, 0.0
    for n in range(box.n.first, box.n.first + box.n.length):
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                source, dest = x, y + offset(p.y, n, i, j, box.w.first)
                for k in range(box.w.first, box.w.first + box.w.length):
                    if inner < k < inner_stop:  # the previous window, shifted
                        source += x_step
                    else:
                        source, count = x, _list_window(v, p.x, n, i, j, k, whole, offsets)
                        divisor = _divisor(p, i, j, k, count)
                    if p.ahead:
                        _prefetch_window(source + p.ahead, offsets, count, width)
                    if is_max:
                        _store_maximum(width, (source, offsets, count, dest))
                    else:
                        _store_mean(width, (source, offsets, count, divisor, dest))
                    dest += y_step


@inline
def _reaching(axis: Axis, inputs: Span) -> Span:
    """The outputs whose windows overlap a span of inputs."""
    span = (axis.taps - 1) * axis.dilation
    first, stop = inside(span - axis.before - inputs.first, axis.stride, axis.out, inputs.length + span)
    return Span(first, stop - first)


@inline
def _add(dx: Ptr, value: Vec, width: int) -> None:
    store_lanes(dx, load_like(value, dx, width) + value, width)


@_over_channels
def _route_to_maximum(zero: Vec, c: int, width: int, operands: tuple[Ptr, Ints, Ints, int, Ptr, Ptr, Ptr]) -> None:
    """Add each lane of dy to the first maximum of the window, if this item owns that."""
    x, offsets, routes, count, dy, dx, unused = operands
    best, gradient = _maximum(zero, x + c, offsets, count, width), load_like(zero, dy + c, width)
    for t in range(count):
        dest = unused if routes[t] == _ELSEWHERE else dx + (c + routes[t])  # LLVM would pack the mask round a branch
        value = load_like(zero, x + (c + offsets[t]), width)
        found = (value == best) | (value != value)
        _add(dest, where(found, gradient, 0.0), width)
        gradient = where(found, 0.0, gradient)


@_over_channels
def _spread(zero: Vec, c: int, width: int, operands: tuple[Ptr, float, Ints, int, Ptr]) -> None:
    dy, divisor, routes, count, dx = operands
    share = load_like(zero, dy + c, width) / divisor
    for t in range(count):
        _add(dx + (c + routes[t]), share, width)


@inline
def _inside_taps(v: Window, i: int, j: int, k: int) -> int:
    whole = _whole(v)
    return _taps(v.d, i, whole.d).length * _taps(v.h, j, whole.h).length * _taps(v.w, k, whole.w).length


@inline
def _round_box(p: Plan, n: int, box: Box, sums: Ptr, dx: Ptr, width: int) -> None:
    """Store one image of a box from the stage."""
    pieces, length = (1, box.w.length * width) if width == p.sums.w == p.dx.w else (box.w.length, width)
    for i in range(box.d.first, box.d.first + box.d.length):
        for j in range(box.h.first, box.h.first + box.h.length):
            for k in range(box.w.first, box.w.first + pieces):
                copy_run(sums + offset(p.sums, n, i, j, k), dx + offset(p.dx, n, i, j, k), length)


@Kernel
def backward(item: Item, p: Plan, dy: Ptr, x: Ptr, dx: Ptr) -> None:
    """The gradient of pooling, for one box of inputs. Averages do not read x, which may then be null."""
    v, (box, first, width) = p.window, _share(p, item.number)
    offsets = as_ints(item.scratch + _WIDE * lanes(dx))  # after a vector that takes what belongs to other items
    dy, x, dx = dy + first, x + first, dx + first
    sums = if_narrow(dx, item.scratch + (p.stage_at - offset(p.sums, 0, box.d.first, box.h.first, box.w.first)), dx)
    is_max, routes = p.kind == MAX, offsets + p.most_taps
    x_step, dy_step, dx_step = v.w.stride * p.x.w, p.y.w, v.w.stride * p.sums.w
    d, h, w = _reaching(v.d, box.d), _reaching(v.h, box.h), _reaching(v.w, box.w)
    inner, inner_stop = _unclipped(v.w, box.w, w)
    pieces, length = (1, box.w.length * width) if width == p.sums.w else (box.w.length, width)
    count, divisor = 0, 0.0
    for n in range(box.n.first, box.n.first + box.n.length):
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                for piece in range(pieces):
                    fill(sums + offset(p.sums, n, i, j, box.w.first + piece), length, 0.0)
        for i in range(d.first, d.first + d.length):
            for j in range(h.first, h.first + h.length):
                source, upstream, dest = x, dy + offset(p.y, n, i, j, w.first), sums
                for k in range(w.first, w.first + w.length):
                    if inner < k < inner_stop:
                        source, dest = source + x_step, dest + dx_step
                    elif is_max:
                        source, dest, count = x, sums, _list_routes(p, n, i, j, k, box, offsets, routes)
                    else:
                        dest, count = sums, _list_window(v, p.sums, n, i, j, k, box, routes)
                        divisor = _divisor(p, i, j, k, _inside_taps(v, i, j, k))
                    if is_max:
                        _route_to_maximum(width, (source, offsets, routes, count, upstream, dest, item.scratch))
                    else:
                        _spread(width, (upstream, divisor, routes, count, dest))
                    upstream += dy_step
        if is_narrow(dx):
            _round_box(p, n, box, sums, dx, width)


def pool(kind: int, axes: tuple[Slide, ...], x: Array, y: Array) -> None:
    """Plan a pooling. In both arrays, the channels of a pixel are adjacent."""
    plan = _plan(kind, axes, x, y, None)
    forward.add_step(x.dtype, plan.schedule, plan, x, y)


def pool_backward(kind: int, axes: tuple[Slide, ...], dy: Array, x: Array | None, dx: Array) -> None:
    """Plan a pooling's gradient. In all arrays, the channels of a pixel are adjacent. Only max pooling needs x."""
    plan = _plan(kind, axes, dx if x is None else x, dy, dx)
    backward.add_step(dx.dtype, plan.schedule, plan, dy, dy.dtype if x is None else x, dx)
