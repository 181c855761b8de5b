"""Counter-based random numbers: each is a hash of a key and a position, so none has to be stored."""

import hashlib
import math

from hotloop.kernels.core.problems import Noise, RandomOperand
from hotloop.kernels.core.views import computed
from hotloop.kernels.math import fma, log, sqrt

from .tracing import Real

RANDOM_BITS = 23  # with the half that centres them, they fit a float32
MIXING = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)  # the shifts and factors of MurmurHash3's finaliser
_SINE = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in reversed(range(7)))


def _key(seed: int, stream: int) -> int:
    """The 64-bit key from which a kernel hashes its random bits, for one seed and one stream."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, stream), digest_size=8).digest(), "little", signed=True)


def _start(first_row: int, row_size: int) -> int:
    return first_row * row_size % 2**32


def keyed(noise: Noise) -> RandomOperand:
    """Turn a `Noise`'s seed and first row into the key and the start index that kernels take."""
    start = computed(_start, noise.first_row, math.prod(noise.shape[1:]))
    return RandomOperand(noise.shape, computed(_key, noise.seed, noise.stream), start)


def normal(u: Real, v: Real) -> Real:
    """A standard normal number from two uniform ones, by Box and Muller. Taylor's series gives the sine to 1e-9."""
    turn, series = v - 0.5, _SINE[0]
    for coefficient in _SINE[1:]:
        series = fma(turn * turn, series, coefficient)
    return sqrt(-2 * log(u)) * turn * series


def two_noises(noise: Noise) -> tuple[Noise, Noise]:
    """The two independent uniform operands that `normal` takes."""
    return noise, noise._replace(stream=1)
