"""The base class of layers, and how a network runs one: with its noise and its mask."""

import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.layers import noise
from hotloop.layers.core import masks
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import ParamSpec

from . import passes
from .passes import Result
from .unit import Unit


@dataclasses.dataclass(eq=False)
class Layer(Unit):
    """A dataclass of options with a forward and a backward pass. Shapes leave out the batch axis."""

    dropout: Any = dataclasses.field(default=None, repr=False, kw_only=True)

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

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        """The outputs and their vjp. Here they come from `forward` and `backward`, as a user writes those.

        A built-in layer overrides this method, and takes `derived_forward` and `derived_backward` for the other two.
        """
        y = passes.checked(self, "forward", call_with_mask(self.forward, passes.lent(self, x), training, mask))
        return Result(y, passes.backward_as_vjp(self, training, x))

    def _score(self, x: Array, training: bool, mask: Array | None, target: Any) -> Result:
        """The losses against a `Target` and their vjp, for a layer that has a `_scorer`."""
        raise NotImplementedError

    def _scorer(self) -> Any:
        """The `BaseOutputLayer` that this layer is or wraps, or None."""
        return None

    def _indices(self) -> int:
        """0 if the layer takes reals, 1 if it takes an index for each example, and 2 if a sequence of indices."""
        return 0


def derived_forward(self: Layer, x: Array, training: bool = False, mask: Array | None = None) -> Array:
    """The outputs for a batch. With `training`, it keeps what `backward` needs."""
    result = self._forward(x, training, mask)
    if training:
        passes.save(self, True, result.vjp, devices.like(result.value), result.value.shape)
    return result.value


def derived_backward(self: Layer, dy: Array, needs_dx: bool = True) -> Array | None:
    """Overwrite the layer's gradients with sums over the batch. Returns the input's gradient, if it is needed."""
    vjp, like, shape = passes.take_saved(self)
    return None if vjp is None else vjp(checks.real("dy", dy, like, shape), needs_dx)


@functools.lru_cache(maxsize=1024)
def _takes_mask(method: Callable[..., Any]) -> bool:
    return "mask" in inspect.signature(method).parameters


def call_with_mask(method: Any, x: Array, training: bool, mask: Array | None) -> Any:
    """Call `forward` or `logits`, from whose parameters a user may have left the mask out."""
    return method(x, training) if mask is None or not _takes_mask(method.__func__) else method(x, training, mask=mask)


def with_noise(layer: Layer, x: Array, training: bool, run: Callable[[Any, Array], Result]) -> Result:
    """`run(layer, x)`, in training with the layer's dropout on x and its noise on the weights."""
    dropout = layer._binding.dropout
    if dropout is None or (rng := layer._binding.random(training)) is None:
        return passes.with_weight_noise(layer, training, lambda noisy: run(noisy, x))
    dropped, dropout_vjp = dropout.apply(x, rng)
    return passes.with_weight_noise(layer, training, lambda noisy: run(noisy, dropped)).after(dropout_vjp)


def _run_without_noise(layer: Layer, x: Array, training: bool, mask: Array | None, target: Any) -> Result:
    zeroes_input = mask is not None and not layer._applies_mask
    if zeroes_input:
        x = masks.applied(x, mask)
    if target is not None:
        result = layer._score(x, training, mask, target)
    elif layer._delegates:
        result = layer._forward(x, training, mask)
    else:
        # A user's subclass of a built-in layer may override the public methods.
        result = (
            layer._forward(x, training, mask) if layer._binding.trusted else Layer._forward(layer, x, training, mask)
        )
        if mask is not None:
            result = Result(result.value, result.vjp, masks.fitted(layer.output_mask(x, mask), result.value))
    return result.after(lambda dx: masks.applied(dx, mask)) if zeroes_input else result


def run_layer(layer: Layer, x: Array, training: bool, mask: Array | None, target: Any = None) -> Result:
    """A layer's forward pass as a network makes it, with the mask of its outputs; or with a `Target`, its losses."""
    if training and (layer._binding.dropout is not None or layer._binding.weight_noise):
        return with_noise(layer, x, training, lambda noisy, x: _run_without_noise(noisy, x, training, mask, target))
    return _run_without_noise(layer, x, training, mask, target)


def check_inner(name: str, layer: Any, outputs: bool = False) -> None:
    """Check a layer that is given to a wrapper or a network. `outputs` allows an output layer."""
    if not isinstance(layer, Layer):
        raise TypeError(f"{name} must be a Layer, got {layer!r}")
    if layer.built:
        raise ValueError(f"{name} must be a new layer, got a {type(layer).__name__} that is in use: pass its clone()")
    if layer._scorer() is not None and not outputs:
        raise TypeError(f"{name} must not be an output layer, got a {type(layer).__name__}")
