"""The sine and the cosine of a vector, within 4 ulp for every finite argument, with no call into libm.

`formulas/angles.py` describes the method.
"""

import functools
import math
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import I64, call_llvm, primitive
from hotloop.kernels.formulas import angles
from hotloop.kernels.formulas.angles import COSINE_32, COSINE_64, PI_BITS, SINE_32, SINE_64

from .vector import Vec, VectorType, by_dtype, emit_fma, horner

_WINDOW_BITS = 192  # of 2 / pi that one angle is multiplied by
_DOUBLE = ir.DoubleType()


@functools.cache
def _fuses() -> bool:
    """Whether `fma` rounds only once on this CPU."""
    probe = "define float @f(float %a) { %b = call float @llvm.fmuladd.f32(float %a, float %a, float %a) ret float %b }"
    return "fmadd" in target.machine().emit_assembly(llvm.parse_assembly(probe))


def _constant(kind: VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind.llvm, [value] * kind.lanes)


def _emit_exact_reduction(builder: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`n % 4` and r as float64, for a finite float64 of at least 1 in size."""
    window, table = ir.IntType(_WINDOW_BITS), ir.IntType(PI_BITS)
    bits = builder.bitcast(x, I64)
    whole = builder.or_(builder.and_(bits, I64((1 << 52) - 1)), I64(1 << 52))
    whole = builder.select(builder.icmp_signed("<", bits, I64(0)), builder.neg(whole), whole)
    exponent = builder.sub(builder.and_(builder.lshr(bits, I64(52)), I64(0x7FF)), I64(1075))  # x = whole * 2**exponent
    # The bits of 2 / pi before the window add only multiples of 4. Two bits of the product lie before the point.
    dropped = builder.zext(builder.sub(I64(PI_BITS - _WINDOW_BITS + 2), exponent), table)
    inverse = builder.trunc(builder.lshr(table(angles.two_by_pi()), dropped), window)
    product = builder.mul(builder.sext(whole, window), inverse)
    n = builder.lshr(builder.add(product, window(1 << _WINDOW_BITS - 3)), window(_WINDOW_BITS - 2))
    fraction, total = builder.shl(product, window(2)), _DOUBLE(0)
    for place in 53, 106, 159:  # the first piece has the sign, and the sums are exact where they cancel
        piece = builder.trunc(builder.ashr(fraction, window(_WINDOW_BITS - place)), I64)
        piece = piece if place == 53 else builder.and_(piece, I64((1 << 53) - 1))
        total = builder.fadd(total, builder.fmul(builder.sitofp(piece, _DOUBLE), _DOUBLE(2.0**-place)))
    return builder.sitofp(builder.trunc(n, I64), _DOUBLE), builder.fmul(total, _DOUBLE(math.pi / 2))


def _slow_path(module: ir.Module, kind: VectorType, limit: float) -> ir.Function:
    """The function `(x, (shifted n, r))` that corrects the pair in the lanes whose x is finite and beyond the limit."""
    pair, is_single = ir.ArrayType(kind.llvm, 2), kind.dtype.bitwidth == 32
    signature = ir.FunctionType(pair, [kind.llvm, pair])
    function = cgutils.get_or_insert_function(module, signature, f"reduce_large_angles.{kind.suffix}")
    if not function.is_declaration:
        return function
    function.linkage = "linkonce_odr"
    for attribute in "cold", "noinline", "nounwind":
        function.attributes.add(attribute)
    builder = ir.IRBuilder(function.append_basic_block())
    slots = [cgutils.alloca_once_value(builder, value) for value in cgutils.unpack_tuple(builder, function.args[1])]
    with cgutils.for_range(builder, I64(kind.lanes)) as loop:
        x = builder.extract_element(function.args[0], loop.index)
        x = builder.fpext(x, _DOUBLE) if is_single else x
        size = call_llvm(builder, "llvm.fabs.f64", _DOUBLE, x)
        is_finite = builder.fcmp_ordered("<", size, _DOUBLE(math.inf))
        with builder.if_then(builder.and_(builder.fcmp_ordered(">", size, _DOUBLE(limit)), is_finite)):
            n, r = _emit_exact_reduction(builder, x)
            shifted = builder.fadd(n, _DOUBLE(angles.rounding_shift(is_single)))
            for slot, value in zip(slots, (shifted, r), strict=True):
                value = builder.fptrunc(value, kind.llvm.element) if is_single else value
                builder.store(builder.insert_element(builder.load(slot), value, loop.index), slot)
    builder.ret(cgutils.pack_array(builder, [builder.load(slot) for slot in slots]))
    return function


@primitive
def _reduced(_: Any, x: Any) -> Any:
    """A number whose two lowest bits are `n % 4`, and r."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        is_single, r = x.dtype.bitwidth == 32, args[0]
        limit, pieces = angles.fast_reduction(is_single, _fuses())
        shift = _constant(x, angles.rounding_shift(is_single))
        shifted = emit_fma(builder, x, r, _constant(x, 2 / math.pi), shift)
        n = builder.fsub(shifted, shift)
        for piece in pieces:
            r = emit_fma(builder, x, n, _constant(x, -piece), r)
        pair = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [shifted, r]))
        size = call_llvm(builder, f"llvm.fabs.{x.suffix}", x.llvm, args[0])
        is_large = builder.bitcast(builder.fcmp_ordered(">", size, _constant(x, limit)), ir.IntType(x.lanes))
        with builder.if_then(cgutils.is_not_null(builder, is_large), likely=False):
            builder.store(builder.call(_slow_path(builder.module, x, limit), [args[0], builder.load(pair)]), pair)
        return builder.load(pair)

    return types.UniTuple(x, 2)(x), emit


@primitive
def _by_quadrant(_: Any, shifted: Any, sine: Any, cosine: Any) -> Any:
    """`sine`, `cosine`, `-sine` or `-cosine`, as the two lowest bits of `shifted` say."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        top = sine.dtype.bitwidth - 1
        words = ir.VectorType(ir.IntType(top + 1), sine.lanes)
        zero, one, to_sign = (ir.Constant(words, [value] * sine.lanes) for value in (0, 1, top))
        n = builder.bitcast(args[0], words)
        chosen = builder.select(builder.icmp_signed("<", builder.shl(n, to_sign), zero), args[2], args[1])
        sign = builder.shl(builder.lshr(n, one), to_sign)
        return builder.bitcast(builder.xor(builder.bitcast(chosen, words), sign), sine.llvm)

    return sine(shifted, sine, cosine), emit


@inline
def _sine_of_reduced(shifted: Vec, r: Vec) -> Vec:
    sine = r * horner(r * r, by_dtype(r, SINE_32, SINE_64))
    return _by_quadrant(shifted, sine, horner(r * r, by_dtype(r, COSINE_32, COSINE_64)))


@inline
def sin(x: Vec) -> Vec:
    shifted, r = _reduced(x)
    return _sine_of_reduced(shifted, r)


@inline
def cos(x: Vec) -> Vec:
    shifted, r = _reduced(x)
    return _sine_of_reduced(shifted + 1.0, r)
