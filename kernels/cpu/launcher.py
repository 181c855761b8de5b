"""The one place where threads are used.

A kernel is a serial function of one work item. Items are grouped in phases: those of a phase may run in any order on
any thread, and a phase starts when the one before it has ended. Threads take items from a shared counter. An item owns
its outputs, so the result does not depend on who ran it.
"""

import ctypes
import inspect
import struct as packing
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import scratch, target, threads
from .compiler import DType, Routine, inline
from .memory import (
    I32,
    I64,
    POINTERS,
    Ints,
    Ptr,
    Struct,
    address_of,
    call,
    call_llvm,
    data_address,
    local_ints,
    numba_type,
    pointer_at,
    primitive,
    struct,
)
from .tuning import ITEM_WORK, LINE_BYTES


class Item(NamedTuple):
    """A kernel's first argument: which work is to be done, and with what memory."""

    phase: int
    number: int
    scratch: Ptr  # the running thread's own; nothing in it lasts from one item to the next
    shared: Ptr  # common to all items of the launch: how one phase hands results to the next


@struct
class Schedule(Struct):
    """What a launch consists of. A phase without items is skipped."""

    first: int  # the number of items in phase 0
    second: int
    third: int
    scratch_bytes: int
    shared_bytes: int
    work: int  # roughly, vector instructions in all: decides how many threads are worth waking


_PHASES = 3
_PAGE_BYTES = 4096

# A job is a row of 64-bit words: these, and then the kernel's own arguments.
_ENTRY, _SCHEDULE, _PARALLEL_FOR, _THREADS, _SCRATCH, _SCRATCH_STEP, _SHARED, _ARGUMENTS = range(8)


@primitive
def _take(_: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]` and return its old value."""
    return types.int64(counter), lambda c, b, s, args: b.atomic_rmw("add", args[0], I64(1), "monotonic")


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
def _drain(turn: Ints, scratch_address: int) -> None:
    """Run items until there are none left. `turn` holds the job's address, the phase, and the next item."""
    job, phase = pointer_at(turn[0], turn), turn[1]
    items = pointer_at(job[_SCHEDULE], job)[phase]
    mode = _swap_float_mode(-1, _FLUSH_SUBNORMALS)
    item = _take(turn + 2)
    while item < items:
        call(job[_ENTRY], job + _ARGUMENTS, phase, item, item + 1, scratch_address, job[_SHARED])
        item = _take(turn + 2)
    _swap_float_mode(0, mode)


def _worker(arrays: Ints, dimensions: Ints, steps: Ints, turn: Ints) -> None:
    """What the pool runs on each thread. It is called as a NumPy gufunc whose one array is the threads' scratch."""
    _drain(turn, arrays[0])


def _run(job: Ints, worker: int) -> None:
    """Run the phases of a job in turn."""
    turn, gufunc = local_ints(3), local_ints(3)
    for phase in range(_PHASES):
        turn[0], turn[1], turn[2] = address_of(job), phase, 0
        count = min(job[_THREADS], pointer_at(job[_SCHEDULE], job)[phase])
        if count > 1:
            gufunc[0], gufunc[1], gufunc[2] = job[_SCRATCH], count, job[_SCRATCH_STEP]
            call(job[_PARALLEL_FOR], worker, gufunc, gufunc + 1, gufunc + 2, turn, 0, 1, _int32(count))
        elif count == 1:
            _drain(turn, job[_SCRATCH])


_WORKER, _RUN = Routine(_worker), Routine(_run)
_ANY_DTYPE = np.dtype(np.float32)  # the launcher handles no reals, so one copy serves all kernels
_BYTES_DATA = bytes.__basicsize__ - 1


def _pointer_word(array: np.ndarray[Any, Any] | None) -> int:
    return 0 if array is None else data_address(array)


class Kernel(Routine):
    """Decorates `function(item: Item, ...)`, whose other parameters are pointers, `int`, `float` or structs.

    Its C signature is `void (int64 *arguments, int64 phase, int64 first, int64 stop, void *scratch, void *shared)`,
    with one word for each argument; it runs the items from `first` up to `stop`.
    """

    def __init__(self, function: Callable[..., None], name: str | None = None) -> None:
        super().__init__(function, name)
        own = self.parameters[1:]
        self._pack = packing.Struct("q" * _ARGUMENTS + "".join("d" if p is float else "q" for p in own)).pack
        self._to_words: list[Callable[[Any], Any]] = [
            _pointer_word if p in POINTERS else p if p in (int, float) else ctypes.addressof for p in own
        ]

    def launch(self, dtype: DType, schedule: Schedule, *args: Any) -> None:
        """Run every item. Pass an array, or None, for a pointer."""
        count = min(threads.get_num_threads(), schedule.work // ITEM_WORK)
        if count <= 1:
            return self._launch(dtype, schedule, args, 1, 0)
        parallel_for, most, gate = threads.pool()
        if gate is None:
            return self._launch(dtype, schedule, args, min(count, most), parallel_for)
        if not gate.acquire(blocking=False):
            return self._launch(dtype, schedule, args, 1, 0)
        try:
            return self._launch(dtype, schedule, args, min(count, most), parallel_for)
        finally:
            gate.release()

    def _launch(self, dtype: DType, schedule: Schedule, args: tuple[Any, ...], count: int, parallel_for: int) -> None:
        shared = -(-schedule.shared_bytes // LINE_BYTES) * LINE_BYTES
        step = -(-schedule.scratch_bytes // _PAGE_BYTES) * _PAGE_BYTES  # one core's prefetcher stays off another's
        memory = scratch.borrow(shared + count * step)
        base = data_address(memory)
        words = [to_word(arg) for to_word, arg in zip(self._to_words, args, strict=True)]
        head = self.address(dtype), ctypes.addressof(schedule), parallel_for, count, base + shared, step, base
        job = self._pack(*head, *words)
        _RUN(_ANY_DTYPE, id(job) + _BYTES_DATA, _WORKER.address(_ANY_DTYPE) if count > 1 else 0)

    def signature(self, real: types.Float) -> Any:
        item = types.NamedTuple([numba_type(p, real) for p in inspect.get_annotations(Item).values()], Item)
        return types.void(item, *(numba_type(p, real) for p in self.parameters[1:]))

    def emit_entry(self, context: Any, module: ir.Module, real: types.Float, call_body: Callable[..., Any]) -> None:
        item_type, *own = self.signature(real).args
        reals = context.get_value_type(real).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, I64, reals, reals])
        function = ir.Function(module, kind, self.symbol(real))
        builder = ir.IRBuilder(function.append_basic_block())
        words, phase, first, stop, private, shared = function.args

        def argument(index: int, kind: types.Type) -> ir.Value:
            word = builder.load(builder.gep(words, [I64(index)]))
            if kind == types.float64:
                return builder.bitcast(word, ir.DoubleType())
            return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

        args = [argument(index, kind) for index, kind in enumerate(own)]
        with cgutils.for_range(builder, stop, start=first) as loop:
            call_body(builder, [context.make_tuple(builder, item_type, [phase, loop.index, private, shared]), *args])
        builder.ret_void()
