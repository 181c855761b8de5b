"""The operations of a graph that sequence models add: attention, dropout, embeddings and cross-entropy.

Some of their inputs are boolean or int64 arrays, which only a framework's call can give. A seed is one with no axes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.problems import Noise
from hotloop.kernels.core.views import computed, converted
from hotloop.kernels.formulas.attention import ScoreFunction
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS
from hotloop.kernels.ops import attention, dropout, loss, mapping, sparse

from .ir import Memory, Op, Value
from .nodes import Host, prevailing_order

_HEADS_WITHIN_POSITIONS = 0, 2, 1, 3  # the order in which the next linear layer reads the heads without a copy


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """Attention of (q, k, v, mask, seed). It gives y and the logsumexp."""

    causal: bool
    scale: float | None
    dropout: float
    score: ScoreFunction | None

    def reads_gaps(self, index: int) -> bool:
        return True

    def _options(self, seed: Any) -> dict[str, Any]:
        return vars(self) | {"seed": None if seed is None else computed(int, seed)}

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (q, k, v, mask, seed), out = inputs, memory.empty(outputs[0], _HEADS_WITHIN_POSITIONS)
        return attention.attention(q, k, v, attention.MixedMask(mask), **self._options(seed), out=out)


@dataclasses.dataclass(frozen=True)
class AttentionGradient(Attention):
    """The gradients for q, k, v and the mask, from the inputs of `Attention` and then (dy, y, logsumexp)."""

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (*operands, seed, dy, y, logsumexp), needs = inputs, [*map(memory.is_needed, outputs)]
        orders = [*map(layout.last_axis_fastest, operands[:3]), layout.row_major(outputs[3].ndim)]
        outs = [
            memory.empty(*pair) if memory.is_needed(pair[0]) else None for pair in zip(outputs, orders, strict=True)
        ]
        options, operands[3] = self._options(seed), attention.MixedMask(operands[3])
        return attention.attention_backward(dy, *operands, y=y, logsumexp=logsumexp, **options, needs=needs, out=outs)


@dataclasses.dataclass(frozen=True)
class Dropout(Host):
    """Dropout of (x, seed, rate), with the draws of `kernels.dropout`. It is its own gradient."""

    def reads_gaps(self, index: int) -> bool:
        return True

    def takes(self, operands: Sequence[Value], result: Value) -> bool:
        return len(operands) <= MOST_OPERANDS

    def _formula(self, x: Any, rate: Any, *rest: Any) -> Any:
        *operands, noise = rest
        y = dropout.dropped(x, rate, 1 / (1 - rate), noise)
        return y if self.epilogue is None else self.epilogue(y, *operands)

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (x, seed, rate, *operands), (y,) = inputs, outputs
        out, noise = memory.empty(y, prevailing_order([x, *operands], y.shape)), Noise(computed(int, seed), y.shape)
        return [mapping.evaluate(self._formula, x, rate, *operands, noise, out=out)]


def _below(indices: Array, limit: int) -> Array:
    if (unsigned := indices.view(np.uint64)).item(unsigned.argmax()) >= limit:
        raise IndexError(f"index {indices.item(unsigned.argmax())} is out of range for a size of {limit}")
    return np.ascontiguousarray(indices)


@dataclasses.dataclass(frozen=True)
class Indices(Op):
    """An int64 array in row-major order. A run raises IndexError, as frameworks do, unless all are below `limit`."""

    is_view = True
    limit: int

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        return [converted(_below, inputs[0], np.int64, self.limit)]


@dataclasses.dataclass(frozen=True)
class Embedding(Op):
    """The rows of a table, from (table, indices)."""

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (table, indices), out = inputs, memory.empty(outputs[0], layout.row_major(outputs[0].ndim))
        return [sparse.embedding(table if layout.has_dense_rows(table) else table.copy(), indices, out=out)]


@dataclasses.dataclass(frozen=True)
class EmbeddingGradient(Op):
    """The dense gradient of the table, from (dy, indices). That of the row `padding` is zero."""

    padding: int | None

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (dy, indices), out = inputs, memory.empty(outputs[0], (0, 1))
        like_table = dy.strided(out.shape, (0, 0))
        sparse.embedding_backward(dy, like_table, indices, out=[out])
        if self.padding is not None:
            out[self.padding].fill(0)
        return [out]


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Op):
    """Each example's weighted loss, from (logits, class numbers, weights)."""

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        out = memory.empty(outputs[0], layout.row_major(outputs[0].ndim))
        return [loss.softmax_cross_entropy(*inputs, reduction="none", out=out)]


@dataclasses.dataclass(frozen=True)
class CrossEntropyGradient(Op):
    """The gradient of the logits, from the inputs of `CrossEntropy` and then that of the losses."""

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (*operands, dloss), out = inputs, memory.empty(outputs[0], layout.channels_last(outputs[0].ndim))
        options: dict[str, Any] = {"dloss": dloss, "needs": (True, False, False), "out": (out, None, None)}
        return loss.softmax_cross_entropy_backward(*operands, reduction="none", **options)[:1]
