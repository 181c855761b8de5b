"""Nearest-neighbour upsampling."""

from typing import Any

import numpy as np

from ._arrays import Array, double
from ._windows import per_axis


def upsample(x: Array, scale_factor: Any) -> Array:
    for axis, factor in enumerate(per_axis(scale_factor, x.ndim - 2), 2):
        x = np.repeat(x, factor, axis)
    return double(x)
