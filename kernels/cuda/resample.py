"""Separable linear maps of the spatial axes. A thread makes one quad of channels, and memory bandwidth bounds it."""

from typing import Any, NamedTuple

from hotloop.kernels.core.axis_maps import Taps
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.views import constant

from .copying import uploaded
from .jit import indexing
from .jit.indexing import Divisor, dot
from .jit.intrinsics import Quad, Value, at_most, fma, load_quad, loop, store_quad, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, Ptr, variants
from .tuning import THREADS
from .window import image_steps

_TERMS = 64  # that are added up before their sum joins a larger one, which bounds the rounding error


class Plan(NamedTuple):
    """Axes go from the fastest on, and an array's steps are those of (channel, w, h, d, image)."""

    count: Any  # of threads
    lengths: tuple[Divisor, ...]  # of the digits of a thread's number
    channels: Any
    firsts: tuple[Any, ...]  # the number that the tables give each axis's first position
    x: tuple[Any, ...]
    y: tuple[Any, ...]


@unrolled
def _quad(plan: Plan, n: Value, starts: Value, indices: Value, weights: Value, x: Value, y: Value) -> None:
    quad, *outputs, image = indexing.digits(n, plan.lengths)
    channel, nothing = 4 * quad, (-x.zero,) * 4  # adding to -0 keeps the sign of a zero
    count = plan.channels - channel

    def mapped(source: Value, axis: int) -> Quad:
        """The thread's quad after the maps of this axis and of the faster ones."""
        if axis < 0:
            return load_quad(source, 1, count)
        first, stop = (starts[plan.firsts[axis] + outputs[axis] + i] for i in range(2))

        def add_term(t: Value, sums: Quad) -> Quad:
            values = mapped(source + indices[t] * plan.x[axis + 1], axis - 1)
            return tuple(map(fma, values, (weights[t],) * 4, sums))

        def add_run(t: Value, sums: Quad) -> Quad:
            return tuple(map(Value.__add__, sums, loop(t, at_most(t + _TERMS, stop), 1, add_term, nothing)))

        return loop(first, stop, _TERMS, add_run, nothing)

    store_quad(y + dot((channel, *outputs, image), plan.y), 1, count, mapped(x + channel + image * plan.x[4], 2))


@variants
def _kernel(dtype: DType) -> Kernel:
    @cuda.jit
    def each(plan: Plan, starts: Ints, indices: Ints, weights: Ptr, x: Ptr, y: Ptr) -> None:
        n = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if n < plan.count:
            _quad(plan, n, starts, indices, weights, x, y)

    return Kernel(each, THREADS)


def resample(taps: Taps, x: Array, y: Array) -> None:
    """Plan the maps from x to a non-empty y. In both, the channels of a pixel are adjacent."""
    depth, height, width = (1, 1, *y.shape[2:])[-3:]
    channels = y.shape[1]
    quads = ceil_div(channels, 4)
    count, lengths = y.size // channels * quads, tuple(map(indexing.divisor, (quads, width, height, depth)))
    plan = Plan(count, lengths, channels, (depth + height, depth, 0), image_steps(x), image_steps(y))
    Launch(_kernel(x.dtype), plan, ceil_div(count, THREADS)).add_step(
        *(uploaded(constant(table, x)) for table in taps), x, y
    )
