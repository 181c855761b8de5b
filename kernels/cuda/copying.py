"""Strided copies, fills and uploads.

A copy that changes the fastest axis goes through squares in shared memory, so that reads and writes both coalesce.
"""

import functools
import math
from typing import Any, NamedTuple

from hotloop.kernels.core import dtypes
from hotloop.kernels.core.devices import Array, DType, number
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.strides import merged
from hotloop.kernels.core.views import converted, planner_of

from . import elementwise
from .jit import indexing
from .jit.indexing import Divisor, Walk
from .jit.intrinsics import Value, shared, unrolled, when
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants
from .tuning import THREADS

_SIDE, _MOST_AXES = 32, 4  # the side of a square, and the other axes that the kernel walks
_PITCH = _SIDE + 1  # so that a column lies in all banks


class Plan(NamedTuple):
    squares: tuple[Divisor, Divisor]  # along the source's fastest axis, and along the destination's
    lengths: tuple[Any, Any]
    source: tuple[Any, Any]  # steps
    dest: tuple[Any, Any]
    rest: Walk


@variants
def _transposer(dtype: DType) -> Kernel:
    def elements(plan: Plan, block: Value, thread: Value, writing: bool) -> Any:
        """Each of a thread's elements: whether it exists, its offset in the array, and its offset in the square."""
        *square, rest = indexing.digits(block, plan.squares)
        start = indexing.places(rest, plan.rest)[writing]
        for row in range(0, _SIDE, THREADS // _SIDE):
            inside = (thread % _SIDE, thread // _SIDE + row)[:: -1 if writing else 1]
            i, j = (a * _SIDE + b for a, b in zip(square, inside, strict=True))
            at = start + indexing.dot((i, j), plan.dest if writing else plan.source)
            yield (i < plan.lengths[0]) & (j < plan.lengths[1]), at, inside[0] + inside[1] * _PITCH

    @unrolled
    def read(plan: Plan, block: Value, thread: Value, source: Value) -> None:
        found = [*elements(plan, block, thread, False)]
        values = [when(exists, functools.partial(source.__getitem__, at), source.zero) for exists, at, _ in found]
        for value, (_, _, place) in zip(values, found, strict=True):
            shared(source)[place] = value

    @unrolled
    def write(plan: Plan, block: Value, thread: Value, dest: Value, add: Value) -> None:
        def put(at: Value, value: Value) -> None:
            dest[at] = when(add != 0, lambda: dest[at] + value, value)

        for exists, at, place in elements(plan, block, thread, True):
            when(exists, functools.partial(put, at, shared(dest)[place]))

    @cuda.jit
    def transpose(plan: Plan, source: Ptr, dest: Ptr, add: int) -> None:
        read(plan, cuda.blockIdx.x, cuda.threadIdx.x, source)
        cuda.syncthreads()
        write(plan, cuda.blockIdx.x, cuda.threadIdx.x, dest, add)

    return Kernel(transpose, THREADS)


def _transposition(source: Array, dest: Array) -> Launch | None:
    """The launch that copies through squares, or None if they would gain nothing."""
    given = zip(dest.shape, indexing.steps(source), indexing.steps(dest), strict=True)
    axes = merged(sorted(given, key=lambda axis: abs(axis[2])))
    if not 2 <= len(axes) <= 2 + _MOST_AXES:
        return None
    first = min(axes, key=lambda axis: abs(axis[1]) or math.inf)
    if first is axes[0] or not axes[0][1] or min(first[0], axes[0][0]) < 8:
        return None
    lengths, from_steps, to_steps = zip(first, axes[0], strict=True)
    rest = indexing.walk([axis for axis in axes[1:] if axis is not first], 2, _MOST_AXES, False)
    squares: Any = tuple(indexing.divisor(ceil_div(length, _SIDE)) for length in lengths)
    blocks = squares[0].value * squares[1].value * rest.size
    plan = Plan(squares, lengths, from_steps, to_steps, rest)
    return Launch(_transposer(dest.dtype), plan, blocks, _SIDE * _PITCH * dtypes.widened(dest.dtype).itemsize)


def _same(x: Any) -> Any:
    return x


def _sum(x: Any, y: Any) -> Any:
    return x + y


def copy(source: Array, dest: Array, add: bool) -> None:
    """Set, or add to, `dest` from an array of the same shape. Any strides will do."""
    if dest.size and (launch := _transposition(source, dest)) is not None:
        launch.add_step(source, dest, add)
    else:
        elementwise.apply(_sum if add else _same, [source, dest] if add else [source], dest)


def fill_with(dest: Array, value: float) -> None:
    """Set every element to a number, which may be a run-time one."""
    elementwise.apply(_same, [], dest, value)


def uploaded(array: Array) -> Array:
    """Indices, class numbers or a mask: as they are on the GPU, and from the host as a row-major copy for each run."""
    if number(array) is not None:
        return array
    planner = planner_of(array)
    return converted(planner.converter(array.dtype), array, array.dtype, device=planner.device)


def _scaled(x: Any, a: Any) -> Any:
    return x * a


def _combined(x: Any, y: Any, a: Any, b: Any) -> Any:
    return x * a + y * b


def combine(x: Array, a: float, y: Array | None, b: float, out: Array) -> None:
    """`out = a * x + b * y`. `out` may be either input."""
    if y is None:
        elementwise.apply(_scaled, [x], out, a)
    else:
        elementwise.apply(_combined, [x, y], out, a, b)
