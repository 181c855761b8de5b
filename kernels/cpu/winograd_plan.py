"""Planning for Winograd's algorithm: whether it pays, its tile size, and block and memory sizes.

The cost model counts vector multiply-adds, and what the other work takes in that unit. It sees only shapes, the dtype
and the vector width, so that the choice, and with it every bit of the result, repeats.
"""

import math

from . import conv_plan
from .compiler import Planner, inline
from .conv_plan import BACKWARD_DATA, BACKWARD_WEIGHTS
from .integers import ceil_div, clip, even_size, round_up, spread_pitch
from .launcher import Schedule
from .memory import Struct, struct
from .product import RUN_WORDS, row_table_words
from .target import VECTOR_BYTES
from .tuning import (
    CONV_PARTIAL_BYTES,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    WINOGRAD_BYTES,
    WINOGRAD_CHANNELS,
    WINOGRAD_CROWDED,
    WINOGRAD_GRADIENT_BYTES,
    WINOGRAD_RUN_BYTES,
    WINOGRAD_TILES,
)
from .window import Axis, Grid, box_count, box_pixels, set_grid, shrink_box

CHOSEN, SLOWER, UNFIT = range(3)
MOST_TAPS, MOST_STRIDE = 5, 2
WEIGHT_ROWS = 16  # source channels of the weights that go through all passes while they are in L1


@struct
class Tiling(Struct):
    """One axis. A dilated one is that many interleaved plain ones, which are called its phases."""

    m: int
    reads: int  # source positions of a tile ...
    advance: int  # ... and from one tile's first to the next's
    points: int  # products of a tile
    writes: int  # dest positions of a tile
    phases: int  # that have a dest position
    tiles: int  # in a phase


@struct
class Plan(Struct):
    # Given.
    direct: conv_plan.Plan  # the finished plan of the direct algorithm
    forced: int  # whether to go on where that is faster
    # Derived.
    d: Tiling
    h: Tiling
    w: Tiling
    points: int
    phases: int
    grid: Grid  # of tiles
    shares_source: int  # if so, there is one box, phase 0 transforms it, and each item transforms its own weights
    depth: int  # source channels in one product
    block: int  # dest channels that are made together
    blocks_per_item: int
    chunk: int  # the most channels that go through the passes together ...
    run: int  # ... and the most tiles
    slices: int  # of the weight gradient's sum
    source_pitch: int  # from point to point, in the transformed source
    dest_pitch: int
    weights_pitch: int
    columns_at: int  # offsets in an item's scratch, in words; the row table comes first
    runs_at: int
    rooms_at: int  # in elements: three buffers between passes, ...
    room: int  # ... each of this size
    slab_at: int
    source_at: int
    weights_at: int
    dest_at: int
    schedule: Schedule


@inline
def _fits(axis: Axis) -> bool:
    plain = axis.stride == 1 or axis.dilation == 1 or axis.taps == 1
    return axis.stride <= min(axis.taps, MOST_STRIDE) and axis.taps <= MOST_TAPS and plain


@inline
def spacing(axis: Axis) -> int:
    return axis.dilation if axis.taps > 1 else 1


@inline
def _tile(tiling: Tiling, axis: Axis, kind: int, m: int) -> None:
    m = m if axis.taps > 1 else 1
    tiling.m, tiling.points = m, (m - 1) * axis.stride + axis.taps
    tiling.reads, tiling.advance, tiling.writes, size = tiling.points, m * axis.stride, m, axis.out
    if kind == BACKWARD_DATA:
        shift = axis.before % axis.stride
        tiling.reads = (m * axis.stride - 1 + shift) // axis.stride + (axis.taps - 1 - shift) // axis.stride + 1
        tiling.advance, tiling.writes, size = m, m * axis.stride, axis.size
    tiling.phases, tiling.tiles = min(spacing(axis), size), ceil_div(ceil_div(size, spacing(axis)), tiling.writes)


@inline
def _longest_filter(p: Plan) -> int:
    """In points. With a stride, an axis has several filters."""
    v = p.direct.window
    return max(
        p.d.m + (v.d.taps - 1) // v.d.stride, p.h.m + (v.h.taps - 1) // v.h.stride, p.w.m + (v.w.taps - 1) // v.w.stride
    )


@inline
def _use_tiles(p: Plan, d: int, h: int, w: int) -> bool:
    """Take these tile sizes. Returns whether they are accurate enough."""
    v, kind = p.direct.window, p.direct.kind
    _tile(p.d, v.d, kind, d)
    _tile(p.h, v.h, kind, h)
    _tile(p.w, v.w, kind, w)
    p.points = p.d.points * p.h.points * p.w.points
    p.phases = p.d.phases * p.h.phases * p.w.phases
    set_grid(p.grid, v.batch, p.d.tiles, p.h.tiles, p.w.tiles)
    # The error grows with the points of one filter, and is multiplied from axis to axis.
    most = 6 if p.direct.itemsize == 4 and min(p.d.m, p.h.m, p.w.m) > 1 else 8
    return _longest_filter(p) <= most and max(p.d.points, p.h.points, p.w.points) <= 10


@inline
def _shares_source(p: Plan) -> bool:
    """With fewer tiles than channels, the transformed source is smaller than the transformed weights would be."""
    q = p.direct
    few = box_pixels(p.grid) * 2 <= q.outputs and p.phases == 1 and q.groups == 1
    return few and q.kind != BACKWARD_WEIGHTS and p.points * q.inputs * q.outputs * q.itemsize > 4 * WINOGRAD_BYTES


@inline
def _cost(p: Plan) -> float:
    """Of one group."""
    q, step = p.direct, VECTOR_BYTES // p.direct.itemsize
    inputs, outputs, tiles = ceil_div(q.inputs, step), ceil_div(q.outputs, step), float(box_pixels(p.grid)) * p.phases
    # For each vector. More streams than L1 has ways cost more, most of all where they are the dest's.
    crowded = WINOGRAD_CROWDED and max(p.h.points, p.w.points) > 8
    passing = 10 if not crowded else 22 if q.kind == BACKWARD_DATA else 15
    if q.kind == BACKWARD_WEIGHTS:
        passes = inputs * ceil_div(q.outputs, WINOGRAD_CHANNELS) + outputs * ceil_div(q.inputs, WINOGRAD_CHANNELS)
        per_tile = 1.2 * q.inputs * outputs + passing * passes
    else:
        per_tile = 1.1 * q.inputs * outputs + passing * (inputs + outputs)
    crowding = 1 + max(_longest_filter(p) - 6, 0) / 8 + 0.1 * (p.d.points > 1)  # of the cache, by many points
    return p.points * (tiles * per_tile + 12 * q.inputs * outputs + 300) * crowding


@inline
def _useful_taps(axis: Axis) -> float:
    """The direct algorithm skips most of the padding."""
    return max(axis.taps * axis.out - axis.before * (axis.before + axis.stride) / (axis.stride * axis.dilation), 1.0)


@inline
def _direct_cost(q: conv_plan.Plan) -> float:
    v = q.window
    terms = v.batch * _useful_taps(v.d) * _useful_taps(v.h) * _useful_taps(v.w)
    by_vectors = q.weights.n == 1 or q.weights.c == 1  # or else it packs the weights one by one
    return (
        (terms + (4 if by_vectors else 4 * VECTOR_BYTES // q.itemsize) * q.taps)
        * q.inputs
        * ceil_div(q.outputs * q.itemsize, VECTOR_BYTES)
    )


@inline
def _causal(axis: Axis) -> bool:
    """Padded more before than after; or as much as a causal axis whose end is cut off afterwards."""
    return axis.taps > 1 and (axis.before > axis.after or axis.before >= (axis.taps - 1) * axis.dilation)


@inline
def _choose_tiles(p: Plan) -> float:
    """Take the cheapest tile sizes, and return their cost."""
    least, best, v = math.inf, (2, 2, 2), p.direct.window
    deepest, widest = (2, 5) if p.direct.itemsize == 4 else (4, 6)  # float32's error stays below 1e-5
    for d in range(2, deepest + 1, 2):
        for h in range(2, widest + 1):
            for w in range(2, widest + 1):
                # Each size is compiled, so like axes get like sizes, unless one of them is a single tile.
                if (
                    _use_tiles(p, d, h, w)
                    and _cost(p) < least
                    and (h == w or v.h.taps != v.w.taps or min(p.h.tiles, p.w.tiles) == 1)
                ):
                    least, best = _cost(p), (d, h, w)
    _use_tiles(p, best[0], best[1], best[2])
    return least


@inline
def _reach(tiling: Tiling, tiles: int) -> int:
    """The most positions, of the source or the dest, that so many tiles cover."""
    return max((tiles - 1) * tiling.advance + tiling.reads, tiles * tiling.writes)


@inline
def _lay_out_scratch(p: Plan, rows: int, columns: int, source: int, weights: int, dest: int) -> None:
    q, g = p.direct, p.grid
    line, step = LINE_BYTES // q.itemsize, VECTOR_BYTES // q.itemsize
    p.chunk = min(round_up(max(p.depth, p.block), step), WINOGRAD_CHANNELS)
    across = max(p.d.points, _reach(p.d, 1)) * max(p.h.points, _reach(p.h, 1)) * p.chunk
    p.run = even_size(g.w, WINOGRAD_RUN_BYTES // (across * q.itemsize * max(p.w.advance, p.w.writes)), 1)
    weight_room = WEIGHT_ROWS * p.d.points * p.h.points * q.window.w.taps * TILE_BYTES // q.itemsize
    p.room = spread_pitch(round_up(max(across * _reach(p.w, p.run), weight_room), line), q.itemsize)
    p.columns_at = row_table_words(rows)
    p.runs_at = p.columns_at + columns
    p.rooms_at = round_up((p.runs_at + RUN_WORDS) * 8 // q.itemsize, line)
    p.slab_at = p.rooms_at + 3 * p.room
    slab = (
        0
        if q.source.c == 1 and q.dest.c == 1
        else g.n * _reach(p.d, g.d) * _reach(p.h, g.h) * _reach(p.w, g.w) * p.chunk
    )
    p.source_at = p.slab_at + round_up(max(slab, p.depth * q.taps * p.block), line)  # it holds plain weights too
    p.weights_at = p.source_at + source
    p.dest_at = p.weights_at + weights
    p.schedule.scratch_bytes = (p.dest_at + dest + p.block) * q.itemsize  # and the bias


@inline
def _pitches(p: Plan) -> None:
    size, tiles = p.direct.itemsize, box_pixels(p.grid)
    line, width = LINE_BYTES // size, round_up(p.depth, VECTOR_BYTES // size)
    p.source_pitch = spread_pitch(round_up(tiles * width, line), size)
    p.dest_pitch = spread_pitch(round_up(tiles * p.block, line), size)
    p.weights_pitch = spread_pitch(round_up(p.depth * p.block, line), size)


@inline
def _cut(p: Plan, most: int) -> None:
    while box_pixels(p.grid) > most:
        shrink_box(p.grid)


@inline
def _plan_data(p: Plan, wanted: int) -> None:
    q = p.direct
    panel, step = TILE_BYTES // q.itemsize, VECTOR_BYTES // q.itemsize
    p.shares_source = _shares_source(p)
    p.depth = min(even_size(q.inputs, WINOGRAD_CHANNELS * (1 if p.shares_source else 4), step), q.inputs)
    p.block = min(even_size(q.outputs, WINOGRAD_CHANNELS, panel), round_up(q.outputs, step))
    depths, blocks = ceil_div(q.inputs, p.depth), ceil_div(q.outputs, p.block)
    if not p.shares_source:  # every box reads all the weights, so it has enough tiles to hide that, even beyond L2
        fitting = WINOGRAD_BYTES // (p.points * (q.inputs + p.block) * q.itemsize)
        share = box_pixels(p.grid) * p.phases * q.groups // (wanted // 2)
        _cut(p, clip(min(fitting, share), WINOGRAD_TILES, 16 * TILE_ROWS))
    _pitches(p)
    boxes, source, weights = (
        box_count(p.grid) * p.phases * q.groups,
        depths * p.points * p.source_pitch,
        p.points * p.weights_pitch,
    )
    if p.shares_source:
        p.blocks_per_item = 1
        _lay_out_scratch(p, box_pixels(p.grid), p.depth, 0, weights, p.points * p.dest_pitch)
        p.schedule.first, p.schedule.shared_bytes = depths, source * q.itemsize
    else:  # an item transforms its box, so it takes only some of the dest's channels where boxes are too few
        p.blocks_per_item = even_size(blocks, max(ceil_div(blocks, ceil_div(wanted // 2, boxes)), 2), 1)
        _lay_out_scratch(p, box_pixels(p.grid), p.depth, source, 0, p.points * p.dest_pitch)
        p.schedule.first = q.groups * blocks * depths
        p.schedule.shared_bytes = p.schedule.first * weights * q.itemsize
    p.schedule.second = boxes * ceil_div(blocks, p.blocks_per_item)


@inline
def weight_blocks(p: Plan) -> int:
    return p.direct.groups * ceil_div(p.direct.inputs, p.depth) * ceil_div(p.direct.outputs, p.block)


@inline
def partial_size(p: Plan) -> int:
    """Elements of one slice of a block of the weight gradient: a row for each channel and tap, and one for the bias."""
    return (p.depth * p.direct.taps + 1) * p.block


@inline
def _plan_weights(p: Plan, wanted: int) -> None:
    q = p.direct
    panel, step = TILE_BYTES // q.itemsize, VECTOR_BYTES // q.itemsize
    p.depth = min(even_size(q.inputs, WINOGRAD_CHANNELS, step), q.inputs)
    p.block = min(even_size(q.outputs, WINOGRAD_CHANNELS, panel), round_up(q.outputs, step))
    tiles = box_pixels(p.grid) * p.phases
    fitting = WINOGRAD_GRADIENT_BYTES // (p.points * (p.depth + p.block) * q.itemsize)
    _cut(p, clip(fitting, WINOGRAD_TILES, 16 * TILE_ROWS))
    _pitches(p)
    most = min(tiles // (4 * WINOGRAD_TILES), CONV_PARTIAL_BYTES // (weight_blocks(p) * partial_size(p) * q.itemsize))
    p.slices = clip(min(ceil_div(wanted // 2, weight_blocks(p)), most), 1, box_count(p.grid) * p.phases)
    if p.slices * weight_blocks(p) in (1, 3, 5, 7, 9):  # so few, and odd, would leave a core idle
        p.slices = max(p.slices - 1, min(2, box_count(p.grid) * p.phases))
    _lay_out_scratch(
        p,
        p.depth,
        box_pixels(p.grid),
        p.points * p.source_pitch,
        p.points * p.weights_pitch + p.block,
        p.points * p.dest_pitch,
    )
    p.schedule.first = weight_blocks(p) * p.slices
    if p.slices > 1:
        p.schedule.second = weight_blocks(p) * ceil_div(p.depth, WEIGHT_ROWS)
        p.schedule.shared_bytes = p.schedule.first * partial_size(p) * q.itemsize


def _plan(p: Plan) -> int:
    """Fill in the derived fields of a plan that is otherwise zero, if it returns CHOSEN."""
    q, v = p.direct, p.direct.window
    if not (_fits(v.d) and _fits(v.h) and _fits(v.w)):
        return UNFIT
    if int(v.d.taps > 1) + int(v.h.taps > 1) + int(v.w.taps > 1) < 2:
        return UNFIT
    cost = _choose_tiles(p)
    # A tile mixes its inputs, so the rounding of an output depends on later ones: never where that may be a leak.
    if not p.forced and (_causal(v.d) or _causal(v.h) or _causal(v.w) or cost > 0.9 * _direct_cost(q)):
        return SLOWER
    p.schedule.work = int(min(cost * q.groups, 2.0**60))
    wanted = clip(p.schedule.work // (2 * ITEM_WORK), 2, ITEMS)
    if q.kind == BACKWARD_WEIGHTS:
        _plan_weights(p, wanted)
    else:
        _plan_data(p, wanted)
    return CHOSEN


plan = Planner(_plan)
