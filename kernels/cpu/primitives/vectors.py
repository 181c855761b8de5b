"""Moving vectors and masks between memory and registers, and working on their lanes."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from hotloop.kernels.cpu.jit import memory
from hotloop.kernels.cpu.jit.conversions import emit_load_scalar
from hotloop.kernels.cpu.jit.memory import I8, I32, I64, primitive
from hotloop.kernels.cpu.simd import vector
from hotloop.kernels.cpu.simd.vector import (
    MaskType,
    VectorType,
    emit_first_lanes,
    emit_load_stored,
    emit_reduction,
    emit_store_stored,
)

from .arguments import (
    Definition,
    any_pointer,
    forwarded,
    integer,
    public,
    reals,
    refusal,
    vector_like,
    writeable,
    written,
)
from .lanewise import NUMBERS, define_operator, emit_vector
from .lifetimes import emit_lasting_pointer


@public
def pointer(_: Any, array: Any) -> Definition:
    """A pointer to the first element of a contiguous array, which is kept alive while the pointer is in use."""
    kind = any_pointer("array", array)
    return kind(array), lambda c, b, s, args: emit_lasting_pointer(c, b, array, kind, args[0])


@primitive
def prefetch(_: Any, pointer: Any) -> Definition:
    """Prefetch the cache line at `pointer`. It cannot fault, so any address is harmless."""
    return forwarded(memory.prefetch, any_pointer("pointer", pointer))


@primitive
def lanes(_: Any, like: Any) -> Definition:
    """The number of lanes for the dtype of a pointer, array, vector or tile: a constant."""
    count = vector_like("like", like).lanes
    return types.int64(like), lambda c, b, s, args: I64(count)


@primitive
def splat(_: Any, like: Any, value: Any) -> Definition:
    """`value` in every lane, in the dtype of `like`."""
    kind = vector_like("like", like)
    if not isinstance(value, NUMBERS) and value != kind:
        raise refusal("value", "a number", value)
    return kind(like, value), lambda c, b, s, args: emit_vector(c, b, kind, value, args[1])


@primitive
def load(_: Any, pointer: Any) -> Definition:
    """A whole vector from memory, at any alignment."""
    return forwarded(vector.load, reals("pointer", pointer))


@public
def load_first(_: Any, pointer: Any, count: Any) -> Definition:
    """Load up to `count` elements, with zeros in the other lanes. No memory beyond them is touched."""
    return forwarded(vector.load_first, reals("pointer", pointer), integer("count", count))


def _a_vector(name: str, given: Any) -> VectorType:
    if not isinstance(given, VectorType):
        raise refusal(name, "a vector", given, "splat makes one of a number" * isinstance(given, NUMBERS))
    return given


@primitive
def store(_: Any, pointer: Any, value: Any) -> Definition:
    """Store a whole vector, at any alignment."""
    return forwarded(vector.store, written("pointer", pointer, _a_vector("value", value)), value)


@public
def store_first(_: Any, pointer: Any, value: Any, count: Any) -> Definition:
    """Store up to `count` lanes. Nothing beyond them is touched."""
    dest = written("pointer", pointer, _a_vector("value", value))
    return forwarded(vector.store_first, dest, value, integer("count", count))


def _up_to(result: Any, kinds: Any, count: Any, lanes: int, emit: Callable[..., Any]) -> Definition:
    """The definition of an access whose last argument is an optional count of lanes.

    `emit(builder, values, count)` is called for the case of all lanes, with a count of None, and for that of some.
    """
    is_whole = count is None or isinstance(count, types.NoneType)

    def emit_cases(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value | None:
        slot = None if result == types.void else cgutils.alloca_once(builder, result.llvm, zfill=True)

        def emit_case(some: ir.Value | None) -> None:
            value = emit(builder, args, some)
            if slot is not None:
                builder.store(value, slot)

        if is_whole:
            emit_case(None)
        else:
            with builder.if_else(builder.icmp_signed(">=", args[-1], I64(lanes)), likely=True) as (whole, partial):
                with whole:
                    emit_case(None)
                with partial, builder.if_then(builder.icmp_signed(">", args[-1], I64(0))):
                    emit_case(args[-1])
        return None if slot is None else builder.load(slot)

    return result(*kinds, types.none if is_whole else integer("count", count)), emit_cases


def _emit_load_integers(builder: ir.IRBuilder, kind: VectorType, pointer: ir.Value, count: ir.Value | None) -> ir.Value:
    mask = None if count is None else emit_first_lanes(builder, kind, count)
    return emit_load_stored(builder, kind.lanes, pointer, mask)


def _emit_is_true(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", flags, ir.Constant(flags.type, None))


@public
def load_as(_: Any, like: Any, pointer: Any, count: Any = None) -> Definition:
    """Load integers or booleans, all lanes or up to `count`, as reals in the dtype of `like`."""
    kind, source = vector_like("like", like), any_pointer("pointer", pointer)
    if isinstance(source.dtype, types.Float):
        raise refusal("pointer", "a pointer to integers or booleans", pointer, "load reads reals")

    def emit(builder: ir.IRBuilder, args: Any, some: ir.Value | None) -> ir.Value:
        stored = _emit_load_integers(builder, kind, args[1], some)
        if source.dtype == types.boolean:
            return builder.uitofp(_emit_is_true(builder, stored), kind.llvm)
        return (builder.sitofp if source.dtype.signed else builder.uitofp)(stored, kind.llvm)

    return _up_to(kind, (like, source), count, kind.lanes, emit)


def _booleans(name: str, given: Any) -> Any:
    if (pointer := any_pointer(name, given)).dtype not in (types.boolean, types.uint8):
        raise refusal(name, "a pointer to booleans or unsigned bytes", given)
    return pointer


def _a_mask(name: str, given: Any) -> MaskType:
    if not isinstance(given, MaskType):
        raise refusal(name, "a mask, which a comparison of vectors gives", given)
    return given


@public
def load_mask(_: Any, like: Any, pointer: Any, count: Any = None) -> Definition:
    """Load booleans, all lanes or up to `count`, as a mask for vectors in the dtype of `like`."""
    kind = vector_like("like", like)

    def emit(builder: ir.IRBuilder, args: Any, some: ir.Value | None) -> ir.Value:
        return _emit_is_true(builder, _emit_load_integers(builder, kind, args[1], some))

    return _up_to(MaskType(kind.lanes), (like, _booleans("pointer", pointer)), count, kind.lanes, emit)


def vector_for(mask: MaskType) -> VectorType:
    """The type of the vectors that have as many lanes as a mask."""
    single = VectorType(types.float32)
    return single if single.lanes == mask.llvm.count else VectorType(types.float64)


@public
def store_mask(_: Any, pointer: Any, mask: Any, count: Any = None) -> Definition:
    """Store a mask as booleans: all lanes, or up to `count`."""
    kind, dest = vector_for(_a_mask("mask", mask)), _booleans("pointer", writeable("pointer", pointer))

    def emit(builder: ir.IRBuilder, args: Any, some: ir.Value | None) -> None:
        chosen = None if some is None else emit_first_lanes(builder, kind, some)
        emit_store_stored(builder, args[0], builder.zext(args[1], ir.VectorType(I8, kind.lanes)), chosen)

    return _up_to(types.void, (dest, mask), count, kind.lanes, emit)


@public
def gather(_: Any, pointer: Any, indices: Any, count: Any = None) -> Definition:
    """`pointer[indices[lane]]` in all lanes, or in up to `count`, with zeros in the others."""
    source, table = reals("pointer", pointer), any_pointer("indices", indices)
    if not isinstance(table.dtype, types.Integer):
        raise refusal("indices", "a pointer to integers", indices)
    kind = VectorType(source.dtype)

    def emit(builder: ir.IRBuilder, args: Any, some: ir.Value | None) -> ir.Value:
        """One load for each lane: on many CPUs, that is as fast as the gather instruction."""
        result = zeros = ir.Constant(kind.llvm, None)
        for lane in map(I64, range(kind.lanes)):
            place = lane if some is None else builder.select(builder.icmp_signed("<", lane, some), lane, I64(0))
            index = builder.load(builder.gep(args[1], [place]))
            index = (builder.sext if table.dtype.signed else builder.zext)(index, I64)
            result = builder.insert_element(result, emit_load_scalar(builder, builder.gep(args[0], [index])), lane)
        return result if some is None else builder.select(emit_first_lanes(builder, kind, some), result, zeros)

    return _up_to(kind, (source, table), count, kind.lanes, emit)


@public
def lane_numbers(_: Any, like: Any) -> Definition:
    """The vector 0, 1, 2, ... in the dtype of `like`."""
    kind = vector_like("like", like)
    return kind(like), lambda c, b, s, args: ir.Constant(kind.llvm, [*map(float, range(kind.lanes))])


def _emit_lane(builder: ir.IRBuilder, kind: Any, index: ir.Value) -> ir.Value:
    """The index modulo the number of lanes, so that -1 is the last."""
    return builder.and_(builder.trunc(index, I32), I32(kind.llvm.count - 1))


def _lane_of(x: Any, index: Any) -> Definition:
    result = types.boolean if isinstance(x, MaskType) else x.dtype
    return result(x, types.int64), lambda c, b, s, args: b.extract_element(args[0], _emit_lane(b, x, args[1]))


@public
def with_lane(_: Any, x: Any, index: Any, value: Any) -> Definition:
    """A copy of the vector x that has `value` in one lane."""
    if not isinstance(value, NUMBERS):
        raise refusal("value", "a number", value)
    signature = _a_vector("x", x)(x, integer("index", index), x.dtype)
    return signature, lambda c, b, s, args: b.insert_element(args[0], args[2], _emit_lane(b, x, args[1]))


def _refuse_assignment(x: Any, index: Any, value: Any) -> Definition:
    raise TypingError("a vector cannot be changed in place: write v = with_lane(v, i, value)")


def emit_larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_smaller(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _across_lanes(combine: Callable[..., ir.Value], x: Any) -> Definition:
    if isinstance(x, types.Float):
        return x(x), lambda c, b, s, args: args[0]
    return _a_vector("x", x).dtype(x), lambda c, b, s, args: emit_reduction(b, combine, args[0])


@primitive
def lane_sum(_: Any, x: Any) -> Definition:
    """The sum of a vector's lanes."""
    return _across_lanes(ir.IRBuilder.fadd, x)


@primitive
def lane_max(_: Any, x: Any) -> Definition:
    """The largest of a vector's lanes. A NaN may be missed."""
    return _across_lanes(emit_larger, x)


@public
def lane_min(_: Any, x: Any) -> Definition:
    """The smallest of a vector's lanes. A NaN may be missed."""
    return _across_lanes(emit_smaller, x)


@public
def any_lane(_: Any, mask: Any) -> Definition:
    """Whether a mask is true in any lane."""
    bits = ir.IntType(_a_mask("mask", mask).llvm.count)
    return types.boolean(mask), lambda c, b, s, args: cgutils.is_not_null(b, b.bitcast(args[0], bits))


def _on_masks(instruction: Callable[..., ir.Value]) -> Callable[..., Definition]:
    def definition(first: Any, *others: Any) -> Definition:
        if any(other != first for other in others):
            raise TypingError("the masks of one operation must be for one dtype, got float32 and float64")
        return first(first, *others), lambda c, b, s, args: instruction(b, *args)

    return definition


define_operator(operator.getitem, [(VectorType, types.Integer), (MaskType, types.Integer)], _lane_of)
define_operator(operator.setitem, [(VectorType, types.Integer, types.Number)], _refuse_assignment)
define_operator(operator.invert, [(MaskType,)], _on_masks(ir.IRBuilder.not_))
for _name, _instruction in {"iand": "and_", "ior": "or_", "xor": "xor", "ixor": "xor"}.items():
    define_operator(getattr(operator, _name), [(MaskType, MaskType)], _on_masks(getattr(ir.IRBuilder, _instruction)))
