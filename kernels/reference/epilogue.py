"""The epilogue of a matmul or a convolution: an activation, or a formula with operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, double, unbroadcast
from .activation import activate, activate_backward

_STEP = 2.0**-20


def epilogue(z: Array, activation: Any, operands: Sequence[Any]) -> Array:
    """A named activation of the sums z, or a formula of them and of the operands."""
    if not callable(activation):
        return activate(z, activation)
    return double(activation(z, *map(double, operands))) + np.zeros_like(z)


def epilogue_backward(dy: Array, z: Array, activation: Any, operands: Sequence[Any]) -> list[Array]:
    """The gradients of `epilogue` for z and each operand. A formula's slopes are central differences, good to 1e-9."""
    if not callable(activation):
        return [activate_backward(dy, z, activation)]
    values, gradients = [z, *map(double, operands)], []
    for i, value in enumerate(values):
        above, below = (activation(*values[:i], value + step, *values[i + 1 :]) for step in (_STEP, -_STEP))
        gradients.append(unbroadcast(double(dy) * (above - below) / (2 * _STEP), value.shape))
    return gradients
