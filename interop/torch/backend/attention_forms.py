"""The forms that attention takes in Dynamo's graph, each put in terms of our `scaled_dot_product_attention`."""

import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from .. import attention, autocast
from ..precision import why_pytorch_multiplies

_PRODUCTS = torch.matmul, torch.bmm, operator.matmul, "matmul", "bmm"
_SUMS = torch.add, operator.add, operator.iadd, "add", "add_"
_FILLS = torch.masked_fill, "masked_fill", "masked_fill_"
_SCALINGS = {
    **dict.fromkeys([torch.mul, operator.mul, operator.imul, "mul", "mul_"], 1),
    **dict.fromkeys([torch.div, operator.truediv, operator.itruediv, "div", "div_"], -1),
}  # with the power of the number
_SOFTMAXES = F.softmax, torch.softmax, "softmax"
_CONVERSIONS = "contiguous", "double", "float", "to", "type", "type_as"


def _shortest_side(query: Tensor, key: Tensor) -> int:
    """The least of attention's sizes in the call that is being traced, without a guard on any."""
    sides = [n.node.hint if isinstance(n, torch.SymInt) else n for n in (query.shape[-2], *key.shape[-2:])]
    return min(side or 1 for side in sides)


@autocast.in_low_precision
def fused(query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor:
    """`F.scaled_dot_product_attention`."""
    if attention.why_not(query, key, *args, **options) or why_pytorch_multiplies(key.dtype, _shortest_side(query, key)):
        return F.scaled_dot_product_attention(query, key, *args, **options)
    return attention.scaled_dot_product_attention(query, key, *args, **options)


# PyTorch's own modules.


def multi_head(*args: Any, **options: Any) -> Any:
    """`F.multi_head_attention_forward`, which Dynamo does not look into, with our function under the name it calls."""
    stock: Any = F.multi_head_attention_forward
    names = stock.__globals__ | {"scaled_dot_product_attention": fused, "has_torch_function": lambda _: False}
    return types.FunctionType(stock.__code__, names, argdefs=stock.__defaults__)(*args, **options)


def skip_unread_weights(node: fx.Node) -> None:
    """`nn.MultiheadAttention` gives its weights by default, and then does not fuse. Few models read them."""
    is_read = any(user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users)
    if node.kwargs.get("need_weights") is True and node.kwargs.get("is_causal") is False and not is_read:
        node.update_kwarg("need_weights", False)


def _heads(x: Tensor, heads: int, w_qkv: Tensor, b_qkv: Tensor, mask: Tensor | None, mask_type: int | None) -> Tensor:
    """The joined heads of self-attention on x (N, T, C). A mask of type 1 is (N, T), and nonzero hides a key."""
    q, k, v = F.linear(x, w_qkv, b_qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0
    return fused(q, k, v, mask).transpose(1, 2).flatten(2)


def encoder_layer(
    x: Tensor, width: int, heads: int, w_qkv: Tensor, b_qkv: Tensor, w: Tensor, b: Tensor, uses_gelu: bool,
    norm_first: bool, eps: float, *rest: Any,
) -> Tensor:  # fmt: skip
    """The operator that `nn.TransformerEncoderLayer` calls in inference."""
    norms, inner, outer, masking = (rest[:2], rest[2:4]), rest[4:6], rest[6:8], rest[8:]
    blocks: tuple[Callable[[Tensor], Tensor], ...] = (
        lambda x: F.linear(_heads(x, heads, w_qkv, b_qkv, *masking), w, b),
        lambda x: F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *inner)), *outer),
    )
    for block, (weight, bias) in zip(blocks, norms, strict=True):
        y = block(F.layer_norm(x, [width], weight, bias, eps) if norm_first else x)
        x = (y + x).to(y.dtype)  # ATen adds in place, so under autocast the sum has 16 bits
        x = x if norm_first else F.layer_norm(x, [width], weight, bias, eps)
    return x


# Attention that a model has written out.


def _written_out(q: Tensor, keys: Tensor, v: Tensor, mask: Tensor | None, scale: float, rate: float) -> Tensor:
    """`dropout(softmax(scale * q @ keys + mask), rate) @ v`. A boolean mask is True where it hides a key."""
    if mask is not None and mask.dtype is torch.bool:
        mask = ~mask
    return fused(q, keys.mT, v, mask, rate, scale=scale).contiguous()


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_read_once(node: fx.Node) -> bool:
    return sum(arg is node for user in node.users for arg in tree_leaves((user.args, user.kwargs))) == 1


def _is_step(node: Any, targets: Any, result: Tensor) -> bool:
    """Whether a node calls one of the targets, is read once, and gives a tensor with the result's dtype."""
    if not isinstance(_example(node), Tensor) or node.op == "placeholder" or not _is_read_once(node):
        return False
    return node.target in targets and _example(node).dtype is result.dtype and bool(node.args)


def _dropout_rate(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> float | None:
    return 0.0 if training is False else p if training is True and isinstance(p, float) and 0 <= p < 1 else None


def _softmax_axis(input: Any, dim: Any = None, *_: Any, **__: Any) -> Any:
    return dim


def _before_scaling(scores: Any, result: Tensor, chain: list[fx.Node]) -> tuple[Any, float]:
    """The product that some scores are a multiple of, if any, and the factor. The steps between join the chain."""
    scale, steps = 1.0, []
    while _is_step(scores, _SCALINGS, result) and not scores.kwargs and type(number := scores.args[1]) in (int, float):
        if not 0 < abs(number) < math.inf:
            break
        steps.append(scores)
        scale, scores = scale * number ** _SCALINGS[scores.target], scores.args[0]
    if not _is_step(scores, _PRODUCTS, result) or scores.kwargs:
        return None, scale
    chain += [*steps, scores]
    return scores, scale


def _before_masking(scores: Any, result: Tensor, chain: list[fx.Node]) -> tuple[Any, float, Any]:
    """As `_before_scaling`, after a mask that is added or filled in, which it also returns."""
    choices = []
    if _is_step(scores, _SUMS, result) and not scores.kwargs:
        pairs = scores.args, scores.args[::-1]
        choices = [pair for pair in pairs if getattr(_example(pair[1]), "dtype", None) is result.dtype]
    elif _is_step(scores, _FILLS, result) and scores.args[2:] == (-math.inf,):
        choices = [scores.args[:2]]
    for unmasked, mask in choices:
        product, scale = _before_scaling(unmasked, result, steps := [scores])
        if product is not None and _has_shape(_example(scores).shape, _example(product).shape):
            chain += steps
            return product, scale, mask
    return *_before_scaling(scores, result, chain), None


def _has_shape(shape: Any, other: Any) -> bool:
    return len(shape) == len(other) and statically_known_true(sym_eq(shape, other))


def _may_be_delayed(product: fx.Node, mask: fx.Node | None, until: fx.Node) -> bool:
    """Whether a product and its masking give the same at a later node, with the same gradients."""
    tensors = [_example(operand) for operand in (*product.args, mask) if operand is not None]
    if any(x.is_inference() or x._version for x in tensors):  # it may have been changed in place
        return False
    node = product
    while node is not until and node.target is not torch._C._set_grad_enabled:
        node = node.next
    return node is until


def fuse_written_out(node: fx.Node) -> None:
    """If a node is the second product of an attention whose weights nothing else reads, let it do all of that."""
    if node.target not in _PRODUCTS or len(node.args) != 2 or node.kwargs:
        return
    result, rate, chain = _example(node), None, list[fx.Node]()
    weights: Any = node.args[0]
    while _is_step(weights, (*_CONVERSIONS, F.dropout), result):
        if weights.target is F.dropout and (rate or (rate := _dropout_rate(*weights.args, **weights.kwargs)) is None):
            return
        chain.append(weights)
        weights = weights.args[0]
    if not _is_step(weights, _SOFTMAXES, result):
        return
    chain.append(weights)
    product, scale, mask = _before_masking(weights.args[0], result, chain)
    if product is None or _softmax_axis(*weights.args, **weights.kwargs) not in (-1, result.ndim - 1):
        return
    q, keys, v = map(_example, (*product.args, node.args[1]))
    is_batched = result.ndim > 2 and all(_has_shape(x.shape[:-2], result.shape[:-2]) for x in (q, keys, v))
    if is_batched and q.dtype is keys.dtype is v.dtype is result.dtype and _may_be_delayed(product, mask, node):
        node.args = *product.args, node.args[1], mask, scale, rate or 0.0
        node.op, node.target = "call_function", _written_out
        for step in chain:
            node.graph.erase_node(step)
