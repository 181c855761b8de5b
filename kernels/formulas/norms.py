"""Softmax and the normalisations within an example, in the language of `rows`."""

from hotloop.kernels.math import exp, fma, sqrt, weighted, where

from .activations import Activation
from .rows import Number, PerColumn, PerElement, PerRow, Results, Row
from .tracing import Real


def softmax(row: Row, x: PerElement) -> Results:
    term = row.keep(exp(x - row.max(x)))
    return Results([term * (1 / row.sum(term))])


def softmax_backward(row: Row, y: PerElement, dy: PerElement) -> Results:
    return Results([y * (dy - row.sum(weighted(y, dy)))])


def _centred(row: Row, x: Real, first: Real) -> Real:
    """The mean comes off in two steps, of which the first is the row's first element.

    Equal values then give exact zeros, and a large mean costs no digits.
    """
    return x - first - row.mean(x - first)


def _inverse_rms(row: Row, x: Real, eps: Real) -> Real:
    """`1 / sqrt(mean(x**2) + eps)`, or 0 where that would divide by zero."""
    power = row.mean(x * x) + eps
    return where(power == 0, 0, 1 / sqrt(power))


def standard_norm(
    activation: Activation | None, row: Row, x: PerElement, first: PerRow, weight: PerColumn, bias: PerColumn,
    eps: Number,
) -> Results:  # fmt: skip
    """Layer norm and group norm, which differ only in what a row is."""
    centred = _centred(row, x, first)
    return Results([row.activate(activation, fma(centred * _inverse_rms(row, centred, eps), weight, bias))])


def standard_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, first: PerRow, weight: PerColumn,
    bias: PerColumn, eps: Number,
) -> Results:  # fmt: skip
    centred = _centred(row, x, first)
    unit = centred * (factor := _inverse_rms(row, centred, eps))
    dz = row.activation_vjp(activation, fma(unit, weight, bias), dy)
    dunit = dz * weight
    dx = fma(unit, -factor * row.mean(dunit * centred), dunit - row.mean(dunit)) * factor
    return Results([dx], per_column=[dz * unit, dz])


def rms_norm(activation: Activation | None, row: Row, x: PerElement, weight: PerColumn, eps: Number) -> Results:
    return Results([row.activate(activation, x * _inverse_rms(row, x, eps) * weight)])


def rms_norm_backward(
    activation: Activation | None, row: Row, x: PerElement, dy: PerElement, weight: PerColumn, eps: Number
) -> Results:
    unit = x * (factor := _inverse_rms(row, x, eps))
    dz = row.activation_vjp(activation, unit * weight, dy)
    dunit = dz * weight
    return Results([fma(unit, -factor * row.mean(dunit * x), dunit) * factor], per_column=[dz * unit])
