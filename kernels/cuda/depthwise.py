"""Depthwise convolution, in which each group has one channel. With several filters for a channel, each is a pass.

The forward pass and the data gradient run on the sliding-window kernels. The weight gradient has a kernel here.
"""

import math
import operator
from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, clip
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.formulas.epilogue import Epilogue

from . import sums as reductions
from . import window
from .epilogue import IDENTITY
from .jit import indexing
from .jit.indexing import dot
from .jit.intrinsics import Value, at_most, below, fma, i32, load_quad, loop, store_quad, unrolled, where
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants
from .tuning import BLOCKS
from .window import WINDOW_THREADS, Plan

_TAPS = 9  # whose gradients a thread sums at once


def convolve(
    backward: bool, g: Convolution, source: Array, w: Array, dest: Array, bias: Array | None,
    epilogue: Epilogue | None, add: bool,
) -> None:  # fmt: skip
    """The forward pass or the data gradient, from `source` into `dest`. The channels of both are contiguous.

    Only one of `epilogue` and `add` may be given.
    """
    multiplier, epilogue = g.filters // g.channels, epilogue or IDENTITY
    for j in range(multiplier):
        weights = layout.dense(w[j::multiplier], (1, *range(2, w.ndim), 0))
        filters = operator.itemgetter((slice(None), slice(j, None, multiplier)))
        if backward:  # each pass adds to the one before it, so only the last has the epilogue
            dy, fused = filters(source), epilogue if j == multiplier - 1 else IDENTITY
            launch = window.launch(True, "convolve", g.axes, dest, dy, add or j > 0, fused)
            launch.add_step(dy, weights, None if j else bias, dest, None, fused.operands)
        else:
            y, fused = filters(dest), epilogue.viewed(filters)
            shift = None if bias is None else layout.dense(bias[j::multiplier], (0,))
            launch = window.launch(False, "convolve", g.axes, source, y, add, fused)
            launch.add_step(source, weights, shift, y, None, fused.operands)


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
            return tuple(tuple(map(fma, values, upstream, sums)) for values, sums in zip(quads, state, strict=True))

        first = number * plan.option
        found = loop(first, at_most(first + plan.option, pixels), 1, visit, ((x.zero,) * 4,) * _TAPS)
        for tap, sums in zip(numbers, found, strict=True):
            store_quad(parts + ((number * taps + tap) * plan.channels + channel), 1, where(tap < taps, count, 0), sums)

    @cuda.jit
    def correlate(plan: Plan, dy: Ptr, x: Ptr, parts: Ptr, pixels: int) -> None:
        n = cuda.blockIdx.x * WINDOW_THREADS + cuda.threadIdx.x
        if n < plan.count:
            run(plan, n, dy, x, parts, pixels)

    return Kernel(correlate, WINDOW_THREADS)


def weight_gradient(g: Convolution, dy: Array, x: Array, dw: Array, add: bool) -> None:
    """Set, or add to, dw. The channels of x are contiguous."""
    axes, multiplier = window.kernel_axes(g.axes), g.filters // g.channels
    pixels, taps = g.batch * math.prod(axis.out for axis in axes), math.prod(axis.taps for axis in axes)
    lengths = ceil_div(g.channels, 4), ceil_div(taps, _TAPS), *(axis.out for axis in axes), axes[0].taps, axes[1].taps
    run_length = clip(pixels * lengths[0] * lengths[1] // (256 * BLOCKS), 16, 512)
    runs, divisors = ceil_div(pixels, run_length), tuple(map(indexing.divisor, lengths))
    count = runs * lengths[0] * lengths[1]
    for j in range(multiplier):
        upstream, dest = dy[:, j::multiplier], dw[j::multiplier, 0].transpose(*range(1, dw.ndim - 1), 0)
        plan = Plan(count, divisors, g.channels, axes, window.image_steps(x), window.image_steps(upstream), run_length)
        parts, total = layout.empty((runs, *dest.shape), x), layout.empty(dest.shape, x) if add else dest
        Launch(_weight_gradient(x.dtype), plan, ceil_div(count, WINDOW_THREADS)).add_step(upstream, x, parts, pixels)
        reductions.add([parts], [total])
        layout.write_back(total, dest, add)
