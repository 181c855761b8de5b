"""Max and average pooling and their gradients, on channels-last arrays, vectorised over the channels.

Forward, an item owns a box of outputs. Backward, it owns a box of inputs: it clears them and goes through the windows
that reach into the box, in order, so overlapping windows need no atomics. Maxima are found again rather than stored.
"""

import functools
import math

from .compiler import inline
from .copying import fill
from .integers import ceil_div
from .launcher import Item, Kernel, Schedule
from .memory import Ints, Ptr, Struct, as_ints, struct
from .target import VECTOR_BYTES
from .tuning import STREAM_BYTES
from .vector import Vec, lanes, load_first, splat, store_first, where
from .window import Axis, Box, Grid, Span, Window, box_at, box_count, box_pixels, inside, set_grid, shrink_box

MAX, AVERAGE, AVERAGE_WITH_PADDING = range(3)


@struct
class Plan(Struct):
    kind: int
    window: Window
    grid: Grid
    most_taps: int  # of one window, inside the image
    schedule: Schedule


@functools.lru_cache(maxsize=1024)
def plan(kind: int, backward: bool, size: int, window: bytes) -> Plan:
    p = Plan(kind, Window.from_buffer_copy(window))
    v = p.window
    axes = v.d, v.h, v.w
    p.most_taps = math.prod(min(axis.taps, axis.size) for axis in axes)
    set_grid(p.grid, v.batch, *(axis.size if backward else axis.out for axis in axes))
    # Backward, a window is visited by each box that it touches, so boxes are not much smaller than windows.
    most = max(
        STREAM_BYTES // (v.channels * size * (1 if backward else p.most_taps)), 4 * p.most_taps if backward else 1
    )
    while box_pixels(p.grid) > most:
        shrink_box(p.grid)
    vectors = v.batch * math.prod(axis.out for axis in axes) * ceil_div(v.channels * size, VECTOR_BYTES)
    p.schedule = Schedule(box_count(p.grid), scratch_bytes=16 * p.most_taps, work=vectors * (p.most_taps + 2) * 4)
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
def _whole(v: Window) -> Box:
    return Box(Span(0, v.batch), Span(0, v.d.size), Span(0, v.h.size), Span(0, v.w.size))


@inline
def _padded_taps(axis: Axis, output: int) -> int:
    return _taps(axis, output, Span(-axis.before, axis.before + axis.size + axis.after)).length


@inline
def _divisor(p: Plan, i: int, j: int, k: int, count: int) -> int:
    v = p.window
    return count if p.kind == AVERAGE else _padded_taps(v.d, i) * _padded_taps(v.h, j) * _padded_taps(v.w, k)


@inline
def _output_at(v: Window, n: int, i: int, j: int, k: int) -> int:
    return (((n * v.d.out + i) * v.h.out + j) * v.w.out + k) * v.channels


@inline
def _maximum(x: Ptr, offsets: Ints, count: int, width: int) -> Vec:
    best = splat(x, -math.inf)
    for t in range(count):
        value = load_first(x + offsets[t], width)
        best = where((value > best) | (value != value), value, best)
    return best


@inline
def _sum(x: Ptr, offsets: Ints, count: int, width: int) -> Vec:
    total = splat(x, 0.0)
    for first in range(0, count, 64):  # in two levels, so that a large window loses little to rounding
        part = splat(x, 0.0)
        for t in range(first, min(first + 64, count)):
            part += load_first(x + offsets[t], width)
        total += part
    return total


@inline
def _unclipped(axis: Axis, within: Span, outputs: Span) -> tuple[int, int]:
    """The range of `outputs` whose windows lie wholly within a span."""
    origin = outputs.first * axis.stride - axis.before - within.first
    first, stop = inside(origin, axis.stride, outputs.length, within.length - (axis.taps - 1) * axis.dilation)
    return outputs.first + first, outputs.first + stop


@Kernel
def pool(item: Item, p: Plan, x: Ptr, y: Ptr) -> None:
    v, box, offsets = p.window, box_at(p.grid, item.number), as_ints(item.scratch)
    whole, channels, is_max = _whole(v), v.channels, p.kind == MAX
    inner, inner_stop = _unclipped(v.w, whole.w, box.w)
    count = divisor = 0
    for n in range(box.n.first, box.n.first + box.n.length):
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                source, dest = x, y + _output_at(v, n, i, j, box.w.first)
                for k in range(box.w.first, box.w.first + box.w.length):
                    if inner < k < inner_stop:  # the last window, moved along
                        source += v.w.stride * channels
                    else:
                        source, count = x, _list_window(v, n, i, j, k, whole, offsets)
                        divisor = _divisor(p, i, j, k, count)
                    for c in range(0, channels, lanes(x)):
                        width = channels - c
                        if is_max:
                            store_first(dest + c, _maximum(source + c, offsets, count, width), width)
                        else:
                            store_first(dest + c, _sum(source + c, offsets, count, width) / divisor, width)
                    dest += channels


@inline
def _reaching(axis: Axis, inputs: Span) -> Span:
    """The outputs whose windows overlap a span of inputs."""
    span = (axis.taps - 1) * axis.dilation
    first, stop = inside(span - axis.before - inputs.first, axis.stride, axis.out, inputs.length + span)
    return Span(first, stop - first)


@inline
def _route_to_maximum(
    x: Ptr, offsets: Ints, count: int, owned: Ints, owned_count: int, gradient: Vec, dx: Ptr, width: int
) -> None:
    """Add each lane of `gradient` to the first maximum of the window, if that is among the `owned` pixels."""
    best, mine = _maximum(x, offsets, count, width), 0
    for t in range(count):
        value = load_first(x + offsets[t], width)
        found = (value == best) | (value != value)
        if mine < owned_count and owned[mine] == offsets[t]:
            store_first(dx + offsets[t], load_first(dx + offsets[t], width) + where(found, gradient, 0.0), width)
            mine += 1
        gradient = where(found, 0.0, gradient)


@Kernel
def pool_backward(item: Item, p: Plan, dy: Ptr, x: Ptr, dx: Ptr) -> None:
    """Averages do not read x, which may then be null."""
    v, box, offsets = p.window, box_at(p.grid, item.number), as_ints(item.scratch)
    whole, channels, is_max, owned = _whole(v), v.channels, p.kind == MAX, offsets + p.most_taps
    d, h, w = _reaching(v.d, box.d), _reaching(v.h, box.h), _reaching(v.w, box.w)
    inner, inner_stop = _unclipped(v.w, box.w, w)
    count = owned_count = divisor = 0
    for n in range(box.n.first, box.n.first + box.n.length):
        for i in range(box.d.first, box.d.first + box.d.length):
            for j in range(box.h.first, box.h.first + box.h.length):
                row = ((n * v.d.size + i) * v.h.size + j) * v.w.size + box.w.first
                fill(dx + row * channels, box.w.length * channels, 0.0)
        for i in range(d.first, d.first + d.length):
            for j in range(h.first, h.first + h.length):
                shift, upstream = 0, dy + _output_at(v, n, i, j, w.first)
                for k in range(w.first, w.first + w.length):
                    if inner < k < inner_stop:
                        shift += v.w.stride * channels
                    else:
                        shift, count = 0, _list_window(v, n, i, j, k, whole, offsets)
                        owned_count, divisor = _list_window(v, n, i, j, k, box, owned), _divisor(p, i, j, k, count)
                    for c in range(0, channels, lanes(dx)):
                        width, dest = channels - c, dx + (shift + c)
                        gradient = load_first(upstream + c, width)
                        if is_max:
                            _route_to_maximum(
                                x + (shift + c), offsets, count, owned, owned_count, gradient, dest, width
                            )
                        else:
                            gradient /= divisor
                            for t in range(owned_count):
                                store_first(dest + owned[t], load_first(dest + owned[t], width) + gradient, width)
                    upstream += channels
