"""Both passes of any cell over checked arrays: plan, allocate, launch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotloop.kernels.core import layout, packing
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.cpu.gemm.microkernel import row_product, tile_product
from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.builtin import ANY_DTYPE
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.formulas.cells import Program

from . import backward as recurrent_backward
from . import cell, row_norm
from . import forward as recurrent_forward
from . import plan as plans
from .parts import Code

_TIME_MAJOR = 1, 0, 2


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """All that a plan follows from, but for strides and threads. It is looked up by identity, so keep it."""

    program: Program
    dtype: DType
    batch: int
    steps: int
    features: int
    hidden: int
    normalise: bool
    reset: bool
    reverse: bool


Operands: TypeAlias = tuple[Array, ...]  # x, a mask of bool, w_ih, w_hh, and the contiguous (params, H)


def order_of(x: Array) -> layout.Order | None:
    """The memory order of results that are like the sequences `x`: time-major, or None for batch-major."""
    n, t, _ = x.strides
    return _TIME_MAJOR if 0 < abs(n) < abs(t) else None


def has_rows(array: Array) -> bool:
    return array.shape[2] == 1 or array.strides[2] == array.itemsize


def _with_rows(array: Array) -> Array:
    return array if has_rows(array) else layout.copy(array, layout.empty(array.shape, array.dtype, order_of(array)))


def _strides(strides: Shape, size: int) -> plans.Strides:
    """From the strides in bytes of sequences, or of weights."""
    n, *t, f = (stride // size for stride in strides)
    return plans.Strides(n, *t or (0,), f)


def cell_problem(program: Program, *sizes: int) -> plans.Problem:
    """With what follows from the cell."""
    assert not any(stage.apart for stage in program.stages[1:])
    problem, first = plans.Problem(*sizes), program.stages[0]
    problem.gates, problem.states, problem.registers, problem.params = program[1:]
    problem.kept, problem.apart, problem.early_gates = program.slots, first.apart, first.gates
    return problem


def _problem(task: Task, thread_count: int, x: Shape, mask: Shape, w_ih: Shape, w_hh: Shape) -> plans.Problem:
    size = task.dtype.itemsize
    problem = cell_problem(task.program, size, thread_count, task.batch, task.steps, task.features, task.hidden)
    problem.normalise, problem.reset, problem.mask = task.normalise, task.reset, plans.Strides(*mask)
    problem.x, problem.w_ih, problem.w_hh = (_strides(strides, size) for strides in (x, w_ih, w_hh))
    return problem


def _complete(planner: Routine, plan: plans.Forward | plans.Backward, task: Task) -> None:
    if planner(ANY_DTYPE, plan):
        sizes = task.batch, task.steps, task.features
        raise ValueError(f"x and the weights must be smaller, got x of shape {sizes} for {task.hidden} hidden units")


def _code(task: Task, single: bool, normalise: Routine, stages: list[Routine]) -> Code:
    """`single` tells whether w_ih's product has one row."""
    products = (row_product if one else tile_product for one in (single, task.batch == 1))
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


class _Pass(NamedTuple):
    plan: Any
    launch: Callable[..., None]  # takes the kernel's arguments from x on
    saved_shape: Shape


@functools.lru_cache(maxsize=1024)
def _plan_forward(task: Task, thread_count: int, training: bool, packed: bool, y: Shape, *strides: Shape) -> _Pass:
    plan = plans.Forward(_problem(task, thread_count, *strides), training)
    plan.y = _strides(y, task.dtype.itemsize)
    _complete(plans.plan_forward, plan, task)
    code = _code(task, task.batch == task.steps == 1, row_norm.normalise, stage_routines(task.program, False))
    schedule = plan.schedule
    if packed:  # nothing is left to pack, or to make room for
        schedule = Schedule.from_buffer_copy(schedule)
        schedule.first, schedule.shared_bytes = 1, plan.ih_at * task.dtype.itemsize
    return _Pass(plan, recurrent_forward.forward.prepared(task.dtype, schedule, plan, code), (plan.loop.saved_size,))


@functools.lru_cache(maxsize=1024)
def _plan_backward(task: Task, thread_count: int, results: tuple[Shape | None, ...], *strides: Shape) -> _Pass:
    """`results` has the strides of dy, dx, dw_ih and dw_hh, or None for each that is absent."""
    own = (plans.Strides() if given is None else _strides(given, task.dtype.itemsize) for given in results)
    plan = plans.Backward(_problem(task, thread_count, *strides), *(given is not None for given in results[1:]), *own)
    _complete(plans.plan_backward, plan, task)
    code = _code(task, False, row_norm.normalise_backward, stage_routines(task.program, True))
    launch = recurrent_backward.backward.prepared(task.dtype, plan.schedule, plan, code)
    return _Pass(plan, launch, (plan.loop.saved_size,))


def _saved_layout(task: Task) -> tuple[int, int, int, int]:
    sizes = task.batch, task.steps * len(task.program.stages), task.hidden, task.program.slots, task.normalise
    return plans.saved_layout(task.dtype.itemsize, *sizes)


def saved_size(task: Task) -> int:
    return _saved_layout(task)[-1]


def clear_spare_lanes(task: Task, saved: Array) -> None:
    """Without normalisation. The lanes beyond the last unit hold whatever the scratch did."""
    (h_pitch, kept_pitch, kept_at, _), lanes = _saved_layout(task), VECTOR_BYTES // saved.itemsize
    saved[: kept_at - kept_at % h_pitch].reshape(-1, h_pitch)[:, task.hidden :] = 0
    if kept_pitch and (used := task.hidden % lanes):
        saved[kept_at:].reshape(-1, kept_pitch // lanes, lanes)[:, -task.program.slots :, used:] = 0


def check_saved(saved: Array, shape: Shape, dtype: DType) -> None:
    if saved.shape != shape or saved.dtype != dtype or not saved.flags.c_contiguous:
        raise ValueError(f"saved must be as the forward call returned it, with {shape} values; got {saved.shape}")


def _panels(snapshot: Packed, plan: plans.Forward, recurrent: bool, w: Array) -> Array:
    q, loop = plan.problem, plan.loop
    form = "recurrent", q.gates, q.early_gates, loop.panel if recurrent else plan.input_panel
    size = q.gates * loop.padded * w.shape[1] * q.itemsize
    return packing.kept_form(snapshot, form, size, recurrent_forward.pack, plan.schedule, plan, recurrent, w)


def forward(
    task: Task,
    operands: Operands,
    ih: Packed | None,
    hh: Packed | None,
    h0: Array | None,
    state0: Array | None,
    eps: float,
    training: bool,
    out: Array | None,
    room: Array | None,
) -> tuple[Array, Array, Array, Array | None]:
    """y, the last h and state, and in training what `backward` needs. `h0` and `state0` are contiguous.

    `ih` and `hh` are the snapshots that the weights come from, if any. `room` is memory of `saved_size` for what is
    saved, if the caller has some.
    """
    (x, mask, w_ih, w_hh, params), dtype, batch, hidden = operands, task.dtype, task.batch, task.hidden
    direct = out is not None and has_rows(out)
    y = to = out if out is not None and direct else layout.empty((batch, task.steps, hidden), dtype, order_of(x))
    if task.reverse:
        x, mask, to = x[:, ::-1], mask[:, ::-1], y[:, ::-1]
    strides = to.strides, x.strides, mask.strides, w_ih.strides, w_hh.strides
    plan, launch, saved_shape = _plan_forward(task, threads.get_num_threads(), training, bool(ih and hh), *strides)
    h, state = np.empty((batch, hidden), dtype), np.empty((task.program.states, batch, hidden), dtype)
    saved = (layout.empty(saved_shape, dtype) if room is None else room) if training else None
    if room is not None and training:
        check_saved(room, saved_shape, dtype)
    panels = ih and _panels(ih, plan, False, w_ih), hh and _panels(hh, plan, True, w_hh)
    launch(x, mask, w_ih, w_hh, *panels, params, eps, h0, state0, to, h, state, saved)
    return y if out is None or direct else layout.copy(y, out), h, state, saved


def backward(
    task: Task,
    operands: Operands,
    saved: Array,
    dy: Array | None,
    dh: Array | None,
    dstate: Array | None,
    dx: Array | None,
    dw_ih: Array | None,
    dw_hh: Array | None,
) -> tuple[Array, Array, Array]:
    """Writes those of dx, dw_ih and dw_hh that are given; dx has contiguous rows.

    Returns the gradients of the params, h0 and state0. `dh` and `dstate` are contiguous.
    """
    (x, mask, w_ih, w_hh, params), dtype, batch, hidden = operands, task.dtype, task.batch, task.hidden
    x, dy = x if dw_ih is None else _with_rows(x), None if dy is None else _with_rows(dy)
    if task.reverse:
        x, mask = x[:, ::-1], mask[:, ::-1]
        dy, dx = (None if v is None else v[:, ::-1] for v in (dy, dx))
    own = tuple([None if v is None else v.strides for v in (dy, dx, dw_ih, dw_hh)])
    strides = x.strides, mask.strides, w_ih.strides, w_hh.strides
    _, launch, saved_shape = _plan_backward(task, threads.get_num_threads(), own, *strides)
    check_saved(saved, saved_shape, dtype)
    dh0, dstate0 = np.empty((batch, hidden), dtype), np.empty((task.program.states, batch, hidden), dtype)
    dparams = np.empty(params.shape, dtype)
    launch(x, mask, w_ih, w_hh, params, saved, dy, dh, dstate, dx, dw_ih, dw_hh, dparams, dh0, dstate0)
    return dparams, dh0, dstate0
