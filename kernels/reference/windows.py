"""Convolution and pooling: each is a loop over the taps of the window, on strided views of a padded input."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, channel_sums, double, per_channel
from .elementwise import epilogue, epilogue_backward


def _each(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] * rank


class _Windows:
    def __init__(
        self,
        x: Array,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> None:
        rank = x.ndim - 2
        options = (_each(v, rank) for v in (kernel_size, stride or kernel_size, padding, dilation))
        self.pads, self.overhang, views = [(0, 0), (0, 0)], [(0, 0), (0, 0)], []
        for size, taps, step, pad, spacing in zip(x.shape[2:], *options, strict=True):
            span = (taps - 1) * spacing + 1
            total = max((math.ceil(size / step) - 1) * step + span - size, 0)
            named = {"valid": (0, 0), "causal": (span - 1, 0), "same": (total // 2, total - total // 2)}
            before, after = named[pad] if isinstance(pad, str) else _each(pad, 2)
            starts = list(range(0, before + size + after - span + (step if ceil_mode else 1), step))
            if ceil_mode and starts[-1] >= before + size:
                starts.pop()
            self.pads.append((before, after))
            self.overhang.append((0, max(starts[-1] + span - (before + size + after), 0)))
            views.append([slice(t * spacing, t * spacing + starts[-1] + 1, step) for t in range(taps)])
        self.taps = [(slice(None), slice(None), *view) for view in itertools.product(*views)]  # in row-major order
        self.inside = tuple(slice(before, before + n) for (before, _), n in zip(self.pads, x.shape, strict=True))

    def pad(self, x: Array, value: float = 0.0, beyond: float = 0.0) -> Array:
        return np.pad(np.pad(double(x), self.pads, constant_values=value), self.overhang, constant_values=beyond)


def _grouped(array: Array, groups: int) -> Array:
    """(N, C, *spatial) as (N, groups, C / groups, pixels)."""
    return array.reshape(len(array), groups, array.shape[1] // groups, math.prod(array.shape[2:]))


def conv(
    x: Array, w: Array, bias: Array | None = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1, activation: Any = None, operands: Sequence[Any] = (),
) -> Array:  # fmt: skip
    windows = _Windows(x, w.shape[2:], stride, padding, dilation)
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
    windows = _Windows(x, w.shape[2:], stride, padding, dilation)
    padded, filters = windows.pad(x), double(w).reshape(groups, len(w) // groups, w.shape[1], -1)
    dx, dw = np.zeros(padded.shape), np.zeros(filters.shape)
    for t, tap in enumerate(windows.taps):
        dx[tap] += (filters[..., t].mT @ _grouped(dz, groups)).reshape(dx[tap].shape)
        dw[..., t] = (_grouped(dz, groups) @ _grouped(padded[tap], groups).mT).sum(axis=0)
    return dx[windows.inside], dw.reshape(w.shape), channel_sums(dz), *doperands


def _candidates(windows: _Windows, x: Array) -> Array:
    padded = windows.pad(x, -np.inf, -np.inf)
    return np.stack([padded[tap] for tap in windows.taps])


def max_pool(x: Array, kernel_size: Any, **options: Any) -> Array:
    return _candidates(_Windows(x, kernel_size, **options), x).max(axis=0)


def max_pool_backward(dy: Array, x: Array, kernel_size: Any, **options: Any) -> Array:
    windows = _Windows(x, kernel_size, **options)
    winner, dx = _candidates(windows, x).argmax(axis=0), windows.pad(np.zeros(x.shape))
    for t, tap in enumerate(windows.taps):
        dx[tap] += np.where(winner == t, dy, 0)
    return dx[windows.inside]


def _divisors(windows: _Windows, x: Array, count_include_pad: bool) -> Any:
    counted = windows.pad(np.ones(x.shape), float(count_include_pad))
    return sum(counted[tap] for tap in windows.taps)


def avg_pool(x: Array, kernel_size: Any, *, count_include_pad: bool = True, **options: Any) -> Array:
    windows = _Windows(x, kernel_size, **options)
    padded = windows.pad(x)
    return sum(padded[tap] for tap in windows.taps) / _divisors(windows, x, count_include_pad)


def avg_pool_backward(
    dy: Array, x: Array, kernel_size: Any, *, count_include_pad: bool = True, **options: Any
) -> Array:
    windows = _Windows(x, kernel_size, **options)
    dx, share = windows.pad(np.zeros(x.shape)), dy / _divisors(windows, x, count_include_pad)
    for tap in windows.taps:
        dx[tap] += share
    return dx[windows.inside]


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


def lp_pool(x: Array, p: float, kernel_size: Any, **options: Any) -> Array:
    windows = _Windows(x, kernel_size, **options)
    return sum(abs(windows.pad(x)[tap]) ** p for tap in windows.taps) ** (1 / p)


def upsample(x: Array, scale_factor: Any) -> Array:
    for axis, factor in enumerate(_each(scale_factor, x.ndim - 2), 2):
        x = np.repeat(x, factor, axis)
    return double(x)
