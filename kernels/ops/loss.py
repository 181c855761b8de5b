"""Losses, and their gradients for predictions, labels and weights. docs/losses.md defines them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import backend_of, computed
from hotloop.kernels.formulas.losses import AS_GIVEN, FORMULAS, ElementLoss

from . import row_losses
from .dispatch import planned
from .row_losses import Rows, Rowwise
from .sums import write_back_sums

REDUCTIONS = ("mean_by_nonzero_weight_count", "mean", "mean_by_weight", "sum", "none")
_DEFAULT, _ALL = REDUCTIONS[0], (True, True, True)
_KINDS: dict[tuple[str, bool], ElementLoss | Rowwise] = {
    **{
        (name, logits): formula
        if isinstance(formula, ElementLoss)
        else (row_losses.WholeBatch if name == "fmeasure" else row_losses.FromSums)(formula)
        for (name, logits), formula in FORMULAS.items()
    },
    ("mcxent", True): row_losses.SoftmaxCrossEntropy(),
    ("mixture_density", False): row_losses.MixtureDensity(),
}
_OPTIONS = {"huber": "delta", "fmeasure": "beta", "mcxent": "class_weights"}
LOSSES = tuple(dict.fromkeys(name for name, _ in _KINDS))
_planned = planned("weights", "dloss", "delta", "beta")


class LossGradients(NamedTuple):
    dpredictions: Array | None
    dlabels: Array | None
    dweights: Array | None


class Choice(NamedTuple):
    """A loss with its options."""

    kind: ElementLoss | Rowwise
    option: float
    class_weights: Tensor | None = None  # still to be checked
    first: str = "predictions"  # the name of the first argument


class _Operands(NamedTuple):
    predictions: Array
    labels: Array
    weights: Array | None
    shape: Shape  # of the unreduced loss
    rows: Rows | None  # the matrices of a row-wise loss

    @property
    def by_name(self) -> dict[str, Array | None]:
        class_weights = None if self.rows is None else self.rows.class_weights
        return dict(zip(self._fields[:3], self[:3], strict=True), class_weights=class_weights)


def checked_delta(delta: float) -> float:
    if not (value := delta if type(delta) is float else checks.scalar("delta", delta)) > 0:
        raise ValueError(f"delta must be positive, got {delta}")
    return value


def _huber(delta: float) -> Choice:
    return Choice(_KINDS["huber", False], computed(checked_delta, delta))


def choose(name: str, options: dict[str, Any]) -> Choice:
    checks.choice("name", name, LOSSES)
    known = ["from_logits"] * ((name, True) in _KINDS) + ([_OPTIONS[name]] if name in _OPTIONS else [])
    for key in options:
        if key not in known:
            raise TypeError(f"the loss {name!r} takes {' and '.join(known) or 'no options'}, got {key}")
    if name == "huber":
        return _huber(options.get("delta", 1.0))
    kind = _KINDS[name, checks.flag("from_logits", options.get("from_logits", False))]
    return Choice(kind, computed(checks.number, "beta", options.get("beta", 1.0), 0), options.get("class_weights"))


def _checked_weights(weights: Tensor | float | None, like: Array, shape: Shape) -> Array | None:
    """Check the weights against the `shape` of the unreduced loss."""
    if weights is None:
        return None
    if issubclass(checks.kind_of(weights), int | float | np.number):
        return devices.converted(computed(checks.scalar, "weights", weights), like)
    array = checks.real("weights", weights, like)
    fits = array.ndim == len(shape) and all(w in (1, n) for w, n in zip(array.shape, shape, strict=True))
    if not fits and array.size != 1:
        per_example = f", such as {shape[:1] + (1,) * (len(shape) - 1)} for one per example" * (len(shape) > 1)
        raise ValueError(
            f"weights must be a scalar, or have shape {shape} with any axes set to 1{per_example}; got {array.shape}"
        )
    return array


def _checked_dloss(dloss: Tensor | float, reduction: str, like: Array, shape: Shape) -> tuple[float, Array | None]:
    """The incoming gradient, as a number times an optional array."""
    if checks.kind_of(dloss) is float:
        return dloss, None
    if reduction == "none" and getattr(dloss, "ndim", 0) > 0:
        return 1.0, checks.real("dloss", dloss, like, shape)
    if devices.on_gpu(dloss):  # it stays on the GPU, so that nothing waits
        return 1.0, checks.real("dloss", dloss, like, ())
    return computed(checks.scalar, "dloss", dloss), None


def checked_operands(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str
) -> _Operands:
    a, kind = checks.real(choice.first, predictions, halves=True), choice.kind
    checks.choice("reduction", reduction, REDUCTIONS)
    if isinstance(kind, ElementLoss):
        y, shape, rows = checks.real("labels", labels, a, a.shape), a.shape, None
    else:
        order = kind.order(choice.first, a)
        class_weights = checks.vector("class_weights", choice.class_weights, a, a.shape[1])
        y, shape = kind.labels(labels, a), kind.shape(a)
        rows = Rows(a, y, class_weights, choice.option, order)
    return _Operands(a, y, _checked_weights(weights, a, shape), shape, rows)


def _dense(rows: Rows) -> Rows:
    a, y, class_weights, _, order = rows
    a, y = layout.dense(a, order), layout.dense(y, order) if y.ndim == a.ndim else y
    return rows._replace(predictions=a, labels=y, class_weights=layout.wide_copy(class_weights))


def _reduction(choice: Choice, operands: _Operands, reduction: str, with_values: bool) -> tuple[Any, Rows | None]:
    """The back end's `Reduction`, and the dense matrices of a row-wise loss.

    All that such a loss has for each row is float32 if the predictions have 16 bits.
    """
    (a, y, weights, shape, rows), kind = operands, choice.kind
    if rows is None or isinstance(kind, ElementLoss):
        return backend_of(a).loss.Reduction(kind, choice.option, a, y, weights, reduction), None
    rows, values = _dense(rows), layout.empty(shape, layout.widened(a))
    if with_values:
        kind.plan(rows, values, None, None, None)
    return backend_of(a).loss.Reduction(AS_GIVEN, 0.0, values, values, layout.wide_copy(weights), reduction), rows


def _forward(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str, out: Tensor | None
) -> Array:
    operands = checked_operands(choice, predictions, labels, weights, reduction)
    out = checks.output(out, operands.predictions, operands.shape if reduction == "none" else (), **operands.by_name)
    reduced, rows = _reduction(choice, operands, reduction, True)
    if rows is not None and operands.predictions.dtype in dtypes.HALVES:
        return write_back_sums(reduced.forward(None), out, operands.predictions)
    return reduced.forward(out)


def _backward(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str, dloss: Tensor | float,
    needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool,
) -> LossGradients:  # fmt: skip
    operands = a, y, weights, shape, _ = checked_operands(choice, predictions, labels, weights, reduction)
    scale, upstream = _checked_dloss(dloss, reduction, a, shape)
    weights_shape = () if weights is None else weights.shape
    shapes = {"dpredictions": a.shape, "dlabels": y.shape, "dweights": weights_shape}
    inputs = operands.by_name | {"dloss": upstream}
    given_a, given_y, given_weights = checks.gradient_outputs(needs, out, accumulate, a, shapes, **inputs)
    if given_y is not None and y.dtype != a.dtype:
        raise ValueError("out[1] (dlabels) must be None, since class numbers have no gradient; got an array")

    reduced, rows = _reduction(choice, operands, reduction, needs[2])
    order = reduced.order if rows is None else rows.order
    upstream = upstream if rows is None else layout.wide_copy(upstream)
    da = layout.output_buffer(given_a, a.shape, a, order, accumulate) if needs[0] else None
    dy = layout.output_buffer(given_y, y.shape, a, order, accumulate) if needs[1] and y.dtype == a.dtype else None
    dweights = None
    if needs[2]:
        dweights = write_back_sums(
            reduced.weights_gradient(scale, upstream, weights_shape), given_weights, a, accumulate
        )
    if rows is None or isinstance(choice.kind, ElementLoss):
        reduced.gradients(scale, upstream, da, dy)
    elif da is not None or dy is not None:
        per_row = layout.empty(shape, layout.widened(a))
        reduced.gradients(scale, upstream, per_row, None)
        choice.kind.plan(rows, None, per_row, da, dy)
    if da is not None:
        da = layout.write_back(da, given_a, accumulate, layout.order_of(a))
    if dy is not None:
        dy = layout.write_back(dy, given_y, accumulate, layout.order_of(y))
    return LossGradients(da, dy, dweights)


@_planned
def loss(
    name: str,
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor | float | None = None,
    *,
    reduction: str = _DEFAULT,
    out: Tensor | None = None,
    **options: Any,
) -> Array:
    """One of `LOSSES`, weighted and reduced as `huber_loss` is.

    The options are `from_logits` ("xent", "mcxent", "kl_divergence", "poisson"), `delta` ("huber"), `beta`
    ("fmeasure") and `class_weights` ("mcxent").
    """
    return _forward(choose(name, options), predictions, labels, weights, reduction, out)


@_planned
def loss_backward(
    name: str,
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor | float | None = None,
    *,
    reduction: str = _DEFAULT,
    dloss: Tensor | float = 1.0,
    needs: Sequence[bool] = _ALL,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
    **options: Any,
) -> LossGradients:
    """The gradients of `loss`, times `dloss`: a number, or an array like the loss."""
    return _backward(choose(name, options), predictions, labels, weights, reduction, dloss, needs, out, accumulate)


@_planned
def huber_loss(
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor | float | None = None,
    *,
    delta: float = 1.0,
    reduction: str = _DEFAULT,
    out: Tensor | None = None,
) -> Array:
    """For each error d, `d**2 / 2` up to `abs(d) = delta` and `delta * (abs(d) - delta / 2)` beyond, times its weight.

    `weights` is a scalar, or has the labels' shape with any axes set to 1. A zero weight hides a NaN.

    With `reduction="none"` the result is like the labels. Otherwise it is a 0-d array: the "sum", or that divided by
    the number of elements ("mean"), by the sum of their weights ("mean_by_weight"), or by the number of those whose
    weight is not 0 ("mean_by_nonzero_weight_count"). A divisor of 0 gives 0.
    """
    return _forward(_huber(delta), predictions, labels, weights, reduction, out)


@_planned
def huber_loss_backward(
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor | float | None = None,
    *,
    delta: float = 1.0,
    reduction: str = _DEFAULT,
    dloss: Tensor | float = 1.0,
    needs: Sequence[bool] = _ALL,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> LossGradients:
    """The gradients of `huber_loss`, times `dloss`: a number, or an array like the loss.

    `dweights` has the weights' shape; absent weights count as the scalar 1. The number of non-zero weights is taken as
    a constant.
    """
    return _backward(_huber(delta), predictions, labels, weights, reduction, dloss, needs, out, accumulate)


@_planned
def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | float | None = None, *, class_weights: Tensor | None = None,
    reduction: str = _DEFAULT, out: Tensor | None = None,
) -> Array:  # fmt: skip
    """`-sum(class_weights * labels * log(softmax(logits)))` over axis 1: the loss "mcxent" from logits (N, C, ...).

    `labels` holds class numbers (N, ...), or probabilities shaped like the logits. `weights` are like (N, ...).
    """
    return _forward(Choice(_KINDS["mcxent", True], 0, class_weights, "logits"), logits, labels, weights, reduction, out)


@_planned
def softmax_cross_entropy_backward(
    logits: Tensor, labels: Tensor, weights: Tensor | float | None = None, *, class_weights: Tensor | None = None,
    reduction: str = _DEFAULT, dloss: Tensor | float = 1.0, needs: Sequence[bool] = _ALL,
    out: Sequence[Tensor | None] | None = None, accumulate: bool = False,
) -> LossGradients:  # fmt: skip
    """The gradients of `softmax_cross_entropy`, times `dloss`. Class numbers have none."""
    choice = Choice(_KINDS["mcxent", True], 0, class_weights, "logits")
    return _backward(choice, logits, labels, weights, reduction, dloss, needs, out, accumulate)
