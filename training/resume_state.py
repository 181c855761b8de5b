"""Where a run of `fit` has got to. A network keeps this, and is saved with it, so that the run can be resumed."""

import collections
import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array

from .callbacks.base import Callback, overrides
from .callbacks.monitoring import Monitoring


def _named(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Those that have a state, by their class and their number among its instances."""
    counts, found = collections.Counter[str](), {}
    for callback in callbacks:
        if overrides(callback, "state_dict"):
            counts[name := type(callback).__name__] += 1
            found[f"{name}.{counts[name]}"] = callback
    return found


@dataclasses.dataclass
class Bookmark:
    """docs/saving.md describes the fields. While a run lasts, `callbacks` are asked for their `states`."""

    epoch: int
    batch: int = 0
    iteration: int = 0
    plan: list[Any] = dataclasses.field(default_factory=list)
    key: list[int] = dataclasses.field(default_factory=list)
    done: int = 0
    rows: int = 0
    sums: list[float] = dataclasses.field(default_factory=list)
    fingerprint: int | None = None
    states: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    # These two are no fields, and so are neither saved nor copied.
    callbacks = ()  # type: Sequence[Callback]
    iterator = None  # type: object  # the one that a run was reading when it stopped within an epoch

    def _fields(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return plain | {"states": self.states | {name: c.state_dict() for name, c in _named(self.callbacks).items()}}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has a plain namespace in its place, which `revived` takes."""
        return types.SimpleNamespace, (), self._fields()

    @classmethod
    def revived(cls, state: "Bookmark | types.SimpleNamespace | None") -> "Bookmark | None":
        """A network's `_resume_state`, which may have been through a pickle."""
        return cls(**vars(state)) if isinstance(state, types.SimpleNamespace) else state

    def close(self) -> None:
        vars(self).update(self._fields(), callbacks=())

    def restore(self, callbacks: Sequence[Callback]) -> None:
        """Give each callback the first unclaimed state of its class. One that monitors a key knows its own."""
        unclaimed = dict(self.states)
        for callback in _named(callbacks).values():
            for name, state in unclaimed.items():
                same_class = name.rpartition(".")[0] == type(callback).__name__
                if same_class and (not isinstance(callback, Monitoring) or callback._owns(state)):
                    callback.load_state_dict(unclaimed.pop(name))
                    break

    def separated(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Plain data, and the states' arrays by name."""
        header, tensors, states = self._fields(), dict[str, Array](), {}
        if self.fingerprint is None:
            del header["fingerprint"]
        for name, state in header["states"].items():
            tensors |= {f"{name}.{k}": np.asarray(v, order="C") for k, v in state.items() if isinstance(v, np.ndarray)}
            states[name] = {key: value for key, value in state.items() if not isinstance(value, np.ndarray)}
        return header | {"states": states}, tensors

    @classmethod
    def joined(cls, header: Mapping[str, Any], tensors: Mapping[str, Array]) -> "Bookmark":
        """The reverse."""
        mark = cls(**header)
        for count in mark.epoch, mark.batch, mark.iteration, mark.done, mark.rows, mark.fingerprint or 0, *mark.key:
            checks.integer("each count of the training's progress", count, 0)
        mark.sums = [checks.scalar("each sum of the training's progress", total) for total in mark.sums]
        for name, array in tensors.items():
            kind, number, key = name.split(".", 2)
            mark.states[f"{kind}.{number}"][key] = array
        return mark


def first_epoch(mark: Bookmark | None, iteration: int, initial_epoch: int | str | None) -> int:
    """Where a run starts, given the network's bookmark and the optimiser's steps. A new optimiser has no place."""
    if initial_epoch == "auto":
        return mark.epoch if mark is not None and iteration else 0
    return int(initial_epoch or 0)
