"""One step: from a batch, or its summed gradients, to new parameters. docs/settings.md gives the settings' order."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import clip, sign, where
from hotloop.kernels.ops import copying, mapping, sums
from hotloop.layers import GraphVertex, Trainable
from hotloop.layers.base.settings import coefficient
from hotloop.layers.core.batches import Batch, Given
from hotloop.layers.core.trainable import Slot
from hotloop.layers.networks.frames import KnownColumns
from hotloop.layers.networks.network import Network, check_network
from hotloop.optim import Optimizer

from . import interrupts

_NORM_FOR_ZERO = 1e-5  # what renormalisation divides by where a norm is 0


def check_optimizer(net: Trainable | GraphVertex, opt: Optimizer | None) -> Optimizer:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt must be an optim.Optimizer, got {type(opt).__name__}")
    if set(net.parameters()).isdisjoint(opt.parameters()):
        raise ValueError("opt must have been made from net.parameters(), but it holds none of them")
    opt.check_options()
    return opt


def contiguous_spans(slots: Sequence[Slot]) -> list[slice]:
    """The slices of the network's vectors that these slots take, with neighbours joined into one."""
    spans: list[list[int]] = []
    for slot in slots:
        if spans and spans[-1][1] == slot.span.start:
            spans[-1][1] = slot.span.stop
        else:
            spans.append([slot.span.start, slot.span.stop])
    return [slice(*span) for span in spans]


def _scale(vector: Array, factor: float | Array) -> None:
    if not isinstance(factor, float | int):
        mapping.evaluate(operator.mul, vector, factor, out=vector)
    elif factor != 1:
        copying.combine(vector, factor, None, 0, out=vector)


def _renormalising(norm: Real, _: Real) -> Real:
    return 1 / where(norm == 0, _NORM_FOR_ZERO, norm)


def _clipping(norm: Real, limit: Real) -> Real:
    return where(norm > limit, limit, 1) / where(norm > limit, norm, 1)


def _normalise(vectors: dict[Slot, Array]) -> None:
    """Apply each slot's `gradient_normalization` to its gradient, in place."""
    groups: dict[Any, list[Array]] = {}
    for slot, vector in vectors.items():
        mode, limit = slot.settings.get("gradient_normalization", "none"), slot.settings.get("gradient_threshold", 1.0)
        if mode == "clip_element_wise_absolute_value":
            mapping.evaluate(lambda g, limit: clip(g, -limit, limit), vector, limit, out=vector)
        elif mode != "none":
            groups.setdefault((mode, limit, slot.node if mode.endswith("layer") else slot), []).append(vector)
    for (mode, limit, _), group in groups.items():
        norm, formula = sums.norm(group), _renormalising if mode.startswith("renormalize") else _clipping
        factor = mapping.evaluate(formula, norm, limit) if devices.on_gpu(norm) else float(formula(norm.item(), limit))
        for vector in group:
            _scale(vector, factor)


def _scale_gradients(slots: list[Slot], share: float) -> None:
    for span in contiguous_spans(slots):
        _scale(slots[0].vectors[1][span], share)


def _regularise(slot: Slot, lr: float, l1: float, l2: float, decay: float) -> None:
    g, w = slot.flat_grad, slot.flat_data
    if l1:
        mapping.evaluate(lambda g, w, l1, l2: g + l1 * sign(w) + l2 * w, g, w, l1, l2, out=g)
    elif l2:
        copying.combine(g, 1, w, l2, out=g)
    slot.exposed |= bool(l1 or l2)
    _scale(w, 1 - decay * (lr if slot.settings.get("weight_decay_by_lr", True) else 1))


def _step_with_settings(learning: list[Slot], special: dict[Any, Slot], opt: Optimizer, share: float) -> None:
    """A step in which the `special` slots, which are given by their parameters, have settings or sparse gradients."""
    factors, sparse = dict[Slot, list[float]](), dict[Any, kernels.RowSparse]()
    for group in opt.param_groups:
        options = opt._options(group)
        for slot in filter(None, map(special.get, group["params"])):
            l1, l2, decay = [coefficient(slot, n, (opt.iteration, opt.epoch)) for n in ("l1", "l2", "weight_decay")]
            factors[slot] = [options.get("lr", 1), l1, l2, decay]
            if slot.rows is not None and not (l1 or l2) and opt._method(options)._takes_sparse(options):
                written = np.flatnonzero(devices.to_host(slot.grad.any(axis=1))) if slot.exposed else slot.rows[:0]
                rows = np.union1d(slot.rows, written)
                sparse[slot] = kernels.RowSparse(rows, kernels.embedding(slot.grad, rows), slot.spec.shape)
    _scale_gradients([slot for slot in learning if slot not in sparse], share)
    for gradient in sparse.values():
        _scale(gradient.values.ravel(), share)
    _normalise({slot: sparse[slot].values.ravel() if slot in sparse else slot.flat_grad for slot in factors})
    for slot, numbers in factors.items():
        _regularise(slot, *numbers)
    try:
        for table, gradient in sparse.items():
            table.grad[gradient.indices], table.parameter.grad = gradient.values, gradient
        opt.step()
    finally:
        for table in sparse:
            table.parameter.grad = table.grad
        for slot in factors:
            for constraint in slot.settings.get("constraints", ()):
                constraint.apply(slot.data, slot.spec)


def _slots_with_gradients(net: Trainable, opt: Optimizer) -> list[Slot]:
    """The slots that the optimiser will update. A gradient that the user has replaced is copied into the vector."""
    held, slots, rebound = set(opt.parameters()), [], []
    for key, slot in net._slots.items():
        if (param := slot.parameter) in held and param is not None and (grad := param.grad) is not None:
            slots.append(slot)
            if grad is not slot.grad:
                dense = grad.to_dense() if isinstance(grad, kernels.RowSparse) else grad
                rebound.append((slot, param, checks.real(f"the grad of {key}", dense, slot.grad, slot.grad.shape)))
    for slot, param, grad in rebound:
        slot.grad[...], slot.exposed, param.grad = grad, True, slot.grad
    return slots


def apply_gradients(net: Trainable, opt: Optimizer, batch_size: int) -> None:
    """Turn the summed gradients of a batch into one update.

    Divides them in place by `batch_size` where `updater_divide_by_minibatch` says so, normalises and regularises them,
    steps the optimiser, applies the constraints, and moves the statistics.
    """
    if not isinstance(net, Trainable):
        raise TypeError(f"net must be a network or one of its layers, got {type(net).__name__}")
    batch_size = checks.integer("batch_size", batch_size, 1)
    update(net, check_optimizer(net, opt), batch_size)


def update(net: Trainable, opt: Optimizer, batch_size: int) -> None:
    """`apply_gradients` for arguments that have been checked."""
    learning, share = _slots_with_gradients(net, opt), 1 / batch_size
    factor = share if getattr(net, "mini_batch", True) else 1
    if special := {slot.parameter: slot for slot in learning if slot.settings or slot.rows is not None}:
        _step_with_settings(learning, special, opt, factor)
    else:
        _scale_gradients(learning, factor)
        opt.step()
    if statistics := [slot for slot in net._slots.values() if slot.parameter is None and not slot.frozen]:
        for slot in statistics:
            _scale(slot.flat_grad, share if slot.spec.summed else 1)
        for span in contiguous_spans(statistics):
            params, gradients = (vector[span] for vector in statistics[0].vectors)
            copying.combine(params, 1, gradients, -1, out=params)
            gradients.fill(0)  # spent: only a new backward pass moves them again
    vars(net)["_clock"] = opt.iteration, opt.epoch


def passes(net: Network, batch: Batch) -> list[tuple[Batch, dict[str, Any]]]:
    """The data and the options of each pass that a batch needs: one, or with truncated BPTT one for each chunk."""
    if net.tbptt_length is None:
        return [(batch, {})]
    carried: dict[str, Any] = {"states": {}, "back": net.tbptt_back_length}
    return [(chunk, carried) for chunk in net._chunks(batch)]


def train_on_batch(
    net: Network, opt: Optimizer, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None,
    sample_weight: Any = None,
) -> float:  # fmt: skip
    """Compute the gradients of a batch and apply them. Returns its score before the update.

    With truncated BPTT that is the sum of the chunks' losses, and the last one's penalties.
    """
    check_optimizer(check_network(net), opt)
    new_columns: KnownColumns = {}
    batch, loss, penalty = net._batch(Given(x, y, mask, label_mask, sample_weight), new_columns), 0.0, 0.0
    with interrupts.InterruptGuard() as guard:
        guard.stage = interrupts.IN_PASS
        for chunk, carried in passes(net, batch):
            net._clock = opt.iteration, opt.epoch
            scores = net._evaluate(chunk, True, **carried)
            guard.stage = interrupts.IN_UPDATE
            update(net, opt, batch.rows)
            net._remember_columns(new_columns)
            loss, penalty = loss + scores.loss, scores.penalty
    return loss + penalty
