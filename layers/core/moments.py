"""Batch normalisation where the batch is not simply the array at hand.

A mask may hide some of the array, and other processes may have further rows. Both are handled alike: the mean and
variance are measured first and given to the kernel as constants, and so are the two sums that dx needs.
Arrays are (N, C, ...), and a mask broadcasts against them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.kernels.math import maximum, where
from hotloop.kernels.ops import batch_norm, mapping, sums
from hotloop.kernels.ops.batch_norm import BatchNormGradients

from . import context


class Moments(NamedTuple):
    """Each channel's statistics of the values that are present in the whole batch. Without any, all three are 0."""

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
    shift, spread = batch_norm.channel_moments(deviations)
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
    """The batch's moments; or None if the batch is x as it stands, which the kernel measures while it normalises."""
    peers = context.peers()
    if mask is not None:
        local = _of_present(x, mask)
    elif peers is None:
        return None
    else:
        local = Moments(np.full(1, x.size // x.shape[1], x.dtype), *batch_norm.channel_moments(x))
    return local if peers is None else _merged(local, peers)


def backward(
    dy: Array, x: Array, weight: Any, bias: Any, moments: Moments, mask: Array | None, *, needs: Any,
    eps: float = 1e-5, activation: ActivationLike = None, out: Any = None,
) -> BatchNormGradients:  # fmt: skip
    """`kernels.batch_norm_backward` with given moments. Where the mask hides, x must be finite and dy zero.

    The gradients of the weight and the bias are sums over this process's rows, like those of any other layer.
    """
    count, mean, var, peers = moments
    found = kernels.batch_norm_backward(
        dy, x, weight, bias, mean=mean, var=var, eps=eps, activation=activation, training=False,
        needs=(False, needs[0] or needs[1], needs[0] or needs[2]), out=out,
    )  # fmt: skip
    if not needs[0]:
        return found
    totals: Any = found[1:]
    places = float(x.size // x.shape[1])
    if peers is None:
        totals = [mapping.evaluate(lambda t, n, places: t * places / maximum(n, 1), t, count, places) for t in totals]
    else:
        totals = (np.sum(peers.gathered(np.array(totals)), 0, float) * places / np.maximum(count, 1)).astype(x.dtype)
    dx = batch_norm.input_gradient(dy, x, weight, bias, mean, var, totals[0], totals[1], eps, activation)
    return found._replace(dx=dx if mask is None else mapping.evaluate(mapping.masked, mask, dx, out=dx))
