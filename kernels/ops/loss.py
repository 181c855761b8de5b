"""Losses, and their gradients for predictions, labels and weights. docs/losses.md defines them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.cpu.loss.reduction import (
    AS_GIVEN,
    REDUCTIONS,
    Elementwise,
    Reduction,
    checked_dloss,
    checked_weights,
    shortcut,
)
from hotloop.kernels.formulas.losses import FORMULAS, ElementLoss

from . import row_losses
from .row_losses import Rows, Rowwise

_DEFAULT = "mean_by_nonzero_weight_count"
_ALL, _FIRST = (True, True, True), (True, False, False)
_KINDS: dict[tuple[str, bool], Elementwise | Rowwise] = {
    **{
        (name, logits): Elementwise(name, formula)
        if isinstance(formula, ElementLoss)
        else (row_losses.WholeBatch if name == "fmeasure" else row_losses.FromSums)(name, formula)
        for (name, logits), formula in FORMULAS.items()
    },
    ("mcxent", True): row_losses.SoftmaxCrossEntropy(),
    ("mixture_density", False): row_losses.MixtureDensity(),
}
_OPTIONS = {"huber": "delta", "fmeasure": "beta", "mcxent": "class_weights"}
LOSSES = tuple(dict.fromkeys(name for name, _ in _KINDS))


class LossGradients(NamedTuple):
    dpredictions: Array | None
    dlabels: Array | None
    dweights: Array | None


class Choice(NamedTuple):
    """A loss with its options."""

    kind: Elementwise | Rowwise
    option: float
    class_weights: Tensor | None = None  # still to be checked
    first: str = "predictions"  # the name of the first argument


# Checked: predictions, labels and weights, the unreduced loss's shape, and the matrices of a row-wise loss.
_Operands = tuple[Array, Array, Array | None, Shape, Rows | None]
_USUAL_HUBER = Choice(_KINDS["huber", False], 1.0)


def element_losses() -> list[Elementwise]:
    return [kind for kind in _KINDS.values() if isinstance(kind, Elementwise)]


def _huber(delta: float) -> Choice:
    value = delta if type(delta) is float else checks.scalar("delta", delta)
    if not value > 0:
        raise ValueError(f"delta must be positive, got {delta}")
    return _USUAL_HUBER if value == 1 else Choice(_USUAL_HUBER.kind, value)


def choose(name: str, options: dict[str, Any]) -> Choice:
    checks.choice("name", name, LOSSES)
    known = ["from_logits"] * ((name, True) in _KINDS) + ([_OPTIONS[name]] if name in _OPTIONS else [])
    for key in options:
        if key not in known:
            raise TypeError(f"the loss {name!r} takes {' and '.join(known) or 'no options'}, got {key}")
    if name == "huber":
        return _huber(options.get("delta", 1.0))
    kind = _KINDS[name, checks.flag("from_logits", options.get("from_logits", False))]
    return Choice(kind, checks.number("beta", options.get("beta", 1.0), 0), options.get("class_weights"))


def checked_operands(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str
) -> _Operands:
    a, kind = checks.real(choice.first, predictions), choice.kind
    checks.choice("reduction", reduction, REDUCTIONS)
    if isinstance(kind, Elementwise):
        y, shape, rows = checks.real("labels", labels, a, a.shape), a.shape, None
    else:
        order = kind.order(choice.first, a)
        class_weights = checks.vector("class_weights", choice.class_weights, a, a.shape[1])
        y, shape = kind.labels(labels, a), kind.shape(a)
        rows = Rows(
            kind,
            layout.dense(a, order),
            layout.dense(y, order) if y.ndim == a.ndim else y,
            class_weights,
            choice.option,
            order,
        )
    return a, y, checked_weights(weights, a, shape), shape, rows


def _named(operands: _Operands) -> dict[str, Array | None]:
    a, y, weights, _, rows = operands
    return {"predictions": a, "labels": y, "weights": weights, "class_weights": rows and rows.class_weights}


def _reduction(choice: Choice, operands: _Operands, reduction: str, with_values: bool) -> Reduction:
    a, y, weights, shape, rows = operands
    kind: Any = cuda.losses.Reduction if devices.on_gpu(a) else Reduction
    if rows is None:
        return kind(choice.kind, choice.option, a, y, weights, reduction)
    values = layout.empty(shape, a)
    if with_values:
        rows.kind.launch(rows, values, None, None, None)
    return kind(AS_GIVEN, 0.0, values, values, weights, reduction)


def _forward(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str, out: Tensor | None
) -> Array:
    if weights is out is None and (quick := shortcut(choice[0], False, predictions, labels, reduction)):
        total = np.empty((), predictions.dtype)
        quick[0](predictions, labels, choice[1], quick[1], None, None, total)
        return total
    return _checked_forward(choice, predictions, labels, weights, reduction, out)


@devices.placed
def _checked_forward(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str, out: Tensor | None
) -> Array:
    operands = a, _, _, shape, _ = checked_operands(choice, predictions, labels, weights, reduction)
    if out is not None:
        out = checks.output(out, a, shape if reduction == "none" else (), **_named(operands))
    return _reduction(choice, operands, reduction, True).forward(out)


def _backward(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str, dloss: Tensor | float,
    needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool,
) -> LossGradients:  # fmt: skip
    usual = weights is out is None and type(dloss) is float and type(needs) is tuple and accumulate is False
    usual = usual and checks.FLAGS.issuperset(map(type, needs)) and needs in (_FIRST, _ALL)
    if usual and (quick := shortcut(choice[0], True, predictions, labels, reduction)):
        scale, da, dy, dweights = quick[1] * dloss, layout.empty_like(predictions), None, None
        if needs[1]:
            dy, dweights = layout.empty_like(predictions), np.zeros((), predictions.dtype)
        quick[0](predictions, labels, choice[1], scale, da, dy, None)
        weighs = needs[2] and reduction != "mean_by_weight"  # a single weight cancels from a weighted mean
        if weighs and (values := shortcut(choice[0], False, predictions, labels, reduction)):
            values[0](predictions, labels, choice[1], scale, None, None, dweights)
        return tuple.__new__(LossGradients, (da, dy, dweights))
    return _checked_backward(choice, predictions, labels, weights, reduction, dloss, needs, out, accumulate)


@devices.placed
def _checked_backward(
    choice: Choice, predictions: Tensor, labels: Tensor, weights: Tensor | None, reduction: str, dloss: Tensor | float,
    needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool,
) -> LossGradients:  # fmt: skip
    operands = a, y, weights, shape, rows = checked_operands(choice, predictions, labels, weights, reduction)
    scale, upstream = checked_dloss(dloss, reduction, a, shape)
    weights_shape = () if weights is None else weights.shape
    shapes = {"dpredictions": a.shape, "dlabels": y.shape, "dweights": weights_shape}
    inputs = {} if out is None else _named(operands) | {"dloss": upstream}
    given_a, given_y, given_weights = checks.gradient_outputs(needs, out, accumulate, a, shapes, **inputs)
    if given_y is not None and y.dtype != a.dtype:
        raise ValueError("out[1] (dlabels) must be None, since class numbers have no gradient; got an array")

    reduced = _reduction(choice, operands, reduction, needs[2])
    order = reduced.order if rows is None else rows.order
    da = layout.workplace(given_a, a.shape, a, order, accumulate) if needs[0] else None
    dy = layout.workplace(given_y, y.shape, a, order, accumulate) if needs[1] and y.dtype == a.dtype else None
    dweights = None
    if needs[2]:
        dweights = reduced.weights_gradient(scale, upstream, weights_shape, da if rows is None else None)
        dweights = layout.deliver(dweights, given_weights, accumulate)
    if rows is None:
        reduced.gradients(scale, upstream, da, dy)
    elif da is not None or dy is not None:
        per_row = layout.empty(shape, a)
        reduced.gradients(scale, upstream, per_row, None)
        rows.kind.launch(rows, None, per_row, da, dy)
    if da is not None and (rows or given_a is not None):
        da = layout.deliver(da, given_a, accumulate, layout.order_of(a))
    if dy is not None:
        dy = layout.deliver(dy, given_y, accumulate, layout.order_of(y))
    return LossGradients(da, dy, dweights)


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


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | float | None = None, *, class_weights: Tensor | None = None,
    reduction: str = _DEFAULT, out: Tensor | None = None,
) -> Array:  # fmt: skip
    """`-sum(class_weights * labels * log(softmax(logits)))` over axis 1: the loss "mcxent" from logits (N, C, ...).

    `labels` holds class numbers (N, ...), or probabilities shaped like the logits. `weights` are like (N, ...).
    """
    return _forward(Choice(_KINDS["mcxent", True], 0, class_weights, "logits"), logits, labels, weights, reduction, out)


def softmax_cross_entropy_backward(
    logits: Tensor, labels: Tensor, weights: Tensor | float | None = None, *, class_weights: Tensor | None = None,
    reduction: str = _DEFAULT, dloss: Tensor | float = 1.0, needs: Sequence[bool] = _ALL,
    out: Sequence[Tensor | None] | None = None, accumulate: bool = False,
) -> LossGradients:  # fmt: skip
    """The gradients of `softmax_cross_entropy`, times `dloss`. Class numbers have none."""
    choice = Choice(_KINDS["mcxent", True], 0, class_weights, "logits")
    return _backward(choice, logits, labels, weights, reduction, dloss, needs, out, accumulate)
