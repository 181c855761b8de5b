"""The mixture density loss: a row formula over the Gaussians, between sums over their means."""

import math

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.formulas.rows import Number, PerElement, PerRow, Results, Row, per_row, traced
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import exp, log, weighted

from . import elementwise, rows, sums
from .jit import formulas

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def _softmax(row: Row, x: Real) -> tuple[Real, Real]:
    """The softmax of a row, and `log(sum(exp(x)))`."""
    norm = row.sum(term := exp(x - (top := row.max(x))))
    return term / norm, top + log(norm)


def _mixture(
    row: Row, logit: PerElement, log_deviation: PerElement, squares: PerElement, upstream: PerRow, width: Number
) -> Results:
    """The negative log-likelihood of a mixture of isotropic Gaussians (Bishop, "Mixture density networks", 1994).

    Each element is one Gaussian, and gets the gradients of its logit and deviation, and the factor of its means'.
    """
    precision = exp(log_deviation * -2)
    joint = logit - (log_deviation + _LOG_ROOT_2PI) * width - squares * precision * 0.5
    (prior, log_prior), (posterior, log_joint) = (_softmax(row, x) for x in (logit, joint))
    share = weighted(upstream, posterior)  # where it is 0, the distance or the precision may have overflowed
    slopes = [weighted(share, width - squares * precision), weighted(share, precision)]
    return Results([weighted(upstream, prior - posterior), *slopes], per_row=[log_prior - log_joint])


def _squared_error(mean: Real, y: Real) -> Real:
    return (mean - y) ** 2


def _mean_gradient(mean: Real, y: Real, factor: Real, sign: Real) -> Real:
    return weighted(factor, mean - y) * sign


def mixture_density(
    a: Array, y: Array, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
) -> None:
    """Set the row-major `losses`, or the gradients times `upstream`. The others are dense matrices, with four axes."""
    count, width = len(y), y.shape[2]
    parts, slopes = a.shape[2] // (width + 2), layout.empty(a.shape, a) if da is None else da
    means, dmeans = (v[:, :, 2 * parts :].reshape(count, parts, width, 1, copy=False) for v in (a, slopes))
    squares, factors = (layout.empty((count, 1, parts, 1), a) for _ in range(2))
    sums.run(formulas.traced(_squared_error, 2), [means, y], [squares.swapaxes(1, 2)])
    inputs = [a[:, :, :parts], a[:, :, parts : 2 * parts], squares, per_row(upstream, 1.0), width]
    results = [slopes[:, :, :parts], slopes[:, :, parts : 2 * parts], factors, per_row(losses, None)]
    rows.run(traced(_mixture), inputs, results)
    inputs = [means, y, factors.swapaxes(1, 2)]
    if da is not None:
        elementwise.apply(_mean_gradient, inputs, dmeans, 1)
    if dy is not None:
        sums.run(formulas.traced(_mean_gradient, 4), inputs, [dy], [-1])
