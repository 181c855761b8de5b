"""Planning for Winograd's algorithm along one axis. Costs are counted as in `plan.py`.

The grid's rows are the tiles of one phase of the dilation, and its columns are the phases. So a box that has all
columns covers one run of positions.
"""

from hotloop.kernels.core.problems import BACKWARD_WEIGHTS
from hotloop.kernels.cpu.gemm.microkernel import RANGE_WORDS, row_table_words
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, round_up, spread_pitch
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.simd.magnitudes import PIXELS_AT_ONCE
from hotloop.kernels.cpu.tuning import (
    BLOCK_BYTES,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    WINOGRAD_CHANNELS,
    WINOGRAD_TILES,
)
from hotloop.kernels.cpu.window import box_count, box_pixels, set_grid

from .choice import pays
from .plan import Plan, cut_for_data, plan_screening

# Each (m, taps) in use. With up to 11 points, one axis errs about as much as two axes with 7 points each. The last
# also takes all longer filters, in segments: since it has as many taps as outputs, each segment reads the transform of
# the tile after the previous segment's.
SEQUENCE_TILINGS = (6, 3), (6, 5), (5, 7), (6, 6)


@inline
def _choose_tile(p: Plan) -> None:
    axis, t = p.direct.window.w, p.w
    t.m, t.taps = SEQUENCE_TILINGS[-1]
    for m, taps in SEQUENCE_TILINGS:
        if taps - 1 <= axis.taps <= taps:
            t.m, t.taps = m, taps
    p.d.m = p.d.taps = p.h.m = p.h.taps = 1
    p.segments, p.points = ceil_div(axis.taps, t.taps), t.m + t.taps - 1


@inline
def _cost(p: Plan) -> float:
    q, step = p.direct, VECTOR_BYTES // p.direct.itemsize
    inputs, outputs = ceil_div(q.inputs, step), ceil_div(q.outputs, step)
    weights = float(p.segments) * q.inputs * outputs
    return p.points * (box_pixels(p.grid) * (1.1 * weights + 6 * (inputs + outputs)) + 12 * weights + 300)


@inline
def _lay_out_scratch(p: Plan) -> None:
    q, g, line, step = p.direct, p.grid, LINE_BYTES // p.direct.itemsize, VECTOR_BYTES // p.direct.itemsize
    tiles, source_tiles = box_pixels(g), g.n * (g.h + p.segments - 1) * g.w
    pixels = (g.h * p.w.m + p.segments * p.w.taps - 1) * g.w  # that the tiles of one image read
    p.chunk = spread_pitch(round_up(q.inputs, step), q.itemsize)
    p.source_pitch = spread_pitch(round_up(source_tiles * p.chunk, line), q.itemsize)
    p.dest_pitch = spread_pitch(round_up(tiles * p.block, line), q.itemsize)
    p.weights_pitch = p.segments * q.inputs * p.block
    p.columns_at = row_table_words(tiles)
    p.ranges_at = p.columns_at + p.segments * q.inputs
    p.verdict_at = p.ranges_at + RANGE_WORDS
    p.magnitudes_at = round_up((p.verdict_at + tiles) * 8 // q.itemsize, line)
    p.source_at = p.magnitudes_at + round_up(pixels + max(PIXELS_AT_ONCE, step), line)
    p.dest_at = p.source_at + p.points * p.source_pitch
    p.stage_at = p.dest_at + p.points * p.dest_pitch + round_up(p.block, line)  # after the bias
    stage = max(pixels * max(p.chunk, p.block), p.depth * (q.taps + p.w.taps) * p.block)  # or weights, in phase 0
    p.schedule.scratch_bytes = (p.stage_at + stage) * q.itemsize


@inline
def plan_sequences(p: Plan) -> bool:
    """Returns whether the algorithm pays or is forced. If so, it has filled in a plan that was otherwise zero."""
    q, axis, g = p.direct, p.direct.window.w, p.grid
    panel, step = TILE_BYTES // q.itemsize, VECTOR_BYTES // q.itemsize
    _choose_tile(p)
    size = max(axis.size, axis.out)
    set_grid(g, q.window.batch, 1, ceil_div(size, axis.dilation * p.w.m), min(axis.dilation, size))
    if q.kind == BACKWARD_WEIGHTS or not pays(p, _cost(p)):
        return False
    wanted = clip(p.schedule.work // (2 * ITEM_WORK), 2, ITEMS)
    p.depth = min(q.inputs, WINOGRAD_CHANNELS)
    p.block = min(even_size(q.outputs, WINOGRAD_CHANNELS, panel), round_up(q.outputs, step))
    fitting = BLOCK_BYTES // (p.points * (q.inputs + p.block) * q.itemsize)
    most = clip(min(fitting, box_pixels(g) * q.groups // (wanted // 2)), WINOGRAD_TILES, 16 * TILE_ROWS)
    blocks = ceil_div(q.outputs, p.block)
    cut_for_data(p, most, q.groups * ceil_div(blocks, 2))
    _lay_out_scratch(p)
    boxes = box_count(g) * q.groups
    p.blocks_per_item = even_size(blocks, max(ceil_div(blocks, ceil_div(wanted // 2, boxes)), 2), 1)
    p.schedule.first = q.groups * blocks * ceil_div(q.inputs, p.depth)
    p.schedule.second = boxes * ceil_div(blocks, p.blocks_per_item)
    p.schedule.shared_bytes = q.groups * blocks * p.points * p.weights_pitch * q.itemsize
    plan_screening(p)
    return True
