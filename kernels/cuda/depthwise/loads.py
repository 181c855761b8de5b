"""Loads of one element or of a quad, which may be outside an image.

Such a load must be all that its branch holds. Then it becomes one predicated instruction, and a thread issues all its
loads before it waits for the first. So what is loaded stays *raw*, as it is stored, and 16 bits are widened later.
"""

import functools
from collections.abc import Sequence

from hotloop.kernels.cuda.jit.intrinsics import (
    I16,
    I64,
    PTX_HALVES,
    Quad,
    Value,
    cast,
    i32,
    is_aligned,
    load_aligned,
    reinterpreted,
    when,
    widened_pair,
)

Raw = tuple[Value, ...]  # a quad or one element; in 16 bits, one integer that holds it


def are_aligned(arrays: Sequence[Value]) -> Value:
    """Whether each array starts where a quad can be read at once."""
    return functools.reduce(Value.__and__, [is_aligned(a, 8 if a.type.pointee in PTX_HALVES else 16) for a in arrays])


def blank(array: Value, lanes: int) -> Raw:
    """Raw zeros for 1 or 4 elements of an array."""
    return (cast(0, I64 if lanes == 4 else I16),) if array.type.pointee in PTX_HALVES else (array.zero,) * lanes


def fetch(pointer: Value, is_present: Value | None, otherwise: Raw) -> Raw:
    """As many elements as `otherwise` has, or that if they are not present. None stands for true."""

    def load() -> Raw:
        if pointer.type.pointee in PTX_HALVES:
            return (reinterpreted(pointer, otherwise[0].type.as_pointer()).raw(),)
        return load_aligned(pointer) if len(otherwise) == 4 else (pointer[0],)

    return load() if is_present is None else when(is_present, load, otherwise)


def widened(array: Value, raw: Raw) -> Quad:
    """The reals that were fetched from an array."""
    if (half := array.type.pointee) not in PTX_HALVES:
        return raw
    (bits,) = raw
    lower = widened_pair(i32(bits), half)
    return lower[:1] if bits.type == I16 else lower + widened_pair(i32(bits >> 32), half)
