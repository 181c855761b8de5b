"""What the loop prints."""

import numbers
import sys
import time
import warnings
from typing import Any

from .base import Callback, Logs

_REFRESH_SECONDS = 0.1


def checked_verbose(verbose: Any) -> int:
    if not isinstance(verbose, numbers.Integral) or verbose not in (0, 1, 2):
        raise ValueError(f"verbose must be 0, 1 or 2, got {verbose!r}")
    return int(verbose)


def _text(logs: Logs) -> str:
    shown = {key: float(value) for key, value in logs.items() if isinstance(value, numbers.Real)}
    return "  ".join(f"{k} {v:{'.4f' if v == 0 or 1e-3 <= abs(v) < 1e6 else '.3e'}}" for k, v in shown.items())


def say(text: str) -> None:
    """Print a line, above the bar if there is one."""
    from tqdm.auto import tqdm

    tqdm.write(text, file=sys.stdout)
    sys.stdout.flush()


def warn(text: str) -> None:
    """Give a warning that points at the user's call, however deep in this package it arises."""
    level = 2
    while sys._getframe(level - 1).f_globals.get("__name__", "").startswith("hotloop.training."):
        level += 1
    warnings.warn(text, stacklevel=level)


class Progress(Callback):
    """Prints a line for each epoch or test pass. `verbose` 1 adds a bar, in a terminal or a notebook only.

    `means()` gives the figures for the bar. The loop calls `close` however it ends.
    """

    def __init__(self, mode: str, verbose: int, means: Any = dict, title: str = "") -> None:
        self._mode, self.means, self._title = mode, means, title
        self._live = verbose == 1 and ("ipykernel" in sys.modules or getattr(sys.stdout, "isatty", bool)())
        self._bar: Any = None
        self._steps: int | None = None  # the number of batches in the last pass
        self._shown = 0.0

    def _open(self, title: str) -> None:
        self._heading = self._title + title
        if self._live:
            from tqdm.auto import tqdm

            total = self.params["steps"] or self._steps
            self._bar = tqdm(
                total=total, desc=self._heading, unit="batch", leave=False, file=sys.stdout, dynamic_ncols=True
            )

    def _advance(self, batch: int, logs: Logs) -> None:
        self._steps = batch + 1
        if self._bar is not None and time.monotonic() - self._shown > _REFRESH_SECONDS:
            self._shown = time.monotonic()
            self._bar.set_postfix_str(_text(self.means()), refresh=False)
            self._bar.update(batch + 1 - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _finish(self, logs: Logs) -> None:
        self.close()
        print(f"{self._heading}  {_text(logs)}".rstrip(), flush=True)

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._open(f"epoch {epoch + 1}/{self.params['epochs']}")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._finish(logs)

    def on_test_begin(self, logs: Logs) -> None:
        if self._mode == "test":
            self._open("evaluate")
        elif self._bar is not None:
            self._bar.set_description_str(f"{self._heading}, validating")

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        if self._mode == "test":
            self._advance(batch, logs)

    def on_test_end(self, logs: Logs) -> None:
        if self._mode == "test":
            self._finish(self.means())

    def on_predict_begin(self, logs: Logs) -> None:
        self._open("predict")

    on_train_batch_end = on_predict_batch_end = _advance
