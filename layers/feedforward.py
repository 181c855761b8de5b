"""Dense and activation layers."""

import dataclasses
import math
from dataclasses import KW_ONLY

from hotloop import kernels
from hotloop.kernels import checks, layout
from hotloop.kernels.checks import ActivationLike, Array, Shape

from .base import FusedActivationLayer, Layer, check_activation_or_softmax, xavier
from .trainable import ParamSpec


@dataclasses.dataclass(eq=False)
class DenseLayer(FusedActivationLayer):
    """`activation(x @ W.T + b)`, with W (n_out, inputs). Inputs are flattened in logical order, such as (C, H, W)."""

    n_out: int
    _: KW_ONLY
    has_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("n_out", self.n_out, 1)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (int(self.n_out),)

    def declare(self, input_shape: Shape) -> dict[str, ParamSpec]:
        inputs = math.prod(input_shape)
        weight = ParamSpec((self.n_out, inputs), xavier(inputs, self.n_out), order=(1, 0))  # packs without a transpose
        return {"W": weight, "b": ParamSpec((self.n_out,))} if self.has_bias else {"W": weight}

    def forward(self, x: Array, training: bool = False) -> Array:
        return self._affine(x, training, self.activation)

    def _affine(self, x: Array, training: bool, activation: ActivationLike) -> Array:
        p, flat = self.param_table(), layout.reshape(x, (len(x), math.prod(x.shape[1:])))
        y = kernels.matmul(flat, p["W"].T, p.get("b"), activation=activation)
        self._keep(training, x.shape, flat, y, activation)
        return y

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (shape, flat, y, activation), p, g = self._kept(), self.param_table(), self.gradient_table()
        needs, out = (needs_dx, True, "b" in p), (None, g["W"].T, g.get("b"))
        dx = kernels.matmul_backward(
            dy, flat, p["W"].T, bias=p.get("b"), activation=activation, y=y, needs=needs, out=out
        ).da
        return None if dx is None else dx.reshape(shape)


@dataclasses.dataclass(eq=False)
class ActivationLayer(Layer):
    """One of `kernels.ACTIVATIONS`, a function written with `kernels.math`, or "softmax" over axis 1."""

    activation: ActivationLike = "identity"

    def __post_init__(self) -> None:
        check_activation_or_softmax(self.activation)

    def forward(self, x: Array, training: bool = False) -> Array:
        y = kernels.softmax(x, axis=1) if self.activation == "softmax" else kernels.activate(x, self.activation)
        self._keep(training, x, y)
        return y

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        x, y = self._kept()
        if not needs_dx:
            return None
        if self.activation == "softmax":
            return kernels.softmax_backward(dy, y, axis=1).dx
        return kernels.activate_backward(dy, x, self.activation, y=y).dx
