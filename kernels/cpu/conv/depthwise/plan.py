"""Planning for the depthwise kernels, which take any multiplier, and groups of a few channels too."""

from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS
from hotloop.kernels.cpu.conv.direct import plan as direct_plan
from hotloop.kernels.cpu.conv.direct.patch import tap_period
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import (
    BLOCK_BYTES,
    CACHED_BYTES,
    CONV_PARTIAL_BYTES,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    SMALL_GROUP,
    UNCACHED_BYTES,
)
from hotloop.kernels.cpu.window import Grid, box_count, box_pixels, set_grid

from .microkernel import TERM_WORDS, is_one_term

WIDEST_TERM = 3  # taps, where a row of them is cut into several terms
PACKED_LINES = 4  # of channels, whose weights an item packs
_CROWDED_BYTES = 2048  # pixels that are a multiple of this apart share too few sets of L1 to be read in place


@struct
class Plan(Struct):
    # Given.
    direct: direct_plan.Plan  # the finished plan of the direct algorithm
    # Derived.
    channels: int  # of the dest, in all groups
    block: int  # of them, in an item
    group: int  # the channels of a group, if vectors hold whole groups as they lie in the source; or else 1
    spreads: int  # whether the source's channels must be spread out to match the dest's lanes
    whole_rows: int  # whether each row of taps is one term
    plain_filters: int  # whether each channel has one filter, whose taps are contiguous
    in_place: int  # whether the source is read where it is, and not through the ring
    grid: Grid
    line: int  # elements of one row of one input in a row buffer, with all its strips
    row_buffer_size: int  # elements from one row buffer to the next
    stage_pitch: int
    streams: int  # whether the results go past the cache
    prefetches: int  # whether the next rows are prefetched
    splits: int  # of the weight gradient's sum (split-K)
    list_words: int  # of each list of terms. The lists come first in an item's scratch
    tags_at: int  # in words
    ring_at: int  # in elements
    stage_at: int
    transposed_at: int
    schedule: Schedule


@inline
def sums_size(p: Plan) -> int:
    """Elements in a block's weight gradient: a vector for each row buffer, tap and input, and then the bias."""
    return (p.direct.taps * p.direct.inputs + 1) * p.block


@inline
def _line_pixels(q: direct_plan.Plan, outputs: int) -> int:
    """The most pixels in the strips of a row; see `ring.strips`."""
    w = q.window.w
    taps, stride, dilation = w.taps, w.stride, w.dilation
    if q.kind == BACKWARD_DATA:
        taps, stride, dilation = ceil_div(taps, tap_period(w)), 1, dilation // (stride // tap_period(w))
    if dilation == 1:
        return min(stride, taps) * (outputs + ceil_div(taps, stride) - 1)
    return outputs + (taps - 1) * (min(dilation, outputs) if stride == 1 else outputs)


@inline
def _has_whole_rows(q: direct_plan.Plan) -> bool:
    w = q.window.w
    if q.kind != BACKWARD_DATA:
        return w.dilation == 1 and is_one_term(w.taps, w.stride)
    return w.dilation == 1 and is_one_term(ceil_div(w.taps, w.stride), 1) and is_one_term(max(w.taps // w.stride, 1), 1)


@inline
def _has_plain_filters(q: direct_plan.Plan) -> bool:
    v, s = q.window, q.weights
    rows = (v.w.taps == 1 or s.w == 1) and (v.h.taps == 1 or s.h == v.w.taps)
    return q.inputs == q.outputs == 1 and rows and (v.d.taps == 1 or s.d == v.h.taps * v.w.taps)


@inline
def weight_at(p: Plan, lane: int, turn: int) -> int:
    """The offset of the filter that a lane of the packed weights holds in a round. Lanes count through all vectors."""
    q = p.direct
    group, place = divmod(lane, q.outputs)
    if p.spreads:
        return group * q.per_group + place * q.weights.n + turn * q.weights.c
    return group * q.per_group + ((place + turn) & (p.group - 1)) * q.weights.n + place * q.weights.c


@inline
def suits_depthwise(q: direct_plan.Plan) -> bool:
    return q.groups > 1 and (q.inputs == 1 or (q.outputs <= SMALL_GROUP and q.inputs <= 8 * SMALL_GROUP))


@inline
def plan_depthwise(p: Plan) -> None:
    """Fill in the derived fields of a plan that is otherwise zero."""
    q, v, g = p.direct, p.direct.window, p.grid
    size, step, line = q.itemsize, VECTOR_BYTES // q.itemsize, LINE_BYTES // q.itemsize
    p.spreads = q.inputs != q.outputs or step % q.inputs != 0
    p.group, p.whole_rows = 1 if p.spreads else q.inputs, _has_whole_rows(q)
    p.channels, rows = q.groups * q.outputs, v.d.taps * v.h.taps * q.inputs // p.group
    p.plain_filters = _has_plain_filters(q)
    crowded = q.source.w * size % _CROWDED_BYTES == 0 and v.w.stride == 1 and q.kind != BACKWARD_WEIGHTS
    widens = q.narrow_source != 0 and q.kind == BACKWARD_WEIGHTS  # which saves compiling the gradient's loops again
    in_vectors = q.source.c == 1 and p.channels % step == 0
    p.in_place = p.whole_rows != 0 and in_vectors and not (p.spreads or crowded or widens)
    set_grid(g, v.batch, q.grid.depth, q.grid.height, q.grid.width)
    p.schedule.work = box_pixels(g) * ceil_div(p.channels, step) * (q.taps * q.inputs + 12)
    wanted = clip(p.schedule.work // (2 * ITEM_WORK), 2, ITEMS)

    # Whole pixels make the longest streams from memory, so a row is cut short before its channels are.
    room = BLOCK_BYTES // (size * (rows + 1))
    g.n = g.d = 1
    g.w = min(even_size(g.width, max(room // (p.channels if q.source.c == 1 else 2 * line), 32), 8), g.width)
    p.block = min(even_size(p.channels, room // g.w, line), round_up(p.channels, step))
    if q.source.c != 1 or q.dest.c != 1:  # with channels first, each is a stream of its own
        p.block = min(p.block, 2 * line)
    items = box_count(g) * ceil_div(p.channels, p.block)
    g.h = even_size(g.height, max(ceil_div(g.height, ceil_div(wanted, items)), min(2 * v.h.taps, g.height)), 1)
    if 2 * box_count(g) < wanted:
        p.block = min(even_size(p.channels, p.channels * 2 * box_count(g) // wanted, 2 * line), p.block)
    blocks = ceil_div(p.channels, p.block)

    p.line = 0 if p.in_place else _line_pixels(q, g.w) * step
    p.row_buffer_size = spread_pitch(round_up(rows * p.line, line), size)
    p.list_words = 1 + rows * v.w.taps * TERM_WORDS
    p.tags_at = WIDEST_TERM * p.list_words
    p.ring_at = round_up((p.tags_at + v.d.taps * v.h.taps) * 8 // size, line)
    p.stage_at = p.ring_at + p.block // step * p.row_buffer_size
    p.stage_pitch = spread_pitch(p.block, size)
    p.transposed_at = p.stage_at + p.stage_pitch * g.w
    widest = max((ceil_div(p.block, q.outputs) + 1) * q.inputs, p.block)
    transposed = 0 if q.source.c == 1 else p.line // step * widest
    p.schedule.scratch_bytes = (p.transposed_at + transposed + 2 * step) * size
    x, y = v.batch * v.d.size * v.h.size * v.w.size, v.batch * v.d.out * v.h.out * v.w.out
    p.prefetches = (x * v.channels + y * q.filters) * size > CACHED_BYTES or q.source.c != 1 or q.dest.c != 1
    if q.kind == BACKWARD_WEIGHTS:
        most = min(box_count(g), CONV_PARTIAL_BYTES // (blocks * sums_size(p) * size))
        p.splits = clip(ceil_div(wanted, blocks), 1, most)
        p.schedule.first, p.schedule.second = blocks * p.splits, ceil_div(p.channels, line)
        p.schedule.shared_bytes = blocks * p.splits * sums_size(p) * size
    else:
        pixels = x if q.kind == BACKWARD_DATA else y
        p.streams = pixels * p.channels * size >= UNCACHED_BYTES and q.dest.c == 1 and not (q.add or q.narrow_dest)
        p.schedule.first, p.schedule.second = ceil_div(p.channels, PACKED_LINES * line), box_count(g) * blocks
        p.schedule.shared_bytes = round_up(p.channels, step) * q.taps * q.inputs * size
