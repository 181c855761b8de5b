"""A chain of layers."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hotloop.kernels import checks, layout
from hotloop.kernels.checks import Array, Shape, Tensor
from hotloop.kernels.recycling import Pool
from hotloop.optim import Parameter

from .base import Layer
from .fusion import fused
from .output import OutputLayer
from .trainable import ParamSpec, Trainable


class Evaluation(NamedTuple):
    score: float
    predictions: Array


def _checked(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, list | tuple) or not layers:
        raise TypeError(f"layers must be a list of at least one layer, got {layers!r}")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(f"layers[{index}] must be a Layer, got {layer!r}")
        if layer.built or layer in layers[:index]:
            raise ValueError(f"layers[{index}] must be a new layer, got a {type(layer).__name__} that is in use")
        if isinstance(layer, OutputLayer) and index < len(layers) - 1:
            raise ValueError(f"an OutputLayer must come last, got one at layers[{index}]")
    return tuple(layers)


def _real_dtype(dtype: DTypeLike) -> checks.DType:
    if dtype is None or not any(dtype == real for real in checks.REALS):
        raise TypeError(f"dtype must be float32 or float64, got {dtype!r}")
    return np.dtype(dtype)


class MultiLayerNetwork(Trainable):
    """Layers applied in turn, with all their parameters in one vector. Keys are prefixed by the layer's index: "0_W".

    `input_shape` leaves out the batch axis, and the sizes of all layers follow from it. Inputs of another numeric dtype
    are converted to `dtype`. The same `seed` gives the same initial parameters.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        input_shape: Sequence[int],
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.layers = _checked(layers)
        if not isinstance(input_shape, tuple | list) or not input_shape:
            raise TypeError(f"input_shape must be a tuple such as (features,) or (C, H, W), got {input_shape!r}")
        self.input_shape = tuple(checks.integer("input_shape", size, 1) for size in input_shape)
        self.seed = None if seed is None else checks.integer("seed", seed, 0)
        self.dtype, self.device = _real_dtype(dtype), checks.choice("device", device, ("cpu",))
        self._layer_specs, self._shapes = self._infer()
        self.output_shape, self._memory = self._shapes[-1], Pool()

        size = sum(spec.size for specs in self._layer_specs for spec in specs.values())
        params, gradients = layout.empty((size,), self.dtype), layout.empty((size,), self.dtype)
        gradients[...] = 0
        self._parameters = {}
        self._share(params, gradients)
        rng = np.random.default_rng(self.seed)
        for key, spec in self.param_specs().items():
            self._table[key][...] = spec.init(rng, spec.shape) if callable(spec.init) else spec.init

    def _infer(self) -> tuple[list[dict[str, ParamSpec]], list[Shape]]:
        """Each layer's parameters, and the shape of its outputs."""
        shape, specs, shapes = self.input_shape, [], []
        for index, layer in enumerate(self.layers):
            try:
                following = layer.output_shape(shape)
                specs.append(layer.declare(shape))
            except (TypeError, ValueError) as error:
                raise type(error)(f"layers[{index}] ({type(layer).__name__}), on inputs {shape}: {error}") from None
            shapes.append(shape := following)
        return specs, shapes

    def _share(self, params: Array, gradients: Array) -> None:
        """Give each layer its part of the two vectors."""
        prefixed = {f"{i}_{key}": spec for i, specs in enumerate(self._layer_specs) for key, spec in specs.items()}
        self._bind(prefixed, params, gradients)
        for key, spec in prefixed.items():
            if not spec.statistic:
                self._parameters.setdefault(key, Parameter(self._table[key])).data = self._table[key]
        start = 0
        for index, (layer, specs) in enumerate(zip(self.layers, self._layer_specs, strict=True)):
            part = slice(start, start + sum(spec.size for spec in specs.values()))
            layer._bind(specs, params[part], gradients[part])
            layer._parameters = {key: self._parameters[f"{index}_{key}"] for key in specs if not specs[key].statistic}
            start = part.stop

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make the views again, which pickling and `deepcopy` cannot keep."""
        self.__dict__.update(state)
        self._share(self._params, self._gradients)
        for key, param in self._parameters.items():
            param.grad = None if param.grad is None else self._gradient_table[key]

    def __repr__(self) -> str:
        layers = "".join(f"    {layer!r},\n" for layer in self.layers)
        return f"MultiLayerNetwork([\n{layers}], input_shape={self.input_shape}, dtype={self.dtype.name!r})"

    @property
    def config(self) -> dict[str, Any]:
        layers = [layer.config for layer in self.layers]
        options = {"input_shape": list(self.input_shape), "seed": self.seed, "dtype": self.dtype.name}
        return {"class": type(self).__name__, "layers": layers, **options, "device": self.device}

    @property
    def output_layer(self) -> OutputLayer:
        last = self.layers[-1]
        if not isinstance(last, OutputLayer):
            raise ValueError(f"a loss needs an OutputLayer at the end of the network, got {type(last).__name__}")
        return last

    def check_input(self, x: Tensor, name: str = "x") -> Array:
        """`x` as an array, unconverted, if it is a batch of the network's inputs."""
        array = checks.view(name, x)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
        if array.shape[1:] != self.input_shape:
            raise ValueError(f"{name} must have shape (N, {', '.join(map(str, self.input_shape))}), got {array.shape}")
        return array

    def _forward(self, x: Array, layers: Sequence[Layer], training: bool) -> tuple[Array, list[Layer]]:
        """The outputs, and the layers that ran, some of them fused."""
        for key, param in self._parameters.items():
            if param.data is not self._table[key]:
                raise ValueError(f"the data of {key} must stay a view of params(), but was rebound: set data[...]")
        steps = fused(layers, self._shapes, len(x), training)
        order = layout.channels_last(x.ndim) if x.ndim > 2 and x.shape[1] > 1 else None  # kernels are fastest on it
        if x.dtype != self.dtype:
            given, x = x, layout.empty(x.shape, self.dtype, order)
            x[...] = given
        x = checks.real("x", x) if order is None else layout.dense(checks.real("x", x), order)
        for step in steps:
            x = step.forward(x, training)
        return x, steps

    def _logits_and_score(self, x: Tensor, y: Tensor, backprop: bool) -> tuple[Array, float]:
        last, x = self.output_layer, self.check_input(x)
        if len(x) == 0:
            raise ValueError(f"x must have at least one example, got shape {x.shape}")
        labels = last.check_labels(y, len(x))
        with self._memory.active() if backprop else contextlib.nullcontext():
            features, steps = self._forward(x, self.layers[:-1], backprop)
            logits = last.logits(features, backprop)
            if backprop:
                self._backward([*steps, last], last.loss_gradient(logits, labels))
        return logits, last.mean_loss(logits, labels)

    def _backward(self, steps: list[Layer], gradient: Any) -> None:
        first = next(index for index, step in enumerate(steps) if step.num_params())
        for index in reversed(range(first, len(steps))):
            gradient = steps[index].backward(gradient, needs_dx=index > first)
        for key, param in self._parameters.items():
            param.grad = self._gradient_table[key]

    def output(self, x: Tensor) -> Array:
        """The last layer's outputs for a batch, in inference mode."""
        return self._forward(self.check_input(x), self.layers, False)[0]

    def score(self, x: Tensor, y: Tensor) -> float:
        """The mean loss of a batch, in inference mode."""
        return self._logits_and_score(x, y, False)[1]

    def compute_gradient_and_score(self, x: Tensor, y: Tensor) -> float:
        """The mean loss in training mode. Leaves gradients, summed over the batch, in `gradients_view()`."""
        return self._logits_and_score(x, y, True)[1]

    def score_and_output(self, x: Tensor, y: Tensor, *, backprop: bool = False) -> Evaluation:
        """`score`, or with `backprop` `compute_gradient_and_score`, together with the predictions of that same pass."""
        logits, score = self._logits_and_score(x, y, backprop)
        return Evaluation(score, self.output_layer.predictions(logits))
