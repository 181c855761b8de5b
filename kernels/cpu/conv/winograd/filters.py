"""Winograd's transform of the weights, and its transpose for their gradient.

Between the caller's array and the passes, a block of weights is *plain*: `[source channel, tap, dest channel]`.
"""

from hotloop.kernels.cpu.conv.direct.plan import Plan as DirectPlan
from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, itemsize, null
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_BYTES

from .plan import WEIGHT_ROWS, Plan
from .transforms import Lines, apply_pass


@inline
def _move(
    back: bool, weights: Ptr, w_row: int, w_column: int, plain: Ptr, pitch: int, rows: int, columns: int, add: int
) -> None:
    if back:
        copy_block(plain, pitch, 1, weights, w_row, w_column, rows, columns, add)
    else:
        copy_block(weights, w_row, w_column, plain, pitch, 1, rows, columns, 0)


@inline
def move_weights(q: DirectPlan, back: bool, weights: Ptr, plain: Ptr, pitch: int, rows: int, columns: int) -> None:
    """Copy a block to its plain form, or `back`, by matrices that are contiguous one way in the caller's array."""
    v, s = q.window, q.weights
    taps_last = s.w == 1 and s.h == v.w.taps and (v.d.taps == 1 or s.d == v.h.taps * v.w.taps)
    if taps_last and s.c == q.taps:
        _move(back, weights, 1, s.n, plain, pitch, rows * q.taps, columns, q.add)
    elif taps_last:
        for c in range(rows):
            _move(back, weights + c * s.c, 1, s.n, plain + c * q.taps * pitch, pitch, q.taps, columns, q.add)
    else:
        for tap in range(q.taps):
            rest, w = divmod(tap, v.w.taps)
            d, h = divmod(rest, v.h.taps)
            start = weights + (d * s.d + h * s.h + w * s.w)
            _move(back, start, s.c, s.n, plain + tap * pitch, q.taps * pitch, rows, columns, q.add)


@inline
def transform_weights(
    p: Plan, back: bool, routines: Ints, plain: Ptr, packed: Ptr, rows: int, columns: int, buffers: Ptr
) -> None:
    """From a plain block with a pitch of `p.block` to a packed B for each point, or `back`."""
    v, taps, panel, none = p.direct.window, p.direct.taps, TILE_BYTES // itemsize(plain), null(plain)
    across, deep, pitch = v.w.taps, p.d.points > 1, p.block
    for j in range(0, columns, panel):
        width = round_up(min(panel, columns - j), lanes(plain))
        plane, line = v.h.taps * across * width, across * width
        for c in range(0, rows, WEIGHT_ROWS):
            count, start = min(WEIGHT_ROWS, rows - c), plain + (c * taps * pitch + j)
            # Each pass as the lines on the plain side, and those on the packed side.
            d_in = Lines(start, v.h.taps * across * pitch, taps * pitch, pitch)
            d_out = Lines(buffers, plane, p.d.points * plane, width)
            h_in = Lines(buffers, line, plane, width) if deep else Lines(start, across * pitch, taps * pitch, pitch)
            h_out = Lines(buffers + p.buffer_size, line, p.h.points * line, width)
            w_in = Lines(buffers + p.buffer_size, width, line, p.d.points * p.h.points * line)
            w_out = Lines(packed + (j * rows + c * width), p.weights_pitch, p.w.points * p.weights_pitch, width)
            for turn in range(3):
                axis = 2 - turn if back else turn
                a, b, outer, inner = w_in, w_out, p.d.points * p.h.points, count
                if axis == 0:
                    a, b, outer, inner = d_in, d_out, count, v.h.taps * across
                elif axis == 1:
                    a, b, outer, inner = h_in, h_out, count * p.d.points, across
                if deep or axis:
                    apply_pass(routines[3 * axis + 1], b if back else a, a if back else b, outer, inner, width, none)
