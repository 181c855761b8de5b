"""The bridge's operations, each with its definition in JAX's own operations.

A definition gives what the kernels lack: forward mode and higher derivatives. Its convolutions are marked, so that they
and all their derivatives still run on the kernels.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hotloop.kernels.core import geometry
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops import records

from .. import recurrence
from ..formulas import Evaluator
from .acceleration import marked
from .convolutions import Operand
from .differentiation import Operation, apply

FORMULAS = Evaluator(
    jnp,
    sigmoid=jax.nn.sigmoid,
    normal_cdf=lambda x: lax.erfc(x * -(0.5**0.5)) / 2,
    splat=lambda like, number: jnp.full((), number, jnp.result_type(like)),
)


def _order(channels_last: bool, name: str, ndim: int) -> Shape:
    """Where a convolution's array has the batch or the filters, the channels, and each spatial axis."""
    if not channels_last or name == "bias":
        return tuple(range(ndim))
    return (ndim - 1, ndim - 2, *range(ndim - 2)) if name == "w" else (0, ndim - 1, *range(1, ndim - 1))


def _convolution(
    transposed: bool, channels_last: bool, x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any,
    groups: int, activation: str, algorithm: str, operands: Sequence[Any] = (), output_padding: Any = 0,
) -> list[Any]:  # fmt: skip
    images, filters = Operand(x, _order(channels_last, "x", x.ndim)), Operand(w, _order(channels_last, "w", w.ndim))
    if transposed:
        axes = geometry.transposed_slides(images.sizes, filters.sizes, stride, padding, output_padding, dilation)
        filters = filters.regrouped(groups).flipped().exchanged()
        pads = [((a.taps - 1) * a.dilation - a.before, a.size + a.before - (a.out - 1) * a.stride - 1) for a in axes]
    else:
        axes = geometry.slides(images.sizes, filters.sizes, stride, padding, dilation)
        pads = [(axis.before, axis.after) for axis in axes]
    strides, ones, dilations = [axis.stride for axis in axes], [1] * len(axes), [axis.dilation for axis in axes]
    steps, gaps = (ones, strides) if transposed else (strides, ones)
    numbers = lax.ConvDimensionNumbers(images.axes, filters.axes, images.axes)
    with marked(algorithm):
        z = lax.conv_general_dilated(x, filters.array, steps, pads, gaps, dilations, numbers, groups)
    if bias is not None:
        z += lax.broadcast_in_dim(bias, z.shape, images.axes[1:2])
    return [FORMULAS.activated(activation, z, *operands).astype(z.dtype)]


# By whether they are transposed, and whether they are channels-last.
CONVOLUTIONS = {
    (transposed, channels_last): Operation(
        name + ", channels last" * channels_last,
        getattr(records, name),
        functools.partial(_convolution, transposed, channels_last),
        maps_definition=True,
        order=functools.partial(_order, channels_last),
    )
    for transposed, name in ((False, "conv"), (True, "conv_transpose"))
    for channels_last in (False, True)
}


def _huber_terms(predictions: Any, labels: Any, delta: float, **_: Any) -> list[Any]:
    error = predictions - labels
    is_linear = abs(error) > delta
    # The slope has no tangent at all, since even a zero one would give NaN with an infinite error.
    slope = jnp.where(is_linear, jnp.copysign(delta, lax.stop_gradient(error)), 0)
    return [jnp.where(is_linear, slope * (error - slope / 2), jnp.where(is_linear, 0, error) ** 2 / 2)]


_HUBER_TERMS = Operation(
    "huber terms", records.huber_loss, _huber_terms, dict.fromkeys(("predictions", "labels", "loss"), 0)
)


def _huber_loss(predictions: Any, labels: Any, weights: Any, delta: float, reduction: str) -> list[Any]:
    """The unweighted terms are an operation of their own, so that `vmap` gets all entries' from one call."""
    if weights is None:
        weights = jnp.ones_like(predictions)
    else:
        weights = jnp.broadcast_to(weights, predictions.shape)
        is_hidden = (weights == 0) & ~jnp.isfinite(predictions - labels)
        predictions, labels = jnp.where(is_hidden, 0, predictions), jnp.where(is_hidden, 0, labels)
    flat = {"predictions": predictions.ravel(), "labels": labels.ravel()}
    terms = weights * apply(_HUBER_TERMS, flat, delta=delta, reduction="none")[0].reshape(predictions.shape)
    if reduction in ("none", "sum"):
        return [terms if reduction == "none" else terms.sum()]
    counted = {"mean": jnp.ones_like(weights), "mean_by_weight": weights}.get(reduction, weights != 0)
    divisor = counted.sum(dtype=terms.dtype)
    return [jnp.where(divisor == 0, 0, terms.sum() / jnp.where(divisor == 0, 1, divisor))]


HUBER_LOSS = Operation("huber_loss", records.huber_loss, _huber_loss, maps_definition=True)


def _recurrence(
    x: Any, w_ih: Any, w_hh: Any, params: Any, h0: Any, state0: Any, w_hr: Any, mask: Any, cell: str, reverse: bool,
    masked: str, eps: float | None,
) -> list[Any]:  # fmt: skip
    task, split = recurrence.task_of(cell, x, w_hh, w_hr, eps), functools.partial(jnp.split, axis=-1)
    rows = [row[None] for row in params]
    step = recurrence.stepper(FORMULAS, jnp, split, cell, w_hh, rows, w_hr, masked, eps)
    h, states = (
        jnp.zeros_like(x, shape=shape) if given is None else given
        for given, shape in zip((h0, state0), task.state_shapes, strict=True)
    )
    present = None if mask is None else mask.T[..., None]
    inputs = x.swapaxes(0, 1) if present is None else jnp.where(present, x.swapaxes(0, 1), 0)

    def advance(carry: Any, given: Any) -> tuple[Any, Any]:
        y, h, states = step(given[0], *carry, given[1])
        return (h, states), y

    (h, last), y = lax.scan(advance, (h, tuple(states)), (inputs @ w_ih.T, present), reverse=reverse)
    return [y.swapaxes(0, 1), h, jnp.stack(last) if last else states]


RECURRENCE = Operation(
    "recurrence",
    recurrence.RECORD,
    _recurrence,
    {**dict.fromkeys(("x", "h0", "mask", "y", "h"), 0), "state0": 1, "state": 1},
)
