"""The depthwise convolution's weight and bias gradients.

In phase 0 an item owns a block of dy's channels and a split of the boxes (split-K). Phase 1 adds the splits in order.
"""

from hotloop.kernels.cpu.conv.direct.patch import forward_reach
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ptr, address_of, as_ints, is_narrow, itemsize, local_ints, null, wide_or_null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes, load, store
from hotloop.kernels.cpu.tuning import LINE_BYTES
from hotloop.kernels.cpu.window import box_at, box_count, offset

from .microkernel import Outputs, add_gradients
from .plan import Plan, sums_size, weight_at
from .prefetching import PAIR_WORDS, PREFETCHER_WORDS, aim
from .ring import (
    ChannelBlock,
    Taps,
    Window,
    aim_at_next_rows,
    bring_rows,
    channel_block,
    forget_rows,
    nth_row,
    over_terms,
    source_channels,
)

_add_row = over_terms(add_gradients)


@inline
def _add_box(p: Plan, v: Window, block: ChannelBlock, image: Ptr, dy: Ptr, sums: Ptr, bias: Ptr, scratch: Ptr) -> None:
    s, words, width = p.direct.dest, as_ints(scratch), v.w.outputs
    prefetchers = local_ints(PAIR_WORDS) if p.prefetches else null(words)
    forget_rows(p, words)
    for number in range(v.h.outputs):
        j = nth_row(v.h, number)
        turns, row = bring_rows(p, v, block, image, j, scratch), dy + j * s.h
        if p.prefetches:
            aim_at_next_rows(prefetchers, p, v, block, image, j, turns)
            aim(prefetchers + PREFETCHER_WORDS, row + s.h, width, s.w, block.width, s.c, turns)
        data, pitch = wide_or_null(row), s.w
        if s.c != 1 or block.width % lanes(dy) or is_narrow(dy):
            data, pitch = scratch + p.stage_at, p.stage_pitch
            copy_block(row, s.w, s.c, data, pitch, 1, width, block.width, 0)
        gradients = Outputs(data, pitch, 0, 1, width, block.width)
        _add_row(p, v, wide_or_null(image), sums, bias, null(words), gradients, scratch, prefetchers)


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
        width, by_lane = min(step, p.channels - first), address_of(dw) != 0 and not p.plain_filters
        if address_of(dw) and p.plain_filters:
            copy_block(sums + c * count, 1, step, dw + first * q.per_group, q.per_group, 1, width, count, q.add)
        for lane in range(width):
            if address_of(dbias):
                dbias[first + lane] = sums[size - p.block + c + lane]
            for k in range(q.inputs if by_lane else 0):
                value, taps = sums + (c * count + k * step + lane), dw + weight_at(p, first + lane, k)
                for d in range(v.d.taps):
                    for h in range(v.h.taps):
                        for w in range(v.w.taps):
                            to = taps + offset(q.weights, 0, d, h, w)
                            to[0] = to[0] + value[0] if q.add else value[0]
                            value += q.inputs * step


@Kernel
def weight_gradient(item: Item, p: Plan, x: Ptr, dy: Ptr, dw: Ptr, dbias: Ptr) -> None:
    """Sum dw and dbias, either of which may be null. dbias is contiguous, and overwritten even if the plan adds."""
    if item.phase == 1:
        _write(p, item.number, item.shared, dw, dbias)
        return
    q, v, boxes = p.direct, p.direct.window, box_count(p.grid)
    split, index = divmod(item.number, ceil_div(p.channels, p.block))
    block = channel_block(p, index)
    sums, every = item.shared + (index * p.splits + split) * sums_size(p), Taps(0, 1)
    bias = sums + (sums_size(p) - p.block) if address_of(dbias) else dbias
    fill(sums, sums_size(p), 0.0)
    for number in range(split * boxes // p.splits, (split + 1) * boxes // p.splits):
        box = box_at(p.grid, number)
        window = Window(
            forward_reach(v.d, box.d), forward_reach(v.h, box.h), forward_reach(v.w, box.w), every, every, every
        )
        image = x + (box.n.first * q.source.n + source_channels(block)[0] * q.source.c)
        rows = dy + (block.first * q.dest.c + offset(q.dest, box.n.first, box.d.first, box.h.first, box.w.first))
        _add_box(p, window, block, image, rows, sums, bias, item.scratch)
