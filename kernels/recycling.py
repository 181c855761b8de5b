"""Memory for results, used again once nothing refers to it.

The allocator gives large arrays back to the system, and a training step would then fault in each page of each anew.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

Bytes = np.ndarray[Any, Any]


def _references(buffers: list[Bytes], index: int) -> int:
    return sys.getrefcount(buffers[index])


_UNUSED = _references([np.empty(0)], 0)  # every view of a buffer refers to it


class Pool:
    """While it is `active`, large results of that thread come from here. It keeps what its last round used."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[Bytes]] = {}
        self._asked: set[int] = set()
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()

    def take(self, size: int) -> Bytes:
        self._asked.add(size)
        buffers = self._buffers.setdefault(size, [])
        for index in reversed(range(len(buffers))):  # the last to be handed out is the likeliest to be in cache
            if _references(buffers, index) == _UNUSED:
                buffers.append(buffers.pop(index))
                return buffers[-1]
        buffers.append(np.empty(size, np.uint8))
        return buffers[-1]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """One round. If another thread is in one, this thread allocates as usual."""
        if not self._turn.acquire(blocking=False):
            yield
            return
        outer = current.pool
        try:
            current.pool, self._asked = self, set()
            yield
        finally:
            current.pool = outer
            self._buffers = {size: self._buffers[size] for size in self._asked}
            self._turn.release()


class _Current(threading.local):
    pool: Pool | None = None


current = _Current()
