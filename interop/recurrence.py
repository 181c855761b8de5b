"""The recurrent operations in a form that a framework can hold: plain arrays, and a cell that is named by a string.

The cell's biases and other parameters are one table, `params` (rows, H), which the framework puts together. What the
backward pass needs is one flat result, `saved`, which is float32 beside 16-bit operands. `stepper` gives a step in the
framework's own operations, for what the kernels cannot do, such as second derivatives.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import ActivationLike, Array, Shape
from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.cpu.recurrent.passes import clear_spare_lanes
from hotloop.kernels.formulas import activations, cells, standard_cells
from hotloop.kernels.formulas.cells import Program, Task
from hotloop.kernels.ops import recurrent_arguments
from hotloop.kernels.ops.dispatch import backend_for
from hotloop.kernels.ops.records import Record

from .formulas import Evaluator

FAMILY = recurrent_arguments.Family("recurrent", (), "params", "state")
_BUILT_IN: dict[str, Callable[..., Program]] = {
    "lstm": functools.partial(standard_cells.lstm, False),
    "peephole lstm": functools.partial(standard_cells.lstm, True),
    "gru": functools.partial(standard_cells.gru, True),
    "gru that resets first": functools.partial(standard_cells.gru, False),
    "rnn": functools.partial(standard_cells.rnn, False),
    "normalised rnn": functools.partial(standard_cells.rnn, True),
}
_USUAL = "tanh", "sigmoid"
_custom_cells: dict[str, Program] = {}


@functools.cache
def program(cell: str) -> Program:
    """The traced formulas of the cell with this name: a built-in one, with any activations after it, or a user's."""
    if cell in _custom_cells:
        return _custom_cells[cell]
    words = cell.split()
    kind = checks.choice("cell", " ".join(word for word in words if word not in activations.NAMES), list(_BUILT_IN))
    return _BUILT_IN[kind](*words[len(kind.split()) :] or _USUAL)


@functools.cache
def _registered(traced: Program) -> str:
    _custom_cells[name := f"cell {hashlib.sha256(repr(traced).encode()).hexdigest()[:24]}"] = traced
    return name


def name_of(cell: cells.Cell) -> str:
    """The name of a user's cell. It is a hash of the cell's formulas, and so the same in every process."""
    return _registered(cells.program(cell))


def built_in(kind: str, *functions: ActivationLike) -> str:
    """The name of a built-in kind of cell with this `activation` and, if it has gates, this `gate_activation`."""
    if functions == _USUAL:
        return kind
    if any(map(callable, functions)):
        return _registered(_BUILT_IN[kind](*functions))
    for argument, function in zip(("activation", "gate_activation"), functions, strict=False):
        kind += " " + checks.choice(argument, "identity" if function is None else function, activations.NAMES)
    return kind


def check_shapes(gates: int, x: Any, w_ih: Any, w_hh: Any, w_hr: Any = None, **others: Any) -> None:
    """Check any framework's arrays. Each of `others` is an array or None, with its shape in the letters NTGHP.

    G is the rows of the weights, H the units, and P the width of h, which is H without a projection.
    """
    inputs, hh, hr = tuple(x.shape), tuple(w_hh.shape), None if w_hr is None else tuple(w_hr.shape)
    recurrent_arguments.check_shapes(gates, inputs, tuple(w_ih.shape), hh, hr)
    sizes = {"N": inputs[0], "T": inputs[1], "G": hh[0], "H": hh[0] // gates, "P": hh[1]}
    for argument, (array, letters) in others.items():
        if array is not None and tuple(array.shape) != (shape := tuple([sizes.get(size, size) for size in letters])):
            raise ValueError(f"{argument} must have shape {shape}, got {tuple(array.shape)}")


def task_of(cell: str, x: Any, w_hh: Any, w_hr: Any, eps: float | None) -> Task:
    """A `Task` that is good for the sizes of the results. The arrays may be any framework's."""
    (batch, steps, features), dtype = x.shape, np.dtype(f"f{max(x.dtype.itemsize, 4)}")
    projection, hidden = (0, w_hh.shape[1]) if w_hr is None else w_hr.shape
    return Task(program(cell), dtype, batch, steps, features, hidden, eps is not None, False, False, projection)


def _shapes(x: Any, w_hh: Any, cell: str, training: bool, w_hr: Any, eps: float | None, **_: Any) -> list[Shape]:
    task, backend = task_of(cell, x, w_hh, w_hr, eps), backend_for(0 if getattr(x, "is_cuda", False) else None)
    saved = backend.recurrent.saved_size(task) if training else 0
    return [(task.batch, task.steps, task.outputs), *task.state_shapes, (saved,)]


def _forward(
    x: Array, w_ih: Array, w_hh: Array, params: Array, h0: Array | None, state0: Array | None, mask: Array | None,
    cell: str, reverse: bool, training: bool, out: Array, saved_out: Array, w_hr: Array | None = None,
    masked: str = "carry", eps: float | None = None, repeatable: bool = False,
) -> tuple[Array, ...]:  # fmt: skip
    """`eps` is for a "normalised rnn". With `repeatable`, what the backward pass does not read in `saved` is zeros."""
    if repeatable := repeatable and training:
        saved_out.fill(0)
    operands, options = (x, w_ih, w_hh, [params], h0, state0), (mask, reverse, masked, training, out)
    y, h, state, _ = recurrent_arguments.forward(FAMILY, program(cell), *operands, options, eps, saved_out, w_hr)
    if repeatable and saved_out.size and not devices.on_gpu(x):
        clear_spare_lanes(task_of(cell, x, w_hh, w_hr, eps), saved_out)
    return y, h, state, saved_out


def _backward(
    dy: Array | None, dh: Array | None, dstate: Array | None, saved: Array, x: Array, w_ih: Array, w_hh: Array,
    params: Array, mask: Array | None, cell: str, reverse: bool, needs: Sequence[bool], out: Sequence[Array | None],
    w_hr: Array | None = None, masked: str = "carry", eps: float | None = None,
) -> None:  # fmt: skip
    operands, options = (x, w_ih, w_hh, [params]), (mask, reverse, masked)
    opened = recurrent_arguments.reopened(FAMILY, program(cell), *operands, options, eps, saved, w_hr)
    order = (0, 1, 2, 4, 5, 3, 6)[: 6 if w_hr is None else 7]  # the gradient of params comes after the states' there
    recurrent_arguments.backward(
        FAMILY, dy, opened, dh, dstate, [needs[i] for i in order], [out[i] for i in order], False
    )


_OPERANDS = "x", "w_ih", "w_hh", "params", "h0", "state0", "w_hr"
RECORD = Record(_forward, _backward, _OPERANDS, _shapes, ("y", "h", "state"), ("saved",), dtypes={"saved": widened})


def stepper(
    evaluator: Evaluator, library: Any, split: Callable[[Any, int], Sequence[Any]], cell: str, w_hh: Any,
    params: Sequence[Any], w_hr: Any = None, masked: str = "carry", eps: float | None = None,
) -> Callable[..., tuple[Any, Any, tuple[Any, ...]]]:  # fmt: skip
    """One step of a cell in a framework's operations: `step(product, h, states, present) -> (y, h, states)`.

    `product` is `x[:, t] @ w_ih.T`, with x made zero where it is masked. `states` is a sequence of (N, H) arrays, and
    `present` is the step's mask as an (N, 1) of booleans, or None. `library` has NumPy's `where` and `zeros_like`, and
    `split(array, count)` cuts the last axis into equal parts.
    """
    traced, rows = program(cell), tuple(params)
    hidden, early = w_hh.shape[0] // traced.gates, traced.stages[0].gates
    weights = [w_hh.T] if len(traced.stages) == 1 else [w_hh[: early * hidden].T, w_hh[early * hidden :].T]
    formulas = [evaluator.compiled(stage.forward) for stage in traced.stages]

    def normalised(product: Any) -> Any:
        if eps is None:
            return product
        centred = product - product.mean(-1)[:, None]
        variance = (centred * centred).mean(-1)[:, None] + eps
        return library.where(variance == 0, 0.0, centred * library.where(variance == 0, 1.0, variance) ** -0.5)

    def step(product: Any, h: Any, states: Sequence[Any], present: Any = None) -> tuple[Any, Any, tuple[Any, ...]]:
        x, y = split(normalised(product), traced.gates), h
        registers = *states, *[library.zeros_like(x[0]) for _ in range(traced.registers - traced.states)]
        for formula, w, stage, inputs in zip(formulas, weights, traced.stages, (x[:early], x[early:]), strict=False):
            values = formula((*inputs, *split(normalised(y @ w), stage.gates), y, *registers, *rows))
            y, *rest = (v if v.ndim == 2 else v + library.zeros_like(x[0]) for v in values[: 1 + traced.registers])
            registers = tuple(rest)
        y, registers = y if w_hr is None else y @ w_hr.T, registers[: traced.states]
        if present is None:
            return y, y, registers
        pairs = zip((y, *registers), (h, *states), strict=True)
        h, *rest = (library.where(present, new, old if masked == "carry" else 0.0) for new, old in pairs)
        return library.where(present, y, 0.0), h, tuple(rest)

    return step
