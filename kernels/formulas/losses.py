"""What each loss computes. Its gradients are derived from these definitions.

`a` is a prediction and `y` its label. Each loss can have one option.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.core.problems import Rows
from hotloop.kernels.math import at_least, at_most, clip, exp, fma, log, log1p, relu, softplus, sqrt, weighted, where

from .rows import Number, PerColumn, PerElement, PerRow, Results, Row, matrix, per_column, per_row
from .tracing import Real, derivative, redefined

_EPS = 1e-5  # Deeplearning4j's bound on probabilities and norms


class ElementLoss(NamedTuple):
    """A value for each element: `value(a, y, option)`."""

    value: Callable[[Real, Real, Real], Real]


class RowLoss(NamedTuple):
    """A value for each row of columns: `value(*sums, *peaks, option)`.

    The peaks are the row's maxima of `peaks(a, y)`, and the sums those of `terms(a, y, class_weight, *peaks)`. Peaks
    only keep exponentials in range: the value does not depend on them.
    """

    terms: Callable[..., tuple[Real, ...]]
    value: Callable[..., Real]
    peaks: Callable[[Real, Real], tuple[Real, ...]] = lambda a, y: ()


def row_loss(
    loss: RowLoss, row: Row, a: PerElement, y: PerElement, class_weight: PerColumn, upstream: PerRow, option: Number
) -> Results:
    """A `RowLoss` in the language of `rows`: its gradients for a and y times `upstream`, and its value."""
    peaks = [row.max(peak) for peak in loss.peaks(a, y)]
    terms = loss.terms(a, y, class_weight, *peaks)
    sums = [row.sum(term) for term in terms]
    value = loss.value(*sums, *peaks, option)
    pairs = [(derivative(value, total), term) for total, term in zip(sums, terms, strict=True)]
    slopes = [sum(weighted(outer, derivative(term, x)) for outer, term in pairs) for x in (a, y)]
    return Results([weighted(upstream, slope) for slope in slopes], per_row=[value])


def row_operands(rows: Rows, losses: Any, upstream: Any, *gradients: Any) -> tuple[list[Any], list[Any]]:
    """The inputs and the results of `row_loss`. Any of the arrays after `rows` may be None."""
    a, y, class_weights, option, order = rows
    labels = matrix(y, order) if y.dtype == a.dtype else y
    inputs = [matrix(a, order), labels, per_column(class_weights, 1.0), per_row(upstream, 1.0), option]
    return inputs, [*(None if d is None else matrix(d, order) for d in gradients), per_row(losses, None)]


AS_GIVEN = ElementLoss(lambda a, y, _: a)  # to weight and reduce values that another kernel has computed


def _huber(a: Real, y: Real, delta: Real) -> Real:
    error = a - y
    inner = at_most(abs(error), delta)
    value = inner * fma(inner, -0.5, abs(error))  # no square of a large error, which would overflow
    return redefined(value, (error, lambda d, _: d * at_most(at_least(error, -delta), delta)))


def _binary_cross_entropy(a: Real, y: Real, _: Real) -> Real:
    return -(y * log(clip(a, _EPS, 1 - _EPS)) + (1 - y) * log(clip(1 - a, _EPS, 1 - _EPS)))


def _divergence(a: Real, y: Real, _: Real) -> tuple[Real]:
    y = clip(y, _EPS, 1)
    return (y * log(y / clip(a, _EPS, 1)),)


def _f_measure(hits: Real, predicted: Real, actual: Real, beta: Real) -> Real:
    total = beta * beta * actual + predicted
    return where(total == 0, 0, 1 - (1 + beta * beta) * hits / total)


def _ranking(low: Real, high: Real, positives: Real, negatives: Real, lowest: Real, highest: Real, _: Real) -> Real:
    pairs = positives * negatives
    return where(pairs == 0, 0, low * high / pairs * exp(lowest + highest))


# By name, and whether the predictions are logits. The softmax cross-entropy and the mixture have kernels of their own.
FORMULAS: dict[tuple[str, bool], ElementLoss | RowLoss] = {
    ("huber", False): ElementLoss(_huber),
    ("mse", False): ElementLoss(lambda a, y, _: (a - y) ** 2),
    ("mae", False): ElementLoss(lambda a, y, _: abs(a - y)),
    ("mape", False): ElementLoss(lambda a, y, _: 100 * abs((y - a) / y)),
    ("msle", False): ElementLoss(lambda a, y, _: (log1p(a) - log1p(y)) ** 2),
    ("xent", False): ElementLoss(_binary_cross_entropy),
    ("xent", True): ElementLoss(lambda z, y, _: weighted(y, softplus(-z)) + weighted(1 - y, softplus(z))),
    ("hinge", False): ElementLoss(lambda a, y, _: relu(1 - y * a)),
    ("squared_hinge", False): ElementLoss(lambda a, y, _: relu(1 - y * a) ** 2),
    ("poisson", False): ElementLoss(lambda a, y, _: a - weighted(y, log(a))),
    ("poisson", True): ElementLoss(lambda z, y, _: exp(z) - weighted(y, z)),
    ("wasserstein", False): ElementLoss(lambda a, y, _: y * a),
    ("mcxent", False): RowLoss(
        lambda a, y, weight: (weighted(weight, weighted(y, log(clip(a, 1e-10, 1)))),), lambda total, _: -total
    ),
    ("kl_divergence", False): RowLoss(_divergence, lambda total, _: total),
    ("kl_divergence", True): RowLoss(
        lambda z, y, _, top: (exp(z - top), y, weighted(y, log(y) - (z - top))),
        lambda norm, mass, total, top, _: total + mass * log(norm),
        lambda z, y: (z,),
    ),
    ("cosine_proximity", False): RowLoss(
        lambda a, y, _: (a * y, a * a, y * y),
        lambda dot, aa, yy, _: -dot / (sqrt(at_least(aa, _EPS**2)) * sqrt(at_least(yy, _EPS**2))),
    ),
    ("multilabel", False): RowLoss(
        lambda a, y, _, lowest, highest: (weighted(y, exp(-a - lowest)), weighted(1 - y, exp(a - highest)), y, 1 - y),
        _ranking,
        lambda a, y: (where(y == 0, -math.inf, -a), where(y == 1, -math.inf, a)),
    ),
    ("fmeasure", False): RowLoss(lambda a, y, _: (a * y, a, y), _f_measure),
}
