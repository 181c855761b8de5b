"""Scaled dot-product attention."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array, double


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    score: Callable[..., Any] | None = None,
) -> tuple[Array, Array]:
    """The result and each query's logsumexp, without dropout. A score function is called with NumPy arrays."""
    k, v = (np.repeat(double(array), q.shape[1] // max(array.shape[1], 1), axis=1) for array in (k, v))
    scores = double(q) @ k.mT * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    head, i, j = np.indices(scores.shape[1:], np.float64, sparse=True)
    if score is not None:
        count = sum(p.default is p.empty for p in inspect.signature(score).parameters.values())
        scores = np.broadcast_to(double(score(*(scores, i, j, head)[:count])), scores.shape)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(j <= i, scores, -np.inf)
    largest = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    sees_nothing = largest == -np.inf
    weights = np.exp(scores - np.where(sees_nothing, 0, largest))
    total = np.where(sees_nothing, 1, weights.sum(axis=-1, keepdims=True))
    return weights / total @ v, (largest + np.log(total))[..., 0]
