"""The Adam step for many tensors in one launch: four reads and three writes of each element, so memory bounds it.

The tensors are taken as one long vector, and an item is a stretch of it, so small tensors share an item.
"""

from .compiler import inline
from .copying import stream_span
from .launcher import Item, Kernel
from .memory import Doubles, Ints, Ptr, address_of, null, pointer_at
from .vector import at_least, fma, lanes, load_first, splat, sqrt, store_first, where

# A tensor's row in the table: where it ends in the long vector, the number of its row of factors, and the addresses of
# its parameter, gradient, two moments, and running maximum (0 without amsgrad).
TENSOR_WORDS = 7
FACTOR_WORDS = 8


def factors(
    step: int, lr: float, beta1: float, beta2: float, eps: float, decay: float, decoupled: bool, maximize: bool
) -> tuple[float, ...]:
    """A row of factors, for the `step`-th step, counted from 1."""
    return (
        -1.0 if maximize else 1.0,
        0.0 if decoupled else decay,
        1.0 - lr * decay if decoupled else 1.0,
        beta1,
        beta2,
        lr / (1.0 - beta1**step),
        (1.0 - beta2**step) ** -0.5,
        eps,
    )


@inline
def _update(f: Doubles, p: Ptr, g: Ptr, m: Ptr, v: Ptr, peak: Ptr, count: int) -> None:
    sign, decay, keep, beta1, beta2 = splat(p, f[0]), f[1], splat(p, f[2]), splat(p, f[3]), splat(p, f[4])
    rate, correction, eps = splat(p, f[5]), splat(p, f[6]), splat(p, f[7])
    rest1, rest2 = splat(p, 1.0 - f[3]), splat(p, 1.0 - f[4])
    for i in range(0, count, lanes(p)):
        n = count - i
        value, gradient = load_first(p + i, n), load_first(g + i, n) * sign
        if decay:
            gradient = fma(value, decay, gradient)
        first = fma(load_first(m + i, n), beta1, gradient * rest1)
        second = fma(load_first(v + i, n), beta2, gradient * rest2 * gradient)
        store_first(m + i, first, n)
        store_first(v + i, second, n)
        if address_of(peak):
            old = load_first(peak + i, n)
            second = where(old != old, old, at_least(second, old))
            store_first(peak + i, second, n)
        store_first(p + i, value * keep - rate * first / fma(sqrt(second), correction, eps), n)


@Kernel
def adam(item: Item, table: Ints, tensors: int, rows: Doubles) -> None:
    position, length = stream_span(item, table[(tensors - 1) * TENSOR_WORDS])
    stop = position + length
    low, high = 0, tensors - 1
    while low < high:  # find the first tensor that ends after `position`
        middle = (low + high) // 2
        low, high = (low, middle) if table[middle * TENSOR_WORDS] > position else (middle + 1, high)
    like = item.scratch
    while position < stop:
        row = table + low * TENSOR_WORDS
        at, end = position - (row[-TENSOR_WORDS] if low else 0), min(row[0], stop)
        p, g, m, v = (
            pointer_at(row[2], like),
            pointer_at(row[3], like),
            pointer_at(row[4], like),
            pointer_at(row[5], like),
        )
        peak = pointer_at(row[6], like) + at if row[6] else null(like)
        _update(rows + row[1] * FACTOR_WORDS, p + at, g + at, m + at, v + at, peak, end - position)
        position, low = end, low + 1
