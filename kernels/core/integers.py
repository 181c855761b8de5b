"""Integer arithmetic for block sizes and loop bounds."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def clip(a: int, low: int, high: int) -> int:
    """`a` clamped to the bounds, or `low` if the bounds cross."""
    return max(low, min(a, high))


def even_size(total: int, most: int, multiple: int) -> int:
    """A block size, a multiple of `multiple`, that cuts `total` into the fewest even blocks of about `most` or less."""
    return round_up(ceil_div(max(total, 1), ceil_div(max(total, 1), max(most, multiple))), multiple)
