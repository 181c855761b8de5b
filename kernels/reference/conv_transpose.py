"""Transposed convolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, double, per_channel
from .epilogue import epilogue


def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, stride: int = 1, padding: int = 0, output_padding: int = 0,
    dilation: int = 1, groups: int = 1, activation: Any = None, operands: Sequence[Any] = (),
) -> Array:  # fmt: skip
    """Each input adds the kernel, times its value, to the result. Options are one integer for all axes."""
    spans = [(n - 1) * stride + 1 for n in x.shape[2:]]
    sizes = [span + (k - 1) * dilation + output_padding for span, k in zip(spans, w.shape[2:], strict=True)]
    y = np.zeros((len(x), groups, w.shape[1], *sizes))
    inputs, weights = double(x).reshape(len(x), groups, -1, *x.shape[2:]), double(w).reshape(groups, -1, *w.shape[1:])
    for tap in np.ndindex(w.shape[2:]):
        places: Any = (
            ...,
            *(slice(t * dilation, t * dilation + span, stride) for t, span in zip(tap, spans, strict=True)),
        )
        y[places] += np.einsum("ngc...,gck->ngk...", inputs, weights[:, :, :, *tap])
    places = ..., *(slice(padding, size - padding) for size in sizes)
    y = y.reshape(len(x), -1, *sizes)[places]
    return epilogue(y + per_channel(bias, 0, y.ndim), activation, operands)
