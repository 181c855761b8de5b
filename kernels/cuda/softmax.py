"""Softmax, as formulas for `rows`. The arrays are dense in `order`, whose last axis is that of the classes."""

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Order
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import exp, weighted

from . import rows
from .rows import Results, Row, matrix


def _softmax(row: Row, x: Real) -> Results:
    term = exp(x - row.max(x))
    return [], [term * (1 / row.sum(term))]


def _softmax_backward(row: Row, y: Real, dy: Real) -> Results:
    return [], [y * (dy - row.sum(weighted(y, dy)))]


def softmax(x: Array, y: Array, order: Order) -> None:
    rows.run(rows.traced(_softmax, 1), [matrix(x, order)], [matrix(y, order)])


def softmax_backward(dy: Array, y: Array, dx: Array, order: Order) -> None:
    rows.run(rows.traced(_softmax_backward, 2), [matrix(y, order), matrix(dy, order)], [matrix(dx, order)])
