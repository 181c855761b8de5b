"""`scaled_dot_product_attention` with PyTorch's arguments, and its operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.formulas.attention import ScoreFunction

from .. import attention
from . import autocast
from .composites import FORMULAS
from .naming import named
from .precision import check_real, is_autocasting
from .registration import Operator

_SEEDS = 1 << 62


class Attention(Operator):
    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        q, dropout = args[0], args[-2]
        return (
            torch.empty_like(q) if not dropout and q.stride(3) == 1 and shape[3] == q.shape[3] else q.new_empty(shape)
        )


def _kept(scores: Tensor, seed: Tensor, dropout: float) -> Tensor:
    """Which weights the kernel keeps under a seed. With equal scores and one-hot values, its result is the weights."""
    (batch, heads, queries, keys), like = scores.shape, {"dtype": scores.dtype, "device": scores.device}
    q, k = torch.zeros(batch, heads, queries, 1, **like), torch.zeros(batch, 1, keys, 1, **like)
    v = torch.eye(keys, **like).expand(batch, 1, keys, keys)
    return operator.op(q, k, v, None, seed, False, None, dropout, None)[0] > 0


def _composite(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, causal: bool, scale: float | None,
    dropout: float, score: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The operator in PyTorch's operations, which hold all the weights at once."""
    if k.shape[1] != q.shape[1]:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = (q @ k.mT) * (1 / math.sqrt(q.shape[3] or 1) if scale is None else scale)
    head, i, j = (torch.arange(length, dtype=q.dtype, device=q.device) for length in scores.shape[1:])
    if score is not None:
        scores = FORMULAS.activated(score, scores, i[:, None], j, head[:, None, None])
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        scores = torch.where(j <= i[:, None], scores, -math.inf)
    sees_no_key = (scores == -math.inf).all(-1, keepdim=True)
    weights = torch.where(sees_no_key, 0, torch.where(sees_no_key, 0, scores).softmax(-1))
    if seed is not None:
        weights = torch.where(_kept(scores, seed, dropout), weights / (1 - dropout), 0)
    return weights @ v, scores.detach().logsumexp(-1)


operator = Attention(
    attention.RECORD,
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, bool causal, float? scale, float dropout, str? score",
    _composite,
)


def _check_types(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype is not query.dtype:
            raise TypeError(f"{name} must be {query.dtype} like the query, got {tensor.dtype}")
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be (..., positions, features), got shape {tuple(tensor.shape)}")
    check_real("query", query)
    if mask is not None and not (isinstance(mask, Tensor) and mask.dtype in (torch.bool, torch.float32, query.dtype)):
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attn_mask must be a tensor of bool, float32 or the query's dtype; got {got}")


def _with_values(mask: Any, query: Tensor) -> Tensor | None:
    """The masks of `torch.nn.attention.bias` are tensors that hold no values. Importing that module takes long."""
    return mask._materialize(query.device) if type(mask).__name__ == "CausalBias" else mask


def _broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    if len(shape) > len(full):
        return False
    return all(n == m or n == 1 for n, m in zip(shape, full[len(full) - len(shape) :], strict=True))


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> Sequence[int]:
    """Check the tensors' shapes. Returns that of the result without its last two axes, so the heads come last."""
    q, k, v = query.shape, key.shape, value.shape
    if k[-1] != q[-1]:
        raise ValueError(f"key must have the {q[-1]} features of the query, got shape {tuple(k)}")
    if v[-2] != k[-2]:
        raise ValueError(f"value must have the {k[-2]} positions of the key, got shape {tuple(v)}")
    leading: list[Any] = [q[:-2], k[:-2], v[:-2]]
    if enable_gqa:
        if not all(len(shape) for shape in leading) or any(q[-3] % n if n else q[-3] for n in (k[-3], v[-3])):
            raise ValueError(
                "with enable_gqa, key and value must have numbers of heads that divide the query's, on the third axis "
                f"from the end; got shapes {tuple(k)} and {tuple(v)} for {tuple(q)}"
            )
        leading = [(*shape[:-1], q[-3]) for shape in leading]
    whole = leading[0]
    if not leading[0] == leading[1] == leading[2]:
        rank = max(len(shape) for shape in leading)
        whole = [1] * rank
        for shape in leading:
            whole = [m if n == 1 else n for n, m in zip((*[1] * (rank - len(shape)), *shape), whole, strict=True)]
        if not all(_broadcasts(shape, whole) for shape in leading):
            raise ValueError(
                "query, key and value must broadcast along all but their last two axes, or need enable_gqa for fewer "
                f"heads; got shapes {tuple(q)}, {tuple(k)} and {tuple(v)}"
            )
    if mask is not None and not _broadcasts(mask.shape, scores := (*whole, q[-2], k[-2])):
        raise ValueError(f"attn_mask must broadcast to the scores' shape {scores}, got {tuple(mask.shape)}")
    return whole


def why_not(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> str | None:  # fmt: skip
    """Why our function cannot stand in for a call of PyTorch's, or None if it can. The tensors may be fake."""
    try:
        _check_types(query, key, value, attn_mask)
        for tensor in query, key, value, attn_mask:
            if tensor is not None and (
                tensor.device.type != "cpu" or tensor.is_nested or tensor.layout != torch.strided
            ):
                return "its tensors are not all dense ones on the CPU"
        _leading_shape(query, key, value, attn_mask, enable_gqa)
        _checked_numbers(dropout_p, scale)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _checked_numbers(dropout_p: float, scale: float | None) -> tuple[float, float | None]:
    return checks.share("dropout_p", dropout_p), None if scale is None else checks.number("scale", scale)


def is_fused_in_pytorch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """Whether PyTorch has a fused kernel for a valid call on the CPU. Otherwise it holds all the weights at once."""
    if dropout_p or not query.ndim == key.ndim == value.ndim == 4:
        return False
    if mask is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        return False
    q, k = query.shape, key.shape
    return k == value.shape and k[0] == q[0] and query.stride(3) == key.stride(3) == value.stride(3) == 1


def _with_four_axes(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """A tensor with its batch axes broadcast and merged into one, and with this number of heads."""
    if tensor.ndim == 4 and len(batch) == 1 and tensor.shape[0] == batch[0] and tensor.shape[1] == heads:
        return tensor
    if tensor.ndim > 2 and 1 < tensor.shape[-3] < heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    last = heads, *tensor.shape[-2:]
    return tensor.expand(*batch, *last).reshape(math.prod(batch), *last)


def _mask_with_four_axes(mask: Tensor, batch: Sequence[int], dtype: torch.dtype) -> Tensor:
    if mask.dtype is torch.float32 and dtype is torch.float64:  # beside 16 bits, the kernels read it as it is
        mask = mask.to(dtype)
    if mask.ndim < 4:
        return mask[(None,) * (4 - mask.ndim)]
    if len(batch) == 1:
        return mask
    is_shared = all(n == 1 for n in mask.shape[:-3])
    return _with_four_axes(mask, mask.shape[:-3] if is_shared else batch, mask.shape[-3])


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, *,
    score_mod: ScoreFunction | None = None,
) -> Tensor:  # fmt: skip
    """PyTorch's function of this name on `kernels.attention`, which never holds all the weights at once.

    `score_mod(score, i, j)` is a formula, written with `kernels.math`, that replaces the scaled score of query i and
    key j before the mask is applied. A fourth parameter gets the head's number: the index on the third axis from the
    end. `is_causal` may be combined with a mask. Dropout takes one number from PyTorch's generator as its seed.
    """
    attn_mask = _with_values(attn_mask, query)
    query, key, value, attn_mask = autocast.converted_on_gpu((query, key, value, attn_mask), is_product=True)
    if is_autocasting():
        query, key, value, attn_mask = autocast.converted(
            (query, key, value, attn_mask), torch.get_autocast_dtype("cpu")
        )
    _check_types(query, key, value, attn_mask)
    leading = _leading_shape(query, key, value, attn_mask, enable_gqa)
    dropout, scale = _checked_numbers(dropout_p, scale)
    score = None if score_mod is None else named(attention.score_name, score_mod)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    groups = key.shape[-3] if key.ndim > 2 and value.ndim > 2 and key.shape[-3] == value.shape[-3] else heads
    q = _with_four_axes(query, batch, heads)
    k, v = _with_four_axes(key, batch, groups), _with_four_axes(value, batch, groups)
    mask = None if attn_mask is None else _mask_with_four_axes(attn_mask, batch, query.dtype)
    seed = torch.randint(_SEEDS, (), device="cpu") if 0 < dropout < 1 else None
    y = operator(q, k, v, mask, seed, bool(is_causal), scale, 0.0 if seed is None else dropout, score)[0]
    if dropout == 1:
        y = y * 0
    # PyTorch's fused kernel lays its result out like the query, and its other path gives a row-major one.
    if not y.is_contiguous() and not is_fused_in_pytorch(query, key, value, attn_mask, dropout):
        y = y.contiguous()
    return y if len(leading) == 2 else y.view(*leading, *y.shape[2:])
