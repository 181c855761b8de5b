"""The standard callbacks. Under MPI all ranks run them on the same logs, and only rank 0 prints and writes."""

import csv
import inspect
import math
import numbers
import os
import string
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.kernels import checks, devices
from hotloop.optim.schedules import Schedule

from .history import History
from .hooks import Callback, Logs
from .progress import say
from .saving import contents, save


class _Talking(Callback):
    def __init__(self, verbose: int) -> None:
        self.verbose = checks.integer("verbose", int(verbose) if isinstance(verbose, bool) else verbose, 0)

    def _say(self, epoch: int, text: str) -> None:
        if self.verbose and self.rank == 0:
            say(f"epoch {epoch + 1}: {text}")


class _Monitoring(_Talking):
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


class EarlyStopping(_Monitoring):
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

    def on_train_begin(self, logs: Logs) -> None:
        self._reset()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.restore_best_weights and self.best_epoch is not None and self.best_weights is None:
            self.best_weights = np.array(
                devices.to_host(self.model.params())
            )  # they were put back when the last run ended
        if self.stopped_epoch and self.wait >= max(self.patience, 1):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if (value := self._value(logs)) is None:
            return
        first, self.wait = self.best_epoch is None and self.wait == 0, self.wait + 1
        if self._beats(value, self.best):
            self.best, self.best_epoch = value, epoch
            self.best_weights = np.array(devices.to_host(self.model.params())) if self.restore_best_weights else None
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


def _checked_path(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {path!r}")
    return os.fspath(path)


def _check_writable(name: str, path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"{name} must name a file that can be written, got {path}")


class ModelCheckpoint(_Monitoring):
    """Calls `hotloop.save` after each epoch, or after every `save_freq` batches, counted across epochs.

    `filepath` is formatted with `epoch` and `batch`, both from 1, and the logs. `save_weights_only` leaves out the
    optimiser. With `save_best_only`, the best value lasts from one `fit` to the next.
    """

    _kept = "best", "_batches"

    def __init__(
        self, filepath: str | os.PathLike[str], monitor: str = "val_loss", verbose: int = 0,
        save_best_only: bool = False, save_weights_only: bool = False, mode: str = "auto",
        save_freq: int | str = "epoch",
    ) -> None:  # fmt: skip
        super().__init__(monitor, mode, 0, verbose)
        self.filepath = _checked_path("filepath", filepath)
        self.save_best_only = checks.flag("save_best_only", save_best_only)
        self.save_weights_only = checks.flag("save_weights_only", save_weights_only)
        by_epoch = isinstance(save_freq, str)
        self.save_freq = (
            checks.choice("save_freq", save_freq, ["epoch"]) if by_epoch else checks.integer("save_freq", save_freq, 1)
        )
        fields = (field for _, field, _, _ in string.Formatter().parse(self.filepath) if field is not None)
        self._fields = set(fields) - {"epoch", "batch"}
        self._batches = self._epoch = self._batch = 0
        try:
            self.filepath.format_map(dict.fromkeys(self._fields, 0.0) | {"epoch": 1, "batch": 1, "size": 1})
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise ValueError(
                f"filepath must be a format for the logs' numbers, got {self.filepath!r}: {error}"
            ) from None

    def _needs(self) -> dict[str, list[str]]:
        return {"filepath": sorted(self._fields), "monitor": [self.monitor] * self.save_best_only}

    def on_train_begin(self, logs: Logs) -> None:
        """Refuses now what would fail when the first file is due. Another callback may add keys, but no "val_" ones."""
        known = [key for key in self.params["metrics"] if self.save_freq == "epoch" or not key.startswith("val_")]
        for name, keys in self._needs().items():
            if odd := [key for key in keys if key not in known and (key.startswith("val_") or not key.isidentifier())]:
                raise ValueError(f"{name} must use keys that are logged when it saves, such as {known}; got {odd[0]!r}")
        if self.rank == 0:
            _check_writable("filepath", Path(self.filepath))
            contents(self.model, None if self.save_weights_only else self.optimizer)

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        self._batch, self._batches = batch + 1, self._batches + 1
        if self.save_freq != "epoch" and self._batches >= int(self.save_freq):
            self._batches = 0
            self._save(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.save_freq == "epoch":
            self._batches = 0
            self._save(logs)

    def _save(self, logs: Logs) -> None:
        if absent := sorted(self._fields - set(logs)):
            if set(absent) <= set(self.params["metrics"]):
                return  # validation was not due
            raise KeyError(f"filepath must use keys of the logs, which are {[*logs]}; got {absent[0]!r}")
        if self.save_best_only:
            if (value := self._value(logs)) is None or not self._beats(value, self.best):
                return
            self.best = value
        if self.rank == 0:
            path = Path(self.filepath.format_map(logs | {"epoch": self._epoch + 1, "batch": self._batch}))
            path.parent.mkdir(parents=True, exist_ok=True)
            save(path, self.model, None if self.save_weights_only else self.optimizer)
            self._say(self._epoch, f"saved {path}")


class CSVLogger(Callback):
    """Writes a row after each epoch: its number from 0, and the logs by sorted key. An absent value is "NA".

    A key that first comes in a later epoch gets a new column, and with `append` so does one that the file lacks.
    """

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"separator must be one character, got {separator!r}")
        self.filename, self.separator = _checked_path("filename", filename), separator
        self.append = checks.flag("append", append)
        self._columns: list[str] = []
        self._earlier, self._written = b"", 0  # what the file held, and this run's rows

    def state_dict(self) -> dict[str, Any]:
        return {"written": self._written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run that is resumed keeps its rows so far."""
        self._written = state["written"]
        if self.rank == 0 and self._earlier.startswith(b"epoch"):
            Path(self.filename).write_bytes(self._earlier)
            self._write("w", self._rows()[: self._written])

    def _rows(self) -> list[dict[str, Any]]:
        with open(self.filename, newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, delimiter=self.separator)
            self._columns = list(reader.fieldnames or ())
            return list(reader)

    def _write(self, mode: str, rows: list[dict[str, Any]]) -> None:
        with open(self.filename, mode, newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, "NA", delimiter=self.separator)
            if mode == "w":
                writer.writeheader()
            writer.writerows(rows)

    def on_train_begin(self, logs: Logs) -> None:
        if self.rank == 0:
            _check_writable("filename", path := Path(self.filename))
            path.parent.mkdir(parents=True, exist_ok=True)
            self._earlier, self._written = path.read_bytes() if path.is_file() and not self.append else b"", 0
            path.open("a" if self.append else "w").close()
            self._rows()
            if self._columns and "epoch" not in self._columns:
                raise ValueError(f"filename must be a log with this separator to be appended to, got {self._columns}")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.rank:
            return
        row = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in logs.items()}
        row["epoch"], self._written = epoch, self._written + 1
        if new := sorted({*row, *self.params["metrics"]} - {"epoch", *self._columns}):
            earlier = self._rows()
            self._columns = [*(self._columns or ["epoch"]), *new]
            self._write("w", [*earlier, row])
        else:
            self._write("a", [row])


def _rate_groups(callback: Callback) -> list[dict[str, Any]]:
    groups = callback.optimizer.param_groups
    if any(isinstance(group["lr"], Schedule) for group in groups):
        raise ValueError(f"{type(callback).__name__} needs an optimiser whose lr is a number, got one with a schedule")
    return groups


class LearningRateScheduler(_Talking):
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


class ReduceLROnPlateau(_Monitoring):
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


class TerminateOnNaN(Callback):
    """Stops after a batch whose loss is NaN or infinite. That batch's update has been made."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
            if self.rank == 0:
                say(f"batch {batch}: the loss is {logs['loss']}, so training stops")


def check_keys(callbacks: list[Callback], keys: list[str]) -> None:
    """Refuse a key that will never be logged. That is not known beside a callback of the user's, which may add it."""
    ours = (callback for callback in callbacks if type(callback).__module__ in (__name__, History.__module__))
    if len(list(ours)) < len(callbacks):
        return
    known = keys + ["lr"] * any(isinstance(c, LearningRateScheduler | ReduceLROnPlateau) for c in callbacks)
    for callback in callbacks:
        for name, needed in callback._needs().items() if isinstance(callback, _Monitoring) else ():
            if odd := [key for key in needed if key not in (*known, "size")]:
                hint = ", which needs validation_data or validation_split" * (odd[0][4:] in known)
                raise ValueError(
                    f"{type(callback).__name__}'s {name} must use keys that are logged, which are {known}; "
                    f"got {odd[0]!r}{hint}"
                )
