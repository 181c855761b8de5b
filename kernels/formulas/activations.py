"""Activations: the named ones, written once for both back ends, and users' own formulas."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import ActivationLike

from . import tracing
from .captures import remembered

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772  # Klambauer et al., arXiv:1706.02515
_LEAK = 0.01
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715  # arXiv:1606.08415, doubled
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


class Definition(NamedTuple):
    """`y = value(x)` and `dx = gradient(v, dy)`, where v is y if `from_output`, and x otherwise."""

    value: Callable[[Any], Any]
    gradient: Callable[[Any, Any], Any]
    from_output: bool = True


def _piecewise(m: Any) -> dict[str, Definition]:
    at_least, at_most, expm1, where = m.at_least, m.at_most, m.expm1, m.where

    def clamp(low: float, high: float) -> Definition:
        return Definition(
            lambda x: at_most(at_least(x, low), high),
            lambda y, dy: where((y <= low) | (y >= high), 0.0, dy),
        )

    def exponential_linear(scale: float, alpha: float) -> Definition:
        return Definition(
            lambda x: where(x > 0.0, x * scale, expm1(at_most(x, 0.0)) * (scale * alpha)),
            lambda y, dy: dy * where(y > 0.0, scale, y + scale * alpha),
        )

    return {
        "relu": Definition(lambda x: at_least(x, 0.0), lambda y, dy: where(y <= 0.0, 0.0, dy)),
        "relu6": clamp(0.0, 6.0),
        "hardtanh": clamp(-1.0, 1.0),
        "leakyrelu": Definition(lambda x: where(x > 0.0, x, x * _LEAK), lambda y, dy: where(y > 0.0, dy, dy * _LEAK)),
        "elu": exponential_linear(1.0, 1.0),
        "selu": exponential_linear(SELU_SCALE, SELU_ALPHA),
    }


def _smooth(m: Any) -> dict[str, Definition]:
    at_least, at_most, fma, exp, expm1, log1p = m.at_least, m.at_most, m.fma, m.exp, m.expm1, m.log1p
    normal_cdf, sigmoid, tanh = m.normal_cdf, m.sigmoid, m.tanh
    # These two bring x in from where the gates are exactly 0 or 1, so that no infinity meets a zero.
    finite = m.inline(lambda x: at_most(at_least(x, -1000.0), 1000.0))
    gated = m.inline(lambda x, gate: at_least(x, -1000.0) * gate)
    softplus = m.inline(lambda x: at_least(x, 0.0) + log1p(exp(-abs(x))))
    tanh_gate = m.inline(lambda x: sigmoid(x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)))  # (1 + tanh(u)) / 2

    def softsign(x: Any) -> Any:
        x = at_most(at_least(x, -1e30), 1e30)
        return x / (abs(x) + 1.0)

    def swish_gradient(x: Any, dy: Any) -> Any:
        gate = sigmoid(x)
        return dy * gate * fma(finite(x), 1.0 - gate, 1.0)

    def mish_gradient(x: Any, dy: Any) -> Any:
        gate = tanh(softplus(x))
        return dy * fma(finite(x) * sigmoid(x), fma(-gate, gate, 1.0), gate)

    def gelu_gradient(x: Any, dy: Any) -> Any:
        return dy * fma(finite(x) * _NORMAL_PEAK, exp(-0.5 * x * x), normal_cdf(x))

    def gelu_tanh_gradient(x: Any, dy: Any) -> Any:
        x = finite(x)
        gate = tanh_gate(x)
        return dy * gate * fma(x * (1.0 - gate), fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR), 1.0)

    return {
        "sigmoid": Definition(lambda x: sigmoid(x), lambda y, dy: dy * y * (1.0 - y)),
        "tanh": Definition(lambda x: tanh(x), lambda y, dy: dy * fma(-y, y, 1.0)),
        "softplus": Definition(lambda x: softplus(x), lambda y, dy: dy * -expm1(-y)),
        "softsign": Definition(softsign, lambda y, dy: dy * (1.0 - abs(y)) * (1.0 - abs(y))),
        "swish": Definition(lambda x: gated(x, sigmoid(x)), swish_gradient, from_output=False),
        "mish": Definition(lambda x: gated(x, tanh(softplus(x))), mish_gradient, from_output=False),
        "gelu": Definition(lambda x: gated(x, normal_cdf(x)), gelu_gradient, from_output=False),
        "gelu_tanh": Definition(lambda x: gated(x, tanh_gate(x)), gelu_tanh_gradient, from_output=False),
    }


def defined(m: Any) -> dict[str, Definition]:
    """The named activations, built from a back end's functions, the attributes of `m`. `m.inline` marks a helper."""
    return _piecewise(m) | _smooth(m)


@dataclasses.dataclass(frozen=True, eq=False)
class Activation:
    """One of the named `Definition`s, or a user's formula `(x,) -> (value, derivative)` with its `source`."""

    name: str
    from_output: bool = False
    source: str = ""

    def plan_key(self) -> "Activation":
        return self


class _NoBackEnd:
    """A dummy back end, with which the definitions can be built so as to read their attributes."""

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        return lambda function: function


NAMED = {name: Activation(name, definition.from_output) for name, definition in defined(_NoBackEnd()).items()}
NAMES = ("identity", *NAMED)


def checked_activation(value: ActivationLike, name: str = "activation") -> Activation | None:
    """The named or given activation, or None for the identity. A change to what a function reads is noticed."""
    if not callable(value):
        return None if value is None else NAMED.get(checks.choice(name, value, NAMES))
    return _traced(name, value)


@remembered
def _traced(name: str, function: Callable[[Any], Any]) -> Activation:
    return _custom(tracing.trace(lambda x: (y := activated(name, function, x), tracing.derivative(y, x)), 1))


@functools.cache
def _custom(source: str) -> Activation:
    return Activation("custom", source=source)


def activated(name: str, function: Callable[[Any], Any], x: tracing.Value) -> tracing.Value:
    """A user's activation, applied within a formula."""
    try:
        return tracing.real(function(x))
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"{name} must be a function of one value, written with arithmetic, comparisons and "
            f"hotloop.kernels.math, but {getattr(function, '__name__', function)} failed: {error}"
        ) from error
