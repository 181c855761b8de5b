"""Batch normalisation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, shortcuts
from hotloop.kernels.core.checks import ActivationLike, Array, Tensor
from hotloop.kernels.cpu import batch_norm as cpu

from .activation import forward_address


class BatchNormResult(NamedTuple):
    y: Array
    mean: Array
    var: Array


class BatchNormGradients(NamedTuple):
    dx: Array | None
    dweight: Array | None
    dbias: Array | None


def with_channels(x: Tensor) -> Array:
    array = checks.real("x", x)
    if array.ndim < 2 or array.shape[1] == 0:
        raise ValueError(f"x must be (N, C, ...) with at least one channel, got shape {array.shape}")
    return array


def _plan(x: Array, order: layout.Order, sums: bool, elements: bool) -> cpu.Plan:
    spatial = 1 if order[-1] == 1 else math.prod(x.shape[2:])
    return cpu.plan(x.itemsize, x.shape[1], x.size // x.shape[1], spatial, sums, elements)


def channel_moments(x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel of a checked x that is not empty, as `batch_norm` takes them."""
    if devices.on_gpu(x):
        return batch_norm(x)[1:]
    order, mean, var = layout.image_order(x), layout.empty(x.shape[1:2], x), layout.empty(x.shape[1:2], x)
    plan = _plan(x, order, True, False)
    cpu.normalise.launch(x.dtype, plan.schedule, plan, layout.dense(x, order), None, None, 1.0, mean, var, None, 0)
    return mean, var


@shortcuts.quick
def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    out: Tensor | None = None,
) -> BatchNormResult:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias)` for each channel of x (N, C, ...).

    Without `mean` and `var` it uses the batch's mean and biased variance, as in training. The result holds y and the
    statistics that were used. Running averages are the caller's to keep.
    """
    x = with_channels(x)
    channels, measure = x.shape[1], mean is None
    if measure != (var is None):
        raise ValueError(f"mean and var must be given together, got only {'var' if measure else 'mean'}")
    if measure and x.size == 0:
        raise ValueError(f"x must have values to take statistics from, got shape {x.shape}")
    given = {"weight": weight, "bias": bias, "mean": mean, "var": var}
    vectors = {name: checks.vector(name, value, x, channels) for name, value in given.items()}
    eps, function = checks.number("eps", eps, 0), checks.activation(activation)
    out = checks.output(out, x, x.shape, x=x, **vectors)
    weight, bias, *statistics = vectors.values()
    mean, var = (
        layout.empty((channels,), x) if v is None else layout.copy(v, layout.empty(v.shape, x)) for v in statistics
    )
    order = layout.image_order(x)
    y = layout.workplace(out, x.shape, x, order)
    if x.size and devices.on_gpu(x):
        cuda.normalization.batch_norm(x, weight, bias, eps, mean, var, measure, y, function)
    elif x.size:
        plan, fused = _plan(x, order, measure, True), forward_address(function, x.dtype)
        cpu.normalise.launch(
            x.dtype, plan.schedule, plan, layout.dense(x, order), weight, bias, eps, mean, var, y, fused
        )
    return BatchNormResult(layout.deliver(y, out), mean, var)


@shortcuts.quick
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    mean: Tensor,
    var: Tensor,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    training: bool = True,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> BatchNormGradients:
    """The gradients of `batch_norm` for x, the weight and the bias, given the `mean` and `var` that it returned.

    `training` says that they were taken from x, so that the gradient flows through them. `bias` matters only with an
    activation.
    """
    x = with_channels(x)
    channels = x.shape[1]
    dy, training = checks.real("dy", dy, x, x.shape), checks.flag("training", training)
    given = {"weight": weight, "bias": bias, "mean": checks.view("mean", mean), "var": checks.view("var", var)}
    vectors = {name: checks.vector(name, value, x, channels) for name, value in given.items()}
    eps, function = checks.number("eps", eps, 0), checks.activation(activation)
    shapes = {"dx": x.shape, "dweight": (channels,), "dbias": (channels,)}
    outs = checks.gradient_outputs(needs, out, accumulate, x, shapes, dy=dy, x=x, **vectors)
    weight, bias, mean, var = vectors.values()
    order = layout.image_order(x)
    dx = layout.workplace(outs[0], x.shape, x, order, accumulate) if needs[0] else None
    dweight, dbias = (layout.workplace(o, (channels,), x, (0,), accumulate) for o in outs[1:])
    if x.size and devices.on_gpu(x):
        operands: Any = weight, bias, eps, mean, var, training, function, dx, dweight, dbias
        cuda.normalization.batch_norm_backward(dy, x, *operands)
    elif x.size:
        plan = _plan(x, order, bool(training or needs[1] or needs[2]), dx is not None)
        fused = 0 if function is None else function.backward.address(x.dtype)
        inputs = layout.dense(dy, order), layout.dense(x, order), weight, bias, eps, mean, var, training, fused
        cpu.normalise_backward.launch(x.dtype, plan.schedule, plan, *inputs, dx, dweight, dbias)
    else:
        dweight[...] = dbias[...] = 0
    results = zip(needs, (dx, dweight, dbias), outs, strict=True)
    return BatchNormGradients(
        *(
            layout.deliver(result, o, accumulate) if needed and result is not None else None
            for needed, result, o in results
        )
    )


def input_gradient(
    dy: Array, x: Array, weight: Any, bias: Any, mean: Array, var: Array, dweight: Array, dbias: Array, eps: float,
    activation: ActivationLike,
) -> Array:  # fmt: skip
    """The dx of `batch_norm_backward` in training, from a given dweight and dbias. That function has checked the rest.

    Where the statistics cover other values than x's, these two are sums over those, scaled to as many as x has.
    """
    function, order = checks.activation(activation), layout.image_order(x)
    weight, bias = (checks.vector("weight", vector, x, x.shape[1]) for vector in (weight, bias))
    dx, operands = layout.empty(x.shape, x, order), (weight, bias, eps, mean, var, True)
    if devices.on_gpu(x):
        cuda.normalization.batch_norm_backward(dy, x, *operands, function, dx, dweight, dbias, summed=True)
    else:
        plan, fused = _plan(x, order, False, True), 0 if function is None else function.backward.address(x.dtype)
        images = layout.dense(checks.real("dy", dy), order), layout.dense(checks.real("x", x), order)
        cpu.normalise_backward.launch(x.dtype, plan.schedule, plan, *images, *operands, fused, dx, dweight, dbias)
    return dx
