"""Batch normalisation, as formulas for `sums` and `elementwise`.

The variance is taken about a first estimate of the mean, which the sum of the deviations then corrects.
"""

from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.views import as_array
from hotloop.kernels.formulas.activations import Activation
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import at_least, fma, sqrt

from . import elementwise
from . import sums as reductions
from .jit import formulas


def _deviations(x: Real, centre: Real) -> Any:
    return x - centre, (x - centre) ** 2


def _statistics(centre: Real, shift: Real, square: Real) -> Any:
    return centre + shift, at_least(square - shift * shift, 0)


def _factors(var: Real, weight: Real, eps: Real) -> Any:
    inverse = 1 / sqrt(var + eps)
    return inverse, weight * inverse


def _normalised(value: Any, _: Any, x: Real, mean: Real, scale: Real, bias: Real) -> Real:
    return value(fma(x - mean, scale, bias))


def _terms(_: Any, gradient: Any, x: Real, dy: Real, mean: Real, scale: Real, bias: Real, inverse: Real) -> Any:
    """The terms of dweight and of dbias."""
    dz = gradient(fma(x - mean, scale, bias), dy)  # the activation's input has the bits that it had going forward
    return dz * ((x - mean) * inverse), dz


def _input_gradient(_: Any, gradient: Any, *values: Real) -> Real:
    """dx, from the arguments of `_terms`. In training, dweight, dbias and 1 / a channel's size follow them."""
    x, _, mean, scale, _, inverse = values[:6]
    dz = _terms(None, gradient, *values[:6])[1]
    if len(values) == 6:
        return scale * dz
    dweight, dbias, share = values[6:]
    return scale * (dz - fma((x - mean) * inverse, dweight, dbias) * share)


def _per_channel(x: Array, *vectors: Array) -> list[Array]:
    """The vectors, shaped to broadcast along the channels of x."""
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def _affine(x: Array, weight: Array | None, bias: Array | None, var: Array, eps: float) -> list[Array]:
    """Each channel's scale, bias and inverse deviation."""
    weight, bias = as_array(1 if weight is None else weight, x), as_array(0 if bias is None else bias, x)
    inverse, scale = layout.empty(var.shape, x), layout.empty(var.shape, x)
    elementwise.run(formulas.traced(_factors, 3), [var, weight], [inverse, scale], [eps])
    return _per_channel(x, scale, bias, inverse)


def batch_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, mean: Array, var: Array, measure: bool,
    y: Array | None, activation: Activation | None,
) -> None:  # fmt: skip
    """With `measure`, it first sets the mean and the variance."""
    if measure:
        centre, shift, square = _per_channel(x, *(layout.empty(mean.shape, x) for _ in range(3)))
        count = x.size // len(mean)
        reductions.add([x], [centre], count)
        reductions.run(formulas.traced(_deviations, 2), [x, centre], [shift, square], (), count)
        elementwise.run(formulas.traced(_statistics, 3), [centre, shift, square], _per_channel(x, mean, var))
    if y is not None:
        inputs = [x, *_per_channel(x, mean), *_affine(x, weight, bias, var, eps)[:2]]
        elementwise.run(formulas.with_activation(_normalised, 4, activation), inputs, [y])


def batch_norm_backward(
    dy: Array, x: Array, weight: Array | None, bias: Array | None, eps: float, mean: Array, var: Array, training: bool,
    activation: Activation | None, dx: Array | None, dweight: Array, dbias: Array, sums: bool,
) -> None:  # fmt: skip
    """With `sums`, it first sets dweight and dbias. In `training`, dx follows from those two."""
    inputs = [x, dy, *_per_channel(x, mean), *_affine(x, weight, bias, var, eps)]
    totals = _per_channel(x, dweight, dbias)
    if sums:
        reductions.run(formulas.with_activation(_terms, 6, activation), inputs, totals)
    if dx is not None:
        source = formulas.with_activation(_input_gradient, 9 if training else 6, activation)
        elementwise.run(source, inputs + totals * training, [dx], [len(mean) / x.size] * training)
