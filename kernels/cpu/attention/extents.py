"""Which keys a mask leaves to each panel of queries, so that the passes can skip the others.

Causal, padding and window masks have rows of three runs: hidden keys, keys that the mask does not change, and hidden
keys again. A launch before each pass measures such runs, once for all the heads that share the mask. A panel's *extent*
is the range of keys that any of its queries may see, and the range that the mask changes for none of them.

A kernel takes a mask as bytes, and a null pointer `like` of its type. A boolean mask is read through `as_bytes`.
"""

import math
import sys

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, address_of, as_bytes, as_ints, stored_like
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import by_dtype

from .panels import offset
from .plan import Plan

_START, _STOP, _PLAIN_START, _PLAIN_STOP, EXTENT_WORDS = range(5)
# A term up to here is taken for the dtype's lowest value. The first is bfloat16's, which is a little above float32's.
# That of float16 does not count, since a score can make up for it.
_LOWEST_32, _LOWEST_64 = -(2 - 2**-7) * 2.0**127, -sys.float_info.max


@inline
def mask_from(p: Plan, mask: Ptr, n: int, head: int, i: int, j: int) -> Ptr:
    return stored_like(as_bytes(mask) + (offset(p.mask, 0, n, head, i) + j * p.mask.column) * p.mask.itemsize, mask)


@inline
def _run_length(first: Bytes, count: int, itemsize: int, direction: int) -> int:
    """How many of `count` elements have the bits of the first, going forwards (1) or backwards (-1) from it."""
    here, pairs, done = first if direction > 0 else first + (itemsize - 1), (count - 1) * itemsize, 0
    while done + 16 <= pairs:  # each byte is compared with its like in the next element
        words = here + (done if direction > 0 else -done - 15)
        a, b = as_ints(words), as_ints(words + direction * itemsize)
        if a[0] ^ b[0] | a[1] ^ b[1]:
            break
        done += 16
    while done < pairs and here[direction * done] == here[direction * (done + itemsize)]:
        done += 1
    return done // itemsize + 1


@inline
def _term(p: Plan, row: Ptr, key: int) -> float:
    """What the mask adds to a score."""
    if p.mask.itemsize == 1:
        return 0.0 if as_bytes(row)[key] else -math.inf
    return row[key]


@inline
def _measure_row(p: Plan, row: Ptr, i: int) -> tuple[int, int, int]:
    """The first key that query `i` may see, the end of the plain keys from there on, and the end of all.

    The dtype's lowest value hides a key only if the query surely sees another, whose score is far greater.
    """
    keys, size, bits, lowest = p.keys, p.mask.itemsize, as_bytes(row), by_dtype(row, _LOWEST_32, _LOWEST_64)
    first, last = _term(p, row, 0), _term(p, row, keys - 1)
    start = _run_length(bits, keys, size, 1) if first <= lowest else 0
    stop = keys - _run_length(bits + (keys - 1) * size, keys, size, -1) if last <= lowest else keys
    term = _term(p, row, start) if start < stop else -math.inf
    if not term > lowest / 2 or p.formula or (p.causal and start > i):
        start, stop = start if first == -math.inf else 0, stop if last == -math.inf else keys
        term = _term(p, row, start) if start < stop else -math.inf
    return start, start + _run_length(bits + start * size, stop - start, size, 1) if term == 0 else start, stop


@Kernel
def measure_mask(item: Item, p: Plan, mask: Bytes, like: Ptr, extents: Ints, heads: int, panels: int) -> None:
    """Set the extent of one panel, in an array (sequences, heads, panels). The mask's rows are contiguous."""
    rest, panel = divmod(item.number, panels)
    n, head = divmod(rest, heads)
    extent, first = extents + item.number * EXTENT_WORDS, panel * p.panel
    extent[_START], extent[_STOP], extent[_PLAIN_START], extent[_PLAIN_STOP] = p.keys, 0, 0, p.keys
    for i in range(first, min(first + p.panel, p.queries) if p.mask.row else 1):
        start, plain_stop, stop = _measure_row(p, mask_from(p, stored_like(mask, like), n, head, i, 0), i)
        extent[_START], extent[_STOP] = min(extent[_START], start), max(extent[_STOP], stop)
        extent[_PLAIN_START], extent[_PLAIN_STOP] = (
            max(extent[_PLAIN_START], start),
            min(extent[_PLAIN_STOP], plain_stop),
        )


@inline
def _extent_of(p: Plan, extents: Ints, n: int, head: int, i: int) -> Ints:
    return extents + offset(p.extents, 0, n, head, i // p.panel)


@inline
def seen_keys(p: Plan, extents: Ints, n: int, head: int, first: int, count: int) -> tuple[int, int]:
    """The range of keys that some panels of queries may see, given `causal`, and `extents` if that is not null."""
    start, stop = 0, p.keys
    if address_of(extents):
        start, stop = p.keys, 0
        for i in range(first, first + count, p.panel):
            extent = _extent_of(p, extents, n, head, i)
            start, stop = min(start, extent[_START]), max(stop, extent[_STOP])
    return start, min(stop, first + count) if p.causal else stop


@inline
def plain_keys(p: Plan, extents: Ints, n: int, head: int, i: int) -> tuple[int, int]:
    """A range of keys whose scores the mask does not change, for the panel of query `i`."""
    if not address_of(extents):
        return 0, 0
    extent = _extent_of(p, extents, n, head, i)
    return extent[_PLAIN_START], extent[_PLAIN_STOP]
