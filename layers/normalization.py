"""Normalisation layers."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from hotloop import kernels
from hotloop._options import Count, Flag, NotNegative, Number, Positive, Share
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.kernels.math import exp, log, where
from hotloop.kernels.ops import copying, mapping, norm

from . import activations, tape
from .activations import Activation
from .autodiff.variable import Variable, constant
from .base.layer import Layer
from .base.passes import Params, Result
from .core import masks, moments, shapes
from .core.shapes import Dims, channels_second
from .core.trainable import ParamSpec

_PER_DECADE = 2 * math.log(10)  # of the deviation: the logarithm of the variance


@dataclasses.dataclass(eq=False, kw_only=True)
class BatchNormalization(Layer):
    """`activation(gamma * (x - mean) / sqrt(var + eps) + beta)` for each feature or channel.

    Training uses the batch's statistics, and inference the stored `mean` and `var`. Those move in the update step, to
    `decay * stored + (1 - decay) * batch`, with the biased variance. `use_log_std` stores `log10stdev` in place of
    `var`. `gamma` and `beta` are what the parameters start from, or with `lock_gamma_beta` constants in their place.

    The batch's statistics leave out what a mask hides, and under MPI they cover the rows of all ranks.
    """

    activation: Activation = "identity"
    decay: Share = 0.9
    eps: NotNegative = 1e-5
    gamma: Number = 1.0
    beta: Number = 0.0
    lock_gamma_beta: Flag = False
    use_log_std: Flag = False

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        learned = {} if self.lock_gamma_beta else {"gamma": self.gamma, "beta": self.beta}
        starts = learned | {"mean": 0.0} | ({"log10stdev": 0.0} if self.use_log_std else {"var": 1.0})
        shape = (shapes.features(input_shape),)
        return {
            key: ParamSpec(shape, start, "other" if key in learned else "statistic") for key, start in starts.items()
        }

    def _vectors(self) -> dict[str, Array]:
        """gamma, beta, mean and var, however they are kept."""
        p = self.param_table()
        if self.lock_gamma_beta:
            p |= {key: constant(getattr(self, key), p["mean"].shape, p["mean"]).copy() for key in ("gamma", "beta")}
        if self.use_log_std:
            p["var"] = mapping.evaluate(lambda s: exp(s * _PER_DECADE), p["log10stdev"])
        return p

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        fused, separate = activations.split(self.activation, training, recomputes=True)
        result = self._normalise(x, training, fused, mask)
        return result.activated(separate, self._binding.random(training)).masked(mask)

    def _normalise(self, x: Array, training: bool, activation: ActivationLike, mask: Array | None) -> Result:
        p, x, learning = self._vectors(), channels_second(x), training and not self.frozen
        mask = None if mask is None else channels_second(masks.spread(mask, x.ndim))
        options: Any = {"eps": self.eps, "activation": activation}
        given: Any = {} if learning else {"mean": p["mean"], "var": p["var"]}
        if (measured := moments.measure(x, mask) if learning else None) is not None:
            given = {"mean": measured.mean, "var": measured.var}
        if measured is not None and mask is not None:  # a channel with nothing present keeps its stored statistics
            given = {key: mapping.evaluate(where, measured.counts, value, p[key]) for key, value in given.items()}
            measured = measured._replace(**given)
        if mask is not None:
            x = moments.filled(x, mask, given["mean"])
        y, mean, var = kernels.batch_norm(x, p["gamma"], p["beta"], **given, **options)

        def vjp(dy: Array, needs_dx: bool) -> Array | None:
            if measured is not None:
                known_var = mapping.evaluate(lambda n, a, b: where(n > 1, a, b), measured.counts, var, p["var"])
                self._write_statistics(p, mean, known_var)
            elif learning:  # a single value says nothing about the variance
                self._write_statistics(p, mean, var if x.size > len(var) else p["var"])
            operands = channels_second(dy), x, p["gamma"], p["beta"]
            wanted = options | self._binding.gradient_options(needs_dx, "gamma", "beta")
            if measured is None:
                dx = kernels.batch_norm_backward(*operands, mean=mean, var=var, training=learning, **wanted).dx
            else:
                dx = moments.backward(*operands, measured, mask, **wanted).dx
            return None if dx is None else channels_second(dx)

        return Result(channels_second(y), vjp)

    def _write_statistics(self, p: dict[str, Array], mean: Array, var: Array) -> None:
        """Leave in the gradients what is to be subtracted from the statistics."""
        g, rest = self._binding.gradients, 1 - self.decay
        copying.combine(p["mean"], rest, mean, -rest, out=g["mean"])
        if self.use_log_std:
            operands = p["var"], var, rest
            mapping.evaluate(
                lambda a, b, rest: log(1 - rest + rest * b / a) / -_PER_DECADE, *operands, out=g["log10stdev"]
            )
        else:
            copying.combine(p["var"], rest, var, -rest, out=g["var"])


def _moved(x: Array, source: int, destination: int) -> Array:
    return x if source == destination else np.moveaxis(x, source, destination)


@dataclasses.dataclass(eq=False, kw_only=True)
class ExampleNormalization(Layer):
    """The base of the norms that take their statistics within each example, and so are the same in inference."""

    activation: Activation = "identity"
    eps: NotNegative = 1e-5

    _starts: ClassVar[dict[str, float]] = {"gamma": 1.0, "beta": 0.0}
    _kernels: ClassVar[tuple[Any, Any]]  # the operation and its backward

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return {key: ParamSpec((shapes.features(input_shape),), start, "other") for key, start in self._starts.items()}

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        fused, separate = activations.split(self.activation, training, recomputes=True)
        return self._normalise(x, fused, mask).activated(separate, self._binding.random(training)).masked(mask)

    def _normalise(self, x: Array, activation: ActivationLike, mask: Array | None) -> Result:
        """The outputs before any activation that is not fused. They need not be zero where the mask hides."""
        result = self._run(self._kernels, x.ndim - 1, activation, masks.applied(x, mask))
        return result if mask is None else result.after(lambda dx: masks.applied(dx, mask))

    def _run(self, passes: tuple[Any, Any], axis: int, activation: ActivationLike, x: Array, *arguments: Any) -> Result:
        """`passes` are a kernel and its backward, which want the features at `axis` and `arguments` after x."""
        params, features = self.param_table(), shapes.feature_axis(x.ndim)
        given = _moved(x, features, axis), *arguments, *params.values()
        options = {"eps": self.eps, "activation": activation}

        def vjp(dy: Array, needs_dx: bool) -> Array | None:
            wanted = self._binding.gradient_options(needs_dx, *params)
            dx = passes[1](_moved(dy, features, axis), *given, **options, **wanted).dx
            return None if dx is None else _moved(dx, axis, features)

        return Result(_moved(passes[0](*given, **options), axis, features), vjp)


@dataclasses.dataclass(eq=False, kw_only=True)
class LayerNormalization(ExampleNormalization):
    """`activation(gamma * (x - mean) / sqrt(var + eps) + beta)`, over the features of each example, step or pixel."""

    _kernels = kernels.layer_norm, kernels.layer_norm_backward


@dataclasses.dataclass(eq=False, kw_only=True)
class RMSNormalization(ExampleNormalization):
    """`activation(gamma * x / sqrt(mean(x**2) + eps))`, over the features of each example, step or pixel."""

    eps: NotNegative = 1e-6

    _starts: ClassVar[dict[str, float]] = {"gamma": 1.0}
    _kernels = kernels.rms_norm, kernels.rms_norm_backward


@dataclasses.dataclass(eq=False)
class GroupNormalization(ExampleNormalization):
    """`activation(gamma * (x - mean) / sqrt(var + eps) + beta)`, over each of `groups` runs of features or channels.

    A group's statistics cover all steps or pixels of one example, but for those that a mask hides. With a group for
    each channel, this is instance norm.
    """

    groups: Count

    _kernels = kernels.group_norm, kernels.group_norm_backward

    def output_shape(self, input_shape: Dims) -> Dims:
        if (count := shapes.features(input_shape)) % self.groups:
            raise ValueError(f"groups must divide the {count} features or channels of the input, got {self.groups}")
        return input_shape

    def _normalise(self, x: Array, activation: ActivationLike, mask: Array | None) -> Result:
        if mask is None:
            return self._run(self._kernels, 1, activation, x, self.groups)
        present = channels_second(mapping.evaluate(lambda _, mask: mask, x, masks.spread(mask, x.ndim)))
        passes = norm.masked_group_norm, norm.masked_group_norm_backward
        return self._run(passes, 1, activation, x, present, self.groups)


@dataclasses.dataclass(eq=False, kw_only=True)
class LocalResponseNormalization(Layer):
    """`x / (k + alpha * s)**beta`, where s sums the squares of the channels up to `n // 2` away."""

    k: Positive = 2.0
    n: Count = 5
    alpha: NotNegative = 1e-4
    beta: NotNegative = 0.75

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        size, axes = self.n // 2 * 2 + 1, (0, 2, 1) if x.ndim == 3 else tuple(range(x.ndim))
        y = tape.local_response_norm(x.transpose(axes), size, alpha=self.alpha * size, beta=self.beta, k=self.k)
        return y.transpose(axes)
