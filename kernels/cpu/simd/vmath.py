"""Elementary functions of a vector, with no call into libm.

`exp`, `expm1`, `log`, `log1p`, `tanh` and `sigmoid` are within 4 ulp in both dtypes. NaN gives NaN, and infinities give
the limits. Kernels run with subnormals flushed, so a subnormal argument or result counts as zero.
"""

import math

from hotloop.kernels.cpu.jit.compiler import inline

from .vector import (
    Vec,
    at_least,
    at_most,
    by_dtype,
    copysign,
    exponent,
    fma,
    horner,
    low_bits_as_exponent,
    mantissa,
    power_of_two,
    where,
)

INF, NAN = math.inf, math.nan
LOG2_E = 1 / math.log(2)
_SQRT_2 = math.sqrt(2)

# ln 2 as a sum of two terms. The first is short, so its product with any exponent is exact.
_LN2_HIGH = 22713 / 32768
_LN2_LOW = 1.4286068203094173e-06

# (exp(r) - 1 - r) / r**2 for |r| up to ln(2) / 2: Chebyshev fits by mpmath.chebyfit, with errors of 7e-8 and 1e-16.
_EXP_32 = 0.5, 0.16666576666119928, 0.04166655421298415, 0.008363232883682618, 0.0013926250831497611
_EXP_64 = (
    0.5000000000000001, 0.16666666666666669, 0.041666666666623824, 0.008333333333330039, 0.0013888888917367081,
    0.00019841269863171557, 2.4801521057868204e-05, 2.7557268276905696e-06, 2.7620201591031547e-07,
    2.5100472505694996e-08,
)  # fmt: skip
# (atanh(s) - s) / s**3 as a Taylor series, cut where the next term is below half an ulp.
_ATANH_32, _ATANH_64 = (tuple(1 / k for k in range(3, last + 1, 2)) for last in (9, 21))

# 2**r for |r| up to 1 / 2.
_EXP2_32, _EXP2_64 = (tuple(c / LOG2_E**k for k, c in enumerate((1.0, 1.0, *fit))) for fit in (_EXP_32, _EXP_64))

# normal_cdf(-x) * exp(x**2 / 2) as a quotient of two polynomials: weighted least-squares fits, for x up to 13.3 and up
# to 37.7, with relative errors of 2.3e-9 and 1.1e-17 times 1 + x**2 / 16. Beyond those, exp(-x**2 / 2) is zero.
_ABOVE_32 = 0.5, 0.4265124191819327, 0.17452354638134257, 0.03770089058165551, 0.003682006878705278
_BELOW_32 = 1.0, 1.6509095141556926, 1.1662805625394825, 0.446474970780163, 0.09451274509836902, 0.009229198706787957
_ABOVE_64 = (
    0.5, 0.7615282329007833, 0.5747767249461878, 0.275611421839581, 0.09156010102027111, 0.021753078400358155,
    0.0036937397935969305, 0.0004334538779373263, 3.210645253784587e-05, 1.1579331131123245e-06,
)  # fmt: skip
_BELOW_64 = (
    1.0, 2.3209410266044306, 2.501396461554064, 1.6525394677645888, 0.7432387026039887, 0.23860499012321332,
    0.05560758502053566, 0.009339311520736167, 0.0010894102546022539, 8.047894172301912e-05, 2.9025078814938844e-06,
)  # fmt: skip
# Adding one of these leaves no bits for a fraction, and puts an exponent's bias in the low bits.
_SHIFT_32, _SHIFT_64 = 1.5 * 2.0**23 + 127, 1.5 * 2.0**52 + 1023


@inline
def _reduce(x: Vec) -> tuple[Vec, Vec, Vec]:
    """Range reduction: an integer n, a small q with `exp(x) = 2**n * (1 + q)`, and 2**n if normal or infinite."""
    shift = by_dtype(x, _SHIFT_32, _SHIFT_64)
    biased = fma(x, LOG2_E, shift)
    n = biased - shift
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return n, fma(r * r, horner(r, by_dtype(x, _EXP_32, _EXP_64)), r), low_bits_as_exponent(biased)


@inline
def exp(x: Vec) -> Vec:
    limit = by_dtype(x, 110.0, 750.0)  # past both overflow and underflow
    n, q, _ = _reduce(at_most(at_least(x, -limit), limit))
    first = at_most(at_least(n, -100.0), 100.0)  # 2**n itself may be out of range: apply it in two steps
    return (q + 1.0) * power_of_two(first) * power_of_two(n - first)


@inline
def _bounded_expm1(x: Vec) -> Vec:
    _, q, scale = _reduce(x)
    return fma(scale, q, scale - 1.0)


@inline
def expm1(x: Vec) -> Vec:
    """`exp(x) - 1`, for x up to 80."""
    return _bounded_expm1(at_least(x, -80.0))


@inline
def log(x: Vec) -> Vec:
    m, n = mantissa(x), exponent(x)
    high = m > _SQRT_2
    f, n = where(high, m * 0.5, m) - 1.0, where(high, n + 1.0, n)
    s = f / (f + 2.0)  # log(1 + f) = 2 atanh(s), and 2s = f - s * f
    tail = s * s * horner(s * s, by_dtype(x, _ATANH_32, _ATANH_64))
    value = fma(n, _LN2_HIGH, f - fma(s, fma(tail, -2.0, f), n * -_LN2_LOW))
    return where((x > 0.0) & (x < INF), value, where(x == 0.0, -INF, where(x < 0.0, NAN, x)))


@inline
def log1p(x: Vec) -> Vec:
    """`log(1 + x)`, for finite x above -1."""
    u = x + 1.0
    return log(u) + (x - (u - 1.0)) / u  # the second term restores what rounding took from u


@inline
def tanh(x: Vec) -> Vec:
    e = _bounded_expm1(at_most(abs(x), 20.0) * 2.0)
    return copysign(e / (e + 2.0), x)


@inline
def sigmoid(x: Vec) -> Vec:
    _, q, scale = _reduce(at_most(at_least(-x, -80.0), by_dtype(x, 88.75, 709.8)))  # at the top, scale is infinite
    return 1.0 / fma(q + 1.0, scale, 1.0)


@inline
def exp2_of_product(x: Vec, factor: float, fit: tuple[float, ...]) -> Vec:
    """`2**(x * factor)`, with a shorter reduction than `exp`'s, and from a `fit` of 2**r for |r| up to 1 / 2.

    The product must be within the range of the exponents; at that of the subnormals the result is 0.
    """
    shift = by_dtype(x, _SHIFT_32, _SHIFT_64)
    biased = fma(x, factor, shift)
    return horner(fma(x, factor, shift - biased), fit) * low_bits_as_exponent(biased)


@inline
def gaussian(x: Vec) -> Vec:
    """`exp(-x**2 / 2)`, with a relative error of about x**2 epsilon."""
    return exp2_of_product(at_most(x * x, by_dtype(x, 176.0, 1418.0)), -LOG2_E / 2, by_dtype(x, _EXP2_32, _EXP2_64))


@inline
def normal_cdf(x: Vec) -> Vec:
    """The standard normal CDF, with an absolute error of a few epsilon and a relative one of about x**2 epsilon."""
    size = at_most(abs(x), 40.0)
    quotient = horner(size, by_dtype(x, _ABOVE_32, _ABOVE_64)) / horner(size, by_dtype(x, _BELOW_32, _BELOW_64))
    tail = quotient * gaussian(x)
    return where(x < 0.0, tail, 1.0 - tail)
