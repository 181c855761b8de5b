"""The kernel of a fused chain, whose wide intermediate results stay in the cache of the core that makes them.

An item goes through a band of rows in steps. In a step, each panel of channels is expanded into a ring of rows, and
filtered while it is in L1. The ring keeps the rows that the next step reads too. All channels of the step's pixels are
then projected. Two items start from the two ends of a band and take steps until they meet. So a slow thread does less,
and only the rows where they meet are expanded twice.

A small image has too few rows for bands. An item then owns a block of channels, and so reads only its share of the
weights. The filtered image goes to shared memory, and the projection is phase 1.
"""

from typing import Any, NamedTuple

from numba import types

from hotloop.kernels.cpu.conv.depthwise.microkernel import (
    TILE_PIXELS,
    Filters,
    Outputs,
    Source,
    add_term,
    after_row,
    clamp_of,
    filter_rows,
    open_row,
)
from hotloop.kernels.cpu.conv.depthwise.prefetching import PAIR_WORDS, aim, idle
from hotloop.kernels.cpu.gemm.epilogue import apply_epilogue, in_tile
from hotloop.kernels.cpu.gemm.microkernel import RANGE_WORDS, STRETCH, Extras, close_rows, multiply, set_row
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size
from hotloop.kernels.cpu.jit.memory import (
    I64,
    Ints,
    Ptr,
    address_of,
    as_ints,
    itemsize,
    local_ints,
    null,
    prefetch,
    primitive,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import DEPTH, LINE_BYTES, TILE_BYTES
from hotloop.kernels.cpu.window import Span

from .plan import Plan


class _Stage(NamedTuple):
    """A convolution's packed weights, and its bias and epilogue, which may be null."""

    weights: Ptr
    bias: Ptr
    in_registers: Ints  # the epilogue, if it is applied to each tile
    afterwards: Ints  # or if it is applied to finished blocks


@inline
def _stage(weights: Ptr, bias: Ptr, epilogue: Ints, in_registers: Ints) -> _Stage:
    return _Stage(weights, bias, in_registers, null(epilogue) if address_of(in_registers) else epilogue)


@inline
def _bias_at(stage: _Stage, channel: int) -> Ptr:
    return stage.bias + channel if address_of(stage.bias) else stage.bias


class _Gemm(NamedTuple):
    """The micro-kernel's address, and its tables for a matrix whose columns are contiguous."""

    microkernel: int
    ranges: Ints
    columns: Ints
    prefetches: bool  # whether the weights may be outside the cache


@inline
def _multiply(
    gemm: _Gemm, a: Ptr, rows: Ints, count: int, terms: int, stage: _Stage, j: int, width: int, c: Ptr
) -> None:
    """Multiply the listed rows by the panel that starts at the stage's channel j, and prefetch the next panel."""
    (microkernel, ranges, columns, prefetches), panel = gemm, TILE_BYTES // itemsize(c)
    depth = terms if terms <= DEPTH else even_size(terms, DEPTH, 1)
    b, spacing, k = stage.weights + j * terms, int(terms >= STRETCH), 0
    while k < terms:
        stop = min(k + depth, terms)
        steps = stage.in_registers if stop == terms else null(rows)
        ahead_bytes = (stop - k) * TILE_BYTES if prefetches else 0
        extras = Extras(null(c) if k else _bias_at(stage, j), steps, b + (terms + k) * panel, ahead_bytes)
        multiply(microkernel, a, rows, count, columns, k, stop, ranges, b, c, width, extras, k, spacing)
        k = stop


@inline
def _list_projected(p: Plan, rows: Ints, pixels: int) -> None:
    pitch, y_pitch = p.pitch, p.y_pitch
    for i in range(pixels):
        set_row(rows, i, i * pitch, i * y_pitch, 0)
    close_rows(rows, pixels)


@inline
def _project(
    p: Plan, gemm: _Gemm, a: Ptr, rows: Ints, pixels: int, stage: _Stage, first: int, stop: int, y: Ptr
) -> None:
    """Compute the channels `first` up to `stop` of the listed pixels of y."""
    panel = TILE_BYTES // itemsize(y)
    for j in range(first, stop, panel):
        _multiply(gemm, a, rows, pixels, p.window.channels, stage, j, min(panel, stop - j), y + j)
    apply_epilogue(stage.afterwards, y + first, p.y_pitch, pixels, stop - first, y + first, p.y_pitch, 1, 0, first)


@inline
def _source_row(p: Plan, row: int, tap: int) -> int:
    """The source row that a row of outputs reads through a tap, moved to the nearer edge if it is padding."""
    h = p.window.h
    image, j = divmod(row, h.out)
    return image * h.size + clip(j * h.stride - h.before + tap, 0, h.size)


@inline
def _list_terms(p: Plan, first: int, rows: int, ring_start: int, panel: int, step: int, terms: Ints) -> None:
    """List the depthwise convolution's terms. They lie in x, or in a ring that started with row `ring_start`."""
    h, w = p.window.h, p.window.w
    image, j = divmod(first, h.out)
    for _ in range(rows):
        open_row(terms)
        top = j * h.stride - h.before
        for y in range(max(top, 0), min(top + h.taps, h.size)):
            row = image * h.size + y
            place = (row - ring_start) % p.ring_rows * panel if p.inputs else row * p.x_pitch
            add_term(terms, place * w.size, (y - top) * w.taps * step)
        terms = after_row(terms)
        image, j = (image, j + 1) if j + 1 < h.out else (image + 1, 0)


@inline
def _turns(p: Plan, rows: int, channels: int, like: Ptr) -> int:
    """The turns that the prefetchers get while so many rows and channels are filtered."""
    return rows * ceil_div(p.window.w.out, TILE_PIXELS) * (channels // lanes(like))


@inline
def _filter(
    p: Plan, source: Source, terms: Ints, stage: _Stage, first: int, width: int, rows: int, results: Ptr,
    prefetchers: Ints,
) -> None:  # fmt: skip
    """Run the depthwise convolution on `width` channels from the `first`, to which `source` points."""
    w, step, taps = p.window.w, lanes(results), p.window.h.taps * p.window.w.taps
    filters = Filters(stage.weights + first * taps, step, taps * step, 1, _bias_at(stage, first), stage.in_registers)
    outputs = Outputs(results + first, p.pitch, w.out * p.pitch, rows, w.out, width)
    filter_rows(w.taps, w.stride, source, terms, filters, outputs, 0, prefetchers)


@inline
def _expand_and_filter(
    p: Plan, gemm: _Gemm, x: Ptr, expansion: _Stage, depthwise: _Stage, new: Span, ring_start: int, channels: Span,
    rows: int, results: Ptr, scratch: Ptr, prefetchers: Ints,
) -> None:  # fmt: skip
    """Expand the `new` source rows into the rings, and compute some rows of results, a panel of channels at a time."""
    w, words, panel, ring = p.window.w, as_ints(scratch), TILE_BYTES // itemsize(x), scratch + p.ring_at
    slot, pixels = (new.first - ring_start) % p.ring_rows * w.size, new.length * w.size
    unwrapped, stop = min(pixels, p.ring_rows * w.size - slot), channels.first + channels.length
    a, pitch, taps = x + new.first * w.size * p.x_pitch, p.x_pitch, p.window.h.taps * w.taps
    for i in range(unwrapped):
        set_row(words, i, i * pitch, (slot + i) * panel, 0)
    for i in range(unwrapped, pixels):
        set_row(words, i, i * pitch, (i - unwrapped) * panel, 0)
    if pixels:
        close_rows(words, pixels)
    for j in range(channels.first, stop, panel):
        width, source = min(panel, stop - j), Source(ring, panel, lanes(x), -w.before, w.size)
        prefetch(_bias_at(depthwise, j))
        for i in range(j * taps, (j + width) * taps, LINE_BYTES // itemsize(x)):
            prefetch(depthwise.weights + i)
        _multiply(gemm, a, words, pixels, p.inputs, expansion, j, width, ring)
        if unwrapped:
            apply_epilogue(expansion.afterwards, ring + slot * panel, panel, unwrapped, width, ring, 0, 1, 0, j)
        if pixels > unwrapped:
            apply_epilogue(expansion.afterwards, ring, panel, pixels - unwrapped, width, ring, 0, 1, 0, j)
        if not p.outputs:  # the next panel's part of y is a few lines in each pixel, which hardware would not prefetch
            written = rows * w.out if j + panel < stop else 0
            aim(prefetchers, results + (j + panel), written, p.pitch, panel, 1, _turns(p, rows, width, x))
        _filter(p, source, words + p.terms_at, depthwise, j, width, rows, results, prefetchers)
        ring += p.ring_size


@primitive
def _claim(_: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return what it was."""
    return types.int64(counter), lambda c, b, s, args: b.atomic_rmw("add", args[0], I64(1), "monotonic")


@inline
def _take_steps(
    item: Item, p: Plan, gemm: _Gemm, claims: Ints, x: Ptr, y: Ptr, expansion: _Stage, depthwise: _Stage,
    projection: _Stage,
) -> None:  # fmt: skip
    """Take steps from one end of a band, for one block of channels, until the band has none left."""
    v, words, panel = p.window, as_ints(item.scratch), TILE_BYTES // itemsize(x)
    end, block = divmod(item.number, p.blocks)
    all_rows, panels, terms = v.batch * v.h.out, ceil_div(v.channels, panel), words + p.terms_at
    first = block * panels // p.blocks * panel
    width = min((block + 1) * panels // p.blocks * panel, v.channels) - first
    all_steps, (band, goes_up) = ceil_div(all_rows, p.step_rows), divmod(end, 2)
    first_step, stop_step = 2 * band * all_steps // p.ends, min(2 * band + 2, p.ends) * all_steps // p.ends
    step = stop_step - 1 if goes_up else first_step
    ring_start = _source_row(p, step * p.step_rows, 0)
    edge = v.batch * v.h.size if goes_up else 0  # of the source rows that have been expanded
    listed, prefetchers = 0, null(words) if p.inputs and p.outputs else idle(local_ints(PAIR_WORDS))
    while _claim(claims + (band * p.blocks + block)) < stop_step - first_step:
        row, step = step * p.step_rows, step - 1 if goes_up else step + 1
        rows = min(p.step_rows, all_rows - row)
        top, bottom = _source_row(p, row, 0), _source_row(p, row + rows - 1, v.h.taps)
        pixel, pixels, results = row * v.w.out, rows * v.w.out, item.scratch + p.filtered_at
        if p.projected_pixels or not p.outputs:
            results = (item.shared if p.outputs else y) + pixel * p.pitch
        _list_terms(p, row, rows, ring_start, panel, lanes(x), terms)
        if p.inputs:
            top, bottom = (top, min(bottom, edge)) if goes_up else (max(top, edge), bottom)
            new, channels, edge = Span(top, bottom - top), Span(first, width), top if goes_up else bottom
            _expand_and_filter(
                p, gemm, x, expansion, depthwise, new, ring_start, channels, rows, results, item.scratch, prefetchers
            )
        else:
            ahead = p.step_rows * v.h.stride if all_steps > 1 else 0  # the source rows that the next step adds
            coming = x + ((top - ahead if goes_up else bottom) * v.w.size * p.x_pitch + first)
            aim(prefetchers, coming, ahead * v.w.size, p.x_pitch, width, 1, _turns(p, rows, width, x))
            source = Source(x + first, p.x_pitch, lanes(x), -v.w.before, v.w.size)
            _filter(p, source, terms, depthwise, first, width, rows, results, prefetchers)
        sums = results + first
        apply_epilogue(depthwise.afterwards, sums, p.pitch, pixels, width, sums, p.pitch, 1, 0, first)
        if p.outputs and not p.projected_pixels:
            if pixels != listed:
                _list_projected(p, words + p.projected_at, pixels)
                listed = pixels
            _project(p, gemm, results, words + p.projected_at, pixels, projection, 0, p.outputs, y + pixel * p.y_pitch)
        gemm = _Gemm(gemm.microkernel, gemm.ranges, gemm.columns, not p.keeps_weights)


@Kernel
def convolve(
    item: Item, p: Plan, microkernel: int, tables: Ints, claims: Ints, x: Ptr, y: Ptr, expand_weights: Ptr,
    expand_bias: Ptr, expand_epilogue: Ints, filter_weights: Ptr, filter_bias: Ptr, filter_epilogue: Ints,
    project_weights: Ptr, project_bias: Ptr, project_epilogue: Ints,
) -> None:  # fmt: skip
    """Set y. The weights are packed. Only the last stage's epilogue may have operands that vary from pixel to pixel.

    `tables` has one column range and then the columns, for both GEMMs. `claims` counts the steps that have been taken
    in each band and block, and starts as zeros.
    """
    expansion = _stage(expand_weights, expand_bias, expand_epilogue, clamp_of(expand_epilogue))
    depthwise = _stage(filter_weights, filter_bias, filter_epilogue, clamp_of(filter_epilogue))
    projection = _stage(project_weights, project_bias, project_epilogue, in_tile(project_epilogue))
    v, rows = p.window, as_ints(item.scratch) + p.projected_at
    gemm = _Gemm(microkernel, tables, tables + RANGE_WORDS, True)
    if item.phase == 0:
        _take_steps(item, p, gemm, claims, x, y, expansion, depthwise, projection)
        return
    part, block = divmod(item.number, ceil_div(p.outputs, p.projected_channels))
    pixel, first = part * p.projected_pixels, block * p.projected_channels
    pixels = min(p.projected_pixels, v.batch * v.h.out * v.w.out - pixel)
    stop = min(first + p.projected_channels, p.outputs)
    _list_projected(p, rows, pixels)
    _project(p, gemm, item.shared + pixel * p.pitch, rows, pixels, projection, first, stop, y + pixel * p.y_pitch)
