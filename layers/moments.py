"""Batch normalisation where the batch is not simply the array at hand.

A mask may hide some of the array, and other processes may have further rows. Both are handled alike: the mean and
variance are measured first and given to the kernel as constants, and their part of the gradient is added afterwards.
Arrays are (N, C, ...), and a mask broadcasts against them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hotloop import kernels
from hotloop.kernels import devices, mapping, normalization, sums
from hotloop.kernels.checks import Array
from hotloop.kernels.math import maximum, sqrt, where
from hotloop.kernels.normalization import BatchNormGradients

from . import context


class Moments(NamedTuple):
    """For each channel, of the values that are present in the whole batch. Without any, all three are 0."""

    counts: Array  # may be one for all channels
    mean: Array
    var: Array
    peers: context.Peers | None = None  # whose rows they include


def _by_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def filled(x: Array, mask: Array, values: Array) -> Array:
    """x with a value for each channel in place of what is hidden."""
    return mapping.evaluate(lambda x, mask, value: where(mask, x, value), x, mask, _by_channel(values, x))


def _of_present(x: Array, mask: Array) -> Moments:
    """The kernel measures the deviations from a first estimate of the mean, with zeros for the hidden ones."""
    places, others = x.size // x.shape[1], (0, *range(2, x.ndim))
    repeats = places / math.prod(mask.shape[axis] for axis in others)
    count = mapping.evaluate(lambda n, repeats: n * repeats, devices.converted(mask.sum(axis=others), x), repeats)
    total = sums.per_channel(mapping.evaluate(mapping.masked, mask, x))
    estimate = mapping.evaluate(lambda total, n: total / maximum(n, 1), total, count)
    deviations = mapping.evaluate(lambda x, mask, mean: where(mask, x - mean, 0), x, mask, _by_channel(estimate, x))
    shift, spread = normalization.channel_moments(deviations)
    ratio = mapping.evaluate(lambda n, places: places / maximum(n, 1), count, float(places))
    mean = mapping.evaluate(kernels.math.fma, shift, ratio, estimate)
    var = mapping.evaluate(lambda m, v, ratio: maximum((v + m * m * (1 - ratio)) * ratio, 0), shift, spread, ratio)
    return Moments(count, mean, var)


def _merged(local: Moments, peers: context.Peers) -> Moments:
    """Every process merges the same numbers in the same order, in float64, and so gets the same bits."""
    shares = np.array(peers.gathered(np.array(np.broadcast_arrays(*local[:3]))), float)
    counts, means, variances = shares.swapaxes(0, 1)
    weights = counts / np.maximum(count := counts.sum(0), 1)
    mean = (weights * means).sum(0)
    var = (weights * (variances + (means - mean) ** 2)).sum(0)
    dtype = local.mean.dtype
    return Moments(count.astype(dtype), mean.astype(dtype), var.astype(dtype), peers)


def measure(x: Array, mask: Array | None) -> Moments | None:
    """None if the batch is x as it stands, which the kernel measures while it normalises."""
    peers = context.peers()
    if mask is not None:
        local = _of_present(x, mask)
    elif peers is None:
        return None
    else:
        local = Moments(np.full(1, x.size // x.shape[1], x.dtype), *normalization.channel_moments(x))
    return local if peers is None else _merged(local, peers)


def backward(
    dy: Array, x: Array, weight: Any, bias: Any, moments: Moments, mask: Array | None, *, needs: Any,
    eps: float = 1e-5, **options: Any,
) -> BatchNormGradients:  # fmt: skip
    """As `kernels.batch_norm_backward`. Where the mask hides, x must be finite and dy zero.

    The gradients of the weight and the bias are sums over this process's rows, like those of any other layer.
    """
    count, mean, var, peers = moments
    dx, dweight, dbias = found = kernels.batch_norm_backward(
        dy, x, weight, bias, mean=mean, var=var, eps=eps, training=False,
        needs=(needs[0], needs[0] or needs[1], needs[0] or needs[2]), **options,
    )  # fmt: skip
    if dx is None:
        return found
    totals: Any = dweight, dbias
    if peers is not None:
        totals = np.sum(peers.gathered(np.array(totals)), 0, float).astype(x.dtype)
    operands = var, 1.0 if weight is None else weight, count, eps
    share = mapping.evaluate(lambda var, weight, n, eps: weight / sqrt(var + eps) / maximum(n, 1), *operands)
    slope = mapping.evaluate(lambda total, share, var, eps: total * share / sqrt(var + eps), totals[0], share, var, eps)
    level = mapping.evaluate(lambda total, share: total * share, totals[1], share)
    mapping.evaluate(
        lambda dx, x, mask, mean, slope, level: where(mask, dx - ((x - mean) * slope + level), 0),
        dx, x, 1.0 if mask is None else mask, *(_by_channel(vector, x) for vector in (mean, slope, level)), out=dx,
    )  # fmt: skip
    return found
