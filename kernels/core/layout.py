"""Memory order: allocating results, and moving arrays from one order to another.

An order lists an array's axes from the slowest in memory to the fastest.
"""

import functools
import math

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.cpu import copy as cpu_copy
from hotloop.kernels.cpu.jit.integers import ceil_div, even_size
from hotloop.kernels.cpu.jit.memory import data_address
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.runtime.scratch import aligned
from hotloop.kernels.cpu.tuning import LINE_BYTES, STREAM_BYTES

from . import devices, recycling
from .checks import Array, Like, Shape

Order = tuple[int, ...]

SMALL_BYTES = 32 << 10  # up to here, aligning an array takes longer than it saves


@functools.cache
def row_major(ndim: int) -> Order:
    return tuple(range(ndim))


@functools.cache
def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def order_of(array: Array) -> Order:
    if array.flags.c_contiguous:
        return row_major(array.ndim)
    return _order_of(array.strides)


@functools.lru_cache(maxsize=1024)
def _order_of(strides: Shape) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]) or -math.inf))


def image_order(x: Array) -> Order:
    """Channels-first if a spatial axis of the (N, C, ...) array is faster than its channels, or else channels-last."""
    return _image_order(x.shape, x.strides)


@functools.lru_cache(maxsize=1024)
def _image_order(shape: Shape, strides: Shape) -> Order:
    faster = (n > 1 and 0 < abs(s) < abs(strides[1]) for n, s in zip(shape[2:], strides[2:], strict=True))
    return row_major(len(shape)) if shape[1] > 1 and any(faster) else channels_last(len(shape))


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: Shape, order: Order, itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def empty(shape: Shape, like: Like, order: Order | None = None) -> Array:
    """A fresh array. Unless it is small, it starts on a cache line."""
    dtype = like if isinstance(like, np.dtype) else like.dtype
    size = math.prod(shape) * dtype.itemsize
    strides = None if order is None or len(order) < 2 else _dense_strides(shape, order, dtype.itemsize)
    if type(like) is not np.ndarray and devices.on_gpu(like):
        return devices.empty(shape, dtype, strides, like)  # type: ignore[arg-type]
    if size <= SMALL_BYTES and strides is None:
        return np.empty(shape, dtype)
    pool = recycling.current.pool if size > SMALL_BYTES else None
    return aligned(size, shape, dtype, strides, pool and pool.take(size + LINE_BYTES))


def image_like(x: Array, shape: Shape) -> Array:
    return empty(shape, x, image_order(x))


def empty_like(array: Array) -> Array:
    """For a row-major array on the host."""
    return np.empty(array.shape, array.dtype) if array.nbytes <= SMALL_BYTES else empty(array.shape, array.dtype)


def zeros(shape: Shape, like: Like, order: Order) -> Array:
    """Zeros that start on a cache line. The pages of a large array take no memory until they are touched."""
    if devices.on_gpu(like):
        (array := empty(shape, like, order)).fill(0)
        return array
    dtype = devices.dtype_of(like)
    memory = np.zeros(math.prod(shape) * dtype.itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(
        shape, dtype, memory, -data_address(memory) % LINE_BYTES, _dense_strides(shape, order, dtype.itemsize)
    )


def element_strides(array: Array) -> Shape:
    size = array.itemsize
    return tuple([stride // size for stride in array.strides])


def is_dense(array: Array, order: Order) -> bool:
    """Whether the array's elements fill one piece of memory, in this order."""
    return (array if order is row_major(len(order)) else array.transpose(order)).flags.c_contiguous


def dense(array: Array, order: Order) -> Array:
    """The array itself if it is dense in this order, or else such a copy."""
    return array if is_dense(array, order) else copy(array, empty(array.shape, array, order))


def workplace(out: Array | None, shape: Shape, like: Like, order: Order, add: bool = False) -> Array:
    """Where a kernel that overwrites a dense array is to work: in `out` if possible. `deliver` completes the job."""
    return out if out is not None and not add and is_dense(out, order) else empty(shape, like, order)


def deliver(result: Array, out: Array | None, add: bool = False, order: Order | None = None) -> Array:
    """Bring a result into `out`; or, if there is none, into the given order."""
    if out is None:
        return result if order is None else dense(result, order)
    return out if out is result else copy(result, out, add=add)


@functools.lru_cache(maxsize=1024)
def stream(size: int, cost: int = 4) -> Schedule:
    """The schedule of an element-wise kernel over arrays of `size` bytes, at `cost` instructions for a vector."""
    return Schedule(ceil_div(size, STREAM_BYTES), work=size // VECTOR_BYTES * cost)


@functools.lru_cache(maxsize=1024)
def _plan_copy(shape: Shape, source: Shape, dest: Shape, itemsize: int) -> tuple[Schedule, Array, int, int]:
    axes: list[tuple[int, int, int]] = []
    for n, s, d in sorted(zip(shape, source, dest, strict=True), key=lambda axis: -abs(axis[2])):
        if axes and axes[-1][1:] == (n * s, n * d):  # merge axes that continue each other in both arrays
            axes[-1] = axes[-1][0] * n, s, d
        elif n > 1:
            axes.append((n, s, d))
    axes = [(1, 0, 0)] * (2 - len(axes)) + axes
    # The last axis is the fastest of dest. Put the source's fastest before it, so that a block is local in both.
    fastest = min(axes[:-1], key=lambda axis: abs(axis[1]) or math.inf)
    axes.remove(fastest)
    axes.insert(-1, fastest)
    (height, _, _), (width, _, _) = axes[-2:]
    columns = even_size(width, STREAM_BYTES // itemsize // min(height, 64), 16)
    rows = even_size(height, STREAM_BYTES // itemsize // columns, 16 if height > 1 else 1)
    items = math.prod(n for n, _, _ in axes[:-2]) * ceil_div(height, rows) * ceil_div(width, columns)
    return (
        Schedule(items, work=math.prod(shape) * itemsize // VECTOR_BYTES * 4),
        np.array(axes, np.int64),
        rows,
        columns,
    )


def copy(source: Array, dest: Array, *, add: bool = False) -> Array:
    """Set, or add to, `dest` from an array of the same shape and dtype that does not overlap it. Returns `dest`."""
    if devices.on_gpu(dest):
        cuda.copying.copy(source, dest, add)
    elif dest.size:
        schedule, axes, rows, columns = _plan_copy(
            dest.shape, element_strides(source), element_strides(dest), dest.itemsize
        )
        cpu_copy.copy.launch(dest.dtype, schedule, source, dest, axes, len(axes), rows, columns, bool(add))
    return dest


def reshape(array: Array, shape: Shape) -> Array:
    """`array.reshape(shape)`, with our own kernel making the copy where one is needed."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return dense(array, row_major(array.ndim)).reshape(shape)


def combine(x: Array, a: float, y: Array | None, b: float, out: Array) -> None:
    """`out = a * x + b * y`, for contiguous vectors of one length and dtype. `out` may be either input.

    Without y, the second term is left out.
    """
    if devices.on_gpu(out):
        return cuda.copying.combine(x, a, y, b, out)
    cpu_copy.combine.launch(out.dtype, stream(out.nbytes), x, a, y, b, out, out.size)
