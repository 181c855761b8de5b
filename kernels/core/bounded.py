"""A cache whose entries differ in size, with a limit on their total bytes."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

_ENTRY_BYTES = 2 << 10  # counted for each entry besides its own bytes, for a key of several shapes and strides


class BoundedCache(Generic[V]):
    """A cache that drops its oldest entries when their total exceeds `most_bytes`. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.nbytes, self._clearings = most_bytes, 0, 0
        self._values: dict[Hashable, V] = {}
        self._sizes: dict[Hashable, int] = {}
        self._writing = threading.Lock()
        self.get = self._values.get  # look-ups are on the path of every small call, so they run no Python

    def store(self, key: Hashable, value: V, nbytes: int = 0) -> None:
        """Store `value`, which holds `nbytes`, unless it alone exceeds the limit or another thread is storing.

        It never waits, so a fork or a signal handler cannot deadlock on it.
        """
        if self._writing.acquire(blocking=False):
            try:
                self._drop(key)
                if (size := nbytes + _ENTRY_BYTES) <= self.most_bytes:
                    while self.nbytes + size > self.most_bytes:
                        self._drop(next(iter(self._sizes)))
                    self._sizes[key], self._values[key] = size, value
                    self.nbytes += size
            finally:
                self._writing.release()

    def made(self, key: Hashable, make: Callable[[], V]) -> V:
        """`make()`, which has `nbytes`. It is stored, unless the cache was cleared meanwhile and it may be stale."""
        clearings, value = self._clearings, make()
        self.store(key, value, getattr(value, "nbytes", 0))
        if self._clearings != clearings:
            self._values.pop(key, None)
        return value

    def clear(self) -> None:
        """Release all values. Their bytes still count until each would have been dropped."""
        self._clearings += 1
        self._values.clear()

    def _drop(self, key: Hashable) -> None:
        self._values.pop(key, None)
        self.nbytes -= self._sizes.pop(key, 0)
