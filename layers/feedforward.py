"""Dense layers, and those that work on each value alone."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from hotloop import kernels
from hotloop._options import Count, Flag, NotNegative
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.kernels.ops import copying, elementwise

from . import activations, noise, tape
from .activations import Activation
from .autodiff.variable import Variable
from .base.layer import Layer
from .base.passes import Params, Result, masked
from .core import masks, shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias


def dense_weight(n_out: int, inputs: int, pretrain_only: bool = False) -> ParamSpec:
    return ParamSpec((n_out, inputs), order=(1, 0), pretrain_only=pretrain_only)  # packs without a transpose


def dense_inputs(shape: Dims) -> int:
    return shapes.features(shape) if len(shape) == 2 else shapes.size(shape)


def dense_shape(shape: Dims, n_out: int) -> Dims:
    dense_inputs(shape)
    return (shape[0], int(n_out)) if len(shape) == 2 else (int(n_out),)


def flat_shape(shape: Dims) -> Dims:
    """The shape in which a dense layer takes a batch: sequences as they are, and anything else as a matrix."""
    return shape if len(shape) == 3 else (shape[0], math.prod(shape[1:]))


def affine_specs(input_shape: Dims, n_out: int, has_bias: bool) -> dict[str, ParamSpec]:
    weight = dense_weight(n_out, dense_inputs(input_shape))
    return {"W": weight, "b": bias(n_out)} if has_bias else {"W": weight}


def affine(layer: Layer, x: Array, activation: ActivationLike, bias_key: str = "b", weight_key: str = "W") -> Result:
    """`activation(x @ W.T + b)`, with a layer's parameters. The bias may be absent."""
    params, shape, flat = layer.param_table(), x.shape, copying.reshape(x, flat_shape(x.shape))
    w, b = params[weight_key].T, params.get(bias_key)
    y = kernels.matmul(flat, w, b, activation=activation)

    def vjp(dy: Array, needs_dx: bool) -> Array | None:
        needs, (_, dw, db) = layer._binding.gradient_options(needs_dx, weight_key, bias_key).values()
        out = None, None if dw is None else dw.T, db
        dx = kernels.matmul_backward(dy, flat, w, bias=b, activation=activation, y=y, needs=needs, out=out).da
        return None if dx is None else dx.reshape(shape)

    return Result(y, vjp)


@dataclasses.dataclass(eq=False)
class DenseLayer(Layer):
    """`activation(x @ W.T + b)`, with W (n_out, inputs). Images are flattened; a sequence is taken step by step.

    With `has_layer_norm`, the product is normalised and multiplied by the gain g before the bias is added.
    """

    n_out: Count
    _: KW_ONLY
    has_bias: Flag = True
    activation: Activation = "identity"
    has_layer_norm: Flag = False
    eps: NotNegative = 0.0

    def output_shape(self, input_shape: Dims) -> Dims:
        return dense_shape(input_shape, self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        gain = {"g": ParamSpec((self.n_out,), 1.0)} if self.has_layer_norm else {}
        return affine_specs(input_shape, self.n_out, self.has_bias) | gain

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_row(mask, x)

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        fused, separate = activations.split(self.activation, training)
        # A hidden row's outputs are zeroed anyway, but a NaN there must stay out of the weights' gradient.
        hides_part_of_a_row = mask is not None and x.ndim > 3
        shown = masks.applied(x, mask if training or hides_part_of_a_row else None)
        result = self._normalised(shown, fused) if self.has_layer_norm else affine(self, shown, fused)
        if hides_part_of_a_row:
            result = result.after(lambda dx: masks.applied(dx, mask))
        result = result.activated(separate, self._binding.random(training))
        return result if mask is None else result.masked(self.output_mask(x, mask))

    def _normalised(self, x: Array, activation: ActivationLike) -> Result:
        product, params = affine(self, x, None, bias_key=""), self.param_table()

        def vjp(dy: Array, needs_dx: bool) -> Any:
            wanted = self._binding.gradient_options(True, "g", "b")
            dz = kernels.layer_norm_backward(dy, product.value, params["g"], eps=self.eps, **wanted).dx
            return product.vjp(dz, needs_dx)

        y = kernels.layer_norm(product.value, params["g"], params.get("b"), eps=self.eps)
        return Result(y, vjp).activated(activation)


def _one_step(x: Array, mask: Array | None, step: Callable[[Array], noise.Noisy]) -> Result:
    """A step without parameters, which gets zeros in place of what the mask hides."""
    y, step_vjp = step(masks.applied(x, mask))
    return Result(y, lambda dy, needs_dx: masks.applied(step_vjp(dy), mask) if needs_dx else None)


@dataclasses.dataclass(eq=False)
class ActivationLayer(Layer):
    """One of `activations.NAMES` or of its classes, or a function written with `kernels.math`."""

    activation: Activation = "identity"

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        return _one_step(x, mask, lambda x: activations.apply(self.activation, x, self._binding.random(training)))


@dataclasses.dataclass(eq=False)
class DropoutLayer(Layer):
    """Drops values with the probability `rate` in training; or applies one of the variants in `noise`."""

    rate: Annotated[Any, noise.input_noise] = 0.5

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        variant, rng = noise.input_noise("rate", self.rate), self._binding.random(training)
        if variant is None or rng is None:
            return _one_step(x, mask, lambda x: (x, lambda dy: dy))
        return _one_step(x, mask, lambda x: variant.apply(x, rng))


@dataclasses.dataclass(eq=False)
class MaskLayer(Layer):
    """Zeroes what is masked. Every layer does that to its input, so it is of use only at the end of a network."""

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return x


@dataclasses.dataclass(eq=False, kw_only=True)
class ElementWiseMultiplicationLayer(Layer):
    """`activation(x * W + b)`, with one W and b for each feature or channel. W starts at 1."""

    activation: Activation = "identity"

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return {"W": ParamSpec((shapes.features(input_shape),), 1.0), "b": bias(shapes.features(input_shape))}

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        w, b = (params[key].reshape(-1, *[1] * (x.ndim - 1 - shapes.feature_axis(x.ndim))) for key in "Wb")
        z = tape.elementwise(kernels.math.fma, x, w, b)
        return masked(tape.activate(z, self.activation, self._binding.random(x.tracked)), mask)


@dataclasses.dataclass(eq=False)
class PReLU(Layer):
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
class RepeatVector(Layer):
    """From (N, F) to sequences (N, n, F)."""

    n: Count = 1

    def output_shape(self, input_shape: Dims) -> Dims:
        return int(self.n), *shapes.vector(input_shape)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_example(mask).repeat(self.n, axis=1)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        return repeated(x, self.n)


def repeated(x: Variable, steps: int) -> Variable:
    return x.reshape(len(x), 1, x.shape[1]).broadcast_to((len(x), steps, x.shape[1]))
