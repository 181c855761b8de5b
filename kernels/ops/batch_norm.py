"""Batch normalisation."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import checks, layout, pixels
from hotloop.kernels.core.checks import ActivationLike, Array, Tensor
from hotloop.kernels.core.views import as_array, backend_of
from hotloop.kernels.formulas import norms, rows
from hotloop.kernels.formulas.activations import checked_activation
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import fma, sqrt

from . import mapping
from .dispatch import planned
from .sums import write_back_sums


class BatchNormResult(NamedTuple):
    y: Array
    mean: Array
    var: Array


class BatchNormGradients(NamedTuple):
    dx: Array | None
    dweight: Array | None
    dbias: Array | None


_FIRST = object()  # among a formula's inputs, stands for each channel's first element


def channel_scale(weight: Real, var: Real, eps: Real) -> Real:
    """A formula: the `scale` of `normalised`."""
    return weight * (1 / sqrt(var + eps))


def normalised(x: Real, mean: Real, scale: Real, bias: Real) -> Real:
    """A formula that gives the bits of `batch_norm` by given statistics."""
    return fma(x - mean, scale, bias)


def is_worth_folding(weights: int, outputs: int) -> bool:
    """Whether a pass over a convolution's weights, in each call, takes less than batch norm of its outputs."""
    return weights < outputs


@planned()
def folded(
    w: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float
) -> tuple[Array, Array]:
    """The w and b with which `conv` gives `batch_norm` of its result, by given statistics. The caller checks them."""
    scale = mapping.evaluate(channel_scale, weight, var, float(eps))
    scaled = mapping.evaluate(operator.mul, w, scale.reshape(-1, *[1] * (w.ndim - 1)))
    return scaled, mapping.evaluate(normalised, 0.0 if b is None else b, mean, scale, bias)


def with_channels(x: Tensor) -> Array:
    array = checks.real("x", x, halves=True)
    if array.ndim < 2 or array.shape[1] == 0:
        raise ValueError(f"x must be (N, C, ...) with at least one channel, got shape {array.shape}")
    return array


def parameters_like(x: Array, **vectors: Tensor | None) -> Array:
    """The `like` of a norm's vectors: x, or float32 if x has 16 bits and the first vector that is given is float32."""
    wide = layout.widened(x)
    first = next((checks.view(name, vector) for name, vector in vectors.items() if vector is not None), x)
    return wide if first.dtype == wide.dtype else x


def _checked_vectors(x: Array, **vectors: Tensor | None) -> dict[str, Any]:
    like = parameters_like(x, **vectors)
    return {name: checks.vector(name, vector, like, x.shape[1]) for name, vector in vectors.items()}


def write_back_norm_gradients(
    needs: Sequence[bool], dx: Array | None, sums: Sequence[Array], outs: Sequence[Any], like: Array, add: bool
) -> list[Array | None]:
    """`layout.write_back_gradients` for dx and the vectors' gradients, which are `sums` and get the dtype of `like`."""
    triples = zip(needs[1:], sums, outs[1:], strict=True)
    vectors = [write_back_sums(total, out, like, add) if needed else None for needed, total, out in triples]
    return [None if dx is None else layout.write_back(dx, outs[0], add), *vectors]


def _new_vectors(x: Array) -> tuple[Array, Array]:
    """Two arrays for sums or statistics of each channel, which are float32 if x has 16 bits."""
    return layout.empty(x.shape[1:2], layout.widened(x)), layout.empty(x.shape[1:2], layout.widened(x))


def _run(program: rows.Program, images: Sequence[Array], vectors: Sequence[Any], *results: Array | None) -> None:
    """Run a formula with a row for each channel. Its inputs are the `images`, the weight, the bias and so on.

    Any of the `vectors` may be a number, and the first two None. The first result is like x, and the rest are vectors.
    """
    order, (weight, bias, *others), (y, *per_channel) = layout.image_order(images[0]), vectors, results
    inputs = [rows.by_channel(pixels.dense_or_slice(image, order)) for image in images]
    for value in 1.0 if weight is None else weight, 0.0 if bias is None else bias, *others:
        inputs.append(inputs[0][:, :, :1, :1] if value is _FIRST else _per_row(value))
    outputs = [None if y is None else rows.by_channel(y), *map(_per_row, per_channel)]
    backend_of(images[0]).rows.run(program, inputs, outputs)


def _share(x: Array) -> Array:
    """1 over the length of a row, as an array: a plain number would become a constant in a GPU's kernel."""
    return as_array(x.shape[1] / x.size, x)


def _per_row(value: Any) -> Any:
    return value if isinstance(value, float) else layout.wide_copy(value).reshape(1, -1, 1, 1)


@planned()
def channel_moments(x: Tensor) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel of a non-empty x, exactly as `batch_norm` computes them."""
    x = with_channels(x)
    mean, var = _new_vectors(x)
    _run(rows.traced(norms.batch_norm, None, True), [x], (None, None, _FIRST, 0.0, 1.0), None, mean, var)
    return mean, var


@planned()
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

    If x has 16 bits, the result's statistics are float32, and the four vectors may all be float32 too.
    """
    x = with_channels(x)
    measure = mean is None
    if measure != (var is None):
        raise ValueError(f"mean and var must be given together, got only {'var' if measure else 'mean'}")
    if measure and x.size == 0:
        raise ValueError(f"x must have values to take statistics from, got shape {x.shape}")
    vectors = _checked_vectors(x, weight=weight, bias=bias, mean=mean, var=var)
    eps, function = checks.number("eps", eps, 0), checked_activation(activation)
    out = checks.output(out, x, x.shape, x=x, **vectors)
    weight, bias = vectors["weight"], vectors["bias"]
    mean, var = _new_vectors(x)
    order = layout.image_order(x)
    y = pixels.dense_or_slice_buffer(out, x.shape, x, order)
    program = rows.traced(norms.batch_norm, function, measure)
    if measure:
        _run(program, [x], (weight, bias, _FIRST, 0.0, eps), y, mean, var)
    else:
        mean[...], var[...] = vectors["mean"], vectors["var"]
        if x.size:
            _run(program, [x], (weight, bias, mean, var, eps), y)
    return BatchNormResult(layout.write_back(y, out), mean, var)


def batch_norm_with_operand(
    x: Array, weight: Array | None, bias: Array | None, operand: Array, eps: float, formula: Hashable, out: Array
) -> BatchNormResult:
    """Plans `formula(z, operand)` in the passes that make z, which is `batch_norm` by the batch's statistics."""
    operand = checks.real("operand", operand, x, x.shape)
    weight, bias = _checked_vectors(x, weight=weight, bias=bias).values()
    y = pixels.dense_or_slice_buffer(out, x.shape, x, layout.image_order(x))
    mean, var = _new_vectors(x)
    _run(rows.traced(norms.batch_norm_with_operand, formula), [x, operand], (weight, bias, _FIRST, eps), y, mean, var)
    return BatchNormResult(layout.write_back(y, out), mean, var)


@planned()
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
    activation. If x has 16 bits, `mean` and `var` may be float32 whichever dtype the weight and the bias have.
    """
    x = with_channels(x)
    channels = x.shape[1]
    dy, training = checks.real("dy", dy, x, x.shape), checks.flag("training", training)
    vectors = _checked_vectors(x, weight=weight, bias=bias)
    vectors |= _checked_vectors(x, mean=checks.view("mean", mean), var=checks.view("var", var))
    like = parameters_like(x, weight=weight, bias=bias)
    eps, function = checks.number("eps", eps, 0), checked_activation(activation)
    shapes = {"dx": x.shape, "dweight": (channels,), "dbias": (channels,)}
    outs = checks.gradient_outputs(needs, out, accumulate, [x, like, like], shapes, dy=dy, x=x, **vectors)
    dx = pixels.dense_or_slice_buffer(outs[0], x.shape, x, layout.image_order(x), accumulate) if needs[0] else None
    wide = layout.widened(x)
    direct = outs[1:] if like.dtype == wide.dtype else (None, None)  # the kernel's sums are never 16-bit
    dweight, dbias = (layout.output_buffer(given, (channels,), wide, (0,), accumulate) for given in direct)
    if x.size:
        sums = bool(training or needs[1] or needs[2])
        program = rows.traced(norms.batch_norm_backward, function, training, sums)
        _run(program, [x, dy], (*vectors.values(), 0.0, 0.0, _share(x), eps), dx, *[dweight, dbias] * sums)
    else:
        dweight[...] = dbias[...] = 0
    return BatchNormGradients(*write_back_norm_gradients(needs, dx, (dweight, dbias), outs, like, accumulate))


@planned()
def input_gradient(
    dy: Tensor, x: Array, weight: Any, bias: Any, mean: Array, var: Array, dweight: Array, dbias: Array, eps: float,
    activation: ActivationLike,
) -> Array:  # fmt: skip
    """The dx of `batch_norm_backward` in training, from a given dweight and dbias. The caller checks the arguments.

    If the statistics cover a larger batch than x, dweight and dbias are that batch's sums, scaled to the size of x.
    """
    x, dy, function = with_channels(x), checks.real("dy", dy, halves=True), checked_activation(activation)
    weight, bias = _checked_vectors(x, weight=weight, bias=bias).values()
    dx, program = layout.image_like(x, x.shape), rows.traced(norms.batch_norm_backward, function, True, False)
    if x.size:
        _run(program, [x, dy], (weight, bias, mean, var, dweight, dbias, _share(x), float(eps)), dx)
    return dx
