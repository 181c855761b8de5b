"""Sums that stay accurate at any length: of a whole array, and along an axis."""

from .copy import stream_span
from .jit.compiler import inline
from .jit.integers import ceil_div
from .jit.memory import Doubles, Ptr, as_doubles
from .runtime.launcher import Item, Kernel
from .simd.vector import Vec, lane_sum, lanes, load_first, splat, store, store_first, where

VALUES, NONZEROS, MAGNITUDES, SQUARES = range(4)  # what `total` adds up


@inline
def _term(x: Vec, kind: int) -> Vec:
    if kind == NONZEROS:
        return where(x == 0.0, x, 1.0)
    return x if kind == VALUES else abs(x) if kind == MAGNITUDES else x * x


@inline
def _add_exactly(high: Vec, low: Vec, term: Vec) -> tuple[Vec, Vec]:
    """Knuth's two-sum, for vectors or scalars: `low` collects what rounding takes from `high`."""
    total = high + term
    kept = total - high
    return total, low + ((high - (total - kept)) + (term - kept))


@inline
def _sum_exactly(terms: Ptr, count: int) -> tuple[float, float]:
    high = low = 0.0
    for i in range(count):
        high, low = _add_exactly(high, low, terms[i] + 0.0)
    return high, low


@Kernel
def total(item: Item, x: Ptr, count: int, kind: int, items: int, result: Doubles) -> None:
    """A sum over `x` in twice its precision, so that terms which cancel give 0.

    Phase 0 leaves two float64 for each item in shared memory, and needs two vectors of scratch.
    """
    parts = as_doubles(item.shared)
    if item.phase == 1:
        rounded, rest = _sum_exactly(parts, 2 * items)
        result[0] = rounded + rest
        return
    first, length = stream_span(item, count)
    high = low = splat(x, 0.0)
    for i in range(first, first + length, lanes(x)):
        high, low = _add_exactly(high, low, _term(load_first(x + i, count - i), kind))
    store(item.scratch, high)
    store(item.scratch + lanes(x), low)
    parts[2 * item.number], parts[2 * item.number + 1] = _sum_exactly(item.scratch, 2 * lanes(x))


@Kernel
def sum_runs(
    item: Item, x: Ptr, out: Ptr, outer: int, length: int, inner: int, run: int, width: int, per_item: int
) -> None:
    """`out[i, r, j]` is the sum of `x[i, r * run : (r + 1) * run, j]`, for a dense x of shape (outer, length, inner).

    An item takes `per_item` pairs of (i, r), and up to `width` values of j.
    """
    runs = ceil_div(length, run)
    block, strip = divmod(item.number, ceil_div(inner, width))
    first = block * per_item
    i, r = divmod(first, runs)
    for pair in range(first, min(first + per_item, outer * runs)):
        source, terms, dest = x + (i * length + r * run) * inner, min(run, length - r * run), out + pair * inner
        if inner == 1:
            part = splat(x, 0.0)
            for k in range(0, terms, lanes(x)):
                part += load_first(source + k, terms - k)
            dest[0] = lane_sum(part)
        else:
            for j in range(strip * width, min((strip + 1) * width, inner), lanes(x)):
                part = splat(x, 0.0)
                for k in range(terms):
                    part += load_first(source + (k * inner + j), inner - j)
                store_first(dest + j, part, inner - j)
        i, r = (i, r + 1) if r + 1 < runs else (i + 1, 0)
