"""The kernels as differentiable functions of tensors. Arguments are those of their namesakes in `hotloop.kernels`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels import ACTIVATIONS
from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.formulas.cells import Cell

from .. import recurrence
from . import operators
from .registration import REALS, needs_gradient


def _check(**given: Tensor | None) -> None:
    """The first tensor must be float32 or float64. The others must have its dtype, or be None."""
    first = None
    for name, tensor in given.items():
        if tensor is None and first is not None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        first = tensor if first is None else first
        if tensor.dtype != first.dtype or tensor.dtype not in REALS:
            need = "float32 or float64" if tensor is first else f"{first.dtype} like the other tensors"
            raise TypeError(f"{name} must be {need}, got {tensor.dtype}")


def _convolved(
    x: Tensor, w: Tensor, bias: Tensor | None, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int,
    output_padding: PerAxis | None,
) -> Tensor:  # fmt: skip
    _check(x=x, w=w, bias=bias)
    rank = geometry.spatial_rank(x, w)
    strides, dilations = geometry.per_axis("stride", stride, rank), geometry.per_axis("dilation", dilation, rank)
    if output_padding is not None and isinstance(padding, str):
        raise TypeError(f"padding must be numbers for a transposed convolution, got {padding!r}")
    spans = [(taps - 1) * dilations[i] + 1 for i, taps in enumerate(w.shape[2:])]
    pads = geometry.pads(padding, tuple(x.shape[2:]), spans, strides)
    extras = None if output_padding is None else list(geometry.per_axis("output_padding", output_padding, rank, 0))
    window = list(strides), [pad[0] for pad in pads], [pad[1] for pad in pads], list(dilations)
    return operators.conv(x, w, bias, *window, checks.integer("groups", groups, 1), extras)


def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    dilation: PerAxis = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of x (N, C, *spatial) with w (K, C/groups, *kernel)."""
    return _convolved(x, w, bias, stride, padding, dilation, groups, None)


def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The transposed convolution of x (N, C, *spatial) with w (C, K/groups, *kernel)."""
    return _convolved(x, w, bias, stride, padding, dilation, groups, output_padding)


def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`."""
    _check(x=x, w=w, bias=bias)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(
            f"w must be (outputs, inputs) for x (..., inputs) of shape {tuple(x.shape)}, got {tuple(w.shape)}"
        )
    return operators.linear(x, w, bias)


def batch_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, mean: Tensor | None = None,
    var: Tensor | None = None, eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Batch norm. Returns y, and the mean and biased variance that it used (by default the batch's), as constants."""
    _check(x=x, weight=weight, bias=bias, mean=mean, var=var)
    if not 2 <= x.ndim <= 5:
        raise ValueError(f"x must be (N, C, ...) with up to 5 axes, got shape {tuple(x.shape)}")
    if needs_gradient([mean, var]):
        raise ValueError("mean and var must be constants, got a tensor that requires a gradient")
    return operators.batch_norm(x, weight, bias, mean, var, eps)


def _pooled(
    x: Tensor, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, *flags: Any
) -> Tensor:
    _check(x=x)
    rank, stride = geometry.spatial_rank(x), size if stride is None else stride
    given = {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}
    window = [list(geometry.per_axis(name, value, rank, int(name != "padding"))) for name, value in given.items()]
    return operators.pool(x, *window, *flags)


def max_pool(
    x: Tensor, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """The largest value in each window of x (N, C, *spatial)."""
    return _pooled(x, kernel_size, stride, padding, dilation, bool(ceil_mode), None)


def avg_pool(
    x: Tensor, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:  # fmt: skip
    """The mean of each window of x (N, C, *spatial)."""
    return _pooled(x, kernel_size, stride, padding, 1, bool(ceil_mode), bool(count_include_pad))


def huber_loss(
    predictions: Tensor, labels: Tensor, weights: Tensor | None = None, *, delta: float = 1.0,
    reduction: str = "mean_by_nonzero_weight_count",
) -> Tensor:  # fmt: skip
    """`kernels.huber_loss`, which has gradients for all three tensors."""
    _check(predictions=predictions, labels=labels, weights=weights)
    return operators.huber_loss(predictions, labels, weights, delta, reduction)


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
    return operators.recurrent(*tensors, mask, cell, bool(reverse), needs_gradient(tensors), bool(order))[:3]


def check_sequence(gates: int, x: Tensor, w_ih: Tensor, w_hh: Tensor, **others: tuple[Tensor | None, Any]) -> None:
    _check(x=x, w_ih=w_ih, w_hh=w_hh, **{name: tensor for name, (tensor, _) in others.items()})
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
