"""The kernels under depthwise convolution and pooling: windows that keep channels apart. Memory bandwidth bounds them.

A thread has a quad of channels. Forward it owns outputs, several along a row for a convolution so that they share the
weights. Backward it owns an input, and goes through the windows that reach it, so overlaps need no atomics.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.problems import AVERAGE, SUM, Slide
from hotloop.kernels.core.strides import Shape
from hotloop.kernels.formulas.epilogue import Epilogue

from .epilogue import IDENTITY, inlined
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

WINDOW_THREADS = 128
_STRIP = 4  # outputs of a thread, in a convolution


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
    option: Any  # the kind of pooling; whether to add to the result; or the rows that a thread sums
    operands: tuple[tuple[Any, ...], ...] = ()  # the steps of each of the epilogue's operands


def _rounded_up(n: Value, by: Divisor) -> Value:
    """`n / by` rounded up, or 0 if n is negative."""
    return divided(at_least(n + by.value - 1, 0), by)[0]


def _taps(axis: Axis, output: Value, low: Any, high: Any) -> tuple[Value, Value]:
    """The range of an output's taps that fall between two coordinates."""
    origin = output * axis.stride.value - axis.before
    return _rounded_up(low - origin, axis.dilation), at_most(_rounded_up(high - origin, axis.dilation), axis.taps)


def _nested(ranges: list[tuple[Value, Value]], body: Callable[..., Any], state: Any, *outer: Value) -> Any:
    """`state = body(state, *indices)` for all indices in the ranges, of which the first is the fastest."""
    if not ranges:
        return body(state, *outer)
    return loop(*ranges[-1], 1, lambda i, inner: _nested(ranges[:-1], body, inner, i, *outer), state)


def _weights(plan: Plan, w: Value, taps: tuple[Value, ...], channel: Value) -> Quad:
    """One tap's weights for a quad of channels, from a contiguous array (d, h, w, channel)."""
    tap = (taps[2] * plan.axes[1].taps + taps[1]) * plan.axes[0].taps + taps[0]
    return load_quad(w + (tap * plan.channels + channel), 1, plan.channels - channel)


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
    def slide(plan: Plan, source: Ptr, w: Ptr, bias: Ptr, dest: Ptr, winners: Words, operands: tuple[Ptr, ...]) -> None:
        n = cuda.blockIdx.x * WINDOW_THREADS + cuda.threadIdx.x
        if n < plan.count:
            body(plan, n, source, w, bias, dest, winners, operands)

    return Kernel(slide, WINDOW_THREADS)


@variants
def _forward(dtype: DType, kind: str, source: str, operand_count: int) -> Kernel:
    """The kinds are "convolve", "mean", "max", and for the backward pass "argmax" and "share", which divides y."""
    strip = _STRIP if kind == "convolve" else 1

    @unrolled
    def window(plan: Plan, n: Value, x: Value, w: Value, bias: Value, y: Value, winners: Value, operands: Any) -> None:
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
                    _add_exactly(*pair) if kind == "mean" else _higher(*pair, _pixel(plan, position)) for pair in values
                )
            weights = _weights(plan, w, taps, channel)
            counts = (where(below(position[0] + i * move, row.size), count, 0) for i in range(strip))
            quads = [load_quad(start + i * move * plan.x[1], plan.x[0], room) for i, room in enumerate(counts)]
            return tuple(tuple(map(fma, values, weights, sums)) for values, sums in zip(quads, state, strict=True))

        if kind == "convolve":
            shift = load_quad(bias + channel, 1, where(bias.present, count, 0))
            for i, sums in enumerate(_nested(ranges, visit, (shift,) * strip)):
                indices = channel, outputs[0] + i, *outputs[1:], image
                _store(plan, source, operands, y, plan.y, indices, where(indices[1] < row.out, count, 0), sums)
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
            store_quad((y if kind == "max" else winners) + at, plan.y[0], count, best if kind == "max" else pixels)

    return _kernel(window)


def _store(
    plan: Plan, source: str, operands: Any, result: Value, steps: Any, indices: Any, count: Value, quad: Quad
) -> None:
    """Finish a quad of the result: add what is there if the plan says so, and then apply the epilogue `source`."""
    place = result + dot(indices, steps)
    total = when(plan.option != 0, lambda: tuple(map(Value.__add__, quad, load_quad(place, steps[0], count))), quad)
    places = [(start + dot(indices, along), along[0]) for start, along in zip(operands, plan.operands, strict=True)]
    store_quad(place, steps[0], count, inlined(source)(total, places, count))


@variants
def _backward(dtype: DType, kind: str, source: str, operand_count: int) -> Kernel:
    """The kinds are "convolve", "sum" and "max"."""

    @unrolled
    def windows(
        plan: Plan, n: Value, dy: Value, w: Value, bias: Value, dx: Value, winners: Value, operands: Any
    ) -> None:
        quad, *position, image = indexing.digits(n, plan.lengths)
        channel = 4 * quad
        padded = [coordinate + axis.before for coordinate, axis in zip(position, plan.axes, strict=True)]
        count, ranges = plan.channels - channel, []
        for coordinate, axis in zip(padded, plan.axes, strict=True):
            first = _rounded_up(coordinate - (axis.taps - 1) * axis.dilation.value, axis.stride)
            ranges.append((first, at_most(divided(coordinate, axis.stride)[0] + 1, axis.out)))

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
                    chosen = zip(load_quad(winners + at, plan.y[0], count), values, strict=True)
                    values = tuple(where(pixel == _pixel(plan, position), value, 0) for pixel, value in chosen)
                return tuple(map(Value.__add__, sums, values))

            return when(a | b | c == 0, added, sums)

        sums = _nested(ranges, visit, load_quad(bias + channel, 1, where(bias.present, count, 0)))
        _store(plan, source, operands, dx, plan.x, (channel, *position, image), count, sums)

    return _kernel(windows)


def image_steps(image: Array) -> Shape:
    """The steps of an array (N, C, *spatial) as a `Plan` has them."""
    n, c, *spatial = indexing.steps(image)
    return c or 1, *spatial[::-1], *[0] * (3 - len(spatial)), n


def kernel_axes(slides: tuple[Slide, ...]) -> tuple[Axis, ...]:
    """Three axes from the fastest on, whatever the number of slides."""
    given = [*slides[::-1], *[Slide(1, 1, 1, 1, 0, 0, 1)] * (3 - len(slides))]
    return tuple(Axis(*s[:2], indexing.divisor(s.stride), indexing.divisor(s.dilation), *s[4:]) for s in given)


def launch(
    backward: bool, kind: str, slides: tuple[Slide, ...], x: Array, y: Array, option: int, epilogue: Epilogue = IDENTITY
) -> Launch:
    """The launch of a forward or backward kernel of some kind, for an input and an output laid out like x and y."""
    (images, channels), axes = x.shape[:2], kernel_axes(slides)
    lengths = [ceil_div(channels, 4), *(axis.size if backward else axis.out for axis in axes)]
    lengths[1] = ceil_div(lengths[1], _STRIP if kind == "convolve" and not backward else 1)
    count, divisors = images * math.prod(lengths), tuple(map(indexing.divisor, lengths))
    operands = tuple((indexing.steps(v)[1], *image_steps(v)[1:]) for v in epilogue.operands)  # a channel step may be 0
    plan = Plan(count, divisors, channels, axes, image_steps(x), image_steps(y), int(option), operands)
    kernel = (_backward if backward else _forward)(x.dtype, kind, epilogue.source, len(operands))
    return Launch(kernel, plan, ceil_div(count, WINDOW_THREADS))
