"""The contract of everything that has parameters: one flat vector of them, and one of their gradients."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, Shape
from hotloop.optim import Parameter

from .config import Described

Initialiser = Callable[[np.random.Generator, Shape], Array]
ROLES = "weight", "bias", "other", "statistic"


class ParamSpec(NamedTuple):
    """One named parameter.

    Its role decides which settings reach it. No optimiser sees a statistic: its gradient holds the amount to subtract.
    """

    shape: Shape  # logical, as in PyTorch
    init: float | str | Initialiser | None = None  # by default "xavier" for a weight, and otherwise 0
    role: str = "weight"
    order: tuple[int, ...] | None = None  # its axes from slowest to fastest in the flat vector; None is row-major
    fans: tuple[float, float] | None = None  # in and out, if they are not those of a shape (out, in, *kernel)
    units: int = 0  # the axis along which each entry gets a norm of its own from a constraint
    pretrain_only: bool = False
    summed: bool = False  # for a statistic: whether its amount is to be divided by the batch size, like a gradient

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def statistic(self) -> bool:
        return self.role == "statistic"

    def view(self, flat: Array) -> Array:
        """The parameter's `size` elements in their logical shape."""
        if (order := self.order) is None:
            return flat.reshape(self.shape)
        return flat.reshape([self.shape[axis] for axis in order]).transpose([order.index(i) for i in range(len(order))])


def bias(size: int, pretrain_only: bool = False) -> ParamSpec:
    return ParamSpec((size,), role="bias", pretrain_only=pretrain_only)


class Slot:
    """A parameter's place in its network, and its settings. A layer and all that hold it share these objects."""

    def __init__(self, key: str, spec: ParamSpec, frozen: bool, initial: Array | None) -> None:
        self.key, self.spec, self.frozen, self.initial = key, spec, frozen, initial
        self.settings: dict[str, Any] = {}
        self.parameter: Parameter | None = None  # unless it is frozen or a statistic
        self.rows: Array | None = None  # those of an embedding's gradient that the last backward pass wrote
        self.exposed = False  # whether anyone else may have written to the gradient

    def place(self, node: str, params: Array, gradients: Array, start: int) -> None:
        self.node, self.vectors, self.span = node, (params, gradients), slice(start, start + self.spec.size)
        self.flat_data, self.flat_grad = params[self.span], gradients[self.span]
        self.data, self.grad = self.spec.view(self.flat_data), self.spec.view(self.flat_grad)


# The methods of the contract are plain functions, because `Layer` and `GraphVertex` have them without a base class.


def is_built(self: Any) -> bool:
    """Whether it has its parameters. A layer gets them from the network that it is given to."""
    return hasattr(self, "_params")


def span_of(owner: Any) -> slice:
    """The part of its network's vectors that the slots of a layer or a vertex have been placed in."""
    slots = [*owner._slots.values()]
    return slice(slots[0].span.start, slots[-1].span.stop) if slots else slice(0, 0)


def bound(owner: Any) -> Any:
    if not owner.built:
        raise RuntimeError(f"this {type(owner).__name__} has no parameters until it is part of a network")
    return owner


def _exposed(owner: Any) -> Any:
    for slot in bound(owner)._slots.values():
        slot.exposed = True
    return owner


def param_specs(self: Any) -> dict[str, ParamSpec]:
    """The parameters' descriptions, in their order in `params()`."""
    return {key: slot.spec for key, slot in bound(self)._slots.items()}


def num_params(self: Any) -> int:
    """The length of `params()`: statistics, frozen parameters and those for pretraining included."""
    return self.params().size


def params(self: Any) -> Array:
    """All parameters as one vector. It is no copy: writing to it changes them."""
    return bound(self)._params


def gradients_view(self: Any) -> Array:
    """The vector, laid out like `params()`, in which a backward pass leaves gradients summed over the batch."""
    return _exposed(self)._gradients


def param_table(self: Any, backprop_only: bool = False) -> dict[str, Array]:
    """The parameters by key, as views of `params()`. `backprop_only` hides those that only pretraining uses."""
    table = bound(self)._table
    if backprop_only is False or not checks.flag("backprop_only", backprop_only):
        return dict(table)
    return {key: value for key, value in table.items() if not self._slots[key].spec.pretrain_only}


def gradient_table(self: Any) -> dict[str, Array]:
    """The gradients by key, as views of `gradients_view()`."""
    return {key: slot.grad for key, slot in _exposed(self)._slots.items()}


def updater_divide_by_minibatch(self: Any, key: str) -> bool:
    """Whether the update step divides this key's gradient by the batch size: all but batch norm's statistics."""
    slots = bound(self)._slots
    if not isinstance(key, str) or key not in slots:
        raise KeyError(f"key must be one of {list(slots)}, got {key!r}")
    return slots[key].spec.summed or not slots[key].spec.statistic


def parameters(self: Any) -> list[Parameter]:
    """What to give an optimiser: the same objects at every call, without statistics and frozen keys."""
    return [slot.parameter for slot in bound(self)._slots.values() if slot.parameter is not None]


class Trainable(Described):
    """A layer, a vertex or a network. Each named parameter is a view of `params()`, which is one of its network's."""

    _slots: dict[str, Slot]
    _params: Array
    _gradients: Array

    built = property(is_built)
    params, param_table, param_specs, num_params = params, param_table, param_specs, num_params
    gradients_view, gradient_table = gradients_view, gradient_table
    parameters, updater_divide_by_minibatch = parameters, updater_divide_by_minibatch
