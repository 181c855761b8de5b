"""The launcher, which runs a kernel's work items on threads. No other code uses threads.

A kernel is a serial function of one work item. Items are grouped in phases: those of a phase may run in any order on
any thread, and a phase starts when the one before it has ended. Each thread starts on its share of the items, whose
data its cache still holds from the last launch, and then steals work from the others. Each output belongs to one item,
so the result does not depend on which thread ran it.

Phase 1 may be run for many iterations, such as the steps of a sequence. The threads then stay in one parallel region,
and spin until an iteration's items have ended. They wait for items and never for threads, so a thread that starts late
holds up nobody.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.core.views import Scalar, View, planner_of
from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, DType, Routine, Variant, inline, real_type
from hotloop.kernels.cpu.jit.memory import (
    I32,
    I64,
    Ints,
    Ptr,
    Struct,
    address_of,
    as_ints,
    call,
    call_llvm,
    local_ints,
    numba_type,
    pointer_at,
    primitive,
    struct,
)
from hotloop.kernels.cpu.tuning import LINE_BYTES, THREAD_WORK


class Item(NamedTuple):
    """A kernel's first argument: which work is to be done, and with what memory."""

    phase: int
    lap: int  # the iteration of phase 1
    number: int
    scratch: Ptr  # private to the running thread; only what `scratch_note` describes lasts to its next item
    shared: Ptr  # common to all items of the launch: how one phase hands results to the next


@struct
class Schedule(Struct):
    """A launch's numbers of work items and its memory. A phase without items is skipped."""

    first: int  # the number of items in phase 0
    second: int
    third: int
    fourth: int
    iterations: int  # how often phase 1 is run, if more than once
    scratch_bytes: int
    shared_bytes: int
    work: int  # roughly, vector instructions in all: decides how many threads are worth waking


_PHASES, _ITERATIONS = 4, Schedule.iterations.offset // 8  # type: ignore[attr-defined]
PAGE_BYTES = 4096
_NOTE = 1  # its word in a thread's line
_SPINS = 1000  # tens of microseconds, after which a waiting thread offers its core to others

# A job is a row of 64-bit words: these, the kernel's own arguments, and the address of its memory. That holds the
# shared bytes, a cache line that counts the items which have ended, and for each thread a line that counts the items
# taken from its share and holds its note, and then its scratch.
_ENTRY, _WORKER, JOB_GIVE_WAY, JOB_SCHEDULE, JOB_PARALLEL_FOR, JOB_THREADS, _SHARED_BYTES, _THREAD_BYTES, JOB_HEAD = (
    range(9)
)
MOST_JOB_WORDS = 48
_MEMORY = JOB_PARALLEL_FOR  # `_run` moves the memory's address here, where the threads find it


@primitive
def _read(_: Any, counter: Any) -> Any:
    """Load `counter[0]` with acquire order, so that all that its writers did before is visible."""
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
        elif target.IS_ARM:  # `isb` takes about as long; `yield` does nothing on a core with one thread
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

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
def _thread_memory(job: Ints, thread: int) -> Ints:
    return pointer_at(job[_MEMORY] + job[_SHARED_BYTES] + thread * job[_THREAD_BYTES], job)


@inline
def scratch_note(item: Item) -> Ints:
    """A word of the running thread's, which is 0 when a phase starts.

    A kernel may note here what it leaves in the scratch, so that the thread's next item need not make that again.
    """
    return pointer_at(address_of(item.scratch) - LINE_BYTES, as_ints(item.scratch)) + _NOTE


@inline
def _ended(job: Ints) -> Ints:
    return pointer_at(job[_MEMORY] + job[_SHARED_BYTES] - LINE_BYTES, job)


@inline
def _run_items(job: Ints, phase: int, iteration: int, thread: int, first: int, stop: int) -> None:
    private = address_of(_thread_memory(job, thread)) + LINE_BYTES
    call(job[_ENTRY], job + JOB_HEAD, phase, iteration, first, stop, private, job[_MEMORY])


@inline
def _take_items(job: Ints, phase: int, iteration: int, thread: int, count: int, items: int) -> int:
    """Run items until none is left in any share. Returns how many."""
    done = 0
    for k in range(thread, thread + count):
        owner = k % count
        counter, first = _thread_memory(job, owner), items * owner // count
        share = items * (owner + 1) // count - first
        taken = _read(counter)
        while taken < (iteration + 1) * share:
            if _advance(counter, taken):
                item = first + taken - iteration * share
                _run_items(job, phase, iteration, thread, item, item + 1)
                done += 1
            taken = _read(counter)
    return done


def _worker(arrays: Ints, dimensions: Ints, steps: Ints, turn: Ints) -> None:
    """What the pool runs on each thread, as a NumPy gufunc whose one "address" is the thread's number."""
    job, phase, count, iterations, thread = pointer_at(turn[0], turn), turn[1], turn[2], turn[3], arrays[0]
    items = pointer_at(job[JOB_SCHEDULE], job)[phase]
    mode = _swap_float_mode(-1, _FLUSH_SUBNORMALS)
    for iteration in range(iterations):
        done, spins = _take_items(job, phase, iteration, thread, count, items), 0
        if iteration < iterations - 1:
            _add(_ended(job), done)
            while _read(_ended(job)) < (iteration + 1) * items:
                spins += 1
                if spins > _SPINS and job[JOB_GIVE_WAY]:
                    call(job[JOB_GIVE_WAY])
                _pause()
    _swap_float_mode(0, mode)


def _run(job: Ints, words: int) -> None:
    """Run the phases of a job in turn."""
    turn, gufunc, parallel_for = local_ints(4), local_ints(3), job[JOB_PARALLEL_FOR]
    job[_MEMORY], schedule = job[words - 1], pointer_at(job[JOB_SCHEDULE], job)
    for phase in range(_PHASES):
        count, iterations = min(job[JOB_THREADS], schedule[phase]), max(schedule[_ITERATIONS], 1) if phase == 1 else 1
        for thread in range(count):
            _thread_memory(job, thread)[0] = _thread_memory(job, thread)[_NOTE] = 0
        if count > 1:
            _ended(job)[0] = 0
            turn[0], turn[1], turn[2], turn[3] = address_of(job), phase, count, iterations
            gufunc[0], gufunc[1], gufunc[2] = 0, count, 1
            call(parallel_for, job[_WORKER], gufunc, gufunc + 1, gufunc + 2, turn, 0, 1, _int32(count))
        elif count == 1:
            mode = _swap_float_mode(-1, _FLUSH_SUBNORMALS)
            for iteration in range(iterations):
                _run_items(job, phase, iteration, 0, 0, schedule[phase])
            _swap_float_mode(0, mode)


POOL_WORKER, RUN = Routine(_worker), Routine(_run)


def needs(schedule: Schedule) -> tuple[int, int, int]:
    """A launch's needs: the threads that are worth waking, the bytes that they share, and the bytes of each."""
    shared = schedule.shared_bytes + 2 * LINE_BYTES - 1 & -LINE_BYTES
    return max(schedule.work // THREAD_WORK, 1), shared, LINE_BYTES + schedule.scratch_bytes


def thread_distance(thread_bytes: int) -> int:
    """The distance between two threads' memory, which keeps their prefetchers apart."""
    return thread_bytes + PAGE_BYTES - 1 & -PAGE_BYTES


def job_head(kernel: "Kernel", variant: Variant, schedule: Schedule, shared_bytes: int, thread_bytes: int) -> list[int]:
    """The words of a job before the kernel's arguments. The runner fills in the pool, and may take fewer threads."""
    code = kernel.address_for(variant), POOL_WORKER.address(ANY_DTYPE), 0
    return [*code, ctypes.addressof(schedule), 0, needs(schedule)[0], shared_bytes, thread_bytes]


class Kernel(Routine):
    """Decorates `function(item: Item, ...)`, whose other parameters are pointers, `int`, `float` or structs.

    Its C signature is `void (int64 *arguments, int64 phase, int64 iteration, int64 first, int64 stop, void *scratch,
    void *shared)`, with one word for each argument; it runs the items from `first` up to `stop`.
    """

    def add_step(self, dtype: DType, schedule: Schedule, *args: Any) -> None:
        """Add a launch of all items to the plan that the views among `args` belong to.

        A pointer takes a view, a constant array, None, or a tuple of integers and views, which it sees as a table of
        words. Each run writes such a table anew, so a kernel may count in it. A number may be a `Scalar`.

        The kernel computes as on `dtype`, in the variant that the views' dtypes make. A dtype in place of a view is a
        null pointer of that type.
        """
        reals = [arg for arg, parameter in zip(args, self.parameters[1:], strict=True) if parameter is Ptr]
        pairs = zip(self.pointers, reals, strict=True)
        stored: dict[str, Any] = {
            name: getattr(arg, "dtype", arg) for name, arg in pairs if isinstance(arg, View | np.dtype)
        }
        variant, args = self.variant(dtype, **stored), tuple([None if isinstance(a, np.dtype) else a for a in args])
        table_bytes = sum(
            8 * len(arg) if type(arg) is tuple else getattr(arg, "nbytes", 0) * (type(arg) is not View)
            for arg in args
            if not isinstance(arg, Scalar)
        )
        planner_of(args).add_step((self, variant, schedule), args, table_bytes)

    def signature(self, variant: Variant) -> Any:
        fields = [numba_type(p, real_type(variant)) for p in inspect.get_annotations(Item).values()]
        return types.void(types.NamedTuple(fields, Item), *self.parameter_types(self.parameters[1:], variant))

    def emit_entry(self, context: Any, module: ir.Module, variant: Variant, call_body: Callable[..., Any]) -> None:
        item_type, *kinds = self.signature(variant).args
        reals = context.get_value_type(real_type(variant)).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, I64, I64, reals, reals])
        function = ir.Function(module, kind, self.symbol(variant))
        builder = ir.IRBuilder(function.append_basic_block())
        words, phase, iteration, first, stop, private, shared = function.args

        def argument(index: int, kind: types.Type) -> ir.Value:
            word = builder.load(builder.gep(words, [I64(index)]))
            if kind == types.float64:
                return builder.bitcast(word, ir.DoubleType())
            return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

        args = [argument(index, kind) for index, kind in enumerate(kinds)]
        with cgutils.for_range(builder, stop, start=first) as loop:
            call_body(
                builder,
                [context.make_tuple(builder, item_type, [phase, iteration, loop.index, private, shared]), *args],
            )
        builder.ret_void()
