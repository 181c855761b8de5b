"""The plan of Winograd's algorithm, and its block and memory sizes once `choice` has taken the tile sizes."""

from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS
from hotloop.kernels.cpu.conv.direct import plan as direct_plan
from hotloop.kernels.cpu.conv.direct.selection import image_pixels
from hotloop.kernels.cpu.gemm.microkernel import RANGE_WORDS, row_table_words
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.simd.magnitudes import PIXELS_AT_ONCE
from hotloop.kernels.cpu.tuning import (
    CONV_PARTIAL_BYTES,
    DEPTH,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    STREAM_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    WINOGRAD_BYTES,
    WINOGRAD_CHANNELS,
    WINOGRAD_GRADIENT_BYTES,
    WINOGRAD_RUN_BYTES,
    WINOGRAD_TILES,
)
from hotloop.kernels.cpu.window import Axis, Grid, Strides, box_count, box_pixels, set_grid, shrink_box

WEIGHT_ROWS = 16  # source channels of the weights that go through all passes while they are in L1

# The words of the guard's verdict on a box: how many tiles are *live*, which Winograd's algorithm computes; whether any
# pixel is selected for the direct one; and, unless all tiles are live, a word for each that says whether it is.
LIVE_TILES, SELECTS, TILE_IS_LIVE = range(3)
# The words of an entry in a box's list of GEMMs: its first point, the offset of its table of rows, and their number.
FIRST_POINT, ROWS_AT, ROW_COUNT, GEMM_WORDS = range(4)


@struct
class Tiling(Struct):
    """One axis. A dilated one is that many interleaved plain ones, which are called its phases."""

    m: int  # outputs of a filter, as in F(m, taps)
    taps: int
    shift: int  # for the data gradient, the padding before the axis modulo the stride
    reads: int  # source positions of a tile ...
    advance: int  # ... and from one tile's first to the next's
    points: int  # products of a tile
    weight_points: int  # of the transformed weights; the last of them serves all further products too
    infinity: int  # the first filter's last point, which only that filter's last output needs
    writes: int  # dest positions of a tile
    phases: int  # that have a dest position
    tiles: int  # in a phase


@struct
class Plan(Struct):
    # Given.
    direct: direct_plan.Plan  # the finished plan of the direct algorithm
    forced: int  # whether to go on where that is faster
    # Derived.
    d: Tiling
    h: Tiling
    w: Tiling
    points: int
    weight_points: int
    phases: int
    segments: int  # of the filter of a 1-D convolution, which `sequence_plan` plans; otherwise 0
    grid: Grid  # of tiles
    shares_source: int  # if so, there is one box, phase 0 transforms it, and each item transforms its weights
    depth: int  # source channels in a k-tile
    block: int  # dest channels that are made together
    blocks_per_item: int
    chunk: int  # the most channels that go through the passes together, with any padding ...
    strip_tiles: int  # ... and the most tiles
    splits: int  # of the weight gradient's sum (split-K)
    source_pitch: int  # from point to point, in the transformed source
    dest_pitch: int
    weights_pitch: int
    columns_at: int  # offsets in an item's scratch, in words; the row tables come first
    ranges_at: int
    gemms_at: int
    verdict_at: int
    buffers_at: int  # in elements: three buffers between passes, ...
    buffer_size: int  # ... each of this size
    stage_at: int  # of the copy of images that are narrow, or not channels-last
    stage_size: int  # the weight gradient has two stages, for x and dy
    source_at: int
    weights_at: int
    dest_at: int
    magnitudes_at: int  # for each chunk of the source's channels, or for x and dy, those of a box's pixels ...
    magnitudes_pitch: int  # ... this far apart
    schedule: Schedule
    # For the forward pass and the data gradient.
    screening: Schedule
    selection_bytes: int  # of the selection map
    prefetches_images: int  # whether the GEMMs prefetch the images first, and only then the weights
    # For the direct sums of the weight gradient.
    pieces: Grid  # a box's pixels, cut to the size that the direct algorithm takes
    phase_source: Strides  # within one phase
    phase_dest: Strides
    flags_at: int
    patch_at: int
    channel_block_size: int
    panels_at: int
    direct_sums_at: int


@inline
def spacing(axis: Axis) -> int:
    return axis.dilation if axis.taps > 1 else 1


@inline
def weight_points(m: int, taps: int, stride: int) -> int:
    """The points of an axis's transformed weights. If its last filter has one tap, that filter's m points are one."""
    return (m - 1) * (stride - (taps < 2 * stride)) + taps


@inline
def shares_source(p: Plan) -> bool:
    """Whether the transformed source is smaller than the transformed weights would be."""
    q = p.direct
    few = 2 * box_pixels(p.grid) * p.points <= q.outputs * p.weight_points and p.phases == 1 and q.groups == 1
    return few and q.kind != BACKWARD_WEIGHTS and p.points * q.inputs * q.outputs * q.itemsize > 4 * WINOGRAD_BYTES


@inline
def is_causal(kind: int, axis: Axis) -> bool:
    """Whether an axis may be causal: padded more before than after; by the kernel's whole reach, as when the end is cut
    off afterwards; or not at all, as when that was done by hand. A transposed convolution is if its start is whole."""
    whole_start = axis.before == 0 and (axis.after == 0 or kind == BACKWARD_DATA)
    return axis.taps > 1 and (axis.before > axis.after or axis.before >= (axis.taps - 1) * axis.dilation or whole_start)


@inline
def _reach(tiling: Tiling, tiles: int) -> int:
    """The most positions, of the source or the dest, that so many tiles cover."""
    return max((tiles - 1) * tiling.advance + tiling.reads, tiles * tiling.writes)


@inline
def source_chunks(p: Plan) -> int:
    """How many chunks of channels the source is transformed in."""
    whole, rest = divmod(p.direct.inputs, p.depth)
    return whole * ceil_div(p.depth, p.chunk) + ceil_div(rest, p.chunk)


@inline
def _lay_out_scratch(p: Plan, rows: int, columns: int, ranges: int, source: int, weights: int, dest: int) -> None:
    q, g, for_weights = p.direct, p.grid, p.direct.kind == BACKWARD_WEIGHTS
    line, step = LINE_BYTES // q.itemsize, VECTOR_BYTES // q.itemsize
    p.chunk = min(round_up(max(p.depth, p.block), step), WINOGRAD_CHANNELS)
    across = max(p.d.points, _reach(p.d, 1)) * max(p.h.points, _reach(p.h, 1)) * p.chunk
    p.strip_tiles = even_size(g.w, WINOGRAD_RUN_BYTES // (across * q.itemsize * max(p.w.advance, p.w.writes)), 1)
    weight_buffer = WEIGHT_ROWS * p.d.points * p.h.points * q.window.w.taps * TILE_BYTES // q.itemsize
    p.buffer_size = spread_pitch(round_up(max(across * _reach(p.w, p.strip_tiles), weight_buffer), line), q.itemsize)
    p.columns_at = row_table_words(rows)
    p.ranges_at = p.columns_at + columns
    p.gemms_at = p.ranges_at + ranges * RANGE_WORDS
    p.verdict_at = p.gemms_at + p.weight_points * GEMM_WORDS
    p.buffers_at = round_up((p.verdict_at + TILE_IS_LIVE + box_pixels(g)) * 8 // q.itemsize, line)
    p.stage_at = p.buffers_at + 3 * p.buffer_size
    pixels = g.n * _reach(p.d, g.d) * _reach(p.h, g.h) * _reach(p.w, g.w)
    narrow = q.narrow_source != 0 or q.narrow_dest != 0
    staged = narrow or q.source.c != 1 or q.dest.c != 1 or (q.add != 0 and not for_weights)
    p.stage_size = round_up(pixels * p.chunk, line) if staged else 0
    stages = 2 * p.stage_size if for_weights else p.stage_size
    p.source_at = p.stage_at + round_up(max(stages, p.depth * q.taps * p.block), line)  # they hold plain weights too
    p.weights_at = p.source_at + source
    p.dest_at = p.weights_at + weights
    p.magnitudes_at = round_up(p.dest_at + dest + p.block, line)  # after the bias
    p.magnitudes_pitch = round_up(pixels + max(PIXELS_AT_ONCE, step), line)
    arrays = 2 if for_weights else 1 if p.shares_source else source_chunks(p)
    p.schedule.scratch_bytes = (p.magnitudes_at + arrays * p.magnitudes_pitch) * q.itemsize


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
def cut_for_data(p: Plan, most: int, others: int) -> None:
    """Cut the grid into boxes of at most `most` tiles, for each of which there are `others` items.

    A few items of an odd number would leave a core idle, so then the boxes get smaller, by half at most.
    """
    g = p.grid
    _cut(p, most)
    n, d, h, w = g.n, g.d, g.h, g.w
    while box_count(g) * others in (3, 5, 7, 9) and box_pixels(g) > 1:
        shrink_box(g)
    if 2 * box_pixels(g) < n * d * h * w:
        g.n, g.d, g.h, g.w = n, d, h, w


@inline
def _listings(t: Tiling) -> int:
    """How often the tables of a box's GEMMs can list a tile, along one axis: once for each role and each repeat."""
    return 3 + t.points - t.weight_points if t.weight_points < t.points else min(t.points, 2)


@inline
def _in_pairs(channels: int, unit: int) -> int:
    """A size that cuts the channels into an even number of parts, if it can, since an odd few leave a core idle."""
    return round_up(ceil_div(channels, 2 * ceil_div(channels, 2 * WINOGRAD_CHANNELS)), unit)


@inline
def _plan_data(p: Plan, wanted: int) -> None:
    q = p.direct
    panel, step = TILE_BYTES // q.itemsize, VECTOR_BYTES // q.itemsize
    p.shares_source = shares_source(p)
    # If the source is shared, the k-tiles and the blocks are the items of the two phases.
    deepest = _in_pairs(q.inputs, step) if p.shares_source else 4 * WINOGRAD_CHANNELS
    widest = _in_pairs(q.outputs, panel) if p.shares_source else WINOGRAD_CHANNELS
    p.depth = min(even_size(q.inputs, deepest, step), q.inputs)
    p.block = min(even_size(q.outputs, widest, panel), round_up(q.outputs, step))
    depths, blocks = ceil_div(q.inputs, p.depth), ceil_div(q.outputs, p.block)
    if not p.shares_source:  # every box reads all the weights, so it has enough tiles to hide that, even beyond L2
        fitting = WINOGRAD_BYTES // (p.points * (q.inputs + p.block) * q.itemsize)
        share = box_pixels(p.grid) * p.phases * q.groups // (wanted // 2)
        most = clip(min(fitting, share), WINOGRAD_TILES, 16 * TILE_ROWS)
        cut_for_data(p, most, p.phases * q.groups * ceil_div(blocks, 2))
    _pitches(p)
    if p.shares_source:  # an item keeps one panel of transformed weights
        p.weights_pitch = spread_pitch(p.depth * panel, q.itemsize)
    boxes = box_count(p.grid) * p.phases * q.groups
    rows = round_up(box_pixels(p.grid), TILE_ROWS) * _listings(p.d) * _listings(p.h) * _listings(p.w)
    source, weights = depths * p.points * p.source_pitch, p.weight_points * p.weights_pitch
    if p.shares_source:
        p.blocks_per_item = 1
        _lay_out_scratch(p, rows, p.depth, 1, 0, weights, p.points * p.dest_pitch)
        p.schedule.first, p.schedule.shared_bytes = depths, (source + depths * p.magnitudes_pitch) * q.itemsize
    else:  # an item transforms its box, so it takes only some of the dest's channels where boxes are too few
        p.blocks_per_item = even_size(blocks, max(ceil_div(blocks, ceil_div(wanted // 2, boxes)), 2), 1)
        _lay_out_scratch(p, rows, p.depth, 1, source, 0, p.points * p.dest_pitch)
        image_bytes = float(q.window.batch) * image_pixels(q) * (q.inputs + q.outputs) * q.itemsize
        large = image_bytes > max(8 * WINOGRAD_BYTES, 4 * blocks * depths * weights * q.itemsize)
        p.prefetches_images = large and p.blocks_per_item == blocks and p.grid.n == 1
        p.schedule.first = q.groups * blocks * depths
        p.schedule.shared_bytes = p.schedule.first * weights * q.itemsize
    p.schedule.second = boxes * ceil_div(blocks, p.blocks_per_item)


@inline
def plan_screening(p: Plan) -> None:
    q, s = p.direct, p.screening
    images, weight_bytes = q.groups * q.window.batch, q.groups * q.outputs * q.inputs * q.taps * q.itemsize
    p.selection_bytes = images * (1 + image_pixels(q))
    s.first = clip(weight_bytes // (4 * STREAM_BYTES), 1, min(ITEMS, q.groups * q.outputs))
    s.second = clip(p.selection_bytes // (4 * STREAM_BYTES), 1, min(ITEMS, images))
    s.scratch_bytes, s.shared_bytes = 8 * q.taps, s.first * q.itemsize
    s.work = 4 * (weight_bytes + p.selection_bytes) // VECTOR_BYTES


@inline
def weight_blocks(p: Plan) -> int:
    return p.direct.groups * ceil_div(p.direct.inputs, p.depth) * ceil_div(p.direct.outputs, p.block)


@inline
def partial_size(p: Plan) -> int:
    """Elements of one split of a block of the weight gradient: a row for each channel and tap, and one for the bias."""
    return (p.depth * p.direct.taps + 1) * p.block


@inline
def _set_phase_strides(p: Plan, to: Strides, s: Strides, d_size: int, h_size: int, w_size: int) -> None:
    v = p.direct.window
    to.n, to.c, to.d = s.n, s.c, s.d * min(spacing(v.d), d_size)
    to.h, to.w = s.h * min(spacing(v.h), h_size), s.w * min(spacing(v.w), w_size)


@inline
def _extent(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + axis.taps


@inline
def _lay_out_direct_sums(p: Plan) -> None:
    """Put the direct sums' memory at the end of the scratch, which is not touched unless the guard refuses a tile."""
    q, v, g, line = p.direct, p.direct.window, p.pieces, LINE_BYTES // p.direct.itemsize
    _set_phase_strides(p, p.phase_source, q.source, v.d.size, v.h.size, v.w.size)
    _set_phase_strides(p, p.phase_dest, q.dest, v.d.out, v.h.out, v.w.out)
    p.flags_at = p.schedule.scratch_bytes // q.itemsize
    p.patch_at = p.flags_at + ceil_div(g.batch * g.depth * g.height * g.width, LINE_BYTES) * line
    p.channel_block_size = spread_pitch(
        g.n * _extent(v.d, g.d) * _extent(v.h, g.h) * _extent(v.w, g.w) * line, q.itemsize
    )
    p.panels_at = p.patch_at + ceil_div(p.depth, line) * p.channel_block_size
    p.direct_sums_at = p.panels_at + round_up(box_pixels(g) * p.block, line)
    p.schedule.scratch_bytes = (p.direct_sums_at + q.taps * p.depth * p.block) * q.itemsize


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
    p.splits = clip(min(ceil_div(wanted // 2, weight_blocks(p)), most), 1, box_count(p.grid) * p.phases)
    if p.splits * weight_blocks(p) in (1, 3, 5, 7, 9):  # so few, and odd, would leave a core idle
        p.splits = max(p.splits - 1, min(2, box_count(p.grid) * p.phases))
    v, g = q.window, p.grid
    set_grid(p.pieces, g.n, min(g.d * p.d.m, v.d.out), min(g.h * p.h.m, v.h.out), min(g.w * p.w.m, v.w.out))
    while box_pixels(p.pieces) > DEPTH // 2:  # as in the direct plan
        shrink_box(p.pieces)
    terms, sums = max(box_pixels(g), box_pixels(p.pieces)), p.weight_points * p.weights_pitch + p.block
    _lay_out_scratch(p, q.taps * p.depth, terms, terms, p.points * p.source_pitch, sums, p.points * p.dest_pitch)
    _lay_out_direct_sums(p)
    p.schedule.first = weight_blocks(p) * p.splits
    if p.splits > 1:
        p.schedule.second = weight_blocks(p) * ceil_div(p.depth, WEIGHT_ROWS)
        p.schedule.shared_bytes = p.schedule.first * partial_size(p) * q.itemsize


@inline
def plan_blocks(p: Plan) -> None:
    wanted = clip(p.schedule.work // (2 * ITEM_WORK), 2, ITEMS)
    if p.direct.kind == BACKWARD_WEIGHTS:
        _plan_weights(p, wanted)
    else:
        _plan_data(p, wanted)
        plan_screening(p)
