"""The compiled half of the handler for XLA's foreign calls, which runs plans without Python and on XLA's threads.

A handler in Python would wait for the GIL, for milliseconds if another thread is busy. And OpenMP's idle threads would
spin on the cores that XLA needs for its next operation. So the bridge's Python half is asked only for a call's plan,
which it puts into `detached`'s table under the call's key. This half is here so that the disk cache keeps its code.

The offsets are in 64-bit words, within the structs of `xla/ffi/api/c_api.h`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hotloop.kernels.core import settings
from hotloop.kernels.core.devices import data_address
from hotloop.kernels.core.plan import Plan
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine, inline, load_llvm_text
from hotloop.kernels.cpu.jit.memory import Ints, address_of, call, call_for_int, local_ints, pointer_at

from . import detached, runner, scratch, threads
from .detached import ALLOCATE, GET, SET, SETUP, THREADS, acquire, atomic_add, atomic_exchange, release
from .runner import run_detached

IS_SUPPORTED = detached.IS_SUPPORTED
PUBLISHED = 1  # what the Python half returns, in place of an error or NULL, once the table has the call's plan

_API, _CONTEXT, _OPERANDS, _RESULTS, _ATTRIBUTE_COUNT, _ATTRIBUTES = 2, 3, 7, 12, 17, 20  # in a call frame
_ENTRIES, _DATA = 2, 3  # from a list's length to its buffers; and in a buffer
_DESTROY_ERROR, _SCHEDULE, _POOL_SIZE = 8, 17, 18  # in the API

_TABLE, _GIVE_WAY, _TEAM_KEY, _IN_PYTHON, _PARALLEL_FOR, _HELP, _STATE_WORDS = range(7)  # a handler's state
# Each calling thread has a team. That is never freed, since XLA may start a helper long after its work is done.
_TICKETS, _RETURNED, _WORKER, _TURN, _FRAME = range(5)
_TEAM_BYTES, _MOST_BUFFERS, _SPINS = 64, 64, 1000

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


@inline
def _team(state: Ints) -> Ints:
    return pointer_at(call_for_int(pointer_at(state[_TABLE], state)[GET], state[_TEAM_KEY]), state)


@inline
def _work(team: Ints, thread: int) -> None:
    number = local_ints(1)
    number[0] = thread
    call(team[_WORKER], number, 0, 0, team[_TURN])


def _help(team: Ints) -> None:
    """A task on XLA's pool. It joins the team's phase if a ticket is left, which is then its thread's number."""
    ticket = atomic_add(team + _TICKETS, -1)
    if ticket > 0:
        _work(team, ticket)
        atomic_add(team + _RETURNED, 1)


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
    team = _team(state)
    team[_WORKER], team[_TURN], team[_RETURNED] = worker, turn, 0
    atomic_exchange(team + _TICKETS, count - 1)
    for _ in range(count - 1):
        _ask(pointer_at(team[_FRAME], team), _SCHEDULE, state[_HELP], address_of(team), 2)
    _work(team, 0)
    joined, spins = count - 1 - max(atomic_exchange(team + _TICKETS, 0), 0), 0
    while atomic_add(team + _RETURNED, 0) < joined:
        spins += 1
        if spins > _SPINS:
            call(state[_GIVE_WAY])


@inline
def _ready_team(state: Ints, frame: Ints) -> bool:
    """Ready this thread's team for a call. Returns False if there is no memory."""
    table, team = pointer_at(state[_TABLE], state), _team(state)
    if not address_of(team):
        team = pointer_at(call_for_int(table[ALLOCATE], _TEAM_BYTES, _TEAM_BYTES), state)
        if not address_of(team):
            return False
        team[_TICKETS] = 0
        call(table[SET], state[_TEAM_KEY], team)
    team[_FRAME] = address_of(frame)
    return True


@inline
def _list_addresses(buffers: Ints, addresses: Ints) -> None:
    for i in range(buffers[0]):
        addresses[i] = pointer_at(pointer_at(buffers[_ENTRIES], buffers)[i], buffers)[_DATA]


def _enter(state: Ints, frame: Ints) -> int:
    """The handler. The call's second attribute is its key. It returns NULL, or an error for XLA."""
    if frame[_ATTRIBUTE_COUNT] != 2:  # as in XLA's question for the handler's version
        return call_for_int(state[_IN_PYTHON], frame, 0)
    table = pointer_at(state[_TABLE], state)
    key = pointer_at(pointer_at(pointer_at(frame[_ATTRIBUTES], frame)[1], frame)[1], frame)
    entry = acquire(table, key, 1)
    while not address_of(entry):
        outcome = call_for_int(state[_IN_PYTHON], frame, 1)
        if outcome != PUBLISHED:
            return outcome
        entry = acquire(table, key, 1)
    pool, addresses, count = local_ints(1), local_ints(_MOST_BUFFERS), 1
    if entry[THREADS] > 1 and _ask(frame, _POOL_SIZE, address_of(pool), 0, 1):
        count = max(min(entry[THREADS], pool[0]), 1)
    memory = detached.workspace(table, detached.workspace_bytes(entry, count))
    is_ready = address_of(memory) != 0 and _ready_team(state, frame)
    if is_ready:
        _list_addresses(frame + _OPERANDS, addresses)
        _list_addresses(frame + _RESULTS, addresses + frame[_OPERANDS])
        run_detached(pointer_at(entry[SETUP], entry), addresses, memory, state[_PARALLEL_FOR], count)
    release(table, entry)
    return 0 if is_ready else call_for_int(state[_IN_PYTHON], frame, 0)


_ROUTINES = Routine(_enter), Routine(_share), Routine(_help)


class Handler:
    """A handler, at `address`. It must live as long as the process.

    `in_python(frame, may_publish)` is a C function. It runs the call itself or, if it may, calls `publish`.
    """

    def __init__(self, in_python: Any) -> None:
        self._state, self._table = np.zeros(_STATE_WORDS, np.int64), detached.table()
        enter, share, task = (routine.address(ANY_DTYPE) for routine in _ROUTINES)
        known = {"enter": enter, "share": share, "state": data_address(self._state)}
        self.address, parallel_for = (
            load_llvm_text(text.format(name=name, **known), name)
            for text, name in ((_AS_HANDLER, f"hotloop_xla_{id(self)}"), (_AS_PARALLEL_FOR, f"hotloop_for_{id(self)}"))
        )
        python, give_way = detached.c_address(in_python), threads.GIVE_WAY or 0
        self._state[:] = self._table.address, give_way, detached.thread_key(), python, parallel_for, task

    def publish(self, key: int, get_plan: Callable[[], Plan], buffers: int) -> bool:
        """Let the calls with this key, which have so many buffers, run without Python. Tells whether they can."""
        made_at, count = settings.changes.value, threads.get_num_threads()
        if buffers > _MOST_BUFFERS or (jobs := runner.detach(get_plan(), buffers)) is None:
            return False
        count = min(count, jobs.threads)
        if jobs.workspace_bytes + (count - 1) * jobs.thread_bytes > scratch.KEPT_BYTES:
            return False
        self._table.publish([key], made_at, jobs, count)
        return True
