"""Both passes of any cell. The input product and the weights' gradients are large products outside the time loop."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from hotloop.kernels.core import devices, layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up
from hotloop.kernels.cpu.recurrent.passes import Operands, Task, check_saved, order_of
from hotloop.kernels.cuda import norm
from hotloop.kernels.cuda import sums as cuda_sums
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.matmul import matmul
from hotloop.kernels.cuda.runtime.launcher import Launch
from hotloop.kernels.ops.mapping import evaluate, masked

from . import cell
from .cell import SEQUENCES, UNITS, Plan

_ONE_LAUNCH_BYTES = 512 << 10  # of w_hh: up to here, one SM reads it in less time than a launch takes
_FUSED_TERMS = 1 << 28  # of a step. Beyond that, the tile loop is worth its own launches


@functools.lru_cache(maxsize=1024)
def _launch(task: Task, backward: bool, shared_bytes: int, mask: Shape, y: Shape) -> Launch:
    program, hidden, size = task.program, task.hidden, task.dtype.itemsize
    rows, columns = (program.gates * hidden, hidden)[:: -1 if backward else 1]
    fused = not task.normalise and task.batch * rows * columns <= _FUSED_TERMS
    if fused and rows * columns * size <= _ONE_LAUNCH_BYTES:
        warps = ceil_div(hidden, UNITS * ceil_div(hidden, UNITS * cell.MOST_WARPS))
        pitch = round_up(columns - 16, 32) + 16  # two units' rows then lie in different banks
        units, groups, pitch = hidden, 1, pitch * (rows * pitch * size <= shared_bytes and task.steps > 1)
    else:
        groups = clip(ceil_div(task.batch, SEQUENCES), 1, 4)
        warps = 4 // groups
        units, pitch = warps * UNITS, 0
    blocks = ceil_div(hidden, units)
    split = indexing.divisor(blocks), units, indexing.divisor(warps), groups
    sizes, flags = (task.batch, task.steps, hidden), (int(task.reverse), int(task.reset))
    plan = Plan(*sizes, *flags, *split, int(fused), rows, columns, pitch, (mask[0], mask[1]), (y[0], y[1], y[2]))
    kernel = (cell.backward if backward else cell.forward)(task.dtype, program)
    return Launch(
        kernel, plan, blocks * ceil_div(task.batch, groups * SEQUENCES), rows * pitch * size, 32 * warps * groups
    )


def _planned(task: Task, backward: bool, like: Array, mask: Array | None, y: Array | None) -> Launch:
    steps = ((0, 0, 0) if array is None else indexing.steps(array) for array in (mask, y))
    return _launch(task, backward, devices.facts(devices.number(like)).shared_bytes, *steps)


def _saved_shapes(task: Task, training: bool) -> list[Shape]:
    """Of each phase's h and kept values, and with normalisation of the two products as they were before it."""
    each, stages = (task.batch, task.steps, task.hidden), len(task.program.stages)
    return [(stages, *each), (stages * task.program.slots * training, *each), (2 * task.normalise, *each)]


def saved_size(task: Task, training: bool = True) -> int:
    """Behind those lies eps."""
    return 1 + sum(map(math.prod, _saved_shapes(task, training)))


def _parts(task: Task, saved: Array, training: bool) -> Iterator[Array]:
    for shape in _saved_shapes(task, training):
        yield saved[: math.prod(shape)].reshape(shape)
        saved = saved[math.prod(shape) :]


def _gates(task: Task) -> list[slice]:
    """Each stage's rows of the weights."""
    first = task.program.stages[0].gates * task.hidden
    return [slice(0, first), slice(first, None)][: len(task.program.stages)]


def _phases(task: Task) -> list[tuple[int, int, int]]:
    """The number, the step and the stage of each."""
    steps, stages = range(task.steps)[:: -1 if task.reverse else 1], len(task.program.stages)
    return [(i * stages + stage, t, stage) for i, t in enumerate(steps) for stage in range(stages)]


def _rows(sequences: Array) -> Array:
    return layout.reshape(sequences, (sequences.shape[0] * sequences.shape[1], sequences.shape[2]))


def _mask(mask: Array, like: Array) -> Array | None:
    """None if it is on the host and hides nothing."""
    return None if not devices.on_gpu(mask) and mask.all() else devices.moved(mask, like)


def _cleared(x: Array, mask: Array | None) -> Array:
    """So that a NaN under the mask reaches no sum."""
    return x if mask is None else evaluate(masked, mask[..., None], x)


def _start(given: Array | None, shape: Shape, like: Array) -> Array:
    """Zeros, with a copy of what is given at their start."""
    array = layout.zeros(shape, like, layout.row_major(len(shape)))
    if given is not None:
        layout.copy(given, array.reshape(-1)[: given.size].reshape(given.shape))
    return array


def forward(
    task: Task,
    operands: Operands,
    h0: Array | None,
    state0: Array | None,
    eps: float,
    training: bool,
    out: Array | None,
    room: Array | None,
) -> tuple[Array, Array, Array, Array | None]:
    """As `time_loop.forward`."""
    (x, given_mask, w_ih, w_hh, params), program, each = operands, task.program, (task.batch, task.hidden)
    y = layout.empty((task.batch, task.steps, task.hidden), x, order_of(x)) if out is None else out
    h, states = _start(h0, each, x), _start(state0, (program.registers, *each), x)
    shape = (saved_size(task, training),)
    check_saved(saved := room if training and room is not None else layout.empty(shape, x), shape, x.dtype)
    if y.size:
        (hs, kept, raw), mask, phases = _parts(task, saved, training), _mask(given_mask, x), _phases(task)
        products = layout.empty((*y.shape[:2], len(w_ih)), x)
        matmul(_rows(_cleared(x, mask) if task.normalise else x), w_ih.T, _rows(raw[0] if task.normalise else products))
        if task.normalise:
            norm.layer_norm(_rows(raw[0]), None, None, eps, _rows(products))
            saved[-1:].fill(eps)
        layout.copy(h, hs[0, :, phases[0][1]])
        launch, w = _planned(task, False, x, mask, y), layout.dense(w_hh, (0, 1))
        given = None if launch.plan.fused else layout.empty(products.shape, x)
        arrays = products, given, params, hs, states, kept if training else None, y, h
        if launch.plan.fused and launch.plan.blocks.value == 1:
            launch(w, arrays, mask, 0, len(phases))
            phases = []
        for number, t, stage in phases:
            if given is not None:
                gates = _gates(task)[stage]
                matmul(hs[stage, :, t], w[gates].T, raw[1, :, t] if task.normalise else given[:, t, gates])
                if task.normalise:
                    norm.layer_norm(raw[1, :, t], None, None, eps, given[:, t])
            launch(w, arrays, mask, number, 1)
    return y, h, states[: program.states], saved if training else None


def backward(
    task: Task, operands: Operands, saved: Array, dy: Array | None, dh: Array | None, dstate: Array | None,
    dx: Array | None, dw_ih: Array | None, dw_hh: Array | None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """As `time_loop.backward`."""
    (x, given_mask, w_ih, w_hh, params), program, each = operands, task.program, (task.batch, task.hidden)
    check_saved(saved, (saved_size(task),), task.dtype)
    (hs, kept, raw), mask, phases, gates = _parts(task, saved, True), _mask(given_mask, x), _phases(task), _gates(task)
    dh0, dstates, dparams = (
        _start(dh, each, x),
        _start(dstate, (program.registers, *each), x),
        _start(None, params.shape, x),
    )
    dgates = dr = layout.empty((task.batch, task.steps, len(w_ih)), x)
    if dgates.size:
        if task.normalise or program.stages[0].apart:
            dr = layout.empty(dgates.shape, x)
        launch, w = _planned(task, True, x, mask, dy), layout.dense(w_hh.T, (0, 1))
        sums, eps = _start(None, (program.params, *each), x), saved[-1:]
        arrays: Any = dy, params, hs, kept, dh0, dstates, sums, dgates, dr
        if whole := launch.plan.fused and launch.plan.blocks.value == 1:
            launch(w, arrays, mask, len(phases) - 1, len(phases))
        for number, t, stage in phases[:1] if whole else phases[::-1]:
            if not whole:
                launch(w, arrays, mask, number, 1)
            if task.normalise:
                norm.standardise_backward(dr[:, t], raw[1, :, t], eps, dr[:, t])
            if number == 0 or not launch.plan.fused:
                matmul(dr[:, t, gates[stage]], w_hh[gates[stage]], dh0, add=True)
        cuda_sums.add([sums], [dparams[:, None]])
        if task.normalise:
            norm.standardise_backward(_rows(dgates), _rows(raw[0]), eps, _rows(dgates))
    if dx is not None:
        dense = layout.workplace(dx, dx.shape, x, (0, 1, 2))
        matmul(_rows(dgates), w_ih, _rows(dense))
        layout.deliver(dense, dx)
    if dw_ih is not None:
        matmul(_rows(dgates).T, _rows(_cleared(x, mask)), dw_ih)
    for stage, rows in enumerate(gates) if dw_hh is not None else ():
        matmul(_rows(dr)[:, rows].T, _rows(hs[stage]), dw_hh[rows])  # type: ignore[index]
    return dparams, dh0, dstates[: program.states]
