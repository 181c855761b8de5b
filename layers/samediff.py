"""Layers and vertices of which only the forward pass is written, on the tape."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import mapping

from .autodiff import recording
from .autodiff.variable import Variable, elementwise
from .base.layer import Layer
from .base.unit import Unit
from .base.vertex import GraphVertex, Masks
from .core import context
from .core import masks as masking
from .core.shapes import Dims

Params: TypeAlias = dict[str, Variable]
_PROBES = 48, 96  # for an open length


def checked_result(name: str, result: Any) -> Variable:
    if not isinstance(result, Variable):
        raise TypeError(f"{name} must return a tape.Variable, got {type(result).__name__}")
    return result


def masked(x: Variable, mask: Array | None) -> Variable:
    """x with zeros in place of what the mask hides."""
    return x if mask is None else elementwise(mapping.masked, masking.spread(mask, x.ndim), x)


class Recording:
    """A unit's inputs and parameters on the tape, for one pass."""

    def __init__(self, unit: Unit, inputs: Sequence[Array], training: bool, pretraining: bool = False) -> None:
        own = unit.built and not unit._parts()
        self.inputs = [Variable(x, tracked=training) for x in inputs]
        self.params = {key: Variable(value, tracked=training) for key, value in unit._table.items()} if own else {}
        specs, outs = (unit.param_specs(), unit._outputs()) if own and training else ({}, {})
        self._outs = {
            key: out
            for key, out in outs.items()
            if not specs[key].statistic and specs[key].pretrain_only <= pretraining
        }

    def backward(self, result: Variable, upstream: Array, needs: Sequence[bool]) -> list[Array | None]:
        """Write the parameters' gradients, and return those of the inputs."""
        upstream = checks.real("dy", upstream, result.value, result.shape)
        wanted = [x for x, needed in zip(self.inputs, needs, strict=True) if needed]
        found = iter(recording.gradients(result, upstream, [*wanted, *(self.params[key] for key in self._outs)]))
        dx = [next(found) if needed else None for needed in needs]
        for out, gradient in zip(self._outs.values(), found, strict=True):
            if gradient is None:
                out.fill(0)
            else:
                layout.copy(gradient, out)
        return dx


def call(layer: Layer, x: Variable, mask: Array | None) -> tuple[Variable, Array | None]:
    """Another layer's pass as an operation of the tape, and the mask of its outputs."""
    y, mask, pull, _ = layer._run(x.value, x.tracked, mask)
    return Variable(y, [x], lambda dy, needs: [pull and pull(dy, needs[0])], effect=pull is not None), mask


def probed_shape(unit: Unit, shapes: Sequence[Dims], run: Callable[[list[Variable], Params], Any]) -> Dims:
    """What `run` makes of zeros. With open lengths it is tried twice, to see which of its result's follow them."""
    zero, results = context.current().dtype.type(0), []
    params = {key: Variable(np.broadcast_to(zero, spec.shape)) for key, spec in unit._declared(shapes).items()}
    for length in _PROBES[: 1 + any(None in shape for shape in shapes)]:
        inputs = [Variable(np.broadcast_to(zero, (2, *(n or length for n in shape)))) for shape in shapes]
        with context.among(None):
            results.append(checked_result("define", run(inputs, params)).shape)
        if results[-1][:1] != (2,):
            raise ValueError(f"define must keep the batch axis, but gave shape {results[-1]} for 2 examples")
    return tuple(a if a == b else None for a, b in zip(results[0][1:], results[-1][1:], strict=True))


class Taped(Layer):
    """A layer whose backward pass comes from a recording of `define`."""

    _stops = _applies_mask = True
    _defines_masking: ClassVar[bool] = False  # whether `define` keeps hidden values out; if not, it gets zeros there

    @abstractmethod
    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        """The outputs, from a batch and the parameters that `declare` asked for."""

    def _record(self, x: Array, training: bool, mask: Array | None) -> tuple[Recording, Variable]:
        tape = Recording(self, [x], training)
        shown = tape.inputs[0] if self._defines_masking else masked(tape.inputs[0], mask)
        return tape, checked_result("define", self.define(shown, tape.params, mask))

    def _defined(self, x: Array, training: bool, mask: Array | None) -> Array:
        tape, y = self._record(x, training, mask)
        self._keep(training, tape, y)
        return y.value

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        tape, y = self._kept()
        return tape.backward(y, dy, [needs_dx])[0]


class TapeLayer(Taped):
    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        return self._defined(x, training, mask)


class SameDiffLayer(TapeLayer):
    """For a layer of your own: derive a dataclass, and write `define` and, if it has parameters, `declare`."""

    def output_shape(self, input_shape: Dims) -> Dims:
        return probed_shape(self, [input_shape], lambda inputs, params: self.define(inputs[0], params, None))


def _check_function(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"function must be a function of tape variables, got {function!r}")


@dataclasses.dataclass(eq=False)
class SameDiffLambdaLayer(SameDiffLayer):
    """`function(x)`, without parameters."""

    function: Callable[[Variable], Variable]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_function(self.function)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return self.function(x)


class TapeVertex(GraphVertex):
    _stops = _applies_mask = True

    @abstractmethod
    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        """The outputs, from a batch of each input and the parameters that `declare` asked for."""

    def forward(self, inputs: Sequence[Array], training: bool = False, masks: Masks | None = None) -> Array:
        tape = Recording(self, inputs, training)
        shown = [*map(masked, tape.inputs, self._value_masks(masks))] if masks else tape.inputs
        y = checked_result("define", self.define(shown, tape.params, masks or [None] * len(inputs)))
        self._keep(training, tape, y)
        return y.value

    def backward(self, dy: Array, needs: Sequence[bool] | None = None) -> Sequence[Array | None]:
        tape, y = self._kept()
        return tape.backward(y, dy, needs or [True] * len(tape.inputs))


class SameDiffGraphVertex(TapeVertex):
    """For a vertex of your own: derive a dataclass, and write `define` and, if it has parameters, `declare`."""

    def output_shape(self, *shapes: Dims) -> Dims:
        return probed_shape(self, shapes, lambda inputs, params: self.define(inputs, params, [None] * len(inputs)))


@dataclasses.dataclass(eq=False)
class SameDiffLambdaVertex(SameDiffGraphVertex):
    """`function(*inputs)`, without parameters."""

    function: Callable[..., Variable]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_function(self.function)

    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        return self.function(*inputs)
