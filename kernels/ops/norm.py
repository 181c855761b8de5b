"""Normalisation within an example: layer normalisation, and local response normalisation."""

from collections.abc import Sequence
from typing import Any

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.problems import ResponseWindow
from hotloop.kernels.core.views import backend_of

from .activation import InputGradient
from .batch_norm import BatchNormGradients, with_channels
from .dispatch import planned


def _rows(x: Tensor) -> Array:
    array = checks.real("x", x)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"x must have at least one value on its last axis, got shape {array.shape}")
    return array


def _rows_order(x: Array) -> layout.Order:
    """The memory order of x, but with its last axis last."""
    return *(axis for axis in layout.order_of(x) if axis != x.ndim - 1), x.ndim - 1


@planned()
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5, out: Tensor | None = None
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` along the last axis, with the biased variance and 0 / 0 = 0."""
    x, eps = _rows(x), checks.number("eps", eps, 0)
    weight, bias = (checks.vector(name, v, x, x.shape[-1]) for name, v in (("weight", weight), ("bias", bias)))
    out = checks.output(out, x, x.shape, x=x, weight=weight, bias=bias)
    order = _rows_order(x)
    y = layout.output_buffer(out, x.shape, x, order)
    backend_of(x).norm.layer_norm(layout.dense(x, order), weight, bias, eps, y, order)
    return layout.write_back(y, out)


@planned()
def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> BatchNormGradients:
    """The gradients of `layer_norm` for x, the weight and the bias."""
    x, eps = _rows(x), checks.number("eps", eps, 0)
    dy, weight = checks.real("dy", dy, x, x.shape), checks.vector("weight", weight, x, x.shape[-1])
    shapes = {"dx": x.shape, "dweight": x.shape[-1:], "dbias": x.shape[-1:]}
    outs = checks.gradient_outputs(needs, out, accumulate, x, shapes, dy=dy, x=x, weight=weight)
    order = _rows_order(x)
    dx = layout.output_buffer(outs[0], x.shape, x, order, accumulate) if needs[0] else None
    inputs = layout.dense(dy, order), layout.dense(x, order), weight, eps
    totals = backend_of(x).norm.layer_norm_backward(*inputs, dx, order)
    made: list[Any] = [dx, *totals]
    results = zip(needs, made, outs, strict=True)
    return BatchNormGradients(
        *(layout.write_back(d, given, accumulate) if need else None for need, d, given in results)
    )


def _window(x: Array, size: int, alpha: float, beta: float, k: float) -> ResponseWindow:
    size, others = checks.integer("size", size, 1), x.shape[1] - 1
    factors = checks.positive("k", k), checks.number("alpha", alpha, 0) / size, checks.number("beta", beta, 0)
    return ResponseWindow(min(size // 2, others), min((size - 1) // 2, others), *factors)


@planned()
def local_response_norm(
    x: Tensor, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, out: Tensor | None = None
) -> Array:
    """`x / (k + alpha / size * s)**beta` for x (N, C, ...), where s sums the squares of `size` nearby channels."""
    x = with_channels(x)
    window, order = _window(x, size, alpha, beta, k), layout.channels_last(x.ndim)
    out = checks.output(out, x, x.shape, x=x)
    y = layout.output_buffer(out, x.shape, x, order)
    backend_of(x).response_norm.response_norm(window, None, layout.dense(x, order), y)
    return layout.write_back(y, out, order=layout.image_order(x))


@planned()
def local_response_norm_backward(
    dy: Tensor,
    x: Tensor,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `local_response_norm`."""
    x = with_channels(x)
    window, order = _window(x, size, alpha, beta, k), layout.channels_last(x.ndim)
    dy = checks.real("dy", dy, x, x.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x)
    if not needs[0]:
        return InputGradient(None)
    dx, inputs = layout.output_buffer(given, x.shape, x, order, accumulate), (layout.dense(v, order) for v in (dy, x))
    backend_of(x).response_norm.response_norm(window, *inputs, dx)
    return InputGradient(layout.write_back(dx, given, accumulate, layout.image_order(x)))
