"""The depthwise convolution's forward pass and data gradient. Memory bounds it, unless the kernel is large.

Phase 0 packs the weights, a vector for each row buffer, tap and input. In phase 1 an item owns a box of the dest's
pixels and a block of its channels. A strided data gradient is one convolution for each remainder, as in `direct`.
"""

from collections.abc import Callable

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.conv.direct.data import remainders
from hotloop.kernels.cpu.conv.direct.patch import Reach, backward_reach, forward_reach, tap_period
from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.gemm.epilogue import apply_epilogue
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, as_ints, itemsize
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.simd.vector import Vec, fence, lanes, load, load_first, splat, store_past_cache
from hotloop.kernels.cpu.tuning import LINE_BYTES
from hotloop.kernels.cpu.window import Axis, Span, box_at, offset

from .plan import TERM_WORDS, Plan
from .ring import (
    ChannelBlock,
    Taps,
    Window,
    bring_rows,
    forget_rows,
    next_rows,
    nth_row,
    prefetch_next,
    prefetcher_for,
    source_channels,
    strips,
)


@inline
def _pack_weights(p: Plan, number: int, weights: Ptr, packed: Ptr) -> None:
    q, v, step, count = p.direct, p.direct.window, lanes(packed), 16 * LINE_BYTES // itemsize(packed)
    for channel in range(number * count, min((number + 1) * count, p.channels)):
        group, place = divmod(channel, q.outputs)
        to = packed + (channel // step * q.taps * q.inputs * step + channel % step)
        for d in range(v.d.taps):
            for h in range(v.h.taps):
                for w in range(v.w.taps):
                    for k in range(q.inputs):
                        to[0] = weights[group * q.per_group + k * q.weights.c + offset(q.weights, place, d, h, w)]
                        to += step


def _pixels(count: int) -> Callable[..., None]:
    """The inner loop for one vector of channels of `count` neighbouring pixels, whose sums stay in registers."""

    @inline
    def pixels(
        x: Ptr, w: Ptr, w_step: int, terms: Ints, apart: int, lengths: tuple[int, int, int], bias: Vec, y: Ptr,
        pitch: int,
    ) -> None:  # fmt: skip
        sums = tile.filled(bias, count)
        for i in range(0, lengths[2] * TERM_WORDS, TERM_WORDS):
            sums = tile.slide(sums, x + terms[2 * apart + i], w + terms[2 * apart + i + 1], w_step, 3)
        for i in range(0, lengths[1] * TERM_WORDS, TERM_WORDS):
            sums = tile.slide(sums, x + terms[apart + i], w + terms[apart + i + 1], w_step, 2)
        for i in range(0, lengths[0] * TERM_WORDS, TERM_WORDS):
            sums = tile.slide(sums, x + terms[i], w + terms[i + 1], w_step, 1)
        tile.store_rows(sums, tile.spaced_rows(sums, y, pitch), lanes(y))

    return pixels


_eight, _four, _one = _pixels(8), _pixels(4), _pixels(1)


@inline
def _remainder_axis(kind: int, axis: Axis, span: Span, remainder: int) -> tuple[Reach, Taps, int, int]:
    """What a remainder of a box reads; and its first position in the dest, and its step there."""
    if kind != BACKWARD_DATA:
        return forward_reach(axis, span), Taps(0, 1), span.first, 1
    reach, first = backward_reach(axis, span, remainder)
    taps = Taps(first + (reach.taps - 1) * tap_period(axis), -tap_period(axis))
    return reach, taps, span.first * axis.stride + remainder, axis.stride


@inline
def _convolve_plane(
    p: Plan, v: Window, block: ChannelBlock, image: Ptr, packed: Ptr, bias: Ptr, dest: Ptr, h_step: int, w_step: int,
    epilogue: Ints, scratch: Ptr,
) -> None:  # fmt: skip
    """Compute one plane of one remainder of a box, row by row."""
    q, step, words, stage, width = p.direct, lanes(dest), as_ints(scratch), scratch + p.stage_at, v.w.outputs
    pitch, apart = p.stage_pitch, p.most_terms * TERM_WORDS
    tap_step = strips(v.w).number * v.w_taps.step * q.inputs * step
    turns, size = ceil_div(block.width, step) * ceil_div(width, 8), itemsize(dest)
    streams = p.streams and (address_of(dest) | h_step * size | w_step * size | block.width * size) % LINE_BYTES == 0
    in_place = q.dest.c == 1 and block.width % step == 0 and not (streams or q.add)
    forget_rows(p, words)
    for number in range(v.h.outputs):
        j = nth_row(v.h, number)
        lengths, row = bring_rows(p, v, block, image, j, scratch, words), dest + j * h_step
        if in_place:
            stage, pitch = row, w_step
        reads = next_rows(p, v, block, image, j, turns)
        writes = prefetcher_for(row + h_step * in_place, 0 if streams else width, w_step, block.width, q.dest.c, turns)
        for c in range(0, block.width, step):
            x, w = scratch + (p.ring_at + c // step * p.row_buffer_size), packed + c * q.taps * q.inputs
            start = load_first(bias + c, block.width - c) if address_of(bias) else splat(x, 0.0)
            k = 0
            while k < width:
                if p.prefetches and k % 8 == 0:
                    reads, writes = prefetch_next(reads), prefetch_next(writes)
                if width >= 8 and width - k > 4:  # a last tile that is not whole overlaps the one before it
                    at, k = min(k, width - 8), k + 8
                    _eight(x + at * step, w, tap_step, words, apart, lengths, start, stage + (at * pitch + c), pitch)
                elif width >= 4:
                    at, k = min(k, width - 4), k + 4
                    _four(x + at * step, w, tap_step, words, apart, lengths, start, stage + (at * pitch + c), pitch)
                else:
                    _one(x + k * step, w, tap_step, words, apart, lengths, start, stage + (k * pitch + c), pitch)
                    k += 1
        apply_epilogue(epilogue, stage, pitch, width, block.width, row, w_step, q.dest.c, 0, block.first)
        if streams:
            for k in range(width):
                for c in range(0, block.width, step):
                    store_past_cache(row + (k * w_step + c), load(stage + (k * pitch + c)))
        elif not in_place:
            copy_block(stage, pitch, 1, row, w_step, q.dest.c, width, block.width, q.add)
    if streams:
        fence()


@Kernel
def convolve(item: Item, p: Plan, source: Ptr, weights: Ptr, bias: Ptr, dest: Ptr, epilogue: Ints, panels: Ptr) -> None:
    """Set the dest, or add to it if the plan says so. `bias` and `epilogue` may be null.

    `panels` holds the packed weights; if it is null, the shared memory does.
    """
    q, v, panels = p.direct, p.direct.window, panels if address_of(panels) else item.shared
    if item.phase == 0:
        _pack_weights(p, item.number, weights, panels)
        return
    number, index = divmod(item.number, ceil_div(p.channels, p.block))
    box, first, s = box_at(p.grid, number), index * p.block, q.dest
    block = ChannelBlock(first, min(p.block, p.channels - first), q.inputs, q.outputs)
    image = source + (box.n.first * q.source.n + source_channels(block)[0] * q.source.c)
    packed = panels + first * q.taps * q.inputs
    bias = bias + first if address_of(bias) else bias
    for d_remainder in range(remainders(q, v.d)):
        d, d_taps, z, _ = _remainder_axis(q.kind, v.d, box.d, d_remainder)
        for h_remainder in range(remainders(q, v.h)):
            h, h_taps, y, h_step = _remainder_axis(q.kind, v.h, box.h, h_remainder)
            for w_remainder in range(remainders(q, v.w)):
                w, w_taps, x, w_step = _remainder_axis(q.kind, v.w, box.w, w_remainder)
                if min(d.outputs, h.outputs, w.outputs) > 0:
                    window = Window(d, h, w, d_taps, h_taps, w_taps)
                    to = dest + (first * s.c + offset(s, box.n.first, z, y, x))
                    _convolve_plane(
                        p, window, block, image, packed, bias, to, h_step * s.h, w_step * s.w, epilogue, item.scratch
                    )
