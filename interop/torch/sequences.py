"""The recurrent kernels as differentiable functions of tensors, and their operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import ActivationLike, Shape
from hotloop.kernels.formulas.cells import Cell

from .. import recurrence
from . import autocast
from .composites import FORMULAS
from .functions import check_tensors
from .naming import named
from .registration import Operator, needs_gradient


class Recurrence(Operator):
    """Any recurrent layer. Its last option, `time_major`, chooses the memory order of y."""

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        x, time_major, (batch, _, hidden) = args[0], args[-1], shape
        return x.new_empty_strided(shape, (hidden, batch * hidden, 1)) if time_major else x.new_empty(shape)


def _composite(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, params: Tensor, h0: Tensor | None, state0: Tensor | None,
    w_hr: Tensor | None, mask: Tensor | None, cell: str, reverse: bool, masked: str, eps: float | None, training: bool,
    time_major: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The operator as a loop of PyTorch's operations. It saves nothing for our backward pass."""
    (batch, steps, _), outputs = x.shape, w_hh.shape[1]
    step = recurrence.stepper(
        FORMULAS, torch, lambda a, count: a.chunk(count, -1), cell, w_hh, params.unbind(), w_hr, masked, eps
    )
    h = x.new_zeros(batch, outputs) if h0 is None else h0
    state0 = x.new_zeros(recurrence.program(cell).states, batch, params.shape[1]) if state0 is None else state0
    present = None if mask is None else (mask != 0).to(x.device)[..., None]
    products = ((x if present is None else torch.where(present, x, 0)) @ w_ih.T).unbind(1)
    states, ys = state0.unbind(), [h] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        ys[t], h, states = step(products[t], h, states, None if present is None else present[:, t])
    y = torch.stack(ys, 1) if steps else x.new_zeros(batch, 0, outputs)
    return y, h, torch.stack(states) if states else state0, x.new_empty(0)


operator = Recurrence(
    recurrence.RECORD,
    "recurrent",
    "Tensor x, Tensor w_ih, Tensor w_hh, Tensor params, Tensor? h0, Tensor? state0, Tensor? w_hr, Tensor? mask, "
    "str cell, bool reverse, str masked, float? eps, bool training, bool time_major",
    _composite,
)


def scan(
    cell: str, x: Tensor, w_ih: Tensor, w_hh: Tensor, rows: Sequence[tuple[Tensor | None, int]], h0: Tensor | None,
    state0: Tensor | None, mask: Tensor | None, reverse: bool, masked: str = "carry", *, w_hr: Tensor | None = None,
    eps: float | None = None, time_major: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Run a cell over checked tensors. `rows` are the parts of its params with their heights; None stands for zeros."""
    hidden = (w_hh if w_hr is None else w_hr).shape[1]
    parts = [x.new_zeros((height, hidden)) if part is None else part.reshape(height, hidden) for part, height in rows]
    tensors = x, w_ih, w_hh, parts[0] if len(parts) == 1 else torch.cat(parts), h0, state0, w_hr
    if time_major is None:
        strides = x.stride()
        time_major = bool(strides[0] < strides[1])
    if mask is not None and (mask := mask.detach()).shape != x.shape[:2]:
        raise ValueError(f"mask must have shape {tuple(x.shape[:2])}, the (N, T) of x; got {tuple(mask.shape)}")
    checks.choice("masked", masked, ("carry", "reset"))
    return operator(*tensors, mask, cell, bool(reverse), masked, eps, needs_gradient(tensors), time_major)[:3]


def check_sequence(
    gates: int, x: Tensor, w_ih: Tensor, w_hh: Tensor, w_hr: Tensor | None = None, **others: tuple[Tensor | None, Any]
) -> None:
    check_tensors(x=x, w_ih=w_ih, w_hh=w_hh, w_hr=w_hr, **{name: tensor for name, (tensor, _) in others.items()})
    recurrence.check_shapes(gates, x, w_ih, w_hh, w_hr, **others)


@autocast.promoting
def lstm(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor | None = None, *, h0: Tensor | None = None,
    c0: Tensor | None = None, peephole: Tensor | None = None, mask: Tensor | None = None, reverse: bool = False,
    activation: ActivationLike = "tanh", gate_activation: ActivationLike = "sigmoid", masked: str = "carry",
    w_hr: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """An LSTM over x (N, T, F), whose output `w_hr` may project. Returns y, and the last h and c."""
    check_sequence(
        4, x, w_ih, w_hh, w_hr, bias=(bias, "G"), h0=(h0, "NP"), c0=(c0, "NH"), peephole=(peephole, (3, "H"))
    )
    kind, rows = ("lstm", [(bias, 4)]) if peephole is None else ("peephole lstm", [(bias, 4), (peephole, 3)])
    cell, state0 = named(recurrence.built_in, kind, activation, gate_activation), None if c0 is None else c0[None]
    y, h, state = scan(cell, x, w_ih, w_hh, rows, h0, state0, mask, reverse, masked, w_hr=w_hr)
    return y, h, state[0]


@autocast.promoting
def gru(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None, *,
    h0: Tensor | None = None, mask: Tensor | None = None, reverse: bool = False, reset_after: bool = True,
    activation: ActivationLike = "tanh", gate_activation: ActivationLike = "sigmoid", masked: str = "carry",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A GRU over x (N, T, F). Returns y and the last h."""
    check_sequence(3, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), h0=(h0, "NH"))
    cell = named(recurrence.built_in, "gru" if reset_after else "gru that resets first", activation, gate_activation)
    return scan(cell, x, w_ih, w_hh, [(b_ih, 3), (b_hh, 3)], h0, None, mask, reverse, masked)[:2]


@autocast.promoting
def rnn(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor | None = None, *, h0: Tensor | None = None,
    mask: Tensor | None = None, reverse: bool = False, activation: ActivationLike = "tanh", gain: Tensor | None = None,
    eps: float = 1e-5, masked: str = "carry",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A simple recurrent layer over x (N, T, F), which `gain` gives layer normalisation. Returns y and the last h."""
    check_sequence(1, x, w_ih, w_hh, bias=(bias, "G"), h0=(h0, "NH"), gain=(gain, (2, "H")))
    kind, rows = ("rnn", [(bias, 1)]) if gain is None else ("normalised rnn", [(bias, 1), (gain, 2)])
    cell, norm_eps = (
        named(recurrence.built_in, kind, activation),
        None if gain is None else checks.number("eps", eps, 0),
    )
    return scan(cell, x, w_ih, w_hh, rows, h0, None, mask, reverse, masked, eps=norm_eps)[:2]


@torch.compiler.assume_constant_result
def described(cell: Cell) -> tuple[str, int, int, int]:
    """A cell's name, and its numbers of gates, states and params."""
    return recurrence.name_of(cell), cell.gates, cell.states, cell.params


@autocast.promoting
def recurrent(
    cell: Cell, x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None, *,
    h0: Tensor | None = None, state0: Tensor | None = None, params: Tensor | None = None, mask: Tensor | None = None,
    reverse: bool = False, masked: str = "carry",
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A `kernels.cell` over x (N, T, F). Returns y, the last h and the last states (states, N, H)."""
    name, gates, states, count = described(cell)
    if count and params is None:
        raise TypeError(f"params must be given for this cell, with {count} rows; got None")
    shapes = {"h0": (h0, "NH"), "state0": (state0, (states, "N", "H")), "params": (params, (count, "H"))}
    check_sequence(gates, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), **shapes)
    rows = [(b_ih, gates), (b_hh, gates), (params, count)]
    return scan(name, x, w_ih, w_hh, rows, h0, state0, mask, reverse, masked)
