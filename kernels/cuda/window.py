"""The kernels under pooling: windows that keep channels apart. Memory bandwidth bounds them.

A thread has a quad of channels. Forward it owns an output. Backward it owns an input, and goes through the windows that
reach it, so overlaps need no atomics.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.problems import AVERAGE, SUM, Slide
from hotloop.kernels.core.strides import Shape

from .jit import indexing
from .jit.indexing import Divisor, divided, dot, rounded_up
from .jit.intrinsics import (
    Quad,
    Value,
    at_least,
    at_most,
    cast,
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


class Axis(NamedTuple):
    """A `Slide` whose stride and dilation are ready to divide by."""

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
    option: Any  # the kind of pooling


def _taps(axis: Axis, output: Value, low: Any, high: Any) -> tuple[Value, Value]:
    """The range of an output's taps that fall between two coordinates."""
    origin = output * axis.stride.value - axis.before
    return rounded_up(low - origin, axis.dilation), at_most(rounded_up(high - origin, axis.dilation), axis.taps)


def _nested(ranges: list[tuple[Value, Value]], body: Callable[..., Any], state: Any, *outer: Value) -> Any:
    """`state = body(state, *indices)` for all indices in the ranges, of which the first is the fastest."""
    if not ranges:
        return body(state, *outer)
    return loop(*ranges[-1], 1, lambda i, inner: _nested(ranges[:-1], body, inner, i, *outer), state)


def _pixel(plan: Plan, position: Any) -> Value:
    return i32((position[2] * plan.axes[1].size + position[1]) * plan.axes[0].size + position[0])


def _divisor(plan: Plan, outputs: Any, like: Value) -> Value:
    """What the sum of an output's window is divided by."""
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


def _higher(best: tuple[Value, Value], x: Value, pixel: Value) -> tuple[Value, Value]:
    """The maximum so far and its pixel, after x. The first of equal values wins, and so does the first NaN."""
    wins = (x > best[0]) | ((x != x) & (best[0] == best[0])) | (best[1] == -1)
    return where(wins, x, best[0]), where(wins, pixel, best[1])


def _kernel(body: Callable[..., None]) -> Kernel:
    @cuda.jit
    def slide(plan: Plan, source: Ptr, dest: Ptr, winners: Words) -> None:
        n = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if n < plan.count:
            body(plan, n, source, dest, winners)

    return Kernel(slide, _THREADS)


@variants
def _forward(dtype: DType, kind: str) -> Kernel:
    """The kinds are "mean", "max", and for the backward pass "argmax" and "share", which divides y."""

    @unrolled
    def window(plan: Plan, n: Value, x: Value, y: Value, winners: Value) -> None:
        quad, *outputs, image = indexing.digits(n, plan.lengths)
        channel = 4 * quad
        count, at = plan.channels - channel, dot((channel, *outputs, image), plan.y)
        ranges = [_taps(axis, output, 0, axis.size) for axis, output in zip(plan.axes, outputs, strict=True)]

        def visit(state: Any, *taps: Value) -> Any:
            position = [
                o * a.stride.value - a.before + t * a.dilation.value
                for a, o, t in zip(plan.axes, outputs, taps, strict=True)
            ]
            values = zip(state, load_quad(x + dot((channel, *position, image), plan.x), plan.x[0], count), strict=True)
            return tuple(
                _add_exactly(*pair) if kind == "mean" else _higher(*pair, _pixel(plan, position)) for pair in values
            )

        if kind in ("mean", "share"):
            terms = (
                load_quad(x + at, plan.y[0], count)
                if kind == "share"
                else [total for total, _ in _nested(ranges, visit, ((x.zero, x.zero),) * 4)]
            )
            divisor = _divisor(plan, outputs, x)
            store_quad(y + at, plan.y[0], count, tuple(term / divisor for term in terms))
        else:
            best, pixels = zip(*_nested(ranges, visit, ((cast(-math.inf, x.zero.type), i32(-1)),) * 4), strict=True)
            store_quad((y if kind == "max" else winners) + at, plan.y[0], count, best if kind == "max" else pixels)

    return _kernel(window)


@variants
def _backward(dtype: DType, kind: str) -> Kernel:
    """The kinds are "sum" and "max"."""

    @unrolled
    def windows(plan: Plan, n: Value, dy: Value, dx: Value, winners: Value) -> None:
        quad, *position, image = indexing.digits(n, plan.lengths)
        channel = 4 * quad
        padded = [coordinate + axis.before for coordinate, axis in zip(position, plan.axes, strict=True)]
        count, ranges = plan.channels - channel, []
        for coordinate, axis in zip(padded, plan.axes, strict=True):
            first = rounded_up(coordinate - (axis.taps - 1) * axis.dilation.value, axis.stride)
            ranges.append((first, at_most(divided(coordinate, axis.stride)[0] + 1, axis.out)))

        def visit(sums: Quad, *outputs: Value) -> Quad:
            pairs = zip(padded, outputs, plan.axes, strict=True)
            a, b, c = (divided(p - o * axis.stride.value, axis.dilation)[1] for p, o, axis in pairs)
            at = dot((channel, *outputs, image), plan.y)

            def added() -> Quad:
                values = load_quad(dy + at, plan.y[0], count)
                if kind == "max":
                    chosen = zip(load_quad(winners + at, plan.y[0], count), values, strict=True)
                    values = tuple(where(pixel == _pixel(plan, position), value, 0) for pixel, value in chosen)
                return tuple(map(Value.__add__, sums, values))

            return when(a | b | c == 0, added, sums)

        sums = _nested(ranges, visit, (dy.zero,) * 4)
        store_quad(dx + dot((channel, *position, image), plan.x), plan.x[0], count, sums)

    return _kernel(windows)


def image_steps(image: Array) -> Shape:
    """The steps of an array (N, C, *spatial) as a `Plan` has them."""
    n, c, *spatial = indexing.steps(image)
    return c or 1, *spatial[::-1], *[0] * (3 - len(spatial)), n


def _kernel_axes(slides: tuple[Slide, ...]) -> tuple[Axis, ...]:
    """Three axes from the fastest on, whatever the number of slides."""
    given = [*slides[::-1], *[Slide(1, 1, 1, 1, 0, 0, 1)] * (3 - len(slides))]
    return tuple(Axis(*s[:2], indexing.divisor(s.stride), indexing.divisor(s.dilation), *s[4:]) for s in given)


def launch(backward: bool, kind: str, slides: tuple[Slide, ...], x: Array, y: Array, option: int) -> Launch:
    """The launch of a forward or backward kernel of some kind, for an input and an output laid out like x and y."""
    (images, channels), axes = x.shape[:2], _kernel_axes(slides)
    lengths = [ceil_div(channels, 4), *(axis.size if backward else axis.out for axis in axes)]
    count, divisors = images * math.prod(lengths), tuple(map(indexing.divisor, lengths))
    plan = Plan(count, divisors, channels, axes, image_steps(x), image_steps(y), int(option))
    kernel = (_backward if backward else _forward)(x.dtype, kind)
    return Launch(kernel, plan, ceil_div(count, _THREADS))
