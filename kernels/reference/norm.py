"""Layer, RMS, group and local response normalisation."""

import math

import numpy as np

from ._arrays import Array, double, per_channel
from .activation import activate


def _over_rms(x: Array, eps: float) -> Array:
    """x over its root mean square along the last axis, with 0 / 0 = 0."""
    rms = np.sqrt((x**2).mean(-1, keepdims=True) + eps)
    return x / np.where(rms == 0, np.inf, rms)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Array:
    unit = _over_rms(double(x) - double(x).mean(-1, keepdims=True), eps)
    return activate(unit * (1 if weight is None else weight) + (0 if bias is None else bias), activation)


def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float | None = None, activation: str | None = None
) -> Array:
    computed = np.float64 if x.dtype == np.float64 else np.float32
    unit = _over_rms(double(x), float(np.finfo(computed).eps) if eps is None else eps)
    return activate(unit * (1 if weight is None else weight), activation)


def group_norm(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Array:
    unit = layer_norm(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), eps=eps).reshape(x.shape)
    return activate(unit * per_channel(weight, 1, x.ndim) + per_channel(bias, 0, x.ndim), activation)


def local_response_norm(x: Array, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Array:
    windows = [double(x)[:, max(c - size // 2, 0) : c + (size + 1) // 2] for c in range(x.shape[1])]
    return x / (k + alpha / size * np.stack([(window**2).sum(1) for window in windows], 1)) ** beta
