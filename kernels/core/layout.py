"""Memory order: allocating arrays, and planning the copies that bring them from one order into another.

An order lists an array's axes from the slowest in memory to the fastest. Whatever copies here takes views, and adds
steps to their plan; `ops.copying` offers the same for real arrays.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import devices, dtypes, recycling, streams
from .devices import Array, DType, Like
from .strides import Shape, dense_strides
from .views import View, backend_of

Order: TypeAlias = tuple[int, ...]

ALIGNMENT = 64  # of a large array on the host: a cache line
SMALL_BYTES = 32 << 10  # up to here, aligning an array takes longer than it saves
_BYTE = np.dtype(np.uint8)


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
    faster = (n > 1 and 0 < abs(s) < abs(x.strides[1]) for n, s in zip(x.shape[2:], x.strides[2:], strict=True))
    return row_major(x.ndim) if x.shape[1] > 1 and any(faster) else channels_last(x.ndim)


def last_axis_fastest(x: Array) -> Order:
    """The array's own order, with its last axis made the fastest."""
    return *(axis for axis in order_of(x) if axis != x.ndim - 1), x.ndim - 1


def sequence_order(x: Array) -> Order:
    """Time-major if the (N, T, F) array is, or else batch-major."""
    return (1, 0, 2) if 0 < abs(x.strides[0]) < abs(x.strides[1]) else row_major(3)


def has_dense_rows(array: Array) -> bool:
    """Whether each `array[i]` is row-major."""
    return array.flags.c_contiguous or array[:1].flags.c_contiguous


def element_strides(array: Array) -> Shape:
    return tuple([stride // array.itemsize for stride in array.strides])


def is_dense(array: Array, order: Order) -> bool:
    """Whether the array's elements fill one piece of memory, in this order."""
    return (array if order is row_major(len(order)) else array.transpose(order)).flags.c_contiguous


# Allocating.


def aligned(size: int, shape: Shape, dtype: DType, strides: Shape | None, raw: Any = None) -> Array:
    """An uninitialised array on `size` bytes that start on a cache line: new ones, or some within a longer `raw`."""
    raw = np.empty(size + ALIGNMENT, _BYTE) if raw is None else raw
    return np.ndarray(shape, dtype, raw, -devices.data_address(raw) % ALIGNMENT, strides)


def _recycled(size: int, shape: Shape, dtype: DType, strides: Shape) -> Array:
    pool = recycling.current.pool
    return aligned(size, shape, dtype, strides, pool and pool.take(size + ALIGNMENT))


def allocator(shape: Shape, strides: Shape, dtype: DType, device: int | None) -> Callable[[], Array]:
    """A function that allocates a dense array of this layout in each call, on the host or on a GPU."""
    dtype = dtypes.in_numpy(dtype)
    if device is not None:
        return functools.partial(devices.empty, shape, dtype, strides, device)
    if (size := math.prod(shape) * dtype.itemsize) > SMALL_BYTES:
        return functools.partial(_recycled, size, shape, dtype, strides)
    if strides == dense_strides(shape, None, dtype.itemsize):
        return functools.partial(np.empty, shape, dtype)
    new: Any = np.ndarray
    return functools.partial(new, shape, dtype, None, 0, strides)


def empty(shape: Shape, like: Like, order: Order | None = None) -> Array:
    """A new array with the dtype and the device of `like`, and in its plan if that is a view."""
    dtype = devices.dtype_of(like)
    if isinstance(like, View):
        return like.slot.planner.empty(shape, dtype, order)
    return allocator(shape, dense_strides(shape, order, dtype.itemsize), dtype, devices.number(like))()


def widened(array: Array) -> Array:
    """A view to pass as `like`, with the plan of this one and the dtype in which kernels compute on it."""
    view: Any = array
    return view.slot.planner.empty((0,), dtypes.FLOAT32) if array.dtype in dtypes.NARROW else array


def image_like(x: Array, shape: Shape) -> Array:
    return empty(shape, x, image_order(x))


def zeros(shape: Shape, like: Like, order: Order | None = None) -> Array:
    """A new array of zeros, placed as by `empty`. On the host, its pages take no memory until they are touched."""
    if isinstance(like, View) or devices.on_gpu(like):
        with streams.entered(array := empty(shape, like, order)):
            array.fill(0)
        return array
    dtype = devices.dtype_of(like)
    size = math.prod(shape) * dtype.itemsize
    return aligned(size, shape, dtype, dense_strides(shape, order, dtype.itemsize), np.zeros(size + ALIGNMENT, _BYTE))


# Copying, within a plan.


def copy(source: Array, dest: Array, *, add: bool = False) -> Array:
    """Set, or add to, `dest` from an array of the same shape that does not overlap it. Returns `dest`.

    The two have one dtype; or each is of float32 or of a 16-bit dtype.
    """
    backend_of(dest).copying.copy(source, dest, add)
    return dest


def dense(array: Array, order: Order) -> Array:
    """The array itself if it is dense in this order, or else such a copy."""
    return array if is_dense(array, order) else copy(array, empty(array.shape, array, order))


def converted(array: Array, like: Array) -> Array:
    """The array itself if it has the dtype of `like`, or else a copy in its own order that is widened or rounded."""
    return array if array.dtype == like.dtype else copy(array, empty(array.shape, like, order_of(array)))


def wide_copy(vector: Array | None) -> Any:
    """A small array, such as a bias, in the dtype in which kernels compute. None stays None."""
    return None if vector is None else converted(vector, widened(vector))


def output_buffer(out: Array | None, shape: Shape, like: Like, order: Order, add: bool = False) -> Array:
    """The dense array for a kernel to overwrite: `out` if that will do, or else a new one. `write_back` follows.

    One that is to be added to a narrow `out` is float32, so that the sum is rounded once.
    """
    if out is not None and add:
        return empty(shape, widened(like) if isinstance(like, View) else like, order)
    return out if out is not None and is_dense(out, order) else empty(shape, like, order)


def write_back(result: Array, out: Array | None, add: bool = False, order: Order | None = None) -> Array:
    """Copy or add a result into `out`. Without an `out`, return the result, made dense in `order` if one is given."""
    if out is None:
        return result if order is None else dense(result, order)
    return out if out is result else copy(result, out, add=add)


def write_back_gradients(needs: Sequence[bool], results: Sequence[Any], outs: Sequence[Any], add: bool) -> list[Any]:
    """`write_back` for each gradient that is needed, and None for the others."""
    triples = zip(needs, results, outs, strict=True)
    return [write_back(result, out, add) if needed else None for needed, result, out in triples]
