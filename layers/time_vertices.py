"""The vertices that work along time. Each can read the length or the mask of one of the network's inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from hotloop._options import of_type, optional
from hotloop.kernels.core.checks import Array

from .autodiff.variable import Variable
from .base.passes import Params, masked
from .base.vertex import GraphVertex, Masks, expect_inputs
from .core import masks as masking
from .core import shapes
from .core.shapes import Dims
from .feedforward import repeated
from .wrappers import at_steps

_check_name = of_type(str, "the name of one of the network's inputs")


@dataclasses.dataclass(eq=False)
class _AlongTime(GraphVertex):
    mask_input: Annotated[str | None, optional(_check_name)] = None

    def _references(self) -> Sequence[str]:
        return [] if self.mask_input is None else [self.mask_input]

    def output_shape(self, *given: Dims) -> Dims:
        expect_inputs(given[: len(given) - len(self._references())], 1)
        if not shapes.fits(shapes.spatial(given[0], 1), given[-1][:1]):
            raise ValueError(f"mask_input must have as many steps as the input {given[0]}, got shape {given[-1]}")
        return given[0]


class LastTimeStepVertex(_AlongTime):
    """From (N, T, F) to (N, F), at the last step that is not masked. A sequence without one stays masked.

    The mask is that of the network's input `mask_input`, or by default its own input's.
    """

    def output_shape(self, *given: Dims) -> Dims:
        return super().output_shape(*given)[1:]

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        return masking.examples_left(masks[0] if masks[-1] is None else masks[-1])

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return inputs[0][:, -1] if masks[-1] is None else at_steps(inputs[0], masking.last_steps(masks[-1]).clip(0))


def _mirrored_steps(mask: Array) -> Array:
    """For each step that is present, the one that it swaps with when those are reversed."""
    steps = np.zeros(mask.shape, np.int64)
    steps[mask] = mask.shape[1] - 1 - np.nonzero(mask[:, ::-1])[1]
    return steps


class ReverseTimeSeriesVertex(_AlongTime):
    """Reverses time. With a mask, the steps that are present swap among themselves, and the others become 0.

    The mask is that of the network's input `mask_input`, or by default its own input's.
    """

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        mask, swapped = masks[0], masks[-1]
        if mask is None or mask is swapped:
            return mask
        return mask[:, ::-1] if swapped is None else np.take_along_axis(mask, _mirrored_steps(swapped), 1) & swapped

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        if (mask := masks[-1]) is None:
            return inputs[0][:, ::-1]
        return masked(at_steps(inputs[0], _mirrored_steps(mask)), mask)


@dataclasses.dataclass(eq=False)
class DuplicateToTimeSeriesVertex(GraphVertex):
    """From (N, F) to (N, T, F), with the length and the mask of the network's input `input_name`."""

    input_name: Annotated[str, _check_name]

    def _references(self) -> Sequence[str]:
        return [self.input_name]

    def output_shape(self, *given: Dims) -> Dims:
        expect_inputs(given[:-1], 1)
        if len(given[0]) != 1 or len(given[1]) > 2:
            raise ValueError(f"the input must be a vector and input_name a sequence, got shapes {given}")
        return given[1][0], given[0][0]

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        examples, steps = masks
        if examples is None:
            return steps
        return np.broadcast_to(examples if steps is None else examples & steps, inputs[1].shape[:2])

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return repeated(inputs[0], inputs[1].shape[1])
