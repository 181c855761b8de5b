"""Layers and vertices of which only the forward pass is written, on the tape."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import copying, mapping

from .autodiff.recording import gradients
from .autodiff.variable import Variable, elementwise
from .base import passes, vertex
from .base.layer import Layer, derived_backward, derived_forward, run_layer
from .base.passes import Result
from .base.specs import declared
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

    def __init__(
        self, unit: Unit, inputs: Sequence[Array], training: bool, pretraining: bool = False, learns: bool = True
    ) -> None:
        """Without `learns`, the gradients of the parameters are left as they are."""
        table = unit._table if unit.built and not unit._parts() else {}
        self.inputs = [Variable(x, tracked=training) for x in inputs]
        self.params = {key: Variable(value, tracked=training) for key, value in table.items()}
        specs = unit.param_specs() if table and training and learns else {}
        self._outs = {
            key: out
            for key, out in unit._binding.gradients.items()
            if key in specs and not specs[key].statistic and specs[key].pretrain_only <= pretraining
        }

    def backward(self, result: Variable, upstream: Array, needs: Sequence[bool]) -> list[Array | None]:
        """Write the parameters' gradients, and return those of the inputs."""
        upstream = checks.real("dy", upstream, result.value, result.shape)
        wanted = [x for x, needed in zip(self.inputs, needs, strict=True) if needed]
        found = iter(gradients([result], [upstream], [*wanted, *(self.params[key] for key in self._outs)]))
        dx = [next(found) if needed else None for needed in needs]
        for out, gradient in zip(self._outs.values(), found, strict=True):
            if gradient is None:
                out.fill(0)
            else:
                copying.copy(gradient, out)
        return dx


def call(layer: Layer, x: Variable, mask: Array | None) -> tuple[Variable, Array | None]:
    """Another layer's pass as an operation of the tape, and the mask of its outputs."""
    y, vjp, mask, _ = run_layer(layer, x.value, x.tracked, mask)
    return Variable(y, [x], lambda dy, needs: [vjp and vjp(dy, needs[0])], effect=x.tracked and vjp is not None), mask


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


def record(
    layer: Any, x: Array, training: bool, mask: Array | None, hiding: Array | None
) -> tuple[Recording, Variable]:
    """Run a layer's `define` on the tape, with zeros in place of the inputs that the mask `hiding` hides."""
    recording = Recording(layer, [x], training)
    return recording, checked_result(
        "define", layer.define(masked(recording.inputs[0], hiding), recording.params, mask)
    )


class TapeLayer(Layer):
    """A layer whose backward pass comes from a recording of `define`."""

    _on_tape = _applies_mask = True
    _defines_masking: ClassVar[bool] = False  # whether `define` keeps hidden values out; if not, it gets zeros there
    forward, backward = derived_forward, derived_backward

    @abstractmethod
    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        """The outputs, from a batch and the parameters that `declare` asked for."""

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        recording, y = record(self, x, training, mask, None if self._defines_masking else mask)
        value = passes.checked(self, "forward", y.value)
        return Result(value, lambda dy, needs_dx: recording.backward(y, dy, [needs_dx])[0])


class SameDiffLayer(TapeLayer):
    """A base for layers of your own. Derive a dataclass, and write `define` and perhaps `declare`."""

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
    """A vertex whose backward pass comes from a recording of `define`."""

    _on_tape = _applies_mask = True
    forward, backward = vertex.derived_forward, vertex.derived_backward

    @abstractmethod
    def define(self, inputs: list[Variable], params: Params, masks: Masks) -> Variable:
        """The outputs, from a batch of each input and the parameters that `declare` asked for."""

    def _forward(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        recording = Recording(self, inputs, training)
        shown = [*map(masked, recording.inputs, self._value_masks(masks))]
        y = checked_result("define", self.define(shown, recording.params, masks))
        return Result(passes.checked(self, "forward", y.value), lambda dy, needs: recording.backward(y, dy, needs))


class SameDiffGraphVertex(TapeVertex):
    """A base for vertices of your own. Derive a dataclass, and write `define` and perhaps `declare`."""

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
