"""The depthwise convolution's forward pass and data gradient. Memory bounds it, unless the kernel is large.

Phase 0 packs the weights, by vector of channels, tap and input. In phase 1 an item owns a box of the dest's pixels and
a block of its channels. A strided data gradient is one convolution for each remainder, as in `direct`.
"""

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.conv.direct.data import remainders
from hotloop.kernels.cpu.conv.direct.patch import Reach, backward_reach, forward_reach, tap_period
from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.gemm.epilogue import apply_epilogue
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import (
    Ints,
    Ptr,
    address_of,
    as_ints,
    is_narrow,
    itemsize,
    local_ints,
    null,
    wide_or_null,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import fence, lanes, load, store_past_cache
from hotloop.kernels.cpu.tuning import LINE_BYTES
from hotloop.kernels.cpu.window import Axis, Span, box_at, offset

from .microkernel import Outputs, clamp_of, filter_rows
from .plan import PACKED_LINES, Plan, weight_at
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

_filter_row = over_terms(filter_rows)


@inline
def _pack_weights(p: Plan, number: int, weights: Ptr, packed: Ptr) -> None:
    q, v, step, count = p.direct, p.direct.window, lanes(packed), PACKED_LINES * LINE_BYTES // itemsize(packed)
    first, stop = number * count, min((number + 1) * count, p.channels)
    if p.plain_filters:
        for c in range(first, stop, step):
            width = min(step, stop - c)
            copy_block(weights + c * q.per_group, 1, q.per_group, packed + c * q.taps, step, 1, q.taps, width, 0)
        return
    for channel in range(first, stop):
        for k in range(q.inputs):
            source = weights + weight_at(p, channel, k)
            to = packed + ((channel // step * q.taps * q.inputs + k) * step + channel % step)
            for d in range(v.d.taps):
                for h in range(v.h.taps):
                    for w in range(v.w.taps):
                        to[0] = source[offset(q.weights, 0, d, h, w)]
                        to += q.inputs * step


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
    q, step, size, width = p.direct, lanes(dest), itemsize(dest), v.w.outputs
    stage, pitch = scratch + p.stage_at, p.stage_pitch
    prefetchers = local_ints(PAIR_WORDS) if p.prefetches else null(epilogue)
    clamp = clamp_of(epilogue) if p.whole_rows else null(epilogue)
    streams = p.streams and (address_of(dest) | h_step * size | w_step * size | block.width * size) % LINE_BYTES == 0
    in_place = q.dest.c == 1 and block.width % step == 0 and not (streams or q.add or is_narrow(dest))
    forget_rows(p, as_ints(scratch))
    for number in range(v.h.outputs):
        j = nth_row(v.h, number)
        turns, row = bring_rows(p, v, block, image, j, scratch), dest + j * h_step
        if in_place:
            stage, pitch = wide_or_null(row), w_step
        if p.prefetches:
            aim_at_next_rows(prefetchers, p, v, block, image, j, turns)
            written = 0 if streams else width
            aim(prefetchers + PREFETCHER_WORDS, row + h_step * in_place, written, w_step, block.width, q.dest.c, turns)
        results = Outputs(stage, pitch, 0, 1, width, block.width)
        _filter_row(p, v, image, packed, bias, clamp, results, scratch, prefetchers)
        if not address_of(clamp):
            apply_epilogue(epilogue, stage, pitch, width, block.width, row, w_step, q.dest.c, 0, block.first)
        if streams:
            for k in range(width):
                for c in range(0, block.width, step):
                    store_past_cache(wide_or_null(row) + (k * w_step + c), load(stage + (k * pitch + c)))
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
    box, block = box_at(p.grid, number), channel_block(p, index)
    first, s = block.first, q.dest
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
