"""What the standard callbacks share. Under MPI all ranks run them on the same logs, and only rank 0 prints."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, cast

from hotloop._options import checks_of, of_type, one_of
from hotloop._pickling import PrivateAttributes, public_state, restore_public
from hotloop.kernels.core import checks
from hotloop.training.metrics import named_mode

from .base import Callback, Logs
from .progress import say, warn


class RunFacts(NamedTuple):
    """What the standard callbacks are told about a run of `fit` before it starts."""

    # For each key of a training pass's logs, whether "min" or "max" is better. It is None for a user's metric.
    modes: Mapping[str, str | None] = {}
    first_epoch: int = 0
    continues: bool = False  # whether it goes on with earlier training, whose best checkpoints then still count


def checked_verbosity(name: str, value: Any) -> int:
    return checks.integer(name, int(value) if isinstance(value, bool) else value, 0)


class BuiltIn(Callback):
    """A callback of this package. Its options are attributes, which are checked when set and read when needed."""

    verbose: int  # of those that print
    _run = RunFacts()
    _private_attributes: ClassVar[PrivateAttributes] = {"_run": None}
    __getstate__ = public_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(restore_public(self, state))

    def __setattr__(self, name: str, value: Any) -> None:
        for check in checks_of(cast(type, self.__class__)).get(name, ()):
            value = check(name, value)
        super().__setattr__(name, value)

    def _check_run(self) -> None:
        """Raise if the callback cannot serve this run of `fit`. This comes before any hook, and changes no file."""

    def _say(self, epoch: int, text: str) -> None:
        if self.verbose and self.rank == 0:
            say(f"epoch {epoch + 1}: {text}")


class Monitoring(BuiltIn):
    """A callback that tracks the best value of one key of the logs.

    `mode="auto"` knows whether less or more is better for the losses and the built-in metrics.
    """

    verbose: Annotated[int, checked_verbosity]
    monitor: Annotated[str, of_type(str, "a key of the logs")]
    mode: Annotated[str, one_of("auto", "min", "max")]
    min_delta: Annotated[float, lambda name, value: abs(checks.number(name, value))]
    _state_attributes: tuple[str, ...] = ("best",)

    def __init__(self, monitor: str, mode: str, min_delta: float, verbose: int) -> None:
        self.verbose, self.monitor, self.mode, self.min_delta = verbose, monitor, mode, min_delta
        self._reset()

    def __setattr__(self, name: str, value: Any) -> None:
        """Forget the best value so far when the key or the direction changes."""
        if name not in ("monitor", "mode") or "best" not in vars(self):
            return super().__setattr__(name, value)
        before = self.monitor, self._direction()
        super().__setattr__(name, value)
        if (self.monitor, self._direction()) != before:
            self._reset()

    def _reset(self) -> None:
        """Forget all epochs so far."""
        self.best = -math.inf if self._direction() == "max" else math.inf

    def _direction(self) -> str | None:
        """Whether "min" or "max" is better, or None if that is not known."""
        if self.mode != "auto":
            return self.mode
        for key in self.monitor, self.monitor.removeprefix("val_"):
            if key in self._run.modes:
                return self._run.modes[key]
        name = self.monitor.removeprefix("val_").removeprefix("weighted_")  # a callback may log one of our keys
        return "min" if name == "loss" else named_mode(name)

    def _checked_sign(self) -> int:
        """The factor, 1 or -1, after which a smaller value is a better one."""
        if (direction := self._direction()) is None:
            raise ValueError(
                f"{type(self).__name__}'s mode must be 'min' or 'max' to monitor {self.monitor!r}, got 'auto', which "
                "knows the direction of the losses and the built-in metrics only"
            )
        return -1 if direction == "max" else 1

    def _check_run(self) -> None:
        if self._logged_keys()["monitor"]:
            self._checked_sign()

    def on_train_begin(self, logs: Logs) -> None:
        self._reset()

    def _value(self, logs: Logs) -> float | None:
        """The monitored value, or None. Its absence is a warning, unless validation was just not due."""
        if self.monitor in logs:
            return float(logs[self.monitor])
        if self.monitor not in self.params["metrics"] and self.rank == 0:
            warn(f"{type(self).__name__} monitors {self.monitor!r}, but the logs have only {[*logs]}")
        return None

    def _logged_keys(self) -> dict[str, list[str]]:
        """The keys of the logs that the callback needs, by the argument that names them."""
        return {"monitor": [self.monitor]}

    def _beats(self, value: float, other: float) -> bool:
        """Whether `value` is better than `other` by `min_delta`. An infinite `other` stands for no value so far."""
        sign = self._checked_sign()
        return sign * value < (math.inf if math.isinf(other) else sign * other - self.min_delta)

    def _identity(self) -> dict[str, Any]:
        """The options that tell this callback's saved state from those of others of its class."""
        return {"monitor": self.monitor, "mode": self._direction()}

    def _recognises(self, state: Mapping[str, Any]) -> bool:
        """Whether a saved state is this callback's. Those of version 0.1 have only the monitor to tell by."""
        return all(state.get(name, value) == value for name, value in self._identity().items())

    def state_dict(self) -> dict[str, Any]:
        return self._identity() | {name: getattr(self, name) for name in self._state_attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._recognises(state):
            vars(self).update({name: state[name] for name in self._state_attributes})
