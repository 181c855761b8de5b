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


def _with_state(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """The callbacks that have a state, each by the name of its class and its number among that class's instances."""
    counts, found = collections.Counter[str](), {}
    for callback in callbacks:
        if overrides(callback, "state_dict"):
            counts[name := type(callback).__name__] += 1
            found[f"{name}.{counts[name]}"] = callback
    return found


@dataclasses.dataclass
class ResumeState:
    """The place that `fit` has reached. docs/saving.md describes the fields.

    While a run lasts, the callbacks' `states` are read from `callbacks` whenever they are needed.
    """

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
        live = {name: callback.state_dict() for name, callback in _with_state(self.callbacks).items()}
        return plain | {"states": self.states | live}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has a plain namespace in its place, which `revived` takes."""
        return types.SimpleNamespace, (), self._fields()

    @classmethod
    def revived(cls, state: "ResumeState | types.SimpleNamespace | None") -> "ResumeState | None":
        """A network's `_resume_state`, which may have been through a pickle."""
        return cls(**vars(state)) if isinstance(state, types.SimpleNamespace) else state

    def close(self) -> None:
        """Keep the callbacks' last states, and let go of the callbacks."""
        vars(self).update(self._fields(), callbacks=())

    def restore(self, callbacks: Sequence[Callback]) -> None:
        """Give each callback the first unclaimed state of its class. One that monitors a key knows its own."""
        unclaimed = dict(self.states)
        for callback in _with_state(callbacks).values():
            for name, state in unclaimed.items():
                same_class = name.rpartition(".")[0] == type(callback).__name__
                if same_class and (not isinstance(callback, Monitoring) or callback._recognises(state)):
                    callback.load_state_dict(unclaimed.pop(name))
                    break

    def split_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The fields as plain data for a file's header, and the arrays of the callbacks' states by name."""
        header, tensors, states = self._fields(), dict[str, Array](), {}
        if self.fingerprint is None:
            del header["fingerprint"]
        for name, state in header["states"].items():
            tensors |= {f"{name}.{k}": np.asarray(v, order="C") for k, v in state.items() if isinstance(v, np.ndarray)}
            states[name] = {key: value for key, value in state.items() if not isinstance(value, np.ndarray)}
        return header | {"states": states}, tensors

    @classmethod
    def from_split(cls, header: Mapping[str, Any], tensors: Mapping[str, Array]) -> "ResumeState":
        """The checked state from the two results of `split_arrays`."""
        state = cls(**header)
        counts = state.epoch, state.batch, state.iteration, state.done, state.rows, state.fingerprint or 0
        for count in *counts, *state.key:
            checks.integer("each count of the training's progress", count, 0)
        state.sums = [checks.scalar("each sum of the training's progress", total) for total in state.sums]
        for name, array in tensors.items():
            kind, number, key = name.split(".", 2)
            state.states[f"{kind}.{number}"][key] = array
        return state


def first_epoch(state: ResumeState | None, iteration: int, initial_epoch: int | str | None) -> int:
    """The epoch at which a run starts. An optimiser that has taken no steps is a new one, and resumes nothing."""
    if initial_epoch == "auto":
        return state.epoch if state is not None and iteration else 0
    return int(initial_epoch or 0)
