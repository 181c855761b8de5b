"""The sine and the cosine, as `formulas/angles.py` describes them. Those of libdevice need a stack, and float64."""

import functools
import math
from collections.abc import Sequence

from hotloop.kernels.formulas import angles

from .intrinsics import F32, I64, Value, below, bits_of, cast, fma, high_product, i32, when, where


def _window(exponent: Value, largest: int) -> list[Value]:
    """Three words of 2 / pi, from the first bit on whose product with `2**exponent` is no multiple of 4."""
    words = [angles.two_by_pi() >> place & (1 << 64) - 1 for place in range(angles.PI_BITS, -1, -64)]
    first, shift = (exponent + 62) >> 6, (exponent + 62) & 63
    chosen = [cast(word, I64) for word in words[:4]]
    for start in range(1, (largest + 62) // 64 + 1):  # selects, since an indexed table would be put on the stack
        chosen = [where(first == start, word, known) for word, known in zip(words[start:], chosen, strict=False)]
    return [chosen[i] << shift | chosen[i + 1] >> 1 >> (63 - shift) for i in range(3)]


def _exactly_reduced(x: Value) -> tuple[Value, Value]:
    """`n % 4` and r, for a finite x of at least 1 in size."""
    digits, bias = (23, 127) if x.type == F32 else (52, 1023)
    bits = cast(bits_of(abs(x)), I64)
    whole = bits & (1 << digits) - 1 | 1 << digits  # |x| = whole * 2**exponent
    first, second, third = _window((bits >> digits) - (bias + digits), bias - digits)
    middle = whole * second + high_product(whole, third)
    top = whole * first + high_product(whole, second) + cast(below(middle, whole * second), I64)
    n = i32((top + (1 << 61)) >> 62)  # two bits of the product lie before the point
    high, low = top << 2 | middle >> 62, middle << 2 | (whole * third) >> 62
    is_negative = high < 0
    high, low = where(is_negative, ~high, high), where(is_negative, ~low, low)
    size = fma(cast(low >> 1, x.type), 2.0**-63, cast(high, x.type)) * (math.pi / 2 * 2.0**-64)
    return where(x < 0, -n, n), where(is_negative ^ (x < 0), -size, size)


def _series(square: Value, coefficients: Sequence[float]) -> Value:
    last = cast(coefficients[-1], square.type)
    return functools.reduce(lambda total, term: fma(total, square, term), reversed(coefficients[:-1]), last)


def _turned_sine(quarter_turns: int, x: Value) -> Value:
    """`sin(x + quarter_turns * pi / 2)`."""
    is_single = x.type == F32
    (limit, pieces), shift = angles.fast_reduction(is_single, True), angles.rounding_shift(is_single)
    shifted, r = fma(x, 2 / math.pi, shift), x
    for piece in pieces:
        r = fma(shifted - shift, -piece, r)
    n, r = when((abs(x) > limit) & (abs(x) < math.inf), lambda: _exactly_reduced(x), (i32(bits_of(shifted)), r))
    n += quarter_turns
    sine = r * _series(r * r, angles.SINE_32 if is_single else angles.SINE_64)
    value = where(n & 1 == 0, sine, _series(r * r, angles.COSINE_32 if is_single else angles.COSINE_64))
    return where(n & 2 == 0, value, -value)


sin, cos = functools.partial(_turned_sine, 0), functools.partial(_turned_sine, 1)
