"""Adding operations to a graph. Views that follow one another are merged, and those that do nothing are left out.

Formulas and sums take any mix of float32 and 16 bits, and give float32 unless another dtype is asked for.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.dtypes import HALVES, widened
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.math import fma
from hotloop.kernels.ops import batch_norm

from .ir import Formula, Graph, Value
from .nodes import Conv, Map, Matmul, Sum
from .views import Assemble, Broadcast, Number, Reshape, Slice, Transpose

# The formulas that can be folded into the weights and the bias before them.
PRODUCT, SUM, AFFINE = Formula(lambda a, b: a * b, 2), Formula(lambda a, b: a + b, 2), Formula(fma, 3)
NORMALISED = Formula(batch_norm.normalised, 4)  # of (x, mean, scale, bias)

_IDENTITY = Formula(lambda x: x, 1)
_SCALE = Formula(batch_norm.channel_scale, 3)
QUOTIENT = Formula(lambda a, b: a / b, 2)


def number(graph: Graph, value: float, dtype: Any) -> Value:
    return graph.add(Number(float(value)), [], [Value((), dtype)])[0]


# Views.


def transpose(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    if isinstance(x.op, Transpose):
        x, axes = x.sources[0], [x.op.axes[axis] for axis in axes]
    if [*axes] == sorted(axes):
        return x
    return graph.apply(Transpose(tuple(axes)), [x], tuple(x.shape[axis] for axis in axes))


def reshape(graph: Graph, x: Value, shape: Sequence[int]) -> Value:
    if math.prod(shape) != x.size:
        raise ValueError(f"shape must have the {x.size} elements of x, got {shape}")
    if x.shape != tuple(shape) and isinstance(x.op, Reshape):
        x = x.sources[0]
    return x if x.shape == tuple(shape) else graph.apply(Reshape(), [x], tuple(shape))


def broadcast(graph: Graph, x: Value, shape: Sequence[int]) -> Value:
    if x.size == math.prod(shape):
        return reshape(graph, x, shape)
    return graph.apply(Broadcast(), [x], np.broadcast_shapes(x.shape, tuple(shape)))


def sliced(graph: Graph, x: Value, slices: Sequence[slice]) -> Value:
    """`x[*slices]`, which must not be empty."""
    ranges = tuple(range(n)[part] for n, part in zip(x.shape, slices, strict=True))
    if not all(ranges):
        raise ValueError(f"slices must leave some of x, got {slices} for shape {x.shape}")
    shape = tuple(map(len, ranges))
    return x if shape == x.shape else graph.apply(Slice(ranges), [x], shape)


def along(graph: Graph, x: Value, axis: int, part: slice) -> Value:
    return sliced(graph, x, [part if other == axis % x.ndim else slice(None) for other in range(x.ndim)])


def per_channel(graph: Graph, vector: Value, ndim: int) -> Value:
    """A vector, shaped to broadcast against (N, C, ...) with so many axes."""
    return reshape(graph, vector, (vector.size, *[1] * (ndim - 2)))


# Moving values.


def copy(graph: Graph, x: Value, strides: Shape, may_be_kept: bool = True) -> Value:
    """x in memory of its own, with these strides."""
    result = graph.apply(Assemble(((0,) * x.ndim,), None, strides, may_be_kept), [x], x.shape)
    result.strides = strides
    return result


def flip(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    """x reversed along some axes. It is a copy, because a framework's arrays may not have negative strides."""
    ranges = tuple(range(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(x.shape))
    return graph.apply(Assemble(((0,) * x.ndim,)), [graph.apply(Slice(ranges), [x], x.shape)], x.shape) if axes else x


def concatenate(graph: Graph, parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    (*before, _), axis = parts, axis % parts[0].ndim
    for node in reversed(graph.nodes if len(before) > 1 else ()):
        # A concatenation that extends an earlier one takes that as a part, so that both can share their memory.
        if isinstance(node.op, Assemble) and [*node.inputs] == before and node.op.starts[1][axis]:
            parts = [node.outputs[0], parts[-1]]
            break
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)

    def with_entry(entries: Shape, entry: int) -> Shape:
        return *entries[:axis], entry, *entries[axis + 1 :]

    corners = tuple(with_entry((0,) * parts[0].ndim, start) for start in starts)
    return graph.apply(Assemble(corners), parts, with_entry(parts[0].shape, length))


def pad(graph: Graph, x: Value, amounts: Sequence[tuple[int, int]], fill: float = 0.0) -> Value:
    """x with (before, after) positions of `fill` on each axis. A negative amount cuts positions off."""
    x = sliced(graph, x, [slice(max(-before, 0), after if after < 0 else None) for before, after in amounts])
    shape = tuple(max(before, 0) + n + max(after, 0) for n, (before, after) in zip(x.shape, amounts, strict=True))
    corner = tuple(max(before, 0) for before, _ in amounts)
    return x if shape == x.shape else graph.apply(Assemble((corner,), float(fill)), [x], shape)


# Arithmetic.


def converted(graph: Graph, x: Value, dtype: Any, must_round: bool = False) -> Value:
    """x in float32 or in a 16-bit dtype. Without `must_round`, a formula that reads it may skip the rounding."""
    return x if x.dtype == dtype else graph.apply(Map(_IDENTITY, must_round and dtype in HALVES), [x], x.shape, dtype)


def _before_widening(x: Value) -> Value:
    """The 16-bit value of which x is a float32 copy, or else x."""
    is_copy = isinstance(x.op, Map) and x.op.formula is _IDENTITY and x.dtype not in HALVES
    return x.sources[0] if is_copy else x


def elementwise(
    graph: Graph, formula: Callable[..., Any], *operands: Value | float, shape: Shape | None = None, dtype: Any = None
) -> Value:
    """`formula(*operands)` for each element. The operands broadcast, to `shape` if that is given."""
    arrays = [operand for operand in operands if isinstance(operand, Value)]
    if shape is None:
        shapes = {array.shape for array in arrays}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    wide = widened(arrays[0].dtype)
    inputs = [value if isinstance(value, Value) else number(graph, value, wide) for value in operands]
    inputs = [_before_widening(value.sources[0] if isinstance(value.op, Broadcast) else value) for value in inputs]
    op = Map(formula if isinstance(formula, Formula) else Formula(formula, len(inputs)))
    return graph.apply(op, inputs, shape, wide if dtype is None else dtype)


def total(graph: Graph, x: Value, axes: Iterable[int]) -> Value:
    """The sum over some axes, which are kept with length 1."""
    summed = {axis % max(x.ndim, 1) for axis in axes}
    shape = tuple(1 if axis in summed else n for axis, n in enumerate(x.shape))
    return x if shape == x.shape else graph.apply(Sum(), [_before_widening(x)], shape, widened(x.dtype))


def mean(graph: Graph, x: Value, axes: Iterable[int]) -> Value:
    sums = total(graph, x, axes)
    return x if sums is x else elementwise(graph, QUOTIENT, sums, x.size // sums.size)


def convolve(graph: Graph, x: Value, w: Value, bias: Value | None, problem: Convolution, transposed: bool) -> Value:
    return graph.apply(Conv(problem, transposed), [x, w, bias], problem.x_shape if transposed else problem.y_shape)


def matmul(graph: Graph, a: Value, b: Value, bias: Value | None = None) -> Value:
    """The product of two matrices, or of two batches of equal size."""
    return graph.apply(Matmul(), [a, b, bias], (*a.shape[:-1], b.shape[-1]))


def normalise(
    graph: Graph, x: Value, weight: Value | None, bias: Value | None, mean: Value, var: Value, eps: float
) -> Value:
    """Batch norm by given statistics, as a formula that gives the bits of `kernels.batch_norm`."""
    vectors = mean, elementwise(graph, _SCALE, weight or 1.0, var, eps), bias
    operands = [0.0 if vector is None else per_channel(graph, vector, x.ndim) for vector in vectors]
    return elementwise(graph, NORMALISED, x, *operands, shape=x.shape, dtype=x.dtype)
