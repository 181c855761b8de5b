"""The pointers that a user's kernel may take besides those of `memory`, and the annotations that qualify them."""

import operator
import typing
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from hotloop.kernels.core.dtypes import DType

from .memory import I8, Bytes, Ints, NarrowPointerType, PointerType, Ptr

P = TypeVar("P")

# `Read[Ptr]` is a pointer that the kernel only reads through.
Read: TypeAlias = Annotated[P, "read"]


class Int32s(Ints, Protocol):
    """A pointer to 32-bit integers."""


class Int8s(Ints, Protocol):
    """A pointer to signed bytes."""


class Bools(Protocol):
    """A pointer to booleans, of one byte each."""

    def __add__(self, offset: int, /) -> Self: ...
    def __getitem__(self, index: int, /) -> bool: ...
    def __setitem__(self, index: int, value: bool, /) -> None: ...


# The dtype of each kind of pointer other than `Ptr`, whose dtype is that of its array.
DTYPES: dict[Any, DType] = {
    Ints: np.dtype(np.int64),
    Int32s: np.dtype(np.int32),
    Int8s: np.dtype(np.int8),
    Bytes: np.dtype(np.uint8),
    Bools: np.dtype(np.bool_),
}


class Parameter(NamedTuple):
    """A parameter of a user's kernel, after the item."""

    name: str
    kind: Any  # `int`, `float`, `Ptr`, or a key of `DTYPES`
    is_read: bool = False
    is_optional: bool = False

    @property
    def is_pointer(self) -> bool:
        return self.kind not in (int, float)


def parameter(name: str, annotation: Any) -> Parameter | None:
    """The parameter that an annotation declares, or None if a kernel cannot have it."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and parts[1:] == ("read",):
        inner, qualifier = parameter(name, parts[0]), "is_read"
    elif origin in (typing.Union, UnionType) and len(parts) == 2 and NoneType in parts:
        inner, qualifier = parameter(name, parts[parts[0] is NoneType]), "is_optional"
    else:
        return Parameter(name, annotation) if annotation in (int, float, Ptr, *DTYPES) else None
    changes: dict[str, Any] = {qualifier: True}
    return inner._replace(**changes) if inner and inner.is_pointer else None


class BoolsType(PointerType):
    """The Numba type of `Bools`. Numba's own pointer would take the byte in memory for the bit in a register."""

    def __init__(self) -> None:
        super().__init__(types.boolean)


def fixed_pointer_type(kind: Any) -> PointerType:
    """The Numba type for a key of `DTYPES`."""
    return BoolsType() if kind is Bools else PointerType(from_dtype(DTYPES[kind]))


def _read_boolean(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
    return builder.icmp_unsigned("!=", builder.load(builder.gep(args[0], [args[1]])), I8(0))


def _write_boolean(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
    builder.store(builder.zext(args[2], I8), builder.gep(args[0], [args[1]]))


def _is_none(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
    return cgutils.is_null(builder, args[0])


def _register_subtraction(op: Any) -> None:
    def typer(pointer: types.Type, offset: types.Type) -> Any:
        is_pointer = isinstance(pointer, PointerType | NarrowPointerType)
        return pointer(pointer, types.int64) if is_pointer and isinstance(offset, types.Integer) else None

    type_callable(op)(lambda context: typer)
    for kind in PointerType, NarrowPointerType:
        lower_builtin(op, kind, types.int64)(lambda c, b, s, args: b.gep(args[0], [b.neg(args[1])]))


_register_subtraction(operator.sub)
_register_subtraction(operator.isub)
register_model(BoolsType)(models.PointerModel)
lower_builtin(operator.getitem, BoolsType, types.Integer)(_read_boolean)
lower_builtin(operator.setitem, BoolsType, types.Integer, types.Any)(_write_boolean)
lower_builtin(operator.is_, PointerType, types.NoneType)(_is_none)
lower_builtin(operator.is_, NarrowPointerType, types.NoneType)(_is_none)
