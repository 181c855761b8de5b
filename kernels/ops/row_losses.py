"""Losses that have a value for each example: their checks of the labels, and their launches.

Predictions are (N, C, ...), and the values (N, ...). `weighting` weights and reduces them.
"""

import functools
from typing import NamedTuple

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.cpu import softmax
from hotloop.kernels.cpu.loss import mixture
from hotloop.kernels.cpu.loss.rows import Sources, row_kernel
from hotloop.kernels.cpu.runtime.launcher import Kernel
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.losses import RowLoss
from hotloop.kernels.formulas.tracing import Real, Value
from hotloop.kernels.math import weighted

from .softmax import axis_last, row_plan


class Rows(NamedTuple):
    """The checked operands of one call, dense in `order`."""

    kind: "Rowwise"
    predictions: Array
    labels: Array
    class_weights: Array | None
    option: float
    order: layout.Order  # in which the arrays are matrices


def check_class_numbers(name: str, labels: Array, logits_shape: Shape, shown: Shape | None = None) -> None:
    """For labels that are not probabilities. `shown` is the logits' shape as the user knows it, if that differs."""
    classes, rows = logits_shape[1], logits_shape[:1] + logits_shape[2:]
    if labels.dtype.kind not in "iu" or labels.shape != rows:
        raise ValueError(
            f"{name} must be integers of shape {rows} or probabilities of shape {shown or logits_shape}, "
            f"got {labels.dtype} of shape {labels.shape}"
        )
    least, most = (int(labels.min()), int(labels.max())) if labels.size else (0, 0)
    if least < 0 or most >= classes:
        raise ValueError(f"{name} must be in [0, {classes}), got {least if least < 0 else most}")


def _sources(loss: RowLoss) -> Sources:
    def peaks(a: Value, y: Value) -> tuple[Real, ...]:
        return loss.peaks(a, y) or (0,)

    probe = Value("")
    used = len(loss.peaks(probe, probe))
    kept, count = max(used, 1), len(loss.terms(*[probe] * (3 + used)))

    def terms(*args: Value) -> tuple[Real, ...]:
        return loss.terms(*args[: 3 + used])

    def value(*args: Value) -> list[Real]:
        result = loss.value(*args[: count + used], args[-1])
        return [result, *(tracing.derivative(result, total) for total in args[:count])]

    def gradients(*args: Value) -> list[Real]:
        pairs = list(zip(args[-count:], terms(*args), strict=True))
        return [sum(weighted(outer, tracing.derivative(term, x)) for outer, term in pairs) for x in args[:2]]

    inputs = {peaks: 2, terms: 3 + kept, value: count + kept + 1, gradients: 4 + kept + count}
    peak, term, result, gradient = (tracing.trace(formula, n) for formula, n in inputs.items())  # type: ignore[arg-type]
    return Sources(peak, term, result, gradient, kept, count)


class Rowwise:
    """The labels are like the predictions, unless a subclass says otherwise."""

    def order(self, name: str, predictions: Array) -> layout.Order:
        return axis_last(name, predictions, 1)

    def labels(self, labels: Tensor, predictions: Array) -> Array:
        return checks.real("labels", labels, predictions, predictions.shape)

    def shape(self, predictions: Array) -> Shape:
        """Of the unreduced loss."""
        return predictions.shape[:1] + predictions.shape[2:]

    def launch(
        self, rows: Rows, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
    ) -> None:
        """Set the row-major `losses`, and the gradients times `upstream`. These are dense in its order."""
        raise NotImplementedError


class FromSums(Rowwise):
    def __init__(self, name: str, loss: RowLoss) -> None:
        self._name, self._loss = name, loss

    @functools.cached_property
    def kernel(self) -> Kernel:
        return row_kernel(self._name, _sources(self._loss))

    def launch(
        self, rows: Rows, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
    ) -> None:
        _, a, y, class_weights, option, order = rows
        if devices.on_gpu(a):
            return cuda.losses.row_loss(self._loss, rows, losses, upstream, da, dy)
        plan = row_plan(a, order)
        self.kernel.launch(a.dtype, plan.schedule, plan, a, y, class_weights, option, losses, upstream, da, dy)


class WholeBatch(FromSums):
    """One value, from the last of one or two columns of all examples."""

    def order(self, name: str, predictions: Array) -> layout.Order:
        if predictions.shape[1:] not in ((1,), (2,)):
            raise ValueError(f"{name} must have shape (N, 1) or (N, 2), got {predictions.shape}")
        return 1, 0

    def shape(self, predictions: Array) -> Shape:
        return ()

    def launch(
        self, rows: Rows, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
    ) -> None:
        for result in losses, da, dy:
            if result is not None:
                result.fill(0)
        if rows.labels.size:
            column = Rows(self, rows.predictions[:, -1], rows.labels[:, -1], None, rows.option, (0,))
            super().launch(column, losses, upstream, *(None if d is None else d[:, -1] for d in (da, dy)))


class SoftmaxCrossEntropy(Rowwise):
    """The labels may be class numbers."""

    def labels(self, labels: Tensor, predictions: Array) -> Array:
        array = checks.within_reach("labels", labels, predictions)
        if array.shape == predictions.shape:
            return super().labels(array, predictions)
        check_class_numbers("labels", array, predictions.shape)
        return array

    def launch(
        self, rows: Rows, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
    ) -> None:
        _, a, y, class_weights, _, order = rows
        if devices.on_gpu(a):
            return cuda.losses.row_loss(cuda.losses.SOFTMAX_CROSS_ENTROPY, rows, losses, upstream, da, dy)
        labels = (None, y) if y.dtype.kind == "f" else (np.require(y, np.int64, ["C", "A"]), None)
        plan = row_plan(a, order, 0 if class_weights is None else class_weights.nbytes)
        softmax.cross_entropy.launch(a.dtype, plan.schedule, plan, a, *labels, class_weights, losses, upstream, da, dy)


def mixture_parts(name: str, predictions: Shape, labels: Shape) -> int:
    """The number of Gaussians that predictions of this shape have for such labels."""
    if len(labels) != len(predictions) or labels[:1] + labels[2:] != predictions[:1] + predictions[2:]:
        raise ValueError(f"{name} must have shape {predictions} but for axis 1, got {labels}")
    if labels[1] == 0 or predictions[1] % (labels[1] + 2):
        raise ValueError(
            f"{name} must have L columns, where L + 2 divides the {predictions[1]} predictions; got {labels[1]}"
        )
    return predictions[1] // (labels[1] + 2)


class MixtureDensity(Rowwise):
    """The labels have L columns, and the predictions L + 2 for each part."""

    def labels(self, labels: Tensor, predictions: Array) -> Array:
        array = checks.real("labels", labels, predictions)
        mixture_parts("labels", predictions.shape, array.shape)
        return array

    def launch(
        self, rows: Rows, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
    ) -> None:
        _, a, y, _, _, order = rows
        if devices.on_gpu(a):
            return cuda.losses.mixture_density(rows, losses, upstream, da, dy)
        plan = row_plan(a, order, mixture.SCRATCH_ROWS * mixture_parts("labels", a.shape, y.shape) * a.itemsize)
        mixture.mixture_density.launch(a.dtype, plan.schedule, plan, a, y, y.shape[1], losses, upstream, da, dy)
