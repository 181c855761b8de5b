"""The workspace of the plans that one Python thread runs. It is kept from call to call."""

import threading

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array

_KEPT_BYTES = 256 << 20  # more than this is given back after the call


class _Arena(threading.local):
    memory = np.empty(0, np.uint8)


_arena = _Arena()


def borrow(size: int) -> Array:
    """At least `size` aligned bytes with arbitrary contents, which are this thread's until it next borrows."""
    memory = _arena.memory
    if len(memory) < size:
        memory = layout.aligned(size, (size,), memory.dtype, None)
        if size <= _KEPT_BYTES:
            _arena.memory = memory
    return memory
