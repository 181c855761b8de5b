"""Element-wise activations, as formulas for `elementwise`."""

from typing import Any

from hotloop.kernels.core.devices import Array
from hotloop.kernels.formulas.activations import Activation

from . import elementwise
from .jit import formulas


def _value(value: Any, _: Any, x: Any) -> Any:
    return value(x)


def _gradient(_: Any, gradient: Any, x: Any, dy: Any) -> Any:
    return gradient(x, dy)


def activate(activation: Activation, x: Array, y: Array) -> None:
    """`y` may be `x`. Any strides will do."""
    elementwise.run(formulas.with_activation(_value, 1, activation), [x], [y])


def activate_backward(activation: Activation, from_output: bool, v: Array, dy: Array, dx: Array) -> None:
    """`v` is the activation's output or its input."""
    direct = f"def formula(v):\n    return ({activation.name}_gradient(*v),)\n"
    elementwise.run(direct if from_output else formulas.with_activation(_gradient, 2, activation), [v, dy], [dx])
