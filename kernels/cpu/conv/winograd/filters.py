"""Winograd's transform of the weights, and its transpose for their gradient.

Between the caller's array and the passes, a block of weights is *plain*: `[source channel, tap, dest channel]`.
"""

from typing import NamedTuple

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


class WeightPanel(NamedTuple):
    """Some source channels of the weights, for one panel's dest channels, which are contiguous."""

    data: Ptr
    tap_step: int
    row_step: int
    rows: int
    width: int  # in whole vectors


@inline
def _apply(back: bool, address: int, taps: Lines, points: Lines, outer: int, rows: int, width: int) -> None:
    apply_pass(address, points if back else taps, taps if back else points, outer, rows, width, null(taps.data))


@inline
def transform_panel(p: Plan, back: bool, routines: Ints, given: WeightPanel, packed: Ptr, buffers: Ptr) -> None:
    """From the weights to a panel of packed B for each point, or `back`. Between passes, rows are the inner axis."""
    v, width, deep = p.direct.window, given.width, p.d.points > 1
    across, plane, by_d, by_h = v.w.taps, v.h.taps * v.w.taps, buffers, buffers + p.buffer_size
    for c in range(0, given.rows, WEIGHT_ROWS):
        rows, start = min(WEIGHT_ROWS, given.rows - c), given.data + c * given.row_step
        size = rows * width
        for turn in range(3):
            axis = 2 - turn if back else turn
            if axis == 0 and deep:
                taps = Lines(start, plane * given.tap_step, given.tap_step, given.row_step)
                _apply(back, routines[1], taps, Lines(by_d, plane * size, size, width), plane, rows, width)
            for i in range(p.d.weight_points if axis == 1 else 0):
                taps = Lines(start, across * given.tap_step, given.tap_step, given.row_step)
                if deep:
                    taps = Lines(by_d + i * plane * size, across * size, size, width)
                points = Lines(by_h + i * p.h.weight_points * across * size, across * size, size, width)
                _apply(back, routines[4], taps, points, across, rows, width)
            if axis == 2:
                taps = Lines(by_h, size, across * size, width)
                points = Lines(packed + c * width, p.weights_pitch, p.w.weight_points * p.weights_pitch, width)
                _apply(back, routines[7], taps, points, p.d.weight_points * p.h.weight_points, rows, width)


@inline
def plain_panel(p: Plan, plain: Ptr, j: int, rows: int, columns: int) -> WeightPanel:
    """The panel from column `j` on, of a plain block with a pitch of `p.block`."""
    width = round_up(min(TILE_BYTES // itemsize(plain), columns - j), lanes(plain))
    return WeightPanel(plain + j, p.block, p.direct.taps * p.block, rows, width)


@inline
def transform_weights(
    p: Plan, back: bool, routines: Ints, plain: Ptr, packed: Ptr, rows: int, columns: int, buffers: Ptr
) -> None:
    """From a plain block to a packed B for each point, or `back`."""
    for j in range(0, columns, TILE_BYTES // itemsize(plain)):
        transform_panel(p, back, routines, plain_panel(p, plain, j, rows, columns), packed + j * rows, buffers)
