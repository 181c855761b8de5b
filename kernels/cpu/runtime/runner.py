"""The one runner of plans on the CPU: all of a plan's steps in one compiled call, without the GIL.

`link` writes the steps as the launcher's jobs, rows of 64-bit words, and lists the words that refer to a slot, as a
linker lists relocations. A run copies the jobs to the workspace, adds each slot's address or number to its words, and
starts the jobs in turn.

The runner is the only compiled code that knows of Python. It is a builtin function, which costs a tenth of what a call
through ctypes does.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import plan
from hotloop.kernels.core.devices import DATA_FIELD, data_address
from hotloop.kernels.core.integers import round_up
from hotloop.kernels.core.plan import Plan, Program, check_apart
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.cpu import tuning
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine, inline
from hotloop.kernels.cpu.jit.memory import Ints, address_of, as_doubles, call, call_for_float, call_for_int, pointer_at

from . import launcher, scratch, threads
from .launcher import JOB_GIVE_WAY, JOB_PARALLEL_FOR, JOB_THREADS

# The builtin's `self` is an array: these words, the jobs, the relocations, and the pairs of slots that must be apart.
_API = (
    "PyLong_AsLongLong", "PyFloat_AsDouble", "PyErr_Occurred", "PyErr_BadArgument", "PyEval_SaveThread",
    "PyEval_RestoreThread", "Py_IncRef",
)  # fmt: skip
_AS_INT, _AS_FLOAT, _FAILED, _REFUSE, _RELEASE, _ACQUIRE, _KEEP = range(len(_API))
_NONE, _TRUE, _RUN, _GIVE_WAY, _COUNT, _JOB_WORDS, _RELOCATIONS, _PAIRS, _HEADER = range(len(_API), len(_API) + 9)
_SLOTS, _WORKSPACE, _PARALLEL_FOR, _THREADS, _KNOWN_APART = range(5)  # the builtin's arguments
_INT, _FLOAT, _ADDRESS, _IN_WORKSPACE = range(4)  # what a relocation takes from its slot, unless it needs none
_DATA = DATA_FIELD // 8  # the word of an array that holds its address, and of a list that holds its length
_ITEMS = _DATA + 1
_METH_FASTCALL = 0x80


@inline
def _run_jobs(setup: Ints, job: Ints, parallel_for: int, most_threads: int) -> None:
    while job[0]:  # each job is preceded by its length, and a length of 0 ends them
        length, job = job[0], job + 1
        job[JOB_PARALLEL_FOR], job[JOB_THREADS] = parallel_for, min(job[JOB_THREADS], most_threads)
        job[JOB_GIVE_WAY] = setup[_GIVE_WAY]
        call(setup[_RUN], job, length)
        job += length


@inline
def run_detached(setup: Ints, values: Ints, job: Ints, parallel_for: int, most_threads: int) -> None:
    """Run a `Detached` plan's jobs on these addresses and numbers. `job` is the workspace."""
    for i in range(setup[_JOB_WORDS]):
        job[i] = setup[_HEADER + i]
    relocation = setup + (_HEADER + setup[_JOB_WORDS])
    for _ in range(setup[_RELOCATIONS]):
        job[relocation[0]] += address_of(job) if relocation[2] == _IN_WORKSPACE else values[relocation[1]]
        relocation += 3
    _run_jobs(setup, job, parallel_for, most_threads)


def _enter(self: Ints, args: Ints, count: int) -> int:
    """The builtin's body, which relocates the jobs and runs them.

    It returns None; or True, without running, if two operands may overlap; or NULL, with an exception set.
    """
    setup = pointer_at(self[_DATA], self)
    if count != _KNOWN_APART + 1 or pointer_at(args[_SLOTS], args)[_DATA] != setup[_COUNT]:
        call(setup[_REFUSE])
        return 0
    slots = pointer_at(pointer_at(args[_SLOTS], args)[_ITEMS], args)
    relocation = setup + (_HEADER + setup[_JOB_WORDS])
    pair = relocation + 3 * setup[_RELOCATIONS]
    for _ in range(0 if args[_KNOWN_APART] == setup[_TRUE] else setup[_PAIRS]):
        distance = pointer_at(slots[pair[0]], args)[_DATA] - pointer_at(slots[pair[1]], args)[_DATA]
        if pair[2] < distance < pair[3] and distance != pair[4]:
            call(setup[_KEEP], setup[_TRUE])
            return setup[_TRUE]
        pair += 5
    job = pointer_at(pointer_at(args[_WORKSPACE], args)[_DATA], args)
    for i in range(setup[_JOB_WORDS]):
        job[i] = setup[_HEADER + i]
    for _ in range(setup[_RELOCATIONS]):
        place, argument = relocation[0], slots[relocation[1]]
        if relocation[2] == _IN_WORKSPACE:
            job[place] += address_of(job)
        elif relocation[2] == _ADDRESS:
            job[place] += pointer_at(argument, args)[_DATA]
        elif relocation[2] == _INT:
            job[place] = call_for_int(setup[_AS_INT], argument)
        else:
            as_doubles(job)[place] = call_for_float(setup[_AS_FLOAT], argument)
        relocation += 3
    parallel_for = call_for_int(setup[_AS_INT], args[_PARALLEL_FOR])
    most_threads = call_for_int(setup[_AS_INT], args[_THREADS])
    if call_for_int(setup[_FAILED]):
        return 0
    state = call_for_int(setup[_RELEASE])
    _run_jobs(setup, job, parallel_for, most_threads)
    call(setup[_ACQUIRE], state)
    call(setup[_KEEP], setup[_NONE])
    return setup[_NONE]


_ENTER = Routine(_enter)


@functools.cache
def _builtin_maker() -> Callable[[Any], Callable[..., Any]]:
    """A function that makes the builtin for a given `self`."""
    probe = ctypes.c_int64()
    if data_address(probe) != ctypes.addressof(probe):
        raise RuntimeError("hotloop needs CPython's layout of ctypes objects, which this interpreter does not have")
    name = ctypes.create_string_buffer(b"plan")
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(name), _ENTER.address(ANY_DTYPE), _METH_FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition)))  # a PyMethodDef must outlive its functions
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda self: new(definition, self, None)


@functools.cache
def _fixed_words() -> list[Any]:
    api = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _API]
    return [*api, id(None), id(True), launcher.RUN.address(ANY_DTYPE), threads.GIVE_WAY or 0]


def bits_of(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


class Detached(NamedTuple):
    """What compiled code needs to run a plan without Python."""

    setup: np.ndarray[Any, Any]  # for `run_detached`
    plan: Plan  # which keeps alive all that the setup refers to
    pairs: list[list[int]]  # the arrays that must be apart: their places among the values, and `Apart.conflicts`
    threads: int  # the most that are worth waking
    workspace_bytes: int  # on one thread
    thread_bytes: int  # for each further thread


class CountedSchedule(launcher.Schedule):
    """A schedule whose numbers of items may change from run to run.

    They are the step's last argument: a table with the number for each of the four phases, and then the iterations.
    """


class _Linked:
    """A plan's jobs. The workspace holds their copy, the temporaries in use, and the running job's shared memory.

    Last comes each thread's scratch, which is in the same place for all jobs, and so stays in that thread's cache.
    """

    def __init__(self, program: Program) -> None:
        self._apart = program.apart
        self._constants: list[Any] = []  # the tables and structs whose addresses the jobs hold
        self._words: list[int] = []
        self._relocations: list[int] = []
        tables = [argument for step in program.steps for argument in step.arguments if isinstance(argument, tuple)]
        tables_at = sum(launcher.JOB_HEAD + len(step.arguments) + 2 for step in program.steps) + 1
        self._temporaries_at = round_up(8 * (tables_at + sum(map(len, tables))), 4 * tuning.LINE_BYTES)
        counts, shared, private = zip(*(launcher.needs(step.launch[2]) for step in program.steps), strict=True)
        starts = [self._temporaries_at + live_bytes for live_bytes in program.live_bytes]
        threads_at = max(map(operator.add, starts, shared))
        self.threads, self._keeps_workspace = max(counts), program.keeps_workspace
        self._bytes, self._thread_bytes = threads_at + max(private), launcher.thread_distance(max(private))
        for ((kernel, variant, schedule), arguments), job_memory_at in zip(program.steps, starts, strict=True):
            self._words.append(launcher.JOB_HEAD + len(arguments) + 1)
            head_at = len(self._words)
            self._words += launcher.job_head(kernel, variant, schedule, threads_at - job_memory_at, self._thread_bytes)
            self._constants.append(schedule)
            for parameter, argument in zip(kernel.parameters[1:], arguments, strict=True):
                if isinstance(argument, tuple):
                    self._refer(None, _IN_WORKSPACE, 8 * tables_at)
                    tables_at += len(argument)
                else:
                    self._add(argument, parameter is float)
            if isinstance(schedule, CountedSchedule):
                self._words[head_at + launcher.JOB_SCHEDULE] = self._words[-1]
                self._relocations += head_at + launcher.JOB_SCHEDULE, 0, _IN_WORKSPACE
            self._refer(None, _IN_WORKSPACE, job_memory_at)
        self._words.append(0)
        for table in tables:
            for entry in table:
                self._add(entry, False)
        pairs = [
            word
            for pair in program.apart
            for word in (*(view.slot.index for view in (pair.written, pair.other)), *pair.conflicts())
        ]
        sizes = program.slot_count, len(self._words), len(self._relocations) // 3, len(program.apart)
        self._start = _builtin_maker()(
            np.array([*_fixed_words(), *sizes, *self._words, *self._relocations, *pairs], np.int64)
        )
        del self._words, self._relocations

    def _refer(self, slot: int | None, kind: int, addend: int = 0) -> None:
        self._relocations += len(self._words), slot or 0, kind
        self._words.append(addend)

    def _add(self, value: Any, is_real: bool) -> None:
        """Append the word for a kernel's argument, or for an entry of a table."""
        if isinstance(value, Scalar):
            self._refer(value.slot.index, _FLOAT if is_real else _INT)
        elif isinstance(value, View) and value.slot.index is None:
            self._refer(None, _IN_WORKSPACE, self._temporaries_at + value.slot.offset + value.offset)
        elif isinstance(value, View):
            self._refer(value.slot.index, _ADDRESS, value.offset)
        elif isinstance(value, np.ndarray | ctypes.Structure):
            self._constants.append(value)
            self._words.append(data_address(value))
        else:
            self._words.append(bits_of(value) if is_real else int(value or 0))

    def run(self, slots: list[Any], known_apart: bool = False) -> None:
        count, parallel_for, gate = 1, 0, None
        if self.threads > 1 and (usable := min(self.threads, threads.usable_count())) > 1:
            pool = threads.pool()
            if pool.gate is None or pool.gate.acquire(blocking=False):
                count, parallel_for, gate = min(usable, pool.most_threads), pool.parallel_for, pool.gate
        try:
            size = self._bytes + (count - 1) * self._thread_bytes
            workspace = scratch.borrow(size) if self._keeps_workspace else scratch.fresh(size)
            refused = self._start(slots, workspace, parallel_for, count, known_apart)
        finally:
            if gate is not None:
                gate.release()
        if refused:  # two spans meet, but the elements in them may still interleave
            check_apart(self._apart, slots)
            self.run(slots, True)

    def detached(self, made: Plan, given: int, place_of: Callable[[int, bool], int]) -> Detached:
        """The jobs for new values in the first so many slots. What the other slots hold is written into them."""
        setup, slots = self._start.__self__.copy(), [None] * given + made.constants  # type: ignore[attr-defined]
        words, relocations, kept = setup[_HEADER:], setup[_HEADER + setup[_JOB_WORDS] :], 0
        pairs = [
            [place_of(written, False), place_of(other, False), *conflicts]
            for written, other, *conflicts in relocations[3 * setup[_RELOCATIONS] :].reshape(-1, 5).tolist()
            if max(written, other) < given  # no caller can reach a constant
        ]
        for place, slot, kind in relocations[: 3 * setup[_RELOCATIONS]].reshape(-1, 3).tolist():
            if kind == _IN_WORKSPACE or slot < given:
                source = 0 if kind == _IN_WORKSPACE else place_of(slot, kind == _FLOAT)
                relocations[3 * kept : 3 * kept + 3] = place, source, kind
                kept += 1
            elif kind == _ADDRESS:
                words[place] += data_address(slots[slot])
            else:
                words[place] = bits_of(slots[slot]) if kind == _FLOAT else slots[slot]
        setup[_RELOCATIONS] = kept
        return Detached(setup, made, pairs, self.threads, self._bytes, self._thread_bytes)

    def run_on_one_thread(self, slots: list[Any]) -> None:
        """`run` for small work, in the usual case that the thread's kept workspace is large enough."""
        workspace = scratch.arena.memory
        if len(workspace) < self._bytes or self._start(slots, workspace, 0, 1, False):
            self.run(slots)


def link(program: Program) -> Callable[[list[Any]], None]:
    """The function that runs a plan's steps on the slots of one run."""
    linked = _Linked(program)
    return linked.run if linked.threads > 1 or plan.SEPARATE_BUFFERS else linked.run_on_one_thread


def detach(made: Plan, given: int, place_of: Callable[[int, bool], int] = lambda slot, _: slot) -> Detached | None:
    """A plan that is given so many slots, for a caller without Python; or None if each of its runs needs Python.

    `place_of(slot, is_real)` is where the caller's values have a slot's address or integer, or its float64.
    """
    linked = getattr(made.launch, "__self__", None)
    if made.preparations or not isinstance(linked, _Linked):
        return None
    return linked.detached(made, given, place_of)
