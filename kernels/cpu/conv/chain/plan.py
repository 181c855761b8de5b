"""Planning for a fused chain: an expansion (1 x 1), a depthwise convolution and a projection (1 x 1).

The expansion or the projection may be absent. Rows are numbered through the whole batch. The split of the work follows
the number of threads, since each band computes again the rows that it shares with the next. No sum crosses the split.
"""

from hotloop.kernels.core.integers import ceil_div, clip, even_size, round_up
from hotloop.kernels.cpu.conv.depthwise.microkernel import TERM_WORDS
from hotloop.kernels.cpu.gemm.microkernel import row_table_words
from hotloop.kernels.cpu.jit.integers import spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import BLOCK_BYTES, ITEM_WORK, LINE_BYTES, TILE_BYTES, TILE_ROWS
from hotloop.kernels.cpu.window import Window

_BAND_PIXELS = (
    200  # the fewest for a thread: each reads all the weights, and expands a row or two that another does too
)
_STEP_PIXELS = 96  # enough to pay for a call of the micro-kernel and for reading a panel, and few enough for L1
_STEPS = 5  # the fewest for each thread, so that the threads end together
_BLOCKS = 4  # of channels, for each thread
_PROJECTIONS = 6  # items for each thread
_PROJECTED_PIXELS = 9 * TILE_ROWS  # the fewest in an item that shares its panels with another


@struct
class Plan(Struct):
    # Given.
    itemsize: int
    window: Window  # of the depthwise convolution
    inputs: int  # of the expansion, or 0 if there is none
    outputs: int  # of the projection, or 0
    x_pitch: int  # from pixel to pixel, through the whole batch
    y_pitch: int
    # Derived.
    ends: int  # of bands, at each of which an item starts: two to a band, but the last may have one
    blocks: int  # of the depthwise convolution's channels, in whole panels
    step_rows: int  # of a band, which go through all stages together
    keeps_weights: int  # whether they stay in cache from one step to the next
    ring_rows: int
    ring_size: int  # elements from one panel's ring to the next; 0 if there is one step, so that one ring serves all
    pitch: int  # of the depthwise convolution's results
    projected_pixels: int  # in an item of the projection, if that is a phase of its own; or 0
    projected_channels: int
    projected_at: int  # offsets in an item's scratch, in words: the projection's row table follows the expansion's
    terms_at: int
    ring_at: int  # in elements
    filtered_at: int
    schedule: Schedule


def _source_rows(v: Window, rows: int) -> int:
    """The most source rows from the first to the last that so many rows of outputs read."""
    h = v.h
    skipped = ceil_div(rows - 1, h.out) * max(h.size - h.out * h.stride, 0) * (v.batch > 1)
    return min((rows - 1) * h.stride + h.taps + skipped, v.batch * h.size)


def _split(p: Plan, threads: int) -> None:
    """Cut the work into bands and steps; and, where the bands are too few for the threads, into blocks of channels."""
    v, panel = p.window, TILE_BYTES // p.itemsize
    rows, pixels = v.batch * v.h.out, v.batch * v.h.out * v.w.out
    p.ends, p.blocks = clip(pixels // _BAND_PIXELS, 1, min(rows, threads)), 1
    if p.ends == threads:
        most_rows = rows if threads == 1 else rows // (_STEPS * threads)
        p.step_rows = clip(most_rows, 1, even_size(rows, ceil_div(_STEP_PIXELS, v.w.out), 1))
        return
    p.step_rows = even_size(rows, min(ceil_div(2 * _STEP_PIXELS, v.w.out), ceil_div(rows, p.ends)), 1)
    p.blocks = min(ceil_div(_BLOCKS * threads, p.ends), ceil_div(v.channels, panel))
    if p.outputs and p.blocks > 1:
        p.projected_channels = even_size(p.outputs, ceil_div(p.outputs * p.ends, _PROJECTIONS * threads), panel)
        parts = max(ceil_div(_PROJECTIONS * threads, ceil_div(p.outputs, p.projected_channels)), p.ends)
        p.projected_pixels = even_size(pixels, max(ceil_div(pixels, parts), _PROJECTED_PIXELS), TILE_ROWS)


def plan_chain(p: Plan, threads: int) -> None:
    """Fill in the derived fields of a plan that is otherwise zero."""
    v, size = p.window, p.itemsize
    step, panel, line, rows = VECTOR_BYTES // size, TILE_BYTES // size, LINE_BYTES // size, v.batch * v.h.out
    pixels = rows * v.w.out
    work = v.batch * v.h.size * v.w.size * p.inputs + pixels * (v.h.taps * v.w.taps + 4 + p.outputs)
    p.schedule.work = work * v.channels // step
    _split(p, clip(p.schedule.work // (2 * ITEM_WORK), 1, threads))
    p.keeps_weights = (p.inputs + p.outputs) * v.channels * size <= p.blocks * BLOCK_BYTES
    p.pitch = spread_pitch(v.channels, size) if p.outputs else p.y_pitch
    if p.inputs:
        p.ring_rows = _source_rows(v, p.step_rows)
        p.ring_size = spread_pitch(p.ring_rows * v.w.size * panel, size) if p.step_rows < rows else 0

    p.projected_at = row_table_words(p.ring_rows * v.w.size)
    p.terms_at = p.projected_at + row_table_words(p.projected_pixels or p.step_rows * v.w.out)
    p.ring_at = round_up((p.terms_at + p.step_rows * (1 + v.h.taps * TERM_WORDS)) * 8 // size, line)
    rings = p.ring_size * ceil_div(v.channels, p.blocks * panel) or p.ring_rows * v.w.size * panel
    p.filtered_at = p.ring_at + round_up(rings, line)
    filtered = p.step_rows * v.w.out * p.pitch if p.outputs and not p.projected_pixels else 0
    p.schedule.scratch_bytes = (p.filtered_at + filtered) * size
    p.schedule.first = p.ends * p.blocks
    if p.projected_pixels:
        p.schedule.second = ceil_div(pixels, p.projected_pixels) * ceil_div(p.outputs, p.projected_channels)
        p.schedule.shared_bytes = pixels * p.pitch * size
