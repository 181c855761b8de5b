"""Arrays as pointers, in plain `@njit` code.

Numba does not know that a pointer depends on an array. Left to itself, it would free the array after the last use of
its name, and with `parallel=True` drop stores that only a pointer reads or makes. This module prevents both.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, ir_utils
from numba.core.errors import TypingError
from numba.core.ir import Assign
from numba.extending import lower_cast

from hotloop.kernels.cpu.jit.memory import NarrowPointerType, PointerType
from hotloop.kernels.cpu.jit.pointers import BoolsType


def pointer_type_of(name: str, array: types.Array) -> PointerType:
    """The type of the pointer to an array's first element. Refuses an array that a pointer cannot stand for."""
    if array.layout != "C" or not array.aligned:
        remedy = "copy it with np.ascontiguousarray, or declare it as in float32[:, ::1]"
        raise TypingError(f"{name} must be a C-contiguous, aligned array, got {array}: {remedy}")
    if not isinstance(array.dtype, types.Float | types.Integer | types.Boolean):
        raise TypingError(f"{name} must be an array of reals, integers or booleans, got {array}")
    return BoolsType() if array.dtype == types.boolean else PointerType(array.dtype)


@lower_cast(types.Array, PointerType)  # type: ignore[untyped-decorator]
def _first_element(context: Any, builder: ir.IRBuilder, array: Any, pointer: Any, value: ir.Value) -> ir.Value:
    return context.make_array(array)(context, builder, value).data


def emit_lasting_pointer(context: Any, builder: ir.IRBuilder, given: Any, pointer: Any, value: ir.Value) -> ir.Value:
    """Cast to a pointer, and keep an array alive until the function returns, or this place is given another array."""
    if isinstance(given, types.Array) and context.enable_nrt:
        owner, kind = context.make_array(given)(context, builder, value).meminfo, types.MemInfoPointer(given.dtype)
        slot = cgutils.alloca_once(builder, owner.type)  # it is null when the function starts
        with builder.if_then(builder.icmp_unsigned("!=", builder.load(slot), owner), likely=False):
            context.nrt.incref(builder, kind, owner)
            context.nrt.decref(builder, kind, builder.load(slot))
            builder.store(owner, slot)
        for block in builder.function.blocks:
            if isinstance(block.terminator, ir.Ret):
                with builder.goto_block(block):
                    context.nrt.decref(builder, kind, builder.load(slot))
        emit_return = builder.ret

        def release_and_return(status: ir.Value) -> ir.Value:
            context.nrt.decref(builder, kind, builder.load(slot))
            return emit_return(status)

        builder.ret = release_and_return  # for the returns that Numba has yet to emit
    return context.cast(builder, value, given, pointer)


def _holds_pointer(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_holds_pointer, kind))
    return isinstance(kind, PointerType | NarrowPointerType)


def _mark_pointers(assignment: Any, args: Any, typemap: Any, function: Any, aliases: Any, visible: Any) -> None:
    """Tell Numba's removal of dead code that stores to a pointer, or to the array that it is made from, are visible."""
    if _earlier_extension is not None:
        _earlier_extension(assignment, args, typemap, function, aliases, visible)
    # Where Numba does not need the answer, it passes a dict.
    if typemap is not None and isinstance(visible, set) and _holds_pointer(typemap.get(assignment.target.name)):
        pending = [variable.name for variable in assignment.list_vars()]
        while pending:
            if (name := pending.pop()) not in visible:
                visible.add(name)
                pending += aliases.get(name, ())


_earlier_extension = ir_utils.alias_analysis_extensions.get(Assign)
ir_utils.alias_analysis_extensions[Assign] = _mark_pointers
