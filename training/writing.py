"""The callbacks that write files. Under MPI only rank 0 does."""

import csv
import os
import string
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.kernels import checks
from hotloop.optim.options import checked_path

from .hooks import Callback, Logs
from .monitoring import Monitoring
from .saving import contents, save


def _check_writable(name: str, path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"{name} must name a file that can be written, got {path}")


class ModelCheckpoint(Monitoring):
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
        self.filepath = checked_path("filepath", filepath)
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
        self.filename, self.separator = checked_path("filename", filename), separator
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
