"""Softmax and the normalisations, in the language of `rows`."""

from collections.abc import Callable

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


def _moments(row: Row, x: Real, first: Real) -> tuple[Real, Real, Real]:
    """A row's mean, as the sum of an estimate and an offset, and its variance.

    One sweep gives both moments about the estimate, and a large mean then costs no digits. The estimate starts from the
    row's first element, so that equal values give exact zeros.
    """
    estimate = first + row.estimate(x - first)
    offset = row.mean(deviation := x - estimate)
    return estimate, offset, at_least(row.mean(deviation * deviation) - offset * offset, 0)


def _standardised(row: Row, x: Real, first: Real, eps: Real) -> tuple[Real, Real, Real]:
    """The parts of `(x - mean) / sqrt(var + eps) = (deviation - offset) * factor`."""
    estimate, offset, var = _moments(row, x, first)
    return x - estimate, offset, _inverse_root(var + eps)


def _affine(deviation: Real, offset: Real, factor: Real, weight: Real, bias: Real) -> Real:
    """`(deviation - offset) * factor * weight + bias`, in a form that leaves one multiply-add for each element."""
    scale = factor * weight
    return fma(deviation, scale, fma(-offset, scale, bias))


def standard_norm(
    activation: Activation | None, row: Row, x: PerElement, first: PerRow, weight: PerColumn, bias: PerColumn,
    eps: Number,
) -> Results:  # fmt: skip
    """Layer norm and group norm, which differ only in what a row is."""
    return Results([row.activate(activation, _affine(*_standardised(row, x, first, eps), weight, bias))])


def standard_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, first: PerRow, weight: PerColumn,
    bias: PerColumn, eps: Number,
) -> Results:  # fmt: skip
    deviation, offset, factor = _standardised(row, x, first, eps)
    unit = fma(deviation, factor, -offset * factor)
    dz = row.activation_vjp(activation, _affine(deviation, offset, factor, weight, bias), dy)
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


def batch_norm(
    activation: Activation | None, measure: bool, row: Row, x: PerElement, weight: PerRow, bias: PerRow, mean: PerRow,
    var: PerRow, eps: Number,
) -> Results:  # fmt: skip
    """Batch norm of one channel. To `measure` the statistics, give the row's first element as `mean`."""
    if measure:
        estimate, offset, var = _moments(row, x, mean)
        mean = estimate + offset
    z = fma(x - mean, weight * (1 / sqrt(var + eps)), bias)
    return Results([row.activate(activation, z)], per_row=[mean, var] * measure)


def batch_norm_with_operand(
    formula: Callable[[Real, Real], Real], row: Row, x: PerElement, operand: PerElement, weight: PerRow, bias: PerRow,
    first: PerRow, eps: Number,
) -> Results:  # fmt: skip
    """`formula(z, operand)`, where z is batch norm by measured statistics: a residual sum and its activation."""
    (z,), statistics, _ = batch_norm(None, True, row, x, weight, bias, first, 0, eps)
    return Results([formula(z, operand)], statistics)


def batch_norm_backward(
    activation: Activation | None, training: bool, sums: bool, row: Row, x: PerElement, dy: PerElement, weight: PerRow,
    bias: PerRow, mean: PerRow, var: PerRow, dweight: PerRow, dbias: PerRow, share: PerRow, eps: Number,
) -> Results:  # fmt: skip
    """With `sums`, dweight and dbias are results and not inputs. `share` is 1 over the row's length."""
    scale = weight * (inverse := 1 / sqrt(var + eps))
    dz = row.activation_vjp(activation, fma(x - mean, scale, bias), dy)  # its input has the forward pass's bits
    if sums:
        dweight, dbias = row.sum(dz * (x - mean)) * inverse, row.sum(dz)
    through = fma(x - mean, dweight * share * inverse, dbias * share)  # the statistics
    return Results([(dz - through if training else dz) * scale], per_row=[dweight, dbias] * sums)


def rms_norm(activation: Activation | None, row: Row, x: PerElement, weight: PerColumn, eps: Number) -> Results:
    return Results([row.activate(activation, x * _inverse_root(row.mean(x * x) + eps) * weight)])


def rms_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, weight: PerColumn, eps: Number
) -> Results:
    unit = x * (factor := _inverse_root(row.mean(x * x) + eps))
    dz = row.activation_vjp(activation, unit * weight, dy)
    dunit = dz * weight
    return Results([fma(unit, -factor * row.mean(dunit * x), dunit) * factor], per_column=[dz * unit])
