"""Initial values: schemes by name, which follow from a parameter's fans, and distributions.

Any function `(rng, shape) -> array` will do as well.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from hotloop._options import CountFromZero, NotNegative, Number, Share
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, Shape

from .core.config import Described
from .core.trainable import Initialiser, ParamSpec

__all__ = ["NAMES", "Binomial", "Constant", "LogNormal", "Normal", "Orthogonal", "TruncatedNormal", "Uniform"]

_Generator = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Normal(Described):
    mean: Number = 0.0
    std: NotNegative = 1.0

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        return rng.normal(self.mean, self.std, shape)


class TruncatedNormal(Normal):
    """Values beyond two deviations are drawn again."""

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        values = rng.standard_normal(shape)
        while (far := abs(values) > 2).any():
            values[far] = rng.standard_normal(far.sum())
        return self.mean + self.std * values


class LogNormal(Normal):
    """The exponential of a normal number with this mean and deviation."""

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        return rng.lognormal(self.mean, self.std, shape)


@dataclasses.dataclass(frozen=True)
class Uniform(Described):
    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        checks.number("high", self.high, checks.number("low", self.low))

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        return rng.uniform(self.low, self.high, shape)


@dataclasses.dataclass(frozen=True)
class Binomial(Described):
    trials: Annotated[CountFromZero, functools.partial(checks.number, least=0, below=2**63)]
    probability: Share

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        return rng.binomial(self.trials, self.probability, shape)


@dataclasses.dataclass(frozen=True)
class Constant(Described):
    value: Number

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        return np.full(shape, self.value)


@dataclasses.dataclass(frozen=True)
class Orthogonal(Described):
    """Orthonormal rows or columns times `gain`, with all axes after the first taken as one (arXiv:1312.6120)."""

    gain: Number = 1.0

    def __call__(self, rng: _Generator, shape: Shape) -> Array:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= np.copysign(self.gain, np.diag(r))
        return (q if rows >= columns else q.T).reshape(shape)


def _identity(rng: _Generator, shape: Shape) -> Array:
    if len(shape) < 2 or shape[0] != shape[1] or not all(taps % 2 for taps in shape[2:]):
        raise ValueError(f"the initialiser 'identity' needs a square matrix, with an odd kernel; got shape {shape}")
    values: Any = np.zeros(shape)
    values[..., *(taps // 2 for taps in shape[2:])] = np.eye(shape[0])
    return values


def _normal(variance: float) -> Initialiser:
    return Normal(0, math.sqrt(variance))


def _uniform(variance: float) -> Initialiser:
    return Uniform(-math.sqrt(3 * variance), math.sqrt(3 * variance))


_SCHEMES: dict[str, Callable[[float, float], Initialiser]] = {  # of the fans in and out
    "xavier": lambda i, o: _normal(2 / (i + o)),
    "xavier_uniform": lambda i, o: _uniform(2 / (i + o)),
    "relu": lambda i, o: _normal(2 / i),
    "relu_uniform": lambda i, o: _uniform(2 / i),
    **dict.fromkeys(("normal", "lecun_normal", "xavier_fan_in"), lambda i, o: _normal(1 / i)),
    **dict.fromkeys(("lecun_uniform", "var_scaling_uniform_fan_in"), lambda i, o: _uniform(1 / i)),
    "var_scaling_uniform_fan_out": lambda i, o: _uniform(1 / o),
    "var_scaling_uniform_fan_avg": lambda i, o: _uniform(2 / (i + o)),
    "var_scaling_normal_fan_in": lambda i, o: TruncatedNormal(0, i**-0.5),
    "var_scaling_normal_fan_out": lambda i, o: TruncatedNormal(0, o**-0.5),
    "var_scaling_normal_fan_avg": lambda i, o: TruncatedNormal(0, ((i + o) / 2) ** -0.5),
    "uniform": lambda i, o: _uniform(1 / (3 * i)),
    "sigmoid_uniform": lambda i, o: _uniform(32 / (i + o)),
    "xavier_legacy": lambda i, o: lambda rng, shape: _normal(1 / sum(shape[:2] or (1,)))(rng, shape),
    "zero": lambda i, o: Constant(0),
    "ones": lambda i, o: Constant(1),
    "identity": lambda i, o: _identity,
    "orthogonal": lambda i, o: Orthogonal(),
}
NAMES = tuple(_SCHEMES)


def checked(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return checks.choice(name, value, NAMES)
    return value if callable(value) else checks.number(name, value)


def draw(init: Any, spec: ParamSpec, rng: _Generator) -> Array | float:
    if isinstance(init, str):
        shape = spec.shape or (1,)
        init = _SCHEMES[init](*spec.fans or (math.prod(shape[1:] or shape), shape[0] * math.prod(shape[2:])))
    if not callable(init):
        return init
    values = checks.plain("an initialiser's result", init(rng, spec.shape))
    if values.shape != spec.shape:
        raise ValueError(f"an initialiser must give the shape {spec.shape} that it is asked for, got {values.shape}")
    return values
