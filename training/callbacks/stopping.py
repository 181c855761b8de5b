"""The callbacks that end training."""

import math
from typing import Annotated, Any

import numpy as np

from hotloop._options import CountFromZero, Flag, optional
from hotloop.kernels.core import checks, devices
from hotloop.optim import files

from .base import Logs
from .monitoring import BuiltIn, Monitoring
from .progress import say


class EarlyStopping(Monitoring):
    """Stops after `patience` epochs in a row, and at least one, that beat neither the best so far nor a `baseline`.

    `restore_best_weights` puts the best epoch's parameters back when training ends, for whatever reason it does.
    An epoch that leaves parameters which are not finite is never the best.
    """

    patience: CountFromZero
    baseline: Annotated[float | None, optional(checks.number)]
    restore_best_weights: Flag
    _state_attributes = "best", "best_epoch", "wait", "best_weights", "stopped_epoch"

    def __init__(
        self, monitor: str = "val_loss", min_delta: float = 0, patience: int = 0, verbose: int = 0, mode: str = "auto",
        baseline: float | None = None, restore_best_weights: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(monitor, mode, min_delta, verbose)
        self.patience, self.baseline, self.restore_best_weights = patience, baseline, restore_best_weights

    def _reset(self) -> None:
        super()._reset()
        self.wait = self.stopped_epoch = 0
        self.best_epoch: int | None = None
        self.best_weights: Any = None

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"restore_best_weights": self.restore_best_weights}

    def _weights(self) -> Any:
        return np.array(devices.to_host(self.model.params()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.restore_best_weights and self.best_epoch is not None and self.best_weights is None:
            self.best_weights = self._weights()  # version 0.1 dropped them once it had put them back
        if self.stopped_epoch and self.wait >= max(self.patience, 1):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if (value := self._value(logs)) is None:
            return
        first, self.wait = self.best_epoch is None and self.wait == 0, self.wait + 1
        if self._beats(value, self.best) and not files.divergence([self.model.params()]):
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
            params[...] = devices.moved(self.best_weights, params)
            self._say(self.best_epoch, "these weights were the best, and have been restored")


class TerminateOnNaN(BuiltIn):
    """Stops after a batch whose loss is NaN or infinite. That batch's update has been made."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
            if self.rank == 0:
                say(f"batch {batch}: the loss is {logs['loss']}, so training stops")
