"""Max, average and sum pooling and their gradients, on channels-last arrays, vectorised over the channels.

Forward, an item owns a box of outputs. Backward, it owns a box of inputs: it clears them and goes through the windows
that reach into the box, in order, so overlapping windows need no atomics. Maxima are found again rather than stored.
"""

import math
from collections.abc import Callable
from typing import Any

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.problems import AVERAGE, MAX, SUM, Slide

from .copying import fill
from .jit.compiler import inline
from .jit.integers import ceil_div, even_size
from .jit.memory import Ints, Ptr, Struct, as_ints, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import Vec, at_least, lanes, load_first, splat, store_first, where
from .tuning import BLOCK_BYTES, ITEM_WORK, ITEMS, LINE_BYTES, STREAM_BYTES
from .window import (
    Axis,
    Box,
    Grid,
    Span,
    Window,
    box_at,
    box_count,
    box_pixels,
    inside,
    set_grid,
    shrink_box,
    window_of,
)


@struct
class Plan(Struct):
    kind: int
    window: Window
    grid: Grid
    block: int  # channels in an item
    most_taps: int  # the most taps of one window that fall inside the image
    schedule: Schedule


def _plan(kind: int, is_backward: bool, size: int, window: Window) -> Plan:
    p = Plan(kind, window)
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
    vectors = v.batch * math.prod(axis.out for axis in axes) * ceil_div(v.channels * size, VECTOR_BYTES)
    work = vectors * (p.most_taps + 2) * 4
    blocks = ceil_div(min(work // (16 * ITEM_WORK) + 1, ITEMS // 2), box_count(p.grid))  # if windows are few and large
    p.block = even_size(v.channels, ceil_div(v.channels, blocks), LINE_BYTES // size)
    p.schedule = Schedule(box_count(p.grid) * ceil_div(v.channels, p.block), scratch_bytes=16 * p.most_taps, work=work)
    return p


@inline
def _taps(axis: Axis, output: int, within: Span) -> Span:
    """The first input, and the number of inputs, that an output's window has within a span."""
    origin = output * axis.stride - axis.before
    first, stop = inside(origin - within.first, axis.dilation, axis.taps, within.length)
    return Span(origin + first * axis.dilation, stop - first)


@inline
def _list_window(v: Window, n: int, i: int, j: int, k: int, within: Box, offsets: Ints) -> int:
    """List where in x the pixels of one output's window are, as far as they lie in a box. Returns their number."""
    d, h, w = _taps(v.d, i, within.d), _taps(v.h, j, within.h), _taps(v.w, k, within.w)
    count = 0
    for a in range(d.length):
        for b in range(h.length):
            row = (n * v.d.size + d.first + a * v.d.dilation) * v.h.size + h.first + b * v.h.dilation
            for c in range(w.length):
                offsets[count] = (row * v.w.size + w.first + c * v.w.dilation) * v.channels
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


@inline
def _output_at(v: Window, n: int, i: int, j: int, k: int) -> int:
    return (((n * v.d.out + i) * v.h.out + j) * v.w.out + k) * v.channels


def _over_channels(body: Callable[..., None]) -> Callable[..., None]:
    """A loop that calls `body(channel, width, operands)`. For whole vectors the width is a constant: no masks."""
    body = inline(body)

    @inline
    def loop(channels: int, operands: Any) -> None:
        step = lanes(operands[0])
        for c in range(0, channels - step + 1, step):
            body(c, step, operands)
        if channels % step:
            body(channels - channels % step, channels % step, operands)

    return loop


@inline
def _maximum(x: Ptr, offsets: Ints, count: int, width: int) -> Vec:
    best = nan = splat(x, -math.inf)  # two short dependency chains
    for t in range(count):
        value = load_first(x + offsets[t], width)
        best, nan = at_least(best, value), where(value != value, value, nan)
    return at_least(nan, best)


@_over_channels
def _store_maximum(c: int, width: int, operands: tuple[Ptr, Ints, int, Ptr]) -> None:
    x, offsets, count, y = operands
    store_first(y + c, _maximum(x + c, offsets, count, width), width)


@_over_channels
def _store_mean(c: int, width: int, operands: tuple[Ptr, Ints, int, float, Ptr]) -> None:
    x, offsets, count, divisor, y = operands
    total = splat(x, 0.0)
    for first in range(0, count, 64):  # in two levels, so that a large window loses little to rounding
        part = splat(x, 0.0)
        for t in range(first, min(first + 64, count)):
            part += load_first(x + (c + offsets[t]), width)
        total += part
    store_first(y + c, total / divisor, width)


@inline
def _unclipped(axis: Axis, within: Span, outputs: Span) -> tuple[int, int]:
    """The range of `outputs` whose windows lie wholly within a span."""
    origin = outputs.first * axis.stride - axis.before - within.first
    first, stop = inside(origin, axis.stride, outputs.length, within.length - (axis.taps - 1) * axis.dilation)
    return outputs.first + first, outputs.first + stop


@Kernel
def forward(item: Item, p: Plan, x: Ptr, y: Ptr) -> None:
    v, (box, first, width), offsets = p.window, _share(p, item.number), as_ints(item.scratch)
    whole, channels, is_max = _whole(v), v.channels, p.kind == MAX
    x, y = x + first, y + first
    inner, inner_stop = _unclipped(v.w, whole.w, box.w)
    count, divisor = 0, 0.0
    for n in range(box.n.first, box.n.first + box.n.length):
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                source, dest = x, y + _output_at(v, n, i, j, box.w.first)
                for k in range(box.w.first, box.w.first + box.w.length):
                    if inner < k < inner_stop:  # the previous window, shifted
                        source += v.w.stride * channels
                    else:
                        source, count = x, _list_window(v, n, i, j, k, whole, offsets)
                        divisor = _divisor(p, i, j, k, count)
                    if is_max:
                        _store_maximum(width, (source, offsets, count, dest))
                    else:
                        _store_mean(width, (source, offsets, count, divisor, dest))
                    dest += channels


@inline
def _reaching(axis: Axis, inputs: Span) -> Span:
    """The outputs whose windows overlap a span of inputs."""
    span = (axis.taps - 1) * axis.dilation
    first, stop = inside(span - axis.before - inputs.first, axis.stride, axis.out, inputs.length + span)
    return Span(first, stop - first)


@inline
def _add(dx: Ptr, value: Vec, width: int) -> None:
    store_first(dx, load_first(dx, width) + value, width)


@_over_channels
def _route_to_maximum(c: int, width: int, operands: tuple[Ptr, Ints, int, Ints, int, Ptr, Ptr]) -> None:
    """Add each lane of dy to the first maximum of the window, if that is among the `owned` pixels."""
    x, offsets, count, owned, owned_count, dy, dx = operands
    best, gradient, mine = _maximum(x + c, offsets, count, width), load_first(dy + c, width), 0
    for t in range(count):
        value = load_first(x + (c + offsets[t]), width)
        found = (value == best) | (value != value)
        share, gradient = where(found, gradient, 0.0), where(found, 0.0, gradient)
        if owned_count == count or (mine < owned_count and owned[mine] == offsets[t]):
            _add(dx + (c + offsets[t]), share, width)
            mine += 1


@_over_channels
def _spread(c: int, width: int, operands: tuple[Ptr, float, Ints, int, Ptr]) -> None:
    dy, divisor, owned, owned_count, dx = operands
    share = load_first(dy + c, width) / divisor
    for t in range(owned_count):
        _add(dx + (c + owned[t]), share, width)


@Kernel
def backward(item: Item, p: Plan, dy: Ptr, x: Ptr, dx: Ptr) -> None:
    """The gradient of pooling, for one box of inputs. Averages do not read x, which may then be null."""
    v, (box, first, width), offsets = p.window, _share(p, item.number), as_ints(item.scratch)
    dy, x, dx = dy + first, x + first, dx + first
    whole, channels, is_max, owned = _whole(v), v.channels, p.kind == MAX, offsets + p.most_taps
    d, h, w = _reaching(v.d, box.d), _reaching(v.h, box.h), _reaching(v.w, box.w)
    inner, inner_stop = _unclipped(v.w, box.w, w)
    count, owned_count, divisor = 0, 0, 0.0
    for n in range(box.n.first, box.n.first + box.n.length):
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                row = ((n * v.d.size + i) * v.h.size + j) * v.w.size + box.w.first
                pieces, length = (1, box.w.length * width) if width == channels else (box.w.length, width)
                for piece in range(pieces):
                    fill(dx + (row + piece) * channels, length, 0.0)
        for i in range(d.first, d.first + d.length):
            for j in range(h.first, h.first + h.length):
                shift, upstream = 0, dy + _output_at(v, n, i, j, w.first)
                for k in range(w.first, w.first + w.length):
                    if inner < k < inner_stop:
                        shift += v.w.stride * channels
                    else:
                        shift, count = 0, _list_window(v, n, i, j, k, whole, offsets)
                        owned_count, divisor = _list_window(v, n, i, j, k, box, owned), _divisor(p, i, j, k, count)
                    if is_max:
                        _route_to_maximum(width, (x + shift, offsets, count, owned, owned_count, upstream, dx + shift))
                    else:
                        _spread(width, (upstream, divisor, owned, owned_count, dx + shift))
                    upstream += channels


def pool(kind: int, axes: tuple[Slide, ...], x: Array, y: Array) -> None:
    """Plan a pooling. Both arrays are dense and channels-last."""
    plan = _plan(kind, False, x.itemsize, window_of(len(x), x.shape[1], axes))
    forward.add_step(x.dtype, plan.schedule, plan, x, y)


def pool_backward(kind: int, axes: tuple[Slide, ...], dy: Array, x: Array | None, dx: Array) -> None:
    """Plan a pooling's gradient. All arrays are dense and channels-last. Only max pooling needs x."""
    plan = _plan(kind, True, dx.itemsize, window_of(len(dx), dx.shape[1], axes))
    backward.add_step(dx.dtype, plan.schedule, plan, dy, x, dx)
