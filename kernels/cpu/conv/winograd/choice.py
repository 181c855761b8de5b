"""Whether Winograd's algorithm pays, and with which tile sizes.

The cost model counts vector multiply-adds, and what the other work takes in that unit. It sees only shapes, the dtype
and the vector width, so that the choice, and with it every bit of the result, repeats.
"""

import itertools
import math

from hotloop.kernels.core.geometry import WINOGRAD_STRIDE, WINOGRAD_TAPS
from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS
from hotloop.kernels.cpu.conv.direct import plan as direct_plan
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.tuning import (
    TILE_ROWS,
    WINOGRAD_BYTES,
    WINOGRAD_CHANNELS,
    WINOGRAD_CROWDED,
    WINOGRAD_LEAST_WORK,
)
from hotloop.kernels.cpu.window import Axis, box_pixels, set_grid

from .plan import Plan, Tiling, is_causal, plan_blocks, shares_source, spacing, weight_points

MOST_FILTER_POINTS = 8


@inline
def _tile(tiling: Tiling, axis: Axis, kind: int, m: int) -> None:
    m = m if axis.taps > 1 else 1
    tiling.m, tiling.taps, tiling.points = m, axis.taps, (m - 1) * axis.stride + axis.taps
    tiling.weight_points, tiling.infinity = (
        weight_points(m, axis.taps, axis.stride),
        m - 1 + (axis.taps - 1) // axis.stride,
    )
    tiling.reads, tiling.advance, tiling.writes, size = tiling.points, m * axis.stride, m, axis.out
    if kind == BACKWARD_DATA:
        shift = tiling.shift = axis.before % axis.stride
        tiling.reads = (m * axis.stride - 1 + shift) // axis.stride + (axis.taps - 1 - shift) // axis.stride + 1
        tiling.advance, tiling.writes, size = m, m * axis.stride, axis.size
    tiling.phases, tiling.tiles = min(spacing(axis), size), ceil_div(ceil_div(size, spacing(axis)), tiling.writes)


@inline
def _longest_filter(p: Plan) -> int:
    """The points of the longest filter of any axis. With a stride, an axis has several filters."""
    v = p.direct.window
    return max(
        p.d.m + (v.d.taps - 1) // v.d.stride, p.h.m + (v.h.taps - 1) // v.h.stride, p.w.m + (v.w.taps - 1) // v.w.stride
    )


@inline
def most_outputs(itemsize: int) -> int:
    """The largest m of an axis. In float32, it keeps the error below 1e-5."""
    return 5 if itemsize == 4 else 6


@inline
def _most_axis_points(kind: int) -> int:
    """With a stride, an axis has several filters. The weight gradient keeps more in cache for each point."""
    return 10 if kind == BACKWARD_WEIGHTS else 11


def possible_tilings(kind: int, itemsize: int) -> list[tuple[int, int, int, int]]:
    """Each (m, taps, stride, shift) that an axis of a plan can have."""
    sizes = range(2, most_outputs(itemsize) + 1), range(2, WINOGRAD_TAPS + 1), range(1, WINOGRAD_STRIDE + 1)
    return [(1, 1, 1, 0)] + [
        (m, taps, stride, shift)
        for m, taps, stride in itertools.product(*sizes)
        for shift in range(stride if kind == BACKWARD_DATA else 1)
        if m + (taps - 1) // stride <= MOST_FILTER_POINTS and (m - 1) * stride + taps <= _most_axis_points(kind)
    ]


@inline
def _use_tiles(p: Plan, d: int, h: int, w: int) -> bool:
    """Take these tile sizes. Returns whether they are accurate enough."""
    v, kind = p.direct.window, p.direct.kind
    _tile(p.d, v.d, kind, d)
    _tile(p.h, v.h, kind, h)
    _tile(p.w, v.w, kind, w)
    p.points = p.d.points * p.h.points * p.w.points
    p.weight_points = p.d.weight_points * p.h.weight_points * p.w.weight_points
    p.phases = p.d.phases * p.h.phases * p.w.phases
    set_grid(p.grid, v.batch, p.d.tiles, p.h.tiles, p.w.tiles)
    # The error grows with the points of one filter, and is multiplied from axis to axis.
    most = 6 if p.direct.itemsize == 4 and min(p.d.m, p.h.m, p.w.m) > 1 else MOST_FILTER_POINTS
    return _longest_filter(p) <= most and max(p.d.points, p.h.points, p.w.points) <= _most_axis_points(kind)


@inline
def _needed_share(t: Tiling, axis: Axis, kind: int) -> float:
    """The share of a strided axis's products that is left once the last tile has dropped those of its missing outputs.

    What is dropped without a stride, or from a tile of two outputs, saves too little time to count.
    """
    missing = t.tiles * t.m - (ceil_div(axis.size, axis.stride) if kind == BACKWARD_DATA else axis.out)
    if axis.stride == 1 or t.m == 2 or missing == 0:
        return 1.0
    return 1 - (1 + (missing if t.weight_points < t.points else 1)) / (t.tiles * t.points)


@inline
def _cost(p: Plan) -> float:
    """The cost of one group with the plan's tile sizes."""
    q, step = p.direct, VECTOR_BYTES // p.direct.itemsize
    inputs, outputs, tiles = ceil_div(q.inputs, step), ceil_div(q.outputs, step), float(box_pixels(p.grid)) * p.phases
    # For each vector. More streams than L1 has ways cost more, most of all where they are the dest's.
    crowded = WINOGRAD_CROWDED and max(p.h.points, p.w.points) > 8
    passing = 10 if not crowded else 22 if q.kind == BACKWARD_DATA else 15
    if q.kind == BACKWARD_WEIGHTS:
        passes = inputs * ceil_div(q.outputs, WINOGRAD_CHANNELS) + outputs * ceil_div(q.inputs, WINOGRAD_CHANNELS)
        per_tile = 1.2 * q.inputs * outputs + passing * passes
    else:
        v, needed = q.window, 1.0
        if box_pixels(p.grid) > 3 * TILE_ROWS:  # or else as many register tiles remain
            needed = _needed_share(p.d, v.d, q.kind) * _needed_share(p.h, v.h, q.kind) * _needed_share(p.w, v.w, q.kind)
        per_tile = 1.1 * needed * q.inputs * outputs + passing * (inputs + outputs)
    crowding = 1 + max(_longest_filter(p) - 6, 0) / 8 + 0.1 * (p.d.points > 1)  # of the cache, by many points
    crowding += 0.4 if p.d.m > 2 and shares_source(p) else 0.0  # of whose transformed weights not one panel fits
    # The weights are transformed in cache, or also taken through memory. Only then does it show that points share them.
    per_weight = (
        5 * p.points if shares_source(p) else 12 * (p.points if q.kind == BACKWARD_WEIGHTS else p.weight_points)
    )
    return (p.points * (tiles * per_tile + 300) + per_weight * q.inputs * outputs) * crowding


@inline
def _useful_taps(axis: Axis) -> float:
    """The taps of all outputs that the direct algorithm multiplies, which skips most of the padding."""
    return max(axis.taps * axis.out - axis.before * (axis.before + axis.stride) / (axis.stride * axis.dilation), 1.0)


@inline
def _direct_cost(q: direct_plan.Plan) -> float:
    v = q.window
    terms = v.batch * _useful_taps(v.d) * _useful_taps(v.h) * _useful_taps(v.w)
    by_vectors = q.weights.n == 1 or q.weights.c == 1  # or else it packs the weights one by one
    per_weight = 4 if by_vectors else 4 * VECTOR_BYTES // q.itemsize
    if q.kind != BACKWARD_WEIGHTS and q.taps * q.inputs * q.outputs * q.itemsize > 4 * WINOGRAD_BYTES:
        per_weight += 6  # they come from beyond L2
    return (terms + per_weight * q.taps) * q.inputs * ceil_div(q.outputs * q.itemsize, VECTOR_BYTES)


@inline
def _largest_tile(p: Plan, axis: Axis, most: int) -> int:
    """A tile of two outputs reads nothing but each one's own window, so it keeps a causal axis causal to the bit."""
    return 2 if is_causal(p.direct.kind, axis) and not p.forced and p.direct.kind != BACKWARD_WEIGHTS else most


@inline
def _choose_tiles(p: Plan) -> float:
    """Take the cheapest tile sizes, and return their cost."""
    least, best, v = math.inf, (2, 2, 2), p.direct.window
    widest = most_outputs(p.direct.itemsize)
    # In float32, deep tiles save the weight gradient and a strided axis too little for the memory that they take.
    deepest = 2 if p.direct.itemsize == 4 and (p.direct.kind == BACKWARD_WEIGHTS or v.d.stride > 1) else 4
    h_most, w_most = _largest_tile(p, v.h, widest), _largest_tile(p, v.w, widest)
    unlike = v.h.taps != v.w.taps or h_most != w_most
    for d in range(2, _largest_tile(p, v.d, deepest) + 1, 2):
        for h in range(2, h_most + 1):
            for w in range(2, w_most + 1):
                # Each size is compiled, so like axes get like sizes, unless one of them is a single tile.
                if _use_tiles(p, d, h, w) and _cost(p) < least and (h == w or unlike or min(p.h.tiles, p.w.tiles) == 1):
                    least, best = _cost(p), (d, h, w)
    _use_tiles(p, best[0], best[1], best[2])
    return least


@inline
def pays(p: Plan, cost: float) -> bool:
    """Whether to take the algorithm at this cost for each group, which is noted as the schedule's work."""
    q = p.direct
    p.schedule.work = int(min(cost * q.groups, 2.0**60))
    return p.forced != 0 or (cost <= 0.9 * _direct_cost(q) and _direct_cost(q) * q.groups >= WINOGRAD_LEAST_WORK)


@inline
def plan_winograd(p: Plan) -> bool:
    """Returns whether the algorithm pays or is forced. If so, it has filled in a plan that was otherwise zero."""
    if not pays(p, _choose_tiles(p)):
        return False
    plan_blocks(p)
    return True
