"""The base classes of layers."""

import dataclasses
import math
from abc import abstractmethod
from typing import Any, Self

import numpy as np

from hotloop import kernels
from hotloop.kernels import checks
from hotloop.kernels.checks import ActivationLike, Array, Shape

from .trainable import Initialiser, ParamSpec, Trainable


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(entry) for entry in value]
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


@dataclasses.dataclass(eq=False)
class Layer(Trainable):
    """A dataclass of options with a forward and a backward pass. Shapes leave out the batch axis."""

    _saved: Any = dataclasses.field(default=None, init=False, repr=False)  # from a training pass, for `backward`

    @property
    def config(self) -> dict[str, Any]:
        options = {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self) if field.init}
        return {"class": type(self).__name__, **options}

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a new layer with the same options. A copied network gives its layers their parameters again."""
        bound = "_specs", "_params", "_gradients", "_parameters", "_saved"
        return {name: value for name, value in super().__getstate__().items() if name not in bound}

    def output_shape(self, input_shape: Shape) -> Shape:
        """Check that the layer can take such inputs, and give the shape of its outputs."""
        return input_shape

    def declare(self, input_shape: Shape) -> dict[str, ParamSpec]:
        """The parameters that the layer needs for such inputs."""
        return {}

    @abstractmethod
    def forward(self, x: Array, training: bool = False) -> Array:
        """The outputs for a batch. With `training`, it keeps what `backward` needs."""

    @abstractmethod
    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        """Overwrite the layer's gradients with sums over the batch. Returns the input's gradient, if it is needed."""

    def _keep(self, training: bool, *values: Any) -> None:
        if training:
            self._saved = values

    def _kept(self) -> Any:
        if self._saved is None:
            raise RuntimeError(f"{type(self).__name__}.backward needs a call of forward(x, training=True) first")
        saved, self._saved = self._saved, None
        return saved


@dataclasses.dataclass(eq=False, kw_only=True)
class FusedActivationLayer(Layer):
    """A layer whose kernel applies an activation to its results."""

    activation: ActivationLike = "identity"

    def __post_init__(self) -> None:
        checks.activation(self.activation)

    def is_linear(self) -> bool:
        return self.activation in (None, "identity")

    def twin(self, **changes: Any) -> Self:
        """A layer with the same parameters and gradients, but for the attributes in `changes`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin


def check_activation_or_softmax(activation: ActivationLike, *more: str) -> None:
    if callable(activation):
        checks.activation(activation)
    else:
        checks.choice("activation", activation or "identity", (*kernels.ACTIVATIONS, "softmax", *more))


def xavier(fan_in: float, fan_out: float) -> Initialiser:
    """Glorot and Bengio's normal initialiser."""
    return _Normal(math.sqrt(2 / (fan_in + fan_out)))


@dataclasses.dataclass(frozen=True)
class _Normal:
    deviation: float

    def __call__(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.normal(0, self.deviation, shape)
