"""Winograd's forward pass and data gradient.

For each point of a tile there is a GEMM: tiles by source channels, times the transformed weights. An item takes a
box of tiles through the source's transform, the GEMMs and the dest's transform, while they are in cache.

Phase 0 transforms the weights. Where those are larger than the images, it transforms the source instead, and an item
takes a block of the dest's channels and transforms its weights as it goes. That holds for a snapshot too: transformed
weights would take longer to come from memory than to be made again.

The GEMMs leave out the tiles that the guard refuses. The direct kernel runs afterwards, for the pixels selected.
"""

from hotloop.kernels.cpu.conv.direct.selection import ALL, Selection, every_status_is, flag_at, whole_map_is
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.gemm.microkernel import Extras, multiply
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, address_of, as_ints, itemsize, local_ints, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_BYTES
from hotloop.kernels.cpu.window import box_at, box_count

from .filters import WeightPanel, move_weights, plain_panel, transform_panel, transform_weights
from .gemms import list_gemms
from .guard import box_selection, judge_outputs, measure
from .plan import FIRST_POINT, GEMM_WORDS, LIVE_TILES, ROW_COUNT, ROWS_AT, SELECTS, Plan, source_chunks
from .prefetching import QUEUE_WORDS, add_images, add_runs, clear_queue, next_piece, share_out
from .transforms import (
    TiledImages,
    channels_of,
    copy_images,
    covered,
    live_tiles,
    needs_stage,
    pixel_at,
    tiled_images,
    transform,
    transform_back,
)


@inline
def _make_weights(p: Plan, routines: Ints, weights: Ptr, c: int, j: int, packed: Ptr, scratch: Ptr) -> None:
    q, plain = p.direct, scratch + p.stage_at
    rows, columns = min(p.depth, q.inputs - c), min(p.block, q.outputs - j)
    move_weights(q, False, weights + (c * q.weights.c + j * q.weights.n), plain, p.block, rows, columns)
    transform_weights(p, False, routines, plain, packed, rows, columns, scratch + p.buffers_at)


@inline
def _run_gemm(
    p: Plan, microkernel: int, scratch: Ptr, number: int, points: Ptr, b: Ptr, c: int, k: int, width: int,
    ahead: tuple[Ptr, int],
) -> None:  # fmt: skip
    """Run a GEMM of the box's list, for the k-tile from source channel `c` on, and the block's panel from `k` on."""
    words, terms = as_ints(scratch), min(p.depth, p.direct.inputs - c)
    gemm, columns, ranges = words + (p.gemms_at + number * GEMM_WORDS), words + p.columns_at, words + p.ranges_at
    a, rows = points + gemm[FIRST_POINT] * p.source_pitch, words + gemm[ROWS_AT]
    sums = scratch + (p.dest_at + gemm[FIRST_POINT] * p.dest_pitch + k)
    extras = Extras(null(b), null(rows), ahead[0], ahead[1])
    multiply(microkernel, a, rows, gemm[ROW_COUNT], columns, 0, terms, ranges, b, sums, width, extras, c, 1)


@inline
def _multiply(
    p: Plan, microkernel: int, scratch: Ptr, points: Ptr, packed: Ptr, c: int, width: int, queue: Ints
) -> None:
    """Add a k-tile, from source channel `c` on, to a block's sums.

    Each GEMM prefetches from the queue, or once that is empty, the next GEMM's weights.
    """
    panel, terms = TILE_BYTES // itemsize(packed), min(p.depth, p.direct.inputs - c)
    for point in range(p.weight_points):
        for k in range(0, width, panel):
            b, vectors = packed + (point * p.weights_pitch + k * terms), round_up(min(panel, width - k), lanes(packed))
            following = b + panel * terms if k + panel < width else packed + (point + 1) * p.weights_pitch
            ahead = next_piece(queue, following, terms * TILE_BYTES)
            _run_gemm(p, microkernel, scratch, point, points, b, c, k, vectors, ahead)


@inline
def _direct_panel(p: Plan, panels: Ptr, c: int, j: int) -> WeightPanel:
    """A k-tile of one panel of the direct kernel's packed weights."""
    q = p.direct
    width = round_up(min(TILE_BYTES // itemsize(panels), q.outputs - j), lanes(panels))
    rows = min(p.depth, q.inputs - c)
    return WeightPanel(panels + (j * q.taps * q.inputs + c * width), q.inputs * width, width, rows, width)


@inline
def _queue_weights(queue: Ints, p: Plan, weights: Ptr, panels: Ptr, c: int, j: int, k: int) -> None:
    """Queue a panel's worth of the weights that are read after panel `k` of the block at `j`, in the k-tile at `c`."""
    q, s, panel = p.direct, p.direct.weights, TILE_BYTES // itemsize(panels)
    if address_of(panels) and k + panel < min(p.block, q.outputs - j):
        j += k + panel
    else:  # the next k-tile; or the next block, which this thread is likely to take
        j += (0 if address_of(panels) else k) + (0 if c + p.depth < q.inputs else p.block)
        c = c + p.depth if c + p.depth < q.inputs else 0
    clear_queue(queue)
    if j < q.outputs and address_of(panels):
        following = _direct_panel(p, panels, c, j)
        add_runs(queue, following.data, q.taps, following.tap_step, following.rows * following.width)
    elif j < q.outputs and s.c == q.taps:
        add_runs(queue, weights + (j * s.n + c * s.c), min(panel, q.outputs - j), s.n, p.depth * s.c)
    elif j < q.outputs and s.n == q.taps:  # as in the data gradient: some rows of the whole block
        rows, first = ceil_div(p.depth * panel, p.block), c + k * p.depth // p.block
        add_runs(queue, weights + ((j - k) * s.n + first * s.c), min(rows, q.inputs - first), s.c, p.block * s.n)
    share_out(queue, max(p.weight_points, 2 * q.taps))  # a tap of a panel is more than one call can prefetch


@inline
def _transform_and_multiply(
    p: Plan, microkernel: int, routines: Ints, scratch: Ptr, points: Ptr, weights: Ptr, panels: Ptr, c: int, j: int,
    queue: Ints,
) -> None:  # fmt: skip
    """Add a k-tile to a block's sums, with weights that are transformed a panel at a time, just before their use.

    So only the untransformed weights come from memory, and each panel's GEMMs prefetch some of those.
    """
    q, plain, packed = p.direct, scratch + p.stage_at, scratch + p.weights_at
    terms, width = min(p.depth, q.inputs - c), min(p.block, q.outputs - j)
    if not address_of(panels):
        move_weights(q, False, weights + (c * q.weights.c + j * q.weights.n), plain, p.block, terms, width)
    for k in range(0, width, TILE_BYTES // itemsize(packed)):
        given = _direct_panel(p, panels, c, j + k) if address_of(panels) else plain_panel(p, plain, k, terms, width)
        transform_panel(p, False, routines, given, packed, scratch + p.buffers_at)
        _queue_weights(queue, p, weights, panels, c, j, k)
        for point in range(p.weight_points):
            b = packed + point * p.weights_pitch
            _run_gemm(p, microkernel, scratch, point, points, b, c, k, given.width, next_piece(queue, b, 0))


@inline
def _clear_selected(a: TiledImages, selection: Selection, width: int) -> None:
    d, h, w = covered(a.d), covered(a.h), covered(a.w)
    for n in range(a.images):
        for z in range(d.length):
            for y in range(h.length):
                for x in range(w.length):
                    if flag_at(selection, n, z, y, x)[0]:
                        fill(pixel_at(a, n, d.first + z, h.first + y, w.first + x), width, 0.0)


@Kernel
def convolve(
    item: Item, p: Plan, microkernel: int, routines: Ints, selection_map: Bytes, source: Ptr, weights: Ptr, bias: Ptr,
    dest: Ptr, epilogue: Ints, panels: Ptr,
) -> None:  # fmt: skip
    """Set the dest, or add to it if the plan says so. `bias` and `epilogue` may be null.

    `panels` holds the transformed weights; if it is null, the shared memory does. If the plan shares the source,
    `panels` is null or has the weights as the direct kernel packs them for the forward pass.
    `selection_map` comes from the screening, and gains the pixels that the guard refuses. Selected pixels of the dest
    get any values, or if the plan adds to them, none.
    """
    q, scratch, shared = p.direct, item.scratch, panels if address_of(panels) and not p.shares_source else item.shared
    depths, blocks = ceil_div(q.inputs, p.depth), ceil_div(q.outputs, p.block)
    source_size, weights_size = p.points * p.source_pitch, p.weight_points * p.weights_pitch  # for one depth
    if item.phase == 0 and not p.shares_source:
        if address_of(panels) or not whole_map_is(ALL, q, selection_map):
            rest, depth = divmod(item.number, depths)
            group, block = divmod(rest, blocks)
            packed = shared + item.number * weights_size
            _make_weights(p, routines, weights + group * q.per_group, depth * p.depth, block * p.block, packed, scratch)
        return
    rest, part = divmod(item.number if item.phase else 0, ceil_div(blocks, p.blocks_per_item))
    rest, phase = divmod(rest, p.phases)
    group, number = divmod(rest, box_count(p.grid))
    box, buffers, stage = box_at(p.grid, number), scratch + p.buffers_at, scratch + p.stage_at
    if every_status_is(ALL, q, selection_map, group, box.n):
        return
    points, pitch = shared if p.shares_source else scratch + p.source_at, round_up(p.depth, lanes(source))
    tiles, rows = box.n.length * box.d.length * box.h.length * box.w.length, as_ints(scratch)
    merged, verdict, chunks = scratch + p.magnitudes_at, rows + p.verdict_at, source_chunks(p)
    magnitudes = shared + depths * source_size if p.shares_source else merged

    first, stop = (0, 0 if p.shares_source else depths) if item.phase else (item.number, item.number + 1)
    source += group * q.inputs * q.source.c
    images, chunk = tiled_images(p, False, source, box, phase, routines), first
    for depth in range(first, stop):
        channels = min(p.depth, q.inputs - depth * p.depth)
        for c in range(0, channels, p.chunk):
            width, live = min(p.chunk, channels - c), null(verdict)
            given, local = channels_of(images, depth * p.depth + c, stage, width, needs_stage(images))
            if needs_stage(images):
                copy_images(given, local, width, 0, null(epilogue), 0)
            measure(local, width, magnitudes + chunk * p.magnitudes_pitch)
            chunk += 1
            if item.phase and chunk == chunks:  # in time to save some of the last transform
                judge_outputs(p, magnitudes, chunks, merged, group, number, phase, selection_map, verdict)
                live = live_tiles(verdict, tiles)
            transform(p, local, width, live, buffers, points + (depth * source_size + c), p.source_pitch, pitch, 0)
    if item.phase == 0:
        return
    if p.shares_source:
        judge_outputs(p, magnitudes, chunks, merged, group, number, phase, selection_map, verdict)
    if not verdict[LIVE_TILES]:
        return

    live, sums = live_tiles(verdict, tiles), scratch + p.dest_at
    results = tiled_images(p, True, dest + group * q.outputs * q.dest.c, box, phase, routines)
    list_gemms(p, results, live, pitch, rows)
    spares_selected = q.add != 0 and verdict[SELECTS] != 0
    staged = needs_stage(results) or spares_selected
    queue = local_ints(QUEUE_WORDS)
    clear_queue(queue)
    if p.prefetches_images:  # this box's dest, and the source of the box that this thread is likely to take next
        add_images(queue, results, q.outputs)
        if number + 1 < box_count(p.grid):
            add_images(queue, tiled_images(p, False, source, box_at(p.grid, number + 1), phase, routines), q.inputs)
        share_out(queue, p.weight_points * depths * ceil_div(q.outputs * itemsize(scratch), TILE_BYTES))
    for block in range(part * p.blocks_per_item, min((part + 1) * p.blocks_per_item, blocks)):
        j, width = block * p.block, min(p.block, q.outputs - block * p.block)
        for depth in range(depths):
            a, c = points + depth * source_size, depth * p.depth
            if p.shares_source:
                _transform_and_multiply(p, microkernel, routines, scratch, a, weights, panels, c, j, queue)
            else:
                packed = shared + ((group * blocks + block) * depths + depth) * weights_size
                _multiply(p, microkernel, scratch, a, packed, c, width, queue)
        shift, channel = null(bias), group * q.outputs + j
        if address_of(bias):
            shift = sums + p.points * p.dest_pitch
            copy_block(bias + channel, 0, 1, shift, 0, 1, 1, width, 0)
        place, local = channels_of(results, j, stage, width, staged)
        add, now = (0, null(epilogue)) if staged else (q.add, epilogue)  # a stage gets both as it is copied out
        transform_back(p, sums, local, width, live, buffers, shift, add, now, channel)
        if spares_selected:
            _clear_selected(local, box_selection(p, selection_map, group, box, phase), width)
        if staged:
            copy_images(local, place, width, q.add, epilogue, channel)
