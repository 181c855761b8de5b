"""Watching a model's weights from call to call, in less time than it would take to look at each in Python."""

import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hotloop.kernels.graph.freezing import Snapshot

from .. import scope

_version = operator.attrgetter("_version")


def layouts(tensors: Sequence[Tensor]) -> tuple[Hashable, ...]:
    """All that a plan assumes of some tensors."""
    return tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu) for tensor in tensors])


class Layouts:
    """Numbers the layouts that a graph's weights have had. Dynamo's guards miss a change that goes through `.data`."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._last: tuple[Any, int] | None = None

    def number(self, weights: Sequence[Tensor]) -> int:
        if (last := self._last) is None or not last[0].check(*weights):
            guards = torch._C._dynamo.guards.TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            last = self._last = guards, self._numbers.setdefault(layouts(weights), len(self._numbers))
        return last[1]


class Frozen(NamedTuple):
    """A snapshot, and how to tell whether PyTorch has seen a change to its weights since."""

    snapshot: Snapshot
    layout_number: int
    counted: list[int] | None  # the weights that have a version counter, unless all do; inference mode gives none
    versions: list[int]
    watchers: list[Any]  # weak references to the weights


class Snapshots:
    """The snapshot of each set of weights that is alive. Dynamo runs one graph for all models of one class."""

    def __init__(self, known: Layouts) -> None:
        self._layouts, self._kept = known, dict[tuple[int, ...], Frozen]()
        _all_snapshots[id(self)] = self

    def forget(self, changed: set[int]) -> None:
        """Drop the snapshots of the weights that have these ids."""
        for key in [key for key in [*self._kept] if not changed.isdisjoint(key)]:
            self._kept.pop(key, None)

    def of(self, weights: Sequence[Tensor], anew: bool = False) -> Frozen:
        kept, key = self._kept, tuple(map(id, weights))
        if not anew and (frozen := kept.get(key)) is not None:
            counted = weights if frozen.counted is None else map(weights.__getitem__, frozen.counted)
            if frozen.versions == [*map(_version, counted)]:
                return frozen
        places = [i for i, weight in enumerate(weights) if not weight.is_inference()]
        watchers = [weakref.ref(weight, lambda _: kept.pop(key, None)) for weight in weights]
        versions, number = [weights[i]._version for i in places], self._layouts.number(weights)
        frozen = kept[key] = Frozen(
            Snapshot(), number, places if len(places) < len(weights) else None, versions, watchers
        )
        return frozen


_all_snapshots = weakref.WeakValueDictionary[int, Snapshots]()


@scope.hidden_from_dynamo
def _forget_trained(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser's step leaves the version counters as they were, so we are told of each step."""
    if not torch.compiler.is_compiling() and _all_snapshots:
        changed = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for reference in _all_snapshots.valuerefs():  # a copy, to which no other thread adds
            if (snapshots := reference()) is not None:
                snapshots.forget(changed)


register_optimizer_step_post_hook(_forget_trained)
