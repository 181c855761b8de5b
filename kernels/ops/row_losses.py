"""The kinds of loss that have a value for each example: what they ask of their labels, and what computes them.

Predictions are (N, C, ...), and the values (N, ...).
"""

from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import backend_of, converted
from hotloop.kernels.formulas import losses as formulas
from hotloop.kernels.formulas.rows import matrix, per_column, per_row, traced

from .softmax import axis_last


class Rows(NamedTuple):
    """The checked operands of a loss that has a value for each row. They are dense in `order`."""

    predictions: Array
    labels: Array  # like the predictions, or row-major int64 class numbers
    class_weights: Array | None
    option: float  # which may be a run-time number
    order: layout.Order  # the memory order in which the arrays are matrices

    def matrices(self, *arrays: Array | None) -> list[Any]:
        return [None if array is None else matrix(array, self.order) for array in arrays]

    def inputs(self, upstream: Array | None) -> list[Any]:
        """A row formula's predictions, labels, class weights and incoming gradient."""
        a, y = self.predictions, self.labels
        labels = matrix(y, self.order) if y.dtype == a.dtype else per_row(y, None)
        return [matrix(a, self.order), labels, per_column(self.class_weights, 1.0), per_row(upstream, 1.0)]


def within_classes(labels: Array, name: str, classes: int) -> Array:
    numbers = labels.astype(checks.WORD, "C", copy=not getattr(labels.flags, "aligned", True))
    if type(numbers) is np.ndarray and numbers.size:  # the quickest test, to which a negative number is a large one
        unsigned = numbers.view(np.uint64)
        if unsigned.item(unsigned.argmax()) < classes:
            return numbers
    least, most = (int(labels.min()), int(labels.max())) if labels.size else (0, 0)
    if least < 0 or most >= classes:
        raise ValueError(f"{name} must be in [0, {classes}), got {least if least < 0 else most}")
    return numbers


def check_class_numbers(name: str, labels: Array, logits_shape: Shape, shown: Shape | None = None) -> Array:
    """Labels that are not probabilities, as row-major int64. `shown` is the logits' shape as the user knows it."""
    classes, rows = logits_shape[1], logits_shape[:1] + logits_shape[2:]
    if labels.dtype.kind not in "iu" or labels.shape != rows:
        raise ValueError(
            f"{name} must be integers of shape {rows} or probabilities of shape {shown or logits_shape}, "
            f"got {dtypes.described(labels.dtype)} of shape {labels.shape}"
        )
    return converted(within_classes, labels, np.int64, name, classes, device=devices.number(labels))


class Rowwise:
    """The labels are like the predictions, unless a subclass says otherwise."""

    def order(self, name: str, predictions: Array) -> layout.Order:
        return axis_last(name, predictions, 1)

    def labels(self, labels: Tensor, predictions: Array) -> Array:
        return checks.real("labels", labels, predictions, predictions.shape)

    def shape(self, predictions: Array) -> Shape:
        """The shape of the unreduced loss."""
        return predictions.shape[:1] + predictions.shape[2:]

    def plan(self, rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
        """Set the row-major `losses`; or the gradients for the predictions and the labels, times `upstream`.

        `losses` and `upstream` are float32 if the predictions have 16 bits.
        """
        raise NotImplementedError


class FromSums(Rowwise):
    def __init__(self, loss: formulas.RowLoss) -> None:
        self._loss = loss

    def plan(self, rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
        inputs, results = [*rows.inputs(upstream), rows.option], [*rows.matrices(*gradients), per_row(losses, None)]
        backend_of(rows.predictions).rows.run(traced(formulas.row_loss, self._loss), inputs, results)


class WholeBatch(FromSums):
    """One value, from the last of one or two columns of all examples."""

    def order(self, name: str, predictions: Array) -> layout.Order:
        if predictions.shape[1:] not in ((1,), (2,)):
            raise ValueError(f"{name} must have shape (N, 1) or (N, 2), got {predictions.shape}")
        return 1, 0

    def shape(self, predictions: Array) -> Shape:
        return ()

    def plan(self, rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
        for result in losses, *gradients:
            if result is not None:
                result.fill(0)
        if rows.labels.size:
            column = Rows(rows.predictions[:, -1], rows.labels[:, -1], None, rows.option, (0,))
            super().plan(column, losses, upstream, *(None if d is None else d[:, -1] for d in gradients))


class SoftmaxCrossEntropy(Rowwise):
    """The labels may be class numbers."""

    def labels(self, labels: Tensor, predictions: Array) -> Array:
        array = checks.within_reach("labels", labels, predictions)
        if array.shape == predictions.shape:
            return super().labels(array, predictions)
        return check_class_numbers("labels", array, predictions.shape)

    def plan(self, rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
        formula = formulas.cross_entropy if dtypes.is_real(rows.labels.dtype) else formulas.class_cross_entropy
        program = traced(formula, losses is None)
        results = rows.matrices(*gradients[: program.element_results]) or [per_row(losses, None)]
        backend_of(rows.predictions).rows.run(program, rows.inputs(upstream), results)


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
    """The labels have L columns, and the predictions M logits, M log standard deviations, and M means of L."""

    def labels(self, labels: Tensor, predictions: Array) -> Array:
        array = checks.real("labels", labels, predictions)
        mixture_parts("labels", predictions.shape, array.shape)
        return array

    def plan(self, rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
        a, y, da, dy = rows.matrices(rows.predictions, rows.labels, *gradients)
        if a.size:
            backend_of(a).mixture.mixture_density(a, y, losses, upstream, da, dy)
