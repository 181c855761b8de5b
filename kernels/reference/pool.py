"""Max, average and p-norm pooling, as loops over the taps of the window."""

from typing import Any

import numpy as np

from ._arrays import Array
from ._windows import Windows


def _candidates(windows: Windows, x: Array) -> Array:
    padded = windows.pad(x, -np.inf, -np.inf)
    return np.stack([padded[tap] for tap in windows.taps])


def max_pool(x: Array, kernel_size: Any, **options: Any) -> Array:
    return _candidates(Windows(x, kernel_size, **options), x).max(axis=0)


def max_pool_backward(dy: Array, x: Array, kernel_size: Any, **options: Any) -> Array:
    windows = Windows(x, kernel_size, **options)
    winner, dx = _candidates(windows, x).argmax(axis=0), windows.pad(np.zeros(x.shape))
    for t, tap in enumerate(windows.taps):
        dx[tap] += np.where(winner == t, dy, 0)
    return dx[windows.inside]


def _divisors(windows: Windows, x: Array, count_include_pad: bool) -> Any:
    counted = windows.pad(np.ones(x.shape), float(count_include_pad))
    return sum(counted[tap] for tap in windows.taps)


def avg_pool(x: Array, kernel_size: Any, *, count_include_pad: bool = True, **options: Any) -> Array:
    windows = Windows(x, kernel_size, **options)
    padded = windows.pad(x)
    return sum(padded[tap] for tap in windows.taps) / _divisors(windows, x, count_include_pad)


def avg_pool_backward(
    dy: Array, x: Array, kernel_size: Any, *, count_include_pad: bool = True, **options: Any
) -> Array:
    windows = Windows(x, kernel_size, **options)
    dx, share = windows.pad(np.zeros(x.shape)), dy / _divisors(windows, x, count_include_pad)
    for tap in windows.taps:
        dx[tap] += share
    return dx[windows.inside]


def lp_pool(x: Array, p: float, kernel_size: Any, **options: Any) -> Array:
    windows = Windows(x, kernel_size, **options)
    return sum(abs(windows.pad(x)[tap]) ** p for tap in windows.taps) ** (1 / p)
