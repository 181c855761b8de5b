"""The direct convolution's weight and bias gradients.

The product's rows are (tap, channel) pairs of a slab of x, its columns are the pixels of a box, and B is dy. In phase 0
an item owns a block of the gradient and a slice of the boxes. If there are several slices, phase 1 adds them in order.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import copy_block, fill, pack_panels
from hotloop.kernels.cpu.gemm.microkernel import close_rows, extend_runs, set_row
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, as_bytes, as_ints, call, itemsize, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes, load, splat, store
from hotloop.kernels.cpu.tuning import TILE_BYTES
from hotloop.kernels.cpu.window import Span, Strides, box_at, box_count, offset

from .patch import Reach, Slab, forward_reach, pack_slab, padding_marks, tap_mark
from .plan import Plan, weight_block_size, weight_blocks
from .selection import Selection, every_pixel, selected_count, selected_run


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


class Operands(NamedTuple):
    """The arrays of a box of pixels, at a block's channels."""

    x: Ptr  # at the first image's first pixel
    x_strides: Strides
    channels: int
    dy: Ptr  # at the box's first pixel
    dy_strides: Strides
    filters: int


class Workspace(NamedTuple):
    """Where a box's tables and copies go."""

    rows: Ints
    columns: Ints
    runs: Ints
    slab: Ptr
    pitch: int  # channels in a sheet of the slab
    sheet_size: int
    panels: Ptr
    sums_pitch: int


@inline
def _list_rows(room: Workspace, slab: Slab, d: Reach, h: Reach, w: Reach, channels: int) -> int:
    """Sheet by sheet. A tile reads a few channels of every pixel: in a sheet, a dense stream that stays in L1."""
    count = 0
    for first in range(0, channels, room.pitch):
        tap, sheet = 0, first // room.pitch * room.sheet_size
        for i in range(d.taps):
            for j in range(h.taps):
                for k in range(w.taps):
                    a = sheet + i * slab.per_tap.d + j * slab.per_tap.h + k * slab.per_tap.w
                    c, marks = (tap * channels + first) * room.sums_pitch, tap_mark(0, i) | tap_mark(1, j)
                    for channel in range(min(room.pitch, channels - first)):
                        set_row(room.rows, count, a + channel, c + channel * room.sums_pitch, marks)
                        count += 1
                    tap += 1
    close_rows(room.rows, count)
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
    room: Workspace, product: int, given: Operands, images: Span, d: Reach, h: Reach, w: Reach, selection: Selection,
    sums: Ptr, bias_sums: Ptr, add: int,
) -> bool:  # fmt: skip
    """Set, or add to, `sums[tap, channel, filter]` from a box's selected pixels, and add them to `bias_sums`.

    Either may be null. Returns whether any pixel was selected; if not, nothing is written.
    """
    pixels = selected_count(selection, images.length, d.outputs, h.outputs, w.outputs)
    if not pixels:
        return False
    channels, strides = given.channels if address_of(sums) else 1, given.dy_strides
    slab = pack_slab(given.x, given.x_strides, images, d, h, w, channels, room.slab, room.pitch, room.sheet_size)
    rows = _list_rows(room, slab, d, h, w, channels)
    k = count = 0
    for i in range(d.outputs):
        for j in range(h.outputs):
            for n in range(images.length):
                start = n * slab.per_image + i * slab.per_output.d + j * slab.per_output.h
                first, stop = selected_run(selection, n, i, j, 0, w.outputs)
                while first < stop:
                    line = given.dy + offset(strides, n, i, j, first)
                    pack_panels(line, strides.w, strides.c, stop - first, given.filters, room.panels, pixels, k)
                    for pixel in range(first, stop):
                        room.columns[k] = start + pixel * slab.per_output.w
                        k += 1
                    first, stop = selected_run(selection, n, i, j, stop, w.outputs)
            count = extend_runs(room.runs, count, k, padding_marks(0, d, i) | padding_marks(1, h, j))
    panel, a = TILE_BYTES // itemsize(sums), slab.data
    for j in range(0, given.filters, panel):
        part, b = min(panel, given.filters - j), room.panels + j * pixels
        if address_of(bias_sums):
            _add_column_sums(b, pixels, round_up(part, lanes(b)), bias_sums + j)
        if address_of(sums):
            call(product, a, room.rows, rows, room.columns, 0, pixels, room.runs, b, sums + j, part, null(a), add, 0)
    return True


@inline
def _write_tap(p: Plan, block: _Block, tap: int, sums: Ptr, slices: int, dw: Ptr, dbias: Ptr) -> None:
    """Add up one tap of a block's slices and put it in its place. The bias goes with the first tap."""
    v, s, pitch = p.window, p.weights, p.stage_pitch
    if address_of(dw):
        rest, w = divmod(tap, v.w.taps)
        d, h = divmod(rest, v.h.taps)
        total = sums + tap * block.channels * pitch
        for other in range(1, slices):
            copy_block(
                total + other * weight_block_size(p), pitch, 1, total, pitch, 1, block.channels, block.filters, 1
            )
        dest = dw + (block.group * p.per_group + block.channel * s.c + offset(s, block.filter, d, h, w))
        copy_block(total, pitch, 1, dest, s.c, s.n, block.channels, block.filters, p.add)
    if address_of(dbias) and tap == 0 and block.channel == 0:
        total = sums + (weight_block_size(p) - pitch)
        for other in range(1, slices):
            copy_block(total + other * weight_block_size(p), 0, 1, total, 0, 1, 1, block.filters, 1)
        copy_block(total, 0, 1, dbias + (block.group * p.outputs + block.filter), 0, 1, 1, block.filters, 0)


@Kernel
def weight_gradient(item: Item, p: Plan, product: int, x: Ptr, dy: Ptr, dw: Ptr, dbias: Ptr) -> None:
    """dw or dbias may be null. dbias is contiguous, and overwritten whatever the plan says of adding."""
    size = weight_block_size(p)
    if item.phase == 1:
        number, tap = divmod(item.number, p.taps)
        _write_tap(p, _block_at(p, number), tap, item.shared + number * p.slices * size, p.slices, dw, dbias)
        return
    part, number = divmod(item.number, weight_blocks(p))  # items that run together read the same pixels
    block = _block_at(p, number)
    sums = item.scratch + p.stage_at if p.slices == 1 else item.shared + (number * p.slices + part) * size
    bias_sums = sums + (size - p.stage_pitch) if address_of(dbias) and block.channel == 0 else null(x)
    if not (address_of(dw) or address_of(bias_sums)):
        return
    fill(sums + (size - p.stage_pitch), p.stage_pitch, 0.0)
    x += (block.group * p.inputs + block.channel) * p.source.c
    dy += (block.group * p.outputs + block.filter) * p.dest.c
    boxes = box_count(p.grid)
    first, stop = part * boxes // p.slices, (part + 1) * boxes // p.slices
    weight_sums = sums if address_of(dw) else null(x)
    v, rows, selection = p.window, as_ints(item.scratch), every_pixel(as_bytes(x))
    slab, panels = item.scratch + p.slab_at, item.scratch + p.panels_at
    room = Workspace(rows, rows + p.columns_at, rows + p.runs_at, slab, p.pitch, p.sheet_size, panels, p.stage_pitch)
    for place in range(first, stop):
        box = box_at(p.grid, place)
        corner = dy + offset(p.dest, box.n.first, box.d.first, box.h.first, box.w.first)
        given = Operands(x, p.source, block.channels, corner, p.dest, block.filters)
        d, h, w = forward_reach(v.d, box.d), forward_reach(v.h, box.h), forward_reach(v.w, box.w)
        add_box(room, product, given, box.n, d, h, w, selection, weight_sums, bias_sums, place - first)
    if p.slices == 1:
        for tap in range(p.taps):
            _write_tap(p, block, tap, sums, 1, dw, dbias)
