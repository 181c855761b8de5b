"""The constants from which both back ends compute sines and cosines.

An angle is first reduced to `n * pi / 2 + r`, with |r| up to about pi / 4. That subtracts `n * pi / 2` in a few exact
pieces (Cody and Waite). Where n is too large for this, a slow path multiplies by 2 / pi in integers (Payne and Hanek).
"""

import functools
import math

# sin(r) / r and cos(r) as Taylor series in r**2, cut where the next term is far below an ulp.
SINE_32, SINE_64, COSINE_32, COSINE_64 = (
    tuple((-1) ** (k // 2) / math.factorial(k) for k in range(last % 2, last + 1, 2)) for last in (9, 17, 10, 16)
)
PI_BITS = 1216  # after the binary point: enough for the largest float64, and a window beyond it


@functools.cache
def _half_pi() -> int:
    """`pi / 2 * 2**PI_BITS`, by Machin's formula."""

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** (k // 2) * ((1 << PI_BITS + 32) // (k * n**k)) for k in range(1, PI_BITS // 2, 2))

    return 8 * arctan_of_inverse(5) - 2 * arctan_of_inverse(239) >> 32


def two_by_pi() -> int:
    """`2 / pi * 2**PI_BITS`."""
    return (1 << 2 * PI_BITS) // _half_pi()


def fast_reduction(is_single: bool, fuses: bool) -> tuple[float, list[float]]:
    """The largest angle for the fast path, and pi / 2 in pieces. Unless `fma` fuses, their products with n must fit."""
    if is_single:
        limit, bits, count = (2.0**20, 24, 3) if fuses else (2.0**12, 12, 6)
    else:
        limit, bits, count = (2.0**40, 53, 3) if fuses else (2.0**20, 33, 5)
    places = [bits * piece - 1 for piece in range(1, count + 1)]
    return limit, [math.ldexp((_half_pi() >> PI_BITS - place) % (1 << bits), -place) for place in places]


def rounding_shift(is_single: bool) -> float:
    """A number whose last place is 1. Adding it rounds to an integer, which the low bits then hold."""
    return 1.5 * 2.0 ** (23 if is_single else 52)
