"""Keeping the frozen matrices of float32 products in fewer bits, as `kernels.pack(w, dtype)` does."""

from collections.abc import Sequence

from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.dtypes import FLOAT32, INT8
from hotloop.kernels.core.strides import dense_strides
from hotloop.kernels.ops import packing

from . import build
from .ir import Graph, Node, Value
from .nodes import Matmul
from .views import Broadcast, Reshape


def has_narrowable_weights(node: Node) -> bool:
    """Whether a node multiplies float32 activations by a frozen matrix.

    An outer product does not count. Its one row is quickly read, and may hold the frequencies of rotary positions.
    """
    if not isinstance(node.op, Matmul):
        return False
    a, b = node.inputs[:2]
    return b.is_frozen and not a.is_frozen and b.dtype == FLOAT32 and b.ndim == 2 and b.shape[0] > 1


def narrowed_strides(shape: Shape, kept: DType, itemsize: int) -> Shape:
    """The layout of a matrix before and after `narrowed`. In int8, the terms of each output channel are contiguous."""
    return dense_strides(shape, (1, 0) if kept == INT8 else None, itemsize)


def narrowed(w: Array, dtype: DType) -> tuple[Array, ...]:
    """A matrix in a narrow dtype; and for int8, the scale of each column."""
    if dtype != INT8:
        return (packing.rounded(w, dtype.name),)
    columns, scales = packing.quantised(w, 1)
    return columns.T, scales


def _frozen_matrix(x: Value) -> Value | None:
    """The frozen matrix that x is, or that it repeats for each member of a batch."""
    if isinstance(x.op, Broadcast | Reshape) and x.sources[0].shape == x.shape[-2:]:
        x = x.sources[0]
    return x if x.is_frozen and x.ndim == 2 else None


def _transposed(graph: Graph, x: Value) -> Value:
    return build.transpose(graph, x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _rows_times(graph: Graph, a: Value, w: Value, bias: Value | None) -> Value:
    rows = build.reshape(graph, a, (a.size // w.shape[0], w.shape[0]))
    return build.reshape(graph, build.matmul(graph, rows, w, bias), (*a.shape[:-1], w.shape[1]))


def expose_weights(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A frozen matrix that is on the left of a product, or that a batch shares, becomes the b of a plain product."""
    if not isinstance(node.op, Matmul) or node.outputs[0].is_frozen or node.outputs[0].dtype != FLOAT32:
        return None
    a, b, bias = node.inputs
    if b.ndim > 2 and (w := _frozen_matrix(b)):
        return [_rows_times(graph, a, w, bias)]
    if bias is None and (w := _frozen_matrix(a)):
        return [_transposed(graph, _rows_times(graph, _transposed(graph, b), _transposed(graph, w), None))]
    return None
