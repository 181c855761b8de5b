"""The one place where threads are used.

A kernel is a serial function of one work item. Items are grouped in phases: those of a phase may run in any order on
any thread, and a phase starts when the one before it has ended. Each thread starts on its own share of the items, so
that it meets the data that it had in the last launch, and then helps the others. An item owns its outputs, so the
result does not depend on who ran it.

Phase 1 may be run for many laps, such as the steps of a sequence. The threads then stay in one parallel region, and
wait there until a lap's items have ended. They never wait for a thread as such, so one that is late holds up nobody.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.compiler import DType, Routine, inline
from hotloop.kernels.cpu.jit.memory import (
    I32,
    I64,
    Ints,
    Ptr,
    Struct,
    address_of,
    call,
    call_llvm,
    local_ints,
    numba_type,
    pointer_at,
    primitive,
    struct,
)
from hotloop.kernels.cpu.tuning import LINE_BYTES, THREAD_WORK

from . import scratch, threads
from .builtin import ANY_DTYPE, MOST_ARGUMENTS, builtin, word


class Item(NamedTuple):
    """A kernel's first argument: which work is to be done, and with what memory."""

    phase: int
    lap: int
    number: int
    scratch: Ptr  # the running thread's own; nothing in it lasts from one item to the next
    shared: Ptr  # common to all items of the launch: how one phase hands results to the next


@struct
class Schedule(Struct):
    """What a launch consists of. A phase without items is skipped."""

    first: int  # the number of items in phase 0
    second: int
    third: int
    fourth: int
    laps: int  # how often phase 1 is run, if more than once
    scratch_bytes: int
    shared_bytes: int
    work: int  # roughly, vector instructions in all: decides how many threads are worth waking


_PHASES, _LAPS = 4, Schedule.laps.offset // 8  # type: ignore[attr-defined]
PAGE_BYTES = 4096
_SPINS = 1000  # tens of microseconds, after which a waiting thread offers its core to others

# A job is a row of 64-bit words: these, the kernel's own arguments, and the address of its memory. That holds the
# shared bytes, a cache line that counts the items which have ended, and for each thread a line that counts the items
# taken from its share, and then its scratch.
_ENTRY, _WORKER, _GIVE_WAY, _SCHEDULE, _PARALLEL_FOR, _THREADS, _SHARED_BYTES, _THREAD_BYTES, _ARGUMENTS = range(9)
HEAD = int, int, int, Schedule, int, int, int, int
_MEMORY = _PARALLEL_FOR  # `_run` moves the memory's address here, where the threads find it


@primitive
def _read(_: Any, counter: Any) -> Any:
    """`counter[0]`, and with it all that its writers did before they wrote."""
    return types.int64(counter), lambda c, b, s, args: b.load_atomic(args[0], "acquire", 8)


@primitive
def _add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda c, b, s, args: b.atomic_rmw("add", *args, "release")


@primitive
def _advance(_: Any, counter: Any, seen: Any) -> Any:
    """Atomically add 1 to `counter[0]` if it still is `seen`, and tell whether it was."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(*args, builder.add(args[1], I64(1)), "monotonic"), 1)

    return types.boolean(counter, types.int64), emit


@primitive
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        if target.IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@primitive
def _int32(_: Any, value: Any) -> Any:
    return types.int32(types.int64), lambda c, b, s, args: b.trunc(args[0], I32)


@primitive
def _swap_float_mode(_: Any, keep: Any, add: Any) -> Any:
    """Set this thread's floating-point control word to `old & keep | add`, and return `old`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        def changed(old: ir.Value) -> ir.Value:
            return builder.or_(builder.and_(old, args[0]), args[1])

        if target.IS_X86:
            slot = cgutils.alloca_once(builder, I32)
            call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
            old = builder.zext(builder.load(slot), I64)
            builder.store(builder.trunc(changed(old), I32), slot)
            call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
            return old
        if target.IS_ARM:
            old = call_llvm(builder, "llvm.aarch64.get.fpcr", I64)
            call_llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), changed(old))
            return old
        return I64(0)

    return types.int64(types.int64, types.int64), emit


_FLUSH_SUBNORMALS = 0x8040 if target.IS_X86 else 1 << 24  # FTZ and DAZ in MXCSR; FZ in FPCR


@inline
def _own_memory(job: Ints, thread: int) -> Ints:
    return pointer_at(job[_MEMORY] + job[_SHARED_BYTES] + thread * job[_THREAD_BYTES], job)


@inline
def _ended(job: Ints) -> Ints:
    return pointer_at(job[_MEMORY] + job[_SHARED_BYTES] - LINE_BYTES, job)


@inline
def _run_items(job: Ints, phase: int, lap: int, thread: int, first: int, stop: int) -> None:
    private = address_of(_own_memory(job, thread)) + LINE_BYTES
    call(job[_ENTRY], job + _ARGUMENTS, phase, lap, first, stop, private, job[_MEMORY])


@inline
def _take_items(job: Ints, phase: int, lap: int, thread: int, count: int, items: int) -> int:
    """Run items until none is left in any share. Returns how many."""
    done = 0
    for k in range(thread, thread + count):
        owner = k % count
        counter, first = _own_memory(job, owner), items * owner // count
        share = items * (owner + 1) // count - first
        taken = _read(counter)
        while taken < (lap + 1) * share:
            if _advance(counter, taken):
                item = first + taken - lap * share
                _run_items(job, phase, lap, thread, item, item + 1)
                done += 1
            taken = _read(counter)
    return done


def _worker(arrays: Ints, dimensions: Ints, steps: Ints, turn: Ints) -> None:
    """What the pool runs on each thread, as a NumPy gufunc whose one "address" is the thread's number."""
    job, phase, count, laps, thread = pointer_at(turn[0], turn), turn[1], turn[2], turn[3], arrays[0]
    items = pointer_at(job[_SCHEDULE], job)[phase]
    mode = _swap_float_mode(-1, _FLUSH_SUBNORMALS)
    for lap in range(laps):
        done, spins = _take_items(job, phase, lap, thread, count, items), 0
        if lap < laps - 1:
            _add(_ended(job), done)
            while _read(_ended(job)) < (lap + 1) * items:
                spins += 1
                if spins > _SPINS and job[_GIVE_WAY]:
                    call(job[_GIVE_WAY])
                _pause()
    _swap_float_mode(0, mode)


def _run(job: Ints, words: int) -> None:
    """Run the phases of a job in turn."""
    turn, gufunc, parallel_for = local_ints(4), local_ints(3), job[_PARALLEL_FOR]
    job[_MEMORY], schedule = job[words - 1], pointer_at(job[_SCHEDULE], job)
    for phase in range(_PHASES):
        count, laps = min(job[_THREADS], schedule[phase]), max(schedule[_LAPS], 1) if phase == 1 else 1
        if count > 1:
            for thread in range(count):
                _own_memory(job, thread)[0] = 0
            _ended(job)[0] = 0
            turn[0], turn[1], turn[2], turn[3] = address_of(job), phase, count, laps
            gufunc[0], gufunc[1], gufunc[2] = 0, count, 1
            call(parallel_for, job[_WORKER], gufunc, gufunc + 1, gufunc + 2, turn, 0, 1, _int32(count))
        elif count == 1:
            mode = _swap_float_mode(-1, _FLUSH_SUBNORMALS)
            for lap in range(laps):
                _run_items(job, phase, lap, 0, 0, schedule[phase])
            _swap_float_mode(0, mode)


def _run_each(given: Ints, words: int) -> None:
    """Run the jobs of a `Series`. Each is preceded by its length, and a length of 0 ends them."""
    run, row, job = given[0], pointer_at(given[1], given), local_ints(MOST_ARGUMENTS)
    while row[0]:
        for i in range(row[0]):
            job[i] = row[1 + i]
        job[_PARALLEL_FOR], job[_THREADS], job[row[0] - 1] = given[2], min(job[_THREADS], given[3]), given[4]
        call(run, job, row[0])
        row += 1 + row[0]


POOL_WORKER, RUN, _RUN_EACH = Routine(_worker), Routine(_run), Routine(_run_each)


def _memory_bytes(schedule: Schedule) -> tuple[int, int]:
    """For all threads, and for each."""
    return schedule.shared_bytes + 2 * LINE_BYTES - 1 & -LINE_BYTES, LINE_BYTES + schedule.scratch_bytes


def _apart(own: int) -> int:
    """The distance between two threads' memory, which keeps their prefetchers apart."""
    return own + PAGE_BYTES - 1 & -PAGE_BYTES


class _Listening(threading.local):
    listener: Any = None  # a `replay.Recording`, which is told of this thread's launches


listening = _Listening()


class Kernel(Routine):
    """Decorates `function(item: Item, ...)`, whose other parameters are pointers, `int`, `float` or structs.

    Its C signature is `void (int64 *arguments, int64 phase, int64 lap, int64 first, int64 stop, void *scratch,
    void *shared)`, with one word for each argument; it runs the items from `first` up to `stop`.
    """

    def __init__(self, function: Callable[..., None], name: str | None = None) -> None:
        super().__init__(function, name)
        self._starters: dict[DType, Callable[..., None]] = {}

    def _starter(self, dtype: DType) -> Callable[..., None]:
        run = builtin(RUN.address(ANY_DTYPE), [*HEAD, *self.parameters[1:], Ptr])
        addresses = self.address(dtype), POOL_WORKER.address(ANY_DTYPE), threads.GIVE_WAY
        self._starters[dtype] = functools.partial(run, *addresses)
        return self._starters[dtype]

    def launch(self, dtype: DType, schedule: Schedule, *args: Any) -> None:
        """Run every item. Pass an array, or None, for a pointer."""
        start = self._starters.get(dtype) or self._starter(dtype)
        if listening.listener is not None:
            listening.listener.launched(self, dtype, schedule, args)
        shared, own = _memory_bytes(schedule)
        count = schedule.work // THREAD_WORK
        if count > 1 and (count := min(count, threads.usable_count())) > 1:
            _, parallel_for, most, gate = threads.pool()
            count, step = min(count, most), _apart(own)
            if gate is None or gate.acquire(blocking=False):
                try:
                    return start(
                        schedule, parallel_for, count, shared, step, *args, scratch.borrow(shared + count * step)
                    )
                finally:
                    if gate is not None:
                        gate.release()
        return start(schedule, 0, 1, shared, own, *args, scratch.borrow(shared + own))

    def prepared(self, dtype: DType, schedule: Schedule, *args: Any) -> Callable[..., None]:
        """`launch` as a function of the remaining arguments, to be kept: small work then starts sooner."""
        launch = functools.partial(self.launch, dtype, schedule, *args)
        if schedule.work >= 2 * THREAD_WORK:
            return launch
        shared, own = _memory_bytes(schedule)
        start = functools.partial(self._starters.get(dtype) or self._starter(dtype), schedule, 0, 1, shared, own, *args)
        size = shared + own
        return lambda *rest: launch(*rest) if listening.listener else start(*rest, scratch.borrow(size))

    def signature(self, real: types.Float) -> Any:
        item = types.NamedTuple([numba_type(p, real) for p in inspect.get_annotations(Item).values()], Item)
        return types.void(item, *(numba_type(p, real) for p in self.parameters[1:]))

    def emit_entry(self, context: Any, module: ir.Module, real: types.Float, call_body: Callable[..., Any]) -> None:
        item_type, *own = self.signature(real).args
        reals = context.get_value_type(real).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, I64, I64, reals, reals])
        function = ir.Function(module, kind, self.symbol(real))
        builder = ir.IRBuilder(function.append_basic_block())
        words, phase, lap, first, stop, private, shared = function.args

        def argument(index: int, kind: types.Type) -> ir.Value:
            word = builder.load(builder.gep(words, [I64(index)]))
            if kind == types.float64:
                return builder.bitcast(word, ir.DoubleType())
            return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

        args = [argument(index, kind) for index, kind in enumerate(own)]
        with cgutils.for_range(builder, stop, start=first) as loop:
            call_body(
                builder, [context.make_tuple(builder, item_type, [phase, lap, loop.index, private, shared]), *args]
            )
        builder.ret_void()


class Series:
    """Launches that are written down once, and then run in one call. It keeps no argument alive."""

    def __init__(self) -> None:
        self._table = np.zeros(1, np.int64)
        self._most = [1, 0, 0]  # threads that are worth waking, shared bytes, and bytes for a thread
        self._start = functools.partial(
            builtin(_RUN_EACH.address(ANY_DTYPE), [int, Ints, int, int, Ptr]), RUN.address(ANY_DTYPE)
        )

    def add(self, kernel: Kernel, dtype: DType, schedule: Schedule, *args: Any) -> None:
        shared, own = _memory_bytes(schedule)
        needs = max(schedule.work // THREAD_WORK, 1), shared, _apart(own)
        head = kernel.address(dtype), POOL_WORKER.address(ANY_DTYPE), threads.GIVE_WAY, schedule, 0, *needs
        job = [word(*pair) for pair in zip([*HEAD, *kernel.parameters[1:], Ptr], [*head, *args, None], strict=True)]
        self._table = np.concatenate([self._table[:-1], [len(job), *job, 0]])
        self._most = list(map(max, self._most, needs))

    def run(self) -> None:
        count, shared, own = self._most
        if count > 1 and (count := min(count, threads.usable_count())) > 1:
            _, parallel_for, most, gate = threads.pool()
            if gate is None or gate.acquire(blocking=False):
                try:
                    return self._start(
                        self._table, parallel_for, min(count, most), scratch.borrow(shared + count * own)
                    )
                finally:
                    if gate is not None:
                        gate.release()
        return self._start(self._table, 0, 1, scratch.borrow(shared + own))
