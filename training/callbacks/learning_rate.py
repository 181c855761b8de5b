"""The callbacks that set the learning rate."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from hotloop._options import CountFromZero, NotNegative, Rate, of_type
from hotloop._pickling import PrivateAttributes
from hotloop.optim.schedules import Schedule

from .base import Callback, Logs
from .monitoring import BuiltIn, Monitoring, checked_verbosity


def _rate_groups(callback: Callback) -> list[dict[str, Any]]:
    """The optimiser's groups, whose rates must be numbers for a callback to change them."""
    groups = callback.optimizer.param_groups
    if any(isinstance(group["lr"], Schedule) for group in groups):
        raise ValueError(f"{type(callback).__name__} needs an optimiser whose lr is a number, got one with a schedule")
    return groups


class LearningRateScheduler(BuiltIn):
    """Before each epoch, which counts from 0, sets lr to `schedule(epoch, lr)` or `schedule(epoch)`, and logs it.

    That is the first group's rate. The other groups keep their ratios to it. A group that is added, or whose rate is
    changed while the first group's stays, gets its ratio from that.
    """

    verbose: Annotated[int, checked_verbosity]
    schedule: Annotated[Callable[..., float], of_type(Callable, "a function of the epoch, and perhaps the rate")]
    _rates: Sequence[float] = ()  # the rates that it has last given to the groups
    _private_attributes: ClassVar[PrivateAttributes] = {"_ratios": "ratios", "_rates": "rates", "_set_for": "set_for"}

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        self.verbose, self.schedule = verbose, schedule
        self._ratios: list[float] = []
        self._set_for = -1  # the epoch that those rates are for, which a resumed run may begin again

    def _check_run(self) -> None:
        _rate_groups(self)

    def on_train_begin(self, logs: Logs) -> None:
        self._ratios, self._rates, self._set_for = [], (), -1
        self._update_ratios([group["lr"] for group in _rate_groups(self)])

    def _update_ratios(self, rates: list[float]) -> None:
        ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        first_stayed = bool(self._rates) and rates[0] == self._rates[0] != 0
        for index, ratio in enumerate(self._ratios[: len(rates)]):
            if not (first_stayed and rates[index] != self._rates[index]):
                ratios[index] = ratio
        self._ratios = ratios

    def state_dict(self) -> dict[str, Any]:
        return {"ratios": self._ratios, "rates": self._rates, "set_for": self._set_for}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ratios, self._rates, self._set_for = state["ratios"], state.get("rates", ()), state["set_for"]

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
        self._update_ratios([group["lr"] for group in groups])
        self._rates, self._set_for = [float(rate) * ratio for ratio in self._ratios], epoch
        for group, scaled in zip(groups, self._rates, strict=True):
            group["lr"] = scaled
        self._say(epoch, f"lr is {float(rate):.4g}")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        logs["lr"] = self.optimizer.param_groups[0]["lr"]


class ReduceLROnPlateau(Monitoring):
    """Multiplies each group's lr by `factor`, down to `min_lr`, after `patience` epochs without a new best.

    Then it rests for `cooldown` epochs, of which the last counts as waiting. It logs the rate that an epoch has used.
    """

    factor: Rate
    min_lr: NotNegative
    patience: CountFromZero
    cooldown: CountFromZero
    _state_attributes = "best", "wait", "cooldown_counter"

    def __init__(
        self, monitor: str = "val_loss", factor: float = 0.1, patience: int = 10, verbose: int = 0, mode: str = "auto",
        min_delta: float = 1e-4, cooldown: int = 0, min_lr: float = 0,
    ) -> None:  # fmt: skip
        super().__init__(monitor, mode, min_delta, verbose)
        self.factor, self.min_lr, self.patience, self.cooldown = factor, min_lr, patience, cooldown

    def _reset(self) -> None:
        super()._reset()
        self.wait = self.cooldown_counter = 0

    def _check_run(self) -> None:
        _rate_groups(self)
        super()._check_run()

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
