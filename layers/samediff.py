"""Layers and vertices of which only the forward pass is written, on the tape."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from hotloop._options import of_type
from hotloop.kernels.core.checks import Array

from .autodiff.variable import Variable
from .base.layer import Layer
from .base.passes import Params, checked_result
from .base.unit import declared
from .base.vertex import GraphVertex, Masks, Unit
from .core import context
from .core.shapes import Dims

_PROBES = 48, 96  # for an open length


def probed_shape(unit: Unit, shapes: Sequence[Dims], run: Callable[[list[Variable], Params], Any]) -> Dims:
    """The shape that `run` makes of zeros. With open lengths it runs twice, to see which lengths follow those."""
    zero, results = context.current().dtype.type(0), []
    params = {key: Variable(np.broadcast_to(zero, spec.shape)) for key, spec in declared(unit, shapes).items()}
    for length in _PROBES[: 1 + any(None in shape for shape in shapes)]:
        inputs = [Variable(np.broadcast_to(zero, (2, *(n or length for n in shape)))) for shape in shapes]
        with context.among(None):
            results.append(checked_result("define", run(inputs, params)).shape)
        if results[-1][:1] != (2,):
            raise ValueError(f"define must keep the batch axis, but gave shape {results[-1]} for 2 examples")
    return tuple(a if a == b else None for a, b in zip(results[0][1:], results[-1][1:], strict=True))


class SameDiffLayer(Layer):
    """A base for layers of your own. Derive a dataclass, and write `define` and perhaps `declare`."""

    def output_shape(self, input_shape: Dims) -> Dims:
        return probed_shape(self, [input_shape], lambda inputs, params: self.define(inputs[0], params, None))

    @abstractmethod
    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        """The outputs, from a batch and the parameters that `declare` asked for."""


_check_function = of_type(Callable, "a function of tape variables")


@dataclasses.dataclass(eq=False)
class SameDiffLambdaLayer(SameDiffLayer):
    """`function(x)`, without parameters."""

    function: Annotated[Callable[[Variable], Variable], _check_function]

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return self.function(x)


class SameDiffGraphVertex(GraphVertex):
    """A base for vertices of your own. Derive a dataclass, and write `define` and perhaps `declare`."""

    def output_shape(self, *shapes: Dims) -> Dims:
        return probed_shape(self, shapes, lambda inputs, params: self.define(inputs, params, [None] * len(inputs)))

    @abstractmethod
    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        """The outputs, from a batch of each input and the parameters that `declare` asked for."""


@dataclasses.dataclass(eq=False)
class SameDiffLambdaVertex(SameDiffGraphVertex):
    """`function(*inputs)`, without parameters."""

    function: Annotated[Callable[..., Variable], _check_function]

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return self.function(*inputs)
