"""The table in which compiled callers, XLA's handler and `@njit` code, find their plans without Python or a lock.

A caller looks up a key of 64-bit words. If that is missing, it asks Python to `publish` it. The table is bounded in
entries and in bytes, and drops the oldest. Each place counts the threads that are using it, so that a dropped plan is
released only once none can be running it. Each calling thread has a workspace, which is freed when the thread ends.
"""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from hotloop.kernels.core import settings
from hotloop.kernels.core.devices import data_address
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Ints, address_of, call, call_for_int, pointer_at, primitive

from .launcher import PAGE_BYTES
from .runner import Detached

IS_SUPPORTED = os.name == "posix"
MOST_BYTES = 32 << 20

# The table is these words, and then its places. A key may be in any of `_WAYS` neighbouring places.
_LIBC = "pthread_getspecific", "pthread_setspecific", "aligned_alloc", "free"
GET, SET, ALLOCATE, _FREE, _MEMORY_KEY, _SIZE_KEY, _CHANGES, _FIRST_PLACE = range(8)
_PLACES, _WAYS = 1 << 13, 8
_HASH, _ENTRY, _USERS, _PLACE_WORDS = range(4)
# An entry is these words, and then its key. `NOTES` is the address of whatever else the caller has published.
SETUP, THREADS, _BYTES, _THREAD_BYTES, NOTES, _MADE_AT, _PLACE, _KEY_WORDS, _KEY = range(9)
_ENTRY_BYTES = 2 << 10  # counted for an entry's Python objects


def _atomic(operation: str) -> Any:
    """A function that applies this operation to `word[0]` and a value, and returns what the word held."""
    return primitive(
        lambda _, word, value: (
            types.int64(word, types.int64),
            lambda c, b, s, args: b.atomic_rmw(operation, *args, "seq_cst"),
        )
    )


atomic_add, atomic_exchange = _atomic("add"), _atomic("xchg")


@primitive
def _atomic_load(_: Any, word: Any) -> Any:
    return types.int64(word), lambda c, b, s, args: b.load_atomic(args[0], "seq_cst", 8)


@inline
def _hash(key: Any, count: int) -> int:
    """No product overflows 63 bits, so Python and compiled code agree."""
    mixed = count
    for i in range(count):
        mixed = ((mixed ^ key[i] ^ (key[i] >> 32)) & 0xFFFFFFFF) * 0x2C1B3C6D >> 16
    return mixed


@inline
def _place(hashed: int, way: int) -> int:
    return _FIRST_PLACE + _PLACE_WORDS * ((hashed + way) & (_PLACES - 1))


@inline
def _serves(table: Ints, entry: Ints, key: Ints, count: int) -> bool:
    """Whether the entry has this key, and no setting has changed since it was made."""
    if entry[_KEY_WORDS] != count or entry[_MADE_AT] != pointer_at(table[_CHANGES], table)[0]:
        return False
    difference = 0
    for i in range(count):
        difference |= entry[_KEY + i] ^ key[i]
    return difference == 0


@inline
def acquire(table: Ints, key: Ints, count: int) -> Ints:
    """The entry for a key of `count` words, which stays valid until `release`; or a null pointer."""
    hashed = _hash(key, count)
    for way in range(_WAYS):
        place = table + _place(hashed, way)
        if place[_HASH] == hashed:
            atomic_add(place + _USERS, 1)
            entry = pointer_at(_atomic_load(place + _ENTRY), table)
            if address_of(entry) and _serves(table, entry, key, count):
                return entry
            atomic_add(place + _USERS, -1)
    return pointer_at(0, table)


@inline
def release(table: Ints, entry: Ints) -> None:
    atomic_add(table + (entry[_PLACE] + _USERS), -1)


@inline
def workspace_bytes(entry: Ints, threads: int) -> int:
    return entry[_BYTES] + (threads - 1) * entry[_THREAD_BYTES]


@inline
def free_workspace(table: Ints) -> None:
    call(table[_FREE], call_for_int(table[GET], table[_MEMORY_KEY]))
    call(table[SET], table[_MEMORY_KEY], 0)
    call(table[SET], table[_SIZE_KEY], 0)


@inline
def workspace(table: Ints, size: int) -> Ints:
    """This thread's workspace, with at least `size` bytes; or a null pointer if there is no memory."""
    if call_for_int(table[GET], table[_SIZE_KEY]) < size:
        free_workspace(table)
        memory = call_for_int(table[ALLOCATE], PAGE_BYTES, size + PAGE_BYTES - 1 & -PAGE_BYTES)
        call(table[SET], table[_MEMORY_KEY], memory)
        call(table[SET], table[_SIZE_KEY], size if memory else 0)
    return pointer_at(call_for_int(table[GET], table[_MEMORY_KEY]), table)


def c_address(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def thread_key(destructor: Any = None) -> int:
    """A new key for a word that each thread has for itself. The C function `destructor` gets it when that ends."""
    key = ctypes.c_ulong()
    if code := ctypes.CDLL(None).pthread_key_create(ctypes.byref(key), destructor):
        raise OSError(code, os.strerror(code))
    return key.value


class _Kept(NamedTuple):
    entry: np.ndarray[Any, Any]
    nbytes: int
    number: int  # counts the entries as they are published
    memory: Any  # whatever the entry's addresses point into


class Table:
    """Python's side of the table at `address`."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._words = np.zeros(_FIRST_PLACE + _PLACE_WORDS * _PLACES, np.int64)
        functions = [c_address(libc[name]) for name in _LIBC]
        self._words[:_FIRST_PLACE] = *functions, thread_key(libc.free), thread_key(), ctypes.addressof(settings.changes)
        self.address, self.nbytes = data_address(self._words), 0
        self._kept: dict[int, _Kept] = {}  # by place, oldest first
        self._numbers = itertools.count()
        self._dropped: list[tuple[int, _Kept]] = []  # those that a thread may still be running, each after its place
        self._publishing = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._publishing = threading.Lock()
        settings.changes.value += 1  # a forked child has one thread

    def publish(
        self, key: Sequence[int], made_at: int, jobs: Detached | None, threads: int = 1, notes: Sequence[int] = ()
    ) -> None:
        """Put a plan's jobs under a key. Without jobs, the entry's `SETUP` is 0.

        `made_at` is what `settings.changes` held before the plan was made.
        """
        noted, hashed = np.array(notes, np.int64), _hash(key, len(key))
        entry = np.array([0, threads, 0, 0, data_address(noted), made_at, 0, len(key), *key], np.int64)
        nbytes = _ENTRY_BYTES + noted.nbytes
        if jobs is not None:
            entry[[SETUP, _BYTES, _THREAD_BYTES]] = data_address(jobs.setup), jobs.workspace_bytes, jobs.thread_bytes
            nbytes += jobs.plan.nbytes
        with self._publishing:
            entry[_PLACE] = place = self._choose(hashed, key)
            self._drop(place)
            while self._kept and self.nbytes + nbytes > MOST_BYTES:
                self._drop(next(iter(self._kept)))
            self._kept[place] = _Kept(entry, nbytes, next(self._numbers), (jobs, noted))
            self.nbytes += nbytes
        # Releasing the lock is a memory barrier: a thread that sees the new entry sees its words, and one that has
        # seen a dropped entry is counted among its place's users.
        with self._publishing:
            if place in self._kept:
                self._words[place + _ENTRY] = data_address(self._kept[place].entry)
                self._words[place + _HASH] = hashed
            self._dropped = [(at, kept) for at, kept in self._dropped if self._words[at + _USERS]]

    def _choose(self, hashed: int, key: Sequence[int]) -> int:
        """The place that has this key, or else an empty one, or else the oldest of those that the key may have."""
        places = [_place(hashed, way) for way in range(_WAYS)]
        same = [place for place in places if place in self._kept and self._kept[place].entry[_KEY:].tolist() == [*key]]
        free = same or [place for place in places if place not in self._kept]
        return free[0] if free else min(places, key=lambda place: self._kept[place].number)

    def _drop(self, place: int) -> None:
        if (kept := self._kept.pop(place, None)) is not None:
            self._words[place + _ENTRY] = 0
            self._dropped.append((place, kept))
            self.nbytes -= kept.nbytes


@functools.cache
def table() -> Table:
    """The process's table. Compiled code keeps its address, so it is never freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made := Table()))
    return made
