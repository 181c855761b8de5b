"""The source rows that one row of a depthwise convolution's outputs reads, and the terms that read them.

Where the micro-kernel cannot read them in place, the rows pass through a ring. A lane is a channel of the dest, and
each vector of channels has a *row buffer*. For each row of the ring, it holds those lanes' source channels, pixel after
pixel and with their padding. Groups that do not line up with the lanes are spread out, with a line for each input, and
so become a depthwise convolution with more taps. Each row is copied once, while the next is on its way from memory.
"""

from collections.abc import Callable
from typing import NamedTuple

from hotloop.kernels.cpu.conv.direct.patch import Reach
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, as_ints, if_narrow, is_narrow
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, permute, store, where
from hotloop.kernels.cpu.window import inside, offset

from .microkernel import TILE_PIXELS, Filters, Outputs, Source, add_term, open_row
from .plan import WIDEST_TERM, Plan
from .prefetching import aim


class Strips(NamedTuple):
    """A row, as strips of pixels `step` apart. Tap t starts at `t // number * gap` in strip `t % number`."""

    number: int
    gap: int
    length: int
    step: int


@inline
def strips(p: Plan, w: Reach) -> Strips:
    if p.whole_rows:
        return Strips(1, 1, (w.outputs - 1) * w.stride + w.taps, 1)
    number, gap = w.taps, 0
    if w.dilation == 1:
        number, gap = min(w.stride, w.taps), 1
    elif w.stride == 1 and w.dilation <= w.outputs:
        number, gap = 1, w.dilation
    number = max(number, 1)
    return Strips(number, gap, w.outputs + (ceil_div(w.taps, number) - 1) * gap, w.stride)


class ChannelBlock(NamedTuple):
    """Some channels of the dest, and the size of the groups that they belong to."""

    first: int
    width: int
    inputs: int
    outputs: int


@inline
def channel_block(p: Plan, number: int) -> ChannelBlock:
    first, q = number * p.block, p.direct
    return ChannelBlock(first, min(p.block, p.channels - first), q.inputs // p.group, q.outputs // p.group)


@inline
def source_channels(block: ChannelBlock) -> tuple[int, int]:
    """The first source channel that a block reads, and how many it reads."""
    group = block.first // block.outputs
    return group * block.inputs, (ceil_div(block.first + block.width, block.outputs) - group) * block.inputs


@routine
def _spread_channels(
    source: Ptr, s_pixel: int, pixels: int, first: int, count: int, inputs: int, outputs: int, dest: Ptr, line: int,
    row_buffer_size: int, spare: Ptr,
) -> None:  # fmt: skip
    """Copy pixels to the row buffers of `ChannelBlock(first, count, inputs, outputs)`, from the first channel it reads.

    The pixels' channels are contiguous. `spare` has room for a vector.
    """
    step, (low, channels) = lanes(dest), source_channels(ChannelBlock(first, count, inputs, outputs))
    for c in range(0, count, step):
        to = dest + c // step * row_buffer_size
        if inputs == 1 and outputs == 1:
            if count - c >= step:
                for i in range(pixels):
                    store(to + i * step, load(source + (i * s_pixel + c)))
            else:
                for i in range(pixels):
                    store(to + i * step, load_first(source + (i * s_pixel + c), count - c))
            continue
        group, place = divmod(first + c, outputs)
        start = group * inputs - low
        for lane in range(step):
            spare[lane] = group * inputs - low - start
            group, place = (group, place + 1) if place + 1 < outputs or c + lane + 1 >= count else (group + 1, 0)
        for j in range(inputs):
            lane = 0
            while lane < step:  # one vector of the source at a time, from the first lane that has no value yet
                at = 0 if lane == 0 and j < step else int(spare[lane]) + j
                window, left, order = source + (start + at), channels - start - at, load(spare) + (j - at)
                if lane == 0:
                    for i in range(pixels):
                        store(to + (j * line + i * step), permute(load_first(window + i * s_pixel, left), order))
                else:
                    for i in range(pixels):
                        value, made = permute(load_first(window + i * s_pixel, left), order), to + (j * line + i * step)
                        store(made, where(order >= 0.0, value, load(made)))
                lane = step if spare[step - 1] + j - at < step else lane
                while lane < step and spare[lane] + j - at < step:
                    lane += 1


class Taps(NamedTuple):
    """Which of an axis's weights a reach's taps are."""

    first: int
    step: int


class Window(NamedTuple):
    """What a box reads along each axis, and through which of the weights."""

    d: Reach
    h: Reach
    w: Reach
    d_taps: Taps
    h_taps: Taps
    w_taps: Taps


@inline
def forget_rows(p: Plan, words: Ints) -> None:
    for slot in range(p.direct.window.d.taps * p.direct.window.h.taps):
        words[p.tags_at + slot] = -1


@inline
def nth_row(h: Reach, number: int) -> int:
    """The row of outputs to compute in turn `number`. They go a dilation apart, to share their source rows."""
    apart = min(h.dilation, h.outputs) if h.stride == 1 else 1
    short, longer = divmod(h.outputs, apart)
    if number < longer * (short + 1):
        return number // (short + 1) + number % (short + 1) * apart
    return (number - longer) // short + (number - longer) % short * apart


@inline
def _spread(p: Plan, block: ChannelBlock, source: Ptr, s_pixel: int, pixels: int, dest: Ptr, spare: Ptr) -> None:
    first, width, inputs, outputs = block
    _spread_channels(source, s_pixel, pixels, first, width, inputs, outputs, dest, p.line, p.row_buffer_size, spare)


@inline
def _bring_row(p: Plan, w: Reach, block: ChannelBlock, source: Ptr, dest: Ptr, spare: Ptr) -> None:
    """Copy one row's strips to the row buffers, with their padding.

    `spare` has room for a vector, and for a transposed copy of the pixels unless their channels are contiguous.
    """
    s, step, layout = p.direct.source, lanes(dest), strips(p, w)
    channels, transposed = source_channels(block)[1], spare + step
    at_once = (
        s.c != 1 and w.dilation == 1 and layout.number == layout.step
    )  # all pixels are read, so transpose them all
    if at_once:
        low, high = inside(w.origin, 1, layout.length * layout.step, w.size)
        copy_block(source + (w.origin + low) * s.w, s.w, s.c, transposed, channels, 1, high - low, channels, 0)
        transposed += -(w.origin + low) * channels
    for strip in range(layout.number):
        origin, to = w.origin + strip * w.dilation, dest + strip * layout.length * step
        low, high = inside(origin, layout.step, layout.length, w.size)
        first, pixels, made = origin + low * layout.step, high - low, to + low * step
        if s.c == 1:
            _spread(p, block, source + first * s.w, layout.step * s.w, pixels, made, spare)
        elif at_once:
            _spread(p, block, transposed + first * channels, layout.step * channels, pixels, made, spare)
        else:
            copy_block(source + first * s.w, layout.step * s.w, s.c, transposed, channels, 1, pixels, channels, 0)
            _spread(p, block, transposed, channels, pixels, made, spare)
        for number in range(ceil_div(block.width, step) if pixels < layout.length else 0):
            for k in range(block.inputs):
                fill(to + (number * p.row_buffer_size + k * p.line), low * step, 0.0)
                fill(to + (number * p.row_buffer_size + k * p.line + high * step), (layout.length - high) * step, 0.0)


@inline
def _list_terms(p: Plan, v: Window, block: ChannelBlock, row: int, first_tap: int, step: int, words: Ints) -> None:
    """List the terms of the source row at offset `row`, by width. Its taps start at `first_tap` in the weights."""
    layout = strips(p, v.w)
    for strip in range(layout.number):
        t, taps = 0, ceil_div(v.w.taps - strip, layout.number)
        while t < taps:
            width = 1 if layout.gap != 1 else 2 if taps - t == 4 else min(taps - t, WIDEST_TERM)
            terms = words + (0 if p.whole_rows else width - 1) * p.list_words
            tap = first_tap + v.w_taps.first + (strip + t * layout.number) * v.w_taps.step
            start = row + (strip * layout.length + t * layout.gap) * step
            for k in range(block.inputs):
                add_term(terms, start + k * p.line, (tap * p.direct.inputs + k) * step)
            t += taps if p.whole_rows else width


@inline
def bring_rows(p: Plan, v: Window, block: ChannelBlock, image: Ptr, j: int, scratch: Ptr) -> int:
    """Make ready what row j of outputs reads, and list its terms. Returns the turns that a prefetcher will get."""
    q, d, h, words = p.direct, v.d, v.h, as_ints(scratch)
    for number in range(WIDEST_TERM):
        open_row(words + number * p.list_words)
    for a in range(d.taps):
        z = d.origin + a * d.dilation
        for b in range(h.taps if 0 <= z < d.size and v.w.taps else 0):
            y = h.origin + j * h.stride + b * h.dilation
            if not 0 <= y < h.size:
                continue
            row = offset(q.source, 0, z, y, 0)
            if not p.in_place:
                slot = a * h.taps + y // h.dilation % h.taps
                source, row = image + row, slot * block.inputs * p.line
                if words[p.tags_at + slot] != y:
                    words[p.tags_at + slot] = y
                    _bring_row(p, v.w, block, source, scratch + (p.ring_at + row), scratch + p.transposed_at)
            tap_row = (v.d_taps.first + a * v.d_taps.step) * q.window.h.taps + v.h_taps.first + b * v.h_taps.step
            _list_terms(p, v, block, row, tap_row * q.window.w.taps, lanes(image), words)
    return ceil_div(block.width, lanes(image)) * ceil_div(v.w.outputs, TILE_PIXELS)


def over_terms(loop: Callable[..., None]) -> Callable[..., None]:
    """A function that runs one of the micro-kernel's loops on the terms that `bring_rows` has listed."""

    @inline
    def run(
        p: Plan, v: Window, image: Ptr, weights: Ptr, bias: Ptr, clamp: Ints, outputs: Outputs, scratch: Ptr,
        prefetchers: Ints,
    ) -> None:  # fmt: skip
        q, step, layout, again = p.direct, lanes(image), strips(p, v.w), 0
        x = Source(scratch + p.ring_at, step, p.row_buffer_size, 0, layout.length)
        in_place = Source(image, q.source.w, step, v.w.origin, v.w.size)
        if p.in_place:
            x = if_narrow(image, x, in_place)
        per_tap = layout.number * v.w_taps.step * q.inputs * step
        w = Filters(weights, per_tap, q.taps * q.inputs * step, p.group, bias, clamp)
        for number in range(WIDEST_TERM - 1, -1, -1):
            terms = as_ints(scratch) + number * p.list_words
            if terms[0] or not (number or again):  # outputs that no tap reaches still have their bias
                taps, stride = (v.w.taps, v.w.stride) if p.whole_rows and terms[0] else (number + 1, 1)
                if p.in_place and is_narrow(image):  # which is another variant of the loop
                    loop(taps, stride, in_place, terms, w, outputs, again, prefetchers)
                else:
                    loop(taps, stride, x, terms, w, outputs, again, prefetchers)
                again = 1

    return run


@inline
def aim_at_next_rows(prefetcher: Ints, p: Plan, v: Window, block: ChannelBlock, image: Ptr, j: int, turns: int) -> None:
    """Set a prefetcher to the source rows that the row of outputs after the j-th adds, in the last of its planes."""
    s, d, h, w = p.direct.source, v.d, v.h, v.w
    z = min(d.origin + (d.taps - 1) * d.dilation, d.size - 1)
    y = h.origin + j * h.stride + h.taps * h.dilation
    first, stop = inside(w.origin, 1, (w.outputs - 1) * w.stride + (w.taps - 1) * w.dilation + 1, w.size)
    rows = min(h.stride if stop - first == w.size and s.h == w.size * s.w else 1, h.taps, h.size - y)
    pixels = max(rows, 0) * min(stop - first, w.outputs * w.taps)
    aim(prefetcher, image + offset(s, 0, z, y, w.origin + first), pixels, s.w, source_channels(block)[1], s.c, turns)
