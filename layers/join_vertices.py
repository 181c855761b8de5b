"""The vertices that join several inputs. Axes count from the batch axis."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from hotloop._options import NotNegative, one_of
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.kernels.formulas.tracing import Real, redefined
from hotloop.kernels.math import maximum, sqrt

from . import tape
from .autodiff.variable import Variable
from .base.passes import Params
from .base.vertex import GraphVertex, Masks, expect_inputs
from .core import masks as masking
from .core import shapes
from .core.shapes import Dims


def _common(given: Sequence[Dims], free: Sequence[int] = (), broadcast: bool = False) -> list[Any]:
    """The shape that the inputs share, with None on the `free` axes of an example."""
    result, need = [], "shapes that broadcast" if broadcast else "one shape"
    error = ValueError(f"the inputs must have {need}{''.join(f' but for axis {i + 1}' for i in free)}; got {given}")
    if len({len(shape) for shape in given}) != 1:
        raise error
    for axis, lengths in enumerate(zip(*given, strict=True)):
        known = set(lengths) - ({None, 1} if broadcast else {None})
        if axis not in free and len(known) > 1:
            raise error
        result.append(None if axis in free else known.pop() if known else None if None in lengths else 1)
    return result


def _full_masks(inputs: Sequence[Array], masks: Masks) -> list[Array]:
    """A mask for each batch of sequences: all present where none is given."""
    return [np.ones(x.shape[:2], bool) if mask is None else mask for x, mask in zip(inputs, masks, strict=True)]


@dataclasses.dataclass(eq=False)
class MergeVertex(GraphVertex):
    """Concatenates its inputs along `axis`: by default their features or channels."""

    axis: int | None = None

    def _axis(self, ndim: int) -> int:
        axis = shapes.feature_axis(ndim) if self.axis is None else checks.axes("axis", [self.axis], ndim)[0]
        if not 0 < axis < ndim:
            raise ValueError(f"axis must be one of an example's, got {axis}: StackVertex joins batches")
        return axis

    def output_shape(self, *given: Dims) -> Dims:
        axis = self._axis(len(given[0]) + 1) - 1
        shape = _common(given, [axis])
        lengths = [dims[axis] for dims in given]
        return *shape[:axis], None if None in lengths else sum(lengths), *shape[axis + 1 :]

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        ndim, axis = inputs[0].ndim, self._axis(inputs[0].ndim)
        if axis == shapes.feature_axis(ndim):
            return masking.union([m if m is None or ndim < 4 else m.max(axis=1, keepdims=True) for m in masks])
        if ndim == 3:
            return np.concatenate(_full_masks(inputs, masks), 1)
        pairs = zip(inputs, masks, strict=True)
        return np.concatenate([np.broadcast_to(True if m is None else m, x.shape) for x, m in pairs], axis)

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return tape.concatenate(inputs, self._axis(inputs[0].ndim))


def _product(first: Real, *rest: Real) -> Real:
    return first * _product(*rest) if rest else first


def _largest(first: Real, *rest: Real) -> Real:
    return maximum(first, _largest(*rest)) if rest else first


@dataclasses.dataclass(eq=False)
class ElementWiseVertex(GraphVertex):
    """`op` is "add", "subtract" (of two inputs), "product", "average" or "max". The inputs broadcast."""

    op: Annotated[str, one_of("add", "subtract", "product", "average", "max")] = "add"

    def output_shape(self, *given: Dims) -> Dims:
        if self.op == "subtract":
            expect_inputs(given, 2)
        return tuple(_common(given, broadcast=True))

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        """An input that is broadcast over steps or pixels, such as a gate, does not say which of them are present."""
        given = self._binding.input_shapes or [x.shape[1:] for x in inputs]
        lengths = [shape[:1] if len(shape) == 2 else shape[1:] for shape in given]
        spanned = [sum(length != 1 for length in entry) for entry in lengths]
        return masking.union([mask for mask, count in zip(masks, spanned, strict=True) if count == max(spanned)])

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        if self.op == "subtract":
            return inputs[0] - inputs[1]
        if self.op in ("product", "max"):
            return tape.elementwise(_product if self.op == "product" else _largest, *inputs)
        total = sum(inputs[1:], inputs[0])
        return total if self.op == "add" else total * (1 / len(inputs))


@dataclasses.dataclass(eq=False)
class StackVertex(GraphVertex):
    """Concatenates its inputs along the batch axis. Shorter sequences are padded with zeros.

    If any input has a mask, the padding is masked.
    """

    _changes_rows = True

    def output_shape(self, *given: Dims) -> Dims:
        if len(given[0]) != 2:
            return tuple(_common(given))
        width, lengths = _common(given, [0])[1], [dims[0] for dims in given]
        return None if None in lengths else max(lengths), width

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        if inputs[0].ndim == 3:
            longest = max(x.shape[1] for x in inputs)
            return np.concatenate([np.pad(m, [(0, 0), (0, longest - m.shape[1])]) for m in _full_masks(inputs, masks)])
        shape = np.broadcast_shapes(*(mask.shape[1:] for mask in masks if mask is not None))
        pairs = zip(inputs, masks, strict=True)
        return np.concatenate([np.broadcast_to(True if m is None else m, (len(x), *shape)) for x, m in pairs])

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        if inputs[0].ndim == 3 and len(lengths := {x.shape[1] for x in inputs}) > 1:
            inputs = [tape.pad(x, [(0, 0), (0, max(lengths) - x.shape[1]), (0, 0)]) for x in inputs]
        return tape.concatenate(inputs)


def _distance(squares: Real, eps: Real) -> Real:
    return redefined(sqrt(squares), (squares, lambda d, y: d * 0.5 / maximum(y, eps)))


@dataclasses.dataclass(eq=False)
class L2Vertex(GraphVertex):
    """The distance between two inputs, (N, 1). `eps` is the least divisor of its gradient."""

    eps: NotNegative = 1e-8

    def output_shape(self, *given: Dims) -> Dims:
        expect_inputs(given, 2)
        _common(given)
        return (1,)

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        return None if (mask := masking.union(masks)) is None else masking.per_example(mask)

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        squares = tape.elementwise(lambda a, b: (a - b) ** 2, *inputs)
        total = squares.sum(tuple(range(1, squares.ndim))).reshape(len(squares), 1)
        return tape.elementwise(_distance, total, float(self.eps))
