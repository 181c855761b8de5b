"""The GEMMs that follow the backward time loop, over the positions that are not masked.

dx is dz times w_ih. A weight gradient is computed transposed, as x or h times dz, so that neither operand has to be
transposed: x and h are packed as A, in panels that are `TILE_ROWS` features wide, and dz is packed as B.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.gemm.microkernel import STRETCH, close_rows, row_table_words, set_row
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, as_ints, itemsize, prefetch
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, store
from hotloop.kernels.cpu.tuning import LINE_BYTES, TILE_ROWS, TILE_VECTORS

from .parts import multiply_panels, share_of, unblend
from .plan import SUM_VECTORS, Backward, Problem, a_panel_count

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
    """A run's packed A. Operand 0 is x, and the others are the h that enters each stage."""
    of_x, of_h = a_panel_count(p.problem.features), a_panel_count(p.problem.hidden)
    before = (_held(p, chunk) * p.runs + run) * (of_x + p.loop.stages * of_h)
    return shared + (p.a_panels_at + (before + (of_x + (operand - 1) * of_h if operand else 0)) * p.a_panel_size)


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
    chunk, operand = first_chunk(p, segment) + rest // (1 + p.loop.stages), rest % (1 + p.loop.stages)
    if not (p.needs_hh if operand else p.needs_ih):
        return
    source, width = (hiddens + (operand - 1) * turn_pitch, q.hidden) if operand else (x, q.features)
    n_pitch, t_pitch = (p.loop.h_pitch, p.loop.stages * turn_pitch) if operand else (q.x.n, q.x.t)
    source += chunk * p.chunk * t_pitch
    count, a_panels = (
        _list_run(p, mask, chunk, run, n_pitch, t_pitch, offsets),
        _a_panels(shared, p, chunk, run, operand),
    )
    for first in range(0, count, _ROWS_TOGETHER):
        a_panel = a_panels
        for j in range(0, width, TILE_ROWS):
            for k in range(first, min(first + _ROWS_TOGETHER, count)):
                prefetch(source + (offsets[min(k + _ROWS_TOGETHER, count - 1)] + j))
                for i in range(0, TILE_ROWS, lanes(x)):
                    if i < width - j:  # a whole vector spills into the next row, which is written later
                        store(a_panel + (k * TILE_ROWS + i), load_first(source + (offsets[k] + j + i), width - j - i))
            a_panel += p.a_panel_size


class _Block(NamedTuple):
    gate: int
    unit: int
    units: int
    input: int
    inputs: tuple[int, int]  # how many of x's features and of h's units; 0 where that gradient is not needed


@inline
def _block(p: Backward, number: int) -> _Block:
    q = p.problem
    rest, strip = divmod(number, ceil_div(q.hidden, p.units))
    part, gate = divmod(rest, q.gates)
    unit, start = strip * p.units, part * p.inputs
    inputs = clip(q.features * p.needs_ih - start, 0, p.inputs), clip(q.hidden * p.needs_hh - start, 0, p.inputs)
    return _Block(gate, unit, min(p.units, q.hidden - unit), start, inputs)


@inline
def _deliver(p: Backward, block: _Block, sums: Ptr, dw_ih: Ptr, dw_hh: Ptr) -> None:
    for side in range(2):
        dw, strides = (dw_hh, p.dw_hh) if side else (dw_ih, p.dw_ih)
        dw += (block.gate * p.problem.hidden + block.unit) * strides.n + block.input * strides.f
        source = sums + side * p.inputs * p.block_pitch
        copy_block(source, p.block_pitch, 1, dw, strides.f, strides.n, block.inputs[side], block.units, 0)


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
        operand, slot = (1 + (block.gate >= q.early_gates), r_slot(q, block.gate)) if side else (0, block.gate)
        inputs, c = block.inputs[side], sums + side * p.inputs * p.block_pitch
        if count and inputs:
            if slot != packed:
                dz, packed = dz_of(shared, p, chunk * p.chunk) + (slot * p.loop.padded + block.unit), slot
                _pack_dz(dz, offsets, count, width, b)
            for i in range(inputs):
                set_row(rows, i, i // TILE_ROWS * p.a_panel_size + i % TILE_ROWS, i * p.block_pitch, 0)
            close_rows(rows, inputs)
            a = _a_panels(shared, p, chunk, run, operand) + block.input // TILE_ROWS * p.a_panel_size
            multiply_panels(a, rows, inputs, columns, count, b, panel, c, width, 1, product, TILE_ROWS, 0)


@routine
def weight_gradient(
    scratch: Ptr, shared: Ptr, p: Backward, product: int, mask: Bytes, dw_ih: Ptr, dw_hh: Ptr, segment: int, number: int
) -> None:
    """Add one segment's terms to one split-K slice of one block of the weight gradients."""
    block, size = _block(p, number // p.slices), 2 * p.inputs * p.block_pitch
    sums = scratch + p.block_at if p.block_at else shared + (p.blocks_at + number * size)
    if segment == 0:
        fill(sums, size, 0.0)
    for chunk in range(first_chunk(p, segment) + p.segment - 1, first_chunk(p, segment) - 1, -1):
        for run in range(number % p.slices, p.runs, p.slices):
            _add_run(scratch, shared, p, product, mask, block, chunk, run, sums)
    if p.slices == 1 and segment == p.segments - 1:
        _deliver(p, block, sums, dw_ih, dw_hh)


@routine
def add_slices(shared: Ptr, p: Backward, dw_ih: Ptr, dw_hh: Ptr, number: int) -> None:
    size = 2 * p.inputs * p.block_pitch
    sums = shared + (p.blocks_at + number * p.slices * size)
    for part in range(1, p.slices):
        copy_block(sums + part * size, 0, 1, sums, 0, 1, 1, size, 1)
    _deliver(p, _block(p, number), sums, dw_ih, dw_hh)


@routine
def input_gradient(
    scratch: Ptr, shared: Ptr, p: Backward, product: int, mask: Bytes, dx: Ptr, segment: int, number: int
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
    for _ in range(min(p.dx_rows, steps * (high - low) - first)):
        if mask[n * q.mask.n + t * q.mask.t]:
            set_row(rows, count, (t * q.batch + n) * p.dz_pitch, n * p.dx.n + t * p.dx.t, 0)
            count += 1
        else:
            fill(dx + (n * p.dx.n + t * p.dx.t), width, 0.0)
        t, n = (t + 1, low) if n + 1 == high else (t, n + 1)
    if count:
        close_rows(rows, count)
        dz, b, panel = dz_of(shared, p, chunk * p.chunk), shared + (p.ih_at + column * terms), TILE_VECTORS * lanes(dx)
        multiply_panels(dz, rows, count, as_ints(shared), terms, b, panel, dx, width, 0, product, dz_spacing(q), 0)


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
