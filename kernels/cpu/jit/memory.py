"""What a kernel is given: raw pointers, integers, reals, and structs of integers.

A compiled function's annotations are its C signature. `Ptr` takes the dtype that it is compiled for. In a function
that computes in float32, a `Ptr` may also be *narrow*: it then widens what it reads, and rounds what it writes.
"""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from hotloop.kernels.core.dtypes import NARROW, DType

from .conversions import ELEMENTS, emit_load_scalar, emit_store_scalar

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# Declares a function whose body writes LLVM instructions: it gets Numba types, and returns (signature, emitter).
primitive: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic(prefer_literal=True)


class Ptr(Protocol):
    """A pointer to reals. `p[i]` reads or writes one, and `p + i` moves by `i` elements. Offsets are 64-bit."""

    def __add__(self, offset: int, /) -> Self: ...
    def __getitem__(self, index: int, /) -> float: ...
    def __setitem__(self, index: int, value: float, /) -> None: ...


class Ints(Protocol):
    """A pointer to 64-bit integers."""

    def __add__(self, offset: int, /) -> Self: ...
    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class Bytes(Ints, Protocol):
    """A pointer to unsigned bytes."""


class Doubles(Ptr, Protocol):
    """A pointer to float64, whatever the dtype of the function."""


class Struct(ctypes.Structure):
    """Integers and other structs, with one layout in Python, compiled code and C. Declare with `@struct`."""


POINTERS = Ptr, Ints, Bytes, Doubles
S = TypeVar("S", bound=Struct)


def struct(cls: type[S]) -> type[S]:
    """Turn the annotations of `cls` into its fields. Compiled code gets a struct by reference."""
    cls._fields_ = [(name, ctypes.c_int64 if kind is int else kind) for name, kind in cls.__annotations__.items()]
    return cls


class PointerType(types.CPointer):  # type: ignore[misc]
    """Numba's C pointer, with addition."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Ptr({dtype})"


class NarrowPointerType(types.Type):  # type: ignore[misc]
    """A pointer to numbers that are `stored` in a narrow dtype, and are read and written as float32."""

    dtype = types.float32

    def __init__(self, stored: DType) -> None:
        self.stored = stored
        super().__init__(f"Ptr({stored.name})")


@register_model(NarrowPointerType)
class _NarrowPointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: NarrowPointerType) -> None:
        super().__init__(manager, kind, ELEMENTS[kind.stored].as_pointer())


def pointer_type(dtype: DType) -> types.Type:
    return NarrowPointerType(dtype) if dtype in ELEMENTS else PointerType(from_dtype(dtype))


def stored_size(pointer: types.Type) -> int:
    """The bytes of one element in memory, for the Numba type of a pointer."""
    return pointer.stored.itemsize if isinstance(pointer, NarrowPointerType) else pointer.dtype.bitwidth // 8


class StructType(types.Record):  # type: ignore[misc]
    """Numba's record, with a `Struct`'s layout and name."""

    def __init__(self, cls: type[Struct]) -> None:
        fields = [
            (name, {"type": types.int64 if kind is int else StructType(kind), "offset": getattr(cls, name).offset})
            for name, kind in cls.__annotations__.items()
        ]
        super().__init__(fields, ctypes.sizeof(cls), aligned=True)
        self.name = f"{cls.__module__}.{cls.__name__}"


register_model(PointerType)(models.PointerModel)
register_model(StructType)(models.RecordModel)


def numba_type(annotation: Any, real: types.Float) -> types.Type:
    """The Numba type that an annotation stands for, in a function compiled for `real`."""
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return StructType(annotation)
    if annotation in POINTERS:
        return PointerType({Ptr: real, Ints: types.int64, Bytes: types.uint8, Doubles: types.float64}[annotation])
    return {int: types.int64, float: types.float64, None: types.void}[annotation]


def _register_addition(op: Callable[[Any, Any], Any]) -> None:
    def typer(pointer: types.Type, offset: types.Type) -> types.Type | None:
        is_pointer = isinstance(pointer, PointerType | NarrowPointerType)
        return pointer if is_pointer and isinstance(offset, types.Integer) else None

    type_callable(op)(lambda context: typer)
    for kind in PointerType, NarrowPointerType:
        lower_builtin(op, kind, types.Integer)(lambda context, builder, sig, args: builder.gep(args[0], [args[1]]))


def _register_narrow_indexing() -> None:
    def reading(pointer: types.Type, index: types.Type) -> Any:
        return types.float32(pointer, types.int64) if isinstance(pointer, NarrowPointerType) else None

    def writing(pointer: types.Type, index: types.Type, value: types.Type) -> Any:
        return types.void(pointer, types.int64, types.float32) if isinstance(pointer, NarrowPointerType) else None

    type_callable(operator.getitem)(lambda context: reading)
    type_callable(operator.setitem)(lambda context: writing)
    lower_builtin(operator.getitem, NarrowPointerType, types.int64)(
        lambda c, b, s, args: emit_load_scalar(b, b.gep(args[0], [args[1]]))
    )
    lower_builtin(operator.setitem, NarrowPointerType, types.int64, types.float32)(
        lambda c, b, s, args: emit_store_scalar(b, b.gep(args[0], [args[1]]), args[2])
    )


_register_addition(operator.add)
_register_addition(operator.iadd)
_register_narrow_indexing()


def _cast_to(dtype: types.Type) -> Callable[..., Any]:
    kind = PointerType(dtype)
    return primitive(
        lambda _, pointer: (kind(pointer), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(kind)))
    )


# Pointer casts.
as_bytes, as_ints, as_doubles = _cast_to(types.uint8), _cast_to(types.int64), _cast_to(types.float64)


@primitive
def stored_like(_: Any, memory: Any, like: Any) -> Any:
    """The same memory, as a pointer of the type of `like`."""
    return like(memory, like), lambda c, b, s, args: b.bitcast(args[0], args[1].type)


@primitive
def wide_or_null(_: Any, pointer: Any) -> Any:
    """The pointer itself; or a null one to float32 if it is narrow, for code that a plan then never takes."""
    kind = PointerType(pointer.dtype)
    return kind(
        pointer
    ), lambda c, b, s, args: args[0] if kind == pointer else ir.Constant(c.get_value_type(kind), None)


@primitive
def is_narrow(_: Any, pointer: Any) -> Any:
    """Whether a pointer is narrow, as a compile-time constant."""
    return types.boolean(pointer), lambda c, b, s, args: ir.IntType(1)(isinstance(pointer, NarrowPointerType))


@primitive
def if_narrow(_: Any, pointer: Any, a: Any, b: Any) -> Any:
    """`a` if the pointer is narrow and `b` if not, chosen at compile time, so that their types may differ."""
    index = 1 if isinstance(pointer, NarrowPointerType) else 2
    return (pointer, a, b)[index](pointer, a, b), lambda c, builder, s, args: args[index]


def pointers_to(dtypes: Sequence[DType]) -> Callable[..., Any]:
    """Make the primitive `(like)`, which gives a tuple of null pointers: narrow for those dtypes, or else wide."""

    def definition(_: Any, like: Any) -> Any:
        kinds = [NarrowPointerType(dtype) if dtype in NARROW else PointerType(like.dtype) for dtype in dtypes]
        result = types.BaseTuple.from_types(kinds)
        return result(like), lambda c, b, s, args: ir.Constant(c.get_value_type(result), None)

    return primitive(definition)


@primitive
def null(_: Any, like: Any) -> Any:
    """The null pointer of the same type as `like`."""
    return like(like), lambda c, b, s, args: ir.Constant(args[0].type, None)


@primitive
def pointer_at(_: Any, address: Any, like: Any) -> Any:
    """An integer address as a pointer of the same type as `like`."""
    return like(types.int64, like), lambda c, b, s, args: b.inttoptr(args[0], args[1].type)


@primitive
def address_of(_: Any, pointer: Any) -> Any:
    """A pointer's address, which is 0 for an argument that was None."""
    return types.int64(pointer), lambda c, b, s, args: b.ptrtoint(args[0], I64)


@primitive
def itemsize(_: Any, pointer: Any) -> Any:
    """The size in bytes of a pointer's elements in memory, as a compile-time constant."""
    return types.int64(pointer), lambda c, b, s, args: I64(stored_size(pointer))


@primitive
def wide_size(_: Any, pointer: Any) -> Any:
    """The size in bytes of a pointer's elements once they are loaded, as a compile-time constant."""
    return types.int64(pointer), lambda c, b, s, args: I64(pointer.dtype.bitwidth // 8)


@primitive
def local_ints(_: Any, count: Any) -> Any:
    """Allocate a constant number of integers on the stack."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return cgutils.alloca_once(builder, I64, count.literal_value)

    return PointerType(types.int64)(count), emit


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call of an LLVM intrinsic or an outside function."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, level: int = 1) -> None:
    """Prefetch for reading, into the data cache of this level."""
    line = builder.bitcast(pointer, I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


@primitive
def prefetch(_: Any, pointer: Any) -> Any:
    """Prefetch the cache line at `pointer`. It cannot fault, so any address is harmless."""
    return types.void(pointer), lambda c, b, s, args: emit_prefetch(b, args[0])


def _caller(result: types.Type) -> Callable[..., Any]:
    def definition(_: Any, address: Any, *args: Any) -> Any:
        if any(isinstance(arg, NarrowPointerType) for arg in args):
            raise TypeError("a narrow pointer must go through as_bytes, since the callee might take it for float32")

        def emit(context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> ir.Value | None:
            unpacked = cgutils.unpack_tuple(builder, values[1])
            returned = ir.VoidType() if result == types.void else context.get_value_type(result)
            signature = ir.FunctionType(returned, [value.type for value in unpacked])
            value = builder.call(builder.inttoptr(values[0], signature.as_pointer()), unpacked)
            return None if result == types.void else value

        return result(types.int64, types.StarArgTuple.from_types(args)), emit

    return primitive(definition)


# `call(address, *args)` calls the C function at an integer address, with `args` as they are typed at the call.
call, call_for_int, call_for_float = _caller(types.void), _caller(types.int64), _caller(types.float64)
