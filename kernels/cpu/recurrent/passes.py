"""Planning both passes of any cell."""

import functools
from typing import TypeAlias

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.views import Scalar
from hotloop.kernels.cpu.gemm import prepacked
from hotloop.kernels.cpu.gemm.microkernel import row_microkernel, tile_microkernel
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.formulas.cells import Program, Task

from . import backward as recurrent_backward
from . import cell, row_norm
from . import forward as recurrent_forward
from . import plan as plans
from .parts import Code

Operands: TypeAlias = tuple[Array, ...]  # x, a mask of bool, w_ih, w_hh, and the contiguous (params, H)


def _has_rows(array: Array) -> bool:
    return array.shape[2] == 1 or array.strides[2] == array.itemsize


def _with_rows(array: Array) -> Array:
    return array if _has_rows(array) else layout.dense(array, layout.sequence_order(array))


def _strides(strides: Shape, size: int) -> plans.Strides:
    """Element strides, from the byte strides of sequences (N, T, F) or of a weight matrix."""
    n, *t, f = (stride // size for stride in strides)
    return plans.Strides(n, *t or (0,), f)


def cell_problem(program: Program, *sizes: int) -> plans.Problem:
    """The `Problem` for these sizes, with the fields that follow from the cell filled in."""
    assert not any(stage.apart for stage in program.stages[1:])
    problem, first = plans.Problem(*sizes), program.stages[0]
    problem.gates, problem.states, problem.registers, problem.params = program[1:]
    problem.kept, problem.apart, problem.early_gates = program.slots, first.apart, first.gates
    return problem


def _problem(task: Task, x: Array, mask: Array, w_ih: Array, w_hh: Array) -> plans.Problem:
    size, sizes = task.dtype.itemsize, (task.batch, task.steps, task.features, task.hidden)
    problem = cell_problem(task.program, size, threads.get_num_threads(), *sizes)
    problem.normalise, problem.reset, problem.mask = task.normalise, task.reset, plans.Strides(*mask.strides)
    problem.x, problem.w_ih, problem.w_hh = (_strides(array.strides, size) for array in (x, w_ih, w_hh))
    return problem


def _complete(planner: Routine, plan: plans.Forward | plans.Backward, task: Task) -> None:
    if planner(ANY_DTYPE, plan):
        sizes = task.batch, task.steps, task.features
        raise ValueError(f"x and the weights must be smaller, got x of shape {sizes} for {task.hidden} hidden units")


def _code(task: Task, single: bool, normalise: Routine, stages: list[Routine]) -> Code:
    """The addresses of a pass's routines. `single` says that the input GEMM has only one row."""
    products = (row_microkernel if one else tile_microkernel for one in (single, task.batch == 1))
    routines = *products, normalise if task.normalise else None, *stages
    return Code(*(routine.address(task.dtype) if routine else 0 for routine in routines))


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
    sizes = task.batch, task.steps * len(task.program.stages), task.hidden, task.program.slots, task.normalise
    return plans.saved_layout(task.dtype.itemsize, *sizes)


def saved_size(task: Task) -> int:
    return _saved_layout(task)[-1]


def clear_spare_lanes(task: Task, saved: Array) -> None:
    """Zero the saved lanes beyond the last unit, which hold scratch values. Not for normalised cells."""
    (h_pitch, kept_pitch, kept_at, _), lanes = _saved_layout(task), VECTOR_BYTES // saved.itemsize
    saved[: kept_at - kept_at % h_pitch].reshape(-1, h_pitch)[:, task.hidden :] = 0
    if kept_pitch and (used := task.hidden % lanes):
        saved[kept_at:].reshape(-1, kept_pitch // lanes, lanes)[:, -task.program.slots :, used:] = 0


def _panels(snapshot: Scalar | None, plan: plans.Forward, recurrent: bool, w: Array) -> Array | None:
    if snapshot is None:
        return None
    q, loop = plan.problem, plan.loop
    form = "recurrent", q.gates, q.early_gates, loop.panel if recurrent else plan.input_panel
    nbytes = q.gates * loop.padded * w.shape[1] * q.itemsize
    return prepacked.packed_panels(snapshot, w, form, nbytes, recurrent_forward.pack, plan.schedule, plan, recurrent, w)


def forward(
    task: Task, operands: Operands, snapshots: tuple[Scalar | None, ...], h0: Array | None, state0: Array | None,
    eps: float, y: Array, saved: Array | None,
) -> tuple[Array, Array]:  # fmt: skip
    """Writes y, and in training the `saved_size` values that `backward` needs. Returns the last h and state.

    `snapshots` are where w_ih and w_hh come from, if they are packed. `h0` and `state0` are contiguous.
    """
    x, mask, w_ih, w_hh, params = operands
    outputs = staged = y if _has_rows(y) else layout.empty(y.shape, x, layout.sequence_order(x))
    if task.reverse:
        x, mask, outputs = x[:, ::-1], mask[:, ::-1], outputs[:, ::-1]
    plan = plans.Forward(_problem(task, x, mask, w_ih, w_hh), saved is not None)
    plan.y = _strides(outputs.strides, x.itemsize)
    _complete(plans.plan_forward, plan, task)
    code = _code(task, task.batch == task.steps == 1, row_norm.normalise, stage_routines(task.program, False))
    schedule = Schedule.from_buffer_copy(plan.schedule)
    if all(snapshot is not None for snapshot in snapshots):  # nothing is left to pack, or to make room for
        schedule.first, schedule.shared_bytes = 1, plan.ih_at * x.itemsize
    panels = _panels(snapshots[0], plan, False, w_ih), _panels(snapshots[1], plan, True, w_hh)
    h, state = (layout.empty((*rows, task.batch, task.hidden), x) for rows in ((), (task.program.states,)))
    arrays = x, mask, w_ih, w_hh, *panels, params, eps, h0, state0, outputs, h, state, saved
    recurrent_forward.forward.add_step(task.dtype, schedule, plan, code, *arrays)
    layout.write_back(staged, y)
    return h, state


def backward(
    task: Task, operands: Operands, saved: Array, dy: Array | None, dh: Array | None, dstate: Array | None,
    dx: Array | None, dw_ih: Array | None, dw_hh: Array | None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Writes those of dx, dw_ih and dw_hh that are given; dx has contiguous rows.

    Returns the gradients of the params, h0 and state0. `dh` and `dstate` are contiguous.
    """
    x, mask, w_ih, w_hh, params = operands
    x, dy = x if dw_ih is None else _with_rows(x), None if dy is None else _with_rows(dy)
    if task.reverse:
        x, mask = x[:, ::-1], mask[:, ::-1]
        dy, dx = (None if v is None else v[:, ::-1] for v in (dy, dx))
    strides = (plans.Strides() if v is None else _strides(v.strides, x.itemsize) for v in (dy, dx, dw_ih, dw_hh))
    plan = plans.Backward(_problem(task, x, mask, w_ih, w_hh), *(v is not None for v in (dx, dw_ih, dw_hh)), *strides)
    _complete(plans.plan_backward, plan, task)
    code = _code(task, False, row_norm.normalise_backward, stage_routines(task.program, True))
    dh0, dstate0 = (layout.empty((*rows, task.batch, task.hidden), x) for rows in ((), (task.program.states,)))
    dparams = layout.empty(params.shape, x)
    arrays = x, mask, w_ih, w_hh, params, saved, dy, dh, dstate, dx, dw_ih, dw_hh, dparams, dh0, dstate0
    recurrent_backward.backward.add_step(task.dtype, plan.schedule, plan, code, *arrays)
    return dparams, dh0, dstate0
