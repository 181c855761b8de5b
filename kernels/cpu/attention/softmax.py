"""The online softmax, and dropout of its weights.

Each query has the maximum of its scores so far, and the total of their exponentials relative to that. A maximum starts
at the dtype's lowest finite value, so a query that sees no key gets weights of zero and no NaN.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ptr, address_of
from hotloop.kernels.cpu.simd.decay import EXP2_32, EXP2_64
from hotloop.kernels.cpu.simd.random import uniform
from hotloop.kernels.cpu.simd.vector import (
    Vec,
    at_least,
    by_dtype,
    fma,
    lanes,
    load,
    splat,
    store,
    store_first,
    where,
)
from hotloop.kernels.cpu.simd.vmath import LOG2_E, exp2_of_product, log

from .panels import load_rows, registers_of, set_vectors, store_rows
from .plan import ROWS_AT_ONCE, Plan
from .scores import HIDDEN


@inline
def weight_of(x: Vec) -> Vec:
    """`exp(x)` for x up to about 0, in half the instructions of `vmath.exp`. The error is relative to the largest
    weight, which is 1, about an epsilon."""
    return exp2_of_product(at_least(x, by_dtype(x, -88.0, -709.0)), LOG2_E, by_dtype(x, EXP2_32, EXP2_64))


@routine
def extend_softmax(scores: Ptr, keys: int, panel: int, maxima: Ptr, totals: Ptr, sums: Ptr, features: int) -> None:
    """Turn a panel of scores into weights, and bring the queries' maxima, totals and weighted sums up to date."""
    size, step = round_up(keys, ROWS_AT_ONCE) * panel, ROWS_AT_ONCE * panel
    set_vectors(scores + keys * panel, size - keys * panel, HIDDEN)
    for i in range(0, panel, lanes(scores)):
        column, largest = scores + i, load_rows(maxima + i, 0)
        for at in range(0, size, step):
            largest = at_least(largest, load_rows(column + at, panel))
        a, b, c, d = registers_of(largest)
        maximum = at_least(at_least(a, b), at_least(c, d))
        shrinkage = weight_of(load(maxima + i) - maximum)
        store(maxima + i, maximum)
        largest, total = load_rows(maxima + i, 0), splat(scores, 0.0)
        for at in range(0, size, step):
            weights = weight_of(load_rows(column + at, panel) - largest)
            store_rows(column + at, panel, weights)
            a, b, c, d = registers_of(weights)
            total += (a + b) + (c + d)
        store(totals + i, fma(load(totals + i), shrinkage, total))
        for at in range(i, features * panel, panel):
            store(sums + at, load(sums + at) * shrinkage)


@inline
def finish_softmax(maximum: Vec, total: Vec, count: int, logsumexp: Ptr, totals: Ptr, at: int) -> Vec:
    """Store `count` lanes of `logsumexp` at an offset, and return the factor that normalises the weighted sums.

    A split of the keys is given `totals`, and stores the maxima in `logsumexp`, in which rounding could hide a total.
    """
    if address_of(totals):
        store_first(totals + at, total, count)
    store_first(logsumexp + at, maximum if address_of(totals) else maximum + log(total), count)
    return where(total == 0.0, 0.0, 1.0 / total)


class Dropout(NamedTuple):
    """Weights are dropped as `kernels.dropout` would drop them from an array (N, H, T, S)."""

    rate: float
    key: int
    start: int  # the flat index of the first weight


@inline
def dropout_from(dropout: Dropout, p: Plan, n: int, head: int, i: int, j: int) -> Dropout:
    start = dropout.start + p.first_score + ((n * p.heads + head) * p.queries + i) * p.keys + j
    return Dropout(dropout.rate, dropout.key, start)


@inline
def dropped(x: Vec, dropout: Dropout, moved: int, lane_step: int) -> Vec:
    """x with zeros for the weights that are dropped. A wide vector's registers are neighbouring keys."""
    return where(uniform(x, dropout.key, dropout.start + moved, lane_step, 1) < dropout.rate, 0.0, x)
