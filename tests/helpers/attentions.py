"""Operands for attention; its passes as the tests of 16 bits take them, and the same in float64."""

import math

import numpy as np
import torch
from support import leaves, normal, with_gradients

from hotloop import kernels
from hotloop.kernels import math as m


def operands(rng, dtype, n, heads, groups, queries, keys, features, value_features, layout=None):
    """q, k, v and dy."""
    shapes = (heads, queries, features), (groups, keys, features), (groups, keys, value_features)
    return [normal(rng, dtype, n, *shape, layout=layout) for shape in (*shapes, (heads, queries, value_features))]


def is_additive(mask):
    return mask is not None and mask.dtype != bool


def both_passes(q, k, v, dy, mask=None, **options):
    """logsumexp, y, and the gradients of q, k, v and of a mask that is additive."""
    y, logsumexp = kernels.attention(q, k, v, mask, **options)
    needs = True, True, True, is_additive(mask)
    gradients = kernels.attention_backward(dy, q, k, v, mask, y=y, logsumexp=logsumexp, needs=needs, **options)
    return logsumexp, y, *gradients[: sum(needs)]


def soft_cap(s, i, j):
    return 3 * m.tanh(s / 3) - 0.01 * abs(i - j)


def in_float64(q, k, v, dy, mask=None, causal=False, score=None, dropout=0.0, seed=None):
    """The results of `both_passes`, by PyTorch. The one score function is `soft_cap`."""
    inputs = leaves(q, k, v, *[mask] * is_additive(mask))
    keys, values = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in inputs[1:3])
    scores, i, j = inputs[0] @ keys.mT / math.sqrt(q.shape[3]), torch.arange(q.shape[2]), torch.arange(k.shape[2])
    if score:
        scores = 3 * (scores / 3).tanh() - 0.01 * (i[:, None] - j).abs().double()
    if mask is not None:
        scores = scores + inputs[3] if is_additive(mask) else scores.where(torch.from_numpy(mask.copy()), -math.inf)
    if causal:
        scores = scores.where(j <= i[:, None], -math.inf)
    sees_keys = (scores > -math.inf).any(-1, keepdim=True)
    weights = scores.where(sees_keys, 0).softmax(-1) * sees_keys
    if dropout:
        is_kept = kernels.dropout(np.ones(scores.shape, np.float32), dropout, seed=seed) != 0
        weights = weights * torch.from_numpy(is_kept / (1 - dropout))
    return scores.logsumexp(-1), *with_gradients(weights @ values, inputs, dy)
