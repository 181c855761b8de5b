"""What a `VariationalAutoencoder` takes its inputs to be drawn from. The activation acts on all of the outputs."""

import abc
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import exp, log, weighted, where

from . import tape
from .activations import Activation
from .autodiff.variable import Variable
from .core import screening
from .core.config import Described
from .objective import Objective

__all__ = ["Bernoulli", "Composite", "Exponential", "Gaussian", "LossFunctionWrapper"]

Domains = list[tuple[slice, screening.Domain]]  # some features, and the values that they may have
_HALF_LOG_TAU = math.log(math.tau) / 2


class Distribution(Described):
    def width(self, features: int) -> int:
        """The number of the decoder's outputs z for so many features."""
        return features

    def is_probability(self) -> set[bool]:
        """Whether its parts are probabilities: {True}, {False}, or both."""
        return {True}

    def _domains(self, features: int, dtype: DType) -> Domains:
        """The ranges of the features that it is defined for, where those are not all finite numbers."""
        return []

    @abc.abstractmethod
    def losses(self, z: Variable, x: Array) -> Variable:
        """`-log p(x)` for each example."""

    @abc.abstractmethod
    def generate(self, z: Variable, rng: np.random.Generator | None) -> Array:
        """A sample; or without `rng`, the mean."""


@dataclasses.dataclass(frozen=True)
class _Activated(Distribution):
    activation: Activation = "identity"


class Gaussian(_Activated):
    """The decoder gives the means, and then the logarithms of the variances."""

    def width(self, features: int) -> int:
        return 2 * features

    def _halves(self, z: Variable) -> tuple[Variable, Variable]:
        a = tape.activate(z, self.activation)
        return a[:, : z.shape[1] // 2], a[:, z.shape[1] // 2 :]

    def losses(self, z: Variable, x: Array) -> Variable:
        return tape.elementwise(
            lambda m, s, x: _HALF_LOG_TAU + (s + (x - m) ** 2 * exp(-s)) / 2, *self._halves(z), x
        ).sum(1)

    def generate(self, z: Variable, rng: np.random.Generator | None) -> Array:
        mean, spread = self._halves(z)
        return (mean if rng is None else mean + tape.exp(spread / 2) * rng.standard_normal(mean.shape)).value


def _bernoulli(p: Real, x: Real) -> Real:
    return -(weighted(x, where(p > 0, log(p), 0)) + weighted(1 - x, where(p < 1, log(1 - p), 0)))


@dataclasses.dataclass(frozen=True)
class Bernoulli(_Activated):
    """The decoder gives the probabilities of 1. With the sigmoid, the loss comes from the logits."""

    activation: Activation = "sigmoid"

    def _domains(self, features: int, dtype: DType) -> Domains:
        return [(slice(0, features), screening.PROBABILITIES)]

    def losses(self, z: Variable, x: Array) -> Variable:
        if self.activation == "sigmoid":
            return tape.loss("xent", z, x, from_logits=True, reduction="none").sum(1)
        return tape.elementwise(_bernoulli, tape.activate(z, self.activation), x).sum(1)

    def generate(self, z: Variable, rng: np.random.Generator | None) -> Array:
        p = tape.activate(z, self.activation)
        return (p if rng is None else p > rng.random(p.shape)).value


class Exponential(_Activated):
    """The decoder gives the logarithms of the rates."""

    def _domains(self, features: int, dtype: DType) -> Domains:
        return [(slice(0, features), screening.not_negative(dtype))]

    def losses(self, z: Variable, x: Array) -> Variable:
        return tape.elementwise(lambda g, x: exp(g) * x - g, tape.activate(z, self.activation), x).sum(1)

    def generate(self, z: Variable, rng: np.random.Generator | None) -> Array:
        mean = tape.exp(-tape.activate(z, self.activation))
        return (mean if rng is None else mean * rng.standard_exponential(mean.shape)).value


@dataclasses.dataclass(frozen=True)
class LossFunctionWrapper(Distribution):
    """Any loss of an output layer, in place of `-log p`."""

    loss: str = "mse"
    activation: Activation = "identity"
    loss_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objective(None)

    def _objective(self, columns: int | None) -> Objective:
        return Objective(self.loss, self.activation, self.loss_options, columns)

    def is_probability(self) -> set[bool]:
        return {False}

    def _domains(self, features: int, dtype: DType) -> Domains:
        domain = self._objective(features).value_domain(dtype)
        return [] if domain == screening.finite(dtype) else [(slice(0, features), domain)]

    def losses(self, z: Variable, x: Array) -> Variable:
        return self._objective(z.shape[1]).recorded(z, x)

    def generate(self, z: Variable, rng: np.random.Generator | None) -> Array:
        return self._objective(z.shape[1]).predictions(z.value)


@dataclasses.dataclass(frozen=True)
class Composite(Distribution):
    """Pairs of a number of features and their distribution, for one range of the features after another."""

    parts: Sequence[tuple[int, Distribution]]

    def __post_init__(self) -> None:
        super().__post_init__()
        parts: Any = self.parts if isinstance(self.parts, tuple | list) and self.parts else [None]
        for part in parts:
            if not (isinstance(part, tuple | list) and len(part) == 2 and isinstance(part[1], Distribution)):
                raise TypeError(f"parts must be pairs of a size and a distribution, got {self.parts!r}")
            checks.integer("the size of a part", part[0], 1)

    def width(self, features: int) -> int:
        if features != (total := sum(size for size, _ in self.parts)):
            raise ValueError(f"the sizes of the parts must add up to the {features} features, got {total}")
        return sum(part.width(size) for size, part in self.parts)

    def is_probability(self) -> set[bool]:
        return {kind for _, part in self.parts for kind in part.is_probability()}

    def _domains(self, features: int, dtype: DType) -> Domains:
        found, start = Domains(), 0
        for size, part in self.parts:
            found += [(slice(start + at.start, start + at.stop), domain) for at, domain in part._domains(size, dtype)]
            start += size
        return found

    def _split(self, z: Variable) -> Iterator[tuple[Distribution, Variable, slice]]:
        at = start = 0
        for size, part in self.parts:
            yield part, z[:, at : at + part.width(size)], slice(start, start + size)
            at, start = at + part.width(size), start + size

    def losses(self, z: Variable, x: Array) -> Variable:
        first, *rest = (part.losses(outputs, x[:, columns]) for part, outputs, columns in self._split(z))
        return sum(rest, first)

    def generate(self, z: Variable, rng: np.random.Generator | None) -> Array:
        return tape.concatenate([Variable(part.generate(outputs, rng)) for part, outputs, _ in self._split(z)], 1).value
