"""The checks of a user's list of callbacks, and the order in which they are called."""

from typing import Any

from hotloop._options import check_type

from .base import Callback, overrides
from .checkpoint import ModelCheckpoint
from .csv_log import CSVLogger
from .learning_rate import LearningRateScheduler, ReduceLROnPlateau
from .monitoring import BuiltIn, Monitoring, RunFacts


def _ordered(callbacks: list[Callback]) -> list[Callback]:
    """The callbacks in the order of their calls, which is as listed but for the checkpoints.

    A checkpoint saves the other callbacks' states, so it comes after those that have one, and after the log. For the
    same reason the best-only checkpoints come before the others, which then save the new best values.
    """
    saving = [isinstance(callback, ModelCheckpoint) for callback in callbacks]
    awaited = [overrides(callback, "state_dict") or isinstance(callback, CSVLogger) for callback in callbacks]
    end = max((i + 1 for i in range(len(callbacks)) if awaited[i] and not saving[i]), default=0)
    moved = [callbacks[i] for i in sorted(range(end), key=saving.__getitem__)] + callbacks[end:]
    savers = iter(sorted((c for c in moved if isinstance(c, ModelCheckpoint)), key=lambda c: not c.save_best_only))
    return [next(savers) if isinstance(callback, ModelCheckpoint) else callback for callback in moved]


def checked_callbacks(given: Any) -> list[Callback]:
    if not isinstance(given, list | tuple | None):
        raise TypeError(f"callbacks must be a list, got {type(given).__name__}")
    for index, callback in enumerate(given or ()):
        check_type(f"callbacks[{index}]", callback, Callback, "an instance of training.Callback")
    return _ordered(list(given or ()))


def check_run(callbacks: list[Callback], keys: list[str], facts: RunFacts) -> None:
    """Let the standard callbacks refuse a run of `fit` whose epochs log these keys. They have their network by now."""
    _check_keys(callbacks, keys)
    for callback in callbacks:
        if isinstance(callback, BuiltIn):
            callback._run = facts
            callback._check_run()


def _check_keys(callbacks: list[Callback], keys: list[str]) -> None:
    """Refuse a key that will never be logged. Nothing is refused beside a user's callback, which may add any key."""
    if any(kind is Callback or not kind.__module__.startswith("hotloop.training") for kind in map(type, callbacks)):
        return
    known = keys + ["lr"] * any(isinstance(c, LearningRateScheduler | ReduceLROnPlateau) for c in callbacks)
    for callback in callbacks:
        for name, needed in callback._logged_keys().items() if isinstance(callback, Monitoring) else ():
            if odd := [key for key in needed if key not in (*known, "size")]:
                hint = ", which needs validation_data or validation_split" * (odd[0][4:] in known)
                raise ValueError(
                    f"{type(callback).__name__}'s {name} must use keys that are logged, which are {known}; "
                    f"got {odd[0]!r}{hint}"
                )
