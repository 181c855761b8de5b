"""Arrays as pointers, in plain `@njit` code.

Numba does not know that a pointer depends on an array. With `parallel=True` it would drop or overlook stores that a
pointer reads or makes, and fuse a loop that stores through a pointer with the next one, which reads those stores. This
module prevents that, and `lifetimes` keeps the array from being freed.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import ir_utils
from numba.core.errors import TypingError
from numba.core.ir import Assign, SetItem, StaticSetItem
from numba.core.rewrites import Rewrite, register_rewrite
from numba.extending import lower_cast

from hotloop.kernels.cpu.jit.memory import PointerType
from hotloop.kernels.cpu.jit.pointers import BoolsType

from .lifetimes import holds_pointer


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


def _mark_pointers(
    earlier: Any, statement: Any, args: Any, typemap: Any, function: Any, aliases: Any, visible: Any
) -> None:
    """Tell Numba's analysis of aliases of a statement's pointers, after any `earlier` extension of it has run."""
    if earlier is not None:
        earlier(statement, args, typemap, function, aliases, visible)
    if typemap is None:
        return
    pending = [variable.name for variable in statement.list_vars()]
    if isinstance(visible, dict):  # for a parallel loop, whose arrays LLVM takes to be apart unless there is an alias
        for name in pending:
            if holds_pointer(typemap.get(name)):
                aliases.setdefault(name, set())
    elif isinstance(statement, Assign) and holds_pointer(typemap.get(statement.target.name)):
        while pending:  # stores to the pointer, and to the array that it is made from, are then no dead code
            if (name := pending.pop()) not in visible:
                visible.add(name)
                pending += aliases.get(name, ())


@register_rewrite("after-inference")
class _KeepLoopsApart(Rewrite):  # type: ignore[misc]
    """Turns off the fusing and reordering of parallel loops in a function that has a pointer."""

    def __init__(self, state: Any) -> None:
        options = getattr(getattr(state, "flags", None), "auto_parallel", None)
        if getattr(options, "enabled", False) and any(map(holds_pointer, state.typemap.values())):
            state.flags.auto_parallel.fusion = False  # each compile has its own flags


_EXTENSIONS = ir_utils.alias_analysis_extensions
for _kind in Assign, SetItem, StaticSetItem:
    _EXTENSIONS[_kind] = functools.partial(_mark_pointers, _EXTENSIONS.get(_kind))
