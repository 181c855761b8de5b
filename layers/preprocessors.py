"""Preprocessors: layers without parameters that lead from one kind of data to another.

Where time is folded into the batch, step t of sequence n is row t * N + n.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from hotloop._options import Flag, check_type
from hotloop._pickling import PrivateAttributes
from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.ops import copying

from . import tape
from .autodiff.variable import Variable
from .base.layer import Layer, call, check_inner
from .base.passes import Params, Recording, Result, masked
from .base.unit import parameter_shapes
from .core import context, masks, shapes
from .core.batches import option_array
from .core.shapes import Dims

__all__ = [
    "CnnToFeedForward", "CnnToRnn", "Composable", "FeedForwardToCnn", "FeedForwardToRnn", "Rescale", "RnnToCnn",
    "RnnToFeedForward",
]  # fmt: skip


def _image_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) not in (3, 4):
        raise ValueError(f"shape must be (C, H, W) or (C, D, H, W), got {shape!r}")
    return tuple(checks.integer("shape", n, 1) for n in shape)


@dataclasses.dataclass(eq=False)
class CnnToFeedForward(Layer):
    """Flattens each example, row-major; with `channels_last`, as if its channels came last.

    `shape`, if given, is what the examples must have: it fixes the lengths that are open before.
    """

    shape: Sequence[int] | None = None
    channels_last: Flag = False

    def output_shape(self, input_shape: Dims) -> Dims:
        if self.shape is None:
            return (shapes.size(input_shape),)
        if not shapes.fits(input_shape, shape := _image_shape(self.shape)) and input_shape != (math.prod(shape),):
            raise ValueError(f"the input must have shape {shape}, got {input_shape}")
        return (math.prod(shape),)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_example(mask)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        x = x.transpose(layout.channels_last(x.ndim)) if self.channels_last and x.ndim > 3 else x
        return x.reshape(len(x), math.prod(x.shape[1:]))


@dataclasses.dataclass(eq=False)
class FeedForwardToCnn(Layer):
    """The reverse of `CnnToFeedForward`, to images or volumes of this shape."""

    shape: Sequence[int]
    channels_last: Flag = False

    def output_shape(self, input_shape: Dims) -> Dims:
        if input_shape not in (shape := _image_shape(self.shape), (math.prod(shape),)):
            raise ValueError(f"the input must have {math.prod(shape)} features to be {shape}, got shape {input_shape}")
        return shape

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.spread(mask, len(self.shape) + 1)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        rank = len(self.shape)
        if self.channels_last and x.ndim == 2:
            return x.reshape(len(x), *self.shape[1:], self.shape[0]).transpose(0, rank, *range(1, rank))
        images = x.reshape(len(x), *self.shape)
        return Variable(copying.dense(images.value, layout.channels_last(rank + 1)), [images], lambda dy, _: [dy])


@dataclasses.dataclass(eq=False)
class RnnToFeedForward(Layer):
    """From (N, T, F) to (T * N, F)."""

    _changes_rows = True

    def output_shape(self, input_shape: Dims) -> Dims:
        shapes.spatial(input_shape, 1)
        return input_shape[1:]

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return mask.T.reshape(-1, 1)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return x.transpose(1, 0, 2).reshape(len(x) * x.shape[1], x.shape[2])


@dataclasses.dataclass(eq=False)
class FeedForwardToRnn(Layer):
    """From (T * N, F) to (N, T, F), where N is the number of examples that the network was given."""

    _changes_rows = True

    def output_shape(self, input_shape: Dims) -> Dims:
        return None, *shapes.vector(input_shape)

    def _split(self, rows: int) -> tuple[int, int]:
        count = context.current().rows or rows
        if count and rows % count:
            raise ValueError(f"the rows must be a whole number of steps of the {count} examples, got {rows}")
        return rows // count if count else 1, count

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return mask.reshape(self._split(len(x))).T

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return x.reshape(*self._split(len(x)), x.shape[1]).transpose(1, 0, 2)


@dataclasses.dataclass(eq=False)
class Rescale(Layer):
    """`(x - centre) * scale + shift`, each a number or one for each feature or channel. What is masked becomes 0."""

    scale: Any = 1.0
    shift: Any = 0.0
    centre: Any = 0.0

    def output_shape(self, input_shape: Dims) -> Dims:
        for name in "scale", "shift", "centre":
            given, count = option_array(name, getattr(self, name)), shapes.features(input_shape)
            if given.shape not in ((), (count,)):
                raise ValueError(
                    f"{name} must be a number or {count} numbers, got {given.dtype} of shape {given.shape}"
                )
        return input_shape

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        shape = -1, *[1] * (x.ndim - 1 - shapes.feature_axis(x.ndim))
        given = (np.reshape(value, shape) for value in (self.scale, self.shift, self.centre))
        return masked(tape.elementwise(lambda x, scale, shift, centre: (x - centre) * scale + shift, x, *given), mask)


class _Series(Layer):
    """Runs several preprocessors in turn."""

    _steps: Sequence[Layer]
    _private_attributes: ClassVar[PrivateAttributes] = {"_steps": None}
    _delegates = True

    def _parts(self) -> Sequence[tuple[str, Layer]]:
        return [("{}", step) for step in self._steps]

    def _shapes_of(self, part: Layer | None, inputs: Sequence[Dims]) -> Sequence[Dims]:
        (shape,) = inputs
        for step in self._steps:
            if step is part:
                break
            if parameter_shapes(step, [shape]):
                raise ValueError(f"a preprocessor must have no parameters, got a {type(step).__name__}")
            shape = step.output_shape(shape)
        return [shape]

    def output_shape(self, input_shape: Dims) -> Dims:
        return self._shapes_of(None, [input_shape])[0]

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        with context.within(context.current()._replace(states=None)), context.among(None):
            return self._forward(x, False, mask).mask

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        recording = Recording(self, [x], training)
        y = recording.inputs[0]
        for step in self._steps:
            y, mask = call(step, y, mask)
        return Result(y.value, lambda dy, needs_dx: recording.backward(y, dy, [True])[0] if needs_dx else None, mask)


@dataclasses.dataclass(eq=False)
class Composable(_Series):
    """Several preprocessors in turn."""

    preprocessors: Sequence[Layer]

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, step in enumerate(check_type("preprocessors", self.preprocessors, tuple | list, "a list")):
            check_inner(f"preprocessors[{index}]", step)
        self._steps = self.preprocessors


@dataclasses.dataclass(eq=False)
class CnnToRnn(_Series):
    """From images (T * N, C, H, W) to (N, T, C * H * W)."""

    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._steps = CnnToFeedForward(self.shape), FeedForwardToRnn()


@dataclasses.dataclass(eq=False)
class RnnToCnn(_Series):
    """From (N, T, C * H * W) to images (T * N, C, H, W)."""

    shape: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._steps = RnnToFeedForward(), FeedForwardToCnn(self.shape)
