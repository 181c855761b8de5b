"""Metrics: functions from a batch's labels and predictions to their mean over that batch."""

from collections.abc import Callable, Sequence

from hotloop.kernels import checks
from hotloop.kernels.checks import Array
from hotloop.layers import MultiLayerNetwork

Metric = Callable[[MultiLayerNetwork, Array, Array], float]


def accuracy(net: MultiLayerNetwork, labels: Array, predictions: Array) -> float:
    """The share of right classes; or of right columns, where each is a yes or a no."""
    threshold = net.output_layer.objective.threshold
    if threshold is not None and labels.ndim == 2:
        return float(((predictions > threshold) == (labels > threshold)).mean())
    classes = labels if labels.ndim == 1 else labels.argmax(axis=1)
    return float((predictions.argmax(axis=1) == classes).mean())


_METRICS: dict[str, Metric] = {"accuracy": accuracy}


def resolve(names: Sequence[str] | None) -> dict[str, Metric]:
    if not isinstance(names, list | tuple | None):
        raise TypeError(f"metrics must be a list of names, got {names!r}")
    return {name: _METRICS[checks.choice("each of metrics", name, list(_METRICS))] for name in names or ()}
