"""What a layer may need to know about the pass that it is part of, beyond its own inputs."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.checks import DType
from hotloop.kernels.core.views import NeedsValues, planner_of


class Pass(NamedTuple):
    dtype: DType = np.dtype(np.float32)
    rows: int | None = None  # of the network's inputs
    states: dict[str, Any] | None = None  # that recurrent layers start from and replace, by the names of their nodes
    back: int | None = None  # the last steps, which are all that recurrent layers take the gradient through
    first_row: int = 0  # in the whole batch, where several processes each have a share of it


class Peers(NamedTuple):
    """The processes that each have rows of the batch, in the order of those rows. All make the same pass."""

    place: int  # of this process among them
    gathered: Callable[[Any], list[Any]]  # all call it with a value, and get the list of the values


_OUTSIDE = Pass()
_current = contextvars.ContextVar("current", default=_OUTSIDE)
current = _current.get
_peers = contextvars.ContextVar[Peers | None]("peers", default=None)
peers = _peers.get  # None where this process has the whole batch


def is_in_pass() -> bool:
    return current() is not _OUTSIDE


def needs_values(value: Any) -> None:
    """Says that an array is about to be kept beyond the pass, or a generator to be used: a plan cannot do either."""
    if planner_of(value) is not None:
        raise NeedsValues(f"{value!r} is needed outside the plan")


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    """A context in which the variable has this value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


within = functools.partial(holding, _current)  # a `Pass`
among = functools.partial(holding, _peers)  # the `Peers` with which passes share their batch, or None
