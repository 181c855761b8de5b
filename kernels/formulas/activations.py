"""Activations: the named ones, written once for both back ends, and users' own formulas."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import ActivationLike
from hotloop.kernels.math import at_least, at_most, exp, fma, sigmoid, tanh, where

from . import tracing
from .captures import remembered
from .tracing import Real

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772  # Klambauer et al., arXiv:1706.02515
_LEAK = 0.01
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715  # arXiv:1606.08415, doubled
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@dataclasses.dataclass(frozen=True, eq=False)
class Activation:
    """Two formulas: `y = value(x)`, and `dx = gradient(v, dy)`, where v is y if `from_output`, and x otherwise."""

    value: Callable[[Real], Real]
    gradient: Callable[[Real, Real], Real]
    from_output: bool = True

    def plan_key(self) -> "Activation":
        return self

    def vjp(self, x: Real, dy: Real) -> Real:
        """The gradient, from the input."""
        return self.gradient(self.value(x) if self.from_output else x, dy)

    def differentiable(self, x: Real) -> Real:
        """`value(x)` within a formula that is to be differentiated, with `gradient` as its derivative."""
        return tracing.redefined(self.value(x), (x, lambda d, y: self.gradient(y if self.from_output else x, d)))

    @functools.cached_property
    def source(self) -> str:
        return tracing.trace(lambda x: [self.value(x)], 1)

    @functools.cached_property
    def gradient_sources(self) -> list[str]:
        """The sources of `vjp` and of `gradient`."""
        return [tracing.source([formula(*tracing.arguments(2))], {}) for formula in (self.vjp, self.gradient)]


def _built_in(name: str) -> Callable[[Real], Real]:
    """A back end's own function, without the handling of large arguments that `kernels.math` adds."""
    return lambda x: tracing.operation(name + "({0})", [x])


_expm1, _gaussian, _log1p, _normal_cdf = map(_built_in, ("expm1", "gaussian", "log1p", "normal_cdf"))


def _within(x: Real, bound: float = 1000.0) -> Real:
    """x, brought in from where the gates are exactly 0 or 1, so that no infinity meets a zero."""
    return at_most(at_least(x, -bound), bound)


def _clamp(low: float, high: float) -> Activation:
    return Activation(lambda x: at_most(at_least(x, low), high), lambda y, dy: where((y <= low) | (y >= high), 0, dy))


def _exponential_linear(scale: float, alpha: float) -> Activation:
    return Activation(
        lambda x: where(x > 0, x * scale, _expm1(at_most(x, 0)) * (scale * alpha)),
        lambda y, dy: dy * where(y > 0, scale, y + scale * alpha),
    )


def _gated(gate: Callable[[Real], Real], gradient: Callable[[Real, Real], Real]) -> Activation:
    """The activation `x * gate(x)`."""
    return Activation(lambda x: at_least(x, -1000) * gate(x), gradient, from_output=False)


def _softplus(x: Real) -> Real:
    return at_least(x, 0) + _log1p(exp(-abs(x)))


def _mish_gradient(x: Real, dy: Real) -> Real:
    gate = tanh(_softplus(x))
    return dy * fma(_within(x) * sigmoid(x), fma(-gate, gate, 1), gate)


def _tanh_gate(x: Real) -> Real:
    return sigmoid(x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR))  # (1 + tanh(u)) / 2


def _gelu_tanh_gradient(x: Real, dy: Real) -> Real:
    gate = _tanh_gate(x := _within(x))
    return dy * gate * fma(x * (1 - gate), fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR), 1)


NAMED = {
    "relu": Activation(lambda x: at_least(x, 0), lambda y, dy: where(y <= 0, 0, dy)),
    "relu6": _clamp(0, 6),
    "hardtanh": _clamp(-1, 1),
    "leakyrelu": Activation(lambda x: where(x > 0, x, x * _LEAK), lambda y, dy: where(y > 0, dy, dy * _LEAK)),
    "elu": _exponential_linear(1, 1),
    "selu": _exponential_linear(SELU_SCALE, SELU_ALPHA),
    "sigmoid": Activation(sigmoid, lambda y, dy: dy * y * (1 - y)),
    "tanh": Activation(tanh, lambda y, dy: dy * fma(-y, y, 1)),
    "softplus": Activation(_softplus, lambda y, dy: dy * -_expm1(-y)),
    "softsign": Activation(
        lambda x: _within(x, 1e30) / (abs(_within(x, 1e30)) + 1), lambda y, dy: dy * (1 - abs(y)) * (1 - abs(y))
    ),
    "swish": _gated(sigmoid, lambda x, dy: dy * sigmoid(x) * fma(_within(x), 1 - sigmoid(x), 1)),
    "mish": _gated(lambda x: tanh(_softplus(x)), _mish_gradient),
    "gelu": _gated(_normal_cdf, lambda x, dy: dy * fma(_within(x) * _NORMAL_PEAK, _gaussian(x), _normal_cdf(x))),
    "gelu_tanh": _gated(_tanh_gate, _gelu_tanh_gradient),
}
NAMES = ("identity", *NAMED)
_CUSTOM: dict[str, Activation] = {}  # users' activations, by their source


def checked_activation(value: ActivationLike | Activation, name: str = "activation") -> Activation | None:
    """The named or given activation, or None for the identity. A change to what a function reads is noticed."""
    if isinstance(value, Activation):
        return value
    if not callable(value):
        return None if value is None else NAMED.get(checks.choice(name, value, NAMES))
    return _traced(name, value)


@remembered
def _traced(name: str, function: Callable[[Any], Any]) -> Activation:
    """A copy of a user's function as it is now."""
    (x,) = tracing.arguments(1)
    slope = tracing.derivative(y := activated(name, function, x), x)
    copy = Activation(
        lambda z: tracing.substituted(y, {x.serial: z}),
        lambda z, dy: tracing.substituted(slope, {x.serial: z}) * dy,
        from_output=False,
    )
    return _CUSTOM.setdefault(tracing.source([y, slope], {}), copy)


def activated(name: str, function: Callable[[Any], Any], x: tracing.Value) -> tracing.Value:
    """A user's activation, applied within a formula."""
    try:
        return tracing.real(function(x))
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"{name} must be a function of one value, written with arithmetic, comparisons and "
            f"hotloop.kernels.math, but {getattr(function, '__name__', function)} failed: {error}"
        ) from error
