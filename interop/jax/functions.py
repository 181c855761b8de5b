"""The kernels as differentiable functions of JAX's arrays. Arguments are as in `hotloop.kernels`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.ops import records

from .. import recurrence
from .differentiation import apply


def _reals(**given: Any) -> dict[str, Any]:
    """The arguments as JAX's arrays, which must have one dtype."""
    arrays, like = {name: None if value is None else jnp.asarray(value) for name, value in given.items()}, None
    for name, array in arrays.items():
        if array is not None:
            like = checks.real(name, np.empty(0, array.dtype), like)
    return arrays


def _image(view: Any) -> Any:
    """An image (N, *spatial, C), or None, with the kernels' order of axes."""
    return None if view is None else np.moveaxis(view, -1, 1)


def _filters(view: Any) -> Any:
    """Weights (*kernel, C/groups, K), or None, with the kernels' order of axes."""
    return None if view is None else np.moveaxis(view, (-1, -2), (0, 1))


def _channels_last_conv(x: Any, w: Any, bias: Any, out: Any, **options: Any) -> None:
    kernels.conv(_image(x), _filters(w), bias, out=_image(out), **options)


def _channels_last_backward(dy: Any, x: Any, w: Any, out: Any, **options: Any) -> None:
    kernels.conv_backward(_image(dy), _image(x), _filters(w), out=(_image(out[0]), _filters(out[1]), out[2]), **options)


def _channels_last_shapes(x: Any, w: Any, stride: Any, padding: Any, dilation: Any, **_: Any) -> list[Shape]:
    axes = geometry.slides(x.shape[1:-1], w.shape[:-2], stride, padding, dilation)
    return [(x.shape[0], *[axis.out for axis in axes], w.shape[-1])]


_CHANNELS_LAST = records.Record(_channels_last_conv, _channels_last_backward, ("x", "w", "bias"), _channels_last_shapes)


def conv(
    x: Any, w: Any, bias: Any = None, *, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1,
    groups: int = 1, channels_last: bool = False,
) -> jax.Array:  # fmt: skip
    """The convolution of x (N, C, *spatial) with w (K, C/groups, *kernel).

    With `channels_last`, which is faster, x is (N, *spatial, C) and w is (*kernel, C/groups, K), as in Flax.
    """
    arrays = _reals(x=x, w=w, bias=bias)
    record = _CHANNELS_LAST if checks.flag("channels_last", channels_last) else records.conv
    geometry.spatial_rank(arrays["x"], arrays["w"])
    return apply(record, arrays, stride=stride, padding=padding, dilation=dilation, groups=groups)[0]


def huber_loss(
    predictions: Any, labels: Any, weights: Any = None, *, delta: float = 1.0,
    reduction: str = "mean_by_nonzero_weight_count",
) -> jax.Array:  # fmt: skip
    """`kernels.huber_loss`, which has gradients for all three arrays."""
    if isinstance(weights, int | float):
        weights = jnp.asarray(weights, jnp.result_type(predictions))
    arrays = _reals(predictions=predictions, labels=labels, weights=weights)
    return apply(records.huber_loss, arrays, delta=checks.scalar("delta", delta), reduction=reduction)[0]


def _scan(
    cell: str, x: Any, w_ih: Any, w_hh: Any, rows: list[tuple[Any, int]], h0: Any, state0: Any, mask: Any, reverse: bool
) -> list[Any]:
    """`rows` are the parts of the table of params, each with its height. None stands for zeros."""
    hidden, mask = w_hh.shape[1], None if mask is None else jnp.asarray(mask) != 0
    parts = [jnp.zeros((n, hidden), x.dtype) if part is None else part.reshape(n, hidden) for part, n in rows]
    arrays = {"x": x, "w_ih": w_ih, "w_hh": w_hh, "params": jnp.concatenate(parts), "h0": h0, "state0": state0}
    return apply(recurrence.RECORD, arrays | {"mask": mask}, cell=cell, reverse=checks.flag("reverse", reverse))


def lstm(
    x: Any, w_ih: Any, w_hh: Any, bias: Any = None, *, h0: Any = None, c0: Any = None, peephole: Any = None,
    mask: Any = None, reverse: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:  # fmt: skip
    """An LSTM over x (N, T, F). Returns y, and the last h and c."""
    x, w_ih, w_hh, bias, h0, c0, peephole = _reals(
        x=x, w_ih=w_ih, w_hh=w_hh, bias=bias, h0=h0, c0=c0, peephole=peephole
    ).values()
    shapes = {"bias": (bias, "G"), "h0": (h0, "NH"), "c0": (c0, "NH"), "peephole": (peephole, (3, "H"))}
    recurrence.check_shapes(4, x, w_ih, w_hh, **shapes)
    cell, rows = ("lstm", [(bias, 4)]) if peephole is None else ("peephole lstm", [(bias, 4), (peephole, 3)])
    y, h, state = _scan(cell, x, w_ih, w_hh, rows, h0, None if c0 is None else c0[None], mask, reverse)
    return y, h, state[0]


def gru(
    x: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None, *, h0: Any = None, mask: Any = None,
    reverse: bool = False, reset_after: bool = True,
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """A GRU over x (N, T, F). Returns y and the last h."""
    x, w_ih, w_hh, b_ih, b_hh, h0 = _reals(x=x, w_ih=w_ih, w_hh=w_hh, b_ih=b_ih, b_hh=b_hh, h0=h0).values()
    recurrence.check_shapes(3, x, w_ih, w_hh, b_ih=(b_ih, "G"), b_hh=(b_hh, "G"), h0=(h0, "NH"))
    cell = "gru" if checks.flag("reset_after", reset_after) else "gru that resets first"
    y, h, _ = _scan(cell, x, w_ih, w_hh, [(b_ih, 3), (b_hh, 3)], h0, None, mask, reverse)
    return y, h
