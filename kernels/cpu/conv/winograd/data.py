"""Winograd's forward pass and data gradient.

For each point of a tile there is a GEMM: tiles by source channels, times the transformed weights. An item takes a
box of tiles through the source's transform, the GEMMs and the dest's transform, while they are in cache.

Phase 0 transforms the weights. Where those are larger than the images, it transforms the source instead, and an item
takes a block of the dest's channels and transforms its weights as it goes.

The GEMMs leave out the tiles that the guard refuses. The direct kernel runs afterwards, for the pixels selected.
"""

from hotloop.kernels.cpu.conv.direct.selection import ALL, Selection, every_status_is, flag_at, whole_map_is
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.gemm.microkernel import close_rows, list_matrix, set_row
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, address_of, as_ints, call, itemsize, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_BYTES
from hotloop.kernels.cpu.window import box_at, box_count

from .filters import move_weights, transform_weights
from .guard import box_selection, judge_outputs, measure
from .plan import LIVE_TILES, SELECTS, Plan, source_chunks
from .transforms import (
    TiledImages,
    channels_of,
    copy_images,
    covered,
    live_tiles,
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
def _list_live_tiles(p: Plan, live: Ints, tiles: int, pitch: int, rows: Ints) -> None:
    """Fill in the micro-kernel's tables, with a row for each live tile."""
    list_matrix(rows, tiles, pitch, p.block, rows + p.columns_at, p.depth, 1, rows + p.ranges_at)
    if address_of(live):
        count = 0
        for tile in range(tiles):
            if live[tile]:
                set_row(rows, count, tile * pitch, tile * p.block, 0)
                count += 1
        close_rows(rows, count)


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

    `panels` holds what phase 0 makes; if it is null, the shared memory does.
    `selection_map` comes from the screening, and gains the pixels that the guard refuses. Selected pixels of the dest
    get any values, or if the plan adds to them, none.
    """
    q, scratch, shared = p.direct, item.scratch, panels if address_of(panels) else item.shared
    depths, blocks = ceil_div(q.inputs, p.depth), ceil_div(q.outputs, p.block)
    source_size, weights_size = p.points * p.source_pitch, p.points * p.weights_pitch  # for one depth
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
    images, chunk = tiled_images(p, False, source + group * q.inputs * q.source.c, box, phase, routines), first
    for depth in range(first, stop):
        channels = min(p.depth, q.inputs - depth * p.depth)
        for c in range(0, channels, p.chunk):
            width, live = min(p.chunk, channels - c), null(verdict)
            given, local = channels_of(images, depth * p.depth + c, stage, width, images.channel_step != 1)
            if given.channel_step != 1:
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
    live, count = live_tiles(verdict, tiles), verdict[LIVE_TILES]
    if not count:
        return

    columns, ranges, sums = rows + p.columns_at, rows + p.ranges_at, scratch + p.dest_at
    panel = TILE_BYTES // itemsize(dest)
    _list_live_tiles(p, live, tiles, pitch, rows)
    images = tiled_images(p, True, dest + group * q.outputs * q.dest.c, box, phase, routines)
    spares_selected = q.add != 0 and verdict[SELECTS] != 0
    staged = images.channel_step != 1 or spares_selected
    for block in range(part * p.blocks_per_item, min((part + 1) * p.blocks_per_item, blocks)):
        j, width = block * p.block, min(p.block, q.outputs - block * p.block)
        for depth in range(depths):
            terms, packed = min(p.depth, q.inputs - depth * p.depth), scratch + p.weights_at
            if p.shares_source:
                _make_weights(p, routines, weights, depth * p.depth, j, packed, scratch)
            else:
                packed = shared + ((group * blocks + block) * depths + depth) * weights_size
            for point in range(p.points):
                a = points + (depth * source_size + point * p.source_pitch)
                for k in range(0, width, panel):
                    b, c_at = packed + (point * p.weights_pitch + k * terms), sums + (point * p.dest_pitch + k)
                    vectors = round_up(min(panel, width - k), lanes(b))
                    call(microkernel, a, rows, count, columns, 0, terms, ranges, b, c_at, vectors, null(b), depth, 1)
        shift, channel = null(bias), group * q.outputs + j
        if address_of(bias):
            shift = sums + p.points * p.dest_pitch
            copy_block(bias + channel, 0, 1, shift, 0, 1, 1, width, 0)
        given, local = channels_of(images, j, stage, width, staged)
        add, now = (0, null(epilogue)) if staged else (q.add, epilogue)  # a stage gets both as it is copied out
        transform_back(p, sums, local, width, live, buffers, shift, add, now, channel)
        if spares_selected:
            _clear_selected(local, box_selection(p, selection_map, group, box, phase), width)
        if staged:
            copy_images(local, given, width, q.add, epilogue, channel)
