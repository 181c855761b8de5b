"""Recycling the memory of large results, once nothing refers to them.

The C allocator gives large arrays back to the system, so each training step would take a page fault on every page.
"""

import bisect
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

Bytes = np.ndarray[Any, Any]
_KEPT_ROUNDS = 3
_MOST_BYTES = 1 << 30
_MOST_OVERSIZE = 4  # a buffer that is so many times too large serves a request, but is not kept for it


def _references(buffers: list[Bytes], index: int) -> int:
    return sys.getrefcount(buffers[index])


_UNUSED = _references([np.empty(0)], 0)  # every view of a buffer refers to it


class Pool:
    """Free buffers for reuse. While the pool is `active`, its thread's large results come from it.

    A round is one `with pool.active()`. The pool keeps the buffers that the last few have used, up to `most_bytes`.
    """

    def __init__(self, most_bytes: float = _MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._buffers: list[Bytes] = []  # from the smallest on
        self._last_used: dict[int, int] = {}  # by a buffer's id
        self._round = 0
        self._turn = threading.Lock()

    def take(self, size: int) -> Bytes:
        """The smallest free buffer of at least `size` bytes, so that a short batch needs no new ones."""
        buffers = self._buffers
        fitting = range(bisect.bisect_left(buffers, size, key=len), len(buffers))
        index = next((index for index in fitting if _references(buffers, index) == _UNUSED), None)
        buffer = np.empty(size, np.uint8) if index is None else buffers.pop(index)
        bisect.insort_left(buffers, buffer, key=len)  # before its equals: it is the likeliest to be in cache
        if len(buffer) < _MOST_OVERSIZE * size:
            self._last_used[id(buffer)] = self._round
        return buffer

    def clear(self) -> None:
        self._buffers, self._last_used = [], {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Serve this thread for one round. If another thread is using the pool, this one allocates as usual."""
        if not self._turn.acquire(blocking=False):
            yield
            return
        outer = current.pool
        try:
            current.pool, self._round = self, self._round + 1
            yield
        finally:
            current.pool = outer
            self._trim()
            self._turn.release()

    def _trim(self) -> None:
        recent = [buffer for buffer in self._buffers if self._round - self._last_used[id(buffer)] < _KEPT_ROUNDS]
        total = sum(map(len, recent))
        while total > self._most_bytes:
            total -= len(recent.pop())
        if len(recent) < len(self._buffers):
            self._buffers, self._last_used = recent, {id(buffer): self._last_used[id(buffer)] for buffer in recent}


class _Current(threading.local):
    pool: Pool | None = None


current = _Current()
