"""The order in which a pass takes the rows. It follows from a key alone, and its memory does not grow with the rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core.checks import Array

from .columns import Rows

_AT_ONCE = 1 << 15  # the most entries of a permutation that are in memory
_ROUNDS = 6  # of the Feistel network


def checked_shuffle(shuffle: Any) -> bool | str:
    if isinstance(shuffle, bool | np.bool_):
        return bool(shuffle)
    if isinstance(shuffle, str) and shuffle == "batch":
        return shuffle
    raise (ValueError if isinstance(shuffle, str) else TypeError)(
        f"shuffle must be True, False or 'batch', got {shuffle!r}"
    )


def _scrambled(values: Array, half: int, keys: Array) -> Array:
    """A Feistel network, which is one-to-one on numbers of `2 * half` bits. Its rounds use SplitMix64's finaliser."""
    left, right = values >> half, values & (1 << half) - 1
    for key in keys:
        mixed = right + key
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            mixed = (mixed ^ mixed >> shift) * factor
        left, right = right, left ^ mixed >> 64 - half
    return left << half | right


def _permutation(count: int, key: Sequence[int], start: int, stop: int) -> Array:
    """The entries from `start` to `stop` of the random permutation of `range(count)` that `key` selects."""
    rng = np.random.default_rng(key)
    if count <= _AT_ONCE:
        return rng.permutation(count)[start:stop]
    half, keys = ((count - 1).bit_length() + 1) // 2, rng.bit_generator.random_raw(_ROUNDS)
    values = _scrambled(np.arange(start, min(stop, count), dtype=np.uint64), half, keys)
    outside = np.flatnonzero(values >= count)
    while outside.size:  # follow each one's cycle until it is back in the range
        values[outside] = _scrambled(values[outside], half, keys)
        outside = outside[values[outside] >= count]
    return values.view(np.int64)


def batches(
    span: range, size: int, shuffle: bool | str = False, key: Sequence[int] = (), done: int = 0
) -> Iterator[Rows]:
    """The rows of each batch of a pass over `span`, but for the first `done`. A short batch comes last."""
    count = len(span)
    if shuffle is True:
        step = size * max(_AT_ONCE // size, 1)
        for start in range(done * size, count, step):
            rows = _permutation(count, key, start, start + step) + span.start
            yield from (rows[i : i + size] for i in range(0, len(rows), size))
        return
    whole = count // size
    for first in range(done, whole, _AT_ONCE):
        stop = min(first + _AT_ONCE, whole)
        for block in _permutation(whole, key, first, stop).tolist() if shuffle else range(first, stop):
            yield slice(span.start + block * size, span.start + (block + 1) * size)
    if count % size and done <= whole:
        yield slice(span.start + whole * size, span.stop)


def length(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def part(rows: Rows, span: slice) -> Rows:
    return slice(rows.start + span.start, rows.start + span.stop) if isinstance(rows, slice) else rows[span]
