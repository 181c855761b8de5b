"""Winograd's forward pass and data gradient along one axis.

A long filter is cut into *segments* of m taps. Segment s of a tile reads the inputs that segment 0 reads s tiles later,
so each tile of the source is transformed once, and a point's GEMM sums over both the segments and the channels.

Phase 0 transforms the weights. In phase 1 an item takes a box of tiles through the guard, the source's transform, the
GEMMs and the dest's transform. The direct kernel runs afterwards, for the pixels that the guard has selected.
"""

from typing import NamedTuple

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.conv.direct.selection import ALL, NONE, SOME, image_pixels, selection_in, whole_map_is
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.gemm.epilogue import apply_epilogue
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
    wide_or_null,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.magnitudes import extremes, measure_pixels, merge
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import DEPTH, TILE_BYTES
from hotloop.kernels.cpu.window import Box, box_at, box_count, inside

from .filters import move_weights
from .guard import MOST_RANGE, is_extreme
from .plan import Plan
from .transforms import Lines, apply_pass

_SOURCE_PASS, _WEIGHTS_PASS, _DEST_PASS = range(6, 9)  # the last axis's places in the table of routines


@inline
def _make_weights(p: Plan, routines: Ints, weights: Ptr, c: int, j: int, packed: Ptr, scratch: Ptr) -> None:
    """Transform some source channels of a block. Each point's B has a row for each (segment, source channel)."""
    q, panel, plain = p.direct, TILE_BYTES // itemsize(packed), scratch + p.stage_at
    rows, columns, segment = min(p.depth, q.inputs - c), min(p.block, q.outputs - j), plain + p.depth * q.taps * p.block
    move_weights(q, False, weights + (c * q.weights.c + j * q.weights.n), plain, p.block, rows, columns)
    for k in range(0, columns, panel):
        width = round_up(min(panel, columns - k), lanes(packed))
        for s in range(p.segments):
            for i in range(p.w.taps):
                place, to = s * p.w.taps + i, segment + i * rows * width
                if place < q.taps:
                    tap = q.taps - 1 - place if q.kind == BACKWARD_DATA else place
                    copy_block(plain + (tap * p.block + k), q.taps * p.block, 1, to, width, 1, rows, width, 0)
                else:
                    fill(to, rows * width, 0.0)
            b = packed + (k * p.segments * q.inputs + (s * q.inputs + c) * width)
            taps, points = Lines(segment, rows * width, 0, width), Lines(b, p.weights_pitch, 0, width)
            apply_pass(routines[_WEIGHTS_PASS], taps, points, 1, rows, width, null(b))


class _Positions(NamedTuple):
    """The positions of a box in one image, row by row, as runs of neighbours. Some may lie outside the array."""

    first: int
    runs: int
    length: int  # of a run
    apart: int
    size: int  # of the array


@inline
def _positions(p: Plan, box: Box, is_dest: bool) -> _Positions:
    axis, backward, rows = p.direct.window.w, p.direct.kind == BACKWARD_DATA, box.h.length * p.w.m
    first, size = box.h.first * p.w.m * axis.dilation + box.w.first, axis.out if is_dest != backward else axis.size
    if not is_dest:
        first -= (axis.taps - 1) * axis.dilation - axis.before if backward else axis.before
        rows += p.segments * p.w.taps - 1
    if box.w.length == axis.dilation:
        return _Positions(first, 1, rows * axis.dilation, 0, size)
    return _Positions(first, rows, box.w.length, axis.dilation, size)


@inline
def _are_in_array(at: _Positions) -> bool:
    return at.first >= 0 and at.first + (at.runs - 1) * at.apart + at.length <= at.size


@inline
def _read_image(p: Plan, image: Ptr, box: Box, stage: Ptr, magnitudes: Ptr) -> Lines:
    """Set the magnitudes of a box's inputs. Returns their tiles, which are in the stage unless they can stay."""
    q, at = p.direct, _positions(p, box, False)
    if q.source.c == 1 and q.inputs % lanes(image) == 0 and not is_narrow(image) and _are_in_array(at):
        data, pixel, run = wide_or_null(image) + at.first * q.source.w, q.source.w, at.apart * q.source.w
        row = q.window.w.dilation * pixel
    else:
        data, pixel, run, row = stage, p.chunk, at.length * p.chunk, box.w.length * p.chunk
        for i in range(at.runs):
            start, to = at.first + i * at.apart, stage + i * run
            low, high = inside(start, 1, at.length, at.size)
            fill(to, low * pixel, 0.0)
            if low < high:
                given = image + (start + low) * q.source.w
                copy_block(given, q.source.w, q.source.c, to + low * pixel, pixel, 1, high - low, q.inputs, 0)
            fill(to + high * pixel, (at.length - high) * pixel, 0.0)
    measure_pixels(data, run, at.runs, pixel, at.length, q.inputs, magnitudes)
    merge(magnitudes, 1, 0, at.runs * at.length, magnitudes)
    return Lines(data, row, p.w.m * row, pixel)


@inline
def _tile_is_safe(p: Plan, magnitudes: Ptr, step: int, outputs: int) -> bool:
    """The guard's test of one tile, whose inputs' magnitudes are `step` apart."""
    largest = magnitudes[0]
    for i in range(1, p.w.m + p.segments * p.w.taps - 1):
        largest = max(largest, magnitudes[i * step])
    for output in range(outputs):
        i, stop = output, output + p.direct.taps
        while i < stop and magnitudes[i * step] * MOST_RANGE < largest:
            i += 1
        if i == stop:
            return False
    return not is_extreme(magnitudes, largest, largest)


@inline
def _judge_image(p: Plan, box: Box, magnitudes: Ptr, flags: Bytes, live: Ints) -> int:
    """Set `live` for each tile of one image, and select the outputs of the unsafe ones. Returns how many those are."""
    at, size = _positions(p, box, False), image_pixels(p.direct)
    dilation, columns = p.direct.window.w.dilation, box.w.length
    smallest, smallest_positive, largest = extremes(magnitudes, 1, 0, 1, 0, at.runs * at.length)
    # Most boxes pass as a whole. Then so would each of their tiles.
    if largest <= MOST_RANGE * smallest and not is_extreme(magnitudes, smallest_positive, largest):
        for tile in range(box.h.length * columns):
            live[tile] = 1
        return 0
    refused = 0
    for i in range(box.h.length):
        for j in range(columns):
            first, outputs = (box.h.first + i) * p.w.m * dilation + box.w.first + j, p.w.m
            while outputs and first + (outputs - 1) * dilation >= size:
                outputs -= 1
            safe = not outputs or _tile_is_safe(p, magnitudes + (i * p.w.m * columns + j), columns, outputs)
            live[i * columns + j] = int(safe)
            if not safe:
                refused += 1
                for output in range(outputs):
                    flags[first + output * dilation] = 1
    return refused


@inline
def _transform_box(
    p: Plan, routines: Ints, selection_map: Bytes, source: Ptr, group: int, box: Box, scratch: Ptr
) -> int:
    """Judge and transform a box's source, and fill in the micro-kernel's tables. Returns the number of live tiles."""
    q, rows, count = p.direct, as_ints(scratch), 0
    tiles, source_rows, row = box.h.length * box.w.length, box.h.length + p.segments - 1, box.w.length * p.chunk
    for n in range(box.n.length):
        image, live, magnitudes = box.n.first + n, rows + (p.verdict_at + n * tiles), scratch + p.magnitudes_at
        status = selection_map + (group * q.window.batch + image)
        if status[0] == ALL:
            continue
        given = _read_image(p, source + image * q.source.n, box, scratch + p.stage_at, magnitudes)
        refused = _judge_image(p, box, magnitudes, selection_in(q, selection_map, group, image).flags, live)
        if refused and status[0] == NONE:  # other threads may store the same
            status[0] = SOME
        if refused < tiles:
            points = Lines(scratch + (p.source_at + n * source_rows * row), p.source_pitch, row, p.chunk)
            apply_pass(routines[_SOURCE_PASS], given, points, source_rows, box.w.length, q.inputs, null(scratch))
        a_pitch, c_pitch = p.chunk, p.block
        for tile in range(tiles):
            if live[tile]:
                set_row(rows, count, n * source_rows * row + tile * a_pitch, (n * tiles + tile) * c_pitch, 0)
                count += 1
    if count:
        close_rows(rows, count)
    for s in range(p.segments):
        for c in range(q.inputs):
            rows[p.columns_at + s * q.inputs + c] = s * row + c
    extend_ranges(rows + p.ranges_at, 0, p.segments * q.inputs, 0)
    return count


@inline
def _multiply(p: Plan, microkernel: int, scratch: Ptr, count: int, packed: Ptr, width: int) -> None:
    """Run each point's GEMM for one block of the dest's channels."""
    q, rows, panel = p.direct, as_ints(scratch), TILE_BYTES // itemsize(packed)
    columns, ranges, all_terms = rows + p.columns_at, rows + p.ranges_at, p.segments * q.inputs
    depth, spacing = even_size(all_terms, DEPTH // 2, STRETCH), 1 if q.inputs >= STRETCH else 0
    for point in range(p.points):
        # The last point's weight is a segment's last tap, which is zero if the filter ends sooner.
        terms = all_terms - q.inputs if point == p.points - 1 and q.taps < p.segments * p.w.taps else all_terms
        a, sums = scratch + (p.source_at + point * p.source_pitch), scratch + (p.dest_at + point * p.dest_pitch)
        for j in range(0, width, panel):
            b, vectors = packed + (point * p.weights_pitch + j * all_terms), round_up(min(panel, width - j), lanes(a))
            for k in range(0, max(terms, 1), depth):
                stop = min(k + depth, terms)
                extras = Extras(null(b), null(rows), b + stop * vectors, depth * TILE_BYTES)  # what the next call reads
                multiply(
                    microkernel, a, rows, count, columns, k, stop, ranges, b, sums + j, vectors, extras, k, spacing
                )


@inline
def _write_image(
    p: Plan, routines: Ints, box: Box, sums: Ptr, live: Ints, stage: Ptr, bias: Ptr, image: Ptr, width: int,
    epilogue: Ints, channel: int,
) -> None:  # fmt: skip
    """Transform one image's sums back, and set or add to its `width` channels from `channel` on."""
    q, at, columns = p.direct, _positions(p, box, True), box.w.length
    in_place = q.dest.c == 1 and width % lanes(sums) == 0 and not (q.add or is_narrow(image)) and _are_in_array(at)
    data, pixel, run, row = stage, p.block, at.length * p.block, columns * p.block
    if in_place:
        data, pixel, run = wide_or_null(image) + at.first * q.dest.w, q.dest.w, at.apart * q.dest.w
        row = q.window.w.dilation * pixel
    points, made = Lines(sums, p.dest_pitch, columns * p.block, p.block), Lines(data, row, p.w.m * row, pixel)
    apply_pass(routines[_DEST_PASS], points, made, box.h.length, columns, width, bias)
    for i in range(box.h.length if q.add else 0):
        for j in range(columns):
            for output in range(0 if live[i * columns + j] else p.w.m):
                fill(data + ((i * p.w.m + output) * row + j * pixel), width, 0.0)
    for i in range(at.runs):
        start = at.first + i * at.apart
        if start < at.size:
            results, place, pixels = data + i * run, image + start * q.dest.w, min(at.length, at.size - start)
            apply_epilogue(epilogue, results, pixel, pixels, width, place, q.dest.w, q.dest.c, 0, channel)
            if not in_place:
                copy_block(results, pixel, 1, place, q.dest.w, q.dest.c, pixels, width, q.add)


@Kernel
def convolve(
    item: Item, p: Plan, microkernel: int, routines: Ints, selection_map: Bytes, source: Ptr, weights: Ptr, bias: Ptr,
    dest: Ptr, epilogue: Ints, panels: Ptr,
) -> None:  # fmt: skip
    """The arguments are those of `data.convolve`."""
    q, scratch, packed = p.direct, item.scratch, panels if address_of(panels) else item.shared
    blocks, block_size = ceil_div(q.outputs, p.block), p.points * p.weights_pitch
    if item.phase == 0:
        if address_of(panels) or not whole_map_is(ALL, q, selection_map):
            number, depth = divmod(item.number, ceil_div(q.inputs, p.depth))
            group, block = divmod(number, blocks)
            weights += group * q.per_group
            _make_weights(p, routines, weights, depth * p.depth, block * p.block, packed + number * block_size, scratch)
        return
    rest, part = divmod(item.number, ceil_div(blocks, p.blocks_per_item))
    group, number = divmod(rest, box_count(p.grid))
    box = box_at(p.grid, number)
    count = _transform_box(p, routines, selection_map, source + group * q.inputs * q.source.c, group, box, scratch)
    if not count:
        return
    tiles, sums, stage = box.h.length * box.w.length, scratch + p.dest_at, scratch + p.stage_at
    for block in range(part * p.blocks_per_item, min((part + 1) * p.blocks_per_item, blocks)):
        channel, width, shift = group * q.outputs + block * p.block, min(p.block, q.outputs - block * p.block), bias
        _multiply(p, microkernel, scratch, count, packed + (group * blocks + block) * block_size, width)
        if address_of(bias):
            shift = sums + p.points * p.dest_pitch
            copy_block(bias + channel, 0, 1, shift, 0, 1, 1, width, 0)
        for n in range(box.n.length):
            if selection_map[group * q.window.batch + box.n.first + n] != ALL:
                live, image_sums = as_ints(scratch) + (p.verdict_at + n * tiles), sums + n * tiles * p.block
                image = dest + ((box.n.first + n) * q.dest.n + channel * q.dest.c)
                _write_image(p, routines, box, image_sums, live, stage, shift, image, width, epilogue, channel)
