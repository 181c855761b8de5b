"""The backward pass of every cell: backpropagation through time.

The time loop runs from the last turn to the first. For each position (a step of a sequence) it stores dz, the gradients
of the gates' pre-activations. GEMMs then turn dz into the gradients of x and of the weights, one *segment* of steps at
a time.

Phase 0 packs the weights, and the first segment's x and h. Iteration i of phase 1 runs the loop through segment i and
packs its x and h, while other items run the GEMMs of segment i - 1. Phase 2 adds up the gradients of the cell's params,
and runs the GEMMs if there is only one segment. Phase 3 adds the weight gradients' split-K slices, if any.

If the hidden units are split into blocks, there is one segment, and an iteration is one turn. A short call
has one segment too, and packs no weights.

With a projection, dz also has the gradient of the step's h, which stands to w_hr as a gate's stands to w_hh.

Operands of 16 bits are widened as they are packed, and dy as it is added to dh. All between those and the results is
float32.
"""

from hotloop.kernels.cpu.copying import copy_block, fill, pack_panels
from hotloop.kernels.cpu.gemm.microkernel import close_rows, set_row
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ints,
    Ptr,
    address_of,
    as_bytes,
    as_ints,
    call,
    is_narrow,
    local_ints,
    null,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, store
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
    write_weight_rows,
)
from .parts import (
    Code,
    Share,
    blend,
    gates_of,
    get_state,
    multiply_wide_panels,
    piece_at,
    set_array,
    set_state,
    share_of,
)
from .plan import Backward

_ARRAY_WORDS = 2 * BACKWARD_ARRAYS


@routine
def _pack_rows(
    source: Ptr, row: int, column: int, count: int, width: int, dest: Ptr, depth: int, at: int, panel: int
) -> None:
    """`pack_panels`, for panels of any width."""
    if panel == TILE_VECTORS * lanes(dest):
        pack_panels(source, row, column, count, width, dest, depth, at)
        return
    for j in range(0, width, panel):
        part = min(panel, width - j)
        pitch = round_up(part, lanes(dest))
        copy_block(source + j * column, row, column, dest + (j * depth + at * pitch), pitch, 1, count, part, 0)


@routine
def _pack(shared: Ptr, p: Backward, w_ih: Ptr, w_hh: Ptr, number: int) -> None:
    """Pack some rows of one gate's weights, and fill the column tables' entries that find their terms in dz."""
    q, loop, columns = p.problem, p.loop, as_ints(shared)
    gate, unit = divmod(number, ceil_div(q.hidden, p.pack_rows))
    unit *= p.pack_rows
    row, count, terms = gate * q.hidden + unit, min(p.pack_rows, q.hidden - unit), q.gates * q.hidden
    slot = r_slot(q, gate)
    for i in range(count):
        columns[row + i], columns[terms + row + i] = gate * loop.padded + unit + i, slot * loop.padded + unit + i
    for k in range(p.depth * (number == 0)):
        columns[2 * terms + k] = k * TILE_ROWS
    if loop.unpacked:
        return
    if p.needs_dx:
        pack_panels(w_ih + row * q.w_ih.n, q.w_ih.n, q.w_ih.f, count, q.features, shared + p.ih_at, terms, row)
    first, gates = gates_of(q, gate >= q.early_gates)
    source, dest = w_hh + row * q.w_hh.n, shared + (p.hh_at + first * q.hidden * loop.padded_outputs)
    depth, at = gates * q.hidden, row - first * q.hidden
    _pack_rows(source, q.w_hh.n, q.w_hh.f, count, loop.outputs, dest, depth, at, loop.panel)


@inline
def _projection_columns(shared: Ptr, p: Backward) -> Ints:
    return as_ints(shared) + (2 * p.problem.gates * p.problem.hidden + p.depth)


@inline
def _pack_projection(shared: Ptr, p: Backward, w_hr: Ptr, number: int) -> None:
    """`_pack` for some rows of w_hr."""
    q, row = p.problem, number * p.pack_rows
    count, dest = min(p.pack_rows, q.projection - row), shared + p.hr_at
    for k in range(row, row + count):
        _projection_columns(shared, p)[k] = p.dout_at + k
    if not p.loop.unpacked:
        _pack_rows(w_hr + row * q.w_hr.n, q.w_hr.n, q.w_hr.f, count, q.hidden, dest, q.projection, row, p.loop.panel)


@inline
def _product_vjp(
    item: Item, p: Backward, code: Code, share: Share, turn: int, mask: Bytes, w_hh: Ptr, w_hr: Ptr
) -> None:
    """The vjp of this turn's GEMM: add `dz @ w_hh` to dh, or for a projection set the gradient of the cell's output."""
    q, loop, rows, count = p.problem, p.loop, as_ints(item.scratch), 0
    t, stage = divmod(turn, loop.turns)
    for n in range(share.first, share.stop):
        if mask[n * q.mask.n + t * q.mask.t]:
            set_row(rows, count, n * p.dz_pitch, n * loop.h_pitch, 0)
            count += 1
    if not count:
        return
    close_rows(rows, count)
    if stage < loop.stages:
        gate, gates = gates_of(q, stage)
        columns, terms = as_ints(item.shared) + (q.gates + gate) * q.hidden, gates * q.hidden
        w, strides, panels = w_hh + gate * q.hidden * q.w_hh.n, q.w_hh, p.hh_at + gate * q.hidden * loop.padded_outputs
        at, low, high, width, add = p.dh_at, share.h_low, share.h_high, loop.outputs, 1
    else:
        columns, terms, w, strides, panels = _projection_columns(item.shared, p), q.projection, w_hr, q.w_hr, p.hr_at
        at, low, high, width, add = p.dcell_at, share.low, share.high, q.hidden, 0
    dz, c, product = dz_of(item.shared, p, t), item.shared + (at + share.gaps), code.step_product
    spacing = dz_spacing(q)
    if loop.unpacked:
        w, c, width, room = w + low * strides.f, c + low, min(high, width) - low, item.scratch + p.room_at
        row, column = strides.n, strides.f
        call(
            code.unpacked,
            dz,
            rows,
            count,
            columns,
            terms,
            as_bytes(w),
            row,
            column,
            loop.panel,
            c,
            width,
            add,
            product,
            spacing,
            room,
        )
        return
    for offset in range(0, high - low, loop.piece):
        unit, units = piece_at(loop, low, high, t & 1, offset)
        b, panel = item.shared + (panels + unit * terms), loop.panel
        multiply_wide_panels(dz, rows, count, columns, terms, b, panel, c + unit, units, add, product, spacing, t & 1)


@inline
def _output_vjp(item: Item, p: Backward, share: Share, t: int, mask: Bytes, dy: Ptr) -> None:
    """What comes in place of a cell's vjp after a projection: move dh into dz, and add dy there."""
    q, low, high = p.problem, share.h_low, share.h_high
    for n in range(share.first, share.stop):
        dh = item.shared + (p.dh_at + share.gaps + n * p.loop.h_pitch)
        dout, present = dz_of(item.shared, p, t) + (n * p.dz_pitch + p.dout_at), mask[n * q.mask.n + t * q.mask.t]
        for j in range(low, high if present else low, lanes(dy)):
            total = load(dh + j)
            if address_of(dy):
                total += load_first(dy + (n * p.dy.n + t * p.dy.t + j), q.projection - j)
            store(dout + j, total)
        if present or q.reset:
            fill(dh + low, high - low, 0.0)


@inline
def _cell_vjp(
    item: Item, p: Backward, code: Code, share: Share, turn: int, mask: Bytes, dy: Ptr, hiddens: Ptr, kept: Ptr
) -> None:
    q, loop, arrays, count = p.problem, p.loop, local_ints(_ARRAY_WORDS), 0
    listed, (t, stage) = as_ints(item.scratch + loop.listed_at), divmod(turn, loop.turns)
    low, padded = share.low, loop.padded
    dh = item.shared + (p.dcell_at + share.gaps + low)
    dstate = item.shared + (p.dstate_at + share.gaps + low * q.registers)
    for n in range(share.first, share.stop):
        if mask[n * q.mask.n + t * q.mask.t]:
            listed[count] = n
            count += 1
        elif q.reset:
            fill(dh + n * loop.h_pitch, share.high - low, 0.0)
            fill(dstate + n * padded * q.registers, (share.high - low) * q.registers, 0.0)
    dz, kept = dz_of(item.shared, p, t) + low, kept + (t * loop.stages + stage) * q.batch * loop.kept_pitch
    units = min(share.high, q.hidden) - low
    set_array(arrays, 0, null(dh), 0)
    if stage == loop.turns - 1 and address_of(dy):
        dy += t * p.dy.t + low
        if is_narrow(dy):  # the cell's routine is the same for all dtypes, and reads only float32
            for i in range(count):
                copy_block(dy + listed[i] * p.dy.n, 0, 1, dh + listed[i] * loop.h_pitch, 0, 1, 1, units, 1)
        else:
            set_array(arrays, 0, dy, p.dy.n)
    set_array(arrays, 1, dh, loop.h_pitch)
    set_array(arrays, 2, dstate, padded * q.registers)
    set_array(arrays, 3, hiddens + (turn * q.batch * loop.h_pitch + low), loop.h_pitch)
    set_array(arrays, 4, item.scratch + (loop.params_at + low * q.params), 0)
    set_array(arrays, 5, kept + low * q.kept, loop.kept_pitch)
    set_array(arrays, 6, item.shared + (p.dparams_at + share.gaps + low * q.params), padded * q.params)
    set_array(arrays, 7, dz + gates_of(q, stage)[0] * padded, p.dz_pitch)
    set_array(arrays, 8, dz + q.gates * padded, p.dz_pitch)
    call(code.second_stage if stage else code.first_stage, dz, arrays, listed, count, units, padded)
    for i in range(count * q.normalise):
        d, norms = dz + listed[i] * p.dz_pitch, kept + (listed[i] * loop.kept_pitch + q.kept * padded)
        call(code.normalise, d, q.hidden, norms)
        call(code.normalise, d + padded, q.hidden, norms + (padded + lanes(d)))


@inline
def _turns(p: Backward, iteration: int) -> tuple[int, int]:
    """The first and the last turn of an iteration. Each runs its GEMM's vjp, and then the previous turn's cell's."""
    turns = p.problem.steps * p.loop.turns
    if p.loop.blocks > 1:
        return turns - iteration, turns - iteration
    start, length = first_chunk(p, iteration) * p.chunk * p.loop.turns, p.segment * p.chunk * p.loop.turns
    return min(start + length, turns), start + (start > 0)


@Kernel
def backward(
    item: Item, p: Backward, code: Code, x: Ptr, mask: Bytes, w_ih: Ptr, w_hh: Ptr, w_hr: Ptr, params: Ptr, saved: Ptr,
    dy: Ptr, dh: Ptr, dstate: Ptr, dx: Ptr, dw_ih: Ptr, dw_hh: Ptr, dw_hr: Ptr, dparams: Ptr, dh0: Ptr, dstate0: Ptr,
) -> None:  # fmt: skip
    """The backward kernel. dy, dh and dstate may be null, for zeros.

    x, dy and dx have contiguous rows, and in a short call the weight gradients have too.
    """
    q, loop, (phase, iteration, number, scratch, shared) = p.problem, p.loop, item
    loops, products = loop.groups * loop.blocks, p.weight_items + p.dx_items
    loop_number, place = divmod(number, p.schedule.second // loops)
    if phase == 1:  # each loop is followed by its part of the other items, so that a thread starts with a loop
        number = (place - 1) * loops + loop_number if place else loop_number
    if phase == 0:
        gate_items = p.a_panel_items + q.gates * ceil_div(q.hidden, p.pack_rows)
        if number < p.a_panel_items:
            pack_a_panels(scratch, shared, p, x, saved, mask, 0, number)
        elif number < gate_items:
            _pack(shared, p, w_ih, w_hh, number - p.a_panel_items)
        else:
            _pack_projection(shared, p, w_hr, number - gate_items)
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
            if turn < q.steps * loop.turns:
                _product_vjp(item, p, code, share, turn, mask, w_hh, w_hr)
            else:
                for n in range(share.first, share.stop):
                    set_state(q, share, n, dh_rows + n * loop.h_pitch, dstate_rows + n * state_pitch, dh, dstate)
                    sums = shared + (p.dparams_at + share.gaps + (n * loop.padded + share.low) * q.params)
                    fill(sums, (share.high - share.low) * q.params, 0.0)
            if turn and q.projection and turn % 2 == 0:
                _output_vjp(item, p, share, turn // 2 - 1, mask, dy)
            elif turn:
                _cell_vjp(item, p, code, share, turn - 1, mask, dy, saved, saved + loop.kept_at)
            else:
                for n in range(share.first, share.stop):
                    get_state(q, share, n, dh_rows + n * loop.h_pitch, dstate_rows + n * state_pitch, dh0, dstate0)
    elif phase == 3:
        add_slices(shared, p, dw_ih, dw_hh, dw_hr, number)
    elif phase == 2 and number >= products * (p.segments == 1):
        sum_params(scratch, shared, p, dparams, number - products * (p.segments == 1))
    elif phase == 2 or iteration:
        segment = max(iteration - 1, 0)
        if number < p.weight_items and loop.unpacked:
            write_weight_rows(scratch, shared, p, code.product, mask, dw_ih, dw_hh, dw_hr, number)
        elif number < p.weight_items:
            weight_gradient(scratch, shared, p, code.product, mask, dw_ih, dw_hh, dw_hr, segment, number)
        elif number < products:
            input_gradient(scratch, shared, p, code, mask, w_ih, dx, segment, number - p.weight_items)
        elif number < products + p.a_panel_items and iteration < p.segments:
            pack_a_panels(scratch, shared, p, x, saved, mask, iteration, number - products)
