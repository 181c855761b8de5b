"""A SIMD register as a Numba value.

`+ - * /`, unary minus, `abs` and the comparisons work lane by lane, and a scalar beside a vector is cast to its dtype
and broadcast. Operations round as written: only `fma` may fuse. A comparison gives a mask for `where`, `&` and `|`.
Loads through a narrow pointer give float32, and stores through one round.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.conversions import element_bytes, emit_rounded, emit_widened, stored_vector
from hotloop.kernels.cpu.jit.memory import I8, I32, I64, Ptr, call_llvm, emit_prefetch, primitive, stored_size
from hotloop.kernels.cpu.jit.target import IS_ARM, NATIVE_BITS, VECTOR_BITS, VECTOR_BYTES
from hotloop.kernels.cpu.tuning import LINE_BYTES

Vec: TypeAlias = Any  # in annotations


class VectorType(types.Type):  # type: ignore[misc]
    """A vector type. One of several `registers` gets interleaved instructions, which hides a long formula's latency."""

    def __init__(self, dtype: types.Float, registers: int = 1) -> None:
        self.dtype = dtype
        self.lanes = registers * VECTOR_BYTES * 8 // dtype.bitwidth
        self.llvm = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        self.suffix = f"v{self.lanes}f{dtype.bitwidth}"  # of LLVM's intrinsics for this type
        super().__init__(f"Vec({dtype}, {self.lanes})")


class MaskType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.llvm = ir.VectorType(ir.IntType(1), lanes)
        super().__init__(f"Mask({lanes})")


@register_model(VectorType)
@register_model(MaskType)
class RegisterModel(models.PrimitiveModel):  # type: ignore[misc]
    """Numba's model for a type that is the one LLVM value named by its `llvm`."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


# Emitters: Python functions that write LLVM instructions. The register tile uses them too.


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), order))


def emit_join(builder: ir.IRBuilder, pieces: list[ir.Value]) -> ir.Value:
    """Concatenate vectors, whose number is a power of two."""
    if len(pieces) == 1:
        return pieces[0]
    low, high = emit_join(builder, pieces[: len(pieces) // 2]), emit_join(builder, pieces[len(pieces) // 2 :])
    return emit_shuffle(builder, low, high, list(range(2 * low.type.count)))


def emit_splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return emit_shuffle(builder, one, one, [0] * lanes)


def emit_first_lanes(builder: ir.IRBuilder, kind: VectorType, count: ir.Value) -> ir.Value:
    """The mask of the first `count` lanes, for a count from 0 to the number of lanes."""
    word = ir.IntType(kind.dtype.bitwidth)
    numbers = ir.Constant(ir.VectorType(word, kind.lanes), list(range(kind.lanes)))
    return builder.icmp_signed("<", numbers, emit_splat(builder, builder.trunc(count, word), kind.lanes))


def _suffix(kind: ir.VectorType) -> str:
    """What LLVM's intrinsics for this type have in their names."""
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _emit_masked_load(builder: ir.IRBuilder, kind: ir.VectorType, pointer: ir.Value, mask: ir.Value, align: int) -> Any:
    name, pointer = f"llvm.masked.load.{_suffix(kind)}.p0", builder.bitcast(pointer, kind.as_pointer())
    return call_llvm(builder, name, kind, pointer, I32(align), mask, ir.Constant(kind, None))


def _emit_masked_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, mask: ir.Value, align: int) -> None:
    name, pointer = f"llvm.masked.store.{_suffix(value.type)}.p0", builder.bitcast(pointer, value.type.as_pointer())
    call_llvm(builder, name, ir.VoidType(), value, pointer, I32(align), mask)


def _pairs_and_last(builder: ir.IRBuilder, mask: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """From a mask of the first lanes: that of its whole pairs, its last lane, and a one-lane mask that has no partner.

    Few CPUs can mask 16-bit elements, so those are moved in pairs, and an odd one by itself.
    """
    count = mask.type.count
    chosen = builder.zext(builder.ctpop(builder.bitcast(mask, ir.IntType(count))), ir.IntType(max(count, 64)))
    is_odd = builder.bitcast(builder.trunc(chosen, ir.IntType(1)), ir.VectorType(ir.IntType(1), 1))
    last = builder.and_(builder.sub(builder.trunc(chosen, I64), I64(1)), I64(count - 1))
    return emit_shuffle(builder, mask, mask, list(range(1, count, 2))), last, is_odd


def emit_load_stored(builder: ir.IRBuilder, lanes: int, pointer: ir.Value, mask: ir.Value | None = None) -> ir.Value:
    """Load a `stored_vector`. A mask must be one of the first lanes; the others get zeros."""
    kind = stored_vector(pointer, lanes)
    if mask is None:
        return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=element_bytes(kind))
    if element_bytes(kind) != 2:
        return _emit_masked_load(builder, kind, pointer, mask, element_bytes(kind))
    paired, last, is_odd = _pairs_and_last(builder, mask)
    pairs = builder.bitcast(_emit_masked_load(builder, ir.VectorType(I32, lanes // 2), pointer, paired, 2), kind)
    odd = _emit_masked_load(builder, stored_vector(pointer, 1), builder.gep(pointer, [last]), is_odd, 2)
    is_alone = builder.xor(mask, emit_shuffle(builder, mask, mask, [lane | 1 for lane in range(lanes)]))
    return builder.select(is_alone, emit_shuffle(builder, odd, odd, [0] * lanes), pairs)


def emit_store_stored(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, mask: ir.Value | None = None) -> None:
    """Store a `stored_vector`. A mask must be one of the first lanes."""
    kind = value.type
    if mask is None:
        builder.store(value, builder.bitcast(pointer, kind.as_pointer()), align=element_bytes(kind))
    elif element_bytes(kind) != 2:
        _emit_masked_store(builder, pointer, value, mask, element_bytes(kind))
    else:
        paired, last, is_odd = _pairs_and_last(builder, mask)
        _emit_masked_store(builder, pointer, builder.bitcast(value, ir.VectorType(I32, kind.count // 2)), paired, 2)
        odd = builder.bitcast(builder.extract_element(value, last), stored_vector(pointer, 1))
        _emit_masked_store(builder, builder.gep(pointer, [last]), odd, is_odd, 2)


def emit_load(builder: ir.IRBuilder, kind: VectorType, pointer: ir.Value, mask: ir.Value | None = None) -> ir.Value:
    return emit_widened(builder, emit_load_stored(builder, kind.lanes, pointer, mask), pointer)


def emit_store(
    builder: ir.IRBuilder, kind: VectorType, pointer: ir.Value, value: ir.Value, mask: ir.Value | None = None
) -> None:
    emit_store_stored(builder, pointer, emit_rounded(builder, value, pointer), mask)


def emit_converted(builder: ir.IRBuilder, stored: ir.Value, source: ir.Value, dest: ir.Value) -> ir.Value:
    """What is to be stored through `dest`, for what was loaded through `source`. Within one dtype the bits are kept."""
    if source.type.pointee == dest.type.pointee:
        return stored
    return emit_rounded(builder, emit_widened(builder, stored, source), dest)


def emit_fma(builder: ir.IRBuilder, kind: VectorType, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fmuladd.{kind.suffix}", kind.llvm, a, b, c)


def _lifted(context: Any, builder: ir.IRBuilder, kind: VectorType, given: Any, values: Any) -> list[ir.Value]:
    """`values`, with the scalars among them broadcast to vectors."""
    return [
        emit_splat(builder, context.cast(builder, value, of, kind.dtype), kind.lanes)
        if isinstance(of, types.Number)
        else value
        for of, value in zip(given, values, strict=True)
    ]


def _vector_among(args: Any) -> VectorType | None:
    """The type of the vectors in `args`, if they have one type and all else is a scalar."""
    kinds = {arg for arg in args if not isinstance(arg, types.Number)}
    return kind if len(kinds) == 1 and isinstance(kind := kinds.pop(), VectorType) else None


def _on_each_lane(emit: Callable[..., ir.Value]) -> Callable[..., Any]:
    """Make an element-wise primitive from `emit(builder, kind, *vectors)`."""

    def definition(_: Any, *args: Any) -> Any:
        kind = _vector_among(args)

        def lower(context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> ir.Value:
            assert kind is not None
            return emit(builder, kind, *_lifted(context, builder, kind, args, cgutils.unpack_tuple(builder, values[0])))

        return kind and (kind(types.StarArgTuple.from_types(args)), lower)

    return primitive(definition)


def _register_binary(op: Callable[..., Any], emit: Callable[..., ir.Value], *, compares: bool = False) -> None:
    def typer(a: types.Type, b: types.Type) -> types.Type | None:
        kind = _vector_among((a, b))
        return MaskType(kind.lanes) if kind and compares else kind

    def lower(context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> ir.Value:
        kind = _vector_among(sig.args)
        assert kind is not None
        return emit(builder, *_lifted(context, builder, kind, sig.args, values))

    type_callable(op)(lambda context: typer)
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(op, *operands)(lower)


def _register_closed(op: Callable[..., Any], typer: Callable[..., Any], operands: Any, emit: Any) -> None:
    type_callable(op)(lambda context: typer)
    lower_builtin(op, *operands)(lambda context, builder, sig, values: emit(builder, sig.return_type, *values))


def _register_operators() -> None:
    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for op in name, "i" + name:
            _register_binary(getattr(operator, op), getattr(ir.IRBuilder, instruction))
    for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
        compare = ir.IRBuilder.fcmp_unordered if sign == "!=" else ir.IRBuilder.fcmp_ordered  # as Python treats NaN
        _register_binary(getattr(operator, name), lambda b, x, y, f=compare, s=sign: f(b, s, x, y), compares=True)

    def vector(a: types.Type) -> types.Type | None:
        return a if isinstance(a, VectorType) else None

    def masks(a: types.Type, b: types.Type) -> types.Type | None:
        return a if isinstance(a, MaskType) and a == b else None

    _register_closed(operator.neg, vector, [VectorType], lambda b, kind, x: b.fneg(x))
    _register_closed(abs, vector, [VectorType], lambda b, k, x: call_llvm(b, f"llvm.fabs.{k.suffix}", k.llvm, x))
    _register_closed(operator.and_, masks, [MaskType] * 2, lambda b, kind, x, y: b.and_(x, y))
    _register_closed(operator.or_, masks, [MaskType] * 2, lambda b, kind, x, y: b.or_(x, y))


_register_operators()

fma = _on_each_lane(emit_fma)  # a * b + c
sqrt = _on_each_lane(lambda b, kind, x: call_llvm(b, f"llvm.sqrt.{kind.suffix}", kind.llvm, x))
copysign = _on_each_lane(lambda b, kind, x, sign: call_llvm(b, f"llvm.copysign.{kind.suffix}", kind.llvm, x, sign))
# max(x, bound) and min(x, bound), each one instruction. A NaN in x is kept; one in the bound is ignored.
at_least = _on_each_lane(lambda b, kind, x, bound: b.select(b.fcmp_ordered(">", bound, x), bound, x))
at_most = _on_each_lane(lambda b, kind, x, bound: b.select(b.fcmp_ordered("<", bound, x), bound, x))


def _bit_layout(kind: VectorType) -> tuple[Callable[[int], ir.Constant], int, int]:
    """A maker of integer vector constants, the bits of the fraction, and the exponent's bias."""
    words = ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.lanes)
    info = np.finfo(str(kind.dtype))
    return lambda value: ir.Constant(words, [value] * kind.lanes), info.nmant, info.maxexp - 1


def _emit_low_bits_as_exponent(builder: ir.IRBuilder, kind: VectorType, x: ir.Value) -> ir.Value:
    word, fraction, _ = _bit_layout(kind)
    return builder.bitcast(builder.shl(builder.bitcast(x, word(0).type), word(fraction)), kind.llvm)


def _emit_power_of_two(builder: ir.IRBuilder, kind: VectorType, n: ir.Value) -> ir.Value:
    _, fraction, bias = _bit_layout(kind)
    biased = builder.fadd(n, ir.Constant(kind.llvm, [2.0**fraction + bias] * kind.lanes))
    return _emit_low_bits_as_exponent(builder, kind, biased)


def _emit_exponent(builder: ir.IRBuilder, kind: VectorType, x: ir.Value) -> ir.Value:
    word, fraction, bias = _bit_layout(kind)
    field = builder.lshr(builder.bitcast(x, word(0).type), word(fraction))
    shifted = builder.bitcast(builder.or_(field, word((bias + fraction) << fraction)), kind.llvm)  # 2**fraction + field
    return builder.fsub(shifted, ir.Constant(kind.llvm, [2.0**fraction + bias] * kind.lanes))


def _emit_mantissa(builder: ir.IRBuilder, kind: VectorType, x: ir.Value) -> ir.Value:
    word, fraction, bias = _bit_layout(kind)
    bits = builder.and_(builder.bitcast(x, word(0).type), word((1 << fraction) - 1))
    return builder.bitcast(builder.or_(bits, word(bias << fraction)), kind.llvm)


def _emit_permute(builder: ir.IRBuilder, kind: VectorType, x: ir.Value, order: ir.Value) -> ir.Value:
    word, single = _bit_layout(kind)[0], kind.dtype.bitwidth == 32
    places = builder.and_(builder.fptosi(order, word(0).type), word(kind.lanes - 1))
    # LLVM finds these instructions by itself only where the order changes within the loop.
    if VECTOR_BITS == NATIVE_BITS == 512:
        return call_llvm(builder, f"llvm.x86.avx512.permvar.{'sf' if single else 'df'}.512", kind.llvm, x, places)
    if VECTOR_BITS == 256 <= NATIVE_BITS:  # which moves a float64 as two halves
        floats = ir.VectorType(ir.FloatType(), 8)
        halves = places if single else builder.add(builder.mul(places, word(2 + (2 << 32))), word(1 << 32))
        operands = builder.bitcast(x, floats), builder.bitcast(halves, ir.VectorType(I32, 8))
        return builder.bitcast(call_llvm(builder, "llvm.x86.avx2.permps", floats, *operands), kind.llvm)
    if IS_ARM and VECTOR_BITS == 128:  # NEON's table look-up moves each byte by itself
        size, octets = kind.dtype.bitwidth // 8, ir.VectorType(I8, 16)
        each_byte, within_lane = (int.from_bytes(bytes(run), "little") for run in ([size] * size, range(size)))
        sources = builder.add(builder.mul(places, word(each_byte)), word(within_lane))
        operands = builder.bitcast(x, octets), builder.bitcast(sources, octets)
        return builder.bitcast(call_llvm(builder, "llvm.aarch64.neon.tbl1.v16i8", octets, *operands), kind.llvm)
    result = ir.Constant(kind.llvm, None)
    for lane in map(I32, range(kind.lanes)):
        result = builder.insert_element(result, builder.extract_element(x, builder.extract_element(places, lane)), lane)
    return result


permute = _on_each_lane(_emit_permute)  # in each lane, `x[order % lanes]`, for an order of whole numbers
low_bits_as_exponent = _on_each_lane(_emit_low_bits_as_exponent)  # 2**n, from a number whose low bits are n + bias
power_of_two = _on_each_lane(_emit_power_of_two)  # 2**n, with n rounded to an integer in the range of normal numbers
exponent = _on_each_lane(_emit_exponent)  # a positive, normal x is mantissa(x) * 2**exponent(x) ...
mantissa = _on_each_lane(_emit_mantissa)  # ... with the mantissa in [1, 2)


@primitive
def scalar_sqrt(_: Any, x: Any) -> Any:
    """The square root of a float64, as one instruction. Numba's `math.sqrt` would call libm."""
    return types.float64(types.float64), lambda c, b, s, args: call_llvm(b, "llvm.sqrt.f64", args[0].type, *args)


@primitive
def lanes(_: Any, like: Any) -> Any:
    """The number of lanes for the dtype of a pointer or vector: a constant."""
    return types.int64(like), lambda c, b, s, args: I64(VectorType(like.dtype).lanes)


@primitive
def splat(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the dtype of the pointer or vector `like`."""
    kind = like if isinstance(like, VectorType) else VectorType(like.dtype)
    return kind(like, value), lambda c, b, s, args: _lifted(c, b, kind, [value], args[1:])[0]


@primitive
def by_dtype(_: Any, like: Any, single: Any, double: Any) -> Any:
    """`single` where `like` is of float32 and `double` where it is of float64, chosen at compile time."""
    index = 1 if like.dtype.bitwidth == 32 else 2
    return (like, single, double)[index](like, single, double), lambda c, b, s, args: args[index]


@primitive
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes of `mask` and `b` elsewhere. One of the two may be a scalar."""
    kind = _vector_among((a, b))
    assert kind is not None, "where needs a vector"
    return kind(mask, a, b), lambda c, ir_, s, args: ir_.select(args[0], *_lifted(c, ir_, kind, (a, b), args[1:]))


@primitive
def horner(_: Any, x: Any, coefficients: Any) -> Any:
    """`coefficients[0] + coefficients[1] * x + ...`, for a tuple of constants."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        *lower, total = _lifted(context, builder, x, coefficients, cgutils.unpack_tuple(builder, args[1]))
        for coefficient in reversed(lower):
            total = emit_fma(builder, x, total, args[0], coefficient)
        return total

    return x(x, coefficients), emit


def emit_reduction(builder: ir.IRBuilder, combine: Callable[..., ir.Value], value: ir.Value) -> ir.Value:
    while (half := value.type.count // 2) >= 1:
        low, high = (emit_shuffle(builder, value, value, list(range(i, i + half))) for i in (0, half))
        value = combine(builder, low, high)
    return builder.extract_element(value, I32(0))


def _reduction(combine: Callable[..., ir.Value]) -> Callable[..., Any]:
    return primitive(lambda _, x: (x.dtype(x), lambda c, b, s, args: emit_reduction(b, combine, args[0])))


first_lane = _reduction(lambda b, x, y: x)
lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@primitive
def load(_: Any, pointer: Any) -> Any:
    """A whole vector from memory, at any alignment."""
    kind = VectorType(pointer.dtype)
    return kind(pointer), lambda c, b, s, args: emit_load(b, kind, args[0])


@primitive
def store(_: Any, pointer: Any, value: Any) -> Any:
    kind = VectorType(pointer.dtype)
    return types.void(pointer, kind), lambda c, b, s, args: emit_store(b, kind, *args)


@primitive
def copy_vector(_: Any, source: Any, dest: Any) -> Any:
    """Copy as many elements as a vector has lanes."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        stored = emit_load_stored(builder, VectorType(source.dtype).lanes, args[0])
        emit_store_stored(builder, args[1], emit_converted(builder, stored, *args))

    return types.void(source, dest), emit


@primitive
def prefetch_vectors(_: Any, pointer: Any, count: Any) -> Any:
    """Prefetch a constant number of vectors."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        elements = count.literal_value * VectorType(pointer.dtype).lanes
        for offset in range(0, elements, LINE_BYTES // stored_size(pointer)):
            emit_prefetch(builder, builder.gep(args[0], [I64(offset)]))

    return types.void(pointer, count), emit


@primitive
def store_past_cache(_: Any, pointer: Any, value: Any) -> Any:
    """A non-temporal store, which bypasses the cache. `pointer` is aligned to a vector; end with `fence`."""
    kind = VectorType(pointer.dtype)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        stored = emit_rounded(builder, args[1], args[0])
        place = builder.bitcast(args[0], stored.type.as_pointer())
        instruction = builder.store(stored, place, align=kind.lanes * stored_size(pointer))
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(pointer, kind), emit


@primitive
def fence(_: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@primitive
def _first_lanes(_: Any, like: Any, count: Any) -> Any:
    kind = VectorType(like.dtype)
    return MaskType(kind.lanes)(like, types.int64), lambda c, b, s, args: emit_first_lanes(b, kind, args[1])


@primitive
def _masked_load(_: Any, pointer: Any, mask: Any) -> Any:
    kind = VectorType(pointer.dtype)
    return kind(pointer, mask), lambda c, b, s, args: emit_load(b, kind, *args)


@primitive
def _masked_store(_: Any, pointer: Any, value: Any, mask: Any) -> Any:
    kind = VectorType(pointer.dtype)
    return types.void(pointer, kind, mask), lambda c, b, s, args: emit_store(b, kind, *args)


# Masked accesses are slow on some CPUs (a masked store takes a dozen cycles on Zen 3), so whole vectors avoid them.


@inline
def load_first(pointer: Ptr, count: int) -> Vec:
    """Load up to `count` > 0 elements, with zeros in the other lanes. No memory beyond them is touched."""
    return load(pointer) if count >= lanes(pointer) else _masked_load(pointer, _first_lanes(pointer, count))


@inline
def store_first(pointer: Ptr, value: Vec, count: int) -> None:
    """Store up to `count` lanes. Nothing beyond them is touched."""
    if count >= lanes(pointer):
        store(pointer, value)
    else:
        _masked_store(pointer, value, _first_lanes(pointer, count))


@inline
def keep_first(value: Vec, count: int, other: float) -> Vec:
    """`value` in up to `count` lanes, and `other` in the rest."""
    return value if count >= lanes(value) else where(_first_lanes(value, count), value, other)


@inline
def weighted(weight: Vec, value: Vec) -> Vec:
    """`weight * value`, in which a zero weight hides a value that is NaN or infinite."""
    return where(weight == 0.0, 0.0, weight * value)
