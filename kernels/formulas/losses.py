"""What each loss computes. Its gradients are derived from these definitions.

`a` is a prediction and `y` its label. Each loss can have one option.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from hotloop.kernels.math import at_least, at_most, clip, exp, fma, log, log1p, relu, softplus, sqrt, weighted, where

from .rows import Number, OneHot, PerColumn, PerElement, PerRow, Results, Row
from .tracing import Real, derivative, redefined, unless_zero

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


def cross_entropy(
    backward: bool, row: Row, z: PerElement, y: PerElement, class_weight: PerColumn, upstream: PerRow
) -> Results:
    """The softmax cross-entropy of logits z; or its gradients for z and y times `upstream`, where 0 hides anything."""
    shifted, target = z - row.max(z), weighted(class_weight, y)
    mass, norm = row.sum(target), row.sum(term := exp(shifted))
    if not backward:
        return Results([], per_row=[mass * log(norm) - row.sum(weighted(target, shifted))])
    dz = unless_zero(upstream, fma(row.keep(term), upstream * mass / norm, -upstream * target))
    return Results([dz, weighted(class_weight * upstream, log(norm) - shifted)])


def class_cross_entropy(
    backward: bool, row: Row, z: PerElement, y: OneHot, class_weight: PerColumn, upstream: PerRow
) -> Results:
    """`cross_entropy` for a class number. The first sweep, which has time to spare, picks out that class's values."""
    top, mass = row.max(z), row.sum(where(y, class_weight, 0))
    norm = row.sum(term := exp(z - top))
    if not backward:
        return Results([], per_row=[mass * log(norm) - weighted(mass, row.sum(where(y, z, 0)) - top)])
    factor = upstream * mass
    return Results([unless_zero(upstream, row.keep(term) * (factor / norm) - where(y, factor, 0))])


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


# By name, and whether the predictions are logits. `cross_entropy` and the mixture's kernels serve the other two.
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
