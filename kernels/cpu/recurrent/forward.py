"""The forward time loop of every cell.

Phase 0 packs the weights, with their gates blended. Phase 1 runs the loop. The input GEMM is done for a whole time
chunk at once: by the loop's item, or by helper items while the loop is still in the previous chunk. In each step, the
loop takes a piece of its units through the recurrent GEMM and then through the cell, while the result is in L1.

The GEMMs take only the sequences that are not masked, so a masked step reads no input and costs one copy.
"""

from hotloop.kernels.cpu.copying import copy_block, copy_run, fill
from hotloop.kernels.cpu.gemm.microkernel import close_rows, set_row
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Bytes, Ptr, address_of, as_ints, call, local_ints, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes

from .cell import FORWARD_ARRAYS
from .parts import Code, Share, blend, gates_of, get_state, multiply_panels, piece_at, set_array, set_state, share_of
from .plan import Forward

_ARRAY_WORDS = 2 * FORWARD_ARRAYS


@routine
def _pack_units(w: Ptr, dest: Ptr, p: Forward, recurrent: int, number: int) -> None:
    """Pack one item's units of w_hh or w_ih. Each stage has a packed B, whose columns are in blended order."""
    q, padded, step = p.problem, p.loop.padded, lanes(dest)
    terms, panel, strides = (q.hidden, p.loop.panel, q.w_hh) if recurrent else (q.features, p.input_panel, q.w_ih)
    for unit in range(number * p.pack_units, min((number + 1) * p.pack_units, padded), step):
        for gate in range(q.gates):
            first, gates = gates_of(q, gate >= q.early_gates)
            column = unit * gates + (gate - first) * step
            start = column - column % panel
            source, to = (
                w + (gate * q.hidden + unit) * strides.n,
                dest + ((first * padded + start) * terms + column - start),
            )
            copy_block(
                source,
                strides.f,
                strides.n,
                to,
                min(panel, gates * padded - start),
                1,
                terms,
                min(step, q.hidden - unit),
                0,
            )


@Kernel
def pack(item: Item, p: Forward, recurrent: int, w: Ptr, dest: Ptr) -> None:
    """Pack one weight matrix as phase 0 of `forward` would, into memory that the caller keeps."""
    _pack_units(w, dest, p, recurrent, item.number)


@inline
def _inputs_of(shared: Ptr, p: Forward, t: int) -> Ptr:
    """The first sequence's input projection at step t. With helpers, the chunks are double-buffered."""
    chunk, step = divmod(t, p.chunk)
    return shared + (p.inputs_at + ((chunk & 1 if p.helpers else 0) * p.problem.batch * p.chunk + step) * p.input_pitch)


@routine
def _multiply_inputs(
    scratch: Ptr, shared: Ptr, p: Forward, product: int, x: Ptr, mask: Bytes, panels: Ptr, start: int, first: int,
    stop: int, low: int, high: int,
) -> None:  # fmt: skip
    """The input GEMM of the time chunk that starts at step `start`, for some sequences and units."""
    q, rows, count, steps = p.problem, as_ints(scratch), 0, min(p.chunk, p.problem.steps - start)
    for n in range(first, stop):
        at, copy = n * q.x.n + start * q.x.t, p.x_at + (n - first) * steps * q.features
        if q.x.f != 1:
            copy_block(x + at, q.x.t, q.x.f, scratch + copy, q.features, 1, steps, q.features, 0)
        for t in range(steps):
            if mask[n * q.mask.n + (start + t) * q.mask.t]:
                row = at + t * q.x.t if q.x.f == 1 else copy + t * q.features
                set_row(rows, count, row, (n * p.chunk + t) * p.input_pitch, 0)
                count += 1
    if count:
        close_rows(rows, count)
        for stage in range(p.loop.stages):
            gate, gates = gates_of(q, stage)
            a, column = x if q.x.f == 1 else scratch, gate * p.loop.padded + low * gates
            b, c, width = panels + column * q.features, _inputs_of(shared, p, start) + column, (high - low) * gates
            multiply_panels(a, rows, count, as_ints(shared), q.features, b, p.input_panel, c, width, 0, product, 1, 0)


@inline
def _list_sequences(item: Item, p: Forward, share: Share, mask: Bytes, h: Ptr, new_h: Ptr, h_pitch: int, y: Ptr) -> int:
    """List the sequences that take this step, and carry or reset the masked ones. `mask` and `y` are the step's."""
    q, rows, listed, count = p.problem, as_ints(item.scratch), as_ints(item.scratch + p.loop.listed_at), 0
    low, width = share.low, share.high - share.low
    for n in range(share.first, share.stop):
        if mask[n * q.mask.n]:
            set_row(rows, count, n * h_pitch, (n - share.first) * p.r_pitch, 0)
            listed[count] = n
            count += 1
            continue
        fill(y + (n * p.y.n + low), min(width, q.hidden - low), 0.0)
        if q.reset:
            fill(new_h + (n * h_pitch + low), width, 0.0)
            fill(
                item.shared + (p.state_at + share.gaps + (n * p.loop.padded + low) * q.registers),
                width * q.registers,
                0.0,
            )
        else:
            copy_run(h + (n * h_pitch + low), new_h + (n * h_pitch + low), width)
    if count:
        close_rows(rows, count)
    return count


@inline
def _advance(
    item: Item, p: Forward, code: Code, share: Share, turn: int, count: int, panels: Ptr, h: Ptr, new_h: Ptr,
    h_pitch: int, keep: Ptr, eps: float,
) -> None:  # fmt: skip
    """Take the listed sequences through one turn: the recurrent GEMM, and then the cell."""
    q, loop, arrays = p.problem, p.loop, local_ints(_ARRAY_WORDS)
    rows, listed, (t, stage) = as_ints(item.scratch), as_ints(item.scratch + loop.listed_at), divmod(turn, loop.stages)
    (gate, gates), x_pitch, kept_pitch = gates_of(q, stage), p.chunk * p.input_pitch, p.training * loop.kept_pitch
    x, r = _inputs_of(item.shared, p, t) + gate * loop.padded, item.scratch + p.r_at
    keep += turn * q.batch * kept_pitch
    for offset in range(0, share.high - share.low, loop.piece):
        unit, units = piece_at(loop, share, t & 1, offset)
        b = panels + (gate * loop.padded + unit * gates) * q.hidden
        multiply_panels(
            h,
            rows,
            count,
            as_ints(item.shared),
            q.hidden,
            b,
            loop.panel,
            r,
            units * gates,
            0,
            code.step_product,
            1,
            t & 1,
        )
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
    turns, length = p.problem.steps * p.loop.stages, p.chunk * p.loop.stages if p.helpers else 1
    if p.helpers or p.loop.blocks > 1:
        return max((iteration - 1) * length, -1), min(iteration * length, turns)
    return -1, turns


@Kernel
def forward(
    item: Item, p: Forward, code: Code, x: Ptr, mask: Bytes, w_ih: Ptr, w_hh: Ptr, ih_panels: Ptr, hh_panels: Ptr,
    params: Ptr, eps: float, h0: Ptr, state0: Ptr, y: Ptr, last_h: Ptr, last_state: Ptr, saved: Ptr,
) -> None:  # fmt: skip
    """The forward kernel. The panels are what `pack` made, or null to pack them here. Only training needs `saved`."""
    q, loop, (phase, iteration, number, scratch, shared) = p.problem, p.loop, item
    if phase == 0:
        for k in range(max(q.features, q.hidden) * (number == 0)):
            as_ints(shared)[k] = k
        if not address_of(ih_panels):
            _pack_units(w_ih, shared + p.ih_at, p, 0, number)
        if not address_of(hh_panels):
            _pack_units(w_hh, shared + p.hh_at, p, 1, number)
        return
    ih_panels = ih_panels if address_of(ih_panels) else shared + p.ih_at
    hh_panels = hh_panels if address_of(hh_panels) else shared + p.hh_at
    group, block = divmod(number, loop.blocks + p.helpers)
    helping = block >= loop.blocks
    share = share_of(q, loop, group, block - helping, p.helpers if helping else loop.blocks)
    (first, stop, low, high, _), (begin, end), listed = share, _turns(p, iteration), as_ints(scratch + loop.listed_at)
    if helping:
        if iteration * p.chunk < q.steps:
            _multiply_inputs(
                scratch, shared, p, code.product, x, mask, ih_panels, iteration * p.chunk, first, stop, low, high
            )
        return
    blend(params, q.hidden, q.params, scratch + loop.params_at, q.params, low, high, q.hidden)
    if p.training:
        hiddens, h_pitch, turn_pitch, wrap = saved, loop.h_pitch, q.batch * loop.h_pitch, -1
    else:  # double-buffered: two rows for each sequence
        hiddens, h_pitch, turn_pitch, wrap = shared + (p.ring_at + share.gaps), 2 * loop.h_pitch, loop.h_pitch, 1
    state, state_pitch = shared + (p.state_at + share.gaps), q.registers * loop.padded
    for turn in range(begin, end):
        h, new_h = hiddens + (turn & wrap) * turn_pitch, hiddens + (turn + 1 & wrap) * turn_pitch
        t, stage = divmod(turn, loop.stages)
        if turn < 0:
            for n in range(first, stop):
                set_state(q, share, n, new_h + n * h_pitch, state + n * state_pitch, h0, state0)
        else:
            if stage == 0 and not p.helpers and t % p.chunk == 0:
                _multiply_inputs(scratch, shared, p, code.product, x, mask, ih_panels, t, first, stop, low, high)
            count = _list_sequences(item, p, share, mask + t * q.mask.t, h, new_h, h_pitch, y + t * p.y.t)
            if count:
                _advance(item, p, code, share, turn, count, hh_panels, h, new_h, h_pitch, saved + loop.kept_at, eps)
            for i in range(count * (stage == loop.stages - 1)):
                n = listed[i]
                copy_run(new_h + (n * h_pitch + low), y + (n * p.y.n + t * p.y.t + low), min(high, q.hidden) - low)
        if turn == q.steps * loop.stages - 1:
            for n in range(first, stop):
                get_state(q, share, n, new_h + n * h_pitch, state + n * state_pitch, last_h, last_state)
