"""Noise for training: dropout of a layer's inputs, and noise on its weights. `rate` is the probability of dropping."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from hotloop import kernels
from hotloop._options import Flag, NotNegative, Rate, of_type
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.problems import Noise
from hotloop.kernels.core.views import computed
from hotloop.kernels.formulas.random import normal, two_noises
from hotloop.kernels.ops import mapping

from .autodiff.variable import constant
from .core import context
from .core.config import Described
from .core.shapes import feature_axis
from .core.trainable import Initialiser
from .initializers import Normal

__all__ = [
    "AlphaDropout", "DropConnect", "Dropout", "GaussianDropout", "GaussianNoise", "SpatialDropout", "WeightNoise",
]  # fmt: skip

Noisy: TypeAlias = tuple[Array, Callable[[Array], Any]]  # the result, and its vjp: from its gradient to the input's


def _first_row(x: Array) -> int:
    """The row of the whole batch at which x starts, so that a share of a batch gets the noise of the whole."""
    run = context.current()
    return run.first_row * len(x) // run.rows if run.rows else 0


def _draw_seed(rng: np.random.Generator) -> int:
    return rng.bit_generator.random_raw() >> 1


def new_seed(rng: np.random.Generator) -> Any:
    """A seed from the generator. In a plan, it is a run-time number that each run draws anew."""
    return computed(_draw_seed, rng)


def for_examples(x: Array, rng: np.random.Generator) -> Noise:
    return Noise(new_seed(rng), x.shape, 0, _first_row(x))


def _plus_normal(x: Array, mean: float, std: float, noise: Noise) -> Array:
    return mapping.evaluate(lambda x, mean, std, u, v: x + mean + std * normal(u, v), x, mean, std, *two_noises(noise))


def with_normal(x: Array, mean: float, std: float, rng: np.random.Generator) -> Array:
    """A batch plus normal numbers."""
    return _plus_normal(x, mean, std, for_examples(x, rng))


@dataclasses.dataclass(frozen=True)
class Dropout(Described):
    """Zeroes each value with probability `rate`, and divides the others by `1 - rate`."""

    rate: Rate = 0.5
    _kind: ClassVar[str] = "bernoulli"

    def _shared_axes(self, ndim: int) -> list[int]:
        return []

    def apply(self, x: Array, rng: np.random.Generator) -> Noisy:
        options: Any = {"seed": new_seed(rng), "kind": self._kind, "shared_axes": self._shared_axes(x.ndim)}
        options["first_row"] = _first_row(x)
        return kernels.dropout(x, self.rate, **options), lambda d: kernels.dropout_backward(d, self.rate, **options).dx


class SpatialDropout(Dropout):
    """One draw for each example and channel, or feature of a sequence."""

    def _shared_axes(self, ndim: int) -> list[int]:
        return [axis for axis in range(1, ndim) if axis != feature_axis(ndim)]


class GaussianDropout(Dropout):
    """Multiplies by a normal number of mean 1 and variance `rate / (1 - rate)`."""

    _kind = "gaussian"


class AlphaDropout(Dropout):
    """Keeps the mean and variance of SELU's outputs."""

    _kind = "alpha"


@dataclasses.dataclass(frozen=True)
class GaussianNoise(Described):
    """Adds a normal number of mean 0."""

    std: NotNegative

    def apply(self, x: Array, rng: np.random.Generator) -> Noisy:
        return with_normal(x, 0, self.std, rng), lambda d: d


@dataclasses.dataclass(frozen=True)
class DropConnect(Described):
    """Zeroes each weight with probability `rate`, and leaves the others as they are."""

    rate: Rate = 0.5

    def apply(self, w: Array, rng: np.random.Generator) -> Noisy:
        draws = Noise(new_seed(rng), w.shape)

        def dropped(v: Array) -> Array:
            return mapping.evaluate(lambda v, rate, u: kernels.math.where(u < rate, 0, v), v, self.rate, draws)

        return dropped(w), dropped


@dataclasses.dataclass(frozen=True)
class WeightNoise(Described):
    """Adds a sample of one of the `initializers` to each weight, or multiplies by it."""

    distribution: Annotated[Initialiser, of_type(Callable, "one such as initializers.Normal(0, 0.1)")]
    additive: Flag = True

    def apply(self, w: Array, rng: np.random.Generator) -> Noisy:
        if type(self.distribution) is Normal:
            base = w if self.additive else constant(0, w.shape, w)
            sample = _plus_normal(base, self.distribution.mean, self.distribution.std, Noise(new_seed(rng), w.shape))
            if self.additive:
                return sample, lambda d: d
        else:
            context.needs_values(rng)
            sample = devices.converted(self.distribution(rng, w.shape), w)

        def times(v: Array) -> Array:
            return mapping.evaluate(lambda a, b: a * b, v, sample)

        return (mapping.evaluate(lambda a, b: a + b, w, sample), lambda d: d) if self.additive else (times(w), times)


def input_noise(name: str, value: Any) -> Dropout | GaussianNoise | None:
    """The noise that an option stands for, or None if it does nothing. A number is the rate of plain dropout."""
    if value is not None and not isinstance(value, Dropout | GaussianNoise):
        value = Dropout(checks.number(name, value, 0, 1))
    return None if value is None or not (value.rate if isinstance(value, Dropout) else value.std) else value
