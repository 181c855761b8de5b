"""From what a user gives for some examples to a checked batch: which array is which, and the classes' weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.core import screening
from hotloop.layers.core.batches import Batch, Columns, Given, by_name
from hotloop.layers.networks.frames import KnownColumns
from hotloop.layers.networks.network import Network
from hotloop.training.metrics import Metric

from .columns import is_column


def map_columns(columns: Columns, function: Callable[[str, Any], Any]) -> Columns:
    """The columns with `function(name, value)` in place of each value that is not None."""
    return [[(name, None if value is None else function(name, value)) for name, value in group] for group in columns]


class _ClassWeights(NamedTuple):
    name: str
    table: Array  # each class's weight, or NaN if it has none
    signed: bool  # whether the labels of its two classes are -1 and 1, as for a hinge loss

    def of(self, labels: Array, counted: Callable[[], Array]) -> Array:
        """Each example's weight. Only those that `counted()` marks need one, and it is called only if that matters."""
        labels = devices.to_host(labels)
        wide = labels.ndim == 2 and labels.shape[1] > 1
        classes = labels.argmax(axis=1) if wide else labels.ravel()
        places = np.where(classes == -1, 0, classes) if self.signed else classes
        known = (places >= 0) & (places < len(self.table)) & (places % 1 == 0)
        weights = self.table[np.where(known, places, 0).astype(np.intp)]
        if (absent := ~known | np.isnan(weights)).any() and (needed := absent & counted()).any():
            raise ValueError(f"{self.name} must have a weight for each class in y, got none for {classes[needed][0]}")
        return np.where(absent, 0, weights)[:, None]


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
    tables: list[_ClassWeights | None] = []
    entries = by_name("class_weight", given, names, False)
    for (name, weights), index, scorer in zip(entries, net._topology.scored, net._topology.scorers, strict=True):
        if weights is None:
            tables.append(None)
            continue
        if len(shape := net._shapes[index]) != 1:
            raise ValueError(
                f"{name} needs outputs of shape (N, classes), got examples of shape {shape}: use sample_weight, or "
                "the weights among the layer's loss_options"
            )
        table = np.full(max(shape[0], 2), np.nan, net.dtype)
        signed = shape == (1,) and scorer._criterion_for((1, 1)).threshold(1) == 0
        for key, weight in weights.items():
            number = int(key) if isinstance(key, float | bool | np.floating | np.bool_) and key % 1 == 0 else key
            number = 0 if signed and number == -1 else number
            if checks.integer(f"each key of {name}", number, 0) >= len(table):
                raise ValueError(f"each key of {name} must be a class in [0, {len(table)}), got {key}")
            table[number] = checks.number(f"{name}[{key}]", weight, 0)
        tables.append(_ClassWeights(name, table, signed))
    return tables


class Reader:
    """Turns a user's arrays into checked batches for a network.

    Without `labelled`, only x and its mask are read. `prefix` goes before the arguments' names in messages. With
    `fitting`, the data are those of a training run: they are read many times, and their frames name the columns.
    """

    def __init__(
        self, net: Network, labelled: bool, class_weight: Any = None, prefix: str = "", metrics: Sequence[Metric] = (),
        fitting: bool = False,
    ) -> None:  # fmt: skip
        self.net, self.labelled, self.prefix, self._metrics, self.fitting = net, labelled, prefix, metrics, fitting
        self._class_weights = [] if class_weight is None else _class_weights(net, class_weight)
        outputs = net._output_names() if labelled else []
        self._names = {"x": net._input_names(), "y": outputs}
        taken = [name for name, s in zip(outputs, net._topology.scorers, strict=False) if s.takes_labels]
        self._needed = self._names | {"y": taken}
        self.learnt: KnownColumns = {}  # the columns that it has seen, and that the network did not know

    def for_validation(self) -> "Reader":
        """A reader for the run's validation data, whose frames must have the columns of the training data."""
        reader = Reader(self.net, True, prefix="validation_data's ", metrics=self._metrics, fitting=True)
        reader.learnt = dict(self.learnt)
        return reader

    def remember_columns(self) -> None:
        """Let the network remember the frames' columns, once it has been updated from them."""
        self.net._remember_columns(self.learnt)

    def columns(self, given: Given) -> Columns:
        """Each array with its name, grouped by argument. A dict for x or y may have further keys, which are ignored."""
        for field, names in self._names.items():
            if isinstance(value := getattr(given, field), Mapping) and not is_column(value):
                if absent := [name for name in self._needed[field] if name not in value]:
                    raise ValueError(f"{self.prefix}{field} must have the key {absent[0]!r}, got {[*value]}")
                given = given._replace(**{field: {name: value[name] for name in names if name in value}})
        return self.net._columns_of(given, self.labelled, self.prefix, self.learnt if self.fitting else None)

    def batch(self, columns: Columns, number: int | None = None) -> Batch:
        """A checked batch from columns that are in memory. `number` is that of an iterable's batch, for messages."""
        if number is not None:
            columns = map_columns(columns, lambda _, value: screening.with_origin(value, batch=f" of batch {number}"))
        if not self.labelled:
            return self.net._checked_inputs(columns)
        batch = self.net._checked_batch(columns, training=self.fitting)
        for metric in self._metrics:
            shape = self.net._shapes_for(batch.inputs)[self.net._topology.scored[metric.output]]
            metric.check(columns[1][metric.output][0], batch.labels[metric.output], shape)
        if not self._class_weights:
            return batch
        factors = list(batch.factors)
        for place, (weights, sample_weights) in enumerate(zip(self._class_weights, batch.factors, strict=True)):
            if weights is not None:
                class_weights = weights.of(batch.labels[place], functools.partial(self._counted, batch, place))
                factors[place] = class_weights if sample_weights is None else class_weights * sample_weights
        return batch._replace(factors=tuple(factors))

    def _counted(self, batch: Batch, place: int) -> Array:
        """The examples that no mask or weight of zero hides from an output layer of vectors."""
        index, counted = self.net._topology.scored[place], np.ones(len(batch.labels[place]), bool)
        present = self.net._present(batch, index, (len(counted), *self.net._shapes[index]))
        for flags in present, batch.weights[place], batch.factors[place]:
            if flags is not None:
                counted &= flags.any(axis=1)
        return counted

    def unpacked(self, item: Any) -> Given:
        """The arguments in one batch: x, (x,), (x, y), (x, y, sample_weight), or a dict with `Given`'s keys."""
        inputs = self._names["x"]
        if isinstance(item, Mapping):
            if "x" in item and set(item) <= set(Given._fields) and (len(inputs) == 1 or not set(inputs) <= set(item)):
                return Given(**item)
            return Given(item, item)
        if not isinstance(item, list | tuple) or (len(inputs) > 1 and item and is_column(item[0])):
            return Given(item)
        if not 1 <= len(item) <= 3:
            raise ValueError(
                f"each batch of {self.prefix}x must be (x,), (x, y) or (x, y, sample_weight), got {len(item)} entries"
            )
        return Given(**dict(zip(("x", "y", "sample_weight"), item, strict=False)))
