"""Softmax and the normalisations within an example, in the language of `rows`."""

from hotloop.kernels.math import at_least, exp, fma, sqrt, weighted, where

from .activations import Activation
from .rows import Number, PerColumn, PerElement, PerRow, Results, Row
from .tracing import Real


def softmax(row: Row, x: PerElement) -> Results:
    term = row.keep(exp(x - row.max(x)))
    return Results([term * (1 / row.sum(term))])


def softmax_backward(row: Row, y: PerElement, dy: PerElement) -> Results:
    return Results([y * (dy - row.sum(weighted(y, dy)))])


def _inverse_root(power: Real) -> Real:
    """`1 / sqrt(power)`, or 0 where that would divide by zero."""
    return where(power == 0, 0, 1 / sqrt(power))


def _standardised(row: Row, x: Real, first: Real, eps: Real) -> tuple[Real, Real, Real, Real]:
    """`unit = (x - mean) / sqrt(var + eps)`, and the parts of `unit = (deviation - offset) * factor`.

    The deviations are from an estimate of the mean. One sweep then gives both moments, and a large mean costs no
    digits. The estimate starts from the row's first element, so that equal values give exact zeros.
    """
    deviation = x - (first + row.estimate(x - first))
    offset = row.mean(deviation)
    factor = _inverse_root(at_least(row.mean(deviation * deviation) - offset * offset, 0) + eps)
    return (deviation - offset) * factor, deviation, offset, factor


def standard_norm(
    activation: Activation | None, row: Row, x: PerElement, first: PerRow, weight: PerColumn, bias: PerColumn,
    eps: Number,
) -> Results:  # fmt: skip
    """Layer norm and group norm, which differ only in what a row is."""
    return Results([row.activate(activation, fma(_standardised(row, x, first, eps)[0], weight, bias))])


def standard_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, first: PerRow, weight: PerColumn,
    bias: PerColumn, eps: Number,
) -> Results:  # fmt: skip
    unit, deviation, offset, factor = _standardised(row, x, first, eps)
    dz = row.activation_vjp(activation, fma(unit, weight, bias), dy)
    mean = row.mean(dunit := dz * weight)
    along = (row.mean(dunit * deviation) - offset * mean) * factor  # the mean of dunit * unit, a sweep sooner
    return Results([fma(unit, -along, dunit - mean) * factor], per_column=[dz * unit, dz])


def masked_norm(
    activation: Activation | None, row: Row, x: PerElement, present: PerElement, weight: PerColumn, bias: PerColumn,
    eps: Number,
) -> Results:  # fmt: skip
    """`standard_norm` of the elements that are present. The others have no effect, and their results are 0."""
    row.restrict(present)
    return Results([where(present, standard_norm(activation, row, x, 0, weight, bias, eps).per_element[0], 0)])


def masked_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, present: PerElement, weight: PerColumn,
    bias: PerColumn, eps: Number,
) -> Results:  # fmt: skip
    row.restrict(present)
    (dx,), _, terms = standard_norm_backward(activation, row, x, dy, 0, weight, bias, eps)
    return Results([where(present, dx, 0)], per_column=[where(present, term, 0) for term in terms])


def rms_norm(activation: Activation | None, row: Row, x: PerElement, weight: PerColumn, eps: Number) -> Results:
    return Results([row.activate(activation, x * _inverse_root(row.mean(x * x) + eps) * weight)])


def rms_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, weight: PerColumn, eps: Number
) -> Results:
    unit = x * (factor := _inverse_root(row.mean(x * x) + eps))
    dz = row.activation_vjp(activation, unit * weight, dy)
    dunit = dz * weight
    return Results([fma(unit, -factor * row.mean(dunit * x), dunit) * factor], per_column=[dz * unit])
