"""The direct convolution's forward pass and data gradient, which are one computation.

Phase 0 packs the weights as the GEMM's B, with a row for each (tap, source channel). In phase 1 an item owns a box
of the dest's pixels, which are the GEMM's rows, and a block of its channels.

With a stride, the pixels of dx that have the same remainders are a convolution of their own over dy, with a subset of
the taps. An item goes through the remainders in turn, over one patch, and the weights are packed with each subset
together.

With a selection map, it computes only the pixels that Winograd's algorithm has left to it.
"""

from typing import NamedTuple

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.copying import copy_block, copy_run, pack_panels
from hotloop.kernels.cpu.gemm.epilogue import apply_epilogue, in_tile
from hotloop.kernels.cpu.gemm.microkernel import STRETCH, Extras, close_rows, extend_ranges, multiply, set_row
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, even_size, round_up
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ints,
    Ptr,
    address_of,
    as_ints,
    is_narrow,
    itemsize,
    null,
    stored_like,
    wide_or_null,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, scratch_note
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import DEPTH, TILE_BYTES
from hotloop.kernels.cpu.window import Axis, Span, box_at, box_count, inside, offset

from .patch import (
    Patch,
    Reach,
    backward_reach,
    forward_reach,
    has_joint_reach,
    joint_reach,
    pack_patch,
    packed_patch,
    padding_mask,
    patch_in_place,
    tap_bit,
    tap_period,
)
from .plan import Plan, weight_pieces
from .selection import (
    ALL,
    NONE,
    Selection,
    every_pixel,
    every_status_is,
    part_of,
    selected_count,
    selected_range,
    selection_in,
    whole_map_is,
)

_SHORTEST_RANGE = 16  # columns; skipping fewer costs more than it saves


class _RemainderAxis(NamedTuple):
    """Along one axis: what the pixels of a box that have one remainder read, and where they lie in the dest."""

    reach: Reach
    held: Reach  # what the patch holds, which may be what all remainders read
    first: int  # the dest position of the first output
    step: int
    earlier_taps: int  # taps of this axis that are packed before this remainder's


@inline
def _period(p: Plan, axis: Axis) -> int:
    return tap_period(axis) if p.kind == BACKWARD_DATA else 1


@inline
def _taps_before(axis: Axis, period: int, first_tap: int) -> int:
    return first_tap * (axis.taps // period) + min(first_tap, axis.taps % period)


@inline
def _packed_tap(p: Plan, d_before: int, d_taps: int, h_before: int, h_taps: int, w_before: int) -> int:
    """Where a subset of the taps starts among the packed weights."""
    return d_before * p.window.h.taps * p.window.w.taps + d_taps * (h_before * p.window.w.taps + h_taps * w_before)


@inline
def _place_tap(p: Plan, axis: Axis, tap: int) -> tuple[int, int, int]:
    """For one axis: the taps packed before this tap's subset, the size of the subset, and the tap's place in it."""
    period = _period(p, axis)
    place, first = divmod(tap, period)
    taps = ceil_div(axis.taps - first, period)
    return _taps_before(axis, period, first), taps, taps - 1 - place if p.kind == BACKWARD_DATA else place


@inline
def _packed_group(p: Plan, panels: Ptr, group: int) -> Ptr:
    return panels + group * p.taps * p.inputs * round_up(p.outputs, lanes(panels))


@inline
def _stage_taps(p: Plan, source: Ptr, rows: int, width: int, stage: Ptr) -> None:
    """Transpose a piece of weights whose taps are adjacent to `stage[row, tap, column]`."""
    s = p.weights
    if s.c == p.taps:
        copy_block(source, 1, s.n, stage, width, 1, rows * p.taps, width, 0)
    else:
        for i in range(rows):
            copy_block(source + i * s.c, 1, s.n, stage + i * p.taps * width, width, 1, p.taps, width, 0)


@inline
def _pack_piece(p: Plan, source: Ptr, i: int, j: int, packed: Ptr, stage: Ptr) -> None:
    """Pack all taps of a group's piece that starts at row `i` and column `j`, to which `source` points."""
    v, s, depth = p.window, p.weights, p.taps * p.inputs
    rows, width = min(p.pack_rows, p.inputs - i), min(p.pack_columns, p.outputs - j)
    if p.stages_taps:
        _stage_taps(p, source, rows, width, stage)
    for d in range(v.d.taps):
        d_before, d_taps, d_place = _place_tap(p, v.d, d)
        for h in range(v.h.taps):
            h_before, h_taps, h_place = _place_tap(p, v.h, h)
            for w in range(v.w.taps):
                w_before, w_taps, w_place = _place_tap(p, v.w, w)
                tap = _packed_tap(p, d_before, d_taps, h_before, h_taps, w_before)
                at = (tap + (d_place * h_taps + h_place) * w_taps + w_place) * p.inputs + i
                start = source + offset(s, 0, d, h, w)
                if p.thin:
                    for k in range(0, rows, lanes(packed)):
                        to = packed + (at + k) * width
                        copy_block(start + k * s.c, s.n, s.c, to, lanes(packed), 1, width, lanes(packed), 0)
                elif p.stages_taps:
                    pack_panels(stage, p.taps * width, 1, rows, width, packed + j * depth, depth, at)
                    stage += width
                else:
                    pack_panels(start, s.c, s.n, rows, width, packed + j * depth, depth, at)


@inline
def _pack_weights(item: Item, p: Plan, weights: Ptr, panels: Ptr) -> None:
    for piece in range(item.number * p.pack_pieces, min((item.number + 1) * p.pack_pieces, weight_pieces(p))):
        rest, j = divmod(piece, ceil_div(p.outputs, p.pack_columns))
        group, i = divmod(rest, ceil_div(p.inputs, p.pack_rows))
        i, j = i * p.pack_rows, j * p.pack_columns
        source = weights + (group * p.per_group + i * p.weights.c + j * p.weights.n)
        _pack_piece(p, source, i, j, _packed_group(p, panels, group), item.scratch)


@inline
def remainders(p: Plan, axis: Axis) -> int:
    return min(axis.stride, axis.size) if p.kind == BACKWARD_DATA else 1


@inline
def _remainder_axis(p: Plan, axis: Axis, span: Span, remainder: int) -> _RemainderAxis:
    if p.kind != BACKWARD_DATA:
        reach = forward_reach(axis, span)
        return _RemainderAxis(reach, reach, span.first, 1, 0)
    reach, first_tap = backward_reach(axis, span, remainder)
    earlier = _taps_before(axis, tap_period(axis), first_tap)
    held = joint_reach(axis, span) if has_joint_reach(axis) else reach
    return _RemainderAxis(reach, held, span.first * axis.stride + remainder, axis.stride, earlier)


@inline
def _list_columns(p: Plan, patch: Patch, d: Reach, h: Reach, w: Reach, columns: Ints, ranges: Ints) -> None:
    k = count = 0
    inputs, per_channel = p.inputs, p.channel_block_size if p.pitch == 1 else 1
    for i in range(d.taps):
        for j in range(h.taps):
            for tap in range(w.taps):
                start = i * patch.per_tap.d + j * patch.per_tap.h + tap * patch.per_tap.w
                for channel in range(inputs):
                    columns[k + channel] = start + channel * per_channel
                k += inputs
                mask = tap_bit(0, i) | tap_bit(1, j) | (tap_bit(2, tap) if p.inputs >= _SHORTEST_RANGE else 0)
                count = extend_ranges(ranges, count, k, mask)


@inline
def _skips_padding(p: Plan, w: Reach) -> bool:
    return w.taps * p.inputs >= _SHORTEST_RANGE


@inline
def _list_rows(
    p: Plan, patch: Patch, images: int, d: Reach, h: Reach, w: Reach, c_steps: tuple[int, int, int, int],
    selection: Selection, rows: Ints,
) -> None:  # fmt: skip
    """List pixels with the same padding together, to share tiles: the inner columns, and each border column."""
    c_n, c_d, c_h, c_w = c_steps
    skips = _skips_padding(p, w)
    inner, inner_stop = inside(w.origin, w.stride, w.outputs, w.size - (w.taps - 1) * w.dilation)
    count = first = 0
    while first < w.outputs:
        stop = max(inner_stop if first == inner else 0, first + 1) if p.inputs >= _SHORTEST_RANGE else w.outputs
        w_mask = padding_mask(2, w, first) if p.inputs >= _SHORTEST_RANGE else 0
        for i in range(d.outputs):
            for j in range(h.outputs):
                mask = padding_mask(0, d, i) | padding_mask(1, h, j) | w_mask if skips else 0
                for n in range(images):
                    a = n * patch.per_image + i * patch.per_output.d + j * patch.per_output.h
                    c = n * c_n + i * c_d + j * c_h
                    k, end = selected_range(selection, n, i, j, first, stop)
                    while k < end:
                        for pixel in range(k, end):
                            set_row(rows, count, a + pixel * patch.per_output.w, c + pixel * c_w, mask)
                            count += 1
                        k, end = selected_range(selection, n, i, j, end, stop)
        first = stop
    close_rows(rows, count)


@inline
def _replace(word: Ints, value: int) -> int:
    """Store a value, and return 0 if the word had it already."""
    difference, word[0] = word[0] ^ value, value
    return difference


@inline
def _note_axis(words: Ints, axis: _RemainderAxis, skips: bool) -> int:
    """Replace five words by all that the tables depend on along an axis. Returns 0 if that has not changed."""
    r = axis.reach
    beyond = r.origin + (r.outputs - 1) * r.stride + (r.taps - 1) * r.dilation + 1 - r.size
    sizes = _replace(words, r.outputs) | _replace(words + 1, r.taps) | _replace(words + 2, axis.held.outputs)
    return sizes | _replace(words + 3, min(r.origin, 0) * skips) | _replace(words + 4, max(beyond, 0) * skips)


@inline
def _note_shape(
    p: Plan, words: Ints, images: int, d: _RemainderAxis, h: _RemainderAxis, w: _RemainderAxis, selection: Selection
) -> bool:
    """Note the shape of a box in `SHAPE_WORDS` words, and tell whether it needs other tables than the last one."""
    skips = _skips_padding(p, w.reach)
    axes = _note_axis(words + 2, d, skips) | _note_axis(words + 7, h, skips) | _note_axis(words + 12, w, skips)
    return axes | _replace(words, images) | _replace(words + 1, address_of(selection.flags)) != 0


@inline
def _patch_of(
    item: Item, p: Plan, images: Span, d: _RemainderAxis, h: _RemainderAxis, w: _RemainderAxis, source: Ptr,
    is_new: bool,
) -> Patch:  # fmt: skip
    """The patch of one remainder. Unless the box is new, the scratch may hold it already."""
    if not p.pitch or not d.held.taps * h.held.taps * w.held.taps:
        return patch_in_place(wide_or_null(source), p.source, images, d.reach, h.reach, w.reach)
    data, per_image, per_output, per_tap = packed_patch(d.held, h.held, w.held, item.scratch + p.patch_at, p.pitch)
    if is_new or p.repacks:
        pack_patch(source, p.source, images, d.held, h.held, w.held, p.inputs, data, p.pitch, p.channel_block_size)
    data += (d.reach.origin - d.held.origin) * per_tap.d + (h.reach.origin - h.held.origin) * per_tap.h
    return Patch(data + (w.reach.origin - w.held.origin) * per_tap.w, per_image, per_output, per_tap)


@inline
def _convolve_remainder(
    item: Item, p: Plan, images: Span, d: _RemainderAxis, h: _RemainderAxis, w: _RemainderAxis, source: Ptr,
    packed: Ptr, bias: Ptr, dest: Ptr, channel: int, width: int, microkernel: int, epilogue: Ints, selection: Selection,
) -> None:  # fmt: skip
    """Compute `width` channels of one remainder of a box. The pointers are at the item's group and first `channel`."""
    rd, rh, rw = d.reach, h.reach, w.reach
    selection = part_of(selection, 0, (d.first, h.first, w.first), (d.step, h.step, w.step))
    count = selected_count(selection, images.length, rd.outputs, rh.outputs, rw.outputs)
    if not count:
        return
    # A thread often goes on to more channels of the same box, whose patch its scratch then holds already; or to a box
    # of the same shape, which needs the same tables.
    note, box = scratch_note(item), 1 + item.number // ceil_div(p.outputs, p.output_block)
    patch, is_first = _patch_of(item, p, images, d, h, w, source, note[0] != box), note[0] == 0
    note[0] = box
    terms = rd.taps * rh.taps * rw.taps * p.inputs
    dest += offset(p.dest, images.first, d.first, h.first, w.first)
    dest_steps = p.dest.n, d.step * p.dest.d, h.step * p.dest.h, w.step * p.dest.w
    c, c_steps, add, c_width = wide_or_null(dest), dest_steps, p.add, width
    if p.stage_pitch:
        line = rw.outputs * p.stage_pitch
        c_steps = rd.outputs * rh.outputs * line, rh.outputs * line, line, p.stage_pitch
        c, add = item.scratch + (p.stage_at + p.stage_pitch), 0
        c_width = width if p.thin else round_up(width, lanes(c))
        if address_of(bias):
            copy_run(bias, item.scratch + p.stage_at, width)
            bias = item.scratch + p.stage_at

    rows = as_ints(item.scratch)
    columns, ranges = rows + p.columns_at, rows + p.ranges_at
    if _note_shape(p, rows + p.shape_at, images.length, d, h, w, selection) or is_first:
        _list_rows(p, patch, images.length, rd, rh, rw, c_steps, selection, rows)
        _list_columns(p, patch, rd, rh, rw, columns, ranges)
    first_row = _packed_tap(p, d.earlier_taps, rd.taps, h.earlier_taps, rh.taps, w.earlier_taps) * p.inputs
    panel = TILE_BYTES // itemsize(c)
    depth = even_size(terms, 8 * DEPTH, lanes(c)) if p.thin else even_size(terms, DEPTH, 1)  # of a k-tile
    spacing = 1 if p.inputs >= STRETCH else 0
    # Tile steps find their operands by the sums' address, but those of a narrow dest are clamps, which have none.
    tile_steps = null(epilogue) if p.thin or (p.stage_pitch and not is_narrow(dest)) else in_tile(epilogue)
    has_weights = p.keeps_weights and not is_first
    streams = p.streams and first_row == 0 and item.number + 1 < p.schedule.second
    next_box = source + (offset(p.source, images.first, rd.origin, rh.origin, rw.origin) + count * terms)
    for j in range(0, width, panel):
        part, a = min(panel, c_width - j), patch.data
        pitch = part if p.thin else round_up(part, lanes(c))
        b = packed + (j * p.taps * p.inputs + first_row * pitch)
        for k in range(0, max(terms, 1), depth):  # once even if no tap reaches these pixels
            stop = min(k + depth, terms)
            ahead, length = b + stop * pitch, depth * panel
            if has_weights:  # this call's share of the next box, if that is one stream
                ahead = stored_like(next_box + count * (j * terms + k * part) // width, b)
                length = count * depth * part // width * itemsize(source) // itemsize(b) if streams else 0
            elif stop == terms and j + panel >= width and first_row + terms < p.taps * p.inputs:  # the next remainder
                ahead = packed + (first_row + terms) * panel
            elif stop == terms:  # the next panel, if there is one
                ahead = b + (p.taps * p.inputs - (first_row if j + panel >= width else 0)) * pitch
                length *= channel + j + panel < p.groups * p.outputs
            first_bias = bias + j if k == 0 and address_of(bias) else null(bias)
            extras = Extras(first_bias, tile_steps if stop == terms else null(epilogue), ahead, length * itemsize(c))
            multiply(microkernel, a, rows, count, columns, k, stop, ranges, b, c + j, part, extras, add or k, spacing)

    epilogue = null(epilogue) if address_of(tile_steps) else epilogue
    if address_of(epilogue) or p.stage_pitch:
        for n in range(images.length):
            for i in range(rd.outputs):
                for j in range(rh.outputs):
                    k, stop = selected_range(selection, n, i, j, 0, rw.outputs)
                    while k < stop:
                        sums = c + (n * c_steps[0] + i * c_steps[1] + j * c_steps[2] + k * c_steps[3])
                        place = dest + (n * dest_steps[0] + i * dest_steps[1] + j * dest_steps[2] + k * dest_steps[3])
                        pixels, step = stop - k, dest_steps[3]
                        apply_epilogue(epilogue, sums, c_steps[3], pixels, width, place, step, p.dest.c, 0, channel)
                        if p.stage_pitch:
                            copy_block(sums, p.stage_pitch, 1, place, step, p.dest.c, pixels, width, p.add)
                        k, stop = selected_range(selection, n, i, j, stop, rw.outputs)


@Kernel
def convolve(
    item: Item, p: Plan, microkernel: int, selection_map: Bytes, source: Ptr, weights: Ptr, bias: Ptr, dest: Ptr,
    epilogue: Ints, panels: Ptr,
) -> None:  # fmt: skip
    """Set the dest, or add to it if the plan says so. `selection_map`, `bias` and `epilogue` may be null.

    `panels` holds the packed weights; if it is null, the shared memory does.
    """
    kept, panels = address_of(panels), panels if address_of(panels) else item.shared
    if item.phase == 0:
        if kept or not address_of(selection_map) or not whole_map_is(NONE, p, selection_map):
            _pack_weights(item, p, weights, panels)
        return
    rest, block = divmod(item.number, ceil_div(p.outputs, p.output_block))
    group, number = divmod(rest, box_count(p.grid))
    v, box, j = p.window, box_at(p.grid, number), block * p.output_block
    selection = every_pixel(selection_map)
    if address_of(selection_map) and not every_status_is(ALL, p, selection_map, group, box.n):
        if every_status_is(NONE, p, selection_map, group, box.n):
            return
        selection = selection_in(p, selection_map, group, box.n.first)
    source += group * p.inputs * p.source.c
    channel = group * p.outputs + j
    dest += channel * p.dest.c
    bias = bias + channel if address_of(bias) else bias
    packed = _packed_group(p, panels, group) + j * p.taps * p.inputs
    width = min(p.output_block, p.outputs - j)
    for d_remainder in range(remainders(p, v.d)):
        d = _remainder_axis(p, v.d, box.d, d_remainder)
        for h_remainder in range(remainders(p, v.h)):
            h = _remainder_axis(p, v.h, box.h, h_remainder)
            for w_remainder in range(remainders(p, v.w)):
                w = _remainder_axis(p, v.w, box.w, w_remainder)
                if min(d.reach.outputs, h.reach.outputs, w.reach.outputs) > 0:
                    _convolve_remainder(
                        item, p, box.n, d, h, w, source, packed, bias, dest, channel, width, microkernel, epilogue,
                        selection,
                    )  # fmt: skip
