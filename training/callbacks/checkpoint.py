"""The callback that saves the model. Under MPI only rank 0 writes, and no file is touched before the first step."""

import contextlib
import itertools
import math
import numbers
import os
import shutil
import string
from pathlib import Path
from typing import Annotated, Any, ClassVar

from hotloop._options import Flag, check_writable, checked_path
from hotloop._pickling import PrivateAttributes
from hotloop.kernels.core import checks
from hotloop.optim import files
from hotloop.training import saving

from .base import Logs
from .monitoring import Monitoring
from .progress import warn


def _logged_fields(pattern: str) -> set[str]:
    """The keys of the logs that a path is formatted with."""
    return {field for _, field, _, _ in string.Formatter().parse(pattern) if field is not None} - {"epoch", "batch"}


def _checked_pattern(name: str, value: Any) -> str:
    pattern = checked_path(name, value)
    try:
        pattern.format_map(dict.fromkeys(_logged_fields(pattern), 0.0) | {"epoch": 1, "batch": 1, "size": 1})
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"{name} must be a format for the logs' numbers, got {pattern!r}: {error}") from None
    return pattern


def _checked_frequency(name: str, value: Any) -> int | str:
    return checks.choice(name, value, ["epoch"]) if isinstance(value, str) else checks.integer(name, value, 1)


def _stored_values(path: Path, key: str) -> list[float]:
    """The values of a key that a model file records: none if it cannot be read, and usually the one in its logs.

    A file without logs has the best values that its run's checkpoints had seen, if it was saved with the optimiser.
    """
    with contextlib.suppress(ValueError), files.blamed(path):
        header = saving.read_header(path)
        if key in (logs := header.get("logs") or {}):
            return [float(logs[key])]
        states = (header.get("training") or {}).get("states", {}).values()
        checkpoints = [state for state in states if "_batches" in state]  # which no other callback's state has
        values = [float(state["best"]) for state in checkpoints if state.get("monitor") == key]
        return list(filter(math.isfinite, values))
    return []


class ModelCheckpoint(Monitoring):
    """Calls `hotloop.save` after each epoch, or after every `save_freq` batches, counted across epochs.

    `filepath` is formatted with `epoch` and `batch`, both from 1, and the logs. `save_weights_only` leaves out the
    optimiser. With `save_best_only`, the best value lasts from one `fit` to the next, and a run that continues earlier
    training must also beat the value that is recorded in the file. A model that has diverged is not saved.
    """

    filepath: Annotated[str, _checked_pattern]
    save_best_only: Flag
    save_weights_only: Flag
    save_freq: Annotated[int | str, _checked_frequency]
    _state_attributes = "best", "_batches"
    _batches = _epoch = _batch = 0
    _private_attributes: ClassVar[PrivateAttributes] = {"_batches": "batches", "_epoch": None, "_batch": None}

    def __init__(
        self, filepath: str | os.PathLike[str], monitor: str = "val_loss", verbose: int = 0,
        save_best_only: bool = False, save_weights_only: bool = False, mode: str = "auto",
        save_freq: int | str = "epoch",
    ) -> None:  # fmt: skip
        super().__init__(monitor, mode, 0, verbose)
        self.filepath = checked_path("filepath", filepath)
        self.save_best_only, self.save_weights_only, self.save_freq = save_best_only, save_weights_only, save_freq

    def _logged_keys(self) -> dict[str, list[str]]:
        return {"filepath": sorted(_logged_fields(self.filepath)), "monitor": [self.monitor] * self.save_best_only}

    def _identity(self) -> dict[str, Any]:
        """The file's name counts but not its folder, so that a run can be moved."""
        return super()._identity() | {"file": Path(self.filepath).name}

    def _saved_optimizer(self) -> Any:
        return None if self.save_weights_only else self.optimizer

    def _check_run(self) -> None:
        """Refuse now what would fail when the first file is due. Other callbacks may add keys, but no "val_" ones."""
        known = [key for key in self.params["metrics"] if self.save_freq == "epoch" or not key.startswith("val_")]
        for name, keys in self._logged_keys().items():
            if odd := [key for key in keys if key not in known and (key.startswith("val_") or not key.isidentifier())]:
                raise ValueError(f"{name} must use keys that are logged when it saves, such as {known}; got {odd[0]!r}")
        super()._check_run()
        if self.rank == 0:
            check_writable("filepath", Path(self.filepath))
            saving.contents(self.model, self._saved_optimizer())

    def on_train_begin(self, logs: Logs) -> None:
        if math.isinf(self.best):
            self._reset()  # the direction may not have been known before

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

    def _divergence(self, logs: Logs) -> str | None:
        """How the model has diverged, or None if it has not. A loss can overflow while the parameters are finite."""
        opt = self._saved_optimizer()
        states = [] if opt is None else [value for state in opt.state.values() for value in state.values()]
        reason = files.divergence([self.model.params()], [value for value in states if hasattr(value, "shape")])
        return reason or (None if math.isfinite(logs.get("loss", 0)) else f"the loss is {logs['loss']}")

    def _file_is_as_good(self, path: Path, value: float) -> bool:
        """Whether the file that earlier training has left is at least as good. Its value then becomes the best."""
        if not (self._run.continues and path.is_file()):
            return False
        stored = _stored_values(path, self.monitor)
        if unbeaten := [other for other in stored if math.isfinite(other) and not self._beats(value, other)]:
            self.best = unbeaten[0]
            self._say(self._epoch, f"kept {path}, whose {self.monitor} of {self.best:.4g} is not beaten")
        elif not stored:  # `best` does not tell, since it may have come from a checkpoint that is older than the file
            names = (path.with_stem(f"{path.stem}.previous-{number}") for number in itertools.count(1))
            copy = shutil.copy2(path, next(name for name in names if not name.exists()))
            warn(f"{path} does not record its {self.monitor} and may be the better model, so it is kept as {copy}")
        return bool(unbeaten)

    def _save(self, logs: Logs) -> None:
        if absent := sorted(_logged_fields(self.filepath) - set(logs)):
            if set(absent) <= set(self.params["metrics"]):
                return  # validation was not due
            raise KeyError(f"filepath must use keys of the logs, which are {[*logs]}; got {absent[0]!r}")
        value = self._value(logs) if self.save_best_only else None
        if self.save_best_only and (value is None or not self._beats(value, self.best)):
            return
        path = Path(self.filepath.format_map(logs | {"epoch": self._epoch + 1, "batch": self._batch}))
        if reason := self._divergence(logs):
            if self.rank == 0:
                warn(f"epoch {self._epoch + 1}: {path} is not written, because {reason}")
            return
        figures = {key: float(figure) for key, figure in logs.items() if isinstance(figure, numbers.Real)}
        if value is not None:
            if self.rank == 0 and self._file_is_as_good(path, value):
                return
            self.best = figures[self.monitor] = value
        if self.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            saving.write(path, self.model, self._saved_optimizer(), figures)
            self._say(self._epoch, f"saved {path}")
