"""The callbacks that end training."""

import math
from typing import Any

import numpy as np

from hotloop.kernels import checks, devices

from .hooks import Callback, Logs
from .monitoring import Monitoring
from .progress import say


class EarlyStopping(Monitoring):
    """Stops after `patience` epochs in a row, and at least one, that beat neither the best so far nor a `baseline`.

    `restore_best_weights` puts the best epoch's parameters back when training ends, for whatever reason it does.
    """

    _kept = "best", "best_epoch", "wait", "best_weights", "stopped_epoch"

    def __init__(
        self, monitor: str = "val_loss", min_delta: float = 0, patience: int = 0, verbose: int = 0, mode: str = "auto",
        baseline: float | None = None, restore_best_weights: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(monitor, mode, min_delta, verbose)
        self.patience = checks.integer("patience", patience, 0)
        self.baseline = None if baseline is None else checks.number("baseline", baseline)
        self.restore_best_weights = checks.flag("restore_best_weights", restore_best_weights)
        self._reset()

    def _reset(self) -> None:
        self.best, self.wait, self.stopped_epoch = self._sign * math.inf, 0, 0
        self.best_epoch: int | None = None
        self.best_weights: Any = None

    def _weights(self) -> Any:
        return np.array(devices.to_host(self.model.params()))

    def on_train_begin(self, logs: Logs) -> None:
        self._reset()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.restore_best_weights and self.best_epoch is not None and self.best_weights is None:
            self.best_weights = self._weights()  # they were put back when the last run ended
        if self.stopped_epoch and self.wait >= max(self.patience, 1):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if (value := self._value(logs)) is None:
            return
        first, self.wait = self.best_epoch is None and self.wait == 0, self.wait + 1
        if self._beats(value, self.best):
            self.best, self.best_epoch = value, epoch
            self.best_weights = self._weights() if self.restore_best_weights else None
            if self.baseline is None or self._beats(value, self.baseline):
                self.wait = 0
        if self.wait >= max(self.patience, 1) and not first:
            self.stopped_epoch, self.model.stop_training = epoch, True
            self._say(epoch, "stopping early")

    def on_train_end(self, logs: Logs) -> None:
        if self.restore_best_weights and self.best_weights is not None and self.best_epoch is not None:
            params = self.model.params()
            params[...], self.best_weights = devices.moved(self.best_weights, params), None
            self._say(self.best_epoch, "these weights were the best, and have been restored")


class TerminateOnNaN(Callback):
    """Stops after a batch whose loss is NaN or infinite. That batch's update has been made."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
            if self.rank == 0:
                say(f"batch {batch}: the loss is {logs['loss']}, so training stops")
