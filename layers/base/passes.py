"""The result of a forward pass, and the links between the three ways in which a pass can be written.

Within a network, a forward pass returns its *vjp* (vector-Jacobian product): the function from the gradient of its
outputs to those of its inputs, which also writes the gradients of its parameters. A built-in layer is written in that
form, or as a `define` on the tape, and its `forward` and `backward` are derived. A user writes those two methods, and
the vjp is derived.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import copying, mapping
from hotloop.layers import activations
from hotloop.layers.autodiff.recording import gradients
from hotloop.layers.autodiff.variable import Variable, elementwise
from hotloop.layers.core import masks
from hotloop.layers.core.shapes import Dims

from .unit import twin

_Method = TypeVar("_Method", bound=Callable[..., Any])
Vjp: TypeAlias = Callable[[Any, Any], Any]  # a layer's is (dy, needs_dx) -> dx; a vertex's has a list of each
Params: TypeAlias = dict[str, Variable]

# A user must write such a method. A built-in class gets it when it is made, which a type checker would not see.
required: Callable[[_Method], _Method] = abc.abstractmethod


class Result(NamedTuple):
    """The outputs of a forward pass; or the losses of an output layer, whose vjp ignores its `dy`."""

    value: Array
    vjp: Any  # a `Vjp`, to be called once, and only after a training pass; or None if no gradient gets through
    mask: Array | None = None
    logits: Array | None = None  # from which the losses were computed

    def after(self, earlier_vjp: Callable[[Any], Any]) -> "Result":
        """The same result, with a vjp that goes on back through a step that came before."""
        if (vjp := self.vjp) is None:
            return self
        return self._replace(vjp=lambda dy, needs: None if (dx := vjp(dy, needs)) is None else earlier_vjp(dx))

    def activated(self, activation: activations.Activation, rng: np.random.Generator | None = None) -> "Result":
        """The result followed by an activation, in a kernel of its own."""
        if activation is None:
            return self
        vjp = self.vjp
        y, activation_vjp = activations.apply(activation, self.value, rng)
        return Result(y, lambda dy, needs: vjp(activation_vjp(dy), needs))

    def masked(self, mask: Array | None) -> "Result":
        """The result with zeros in place of the outputs that the mask hides."""
        if mask is None:
            return self
        vjp = self.vjp
        return Result(masks.applied(self.value, mask), lambda dy, needs: vjp(masks.applied(dy, mask), needs))


def with_weight_noise(unit: Any, training: bool, run: Callable[[Any], Result]) -> Result:
    """`run(unit)`, where in training a twin with noisy parameters stands in for a unit that has weight noise."""
    binding = unit._binding
    if not binding.weight_noise or (rng := binding.random(training)) is None:
        return run(unit)
    noisy = {key: noise.apply(unit._table[key], rng) for key, noise in binding.weight_noise}
    result = run(twin(unit, _table=unit._table | {key: value for key, (value, _) in noisy.items()}))

    def vjp(dy: Any, needs: Any) -> Any:
        dx = result.vjp and result.vjp(dy, needs)
        for key, (_, noise_vjp) in noisy.items():
            if (through_noise := noise_vjp(gradient := binding.gradients[key])) is not gradient:
                copying.copy(through_noise, gradient)
        return dx

    return result._replace(vjp=vjp)


# From a vjp to the public methods.


def save(unit: Any, training: bool, *values: Any) -> None:
    """Keep values from a call of `forward` for the next call of `backward`."""
    if training:
        vars(unit)["_saved"] = values


def take_saved(unit: Any) -> Any:
    if (values := vars(unit).pop("_saved", None)) is None:
        raise RuntimeError(f"{type(unit).__name__}.backward needs a call of forward(x, training=True) first")
    return values


# From the public methods, which a user may have written, to a vjp.


def lent(unit: Any, array: Array) -> Array:
    """An argument for a method that may overwrite it. A user's method gets a copy, since other layers read it too."""
    return array if unit._binding.trusted or unit._on_tape else array.copy(order="K")


def checked(unit: Any, method: str, value: Any, shape: Dims | None = None) -> Array:
    """The result of a method, from which the kernels must get no wrong dtype or shape."""
    return checks.real(f"the result of {type(unit).__name__}.{method}", value, getattr(unit, "_params", None), shape)


def _checked_gradients(unit: Any, found: Any, shapes: Sequence[Dims], needs: Sequence[bool]) -> list[Array | None]:
    if not isinstance(found, tuple | list) or len(found) != len(shapes):
        raise TypeError(f"{type(unit).__name__}.backward must give a list of {len(shapes)} gradients, got {found!r}")
    return [
        checked(unit, "backward", gradient, shape) if needed and (gradient is not None or not unit._on_tape) else None
        for gradient, shape, needed in zip(found, shapes, needs, strict=True)
    ]


def backward_as_vjp(unit: Any, training: bool, inputs: Any) -> Vjp | None:
    """The vjp of the `forward` that was just called on `inputs`: an array, or for a vertex a list of them.

    What that call saved lives as long as the vjp.
    """
    if not training:
        return None
    saved = vars(unit).pop("_saved", None)
    shapes = [x.shape for x in inputs] if isinstance(inputs, list) else inputs.shape

    def vjp(dy: Any, needs: Any) -> Any:
        vars(unit)["_saved"] = saved
        found = unit.backward(lent(unit, dy), needs)
        if unit._binding.trusted:
            return found
        if isinstance(shapes, list):
            return _checked_gradients(unit, found, shapes, needs)
        return _checked_gradients(unit, [found], [shapes], [needs])[0]

    return vjp


# From a `define` on the tape to a vjp.


def checked_result(name: str, result: Any) -> Variable:
    if not isinstance(result, Variable):
        raise TypeError(f"{name} must return a tape.Variable, got {type(result).__name__}")
    return result


def masked(x: Variable, mask: Array | None) -> Variable:
    """x with zeros in place of what the mask hides."""
    return x if mask is None else elementwise(mapping.masked, masks.spread(mask, x.ndim), x)


class Recording:
    """A unit's inputs and parameters on the tape, for one pass."""

    def __init__(
        self, unit: Any, inputs: Sequence[Array], training: bool, pretraining: bool = False, learns: bool = True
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


def record(
    layer: Any, x: Array, training: bool, mask: Array | None, hiding: Array | None
) -> tuple[Recording, Variable]:
    """Run a layer's `define` on the tape, with zeros in place of the inputs that the mask `hiding` hides."""
    recording = Recording(layer, [x], training)
    y = layer.define(masked(recording.inputs[0], hiding), recording.params, mask)
    return recording, checked_result("define", y)
