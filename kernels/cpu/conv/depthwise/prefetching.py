"""Prefetching that is spread through the arithmetic, which hides the wait for memory.

A *prefetcher* is a few words that describe pieces of memory, and how far prefetching them has got. They come in pairs.
"""

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, itemsize, pointer_at, prefetch
from hotloop.kernels.cpu.tuning import LINE_BYTES

# The next line's address and the end of its piece; the pieces' length, distance and number; and the lines in a turn.
_NEXT, _END, _LENGTH, _APART, _PIECES, _AT_ONCE, PREFETCHER_WORDS = range(7)
PAIR_WORDS = 2 * PREFETCHER_WORDS


@inline
def aim(prefetcher: Ints, row: Ptr, pixels: int, pixel_step: int, channels: int, channel_step: int, turns: int) -> None:
    """Set a prefetcher to some channels of some pixels, which it is to fetch in so many turns."""
    length, apart, pieces = channels, pixel_step, pixels
    if channel_step != 1:
        length, apart, pieces = pixels * pixel_step, channel_step, channels * (0 < pixel_step <= 2)
    elif pixel_step == channels:
        length, pieces = pixels * channels, min(pixels, 1)
    length = round_up(length * itemsize(row), LINE_BYTES) + LINE_BYTES * (address_of(row) % LINE_BYTES != 0)
    prefetcher[_NEXT], prefetcher[_END] = address_of(row), address_of(row) + length
    prefetcher[_LENGTH], prefetcher[_APART], prefetcher[_PIECES] = length, apart * itemsize(row), pieces
    prefetcher[_AT_ONCE] = ceil_div(length // LINE_BYTES * pieces, max(turns, 1))


@inline
def idle(pair: Ints) -> Ints:
    """The pair, with nothing to fetch until its prefetchers are aimed."""
    pair[_AT_ONCE] = pair[PREFETCHER_WORDS + _AT_ONCE] = 0
    return pair


@inline
def _advance(prefetcher: Ints) -> None:
    line, left = prefetcher[_NEXT], prefetcher[_AT_ONCE]
    while left > 0:
        prefetch(pointer_at(line, prefetcher))
        line, left = line + LINE_BYTES, left - 1
        if line >= prefetcher[_END]:
            prefetcher[_END] += prefetcher[_APART]
            prefetcher[_PIECES] -= 1
            line = prefetcher[_END] - prefetcher[_LENGTH]
            if prefetcher[_PIECES] <= 0:
                prefetcher[_AT_ONCE] = left = 0
    prefetcher[_NEXT] = line


@inline
def take_turn(pair: Ints) -> None:
    """Prefetch the next few lines of both prefetchers. A null pair does nothing."""
    if address_of(pair):
        _advance(pair)
        _advance(pair + PREFETCHER_WORDS)
