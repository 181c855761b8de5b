"""Prefetching during the GEMMs, so that the transforms between them do not wait for memory.

A *queue* lists runs of memory, and gives them out in pieces, one for each call of the micro-kernel.
"""

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import clip, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, itemsize, pointer_at
from hotloop.kernels.cpu.tuning import LINE_BYTES

from .transforms import TiledImages, covered, pixel_at

# A queue is these words, and then the address and the bytes of each run.
_NEXT, _END, _BYTES, _PIECE, _RUNS = range(5)
QUEUE_WORDS = _RUNS + 2 * 64


@inline
def clear_queue(queue: Ints) -> None:
    queue[_NEXT], queue[_END], queue[_BYTES], queue[_PIECE] = _RUNS, _RUNS, 0, 0


@inline
def add_runs(queue: Ints, first: Ptr, count: int, apart: int, length: int) -> None:
    """Add `count` runs of `length` elements, as far as there is room."""
    for i in range(clip((QUEUE_WORDS - queue[_END]) // 2, 0, count)):
        run = queue + queue[_END]
        run[0], run[1] = address_of(first + i * apart), length * itemsize(first)
        queue[_END] += 2
        queue[_BYTES] += run[1]


@inline
def add_images(queue: Ints, a: TiledImages, channels: int) -> None:
    """Add the rows that the tiles cover of the first image, if these channels fill at least half of them."""
    d, h, w = covered(a.d), covered(a.h), covered(a.w)
    if a.channel_step == 1 and 0 < a.w.step <= 2 * channels:
        rows, length = h.length, w.length * a.w.step
        if a.h.step == length:
            rows, length = min(rows, 1), rows * length
        for z in range(d.first, d.first + d.length):
            add_runs(queue, pixel_at(a, 0, z, h.first, w.first), rows, a.h.step, length)


@inline
def share_out(queue: Ints, calls: int) -> None:
    """Size the pieces for so many calls. Each run may end with a short piece."""
    runs = (queue[_END] - _RUNS) // 2
    queue[_PIECE] = round_up(queue[_BYTES] // max(calls - calls % max(runs, 1), 1), LINE_BYTES)


@inline
def next_piece(queue: Ints, otherwise: Ptr, otherwise_bytes: int) -> tuple[Ptr, int]:
    """The start and the bytes of the next piece, or the given ones if the queue is empty."""
    if queue[_NEXT] == queue[_END]:
        return otherwise, otherwise_bytes
    run = queue + queue[_NEXT]
    start, length = run[0], min(run[1], queue[_PIECE])
    run[0], run[1] = start + length, run[1] - length
    queue[_NEXT] += 0 if run[1] else 2
    return pointer_at(start, otherwise), length
