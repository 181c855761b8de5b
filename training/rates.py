"""The callbacks that set the learning rate."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from hotloop.kernels import checks
from hotloop.optim.schedules import Schedule

from .hooks import Callback, Logs
from .monitoring import Monitoring, Talking


def _rate_groups(callback: Callback) -> list[dict[str, Any]]:
    groups = callback.optimizer.param_groups
    if any(isinstance(group["lr"], Schedule) for group in groups):
        raise ValueError(f"{type(callback).__name__} needs an optimiser whose lr is a number, got one with a schedule")
    return groups


class LearningRateScheduler(Talking):
    """Before each epoch, which counts from 0, sets lr to `schedule(epoch, lr)` or `schedule(epoch)`, and logs it.

    That is the first group's rate. The other groups keep their ratios to it.
    """

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        super().__init__(verbose)
        if not callable(schedule):
            raise TypeError(f"schedule must be a function of the epoch, and perhaps the rate; got {schedule!r}")
        self.schedule = schedule
        self._ratios: list[float] = []
        self._set_for = -1  # the epoch, which may be begun again when a run is resumed

    def on_train_begin(self, logs: Logs) -> None:
        rates = [group["lr"] for group in _rate_groups(self)]
        self._ratios, self._set_for = [rate / rates[0] if rates[0] else 1.0 for rate in rates], -1

    def state_dict(self) -> dict[str, Any]:
        return {"ratios": self._ratios, "set_for": self._set_for}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ratios, self._set_for = state["ratios"], state["set_for"]

    def _rate(self, epoch: int, lr: float) -> Any:
        if isinstance(self.schedule, Schedule):
            return self.schedule.at(epoch)
        try:
            inspect.signature(self.schedule).bind(epoch, lr)
        except (TypeError, ValueError):
            return self.schedule(epoch)
        return self.schedule(epoch, lr)

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        if epoch == self._set_for:
            return
        groups = _rate_groups(self)
        rate = self._rate(epoch, groups[0]["lr"])
        if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
            raise ValueError(f"schedule must give a rate that is a number and not negative, got {rate!r}")
        for group, ratio in zip(groups, self._ratios, strict=False):
            group["lr"] = float(rate) * ratio
        self._set_for = epoch
        self._say(epoch, f"lr is {float(rate):.4g}")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        logs["lr"] = self.optimizer.param_groups[0]["lr"]


class ReduceLROnPlateau(Monitoring):
    """Multiplies each group's lr by `factor`, down to `min_lr`, after `patience` epochs without a new best.

    Then it rests for `cooldown` epochs, of which the last counts as waiting. It logs the rate that an epoch has used.
    """

    _kept = "best", "wait", "cooldown_counter"

    def __init__(
        self, monitor: str = "val_loss", factor: float = 0.1, patience: int = 10, verbose: int = 0, mode: str = "auto",
        min_delta: float = 1e-4, cooldown: int = 0, min_lr: float = 0,
    ) -> None:  # fmt: skip
        super().__init__(monitor, mode, min_delta, verbose)
        self.factor, self.min_lr = checks.number("factor", factor, 0, 1), checks.number("min_lr", min_lr, 0)
        self.patience, self.cooldown = checks.integer("patience", patience, 0), checks.integer("cooldown", cooldown, 0)
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Logs) -> None:
        _rate_groups(self)
        self.best, self.wait, self.cooldown_counter = self._sign * math.inf, 0, 0

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        groups = _rate_groups(self)
        logs["lr"] = groups[0]["lr"]
        if (value := self._value(logs)) is None:
            return
        if self.cooldown_counter:
            self.cooldown_counter, self.wait = self.cooldown_counter - 1, 0
        if self._beats(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience and (above := [group for group in groups if group["lr"] > self.min_lr]):
                for group in above:
                    group["lr"] = max(group["lr"] * self.factor, self.min_lr)
                self.cooldown_counter, self.wait = self.cooldown, 0
                self._say(epoch, f"lr is reduced to {groups[0]['lr']:.4g}")
