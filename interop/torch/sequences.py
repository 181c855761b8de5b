"""The recurrent kernels as differentiable functions of tensors, and their operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels import ACTIVATIONS
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.formulas.cells import Cell

from .. import recurrence
from .functions import check_tensors
from .registration import Operator, needs_gradient


class Recurrence(Operator):
    """Any recurrent layer. Its last option, `time_major`, chooses the memory order of y."""

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        x, time_major, (batch, _, hidden) = args[0], args[-1], shape
        return x.new_empty_strided(shape, (hidden, batch * hidden, 1)) if time_major else x.new_empty(shape)


def _composite(*args: Any) -> Any:
    raise RuntimeError("hotloop's recurrent kernels have no second derivative")


operator = Recurrence(
    recurrence.RECORD,
    "recurrent",
    "Tensor x, Tensor w_ih, Tensor w_hh, Tensor params, Tensor? h0, Tensor? state0, Tensor? mask, str cell, "
    "bool reverse, bool training, bool time_major",
    _composite,
)


def scan(
    cell: str, x: Tensor, w_ih: Tensor, w_hh: Tensor, rows: Sequence[tuple[Tensor | None, int]], h0: Tensor | None,
    state0: Tensor | None, mask: Tensor | None, reverse: bool, time_major: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Run a cell over checked tensors. `rows` are the parts of its params with their heights; None stands for zeros."""
    hidden = w_hh.shape[1]
    parts = [x.new_zeros((height, hidden)) if part is None else part.reshape(height, hidden) for part, height in rows]
    tensors = x, w_ih, w_hh, parts[0] if len(parts) == 1 else torch.cat(parts), h0, state0
    order = x.stride(0) < x.stride(1) if time_major is None else time_major
    mask = None if mask is None else mask.detach()
    return operator(*tensors, mask, cell, bool(reverse), needs_gradient(tensors), bool(order))[:3]


def check_sequence(gates: int, x: Tensor, w_ih: Tensor, w_hh: Tensor, **others: tuple[Tensor | None, Any]) -> None:
    check_tensors(x=x, w_ih=w_ih, w_hh=w_hh, **{name: tensor for name, (tensor, _) in others.items()})
    recurrence.check_shapes(gates, x, w_ih, w_hh, **others)


def lstm(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor | None = None, *, h0: Tensor | None = None,
    c0: Tensor | None = None, peephole: Tensor | None = None, mask: Tensor | None = None, reverse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """An LSTM over x (N, T, F). Returns y, and the last h and c."""
    check_sequence(4, x, w_ih, w_hh, bias=(bias, "G"), h0=(h0, "NH"), c0=(c0, "NH"), peephole=(peephole, (3, "H")))
    cell, rows = ("lstm", [(bias, 4)]) if peephole is None else ("peephole lstm", [(bias, 4), (peephole, 3)])
    y, h, state = scan(cell, x, w_ih, w_hh, rows, h0, None if c0 is None else c0[None], mask, reverse)
    return y, h, state[0]


def gru(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None, *,
    h0: Tensor | None = None, mask: Tensor | None = None, reverse: bool = False, reset_after: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A GRU over x (N, T, F). Returns y and the last h."""
    check_sequence(3, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), h0=(h0, "NH"))
    cell = "gru" if reset_after else "gru that resets first"
    return scan(cell, x, w_ih, w_hh, [(b_ih, 3), (b_hh, 3)], h0, None, mask, reverse)[:2]


def rnn(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor | None = None, *, h0: Tensor | None = None,
    mask: Tensor | None = None, reverse: bool = False, activation: str = "tanh",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A simple recurrent layer over x (N, T, F). Returns y and the last h."""
    check_sequence(1, x, w_ih, w_hh, bias=(bias, "G"), h0=(h0, "NH"))
    cell = f"rnn {checks.choice('activation', activation, ACTIVATIONS)}"
    return scan(cell, x, w_ih, w_hh, [(bias, 1)], h0, None, mask, reverse)[:2]


@torch.compiler.assume_constant_result
def described(cell: Cell) -> tuple[str, int, int, int]:
    """A cell's name, and its numbers of gates, states and params."""
    return recurrence.name_of(cell), cell.gates, cell.states, cell.params


def recurrent(
    cell: Cell, x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None, *,
    h0: Tensor | None = None, state0: Tensor | None = None, params: Tensor | None = None, mask: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A `kernels.cell` over x (N, T, F). Returns y, the last h and the last states (states, N, H)."""
    name, gates, states, count = described(cell)
    if count and params is None:
        raise TypeError(f"params must be given for this cell, with {count} rows; got None")
    shapes = {"h0": (h0, "NH"), "state0": (state0, (states, "N", "H")), "params": (params, (count, "H"))}
    check_sequence(gates, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), **shapes)
    return scan(name, x, w_ih, w_hh, [(b_ih, gates), (b_hh, gates), (params, count)], h0, state0, mask, reverse)
