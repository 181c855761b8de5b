"""Array helpers of the reference."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


def double(value: Any) -> Array:
    return np.asarray(value, np.float64)


def per_channel(value: Any, default: float, ndim: int) -> Array:
    """A vector, or `default` if it is None, shaped to broadcast along axis 1."""
    return double(default if value is None else value).reshape(-1, *[1] * (ndim - 2))


def channel_sums(value: Array) -> Array:
    return value.sum(axis=(0, *range(2, value.ndim)))
