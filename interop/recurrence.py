"""The recurrent operations in a form that a framework can hold: plain arrays, and a cell that is named by a string.

The cell's biases and other parameters are one table, `params` (rows, H), which the framework puts together. What the
backward pass needs is one flat result, `saved`.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.cpu.recurrent.passes import clear_spare_lanes
from hotloop.kernels.formulas import cells, standard_cells
from hotloop.kernels.formulas.cells import Program, Task
from hotloop.kernels.ops import recurrent_arguments
from hotloop.kernels.ops.dispatch import backend_for
from hotloop.kernels.ops.records import Record

_FAMILY = recurrent_arguments.Family("recurrent", (), "params", "state")
_BUILT_IN = {
    "lstm": lambda: standard_cells.lstm(False, "tanh", "sigmoid"),
    "peephole lstm": lambda: standard_cells.lstm(True, "tanh", "sigmoid"),
    "gru": lambda: standard_cells.gru(True, "tanh", "sigmoid"),
    "gru that resets first": lambda: standard_cells.gru(False, "tanh", "sigmoid"),
}
_custom_cells: dict[str, Program] = {}


@functools.cache
def program(cell: str) -> Program:
    """The traced formulas of the cell with this name."""
    if cell.startswith("rnn "):
        return standard_cells.rnn(False, cell.removeprefix("rnn "))
    return _custom_cells.get(cell) or _BUILT_IN[checks.choice("cell", cell, list(_BUILT_IN))]()


@functools.cache
def _registered(traced: Program) -> str:
    _custom_cells[name := f"cell {hashlib.sha256(repr(traced).encode()).hexdigest()[:24]}"] = traced
    return name


def name_of(cell: cells.Cell) -> str:
    """The name of a user's cell. It is a hash of the cell's formulas, and so the same in every process."""
    return _registered(cells.program(cell))


def check_shapes(gates: int, x: Any, w_ih: Any, w_hh: Any, **others: Any) -> None:
    """Check any framework's arrays. Each of `others` is an array or None, with its shape in the letters NTGH."""
    recurrent_arguments.check_shapes(gates, tuple(x.shape), tuple(w_ih.shape), tuple(w_hh.shape))
    sizes = {"N": x.shape[0], "T": x.shape[1], "G": w_hh.shape[0], "H": w_hh.shape[1]}
    for argument, (array, letters) in others.items():
        if array is not None and tuple(array.shape) != (shape := tuple([sizes.get(size, size) for size in letters])):
            raise ValueError(f"{argument} must have shape {shape}, got {tuple(array.shape)}")


def _task(cell: str, x: Any, w_hh: Any) -> Task:
    batch, steps, features = x.shape
    dtype = np.dtype(f"f{x.dtype.itemsize}")
    return Task(program(cell), dtype, batch, steps, features, w_hh.shape[1], False, False, False)


def _shapes(x: Any, w_hh: Any, cell: str, training: bool, **_: Any) -> list[Shape]:
    task, backend = _task(cell, x, w_hh), backend_for(0 if getattr(x, "is_cuda", False) else None)
    h, saved = (task.batch, task.hidden), backend.recurrent.saved_size(task) if training else 0
    return [(task.batch, task.steps, task.hidden), h, (task.program.states, *h), (saved,)]


def _forward(
    x: Array, w_ih: Array, w_hh: Array, params: Array, h0: Array | None, state0: Array | None, mask: Array | None,
    cell: str, reverse: bool, training: bool, out: Array, saved_out: Array, repeatable: bool = False,
) -> tuple[Array, ...]:  # fmt: skip
    """With `repeatable`, the elements of `saved` that the backward pass does not read are zeros."""
    if repeatable := repeatable and training:
        saved_out.fill(0)
    operands, options = (x, w_ih, w_hh, [params], h0, state0), (mask, reverse, "carry", training, out)
    y, h, state, _ = recurrent_arguments.forward(_FAMILY, program(cell), *operands, options, room=saved_out)
    if repeatable and saved_out.size and not devices.on_gpu(x):
        clear_spare_lanes(_task(cell, x, w_hh), saved_out)
    return y, h, state, saved_out


def _backward(
    dy: Array | None, dh: Array | None, dstate: Array | None, saved: Array, x: Array, w_ih: Array, w_hh: Array,
    params: Array, mask: Array | None, cell: str, reverse: bool, needs: Sequence[bool], out: Sequence[Array | None],
) -> None:  # fmt: skip
    opened = recurrent_arguments.reopened(_FAMILY, program(cell), x, w_ih, w_hh, [params], mask, reverse, saved)
    order = 0, 1, 2, 4, 5, 3  # the gradient of params comes last there
    recurrent_arguments.backward(
        _FAMILY, dy, opened, dh, dstate, [needs[i] for i in order], [out[i] for i in order], False
    )


RECORD = Record(
    _forward, _backward, ("x", "w_ih", "w_hh", "params", "h0", "state0"), _shapes, ("y", "h", "state"), ("saved",)
)
