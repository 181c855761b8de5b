"""Softmax."""

import numpy as np

from ._arrays import Array, double


def log_softmax(x: Array, axis: int) -> Array:
    shifted = double(x) - x.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax(x: Array, *, axis: int = -1) -> Array:
    return np.exp(log_softmax(x, axis))


def softmax_backward(dy: Array, y: Array, *, axis: int = -1) -> Array:
    return y * (double(dy) - (double(dy) * y).sum(axis=axis, keepdims=True))
