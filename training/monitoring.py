"""What the standard callbacks share. Under MPI all ranks run them on the same logs, and only rank 0 prints."""

import math
import warnings
from typing import Any

from hotloop.kernels import checks

from .hooks import Callback, Logs
from .progress import say


class Talking(Callback):
    def __init__(self, verbose: int) -> None:
        self.verbose = checks.integer("verbose", int(verbose) if isinstance(verbose, bool) else verbose, 0)

    def _say(self, epoch: int, text: str) -> None:
        if self.verbose and self.rank == 0:
            say(f"epoch {epoch + 1}: {text}")


class Monitoring(Talking):
    """`mode="auto"` takes more to be better if the monitored key has "acc" in it."""

    _kept: tuple[str, ...] = ("best",)  # the attributes that are its state

    def __init__(self, monitor: str, mode: str, min_delta: float, verbose: int) -> None:
        super().__init__(verbose)
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be a key of the logs, got {monitor!r}")
        self.monitor, self.mode = monitor, checks.choice("mode", mode, ("auto", "min", "max"))
        self.min_delta = abs(checks.number("min_delta", min_delta))
        self._sign = -1 if mode == "max" or (mode == "auto" and "acc" in monitor) else 1
        self.best = self._sign * math.inf

    def _value(self, logs: Logs) -> float | None:
        """An epoch in which validation was not due is passed over in silence."""
        if self.monitor in logs:
            return float(logs[self.monitor])
        if self.monitor not in self.params["metrics"] and self.rank == 0:
            warnings.warn(
                f"{type(self).__name__} monitors {self.monitor!r}, but the logs have only {[*logs]}", stacklevel=6
            )
        return None

    def _needs(self) -> dict[str, list[str]]:
        """The keys of the logs that each argument names."""
        return {"monitor": [self.monitor]}

    def _beats(self, value: float, other: float) -> bool:
        return self._sign * value < self._sign * other - self.min_delta

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("monitor", *self._kept)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            vars(self).update({name: state[name] for name in self._kept})
