"""Transposed convolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, double, per_channel
from .epilogue import epilogue


def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    dilation: Any = 1, groups: int = 1, activation: Any = None, operands: Sequence[Any] = (),
) -> Array:  # fmt: skip
    """Each input adds the kernel, times its value, to the result. An option is one integer, or one for each axis."""
    stride, padding, dilation = (np.broadcast_to(option, x.ndim - 2) for option in (stride, padding, dilation))
    spans = (np.array(x.shape[2:]) - 1) * stride + 1
    sizes = spans + (np.array(w.shape[2:]) - 1) * dilation + output_padding
    y = np.zeros((len(x), groups, w.shape[1], *sizes))
    inputs, weights = double(x).reshape(len(x), groups, -1, *x.shape[2:]), double(w).reshape(groups, -1, *w.shape[1:])
    for tap in np.ndindex(w.shape[2:]):
        places: Any = ..., *map(slice, tap * dilation, tap * dilation + spans, stride)
        y[places] += np.einsum("ngc...,gck->ngk...", inputs, weights[:, :, :, *tap])
    places = ..., *map(slice, padding, sizes - padding)
    y = y.reshape(len(x), -1, *sizes)[places]
    return epilogue(y + per_channel(bias, 0, y.ndim), activation, operands)
