"""`2**(delta * rate)` in half the instructions of `vmath.exp`, for the selective scan.

The relative error is within 3 epsilon, and a product of 0 gives exactly 1.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import primitive

from .vector import Vec, at_least, by_dtype, fma, horner, lane_sum, splat, where

# 2**r for |r| up to 1 / 2: a minimax fit whose constant term is 1, with a relative error of 1e-7.
EXP2_32 = 1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727
EXP2_64 = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))  # Taylor's series, with an error of 2e-16
# Adding one of these rounds a number to an integer, which it leaves in the low bits.
_ROUNDER_32, _ROUNDER_64 = 1.5 * 2.0**23, 1.5 * 2.0**52


@primitive
def _add_to_exponent(_: Any, x: Any, low_bits: Any) -> Any:
    """`x * 2**n`, from a number whose low bits are n. x and the result must be normal numbers."""
    words = ir.VectorType(ir.IntType(x.dtype.bitwidth), x.lanes)
    fraction_bits = ir.Constant(words, [np.finfo(str(x.dtype)).nmant] * x.lanes)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        bits, n = (builder.bitcast(arg, words) for arg in args)
        return builder.bitcast(builder.add(bits, builder.shl(n, fraction_bits)), x.llvm)

    return x(x, x), emit


@inline
def _is_in_range(product: Vec) -> Any:
    return abs(product) <= by_dtype(product, 125.0, 1021.0)


@inline
def all_in_range(delta: Vec, rate: Vec) -> bool:
    """Whether `bounded_decay` will do in every lane. It will not for a NaN."""
    return lane_sum(where(_is_in_range(delta * rate), splat(rate, 0.0), 1.0)) == 0.0


@inline
def bounded_decay(delta: Vec, rate: Vec) -> Vec:
    """`2**(delta * rate)`, where the product is at most 125 in magnitude, or 1021 in float64."""
    rounder = by_dtype(rate, _ROUNDER_32, _ROUNDER_64)
    rounded = fma(delta, rate, rounder)
    fraction = fma(delta, rate, rounder - rounded)
    return _add_to_exponent(horner(fraction, by_dtype(rate, EXP2_32, EXP2_64)), rounded)


@inline
def decay(delta: Vec, rate: Vec) -> Vec:
    """`bounded_decay` with the same bits within its range, and 0, infinity or NaN beyond that."""
    product = delta * rate
    return where(_is_in_range(product), bounded_decay(delta, rate), at_least(product * math.inf, 0.0))
