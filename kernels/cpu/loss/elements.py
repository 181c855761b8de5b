"""Losses that have a value for each element: their routines, and the one kernel that weights and sums them all.

Both routines of a loss take `(a, y, factors, first, second, option, scale, count, large)`, and return a sum. They work
on contiguous predictions a and labels y. `factors` multiply the elements' results, and a zero factor hides a NaN. All
pointers but a and y may be null. `large` says that the whole arrays exceed the last-level cache.

All arrays but the factors may have 16 bits.
"""

import functools
import math

from hotloop.kernels.cpu.copying import fill
from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import (
    Doubles,
    Ints,
    Ptr,
    address_of,
    as_bytes,
    as_doubles,
    call_for_float,
    is_narrow,
    itemsize,
    null,
    wide_or_null,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.formulas import compiled, specialised
from hotloop.kernels.cpu.simd.vector import (
    Vec,
    fence,
    keep_first,
    lane_sum,
    lanes,
    load,
    load_first,
    splat,
    store,
    store_first,
    store_past_cache,
    weighted,
    where,
)
from hotloop.kernels.cpu.tuning import LINE_BYTES, STREAM_BYTES, STRIP_BYTES, SUM_TERMS, UNCACHED_BYTES
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.losses import ElementLoss

# A strip of weights or factors, with room for a whole vector at its end; and a widened strip of the upstream gradient.
SCRATCH_BYTES = 3 * STRIP_BYTES


@functools.cache
def value_routine(loss: ElementLoss) -> Routine:
    """The routine that returns the sum of a loss's values, and stores them times `scale`."""
    formula = compiled(source := tracing.trace(lambda *args: [loss.value(*args)], 3))

    @inline
    def one(a: Ptr, y: Ptr, factors: Ptr, out: Ptr, option: Vec, scale: Vec, i: int, n: int) -> Vec:
        value = formula((load_first(a + i, n), load_first(y + i, n), option))[0]
        if address_of(factors):
            value = weighted(load_first(factors + i, n), value)
        if address_of(out):
            store_first(out + i, value * scale, n)
        return keep_first(value, n, 0.0)

    def values(
        a: Ptr, y: Ptr, factors: Ptr, first: Ptr, second: Ptr, option: float, scale: float, count: int, large: int
    ) -> float:
        step, options, scales = lanes(a), splat(a, option), splat(a, scale)
        whole, total = count - count % step, 0.0
        for start in range(0, whole, SUM_TERMS * step):  # the sums of runs are added in float64
            part, stop = splat(a, 0.0), min(start + SUM_TERMS * step, whole)
            if address_of(factors) or address_of(first):
                for i in range(start, stop, step):
                    part += one(a, y, factors, first, options, scales, i, step)
            else:  # the usual case, in a loop without branches
                for i in range(start, stop, step):
                    part += one(a, y, null(factors), null(first), options, scales, i, step)
            total += lane_sum(part)
        if whole < count:
            total += lane_sum(one(a, y, factors, first, options, scales, whole, count - whole))
        return total

    return specialised(Routine, values, "loss_values", source)


@functools.cache
def gradient_routine(loss: ElementLoss) -> Routine:
    """The routine that stores a loss's derivatives for a and y, times `scale`."""
    source = tracing.trace(lambda *args: [tracing.derivative(loss.value(*args), x) for x in args[:2]], 3)
    formula = compiled(source)

    @inline
    def one(a: Ptr, y: Ptr, factors: Ptr, da: Ptr, dy: Ptr, option: Vec, scale: Vec, i: int, n: int) -> None:
        first, second = formula((load_first(a + i, n), load_first(y + i, n), option))
        first, second = first * scale, second * scale
        if address_of(factors):
            factor = load_first(factors + i, n)
            first, second = weighted(factor, first), weighted(factor, second)
        if address_of(da):
            store_first(da + i, first, n)
        if address_of(dy):
            store_first(dy + i, second, n)

    def gradients(
        a: Ptr, y: Ptr, factors: Ptr, first: Ptr, second: Ptr, option: float, scale: float, count: int, large: int
    ) -> float:
        da, dy = first, second
        step, options, scales = lanes(a), splat(a, option), splat(a, scale)
        whole = count - count % step
        if address_of(factors) or address_of(dy) or not address_of(da):
            for i in range(0, whole, step):
                one(a, y, factors, da, dy, options, scales, i, step)
        elif large and address_of(da) % LINE_BYTES == 0:
            for i in range(0, whole, step):
                store_past_cache(da + i, formula((load(a + i), load(y + i), options))[0] * scales)
            fence()
        else:
            for i in range(0, whole, step):
                one(a, y, null(factors), da, null(dy), options, scales, i, step)
        if whole < count:
            one(a, y, factors, da, dy, options, scales, whole, count - whole)
        return 0.0

    return specialised(Routine, gradients, "loss_gradients", source)


@inline
def _spread(weights: Ptr, axes: Ints, first: int, count: int, dest: Ptr) -> None:
    """Expand the broadcast weights of `count` elements into `dest`. It may write up to a vector beyond them."""
    rank, columns, step, rows, pitch = axes[0], axes[1], axes[2], axes[3], axes[4]
    done = 0
    while done < count:
        rest, column = divmod(first + done, columns)
        rest, row = divmod(rest, rows)
        source = weights + row * pitch
        for axis in range(2, rank):
            rest, index = divmod(rest, axes[1 + 2 * axis])
            source += index * axes[2 + 2 * axis]
        while row < rows and done < count:
            n = min(columns - column, count - done)
            for j in range(0, n, lanes(dest)):
                store(dest + (done + j), load_first(source + (column + j), n - j) if step else splat(dest, source[0]))
            done, column, row, source = done + n, 0, row + 1, source + pitch


@inline
def _at(pointer: Ptr, offset: int) -> Ptr:
    return pointer + offset if address_of(pointer) else pointer


@inline
def _wide_strip(pointer: Ptr, offset: int, count: int, stage: Ptr) -> Ptr:
    """`_at`, for so many elements. If they have 16 bits, they are widened into `stage`."""
    if is_narrow(pointer) and address_of(pointer):
        for i in range(0, count, lanes(stage)):
            store(stage + i, load_first(pointer + (offset + i), count - i))
        return stage
    return wide_or_null(_at(pointer, offset))


@inline
def _finish_terms(terms: Ptr, weights: Ptr, offset: float, count: int) -> None:
    for i in range(0, count, lanes(terms)):
        term = load_first(terms + i, count - i)
        hidden = where(abs(term) < math.inf, term, 0.0)
        store_first(terms + i, where(load_first(weights + i, count - i) == 0.0, hidden, term) + offset, count - i)


@inline
def _finite_sum(terms: Ptr, count: int) -> float:
    total = splat(terms, 0.0)
    for i in range(0, count, lanes(terms)):
        term = load_first(terms + i, count - i)
        total += where(abs(term) < math.inf, term, 0.0)
    return lane_sum(total)


@Kernel
def sweep(
    item: Item, routine: int, count: int, weights: Ptr, axes: Ints, upstream: Ptr, for_weights: int, mean: Ptr, a: Ptr,
    y: Ptr, option: float, scale: float, divisor: float, weight_sum: Doubles, first: Ptr, second: Ptr, total: Ptr,
) -> None:  # fmt: skip
    """Run a routine over `count` elements, with the weights times `upstream` as its factors.

    Weights that are broadcast come with `axes`: their number, at least 2, and from the fastest on each one's length and
    stride. Results are multiplied by `scale`, and divided by `divisor` and by any `weight_sum[0]`; a division by 0
    gives 0. Phase 1 sets `total[0]` to the sum of the results.

    With `for_weights`, the results are the terms of the weights' gradient: the values, unweighted, less any `mean[0]`.
    There a zero weight hides only a value that is not finite. Without `first`, there is one weight at the most.
    `first` must then not have 16 bits, nor may the routine's.
    """
    size, sums, added = STREAM_BYTES // itemsize(item.scratch), as_doubles(item.shared), 0.0
    divisor *= weight_sum[0] if address_of(weight_sum) else 1.0
    scale *= 1 / divisor
    if item.phase == 1:
        for block in range(ceil_div(count, size)):
            added += sums[block]
        total[0] = added * scale if divisor != 0 else 0.0
        return
    large = int(count * itemsize(a) >= UNCACHED_BYTES)
    # A backward pass over large arrays starts at their end, which the forward pass has left in cache.
    number = ceil_div(count, size) - 1 - item.number if large and address_of(first) else item.number
    start = number * size
    stop = min(start + size, count)
    if divisor == 0:
        if address_of(first):
            fill(first + start, stop - start, 0.0)
        if address_of(second):
            fill(second + start, stop - start, 0.0)
        return
    only_finite = False
    if for_weights and not address_of(first):
        only_finite = address_of(weights) != 0 and weights[0] == 0
        weights, axes, for_weights = null(weights), null(axes), 0
    strip = STRIP_BYTES // itemsize(item.scratch)
    upstream_stage = item.scratch + 2 * strip
    if not (address_of(weights) or only_finite or (is_narrow(upstream) and address_of(upstream))):
        strip = size
    for at in range(start, stop, strip):
        n = min(strip, stop - at)
        factors = _wide_strip(upstream, at, n, upstream_stage)
        if address_of(axes):
            spread = item.scratch
            _spread(weights, axes, at, n, spread)
        else:
            spread = _wide_strip(weights, at, n, item.scratch)
        if address_of(spread) and not for_weights:
            if address_of(factors):
                for i in range(0, n, lanes(a)):
                    store(item.scratch + i, weighted(load_first(spread + i, n - i), load_first(factors + i, n - i)))
                spread = item.scratch
            factors = spread
        a_at, y_at = as_bytes(a + at), as_bytes(y + at)
        first_at, second_at = as_bytes(_at(first, at)), as_bytes(_at(second, at))
        if only_finite:
            call_for_float(routine, a_at, y_at, factors, item.scratch, second_at, option, 1.0, n, large)
            added += _finite_sum(item.scratch, n)
            continue
        added += call_for_float(routine, a_at, y_at, factors, first_at, second_at, option, scale, n, large)
        if for_weights:
            _finish_terms(first + at, spread, -scale * mean[0] if address_of(mean) else 0.0, n)
    sums[number] = added
