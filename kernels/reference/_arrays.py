"""Array helpers of the reference."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


def double(value: Any) -> Array:
    return np.asarray(value, np.float64)


def per_channel(value: Any, default: float, ndim: int) -> Array:
    """A vector, or `default` if it is None, shaped to broadcast along axis 1."""
    return double(default if value is None else value).reshape(-1, *[1] * (ndim - 2))


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """A gradient, summed over the axes along which an array of this shape was broadcast."""
    gradient = gradient.sum(axis=tuple(range(gradient.ndim - len(shape))))
    return double(gradient.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True))


def channel_sums(value: Array) -> Array:
    return value.sum(axis=(0, *range(2, value.ndim)))
