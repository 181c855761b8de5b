"""Planning for the recurrent kernels: from integers to an error code, block sizes and memory sizes.

It is compiled, so that callers outside Python can share it. The time loop is split by the number of threads, so that
each keeps its sequences or its weights from step to step. No sum crosses that split, so it changes no result.
"""

from hotloop.kernels.cpu.gemm.microkernel import row_table_words
from hotloop.kernels.cpu.jit.compiler import SizingRoutine, inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, gcd, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import PAGE_BYTES, Schedule
from hotloop.kernels.cpu.tuning import (
    BLOCK_BYTES,
    CELL_VECTORS,
    DEPTH,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    MATMUL_COLUMNS,
    MATMUL_ROWS,
    RECURRENT_BATCH_BLOCKS,
    RECURRENT_BLOCKS,
    RECURRENT_BYTES,
    RECURRENT_HELPERS,
    RECURRENT_HOISTED,
    RECURRENT_HOT_BYTES,
    RECURRENT_ITERATION_WORK,
    RECURRENT_ROWS,
    RECURRENT_RUN,
    RECURRENT_SEGMENT_BYTES,
    RECURRENT_UNITS,
    ROW_VECTORS,
    STREAM_BYTES,
    TILE_HEIGHTS,
    TILE_ROWS,
    TILE_VECTORS,
    UNCACHED_BYTES,
)

OK, BAD_SIZE, TOO_LARGE = range(3)

_LARGEST_PRODUCT = 2.0**52  # so that no offset or count overflows
_CELL_WORK = 32  # vector instructions for one gate
SUM_VECTORS = 8  # of units, in an item that adds up the params' gradients
ROWS_WRITTEN = 2 * TILE_ROWS  # rows of a weight gradient that a short call writes side by side
UNPACKED_DEPTH = 32  # rows of unpacked weights that the backward pass copies to its scratch memory at a time
_FEW_STEPS = 3  # the most in a call that leaves the weights unpacked


@struct
class Strides(Struct):
    """Strides in elements of sequences (n, t, f). For weights, n steps through the rows and f through the columns."""

    n: int
    t: int
    f: int


@struct
class Problem(Struct):
    itemsize: int  # of the arithmetic, and so of the scratch, the shared memory and the saved values
    threads: int
    batch: int
    steps: int
    features: int
    hidden: int
    projection: int  # the width of h, if w_hr projects the cell's output; or else 0
    gates: int  # these six are those of a `cells.Program`, for all its stages together
    states: int
    registers: int
    params: int
    kept: int
    apart: int
    early_gates: int  # the number of gates in the first stage
    normalise: int  # whether both projections are normalised over the units; only for a cell of one gate
    reset: int  # whether a masked step clears the state
    narrow: int  # whether x has 16 bits
    ih_itemsize: int  # these three are those of the weights' panels
    hh_itemsize: int
    hr_itemsize: int
    x: Strides
    mask: Strides
    w_ih: Strides
    w_hh: Strides
    w_hr: Strides


@struct
class Loop(Struct):
    """How the time loop is split: an item is a group of sequences and a block of hidden units.

    With one block, an item runs all steps. With more, it runs one turn of one step in each iteration.
    """

    padded: int  # the units, in whole vectors
    outputs: int  # the width of h
    padded_outputs: int
    stages: int
    turns: int  # in a step: one for each stage of the cell, and then one for a projection
    unpacked: int  # whether the GEMMs read the weights where they are
    groups: int
    rows: int  # the most sequences in a group
    gap: int  # padding between two groups' rows of state, so that no core prefetches lines that another writes
    blocks: int
    grain: int  # units, of which a block and a piece have a whole number
    piece: int  # units that go through the GEMM and the cell together
    panel: int  # columns in a panel of the packed w_hh
    h_pitch: int
    kept_pitch: int  # a saved row has the cell's values, and then those of the two normalisations
    kept_at: int  # the saved memory has each turn's h, and from here on those rows for each stage
    saved_size: int
    listed_at: int  # offsets in an item's scratch, after the GEMM's row table
    params_at: int


@struct
class Matrix(Struct):
    """Some gates' rows of a weight matrix, whose transpose is the B of a forward GEMM. B's columns are blended."""

    gates: int
    units: int  # rows of each gate
    terms: int
    first_row: int
    row: int  # strides
    column: int
    panel: int  # columns in a panel
    itemsize: int  # of the panels
    packed_at: int  # the offset of the first panel


@struct
class Forward(Struct):
    # Given.
    problem: Problem
    training: int
    y: Strides
    # Derived.
    loop: Loop
    chunk: int  # the steps in a time chunk, whose input projection is one GEMM
    helpers: int  # items that project a group's next chunk while its loop runs, or 0 if the loop does that itself
    ih: Matrix  # for the first turn of a step
    hh: Matrix
    late_ih: Matrix  # for the second turn, if there is one
    late_hh: Matrix  # or, with a projection, w_hr
    pack_units: int  # in an item that packs weights
    input_pitch: int
    r_pitch: int
    r_at: int  # in the scratch
    x_at: int  # or 0, if the GEMM reads x where it is
    scales_at: int  # of int8 weights, blended
    ih_at: int  # offsets in the shared memory, after the GEMM's column table
    hh_at: int
    hr_at: int
    inputs_at: int
    state_at: int
    ring_at: int
    schedule: Schedule


@struct
class Backward(Struct):
    # Given.
    problem: Problem
    needs_dx: int
    needs_ih: int
    needs_hh: int
    needs_hr: int
    dy: Strides
    dx: Strides
    dw_ih: Strides
    dw_hh: Strides
    dw_hr: Strides
    # Derived. A position is a step of a sequence.
    loop: Loop
    pack_rows: int  # in an item that packs weights
    dz_pitch: int  # a position's row of dz has each gate's x gradient, then the r gradients of the gates that are apart
    dout_at: int  # with a projection, that row has the gradient of h from here on
    chunk: int  # the steps in a time chunk
    chunks: int
    segment: int  # chunks that the loop goes through before their GEMMs run: one, or all
    segments: int
    runs: int  # batch blocks in a chunk. Each such run is time-major, and is one pass over a weight gradient's block
    depth: int  # the most positions in a run
    slices: int  # for split-K: the runs are divided among this many items
    a_panel_size: int
    strips: int  # the number of blocks of the gradients of w_ih and w_hh. Those of w_hr come after them
    dx_rows: int  # positions in a block of dx
    dx_columns: int
    a_panel_items: int  # these three are for one segment
    weight_items: int
    dx_items: int
    units: int  # in a block of both weight gradients
    inputs: int  # the block's other side: features of x, or units of h
    block_pitch: int
    room_at: int  # in the loop's scratch, for weights that are not packed
    b_at: int  # in the other items' scratch
    block_at: int  # or 0, if the blocks are in the shared memory
    stage_at: int  # for the sums of a 16-bit result
    ih_at: int  # offsets in the shared memory, after the GEMMs' column tables
    hh_at: int
    hr_at: int
    dh_at: int
    dcell_at: int  # the gradient of the cell's output, which is dh unless there is a projection
    dstate_at: int
    dparams_at: int
    dz_at: int
    a_panels_at: int
    blocks_at: int
    schedule: Schedule


@inline
def _check(q: Problem) -> int:
    if min(q.batch, q.steps, q.projection) < 0 or min(q.features, q.hidden, q.gates, q.threads) < 1:
        return BAD_SIZE
    units = 1.0 * q.hidden + q.projection
    width = (units + 64) * (2.0 * q.gates + q.registers + q.params + q.kept + 2) + q.features
    positions = (q.batch + 1.0) * (q.steps + 1.0) + 1
    return TOO_LARGE if positions * width * (q.features + 1.0 + units) > _LARGEST_PRODUCT else OK


@inline
def _reserve_shared(schedule: Schedule, size: int, count: int) -> int:
    """Add room for `count` elements to the shared memory. Returns its offset."""
    at = round_up(schedule.shared_bytes, 2 * LINE_BYTES) // size
    schedule.shared_bytes = (at + count) * size
    return at


@inline
def _reserve_scratch(schedule: Schedule, size: int, count: int) -> int:
    at = round_up(schedule.scratch_bytes, LINE_BYTES) // size
    schedule.scratch_bytes = (at + count) * size
    return at


@inline
def saved_layout(
    itemsize: int, batch: int, steps: int, stages: int, hidden: int, projection: int, kept: int, normalise: int
) -> tuple[int, int, int, int]:
    """A `Loop`'s `h_pitch`, `kept_pitch`, `kept_at` and `saved_size`. Nothing branches on the batch or the steps."""
    step, turns = VECTOR_BYTES // itemsize, stages + (1 if projection else 0)
    padded, h_pitch = round_up(hidden, step), spread_pitch(round_up(max(hidden, projection), step), itemsize)
    kept_pitch = kept * padded + 2 * normalise * (padded + step)
    kept_at = round_up((steps * turns + 1) * batch * h_pitch, LINE_BYTES // itemsize)
    return h_pitch, kept_pitch, kept_at, kept_at + steps * stages * batch * kept_pitch


@inline
def is_short(batch: int, steps: int) -> int:
    """Whether a call uses the weights so few times that packing them would not pay."""
    return 1 if 0 < batch * steps <= RECURRENT_ROWS and steps <= _FEW_STEPS else 0


@inline
def _takes_dots(q: Problem) -> int:
    """Whether the forward pass leaves the weights unpacked, and takes dot products with their rows."""
    has_rows = q.w_ih.f == 1 and q.w_hh.f == 1 and (q.w_hr.f == 1 or q.projection == 0)
    most = max((q.features + q.hidden) // 4, TILE_ROWS)  # beyond it, adding up the lanes costs more than packing
    return is_short(q.batch, q.steps) if has_rows and q.batch * q.steps <= most else 0


@inline
def _plan_loop(q: Problem, loop: Loop, schedule: Schedule, grain: int, columns: int, fewest: int) -> None:
    """Split the time loop into groups and blocks. The caller has set `loop.panel` and `loop.unpacked`.

    A block has a multiple of `grain` vectors, and each unit has `columns` columns in the GEMM. A group needs `fewest`
    sequences to pay for reading weights from beyond L2.
    """
    step = VECTOR_BYTES // q.itemsize
    padded, tiles = round_up(q.hidden, step), max(q.batch // TILE_HEIGHTS[1], 1)
    loop.padded, loop.stages, loop.grain = padded, 1 + (q.early_gates < q.gates), grain * step
    loop.outputs, loop.turns = q.projection or q.hidden, loop.stages + (q.projection > 0)
    loop.padded_outputs = round_up(loop.outputs, step)
    saved = saved_layout(q.itemsize, q.batch, q.steps, loop.stages, q.hidden, q.projection, q.kept, q.normalise)
    loop.h_pitch, loop.kept_pitch, loop.kept_at, loop.saved_size = saved
    vectors = q.gates * padded // step
    step_work = vectors * loop.outputs + q.projection * padded // step  # of one sequence's recurrent GEMMs
    schedule.work = (q.batch * q.steps + 2) * (step_work + vectors * (q.features + _CELL_WORK))
    threads = clip(schedule.work // ITEM_WORK, 1, q.threads)
    # Groups need no barrier, but each reads all the weights in every step. Blocks are for weights that L2 cannot hold.
    weights = padded * (q.gates * loop.outputs * q.hh_itemsize + q.projection * q.hr_itemsize)
    fewest = fewest if weights <= UNCACHED_BYTES else RECURRENT_ROWS
    groups = tiles if weights <= RECURRENT_BYTES else max(q.batch // fewest, 1)
    if loop.unpacked:  # each group would read all the weights
        groups, step_work = 1, step_work + vectors * q.features
    worthwhile = min((q.batch + 1) * step_work // RECURRENT_ITERATION_WORK, ceil_div(padded, loop.grain))
    loop.blocks = 1 if q.normalise else clip(threads // groups, 1, worthwhile)
    groups = clip(threads // loop.blocks, 1, tiles)
    loop.groups = round_up(max(ceil_div(q.batch, RECURRENT_ROWS), 1), groups)
    loop.rows, loop.gap = max(ceil_div(q.batch, loop.groups), 1), PAGE_BYTES // q.itemsize * (groups > 1)
    hot = RECURRENT_HOT_BYTES // (max(loop.rows, TILE_ROWS) * columns * q.itemsize)
    least = max(loop.grain, CELL_VECTORS * step)
    loop.piece = padded if q.normalise else max(hot // least, 1) * least
    schedule.second = loop.groups * loop.blocks
    schedule.iterations = q.steps * loop.turns + 1 if loop.blocks > 1 else 1
    schedule.scratch_bytes = 8 * row_table_words(max(loop.rows, RECURRENT_HOISTED))
    loop.listed_at = _reserve_scratch(schedule, q.itemsize, 8 * loop.rows // q.itemsize)
    loop.params_at = _reserve_scratch(schedule, q.itemsize, q.params * padded)


@inline
def _reserve_rows(q: Problem, loop: Loop, schedule: Schedule, pitch: int) -> int:
    """Reserve a shared row for each sequence, with a gap after each group. Returns the offset."""
    return _reserve_shared(schedule, q.itemsize, q.batch * pitch + loop.groups * loop.gap * (pitch > 0))


@inline
def _set_matrix(
    m: Matrix, w: Strides, itemsize: int, first: int, gates: int, units: int, terms: int, panel: int, padded: int
) -> None:
    m.gates, m.units, m.terms, m.row, m.column, m.panel = gates, units, terms, w.n, w.f, panel
    m.first_row, m.itemsize, m.packed_at = first * units, itemsize, first * padded * terms


@inline
def _plan_matrices(p: Forward, input_panel: int) -> None:
    q, loop = p.problem, p.loop
    early, late = q.early_gates, q.gates - q.early_gates
    _set_matrix(p.ih, q.w_ih, q.ih_itemsize, 0, early, q.hidden, q.features, input_panel, loop.padded)
    _set_matrix(p.late_ih, q.w_ih, q.ih_itemsize, early, late, q.hidden, q.features, input_panel, loop.padded)
    _set_matrix(p.hh, q.w_hh, q.hh_itemsize, 0, early, q.hidden, loop.outputs, loop.panel, loop.padded)
    if q.projection:
        _set_matrix(p.late_hh, q.w_hr, q.hr_itemsize, 0, 1, q.projection, q.hidden, loop.panel, loop.padded_outputs)
    else:
        _set_matrix(p.late_hh, q.w_hh, q.hh_itemsize, early, late, q.hidden, q.hidden, loop.panel, loop.padded)


def _plan_forward(p: Forward) -> int:
    """Fill in the derived fields of a plan that is otherwise zero. Returns OK, or what is wrong with the sizes."""
    q, loop, schedule = p.problem, p.loop, p.schedule
    error = _check(q)
    if error:
        return error
    size, step = q.itemsize, VECTOR_BYTES // q.itemsize
    vectors = ROW_VECTORS if q.batch == 1 else TILE_VECTORS
    loop.panel, loop.unpacked = vectors * step, _takes_dots(q)
    _plan_loop(q, loop, schedule, vectors // gcd(gcd(q.gates, q.early_gates), vectors), q.gates, 4 * TILE_ROWS)
    _plan_matrices(p, (vectors if q.steps == 1 else TILE_VECTORS) * step)
    columns, packs = q.gates * loop.padded, 1 - loop.unpacked
    p.chunk = even_size(
        q.steps,
        clip(q.steps // 4, 4 * TILE_ROWS, RECURRENT_HOISTED) if q.batch == 1 else RECURRENT_HOISTED // loop.rows,
        1,
    )
    if packs and loop.blocks == 1 and q.threads > loop.groups and q.steps > p.chunk:
        p.helpers = clip(RECURRENT_HELPERS * q.threads // loop.groups, 1, loop.padded // loop.grain)
        schedule.second, schedule.iterations = loop.groups * (1 + p.helpers), 1 + ceil_div(q.steps, p.chunk)
    p.pack_units = round_up(ceil_div(STREAM_BYTES, q.gates * (q.features + q.hidden) * size), loop.grain)
    p.input_pitch, p.r_pitch = spread_pitch(columns, size), spread_pitch(q.gates * min(loop.piece, loop.padded), size)
    p.r_at = _reserve_scratch(schedule, size, loop.rows * p.r_pitch + q.normalise * (loop.padded + step))
    if q.narrow or q.x.f != 1:
        p.x_at = _reserve_scratch(schedule, size, loop.rows * p.chunk * q.features)
    if q.ih_itemsize == 1 or q.hh_itemsize == 1 or q.hr_itemsize == 1:
        p.scales_at = _reserve_scratch(schedule, size, max(columns, loop.padded_outputs))
    schedule.first = ceil_div(max(loop.padded, loop.padded_outputs), p.pack_units) if packs else 1
    schedule.shared_bytes = 8 * max(q.features, q.hidden, q.projection)
    p.inputs_at = _reserve_shared(schedule, size, (1 + (p.helpers > 0)) * q.batch * p.chunk * p.input_pitch)
    p.state_at = _reserve_rows(q, loop, schedule, q.registers * loop.padded)
    p.ring_at = _reserve_rows(q, loop, schedule, 0 if p.training else 2 * loop.h_pitch)
    p.ih_at = _reserve_shared(schedule, size, packs * columns * q.features * q.ih_itemsize // size)
    p.hh_at = _reserve_shared(schedule, size, packs * columns * loop.outputs * q.hh_itemsize // size)
    p.hr_at = _reserve_shared(schedule, size, packs * round_up(q.projection, step) * q.hidden * q.hr_itemsize // size)
    return OK


@inline
def operand_width(p: Backward, operand: int) -> int:
    """The weight gradients' operand 0 is x, and the others are the h that enters each turn."""
    return p.problem.features if operand == 0 else p.loop.outputs if operand == 1 else p.problem.hidden


@inline
def operand_at(p: Backward, operand: int) -> int:
    """Where an operand's panels start among those of one run. They are panels of B in a short call, and else of A."""
    at = 0
    for earlier in range(operand):
        width, step = operand_width(p, earlier), VECTOR_BYTES // p.problem.itemsize
        at += p.depth * round_up(width, step) if p.loop.unpacked else ceil_div(width, TILE_ROWS) * p.a_panel_size
    return at


@inline
def _plan_chunks(p: Backward, wanted: int) -> None:
    """Fix the order of the weight gradients' sums, from the shapes alone."""
    q, step = p.problem, VECTOR_BYTES // p.problem.itemsize
    p.runs = max(ceil_div(q.batch, RECURRENT_RUN), clip(q.batch // TILE_HEIGHTS[1], 1, RECURRENT_BATCH_BLOCKS))
    batch_block, panel = ceil_div(q.batch, p.runs), TILE_VECTORS * step
    p.chunk = even_size(q.steps, clip(batch_block * q.steps // 4, DEPTH // 16, RECURRENT_RUN) // max(batch_block, 1), 1)
    p.chunks, p.depth = max(ceil_div(q.steps, p.chunk), 1), p.chunk * batch_block
    widest = max(q.features, p.loop.outputs, q.hidden if q.projection else 0)
    p.a_panel_size, p.inputs = p.depth * TILE_ROWS + step, even_size(widest, MATMUL_ROWS, TILE_ROWS)
    parts = q.gates * ceil_div(max(q.features, p.loop.outputs), p.inputs)
    p.units = even_size(
        q.hidden, clip(q.hidden * parts // min(wanted, RECURRENT_BLOCKS), panel, RECURRENT_UNITS), panel
    )
    p.strips, p.block_pitch = parts * ceil_div(q.hidden, p.units), spread_pitch(p.units, q.itemsize)
    blocks = p.strips + ceil_div(q.hidden, p.inputs) * ceil_div(q.projection, p.units)
    p.slices = clip(wanted // blocks, 1, p.runs)
    p.weight_items = blocks * p.slices if p.needs_ih or p.needs_hh or p.needs_hr else 0


@inline
def _plan_one_chunk(p: Backward, wanted: int) -> None:
    """`_plan_chunks` for a short call, whose items each write some whole rows of the weight gradients."""
    q = p.problem
    p.chunk, p.chunks, p.runs, p.slices, p.depth = q.steps, 1, 1, 1, q.batch * q.steps
    p.units = even_size(q.hidden, q.gates * q.hidden // wanted, TILE_ROWS)
    p.strips = q.gates * ceil_div(q.hidden, p.units)
    p.weight_items = p.strips + ceil_div(q.projection, p.units) if p.needs_ih or p.needs_hh or p.needs_hr else 0


@inline
def _plan_segments(p: Backward, wanted: int) -> None:
    """If the weights stay in cache, so can dz: each chunk's GEMMs then run while the loop is in the next chunk."""
    q, panel = p.problem, TILE_VECTORS * VECTOR_BYTES // p.problem.itemsize
    weights = q.hidden * (q.gates * (q.features + p.loop.outputs) + q.projection) * q.itemsize
    p.segment = 1 if p.loop.blocks == 1 and weights <= RECURRENT_SEGMENT_BYTES else p.chunks
    p.segments, p.a_panel_items = p.chunks // p.segment, p.segment * p.runs * (1 + p.loop.turns)
    most = min(BLOCK_BYTES // (q.itemsize * min(q.gates * q.hidden, DEPTH)), RECURRENT_HOISTED)
    p.dx_rows = even_size(p.depth, max(most, 8 * TILE_ROWS), TILE_ROWS)
    row_blocks = p.segment * p.runs * ceil_div(p.depth, p.dx_rows)
    most = clip(q.features * row_blocks * p.segments // wanted, 2 * panel, MATMUL_COLUMNS)
    p.dx_columns = even_size(q.features, most, panel)
    p.dx_items = p.needs_dx * row_blocks * ceil_div(q.features, p.dx_columns)


def _plan_backward(p: Backward) -> int:
    """Fill in the derived fields of a plan that is otherwise zero. Returns OK, or what is wrong with the sizes."""
    q, loop, schedule = p.problem, p.loop, p.schedule
    error = _check(q)
    if error:
        return error
    size, step = q.itemsize, VECTOR_BYTES // q.itemsize
    vectors = ROW_VECTORS if q.batch == 1 else TILE_VECTORS
    loop.panel, loop.unpacked = vectors * step, is_short(q.batch, q.steps)
    _plan_loop(q, loop, schedule, vectors, 1, 2 * TILE_ROWS)  # blocks would pass all of dz from core to core
    wanted = clip(schedule.work // (8 * ITEM_WORK), 1, ITEMS)
    if loop.unpacked:
        _plan_one_chunk(p, wanted)
    else:
        _plan_chunks(p, wanted)
    _plan_segments(p, wanted)
    slots, terms, blocks = q.gates, q.gates * q.hidden, 2 * p.inputs * p.block_pitch
    for gate in range(q.gates):
        slots += q.apart >> gate & 1
    p.dout_at, packs = slots * loop.padded, 1 - loop.unpacked
    p.dz_pitch = spread_pitch(p.dout_at + round_up(q.projection, step), size)
    p.pack_rows = even_size(q.hidden, STREAM_BYTES // ((q.features + q.hidden) * size), 1) if packs else q.hidden

    schedule.first = p.a_panel_items + q.gates * ceil_div(q.hidden, p.pack_rows) + ceil_div(q.projection, p.pack_rows)
    schedule.third = ceil_div(loop.padded, SUM_VECTORS * step)
    if p.segments > 1:
        schedule.iterations = p.segments + 1
        schedule.second += round_up(p.weight_items + p.dx_items + p.a_panel_items, loop.groups)
    else:
        schedule.third += p.weight_items + p.dx_items
    schedule.fourth = p.weight_items // p.slices if p.slices > 1 else 0
    schedule.work *= 2

    p.room_at = _reserve_scratch(schedule, size, loop.unpacked * UNPACKED_DEPTH * loop.panel)
    for_loop = schedule.scratch_bytes  # the other items lay out the scratch in their own way
    schedule.scratch_bytes = 8 * (row_table_words(max(p.inputs, p.dx_rows, ROWS_WRITTEN)) + p.depth)
    panels = p.depth * p.units if packs else UNPACKED_DEPTH * loop.panel
    p.b_at = _reserve_scratch(schedule, size, max(panels, q.params * SUM_VECTORS * step))
    p.block_at = _reserve_scratch(schedule, size, blocks) if p.segments * p.slices == 1 else 0
    if q.narrow:
        weight_rows = loop.unpacked * ROWS_WRITTEN * (max(q.features, q.hidden, q.projection) + LINE_BYTES // size)
        p.stage_at = _reserve_scratch(schedule, size, max(p.dx_rows * spread_pitch(p.dx_columns, size), weight_rows))
    schedule.scratch_bytes = max(schedule.scratch_bytes, for_loop)

    schedule.shared_bytes = 8 * (2 * terms + p.depth + q.projection)
    held = min(p.segments, 2) * p.segment
    p.ih_at = _reserve_shared(schedule, size, packs * p.needs_dx * terms * round_up(q.features, step))
    p.hh_at = _reserve_shared(schedule, size, packs * terms * loop.padded_outputs)
    p.hr_at = _reserve_shared(schedule, size, packs * q.projection * loop.padded)
    p.dh_at = _reserve_rows(q, loop, schedule, loop.h_pitch)
    p.dcell_at = _reserve_rows(q, loop, schedule, loop.h_pitch) if q.projection else p.dh_at
    p.dstate_at = _reserve_rows(q, loop, schedule, q.registers * loop.padded)
    p.dparams_at = _reserve_rows(q, loop, schedule, q.params * loop.padded)
    p.dz_at = _reserve_shared(schedule, size, held * p.chunk * q.batch * p.dz_pitch)
    p.a_panels_at = _reserve_shared(schedule, size, held * p.runs * operand_at(p, 1 + loop.turns))
    p.blocks_at = _reserve_shared(schedule, size, 0 if p.block_at else p.weight_items * blocks)
    return OK


plan_forward, plan_backward = SizingRoutine(_plan_forward), SizingRoutine(_plan_backward)
