"""From a thread's number to offsets in arrays, without a division instruction. Offsets and steps count elements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Axis, Shape, broadcast_steps

from .intrinsics import I32, Value, at_least, choose, high_product, i32


class Divisor(NamedTuple):
    """A number with what divides by it: Granlund and Montgomery, "Division by invariant integers", 1994."""

    value: Any
    multiplier: Any
    shift: Any


def divisor(value: int) -> Divisor:
    value = max(int(value), 1)
    shift = (value - 1).bit_length()
    return Divisor(value, (1 << 63 + shift) // value + 1 - 2**64, shift)


def divided(n: Value, by: Divisor) -> tuple[Value, Value]:
    """`divmod` of an integer that is not negative, in 32 bits if it has no more."""
    if n.type == I32:
        by = Divisor(i32(by.value), i32(by.multiplier >> 32) + 1, i32(by.shift))
    quotient = high_product(n + n, by.multiplier) >> by.shift
    return quotient, n - quotient * by.value


def rounded_up(n: Value, by: Divisor) -> Value:
    """`n / by` rounded up, or 0 if n is negative."""
    return divided(at_least(n + by.value - 1, 0), by)[0]


def digits(n: Value, lengths: Sequence[Divisor]) -> tuple[Value, ...]:
    """The digits of n in a mixed radix, from the fastest on. The last one is whatever remains."""
    found = []
    for length in lengths:
        n, digit = divided(n, length)
        found.append(digit)
    return *found, n


def dot(a: Sequence[Value], b: Sequence[Value]) -> Any:
    return sum(x * y for x, y in zip(a, b, strict=True))


def steps(array: Array, rank: int | None = None) -> Shape:
    """An array's steps, which are 0 along an axis of length 1. With `rank`, it is broadcast to so many axes."""
    return broadcast_steps(array.shape, array.strides, array.ndim if rank is None else rank, array.itemsize)


class Walk(NamedTuple):
    """Maps each number below `size` to an offset in each of several operands.

    An extra, last offset is the position along the axis that is cut in quads.
    """

    size: Any
    rank: Any
    lengths: tuple[Divisor, ...]
    steps: tuple[tuple[Any, ...], ...]  # for each axis


def walk(axes: Sequence[Axis], operands: int, most: int, quads: bool) -> Walk:
    """A walk over the axes, padded to `most` of them. With `quads`, one number stands for four along the first."""
    rows = [(*axis, 0) for axis in axes] + [(1,) + (0,) * (operands + 1)] * (most - len(axes))
    if quads:
        rows[0] = -(-rows[0][0] // 4), *(4 * step for step in rows[0][1:-1]), 4
    lengths = [row[0] for row in rows]
    return Walk(math.prod(lengths), len(axes), tuple(map(divisor, lengths[:-1])), tuple(row[1:] for row in rows))


def places(n: Value, over: Walk, axis: int = 0) -> tuple[Value, ...]:
    """The offsets that a walk gives the number n."""

    def last() -> tuple[Value, ...]:
        return tuple(n * step for step in over.steps[axis])

    def further() -> tuple[Value, ...]:
        rest, digit = divided(n, over.lengths[axis])
        return tuple(digit * step + at for step, at in zip(over.steps[axis], places(rest, over, axis + 1), strict=True))

    return last() if axis == len(over.lengths) else choose(over.rank > axis + 1, further, last)
