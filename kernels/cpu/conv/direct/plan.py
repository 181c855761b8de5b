"""Planning for the direct convolution: from integers to an error code, block sizes and memory sizes.

Nothing in a plan depends on the number of threads.
"""

from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS, LARGEST_SIZE
from hotloop.kernels.cpu.gemm.microkernel import RANGE_WORDS, row_table_words
from hotloop.kernels.cpu.gemm.thin import THIN_WIDTH
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import (
    BLOCK_BYTES,
    CONV_CHANNELS,
    CONV_PARTIAL_BYTES,
    CONV_PIXELS,
    DEPTH,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    STREAM_BYTES,
    TILE_BYTES,
    TILE_ROWS,
)
from hotloop.kernels.cpu.window import Axis, Grid, Span, Strides, Window, box_count, box_pixels, set_grid, shrink_box

from .patch import Reach, extent, has_joint_reach, joint_reach, tap_period

OK, BAD_SIZE, BAD_GROUPS, TOO_LARGE = range(4)

SHAPE_WORDS = 17  # that tell which shape of box an item's tables were made for

_LARGEST_PRODUCT = 2.0**56  # so that no offset or count overflows
_MOST_STAGED_TAPS = 128
_SMALL_BOX = 9 * TILE_ROWS  # pixels; cutting it to fit its patch in cache would cost more, in reading the weights again
_FEWEST_TO_TRANSPOSE = 4  # channels or taps; fewer would be moved one element at a time


@struct
class Plan(Struct):
    # Given. The source is x, or dy for the data gradient, and the dest is the other of the two.
    kind: int
    itemsize: int  # of the sums, and of all in the scratch and the shared memory
    window: Window
    filters: int
    groups: int
    source: Strides
    dest: Strides
    weights: Strides  # n steps through the dest's channels, and c through the source's
    per_group: int  # the weights' stride from group to group
    add: int  # whether to add to the results
    narrow_source: int  # for an array that is narrow, the size of its elements; and otherwise 0
    narrow_dest: int
    narrow_weights: int
    # Derived.
    thin: int  # whether the outputs are so few that `thin_microkernel` is used
    inputs: int  # a group's channels in the source
    outputs: int  # and in the dest
    taps: int
    grid: Grid
    input_block: int  # channels that an item takes
    output_block: int
    patch_channels: int
    pitch: int  # of the input patch's pixels, or 0 if the source is read where it is
    channel_block_size: int  # a patch is cut into blocks of `pitch` channels, if it has more
    stage_pitch: int  # of an item's results, where they are not made in their final place; or 0
    repacks: int  # whether each remainder of a data gradient has a patch of its own
    keeps_weights: int  # whether they stay in cache from a thread's first item on, and need no prefetching
    streams: int  # whether an item prefetches the next box's pixels instead
    pack_rows: int  # of a piece of weights to pack ...
    pack_columns: int
    pack_pieces: int  # ... and how many such pieces make an item
    stages_taps: int  # whether weights or their gradient pass through scratch as [channel, tap, output]
    splits: int  # of the weight gradient's sum (split-K)
    total_rows: int  # channels of one tap whose splits an item adds up
    columns_at: int  # offsets in an item's scratch, in words; the row table comes first
    ranges_at: int
    shape_at: int
    patch_at: int  # in elements
    stage_at: int  # staged results follow a row for their bias
    panels_at: int
    schedule: Schedule


@inline
def _check_axis(axis: Axis) -> int:
    if min(axis.size, axis.taps, axis.stride, axis.dilation, axis.out) < 1 or axis.before < 0:
        return BAD_SIZE
    span = float(axis.out) * axis.stride + float(axis.taps) * axis.dilation
    if max(axis.size, axis.taps, axis.stride, axis.dilation, axis.out, axis.before) > LARGEST_SIZE:
        return TOO_LARGE
    return TOO_LARGE if span > _LARGEST_PRODUCT else OK


@inline
def _volume(axis: Axis) -> float:
    return float(max(axis.size, axis.out)) * axis.taps


@inline
def _check(p: Plan) -> int:
    v = p.window
    if min(v.batch, v.channels, p.filters, p.groups) < 1:
        return BAD_SIZE
    if v.channels % p.groups or p.filters % p.groups:
        return BAD_GROUPS
    error = _check_axis(v.d) or _check_axis(v.h) or _check_axis(v.w)
    work = float(v.batch) * (v.channels // p.groups) * p.filters * _volume(v.d) * _volume(v.h) * _volume(v.w)
    return error or (TOO_LARGE if work > _LARGEST_PRODUCT else OK)


@inline
def _extent(p: Plan, axis: Axis, outputs: int) -> int:
    """The most patch positions that `outputs` outputs read along an axis."""
    if p.kind == BACKWARD_DATA and has_joint_reach(axis):
        return extent(joint_reach(axis, Span(0, outputs)))
    if p.kind == BACKWARD_DATA:
        period = tap_period(axis)
        return extent(Reach(outputs, ceil_div(axis.taps, period), 0, 1, axis.dilation // (axis.stride // period), 0))
    return extent(Reach(outputs, axis.taps, 0, axis.stride, axis.dilation, 0))


@inline
def _patch_pixels(p: Plan) -> int:
    v, grid = p.window, p.grid
    return grid.n * _extent(p, v.d, grid.d) * _extent(p, v.h, grid.h) * _extent(p, v.w, grid.w)


@inline
def _cut(p: Plan, most_pixels: int) -> None:
    """Shrink the boxes to `most_pixels`, and on while the patch overflows its cache and a box has several tiles."""
    while box_pixels(p.grid) > most_pixels or (
        box_pixels(p.grid) > _SMALL_BOX and _patch_pixels(p) * p.patch_channels * p.itemsize > BLOCK_BYTES
    ):
        shrink_box(p.grid)
    if box_pixels(p.grid) == p.grid.w < p.grid.width:
        p.grid.w = min(round_up(p.grid.w, TILE_ROWS), p.grid.width)


@inline
def _cut_into_runs(p: Plan, most_pixels: int) -> None:
    """Like `_cut`, but a box is a run of pixels: whole rows, planes or images, as far as they fit.

    Its source and dest are then a few long streams. That suits patches which cost little or nothing to copy.
    """
    grid, most = p.grid, min(most_pixels, max(BLOCK_BYTES // (p.patch_channels * p.itemsize), _SMALL_BOX))
    grid.w = min(even_size(grid.width, most, TILE_ROWS), grid.width) if grid.width > most else grid.width
    grid.h = even_size(grid.height, most // grid.width, 1)
    grid.d = even_size(grid.depth, most // (grid.height * grid.width), 1)
    grid.n = even_size(grid.batch, most // (grid.depth * grid.height * grid.width), 1)
    _cut(p, box_pixels(grid))


@inline
def _reads_one_pixel(p: Plan, axis: Axis) -> bool:
    """Whether each pixel of the dest has at most one tap, and that never reads padding."""
    most_taps = axis.stride if p.kind == BACKWARD_DATA and has_joint_reach(axis) else 1
    is_unpadded = axis.before == 0 and (axis.out - 1) * axis.stride < axis.size <= axis.out * axis.stride
    return axis.taps <= most_taps and is_unpadded


@inline
def _source_is_patch(p: Plan) -> bool:
    """Whether the source is laid out as a patch would be. It is then read in place, unless it has to be widened."""
    v = p.window
    return p.source.c == 1 and _reads_one_pixel(p, v.d) and _reads_one_pixel(p, v.h) and _reads_one_pixel(p, v.w)


@inline
def _choose_pitch(p: Plan) -> None:
    in_place = _source_is_patch(p) and not p.narrow_source
    in_planes = p.inputs < _FEWEST_TO_TRANSPOSE and p.source.w == 1 and not p.thin
    p.pitch = 0 if in_place else 1 if in_planes else spread_pitch(p.patch_channels, p.itemsize)


@inline
def _lay_out_scratch(p: Plan, rows: int, columns: int, ranges: int, stage: int, panels: int) -> None:
    line = LINE_BYTES // p.itemsize
    p.columns_at = row_table_words(rows)
    p.ranges_at = p.columns_at + columns
    p.shape_at = p.ranges_at + ranges * RANGE_WORDS
    p.patch_at = round_up((p.shape_at + SHAPE_WORDS) * 8 // p.itemsize, line)
    p.channel_block_size = spread_pitch(round_up(_patch_pixels(p) * p.pitch, line), p.itemsize)
    p.stage_at = p.patch_at + p.channel_block_size * ceil_div(p.patch_channels, p.pitch or 1)
    p.panels_at = p.stage_at + round_up(stage, line)
    p.schedule.scratch_bytes = (p.panels_at + panels) * p.itemsize


@inline
def _has_adjacent_taps(p: Plan) -> bool:
    """Whether the weights' last axes are a channel and the taps, as in PyTorch, with enough taps to move as vectors."""
    v, s = p.window, p.weights
    rows = (v.w.taps == 1 or s.w == 1) and (v.h.taps == 1 or s.h == v.w.taps)
    planes = v.d.taps == 1 or s.d == v.h.taps * v.w.taps
    return rows and planes and p.taps == min(s.c, s.n) and _FEWEST_TO_TRANSPOSE <= p.taps <= _MOST_STAGED_TAPS


@inline
def weight_pieces(p: Plan) -> int:
    return p.groups * ceil_div(p.inputs, p.pack_rows) * ceil_div(p.outputs, p.pack_columns)


@inline
def _plan_packing(p: Plan) -> None:
    """Cut the weights into pieces that have all taps, and are long in the direction in which the weights lie."""
    panel, piece = TILE_BYTES // p.itemsize, max(STREAM_BYTES // (p.itemsize * p.taps), 1)
    if p.thin:
        p.pack_rows = p.inputs
    elif p.weights.n < p.weights.c:
        p.pack_rows = even_size(p.inputs, max(piece // p.outputs, 32 if p.taps == 1 else 8), 1)
    else:
        p.pack_rows = min(even_size(p.inputs, piece // panel, LINE_BYTES // p.itemsize), p.inputs)
    p.pack_columns = even_size(p.outputs, piece // p.pack_rows, panel)
    p.pack_pieces = max(piece // 4 // (p.pack_rows * p.pack_columns), 1)
    p.schedule.first = ceil_div(weight_pieces(p), p.pack_pieces)
    p.stages_taps = not p.thin and _has_adjacent_taps(p)
    staged = p.stages_taps * p.pack_rows * p.taps * p.pack_columns
    p.schedule.scratch_bytes = max(p.schedule.scratch_bytes, staged * p.itemsize)


@inline
def _repacks(axis: Axis) -> bool:
    return axis.stride > 1 and not has_joint_reach(axis)


@inline
def _is_one_stream(p: Plan) -> bool:
    """Whether each box reads one run of the source, which follows the last box's."""
    v, s, grid = p.window, p.source, p.grid
    skips_pixels = p.kind != BACKWARD_DATA and max(v.d.stride, v.h.stride, v.w.stride) > 1
    if not _source_is_patch(p) or s.w != p.inputs or skips_pixels:
        return False
    return box_pixels(grid) == grid.w or s.h == grid.w * s.w


@inline
def _plan_data(p: Plan, wanted: int) -> None:
    """Plan the forward pass or the data gradient. An item is a box of the dest's pixels and a block of its channels."""
    v, step, panel = p.window, VECTOR_BYTES // p.itemsize, TILE_BYTES // p.itemsize
    if p.kind == BACKWARD_DATA:  # a cell of the grid is a stride's worth of pixels
        d, h, w = ceil_div(v.d.size, v.d.stride), ceil_div(v.h.size, v.h.stride), ceil_div(v.w.size, v.w.stride)
        set_grid(p.grid, v.batch, d, h, w)
        p.repacks = _repacks(v.d) or _repacks(v.h) or _repacks(v.w)
    p.patch_channels = p.inputs
    p.thin = p.outputs <= min(THIN_WIDTH, step - 1) and p.inputs % step == 0
    _choose_pitch(p)
    # Every box reads all the weights, so boxes get small only when there are too few panels to make up the items.
    share = box_pixels(p.grid) * p.groups // wanted
    most_pixels = clip(share, clip(share * ceil_div(p.outputs, panel), 8 * TILE_ROWS, 32 * TILE_ROWS), CONV_PIXELS)
    if p.pitch == 1 or _source_is_patch(p):
        _cut_into_runs(p, most_pixels)
    else:
        _cut(p, most_pixels)
    pixels, boxes = box_pixels(p.grid), box_count(p.grid) * p.groups
    most = min(ceil_div(p.outputs, ceil_div(wanted, boxes)), 2 * BLOCK_BYTES // (pixels * p.itemsize))
    p.output_block = even_size(p.outputs, most, panel)
    if p.narrow_dest or (p.dest.c != 1 and p.outputs > 1):
        width = min(p.output_block, p.outputs)  # tiles store whole vectors in the stage, since a masked store is slow
        p.stage_pitch = width if p.thin else spread_pitch(round_up(width, step), p.itemsize)
    weight_bytes = p.groups * p.taps * p.inputs * p.outputs * p.itemsize
    p.keeps_weights = p.groups == 1 and p.output_block >= p.outputs and weight_bytes <= BLOCK_BYTES
    p.streams = p.keeps_weights and _is_one_stream(p)
    _lay_out_scratch(p, pixels, p.taps * p.inputs, p.taps, (1 + pixels) * p.stage_pitch, 0)

    _plan_packing(p)
    p.schedule.second = boxes * ceil_div(p.outputs, p.output_block)
    p.schedule.shared_bytes = p.groups * p.taps * p.inputs * round_up(p.outputs, step) * p.itemsize


@inline
def weight_blocks(p: Plan) -> int:
    return p.groups * ceil_div(p.inputs, p.input_block) * ceil_div(p.outputs, p.output_block)


@inline
def weight_block_size(p: Plan) -> int:
    """Elements in a block of the weight gradient: a row for each tap and channel, and one for the bias."""
    return (p.taps * p.input_block + 1) * p.stage_pitch


@inline
def _plan_weights(p: Plan, wanted: int) -> None:
    """Plan the weight gradient. An item is a block of it, which stays in L2, and a split of the boxes to sum over."""
    step, panel, block = VECTOR_BYTES // p.itemsize, TILE_BYTES // p.itemsize, BLOCK_BYTES // p.itemsize
    line = LINE_BYTES // p.itemsize
    weight_bytes = p.groups * p.taps * p.inputs * p.outputs * p.itemsize
    # A split costs a pass over the weights, so splits are long; where that leaves too few items, blocks are smaller.
    most_splits = clip(min(box_pixels(p.grid) // 256, CONV_PARTIAL_BYTES // weight_bytes), 1, ITEMS)
    p.output_block = even_size(p.outputs, CONV_CHANNELS if p.taps > 1 else 2 * CONV_CHANNELS, panel)
    p.input_block = even_size(p.inputs, min(block // (p.taps * p.output_block), 2 * CONV_CHANNELS), min(p.inputs, line))
    if p.taps == 1 and p.inputs * p.outputs <= block:  # whole pixels are one stream, which can be prefetched
        p.output_block, p.input_block = round_up(p.outputs, panel), p.inputs
    while weight_blocks(p) * most_splits < wanted // 2 and (p.input_block > line or p.output_block > 2 * panel):
        if p.output_block <= 2 * panel or p.input_block > max(line, p.output_block // 2):
            p.input_block = even_size(p.inputs, p.input_block // 2, line)
        else:
            p.output_block = even_size(p.outputs, p.output_block // 2, panel)
    p.input_block = min(p.input_block, p.inputs)
    p.stage_pitch = round_up(min(p.output_block, p.outputs), step)
    p.patch_channels, p.pitch = p.input_block, min(p.input_block, line)
    # A k-tile of B shares L1 with a channel block, and a box's copies share L2 with the next box.
    _cut(p, clip(2 * block // (p.input_block + p.stage_pitch), DEPTH // 8, DEPTH // 2))
    pixels, boxes = box_pixels(p.grid), box_count(p.grid)
    long_splits = min(ceil_div(wanted, weight_blocks(p)), most_splits // 2)
    p.splits = clip(max(long_splits, ceil_div(wanted // 2, weight_blocks(p))), 1, min(most_splits, boxes))
    private = weight_block_size(p) if p.splits == 1 else 0
    p.stages_taps = p.splits == 1 and _has_adjacent_taps(p) and p.weights.c == p.taps
    panel_rows = max(pixels, p.stages_taps * p.pitch * p.taps)  # the panels' memory is free for that at the end
    _lay_out_scratch(p, p.taps * p.input_block, pixels, pixels, private, panel_rows * p.stage_pitch)
    p.schedule.first = weight_blocks(p) * p.splits
    p.total_rows = even_size(p.input_block, BLOCK_BYTES // (p.splits * p.stage_pitch * p.itemsize), step)
    p.schedule.second = 0 if private else weight_blocks(p) * p.taps * ceil_div(p.input_block, p.total_rows)
    p.schedule.shared_bytes = 0 if private else weight_blocks(p) * p.splits * weight_block_size(p) * p.itemsize


@inline
def _pixel_step(v: Window, s: Strides) -> int:
    """The step between neighbouring pixels, if it is the same through all rows and images; and else 0."""
    step = s.w if v.w.size > 1 else s.h if v.h.size > 1 else s.d if v.d.size > 1 else s.n
    row, plane = v.w.size * step, v.h.size * v.w.size * step
    even = (v.h.size == 1 or s.h == row) and (v.d.size == 1 or s.d == plane)
    return step if even and (v.batch == 1 or s.n == v.d.size * plane) else 0


@inline
def is_pointwise(axis: Axis) -> bool:
    return axis.taps == 1 and axis.stride == 1 and axis.size == axis.out and axis.before == 0


@inline
def _join_pixels(p: Plan) -> None:
    """Make the pixels of a pointwise convolution one long row, if they lie so. Boxes can then be whole tiles."""
    v = p.window
    source, dest = _pixel_step(v, p.source), _pixel_step(v, p.dest)
    if is_pointwise(v.d) and is_pointwise(v.h) and is_pointwise(v.w) and source and dest:
        v.w.size = v.w.out = v.batch * v.d.size * v.h.size * v.w.size
        v.batch = v.d.size = v.d.out = v.h.size = v.h.out = 1
        p.source.w, p.dest.w = source, dest


@inline
def plan_direct(p: Plan) -> int:
    """Fill in the derived fields of a plan that is otherwise zero. Returns OK, or what is wrong with the geometry."""
    error = _check(p)
    if error:
        return error
    v, step = p.window, VECTOR_BYTES // p.itemsize
    p.inputs, p.outputs = v.channels // p.groups, p.filters // p.groups
    if p.kind == BACKWARD_DATA:
        p.inputs, p.outputs = p.outputs, p.inputs
    p.taps = v.d.taps * v.h.taps * v.w.taps
    if p.groups == 1 and p.source.c == 1 and (p.dest.c == 1 or p.kind != BACKWARD_WEIGHTS):
        _join_pixels(p)
    set_grid(p.grid, v.batch, v.d.out, v.h.out, v.w.out)
    p.schedule.work = (box_pixels(p.grid) + 2) * p.groups * (p.taps * p.inputs + 4) * ceil_div(p.outputs, step)
    wanted = clip(p.schedule.work // (2 * ITEM_WORK), 2, ITEMS)
    if p.kind == BACKWARD_WEIGHTS:
        _plan_weights(p, wanted)
    else:
        _plan_data(p, wanted)
    return OK
