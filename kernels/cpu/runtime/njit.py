"""The compiled half of a call from `@njit` code. It is here so that the disk cache keeps its code.

It finds the call's plan in `detached`'s table, makes its preparations, checks what must be apart, allocates the results
with Numba's runtime, and runs the jobs. Whatever it does not do, or finds doubtful, it leaves to the Python half.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core.runtime import _nrt_python

from hotloop.kernels.core.devices import data_address
from hotloop.kernels.core.integers import round_up
from hotloop.kernels.core.layout import ALIGNMENT
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine, inline
from hotloop.kernels.cpu.jit.memory import Ints, address_of, call, call_for_int, local_ints, pointer_at

from . import detached, threads
from .detached import NOTES, SETUP, THREADS, acquire, atomic_add, release
from .launcher import PAGE_BYTES
from .preparations import MOST_ARGUMENTS
from .runner import Detached, run_detached
from .scratch import KEPT_BYTES

_NRT = "MemInfo_alloc_aligned", "MemInfo_data", "MemInfo_release"
_NEW_MEMORY, _DATA_OF, _RELEASE_MEMORY, _TABLE, _IN_PYTHON, _CALLERS, _CROWDED = range(7)  # the state
# An entry's notes are these words, the preparations, the pairs and the results.
_PARALLEL_FOR, _PREPARED_BYTES, _PREPARATIONS, _PAIRS, _RESULTS, _NOTES_HEAD = range(6)
_CALM_CALLS = 16  # large calls that must run alone, after two have met, before one takes several threads again


class Preparation(NamedTuple):
    """A call of one of the routines in `preparations`."""

    routine: Routine
    place: int  # of its result among the values
    nbytes: int  # the memory that it needs
    arguments: Sequence[tuple[int, int]]  # each is a place among the values, or -1 for none, and a word that is added


class Result(NamedTuple):
    """An array that each run allocates."""

    place: int  # of its memory's address among the values
    nbytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@inline
def _prepare(note: Ints, count: int, values: Ints, memory: Ints) -> bool:
    args = local_ints(MOST_ARGUMENTS)
    for _ in range(count):
        for i in range(note[3]):
            place, word = note[4 + 2 * i], note[5 + 2 * i]
            args[i] = word if place < 0 else values[place] + word
        if not call_for_int(note[0], args, address_of(memory) + note[2], values + note[1]):
            return False
        note += 4 + 2 * MOST_ARGUMENTS
    return True


@inline
def _are_apart(pair: Ints, count: int, values: Ints) -> bool:
    for _ in range(count):
        distance = values[pair[0]] - values[pair[1]]
        if pair[2] < distance < pair[3] and distance != pair[4]:
            return False
        pair += 5
    return True


@inline
def _allocate(state: Ints, note: Ints, count: int, values: Ints, results: Ints) -> bool:
    """Write for each result its `MemInfo`, its address, its shape and its strides. Returns False if memory is short."""
    first_note, first_result = note, results
    for made in range(count):
        results[0] = call_for_int(state[_NEW_MEMORY], note[1], ALIGNMENT)
        if not results[0]:
            for _ in range(made):
                call(state[_RELEASE_MEMORY], first_result[0])
                first_result, first_note = first_result + (2 + first_note[3]), first_note + (4 + first_note[3])
            return False
        values[note[0]] = call_for_int(state[_DATA_OF], results[0])
        results[1] = values[note[0]] + note[2]
        for i in range(note[3]):
            results[2 + i] = note[4 + i]
        results, note = results + (2 + note[3]), note + (4 + note[3])
    return True


@inline
def _run(state: Ints, entry: Ints, values: Ints, results: Ints, count: int) -> bool:
    """Run an entry's plan on `count` threads. Returns False, with nothing written, if Python must take the call."""
    table, notes = pointer_at(state[_TABLE], state), pointer_at(entry[NOTES], entry)
    size = notes[_PREPARED_BYTES] + detached.workspace_bytes(entry, count)
    memory = detached.workspace(table, size)
    pairs = notes + (_NOTES_HEAD + notes[_PREPARATIONS] * (4 + 2 * MOST_ARGUMENTS))
    is_ready = (
        address_of(memory) != 0
        and _prepare(notes + _NOTES_HEAD, notes[_PREPARATIONS], values, memory)
        and _are_apart(pairs, notes[_PAIRS], values)
        and _allocate(state, pairs + 5 * notes[_PAIRS], notes[_RESULTS], values, results)
    )
    if is_ready:
        job = memory + notes[_PREPARED_BYTES] // 8
        run_detached(pointer_at(entry[SETUP], entry), values, job, notes[_PARALLEL_FOR], count)
    if size > KEPT_BYTES:
        detached.free_workspace(table)
    return is_ready


@inline
def _join(state: Ints) -> bool:
    """Count this thread among the callers of large plans, and tell whether it has lately been the only one.

    That is how a helper function finds out that `prange`, or several Python threads, already keep the cores busy.
    """
    state[_CROWDED] = _CALM_CALLS if atomic_add(state + _CALLERS, 1) else max(state[_CROWDED] - 1, 0)
    return state[_CROWDED] == 0


def _enter(state: Ints, key: Ints, key_words: int, values: Ints, results: Ints) -> int:
    """Make a call. Returns 0, or the Python half's description of an exception."""
    table = pointer_at(state[_TABLE], state)
    entry = acquire(table, key, key_words)
    while not address_of(entry):
        error = call_for_int(state[_IN_PYTHON], key, values, results, 1)
        if error:
            return error
        entry = acquire(table, key, key_words)
    is_large = entry[THREADS] > 1
    count = entry[THREADS] if is_large and _join(state) else 1
    has_run = entry[SETUP] != 0 and _run(state, entry, values, results, count)
    if is_large:
        atomic_add(state + _CALLERS, -1)
    release(table, entry)
    return 0 if has_run else call_for_int(state[_IN_PYTHON], key, values, results, 0)


_ENTER = Routine(_enter)


class Gateway:
    """The C function at `address`, whose first argument is `state`. It must live as long as the process.

    `in_python(key, values, results, is_missing)` is a C function. It calls `publish` if the key is missing, and
    otherwise makes the call itself.
    """

    def __init__(self, in_python: Any) -> None:
        self._table, self._in_python = detached.table(), in_python
        helpers = map(_nrt_python.c_helpers.__getitem__, _NRT)
        self._state = np.array([*helpers, self._table.address, detached.c_address(in_python), 0, 0], np.int64)
        self.address, self.state = _ENTER.address(ANY_DTYPE), data_address(self._state)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def publish(
        self, key: Sequence[int], made_at: int, jobs: Detached | None, preparations: Sequence[Preparation] = (),
        results: Sequence[Result] = (),
    ) -> None:  # fmt: skip
        """Let the calls with this key run these jobs. Without jobs, each of them goes to Python."""
        if jobs is None:
            return self._table.publish(key, made_at, None)
        count, parallel_for = min(threads.get_num_threads(), jobs.threads), 0
        if count > 1:
            pool = threads.pool()
            count = 1 if pool.gate else min(count, pool.most_threads)  # a caller may be inside that pool already
            parallel_for = pool.parallel_for
        words, prepared_bytes = list[int](), 0
        for routine, place, nbytes, arguments in preparations:
            words += routine.address(ANY_DTYPE), place, prepared_bytes, len(arguments)
            words += [word for argument in arguments for word in argument] + [0, 0] * (MOST_ARGUMENTS - len(arguments))
            prepared_bytes += round_up(nbytes, ALIGNMENT)
        words += [word for pair in jobs.pairs for word in pair]
        for place, nbytes, offset, shape, strides in results:
            words += place, nbytes, offset, 2 * len(shape), *shape, *strides
        head = parallel_for, round_up(prepared_bytes, PAGE_BYTES), len(preparations), len(jobs.pairs), len(results)
        self._table.publish(key, made_at, jobs, count, [*head, *words])
