"""Depthwise convolution and pooling: windows that keep the channels apart. Memory bandwidth bounds them.

A thread has a quad of channels. Forward it owns outputs, several along a row for a convolution so that they share the
weights. Backward it owns an input, and goes through the windows that reach it, so overlaps need no atomics.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import devices, layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.geometry import Slide
from hotloop.kernels.cpu.conv.passes import Geometry
from hotloop.kernels.cpu.jit.integers import ceil_div, clip
from hotloop.kernels.cpu.pool import AVERAGE, MAX, SUM

from . import sums as cuda_sums
from .jit import indexing
from .jit.indexing import Divisor, divided, dot
from .jit.intrinsics import (
    Quad,
    Value,
    at_least,
    at_most,
    below,
    cast,
    fma,
    i32,
    load_quad,
    loop,
    store_quad,
    unrolled,
    when,
    where,
)
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, Words, variants

_THREADS = 128
_STRIP = 4  # outputs of a thread, in a convolution
_TAPS = 9  # whose gradients a thread sums at once


class Axis(NamedTuple):
    size: Any
    taps: Any
    stride: Divisor
    dilation: Divisor
    before: Any
    after: Any
    out: Any


class Plan(NamedTuple):
    """Axes go from the fastest on, and an array's steps are those of (channel, w, h, d, image)."""

    count: Any  # of threads
    lengths: tuple[Divisor, ...]  # of the digits of a thread's number
    channels: Any
    axes: tuple[Axis, ...]
    x: tuple[Any, ...]
    y: tuple[Any, ...]
    option: Any  # the kind of pooling; whether to add to the result; or the rows that a thread sums


def _rounded_up(n: Value, by: Divisor) -> Value:
    """The quotient, or 0 if n is negative."""
    return divided(at_least(n + by.value - 1, 0), by)[0]


def _taps(axis: Axis, output: Value, low: Any, high: Any) -> tuple[Value, Value]:
    """The range of an output's taps that fall between two coordinates."""
    origin = output * axis.stride.value - axis.before
    return _rounded_up(low - origin, axis.dilation), at_most(_rounded_up(high - origin, axis.dilation), axis.taps)


def _nested(ranges: list[tuple[Value, Value]], body: Callable[..., Any], state: Any, *outer: Value) -> Any:
    """`state = body(state, *indices)` for all indices in the ranges, of which the first is the fastest."""
    if not ranges:
        return body(state, *outer)
    return loop(*ranges[-1], 1, lambda i, own: _nested(ranges[:-1], body, own, i, *outer), state)


def _weights(plan: Plan, w: Value, taps: tuple[Value, ...], channel: Value) -> Quad:
    """They are contiguous (d, h, w, channel)."""
    tap = (taps[2] * plan.axes[1].taps + taps[1]) * plan.axes[0].taps + taps[0]
    return load_quad(w + (tap * plan.channels + channel), 1, plan.channels - channel)


def _pixel(plan: Plan, position: Any) -> Value:
    return i32((position[2] * plan.axes[1].size + position[1]) * plan.axes[0].size + position[0])


def _divisor(plan: Plan, outputs: Any, like: Value) -> Value:
    count = like.zero + 1
    for axis, output in zip(plan.axes, outputs, strict=True):
        plain = plan.option == AVERAGE
        first, stop = _taps(axis, output, where(plain, 0, -axis.before), axis.size + where(plain, 0, axis.after))
        count *= at_least(stop - first, 0)
    return where(plan.option == SUM, 1, count)


def _add_exactly(total: tuple[Value, Value], x: Value) -> tuple[Value, Value]:
    """Kahan's sum, so that a window over a whole image loses little."""
    term = x - total[1]
    new = total[0] + term
    return new, where(abs(new) < math.inf, (new - total[0]) - term, 0)


def _raise(best: tuple[Value, Value], x: Value, pixel: Value) -> tuple[Value, Value]:
    """The first maximum, or the first NaN, and its pixel."""
    wins = (x > best[0]) | ((x != x) & (best[0] == best[0])) | (best[1] == -1)
    return where(wins, x, best[0]), where(wins, pixel, best[1])


@variants
def _forward(dtype: DType, kind: str) -> Kernel:
    """The kinds are "convolve", "mean", "max", and for the backward pass "argmax" and "share", which divides y."""
    strip = _STRIP if kind == "convolve" else 1

    @unrolled
    def window(plan: Plan, n: Value, x: Value, w: Value, bias: Value, y: Value, places: Value) -> None:
        quad, column, *rest, image = indexing.digits(n, plan.lengths)
        channel, outputs, row = 4 * quad, (column * strip, *rest), plan.axes[0]
        count, at = plan.channels - channel, dot((channel, *outputs, image), plan.y)
        ranges = [_taps(axis, output, 0, axis.size) for axis, output in zip(plan.axes, outputs, strict=True)]
        ranges[0] = _taps(row, outputs[0] + strip - 1, 0, row.size)[0], ranges[0][1]

        def visit(state: Any, *taps: Value) -> Any:
            position = [
                o * a.stride.value - a.before + t * a.dilation.value
                for a, o, t in zip(plan.axes, outputs, taps, strict=True)
            ]
            start, move = x + dot((channel, *position, image), plan.x), row.stride.value
            if kind != "convolve":
                values = zip(state, load_quad(start, plan.x[0], count), strict=True)
                return tuple(
                    _add_exactly(*pair) if kind == "mean" else _raise(*pair, _pixel(plan, position)) for pair in values
                )
            weights, counts = (
                _weights(plan, w, taps, channel),
                (where(below(position[0] + i * move, row.size), count, 0) for i in range(strip)),
            )
            quads = [load_quad(start + i * move * plan.x[1], plan.x[0], own) for i, own in enumerate(counts)]
            return tuple(tuple(map(fma, own, weights, sums)) for own, sums in zip(quads, state, strict=True))

        if kind == "convolve":
            shift = load_quad(bias + channel, 1, where(bias.present, count, 0))
            for i, sums in enumerate(_nested(ranges, visit, (shift,) * strip)):
                _deliver(plan, y + (at + i * plan.y[1]), plan.y[0], where(outputs[0] + i < row.out, count, 0), sums)
        elif kind in ("mean", "share"):
            terms = (
                load_quad(x + at, plan.y[0], count)
                if kind == "share"
                else [total for total, _ in _nested(ranges, visit, ((x.zero, x.zero),) * 4)]
            )
            divisor = _divisor(plan, outputs, x)
            store_quad(y + at, plan.y[0], count, tuple(term / divisor for term in terms))
        else:
            best, pixels = zip(*_nested(ranges, visit, ((cast(-math.inf, x.zero.type), i32(-1)),) * 4), strict=True)
            store_quad((y if kind == "max" else places) + at, plan.y[0], count, best if kind == "max" else pixels)

    @cuda.jit
    def slide(plan: Plan, x: Ptr, w: Ptr, bias: Ptr, y: Ptr, places: Words) -> None:
        n = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if n < plan.count:
            window(plan, n, x, w, bias, y, places)

    return Kernel(slide, _THREADS)


def _deliver(plan: Plan, place: Value, step: Value, count: Value, quad: Quad) -> None:
    total = when(plan.option != 0, lambda: tuple(map(Value.__add__, quad, load_quad(place, step, count))), quad)
    store_quad(place, step, count, total)


@variants
def _backward(dtype: DType, kind: str) -> Kernel:
    """The kinds are "convolve", "sum" and "max"."""

    @unrolled
    def windows(plan: Plan, n: Value, dy: Value, w: Value, bias: Value, dx: Value, places: Value) -> None:
        quad, *position, image = indexing.digits(n, plan.lengths)
        channel, padded = 4 * quad, [own + axis.before for own, axis in zip(position, plan.axes, strict=True)]
        count, ranges = plan.channels - channel, []
        for own, axis in zip(padded, plan.axes, strict=True):
            first = _rounded_up(own - (axis.taps - 1) * axis.dilation.value, axis.stride)
            ranges.append((first, at_most(divided(own, axis.stride)[0] + 1, axis.out)))

        def visit(sums: Quad, *outputs: Value) -> Quad:
            found = (
                divided(p - o * a.stride.value, a.dilation) for p, o, a in zip(padded, outputs, plan.axes, strict=True)
            )
            (taps, (a, b, c)), at = zip(*found, strict=True), dot((channel, *outputs, image), plan.y)

            def added() -> Quad:
                values = load_quad(dy + at, plan.y[0], count)
                if kind == "convolve":
                    return tuple(map(fma, values, _weights(plan, w, taps, channel), sums))
                if kind == "max":
                    chosen = zip(load_quad(places + at, plan.y[0], count), values, strict=True)
                    values = tuple(where(pixel == _pixel(plan, position), value, 0) for pixel, value in chosen)
                return tuple(map(Value.__add__, sums, values))

            return when(a | b | c == 0, added, sums)

        sums = _nested(ranges, visit, load_quad(bias + channel, 1, where(bias.present, count, 0)))
        _deliver(plan, dx + dot((channel, *position, image), plan.x), plan.x[0], count, sums)

    @cuda.jit
    def collect(plan: Plan, dy: Ptr, w: Ptr, bias: Ptr, dx: Ptr, places: Words) -> None:
        n = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if n < plan.count:
            windows(plan, n, dy, w, bias, dx, places)

    return Kernel(collect, _THREADS)


@variants
def _weight_gradient(dtype: DType) -> Kernel:
    """A thread sums some taps over a run of pixels, and leaves that in (runs, taps, channels)."""

    @unrolled
    def run(plan: Plan, n: Value, dy: Value, x: Value, parts: Value, pixels: Value) -> None:
        quad, group, number = indexing.digits(n, plan.lengths[:2])
        channel, taps = 4 * quad, plan.axes[0].taps * plan.axes[1].taps * plan.axes[2].taps
        count, numbers = plan.channels - channel, [i32(group * _TAPS + i) for i in range(_TAPS)]
        moves = [
            [t * i32(a.dilation.value) for t, a in zip(indexing.digits(tap, plan.lengths[5:]), plan.axes, strict=True)]
            for tap in numbers
        ]

        def visit(pixel: Value, state: Any) -> Any:
            *outputs, image = indexing.digits(pixel, plan.lengths[2:5])
            origin = [o * a.stride.value - a.before for o, a in zip(outputs, plan.axes, strict=True)]
            upstream, quads = load_quad(dy + dot((channel, *outputs, image), plan.y), plan.y[0], count), []
            start = x + dot((channel, *origin, image), plan.x)
            for tap, move in zip(numbers, moves, strict=True):
                exists = tap < i32(taps)
                for a, b, axis in zip(origin, move, plan.axes, strict=True):
                    exists &= below(i32(a) + b, i32(axis.size))
                quads.append(load_quad(start + dot(move, plan.x[1:4]), 1, where(exists, i32(count), 0)))
            return tuple(tuple(map(fma, own, upstream, sums)) for own, sums in zip(quads, state, strict=True))

        first = number * plan.option
        found = loop(first, at_most(first + plan.option, pixels), 1, visit, ((x.zero,) * 4,) * _TAPS)
        for tap, sums in zip(numbers, found, strict=True):
            store_quad(parts + ((number * taps + tap) * plan.channels + channel), 1, where(tap < taps, count, 0), sums)

    @cuda.jit
    def correlate(plan: Plan, dy: Ptr, x: Ptr, parts: Ptr, pixels: int) -> None:
        n = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if n < plan.count:
            run(plan, n, dy, x, parts, pixels)

    return Kernel(correlate, _THREADS)


def _steps(image: Array) -> Shape:
    n, c, *spatial = indexing.steps(image)
    return c or 1, *spatial[::-1], *[0] * (3 - len(spatial)), n


def _axes(slides: tuple[Slide, ...]) -> tuple[Axis, ...]:
    given = [*slides[::-1], *[Slide(1, 1, 1, 1, 0, 0, 1)] * (3 - len(slides))]
    return tuple(Axis(*s[:2], indexing.divisor(s.stride), indexing.divisor(s.dilation), *s[4:]) for s in given)


@functools.lru_cache(maxsize=1024)
def _launch(
    backward: bool, kind: str, dtype: DType, shape: Shape, slides: tuple[Slide, ...], x: Shape, y: Shape, option: int
) -> Launch:
    """`shape` has the images and the channels."""
    axes = _axes(slides)
    lengths = [ceil_div(shape[1], 4), *(axis.size if backward else axis.out for axis in axes)]
    lengths[1] = ceil_div(lengths[1], _STRIP if kind == "convolve" and not backward else 1)
    plan = Plan(shape[0] * math.prod(lengths), tuple(map(indexing.divisor, lengths)), shape[1], axes, x, y, int(option))
    return Launch((_backward if backward else _forward)(dtype, kind), plan, ceil_div(plan.count, _THREADS))


def _planned(backward: bool, kind: str, slides: tuple[Slide, ...], x: Array, y: Array, option: int) -> Launch:
    return _launch(backward, kind, x.dtype, x.shape[:2], slides, _steps(x), _steps(y), option)


def pool(kind: int, slides: tuple[Slide, ...], x: Array, y: Array) -> None:
    _planned(False, "max" if kind == MAX else "mean", slides, x, y, kind)(x, None, None, y, None)


def pool_backward(kind: int, slides: tuple[Slide, ...], dy: Array, x: Array | None, dx: Array) -> None:
    """All are dense and channels-last. Only the maximum needs x."""
    order, places = layout.channels_last(dy.ndim), None
    if x is not None:
        places = devices.empty(dy.shape, np.dtype(np.int32), None, dy)
        _planned(False, "argmax", slides, x, dy, kind)(x, None, None, None, places)
    elif kind != SUM:
        _planned(False, "share", slides, dx, dy, kind)(
            dy, None, None, shares := layout.empty(dy.shape, dy, order), None
        )
        dy = shares
    _planned(True, "sum" if x is None else "max", slides, dx, dy, 0)(dy, None, None, dx, places)


def depthwise(backward: bool, g: Geometry, source: Array, w: Array, dest: Array, bias: Array | None, add: bool) -> None:
    """With several filters for a channel, each of them is a pass."""
    each = g.filters // g.channels
    for j in range(each):
        weights = layout.dense(w[j::each], (1, *range(2, w.ndim), 0))
        if backward:
            launch = _planned(True, "convolve", g.axes, dest, source[:, j::each], add or j > 0)
            launch(source[:, j::each], weights, None if j else bias, dest, None)
        else:
            shift = None if bias is None else layout.dense(bias[j::each], (0,))
            _planned(False, "convolve", g.axes, source, dest[:, j::each], add)(
                source, weights, shift, dest[:, j::each], None
            )


@functools.lru_cache(maxsize=1024)
def _weights_launch(dtype: DType, g: Geometry, x: Shape, dy: Shape) -> tuple[Launch, int, int]:
    """With the pixels, and their runs."""
    axes = _axes(g.axes)
    pixels, taps = g.batch * math.prod(axis.out for axis in axes), math.prod(axis.taps for axis in axes)
    lengths = ceil_div(g.channels, 4), ceil_div(taps, _TAPS), *(axis.out for axis in axes), axes[0].taps, axes[1].taps
    run = clip(pixels * lengths[0] * lengths[1] // (256 * indexing.BLOCKS), 16, 512)
    count = ceil_div(pixels, run) * lengths[0] * lengths[1]
    plan = Plan(count, tuple(map(indexing.divisor, lengths)), g.channels, axes, x, dy, run)
    return Launch(_weight_gradient(dtype), plan, ceil_div(count, _THREADS)), pixels, ceil_div(pixels, run)


def depthwise_weight_gradient(g: Geometry, dy: Array, x: Array, dw: Array, add: bool) -> None:
    each = g.filters // g.channels
    for j in range(each):
        upstream, dest = dy[:, j::each], dw[j::each, 0].transpose(*range(1, dw.ndim - 1), 0)
        launch, pixels, runs = _weights_launch(x.dtype, g, _steps(x), _steps(upstream))
        parts, total = layout.empty((runs, *dest.shape), x), layout.empty(dest.shape, x) if add else dest
        launch(upstream, x, parts, pixels)
        cuda_sums.add([parts], [total])
        layout.deliver(total, dest, add)
