"""Batch normalisation and its gradients, with a fused activation.

Phase 0 takes partial sums, phase 1 adds them in float64 for each channel, and phase 2 makes the element-wise result.

The arrays are dense, and an item sees its part of them as contiguous runs in which the channels repeat with a short
period: all channels in turn if channels-last, and always the same one if channels-first. The item repeats the
per-channel factors over one period, and then the same loops serve both orders and any number of channels.
"""

import math
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.formulas.activations import Activation

from .activation import forward_address, routines
from .copying import fill
from .jit.compiler import inline
from .jit.integers import ceil_div, clip, round_up
from .jit.memory import Ptr, Struct, address_of, call, null, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import fma, lanes, load, load_first, scalar_sqrt, store_first
from .tuning import ITEMS, STREAM_BYTES, STRIP_BYTES

_LONGEST_SUM = 512  # terms added one after the other in the arrays' own precision
_CHANNEL_BLOCK = 64  # channels in an item of phase 1


@struct
class Plan(Struct):
    channels: int
    count: int  # elements of each channel
    spatial: int  # the length of a channel's runs if channels are first in memory, or else 1
    period: int
    pitch: int  # of the per-period vectors in scratch: the period, in whole vectors
    strip: int  # elements that go through several loops while they are in L1: whole periods
    parts: int  # the number of parts that each channel's elements are cut into
    part_size: int
    schedule: Schedule


def _plan(x: Array, order: layout.Order, sums: bool, elements: bool) -> Plan:
    """Cut x into parts and strips. `sums` and `elements` say whether phases 0 and 2 are needed."""
    size, channels, count = x.itemsize, x.shape[1], x.size // x.shape[1]
    spatial = 1 if order[-1] == 1 else math.prod(x.shape[2:])
    p, step = Plan(channels, count, spatial), VECTOR_BYTES // size
    turn = channels if spatial == 1 else 1
    whole = math.lcm(turn, step)
    # Eight vectors or more, so that a sum kept in memory is not needed again before its store has landed.
    p.period = round_up(8 * step, whole if whole <= 64 * step else turn)
    p.pitch, p.strip = round_up(p.period, step), max(STRIP_BYTES // size // p.period, 1) * p.period
    each = p.period // turn  # elements of one channel in a period
    longest = _LONGEST_SUM * max(min(each, spatial if spatial > 1 else each), 1)
    wanted = clip(count * channels * size // STREAM_BYTES, 1, ITEMS)
    p.part_size = round_up(clip(ceil_div(count * channels // turn, wanted), 32 * each, longest), each)
    p.parts = ceil_div(count, p.part_size)
    items = p.parts * channels // turn
    p.schedule = Schedule(
        first=items * sums,
        second=ceil_div(channels, _CHANNEL_BLOCK),
        third=items * elements,
        scratch_bytes=(6 * p.pitch + p.strip + step) * size,
        shared_bytes=3 * (p.parts + 1) * channels * size,
        work=count * channels // step * 8,
    )
    return p


class _Part(NamedTuple):
    number: int
    channel: int  # the first
    channels: int  # how many are interleaved
    first: int  # the range of each channel's elements
    stop: int


@inline
def _part(p: Plan, item: int) -> _Part:
    number, channel = (item, 0) if p.spatial == 1 else divmod(item, p.channels)
    first = number * p.part_size
    return _Part(number, channel, p.channels if p.spatial == 1 else 1, first, min(first + p.part_size, p.count))


@inline
def _strip(p: Plan, part: _Part, position: int) -> tuple[int, int, int]:
    """The offset and length of the strip that starts at a channel's element `position`, and the position after it."""
    if p.spatial == 1:
        rows = min(p.strip // p.channels, part.stop - position)
        return position * p.channels, rows * p.channels, position + rows
    image, along = divmod(position, p.spatial)
    length = min(p.strip, p.spatial - along, part.stop - position)
    return (image * p.channels + part.channel) * p.spatial + along, length, position + length


@inline
def _lay_out(p: Plan, part: _Part, values: Ptr, dest: Ptr) -> Ptr:
    """Repeat the values of the part's channels, which start at `values`, over one period."""
    if part.channels == 1:
        fill(dest, p.period, values[0])
    else:
        for start in range(0, p.period, part.channels):
            for j in range(0, part.channels, lanes(dest)):
                store_first(dest + (start + j), load_first(values + j, part.channels - j), part.channels - j)
    return dest


@inline
def _fold(p: Plan, part: _Part, sums: Ptr, dest: Ptr) -> None:
    """Add up, for each channel, the sums of one period."""
    for c in range(part.channels):
        total = 0.0
        for j in range(c, p.period, part.channels):
            total += sums[j]
        dest[c] = total


@inline
def _add_sums(p: Plan, u: Ptr, u_shift: Ptr, x: Ptr, x_shift: Ptr, length: int, first: Ptr, second: Ptr) -> None:
    """Add `u - u_shift` to `first`, and its product with `x - x_shift` to `second`."""
    period = p.period
    for start in range(0, length, period):
        stop = min(period, length - start)
        for j in range(0, stop, lanes(x)):
            term = load_first(u + (start + j), stop - j) - load(u_shift + j)
            centred = load_first(x + (start + j), stop - j) - load(x_shift + j)
            store_first(first + j, load(first + j) + term, stop - j)
            store_first(second + j, fma(term, centred, load(second + j)), stop - j)


@inline
def _normalise(p: Plan, x: Ptr, mean: Ptr, scale: Ptr, bias: Ptr, y: Ptr, length: int) -> None:
    period = p.period
    for start in range(0, length, period):
        stop = min(period, length - start)
        for j in range(0, stop, lanes(x)):
            centred = load_first(x + (start + j), stop - j) - load(mean + j)
            store_first(y + (start + j), fma(centred, load(scale + j), load(bias + j)), stop - j)


@inline
def _channel_block(p: Plan, item: int) -> tuple[int, int]:
    return item * _CHANNEL_BLOCK, min((item + 1) * _CHANNEL_BLOCK, p.channels)


@inline
def _partial(p: Plan, shared: Ptr, number: int) -> Ptr:
    """One part's partial sums, three for each channel. The factors of phase 2 follow those of the last part."""
    return shared + 3 * number * p.channels


@inline
def _inverse_deviation(var: float, eps: float) -> float:
    return 1.0 / scalar_sqrt(var + eps)


@inline
def _lay_out_optional(p: Plan, part: _Part, values: Ptr, default: float, dest: Ptr) -> Ptr:
    if address_of(values):
        return _lay_out(p, part, values + part.channel, dest)
    fill(dest, p.period, default)
    return dest


@inline
def _scale(weight: Ptr, var: Ptr, eps: float, c: int) -> float:
    return (weight[c] if address_of(weight) else 1.0) * _inverse_deviation(var[c], eps)


@inline
def _measure(p: Plan, part: _Part, x: Ptr, room: Ptr, partial: Ptr) -> None:
    """Store, for each of the part's channels, a centre and the sums of the deviations from it and of their squares.

    The first pass is centred on any one element, and finds the part's mean. The second, from the cache, is centred on
    that mean, so that neither a large mean nor an outlier drowns the variance.
    """
    start, sums = x + _strip(p, part, part.first)[0], room + p.pitch
    for c in range(part.channels):
        partial[c], partial[p.channels + c] = start[c], 0.0
    for _ in range(2):
        for c in range(part.channels):
            partial[c] += partial[p.channels + c] / (part.stop - part.first)
        centre, position = _lay_out(p, part, partial, room), part.first
        fill(sums, 2 * p.pitch, 0.0)
        while position < part.stop:
            at, length, position = _strip(p, part, position)
            _add_sums(p, x + at, centre, x + at, centre, length, sums, sums + p.pitch)
        _fold(p, part, sums, partial + p.channels)
    _fold(p, part, sums + p.pitch, partial + 2 * p.channels)


@inline
def _merge_statistics(p: Plan, shared: Ptr, c: int, mean: Ptr, var: Ptr) -> None:
    origin, total, squares = np.float64(shared[c]), 0.0, 0.0
    for number in range(p.parts):
        sums, count = _partial(p, shared, number) + c, min(p.part_size, p.count - number * p.part_size)
        total += count * (sums[0] - origin) + sums[p.channels]
    centre = origin + total / p.count
    for number in range(p.parts):
        sums, count = _partial(p, shared, number) + c, min(p.part_size, p.count - number * p.part_size)
        away = sums[0] - centre
        squares += sums[2 * p.channels] + away * (2.0 * sums[p.channels] + count * away)
    mean[c], var[c] = centre, 0.0 if squares < 0.0 else squares / p.count


@Kernel
def normalise(
    item: Item, p: Plan, x: Ptr, weight: Ptr, bias: Ptr, eps: float, mean: Ptr, var: Ptr, y: Ptr, activation: int
) -> None:
    """The forward kernel. It writes `mean` and `var` if the plan has sums, or else reads them.

    `weight` and `bias` may be null.
    """
    scales, room = _partial(p, item.shared, p.parts), item.scratch
    if item.phase == 1:
        first, stop = _channel_block(p, item.number)
        for c in range(first, stop):
            if p.schedule.first:
                _merge_statistics(p, item.shared, c, mean, var)
            scales[c] = _scale(weight, var, eps, c)
        return
    part = _part(p, item.number)
    if item.phase == 0:
        _measure(p, part, x, room, _partial(p, item.shared, part.number) + part.channel)
        return
    centre = _lay_out(p, part, mean + part.channel, room)
    scale = _lay_out(p, part, scales + part.channel, room + p.pitch)
    shift = _lay_out_optional(p, part, bias, 0.0, room + 2 * p.pitch)
    position = part.first
    while position < part.stop:
        at, length, position = _strip(p, part, position)
        _normalise(p, x + at, centre, scale, shift, y + at, length)
        if activation:
            call(activation, y + at, y + at, length)


@inline
def _input_gradient(
    p: Plan, x: Ptr, dz: Ptr, mean: Ptr, scale: Ptr, slope: Ptr, level: Ptr, dx: Ptr, length: int
) -> None:
    """`dx = scale * dz + slope * (x - mean) + level`, without the last two terms if the statistics are constants."""
    period = p.period
    for start in range(0, length, period):
        stop = min(period, length - start)
        for j in range(0, stop, lanes(x)):
            value = load_first(dz + (start + j), stop - j) * load(scale + j)
            if address_of(slope):
                value += fma(load_first(x + (start + j), stop - j) - load(mean + j), load(slope + j), load(level + j))
            store_first(dx + (start + j), value, stop - j)


@Kernel
def normalise_backward(
    item: Item, p: Plan, dy: Ptr, x: Ptr, weight: Ptr, bias: Ptr, eps: float, mean: Ptr, var: Ptr, training: int,
    activation_backward: int, dx: Ptr, dweight: Ptr, dbias: Ptr,
) -> None:  # fmt: skip
    """The backward kernel. It writes `dx` if the plan has phase 2.

    It writes `dweight` and `dbias` if the plan has sums, and otherwise reads them in `training`.
    """
    factors, room = _partial(p, item.shared, p.parts), item.scratch
    if item.phase == 1:
        first, stop = _channel_block(p, item.number)
        for c in range(first, stop if p.schedule.first or training else first):
            inverse, share = _inverse_deviation(var[c], eps), _scale(weight, var, eps, c) / p.count
            total = moment = 0.0
            if p.schedule.first:
                for number in range(p.parts):
                    total += _partial(p, item.shared, number)[c]
                    moment += _partial(p, item.shared, number)[p.channels + c]
                dweight[c], dbias[c] = moment * inverse, total
            else:
                total, moment = dbias[c], dweight[c] / inverse
            factors[c], factors[p.channels + c] = -share * moment * inverse * inverse, -share * total
        return
    part = _part(p, item.number)
    centre, scale, staged = _lay_out(p, part, mean + part.channel, room), room + p.pitch, room + 2 * p.pitch
    for c in range(part.channels):
        staged[c] = _scale(weight, var, eps, part.channel + c)
    _lay_out(p, part, staged, scale)
    shift = _lay_out_optional(p, part, bias, 0.0, staged)
    slope, level, zero, strip = room + 3 * p.pitch, room + 4 * p.pitch, room + 5 * p.pitch, room + 6 * p.pitch
    if item.phase == 0:
        fill(slope, 3 * p.pitch, 0.0)  # slope and level hold the two sums in this phase
    elif training:
        _lay_out(p, part, factors + part.channel, slope)
        _lay_out(p, part, factors + (p.channels + part.channel), level)
    position = part.first
    while position < part.stop:
        at, length, position = _strip(p, part, position)
        dz = dy + at
        if activation_backward:  # recompute the activation's input, with the same bits as in the forward pass
            _normalise(p, x + at, centre, scale, shift, strip, length)
            call(activation_backward, strip, dz, strip, length)
            dz = strip
        if item.phase == 0:
            _add_sums(p, dz, zero, x + at, centre, length, slope, level)
        else:
            _input_gradient(p, x + at, dz, centre, scale, slope if training else null(x), level, dx + at, length)
    if item.phase == 0:
        partial = _partial(p, item.shared, part.number) + part.channel
        _fold(p, part, slope, partial)
        _fold(p, part, level, partial + p.channels)


def batch_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, mean: Array, var: Array, measure: bool,
    y: Array | None, activation: Activation | None,
) -> None:  # fmt: skip
    """Plan batch norm. `measure` first sets mean and var. y is None, or is dense in the image order of x."""
    order = layout.image_order(x)
    plan, fused = _plan(x, order, measure, y is not None), forward_address(activation, x.dtype)
    normalise.add_step(x.dtype, plan.schedule, plan, layout.dense(x, order), weight, bias, eps, mean, var, y, fused)


def batch_norm_backward(
    dy: Array, x: Array, weight: Array | None, bias: Array | None, eps: float, mean: Array, var: Array, training: bool,
    activation: Activation | None, dx: Array | None, dweight: Array, dbias: Array, sums: bool,
) -> None:  # fmt: skip
    """Plan the gradients. `sums` first sets dweight and dbias, from which dx follows in `training`."""
    order = layout.image_order(x)
    plan = _plan(x, order, sums, dx is not None)
    fused = 0 if activation is None else routines(activation).backward.address(x.dtype)
    inputs = layout.dense(dy, order), layout.dense(x, order), weight, bias, eps, mean, var, training, fused
    normalise_backward.add_step(x.dtype, plan.schedule, plan, *inputs, dx, dweight, dbias)
