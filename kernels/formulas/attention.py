"""Attention's mathematics that both back ends share: a user's score function, traced and differentiated."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

from hotloop.kernels.core.problems import Score

from . import tracing
from .captures import remembered
from .tracing import Real

ScoreFunction: TypeAlias = Callable[..., Real]  # (s, i, j) or (s, i, j, head) -> the new score

# The backward pass takes a weight to be `exp(score - logsumexp)`. Beyond this magnitude, rounding may have taken the
# logarithm of the row's sum out of `logsumexp`, as in a row whose mask is the dtype's lowest value throughout. The
# backward pass then sums that row's weights again, and divides them by the sum.
COARSE_LOGSUMEXP = 1024.0


def takes_head(function: ScoreFunction) -> bool:
    """Whether a score function needs a fourth argument. A parameter that has a default keeps it."""
    try:
        inspect.signature(function).bind("s", "i", "j")
    except TypeError:
        return True
    return False


@remembered
def traced_score(function: ScoreFunction) -> Score:
    """The formulas of both passes for a user's score function. A changed constant is traced anew."""
    if not callable(function):
        raise TypeError(f"score must be a function of (s, i, j) or (s, i, j, head), got {type(function).__name__}")
    s, *positions = tracing.arguments(4)
    try:
        result = tracing.real(function(s, *positions[: 2 + takes_head(function)]))
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise TypeError(
            "score must be a function of (s, i, j) or (s, i, j, head), written with arithmetic, comparisons and "
            f"hotloop.kernels.math, but {getattr(function, '__name__', function)} failed: {error}"
        ) from error
    (slope,) = tracing.vjp([result], [tracing.real(1)], [s])
    return Score(tracing.source([result], {}), tracing.source([result, slope], {}))
