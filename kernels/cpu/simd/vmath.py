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
_LOG2_E = 1 / math.log(2)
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

# erfc(z) * exp(z**2) / t as a polynomial in 2t - 1, where t = 2 / (2 + z): Chebyshev fits by mpmath.chebyfit, for z up
# to 10 (error 1.4e-8) and up to 27 (7.5e-17). Beyond those, exp(-z**2) is zero.
_ERFC_32 = (
    0.5107913479452255, 0.3435804652164478, 0.1397363243115952, 0.018217872704866002, -0.010756932415744129,
    -0.003215815401683039, 0.0015391452932627134, 0.00035368151561642185, -0.00028274835257066395,
    3.665325728573062e-05,
)  # fmt: skip
_ERFC_64 = (
    0.5107913526210115, 0.343580342206907, 0.13973604627803127, 0.018221115753252606, -0.010755330944908322,
    -0.0032395925276399945, 0.0015453060317798472, 0.0004186479349283046, -0.00033153675720755724,
    -1.7184886554743135e-05, 7.223523812121005e-05, -1.707885476789588e-05, -1.084665512313278e-05,
    8.075506851362416e-06, -5.699326449370558e-07, -1.8556185396199952e-06, 1.0216700330561601e-06,
    4.8072714639974596e-08, -3.2304420413728246e-07, 1.1801334048034131e-07, 4.046829138237653e-08,
    -3.387787004296681e-08, 9.206911996340358e-10, 2.3835066485484357e-09,
)  # fmt: skip


@inline
def _reduce(x: Vec) -> tuple[Vec, Vec, Vec]:
    """Range reduction: an integer n, a small q with `exp(x) = 2**n * (1 + q)`, and 2**n if normal or infinite."""
    shift = by_dtype(x, 1.5 * 2.0**23 + 127, 1.5 * 2.0**52 + 1023)  # leaves no bits for a fraction, and adds the bias
    biased = fma(x, _LOG2_E, shift)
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
def gaussian(x: Vec) -> Vec:
    """`exp(-x**2 / 2)`, which cannot overflow and so is quicker than `exp`."""
    _, q, scale = _reduce(at_least(x * x * -0.5, by_dtype(x, -88.0, -709.0)))  # at the bottom, scale is 0
    return fma(q, scale, scale)


@inline
def normal_cdf(x: Vec) -> Vec:
    """The standard normal CDF, with an absolute error of a few epsilon and a relative one of about x**2 epsilon."""
    half_t = 1.0 / fma(abs(x), 1 / _SQRT_2, 2.0)
    tail = half_t * gaussian(x) * horner(fma(half_t, 4.0, -1.0), by_dtype(x, _ERFC_32, _ERFC_64))
    return where(x < 0.0, tail, 1.0 - tail)
