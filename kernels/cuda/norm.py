"""Softmax and the normalisations, as formulas for `rows`, `summing` and `mapping`."""

from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.geometry import Slide
from hotloop.kernels.cpu.activation import Activation
from hotloop.kernels.cpu.pool import SUM
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import at_least, exp, fma, log, sqrt, weighted, where

from . import elementwise, rows, sums, windows
from .jit import formulas
from .rows import Row, matrix

Results = tuple[list[Real], list[Real]]


def _softmax(row: Row, x: Real) -> Results:
    term = exp(x - row.max(x))
    return [], [term * (1 / row.sum(term))]


def _softmax_backward(row: Row, y: Real, dy: Real) -> Results:
    return [], [y * (dy - row.sum(weighted(y, dy)))]


def softmax(x: Array, y: Array, order: layout.Order) -> None:
    rows.run(rows.traced(_softmax, 1), [matrix(x, order)], [matrix(y, order)])


def softmax_backward(dy: Array, y: Array, dx: Array, order: layout.Order) -> None:
    rows.run(rows.traced(_softmax_backward, 2), [matrix(y, order), matrix(dy, order)], [matrix(dx, order)])


def _or_constant(vector: Array | None, value: float, like: Array) -> Array:
    if vector is None:
        vector = layout.empty((1,), like)
        vector.fill(value)
    return vector


# Layer normalisation. The mean comes off in two steps, so that equal values give exact zeros.


def _standardised(row: Row, x: Real, first: Real, eps: Real, count: Real) -> tuple[Real, Real]:
    centred = x - first - row.sum(x - first) / count
    variance = row.sum(centred * centred) / count + eps
    factor = where(variance == 0, 0, 1 / sqrt(variance))
    return centred * factor, factor


def _layer_norm(affine: bool, row: Row, x: Real, first: Real, *rest: Real) -> Results:
    unit, _ = _standardised(row, x, first, *rest[-2:])
    return [], [fma(unit, *rest[:2]) if affine else unit]


def _layer_norm_backward(affine: bool, row: Row, x: Real, first: Real, dy: Real, *rest: Real) -> Results:
    (unit, factor), d, count = _standardised(row, x, first, *rest[-2:]), dy * rest[0] if affine else dy, rest[-1]
    return [], [fma(unit, -row.sum(d * unit) / count, d - row.sum(d) / count) * factor, *[dy * unit] * affine]


def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, y: Array, order: layout.Order = (0, 1)
) -> None:
    x, y = matrix(x, order), matrix(y, order)
    affine = [] if weight is bias is None else [_or_constant(weight, 1, x), _or_constant(bias, 0, x)]
    rows.run(rows.traced(_layer_norm, 4 + len(affine), bool(affine)), [x, x[:, :1], *affine], [y], (eps, x.shape[1]))


def standardise_backward(dy: Array, x: Array, eps: Array, dx: Array) -> None:
    """Without a weight or a bias. `dx` may be `dy`."""
    rows.run(rows.traced(_layer_norm_backward, 5, False), [x, x[:, :1], dy, eps], [dx], [x.shape[1]])


def layer_norm_backward(
    dy: Array, x: Array, weight: Array | None, eps: float, dx: Array | None, order: layout.Order
) -> Array:
    """Returns the gradients of the weight and the bias."""
    dy, x, dx = matrix(dy, order), matrix(x, order), None if dx is None else matrix(dx, order)
    terms, totals = layout.empty(x.shape, x), layout.zeros((2, x.shape[1]), x, (0, 1))
    inputs, results = (
        [x, x[:, :1], dy, _or_constant(weight, 1, x)],
        [layout.empty(x.shape, x) if dx is None else dx, terms],
    )
    if x.size:
        rows.run(rows.traced(_layer_norm_backward, 6, True), inputs, results, (eps, x.shape[1]))
        sums.add([terms, dy], list(totals))
    return totals


# Batch normalisation. The variance is taken about a first mean, which those sums then correct.


def _deviations(x: Real, centre: Real) -> Any:
    return x - centre, (x - centre) ** 2


def _statistics(centre: Real, shift: Real, square: Real) -> Any:
    return centre + shift, at_least(square - shift * shift, 0)


def _factors(var: Real, weight: Real, eps: Real) -> Any:
    inverse = 1 / sqrt(var + eps)
    return inverse, weight * inverse


def _normalised(value: Any, _: Any, x: Real, mean: Real, scale: Real, bias: Real) -> Real:
    return value(fma(x - mean, scale, bias))


def _moments(_: Any, gradient: Any, x: Real, dy: Real, mean: Real, scale: Real, bias: Real, inverse: Real) -> Any:
    dz = gradient(fma(x - mean, scale, bias), dy)  # the activation's input has the bits that it had going forward
    return dz * ((x - mean) * inverse), dz


def _input_gradient(_: Any, gradient: Any, *values: Real) -> Real:
    (x, _, mean, scale, _, inverse), through = values[:6], values[6:]
    dz = _moments(None, gradient, *values[:6])[1]
    return scale * (dz - fma((x - mean) * inverse, through[0], through[1]) * through[2] if through else dz)


def _channels(x: Array, *vectors: Array) -> list[Array]:
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def _affine(x: Array, weight: Array | None, bias: Array | None, var: Array, eps: float) -> list[Array]:
    """The scale, the bias and the inverse deviation."""
    inverse, scale = layout.empty(var.shape, x), layout.empty(var.shape, x)
    elementwise.run(formulas.traced(_factors, 3), [var, _or_constant(weight, 1, x)], [inverse, scale], [eps])
    return _channels(x, scale, _or_constant(bias, 0, x), inverse)


def batch_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, mean: Array, var: Array, measure: bool, y: Array,
    activation: Activation | None,
) -> None:  # fmt: skip
    if measure:
        first, count = _channels(x, *(layout.empty(mean.shape, x) for _ in range(3))), x.size // len(mean)
        sums.add([x], first[:1], count)
        sums.run(formulas.traced(_deviations, 2), [x, first[0]], first[1:], (), count)
        elementwise.run(formulas.traced(_statistics, 3), first, _channels(x, mean, var))
    inputs = [x, *_channels(x, mean), *_affine(x, weight, bias, var, eps)[:2]]
    elementwise.run(formulas.with_activation(_normalised, 4, activation), inputs, [y])


def batch_norm_backward(
    dy: Array, x: Array, weight: Array | None, bias: Array | None, eps: float, mean: Array, var: Array, training: bool,
    activation: Activation | None, dx: Array | None, dweight: Array, dbias: Array, summed: bool = False,
) -> None:  # fmt: skip
    """If they are `summed` already, dweight and dbias are read and not written."""
    inputs, totals = [x, dy, *_channels(x, mean), *_affine(x, weight, bias, var, eps)], _channels(x, dweight, dbias)
    if not summed:
        sums.run(formulas.with_activation(_moments, 6, activation), inputs, totals)
    if dx is not None:
        source = formulas.with_activation(_input_gradient, 9 if training else 6, activation)
        elementwise.run(source, inputs + totals * training, [dx], [len(mean) / x.size] * training)


# Local response normalisation, on matrices of pixels and channels.


def _window_sums(terms: Array, before: int, after: int) -> Array:
    """As a pooling along the channels, with the pixels in their place."""
    total, channels = layout.empty(terms.shape, terms), terms.shape[1]
    windows.pool(SUM, (Slide(channels, before + after + 1, 1, 1, before, after, channels),), terms[None], total[None])
    return total


def _square(x: Real) -> Real:
    return x * x


def _damped(x: Real, squares: Real, k: Real, alpha: Real, beta: Real) -> Real:
    return x * exp(log(fma(squares, alpha, k)) * -beta)


def _direct(dy: Real, x: Real, squares: Real, k: Real, alpha: Real, beta: Real) -> Any:
    direct = _damped(dy, squares, k, alpha, beta)
    return direct, direct * x / fma(squares, alpha, k)


def _through(direct: Real, x: Real, terms: Real, factor: Real) -> Real:
    return fma(terms * x, factor, direct)


def response_norm(images: list[Array], window: tuple[int, int], factors: list[float]) -> None:
    """From x to y, or from dy and x to dx, all channels-last. The factors are k, alpha and beta."""
    *dy, x, result = (matrix(image, layout.channels_last(image.ndim)) for image in images)
    squares = _window_sums(elementwise.apply(_square, [x], result), *window)
    if not dy:
        elementwise.apply(_damped, [x, squares], result, *factors)
        return
    elementwise.run(formulas.traced(_direct, 6), [*dy, x, squares], [result, squares], factors)
    elementwise.apply(_through, [result, x, _window_sums(squares, *window[::-1])], result, -2 * factors[1] * factors[2])
