"""Layer normalisation over the rows of a dense matrix. An item is a block of rows.

The backward pass finds a row's statistics again, while the row is in L1. The passes over a row that is in cache ask
for the memory that comes next, which would otherwise lie idle.
"""

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array

from .copying import fill
from .jit.compiler import inline
from .jit.integers import ceil_div, clip
from .jit.memory import Ptr, address_of, prefetch
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import Vec, fma, keep_first, lane_sum, lanes, load_first, scalar_sqrt, splat, store_first
from .sums import sum_to
from .tuning import STREAM_BYTES, SUM_TERMS


@inline
def _centred(x: Ptr, j: int, count: int, first: Vec, shift: Vec) -> Vec:
    """The mean comes off in two steps: equal values then give exact zeros, and a large mean costs no digits."""
    return keep_first(load_first(x + j, count - j) - first - shift, count - j, 0.0)


@inline
def _mean_power(x: Ptr, count: int, first: Vec, shift: Vec, squares: bool, wanted: Ptr) -> float:
    total = 0.0
    for start in range(0, count, SUM_TERMS * lanes(x)):
        part = splat(x, 0.0)
        for j in range(start, min(start + SUM_TERMS * lanes(x), count), lanes(x)):
            prefetch(wanted + j)
            term = _centred(x, j, count, first, shift)
            part = fma(term, term, part) if squares else part + term
        total += lane_sum(part)
    return total / count


@inline
def _statistics(x: Ptr, count: int, eps: float, next_read: Ptr, next_written: Ptr) -> tuple[Vec, Vec, Vec]:
    """The two parts of the mean, and the factor that normalises; 0 / 0 is 0."""
    first = splat(x, x[0])
    shift = splat(x, _mean_power(x, count, first, splat(x, 0.0), False, next_read))
    variance = _mean_power(x, count, first, shift, True, next_written) + eps
    return first, shift, splat(x, 0.0 if variance == 0 else 1 / scalar_sqrt(variance))


@inline
def _times_weight(value: Vec, weight: Ptr, j: int, count: int) -> Vec:
    return value * load_first(weight + j, count - j) if address_of(weight) else value


@Kernel
def normalise(
    item: Item, x: Ptr, weight: Ptr, bias: Ptr, eps: float, y: Ptr, rows: int, count: int, block: int
) -> None:
    for row in range(item.number * block, min((item.number + 1) * block, rows)):
        source, dest = x + row * count, y + row * count
        first, shift, factor = _statistics(source, count, eps, source + count, dest + count)
        for j in range(0, count, lanes(x)):
            value = _times_weight(_centred(source, j, count, first, shift) * factor, weight, j, count)
            store_first(dest + j, value + load_first(bias + j, count - j) if address_of(bias) else value, count - j)


@Kernel
def normalise_backward(
    item: Item, dy: Ptr, x: Ptr, weight: Ptr, eps: float, dx: Ptr, parts: Ptr, rows: int, count: int, block: int
) -> None:
    """`parts` gets two rows from each item: its sums for the weight and for the bias. `dx` may be null."""
    dweight, dbias = parts + 2 * item.number * count, parts + (2 * item.number + 1) * count
    fill(dweight, 2 * count, 0.0)
    for row in range(item.number * block, min((item.number + 1) * block, rows)):
        source, upstream = x + row * count, dy + row * count
        first, shift, factor = _statistics(source, count, eps, source + count, dx + (row + 1) * count)
        total = along = splat(x, 0.0)
        for j in range(0, count, lanes(x)):
            n, unit = count - j, _centred(source, j, count, first, shift) * factor
            prefetch(upstream + (count + j))
            d = load_first(upstream + j, n)
            store_first(dweight + j, fma(d, unit, load_first(dweight + j, n)), n)
            store_first(dbias + j, load_first(dbias + j, n) + d, n)
            d = _times_weight(d, weight, j, count)
            total, along = total + d, fma(d, unit, along)
        if address_of(dx):
            mean, slope = splat(x, lane_sum(total) / count), factor * (-lane_sum(along) / count)
            for j in range(0, count, lanes(x)):
                d = _times_weight(load_first(upstream + j, count - j), weight, j, count) - mean
                value = fma(_centred(source, j, count, first, shift), slope, d) * factor
                store_first(dx + (row * count + j), value, count - j)


def _blocks(x: Array) -> tuple[Schedule, tuple[int, int, int]]:
    """The schedule, and the kernels' rows, columns and block."""
    count = x.shape[-1]
    rows, block = x.size // count, clip(STREAM_BYTES // (count * x.itemsize), 8, SUM_TERMS)
    work = rows * (ceil_div(count * x.itemsize, VECTOR_BYTES) + 4) * 16
    return Schedule(ceil_div(rows, block), work=work), (rows, count, block)


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float, y: Array, order: layout.Order) -> None:
    schedule, sizes = _blocks(x)
    normalise.add_step(x.dtype, schedule, x, weight, bias, eps, y, *sizes)


def layer_norm_backward(
    dy: Array, x: Array, weight: Array | None, eps: float, dx: Array | None, order: layout.Order
) -> Array:
    """Returns the gradients of the weight and the bias, as the two rows of a matrix."""
    schedule, sizes = _blocks(x)
    if not x.size:
        return layout.zeros((2, x.shape[-1]), x)
    parts = layout.empty((schedule.first, 2, x.shape[-1]), x)
    normalise_backward.add_step(x.dtype, schedule, dy, x, weight, eps, dx, parts, *sizes)
    return sum_to(parts, (1, *parts.shape[1:]), (0, 1, 2))[0]
