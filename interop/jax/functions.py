"""The kernels as differentiable functions of JAX's arrays. Arguments are as in `hotloop.kernels`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import ActivationLike
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.formulas.cells import Cell
from hotloop.kernels.ops.epilogue import EpilogueLike

from .. import formulas, recurrence
from ..buffers import REQUIRED
from . import definitions
from .differentiation import apply


def reals(**given: Any) -> dict[str, Any]:
    """The arguments as JAX's arrays, which must have one dtype."""
    arrays, like = {name: None if value is None else jnp.asarray(value) for name, value in given.items()}, None
    for name, array in arrays.items():
        if array is not None:
            like = checks.real(name, np.empty(0, array.dtype), like, halves=True)
        elif name in REQUIRED:
            raise TypeError(f"{name} must be an array, got None")
    return arrays


def is_number(value: Any) -> bool:
    """Whether a value is a number, also one that jit has traced."""
    return isinstance(value, int | float | np.integer | np.floating) or getattr(value, "weak_type", False)


def number_as(like: Any, value: Any) -> Any:
    """A number as an array with the dtype of `like`. Anything else stays as it is."""
    return jnp.asarray(value, jnp.result_type(like)) if is_number(value) else value


def _convolve(
    transposed: bool, x: Any, w: Any, bias: Any, activation: EpilogueLike, operands: Sequence[Any], channels_last: bool,
    **options: Any,
) -> jax.Array:  # fmt: skip
    if not isinstance(operands, tuple | list):
        raise TypeError("operands must be a tuple of arrays and numbers, such as (skip,); got a single value")
    named = {f"operands[{index}]": number_as(x, operand) for index, operand in enumerate(operands)}
    x, w, bias, *operands = reals(x=x, w=w, bias=bias, **named).values()
    geometry.spatial_rank(x, w)
    for argument, operand in zip(named, operands, strict=True):
        if operand is None or operand.ndim > x.ndim:
            got = None if operand is None else f"shape {operand.shape}"
            raise ValueError(f"{argument} must broadcast to the result, which has {x.ndim} axes; got {got}")
    whole = tuple(operand[(None,) * (x.ndim - operand.ndim)] for operand in operands)
    name = formulas.name_of(activation, len(operands))
    operation = definitions.CONVOLUTIONS[transposed, checks.flag("channels_last", channels_last)]
    arrays = {"x": x, "w": w, "bias": bias, "operands": whole}
    return apply(operation, arrays, saves=() if name == "identity" else ("y",), activation=name, **options)[0]


def conv(
    x: Any, w: Any, bias: Any = None, *, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1,
    groups: int = 1, channels_last: bool = False, activation: EpilogueLike = None, operands: Sequence[Any] = (),
    algorithm: str = "auto",
) -> jax.Array:  # fmt: skip
    """`activation(x * w + bias, *operands)`, for x (N, C, *spatial) and w (K, C/groups, *kernel).

    With `channels_last`, which is faster, x is (N, *spatial, C) and w is (*kernel, C/groups, K), as in Flax. The
    operands broadcast to the result, which is then channels-last too.
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "algorithm": algorithm}
    return _convolve(False, x, w, bias, activation, operands, channels_last, **options)


def conv_transpose(
    x: Any, w: Any, bias: Any = None, *, stride: PerAxis = 1, padding: Padding = 0, output_padding: PerAxis = 0,
    dilation: PerAxis = 1, groups: int = 1, channels_last: bool = False, activation: EpilogueLike = None,
    operands: Sequence[Any] = (), algorithm: str = "auto",
) -> jax.Array:  # fmt: skip
    """The transpose of `conv`, with a bias and an activation, for x (N, C, *spatial) and w (C, K/groups, *kernel).

    With `channels_last`, x is (N, *spatial, C) and w is (*kernel, K/groups, C), as in Keras.
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "algorithm": algorithm}
    return _convolve(True, x, w, bias, activation, operands, channels_last, output_padding=output_padding, **options)


def huber_loss(
    predictions: Any, labels: Any, weights: Any = None, *, delta: float = 1.0,
    reduction: str = "mean_by_nonzero_weight_count",
) -> jax.Array:  # fmt: skip
    """`kernels.huber_loss`, which has gradients for all three arrays."""
    arrays = reals(predictions=predictions, labels=labels, weights=number_as(predictions, weights))
    return apply(definitions.HUBER_LOSS, arrays, delta=checks.scalar("delta", delta), reduction=reduction)[0]


def _scan(
    cell: str, x: Any, w_ih: Any, w_hh: Any, rows: list[tuple[Any, int]], h0: Any, mask: Any, reverse: bool,
    masked: str, state0: Any = None, w_hr: Any = None, eps: float | None = None,
) -> list[Any]:  # fmt: skip
    """`rows` are the parts of the table of params, each with its height. None stands for zeros."""
    hidden = (w_hh if w_hr is None else w_hr).shape[1]
    mask = None if mask is None else jnp.asarray(mask).astype(bool)
    parts = [jnp.zeros((n, hidden), x.dtype) if part is None else part.reshape(n, hidden) for part, n in rows]
    weights = {"w_ih": w_ih, "w_hh": w_hh, "params": jnp.concatenate(parts), "w_hr": w_hr}
    arrays = {"x": x, **weights, "h0": h0, "state0": state0, "mask": mask}
    reverse, masked = checks.flag("reverse", reverse), checks.choice("masked", masked, ("carry", "reset"))
    return apply(definitions.RECURRENCE, arrays, cell=cell, reverse=reverse, masked=masked, eps=eps)


def lstm(
    x: Any, w_ih: Any, w_hh: Any, bias: Any = None, *, h0: Any = None, c0: Any = None, peephole: Any = None,
    mask: Any = None, reverse: bool = False, activation: ActivationLike = "tanh",
    gate_activation: ActivationLike = "sigmoid", masked: str = "carry", w_hr: Any = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:  # fmt: skip
    """An LSTM over x (N, T, F). Returns y, and the last h and c."""
    x, w_ih, w_hh, bias, h0, c0, peephole, w_hr = reals(
        x=x, w_ih=w_ih, w_hh=w_hh, bias=bias, h0=h0, c0=c0, peephole=peephole, w_hr=w_hr
    ).values()
    shapes = {"bias": (bias, "G"), "h0": (h0, "NP"), "c0": (c0, "NH"), "peephole": (peephole, (3, "H"))}
    recurrence.check_shapes(4, x, w_ih, w_hh, w_hr, **shapes)
    kind, rows = ("lstm", [(bias, 4)]) if peephole is None else ("peephole lstm", [(bias, 4), (peephole, 3)])
    cell, state0 = recurrence.built_in(kind, activation, gate_activation), None if c0 is None else c0[None]
    y, h, state = _scan(cell, x, w_ih, w_hh, rows, h0, mask, reverse, masked, state0, w_hr)
    return y, h, state[0]


def gru(
    x: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None, *, h0: Any = None, mask: Any = None,
    reverse: bool = False, reset_after: bool = True, activation: ActivationLike = "tanh",
    gate_activation: ActivationLike = "sigmoid", masked: str = "carry",
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """A GRU over x (N, T, F). Returns y and the last h."""
    x, w_ih, w_hh, b_ih, b_hh, h0 = reals(x=x, w_ih=w_ih, w_hh=w_hh, b_ih=b_ih, b_hh=b_hh, h0=h0).values()
    recurrence.check_shapes(3, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), h0=(h0, "NH"))
    kind = "gru" if checks.flag("reset_after", reset_after) else "gru that resets first"
    cell = recurrence.built_in(kind, activation, gate_activation)
    y, h, _ = _scan(cell, x, w_ih, w_hh, [(b_ih, 3), (b_hh, 3)], h0, mask, reverse, masked)
    return y, h


def rnn(
    x: Any, w_ih: Any, w_hh: Any, bias: Any = None, *, h0: Any = None, mask: Any = None, reverse: bool = False,
    activation: ActivationLike = "tanh", gain: Any = None, eps: float = 1e-5, masked: str = "carry",
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """A simple recurrent layer over x (N, T, F), with layer normalisation given a `gain`. Returns y and the last h."""
    x, w_ih, w_hh, bias, h0, gain = reals(x=x, w_ih=w_ih, w_hh=w_hh, bias=bias, h0=h0, gain=gain).values()
    recurrence.check_shapes(1, x, w_ih, w_hh, bias=(bias, "G"), h0=(h0, "NH"), gain=(gain, (2, "H")))
    kind, rows = ("rnn", [(bias, 1)]) if gain is None else ("normalised rnn", [(bias, 1), (gain, 2)])
    cell, eps = recurrence.built_in(kind, activation), checks.number("eps", eps, 0)
    y, h, _ = _scan(cell, x, w_ih, w_hh, rows, h0, mask, reverse, masked, eps=None if gain is None else eps)
    return y, h


def recurrent(
    cell: Cell, x: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None, *, h0: Any = None,
    state0: Any = None, params: Any = None, mask: Any = None, reverse: bool = False, masked: str = "carry",
) -> tuple[jax.Array, jax.Array, jax.Array]:  # fmt: skip
    """A `kernels.cell` over x (N, T, F). Returns y, the last h and the last states (states, N, H).

    `state0` is (states, N, H) and `params` is (params, H). Either may be a tuple of its rows.
    """
    name = recurrence.name_of(cell)
    state0, params = (None if isinstance(rows, tuple | list) and not rows else rows for rows in (state0, params))
    if cell.params and params is None:
        raise TypeError(f"params must be given for this cell, with {cell.params} rows; got None")
    x, w_ih, w_hh, b_ih, b_hh, h0, state0, params = reals(
        x=x, w_ih=w_ih, w_hh=w_hh, b_ih=b_ih, b_hh=b_hh, h0=h0, state0=state0, params=params
    ).values()
    shapes = {"h0": (h0, "NH"), "state0": (state0, (cell.states, "N", "H")), "params": (params, (cell.params, "H"))}
    recurrence.check_shapes(cell.gates, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), **shapes)
    rows = [(b_ih, cell.gates), (b_hh, cell.gates), (params, cell.params)]
    y, h, state = _scan(name, x, w_ih, w_hh, rows, h0, mask, reverse, masked, state0)
    return y, h, state
