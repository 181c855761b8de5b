"""Traced formulas as vector code, and the tuples of vectors that they take and return."""

import hashlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit.compiler import ROUTINES, Routine, inline
from hotloop.kernels.cpu.jit.conversions import emit_load_scalar
from hotloop.kernels.cpu.jit.memory import I64, Ptr, primitive
from hotloop.kernels.formulas.tracing import ELEMENTARY

from . import trigonometry, vector, vmath
from .vector import Vec, VectorType, emit_join, emit_load, emit_shuffle, emit_splat, emit_store

Vecs: TypeAlias = tuple[Vec, ...]
Ptrs: TypeAlias = tuple[Ptr, ...]
R = TypeVar("R", bound=Routine)

_NAMES = {
    **{name: getattr(vector, name) for name in ("at_least", "at_most", "copysign", "fma", "splat", "sqrt", "where")},
    **{name: getattr(trigonometry if name in ("cos", "sin") else vmath, name) for name in ELEMENTARY},
    "inf": math.inf,
    "nan": math.nan,
    "__name__": __name__,
}


def compiled(source: str, **functions: Callable[..., Any]) -> Callable[[Vecs], Vecs]:
    """Make the source that `tracing.trace` wrote into a function that compiled code can call.

    `functions` replace those of the same names in it.
    """
    namespace = _NAMES | functions
    exec(source, namespace)
    return inline(namespace["formula"])


def specialised(kind: type[R], function: Callable[..., Any], name: str, *facts: object) -> R:
    """A routine or kernel from a closure. `facts` must be all that it captures: they are its key, on disk too."""
    name += "_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    known = ROUTINES.get(name)
    return known if isinstance(known, kind) else kind(function, name)


def _tuple_of(kind: types.Type, length: int, element: Callable[..., ir.Value]) -> tuple[types.Type, Any]:
    """The type and the emitter of a tuple whose i-th entry is `element(context, builder, args, i)`."""
    result = types.UniTuple(kind, length) if length else types.Tuple(())

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return context.make_tuple(builder, result, [element(context, builder, args, i) for i in range(length)])

    return result, emit


@primitive
def splat_each(_: Any, like: Any, values: Any, count: Any) -> Any:
    """A vector for each of a constant number of `values` in memory, in the dtype of the pointer `like`."""
    kind = VectorType(like.dtype)

    def element(context: Any, builder: ir.IRBuilder, args: Any, i: int) -> ir.Value:
        value = emit_load_scalar(builder, builder.gep(args[1], [I64(i)]))
        return emit_splat(builder, context.cast(builder, value, values.dtype, kind.dtype), kind.lanes)

    result, emit = _tuple_of(kind, count.literal_value, element)
    return result(like, values, count), emit


@primitive
def repeated(_: Any, value: Any, count: Any) -> Any:
    """A tuple that holds `value` a constant number of times."""
    result, emit = _tuple_of(value, count.literal_value, lambda c, b, args, i: args[0])
    return result(value, count), emit


@primitive
def spaced(_: Any, pointer: Any, step: Any, count: Any) -> Any:
    """A constant number of pointers, `step` apart."""
    result, emit = _tuple_of(
        pointer, count.literal_value, lambda c, b, args, i: b.gep(args[0], [b.mul(args[1], I64(i))])
    )
    return result(pointer, types.int64, count), emit


@primitive
def places_from(_: Any, first: Any, step: Any, last: Any, count: Any) -> Any:
    """A constant number of integers, `step` apart, with `last` in place of those beyond it."""

    def element(context: Any, builder: ir.IRBuilder, args: Any, i: int) -> ir.Value:
        place = builder.add(args[0], I64(0) if i == 0 else builder.mul(args[1], I64(i)))
        return place if i == 0 else builder.select(builder.icmp_signed("<", place, args[2]), place, args[2])

    result, emit = _tuple_of(types.int64, count.literal_value, element)
    return result(types.int64, types.int64, types.int64, count), emit


def _addresses(builder: ir.IRBuilder, args: Any, i: int) -> list[ir.Value]:
    pointer, places, scale, step = args[:4]
    offsets = [builder.mul(place, scale) for place in cgutils.unpack_tuple(builder, places)]
    return [builder.gep(builder.gep(pointer, [offset]), [builder.mul(step, I64(i))]) for offset in offsets]


@primitive
def load_each(_: Any, pointer: Any, places: Any, scale: Any, step: Any, count: Any) -> Any:
    """Load a constant number of values. The i-th joins the vectors at `pointer + place * scale + i * step`."""

    def element(context: Any, builder: ir.IRBuilder, args: Any, i: int) -> ir.Value:
        kind = VectorType(pointer.dtype)
        return emit_join(builder, [emit_load(builder, kind, address) for address in _addresses(builder, args, i)])

    result, emit = _tuple_of(VectorType(pointer.dtype, len(places)), count.literal_value, element)
    return result(pointer, places, types.int64, types.int64, count), emit


def _storer(add: bool) -> Callable[..., None]:
    def definition(
        _: Any, pointer: Any, places: Any, scale: Any, step: Any, values: Any, first: Any, count: Any
    ) -> Any:
        kind = VectorType(pointer.dtype)

        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
            for i in range(count.literal_value):
                value = builder.extract_value(args[4], first.literal_value + i)
                for k, address in enumerate(_addresses(builder, args, i)):
                    part = emit_shuffle(builder, value, value, list(range(k * kind.lanes, (k + 1) * kind.lanes)))
                    emit_store(
                        builder, kind, address, builder.fadd(emit_load(builder, kind, address), part) if add else part
                    )

        return types.void(pointer, places, types.int64, types.int64, values, first, count), emit

    return primitive(definition)


# `(pointer, places, scale, step, values, first, count)`: store or add a constant slice of values, placed as by
# `load_each`.
store_each, sum_into_each = _storer(add=False), _storer(add=True)


@primitive
def rows_at(_: Any, like: Any, arrays: Any, row: Any, count: Any) -> Any:
    """Pointers to one row of a constant number of matrices. `arrays` holds each one's address and its row pitch."""

    def element(context: Any, builder: ir.IRBuilder, args: Any, i: int) -> ir.Value:
        address, pitch = (builder.load(builder.gep(args[1], [I64(2 * i + j)])) for j in range(2))
        return builder.gep(builder.inttoptr(address, args[0].type), [builder.mul(args[2], pitch)])

    result, emit = _tuple_of(like, count.literal_value, element)
    return result(like, arrays, types.int64, count), emit


def for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function that maps `function` over tuples of equal length, of which its first argument is one. An
    argument that is no tuple goes to every call."""
    inline(function)

    def definition(typing: Any, *given: Any) -> Any:
        given = tuple(map(types.unliteral, given))
        callee = typing.resolve_value_type(function)
        kinds = [tuple(k[i] if isinstance(k, types.BaseTuple) else k for k in given) for i in range(len(given[0]))]
        signatures = {entry: callee.get_call_type(typing, entry, {}) for entry in set(kinds)}
        result = types.BaseTuple.from_types([signatures[entry].return_type for entry in kinds])

        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            def element(i: int) -> ir.Value:
                pairs = zip(given, cgutils.unpack_tuple(builder, args[0]), strict=True)
                entries = [builder.extract_value(v, i) if isinstance(k, types.BaseTuple) else v for k, v in pairs]
                return context.get_function(callee, signatures[kinds[i]])(builder, entries)

            return context.make_tuple(builder, result, [*map(element, range(len(kinds)))])

        return result(types.StarArgTuple.from_types(given)), emit

    return primitive(definition)
