"""The functions that a formula is written with, besides arithmetic, `abs`, comparisons, `&`, `|` and `~`.

In a kernel they are vector instructions, accurate to a few ulp, that keep NaN and have a derivative. Given plain
numbers or NumPy arrays they compute with NumPy, so that a formula can be tried on its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from .formulas.tracing import Real, Value, operation, real, redefined, select, unless_zero

__all__ = [
    "abs", "clip", "cos", "erf", "exp", "expm1", "fma", "log", "log1p", "maximum", "minimum", "relu", "sigmoid", "sign",
    "sin", "softplus", "sqrt", "tanh", "where",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Any])
abs = abs


def _or_else(plain: Callable[..., Any]) -> Callable[[F], F]:
    """Decorates a traced function so that it calls `plain` instead if no argument is a traced `Value`."""

    def decorate(traced: F) -> F:
        @functools.wraps(traced)
        def function(*args: Real) -> Real:
            return traced(*args) if any(isinstance(arg, Value) for arg in args) else plain(*args)

        return cast(F, function)

    return decorate


@_or_else(lambda condition, a, b: np.asarray(np.where(condition, a, b))[()])
def where(condition: Real, a: Real, b: Real, /) -> Real:
    """`a` where the condition holds, and `b` elsewhere. A NaN in the other reaches neither value nor derivative."""
    return select(condition, a, b)


@_or_else(lambda a, b, c: a * b + c)
def fma(a: Real, b: Real, c: Real, /) -> Real:
    """`a * b + c`, in one instruction and one rounding where the CPU has it."""
    return operation("fma({0}, {1}, {2})", (a, b, c), lambda d, _: d * b, lambda d, _: d * a, lambda d, _: d)


def at_least(x: Real, bound: Real) -> Real:
    """`maximum` in one instruction, for a bound that is not NaN."""
    slopes = lambda d, _: select(x < bound, 0, _unless_nan(x, d)), lambda d, _: select(x < bound, d, 0)
    return operation("at_least({0}, {1})", (x, bound), *slopes)


def at_most(x: Real, bound: Real) -> Real:
    """`minimum` in one instruction, for a bound that is not NaN."""
    slopes = lambda d, _: select(x > bound, 0, _unless_nan(x, d)), lambda d, _: select(x > bound, d, 0)
    return operation("at_most({0}, {1})", (x, bound), *slopes)


def _unless_nan(x: Real, d: Real) -> Real:
    return select(x == x, d, x)


def _bounded(limit: Callable[[Real, Real], Real], a: Real, b: Real) -> Real:
    if not isinstance(a, Value):
        a, b = b, a
    return where(b != b, b, limit(a, b)) if isinstance(b, Value) or math.isnan(b) else limit(a, b)


@_or_else(np.maximum)
def maximum(a: Real, b: Real, /) -> Real:
    """The larger of `a` and `b`. At a tie the derivative is that of `a`, unless `a` is a constant."""
    return _bounded(at_least, a, b)


@_or_else(np.minimum)
def minimum(a: Real, b: Real, /) -> Real:
    """The smaller of `a` and `b`. At a tie the derivative is that of `a`, unless `a` is a constant."""
    return _bounded(at_most, a, b)


def clip(x: Real, low: Real, high: Real, /) -> Real:
    return minimum(maximum(x, low), high)


@_or_else(lambda x: np.maximum(x, 0))
def relu(x: Real, /) -> Real:
    """`maximum(x, 0)`, with a derivative of 0 at 0. A backward pass needs only its result."""
    return redefined(at_least(x, 0), (x, lambda d, y: select(y <= 0, 0, _unless_nan(y, d))))


@_or_else(np.sign)
def sign(x: Real, /) -> Real:
    return real(x).sign()


@_or_else(np.sqrt)
def sqrt(x: Real, /) -> Real:
    return real(x).sqrt()


@_or_else(np.exp)
def exp(x: Real, /) -> Real:
    return real(x).exp()


@_or_else(np.expm1)
def expm1(x: Real, /) -> Real:
    return operation("where({0} > 40.0, exp({0}), expm1({0}))", (x,), lambda d, _: d * exp(x))


@_or_else(np.log)
def log(x: Real, /) -> Real:
    return real(x).log()


@_or_else(np.log1p)
def log1p(x: Real, /) -> Real:
    code = "where(({0} > -1.0) & ({0} < inf), log1p({0}), log({0} + 1.0))"
    return operation(code, (x,), lambda d, _: d / (x + 1))


@_or_else(np.sin)
def sin(x: Real, /) -> Real:
    return operation("sin({0})", (x,), lambda d, _: d * cos(x))


@_or_else(np.cos)
def cos(x: Real, /) -> Real:
    return operation("cos({0})", (x,), lambda d, _: -d * sin(x))


@_or_else(np.tanh)
def tanh(x: Real, /) -> Real:
    return operation("tanh({0})", (x,), lambda d, y: d * fma(-y, y, 1))


@_or_else(lambda x: np.exp(-np.logaddexp(0, -x)))
def sigmoid(x: Real, /) -> Real:
    return operation("sigmoid({0})", (x,), lambda d, y: d * (y * (1 - y)))


@_or_else(lambda x: np.logaddexp(0, x))
def softplus(x: Real, /) -> Real:
    """`log(1 + exp(x))`, without overflow."""
    return operation("at_least({0}, 0.0) + log1p(exp(-abs({0})))", (x,), lambda d, _: d * sigmoid(x))


@_or_else(lambda x: np.vectorize(math.erf, [float])(x)[()])
def erf(x: Real, /) -> Real:
    """The error function, with an absolute error of a few epsilon."""
    code = f"normal_cdf({{0}} * {math.sqrt(2)!r}) * 2.0 - 1.0"
    return operation(code, (x,), lambda d, _: d * exp(-x * x) * (2 / math.sqrt(math.pi)))


def weighted(weight: Real, x: Real) -> Real:
    """`weight * x`, in which a zero weight hides an x that is NaN or infinite."""
    value = unless_zero(weight, weight * x)
    return redefined(value, (weight, lambda d, _: d * x), (x, lambda d, _: weighted(weight, d)))
