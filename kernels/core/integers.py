"""Integer arithmetic for block sizes and loop bounds."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def clip(a: int, low: int, high: int) -> int:
    """`a` within the bounds, or `low` where the bounds cross."""
    return max(low, min(a, high))


def even_size(total: int, most: int, multiple: int) -> int:
    """A size, in whole multiples, that cuts `total` into the fewest and most even parts of about `most` or less."""
    return round_up(ceil_div(max(total, 1), ceil_div(max(total, 1), max(most, multiple))), multiple)
