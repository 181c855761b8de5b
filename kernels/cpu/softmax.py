"""Softmax and its cross-entropy, over the rows of a dense matrix. An item is a block of rows."""

import functools
import math

import numpy as np

from .compiler import inline
from .integers import ceil_div, clip
from .launcher import Item, Kernel, Schedule
from .memory import Ints, Ptr, Struct, address_of, as_doubles, struct
from .target import VECTOR_BYTES
from .tuning import STREAM_BYTES
from .vector import at_least, fma, keep_first, lane_max, lane_sum, lanes, load_first, splat, store_first, where
from .vmath import exp, log

_RUN = 512  # elements summed in the arrays' own precision; the sums of runs are added in float64


@struct
class Plan(Struct):
    rows: int
    classes: int
    block: int  # rows in an item
    schedule: Schedule


@functools.lru_cache(maxsize=1024)
def plan(size: int, rows: int, classes: int, total: bool = False) -> Plan:
    """`total` adds a phase in which one item sums what the blocks left in shared memory."""
    block = clip(STREAM_BYTES // 4 // (classes * size), 1, 128)
    items, work = ceil_div(rows, block), rows * (ceil_div(classes * size, VECTOR_BYTES) + 2) * 24
    return Plan(rows, classes, block, Schedule(items, int(total), shared_bytes=8 * items, work=work))


@inline
def _rows(p: Plan, item: Item) -> tuple[int, int]:
    return item.number * p.block, min((item.number + 1) * p.block, p.rows)


@inline
def _largest(x: Ptr, count: int) -> float:
    best = splat(x, -math.inf)
    for i in range(0, count, lanes(x)):
        best = at_least(best, keep_first(load_first(x + i, count - i), count - i, -math.inf))
    return lane_max(best)


@inline
def _exponentials(x: Ptr, count: int, top: float, dest: Ptr) -> float:
    """The sum of `exp(x - top)`, whose terms go to `dest` unless that is null."""
    total = 0.0
    for start in range(0, count, _RUN):
        part = splat(x, 0.0)
        for i in range(start, min(start + _RUN, count), lanes(x)):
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
    for start in range(0, count, _RUN):
        masses = part = splat(x, 0.0)
        for i in range(start, min(start + _RUN, count), lanes(x)):
            w = load_first(weights + i, count - i)
            masses += w
            part = fma(w, where(w == 0.0, 0.0, load_first(x + i, count - i) - shift), part)
        mass, total = mass + lane_sum(masses), total + lane_sum(part)
    return mass, total


@Kernel
def softmax(item: Item, p: Plan, x: Ptr, y: Ptr) -> None:
    first, stop = _rows(p, item)
    n = p.classes
    for row in range(first, stop):
        source, dest = x + row * n, y + row * n
        scale = 1.0 / _exponentials(source, n, _largest(source, n), dest)
        for i in range(0, n, lanes(x)):
            store_first(dest + i, load_first(dest + i, n - i) * scale, n - i)


@Kernel
def softmax_backward(item: Item, p: Plan, dy: Ptr, y: Ptr, dx: Ptr) -> None:
    first, stop = _rows(p, item)
    n = p.classes
    for at in range(first * n, stop * n, n):
        mean = _weighted_sum(y + at, dy + at, 0.0, n)[1]
        for i in range(0, n, lanes(y)):
            store_first(
                dx + (at + i), load_first(y + (at + i), n - i) * (load_first(dy + (at + i), n - i) - mean), n - i
            )


@Kernel
def cross_entropy(
    item: Item, p: Plan, logits: Ptr, indices: Ints, targets: Ptr, losses: Ptr, total: Ptr, scale: float, upstream: Ptr,
    dlogits: Ptr,
) -> None:  # fmt: skip
    """The labels are class `indices` or `targets` like the logits; the other is null. Any output may be null.

    `total[0]` gets the sum of the losses, and `dlogits` their gradients times `upstream`, which is null or has a value
    for each row; both are multiplied by `scale`.
    """
    sums, n = as_doubles(item.shared), p.classes
    added = 0.0
    if item.phase == 1:
        for block in range(p.schedule.first):
            added += sums[block]
        total[0] = added * scale
        return
    first, stop = _rows(p, item)
    for row in range(first, stop):
        x, dx = logits + row * n, dlogits + row * n if address_of(dlogits) else dlogits
        top = _largest(x, n)
        norm = _exponentials(x, n, top, dx)
        if address_of(indices):
            mass, chosen = 1.0, float(np.float64(x[indices[row]]) - top)
        else:
            mass, chosen = _weighted_sum(targets + row * n, x, top, n)
        loss = mass * lane_max(log(splat(x, norm))) - chosen
        added += loss
        if address_of(losses):
            losses[row] = loss
        if address_of(dlogits):
            factor = scale * upstream[row] if address_of(upstream) else scale
            for i in range(0, n, lanes(x)):
                value = load_first(dx + i, n - i) * (factor * mass / norm)
                if address_of(targets):
                    value = fma(load_first(targets + (row * n + i), n - i), -factor, value)
                store_first(dx + i, value, n - i)
            if address_of(indices):
                dx[indices[row]] -= factor
    sums[item.number] = added
