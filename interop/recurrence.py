"""The recurrent kernels as other frameworks need them: from plain arrays to plain arrays, which the caller allocates.

A cell is named by a string. Its biases and other parameters are one table (params, H), which the framework makes.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.cpu.recurrent import passes as recurrent_passes
from hotloop.kernels.formulas import cells, standard_cells
from hotloop.kernels.formulas.cells import Program, Task
from hotloop.kernels.ops import recurrent_arguments
from hotloop.kernels.ops.dispatch import backend_for, planned

_FAMILY = recurrent_arguments.Family("recurrent", (), "params", "state")
_BUILT_IN = {
    "lstm": lambda: standard_cells.lstm(False, "tanh", "sigmoid"),
    "peephole lstm": lambda: standard_cells.lstm(True, "tanh", "sigmoid"),
    "gru": lambda: standard_cells.gru(True, "tanh", "sigmoid"),
    "gru that resets first": lambda: standard_cells.gru(False, "tanh", "sigmoid"),
}
_own: dict[str, Program] = {}


@functools.cache
def program(name: str) -> Program:
    if name.startswith("rnn "):
        return standard_cells.rnn(False, name.removeprefix("rnn "))
    return _own.get(name) or _BUILT_IN[checks.choice("cell", name, list(_BUILT_IN))]()


@functools.cache
def _registered(own: Program) -> str:
    _own[name := f"cell {hashlib.sha256(repr(own).encode()).hexdigest()[:24]}"] = own
    return name


def name_of(cell: cells.Cell) -> str:
    """It follows from the formulas, so it is the same in every process."""
    return _registered(cells.program(cell))


def check_shapes(gates: int, x: Any, w_ih: Any, w_hh: Any, **others: Any) -> None:
    """For any framework. `others` has, by name, an array or None, and its shape in the letters N, T, G and H."""
    recurrent_arguments.check_shapes(gates, tuple(x.shape), tuple(w_ih.shape), tuple(w_hh.shape))
    sizes = {"N": x.shape[0], "T": x.shape[1], "G": w_hh.shape[0], "H": w_hh.shape[1]}
    for argument, (array, letters) in others.items():
        if array is not None and tuple(array.shape) != (shape := tuple([sizes.get(size, size) for size in letters])):
            raise ValueError(f"{argument} must have shape {shape}, got {tuple(array.shape)}")


def _task(name: str, x: Sequence[Any], hidden: int, itemsize: int) -> Task:
    return Task(program(name), np.dtype(f"f{itemsize}"), x[0], x[1], x[2], hidden, False, False, False)


def result_shapes(name: str, x: Sequence[Any], hidden: int, itemsize: int, gpu: bool, training: bool) -> list[Shape]:
    """Of y, h, the states and what is saved. The lengths in x's shape may be symbols."""
    task, (batch, steps, _) = _task(name, x, hidden, itemsize), x
    saved = backend_for(0 if gpu else None).recurrent.saved_size(task) if training else 0
    return [(batch, steps, hidden), (batch, hidden), (task.program.states, batch, hidden), (saved,)]


def make_repeatable(name: str, y: Array, saved: Array) -> None:
    """For what was saved into zeros."""
    if saved.size and not devices.on_gpu(saved):
        recurrent_passes.clear_spare_lanes(_task(name, y.shape, y.shape[2], y.itemsize), saved)


@planned()
def forward(
    results: Sequence[Array], x: Array, w_ih: Array, w_hh: Array, params: Array, h0: Array | None, state0: Array | None,
    mask: Array | None, name: str, reverse: bool, training: bool,
) -> None:  # fmt: skip
    y, h, state, saved = results
    options = mask, reverse, "carry", training, y
    made = recurrent_arguments.forward(_FAMILY, program(name), x, w_ih, w_hh, [params], h0, state0, options, room=saved)
    for own, result in (made[1], h), (made[2], state):
        result[...] = own


@planned()
def backward(
    out: Sequence[Array | None], upstream: Sequence[Array | None], saved: Array, x: Array, w_ih: Array, w_hh: Array,
    params: Array, mask: Array | None, name: str, reverse: bool,
) -> None:  # fmt: skip
    """From the gradients of y, h and the states, to those in `out`: of x, both weights, the params, h0 and state0."""
    opened = recurrent_arguments.reopened(_FAMILY, program(name), x, w_ih, w_hh, [params], mask, reverse, saved)
    (dy, dh, dstate), ordered = upstream, [*out[:3], *out[4:], out[3]]
    recurrent_arguments.backward(_FAMILY, dy, opened, dh, dstate, [own is not None for own in ordered], ordered, False)
