"""The base classes of layers."""

import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.layers import activations, noise
from hotloop.layers.activations import Activation
from hotloop.layers.core import context, masks
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import ParamSpec, Slot

from .unit import Result, Unit

if TYPE_CHECKING:
    from hotloop.layers.output import BaseOutputLayer
    from hotloop.layers.targets import Target

Pull: TypeAlias = Callable[[Any, bool], Any]  # (dy, needs_dx) -> dx or None


@functools.lru_cache(maxsize=1024)
def _takes_mask(method: Callable[..., Any]) -> bool:
    return "mask" in inspect.signature(method).parameters


def call_with_mask(method: Any, x: Array, training: bool, mask: Array | None) -> Any:
    """A user's method may leave the mask out."""
    return method(x, training) if mask is None or not _takes_mask(method.__func__) else method(x, training, mask=mask)


def followed_by(pull: Pull, through: Callable[[Any], Any]) -> Pull:
    """A backward pass, after which `through` takes the gradient back over a step that came before."""
    return lambda dy, needs_dx: None if (dx := pull(dy, needs_dx)) is None else through(dx)


def before(result: Result, through: Callable[[Any], Any]) -> Result:
    """`result`, where `through` takes the gradient back over a step that came before it."""
    return result if result.pull is None else result._replace(pull=followed_by(result.pull, through))


def on_present(x: Array, mask: Array, run: Callable[[Array], Result]) -> Result:
    """`run(x)` with zeros in place of what the mask hides, which gets no gradient either."""
    return before(run(masks.applied(x, mask)), lambda dx: masks.applied(dx, mask))


@dataclasses.dataclass(eq=False)
class Layer(Unit):
    """A dataclass of options with a forward and a backward pass. Shapes leave out the batch axis."""

    dropout: Any = dataclasses.field(default=None, repr=False, kw_only=True)

    _dropout = None  # type: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        noise.input_noise("dropout", self.dropout)

    def output_shape(self, input_shape: Dims) -> Dims:
        """Check that the layer can take such inputs, and give the shape of its outputs."""
        return input_shape

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        """The parameters that the layer needs for such inputs."""
        return {}

    @abstractmethod
    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        """The outputs for a batch. With `training`, it keeps what `backward` needs."""

    @abstractmethod
    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        """Overwrite the layer's gradients with sums over the batch. Returns the input's gradient, if it is needed."""

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        """The mask of the outputs, for inputs that have one."""
        return mask

    def _indices(self) -> int:
        """0 if it takes reals; 1 if an index for each example, and 2 if a sequence of them."""
        return 0

    def _scorer(self) -> "BaseOutputLayer | None":
        """The output layer that it is, or wraps."""
        return None

    def _collect(self, shapes: Sequence[Dims], frozen: bool) -> dict[str, Slot]:
        self._dropout = None if frozen or self._freezes else noise.input_noise("dropout", self.dropout)
        if self._dropout is not None and self._indices():
            raise ValueError("dropout acts on the input, which must not be indices: put a DropoutLayer after this one")
        return super()._collect(shapes, frozen)

    def _with_noise(self, x: Array, training: bool, run: Callable[[Self, Array], Result]) -> Result:
        """`run(layer, x)`, with dropout and weight noise."""
        if self._dropout is None or (rng := self._random(training)) is None:
            return self._with_weight_noise(training, lambda layer: run(layer, x)) if self._noisy else run(self, x)
        dropped, through = self._dropout.apply(x, rng)
        return before(self._with_weight_noise(training, lambda layer: run(layer, dropped)), through)

    def _run(self, x: Array, training: bool, mask: Array | None) -> Result:
        """A forward pass as a network makes it."""
        if self._dropout is None and not self._noisy:
            return self._pass(x, training, mask)
        return self._with_noise(x, training, lambda layer, x: layer._pass(x, training, mask))

    def _pass(self, x: Array, training: bool, mask: Array | None) -> Result:
        if mask is None or self._applies_mask:
            return self._checked_pass(x, training, mask)
        return on_present(x, mask, lambda x: self._checked_pass(x, training, mask))

    def _checked_pass(self, x: Array, training: bool, mask: Array | None) -> Result:
        y = call_with_mask(self.forward, self._lent(x), training, mask)
        y, pull = self._checked("forward", y), self._pull(training, x)
        return Result(y, None if mask is None else masks.fitted(self.output_mask(x, mask), y), pull)

    def _score(self, x: Array, training: bool, mask: Array | None, target: "Target") -> Result:
        """The losses, for a layer that has a `_scorer`."""
        raise NotImplementedError

    def _run_scored(self, x: Array, training: bool, mask: Array | None, target: "Target") -> Result:
        """`_score` as a network calls it."""
        if mask is None or self._applies_mask:
            return self._score(x, training, mask, target)
        return on_present(x, mask, lambda x: self._score(x, training, mask, target))


class Chaining(Layer):
    """A layer that is defined by `_pass`, because it hands masks and gradients from part to part."""

    _applies_mask = True

    @abstractmethod
    def _pass(self, x: Array, training: bool, mask: Array | None) -> Result: ...

    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        result = self._pass(x, training, mask)
        self._keep(training, result.pull)
        return result.value

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (pull,) = self._kept()
        return None if pull is None else pull(dy, needs_dx)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        with context.within(context.current()._replace(states=None)), context.among(None):
            return self._pass(x, False, mask).mask


def check_inner(name: str, layer: Any, outputs: bool = False) -> None:
    """For a layer that is given to a wrapper."""
    if not isinstance(layer, Layer):
        raise TypeError(f"{name} must be a Layer, got {layer!r}")
    if layer.built:
        raise ValueError(f"{name} must be a new layer, got a {type(layer).__name__} that is in use: pass its clone()")
    if layer._scorer() is not None and not outputs:
        raise TypeError(f"{name} must not be an output layer, got a {type(layer).__name__}")


@dataclasses.dataclass(eq=False, kw_only=True)
class FusedActivationLayer(Layer):
    """A layer whose kernel can apply an activation to its results."""

    activation: Activation = "identity"

    _applies_mask = True
    _cheap: ClassVar[bool] = False  # whether its backward pass may as well compute the activation's input again

    def __post_init__(self) -> None:
        super().__post_init__()
        activations.check(self.activation)

    @abstractmethod
    def _compute(self, x: Array, training: bool, activation: ActivationLike, mask: Array | None) -> tuple[Array, Pull]:
        """The outputs, and the backward pass. What the mask hides must reach neither."""

    def _zeroed(self, x: Array, mask: Array) -> Array | None:
        """The mask that the outputs are multiplied by, if any."""
        return None

    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        activation, through = self.activation, None
        if activations.is_cheap_to_fuse(activation) or (
            (self._cheap or not training) and activations.is_formula(activation)
        ):
            y, pull = self._compute(x, training, activations.for_kernels(activation), mask)
        else:
            y, pull = self._compute(x, training, None, mask)
            y, through = activations.apply(activation, y, self._random(training))
        zeroed = None if mask is None else self._zeroed(x, mask)
        self._keep(training, pull, through, zeroed, devices.like(y), y.shape)
        return masks.applied(y, zeroed)

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        pull, through, zeroed, like, shape = self._kept()
        dy = masks.applied(checks.real("dy", dy, like, shape), zeroed)
        return pull(dy if through is None else through(dy), needs_dx)
