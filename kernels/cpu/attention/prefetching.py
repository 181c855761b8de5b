"""A queue of the rows that an item will read or write next, which the micro-kernel prefetches as it multiplies.

The rows of a head usually lie far apart, where the hardware prefetcher does not follow them. The queue is at the start
of the scratch: the number of the region in progress, the number of regions, and the four fields of each, in
bytes.
"""

from hotloop.kernels.cpu.gemm.prefetching import Region
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ptr, address_of, as_bytes, as_ints, itemsize, pointer_at
from hotloop.kernels.cpu.tuning import LINE_BYTES

_CURRENT, _COUNT, _HEAD = range(3)
_START, _ROWS, _LENGTH, _PITCH, _FIELDS = range(5)
_MOST_REGIONS = 12
QUEUE_BYTES = 8 * (_HEAD + _MOST_REGIONS * _FIELDS)
_TURN_BYTES = 2 * LINE_BYTES  # for each turn of the micro-kernel's loop


@inline
def clear_queue(scratch: Ptr) -> None:
    queue = as_ints(scratch)
    queue[_CURRENT] = queue[_COUNT] = 0


@inline
def enqueue(scratch: Ptr, start: Ptr | Bytes, rows: int, length: int, pitch: int) -> None:
    queue = as_ints(scratch)
    if rows > 0 and queue[_COUNT] < _MOST_REGIONS:
        entry = queue + (_HEAD + queue[_COUNT] * _FIELDS)
        entry[_START], entry[_ROWS] = address_of(start), rows
        entry[_LENGTH], entry[_PITCH] = length * itemsize(start), pitch * itemsize(start)
        queue[_COUNT] += 1


@inline
def has_queued(scratch: Ptr) -> bool:
    return as_ints(scratch)[_CURRENT] < as_ints(scratch)[_COUNT]


@inline
def dequeue(scratch: Ptr, turns: int) -> Region:
    """Take as many rows as the micro-kernel can prefetch in so many turns."""
    queue = as_ints(scratch)
    entry = queue + (_HEAD + queue[_CURRENT] * _FIELDS)
    rows = min(turns * _TURN_BYTES // round_up(entry[_LENGTH], _TURN_BYTES), entry[_ROWS])
    region = Region(pointer_at(entry[_START], as_bytes(scratch)), rows, entry[_LENGTH], entry[_PITCH])
    entry[_START] += rows * entry[_PITCH]
    entry[_ROWS] -= rows
    queue[_CURRENT] += entry[_ROWS] == 0
    return region
