"""The softmax cross-entropy, over the rows of a dense matrix. An item is a block of rows."""

import math

import numpy as np

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Order

from .jit.compiler import inline
from .jit.integers import ceil_div, clip
from .jit.memory import Ints, Ptr, Struct, address_of, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import at_least, fma, keep_first, lane_max, lane_sum, lanes, load_first, splat, store_first, weighted
from .simd.vmath import exp, log
from .tuning import STREAM_BYTES, SUM_TERMS


@struct
class Plan(Struct):
    rows: int
    classes: int
    block: int  # rows in an item
    schedule: Schedule


def row_plan(x: Array, order: Order, scratch_bytes: int = 0) -> Plan:
    """For an array that is dense in `order`, whose last axis has the classes."""
    classes = x.shape[order[-1]]
    rows, block = x.size // classes, clip(STREAM_BYTES // 4 // (classes * x.itemsize), 1, 128)
    work = rows * (ceil_div(classes * x.itemsize, VECTOR_BYTES) + 2) * 24
    return Plan(rows, classes, block, Schedule(ceil_div(rows, block), scratch_bytes=scratch_bytes, work=work))


@inline
def rows_of(p: Plan, item: Item) -> tuple[int, int]:
    return item.number * p.block, min((item.number + 1) * p.block, p.rows)


@inline
def largest(x: Ptr, count: int) -> float:
    best = splat(x, -math.inf)
    for i in range(0, count, lanes(x)):
        best = at_least(best, keep_first(load_first(x + i, count - i), count - i, -math.inf))
    return lane_max(best)


@inline
def exponentials(x: Ptr, count: int, top: float, dest: Ptr) -> float:
    """The sum of `exp(x - top)`, whose terms go to `dest` unless that is null."""
    total = 0.0
    for start in range(0, count, SUM_TERMS * lanes(x)):
        part = splat(x, 0.0)
        for i in range(start, min(start + SUM_TERMS * lanes(x), count), lanes(x)):
            terms = keep_first(exp(load_first(x + i, count - i) - top), count - i, 0.0)
            if address_of(dest):
                store_first(dest + i, terms, count - i)
            part += terms
        total += lane_sum(part)
    return total


@inline
def _weighted_sum(weights: Ptr, x: Ptr, shift: float, count: int) -> tuple[float, float]:
    """The sums of `weights` and of `weights * (x - shift)`. A zero weight hides an infinite x."""
    mass = total = 0.0
    for start in range(0, count, SUM_TERMS * lanes(x)):
        masses = part = splat(x, 0.0)
        for i in range(start, min(start + SUM_TERMS * lanes(x), count), lanes(x)):
            w = load_first(weights + i, count - i)
            masses += w
            part += weighted(w, load_first(x + i, count - i) - shift)
        mass, total = mass + lane_sum(masses), total + lane_sum(part)
    return mass, total


@Kernel
def cross_entropy(
    item: Item, p: Plan, logits: Ptr, indices: Ints, labels: Ptr, class_weights: Ptr, losses: Ptr, upstream: Ptr,
    dlogits: Ptr, dlabels: Ptr,
) -> None:  # fmt: skip
    """The labels are class `indices` or `labels` like the logits; the other is null. Labels with `class_weights` need
    a row of scratch.

    Sets `losses`, and the gradients times `upstream`, where a zero hides anything. Any of these may be null.
    """
    first, stop = rows_of(p, item)
    n = p.classes
    for row in range(first, stop):
        x, dx, targets = logits + row * n, dlogits + row * n if address_of(dlogits) else dlogits, labels + row * n
        top = largest(x, n)
        norm = exponentials(x, n, top, dx)
        log_norm = lane_max(log(splat(x, norm)))
        if address_of(indices):
            mass = class_weights[indices[row]] + 0.0 if address_of(class_weights) else 1.0
            chosen = mass * float(np.float64(x[indices[row]]) - top) if mass else 0.0
        else:
            if address_of(class_weights):
                for i in range(0, n, lanes(x)):
                    weight = load_first(class_weights + i, n - i)
                    store_first(item.scratch + i, weighted(weight, load_first(targets + i, n - i)), n - i)
                targets = item.scratch
            mass, chosen = _weighted_sum(targets, x, top, n)
        if address_of(losses):
            losses[row] = mass * log_norm - chosen
        factor = upstream[row] + 0.0 if address_of(upstream) else 0.0
        if address_of(dlogits):
            for i in range(0, n, lanes(x)):
                value = load_first(dx + i, n - i) * (factor * mass / norm)
                if address_of(labels):
                    value = fma(load_first(targets + i, n - i), -factor, value)
                store_first(dx + i, value if factor else splat(x, 0.0), n - i)
            if address_of(indices):
                dx[indices[row]] -= factor * mass if factor else 0.0
        if address_of(dlabels):
            for i in range(0, n, lanes(x)):
                weight = load_first(class_weights + i, n - i) if address_of(class_weights) else splat(x, 1.0)
                surprise = log_norm - (load_first(x + i, n - i) - top)
                store_first(dlabels + (row * n + i), weighted(weight * factor, surprise), n - i)
