"""Arithmetic on shapes and strides. An order lists an array's axes from the slowest in memory to the fastest."""

import functools
from collections.abc import Iterable
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]
Axis: TypeAlias = tuple[int, ...]  # its length, and then the step of each of several arrays along it


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that walk the same elements, given and returned from the fastest on.

    Axes of length 1 are dropped, and an axis joins the one before it if it continues that one in every array.
    """
    found: list[Axis] = []
    for length, *steps in axes:
        if found and steps == [found[-1][0] * step for step in found[-1][1:]]:
            found[-1] = found[-1][0] * length, *found[-1][1:]
        elif length != 1:
            found.append((length, *steps))
    return found


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, order: Order | None, itemsize: int) -> Shape:
    """The strides of an array without gaps. It is row-major if there is no order."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def broadcast_steps(shape: Shape, strides: Shape, rank: int, unit: int = 1) -> Shape:
    """An array's steps along `rank` axes to which it is broadcast, in multiples of `unit` bytes."""
    steps = (stride // unit * (length > 1) for length, stride in zip(shape, strides, strict=True))
    return *[0] * (rank - len(shape)), *steps


def byte_span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Where a non-empty array's memory starts and stops, counted from its first element."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def reshaped_strides(shape: Shape, strides: Shape, itemsize: int, new_shape: Shape) -> Shape | None:
    """The strides under which the same memory has another shape of the same size, or None if that takes a copy."""
    if 0 in shape:
        return dense_strides(new_shape, None, itemsize)
    runs, found = iter(merged(zip(shape[::-1], strides[::-1], strict=True))), []
    left, step = next(runs, (1, itemsize))
    for length in reversed(new_shape):
        if left == 1 and length > 1:
            left, step = next(runs)
        if left % length:
            return None
        found.append(step)
        left, step = left // length, step * length
    return tuple(reversed(found))
