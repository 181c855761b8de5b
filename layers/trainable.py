"""The contract of everything that has parameters: one flat vector of them, and one of their gradients."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from hotloop.kernels.checks import Array, Shape
from hotloop.optim import Parameter

Initialiser = Callable[[np.random.Generator, Shape], Array]


class ParamSpec(NamedTuple):
    """One named parameter."""

    shape: Shape  # logical, as in PyTorch
    init: float | Initialiser = 0.0
    order: tuple[int, ...] | None = None  # its axes from slowest to fastest in the flat vector; None is row-major
    statistic: bool = False  # no optimiser sees it: its slot in the gradients holds the amount to subtract

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, flat: Array) -> Array:
        """The parameter's `size` elements in their logical shape."""
        order = self.order or tuple(range(len(self.shape)))
        return flat.reshape([self.shape[axis] for axis in order]).transpose([order.index(i) for i in range(len(order))])


class Trainable(abc.ABC):
    """A layer or a network. Each named parameter is a view of `params()`, and a layer's vectors of its network's."""

    _parameters: dict[str, Parameter]

    @property
    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """The class's name, under "class", and the constructor's arguments, as plain data."""

    @property
    def built(self) -> bool:
        """Whether it has its parameters. A layer gets them from the network that it is given to."""
        return hasattr(self, "_specs")

    def _bind(self, specs: dict[str, ParamSpec], params: Array, gradients: Array) -> None:
        """Lay the parameters out in the two vectors, one after the other."""
        self._specs, self._params, self._gradients = specs, params, gradients
        self._table: dict[str, Array] = {}
        self._gradient_table: dict[str, Array] = {}
        start = 0
        for key, spec in specs.items():
            part = slice(start, start + spec.size)
            self._table[key], self._gradient_table[key] = spec.view(params[part]), spec.view(gradients[part])
            start = part.stop

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_gradient_table")}

    def _bound(self) -> Self:
        if not self.built:
            raise RuntimeError(f"this {type(self).__name__} has no parameters until it is part of a network")
        return self

    def param_specs(self) -> dict[str, ParamSpec]:
        """The parameters' descriptions, in their order in `params()`."""
        return dict(self._bound()._specs)

    def num_params(self) -> int:
        """The length of `params()`, batch-norm statistics included."""
        return self.params().size

    def params(self) -> Array:
        """All parameters as one vector. It is no copy: writing to it changes them."""
        return self._bound()._params

    def gradients_view(self) -> Array:
        """The vector, laid out like `params()`, in which a backward pass leaves gradients summed over the batch."""
        return self._bound()._gradients

    def param_table(self, backprop_only: bool = False) -> dict[str, Array]:
        """The parameters by key, as views of `params()`. `backprop_only` hides those that only pretraining uses."""
        return dict(self._bound()._table)

    def gradient_table(self) -> dict[str, Array]:
        """The gradients by key, as views of `gradients_view()`."""
        return dict(self._bound()._gradient_table)

    def updater_divide_by_minibatch(self, key: str) -> bool:
        """Whether the update step divides this key's gradient by the batch size: all but statistics."""
        specs = self._bound()._specs
        if key not in specs:
            raise KeyError(f"key must be one of {list(specs)}, got {key!r}")
        return not specs[key].statistic

    def parameters(self) -> list[Parameter]:
        """What to give an optimiser: the same objects at every call, without the statistics."""
        return list(self._bound()._parameters.values())
