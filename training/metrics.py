"""Metrics: each gives a sum over a batch and that sum's divisor, so that a mean does not depend on the batches."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.layers import BaseOutputLayer
from hotloop.layers.core import context
from hotloop.layers.core.formats import Formats
from hotloop.layers.core.shapes import Dims, feature_axis, features, text
from hotloop.layers.networks.network import Network


class Outputs:
    """The outputs of one output layer in one pass, with their labels. What a metric reads is brought to the host."""

    def __init__(self, layer: BaseOutputLayer, logits: Array, labels: Array, formats: Formats) -> None:
        self.layer, self._logits, self.labels, self.formats = layer, logits, devices.to_host(labels), formats
        self.shape, self.axis = logits.shape, feature_axis(logits.ndim)
        self.criterion = layer._criterion_for(logits.shape)

    @functools.cached_property
    def predictions(self) -> Array:
        return devices.to_host(self.layer.predictions(self._logits))

    def ranked(self, metric: str) -> tuple[Array, Array]:
        """Values that rank the classes as the predictions do, and the labels as class numbers."""
        values = devices.to_host(self._logits) if self.criterion.keeps_order else self.predictions
        if self.labels.shape == values.shape:
            return values, self.labels.argmax(self.axis)
        if self.labels.shape != values.shape[: self.axis] + values.shape[self.axis + 1 :]:
            raise ValueError(f"{metric} needs labels like the outputs {values.shape}, got {self.labels.shape}")
        return values, self.labels


Sums = tuple[float, float]
Measure = Callable[[Outputs, Array | None], Sums]  # the weights have as many axes as the logits


def _weighted(values: Array, weights: Array | None) -> Sums:
    """The weighted sum of the values, and the sum of their weights. A weight of 0 hides a NaN."""
    if weights is None:
        return float(np.count_nonzero(values) if values.dtype == bool else values.sum(dtype=float)), values.size
    values, weights = np.broadcast_arrays(values, weights)
    return float((np.where(weights, values, 0) * weights).sum(dtype=float)), float(weights.sum(dtype=float))


def _by_position(values: Array, weights: Array | None, axis: int) -> Sums:
    """`_weighted` for values that lack the features' axis, which the weights have."""
    return _weighted(values, None if weights is None else weights.max(axis))


def _accuracy(outputs: Outputs, weights: Array | None) -> Sums:
    """Count the right classes; or the right columns, where each is a yes or a no."""
    threshold = outputs.criterion.threshold(outputs.shape[outputs.axis])
    if threshold is not None and outputs.labels.shape == outputs.shape:
        return _weighted((outputs.predictions > threshold) == (outputs.labels > threshold), weights)
    values, classes = outputs.ranked("accuracy")
    return _by_position(values.argmax(outputs.axis) == classes, weights, outputs.axis)


def _top(k: int, outputs: Outputs, weights: Array | None) -> Sums:
    """Count the labels among the k largest outputs. Of equal outputs the first ranks higher, as for accuracy.

    A single column stands for two classes.
    """
    if k == 1 == outputs.shape[outputs.axis]:
        return _accuracy(outputs, weights)
    (values, classes), axis = outputs.ranked(f"top_{k}_accuracy"), outputs.axis
    classes = np.expand_dims(classes.astype(np.intp), axis)
    of_label = np.take_along_axis(values, classes, axis)
    earlier = np.arange(values.shape[axis]).reshape(-1, *[1] * (values.ndim - 1 - axis)) < classes
    ahead = np.count_nonzero(np.where(earlier, values >= of_label, values > of_label), axis)
    return _by_position((ahead < k) & ~np.isnan(of_label.squeeze(axis)), weights, axis)


def _error(name: str, outputs: Outputs, weights: Array | None) -> Sums:
    predictions, labels = outputs.predictions, outputs.labels
    if labels.shape != predictions.shape:
        raise ValueError(f"{name} needs labels like the outputs {predictions.shape}, got {labels.shape}")
    count = predictions.size if weights is None else weights.sum(dtype=float) * (predictions.size // weights.size)
    return kernels.loss(name, predictions, labels, weights, reduction="sum").item(), float(count)


class _UserMetric(NamedTuple):
    """A user's function of the labels and the predictions. What the masks hide is left out of its result."""

    name: str
    function: Callable[[Array, Array], Any]
    formats: Formats

    def _called(self, labels: Array, predictions: Array) -> Array:
        """Call the function on copies, which have the user's order of axes."""
        given = self.formats.outward(labels) if labels.ndim == predictions.ndim else labels
        result = self.function(given.copy(), self.formats.outward(predictions).copy())
        values = checks.plain(f"the result of the metric {self.name}", result)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"the metric {self.name} must give real numbers, got {values.dtype}")
        return values

    def _common_weight(self, weights: Array) -> float:
        """The weight that all unmasked values share. This raises if they have several."""
        if len(levels := np.unique(weights[weights != 0])) > 1:
            raise ValueError(
                f"the metric {self.name} must give a value for each example to be weighted, or for each step where "
                "those have different weights; got a single number"
            )
        return float(levels.sum())

    def _of_each_example(self, labels: Array, predictions: Array, weights: Array) -> Sums:
        """For a function that gives a value per example: call it on a line of each one's unmasked positions."""
        axis, total, count = feature_axis(predictions.ndim), 0.0, 0.0
        weights = np.broadcast_to(weights.max(axis), predictions.shape[:axis] + predictions.shape[axis + 1 :])

        def unmasked(array: Array, row: int) -> Array:
            whole = array.ndim == predictions.ndim
            line = (np.moveaxis(array, axis, -1) if whole else array)[row][weights[row] != 0]
            line = line.reshape(1, len(line), *[1] * (weights.ndim - 2), *line.shape[1:])
            return np.moveaxis(line, -1, axis) if whole else line

        for row in range(len(predictions)):
            if weight := self._common_weight(weights[row]):
                total += weight * self._called(unmasked(labels, row), unmasked(predictions, row)).item()
                count += weight
        return total, count

    def _of_all(self, labels: Array, predictions: Array, weights: Array) -> Sums:
        """For a function that gives one number: call it with a row for each unmasked position.

        Where the mask hides single outputs of a position, it is called with a vector of the others.
        """
        axis = feature_axis(predictions.ndim)
        weights, columns = np.broadcast_to(weights, predictions.shape), predictions.shape[axis]
        if not self._common_weight(weights):
            return 0.0, 0.0
        shown, count = weights.any(axis), weights.sum(dtype=float).item() / columns
        if labels.shape == predictions.shape and (weights.all(axis) != shown).any():
            return float(self.function(labels[weights != 0], predictions[weights != 0])) * count, count
        rows = (np.moveaxis(a, axis, -1) if a.ndim == predictions.ndim else a for a in (labels, predictions))
        return float(self.function(*(array[shown] for array in rows))) * count, count

    def sums(self, labels: Array, predictions: Array, weights: Array | None) -> Sums:
        values, axis = self._called(labels, predictions), feature_axis(predictions.ndim)
        positions = predictions.shape[:axis] + predictions.shape[axis + 1 :]
        shape = self.formats.outward(predictions).shape
        if values.shape == shape:
            return _weighted(self.formats.inward(values), weights)
        if values.shape == positions:
            return _by_position(values, weights, axis)
        if values.shape == positions[:1]:
            if weights is None or weights.size == len(weights):
                return _weighted(values, None if weights is None else weights.ravel())
            return self._of_each_example(labels, predictions, weights)
        if values.shape != ():
            raise ValueError(
                f"the metric {self.name} must give one number, or an array of shape {positions} or {shape}; "
                f"got shape {values.shape}"
            )
        if weights is None:
            return values.item() * math.prod(positions), math.prod(positions)
        return self._of_all(labels, predictions, weights)


def _custom(name: str, function: Callable[[Array, Array], Any], outputs: Outputs, weights: Array | None) -> Sums:
    """Measure a user's function. It may need the whole batch, so under MPI the first rank measures it for all."""
    measure = _UserMetric(name, function, outputs.formats).sums
    labels, predictions = outputs.labels, outputs.predictions
    if (peers := context.peers()) is None:
        return measure(labels, predictions, weights)
    all_labels, all_predictions, all_weights = zip(*peers.gathered((labels, predictions, weights)), strict=True)
    if len({shard.shape[1:] for shard in all_predictions}) > 1:  # batches of their own, which cannot be joined
        return measure(labels, predictions, weights)
    if peers.place:
        return 0.0, 0.0
    if forms := [shard.shape[1:] for shard in all_weights if shard is not None]:
        form, pairs = np.broadcast_shapes(*forms), zip(all_weights, all_predictions, strict=True)
        weights = np.concatenate([np.broadcast_to(1 if w is None else w, (len(shard), *form)) for w, shard in pairs])
    return measure(np.concatenate(all_labels), np.concatenate(all_predictions), weights)


_NAMED: dict[str, Measure] = {
    **dict.fromkeys(("accuracy", "acc", "categorical_accuracy", "sparse_categorical_accuracy"), _accuracy),
    **dict.fromkeys(("mae", "mean_absolute_error"), functools.partial(_error, "mae")),
    **dict.fromkeys(("mse", "mean_squared_error"), functools.partial(_error, "mse")),
    **dict.fromkeys(("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy"), functools.partial(_top, 5)),
}


def _measure(argument: str, given: Any) -> tuple[str, Measure]:
    if callable(given):
        name = getattr(getattr(given, "func", given), "__name__", type(given).__name__).strip("<>")
        return name, functools.partial(_custom, name, given)
    if isinstance(given, str) and (found := re.fullmatch(r"top_([1-9]\d*)_accuracy", given)):
        return given, functools.partial(_top, int(found[1]))
    if not isinstance(given, str) or given not in _NAMED:
        raise ValueError(
            f"each of {argument} must be 'accuracy', 'mae', 'mse', one such as 'top_5_accuracy', or a function of "
            f"the labels and the predictions; got {given!r}"
        )
    return given, _NAMED[given]


def _mode(measure: Measure) -> str | None:
    kind = getattr(measure, "func", measure)
    return "max" if kind in (_accuracy, _top) else "min" if kind is _error else None


def named_mode(name: str) -> str | None:
    """Whether "min" or "max" is better for the built-in metric of this name; None for any other name."""
    try:
        return _mode(_measure("metrics", name)[1])
    except ValueError:
        return None


class Metric(NamedTuple):
    key: str  # in the logs
    output: int
    measure: Measure
    weighted: bool  # by the examples' weights too, and not only by the label mask

    @property
    def mode(self) -> str | None:
        """Whether "min" or "max" is better; None for a user's function."""
        return _mode(self.measure)

    def check(self, name: str, labels: Array, shape: Dims) -> None:
        """Refuse labels that cannot suit outputs of this shape. Of a user's function, only a call can tell."""
        kind = getattr(self.measure, "func", self.measure)
        if kind is _custom or None in shape:
            return
        size, given = math.prod(shape), math.prod(labels.shape[1:])
        if given != size and (kind is _error or not shape or given * features(shape) != size):
            raise ValueError(
                f"{self.key} needs labels like the outputs {text(shape)}, but {name} has shape {labels.shape}"
            )


def _per_output(argument: str, given: Any, net: Network) -> list[Any]:
    names, labelled = net._output_names(), [scorer.takes_labels for scorer in net._scorers()]
    usable = [name for name, has in zip(names, labelled, strict=True) if has]
    if not isinstance(given, Mapping):
        given = dict.fromkeys(usable or names, given)
    for name, entries in given.items():
        if not isinstance(entries, list | tuple | None):
            raise TypeError(f"{argument} must be a list, or a dict of lists by output; got {entries!r}")
        if entries and name not in usable:
            raise ValueError(f"{argument} must be for output layers with labels, which are {usable}; got {name!r}")
    return [given.get(name) or () for name in names]


def resolve(net: Network, metrics: Any, weighted_metrics: Any) -> list[Metric]:
    """The metrics of a run, each with a key of its own in the logs.

    A weighted metric's key starts with "weighted_" if it is also a plain one. Other repeats are numbered.
    """
    names, found = net._output_names(), dict[str, Metric]()
    taken = {"loss", "batch", "size", "lr", *(f"{name}_loss" for name in names)}
    for weighted, (argument, given) in enumerate({"metrics": metrics, "weighted_metrics": weighted_metrics}.items()):
        for output, entries in enumerate(_per_output(argument, given, net)):
            prefix = f"{names[output]}_" * (len(names) > 1)
            for name, measure in map(functools.partial(_measure, argument), entries):
                stem = key = prefix + "weighted_" * (weighted and prefix + name in found) + name
                repeats = 0
                while key in taken:
                    key = f"{stem}_{(repeats := repeats + 1)}"
                taken.add(key)
                found[key] = Metric(key, output, measure, bool(weighted))
    return list(found.values())
