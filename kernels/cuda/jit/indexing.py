"""From a thread's number to places in arrays, without a division."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.checks import Array, Shape

from .intrinsics import I32, Value, choose, high_product, i32

BLOCKS = 264  # that fill a large GPU. It is a constant, so that the order of a sum follows from shapes alone
Axis = tuple[int, ...]  # its length, and each operand's step along it


class Divisor(NamedTuple):
    """After Granlund and Montgomery, "Division by invariant integers using multiplication", 1994."""

    value: Any
    multiplier: Any
    shift: Any


def divisor(value: int) -> Divisor:
    value = max(int(value), 1)
    shift = (value - 1).bit_length()
    return Divisor(value, (1 << 63 + shift) // value + 1 - 2**64, shift)


def divided(n: Value, by: Divisor) -> tuple[Value, Value]:
    """`divmod` of an integer that is not negative, in its own width."""
    if n.type == I32:
        by = Divisor(i32(by.value), i32(by.multiplier >> 32) + 1, i32(by.shift))
    quotient = high_product(n + n, by.multiplier) >> by.shift
    return quotient, n - quotient * by.value


def digits(n: Value, lengths: Sequence[Divisor]) -> tuple[Value, ...]:
    """From the fastest on, with what is left as one more."""
    found = []
    for length in lengths:
        n, digit = divided(n, length)
        found.append(digit)
    return *found, n


def dot(a: Sequence[Value], b: Sequence[Value]) -> Any:
    return sum(x * y for x, y in zip(a, b, strict=True))


def steps_of(shape: Shape, strides: Shape, itemsize: int, rank: int) -> Shape:
    """In elements, for an array that is broadcast to so many axes."""
    own = (stride // itemsize * (n > 1) for n, stride in zip(shape, strides, strict=True))
    return *[0] * (rank - len(shape)), *own


def steps(array: Array) -> Shape:
    return steps_of(array.shape, array.strides, array.itemsize, array.ndim)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Given from the fastest on: without those of length 1, and with those joined that continue one another."""
    found: list[Axis] = []
    for length, *own in axes:
        if found and own == [found[-1][0] * step for step in found[-1][1:]]:
            found[-1] = found[-1][0] * length, *found[-1][1:]
        elif length != 1:
            found.append((length, *own))
    return found


class Walk(NamedTuple):
    """A range of numbers as places in several operands. One more operand counts along the axis that is cut in quads."""

    size: Any
    rank: Any
    lengths: tuple[Divisor, ...]
    steps: tuple[tuple[Any, ...], ...]  # for each axis


def walk(axes: Sequence[Axis], operands: int, most: int, quads: bool) -> Walk:
    """With `quads`, the first axis is cut."""
    rows = [(*axis, 0) for axis in axes] + [(1,) + (0,) * (operands + 1)] * (most - len(axes))
    if quads:
        rows[0] = -(-rows[0][0] // 4), *(4 * step for step in rows[0][1:-1]), 4
    lengths = [row[0] for row in rows]
    return Walk(math.prod(lengths), len(axes), tuple(map(divisor, lengths[:-1])), tuple(row[1:] for row in rows))


def places(n: Value, over: Walk, axis: int = 0) -> tuple[Value, ...]:
    def last() -> tuple[Value, ...]:
        return tuple(n * step for step in over.steps[axis])

    def further() -> tuple[Value, ...]:
        rest, digit = divided(n, over.lengths[axis])
        return tuple(digit * step + at for step, at in zip(over.steps[axis], places(rest, over, axis + 1), strict=True))

    return last() if axis == len(over.lengths) else choose(over.rank > axis + 1, further, last)
