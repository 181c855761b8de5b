"""The logarithm, the error function and powers of a vector, in the forms that users get.

Unlike those in `simd/vmath.py`, these also take subnormal arguments, since plain `@njit` code does not flush them.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import primitive
from hotloop.kernels.cpu.simd import vmath
from hotloop.kernels.cpu.simd.vector import (
    Vec,
    at_least,
    at_most,
    by_dtype,
    copysign,
    exponent,
    fma,
    horner,
    mantissa,
    power_of_two,
    splat,
    sqrt,
    where,
)
from hotloop.kernels.cpu.simd.vmath import INF, NAN

from .vectors import any_lane

_LEAST_NORMAL_32, _LEAST_NORMAL_64 = (float(np.finfo(dtype).tiny) for dtype in (np.float32, np.float64))
_LIFT_BITS = 64  # which make any subnormal normal
_LIFT, _LOG_LIFT, _SQRT_2 = 2.0**_LIFT_BITS, _LIFT_BITS * math.log(2), math.sqrt(2)
MOST_MULTIPLIED = 8  # up to this whole exponent, multiplying is as accurate as the general way

# Taylor series: of erf(x) / x in x**2, up to 1 / 2; of (atanh(s) - s) / s**3 in s**2; and of 2**r.
_ERF_32, _ERF_64 = (
    tuple(2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(terms))
    for terms in (7, 12)
)
_ATANH_32, _ATANH_64 = (tuple(1 / k for k in range(3, last + 1, 2)) for last in (11, 23))
_EXP2_32, _EXP2_64 = (tuple(math.log(2) ** k / math.factorial(k) for k in range(terms)) for terms in (8, 14))
# 2 / ln 2 as a sum of two terms, of which the first has 12 bits.
_TWO_BY_LN2_HIGH, _TWO_BY_LN2_LOW = 2955 / 1024, -0.00035210572207318528


@inline
def log(x: Vec) -> Vec:
    is_small = x < by_dtype(x, _LEAST_NORMAL_32, _LEAST_NORMAL_64)
    if any_lane(is_small):
        return vmath.log(where(is_small, x * _LIFT, x)) - where(is_small, _LOG_LIFT, splat(x, 0.0))
    return vmath.log(x)


@inline
def erf(x: Vec) -> Vec:
    far = copysign(fma(vmath.normal_cdf(abs(x) * -_SQRT_2), -2.0, 1.0), x)
    return where(abs(x) < 0.5, x * horner(x * x, by_dtype(x, _ERF_32, _ERF_64)), far)


@primitive
def _head(_: Any, x: Any) -> Any:
    """x with only the upper half of its digits, so that the product of two heads is exact."""
    words = ir.VectorType(ir.IntType(x.dtype.bitwidth), x.lanes)
    kept = ir.Constant(words, [-1 << (12 if x.dtype.bitwidth == 32 else 27)] * x.lanes)
    return x(x), lambda c, b, s, args: b.bitcast(b.and_(b.bitcast(args[0], words), kept), x.llvm)


@inline
def _long_log2(x: Vec) -> tuple[Vec, Vec]:
    """The binary logarithm of a finite x above 0, as the sum of a head and a rest."""
    is_small = x < by_dtype(x, _LEAST_NORMAL_32, _LEAST_NORMAL_64)
    x = where(is_small, x * _LIFT, x)
    m, n = mantissa(x), where(is_small, exponent(x) - _LIFT_BITS, exponent(x))
    m, n = where(m > _SQRT_2, m * 0.5, m), where(m > _SQRT_2, n + 1.0, n)
    inverse, divisor = 1.0 / (m + 1.0), _head(m + 1.0)
    s_head = _head((m - 1.0) * inverse)  # log(m) = 2 atanh(s), for s = (m - 1) / (m + 1)
    s_rest = ((m - 1.0) - s_head * divisor - s_head * (m - (divisor - 1.0))) * inverse
    s = s_head + s_rest
    beyond_head = fma(s * (s * s), horner(s * s, by_dtype(x, _ATANH_32, _ATANH_64)), s_rest)
    high, low = s_head * _TWO_BY_LN2_HIGH, fma(beyond_head, 2 * vmath.LOG2_E, s_head * _TWO_BY_LN2_LOW)
    head = _head(n + high + low)
    return head, n - head + high + low


@inline
def _positive_power(x: Vec, y: Vec) -> Vec:
    """`2**(y * log2(x))`, for a finite x above 0. The product has extra digits, since its error becomes relative."""
    head, rest = _long_log2(x)
    y = at_most(at_least(y, -1e20), 1e20)  # enough to overflow with any x but 1
    high, low = _head(y) * head, fma(y - _head(y), head, y * rest)
    limit, shift = by_dtype(x, 160.0, 1100.0), by_dtype(x, 1.5 * 2.0**23, 1.5 * 2.0**52)
    n = at_most(at_least(high + low, -limit), limit) + shift - shift
    r = where(abs(n) < limit, high - n + low, 0.0)
    first = at_most(at_least(n, -100.0), 100.0)  # 2**n itself may be out of range: apply it in two steps
    return horner(r, by_dtype(x, _EXP2_32, _EXP2_64)) * power_of_two(first) * power_of_two(n - first)


@inline
def _is_whole(size: Vec) -> Any:
    large = by_dtype(size, 2.0**23, 2.0**52)
    return (size >= large) | (size + large - large == size)


@inline
def power(x: Vec, y: Vec) -> Vec:
    """`x ** y`, with the special cases of C's `pow`."""
    size, is_whole = abs(x), _is_whole(abs(y))
    at_an_end = where(((size == 0.0) & (y < 0.0)) | ((size == INF) & (y > 0.0)), INF, splat(x, 0.0))
    result = where((size > 0.0) & (size < INF), _positive_power(size, y), at_an_end)
    result = where(is_whole & ~_is_whole(abs(y) * 0.5), copysign(result, x), result)
    result = where((x != x) | (y != y) | ((x < 0.0) & (x > -INF) & ~is_whole), NAN, result)
    return where((y == 0.0) | (x == 1.0), 1.0, result)


@inline
def small_power(x: Vec, y: Vec) -> Vec:
    """`x ** y` by multiplying, for a y that is the same in all lanes, whole, and at most `MOST_MULTIPLIED` in size."""
    count, square, result = int(abs(y[0])), x * x, splat(x, 1.0)
    if count & 1:
        result *= x
    if count & 2:
        result *= square
    if count & 4:
        result *= square * square
    if count & 8:
        result *= (square * square) * (square * square)
    return 1.0 / result if y[0] < 0 else result


@inline
def uniform_power(x: Vec, y: Vec) -> Vec:
    """`x ** y`, for a y that is the same in all lanes. Of a constant one, only the branch that it takes is left."""
    if abs(y[0]) <= MOST_MULTIPLIED and y[0] == int(y[0]):
        return small_power(x, y)
    if y[0] == 0.5:
        return where(x == -INF, INF, sqrt(x) + 0.0)  # the sum turns -0 into 0
    return power(x, y)


@inline
def integer_power(x: int, y: int) -> int:
    """`x ** y` of two integers, as Numba defines it: a negative exponent gives the whole part."""
    if y < 0 and abs(x) != 1:
        return 0
    result, y = 1, y & 1 if y < 0 else y
    while y:
        result, x, y = result * x if y & 1 else result, x * x, y >> 1
    return result
