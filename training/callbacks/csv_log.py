"""The callback that logs epochs to a file. Under MPI only rank 0 writes, and not before the first epoch has ended."""

import contextlib
import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from hotloop._options import Flag, check_writable, checked_path
from hotloop._pickling import PrivateAttributes
from hotloop.optim.replacing import replacing

from .base import Logs
from .monitoring import BuiltIn


def _checked_separator(name: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) != 1:
        raise ValueError(f"{name} must be one character, got {value!r}")
    return value


class CSVLogger(BuiltIn):
    """Writes a row after each epoch: its number from 0, and the logs by sorted key. An absent value is "NA".

    A key that first comes in a later epoch gets a new column, and with `append` so does one that the file lacks.
    Without `append`, a run's first row replaces the file's rows of that epoch and of later ones.
    """

    filename: Annotated[str, checked_path]
    separator: Annotated[str, _checked_separator]
    append: Flag
    _begun: tuple[str, str] | None = None  # the file that this run has written to, and its separator
    _columns: list[str]  # of that file
    _private_attributes: ClassVar[PrivateAttributes] = {"_begun": None, "_columns": None}

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        self.filename, self.separator, self.append = checked_path("filename", filename), separator, append

    def _read(self) -> tuple[list[str], list[list[Any]]]:
        """The columns and the rows of the log that is there."""
        if not Path(self.filename).is_file():
            return [], []
        with open(self.filename, newline="", encoding="utf-8-sig") as file:
            columns, *rows = [row for row in csv.reader(file, delimiter=self.separator) if row] or [[]]
        if columns and "epoch" not in columns:
            raise ValueError(f"filename must be a log with this separator to be appended to, got {columns}")
        return columns, rows

    def _write(self, path: str | Path, mode: str, rows: Sequence[list[Any]]) -> None:
        with open(path, mode, newline="", encoding="utf-8") as file:
            padded = (row + ["NA"] * (len(self._columns) - len(row)) for row in rows)
            csv.writer(file, delimiter=self.separator).writerows(padded)

    def _rewrite(self, columns: list[str], rows: list[list[Any]]) -> None:
        """Start the file with these columns and rows, in a way that cannot lose the rows."""
        self._columns = columns
        Path(self.filename).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.filename) if rows else contextlib.nullcontext(self.filename) as path:
            self._write(path, "w", [columns, *rows])

    def _begin(self, epoch: int) -> None:
        """Start writing to the file, keeping those of its rows that are to come before this epoch's."""
        self._columns, rows = self._read() if self.append or epoch else ([], [])
        kept = rows
        if rows and not self.append:
            at = self._columns.index("epoch")
            kept = [row for row in rows if len(row) > at and row[at].isdecimal() and int(row[at]) < epoch]
        # An editor or a full disk may have left the last line without its end, and the next row would join it.
        if len(kept) < len(rows) or (self._columns and not Path(self.filename).read_bytes().endswith(b"\n")):
            self._rewrite(self._columns, kept)
        self._begun = self.filename, self.separator

    def _check_run(self) -> None:
        if self.rank == 0:
            check_writable("filename", path := Path(self.filename))
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionError(f"filename must name a file that can be written, got {path}")
            if self.append or self._run.first_epoch:
                self._read()

    def on_train_begin(self, logs: Logs) -> None:
        self._begun = None

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.rank:
            return
        if self._begun != (self.filename, self.separator):
            self._begin(epoch)
        row = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in logs.items()}
        row["epoch"] = epoch
        new = sorted({*row, *self.params["metrics"]} - {"epoch", *self._columns})
        if new or not self._columns:
            self._rewrite([*(self._columns or ["epoch"]), *new], self._read()[1] if self._columns else [])
        self._write(self.filename, "a", [[row.get(column, "NA") for column in self._columns]])
