"""The instructions that widen vectors of narrow numbers to float32, and that round them back, to nearest even.

Narrow numbers are loaded and stored as integers. Which dtype those stand for is told by the element type of the LLVM
pointer: `i16` for bfloat16, `half` for float16 and `i8` for int8. So code that casts a pointer for some arithmetic must
cast it back.
"""

import functools
from collections.abc import Callable

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from hotloop.kernels.core.dtypes import BFLOAT16, FLOAT16, INT8, DType

from . import target

PAIR: DType = np.dtype(np.uint32)  # two bfloat16, which only the micro-kernel reads: see `simd/pairs.py`
ELEMENTS = {BFLOAT16: ir.IntType(16), FLOAT16: ir.HalfType(), INT8: ir.IntType(8), PAIR: ir.IntType(32)}
_DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}

_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF  # as the bits of a float32
_HALF_INFINITY, _HALF_NAN, _HALF_LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400  # as the bits of a float16
_EXTRA_BITS, _EXTRA_BIAS = 13, 112 << 23  # what float32 has beyond float16, in its fraction and in its exponent


def narrow_dtype(pointer: ir.Value) -> DType | None:
    """The narrow dtype that a pointer to reals points at, or None for float32 and float64."""
    return _DTYPES.get(pointer.type.pointee)


def stored_vector(pointer: ir.Value, lanes: int) -> ir.VectorType:
    """The type in which so many of a pointer's elements are loaded and stored."""
    dtype = narrow_dtype(pointer)
    return ir.VectorType(pointer.type.pointee if dtype is None else ir.IntType(8 * dtype.itemsize), lanes)


def element_bytes(stored: ir.VectorType) -> int:
    return int(stored.element.intrinsic_name[1:]) // 8


@functools.cache
def _converts_float16() -> bool:
    """Whether the CPU has instructions for float16. Without them, LLVM would call a library."""
    probe = "define float @f(ptr %p) { %h = load half, ptr %p %w = fpext half %h to float ret float %w }"
    return "__extend" not in target.machine().emit_assembly(llvm.parse_assembly(probe))


def _constants(element: ir.Type, like: ir.Value) -> Callable[[float], ir.Constant]:
    """A maker of constant vectors with as many lanes as `like`."""
    kind = ir.VectorType(element, like.type.count)
    return lambda value: ir.Constant(kind, [value] * kind.count)


def _shifted_to_even(builder: ir.IRBuilder, bits: ir.Value, shift: int) -> ir.Value:
    """`bits / 2**shift`, rounded to nearest even. A carry out of the fraction rightly raises the exponent."""
    word = _constants(ir.IntType(32), bits)
    is_odd = builder.and_(builder.lshr(bits, word(shift)), word(1))
    return builder.lshr(builder.add(builder.add(bits, word((1 << shift - 1) - 1)), is_odd), word(shift))


def _float16_widened_by_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """The bits of a float32, from those of a float16. No step makes a subnormal float32, which would count as zero."""
    word, real = _constants(ir.IntType(32), bits), _constants(ir.FloatType(), bits)
    magnitude = builder.and_(bits, word(0x7FFF))
    is_special = builder.icmp_signed(">=", magnitude, word(_HALF_INFINITY))
    bias = builder.select(is_special, word(2 * _EXTRA_BIAS), word(_EXTRA_BIAS))
    normal = builder.add(builder.shl(magnitude, word(_EXTRA_BITS)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, real(0).type), real(2.0**-24)), bits.type)
    result = builder.select(builder.icmp_signed("<", magnitude, word(_HALF_LEAST_NORMAL)), subnormal, normal)
    return builder.or_(result, builder.shl(builder.xor(bits, magnitude), word(16)))


def _float16_rounded_by_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """The bits of a float16, from those of a float32."""
    word, real = _constants(ir.IntType(32), bits), _constants(ir.FloatType(), bits)
    magnitude = builder.and_(bits, word(_MAGNITUDE))
    result = _shifted_to_even(builder, builder.sub(magnitude, word(_EXTRA_BIAS)), _EXTRA_BITS)
    result = builder.select(builder.icmp_signed(">", result, word(_HALF_INFINITY)), word(_HALF_INFINITY), result)
    # The last place of a float32 near 0.5 is that of a subnormal float16, so this sum rounds as one must.
    beside_half = builder.bitcast(builder.fadd(builder.bitcast(magnitude, real(0).type), real(0.5)), bits.type)
    is_subnormal = builder.icmp_signed("<", magnitude, word((_HALF_LEAST_NORMAL << _EXTRA_BITS) + _EXTRA_BIAS))
    result = builder.select(is_subnormal, builder.and_(beside_half, word(0xFFFF)), result)
    result = builder.select(builder.icmp_signed(">", magnitude, word(_INFINITY)), word(_HALF_NAN), result)
    return builder.or_(result, builder.lshr(builder.xor(bits, magnitude), word(16)))


def _bfloat16_widened_by_shuffle(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """The bits of eight float32. AVX2 loads into both halves of a register for free, and then needs one shuffle."""

    def shuffled(a: ir.Value, b: ir.Value, order: list[int]) -> ir.Value:
        return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))

    words, halves = builder.bitcast(stored, ir.VectorType(ir.IntType(64), 2)), ir.VectorType(stored.type.element, 16)
    twice = builder.bitcast(shuffled(words, words, [0, 1, 0, 1]), halves)
    return shuffled(twice, ir.Constant(halves, None), [j for i in (0, 1, 2, 3, 12, 13, 14, 15) for j in (16, i)])


def emit_widened(builder: ir.IRBuilder, stored: ir.Value, pointer: ir.Value) -> ir.Value:
    """The reals in a `stored_vector` that was loaded through this pointer."""
    if (dtype := narrow_dtype(pointer)) is None:
        return stored
    word, reals = _constants(ir.IntType(32), stored), ir.VectorType(ir.FloatType(), stored.type.count)
    if dtype == PAIR:
        return builder.bitcast(stored, reals)
    if dtype == INT8:
        return builder.sitofp(stored, reals)
    if dtype == FLOAT16 and _converts_float16():
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), reals.count)), reals)
    if dtype == BFLOAT16 and reals.count == 8 and target.NATIVE_BITS == 256:
        return builder.bitcast(_bfloat16_widened_by_shuffle(builder, stored), reals)
    bits = builder.zext(stored, word(0).type)
    bits = builder.shl(bits, word(16)) if dtype == BFLOAT16 else _float16_widened_by_bits(builder, bits)
    return builder.bitcast(bits, reals)


def emit_rounded(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> ir.Value:
    """The `stored_vector` that is to be stored through this pointer. Values for int8 must be within its range."""
    if (dtype := narrow_dtype(pointer)) is None:
        return value
    word, stored = _constants(ir.IntType(32), value), stored_vector(pointer, value.type.count)
    if dtype == FLOAT16 and _converts_float16():
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), stored.count)), stored)
    if dtype == INT8:  # the last place of this sum is 1, so its lowest bits are the nearest integer
        value = builder.fadd(value, _constants(ir.FloatType(), value)(1.5 * 2**23))
    bits = builder.bitcast(value, word(0).type)
    if dtype == BFLOAT16:  # the carry could turn a NaN into zero or infinity
        bits = builder.select(
            builder.fcmp_unordered("uno", value, value), word(0x7FC0), _shifted_to_even(builder, bits, 16)
        )
    elif dtype == FLOAT16:
        bits = _float16_rounded_by_bits(builder, bits)
    return builder.trunc(bits, stored)


def emit_load_scalar(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """The real at a pointer of any dtype."""
    if narrow_dtype(pointer) is None:
        return builder.load(pointer)
    stored = builder.load(builder.bitcast(pointer, stored_vector(pointer, 1).as_pointer()))
    return builder.extract_element(emit_widened(builder, stored, pointer), ir.IntType(32)(0))


def emit_store_scalar(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    if narrow_dtype(pointer) is None:
        builder.store(value, pointer)
    else:
        stored = emit_rounded(builder, builder.bitcast(value, ir.VectorType(value.type, 1)), pointer)
        builder.store(stored, builder.bitcast(pointer, stored.type.as_pointer()))
