"""Convolution, as a loop over the taps of the window."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, channel_sums, double, per_channel
from ._windows import Windows
from .epilogue import epilogue, epilogue_backward


def _grouped(array: Array, groups: int) -> Array:
    """(N, C, *spatial) as (N, groups, C / groups, pixels)."""
    return array.reshape(len(array), groups, array.shape[1] // groups, math.prod(array.shape[2:]))


def conv(
    x: Array, w: Array, bias: Array | None = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1, activation: Any = None, operands: Sequence[Any] = (),
) -> Array:  # fmt: skip
    windows = Windows(x, w.shape[2:], stride, padding, dilation)
    padded, filters = windows.pad(x), double(w).reshape(groups, len(w) // groups, w.shape[1], -1)
    y = sum(filters[..., t] @ _grouped(padded[tap], groups) for t, tap in enumerate(windows.taps))
    shape = len(x), len(w), *padded[windows.taps[0]].shape[2:]
    return epilogue(np.reshape(y, shape) + per_channel(bias, 0, x.ndim), activation, operands)


def conv_backward(
    dy: Array, x: Array, w: Array, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    bias: Array | None = None, activation: Any = None, operands: Sequence[Any] = (),
) -> tuple[Array, ...]:  # fmt: skip
    z = conv(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    dz, *doperands = epilogue_backward(dy, z, activation, operands)
    windows = Windows(x, w.shape[2:], stride, padding, dilation)
    padded, filters = windows.pad(x), double(w).reshape(groups, len(w) // groups, w.shape[1], -1)
    dx, dw = np.zeros(padded.shape), np.zeros(filters.shape)
    for t, tap in enumerate(windows.taps):
        dx[tap] += (filters[..., t].mT @ _grouped(dz, groups)).reshape(dx[tap].shape)
        dw[..., t] = (_grouped(dz, groups) @ _grouped(padded[tap], groups).mT).sum(axis=0)
    return dx[windows.inside], dw.reshape(w.shape), channel_sums(dz), *doperands
