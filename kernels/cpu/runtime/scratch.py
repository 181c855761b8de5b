"""The workspace of the plans that one Python thread runs. It is kept from call to call."""

import threading

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array

KEPT_BYTES = 256 << 20  # more than this is given back after the call


class _Arena(threading.local):
    memory = np.empty(0, np.uint8)


arena = _Arena()


def fresh(size: int) -> Array:
    """At least `size` aligned, uninitialised bytes, which are not kept. A training network's pool provides them."""
    return layout.empty((max(size, layout.SMALL_BYTES + 1),), _Arena.memory)  # a small array would not be aligned


def borrow(size: int) -> Array:
    """A buffer of at least `size` aligned, uninitialised bytes, which is valid until this thread borrows again."""
    memory = arena.memory
    if len(memory) < size:
        if size > KEPT_BYTES:
            return fresh(size)
        arena.memory = memory = layout.aligned(size, (size,), memory.dtype, None)
    return memory
