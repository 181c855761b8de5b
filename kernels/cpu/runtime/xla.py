"""The compiled half of the handler for XLA's foreign calls, which runs plans without Python and on XLA's threads.

A handler in Python would wait for the GIL, for milliseconds if another thread is busy. And OpenMP's idle threads would
spin on the cores that XLA needs for its next operation. So the bridge's Python half is asked only for a call's plan,
which it puts into a `Handler`'s table under the call's key. This half is here so that the disk cache keeps its code.

The offsets are in 64-bit words, within the structs of `xla/ffi/api/c_api.h`.
"""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from hotloop.kernels.core import settings
from hotloop.kernels.core.devices import data_address
from hotloop.kernels.core.plan import Plan
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine, inline, load_llvm_text
from hotloop.kernels.cpu.jit.memory import Ints, address_of, call, call_for_int, local_ints, pointer_at, primitive

from . import runner, scratch, threads
from .launcher import PAGE_BYTES
from .runner import run_detached

IS_SUPPORTED = os.name == "posix"
PUBLISHED = 1  # what the Python half returns, in place of an error or NULL, once the table has the call's plan

_API, _CONTEXT, _OPERANDS, _RESULTS, _ATTRIBUTE_COUNT, _ATTRIBUTES = 2, 3, 7, 12, 17, 20  # in a call frame
_ENTRIES, _DATA = 2, 3  # from a list's length to its buffers; and in a buffer
_DESTROY_ERROR, _SCHEDULE, _POOL_SIZE = 8, 17, 18  # in the API

# A handler's state is these words, and then a hash table with the addresses of entries.
_LIBC = "pthread_getspecific", "pthread_setspecific", "aligned_alloc", "free", "sched_yield"
_GET, _SET, _ALLOCATE, _FREE, _GIVE_WAY = range(len(_LIBC))
_TEAM_KEY, _WORKSPACE_KEY, _IN_PYTHON, _CHANGES, _PARALLEL_FOR, _HELP, _TABLE = range(len(_LIBC), len(_LIBC) + 7)
_PLACES = 1 << 14
_KEY, _MADE_AT, _SETUP, _THREADS, _BYTES, _THREAD_BYTES = range(6)  # an entry
# Each calling thread has a team. That is never freed, since XLA may start a helper long after its work is done.
_TICKETS, _RETURNED, _WORKER, _TURN, _FRAME, _WORKSPACE_BYTES = range(6)
_TEAM_BYTES, _MOST_BUFFERS, _MOST_KEPT_BYTES, _SPINS = 64, 64, 32 << 20, 1000

_AS_HANDLER = """
define ptr @{name}(ptr %frame) {{
  %error = call ptr inttoptr (i64 {enter} to ptr)(i64 {state}, ptr %frame)
  ret ptr %error
}}
"""
_AS_PARALLEL_FOR = """
define void @{name}(ptr %worker, ptr %args, ptr %sizes, ptr %steps, ptr %turn, i64 %axes, i64 %arrays, i32 %count) {{
  %wide = sext i32 %count to i64
  call void inttoptr (i64 {share} to ptr)(i64 {state}, ptr %worker, ptr %turn, i64 %wide)
  ret void
}}
"""


def _atomic(operation: str) -> Any:
    """A function that applies this operation to `word[0]` and a value, and returns what the word held."""
    return primitive(
        lambda _, word, value: (
            types.int64(word, types.int64),
            lambda c, b, s, args: b.atomic_rmw(operation, *args, "acq_rel"),
        )
    )


_add, _exchange = _atomic("add"), _atomic("xchg")


@inline
def _work(team: Ints, thread: int) -> None:
    number = local_ints(1)
    number[0] = thread
    call(team[_WORKER], number, 0, 0, team[_TURN])


def _help(team: Ints) -> None:
    """A task on XLA's pool. It joins the team's phase if a ticket is left, which is then its thread's number."""
    ticket = _add(team + _TICKETS, -1)
    if ticket > 0:
        _work(team, ticket)
        _add(team + _RETURNED, 1)


@inline
def _ask(frame: Ints, function: int, first: int, second: int, words: int) -> bool:
    """Call a function of XLA's thread pool with one or two arguments, and tell whether it succeeded."""
    api, args = pointer_at(frame[_API], frame), local_ints(5)
    args[0], args[1], args[2], args[3], args[4] = 8 * (3 + words), 0, frame[_CONTEXT], first, second
    error = call_for_int(api[function], args)
    if error:
        args[0], args[2] = 24, error
        call(api[_DESTROY_ERROR], args)
    return error == 0


def _share(state: Ints, worker: int, turn: int, count: int) -> None:
    """Run a phase on this thread, and on those of XLA's that come before its items have all been taken."""
    team = pointer_at(call_for_int(state[_GET], state[_TEAM_KEY]), state)
    team[_WORKER], team[_TURN], team[_RETURNED] = worker, turn, 0
    _exchange(team + _TICKETS, count - 1)
    for _ in range(count - 1):
        _ask(pointer_at(team[_FRAME], team), _SCHEDULE, state[_HELP], address_of(team), 2)
    _work(team, 0)
    joined, spins = count - 1 - max(_exchange(team + _TICKETS, 0), 0), 0
    while _add(team + _RETURNED, 0) < joined:
        spins += 1
        if spins > _SPINS:
            call(state[_GIVE_WAY])


@inline
def _entry(state: Ints, key: int) -> int:
    """The address of this key's entry, or 0 if there is none or a setting has changed since it was made."""
    place = key & (_PLACES - 1)
    while state[_TABLE + place]:
        entry = pointer_at(state[_TABLE + place], state)
        if entry[_KEY] == key:
            return address_of(entry) if entry[_MADE_AT] == pointer_at(state[_CHANGES], state)[0] else 0
        place = (place + 1) & (_PLACES - 1)
    return 0


@inline
def _workspace(state: Ints, frame: Ints, size: int) -> int:
    """Ready this thread's team for a call. Returns the address of its workspace, or 0 if there is no memory."""
    team = pointer_at(call_for_int(state[_GET], state[_TEAM_KEY]), state)
    if not address_of(team):
        team = pointer_at(call_for_int(state[_ALLOCATE], _TEAM_BYTES, _TEAM_BYTES), state)
        if not address_of(team):
            return 0
        team[_TICKETS], team[_WORKSPACE_BYTES] = 0, 0
        call(state[_SET], state[_TEAM_KEY], team)
    team[_FRAME], memory = address_of(frame), call_for_int(state[_GET], state[_WORKSPACE_KEY])
    if team[_WORKSPACE_BYTES] < size:
        call(state[_FREE], memory)
        memory = call_for_int(state[_ALLOCATE], PAGE_BYTES, size + PAGE_BYTES - 1 & -PAGE_BYTES)
        call(state[_SET], state[_WORKSPACE_KEY], memory)
        team[_WORKSPACE_BYTES] = size if memory else 0
    return memory


@inline
def _list_addresses(buffers: Ints, addresses: Ints) -> None:
    for i in range(buffers[0]):
        addresses[i] = pointer_at(pointer_at(buffers[_ENTRIES], buffers)[i], buffers)[_DATA]


def _enter(state: Ints, frame: Ints) -> int:
    """The handler. The call's second attribute is its key. It returns NULL, or an error for XLA."""
    if frame[_ATTRIBUTE_COUNT] != 2:  # as in XLA's question for the handler's version
        return call_for_int(state[_IN_PYTHON], frame, 0)
    key = pointer_at(pointer_at(pointer_at(frame[_ATTRIBUTES], frame)[1], frame)[1], frame)[0]
    entry = pointer_at(_entry(state, key), state)
    while not address_of(entry):
        outcome = call_for_int(state[_IN_PYTHON], frame, 1)
        if outcome != PUBLISHED:
            return outcome
        entry = pointer_at(_entry(state, key), state)
    pool, addresses, count = local_ints(1), local_ints(_MOST_BUFFERS), 1
    if entry[_THREADS] > 1 and _ask(frame, _POOL_SIZE, address_of(pool), 0, 1):
        count = max(min(entry[_THREADS], pool[0]), 1)
    memory = _workspace(state, frame, entry[_BYTES] + (count - 1) * entry[_THREAD_BYTES])
    if not memory:
        return call_for_int(state[_IN_PYTHON], frame, 0)
    _list_addresses(frame + _OPERANDS, addresses)
    _list_addresses(frame + _RESULTS, addresses + frame[_OPERANDS])
    run_detached(pointer_at(entry[_SETUP], entry), addresses, pointer_at(memory, entry), state[_PARALLEL_FOR], count)
    return 0


_ROUTINES = Routine(_enter), Routine(_share), Routine(_help)


class Handler:
    """A handler, at `address`. It must live as long as the process.

    `in_python(frame, may_publish)` is a C function. It runs the call itself or, if it may, calls `publish`.
    """

    def __init__(self, in_python: Any) -> None:
        libc, keys = ctypes.CDLL(None), (ctypes.c_ulong(), ctypes.c_ulong())
        for key, destructor in zip(keys, (None, libc.free), strict=True):
            if code := libc.pthread_key_create(ctypes.byref(key), destructor):
                raise OSError(code, os.strerror(code))
        self._state = np.zeros(_TABLE + _PLACES, np.int64)
        self._kept: dict[tuple[int, int, str], tuple[Any, ...]] = {}  # for good, since a thread may be running any
        self._places: dict[int, int] = {}
        self._kept_bytes = 0
        enter, share, task = (routine.address(ANY_DTYPE) for routine in _ROUTINES)
        known = {"enter": enter, "share": share, "state": data_address(self._state)}
        self.address, parallel_for = (
            load_llvm_text(text.format(name=name, **known), name)
            for text, name in ((_AS_HANDLER, f"hotloop_xla_{id(self)}"), (_AS_PARALLEL_FOR, f"hotloop_for_{id(self)}"))
        )
        *functions, python = (
            ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (*map(libc.__getitem__, _LIBC), in_python)
        )
        changes = ctypes.addressof(settings.changes)
        self._state[:_TABLE] = *functions, *(key.value for key in keys), python, changes, parallel_for, task
        self._publishing = threading.Lock()

    def publish(self, key: int, get_plan: Callable[[], Plan], buffers: int) -> bool:
        """Let the calls with this key, which have so many buffers, run without Python. Tells whether they can."""
        made_at, count = settings.changes.value, threads.get_num_threads()
        identity, plan = (key, count, settings.get_conv_algorithm()), get_plan()
        if plan.preparations or buffers > _MOST_BUFFERS:
            return False
        with self._publishing:
            if identity not in self._kept:
                if len(self._kept) >= _PLACES // 2 or self._kept_bytes > _MOST_KEPT_BYTES:
                    return False
                if (jobs := runner.detach(plan, buffers)) is None:
                    return False
                count = min(count, jobs.threads)
                if jobs.workspace_bytes + (count - 1) * jobs.thread_bytes > scratch.KEPT_BYTES:
                    return False
                words = key, made_at, data_address(jobs.setup), count, jobs.workspace_bytes, jobs.thread_bytes
                self._kept[identity] = np.array(words, np.int64), jobs, plan
                self._kept_bytes += plan.nbytes
            entry = self._kept[identity][0]
            entry[_MADE_AT] = made_at
            if key not in self._places:
                table = self._state[_TABLE:]
                self._places[key] = next(i % _PLACES for i in itertools.count(key) if not table[i % _PLACES])
            self._state[_TABLE + self._places[key]] = data_address(entry)
        return True
