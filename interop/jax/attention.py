"""`dot_product_attention` with JAX's layout, and its operation."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.formulas.attention import ScoreFunction

from .. import attention
from .definitions import FORMULAS
from .differentiation import Operation, apply
from .functions import reals


def _order(name: str, ndim: int) -> Shape:
    """JAX has the positions before the heads, and the kernel has them after."""
    return (0, 2, 1, 3) if name in ("q", "k", "v", "y") else tuple(range(ndim))


def _kept(scores: Any, seed: Any, dropout: float) -> Any:
    """Which weights the kernel keeps under a seed. With equal scores and one-hot values, its result is the weights."""
    (batch, heads, queries, keys), dtype = scores.shape, scores.dtype
    q, k = jnp.zeros((batch, queries, heads, 1), dtype), jnp.zeros((batch, keys, 1, 1), dtype)
    v = jnp.broadcast_to(jnp.eye(keys, dtype=dtype)[:, None], (batch, keys, 1, keys))
    return _attend(q, k, v, None, seed, causal=False, scale=None, dropout=dropout, score=None).swapaxes(1, 2) > 0


def _definition(
    q: Any, k: Any, v: Any, mask: Any, seed: Any, causal: bool, scale: float | None, dropout: float, score: str | None
) -> list[Any]:
    k, v = (jnp.repeat(array, q.shape[2] // (k.shape[2] or 1), 2) for array in (k, v))
    scores = jnp.einsum("nthd,nshd->nhts", q, k) * (1 / math.sqrt(q.shape[3] or 1) if scale is None else scale)
    head, i, j = jnp.indices(scores.shape, q.dtype, sparse=True)[1:]
    if score is not None:
        scores = FORMULAS.activated(score, scores, i, j, head).astype(q.dtype)
    if mask is not None:
        scores = jnp.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = jnp.where(j <= i, scores, -math.inf)
    sees_no_key = (scores == -math.inf).all(-1, keepdims=True)
    weights = jnp.where(sees_no_key, 0, jax.nn.softmax(jnp.where(sees_no_key, 0, scores)))
    if seed is not None:
        weights = jnp.where(_kept(scores, seed, dropout), weights / (1 - dropout), 0)
    return [jnp.einsum("nhts,nshe->nthe", weights, v)]


def _operation(name: str, *with_batch_axis: str) -> Operation:
    return Operation(name, attention.RECORD, _definition, dict.fromkeys(with_batch_axis, 0), order=_order)


_SHARED_MASK = _operation("attention", "q", "k", "v", "y")
_MASK_FOR_EACH = _operation("attention with a mask for each example", "q", "k", "v", "mask", "y")
# The noise depends on an example's place in the batch, so `vmap` must not join its entries' batches.
_WITH_DROPOUT = _operation("attention with dropout")


def _attend(q: Any, k: Any, v: Any, mask: Any, seed: Any, **options: Any) -> jax.Array:
    has_mask_for_each = mask is not None and len(mask) == len(q)
    operation = _WITH_DROPOUT if seed is not None else _MASK_FOR_EACH if has_mask_for_each else _SHARED_MASK
    return apply(operation, {"q": q, "k": k, "v": v, "mask": mask, "seed": seed}, **options)[0]


def _with_four_axes(name: str, array: Any, scores: Shape) -> Any:
    if array.ndim > 4 or any(n not in (1, full) for n, full in zip(array.shape[::-1], scores[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to (N, H, T, S), which are {scores}; got shape {array.shape}")
    return array[(None,) * (4 - array.ndim)]


def dot_product_attention(
    query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, *, scale: float | None = None,
    is_causal: bool = False, dropout_rate: float = 0.0, dropout_rng: Any = None, deterministic: bool = False,
    score_mod: ScoreFunction | None = None,
) -> jax.Array:  # fmt: skip
    """`kernels.attention` in the layout of JAX and Flax: query (N, T, H, D), key (N, S, G, D) and value (N, S, G, E).

    Returns (N, T, H, E). All four may lack the batch axis. `bias` is added to the scores, and a key takes part where
    `mask` is not zero; both broadcast to (N, H, T, S). A query that sees no key gives zeros. Unless the call is
    `deterministic`, weights are dropped at `dropout_rate`, for which `dropout_rng` is a key of `jax.random`.
    `score_mod` is the kernel's `score`.
    """
    arrays = reals(query=query, key=key, value=value, bias=bias)
    bias = arrays.pop("bias")
    for name, array in arrays.items():
        if array is None or array.ndim not in (3, 4) or array.ndim != arrays["query"].ndim:
            got = None if array is None else f"shape {array.shape}"
            raise ValueError(f"{name} must be (N, positions, heads, features), or lack N if all three do; got {got}")
    has_batch = arrays["query"].ndim == 4
    q, k, v = (array if has_batch else array[None] for array in arrays.values())
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    if mask is not None:
        mask = _with_four_axes("mask", jnp.asarray(mask).astype(bool), scores)
    if bias is not None:
        bias = _with_four_axes("bias", bias, scores)
        mask = bias if mask is None else jnp.where(mask, bias, -math.inf)
    dropout = 0.0 if checks.flag("deterministic", deterministic) else checks.number("dropout_rate", dropout_rate, 0, 1)
    if dropout and dropout_rng is None:
        raise TypeError(f"dropout_rng must be a key of jax.random with dropout_rate={dropout}, got None")
    seed = jax.random.bits(dropout_rng) if dropout else None
    scale = None if scale is None else checks.scalar("scale", scale)
    score = None if score_mod is None else attention.score_name(score_mod)
    y = _attend(
        q, k, v, mask, seed, causal=checks.flag("is_causal", is_causal), scale=scale, dropout=dropout, score=score
    )
    return y if has_batch else y[0]
