"""Input patches: the part of an image that a box of outputs reads, copied channels-last into scratch, with its padding.

The copy absorbs any strides, groups and padding, widens 16 bits, and is what keeps the GEMM's A in L2. It is no im2col:
an input pixel appears once, however many taps read it. The few planes of a channels-first picture stay planes.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import copy_block, copy_run, deal_columns, fill
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div, gcd, round_up
from hotloop.kernels.cpu.jit.memory import Ptr, itemsize
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import LINE_BYTES
from hotloop.kernels.cpu.window import Axis, Span, Strides, inside, offset

MASKED_TAPS = 21  # each axis has this many of a padding mask's 63 bits; its further taps are never skipped


class Reach(NamedTuple):
    """Along one axis, output `o` of a box reads through tap `t` the source at `origin + o * stride + t * dilation`."""

    outputs: int
    taps: int
    origin: int
    stride: int
    dilation: int
    size: int  # of the source


@inline
def forward_reach(axis: Axis, span: Span) -> Reach:
    return Reach(span.length, axis.taps, span.first * axis.stride - axis.before, axis.stride, axis.dilation, axis.size)


@inline
def tap_period(axis: Axis) -> int:
    """Taps that are this far apart touch the same inputs."""
    return axis.stride // gcd(axis.stride, axis.dilation)


@inline
def backward_reach(axis: Axis, span: Span, residue: int) -> tuple[Reach, int]:
    """How the inputs `residue + q * stride`, for q in `span`, read the outputs; and the first tap that they use.

    They use every `tap_period`-th tap, last to first, at stride 1: no zero is inserted or multiplied.
    """
    period = tap_period(axis)
    inputs = min(span.length, ceil_div(axis.size - residue, axis.stride) - span.first)
    for first in range(min(period, axis.taps)):
        if (residue + axis.before - first * axis.dilation) % axis.stride == 0:
            taps = ceil_div(axis.taps - first, period)
            origin = span.first + (residue + axis.before - (first + (taps - 1) * period) * axis.dilation) // axis.stride
            return Reach(inputs, taps, origin, 1, period * axis.dilation // axis.stride, axis.out), first
    return Reach(inputs, 0, 0, 1, 1, axis.out), 0


@inline
def has_joint_reach(axis: Axis) -> bool:
    """Whether one patch serves all residues of a data gradient. With a dilation, they could read far apart."""
    return axis.stride > 1 and axis.dilation == 1


@inline
def joint_reach(axis: Axis, span: Span) -> Reach:
    """All that `backward_reach` gives for any residue, where the axis `has_joint_reach`."""
    nearest, farthest = ceil_div(axis.before + 1 - axis.taps, axis.stride), ceil_div(axis.before, axis.stride)
    return Reach(span.length, farthest - nearest + 1, span.first + nearest, 1, 1, axis.out)


class Strips(NamedTuple):
    """How a patch holds one axis: as `number` strips of `length` positions, which are `step` apart in the source."""

    number: int
    length: int
    step: int
    per_output: int  # patch positions from one output to the next
    per_tap: int


@inline
def strips(reach: Reach) -> Strips:
    """Hold all from the first position that is read to the last; or a strip for each tap, if that is less."""
    whole = (reach.outputs - 1) * reach.stride + (reach.taps - 1) * reach.dilation + 1
    if reach.taps * reach.outputs < whole:
        return Strips(reach.taps, reach.outputs, reach.stride, 1, reach.outputs)
    return Strips(1, whole, 1, reach.stride, reach.dilation)


@inline
def extent(reach: Reach) -> int:
    layout = strips(reach)
    return layout.number * layout.length


class Steps(NamedTuple):
    """Elements from one output, or tap, to the next along each axis."""

    d: int
    h: int
    w: int


class Patch(NamedTuple):
    """Where the inputs of a box of outputs are, and the steps between them."""

    data: Ptr  # what the first output reads through the first tap
    per_image: int
    per_output: Steps
    per_tap: Steps


@routine
def _pack_row(
    source: Ptr, s_pixel: int, s_channel: int, first: int, stop: int, length: int, channels: int, dest: Ptr, pitch: int,
    channel_block_size: int,
) -> None:  # fmt: skip
    """Write `length` pixels, of which `first` up to `stop` come from `source` and the others are zeros."""
    source += first * s_pixel
    c, line, size = 0, LINE_BYTES // itemsize(dest), length * pitch
    if stop - first < length:  # zeros go first, and in whole vectors, since a masked store is slow
        head = min(round_up(first * pitch, lanes(dest)), size)
        tail = min(round_up(size - stop * pitch, lanes(dest)), size)
        row, left = dest, channels
        while left > 0:
            fill(row, head, 0.0)
            fill(row + (size - tail), tail, 0.0)
            row, left = row + channel_block_size, left - pitch
    dest += first * pitch
    if pitch == line and s_channel == 1:
        c = deal_columns(source, s_pixel, stop - first, channels, dest, line, channel_block_size)
        dest += c // line * channel_block_size
    while c < channels:
        if pitch == s_pixel == 1:
            copy_run(source + c * s_channel, dest, stop - first)
        else:
            width = min(pitch, channels - c)
            copy_block(source + c * s_channel, s_pixel, s_channel, dest, pitch, 1, stop - first, width, 0)
        c, dest = c + pitch, dest + channel_block_size


@inline
def _position(reach: Reach, layout: Strips, index: int) -> int:
    """The source position at a patch's index, or -1 in the padding."""
    strip, along = (0, index) if layout.number == 1 else divmod(index, layout.length)
    position = reach.origin + strip * reach.dilation + along * layout.step
    return position if 0 <= position < reach.size else -1


@inline
def packed_patch(d: Reach, h: Reach, w: Reach, data: Ptr, pitch: int) -> Patch:
    """The patch that `pack_patch` writes to `data`."""
    sd, sh, sw = strips(d), strips(h), strips(w)
    row = sw.number * sw.length * pitch
    plane = sh.number * sh.length * row
    per_output = Steps(sd.per_output * plane, sh.per_output * row, sw.per_output * pitch)
    per_tap = Steps(sd.per_tap * plane, sh.per_tap * row, sw.per_tap * pitch)
    return Patch(data, sd.number * sd.length * plane, per_output, per_tap)


@inline
def pack_patch(
    source: Ptr, strides: Strides, images: Span, d: Reach, h: Reach, w: Reach, channels: int, dest: Ptr, pitch: int,
    channel_block_size: int,
) -> Patch:  # fmt: skip
    """Copy `channels` channels, with `pitch` elements from one pixel to the next.

    If there are more channels than that, each `pitch` of them make a *channel block*, which is a patch by itself. The
    blocks are `channel_block_size` apart.
    """
    sd, sh, sw = strips(d), strips(h), strips(w)
    row = sw.number * sw.length * pitch
    for strip in range(sw.number):
        origin = w.origin + strip * w.dilation
        first, stop = inside(origin, sw.step, sw.length, w.size)
        to = dest + strip * sw.length * pitch
        for n in range(images.first, images.first + images.length):
            for i in range(sd.number * sd.length):
                for j in range(sh.number * sh.length):
                    z, y = _position(d, sd, i), _position(h, sh, j)
                    end = stop if min(z, y) >= 0 else first
                    start = source + offset(strides, n, z, y, origin)
                    step, length = sw.step * strides.w, sw.length
                    _pack_row(start, step, strides.c, first, end, length, channels, to, pitch, channel_block_size)
                    to += row
    return packed_patch(d, h, w, dest, pitch)


@inline
def patch_in_place(source: Ptr, strides: Strides, images: Span, d: Reach, h: Reach, w: Reach) -> Patch:
    """The source itself as a patch, where it is channels-last, there is one tap, and no padding is read."""
    data = source + offset(strides, images.first, d.origin, h.origin, w.origin)
    return Patch(
        data, strides.n, Steps(d.stride * strides.d, h.stride * strides.h, w.stride * strides.w), Steps(0, 0, 0)
    )


@inline
def tap_bit(axis_number: int, tap: int) -> int:
    return 1 << (axis_number * MASKED_TAPS + tap) if tap < MASKED_TAPS else 0


@inline
def padding_mask(axis_number: int, reach: Reach, output: int) -> int:
    """The bits of the taps through which `output` reads padding."""
    first, stop = inside(reach.origin + output * reach.stride, reach.dilation, reach.taps, reach.size)
    taps = min(reach.taps, MASKED_TAPS)
    real = (1 << min(stop, taps)) - (1 << min(first, taps))
    return ((1 << taps) - 1 - real) << (axis_number * MASKED_TAPS)
