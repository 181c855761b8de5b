"""Recurrent layers over whole sequences. See docs/recurrent.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import ActivationLike, Array, Tensor
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.formulas import cells, standard_cells
from hotloop.kernels.formulas.cells import Cell

from . import recurrent_arguments as calls
from .dispatch import planned
from .recurrent_arguments import Family, Saved

_LSTM = Family("lstm", ("bias",), "peephole", "c")
_GRU = Family("gru", ("b_ih", "b_hh"), "", "")
_RNN = Family("rnn", ("bias",), "gain", "")
_CUSTOM = Family("recurrent", ("b_ih", "b_hh"), "params", "state")


class Output(NamedTuple):
    y: Array
    h: Array
    saved: Saved | None


class LstmOutput(NamedTuple):
    y: Array
    h: Array
    c: Array
    saved: Saved | None


class RecurrentOutput(NamedTuple):
    y: Array
    h: Array
    state: Array
    saved: Saved | None


class LstmGradients(NamedTuple):
    dx: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    dbias: Array | None
    dh0: Array | None
    dc0: Array | None
    dpeephole: Array | None


class ProjectedLstmGradients(NamedTuple):
    dx: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    dbias: Array | None
    dh0: Array | None
    dc0: Array | None
    dpeephole: Array | None
    dw_hr: Array | None


class GruGradients(NamedTuple):
    dx: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    db_ih: Array | None
    db_hh: Array | None
    dh0: Array | None


class RnnGradients(NamedTuple):
    dx: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    dbias: Array | None
    dh0: Array | None
    dgain: Array | None


class RecurrentGradients(NamedTuple):
    dx: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    db_ih: Array | None
    db_hh: Array | None
    dh0: Array | None
    dstate0: Array | None
    dparams: Array | None


@planned()
def lstm(
    x: Tensor,
    w_ih: Tensor | Packed,
    w_hh: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    peephole: Tensor | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    activation: ActivationLike = "tanh",
    gate_activation: ActivationLike = "sigmoid",
    masked: str = "carry",
    training: bool = True,
    out: Tensor | None = None,
    w_hr: Tensor | Packed | None = None,
) -> LstmOutput:
    """An LSTM over x (N, T, F), with w_ih (4H, F), w_hh (4H, H) and bias (4H,) in the gate order i, f, g, o.

        c = gate(f) * c + gate(i) * activation(g);  h = gate(o) * activation(c)

    `peephole` (3, H) adds a multiple of the old c to i and f, and of the new c to o. h0 and c0 are (N, H), or zero.
    Where `mask` (N, T) is 0, the output is zero, and the state is carried over or, with `masked="reset"`, cleared.
    Returns y (N, T, H), the last h and c, and, if `training`, what `lstm_backward` needs.

    `w_hr` (P, H) projects the output: `h = w_hr (gate(o) * activation(c))`. Then w_hh is (4H, P), and h0, h and y have
    P columns.
    """
    program = standard_cells.lstm(peephole is not None, activation, gate_activation)
    options = mask, reverse, masked, training, out
    y, h, state, saved = calls.forward(_LSTM, program, x, w_ih, w_hh, (bias, peephole), h0, c0, options, w_hr=w_hr)
    return LstmOutput(y, h, state[0], saved)


@planned()
def lstm_backward(
    dy: Tensor | None,
    saved: Saved,
    *,
    dh: Tensor | None = None,
    dc: Tensor | None = None,
    needs: Sequence[bool] = (True,) * 7,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> LstmGradients | ProjectedLstmGradients:
    """The gradients of `lstm`, from those of its y, h and c; None stands for zeros.

    x and the weights must not have changed since. `dpeephole` is None where there were no peepholes. After a call with
    `w_hr` there is an eighth gradient, `dw_hr`, and `needs` and `out` may have an eighth entry for it. Eight flags
    in `needs` always give eight gradients.
    """
    if calls.is_projected(saved):
        needs, out = (*needs, True) if _holds(needs, 7) else needs, (*out, None) if _holds(out, 7) else out
        return ProjectedLstmGradients._make(calls.backward(_LSTM, dy, saved, dh, dc, needs, out, accumulate))
    if not _holds(needs, 8):
        return LstmGradients(*calls.backward(_LSTM, dy, saved, dh, dc, needs, out, accumulate))
    out = out[:7] if _holds(out, 8) and out[7] is None else out
    return ProjectedLstmGradients._make([*calls.backward(_LSTM, dy, saved, dh, dc, needs[:7], out, accumulate), None])


def _holds(entries: Any, count: int) -> TypeGuard[Sequence[Any]]:
    return isinstance(entries, tuple | list) and len(entries) == count


@planned()
def gru(
    x: Tensor,
    w_ih: Tensor | Packed,
    w_hh: Tensor | Packed,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    h0: Tensor | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    reset_after: bool = True,
    activation: ActivationLike = "tanh",
    gate_activation: ActivationLike = "sigmoid",
    masked: str = "carry",
    training: bool = True,
    out: Tensor | None = None,
) -> Output:
    """A GRU over x (N, T, F), with w_ih (3H, F), w_hh (3H, H) and biases (3H,) in the gate order r, z, n.

        n = activation(W_in x + b_in + r * (W_hn h + b_hn));  h = (1 - z) * n + z * h

    With `reset_after=False` the reset comes first, as in arXiv:1406.1078: `W_hn (r * h) + b_hn`. The other options are
    those of `lstm`.
    """
    program = standard_cells.gru(checks.flag("reset_after", reset_after), activation, gate_activation)
    options = mask, reverse, masked, training, out
    y, h, _, saved = calls.forward(_GRU, program, x, w_ih, w_hh, (b_ih, b_hh), h0, None, options)
    return Output(y, h, saved)


@planned()
def gru_backward(
    dy: Tensor | None,
    saved: Saved,
    *,
    dh: Tensor | None = None,
    needs: Sequence[bool] = (True,) * 6,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> GruGradients:
    """The gradients of `gru`, from those of its y and h. The arguments are those of `lstm_backward`."""
    return GruGradients(*calls.backward(_GRU, dy, saved, dh, None, needs, out, accumulate))


@planned()
def rnn(
    x: Tensor,
    w_ih: Tensor | Packed,
    w_hh: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    h0: Tensor | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    activation: ActivationLike = "tanh",
    gain: Tensor | None = None,
    eps: float = 1e-5,
    masked: str = "carry",
    training: bool = True,
    out: Tensor | None = None,
) -> Output:
    """`h = activation(w_ih x + w_hh h + bias)` over x (N, T, F), with w_ih (H, F), w_hh (H, H) and bias (H,).

    `gain` (2, H) turns on layer normalisation of each projection: `gain[0] * LN(w_ih x) + gain[1] * LN(w_hh h)`,
    with `LN(v) = (v - mean) / sqrt(var + eps)` and 0 / 0 = 0. The other options are those of `lstm`.
    """
    program, eps = standard_cells.rnn(gain is not None, activation), checks.number("eps", eps, 0)
    options = mask, reverse, masked, training, out
    y, h, _, saved = calls.forward(
        _RNN, program, x, w_ih, w_hh, (bias, gain), h0, None, options, None if gain is None else eps
    )
    return Output(y, h, saved)


@planned()
def rnn_backward(
    dy: Tensor | None,
    saved: Saved,
    *,
    dh: Tensor | None = None,
    needs: Sequence[bool] = (True,) * 6,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> RnnGradients:
    """The gradients of `rnn`, with the arguments of `lstm_backward`. `dgain` is None where there was no gain."""
    return RnnGradients(*calls.backward(_RNN, dy, saved, dh, None, needs, out, accumulate))


@planned()
def recurrent(
    cell: Cell,
    x: Tensor,
    w_ih: Tensor | Packed,
    w_hh: Tensor | Packed,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    h0: Tensor | None = None,
    state0: Tensor | Sequence[Tensor] | None = None,
    params: Tensor | Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    masked: str = "carry",
    training: bool = True,
    out: Tensor | None = None,
) -> RecurrentOutput:
    """Run a function decorated with `kernels.cell` over x (N, T, F).

    For a cell of G gates, w_ih is (GH, F), w_hh (GH, H) and the biases (GH,). `state0` is (states, N, H), as is the
    resulting `state`, and `params` is (params, H); either may be a tuple. The other options are those of `lstm`.
    """
    program, options = cells.program(cell), (mask, reverse, masked, training, out)
    return RecurrentOutput(*calls.forward(_CUSTOM, program, x, w_ih, w_hh, (b_ih, b_hh, params), h0, state0, options))


@planned()
def recurrent_backward(
    dy: Tensor | None,
    saved: Saved,
    *,
    dh: Tensor | None = None,
    dstate: Tensor | Sequence[Tensor] | None = None,
    needs: Sequence[bool] = (True,) * 8,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> RecurrentGradients:
    """The gradients of `recurrent`, with the arguments of `lstm_backward`. `dparams` is None if there are no params."""
    return RecurrentGradients(*calls.backward(_CUSTOM, dy, saved, dh, dstate, needs, out, accumulate))
