"""Rules for attention, dropout, embeddings and cross-entropy."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NoReturn

import numpy as np

from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.graph import build
from hotloop.kernels.graph import sequence_nodes as nodes
from hotloop.kernels.graph.ir import Value

from ....attention import score_function
from ...attention import operator as attention
from .. import operators
from .table import Site, lowers


@lowers(attention.op, mixes=True, takes_integers=True)
def _attention(site: Site, *args: Any) -> Sequence[Value]:
    *arrays, causal, scale, rate, score = args
    op = nodes.Attention(causal, scale, rate, score_function(score))
    return site.graph.add(op, arrays, [Value(site.shape, site.dtype), Value(site.shape[:3], widened(site.dtype))])


@lowers(attention.backward_op, mixes=True, takes_integers=True)
def _attention_backward(site: Site, needs: Sequence[bool], dy: Value, y: Value, logsumexp: Value, *args: Any) -> Any:
    *arrays, causal, scale, rate, score = args
    op = nodes.AttentionGradient(causal, scale, rate, score_function(score))
    gradients = [Value(array.shape, array.dtype) if array else Value((), dy.dtype) for array in arrays[:4]]
    return [*compress(site.graph.add(op, [*arrays, dy, y, logsumexp], gradients), needs)]


@lowers("_scaled_dot_product_flash_attention_for_cpu", mixes=True)
@lowers("_scaled_dot_product_flash_attention_for_cpu_backward", mixes=True)
def _pytorchs_attention(site: Site, *_: Any, **__: Any) -> NoReturn:
    """`attention_forms` has left this call to PyTorch. The rule only tells the report why."""
    site.check_product(*site.shape[-2:])
    raise TypeError("hotloop's attention could not stand in for this call")


@lowers(operators.dropout._opoverload, takes_integers=True)
def _dropout(site: Site, x: Value, seed: Value, rate: float) -> Value:
    return site.graph.apply(nodes.Dropout(), [x, seed, build.number(site.graph, rate, widened(x.dtype))], x.shape)


def _indices(site: Site, indices: Value, limit: int) -> Value:
    if indices.dtype != np.int64 or not indices.ndim:
        raise TypeError("its indices are not an array of int64")
    return site.graph.apply(nodes.Indices(limit), [indices], indices.shape)


@lowers("embedding", takes_integers=True)
def _embedding(site: Site, table: Value, indices: Value, *_: Any, **__: Any) -> Value:
    return site.graph.apply(nodes.Embedding(), [table, _indices(site, indices, table.shape[0])], site.shape)


@lowers("embedding_dense_backward", takes_integers=True)
def _embedding_backward(site: Site, dy: Value, indices: Value, rows: int, padding: int, by_frequency: bool) -> Value:
    if by_frequency:
        raise ValueError("it scales its gradients by the frequency of the indices")
    op = nodes.EmbeddingGradient(padding if 0 <= padding < rows else None)
    return site.graph.apply(op, [dy, _indices(site, indices, rows)], site.shape)


@lowers(operators.cross_entropy.op, takes_integers=True)
def _cross_entropy(site: Site, logits: Value, labels: Value, weights: Value, _: str) -> Value:
    inputs = logits, _indices(site, labels, logits.shape[1]), weights
    return site.graph.apply(nodes.CrossEntropy(), inputs, site.shape)


@lowers(operators.cross_entropy.backward_op, takes_integers=True)
def _cross_entropy_backward(
    site: Site, needs: Sequence[bool], dloss: Value, logits: Value, labels: Value, weights: Value, _: str
) -> list[Value]:
    inputs = logits, _indices(site, labels, logits.shape[1]), weights, dloss
    return [site.graph.apply(nodes.CrossEntropyGradient(), inputs, site.shape)]
