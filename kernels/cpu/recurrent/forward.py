"""The forward time loop of every cell.

Phase 0 packs the weights, with their gates blended, unless the call is short. Phase 1 runs the loop. The input GEMM is
done for a whole time chunk at once: by the loop's item, or by helper items while the loop is still in the previous
chunk. In each step, the loop takes a piece of its units through the recurrent GEMM and then through the cell, while the
result is in L1. A projection is one more turn of the step: a GEMM without a cell.

The GEMMs take only the sequences that are not masked, so a masked step reads no input and costs one copy.

A 16-bit x is widened into the scratch, a time chunk at once. The state is float32 from step to step, and is rounded as
it is copied to y. Panels may have 16 or 8 bits, which the micro-kernel widens as it loads them.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import copy_block, copy_run, fill
from hotloop.kernels.cpu.gemm.microkernel import close_rows, set_row
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ptr,
    address_of,
    as_bytes,
    as_ints,
    call,
    is_narrow,
    itemsize,
    local_ints,
    null,
    stored_like,
    wide_or_null,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes

from .cell import FORWARD_ARRAYS
from .parts import Code, Share, blend, gates_of, get_state, multiply_panels, piece_at, set_array, set_state, share_of
from .plan import Forward, Matrix

_ARRAY_WORDS = 2 * FORWARD_ARRAYS
W_IH, W_HH, W_HR = range(3)


class _Weights(NamedTuple):
    plain: Bytes
    panels: Bytes  # null if they are not packed
    scales: Ptr  # of the rows of int8 weights; or null


@routine
def _pack_units(w: Ptr, dest: Ptr, m: Matrix, low: int, count: int) -> None:
    step = lanes(dest)
    padded = round_up(m.units, step)
    for unit in range(low, min(low + count, padded), step):
        for gate in range(m.gates):
            column = unit * m.gates + gate * step
            start = column - column % m.panel
            source = w + (m.first_row + gate * m.units + unit) * m.row
            to, pitch = dest + (m.packed_at + start * m.terms + column - start), min(m.panel, m.gates * padded - start)
            copy_block(source, m.column, m.row, to, pitch, 1, m.terms, min(step, m.units - unit), 0)


@inline
def _pack_matrix(w: Ptr, dest: Ptr, m: Matrix, low: int, count: int) -> None:
    """`_pack_units` into panels of the plan's itemsize, which is that of `w` or that of `dest`."""
    if is_narrow(w) and m.itemsize == itemsize(w):
        _pack_units(w, stored_like(dest, w), m, low, count)
    else:
        _pack_units(w, dest, m, low, count)


@inline
def _pack(w: Ptr, dest: Ptr, p: Forward, which: int, low: int, count: int) -> None:
    """Pack some units of one of the three weight matrices. Each turn of a step has a packed B of its own."""
    if which != W_HR:
        _pack_matrix(w, dest, p.hh if which == W_HH else p.ih, low, count)
    if which != (W_HH if p.problem.projection else W_HR):
        _pack_matrix(w, dest, p.late_ih if which == W_IH else p.late_hh, low, count)


@Kernel
def pack(item: Item, p: Forward, which: int, w: Ptr, dest: Ptr) -> None:
    """Pack one weight matrix as phase 0 of `forward` would, into memory that the caller keeps."""
    _pack(w, dest, p, which, item.number * p.pack_units, p.pack_units)


@inline
def _weights(item: Item, p: Forward, w: Ptr, snapshot: Bytes, scales: Ptr, at: int) -> _Weights:
    panels = snapshot if address_of(snapshot) or p.loop.unpacked else as_bytes(item.shared + at)
    return _Weights(as_bytes(w), panels, scales)


@inline
def _multiply(
    scratch: Ptr, shared: Ptr, p: Forward, code: Code, product: int, a: Ptr, count: int, m: Matrix, w: _Weights,
    unit: int, units: int, c: Ptr, turned: int,
) -> None:  # fmt: skip
    """The GEMM of the `count` rows that the scratch lists with the columns of B for `units` units from `unit` on."""
    rows, columns = as_ints(scratch), as_ints(shared)
    if address_of(w.panels):
        b, width = w.panels + (m.packed_at + unit * m.gates * m.terms) * m.itemsize, units * m.gates
        scales = scratch + p.scales_at if address_of(w.scales) else w.scales
        if address_of(scales):
            blend(w.scales + (m.first_row + unit), m.units, m.gates, scales, m.gates, 0, units, m.units - unit)
        multiply_panels(
            a, rows, count, columns, m.terms, b, m.itemsize, scales, m.panel, c, width, 0, product, 1, turned
        )
    else:
        call(code.unpacked, a, rows, count, m, w.plain, unit, unit + units, c)


@inline
def _inputs_of(shared: Ptr, p: Forward, t: int) -> Ptr:
    """The first sequence's input projection at step t. With helpers, the chunks are double-buffered."""
    chunk, step = divmod(t, p.chunk)
    return shared + (p.inputs_at + ((chunk & 1 if p.helpers else 0) * p.problem.batch * p.chunk + step) * p.input_pitch)


@routine
def _multiply_inputs(
    scratch: Ptr, shared: Ptr, p: Forward, code: Code, x: Ptr, mask: Bytes, w: Bytes, panels: Bytes, scales: Ptr,
    start: int, first: int, stop: int, low: int, high: int,
) -> None:  # fmt: skip
    """The input GEMM of the time chunk that starts at step `start`, for some sequences and units."""
    q, rows, count, steps = p.problem, as_ints(scratch), 0, min(p.chunk, p.problem.steps - start)
    for n in range(first, stop):
        at, copy = n * q.x.n + start * q.x.t, p.x_at + (n - first) * steps * q.features
        if p.x_at:
            copy_block(x + at, q.x.t, q.x.f, scratch + copy, q.features, 1, steps, q.features, 0)
        for t in range(steps):
            if mask[n * q.mask.n + (start + t) * q.mask.t]:
                row = copy + t * q.features if p.x_at else at + t * q.x.t
                set_row(rows, count, row, (n * p.chunk + t) * p.input_pitch, 0)
                count += 1
    if count:
        close_rows(rows, count)
        a, weights = scratch if p.x_at else wide_or_null(x), _Weights(w, panels, scales)
        for stage in range(p.loop.stages):
            (gate, gates), m = gates_of(q, stage), p.late_ih if stage else p.ih
            c = _inputs_of(shared, p, start) + (gate * p.loop.padded + low * gates)
            _multiply(scratch, shared, p, code, code.product, a, count, m, weights, low, high - low, c, 0)


@inline
def _list_sequences(
    item: Item, p: Forward, share: Share, mask: Bytes, h: Ptr, new_h: Ptr, h_pitch: int, c_pitch: int, y: Ptr
) -> int:
    """List the sequences that take this step, and carry or reset the masked ones. `mask` and `y` are the step's."""
    q, rows, listed, count = p.problem, as_ints(item.scratch), as_ints(item.scratch + p.loop.listed_at), 0
    low, width = share.h_low, share.h_high - share.h_low
    for n in range(share.first, share.stop):
        if mask[n * q.mask.n]:
            set_row(rows, count, n * h_pitch, (n - share.first) * c_pitch, 0)
            listed[count] = n
            count += 1
            continue
        fill(y + (n * p.y.n + low), min(width, p.loop.outputs - low), 0.0)
        if q.reset:
            fill(new_h + (n * h_pitch + low), width, 0.0)
            state = item.shared + (p.state_at + share.gaps + (n * p.loop.padded + share.low) * q.registers)
            fill(state, (share.high - share.low) * q.registers, 0.0)
        else:
            copy_run(h + (n * h_pitch + low), new_h + (n * h_pitch + low), width)
    if count:
        close_rows(rows, count)
    return count


@inline
def _advance(
    item: Item, p: Forward, code: Code, share: Share, t: int, stage: int, count: int, w: _Weights, h: Ptr, new_h: Ptr,
    h_pitch: int, keep: Ptr, eps: float,
) -> None:  # fmt: skip
    """Take the listed sequences through one stage: the recurrent GEMM, and then the cell."""
    q, loop, arrays = p.problem, p.loop, local_ints(_ARRAY_WORDS)
    listed, m = as_ints(item.scratch + loop.listed_at), p.late_hh if stage else p.hh
    (gate, gates), x_pitch, kept_pitch = gates_of(q, stage), p.chunk * p.input_pitch, p.training * loop.kept_pitch
    x, r = _inputs_of(item.shared, p, t) + gate * loop.padded, item.scratch + p.r_at
    keep += (t * loop.stages + stage) * q.batch * kept_pitch
    for offset in range(0, share.high - share.low, loop.piece):
        unit, units = piece_at(loop, share.low, share.high, t & 1, offset)
        _multiply(item.scratch, item.shared, p, code, code.step_product, h, count, m, w, unit, units, r, t & 1)
        for i in range(count * q.normalise):
            n, room = listed[i], p.training * (loop.padded + lanes(h))
            to = keep + (n * kept_pitch + q.kept * loop.padded) if p.training else r + loop.rows * p.r_pitch
            call(code.normalise, x + n * x_pitch, q.hidden, eps, to)
            call(code.normalise, r + (n - share.first) * p.r_pitch, q.hidden, eps, to + room)
        set_array(arrays, 0, x + unit * gates, x_pitch)
        set_array(arrays, 1, r + -share.first * p.r_pitch, p.r_pitch)
        set_array(arrays, 2, h + unit, h_pitch)
        set_array(arrays, 3, item.shared + (p.state_at + share.gaps + unit * q.registers), loop.padded * q.registers)
        set_array(arrays, 4, item.scratch + (loop.params_at + unit * q.params), 0)
        set_array(arrays, 5, new_h + unit, h_pitch)
        set_array(arrays, 6, keep + unit * q.kept if p.training else null(keep), kept_pitch)
        call(code.second_stage if stage else code.first_stage, h, arrays, listed, count, units)


@inline
def _turns(p: Forward, iteration: int) -> tuple[int, int]:
    """The range of turns in an iteration. Turn -1 sets the initial state."""
    turns, length = p.problem.steps * p.loop.turns, p.chunk * p.loop.turns if p.helpers else 1
    if p.helpers or p.loop.blocks > 1:
        return max((iteration - 1) * length, -1), min(iteration * length, turns)
    return -1, turns


@Kernel
def forward(
    item: Item, p: Forward, code: Code, x: Ptr, mask: Bytes, w_ih: Ptr, w_hh: Ptr, w_hr: Ptr, ih_panels: Bytes,
    hh_panels: Bytes, hr_panels: Bytes, ih_scales: Ptr, hh_scales: Ptr, hr_scales: Ptr, params: Ptr, eps: float,
    h0: Ptr, state0: Ptr, y: Ptr, last_h: Ptr, last_state: Ptr, saved: Ptr,
) -> None:  # fmt: skip
    """The forward kernel. The panels are what `pack` made, or null, and int8 ones have scales.

    Weights that have panels are not read. Only training needs `saved`.
    """
    q, loop, (phase, iteration, number, scratch, shared) = p.problem, p.loop, item
    if phase == 0:
        for k in range(max(q.features, q.hidden, q.projection) * (number == 0)):
            as_ints(shared)[k] = k
        low, count = number * p.pack_units, 0 if loop.unpacked else p.pack_units
        if not address_of(ih_panels):
            _pack(w_ih, shared + p.ih_at, p, W_IH, low, count)
        if not address_of(hh_panels):
            _pack(w_hh, shared + p.hh_at, p, W_HH, low, count)
        if q.projection and not address_of(hr_panels):
            _pack(w_hr, shared + p.hr_at, p, W_HR, low, count)
        return
    plain_ih, packed_ih, _ = _weights(item, p, w_ih, ih_panels, ih_scales, p.ih_at)
    hh = _weights(item, p, w_hh, hh_panels, hh_scales, p.hh_at)
    group, block = divmod(number, loop.blocks + p.helpers)
    helping = block >= loop.blocks
    share = share_of(q, loop, group, block - helping, p.helpers if helping else loop.blocks)
    first, stop, low, high, h_low, h_high, gaps = share
    (begin, end), listed, h_width = (
        _turns(p, iteration),
        as_ints(scratch + loop.listed_at),
        min(h_high, loop.outputs) - h_low,
    )
    if helping:
        start = iteration * p.chunk
        if start < q.steps:
            _multiply_inputs(
                scratch, shared, p, code, x, mask, plain_ih, packed_ih, ih_scales, start, first, stop, low, high
            )
        return
    blend(params, q.hidden, q.params, scratch + loop.params_at, q.params, low, high, q.hidden)
    if p.training:
        hiddens, h_pitch, turn_pitch, wrap = saved, loop.h_pitch, q.batch * loop.h_pitch, -1
    else:  # double-buffered: two rows for each sequence
        hiddens, h_pitch, turn_pitch, wrap = shared + (p.ring_at + gaps), 2 * loop.h_pitch, loop.h_pitch, 1
    state, state_pitch = shared + (p.state_at + gaps), q.registers * loop.padded
    for turn in range(begin, end):
        h, new_h = hiddens + (turn & wrap) * turn_pitch, hiddens + (turn + 1 & wrap) * turn_pitch
        t, stage = divmod(turn, loop.turns)
        if turn < 0:
            for n in range(first, stop):
                set_state(q, share, n, new_h + n * h_pitch, state + n * state_pitch, h0, state0)
        else:
            if stage == 0 and not p.helpers and t % p.chunk == 0:
                _multiply_inputs(
                    scratch, shared, p, code, x, mask, plain_ih, packed_ih, ih_scales, t, first, stop, low, high
                )
            c_pitch = p.r_pitch if stage < loop.stages else h_pitch
            count = _list_sequences(item, p, share, mask + t * q.mask.t, h, new_h, h_pitch, c_pitch, y + t * p.y.t)
            if count and stage < loop.stages:
                _advance(item, p, code, share, t, stage, count, hh, h, new_h, h_pitch, saved + loop.kept_at, eps)
            elif count and h_width:
                hr = _weights(item, p, w_hr, hr_panels, hr_scales, p.hr_at)
                product, c = code.projection_product, new_h + (first * h_pitch + h_low)
                _multiply(scratch, shared, p, code, product, h, count, p.late_hh, hr, h_low, h_width, c, t & 1)
            for i in range(count * (stage == loop.turns - 1)):
                n = listed[i]
                copy_run(new_h + (n * h_pitch + h_low), y + (n * p.y.n + t * p.y.t + h_low), h_width)
        if turn == q.steps * loop.turns - 1:
            for n in range(first, stop):
                get_state(q, share, n, new_h + n * h_pitch, state + n * state_pitch, last_h, last_state)
