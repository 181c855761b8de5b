"""How a public primitive is declared, checks the types of its arguments, and hands them to an inner function."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target

from hotloop.kernels.cpu.jit.memory import NarrowPointerType, PointerType, primitive
from hotloop.kernels.cpu.simd.tile import TileType
from hotloop.kernels.cpu.simd.vector import VectorType

from .arrays import pointer_type_of

# A primitive's signature, and the function `(context, builder, signature, values)` that emits its instructions.
Definition = tuple[Any, Callable[..., Any]]


def public(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A `primitive` whose signature, as `help` shows it, leaves out the typing context."""
    made, parameters = primitive(definition), list(inspect.signature(definition).parameters.values())
    made.__signature__ = inspect.Signature(parameters[1:])  # type: ignore[attr-defined]
    return made


def refusal(name: str, needed: str, given: Any, remedy: str = "") -> TypingError:
    return TypingError(f"{name} must be {needed}, got {types.unliteral(given)}{remedy and ': '}{remedy}")


def any_pointer(name: str, given: Any) -> Any:
    """The type of a pointer, or of the pointer that an array is cast to."""
    if isinstance(given, types.Array):
        return pointer_type_of(name, given)
    if not isinstance(given, PointerType | NarrowPointerType):
        remedy = "for the place of x[i], write x + i with a pointer and x[i:] with an array"
        raise refusal(name, "a pointer or an array", given, remedy if isinstance(given, types.Number) else "")
    return given


def reals(name: str, given: Any, like: Any = None) -> Any:
    """The type of a pointer to reals, which must be loaded in the dtype of `like`."""
    pointer = any_pointer(name, given)
    if not isinstance(pointer.dtype, types.Float):
        raise refusal(name, "a pointer to reals", given, "load_as and load_mask read integers and booleans")
    if like is not None and pointer.dtype != like.dtype:
        raise refusal(name, f"a pointer to {like.dtype}, as the other arguments have it", given)
    return pointer


def written(name: str, given: Any, like: Any = None) -> Any:
    """As `reals`, for memory that is written."""
    return reals(name, writeable(name, given), like)


def writeable(name: str, given: Any) -> Any:
    if isinstance(given, types.Array) and not given.mutable:
        raise refusal(name, "writeable", given)
    return given


def offsets(name: str, given: Any) -> Any:
    """The type of a pointer to int64."""
    if (pointer := any_pointer(name, given)).dtype != types.int64:
        raise refusal(name, "a pointer to int64", given)
    return pointer


def integer(name: str, given: Any) -> Any:
    if not isinstance(given, types.Integer | types.Boolean):
        raise refusal(name, "an integer", given)
    return types.int64


def vector_like(name: str, given: Any) -> VectorType:
    """The type of the vectors in the dtype of a pointer, array, vector or tile."""
    if not isinstance(given, types.Array | PointerType | NarrowPointerType | VectorType | TileType):
        raise refusal(name, "a pointer, an array, a vector or a tile, which gives the dtype", given)
    if not isinstance(given.dtype, types.Float):
        raise refusal(name, "of float32 or float64, since it gives the dtype", given)
    return VectorType(given.dtype)


def callee(function: Any, *kinds: Any) -> tuple[Any, Callable[..., ir.Value]]:
    """The signature of a call of a function, or of its Numba type, and `emit(context, builder, values)` for it."""
    typing = cpu_target.typing_context
    typing.refresh()
    function_type = function if isinstance(function, types.Type) else typing.resolve_value_type(function)
    signature = function_type.get_call_type(typing, kinds, {})

    def emit(context: Any, builder: ir.IRBuilder, values: Any) -> ir.Value:
        if len(signature.args) == 1 and isinstance(signature.args[0], types.StarArgTuple | types.StarArgUniTuple):
            values = [context.make_tuple(builder, signature.args[0], values)]
        else:
            values = [context.cast(builder, *cast) for cast in zip(values, kinds, signature.args, strict=True)]
        return context.get_function(function_type, signature)(builder, values)

    return signature, emit


def forwarded(function: Any, *kinds: Any) -> Definition:
    """The definition of a primitive that casts its arguments to these types, and calls `function` with them."""
    signature, emit = callee(function, *kinds)
    return signature.return_type(*kinds), lambda context, builder, _, values: emit(context, builder, values)


def starred(definition: Definition, named: int = 0) -> Definition:
    """The definition for a primitive that takes all but its first `named` arguments as `*args`."""
    signature, emit = definition

    def emit_unpacked(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        return emit(context, builder, signature, [*values[:named], *cgutils.unpack_tuple(builder, values[named])])

    rest = types.StarArgTuple.from_types(signature.args[named:])
    return signature.return_type(*signature.args[:named], rest), emit_unpacked
