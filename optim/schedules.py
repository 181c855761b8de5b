"""Learning rates that change with time. Give one to an optimiser as `lr`.

A schedule is a function of i, the number of steps taken so far; or, with `per="epoch"`, of the epochs finished.
"""

import abc
import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Annotated, Any

from hotloop._options import Count, CountFromZero, NotNegative, Number, check_type, checked_options, one_of
from hotloop.kernels.core import checks

__all__ = ["Cycle", "Exponential", "Fixed", "Inverse", "Map", "Poly", "Ramp", "Schedule", "Sigmoid", "Step"]

_CLASSES: dict[str, type["Schedule"]] = {}


def _name_of(cls: type) -> str:
    return cls.__name__ if cls.__module__ == __name__ else f"{cls.__module__}.{cls.__name__}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(abc.ABC):
    """For a schedule of your own, write a frozen dataclass of numbers that derives from this one and defines `at`."""

    per: Annotated[str, one_of("iteration", "epoch")] = "iteration"

    def __init_subclass__(cls) -> None:
        _CLASSES[_name_of(cls)] = cls

    def __post_init__(self) -> None:
        vars(self).update(checked_options(self))

    @abc.abstractmethod
    def at(self, i: int) -> float:
        """The rate at time i, counted from 0."""

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        time = self._time(iteration, epoch)
        try:
            return self.at(time)
        except OverflowError:
            raise ValueError(f"{self} must give a finite rate, but overflows at {self.per} {time}") from None

    def _time(self, iteration: int, epoch: int) -> int:
        time = epoch if self.per == "epoch" else iteration
        checks.number(self.per, time, 0)
        return time

    @property
    def config(self) -> dict[str, Any]:
        """The class's name, under "class", and the constructor's arguments, as plain data."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if set(inspect.signature(type(self)).parameters) != set(options):
            raise TypeError(f"{type(self).__name__} must be a dataclass to be saved, but has a constructor of its own")
        return {"class": _name_of(type(self))} | {
            k: v.config if isinstance(v, Schedule) else v for k, v in options.items()
        }


def from_config(config: Any, custom: Mapping[str, Any] | None = None) -> Schedule:
    """A user's class is looked for in `custom`, by its bare name, and then among those that have been defined."""
    check_type("a schedule's config", config, dict, "a dict")
    module, _, name = str(config.get("class")).rpartition(".")
    kind = custom.get(name) if custom and module else None
    kind = kind or _CLASSES[checks.choice("a schedule's class", config.get("class"), list(_CLASSES))]
    options = {key: value for key, value in config.items() if key != "class"}
    options |= {key: from_config(v, custom) for key, v in options.items() if isinstance(v, dict) and "class" in v}
    return kind(**options)


@dataclasses.dataclass(frozen=True)
class Fixed(Schedule):
    value: NotNegative

    def at(self, i: int) -> float:
        return self.value


@dataclasses.dataclass(frozen=True)
class Exponential(Schedule):
    """`value * gamma**i`."""

    value: NotNegative
    gamma: NotNegative

    def at(self, i: int) -> float:
        return self.value * self.gamma**i


@dataclasses.dataclass(frozen=True)
class Inverse(Schedule):
    """`value / (1 + gamma * i)**power`."""

    value: NotNegative
    gamma: NotNegative
    power: NotNegative = 1.0

    def at(self, i: int) -> float:
        return self.value * (1 + self.gamma * i) ** -self.power


@dataclasses.dataclass(frozen=True)
class Step(Schedule):
    """`value * gamma**(i // step)`."""

    value: NotNegative
    gamma: NotNegative
    step: Count

    def at(self, i: int) -> float:
        return self.value * self.gamma ** (i // self.step)


@dataclasses.dataclass(frozen=True)
class Sigmoid(Schedule):
    """`value / (1 + exp(-gamma * (i - step)))`, which falls for a negative gamma."""

    value: NotNegative
    gamma: Number
    step: NotNegative

    def at(self, i: int) -> float:
        return self.value / (1 + math.exp(min(-self.gamma * (i - self.step), 700)))


@dataclasses.dataclass(frozen=True)
class Poly(Schedule):
    """`value * (1 - i / steps)**power`, and 0 from `steps` on."""

    value: NotNegative
    power: NotNegative
    steps: Count

    def at(self, i: int) -> float:
        return self.value * (1 - i / self.steps) ** self.power if i < self.steps else 0.0


@dataclasses.dataclass(frozen=True)
class Map(Schedule):
    """Each rate from its time until the next: `{0: 0.1, 1000: 0.01}`, or such pairs."""

    values: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = self.values.items() if isinstance(self.values, Mapping) else self.values
        if not isinstance(self.values, Mapping | list | tuple) or not all(
            isinstance(p, list | tuple) and len(p) == 2 for p in pairs
        ):
            raise TypeError(f"values must map times to rates, got {self.values!r}")
        rates = {checks.integer("a time in values", i, 0): checks.number("a rate in values", v, 0) for i, v in pairs}
        if 0 not in rates:
            raise ValueError(f"values must have a rate for time 0, got only {sorted(rates)}")
        vars(self)["values"] = tuple(sorted(rates.items()))

    def at(self, i: int) -> float:
        return next(rate for start, rate in reversed(self.values) if start <= i)


@dataclasses.dataclass(frozen=True)
class Cycle(Schedule):
    """In each `length` steps, straight up from `value` to `peak` and down again. In the last `annealing` of them, it
    goes on down by a factor of `gamma` at each step (Smith, arXiv:1803.09820)."""

    value: NotNegative
    peak: NotNegative
    length: Count
    annealing: CountFromZero = 0
    gamma: NotNegative = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.annealing >= self.length:
            raise ValueError(f"annealing must be less than the length of {self.length}, got {self.annealing}")

    def at(self, i: int) -> float:
        place, tent = i % self.length, self.length - self.annealing
        if place >= tent:
            return self.value * self.gamma ** (place - tent)
        return self.peak - (self.peak - self.value) * abs(2 * place / tent - 1)


@dataclasses.dataclass(frozen=True)
class Ramp(Schedule):
    """A warm-up: another schedule or a number, times `min((i + 1) / steps, 1)`. The other keeps its own `per`."""

    base: Any
    steps: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.base, Schedule):
            vars(self)["base"] = Fixed(checks.number("base", self.base, 0))

    def at(self, i: int) -> float:
        return self(i, i)

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self.base(iteration, epoch) * min((self._time(iteration, epoch) + 1) / self.steps, 1)
