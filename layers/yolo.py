"""The output layer of YOLOv2 (Redmon and Farhadi, arXiv:1612.08242)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import maximum, minimum, relu, sigmoid, where

from . import tape
from .autodiff.variable import Variable, constant
from .core import shapes
from .core.batches import option_array
from .core.shapes import Dims
from .objective import LOSSES, Objective, check_real
from .samediff import Params
from .tape_output import TapeOutputLayer


def _overlap(centre: Real, size: Real, low: Real, high: Real) -> Real:
    return relu(minimum(centre + size / 2, high) - maximum(centre - size / 2, low))


@dataclasses.dataclass(eq=False)
class Yolo2OutputLayer(TapeOutputLayer):
    """For B `priors`, each a (width, height) in grid cells, it takes images of B * (5 + K) channels.

    Each box has x, y, width, height, confidence and K classes. It gives the centre within its cell, the size in cells,
    and the probabilities. Labels are (N, 4 + K, H, W): x1, y1, x2, y2 in cells and a one-hot class, in the cell that
    holds the object's centre; other cells have no class.
    """

    priors: Sequence[Sequence[float]]
    _: KW_ONLY
    lambda_coord: float = 5.0
    lambda_no_obj: float = 0.5
    position_loss: str = "l2"
    class_loss: str = "l2"

    def __post_init__(self) -> None:
        super().__post_init__()
        priors = option_array("priors", self.priors)
        if priors.shape[1:] != (2,) or not priors.size or not (priors > 0).all():
            raise ValueError(f"priors must be positive pairs of a width and a height, got {self.priors!r}")
        checks.number("lambda_coord", self.lambda_coord, 0)
        checks.number("lambda_no_obj", self.lambda_no_obj, 0)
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
