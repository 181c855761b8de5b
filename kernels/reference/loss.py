"""The losses. Only Huber's has a gradient here; the others' are defined as the derivatives of these values."""

import math
from typing import Any

import numpy as np

from ._arrays import Array, double
from .softmax import log_softmax

_DEFAULT = "mean_by_nonzero_weight_count"


def _times(weight: Array | float, value: Array) -> Array:
    """`weight * value`, in which a zero weight hides a NaN or an infinity."""
    return weight * np.where(np.equal(weight, 0), 0, value)


def _weights_and_divisor(weights: Array | float | None, shape: tuple[int, ...], reduction: str) -> tuple[Array, float]:
    w = double(1 if weights is None else weights)
    w = np.broadcast_to(w.reshape(()) if w.size == 1 else w, shape)
    means: dict[str, Any] = {
        "mean": w.size,
        "mean_by_weight": math.fsum(w.flat),
        "mean_by_nonzero_weight_count": np.count_nonzero(w),
    }
    return w, float(means.get(reduction, 1))


def _multilabel(a: Array, y: Array) -> Array:
    pairs = y[:, :, None] * (1 - y)[:, None]  # of a positive column and a negative one
    total, count = _times(pairs, np.exp(a[:, None] - a[:, :, None])).sum(axis=(1, 2)), pairs.sum(axis=(1, 2))
    return total / np.where(count == 0, 1, count)


def _f_measure(a: Array, y: Array, beta: float) -> Array:
    hits, false_alarms, misses = (a * y).sum(), (a * (1 - y)).sum(), ((1 - a) * y).sum()
    divisor = (1 + beta**2) * hits + beta**2 * misses + false_alarms
    return np.array(1 - (1 + beta**2) * hits / divisor if divisor else 0.0)


def _mixture_density(a: Array, y: Array) -> Array:
    width = y.shape[1]
    parts = a.shape[1] // (width + 2)
    logits, log_deviations, means = np.split(a, [parts, 2 * parts], axis=1)
    errors = means.reshape(len(a), parts, width, *a.shape[2:]) - y[:, None]
    log_densities = -(errors**2).sum(axis=2) / 2 / np.exp(2 * log_deviations) - width * (
        log_deviations + np.log(2 * np.pi) / 2
    )
    return -np.logaddexp.reduce(log_softmax(logits, 1) + log_densities, axis=1)


def _unreduced(
    name: str, a: Array, y: Array, from_logits: bool = False, delta: float = 1.0, beta: float = 1.0,
    class_weights: Array | None = None,
) -> Array:  # fmt: skip
    error, eps = np.abs(a - y) if a.shape == y.shape else a, 1e-5
    match name, from_logits:
        case "huber", _:
            return np.where(error < delta, error**2 / 2, delta * (error - delta / 2))
        case "mse", _:
            return error**2
        case "mae", _:
            return error
        case "mape", _:
            return 100 * error / np.abs(y)
        case "msle", _:
            return np.log((1 + a) / (1 + y)) ** 2
        case "xent", False:
            p = np.clip(a, eps, 1 - eps)
            return -y * np.log(p) - (1 - y) * np.log(1 - p)
        case "xent", True:
            return _times(y, np.logaddexp(0, -a)) + _times(1 - y, np.logaddexp(0, a))
        case "hinge" | "squared_hinge", _:
            return np.maximum(1 - y * a, 0) ** (1 if name == "hinge" else 2)
        case "poisson", _:
            return np.exp(a) - _times(y, a) if from_logits else a - _times(y, np.log(a))
        case "wasserstein", _:
            return y * a
        case "mcxent", _:
            if class_weights is not None:
                y = y * double(class_weights).reshape(-1, *[1] * (a.ndim - 2))
            return -_times(y, log_softmax(a, 1) if from_logits else np.log(np.clip(a, 1e-10, 1))).sum(axis=1)
        case "kl_divergence", False:
            return (np.clip(y, eps, 1) * np.log(np.clip(y, eps, 1) / np.clip(a, eps, 1))).sum(axis=1)
        case "kl_divergence", True:
            return _times(y, np.log(y) - log_softmax(a, 1)).sum(axis=1)
        case "cosine_proximity", _:
            norms = [np.maximum(np.linalg.norm(x, axis=1), eps) for x in (a, y)]
            return -(a * y).sum(axis=1) / norms[0] / norms[1]
        case "multilabel", _:
            return _multilabel(a, y)
        case "fmeasure", _:
            return _f_measure(a[:, -1], y[:, -1], beta)
        case "mixture_density", _:
            return _mixture_density(a, y)
    raise ValueError(f"there is no loss {name!r}")


def loss(
    name: str, predictions: Array, labels: Array, weights: Array | float | None = None, *, reduction: str = _DEFAULT,
    **options: Any,
) -> Array:  # fmt: skip
    if labels.dtype.kind != "f":
        labels = np.moveaxis(np.eye(predictions.shape[1])[labels], -1, 1)
    with np.errstate(all="ignore"):
        values = _unreduced(name, double(predictions), double(labels), **options)
    w, divisor = _weights_and_divisor(weights, values.shape, reduction)
    if reduction == "none":
        return np.asarray(_times(w, values))
    return np.array(_times(w, values).sum() / divisor if divisor else 0.0)


def softmax_cross_entropy(logits: Array, labels: Array, weights: Array | float | None = None, **options: Any) -> Array:
    return loss("mcxent", logits, labels, weights, from_logits=True, **options)


def huber_loss(predictions: Array, labels: Array, weights: Array | float | None = None, **options: Any) -> Array:
    return loss("huber", predictions, labels, weights, **options)


def huber_loss_backward(
    predictions: Array, labels: Array, weights: Array | float | None = None, *, delta: float = 1.0,
    reduction: str = _DEFAULT, dloss: Array | float = 1.0,
) -> tuple[Array, Array, Array]:  # fmt: skip
    w, divisor = _weights_and_divisor(weights, labels.shape, reduction)
    scale = double(dloss) / divisor if divisor else 0.0
    dpredictions = _times(w * scale, np.clip(double(predictions) - labels, -delta, delta))
    values = huber_loss(predictions, labels, delta=delta, reduction="none")
    values = np.where((w == 0) & ~np.isfinite(values), 0, values)
    if reduction == "mean_by_weight":
        values = values - huber_loss(predictions, labels, weights, delta=delta, reduction=reduction)
    shape = np.shape(1 if weights is None else weights)
    axes = tuple(i for i, n in enumerate(shape) if n == 1) if np.prod(shape) != 1 else None
    return dpredictions, -dpredictions, _times(scale, values).sum(axis=axes).reshape(shape)
