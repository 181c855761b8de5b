"""The depthwise convolution's weight and bias gradients.

In phase 0 an item owns a block of dy's channels and a split of the boxes (split-K). Phase 1 adds the splits in order.
"""

from collections.abc import Callable

from hotloop.kernels.cpu.conv.direct.patch import forward_reach
from hotloop.kernels.cpu.copying import fill
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, as_ints, itemsize
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.simd.vector import lanes, load, splat, store
from hotloop.kernels.cpu.tuning import LINE_BYTES
from hotloop.kernels.cpu.window import box_at, box_count, offset

from .plan import TERM_WORDS, Plan, sums_size
from .ring import (
    ChannelBlock,
    Prefetcher,
    Taps,
    Window,
    bring_rows,
    forget_rows,
    next_rows,
    nth_row,
    prefetch_next,
    prefetcher_for,
    source_channels,
    spread_channels,
    strips,
)

_TOGETHER = 3  # pixels with sums of their own, which hides the latency of adding to them


def _terms(taps: int) -> Callable[..., tuple[Prefetcher, Prefetcher]]:
    @inline
    def terms(
        x: Ptr, dy: Ptr, pixels: int, listed: Ints, count: int, sums: Ptr, tap_step: int, first: Prefetcher,
        second: Prefetcher,
    ) -> tuple[Prefetcher, Prefetcher]:  # fmt: skip
        step, whole = lanes(x), pixels - pixels % _TOGETHER
        for i in range(0, count * TERM_WORDS, TERM_WORDS):
            first, second = prefetch_next(first), prefetch_next(second)
            inputs, parts = x + listed[i], tile.zeros(x, _TOGETHER, taps)
            for k in range(0, whole * step, _TOGETHER * step):
                parts = tile.correlate(parts, inputs + k, dy + k, _TOGETHER)
            for k in range(whole * step, pixels * step, step):
                parts = tile.correlate(parts, inputs + k, dy + k, 1)
            tile.add_columns_to(parts, sums + listed[i + 1], tap_step)
        return first, second

    return terms


_ones, _twos, _threes = _terms(1), _terms(2), _terms(3)


@inline
def _add_box(
    p: Plan, v: Window, block: ChannelBlock, image: Ptr, dy: Ptr, sums: Ptr, with_bias: bool, scratch: Ptr
) -> None:
    q, s, step, words, width = p.direct, p.direct.dest, lanes(dy), as_ints(scratch), v.w.outputs
    stage, apart, tap_step = scratch + p.stage_at, p.most_terms * TERM_WORDS, strips(v.w).number * q.inputs * step
    forget_rows(p, words)
    for number in range(v.h.outputs):
        j = nth_row(v.h, number)
        ones, twos, threes = bring_rows(p, v, block, image, j, scratch, words)
        spread_channels(
            dy + j * s.h, s.w, s.c, width, 0, block.width, 1, 1, stage, 0, p.stage_pitch, scratch + p.transposed_at
        )
        turns = ceil_div(block.width, step) * (ones + twos + threes)
        a = next_rows(p, v, block, image, j, turns)
        b = prefetcher_for(dy + (j + 1) * s.h, width, s.w, block.width, s.c, turns)
        for c in range(0, block.width, step):
            x = scratch + (p.ring_at + c // step * p.row_buffer_size)
            row, to = stage + c // step * p.stage_pitch, sums + c * q.taps * q.inputs
            a, b = _threes(x, row, width, words + 2 * apart, threes, to, tap_step, a, b)
            a, b = _twos(x, row, width, words + apart, twos, to, tap_step, a, b)
            a, b = _ones(x, row, width, words, ones, to, tap_step, a, b)
            if with_bias:
                total, bias_sums = splat(x, 0.0), sums + (sums_size(p) - p.block + c)
                for k in range(width):
                    total += load(row + k * step)
                store(bias_sums, load(bias_sums) + total)


@inline
def _write(p: Plan, number: int, shared: Ptr, dw: Ptr, dbias: Ptr) -> None:
    """Add up the splits of a cache line's worth of channels, and put them in their places."""
    q, v, step, size, line = p.direct, p.direct.window, lanes(shared), sums_size(p), LINE_BYTES // itemsize(shared)
    count = q.taps * q.inputs
    for first in range(number * line, min((number + 1) * line, p.channels), step):
        block, c = divmod(first, p.block)
        sums = shared + block * p.splits * size
        for i in range(count + 1):
            at = sums + (c * count + i * step if i < count else size - p.block + c)
            total = load(at)
            for other in range(1, p.splits):
                total += load(at + other * size)
            store(at, total)
        for lane in range(min(step, p.channels - first)):
            if address_of(dbias):
                dbias[first + lane] = sums[size - p.block + c + lane]
            group, place = divmod(first + lane, q.outputs)
            value = sums + (c * count + lane)
            for d in range(v.d.taps if address_of(dw) else 0):
                for h in range(v.h.taps):
                    for w in range(v.w.taps):
                        for k in range(q.inputs):
                            to = dw + (group * q.per_group + k * q.weights.c + offset(q.weights, place, d, h, w))
                            to[0] = to[0] + value[0] if q.add else value[0]
                            value += step


@Kernel
def weight_gradient(item: Item, p: Plan, x: Ptr, dy: Ptr, dw: Ptr, dbias: Ptr) -> None:
    """Sum dw and dbias, either of which may be null. dbias is contiguous, and overwritten even if the plan adds."""
    if item.phase == 1:
        _write(p, item.number, item.shared, dw, dbias)
        return
    q, v, boxes = p.direct, p.direct.window, box_count(p.grid)
    split, index = divmod(item.number, ceil_div(p.channels, p.block))
    block = ChannelBlock(index * p.block, min(p.block, p.channels - index * p.block), q.inputs, q.outputs)
    sums, every = item.shared + (index * p.splits + split) * sums_size(p), Taps(0, 1)
    fill(sums, sums_size(p), 0.0)
    for number in range(split * boxes // p.splits, (split + 1) * boxes // p.splits):
        box = box_at(p.grid, number)
        window = Window(
            forward_reach(v.d, box.d), forward_reach(v.h, box.h), forward_reach(v.w, box.w), every, every, every
        )
        image = x + (box.n.first * q.source.n + source_channels(block)[0] * q.source.c)
        rows = dy + (block.first * q.dest.c + offset(q.dest, box.n.first, box.d.first, box.h.first, box.w.first))
        _add_box(p, window, block, image, rows, sums, address_of(dbias) != 0, item.scratch)
