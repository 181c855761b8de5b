"""The GEMMs that follow the backward time loop, over the positions that are not masked.

dx is dz times w_ih. A weight gradient is computed transposed, as x or h times dz, so that neither operand has to be
transposed: x and h are packed as A, in panels that are `TILE_ROWS` features wide, and dz is packed as B. In a
short call, transposing the result would take longer than the GEMM. There dz is A, as it lies, and x and h are B.

A 16-bit result is summed in a float32 stage in the scratch, and then rounded.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import copy_block, copy_run, fill, pack_panels
from hotloop.kernels.cpu.gemm.microkernel import STRETCH, close_rows, row_table_words, set_row
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ints,
    Ptr,
    as_bytes,
    as_ints,
    call,
    is_narrow,
    itemsize,
    prefetch,
    wide_or_null,
)
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, store
from hotloop.kernels.cpu.tuning import LINE_BYTES, TILE_ROWS, TILE_VECTORS

from .parts import Code, multiply_wide_panels, share_of, unblend
from .plan import ROWS_WRITTEN, SUM_VECTORS, Backward, Problem, operand_at, operand_width

_ROWS_TOGETHER = 8  # rows that are packed into A at once; more would evict each other from L1
_ROWS_AHEAD = 8


@inline
def r_slot(q: Problem, gate: int) -> int:
    """The slot in a row of dz that holds the gradient of a gate's recurrent projection."""
    slot = q.gates
    for earlier in range(gate):
        slot += q.apart >> earlier & 1
    return slot if q.apart >> gate & 1 else gate


@inline
def dz_spacing(q: Problem) -> int:
    return 1 if q.hidden >= STRETCH else 0


@inline
def _held(p: Backward, chunk: int) -> int:
    """A chunk's index among those whose dz and packed A are in memory."""
    return chunk & 1 if p.segments > 1 else chunk


@inline
def dz_of(shared: Ptr, p: Backward, t: int) -> Ptr:
    chunk, step = divmod(t, p.chunk)
    return shared + (p.dz_at + (_held(p, chunk) * p.chunk + step) * p.problem.batch * p.dz_pitch)


@inline
def _extent(p: Backward, chunk: int, run: int) -> tuple[int, int, int]:
    """The number of steps in a run, and its range of sequences. A run is one batch block of one time chunk."""
    q = p.problem
    return min(p.chunk, q.steps - chunk * p.chunk), q.batch * run // p.runs, q.batch * (run + 1) // p.runs


@inline
def _list_run(p: Backward, mask: Bytes, chunk: int, run: int, n_pitch: int, t_pitch: int, offsets: Ints) -> int:
    """List the offsets, from the chunk's start, of a run's positions that are not masked. Returns their number."""
    q, count, (steps, low, high) = p.problem, 0, _extent(p, chunk, run)
    mask += chunk * p.chunk * q.mask.t
    for t in range(steps):
        for n in range(low, high):
            offsets[count] = n * n_pitch + t * t_pitch
            count += mask[n * q.mask.n + t * q.mask.t] != 0
    return count


@inline
def _a_panels(shared: Ptr, p: Backward, chunk: int, run: int, operand: int) -> Ptr:
    """A run's packed x, for operand 0, or the packed h that enters one of the turns."""
    before = (_held(p, chunk) * p.runs + run) * operand_at(p, 1 + p.loop.turns)
    return shared + (p.a_panels_at + before + operand_at(p, operand))


@inline
def first_chunk(p: Backward, segment: int) -> int:
    """The earliest time chunk of a segment. Segments are numbered backwards in time."""
    return (p.segments - 1 - segment) * p.segment


@routine
def pack_a_panels(
    scratch: Ptr, shared: Ptr, p: Backward, x: Ptr, hiddens: Ptr, mask: Bytes, segment: int, number: int
) -> None:
    q, offsets, turn_pitch = p.problem, as_ints(scratch), p.problem.batch * p.loop.h_pitch
    rest, run = divmod(number, p.runs)
    chunk, operand = first_chunk(p, segment) + rest // (1 + p.loop.turns), rest % (1 + p.loop.turns)
    if not (p.needs_ih if operand == 0 else p.needs_hr if operand == 2 and q.projection else p.needs_hh):
        return
    n_pitch, t_pitch = (p.loop.h_pitch, p.loop.turns * turn_pitch) if operand else (q.x.n, q.x.t)
    count, start = _list_run(p, mask, chunk, run, n_pitch, t_pitch, offsets), chunk * p.chunk * t_pitch
    width, a_panels = operand_width(p, operand), _a_panels(shared, p, chunk, run, operand)
    if is_narrow(x) and operand == 0:
        _pack_positions(p, x + start, offsets, count, width, a_panels)
    else:
        source = hiddens + (operand - 1) * turn_pitch if operand else wide_or_null(x)
        _pack_positions(p, source + start, offsets, count, width, a_panels)


@inline
def _pack_positions(p: Backward, source: Ptr, offsets: Ints, count: int, width: int, a_panels: Ptr) -> None:
    if p.loop.unpacked:
        for k in range(count):
            pack_panels(source + offsets[k], 0, 1, 1, width, a_panels, count, k)
        return
    for first in range(0, count, _ROWS_TOGETHER):
        a_panel = a_panels
        for j in range(0, width, TILE_ROWS):
            for k in range(first, min(first + _ROWS_TOGETHER, count)):
                prefetch(source + (offsets[min(k + _ROWS_TOGETHER, count - 1)] + j))
                for i in range(0, TILE_ROWS, lanes(source)):
                    if i < width - j:  # a whole vector spills into the next row, which is written later
                        store(a_panel + (k * TILE_ROWS + i), load_first(source + (offsets[k] + j + i), width - j - i))
            a_panel += p.a_panel_size


class _Block(NamedTuple):
    """Some rows and columns of the gradients of w_ih and w_hh. w_hr counts as one more gate of w_hh."""

    gate: int
    unit: int
    units: int
    input: int
    inputs: tuple[int, int]  # how many of x's features and of h's units; 0 where that gradient is not needed


@inline
def _block(p: Backward, number: int) -> _Block:
    q = p.problem
    if number < p.strips:
        rest, strip = divmod(number, ceil_div(q.hidden, p.units))
        part, gate = divmod(rest, q.gates)
        units, of_x, of_h = q.hidden, q.features * p.needs_ih, p.loop.outputs * p.needs_hh
    else:
        part, strip = divmod(number - p.strips, ceil_div(q.projection, p.units))
        gate, units, of_x, of_h = q.gates, q.projection, 0, q.hidden * p.needs_hr
    unit, start = strip * p.units, part * p.inputs
    inputs = (of_x, of_h) if p.loop.unpacked else (clip(of_x - start, 0, p.inputs), clip(of_h - start, 0, p.inputs))
    return _Block(gate, unit, min(p.units, units - unit), start, inputs)


@inline
def _factors(p: Backward, block: _Block, side: int) -> tuple[int, int]:
    """The operand that a block multiplies by, x on side 0 and h on side 1, and where its units are in a row of dz."""
    q = p.problem
    if block.gate == q.gates:
        return 2, p.dout_at + block.unit
    operand, slot = (1 + (block.gate >= q.early_gates), r_slot(q, block.gate)) if side else (0, block.gate)
    return operand, slot * p.loop.padded + block.unit


@inline
def _place(p: Backward, block: _Block, side: int, dw_ih: Ptr, dw_hh: Ptr, dw_hr: Ptr) -> tuple[Ptr, int, int]:
    """The first element of one side of a block, and the strides of its rows and columns."""
    if block.gate == p.problem.gates:
        dw, strides, row = dw_hr, p.dw_hr, block.unit
    else:
        dw, strides = (dw_hh, p.dw_hh) if side else (dw_ih, p.dw_ih)
        row = block.gate * p.problem.hidden + block.unit
    return dw + (row * strides.n + block.input * strides.f), strides.n, strides.f


@inline
def _deliver(p: Backward, block: _Block, sums: Ptr, dw_ih: Ptr, dw_hh: Ptr, dw_hr: Ptr) -> None:
    for side in range(2):
        (dw, row, column), source = _place(p, block, side, dw_ih, dw_hh, dw_hr), sums + side * p.inputs * p.block_pitch
        copy_block(source, p.block_pitch, 1, dw, column, row, block.inputs[side], block.units, 0)


@inline
def _pack_dz(dz: Ptr, offsets: Ints, count: int, width: int, dest: Ptr) -> None:
    step, panel = lanes(dz), TILE_VECTORS * lanes(dz)
    whole = width - width % panel
    for k in range(count):
        row, ahead = dz + offsets[k], dz + offsets[min(k + _ROWS_AHEAD, count - 1)]
        for j in range(0, width, LINE_BYTES // itemsize(dz)):
            prefetch(ahead + j)
        for j in range(0, whole, panel):
            for i in range(0, panel, step):
                store(dest + (j * count + k * panel + i), load(row + (j + i)))
        for i in range(0, width - whole, step):
            store(dest + (whole * count + k * (width - whole) + i), load(row + (whole + i)))


@inline
def _add_run(
    scratch: Ptr, shared: Ptr, p: Backward, product: int, mask: Bytes, block: _Block, chunk: int, run: int, sums: Ptr
) -> None:
    q, rows, b, packed = p.problem, as_ints(scratch), scratch + p.b_at, -1
    offsets, columns = rows + row_table_words(p.inputs), as_ints(shared) + 2 * q.gates * q.hidden
    panel, width = TILE_VECTORS * lanes(b), round_up(block.units, lanes(b))
    count = _list_run(p, mask, chunk, run, p.dz_pitch, q.batch * p.dz_pitch, offsets)
    for side in range(2):
        operand, column = _factors(p, block, side)
        inputs, c = block.inputs[side], sums + side * p.inputs * p.block_pitch
        if count and inputs:
            if column != packed:
                _pack_dz(dz_of(shared, p, chunk * p.chunk) + column, offsets, count, width, b)
                packed = column
            for i in range(inputs):
                set_row(rows, i, i // TILE_ROWS * p.a_panel_size + i % TILE_ROWS, i * p.block_pitch, 0)
            close_rows(rows, inputs)
            a = _a_panels(shared, p, chunk, run, operand) + block.input // TILE_ROWS * p.a_panel_size
            multiply_wide_panels(a, rows, inputs, columns, count, b, panel, c, width, 1, product, TILE_ROWS, 0)


@routine
def weight_gradient(
    scratch: Ptr, shared: Ptr, p: Backward, product: int, mask: Bytes, dw_ih: Ptr, dw_hh: Ptr, dw_hr: Ptr, segment: int,
    number: int,
) -> None:  # fmt: skip
    """Add one segment's terms to one split-K slice of one block of the weight gradients."""
    block, size = _block(p, number // p.slices), 2 * p.inputs * p.block_pitch
    sums = scratch + p.block_at if p.block_at else shared + (p.blocks_at + number * size)
    if segment == 0:
        fill(sums, size, 0.0)
    for chunk in range(first_chunk(p, segment) + p.segment - 1, first_chunk(p, segment) - 1, -1):
        for run in range(number % p.slices, p.runs, p.slices):
            _add_run(scratch, shared, p, product, mask, block, chunk, run, sums)
    if p.slices == 1 and segment == p.segments - 1:
        _deliver(p, block, sums, dw_ih, dw_hh, dw_hr)


@routine
def write_weight_rows(
    scratch: Ptr, shared: Ptr, p: Backward, product: int, mask: Bytes, dw_ih: Ptr, dw_hh: Ptr, dw_hr: Ptr, number: int
) -> None:
    """Compute one block of a short call's weight gradients, which is some whole rows, in its place."""
    block, rows, dz, panel = _block(p, number), as_ints(scratch), dz_of(shared, p, 0), TILE_VECTORS * lanes(shared)
    positions = rows + row_table_words(ROWS_WRITTEN)
    count = _list_run(p, mask, 0, 0, p.dz_pitch, p.problem.batch * p.dz_pitch, positions)
    for side in range(2):
        (operand, column), (dw, pitch, _) = _factors(p, block, side), _place(p, block, side, dw_ih, dw_hh, dw_hr)
        b, width = _a_panels(shared, p, 0, 0, operand), block.inputs[side]
        for first in range(0, block.units if width else 0, ROWS_WRITTEN):
            height, c, c_pitch = min(ROWS_WRITTEN, block.units - first), wide_or_null(dw) + first * pitch, pitch
            if is_narrow(dw):
                c, c_pitch = scratch + p.stage_at, spread_pitch(width, itemsize(scratch))
            for i in range(height):
                set_row(rows, i, column + first + i, i * c_pitch, 0)
                fill(c + i * c_pitch, 0 if count else width, 0.0)
            close_rows(rows, height)
            multiply_wide_panels(dz, rows, height, positions, count, b, panel, c, width, 0, product, 0, 0)
            if is_narrow(dw):
                copy_block(c, c_pitch, 1, dw + first * pitch, pitch, 1, height, width, 0)


@routine
def add_slices(shared: Ptr, p: Backward, dw_ih: Ptr, dw_hh: Ptr, dw_hr: Ptr, number: int) -> None:
    size = 2 * p.inputs * p.block_pitch
    sums = shared + (p.blocks_at + number * p.slices * size)
    for part in range(1, p.slices):
        copy_block(sums + part * size, 0, 1, sums, 0, 1, 1, size, 1)
    _deliver(p, _block(p, number), sums, dw_ih, dw_hh, dw_hr)


@routine
def input_gradient(
    scratch: Ptr, shared: Ptr, p: Backward, code: Code, mask: Bytes, w_ih: Ptr, dx: Ptr, segment: int, number: int
) -> None:
    """Compute one block of `dx = dz @ w_ih`, with zeros at the masked positions."""
    q, rows, count = p.problem, as_ints(scratch), 0
    rest, run = divmod(number, p.runs)
    rest, column = divmod(rest, ceil_div(q.features, p.dx_columns))
    chunk, first = divmod(rest, ceil_div(p.depth, p.dx_rows))
    chunk, first, column = first_chunk(p, segment) + chunk, first * p.dx_rows, column * p.dx_columns
    width, terms = min(p.dx_columns, q.features - column), q.gates * q.hidden
    steps, low, high = _extent(p, chunk, run)
    t, n = first // (high - low), low + first % (high - low)
    mask, dx = mask + chunk * p.chunk * q.mask.t, dx + (chunk * p.chunk * p.dx.t + column)
    places, stage_pitch = rows + row_table_words(p.dx_rows), spread_pitch(p.dx_columns, itemsize(scratch))
    c = scratch + p.stage_at if is_narrow(dx) else wide_or_null(dx)
    for _ in range(min(p.dx_rows, steps * (high - low) - first)):
        places[count] = place = n * p.dx.n + t * p.dx.t
        if mask[n * q.mask.n + t * q.mask.t]:
            set_row(rows, count, (t * q.batch + n) * p.dz_pitch, count * stage_pitch if is_narrow(dx) else place, 0)
            count += 1
        else:
            fill(dx + place, width, 0.0)
        t, n = (t + 1, low) if n + 1 == high else (t, n + 1)
    if not count:
        return
    close_rows(rows, count)
    dz, columns, spacing = dz_of(shared, p, chunk * p.chunk), as_ints(shared), dz_spacing(q)
    panel, product = TILE_VECTORS * lanes(dx), code.product
    if p.loop.unpacked:
        panel, product = (p.loop.panel, code.step_product) if p.depth == 1 else (panel, product)
        w, row, step, room = as_bytes(w_ih + column * q.w_ih.f), q.w_ih.n, q.w_ih.f, scratch + p.b_at
        call(code.unpacked, dz, rows, count, columns, terms, w, row, step, panel, c, width, 0, product, spacing, room)
    else:
        b = shared + (p.ih_at + column * terms)
        multiply_wide_panels(dz, rows, count, columns, terms, b, panel, c, width, 0, product, spacing, 0)
    for i in range(count if is_narrow(dx) else 0):
        copy_run(c + i * stage_pitch, dx + places[i], width)


@routine
def sum_params(scratch: Ptr, shared: Ptr, p: Backward, dparams: Ptr, number: int) -> None:
    """Add up the per-sequence gradients of the cell's params, for one range of units."""
    q, low, sums = p.problem, number * SUM_VECTORS * lanes(shared), scratch + p.b_at
    units = min(SUM_VECTORS * lanes(shared), p.loop.padded - low)
    fill(sums, units * q.params, 0.0)
    for group in range(p.loop.groups):
        share = share_of(q, p.loop, group, 0, 1)
        for n in range(share.first, share.stop):
            partial = shared + (p.dparams_at + share.gaps + (n * p.loop.padded + low) * q.params)
            copy_block(partial, 0, 1, sums, 0, 1, 1, units * q.params, 1)
    unblend(sums, q.params, dparams + low, q.hidden, q.params, 0, units, q.hidden - low)
