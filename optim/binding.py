"""A parameter's checked arrays, kept from step to step so that only what has been rebound is checked again."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hotloop.kernels.core import checks, devices, layout, streams
from hotloop.kernels.core.checks import Array, DType, Tensor
from hotloop.kernels.formulas.updates import Rule
from hotloop.kernels.ops.update import Operands

State = dict[str, Any]
Kind = tuple[DType, int | None]  # with the GPU: what one launch has in common


def filled_like(data: Array, value: float) -> Array:
    """An array for a state. The zeros of a large one take no memory until they are touched."""
    order = layout.order_of(data)
    if value == 0:
        return layout.zeros(data.shape, data, order)
    with streams.entered(array := layout.empty(data.shape, data, order)):
        array.fill(value)
    return array


class Binding:
    """`arrays` are the parameter and the rule's states. `state` is their dict: the optimiser's own, or a new one that
    takes its place once the whole step has been checked."""

    __slots__ = "_given", "arrays", "data", "grad", "kind", "lasts", "operands", "rule", "state"

    def __init__(self, rule: Rule, data: Tensor, state: State | None, initial: Callable[[str], float]) -> None:
        self.rule, self.data = rule, data
        self.grad: Array | None = None
        array = checks.writable("data", data, None, None)
        whole = state is not None and all(key in state for key in ("step", *rule.states))
        self.state: State = state if state and whole else {"step": 0, **(state or {})}
        named = {"data": array}
        for key in rule.states:
            if key not in self.state:
                self.state[key] = filled_like(array, initial(key))
            name = f"the state's {key}"
            named[name] = checks.writable(name, self.state[key], array, array.shape, **named)
        self.arrays, self._given = list(named.values()), [(key, self.state[key]) for key in rule.states]
        # Another library's tensor can move its memory.
        self.lasts = all(
            isinstance(given, np.ndarray) or devices.on_gpu(given)
            for given in (data, *(state for _, state in self._given))
        )
        self.kind: Kind = array.dtype, devices.number(array)
        self.operands = cast(Operands, None)  # until a dense gradient comes

    def holds(self, rule: Rule, data: Tensor, state: State | None) -> bool:
        """Whether nothing has been rebound, and the data can still be written."""
        if rule is not self.rule or data is not self.data or state is not self.state:
            return False
        for key, array in self._given:
            if state.get(key) is not array:
                return False
        return self.lasts and devices.is_writeable(data)

    def set_gradient(self, grad: Tensor) -> None:
        if self.operands is None:
            self.operands = Operands(self.rule, self.arrays[0], self.arrays[1:])
        self.grad = grad if self.operands.set_gradient(grad) is grad else None

    def forget_gradient(self) -> None:
        """Let its memory go."""
        self.grad = None
        if self.operands is not None:
            self.operands.drop_gradient()


def check_apart(bindings: Iterable[Binding]) -> None:
    """Raise if two parameters share memory: threads would update it at once."""
    near: list[tuple[int, Array]] = []
    for array in sorted((devices.outline(binding.arrays[0]) for binding in bindings), key=byte_bounds):
        start, stop = byte_bounds(array)
        near = [entry for entry in near if entry[0] > start]
        for _, other in near:
            if devices.overlap(array, other):
                raise ValueError(
                    f"parameters must not share memory, but two of shapes {other.shape} and {array.shape} do"
                )
        near.append((stop, array))
