"""Aligned memory: for results, and reusable scratch for each Python thread."""

import threading
from typing import Any

import numpy as np

from .memory import data_address
from .tuning import LINE_BYTES

_KEPT_BYTES = 256 << 20  # more than this is given back after the call


def aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    """`size` uninitialised bytes that start on a cache line."""
    raw = np.empty(size + LINE_BYTES, np.uint8)
    start = -data_address(raw) % LINE_BYTES
    return raw[start : start + size]


class _Arena(threading.local):
    memory = np.empty(0, np.uint8)


_arena = _Arena()


def borrow(size: int) -> np.ndarray[Any, Any]:
    """At least `size` aligned bytes with arbitrary contents, which are this thread's until it next borrows."""
    memory = _arena.memory
    if memory.size < size:
        memory = aligned_bytes(size)
        if size <= _KEPT_BYTES:
            _arena.memory = memory
    return memory
