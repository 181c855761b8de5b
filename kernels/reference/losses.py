"""Softmax and its cross-entropy."""

import numpy as np

from ._arrays import Array, double


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = double(x) - x.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax(x: Array, *, axis: int = -1) -> Array:
    return np.exp(_log_softmax(x, axis))


def softmax_backward(dy: Array, y: Array, *, axis: int = -1) -> Array:
    return y * (double(dy) - (double(dy) * y).sum(axis=axis, keepdims=True))


def _targets(logits: Array, labels: Array) -> Array:
    return double(labels if labels.dtype.kind == "f" else np.moveaxis(np.eye(logits.shape[1])[labels], -1, 1))


def softmax_cross_entropy(logits: Array, labels: Array, *, reduction: str = "mean") -> Array:
    targets = _targets(logits, labels)
    losses = -(targets * np.where(targets == 0, 0, _log_softmax(logits, 1))).sum(axis=1)
    return losses if reduction == "none" else losses.sum() / (max(losses.size, 1) if reduction == "mean" else 1)


def softmax_cross_entropy_backward(
    logits: Array, labels: Array, *, reduction: str = "mean", dloss: Array | float = 1.0
) -> Array:
    targets = _targets(logits, labels)
    mass = targets.sum(axis=1)
    upstream = np.broadcast_to(double(dloss), mass.shape) / (max(mass.size, 1) if reduction == "mean" else 1)
    return (softmax(logits, axis=1) * mass[:, None] - targets) * upstream[:, None]
