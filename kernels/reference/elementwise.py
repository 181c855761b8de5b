"""PReLU."""

import numpy as np

from ._arrays import Array, double


def prelu(x: Array, weight: Array) -> Array:
    slopes = weight.reshape(-1, *[1] * (x.ndim - 2)) if weight.ndim == 1 else weight
    return np.where(x > 0, double(x), double(x) * slopes)
