"""Handing an exception from Python to the `@njit` code that has called it, as if that code had raised it.

Numba's threads lose the exceptions of a `prange` loop. So a call in one stands between `start_catching` and
`defer_caught`, which leaves its exception in a *cell* on the stack of the loop's function, for `raise_from_cell`.
"""

import ctypes
import pickle
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils
from numba.core.runtime import _nrt_python
from numba.extending import intrinsic

_WORD = ir.IntType(64)
_NOTHING_RAISED = 1  # in place of the address of a description


class _Description(ctypes.Structure):
    """Numba's `excinfo`, for an exception with run-time arguments. Numba frees it when it raises the exception."""

    _fields_ = (
        ("pickled", ctypes.c_void_p),  # the class, the constant arguments and the place in the source
        ("pickled_bytes", ctypes.c_int32),
        ("data", ctypes.c_void_p),
        ("tuple_from_data", ctypes.c_void_p),
        ("is_allocated", ctypes.c_int32),
    )


def described(error: BaseException) -> int:
    """The address of a new description. All its arguments count as constant, so its tuple is `PyTuple_New(0)`."""
    try:
        pickled = pickle.dumps((type(error), error.args, None))
    except Exception:
        pickled = pickle.dumps((RuntimeError, (repr(error),), None))
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(_nrt_python.c_helpers["Allocate"])
    address = allocate((size := ctypes.sizeof(_Description)) + len(pickled))
    new_tuple = ctypes.cast(ctypes.pythonapi.PyTuple_New, ctypes.c_void_p)
    ctypes.memmove(address, bytes(_Description(address + size, len(pickled), None, new_tuple, 1)), size)
    ctypes.memmove(address + size, pickled, len(pickled))
    return address


def emit_raise(context: Any, builder: ir.IRBuilder, description: ir.Value) -> None:
    """Raise the exception whose description is at this address. Within a `try`, the code goes on, as after any call."""
    pointer = builder.inttoptr(description, callconv.excinfo_ptr_t)
    status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, pointer)
    context.call_conv.return_status_propagate(builder, status)


def is_in_prange(builder: ir.IRBuilder) -> bool:
    """Whether the code that is being written is the body of a loop that Numba has made parallel."""
    return "numba_parfor_gufunc" in builder.function.name


@intrinsic  # type: ignore[untyped-decorator]
def start_catching(_: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if is_in_prange(builder):
            raised = context.call_conv._get_excinfo_argument(builder.function)
            builder.store(builder.inttoptr(_WORD(_NOTHING_RAISED), callconv.excinfo_ptr_t), raised)
            context.call_conv.set_try_status(builder)

    return types.void(), emit


def _emit_defer(context: Any, builder: ir.IRBuilder, description: ir.Value, cell: ir.Value) -> None:
    """End a thread's part of the loop, and leave the exception in the cell if it is the first."""
    with builder.if_then(cgutils.is_null(builder, description)):  # object mode has set Python's own error
        context.call_conv.return_exc(builder)
    address = builder.ptrtoint(description, _WORD)
    outcome = builder.cmpxchg(builder.inttoptr(cell, _WORD.as_pointer()), _WORD(0), address, "acq_rel", "acquire")
    with builder.if_then(builder.not_(builder.extract_value(outcome, 1))):
        is_allocated = builder.extract_value(builder.load(description), callconv.ALLOC_FLAG_IDX)
        with builder.if_then(cgutils.is_not_null(builder, is_allocated)):
            context.nrt.free(builder, builder.bitcast(description, cgutils.voidptr_t))
    context.call_conv.return_native_none(builder)


@intrinsic  # type: ignore[untyped-decorator]
def defer_caught(_: Any, cell: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if is_in_prange(builder):
            description = context.call_conv.check_try_status(builder).excinfo
            context.call_conv.unset_try_status(builder)
            has_raised = builder.icmp_unsigned("!=", builder.ptrtoint(description, _WORD), _WORD(_NOTHING_RAISED))
            with cgutils.if_unlikely(builder, has_raised):
                with builder.if_then(builder.not_(context.call_conv.check_try_status(builder).in_try)):
                    _emit_defer(context, builder, description, args[0])
                emit_raise(context, builder, builder.ptrtoint(description, _WORD))  # for the user's own `try`

    return types.void(types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def new_cell(_: Any) -> Any:
    """The address of a word on the stack, which holds 0."""
    return types.int64(), lambda c, b, s, args: b.ptrtoint(cgutils.alloca_once_value(b, _WORD(0)), _WORD)


@intrinsic  # type: ignore[untyped-decorator]
def raise_from_cell(_: Any, cell: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        description = builder.atomic_rmw("xchg", builder.inttoptr(args[0], _WORD.as_pointer()), _WORD(0), "acq_rel")
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, description)):
            emit_raise(context, builder, description)

    return types.void(types.int64), emit
