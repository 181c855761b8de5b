"""The activations of layers: the kernels' own, those that only Deeplearning4j has, and those with options."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np

from hotloop import kernels
from hotloop._options import Number, optional
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.kernels.formulas.activations import NAMED, checked_activation
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import clip, exp, expm1, minimum, relu, sigmoid, tanh, where
from hotloop.kernels.ops import mapping

from .core.config import Described
from .core.shapes import feature_axis
from .noise import Noisy, for_examples

__all__ = ["ELU", "NAMES", "LeakyReLU", "RReLU", "ReLU", "ThresholdedReLU"]

_Formula: TypeAlias = Callable[[Real], Real]


class _WithOptions(Described):
    @abc.abstractmethod
    def formula(self) -> _Formula: ...


@dataclasses.dataclass(frozen=True)
class ReLU(_WithOptions):
    """`x` above the threshold and `negative_slope * (x - threshold)` elsewhere, but at most `cap`."""

    cap: Annotated[float | None, optional(checks.number)] = None
    threshold: Number = 0.0
    negative_slope: Number = 0.0

    def formula(self) -> _Formula:
        cap, threshold, slope = self.cap, self.threshold, self.negative_slope

        def activation(x: Real) -> Real:
            y = where(x <= threshold, slope * (x - threshold) if slope else 0, x)
            return y if cap is None else minimum(y, cap)

        return activation


@dataclasses.dataclass(frozen=True)
class LeakyReLU(_WithOptions):
    negative_slope: Number = 0.01

    def formula(self) -> _Formula:
        return ReLU(negative_slope=self.negative_slope).formula()


@dataclasses.dataclass(frozen=True)
class ThresholdedReLU(_WithOptions):
    """`x` above the threshold, and 0 elsewhere."""

    threshold: Number = 1.0

    def formula(self) -> _Formula:
        return ReLU(threshold=self.threshold).formula()


@dataclasses.dataclass(frozen=True)
class ELU(_WithOptions):
    alpha: Number = 1.0

    def formula(self) -> _Formula:
        alpha = self.alpha
        return lambda x: where(x > 0, x, alpha * expm1(x))


@dataclasses.dataclass(frozen=True)
class RReLU(_WithOptions):
    """A leaky ReLU whose slope is drawn for each element in training, and is the middle of its range otherwise."""

    low: Number = 1 / 8
    high: Number = 1 / 3

    def formula(self) -> _Formula:
        return ReLU(negative_slope=(self.low + self.high) / 2).formula()


def _rational_tanh(x: Real) -> Real:
    y = clip(x, -1e6, 1e6) * (2 / 3)
    odd = y * (1 + abs(y) + 1.41645 * abs(y) ** 3)  # sign(y) times the rest of the divisor: smooth through 0
    return 1.7159 * odd / (1 + abs(odd))


def _random_leak(x: Real, low: Real, high: Real, u: Real) -> Real:
    return where(x > 0, x, x * (low + (high - low) * u))


_NAMED: dict[str, Any] = {
    "cube": lambda x: x**3,
    "exp": exp,
    "gelu_sigmoid": lambda x: x * sigmoid(1.702 * x),
    "hardsigmoid": lambda x: clip(0.2 * x + 0.5, 0, 1),
    "rationaltanh": _rational_tanh,
    "rectifiedtanh": lambda x: relu(tanh(x)),
    "rrelu": RReLU(),
    "thresholdedrelu": ThresholdedReLU(),
}
NAMES = (*kernels.ACTIVATIONS, *_NAMED, "softmax")


def check(name: str, activation: Any) -> None:
    if callable(activation):
        checked_activation(activation, name)
    elif not isinstance(activation, _WithOptions | None):
        checks.choice(name, activation, NAMES)


def check_formula(name: str, activation: Any) -> None:
    if not is_formula(activation):
        raise ValueError(f"{name} must be a fixed function of one value here, got {activation!r}")


Activation: TypeAlias = Annotated[ActivationLike | _WithOptions, check]
Formula: TypeAlias = Annotated[Activation, check_formula]


def _resolved(activation: Activation) -> Any:
    return _NAMED.get(activation, activation) if isinstance(activation, str) else activation


def for_kernels(activation: Activation) -> ActivationLike:
    """An element-wise activation as the kernels take it. A random one is as at inference."""
    activation = _resolved(activation)
    return activation.formula() if isinstance(activation, _WithOptions) else activation


def is_formula(activation: Activation) -> bool:
    """Whether an activation is the same function of one value at all times."""
    return activation != "softmax" and not isinstance(_resolved(activation), RReLU)


def is_cheap_to_fuse(activation: Activation) -> bool:
    """Whether the derivative follows from the output. If not, a fused kernel's backward pass repeats the forward."""
    known = NAMED.get(activation) if isinstance(activation, str) else None
    return activation in (None, "identity") or (known is not None and known.from_output)


def split(activation: Activation, training: bool, recomputes: bool = False) -> tuple[ActivationLike, Activation]:
    """What a layer's kernel is to apply itself, and what is to follow in a kernel of its own. One of them is None.

    `recomputes` says that the kernel's backward pass can compute the activation's input again at little cost.
    """
    if is_cheap_to_fuse(activation) or ((recomputes or not training) and is_formula(activation)):
        return for_kernels(activation), None
    return None, activation


def apply(activation: Activation, x: Array, rng: np.random.Generator | None = None) -> Noisy:
    """The activation of x, and its vjp. `rng` is given in training. Softmax runs over the features or channels."""
    activation = _resolved(activation)
    if activation in (None, "identity"):
        return x, lambda dy: dy
    if activation == "softmax":
        axis = feature_axis(x.ndim)
        y = kernels.softmax(x, axis=axis)
        return y, lambda dy: kernels.softmax_backward(dy, y, axis=axis).dx
    if rng is not None and isinstance(activation, RReLU):
        operands = x, activation.low, activation.high, for_examples(x, rng)
        y = mapping.evaluate(_random_leak, *operands)
        return y, lambda dy: mapping.gradients(_random_leak, dy, operands, [True])[0]
    function = for_kernels(activation)
    y = kernels.activate(x, function)
    return y, lambda dy: kernels.activate_backward(dy, x, function, y=y).dx
