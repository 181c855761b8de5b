"""From what a user gives for some examples to a checked batch: which array is which, and the classes' weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels import checks, devices
from hotloop.kernels.checks import Array
from hotloop.layers.batches import Batch, by_name
from hotloop.layers.network import Network

from .columns import is_column
from .metrics import Metric


class Given(NamedTuple):
    """The arguments that have a row for each example."""

    x: Any
    y: Any = None
    mask: Any = None
    label_mask: Any = None
    sample_weight: Any = None


Columns = list[list[tuple[str, Any]]]  # for each of those, each input's or output's label and array


def mapped(columns: Columns, function: Callable[[str, Any], Any]) -> Columns:
    return [[(name, None if value is None else function(name, value)) for name, value in group] for group in columns]


class _ClassWeights(NamedTuple):
    name: str
    table: Array  # NaN for a class that has none

    def of(self, labels: Array) -> Array:
        labels = devices.to_host(labels)
        wide = labels.ndim == 2 and labels.shape[1] > 1
        classes = labels.argmax(axis=1) if wide else labels.ravel()
        known = (classes >= 0) & (classes < len(self.table)) & (classes % 1 == 0)
        weights = self.table[np.where(known, classes, 0).astype(np.intp)]
        if (absent := ~known | np.isnan(weights)).any():
            raise ValueError(f"{self.name} must have a weight for each class in y, got none for {classes[absent][0]}")
        return weights[:, None]


def _class_weights(net: Network, given: Any) -> list[_ClassWeights | None]:
    names = net._output_names()
    if isinstance(given, Mapping) and not any(isinstance(weights, Mapping) for weights in given.values()):
        given = [given]
    elif not isinstance(given, Mapping | list | tuple | None):
        raise TypeError(f"class_weight must be a dict from class numbers to weights, got {type(given).__name__}")
    if isinstance(given, list | tuple):
        if len(given) != len(names) or not all(isinstance(entry, Mapping | None) for entry in given):
            raise ValueError(
                f"class_weight must have a dict from classes to weights for each of {names}, got {given!r}"
            )
        given = dict(zip(names, given, strict=True))
    found: list[_ClassWeights | None] = []
    for (name, weights), index in zip(by_name("class_weight", given, names, False), net._topology.scored, strict=True):
        if weights is None:
            found.append(None)
            continue
        if len(shape := net._shapes[index]) != 1:
            raise ValueError(
                f"{name} needs outputs of shape (N, classes), got examples of shape {shape}: use sample_weight, or "
                "the weights among the layer's loss_options"
            )
        table = np.full(max(shape[0], 2), np.nan, net.dtype)
        for key, weight in weights.items():
            number = int(key) if isinstance(key, float | bool | np.floating | np.bool_) and key % 1 == 0 else key
            if checks.integer(f"each key of {name}", number, 0) >= len(table):
                raise ValueError(f"each key of {name} must be a class in [0, {len(table)}), got {key}")
            table[number] = checks.number(f"{name}[{key}]", weight, 0)
        found.append(_ClassWeights(name, table))
    return found


class Reader:
    """Without `labelled`, only x and its mask count. `owner` goes before the arguments' names in messages."""

    def __init__(
        self, net: Network, labelled: bool, class_weight: Any = None, owner: str = "", metrics: Sequence[Metric] = ()
    ) -> None:
        self.net, self.labelled, self.owner, self._metrics = net, labelled, owner, metrics
        self._class_weights = [] if class_weight is None else _class_weights(net, class_weight)
        inputs, outputs = net._input_names(), net._output_names() if labelled else []
        self._names = inputs, outputs, inputs, outputs, outputs
        taken = [name for name, s in zip(outputs, net._topology.scorers, strict=False) if s.takes_labels]
        self._needed = {"x": inputs, "y": taken}

    def columns(self, given: Given) -> Columns:
        """A dict for x or y may have other keys too."""
        found: Columns = []
        for field, value, names in zip(Given._fields, given, self._names, strict=True):
            if isinstance(value, Mapping) and not is_column(value) and field in self._needed:
                if absent := [name for name in self._needed[field] if name not in value]:
                    raise ValueError(f"{self.owner}{field} must have the key {absent[0]!r}, got {[*value]}")
                value = {name: value[name] for name in names if name in value}
            elif isinstance(value, list | tuple) and value and isinstance(value[0], np.generic):
                value = np.array(value)  # of numbers, though they have a shape
            elif hasattr(value, "tocsr"):
                value = value.tocsr()  # one of SciPy's formats is a dict
            found.append(by_name(self.owner + field, value, names, field == "x") if names else [])
        return found

    def batch(self, columns: Columns) -> Batch:
        """From arrays in memory."""
        x, y, mask, label_mask, sample_weight = ([array for _, array in group] for group in columns)
        if not self.labelled:
            return self.net._inputs(x, mask, self.owner)
        batch = self.net._batch(x, y, mask, label_mask, sample_weight, self.owner)
        for metric in self._metrics:
            shape = self.net._shapes_for(batch.inputs)[self.net._topology.scored[metric.output]]
            metric.check(columns[1][metric.output][0], batch.labels[metric.output], shape)
        if not self._class_weights:
            return batch
        factors = [
            own if weights is None else weights.of(labels) * (1 if own is None else own)
            for weights, labels, own in zip(self._class_weights, batch.labels, batch.factors, strict=True)
        ]
        return batch._replace(factors=tuple(factors))

    def unpacked(self, item: Any) -> Given:
        """One of an iterable's batches: x, (x,), (x, y), (x, y, sample_weight), or a dict with `Given`'s keys."""
        inputs = self._names[0]
        if isinstance(item, Mapping):
            if "x" in item and set(item) <= set(Given._fields) and (len(inputs) == 1 or not set(inputs) <= set(item)):
                return Given(**item)
            return Given(item, item)
        if not isinstance(item, list | tuple) or (len(inputs) > 1 and item and is_column(item[0])):
            return Given(item)
        if not 1 <= len(item) <= 3:
            raise ValueError(
                f"each batch of {self.owner}x must be (x,), (x, y) or (x, y, sample_weight), got {len(item)} entries"
            )
        return Given(**dict(zip(("x", "y", "sample_weight"), item, strict=False)))
