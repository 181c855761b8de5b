"""Batch normalisation."""

import numpy as np

from ._arrays import Array, channel_sums, double, per_channel
from .activation import activate, activate_backward


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    mean: Array | None = None,
    var: Array | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> tuple[Array, Array, Array]:
    x = double(x)
    if mean is None or var is None:
        others = (0, *range(2, x.ndim))
        mean, var = x.mean(axis=others), x.var(axis=others)
    normalised = (x - per_channel(mean, 0, x.ndim)) / np.sqrt(per_channel(var, 1, x.ndim) + eps)
    return activate(normalised * per_channel(weight, 1, x.ndim) + per_channel(bias, 0, x.ndim), activation), mean, var


def batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    mean: Array,
    var: Array,
    eps: float = 1e-5,
    activation: str | None = None,
    training: bool = True,
) -> tuple[Array, Array, Array]:
    normalised = batch_norm(x, mean=mean, var=var, eps=eps)[0]
    dz = activate_backward(dy, batch_norm(x, weight, bias, mean=mean, var=var, eps=eps)[0], activation)
    dweight, dbias = channel_sums(dz * normalised), channel_sums(dz)
    if training:
        dz = dz - (per_channel(dbias, 0, x.ndim) + normalised * per_channel(dweight, 0, x.ndim)) * x.shape[1] / x.size
    return dz * per_channel(weight, 1, x.ndim) / np.sqrt(per_channel(var, 1, x.ndim) + eps), dweight, dbias
