"""Constraints, which are applied to a parameter after each update.

Norms are Euclidean and run over `axes`: by default over the weights that go into one output unit.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence

from hotloop._options import NotNegative, Share
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import clip, relu, sqrt, where
from hotloop.kernels.ops import mapping, sums

from .core.config import Described
from .core.trainable import ParamSpec

__all__ = ["Constraint", "MaxNorm", "MinMaxNorm", "NonNegative", "UnitNorm"]


class Constraint(Described):
    """The base of constraints. For one of your own, derive a dataclass from it and define `apply`."""

    def check(self, spec: ParamSpec) -> None:
        """Raise if it cannot be applied to such a parameter."""

    @abc.abstractmethod
    def apply(self, w: Array, spec: ParamSpec) -> None:
        """Change `w` in place."""


@dataclasses.dataclass(frozen=True)
class NonNegative(Constraint):
    def apply(self, w: Array, spec: ParamSpec) -> None:
        mapping.evaluate(relu, w, out=w)


def _factor(squares: Real, low: Real, high: Real, rate: Real) -> Real:
    norm = sqrt(squares)
    return where(norm == 0, 1, 1 + rate * (clip(norm, low, high) / norm - 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Norm(Constraint):
    axes: int | Sequence[int] | None = None

    @abc.abstractmethod
    def _bounds(self) -> tuple[float, float, float]:
        """The least and the most norm, and the share of the way there that one update goes."""

    def _axes(self, spec: ParamSpec) -> Sequence[int]:
        rank = len(spec.shape)
        if self.axes is None:
            return [axis for axis in range(rank) if axis != spec.units or rank == 1]
        return checks.axes("a constraint's axes", self.axes, rank)

    def check(self, spec: ParamSpec) -> None:
        self._axes(spec)

    def apply(self, w: Array, spec: ParamSpec) -> None:
        axes = self._axes(spec)
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(w.shape))
        squares = sums.reduce_to(mapping.evaluate(lambda w: w * w, w), kept)
        mapping.evaluate(lambda a, b: a * b, w, mapping.evaluate(_factor, squares, *self._bounds()), out=w)


@dataclasses.dataclass(frozen=True)
class MaxNorm(_Norm):
    limit: NotNegative

    def _bounds(self) -> tuple[float, float, float]:
        return 0, self.limit, 1


@dataclasses.dataclass(frozen=True)
class MinMaxNorm(_Norm):
    """Keeps norms in a range. With a `rate` below 1, each update takes a norm only that share of the way there."""

    low: NotNegative
    high: float = math.inf
    rate: Share = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.low <= checks.scalar("high", self.high):
            raise ValueError(f"high must be at least low={self.low}, got {self.high}")

    def _bounds(self) -> tuple[float, float, float]:
        return self.low, self.high, self.rate


@dataclasses.dataclass(frozen=True)
class UnitNorm(_Norm):
    def _bounds(self) -> tuple[float, float, float]:
        return 1, 1, 1
