"""Aligned memory: for results, and reusable scratch for each Python thread."""

import threading
from typing import Any

import numpy as np

from hotloop.kernels.cpu.jit.memory import data_address
from hotloop.kernels.cpu.tuning import LINE_BYTES

_KEPT_BYTES = 256 << 20  # more than this is given back after the call
_BYTE = np.dtype(np.uint8)


def aligned(
    size: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None, raw: Any = None
) -> np.ndarray[Any, Any]:
    """An uninitialised array on `size` bytes that start on a cache line: new, or within a longer `raw`."""
    raw = np.empty(size + LINE_BYTES, _BYTE) if raw is None else raw
    return np.ndarray(shape, dtype, raw, -data_address(raw) % LINE_BYTES, strides)


class _Arena(threading.local):
    memory = np.empty(0, np.uint8)


_arena = _Arena()


def borrow(size: int) -> np.ndarray[Any, Any]:
    """At least `size` aligned bytes with arbitrary contents, which are this thread's until it next borrows."""
    memory = _arena.memory
    if memory.size < size:
        memory = aligned(size, (size,), _BYTE, None)
        if size <= _KEPT_BYTES:
            _arena.memory = memory
    return memory
