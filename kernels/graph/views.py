"""The operations of a graph that only look at memory in another way, and those that only move values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.strides import broadcast_steps, reshaped_strides

from .ir import Memory, Op, Value


@dataclasses.dataclass(frozen=True)
class Number(Op):
    """A number as an array with no axes. Unlike a constant within a formula, a new one compiles nothing."""

    is_view = True
    number: float

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (result,) = outputs
        with np.errstate(over="ignore"):
            wide = memory.constant(np.array(self.number, widened(result.dtype)))
        return [wide if wide.dtype == result.dtype else layout.copy(wide, memory.empty(result, ()))]


@dataclasses.dataclass(frozen=True)
class Transpose(Op):
    is_view = True
    axes: Order

    @property
    def inverse(self) -> Order:
        return tuple(map(self.axes.index, range(len(self.axes))))

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        return [inputs[0].transpose(self.axes)]


@dataclasses.dataclass(frozen=True)
class Reshape(Op):
    """The elements in row-major order, in the shape of the output. It copies where the strides leave no other way."""

    is_view = True

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (x,), shape = inputs, outputs[0].shape
        if reshaped_strides(x.shape, x.strides, x.itemsize, shape) is None and _has_channels_last(x, shape):
            image = layout.empty(shape, x, layout.channels_last(len(shape)))
            if reshaped_strides(shape, image.strides, x.itemsize, x.shape) is not None:
                layout.copy(x, image.reshape(x.shape))
                return [image]
        return [x.reshape(shape)]


def _has_channels_last(x: Array, shape: Shape) -> bool:
    """Whether x, which is to become an image of this shape, has the channels of a pixel near each other."""
    step_after = {math.prod(x.shape[:axis]): abs(step) for axis, step in enumerate(x.strides)}
    # The steps of the channels and of each spatial axis. One that starts within an axis of x is of no account.
    steps = [step_after.get(math.prod(shape[:axis]), math.inf) for axis in range(1, len(shape))]
    return len(shape) > 3 and 0 < steps[0] < min(steps[1:]) < math.inf


@dataclasses.dataclass(frozen=True)
class Slice(Op):
    is_view = True
    ranges: tuple[range, ...]  # for each axis

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        return [inputs[0][tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in self.ranges)]]


@dataclasses.dataclass(frozen=True)
class Broadcast(Op):
    is_view = True

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        x, shape = inputs[0], outputs[0].shape
        return [x.strided(shape, broadcast_steps(x.shape, x.strides, len(shape)))]


@dataclasses.dataclass(frozen=True)
class Assemble(Op):
    """New memory that holds each input in a region of its own: a concatenation, a padded array or a copy.

    `layouts` lets the producer of an input write straight into its region, and then nothing is left to copy.
    """

    starts: tuple[Shape, ...]  # of each input's region
    fill: float | None = None  # for all that lies round a single input
    strides: Shape | None = None  # which the result must have; they leave no gaps
    may_be_kept: bool = True

    def reads_gaps(self, index: int) -> bool:
        return True

    def region(self, whole: Array, index: int, shape: Shape) -> Array:
        return whole[tuple(slice(start, start + n) for start, n in zip(self.starts[index], shape, strict=True))]

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        whole = memory.empty(outputs[0], layout.order_of(max(inputs, key=lambda part: part.size)))
        for index, part in enumerate(inputs):
            if not _is_same_memory(part, region := self.region(whole, index, part.shape)):
                layout.copy(part, region)
        inner = whole
        for axis, start in enumerate(self.starts[0] if self.fill is not None else ()):
            before, stop = (slice(None),) * axis, start + inputs[0].shape[axis]
            for border in inner[(*before, slice(start))], inner[(*before, slice(stop, None))]:
                if border.size:
                    border.fill(self.fill)
            inner = inner[(*before, slice(start, stop))]
        return [whole]


def _is_same_memory(a: Any, b: Any) -> bool:
    steps = (broadcast_steps(view.shape, view.strides, view.ndim) for view in (a, b))
    return a.slot is b.slot and a.offset == b.offset and next(steps) == next(steps)
