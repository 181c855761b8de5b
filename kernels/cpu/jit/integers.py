"""Integer helpers that compiled code can call. They work from Python too."""

from hotloop.kernels.core import integers
from hotloop.kernels.cpu.tuning import LINE_BYTES

from .compiler import inline

ceil_div, round_up = inline(integers.ceil_div), inline(integers.round_up)
clip, even_size = inline(integers.clip), inline(integers.even_size)


@inline
def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return a


@inline
def spread_pitch(width: int, itemsize: int) -> int:
    """A row pitch for rows of `width` elements, padded where they would otherwise map to a few cache sets."""
    return width + LINE_BYTES // itemsize if width * itemsize % (4 * LINE_BYTES) == 0 else width
