"""Layers that can be pretrained on their inputs alone."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from hotloop._options import Count, NotNegative, Number, Rate, check_type, of_type
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.math import clip, exp, log
from hotloop.kernels.ops import copying

from . import activations, noise, tape
from .activations import Activation
from .autodiff.variable import Variable, constant
from .base.layer import Layer, with_noise
from .base.passes import Params, Recording, Result, masked
from .core import masks, screening, shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias
from .distributions import Distribution, Domains, Gaussian, LossFunctionWrapper
from .feedforward import dense_inputs, dense_shape, dense_weight, flat_shape
from .objective import Objective


@dataclasses.dataclass(eq=False)
class Pretrainable(Layer):
    """Like a dense layer, it flattens images and takes a sequence step by step."""

    n_out: Count
    _: KW_ONLY
    activation: Activation = "identity"

    def output_shape(self, input_shape: Dims) -> Dims:
        return dense_shape(input_shape, self.n_out)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_row(mask, x)

    @abstractmethod
    def _encode(self, x: Variable, params: Params) -> Variable: ...

    @abstractmethod
    def _pretraining_losses(self, x: Array, params: Params) -> Variable:
        """The loss of each row of x."""

    @abstractmethod
    def _input_domains(self) -> Domains:
        """The features that it can rebuild only within some range, and those ranges."""

    @property
    def _rng(self) -> Any:
        """The network's generator, which sampling needs even if the layer is frozen."""
        return self._binding.rng

    def _dense(self, x: Any, params: Params, prefix: str, activation: Activation) -> Variable:
        w, b = params[prefix + "W"], params[prefix + "b"]
        if activations.is_cheap_to_fuse(activation):
            return tape.matmul(x, w.T, b, activation=activation)
        return tape.activate(tape.matmul(x, w.T, b), activation, self._binding.random(w.tracked))

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        mask = None if mask is None else self.output_mask(x.value, mask)
        return masked(self._encode(x.reshape(flat_shape(x.shape)), params), mask)

    def _pretrain(self, x: Array) -> Result:
        def run(layer: Pretrainable, x: Array) -> Result:
            recording = Recording(layer, [], True, pretraining=True)
            losses = layer._pretraining_losses(copying.reshape(x, (-1, dense_inputs(x.shape[1:]))), recording.params)
            ones = constant(1, losses.shape, x)
            return Result(losses.value, lambda *_: recording.backward(losses, ones, []) or None)

        return with_noise(self, x, True, run)

    def _given(self, name: str, x: Tensor, width: int) -> tuple[Variable, Params]:
        """A user's batch as a matrix, and the parameters."""
        array = checks.view(name, x)
        if array.dtype.kind not in "biuf" or array.ndim < 2 or shapes.size(array.shape[1:]) != width:
            raise ValueError(f"{name} must be reals of shape (N, {width}), got {array.dtype} of shape {array.shape}")
        screening.finite(self.params().dtype).check(name, array, screening.UNKNOWN)
        return Variable(devices.converted(array, self.params()).reshape(-1, width)), Recording(self, [], False).params


@dataclasses.dataclass(eq=False, kw_only=True)
class AutoEncoder(Pretrainable):
    """A dense layer. Pretraining zeroes each input with the probability `corruption_level`, and rebuilds the clean ones
    through the same W and the bias vb.

    The loss is that of an output layer, with this layer's activation. With a `sparsity` above 0, it also has
    `sparsity_weight` times the divergence of each unit's mean output over the batch from that probability.
    """

    corruption_level: Rate = 0.3
    loss: str = "mse"
    loss_options: dict[str, Any] | None = None
    sparsity: Rate = 0.0
    sparsity_weight: NotNegative = 1.0
    visible_bias_init: Number = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objective(None)

    def _objective(self, columns: int | None) -> Objective:
        return Objective(self.loss, self.activation or "identity", self.loss_options, columns)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        self._objective(inputs := dense_inputs(input_shape))
        visible = ParamSpec((inputs,), self.visible_bias_init, "other", pretrain_only=True)
        return {"W": dense_weight(self.n_out, inputs), "b": bias(self.n_out), "vb": visible}

    def _encode(self, x: Variable, params: Params) -> Variable:
        return self._dense(x, params, "", self.activation)

    def _pretraining_losses(self, x: Array, params: Params) -> Variable:
        corrupted = x
        if self.corruption_level:
            corrupted, _ = noise.DropConnect(self.corruption_level).apply(x, self._rng)
        code = self._encode(Variable(corrupted), params)
        losses = self._objective(x.shape[1]).recorded(tape.matmul(code, params["W"], params["vb"]), x)
        if not self.sparsity:
            return losses
        means = tape.elementwise(lambda a: clip(a, 1e-6, 1 - 1e-6), code.mean(0))
        terms = tape.elementwise(lambda q, p: p * log(p / q) + (1 - p) * log((1 - p) / (1 - q)), means, self.sparsity)
        return losses + terms.sum() * float(self.sparsity_weight)

    def _input_domains(self) -> Domains:
        loss = LossFunctionWrapper(self.loss, self.activation or "identity", self.loss_options)
        return loss._domains(dense_inputs(self._binding.input_shapes[0]), self.params().dtype)

    def reconstruct(self, x: Tensor) -> Array:
        """What it rebuilds of its own inputs, uncorrupted, as (N, inputs)."""
        rows, params = self._given("x", x, len(self.param_table()["vb"]))
        logits = tape.matmul(self._encode(rows, params), params["W"], params["vb"])
        return self._objective(rows.shape[1]).predictions(logits.value)


def _checked_samples(name: str, count: int) -> int:
    """The losses of all samples are kept."""
    shapes.check_size(f"the losses of {name}", (checks.integer(name, count, 1),))
    return count


def _check_sizes(name: str, sizes: Any) -> None:
    for size in check_type(name, sizes, tuple | list, "a list of integers"):
        checks.integer(name, size, 1)


_check_distribution = of_type(Distribution, "one such as distributions.Bernoulli()")


@dataclasses.dataclass(eq=False, kw_only=True)
class VariationalAutoencoder(Pretrainable):
    """Gives the mean of `n_out` latent variables. Pretraining maximises the evidence's lower bound (arXiv:1312.6114).

    `activation` is that of the hidden layers, and `pzx_activation` that of the latent mean and log variance.
    """

    encoder_sizes: Annotated[Sequence[int], _check_sizes] = (100,)
    decoder_sizes: Annotated[Sequence[int], _check_sizes] = (100,)
    pzx_activation: Activation = "identity"
    distribution: Annotated[Distribution, _check_distribution] = dataclasses.field(default_factory=Gaussian)
    num_samples: Annotated[int, _checked_samples] = 1

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        encoder, decoder = [dense_inputs(input_shape), *self.encoder_sizes], [self.n_out, *self.decoder_sizes]
        layers = {f"e{i}": (encoder[i + 1], encoder[i], False) for i in range(len(encoder) - 1)}
        layers |= {"pZXMean": (self.n_out, encoder[-1], False), "pZXLogStd2": (self.n_out, encoder[-1], True)}
        layers |= {f"d{i}": (decoder[i + 1], decoder[i], True) for i in range(len(decoder) - 1)}
        layers["pXZ"] = self.distribution.width(encoder[0]), decoder[-1], True
        pairs = {name: (dense_weight(*sizes), bias(sizes[0], sizes[2])) for name, sizes in layers.items()}
        return {name + key: spec for name, pair in pairs.items() for key, spec in zip("Wb", pair, strict=True)}

    def _hidden(self, x: Variable, params: Params, prefix: str) -> Variable:
        for i in range(len(self.encoder_sizes if prefix == "e" else self.decoder_sizes)):
            x = self._dense(x, params, f"{prefix}{i}", self.activation)
        return x

    def _encode(self, x: Variable, params: Params) -> Variable:
        return self._dense(self._hidden(x, params, "e"), params, "pZXMean", self.pzx_activation)

    def _decode(self, z: Variable, params: Params) -> Variable:
        return self._dense(self._hidden(z, params, "d"), params, "pXZ", None)

    def _terms(self, x: Variable, params: Params, samples: int) -> tuple[Variable, Variable]:
        """Each example's divergence from the prior, and its mean of `-log p(x | z)` over samples of z."""
        hidden = self._hidden(x, params, "e")
        mean, spread = (self._dense(hidden, params, name, self.pzx_activation) for name in ("pZXMean", "pZXLogStd2"))
        zeros, losses = constant(0, mean.shape, x.value), []
        for _ in range(samples):
            draws = noise.with_normal(zeros, 0, 1, self._rng)
            z = tape.elementwise(lambda m, s, e: m + exp(s / 2) * e, mean, spread, draws)
            losses.append(self.distribution.losses(self._decode(z, params), x.value))
        divergence = tape.elementwise(lambda m, s: (m * m + exp(s) - s - 1) / 2, mean, spread).sum(1)
        return divergence, sum(losses[1:], losses[0]) / float(samples)

    def _pretraining_losses(self, x: Array, params: Params) -> Variable:
        divergence, reconstruction = self._terms(Variable(x), params, self.num_samples)
        return divergence + reconstruction

    def _input_domains(self) -> Domains:
        return self.distribution._domains(dense_inputs(self._binding.input_shapes[0]), self.params().dtype)

    def _inputs(self, x: Tensor, probability: bool) -> tuple[Variable, Params]:
        if self.distribution.is_probability() != {probability}:
            need = "a probability" if probability else "a LossFunctionWrapper"
            raise ValueError(f"distribution must be {need} throughout for this, got {self.distribution}")
        return self._given("x", x, next(iter(self.param_table().values())).shape[1])

    def reconstruction_log_probability(self, x: Tensor, num_samples: int = 1) -> Array:
        """For each of the layer's own inputs, the mean of `log p(x | z)` over samples of z."""
        return (-self._terms(*self._inputs(x, True), _checked_samples("num_samples", num_samples))[1]).value

    def reconstruction_error(self, x: Tensor) -> Array:
        """For each of the layer's own inputs, the loss of what the latent mean decodes to."""
        rows, params = self._inputs(x, False)
        return self.distribution.losses(self._decode(self._encode(rows, params), params), rows.value).value

    def generate(self, z: Tensor, sample: bool = False) -> Array:
        """The mean of `p(x | z)` for latent values (N, n_out), or a sample of it, as (N, inputs)."""
        rng = self._rng if checks.flag("sample", sample) else None
        return self.distribution.generate(self._decode(*self._given("z", z, self.n_out)), rng)
