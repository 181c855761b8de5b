"""Softmax, and the cross-entropy of a softmax computed from its logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import checks, layout
from .activations import InputGradient
from .checks import Array, Shape, Tensor
from .cpu import softmax as cpu

REDUCTIONS = ("mean", "sum", "none")


class CrossEntropyGradients(NamedTuple):
    dlogits: Array | None


def _axis_last(name: str, x: Array, axis: int) -> layout.Order:
    """The order in which `x` is a matrix with a row for each distribution."""
    if x.ndim == 0 or checks.integer("axis", axis, -x.ndim) >= x.ndim:
        raise ValueError(f"{name} must have an axis {axis}, got shape {x.shape}")
    if x.shape[axis] == 0:
        raise ValueError(f"{name} must have at least one class on axis {axis}, got shape {x.shape}")
    axis %= x.ndim
    return (*range(axis), *range(axis + 1, x.ndim), axis)


def _plan(x: Array, order: layout.Order, total: bool = False) -> cpu.Plan:
    classes = x.shape[order[-1]]
    return cpu.plan(x.itemsize, x.size // classes, classes, total)


def softmax(x: Tensor, *, axis: int = -1, out: Tensor | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    x = checks.real("x", x)
    order = _axis_last("x", x, axis)
    out = checks.output(out, x.dtype, x.shape, x=x)
    y, plan = layout.workplace(out, x.shape, x.dtype, order), _plan(x, order)
    cpu.softmax.launch(x.dtype, plan.schedule, plan, layout.dense(x, order), y)
    return layout.deliver(y, out, order=layout.order_of(x))


def softmax_backward(
    dy: Tensor,
    y: Tensor,
    *,
    axis: int = -1,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `softmax`, from its result `y`."""
    y = checks.real("y", y)
    order = _axis_last("y", y, axis)
    dy = checks.real("dy", dy, y.dtype, y.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, y.dtype, {"dx": y.shape}, dy=dy, y=y)
    if not needs[0]:
        return InputGradient(None)
    dx, plan = layout.workplace(given, y.shape, y.dtype, order, accumulate), _plan(y, order)
    cpu.softmax_backward.launch(y.dtype, plan.schedule, plan, layout.dense(dy, order), layout.dense(y, order), dx)
    return InputGradient(layout.deliver(dx, given, accumulate, layout.order_of(y)))


class _Problem(NamedTuple):
    logits: Array
    labels: Array
    order: layout.Order
    rows: Shape  # the shape of the unreduced loss
    scale: float  # of the reduction

    def launch(
        self, losses: Array | None, total: Array | None, scale: float, upstream: Array | None, dlogits: Array | None
    ) -> None:
        if self.labels.dtype.kind == "f":
            labels: tuple[Array | None, Array | None] = None, layout.dense(self.labels, self.order)
        else:
            labels = np.require(self.labels, np.int64, ["C", "A"]), None
        plan, logits = _plan(self.logits, self.order, total is not None), layout.dense(self.logits, self.order)
        outputs = losses, total, scale, upstream, dlogits
        cpu.cross_entropy.launch(logits.dtype, plan.schedule, plan, logits, *labels, *outputs)


def check_class_numbers(name: str, labels: Array, logits_shape: Shape) -> None:
    """For labels that are not probabilities."""
    classes, rows = logits_shape[1], logits_shape[:1] + logits_shape[2:]
    if labels.dtype.kind not in "iu" or labels.shape != rows:
        raise ValueError(
            f"{name} must be integers of shape {rows} or probabilities of shape {logits_shape}, "
            f"got {labels.dtype} of shape {labels.shape}"
        )
    if labels.size and not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(f"{name} must be in [0, {classes}), got {labels.min() if labels.min() < 0 else labels.max()}")


def _problem(logits: Tensor, labels: Tensor, reduction: str) -> _Problem:
    logits = checks.real("logits", logits)
    order = _axis_last("logits", logits, 1)
    rows = logits.shape[:1] + logits.shape[2:]
    scale = 1 / max(math.prod(rows), 1) if checks.choice("reduction", reduction, REDUCTIONS) == "mean" else 1.0
    labels = checks.view("labels", labels)
    if labels.shape == logits.shape:
        labels = checks.real("labels", labels, logits.dtype)
    else:
        check_class_numbers("labels", labels, logits.shape)
    return _Problem(logits, labels, order, rows, scale)


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, *, reduction: str = "mean", out: Tensor | None = None
) -> Array:
    """`-sum(labels * log(softmax(logits)))` over axis 1 of logits (N, C, ...).

    `labels` holds class numbers (N, ...), or probabilities shaped like the logits. `reduction` is "mean" or "sum",
    which give a 0-d array (0 for an empty batch), or "none".
    """
    problem = _problem(logits, labels, reduction)
    dtype, shape = problem.logits.dtype, problem.rows if reduction == "none" else ()
    out = checks.output(out, dtype, shape, logits=problem.logits, labels=problem.labels)
    loss = layout.workplace(out, shape, dtype, layout.row_major(len(shape)))
    losses, total = (loss, None) if reduction == "none" else (None, loss)
    problem.launch(losses, total, problem.scale, None, None)
    return layout.deliver(loss, out)


def softmax_cross_entropy_backward(
    logits: Tensor,
    labels: Tensor,
    *,
    reduction: str = "mean",
    dloss: float | Tensor = 1.0,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> CrossEntropyGradients:
    """The gradient of `softmax_cross_entropy` for the logits, times `dloss`: a number, or an array like the loss."""
    problem = _problem(logits, labels, reduction)
    x, scale, upstream = problem.logits, problem.scale, None
    if isinstance(dloss, int | float | np.integer | np.floating):
        scale *= float(dloss)
    elif reduction == "none":
        upstream = np.ascontiguousarray(checks.real("dloss", dloss, x.dtype, problem.rows))
    else:
        scale *= float(checks.real("dloss", dloss, x.dtype, ()))
    inputs = {"logits": x, "labels": problem.labels, "dloss": upstream}
    (given,) = checks.gradient_outputs(needs, out, accumulate, x.dtype, {"dlogits": x.shape}, **inputs)
    if not needs[0]:
        return CrossEntropyGradients(None)
    dlogits = layout.workplace(given, x.shape, x.dtype, problem.order, accumulate)
    problem.launch(None, None, scale, upstream, dlogits)
    return CrossEntropyGradients(layout.deliver(dlogits, given, accumulate, layout.order_of(x)))
