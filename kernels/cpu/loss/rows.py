"""Losses that have a value for each row of a dense matrix, made from maxima and sums over that row."""

import functools
import math
from typing import NamedTuple

from hotloop.kernels import math as formula_math
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Ptr, address_of
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.formulas import Vecs, compiled, for_each, repeated, specialised
from hotloop.kernels.cpu.simd.vector import (
    at_least,
    keep_first,
    lane_max,
    lane_sum,
    lanes,
    load_first,
    splat,
    store_first,
    weighted,
)
from hotloop.kernels.cpu.softmax import Plan, rows_of
from hotloop.kernels.cpu.tuning import SUM_TERMS
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.losses import RowLoss
from hotloop.kernels.formulas.tracing import Real, Value

_add = for_each(lambda total, term, n: total + keep_first(term, n, 0.0))
_raise = for_each(lambda peak, value, n: at_least(peak, keep_first(value, n, -math.inf)))
_summed = for_each(lambda total: splat(total, lane_sum(total)))
_highest = for_each(lambda peak: splat(peak, lane_max(peak)))


class Sources(NamedTuple):
    """Traced formulas. A loss that needs no peak has a constant for one."""

    peaks: str  # (a, y) -> what to take the maxima of
    terms: str  # (a, y, class weight, *peaks) -> what to take the sums of
    value: str  # (*sums, *peaks, option) -> (value, *its derivatives for the sums)
    gradients: str  # (a, y, class weight, *peaks, value, *those derivatives) -> (da, dy)
    peak_count: int
    sum_count: int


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
        return [
            sum(formula_math.weighted(outer, tracing.derivative(term, x)) for outer, term in pairs) for x in args[:2]
        ]

    inputs = {peaks: 2, terms: 3 + kept, value: count + kept + 1, gradients: 4 + kept + count}
    peak, term, result, gradient = (tracing.trace(formula, n) for formula, n in inputs.items())  # type: ignore[arg-type]
    return Sources(peak, term, result, gradient, kept, count)


@functools.cache
def row_kernel(loss: RowLoss) -> Kernel:
    """The kernel sets `losses`, and the gradients times `upstream`, where a zero hides anything. Any may be null."""
    sources = _sources(loss)
    peaks_of, terms_of, value_of, gradients_of = map(compiled, sources[:4])
    peak_count, sum_count = sources.peak_count, sources.sum_count

    @inline
    def operands(a: Ptr, y: Ptr, weights: Ptr, i: int, n: int) -> Vecs:
        weight = load_first(weights + i, n) if address_of(weights) else splat(a, 1.0)
        return load_first(a + i, n), load_first(y + i, n), weight

    def rows(
        item: Item, p: Plan, predictions: Ptr, labels: Ptr, class_weights: Ptr, option: float, losses: Ptr,
        upstream: Ptr, da: Ptr, dy: Ptr,
    ) -> None:  # fmt: skip
        first, stop = rows_of(p, item)
        n, step = p.classes, lanes(labels)
        zeros = repeated(splat(labels, 0.0), sum_count)
        for row in range(first, stop):
            a, y = predictions + row * n, labels + row * n
            peaks = repeated(splat(a, -math.inf), peak_count)
            for i in range(0, n, step):
                peaks = _raise(peaks, peaks_of((load_first(a + i, n - i), load_first(y + i, n - i))), n - i)
            peaks, sums = _highest(peaks), zeros
            for start in range(0, n, SUM_TERMS * step):
                parts = zeros
                for i in range(start, min(start + SUM_TERMS * step, n), step):
                    parts = _add(parts, terms_of(operands(a, y, class_weights, i, n - i) + peaks), n - i)
                sums = _add(sums, parts, step)
            result = value_of(_summed(sums) + peaks + (splat(a, option),))
            if address_of(losses):
                losses[row] = lane_max(result[0])
            if address_of(upstream):
                factor = splat(a, upstream[row])
                for i in range(0, n, step):
                    of_a, of_y = gradients_of(operands(a, y, class_weights, i, n - i) + peaks + result)
                    if address_of(da):
                        store_first(da + (row * n + i), weighted(factor, of_a), n - i)
                    if address_of(dy):
                        store_first(dy + (row * n + i), weighted(factor, of_y), n - i)

    return specialised(Kernel, rows, "loss_rows", sources)
