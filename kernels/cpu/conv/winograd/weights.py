"""Winograd's weight and bias gradients.

For each point of a tile there is a GEMM of the transformed x and dy, summed over the tiles. In phase 0 an item sums a
block of the gradient over a split of the boxes (split-K), and transforms it back. Phase 1 adds the splits in order.

The item sums the tiles that the guard refuses by the direct algorithm, and adds those sums after the transform.
"""

from hotloop.kernels.cpu.conv.direct.patch import Reach
from hotloop.kernels.cpu.conv.direct.selection import part_of
from hotloop.kernels.cpu.conv.direct.weights import BoxArrays, BoxBuffers, add_box
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.gemm.microkernel import ROW_WORDS, Extras, extend_ranges, list_matrix, multiply
from hotloop.kernels.cpu.gemm.prefetching import Region
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, as_bytes, as_ints, itemsize, local_ints, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, splat, store
from hotloop.kernels.cpu.tuning import LINE_BYTES, TILE_BYTES, TILE_ROWS
from hotloop.kernels.cpu.window import Axis, Span, box_at, box_count

from .filters import move_weights, transform_weights
from .guard import judge_terms, local_selection, measure
from .plan import LIVE_TILES, SELECTS, WEIGHT_ROWS, Plan, partial_size, weight_blocks
from .prefetching import QUEUE_WORDS, add_images, clear_queue, next_piece, share_out
from .transforms import (
    TiledAxis,
    TiledImages,
    channels_of,
    copy_images,
    covered,
    live_tiles,
    needs_stage,
    pixel_at,
    tiled_images,
    transform,
)


@inline
def _add_pixels(a: TiledImages, width: int, sums: Ptr) -> None:
    d, h, w = covered(a.d), covered(a.h), covered(a.w)
    for n in range(a.images):
        for z in range(d.first, d.first + d.length):
            for y in range(h.first, h.first + h.length):
                row = pixel_at(a, n, z, y, w.first)
                for c in range(0, width, lanes(sums)):
                    total = splat(sums, 0.0)
                    for x in range(w.length):
                        total += load_first(row + (x * a.w.step + c), width - c)
                    store(sums + c, load(sums + c) + total)


@inline
def _measured(a: TiledImages, width: int, stage: Ptr, magnitudes: Ptr) -> TiledImages:
    """Set the magnitudes of the pixels. Returns the images with their channels last, in the stage if need be."""
    given, local = channels_of(a, 0, stage, width, needs_stage(a))
    if needs_stage(a):
        copy_images(given, local, width, 0, null(as_ints(stage)), 0)
    measure(local, width, magnitudes)
    return local


@inline
def _weight_point(p: Plan, point: int) -> tuple[int, bool]:
    """The point of the transformed weights that a product belongs to, and whether an earlier product does too."""
    if p.weight_points == p.points:
        return point, False
    rest, k = divmod(point, p.w.points)
    i, j = divmod(rest, p.h.points)
    d, h, w = p.d.weight_points, p.h.weight_points, p.w.weight_points
    return (min(i, d - 1) * h + min(j, h - 1)) * w + min(k, w - 1), i >= d or j >= h or k >= w


@inline
def _add_live_tiles(
    p: Plan, scratch: Ptr, microkernel: int, live: Ints, tiles: int, channels: int, filters: int, add: int, queue: Ints
) -> None:
    """Run the GEMM of each point. A padding mask makes it skip the tiles that are not live, which may hold anything."""
    rows, sums, panel = as_ints(scratch), scratch + p.weights_at, TILE_BYTES // itemsize(scratch)
    columns, ranges = rows + p.columns_at, rows + p.ranges_at
    whole = filters - filters % panel  # the sums are laid out as a packed B, whose last panel may be narrower
    for narrow in (False, True):
        low, high = (whole, filters) if narrow else (0, whole)
        width = round_up(min(panel, high - low), lanes(sums))
        list_matrix(rows, channels, 1, width, columns, tiles, round_up(p.depth, lanes(sums)), ranges)
        if address_of(live):
            for row in range(round_up(channels, TILE_ROWS)):
                rows[row * ROW_WORDS + 2] = 1
            count = 0
            for tile in range(tiles):
                count = extend_ranges(ranges, count, tile + 1, 1 - live[tile])
        for point in range(p.points if width else 0):
            a = scratch + (p.source_at + point * p.source_pitch)
            weight_point, repeats = _weight_point(p, point)
            for k in range(low, high, panel):
                b = scratch + (p.dest_at + point * p.dest_pitch + k * tiles)
                to, adds = sums + (weight_point * p.weights_pitch + k * channels), add | repeats
                ahead, ahead_bytes = next_piece(queue, b, 0)
                extras = Extras(null(b), null(rows), ahead, ahead_bytes)
                multiply(microkernel, a, rows, channels, columns, 0, tiles, ranges, b, to, width, extras, adds, 0)


@inline
def _reach(axis: Axis, x: TiledAxis, dy: TiledAxis, piece: Span) -> Reach:
    outputs = clip(covered(dy).length - piece.first, 0, piece.length)
    return Reach(outputs, axis.taps, x.origin + piece.first * axis.stride, axis.stride, 1, x.size)


@inline
def _add_selected_pixels(
    p: Plan, scratch: Ptr, microkernel: int, block: BoxArrays, x: TiledImages, dy: TiledImages, add: bool
) -> bool:
    """Sum the pixels of a box that the guard has selected, directly. Returns whether the direct sums are set."""
    v, rows, pitch = p.direct.window, as_ints(scratch), LINE_BYTES // itemsize(scratch)
    patch, panels, sums = scratch + p.patch_at, scratch + p.panels_at, scratch + p.direct_sums_at
    buffers = BoxBuffers(
        rows, rows + p.columns_at, rows + p.ranges_at, patch, pitch, p.channel_block_size, panels, p.block
    )
    flags, none = local_selection(p, as_bytes(scratch + p.flags_at)), Region(scratch, 0, 0, 0)
    for number in range(box_count(p.pieces)):
        piece = box_at(p.pieces, number)
        n, z, y, k = piece.n.first, piece.d.first, piece.h.first, piece.w.first
        corner = pixel_at(dy, n, dy.d.origin + z, dy.h.origin + y, dy.w.origin + k)
        given = BoxArrays(x.data, block.x_strides, block.channels, corner, block.dy_strides, block.filters)
        images = Span(n, clip(x.images - n, 0, piece.n.length))
        d, h, w = _reach(v.d, x.d, dy.d, piece.d), _reach(v.h, x.h, dy.h, piece.h), _reach(v.w, x.w, dy.w, piece.w)
        selection = part_of(flags, n, (z, y, k), (1, 1, 1))
        add |= add_box(buffers, microkernel, given, images, d, h, w, selection, sums, null(sums), int(add), none, none)
    return add


@inline
def _queue_box(queue: Ints, p: Plan, routines: Ints, block: BoxArrays, place: int) -> None:
    """Queue a box's x and dy, to be prefetched by the GEMMs of the box before it."""
    box, phase = box_at(p.grid, place // p.phases), place % p.phases
    clear_queue(queue)
    add_images(queue, tiled_images(p, False, block.x, box, phase, routines), block.channels)
    add_images(queue, tiled_images(p, True, block.dy, box, phase, routines), block.filters)
    share_out(queue, p.points * ceil_div(block.filters * p.direct.itemsize, TILE_BYTES))


@inline
def _sum_split(
    p: Plan, scratch: Ptr, microkernel: int, routines: Ints, split: int, block: BoxArrays, plain: Ptr, bias_sums: Ptr
) -> None:
    """Set a plain block of the gradient from a split of the boxes, and add to `bias_sums`, which may be null."""
    buffers, verdict, panel = scratch + p.buffers_at, as_ints(scratch) + p.verdict_at, TILE_BYTES // itemsize(scratch)
    x_magnitudes, dy_magnitudes = scratch + p.magnitudes_at, scratch + (p.magnitudes_at + p.magnitudes_pitch)
    boxes, channels, filters, taps = box_count(p.grid) * p.phases, block.channels, block.filters, p.direct.taps
    has_points = has_direct_sums = False
    queue = local_ints(QUEUE_WORDS)
    for place in range(split * boxes // p.splits, (split + 1) * boxes // p.splits):
        box, phase = box_at(p.grid, place // p.phases), place % p.phases
        tiles = box.n.length * box.d.length * box.h.length * box.w.length
        x = tiled_images(p, False, block.x, box, phase, routines)
        dy = tiled_images(p, True, block.dy, box, phase, routines)
        local_x = _measured(x, channels, scratch + p.stage_at, x_magnitudes)
        local_dy = _measured(dy, filters, scratch + (p.stage_at + p.stage_size), dy_magnitudes)
        if address_of(bias_sums):
            _add_pixels(local_dy, filters, bias_sums)
        judge_terms(p, x_magnitudes, dy_magnitudes, box, phase, as_bytes(scratch + p.flags_at), verdict)
        if verdict[LIVE_TILES]:
            live = live_tiles(verdict, tiles)
            for images, width, at, apart, tile_step, panel_step in (
                (local_dy, filters, p.dest_at, p.dest_pitch, panel, panel * tiles),
                (local_x, channels, p.source_at, p.source_pitch, round_up(p.depth, lanes(scratch)), 0),
            ):
                transform(p, images, width, live, buffers, scratch + at, apart, tile_step, panel_step)
            _queue_box(queue, p, routines, block, (place + 1) % boxes)
            _add_live_tiles(p, scratch, microkernel, live, tiles, channels, filters, int(has_points), queue)
            has_points = True
        if verdict[SELECTS]:
            has_direct_sums = _add_selected_pixels(p, scratch, microkernel, block, x, dy, has_direct_sums)
    if has_points:
        transform_weights(p, True, routines, plain, scratch + p.weights_at, channels, filters, buffers)
    elif not has_direct_sums:
        fill(plain, channels * taps * p.block, 0.0)
    for tap in range(taps if has_direct_sums else 0):
        sums = scratch + (p.direct_sums_at + tap * channels * p.block)
        copy_block(sums, p.block, 1, plain + tap * p.block, taps * p.block, 1, channels, filters, int(has_points))


@Kernel
def weight_gradient(
    item: Item, p: Plan, microkernel: int, routines: Ints, x: Ptr, dy: Ptr, dw: Ptr, dbias: Ptr
) -> None:
    """Sum dw and dbias. dbias may be null; it is contiguous, and overwritten even if the plan adds."""
    q, scratch, size = p.direct, item.scratch, partial_size(p)
    split, number = divmod(item.number, weight_blocks(p))
    rest, j = divmod(number, ceil_div(q.outputs, p.block))
    group, c = divmod(rest, ceil_div(q.inputs, p.depth))
    c, j = c * p.depth, j * p.block
    channels, filters, bias_at = min(p.depth, q.inputs - c), min(p.block, q.outputs - j), size - p.block
    dw += group * q.per_group + c * q.weights.c + j * q.weights.n
    dbias = dbias + (group * q.outputs + j) if address_of(dbias) and c == 0 else null(dbias)
    plain = item.shared + number * p.splits * size
    first, count = 0, channels  # the rows that this item writes to dw

    if item.phase == 1:
        first = split * WEIGHT_ROWS  # in this phase, the items split a block's rows
        count, total = max(min(WEIGHT_ROWS, channels - first), 0), plain + first * q.taps * p.block
        for other in range(1, p.splits):
            copy_block(total + other * size, p.block, 1, total, p.block, 1, count * q.taps, filters, 1)
            if address_of(dbias) and split == 0:
                copy_block(plain + (other * size + bias_at), 0, 1, plain + bias_at, 0, 1, 1, filters, 1)
        bias_sums = plain + bias_at
    else:
        plain = scratch + p.stage_at if p.splits == 1 else plain + split * size
        bias_sums = scratch + (p.weights_at + p.weight_points * p.weights_pitch) if p.splits == 1 else plain + bias_at
        fill(bias_sums, p.block, 0.0)
        x, dy = x + (group * q.inputs + c) * q.source.c, dy + (group * q.outputs + j) * q.dest.c
        block = BoxArrays(x, p.phase_source, channels, dy, p.phase_dest, filters)
        _sum_split(p, scratch, microkernel, routines, split, block, plain, bias_sums if address_of(dbias) else dbias)
        if p.splits > 1:
            return
    move_weights(q, True, dw + first * q.weights.c, plain + first * q.taps * p.block, p.block, count, filters)
    if address_of(dbias) and first == 0:
        copy_block(bias_sums, 0, 1, dbias, 0, 1, 1, filters, 0)
