"""The direct convolution's weight and bias gradients.

The GEMM's rows are the (tap, channel) pairs of an input patch of x, its terms are the pixels of a box, and B is dy. In
phase 0 an item sums a block of the gradient over a split of the boxes (split-K). Phase 1 adds the splits in order.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import copy_block, fill, pack_panels
from hotloop.kernels.cpu.gemm.microkernel import ROW_WORDS, close_rows, extend_ranges, multiply_and_fetch, set_row
from hotloop.kernels.cpu.gemm.prefetching import Region, region_of, share_of
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, as_bytes, as_ints, itemsize, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes, load, splat, store
from hotloop.kernels.cpu.tuning import TILE_BYTES, TILE_ROWS
from hotloop.kernels.cpu.window import Span, Strides, box_at, box_count, offset

from .patch import Patch, Reach, forward_reach, pack_patch, padding_mask, tap_bit
from .plan import Plan, is_pointwise, weight_block_size, weight_blocks
from .selection import Selection, every_pixel, selected_count, selected_range


class _Block(NamedTuple):
    """A part of the gradient: all taps of some of a group's channels and filters."""

    group: int
    channel: int
    channels: int
    filter: int
    filters: int


@inline
def _block_at(p: Plan, number: int) -> _Block:
    rest, j = divmod(number, ceil_div(p.outputs, p.output_block))
    group, i = divmod(rest, ceil_div(p.inputs, p.input_block))
    i, j = i * p.input_block, j * p.output_block
    return _Block(group, i, min(p.input_block, p.inputs - i), j, min(p.output_block, p.outputs - j))


class BoxArrays(NamedTuple):
    """The arrays of a box of pixels, at a block's channels."""

    x: Ptr  # at the first image's first pixel
    x_strides: Strides
    channels: int
    dy: Ptr  # at the box's first pixel
    dy_strides: Strides
    filters: int


class BoxBuffers(NamedTuple):
    """Where a box's tables and copies go."""

    rows: Ints
    columns: Ints
    ranges: Ints
    patch: Ptr
    pitch: int  # channels in a channel block of the patch
    channel_block_size: int
    panels: Ptr
    sums_pitch: int


@inline
def _list_rows(buffers: BoxBuffers, patch: Patch, d: Reach, h: Reach, w: Reach, channels: int) -> int:
    """List the GEMM's rows by channel block, so that a tile's channels of every pixel are a dense stream in L1."""
    count = 0
    for first in range(0, channels, buffers.pitch):
        tap, channel_block = 0, first // buffers.pitch * buffers.channel_block_size
        for i in range(d.taps):
            for j in range(h.taps):
                for k in range(w.taps):
                    a = channel_block + i * patch.per_tap.d + j * patch.per_tap.h + k * patch.per_tap.w
                    c, mask = (tap * channels + first) * buffers.sums_pitch, tap_bit(0, i) | tap_bit(1, j)
                    for channel in range(min(buffers.pitch, channels - first)):
                        set_row(buffers.rows, count, a + channel, c + channel * buffers.sums_pitch, mask)
                        count += 1
                    tap += 1
    close_rows(buffers.rows, count)
    return count


@inline
def _add_column_sums(panel: Ptr, rows: int, pitch: int, sums: Ptr) -> None:
    for j in range(0, pitch, lanes(panel)):
        even = odd = splat(panel, 0.0)  # two chains, to hide the addition's latency
        for i in range(0, rows - 1, 2):
            even, odd = even + load(panel + (i * pitch + j)), odd + load(panel + ((i + 1) * pitch + j))
        if rows % 2:
            even += load(panel + ((rows - 1) * pitch + j))
        store(sums + j, load(sums + j) + (even + odd))


@inline
def add_box(
    buffers: BoxBuffers, microkernel: int, given: BoxArrays, images: Span, d: Reach, h: Reach, w: Reach,
    selection: Selection, sums: Ptr, bias_sums: Ptr, add: int, next_x: Region, next_dy: Region,
) -> bool:  # fmt: skip
    """Set, or add to, `sums[tap, channel, filter]` from a box's selected pixels, and add them to `bias_sums`.

    Either may be null. Returns whether any pixel was selected; if not, nothing is written. The regions are
    prefetched meanwhile.
    """
    pixels = selected_count(selection, images.length, d.outputs, h.outputs, w.outputs)
    if not pixels:
        return False
    channels, strides = given.channels if address_of(sums) else 1, given.dy_strides
    patch = pack_patch(
        given.x, given.x_strides, images, d, h, w, channels, buffers.patch, buffers.pitch, buffers.channel_block_size
    )
    rows = _list_rows(buffers, patch, d, h, w, channels)
    table, columns, ranges = buffers.rows, buffers.columns, buffers.ranges
    k = count = 0
    for i in range(d.outputs):
        for j in range(h.outputs):
            for n in range(images.length):
                start = n * patch.per_image + i * patch.per_output.d + j * patch.per_output.h
                first, stop = selected_range(selection, n, i, j, 0, w.outputs)
                while first < stop:
                    line = given.dy + offset(strides, n, i, j, first)
                    pack_panels(line, strides.w, strides.c, stop - first, given.filters, buffers.panels, pixels, k)
                    for pixel in range(first, stop):
                        columns[k] = start + pixel * patch.per_output.w
                        k += 1
                    first, stop = selected_range(selection, n, i, j, stop, w.outputs)
            count = extend_ranges(ranges, count, k, padding_mask(0, d, i) | padding_mask(1, h, j))
    panel, a = TILE_BYTES // itemsize(sums), patch.data
    panels = ceil_div(given.filters, panel)
    x_size, dy_size = next_x.rows * next_x.length, next_dy.rows * next_dy.length
    x_rows = min(round_up(rows * x_size // max(x_size + dy_size, 1), TILE_ROWS), rows)  # the others prefetch dy
    for number in range(panels):
        j = number * panel
        part, b = min(panel, given.filters - j), buffers.panels + j * pixels
        if address_of(bias_sums):
            _add_column_sums(b, pixels, round_up(part, lanes(b)), bias_sums + j)
        if address_of(sums):
            for top, height, ahead in (0, x_rows, next_x), (x_rows, rows - x_rows, next_dy):
                multiply_and_fetch(
                    microkernel, a, table + top * ROW_WORDS, height, columns, 0, pixels, ranges, b, sums + j, part,
                    null(a), null(table), share_of(ahead, number, panels), add, 0,
                )  # fmt: skip
    return True


@inline
def _write_tap(p: Plan, block: _Block, tap: int, part: Span, sums: Ptr, splits: int, dw: Ptr, dbias: Ptr) -> None:
    """Add up the splits of some channels at one tap, and put them in place. The bias goes with the first of both."""
    v, s, pitch = p.window, p.weights, p.stage_pitch
    if address_of(dw):
        rest, w = divmod(tap, v.w.taps)
        d, h = divmod(rest, v.h.taps)
        total = sums + (tap * block.channels + part.first) * pitch
        for other in range(1, splits):
            copy_block(total + other * weight_block_size(p), pitch, 1, total, pitch, 1, part.length, block.filters, 1)
        dest = dw + (block.group * p.per_group + (block.channel + part.first) * s.c + offset(s, block.filter, d, h, w))
        copy_block(total, pitch, 1, dest, s.c, s.n, part.length, block.filters, p.add)
    if address_of(dbias) and tap == 0 and block.channel + part.first == 0:
        total = sums + (weight_block_size(p) - pitch)
        for other in range(1, splits):
            copy_block(total + other * weight_block_size(p), 0, 1, total, 0, 1, 1, block.filters, 1)
        copy_block(total, 0, 1, dbias + (block.group * p.outputs + block.filter), 0, 1, 1, block.filters, 0)


@inline
def _write_all_taps(p: Plan, block: _Block, sums: Ptr, stage: Ptr, dw: Ptr) -> None:
    """Put a block in a dw whose taps are adjacent. A few channels at a time are staged in that order and transposed."""
    s, pitch = p.weights, p.stage_pitch
    dw += block.group * p.per_group + block.channel * s.c + block.filter * s.n
    for first in range(0, block.channels, p.pitch):
        channels = min(p.pitch, block.channels - first)
        for tap in range(p.taps):
            total = sums + (tap * block.channels + first) * pitch
            copy_block(total, pitch, 1, stage + tap * pitch, p.taps * pitch, 1, channels, block.filters, 0)
        copy_block(stage, pitch, 1, dw + first * s.c, 1, s.n, channels * p.taps, block.filters, p.add)


@inline
def _box_regions(p: Plan, x: Ptr, dy: Ptr, block: _Block, place: int) -> tuple[Region, Region]:
    """What a block reads of x and of dy in one box, if the convolution is pointwise and its pixels are one row."""
    first = place * p.grid.w
    is_row = p.grid.batch * p.grid.depth * p.grid.height == 1 and p.taps == 1 and is_pointwise(p.window.w)
    pixels = min(p.grid.w, p.grid.width - first) if is_row else 0
    x += (block.group * p.inputs + block.channel) * p.source.c + first * p.source.w
    dy += (block.group * p.outputs + block.filter) * p.dest.c + first * p.dest.w
    of_x = region_of(x, pixels, p.source.w, block.channels, p.source.c)
    return of_x, region_of(dy, pixels, p.dest.w, block.filters, p.dest.c)


@Kernel
def weight_gradient(item: Item, p: Plan, microkernel: int, x: Ptr, dy: Ptr, dw: Ptr, dbias: Ptr) -> None:
    """Sum dw and dbias, either of which may be null. dbias is contiguous, and overwritten even if the plan adds."""
    size = weight_block_size(p)
    if item.phase == 1:
        rest, top = divmod(item.number, ceil_div(p.input_block, p.total_rows))
        number, tap = divmod(rest, p.taps)
        block, top = _block_at(p, number), top * p.total_rows
        if top < block.channels:
            channels = Span(top, min(p.total_rows, block.channels - top))
            _write_tap(p, block, tap, channels, item.shared + number * p.splits * size, p.splits, dw, dbias)
        return
    part, number = divmod(item.number, weight_blocks(p))  # items that run together read the same pixels
    block = _block_at(p, number)
    sums = item.scratch + p.stage_at if p.splits == 1 else item.shared + (number * p.splits + part) * size
    bias_sums = sums + (size - p.stage_pitch) if address_of(dbias) and block.channel == 0 else null(sums)
    if not (address_of(dw) or address_of(bias_sums)):
        return
    fill(sums + (size - p.stage_pitch), p.stage_pitch, 0.0)
    block_x = x + (block.group * p.inputs + block.channel) * p.source.c
    block_dy = dy + (block.group * p.outputs + block.filter) * p.dest.c
    boxes = box_count(p.grid)
    first, stop = part * boxes // p.splits, (part + 1) * boxes // p.splits
    weight_sums = sums if address_of(dw) else null(sums)
    v, rows, selection = p.window, as_ints(item.scratch), every_pixel(as_bytes(x))
    patch, panels = item.scratch + p.patch_at, item.scratch + p.panels_at
    buffers = BoxBuffers(
        rows, rows + p.columns_at, rows + p.ranges_at, patch, p.pitch, p.channel_block_size, panels, p.stage_pitch
    )
    for place in range(first, stop):
        box = box_at(p.grid, place)
        corner = block_dy + offset(p.dest, box.n.first, box.d.first, box.h.first, box.w.first)
        given = BoxArrays(block_x, p.source, block.channels, corner, p.dest, block.filters)
        d, h, w = forward_reach(v.d, box.d), forward_reach(v.h, box.h), forward_reach(v.w, box.w)
        next_block, next_place = block, place + 1
        if next_place == stop:  # the thread most likely goes on to the next item
            next_part, next_number = divmod(item.number + 1, weight_blocks(p))
            next_block, next_place = _block_at(p, next_number), next_part * boxes // p.splits
        next_x, next_dy = _box_regions(p, x, dy, next_block, next_place)
        add_box(
            buffers,
            microkernel,
            given,
            box.n,
            d,
            h,
            w,
            selection,
            weight_sums,
            bias_sums,
            place - first,
            next_x,
            next_dy,
        )
    if p.stages_taps and address_of(dw):
        _write_all_taps(p, block, sums, panels, dw)
        _write_tap(p, block, 0, Span(0, 0), sums, 1, null(dw), dbias)  # only the bias
    elif p.splits == 1:
        for tap in range(p.taps):
            _write_tap(p, block, tap, Span(0, block.channels), sums, 1, dw, dbias)
