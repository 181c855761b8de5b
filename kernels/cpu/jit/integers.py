"""Integer helpers for plans and loop bounds. They work from Python too."""

from hotloop.kernels.cpu.tuning import LINE_BYTES

from .compiler import inline


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@inline
def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@inline
def clip(a: int, low: int, high: int) -> int:
    """`a` within the bounds; `low` where they cross."""
    return max(low, min(a, high))


@inline
def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return a


@inline
def even_size(total: int, most: int, multiple: int) -> int:
    """A size, in whole multiples, that cuts `total` into the fewest and most even parts of about `most` or less."""
    return round_up(ceil_div(max(total, 1), ceil_div(max(total, 1), max(most, multiple))), multiple)


@inline
def spread_pitch(width: int, itemsize: int) -> int:
    """A distance between rows of `width` elements at which they do not crowd into a few cache sets."""
    return width + LINE_BYTES // itemsize if width * itemsize % (4 * LINE_BYTES) == 0 else width
