"""The backward pass of every cell: backpropagation through time.

The time loop runs from the last turn to the first. For each position (a step of a sequence) it stores dz, the gradients
of the gates' pre-activations. GEMMs then turn dz into the gradients of x and of the weights, one *segment* of steps at
a time.

Phase 0 packs the weights, and the first segment's x and h. Iteration i of phase 1 runs the loop through segment i and
packs its x and h, while other items run the GEMMs of segment i - 1. Phase 2 adds up the gradients of the cell's params,
and runs the GEMMs if there is only one segment. Phase 3 adds the weight gradients' split-K slices, if any.

If the hidden units are split into blocks, there is one segment, and an iteration is one turn.
"""

from hotloop.kernels.cpu.copying import copy_block, fill, pack_panels
from hotloop.kernels.cpu.gemm.microkernel import close_rows, set_row
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ptr, address_of, as_ints, call, local_ints, null
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_ROWS, TILE_VECTORS

from .cell import BACKWARD_ARRAYS
from .gradients import (
    add_slices,
    dz_of,
    dz_spacing,
    first_chunk,
    input_gradient,
    pack_a_panels,
    r_slot,
    sum_params,
    weight_gradient,
)
from .parts import Code, Share, blend, gates_of, get_state, multiply_panels, piece_at, set_array, set_state, share_of
from .plan import Backward

_ARRAY_WORDS = 2 * BACKWARD_ARRAYS


@routine
def _pack(shared: Ptr, p: Backward, w_ih: Ptr, w_hh: Ptr, number: int) -> None:
    """Pack some rows of one gate's weights, and fill the column tables' entries that find their terms in dz."""
    q, loop, columns, step = p.problem, p.loop, as_ints(shared), lanes(shared)
    gate, unit = divmod(number, ceil_div(q.hidden, p.pack_rows))
    unit *= p.pack_rows
    row, count, terms = gate * q.hidden + unit, min(p.pack_rows, q.hidden - unit), q.gates * q.hidden
    slot = r_slot(q, gate)
    for i in range(count):
        columns[row + i], columns[terms + row + i] = gate * loop.padded + unit + i, slot * loop.padded + unit + i
    for k in range(p.depth * (number == 0)):
        columns[2 * terms + k] = k * TILE_ROWS
    if p.needs_dx:
        pack_panels(w_ih + row * q.w_ih.n, q.w_ih.n, q.w_ih.f, count, q.features, shared + p.ih_at, terms, row)
    first, gates = gates_of(q, gate >= q.early_gates)
    source, dest = w_hh + row * q.w_hh.n, shared + (p.hh_at + first * q.hidden * loop.padded)
    depth, at = gates * q.hidden, row - first * q.hidden
    if loop.panel == TILE_VECTORS * step:
        pack_panels(source, q.w_hh.n, q.w_hh.f, count, q.hidden, dest, depth, at)
        return
    for j in range(0, q.hidden, loop.panel):
        width = min(loop.panel, q.hidden - j)
        pitch = round_up(width, step)
        copy_block(
            source + j * q.w_hh.f, q.w_hh.n, q.w_hh.f, dest + (j * depth + at * pitch), pitch, 1, count, width, 0
        )


@inline
def _product_vjp(item: Item, p: Backward, code: Code, share: Share, turn: int, mask: Bytes) -> None:
    """Add `dz @ w_hh`, the vjp of this turn's recurrent GEMM, to dh."""
    q, loop, rows, count = p.problem, p.loop, as_ints(item.scratch), 0
    t, stage = divmod(turn, loop.stages)
    for n in range(share.first, share.stop):
        if mask[n * q.mask.n + t * q.mask.t]:
            set_row(rows, count, n * p.dz_pitch, n * loop.h_pitch, 0)
            count += 1
    if count:
        close_rows(rows, count)
        gate, gates = gates_of(q, stage)
        dz, terms = dz_of(item.shared, p, t), gates * q.hidden
        columns, panels = as_ints(item.shared) + (q.gates + gate) * q.hidden, p.hh_at + gate * q.hidden * loop.padded
        for offset in range(0, share.high - share.low, loop.piece):
            unit, units = piece_at(loop, share, t & 1, offset)
            b, dh = item.shared + (panels + unit * terms), item.shared + (p.dh_at + share.gaps + unit)
            multiply_panels(
                dz, rows, count, columns, terms, b, loop.panel, dh, units, 1, code.step_product, dz_spacing(q), t & 1
            )


@inline
def _cell_vjp(
    item: Item, p: Backward, code: Code, share: Share, turn: int, mask: Bytes, dy: Ptr, hiddens: Ptr, kept: Ptr
) -> None:
    q, loop, arrays, count = p.problem, p.loop, local_ints(_ARRAY_WORDS), 0
    listed, (t, stage), low, padded = (
        as_ints(item.scratch + loop.listed_at),
        divmod(turn, loop.stages),
        share.low,
        loop.padded,
    )
    dh, dstate = (
        item.shared + (p.dh_at + share.gaps + low),
        item.shared + (p.dstate_at + share.gaps + low * q.registers),
    )
    for n in range(share.first, share.stop):
        if mask[n * q.mask.n + t * q.mask.t]:
            listed[count] = n
            count += 1
        elif q.reset:
            fill(dh + n * loop.h_pitch, share.high - low, 0.0)
            fill(dstate + n * padded * q.registers, (share.high - low) * q.registers, 0.0)
    dz, kept = dz_of(item.shared, p, t) + low, kept + turn * q.batch * loop.kept_pitch
    if stage == loop.stages - 1 and address_of(dy):
        set_array(arrays, 0, dy + (t * p.dy.t + low), p.dy.n)
    else:
        set_array(arrays, 0, null(dy), 0)
    set_array(arrays, 1, dh, loop.h_pitch)
    set_array(arrays, 2, dstate, padded * q.registers)
    set_array(arrays, 3, hiddens + (turn * q.batch * loop.h_pitch + low), loop.h_pitch)
    set_array(arrays, 4, item.scratch + (loop.params_at + low * q.params), 0)
    set_array(arrays, 5, kept + low * q.kept, loop.kept_pitch)
    set_array(arrays, 6, item.shared + (p.dparams_at + share.gaps + low * q.params), padded * q.params)
    set_array(arrays, 7, dz + gates_of(q, stage)[0] * padded, p.dz_pitch)
    set_array(arrays, 8, dz + q.gates * padded, p.dz_pitch)
    call(
        code.second_stage if stage else code.first_stage,
        dz,
        arrays,
        listed,
        count,
        min(share.high, q.hidden) - low,
        padded,
    )
    for i in range(count * q.normalise):
        d, norms = dz + listed[i] * p.dz_pitch, kept + (listed[i] * loop.kept_pitch + q.kept * padded)
        call(code.normalise, d, q.hidden, norms)
        call(code.normalise, d + padded, q.hidden, norms + (padded + lanes(d)))


@inline
def _turns(p: Backward, iteration: int) -> tuple[int, int]:
    """The first and the last turn of an iteration. Each runs its GEMM's vjp, and then the previous turn's cell's."""
    turns = p.problem.steps * p.loop.stages
    if p.loop.blocks > 1:
        return turns - iteration, turns - iteration
    start, length = first_chunk(p, iteration) * p.chunk * p.loop.stages, p.segment * p.chunk * p.loop.stages
    return min(start + length, turns), start + (start > 0)


@Kernel
def backward(
    item: Item, p: Backward, code: Code, x: Ptr, mask: Bytes, w_ih: Ptr, w_hh: Ptr, params: Ptr, saved: Ptr,
    dy: Ptr, dh: Ptr, dstate: Ptr, dx: Ptr, dw_ih: Ptr, dw_hh: Ptr, dparams: Ptr, dh0: Ptr, dstate0: Ptr,
) -> None:  # fmt: skip
    """The backward kernel. dy, dh and dstate may be null, for zeros. x, dy and dx have contiguous rows."""
    q, loop, (phase, iteration, number, scratch, shared) = p.problem, p.loop, item
    loops, products = loop.groups * loop.blocks, p.weight_items + p.dx_items
    loop_number, place = divmod(number, p.schedule.second // loops)
    if phase == 1:  # each loop is followed by its part of the other items, so that a thread starts with a loop
        number = (place - 1) * loops + loop_number if place else loop_number
    if phase == 0:
        if number < p.a_panel_items:
            pack_a_panels(scratch, shared, p, x, saved, mask, 0, number)
        else:
            _pack(shared, p, w_ih, w_hh, number - p.a_panel_items)
    elif phase == 1 and place == 0:
        if p.segments > 1 and iteration == p.segments:
            return
        share, (first, last) = (
            share_of(q, loop, number // loop.blocks, number % loop.blocks, loop.blocks),
            _turns(p, iteration),
        )
        blend(params, q.hidden, q.params, scratch + loop.params_at, q.params, share.low, share.high, q.hidden)
        dh_rows, dstate_rows, state_pitch = (
            shared + (p.dh_at + share.gaps),
            shared + (p.dstate_at + share.gaps),
            q.registers * loop.padded,
        )
        for turn in range(first, last - 1, -1):
            if turn < q.steps * loop.stages:
                _product_vjp(item, p, code, share, turn, mask)
            else:
                for n in range(share.first, share.stop):
                    set_state(q, share, n, dh_rows + n * loop.h_pitch, dstate_rows + n * state_pitch, dh, dstate)
                    sums = shared + (p.dparams_at + share.gaps + (n * loop.padded + share.low) * q.params)
                    fill(sums, (share.high - share.low) * q.params, 0.0)
            if turn:
                _cell_vjp(item, p, code, share, turn - 1, mask, dy, saved, saved + loop.kept_at)
            else:
                for n in range(share.first, share.stop):
                    get_state(q, share, n, dh_rows + n * loop.h_pitch, dstate_rows + n * state_pitch, dh0, dstate0)
    elif phase == 3:
        add_slices(shared, p, dw_ih, dw_hh, number)
    elif phase == 2 and number >= products * (p.segments == 1):
        sum_params(scratch, shared, p, dparams, number - products * (p.segments == 1))
    elif phase == 2 or iteration:
        segment = max(iteration - 1, 0)
        if number < p.weight_items:
            weight_gradient(scratch, shared, p, code.product, mask, dw_ih, dw_hh, segment, number)
        elif number < products:
            input_gradient(scratch, shared, p, code.product, mask, dx, segment, number - p.weight_items)
        elif number < products + p.a_panel_items and iteration < p.segments:
            pack_a_panels(scratch, shared, p, x, saved, mask, iteration, number - products)
