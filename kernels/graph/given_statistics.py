"""Batch norm by given statistics, in a recorded graph, whose weights may change from one run to the next."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import batch_norm

from . import build
from .ir import Formula, Graph, Memory, Node, Op, Value
from .nodes import Conv, Map, Matmul, Norm

_SCALE, _NORMALISED = Formula(batch_norm.channel_scale, 3), Formula(batch_norm.normalised, 4)


def normalised_by_statistics(**arguments: Any) -> Array:
    """The function of a `Norm` that is such a batch norm."""
    return batch_norm.batch_norm(**arguments).y


@dataclasses.dataclass(frozen=True)
class Folded(Op):
    """A convolution's w and b with batch norm in them, from (w, b, weight, bias, mean, var)."""

    eps: float

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        w, b, weight, bias, mean, var = inputs
        return batch_norm.folded(w, b, weight, bias, mean, var, self.eps)


def merge_batch_norm(graph: Graph, node: Node) -> Sequence[Value] | None:
    """Behind a product, batch norm goes into the weights if those are few, and else into the epilogue."""
    if not (isinstance(node.op, Norm) and node.op.function is normalised_by_statistics and len(node.inputs) == 5):
        return None
    (x, weight, bias, mean, var), eps = node.inputs, float(dict[str, Any](node.op.options)["eps"])
    product = x.sources[0] if isinstance(x.op, Map) and len(x.sources) == 1 else x
    if not isinstance(product.op, Conv | Matmul) or x.uses > 1 or product.uses > 1:
        return None
    if isinstance(x.op, Conv) and not x.op.transposed and batch_norm.is_worth_folding(x.sources[1].size, x.size):
        images, w, b = x.sources
        results = Value(w.shape, w.dtype), Value(mean.shape, w.dtype)
        return [graph.apply(x.op, [images, *graph.add(Folded(eps), [w, b, *node.inputs[1:]], results)], x.shape)]
    vectors = mean, build.elementwise(graph, _SCALE, weight, var, eps), bias
    return [build.elementwise(graph, _NORMALISED, x, *(build.per_channel(graph, v, x.ndim) for v in vectors))]
