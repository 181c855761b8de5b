"""Layer normalisation, as formulas for `rows`. The mean comes off in two steps, so equal values give exact zeros."""

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.views import as_array
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import fma, sqrt, where

from . import rows, sums
from .rows import Results, Row, matrix


def _standardised(row: Row, x: Real, first: Real, eps: Real, count: Real) -> tuple[Real, Real]:
    """x with mean 0 and variance 1, and the factor that gave it that variance. `first` is the row's first element."""
    centred = x - first - row.sum(x - first) / count
    variance = row.sum(centred * centred) / count + eps
    factor = where(variance == 0, 0, 1 / sqrt(variance))
    return centred * factor, factor


def _layer_norm(affine: bool, row: Row, x: Real, first: Real, *rest: Real) -> Results:
    """`rest` has the weight and the bias if it is `affine`, and then eps and the row's length."""
    unit, _ = _standardised(row, x, first, *rest[-2:])
    return [], [fma(unit, *rest[:2]) if affine else unit]


def _layer_norm_backward(affine: bool, row: Row, x: Real, first: Real, dy: Real, *rest: Real) -> Results:
    """dx; and if it is `affine`, with a weight at the start of `rest`, the terms of that weight's gradient."""
    unit, factor = _standardised(row, x, first, *rest[-2:])
    dunit, count = dy * rest[0] if affine else dy, rest[-1]
    dx = fma(unit, -row.sum(dunit * unit) / count, dunit - row.sum(dunit) / count) * factor
    return [], [dx, dy * unit] if affine else [dx]


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float, y: Array, order: layout.Order) -> None:
    x, y, affine = matrix(x, order), matrix(y, order), []
    if weight is not None or bias is not None:
        affine = [as_array(1 if weight is None else weight, x), as_array(0 if bias is None else bias, x)]
    rows.run(rows.traced(_layer_norm, 4 + len(affine), bool(affine)), [x, x[:, :1], *affine], [y], (eps, x.shape[1]))


def standardise_backward(dy: Array, x: Array, eps: Array, dx: Array) -> None:
    """The gradient without a weight or a bias, for matrices at any strides. `dx` may be `dy`."""
    rows.run(rows.traced(_layer_norm_backward, 5, False), [x, x[:, :1], dy, eps], [dx], [x.shape[1]])


def layer_norm_backward(
    dy: Array, x: Array, weight: Array | None, eps: float, dx: Array | None, order: layout.Order
) -> Array:
    """Returns the gradients of the weight and the bias, as the two rows of a matrix."""
    if not x.size:
        return layout.zeros((2, x.shape[-1]), x)
    dy, x = matrix(dy, order), matrix(x, order)
    dx = layout.empty(x.shape, x) if dx is None else matrix(dx, order)
    terms, totals = layout.empty(x.shape, x), layout.empty((2, x.shape[1]), x)
    inputs = [x, x[:, :1], dy, as_array(1 if weight is None else weight, x)]
    rows.run(rows.traced(_layer_norm_backward, 6, True), inputs, [dx, terms], (eps, x.shape[1]))
    sums.add([terms, dy], list(totals))
    return totals
