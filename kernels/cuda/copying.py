"""Strided copies. One that changes the fastest axis goes through squares in shared memory, so both sides coalesce."""

import functools
import math
from typing import Any, NamedTuple

from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.cpu.jit.integers import ceil_div

from . import elementwise
from .jit import indexing
from .jit.indexing import Divisor, Walk
from .jit.intrinsics import Value, shared, unrolled, when
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants

_SIDE, _THREADS, _MOST_AXES = 32, 256, 4
_PITCH = _SIDE + 1  # so that a column lies in all banks


class Plan(NamedTuple):
    squares: tuple[Divisor, Divisor]  # along the source's fastest axis, and along the destination's
    lengths: tuple[Any, Any]
    source: tuple[Any, Any]  # steps
    dest: tuple[Any, Any]
    rest: Walk


@variants
def _kernel(dtype: DType) -> Kernel:
    def elements(plan: Plan, block: Value, thread: Value, writing: bool) -> Any:
        """For each of a thread's: whether it exists, its place in the source or the destination, and in the square."""
        *square, rest = indexing.digits(block, plan.squares)
        start = indexing.places(rest, plan.rest)[writing]
        for row in range(0, _SIDE, _THREADS // _SIDE):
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

    return Kernel(transpose, _THREADS)


@functools.lru_cache(maxsize=1024)
def _launch(dtype: DType, shape: Shape, source: Shape, dest: Shape) -> Launch | None:
    steps = (indexing.steps_of(shape, strides, dtype.itemsize, len(shape)) for strides in (source, dest))
    axes = indexing.merged(sorted(zip(shape, *steps, strict=True), key=lambda axis: abs(axis[2])))
    if not 2 <= len(axes) <= 2 + _MOST_AXES:
        return None
    first = min(axes, key=lambda axis: abs(axis[1]) or math.inf)
    if first is axes[0] or not axes[0][1] or min(first[0], axes[0][0]) < 8:
        return None
    lengths, from_steps, to_steps = zip(first, axes[0], strict=True)
    rest = indexing.walk([axis for axis in axes[1:] if axis is not first], 2, _MOST_AXES, False)
    squares: Any = tuple(indexing.divisor(ceil_div(length, _SIDE)) for length in lengths)
    blocks = squares[0].value * squares[1].value * rest.size
    return Launch(
        _kernel(dtype), Plan(squares, lengths, from_steps, to_steps, rest), blocks, _SIDE * _PITCH * dtype.itemsize
    )


def _same(x: Any) -> Any:
    return x


def _sum(x: Any, y: Any) -> Any:
    return x + y


def copy(source: Array, dest: Array, add: bool) -> None:
    if dest.size and (launch := _launch(dest.dtype, dest.shape, source.strides, dest.strides)) is not None:
        launch(source, dest, int(add))
    else:
        elementwise.apply(_sum if add else _same, [source, dest][: 1 + add], dest)


def _scaled(x: Any, a: Any) -> Any:
    return x * a


def _combined(x: Any, y: Any, a: Any, b: Any) -> Any:
    return x * a + y * b


def combine(x: Array, a: float, y: Array | None, b: float, out: Array) -> None:
    """As `layout.combine`."""
    if y is None:
        elementwise.apply(_scaled, [x], out, a)
    else:
        elementwise.apply(_combined, [x, y], out, a, b)
