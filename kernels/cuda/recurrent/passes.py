"""Planning both passes of any cell. The input product and the weights' gradients are GEMMs outside the time loop.

With a projection, the cell's kernel sees only the output before it, and h goes through GEMMs between its launches.
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from hotloop.kernels.core import devices, layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.integers import ceil_div, clip, round_up
from hotloop.kernels.core.strides import Shape
from hotloop.kernels.core.views import Scalar, as_array, planner_of
from hotloop.kernels.cuda import elementwise, sums, tuning
from hotloop.kernels.cuda import rows as along_rows
from hotloop.kernels.cuda.copying import uploaded
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.matmul import matmul
from hotloop.kernels.cuda.runtime.launcher import Launch
from hotloop.kernels.formulas import norms
from hotloop.kernels.formulas.cells import Task
from hotloop.kernels.formulas.rows import PerElement, PerRow, Results, Row, traced
from hotloop.kernels.math import where

from . import cell
from .cell import SEQUENCES, UNITS, Plan

Operands: TypeAlias = tuple[Array, ...]  # x, a mask of bool, w_ih, w_hh, and the contiguous (params, H)


def _launch(task: Task, backward: bool, w: Array, mask: Array | None, y: Array | None) -> Launch:
    """The launch of the cell's kernel, for the matrix `w` that it multiplies by. `y` stands for dy too."""
    hidden, size, (rows, columns) = task.hidden, w.itemsize, w.shape
    fused = not (task.normalise or task.projection) and task.batch * w.size <= tuning.FUSED_TERMS
    if fused and w.nbytes <= tuning.ONE_LAUNCH_BYTES:
        warps = ceil_div(hidden, UNITS * ceil_div(hidden, UNITS * cell.MOST_WARPS))
        pitch = round_up(columns - 16, 32) + 16  # two units' rows then lie in different banks
        fits = rows * pitch * size <= devices.facts(planner_of(w).device).shared_bytes
        units, groups, pitch = hidden, 1, pitch if fits and task.steps > 1 else 0
    else:
        groups = clip(ceil_div(task.batch, SEQUENCES), 1, 4)
        warps = 4 // groups
        units, pitch = warps * UNITS, 0
    blocks = ceil_div(hidden, units)
    split = indexing.divisor(blocks), units, indexing.divisor(warps), groups
    sizes, flags = (task.batch, task.steps, hidden), (int(task.reverse), int(task.reset))
    mask_steps: Any = (0, 0) if mask is None else indexing.steps(mask)
    y_steps: Any = (0, 0, 0) if y is None else indexing.steps(y)
    plan = Plan(*sizes, *flags, *split, int(fused), rows, columns, pitch, mask_steps, y_steps)
    kernel = (cell.backward if backward else cell.forward)(task.dtype, task.program)
    blocks *= ceil_div(task.batch, groups * SEQUENCES)
    return Launch(kernel, plan, blocks, rows * pitch * size, 32 * warps * groups)


def _runs_all_phases(launch: Launch) -> bool:
    return bool(launch.plan.fused) and launch.plan.blocks.value == 1


def _saved_shapes(task: Task, training: bool) -> list[Shape]:
    """The shapes of each phase's h and of its kept values; with normalisation, of the two products before that; and
    with a projection, of the cell's output and of the projected h that enters each step."""
    each, stages = (task.batch, task.steps, task.hidden), len(task.program.stages)
    projected = [(*each[:2], task.hidden * bool(task.projection)), (*each[:2], task.projection)]
    return [(stages, *each), (stages * task.program.slots * training, *each), (2 * task.normalise, *each), *projected]


def saved_size(task: Task) -> int:
    """The values that the forward pass saves: the arrays of `_saved_shapes`, and then eps."""
    return 1 + sum(map(math.prod, _saved_shapes(task, True)))


def _saved_arrays(task: Task, saved: Array) -> Iterator[Array]:
    for shape in _saved_shapes(task, True):
        yield saved[: math.prod(shape)].reshape(shape)
        saved = saved[math.prod(shape) :]


def _stage_rows(task: Task) -> list[slice]:
    """Each stage's rows of the weights."""
    first = task.program.stages[0].gates * task.hidden
    return [slice(0, first), slice(first, None)][: len(task.program.stages)]


def _phases(task: Task) -> list[tuple[int, int, int]]:
    """The number, the time step and the stage of each phase, in the order of the forward pass."""
    steps, stages = range(task.steps)[:: -1 if task.reverse else 1], len(task.program.stages)
    return [(i * stages + stage, t, stage) for i, t in enumerate(steps) for stage in range(stages)]


def _normalise(x: Array, eps: float, y: Array) -> None:
    """Layer norm without a weight or a bias, for matrices at any strides."""
    x, y = x[:, None, :, None], y[:, None, :, None]
    along_rows.run(traced(norms.standard_norm, None), [x, x[:, :, :1], 1.0, 0.0, eps], [y])


def _norm_gradient(row: Row, x: PerElement, dy: PerElement, first: PerRow, eps: PerRow) -> Results:
    return Results(norms.standard_norm_backward(None, row, x, dy, first, 1, 0, eps).per_element)


def _normalise_backward(gradient: Array, x: Array, eps: Array) -> None:
    """Replaces the gradient at the result of `_normalise` by that at x. `eps` is a vector of one."""
    x, gradient = x[:, None, :, None], gradient[:, None, :, None]
    along_rows.run(traced(_norm_gradient), [x, gradient, x[:, :, :1], eps.reshape(1, 1, 1, 1)], [gradient])


def _as_rows(sequences: Array) -> Array:
    """From (N, T, F) to (N * T, F), as a copy if need be."""
    return sequences.reshape(sequences.shape[0] * sequences.shape[1], sequences.shape[2])


def _mask_on_the_gpu(mask: Array) -> Array | None:
    """None for the mask of a call that was given none, which alone has no strides."""
    return uploaded(mask) if any(mask.strides) else None


def _masked(mask: Any, x: Any) -> Any:
    return where(mask, x, 0)


def _cleared(x: Array, mask: Array | None) -> Array:
    """x with zeros under the mask, so that a NaN there reaches no sum."""
    if mask is None:
        return x
    return elementwise.apply(_masked, [as_array(mask, x)[..., None], x], layout.empty(x.shape, x))


def _chosen(mask: Any, x: Any, other: Any) -> Any:
    return where(mask, x, other)


def _passed_over(mask: Any, x: Any) -> Any:
    return where(mask, 0, x)


def _project(task: Task, w_hr: Array, present: Array | None, output: Array, y: Array, h: Array) -> None:
    """Write one step's y from the cell's `output`, and update h. `present` is the step's mask, as (N, 1) reals."""
    matmul(output, w_hr.T, y)
    if present is not None:
        elementwise.apply(_masked, [present, y], y)
    if present is None or task.reset:
        layout.copy(y, h)
    else:
        elementwise.apply(_chosen, [present, y, h], h)


def _project_backward(task: Task, present: Array | None, dy: Array | None, dh: Array, dout: Array) -> None:
    """Set `dout` to the gradient of one step's projected output. dh keeps only what a masked step passes on."""
    layout.copy(dh, dout)
    if dy is not None:
        layout.copy(dy, dout, add=True)
    if present is not None:
        elementwise.apply(_masked, [present, dout], dout)
    if present is None or task.reset:
        dh.fill(0)
    else:
        elementwise.apply(_passed_over, [present, dh], dh)


def _step_masks(task: Task, mask: Array | None, like: Array) -> list[Array | None]:
    """With a projection, each step's mask as `_project` takes it."""
    if mask is None or not task.projection:
        return [None] * task.steps
    reals = as_array(mask, like)
    return [reals[:, t, None] for t in range(task.steps)]


def _initial(given: Array | None, shape: Shape, like: Array) -> Array:
    """A new array that starts with a copy of what is given, and is zero behind that."""
    array = layout.empty(shape, like)
    flat, count = array.reshape(array.size), 0 if given is None else given.size
    flat[count:] = 0
    if given is not None:
        flat[:count] = given.reshape(count)
    return array


def forward(
    task: Task, operands: Operands, w_hr: Array | None, snapshots: tuple[Scalar | None, ...], h0: Array | None,
    state0: Array | None, eps: float, y: Array, saved: Array | None,
) -> tuple[Array, Array]:  # fmt: skip
    """Writes y, and in training the `saved_size` values that `backward` needs. Returns the last h and state.

    The kernels read the weights as they are, so the `snapshots` have nothing to keep.
    """
    x, given_mask, w_ih, w_hh, params = operands
    program, each = task.program, (task.batch, task.hidden)
    h, states = _initial(h0, task.state_shapes[0], x), _initial(state0, (program.registers, *each), x)
    if not y.size:
        return h, states[: program.states]
    if saved is None:
        hs, kept, raw, outputs, projected = (layout.empty(shape, x) for shape in _saved_shapes(task, False))
    else:
        hs, kept, raw, outputs, projected = _saved_arrays(task, saved)
        saved[-1:] = eps
    mask, phases = _mask_on_the_gpu(given_mask), _phases(task)
    step_masks, products = _step_masks(task, mask, x), layout.empty((*y.shape[:2], len(w_ih)), x)
    if task.normalise:
        matmul(_as_rows(_cleared(x, mask)), w_ih.T, _as_rows(raw[0]))
        _normalise(_as_rows(raw[0]), eps, _as_rows(products))
    else:
        matmul(_as_rows(x), w_ih.T, _as_rows(products))
    outputs, last_output = (y, h) if w_hr is None else (outputs, layout.zeros(each, x))
    layout.copy(last_output, hs[0, :, phases[0][1]])
    w = layout.dense(w_hh, (0, 1))
    launch = _launch(task, False, w, mask, outputs)
    recurrent = None if launch.plan.fused else layout.empty(products.shape, x)
    arrays = products, recurrent, params, hs, states, None if saved is None else kept, outputs, last_output
    if _runs_all_phases(launch):
        launch.add_step(w, arrays, mask, 0, len(phases))
        return h, states[: program.states]
    for number, t, stage in phases:
        if recurrent is not None:
            rows = _stage_rows(task)[stage]
            entering = hs[stage, :, t] if w_hr is None else layout.copy(h, projected[:, t])
            matmul(entering, w[rows].T, raw[1, :, t] if task.normalise else recurrent[:, t, rows])
            if task.normalise:
                _normalise(raw[1, :, t], eps, recurrent[:, t])
        launch.add_step(w, arrays, mask, number, 1)
        if w_hr is not None:
            _project(task, w_hr, step_masks[t], outputs[:, t], y[:, t], h)
    return h, states[: program.states]


def backward(
    task: Task, operands: Operands, w_hr: Array | None, saved: Array, dy: Array | None, dh: Array | None,
    dstate: Array | None, dx: Array | None, dweights: tuple[Array | None, ...],
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Writes those of dx and the weights' gradients that are given. Returns those of the params, h0 and state0."""
    dw_ih, dw_hh, dw_hr = dweights
    x, given_mask, w_ih, w_hh, params = operands
    program, each = task.program, (task.batch, task.hidden)
    hs, kept, raw, outputs, projected = _saved_arrays(task, saved)
    mask, phases, stage_rows = _mask_on_the_gpu(given_mask), _phases(task), _stage_rows(task)
    step_masks, dprojected = _step_masks(task, mask, x), layout.empty(projected.shape, x)
    inputs = x if dw_ih is None else _cleared(x, mask)  # before a step reads the mask, which it has to convert
    dh0, dstates = _initial(dh, task.state_shapes[0], x), _initial(dstate, (program.registers, *each), x)
    dgates = drecurrent = layout.empty((task.batch, task.steps, len(w_ih)), x)
    dparams = (layout.empty if dgates.size else layout.zeros)(params.shape, x)
    if dgates.size:
        if task.normalise or program.stages[0].apart:
            drecurrent = layout.empty(dgates.shape, x)
        w = layout.dense(w_hh.T, (0, 1))
        doutputs, dlast = (dy, dh0) if w_hr is None else (layout.empty(outputs.shape, x), layout.zeros(each, x))
        launch = _launch(task, True, w, mask, doutputs)
        per_sequence, eps = layout.zeros((program.params, *each), x), saved[-1:]
        arrays = doutputs, params, hs, kept, dlast, dstates, per_sequence, dgates, drecurrent
        if at_once := _runs_all_phases(launch):
            launch.add_step(w, arrays, mask, len(phases) - 1, len(phases))
        for number, t, stage in phases[:1] if at_once else phases[::-1]:
            if w_hr is not None and doutputs is not None:
                _project_backward(task, step_masks[t], None if dy is None else dy[:, t], dh0, dprojected[:, t])
                matmul(dprojected[:, t], w_hr, doutputs[:, t])
            if not at_once:
                launch.add_step(w, arrays, mask, number, 1)
            if task.normalise:
                _normalise_backward(drecurrent[:, t], raw[1, :, t], eps)
            if number == 0 or not launch.plan.fused:
                matmul(drecurrent[:, t, stage_rows[stage]], w_hh[stage_rows[stage]], dh0, add=True)
        if dparams.size:
            sums.add([per_sequence], [dparams[:, None]])
        if task.normalise:
            _normalise_backward(_as_rows(dgates), _as_rows(raw[0]), eps)
    if dx is not None:
        dense = layout.output_buffer(dx, dx.shape, x, (0, 1, 2))
        matmul(_as_rows(dgates), w_ih, _as_rows(dense))
        layout.write_back(dense, dx)
    if dw_ih is not None:
        matmul(_as_rows(dgates).T, _as_rows(inputs), dw_ih)
    if dw_hh is not None:
        for stage, rows in enumerate(stage_rows):
            matmul(_as_rows(drecurrent)[:, rows].T, _as_rows(hs[stage] if w_hr is None else projected), dw_hh[rows])
    if dw_hr is not None:
        matmul(_as_rows(dprojected).T, _as_rows(outputs), dw_hr)
    return dparams, dh0, dstates[: program.states]
