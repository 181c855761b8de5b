"""The vertices that cut, scale or reshape one input. Axes count from the batch axis."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from hotloop._options import NotNegative, Number, one_of, optional
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.kernels.math import maximum, sqrt

from . import tape
from .autodiff.variable import Variable
from .base.layer import Inner, run_layer
from .base.passes import Params, Result
from .base.vertex import GraphVertex, Masks, Unit, as_vertex_result, expect_inputs
from .core import masks as masking
from .core import shapes, windows
from .core.formats import Formats
from .core.shapes import Dims


class _OfOne(GraphVertex):
    def output_shape(self, *given: Dims) -> Dims:
        expect_inputs(given, 1)
        return self._shape(given[0])

    def _shape(self, shape: Dims) -> Dims:
        return shape


@dataclasses.dataclass(eq=False)
class SubsetVertex(_OfOne):
    """The features or channels from `first` to `last`, both included."""

    first: int
    last: int

    def _shape(self, shape: Dims) -> Dims:
        if checks.integer("last", self.last, checks.integer("first", self.first, 0)) >= shapes.features(shape):
            raise ValueError(f"last must be less than the {shapes.features(shape)} features, got {self.last}")
        return shapes.with_features(shape, self.last - self.first + 1)

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        (mask,) = masks
        return mask[:, self.first : self.last + 1] if mask is not None and mask.ndim > 2 and mask.shape[1] > 1 else mask

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        (x,) = inputs
        return x[*[slice(None)] * shapes.feature_axis(x.ndim), self.first : self.last + 1]


@dataclasses.dataclass(eq=False)
class UnstackVertex(_OfOne):
    """Part number `index` of a batch that is cut into `stack_size` equal parts."""

    index: int
    stack_size: int

    _changes_rows = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("stack_size", self.stack_size, checks.integer("index", self.index, 0) + 1)

    def _rows(self, count: int) -> slice:
        size, left = divmod(count, self.stack_size)
        if left:
            raise ValueError(f"the batch must be a multiple of stack_size={self.stack_size}, got {count} rows")
        return slice(self.index * size, (self.index + 1) * size)

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        return None if masks[0] is None else masks[0][self._rows(len(inputs[0]))]

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return inputs[0][self._rows(len(inputs[0]))]


@dataclasses.dataclass(eq=False)
class ScaleVertex(_OfOne):
    """`x * factor`."""

    factor: Number

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return inputs[0] * float(self.factor)


@dataclasses.dataclass(eq=False)
class ShiftVertex(_OfOne):
    """`x + shift`."""

    shift: Number

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return inputs[0] + float(self.shift)


def _check_new_shape(name: str, shape: Any) -> None:
    sizes = [checks.integer(name, n, -1) for n in shape] if isinstance(shape, tuple | list) else []
    if len(sizes) < 2 or 0 in sizes or sizes.count(-1) > 1:
        raise ValueError(f"{name} must have two or more positive sizes, of which one may be -1; got {shape!r}")


@dataclasses.dataclass(eq=False)
class ReshapeVertex(_OfOne):
    """Reshapes to `shape`, which includes the batch axis and may have one -1. `order` is "c" or "f", as in NumPy.

    A mask is reshaped to `mask_shape`. Without one, it moves with the values. With a `data_format`, as a network takes
    it, both shapes are meant in that order.
    """

    shape: Annotated[Sequence[int], _check_new_shape]
    order: Annotated[str, one_of("c", "f")] = "c"
    mask_shape: Annotated[Sequence[int] | None, optional(_check_new_shape)] = None
    _: KW_ONLY
    data_format: Annotated[str | Sequence[str] | None, lambda _, names: Formats(names)] = None

    _changes_rows = True

    def _shape(self, shape: Dims) -> Dims:
        if None not in shape and self.shape[0] == -1:
            old, new = math.prod(shape), math.prod(self.shape[1:])
            if old % new and new % old:
                raise ValueError(f"shape must split or join whole examples of {old} values, got {tuple(self.shape)}")
        return Formats(self.data_format).inward_shape(tuple(None if n == -1 else int(n) for n in self.shape[1:]))

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        (x,), (mask,) = inputs, masks
        if mask is not None and self.mask_shape is not None:
            try:
                return mask.reshape(self.mask_shape, order="F" if self.order == "f" else "C")
            except ValueError:
                raise ValueError(f"mask_shape must hold a mask of shape {mask.shape}, got {self.mask_shape}") from None
        if mask is None:
            return None
        present = self._reshaped(np.broadcast_to(masking.spread(mask, x.ndim), x.shape))
        return masking.condensed(present, present.shape)

    def _reshaped(self, x: Any) -> Any:
        """x, a variable or an array, in the new shape."""
        formats = Formats(self.data_format)
        x = formats.outward(x)
        return formats.inward(x.reshape(self.shape) if self.order == "c" else x.T.reshape(self.shape[::-1]).T)

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return self._reshaped(inputs[0])


@dataclasses.dataclass(eq=False)
class L2NormalizeVertex(_OfOne):
    """`x / max(norm(x), eps)`, with the norm over `axes`: by default, all of an example's."""

    axes: Sequence[int] | None = None
    eps: NotNegative = 1e-8

    def _axes(self, ndim: int) -> Sequence[int]:
        return tuple(range(1, ndim)) if self.axes is None else checks.axes("axes", self.axes, ndim)

    def _shape(self, shape: Dims) -> Dims:
        self._axes(len(shape) + 1)
        return shape

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        (x,) = inputs
        squares = (x**2).sum(self._axes(x.ndim), keepdims=True)
        return x / tape.elementwise(lambda squares, eps: maximum(sqrt(squares), eps), squares, float(self.eps))


@dataclasses.dataclass(eq=False)
class PoolHelperVertex(_OfOne):
    """Drops the first row and column of images, which makes pooling agree with Caffe's in GoogLeNet."""

    def _shape(self, shape: Dims) -> Dims:
        if 1 in shapes.spatial(shape, 2):
            raise ValueError(f"the input must have at least two rows and columns, got shape {shape}")
        return shapes.resized(shape, 2, lambda sizes: [n - 1 for n in sizes])

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        return None if masks[0] is None else windows.cropped_mask(masks[0], inputs[0], [(1, 0)] * 2)

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return inputs[0][:, :, 1:, 1:]


@dataclasses.dataclass(eq=False)
class PreprocessorVertex(GraphVertex):
    """Applies one of `preprocessors`."""

    preprocessor: Inner

    _delegates = True

    def _parts(self) -> Sequence[tuple[str, Unit]]:
        return [("{}", self.preprocessor)]

    def output_shape(self, *given: Dims) -> Dims:
        expect_inputs(given, 1)
        return self.preprocessor.output_shape(given[0])

    def _forward(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        return as_vertex_result(run_layer(self.preprocessor, inputs[0], training, masks[0]))
