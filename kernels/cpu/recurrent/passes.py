"""Planning both passes of any cell."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from hotloop.kernels.core import layout, packing
from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.core.dtypes import INT8
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.views import Scalar, planner_of
from hotloop.kernels.cpu.gemm import prepacked
from hotloop.kernels.cpu.gemm.microkernel import row_microkernel, tile_microkernel
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.branches import side_by_side
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import MOST_NARROW_ROWS, TILE_HEIGHTS
from hotloop.kernels.formulas.cells import Program, Task

from . import backward as recurrent_backward
from . import cell, row_norm, unpacked
from . import forward as recurrent_forward
from . import plan as plans
from .parts import Code

Operands: TypeAlias = tuple[Array, ...]  # x, a mask of bool, w_ih, w_hh, and the contiguous (params, H), widened
Weights: TypeAlias = tuple[Array | None, ...]  # w_ih, w_hh and w_hr, or their gradients
_LONG = 8  # steps


def _has_rows(array: Array) -> bool:
    return array.shape[-1] == 1 or array.strides[-1] == array.itemsize


def _with_rows(array: Array) -> Array:
    return array if _has_rows(array) else layout.dense(array, layout.sequence_order(array))


def _strides(array: Array | None) -> plans.Strides:
    """The element strides of sequences (N, T, F) or of a weight matrix."""
    n, *t, f = (0, 0) if array is None else layout.element_strides(array)
    return plans.Strides(n, *t or (0,), f)


def cell_problem(program: Program, *sizes: int) -> plans.Problem:
    """The `Problem` for these sizes, with the fields that follow from the cell filled in."""
    assert not any(stage.apart for stage in program.stages[1:])
    problem, first = plans.Problem(*sizes), program.stages[0]
    problem.gates, problem.states, problem.registers, problem.params = program[1:]
    problem.kept, problem.apart, problem.early_gates = program.slots, first.apart, first.gates
    return problem


def _problem(task: Task, x: Array, mask: Array, weights: Weights, panel_dtypes: Sequence[DType]) -> plans.Problem:
    sizes = task.batch, task.steps, task.features, task.hidden, task.projection
    problem = cell_problem(task.program, task.dtype.itemsize, threads.get_num_threads(), *sizes)
    problem.normalise, problem.reset, problem.mask = task.normalise, task.reset, plans.Strides(*mask.strides)
    problem.x, problem.w_ih, problem.w_hh, problem.w_hr = map(_strides, (x, *weights))
    problem.narrow = x.dtype != task.dtype
    problem.ih_itemsize, problem.hh_itemsize, problem.hr_itemsize = (dtype.itemsize for dtype in panel_dtypes)
    return problem


def _complete(planner: Routine, plan: plans.Forward | plans.Backward, task: Task) -> None:
    if planner(ANY_DTYPE, plan):
        sizes = task.batch, task.steps, task.features
        raise ValueError(f"x and the weights must be smaller, got x of shape {sizes} for {task.hidden} hidden units")


def _microkernel(task: Task, one_row: bool, panel_dtype: DType) -> int:
    return (row_microkernel if one_row else tile_microkernel).address(task.dtype, b=panel_dtype)


def _code(task: Task, backward: bool, panel_dtypes: Sequence[DType]) -> Code:
    """The addresses of a pass's routines, but for the GEMM on weights that are not packed."""
    ih, hh, hr = panel_dtypes
    code = Code(_microkernel(task, task.batch == task.steps == 1 and not backward, ih))
    code.step_product = _microkernel(task, task.batch == 1, hh)
    code.projection_product = _microkernel(task, task.batch == 1, hr) if task.projection else 0
    stages = [routine.address(task.dtype) for routine in stage_routines(task.program, backward)]
    code.first_stage, code.second_stage = stages[0], stages[-1]
    if task.normalise:
        code.normalise = (row_norm.normalise_backward if backward else row_norm.normalise).address(task.dtype)
    return code


def _or_null(arrays: Sequence[Array | None], dtype: DType) -> list[Array | DType]:
    """The arrays, with null pointers of a dtype for those that are absent, so that one compiled kernel serves."""
    return [dtype if array is None else array for array in arrays]


@functools.cache
def stage_routines(program: Program, backward: bool) -> list[Routine]:
    sizes = program.registers, program.params
    return [
        cell.backward_routine(s.backward, s.gates, *sizes, s.kept, program.slots, s.apart.bit_count())
        if backward
        else cell.forward_routine(s.forward, s.gates, *sizes, s.kept, program.slots)
        for s in program.stages
    ]


def _saved_layout(task: Task) -> tuple[int, int, int, int]:
    turns = task.batch, task.steps, len(task.program.stages)
    return plans.saved_layout(
        task.dtype.itemsize, *turns, task.hidden, task.projection, task.program.slots, task.normalise
    )


def saved_size(task: Task) -> int:
    return _saved_layout(task)[-1]


def add_directions(directions: Sequence[Callable[[], None]], x: Array) -> None:
    """Plan the forward passes of one layer over x (N, T, F), which are independent.

    A few sequences cannot be dealt out among threads, which would so meet in every step. Two threads take a direction
    each instead.
    """
    if len(directions) == threads.get_num_threads() == 2 and len(x) < 2 * TILE_HEIGHTS[1] and x.shape[1] >= _LONG:
        return side_by_side(planner_of(x), directions)
    for add_direction in directions:
        add_direction()


def clear_spare_lanes(task: Task, saved: Array) -> None:
    """Zero the saved lanes beyond the last unit, which hold scratch values."""
    (h_pitch, kept_pitch, kept_at, _), lanes = _saved_layout(task), VECTOR_BYTES // saved.itemsize
    turns, slots = task.steps * (len(task.program.stages) + bool(task.projection)) + 1, task.program.slots
    hiddens = saved[: turns * task.batch * h_pitch].reshape(turns, task.batch, h_pitch)
    (hiddens[1::2] if task.projection else hiddens)[..., task.hidden :] = 0
    if slots and (used := task.hidden % lanes):
        last = task.hidden // lanes * slots
        saved[kept_at:].reshape(-1, kept_pitch // lanes, lanes)[:, last : last + slots, used:] = 0


def _panels(snapshot: Scalar | None, plan: plans.Forward, which: int, w: Array | None) -> Array | None:
    if snapshot is None or w is None:
        return None
    m, loop = (plan.ih, plan.hh, plan.late_hh)[which], plan.loop
    padded = loop.padded_outputs if which == recurrent_forward.W_HR else loop.padded
    form, nbytes = ("recurrent", m.units, m.gates, m.panel), len(w) // m.units * padded * m.terms * w.itemsize
    schedule = Schedule(ceil_div(padded, plan.pack_units), work=plan.schedule.work)
    launch = recurrent_forward.pack, schedule, plan, which, w
    return prepacked.packed_panels(snapshot, w, form, nbytes, *launch, keeps_dtype=True)


def _scales(snapshot: Scalar | None, w: Array | None) -> Array | None:
    return None if snapshot is None or w is None or w.dtype != INT8 else packing.scales_of(snapshot, w, 0)


def _panel_dtypes(task: Task, weights: Weights, snapshots: tuple[Scalar | None, ...]) -> list[DType]:
    """The dtypes of the forward pass's panels. Narrow weights stay narrow in a snapshot, and for a GEMM of few rows.

    The input GEMM has the rows of a time chunk, which for a single sequence is short.
    """
    rows = 1 if task.batch == 1 else task.batch * task.steps, task.batch, task.batch
    return [
        w.dtype if w is not None and (snapshot is not None or count <= MOST_NARROW_ROWS) else task.dtype
        for w, snapshot, count in zip(weights, snapshots, rows, strict=True)
    ]


def forward(
    task: Task, operands: Operands, w_hr: Array | None, snapshots: tuple[Scalar | None, ...], h0: Array | None,
    state0: Array | None, eps: float, y: Array, saved: Array | None,
) -> tuple[Array, Array]:  # fmt: skip
    """Writes y, and in training the `saved_size` values that `backward` needs. Returns the last h and state.

    `snapshots` are where w_ih, w_hh and w_hr come from, if they are packed. `h0` and `state0` are contiguous.
    """
    x, mask, w_ih, w_hh, params = operands
    outputs = staged = y if _has_rows(y) else layout.empty(y.shape, x, layout.sequence_order(x))
    if task.reverse:
        x, mask, outputs = x[:, ::-1], mask[:, ::-1], outputs[:, ::-1]
    weights = w_ih, w_hh, w_hr
    panel_dtypes = _panel_dtypes(task, weights, snapshots)
    plan = plans.Forward(_problem(task, x, mask, weights, panel_dtypes), saved is not None, _strides(outputs))
    _complete(plans.plan_forward, plan, task)
    panels = [_panels(snapshot, plan, which, weights[which]) for which, snapshot in enumerate(snapshots)]
    scales = [_scales(snapshot, w) for snapshot, w in zip(snapshots, weights, strict=True)]
    plain = [w if packed is None else None for w, packed in zip(weights, panels, strict=True)]
    code, schedule = _code(task, False, panel_dtypes), Schedule.from_buffer_copy(plan.schedule)
    if all(w is None for w in plain):  # nothing is left to pack, or to make room for
        schedule.first, schedule.shared_bytes = 1, plan.ih_at * task.dtype.itemsize
    elif plan.loop.unpacked:
        code.unpacked = unpacked.multiply_transposed.address(task.dtype, w=x.dtype)
    h, state = map(layout.empty, task.state_shapes, (x, x))
    initial = _or_null((h0, state0), x.dtype)
    arrays = x, mask, *_or_null(plain, x.dtype), *panels, *scales, params, eps, *initial, outputs, h, state, saved
    recurrent_forward.forward.add_step(task.dtype, schedule, plan, code, *arrays)
    layout.write_back(staged, y)
    return h, state


def backward(
    task: Task, operands: Operands, w_hr: Array | None, saved: Array, dy: Array | None, dh: Array | None,
    dstate: Array | None, dx: Array | None, dweights: Weights,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Writes those of dx and the weights' gradients that are given; dx has contiguous rows.

    Returns the gradients of the params, h0 and state0, never in 16 bits. `dh` and `dstate` are contiguous.
    """
    x, mask, w_ih, w_hh, params = operands
    x, dy = x if dweights[0] is None else _with_rows(x), None if dy is None else _with_rows(dy)
    if task.reverse:
        x, mask = x[:, ::-1], mask[:, ::-1]
        dy, dx = (None if v is None else v[:, ::-1] for v in (dy, dx))
    weights, short = (w_ih, w_hh, w_hr), plans.is_short(task.batch, task.steps)
    staged = [layout.empty(dw.shape, dw) if short and dw is not None and not _has_rows(dw) else dw for dw in dweights]
    needs = (gradient is not None for gradient in (dx, *staged))
    panel_dtypes = [task.dtype] * len(weights)
    plan = plans.Backward(_problem(task, x, mask, weights, panel_dtypes), *needs, *map(_strides, (dy, dx, *staged)))
    _complete(plans.plan_backward, plan, task)
    code = _code(task, True, panel_dtypes)
    if short:
        code.unpacked = unpacked.multiply.address(task.dtype, w=x.dtype)
    dparams, dh0, dstate0 = (layout.empty(shape, params) for shape in (params.shape, *task.state_shapes))
    result_dtype = next((gradient for gradient in (dx, *staged) if gradient is not None), x).dtype
    upstream, results = _or_null((dy, dh, dstate), x.dtype), _or_null((dx, *staged), result_dtype)
    arrays = x, mask, *_or_null(weights, x.dtype), params, saved, *upstream, *results, dparams, dh0, dstate0
    recurrent_backward.backward.add_step(task.dtype, plan.schedule, plan, code, *arrays)
    for result, dw in zip(staged, dweights, strict=True):
        if result is not None:
            layout.write_back(result, dw)
    return dparams, dh0, dstate0
