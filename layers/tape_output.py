"""Output layers whose loss is written on the tape."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from hotloop import kernels
from hotloop._options import Count, NotNegative, Number, Positive
from hotloop._pickling import PrivateAttributes
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import maximum, minimum, relu, sigmoid, weighted, where

from . import tape
from .activations import Activation
from .autodiff.variable import Variable, constant
from .base import passes
from .base.passes import Params, Recording, Result, checked_result, record
from .core import context, masks, shapes
from .core.batches import option_array
from .core.shapes import Dims, feature_axis, size
from .core.trainable import ParamSpec
from .feedforward import dense_weight
from .objective import LOSSES, Objective, check_real
from .output import BaseOutputLayer
from .samediff import probed_shape
from .targets import Target


def _weighted(losses: Variable, weights: Array) -> Variable:
    """The losses may lack the axis of the columns, or any last axes along which the weights do not vary."""
    extra, columns = weights.ndim - losses.ndim, feature_axis(weights.ndim)
    if extra > 0 and losses.ndim and set(weights.shape[-extra:]) == {1}:
        weights = weights.reshape(weights.shape[:-extra])
    elif extra == 1 and losses.ndim and weights.shape[columns] == 1:
        weights = weights.squeeze(columns)
    if weights.ndim != losses.ndim or any(n not in (1, m) for n, m in zip(weights.shape, losses.shape, strict=True)):
        raise ValueError(
            f"the mask and the label mask must broadcast to the losses' shape {losses.shape}, got {weights.shape}: "
            "define_loss must give a loss for each example, step or pixel that they are to leave out"
        )
    return tape.elementwise(weighted, weights, losses)


def _cut_off(logits: Variable, present: Array | None) -> Variable:
    """The logits, through which no gradient goes back where they are hidden: not even a NaN."""
    return logits if present is None else Variable(logits.value, [logits], lambda dy, _: [masks.applied(dy, present)])


class TapeOutputLayer(BaseOutputLayer):
    """An output layer whose gradients come from a recording of `define` and `define_loss`."""

    _applies_mask = _labels_on_host = True

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        """The logits, from a batch and the parameters that `declare` asked for."""
        return x

    @abstractmethod
    def define_loss(self, logits: Variable, labels: Any, params: Params) -> Variable:
        """Values whose sum is the batch's loss. With a mask, they need the batch axis and any others that it has."""

    def define_predictions(self, logits: Variable) -> Variable:
        """The layer's outputs."""
        return logits

    def logits(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        recording, logits = record(self, x, training, mask, mask)
        passes.save(self, training, recording, logits)
        return logits.value

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        recording, logits = passes.take_saved(self)
        return recording.backward(logits, dy, [needs_dx])[0]

    def predictions(self, logits: Array) -> Array:
        return checked_result("define_predictions", self.define_predictions(Variable(logits))).value

    def _losses(self, logits: Variable, labels: Any, weights: Array | None, params: Params) -> Variable:
        losses = checked_result("define_loss", self.define_loss(logits, labels, params))
        return losses if weights is None else _weighted(losses, weights)

    def losses(self, logits: Array, labels: Array, weights: Array | None) -> Array:
        return self._losses(Variable(logits), labels, weights, Recording(self, [], False).params).value

    def loss_gradient(self, logits: Array, labels: Array, weights: Array | None) -> Array:
        recording = Recording(self, [logits], True, learns=False)
        total = self._losses(recording.inputs[0], labels, weights, recording.params).sum()
        (gradient,) = recording.backward(total, constant(1, (), logits), [True])
        return constant(0, logits.shape, logits).copy() if gradient is None else gradient

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        """The logits and the loss are in one recording, since the loss may read the parameters too."""
        recording, z = record(self, x, training, mask, mask)
        self._heed_mask(x, mask, z.value, target)
        losses = self._losses(_cut_off(z, target.present), target.labels(z.shape), target.weights, recording.params)
        passes.checked(self, "define_loss", losses.value)

        def vjp(_: Any, needs_dx: bool) -> Array | None:
            return recording.backward(losses, constant(1, losses.shape, x), [needs_dx])[0]

        return Result(losses.value, vjp, None, z.value)


class SameDiffOutputLayer(TapeOutputLayer):
    """A base for output layers of your own, whose loss is written on the tape.

    Derive a dataclass, and write `define_loss`, and perhaps `define`, `define_predictions` and `declare`. Labels come
    as a NumPy array, or without `takes_labels` as None.
    """

    def output_shape(self, input_shape: Dims) -> Dims:
        return probed_shape(self, [input_shape], lambda x, p: self.define_predictions(self.define(x[0], p, None)))

    def check_labels(self, name: str, labels: Array, shape: Shape, weights: Array | None) -> Array:
        return check_real(name, labels, (shape[0], *labels.shape[1:]))


@dataclasses.dataclass(eq=False)
class OCNNOutputLayer(TapeOutputLayer):
    """A one-class network (arXiv:1802.06360), which takes no labels. It gives `s = activation(x @ v.T) @ w`, (N,).

    `s < r` marks an anomaly. An example's loss is `(|w|**2 + |v|**2) / 2 + relu(r - s) / nu - r`, and its score from
    `score_examples` is `r - s`. After each epoch, r is set to the `nu`-quantile of the last `window_size` outputs.
    """

    hidden_size: Count
    _: KW_ONLY
    activation: Activation = "identity"
    nu: Annotated[Positive, checks.share] = 0.04
    initial_r: Number = 0.1
    window_size: Count = 10_000

    takes_labels = False
    _private_attributes: ClassVar[PrivateAttributes] = {"_window": "recent_outputs"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._window: list[Array] = []

    def output_shape(self, input_shape: Dims) -> Dims:
        return ()

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        v = dense_weight(self.hidden_size, size(input_shape))._replace(role="other", init="xavier")
        w = ParamSpec((self.hidden_size,), "xavier", "other", fans=(self.hidden_size, 1))
        return {"w": w, "v": v, "r": ParamSpec((1,), self.initial_r, "other")}

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        hidden = x.reshape(len(x), params["v"].shape[1]) @ params["v"].T
        return tape.activate(hidden, self.activation, self._binding.random(x.tracked)) @ params["w"]

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        """The outputs of the examples that no mask hides are kept, to set r by. The result has the mask of those."""
        context.needs_values(x)
        result: Any = super()._score(x, training, mask, target)
        shown = None if target.mask is None else target.mask != 0
        if training and not self.frozen and (shown is None or shown.any()):
            outputs = result.logits if shown is None else result.logits[np.flatnonzero(shown)]
            self._window[:] = [tape.concatenate([*self._window, Variable(outputs)]).value[-self.window_size :]]
        return result._replace(mask=shown)

    def define_loss(self, logits: Variable, labels: Any, params: Params) -> Variable:
        squares = (params["w"] ** 2).sum() + (params["v"] ** 2).sum()
        operands = logits, params["r"], squares, float(self.nu)
        return tape.elementwise(lambda s, r, squares, nu: squares / 2 + relu(r - s) / nu - r, *operands)

    def _example_scores(self, result: Result) -> Array:
        return masks.applied((Variable(self._table["r"]) - result.logits).value, result.mask)

    def _end_epoch(self, gathered: Callable[[Any], list[Any]]) -> None:
        """Called between two epochs. `gathered` gives a value of each process that trains the network."""
        if windows := [devices.to_host(window) for share in gathered(self._window) for window in share]:
            self._table["r"].fill(np.quantile(np.concatenate(windows), self.nu))
        self._window.clear()


def _overlap(centre: Real, size: Real, low: Real, high: Real) -> Real:
    return relu(minimum(centre + size / 2, high) - maximum(centre - size / 2, low))


@dataclasses.dataclass(eq=False)
class Yolo2OutputLayer(TapeOutputLayer):
    """The output layer of YOLOv2 (Redmon and Farhadi, arXiv:1612.08242).

    For B `priors`, each a (width, height) in grid cells, it takes images of B * (5 + K) channels. Each box has x, y,
    width, height, confidence and K classes. It gives the centre within its cell, the size in cells, and the
    probabilities. Labels are (N, 4 + K, H, W): x1, y1, x2, y2 in cells and a one-hot class, in the cell that holds the
    object's centre; other cells have no class.
    """

    priors: Sequence[Sequence[float]]
    _: KW_ONLY
    lambda_coord: NotNegative = 5.0
    lambda_no_obj: NotNegative = 0.5
    position_loss: str = "l2"
    class_loss: str = "l2"

    def __post_init__(self) -> None:
        super().__post_init__()
        priors = option_array("priors", self.priors)
        if priors.shape[1:] != (2,) or not priors.size or not (priors > 0).all():
            raise ValueError(f"priors must be positive pairs of a width and a height, got {self.priors!r}")
        Objective(checks.choice("position_loss", self.position_loss, LOSSES), "identity", None, 2)
        Objective(checks.choice("class_loss", self.class_loss, LOSSES), "softmax", None, None)

    def output_shape(self, input_shape: Dims) -> Dims:
        shapes.spatial(input_shape, 2)
        if input_shape[0] % len(self.priors) or input_shape[0] < 6 * len(self.priors):
            raise ValueError(f"the input must have {len(self.priors)} * (5 + classes) channels, got {input_shape[0]}")
        return input_shape

    def check_labels(self, name: str, labels: Array, shape: Shape, weights: Array | None) -> Array:
        if weights is not None and set(weights.shape[1:]) != {1}:
            raise ValueError(f"the label mask must have one value for each example, got shape {weights.shape}")
        return check_real(name, labels, (shape[0], shape[1] // len(self.priors) - 1, *shape[2:]))

    def _boxes(self, x: Variable) -> tuple[Variable, Variable, Variable, Variable]:
        """The centres, the sizes, and the logits of confidence and classes, with a row for each box of each example."""
        count = len(self.priors)
        z, priors = x.reshape(len(x) * count, x.shape[1] // count, *x.shape[2:]), np.tile(self.priors, (len(x), 1))
        return tape.sigmoid(z[:, :2]), tape.exp(z[:, 2:4]) * priors[..., None, None], z[:, 4:5], z[:, 5:]

    def define_predictions(self, logits: Variable) -> Variable:
        centres, sizes, confidence, classes = self._boxes(logits)
        parts = centres, sizes, tape.sigmoid(confidence), tape.softmax(classes, axis=1)
        return tape.concatenate(parts, 1).reshape(logits.shape)

    def define_loss(self, logits: Variable, labels: Any, params: Params) -> Variable:
        (centres, sizes, confidence, classes), count = self._boxes(logits), len(self.priors)
        labels = np.repeat(labels.astype(logits.dtype), count, axis=0)
        low, high, cells = labels[:, :2], labels[:, 2:4], np.indices(logits.shape[2:])[::-1]
        middle, extent = (low + high) / 2, np.maximum(high - low, 0)

        both = tape.elementwise(_overlap, centres + cells, sizes, low, high)
        shared = both[:, :1] * both[:, 1:]
        iou = shared / (sizes[:, :1] * sizes[:, 1:] + extent.prod(1, keepdims=True) - shared)
        ious = iou.value.reshape(len(logits), count, -1).swapaxes(1, 2)  # the gradient of a maximum marks the first
        best: Any = kernels.max_pool_backward(constant(1, (*ious.shape[:2], 1), ious), ious, count).dx
        chosen = (Variable(best).transpose(0, 2, 1).reshape(iou.shape) * labels[:, 4:].any(1, keepdims=True)).value

        position = Objective(self.position_loss, "identity", None, 2)
        kinds = Objective(self.class_loss, "softmax", None, classes.shape[1])
        placed = position.recorded_losses(centres, middle - np.floor(middle), chosen)
        placed += position.recorded_losses(tape.sqrt(sizes), np.sqrt(extent), chosen)
        named = kinds.recorded_losses(classes, labels[:, 4:], chosen)
        sure = tape.elementwise(
            lambda z, iou, chosen, weight: where(chosen, (sigmoid(z) - iou) ** 2, weight * sigmoid(z) ** 2),
            confidence, iou, chosen, float(self.lambda_no_obj),
        )  # fmt: skip

        def by_cell(losses: Variable) -> Variable:
            """The sum over the boxes and their columns, so that a mask can leave cells out."""
            return losses.reshape(len(logits), -1, *logits.shape[2:]).sum(1)

        return by_cell(placed) * float(self.lambda_coord) + by_cell(named) + by_cell(sure)
