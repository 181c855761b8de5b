"""Scaled dot-product attention, in memory that grows with the lengths of the sequences and not with their product."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.dtypes import described
from hotloop.kernels.core.problems import Attention, Noise
from hotloop.kernels.core.views import backend_of, computed
from hotloop.kernels.formulas import random
from hotloop.kernels.formulas.attention import ScoreFunction, traced_score

from .dispatch import planned


class AttentionResult(NamedTuple):
    y: Array
    logsumexp: Array


class AttentionGradients(NamedTuple):
    dq: Array | None
    dk: Array | None
    dv: Array | None
    dmask: Array | None


class MixedMask(NamedTuple):
    """A bridge's `mask`. Unlike a user's, it may be float32 beside operands of 16 bits, as PyTorch's may."""

    array: Array | None


def _checked_operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Array, Array, Array]:
    q = checks.real("q", q, halves="on any device")
    k, v = checks.real("k", k, q), checks.real("v", v, q)
    for name, array, axes in ("q", q, "N, H, T, D"), ("k", k, "N, G, S, D"), ("v", v, "N, G, S, E"):
        if array.ndim != 4:
            raise ValueError(f"{name} must have the four axes ({axes}), got shape {array.shape}")
    batch, heads, _, features = q.shape
    if (k.shape[0], k.shape[3]) != (batch, features):
        raise ValueError(f"k must have shape ({batch}, G, S, {features}), with the N and D of q; got {k.shape}")
    if heads % k.shape[1] if k.shape[1] else heads:
        raise ValueError(f"k must have a number of heads that divides the {heads} of q, got shape {k.shape}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have the (N, G, S) of k, which are {k.shape[:3]}; got shape {v.shape}")
    return q, k, v


def _scores_shape(q: Array, k: Array) -> Shape:
    return *q.shape[:3], k.shape[2]


def _checked_mask(mask: Tensor | None, q: Array, k: Array) -> Array | None:
    mask, wide = (mask.array, layout.widened(q)) if isinstance(mask, MixedMask) else (mask, q)
    if mask is None:
        return None
    array, shape = checks.view("mask", mask), _scores_shape(q, k)
    like = wide if array.dtype == wide.dtype else q
    if array.dtype not in (np.dtype(bool), like.dtype):
        raise TypeError(f"mask must be bool, or {q.dtype.name} like the other arrays; got {described(array.dtype)}")
    if array.ndim > 4 or any(n not in (1, full) for n, full in zip(array.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"mask must broadcast to (N, H, T, S), which are {shape}; got shape {array.shape}")
    return checks.within_reach("mask", array, q) if array.dtype == bool else checks.real("mask", array, like)


def _problem(
    q: Array,
    v: Array,
    causal: bool,
    scale: float | None,
    dropout: float,
    seed: int | None,
    first_row: int,
    score: ScoreFunction | None,
) -> Attention:
    """The checked options, with the sizes that the kernels see: an axis of no features counts as one of zeros."""
    batch, heads, queries, features = q.shape
    _, groups, keys, value_features = v.shape
    dropout = checks.number("dropout", dropout, 0, 1)
    if seed is not None:
        seed = computed(checks.integer, "seed", seed, 0)
    elif dropout:
        raise TypeError(f"seed must be an integer with dropout={dropout}, got None")
    first_row = computed(checks.integer, "first_row", first_row, 0)
    noise = random.keyed(Noise(seed, (batch, heads, queries, keys), 0, first_row)) if dropout else None
    return Attention(
        batch=batch,
        heads=heads,
        groups=groups,
        queries=queries,
        keys=keys,
        features=features or 1,
        value_features=value_features or 1,
        scale=1 / math.sqrt(features or 1) if scale is None else checks.number("scale", scale),
        causal=checks.flag("causal", causal),
        score=None if score is None else traced_score(score),
        dropout=dropout,
        random_key=0 if noise is None else noise.key,
        random_start=0 if noise is None else noise.start,
    )


def _has_contiguous_rows(array: Array) -> bool:
    return array.shape[-1] == 1 or array.strides[-1] == array.itemsize


def _readable(array: Array) -> Array:
    """An input as the kernels take it: with a last axis that is contiguous and not empty."""
    if not array.shape[-1]:
        return layout.zeros((*array.shape[:-1], 1), array)
    return array if _has_contiguous_rows(array) else layout.dense(array, layout.last_axis_fastest(array))


def _output_buffer(out: Array | None, shape: Shape, like: Array, add: bool = False) -> Array:
    """The array for a kernel to overwrite: `out` if that will do, or else a new one. `write_back` follows."""
    if out is not None and not add and _has_contiguous_rows(out):
        return out
    return layout.output_buffer(out, shape, like, layout.last_axis_fastest(like), add)


def _unless_zero(gradient: Array | None, is_zero: bool) -> Array | None:
    """A gradient that is left for the kernel to write. One that is known to be zero, or is empty, is filled here."""
    if gradient is not None and (is_zero or not gradient.size):
        gradient.fill(0)
        return None
    return gradient


def _broadcast(mask: Array | None, q: Array, k: Array) -> Array | None:
    return None if mask is None else np.broadcast_to(mask, _scores_shape(q, k))


@planned("seed", "first_row")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    first_row: int = 0,
    score: ScoreFunction | None = None,
    out: Tensor | None = None,
) -> AttentionResult:
    """`softmax(scale * q @ k.mT + mask) @ v` for q (N, H, T, D), k (N, G, S, D) and v (N, G, S, E), at any strides.

    Returns y (N, H, T, E), in the memory order of q, and the `logsumexp` (N, H, T) of each query's scores, which the
    backward pass needs, and which is float32 for operands of 16 bits. Each H / G neighbouring heads of q share one of
    k and v. `scale` defaults to `1 / sqrt(D)`.

    `mask` broadcasts to (N, H, T, S). It is added to the scores; or it is boolean, and True where a key takes part.
    With `causal`, query i also sees only the keys j <= i. A query that sees no key gives zeros, and a `logsumexp` of
    minus infinity. `score(s, i, j)` is a formula that replaces each scaled score before the mask is applied; a fourth
    parameter without a default gets the head's number. `dropout` is the rate at which weights are dropped after the
    softmax, just as the function `dropout` would drop them with this `seed` and `first_row`. The method is that of
    FlashAttention (arXiv:2205.14135).
    """
    q, k, v = _checked_operands(q, k, v)
    mask = _checked_mask(mask, q, k)
    problem = _problem(q, v, causal, scale, dropout, seed, first_row, score)
    shape = *q.shape[:3], v.shape[3]
    out = checks.output(out, q, shape, q=q, k=k, v=v, mask=mask)
    y, logsumexp = _output_buffer(out, shape, q), layout.empty(shape[:3], layout.widened(q))
    if math.prod(_scores_shape(q, k)):
        inputs = *map(_readable, (q, k, v)), _broadcast(mask, q, k)
        backend_of(q).attention.forward(problem, *inputs, y if y.size else layout.empty((*shape[:3], 1), q), logsumexp)
    else:
        y.fill(0)
        logsumexp.fill(-math.inf)
    return AttentionResult(layout.write_back(y, out, order=layout.order_of(q)), logsumexp)


@planned("seed", "first_row")
def attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    y: Tensor,
    logsumexp: Tensor,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    first_row: int = 0,
    score: ScoreFunction | None = None,
    needs: Sequence[bool] = (True, True, True, False),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> AttentionGradients:
    """The gradients of `attention` for q, k, v and an additive mask, each in its array's shape and memory order.

    Pass the forward call's options, with its seed, and both its results. The weights are computed again, block by
    block. The mask's gradient is computed only if `needs` asks for it.
    """
    q, k, v = _checked_operands(q, k, v)
    mask = _checked_mask(mask, q, k)
    problem = _problem(q, v, causal, scale, dropout, seed, first_row, score)
    shape = *q.shape[:3], v.shape[3]
    dy, y = checks.real("dy", dy, q, shape), checks.real("y", y, q, shape)
    logsumexp = checks.real("logsumexp", logsumexp, layout.widened(q), shape[:3])
    mask_shape: Shape = () if mask is None else mask.shape
    shapes = {"dq": q.shape, "dk": k.shape, "dv": v.shape, "dmask": mask_shape}
    terms = q if mask is None or mask.dtype == bool else mask
    given = checks.gradient_outputs(
        needs, out, accumulate, [q, q, q, terms], shapes, dy=dy, q=q, k=k, v=v, mask=mask, y=y, logsumexp=logsumexp
    )
    if needs[3] and (mask is None or mask.dtype == bool):
        got = "no mask" if mask is None else "a boolean one"
        raise ValueError(f"needs must leave out dmask unless the mask is additive, got {needs!r} and {got}")
    buffers = [
        _output_buffer(array, operand.shape, operand, accumulate) if needed else None
        for needed, array, operand in zip(needs, given, (q, k, v), strict=False)
    ]
    mask_order = layout.row_major(len(mask_shape))
    buffers.append(layout.output_buffer(given[3], mask_shape, terms, mask_order, accumulate) if needs[3] else None)
    has_no_terms = not (dy.size and problem.keys)
    dq, dk, dv = (_unless_zero(buffer, has_no_terms) for buffer in buffers[:3])
    # The softmax ignores what is added to all of a query's scores, so such a mask has a gradient of zero.
    dmask = _unless_zero(buffers[3], has_no_terms or mask_shape[-1:] in ((), (1,)))
    if any(gradient is not None for gradient in (dq, dk, dv, dmask)):
        inputs = *map(_readable, (dy, q, k, v)), _broadcast(mask, q, k), _readable(y)
        dmask = None if dmask is None else dmask[(None,) * (4 - dmask.ndim)]
        logsumexp = layout.dense(logsumexp, layout.row_major(3))
        backend_of(q).attention.backward(problem, *inputs, logsumexp, dq, dk, dv, dmask)
    orders = [() if operand is None else layout.order_of(operand) for operand in (q, k, v, mask)]
    gradients = [
        None if buffer is None else layout.write_back(buffer, array, accumulate, order)
        for buffer, array, order in zip(buffers, given, orders, strict=True)
    ]
    return AttentionGradients(*gradients)
