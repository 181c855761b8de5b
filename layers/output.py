"""Layers that end a network with a loss."""

import dataclasses
from abc import abstractmethod
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from hotloop import kernels
from hotloop._options import Count, Flag, NotNegative
from hotloop._pickling import PrivateAttributes
from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.ops import copying, mapping, sums

from .activations import Activation
from .base import passes
from .base.layer import Layer, call_with_mask
from .base.passes import Result
from .core import context, masks, screening, shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec
from .feedforward import affine, affine_specs, dense_inputs, dense_shape, flat_shape
from .objective import Criterion, Objective, default_loss
from .targets import Target

_ANY_LOSS = Criterion()


class BaseOutputLayer(Layer):
    """A layer with a loss, which is computed from its *logits*: its outputs before any last activation.

    For one of your own, write `losses` and `loss_gradient`. If it has parameters, write `logits` too, and `backward`,
    which takes the gradient at the logits. `weights` is None, or reals with as many axes as the logits: the label mask
    times the examples' weights, and 0 for what the feature mask hides. A layer that deals with that mask in its own way
    has an `output_mask` that gives None.
    """

    takes_labels: ClassVar[bool] = True
    _ignores_hidden_labels: ClassVar[bool] = False  # whether a weight of 0 is enough, for any label in its domain
    _labels_on_host: ClassVar[bool] = False  # even where the network is not

    def logits(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        return x

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        return dy if needs_dx else None

    def predictions(self, logits: Array) -> Array:
        return self._criterion_for(logits.shape).predictions(logits)

    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        return self.predictions(call_with_mask(self.logits, x, training, mask))

    def check_labels(self, name: str, labels: Array, shape: Shape, weights: Array | None) -> Array:
        """Raise, or return the labels as `losses` takes them, for outputs of this shape. By default, theirs too."""
        return self._criterion_for(shape).check_labels(name, labels, shape, weights)

    @abstractmethod
    def losses(self, logits: Array, labels: Array, weights: Array | None) -> Array:
        """An array (N, ...), whose entries for each example add up to its loss."""

    @abstractmethod
    def loss_gradient(self, logits: Array, labels: Array, weights: Array | None) -> Array:
        """The gradient of the sum of the losses with respect to the logits."""

    def _criterion_for(self, shape: Shape) -> Criterion:
        """What its loss asks of the data, for a batch of outputs of this shape."""
        return _ANY_LOSS

    def _scored(self, mask: Array | None, shape: Shape) -> Array | None:
        """What the mask of outputs of this shape leaves to be scored: booleans with as many axes, or None for all."""
        if mask is None or (mask := devices.to_host(mask)).all():
            return None
        if len(shape) > 3 and not self._criterion_for(shape).weighs_columns:
            return mask.max(axis=1, keepdims=True)
        return masks.spread(mask, len(shape)) if len(shape) > 1 else mask.ravel()

    def _heed_mask(self, x: Array, mask: Array | None, logits: Array, target: Target) -> None:
        """Take what the feature mask hides out of the target."""
        if mask is not None:
            target.keep_only(self._scored(masks.fitted(self.output_mask(x, mask), logits), logits.shape))

    def _scorer(self) -> "BaseOutputLayer":
        return self

    def _example_scores(self, result: Result) -> Array:
        values = result.value
        if values.ndim == 0:
            raise ValueError(f"{type(self).__name__} must give a loss for each example, got only their sum")
        return sums.reduce_to(values, (len(values), *[1] * (values.ndim - 1))).ravel()

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        return Result(self.forward(x, False, mask), None)  # in training, an output layer is always scored

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        def checked(method: str, values: Array, shape: Shape | None = None) -> Array:
            return values if self._binding.trusted else passes.checked(self, method, values, shape)

        def shown(values: Array) -> Array:
            """A user's layer may have been written without a thought for its `weights`."""
            if self._binding.trusted or target.present is None or values.shape[:1] != logits.shape[:1]:
                return values
            return masks.applied(values, screening.aligned(target.present, values.shape))

        def vjp(_: Any, needs_dx: bool) -> Any:
            gradient = checked("loss_gradient", self.loss_gradient(logits, labels, weights), logits.shape)
            return logits_vjp and logits_vjp(shown(gradient), needs_dx)

        logits = checked("logits", call_with_mask(self.logits, x, training, mask))
        logits_vjp = passes.backward_as_vjp(self, training, x)
        self._heed_mask(x, mask, logits, target)
        labels, weights = target.beside(logits)
        return Result(shown(checked("losses", self.losses(logits, labels, weights))), vjp, None, logits)


# The standard output layers have one of the losses in docs/losses.md: by default "xent" for one column, else "mcxent".


def _objective(layer: Any, shape: Dims) -> Objective:
    """A standard layer's objective for a batch of outputs of this shape."""
    columns = shapes.features(shape[1:])
    if columns not in layer._objectives:
        loss = default_loss(columns) if layer.loss is None else layer.loss
        layer._objectives[columns] = Objective(loss, layer.activation, layer.loss_options, columns)
    return layer._objectives[columns]


def _losses(self: Any, logits: Array, labels: Array, weights: Array | None) -> Array:
    objective = _objective(self, logits.shape)
    objective.check_logits(logits)
    return objective.losses(logits, labels, weights)


def _loss_gradient(self: Any, logits: Array, labels: Array, weights: Array | None) -> Array:
    return _objective(self, logits.shape).gradient(logits, labels, weights)


def _check_rank(layer: Any, input_shape: Dims) -> None:
    """A standard layer lists the `_ranks` of the examples that it takes, and has them in words as its `_need`."""
    if len(input_shape) not in layer._ranks:
        raise ValueError(f"the input must be {layer._need}; got shape {input_shape}")


@dataclasses.dataclass(eq=False, kw_only=True)
class _Loss(BaseOutputLayer):
    activation: Activation = "identity"
    loss: str | None = None
    loss_options: dict[str, Any] | None = None

    _private_attributes: ClassVar[PrivateAttributes] = {"_objectives": None}
    _ignores_hidden_labels = True
    _criterion_for, losses, loss_gradient = _objective, _losses, _loss_gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objectives: dict[int, Objective] = {}
        Objective(default_loss(None) if self.loss is None else self.loss, self.activation, self.loss_options, None)

    def output_shape(self, input_shape: Dims) -> Dims:
        _check_rank(self, input_shape)
        _objective(self, (None, *input_shape))
        return input_shape


class LossLayer(_Loss):
    """An activation and a loss, without parameters."""

    _ranks, _need = (1,), "a vector: sequences and images have RnnLossLayer and CnnLossLayer"


class RnnLossLayer(_Loss):
    """An activation and a loss at each step of a sequence, summed."""

    _ranks, _need = (2,), "a sequence (T, features)"


class CnnLossLayer(_Loss):
    """An activation and a loss over the channels of each pixel, summed."""

    _ranks, _need = (3,), "an image (C, H, W)"


class Cnn3DLossLayer(_Loss):
    """An activation and a loss over the channels of each voxel, summed."""

    _ranks, _need = (4,), "a volume (C, D, H, W)"


@dataclasses.dataclass(eq=False)
class _Dense(BaseOutputLayer):
    n_out: Count
    _: KW_ONLY
    has_bias: Flag = True
    activation: Activation = None
    loss: str | None = None
    loss_options: dict[str, Any] | None = None

    _private_attributes: ClassVar[PrivateAttributes] = {"_objectives": None}
    _ignores_hidden_labels = True
    _criterion_for, losses, loss_gradient = _objective, _losses, _loss_gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objectives: dict[int, Objective] = {}
        self.activation = _objective(self, (None, self.n_out)).activation
        if self.loss is None:
            self.loss = default_loss(self.n_out)

    def output_shape(self, input_shape: Dims) -> Dims:
        _check_rank(self, input_shape)
        return dense_shape(input_shape, self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return affine_specs(input_shape, self.n_out, self.has_bias)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.per_row(mask, x)

    def logits(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        result = affine(self, x, None)
        passes.save(self, training, result.vjp)
        return result.value

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (vjp,) = passes.take_saved(self)
        return vjp(dy, needs_dx)

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        weights = target.weights
        if training and weights is not None and x.ndim < 4 and weights.shape[-1] == 1:
            x = mapping.evaluate(mapping.masked, weights, x)  # so that a NaN there stays out of the weights' gradient
        return super()._score(x, training, mask, target)


class OutputLayer(_Dense):
    """A dense layer, an activation and a loss. Without an `activation`, the loss chooses its usual one.

    Without a `loss`, one output learns a yes or a no ("xent"), and several learn classes ("mcxent").
    """

    _ranks = 0, 1, 3, 4
    _need = "a vector or an image: for sequences, use RnnOutputLayer, or LastTimeStepLayer or GlobalPoolingLayer before"


class RnnOutputLayer(_Dense):
    """A dense layer, an activation and a loss at each step of a sequence, summed."""

    _ranks, _need = (2,), "a sequence (T, features)"


@dataclasses.dataclass(eq=False)
class CenterLossOutputLayer(OutputLayer):
    """Adds `lambda_ / 2` times the squared distance of the input from its class's centre (Wen et al., 2016).

    The centres are cL (n_out, inputs). Each update moves one by `alpha / (1 + count)` of its summed distance to the
    `count` examples of its class. With `gradient_check`, the gradient vector holds their true gradient instead.
    """

    _: KW_ONLY
    alpha: NotNegative = 0.05
    lambda_: NotNegative = 2e-4
    gradient_check: Flag = False

    def _rate(self, counts: Array, rows: int) -> Array:
        """What each centre's summed distance is multiplied by, before the division by the batch size."""
        if (peers := context.peers()) is not None:
            counts, rows = np.sum(peers.gathered(counts), 0), sum(peers.gathered(rows))
        return mapping.evaluate(lambda counts, rate: rate / (1 + counts), counts, float(rows * self.alpha))

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        centres = ParamSpec((self.n_out, dense_inputs(input_shape)), role="statistic", summed=True)
        return super().declare(input_shape) | {"cL": centres}

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        context.needs_values(x)  # class numbers are expanded on the host
        plain = super()._score(x, training, mask, target)
        labels, weights = target.labels((len(x), self.n_out)), target.weights
        classes = devices.converted(labels if labels.ndim == 2 else labels[:, None] == np.arange(self.n_out), x)
        share = devices.converted(np.ones((len(x), 1)) if weights is None else weights.mean(axis=1, keepdims=True), x)
        classes = mapping.evaluate(mapping.masked, share, classes)
        operands = copying.reshape(x, flat_shape(x.shape)), kernels.matmul(classes, self.param_table()["cL"]), share
        offsets = mapping.evaluate(lambda x, c, w: kernels.math.weighted(w, x - c), *operands)
        squares = mapping.evaluate(lambda x, c, w: kernels.math.weighted(w, (x - c) ** 2), *operands)
        distances = sums.reduce_to(squares, share.shape)[:, 0]
        losses = mapping.evaluate(kernels.math.fma, distances, self.lambda_ / 2, self._example_scores(plain))

        def vjp(_: Any, needs_dx: bool) -> Array | None:
            dx = plain.vjp(None, needs_dx)
            if out := self._binding.gradients:
                rate = self.lambda_ if self.gradient_check else self._rate(kernels.matmul(classes.T, share), len(x))
                mapping.evaluate(lambda a, b: -a * b, kernels.matmul(classes.T, offsets), rate, out=out["cL"])
            away = offsets.reshape(x.shape)
            return None if dx is None else mapping.evaluate(kernels.math.fma, away, self.lambda_, dx)

        return Result(losses, vjp, None, plain.logits)
