"""Dense layers, and those that work on each value alone."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from hotloop import kernels
from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.kernels.ops import elementwise

from . import activations, noise, tape
from .activations import Activation
from .autodiff.variable import Variable
from .base.layer import FusedActivationLayer, Layer, Pull, followed_by
from .core import masks, shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias
from .samediff import Params, TapeLayer, masked


def dense_weight(n_out: int, inputs: int, pretrain_only: bool = False) -> ParamSpec:
    return ParamSpec((n_out, inputs), order=(1, 0), pretrain_only=pretrain_only)  # packs without a transpose


def dense_inputs(shape: Dims) -> int:
    return shapes.features(shape) if len(shape) == 2 else shapes.size(shape)


def dense_shape(shape: Dims, n_out: int) -> Dims:
    dense_inputs(shape)
    return (shape[0], int(n_out)) if len(shape) == 2 else (int(n_out),)


def flat_shape(shape: Dims) -> Dims:
    """Of a batch, as a dense product takes it."""
    return shape if len(shape) == 3 else (shape[0], math.prod(shape[1:]))


@dataclasses.dataclass(eq=False)
class Affine(Layer):
    """What the layers have in common that compute `x @ W.T + b`."""

    n_out: int
    _: KW_ONLY
    has_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("n_out", self.n_out, 1)
        checks.flag("has_bias", self.has_bias)

    def output_shape(self, input_shape: Dims) -> Dims:
        return dense_shape(input_shape, self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        weight = dense_weight(self.n_out, dense_inputs(input_shape))
        return {"W": weight, "b": bias(self.n_out)} if self.has_bias else {"W": weight}

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_row(mask, x)

    def _affine(self, x: Array, activation: ActivationLike, key: str = "b") -> tuple[Array, Pull]:
        """`key` is that of the bias."""
        p, shape, flat = self.param_table(), x.shape, layout.reshape(x, flat_shape(x.shape))
        y = kernels.matmul(flat, p["W"].T, p.get(key), activation=activation)

        def pull(dy: Array, needs_dx: bool) -> Array | None:
            needs, (_, dw, db) = self._wanted(needs_dx, "W", key).values()
            out = None, None if dw is None else dw.T, db
            options: Any = {"bias": p.get(key), "activation": activation, "y": y, "needs": needs, "out": out}
            dx = kernels.matmul_backward(dy, flat, p["W"].T, **options).da
            return None if dx is None else dx.reshape(shape)

        return y, pull


@dataclasses.dataclass(eq=False)
class DenseLayer(FusedActivationLayer, Affine):
    """`activation(x @ W.T + b)`, with W (n_out, inputs). Images are flattened; a sequence is taken step by step.

    With `has_layer_norm`, the product is normalised and multiplied by the gain g before the bias is added.
    """

    _: KW_ONLY
    has_layer_norm: bool = False
    eps: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("has_layer_norm", self.has_layer_norm)
        checks.number("eps", self.eps, 0)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return super().declare(input_shape) | ({"g": ParamSpec((self.n_out,), 1.0)} if self.has_layer_norm else {})

    def _replays(self) -> bool:
        return activations.is_fixed(self.activation)

    def _zeroed(self, x: Array, mask: Array) -> Array | None:
        return self.output_mask(x, mask)

    def _compute(self, x: Array, training: bool, activation: ActivationLike, mask: Array | None) -> tuple[Array, Pull]:
        if mask is not None and x.ndim > 3:  # a row of the product may be hidden in part
            y, pull = self._product(masks.applied(x, mask), activation)
            return y, followed_by(pull, lambda dx: masks.applied(dx, mask))
        # A hidden row's outputs are zeroed anyway, but a NaN there must stay out of the weights' gradient.
        return self._product(masks.applied(x, mask if training else None), activation)

    def _product(self, x: Array, activation: ActivationLike) -> tuple[Array, Pull]:
        if not self.has_layer_norm:
            return self._affine(x, activation)
        (z, product), p = self._affine(x, None, key=""), self.param_table()
        y, through = activations.apply(activation, kernels.layer_norm(z, p["g"], p.get("b"), eps=self.eps))

        def pull(dy: Array, needs_dx: bool) -> Array | None:
            wanted = self._wanted(True, "g", "b")
            return product(kernels.layer_norm_backward(through(dy), z, p["g"], eps=self.eps, **wanted).dx, needs_dx)

        return y, pull


class OneStep(Layer):
    """A layer without parameters, whose forward pass keeps the function that takes a gradient back."""

    _applies_mask = True

    @abstractmethod
    def _apply(self, x: Array, training: bool) -> noise.Noisy:
        """The outputs, and the function from their gradient to the input's."""

    def _apply_masked(self, x: Array, training: bool, mask: Array) -> noise.Noisy:
        """The same with a mask."""
        y, through = self._apply(masks.applied(x, mask), training)
        return y, lambda dy: masks.applied(through(dy), mask)

    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        y, through = self._apply(x, training) if mask is None else self._apply_masked(x, training, mask)
        self._keep(training, through)
        return y

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (through,) = self._kept()
        return through(dy) if needs_dx else None


@dataclasses.dataclass(eq=False)
class ActivationLayer(OneStep):
    """One of `activations.NAMES` or of its classes, or a function written with `kernels.math`."""

    activation: Activation = "identity"

    def __post_init__(self) -> None:
        super().__post_init__()
        activations.check(self.activation)

    def _replays(self) -> bool:
        return activations.is_fixed(self.activation)

    def _apply(self, x: Array, training: bool) -> noise.Noisy:
        return activations.apply(self.activation, x, self._random(training))


@dataclasses.dataclass(eq=False)
class DropoutLayer(OneStep):
    """Drops values with the probability `rate` in training; or applies one of the variants in `noise`."""

    rate: Any = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        noise.input_noise("rate", self.rate)

    def _replays(self) -> bool:
        return noise.is_fixed(self.rate)

    def _apply(self, x: Array, training: bool) -> noise.Noisy:
        variant, rng = noise.input_noise("rate", self.rate), self._random(training)
        return (x, lambda dy: dy) if variant is None or rng is None else variant.apply(x, rng)


@dataclasses.dataclass(eq=False)
class MaskLayer(TapeLayer):
    """Zeroes what is masked. Every layer does that to its input, so it is of use only at the end of a network."""

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return x


@dataclasses.dataclass(eq=False, kw_only=True)
class ElementWiseMultiplicationLayer(TapeLayer):
    """`activation(x * W + b)`, with one W and b for each feature or channel. W starts at 1."""

    activation: Activation = "identity"

    def __post_init__(self) -> None:
        super().__post_init__()
        activations.check(self.activation)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return {"W": ParamSpec((shapes.features(input_shape),), 1.0), "b": bias(shapes.features(input_shape))}

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        w, b = (params[key].reshape(-1, *[1] * (x.ndim - 1 - shapes.feature_axis(x.ndim))) for key in "Wb")
        z = tape.elementwise(kernels.math.fma, x, w, b)
        return masked(tape.activate(z, self.activation, self._random(x.tracked)), mask)


@dataclasses.dataclass(eq=False)
class PReLU(TapeLayer):
    """`x` where it is positive, and `W * x` elsewhere. W starts at 0, and is shaped like an example.

    It has the length 1 on `shared_axes`, which count from the batch axis: (2, 3) gives images one slope for a channel.
    """

    shared_axes: Sequence[int] = ()

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        shared = checks.axes("shared_axes", self.shared_axes, len(input_shape) + 1)
        shape = tuple(1 if axis in shared else n for axis, n in enumerate(input_shape, 1))
        if 0 in shared or None in shape:
            raise ValueError(f"shared_axes must be 1 or more, and include all of open length; got {self.shared_axes}")
        return {"W": ParamSpec(shape, 0.0, order=(*range(1, len(shape)), 0) if len(shape) > 2 else None)}

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return tape.elementwise(elementwise.leaky, x, params["W"])


@dataclasses.dataclass(eq=False)
class RepeatVector(TapeLayer):
    """From (N, F) to sequences (N, n, F)."""

    n: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("n", self.n, 1)

    def output_shape(self, input_shape: Dims) -> Dims:
        return int(self.n), *shapes.vector(input_shape)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_example(mask).repeat(self.n, axis=1)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return repeated(x, self.n)


def repeated(x: Variable, steps: int) -> Variable:
    return x.reshape(len(x), 1, x.shape[1]).broadcast_to((len(x), steps, x.shape[1]))
