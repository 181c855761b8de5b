"""Prefetching from within the micro-kernel, so that what a later call reads arrives while the FMA units are busy.

A *region* is some rows of a matrix. Each turn of the micro-kernel's loop moves one step along them, as if they lay end
to end, and prefetches a few cache lines there. The step is such that the call gets through the region.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, itemsize, stored_like, wide_or_null, wide_size
from hotloop.kernels.cpu.simd.tile import prefetch_lines
from hotloop.kernels.cpu.tuning import LINE_BYTES, TILE_BYTES

# A region as the micro-kernel is given it, in bytes: the step, or 0 for no region; the place that has been reached; the
# address; the gap between two rows; and the reciprocal of a row's length, in fixed point.
_STEP, _PLACE, _START, _GAP, _PER_BYTE, REGION_WORDS = range(6)
_FRACTION_BITS = 40
_TURN_LINES = min(TILE_BYTES // 32, 4)  # about as many as memory can deliver in the time of a turn
_TURN_BYTES = _TURN_LINES * LINE_BYTES


class Region(NamedTuple):
    start: Ptr
    rows: int
    length: int  # of a row, in elements
    pitch: int


@inline
def region_of(start: Ptr, rows: int, row_step: int, columns: int, column_step: int) -> Region:
    """The memory of a matrix. It is empty if neither the rows nor the columns are contiguous.

    A narrow matrix is measured in float32, so that the regions of all operands have one type.
    """
    first, ratio = stored_like(start, wide_or_null(start)), wide_size(start) // itemsize(start)
    if column_step != 1:
        rows, row_step, columns, column_step = columns, column_step, rows, row_step
    if column_step != 1 or min(rows, columns) <= 0:
        return Region(first, 0, 0, 0)
    if row_step == columns:
        return Region(first, 1, ceil_div(rows * columns, ratio), 0)
    return Region(first, rows, ceil_div(columns, ratio), row_step // ratio)


@inline
def share_of(whole: Region, part: int, parts: int) -> Region:
    """One of several even parts of a region."""
    if whole.rows == 1:
        length = whole.length // parts
        return Region(whole.start + part * length, 1, length, 0)
    first, stop = whole.rows * part // parts, whole.rows * (part + 1) // parts
    return Region(whole.start + first * whole.pitch, stop - first, whole.length, whole.pitch)


@inline
def describe(region: Region, turns: int, words: Ints) -> None:
    """Fill in the words for a call that makes so many turns."""
    length = round_up(region.length * itemsize(region.start), _TURN_BYTES)
    most = _TURN_BYTES if region.rows > 1 else 2 * _TURN_BYTES  # memory delivers contiguous lines faster
    words[_STEP], words[_PLACE] = min(ceil_div(region.rows * length, max(turns, 1)), most), 0
    words[_START], words[_GAP] = address_of(region.start), region.pitch * itemsize(region.start) - length
    words[_PER_BYTE] = ceil_div(1 << _FRACTION_BITS, length) if region.rows > 1 else 0


@inline
def describe_nothing(words: Ints) -> None:
    words[_STEP] = 0


@inline
def prefetch_turn(words: Ints) -> None:
    """Take one step along a region. All state stays in the words, since the micro-kernel has no registers to spare."""
    if words[_STEP]:
        place = words[_PLACE] & -_TURN_BYTES
        words[_PLACE] += words[_STEP]
        address = words[_START] + place + (place * words[_PER_BYTE] >> _FRACTION_BITS) * words[_GAP]
        prefetch_lines(address, _TURN_LINES)
        if words[_STEP] > _TURN_BYTES:
            prefetch_lines(address + _TURN_BYTES, _TURN_LINES)
