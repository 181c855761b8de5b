"""Arrays (N, C, *spatial) for the kernels that need only the channels of each pixel to be adjacent in memory.

A slice of the channels of a channels-last array will do, so these kernels use their part of a concatenation in place.
"""

from . import layout
from .devices import Array, Like
from .strides import Order, Shape, merged


def has_adjacent_channels(array: Array) -> bool:
    return array.shape[1] == 1 or array.strides[1] == array.itemsize


def readable(array: Array) -> Array:
    """The array itself if its channels are adjacent, or else a channels-last copy."""
    return array if has_adjacent_channels(array) else layout.dense(array, layout.channels_last(array.ndim))


def output_buffer(out: Array | None, shape: Shape, like: Like, add: bool = False) -> Array:
    """The array for a kernel to overwrite: `out` if that will do, or else a new one. `layout.write_back` follows."""
    if out is not None and not add and has_adjacent_channels(out):
        return out
    return layout.output_buffer(out, shape, like, layout.channels_last(len(shape)), add)


# Kernels that treat all pixels as one axis need them evenly spaced too.


def _is_dense_or_slice(array: Array, order: Order) -> bool:
    if layout.is_dense(array, order):
        return True
    if order != layout.channels_last(array.ndim) or array.shape[1] == 1 or not has_adjacent_channels(array):
        return False
    axes = merged((array.shape[axis], array.strides[axis]) for axis in reversed(order[:-1]))
    return len(axes) == 1 and axes[0][1] > array.shape[1] * array.itemsize


def dense_or_slice(array: Array, order: Order) -> Array:
    """`layout.dense`, which for the order channels-last also leaves a slice of the channels as it is."""
    return array if _is_dense_or_slice(array, order) else layout.dense(array, order)


def dense_or_slice_buffer(out: Array | None, shape: Shape, like: Like, order: Order, add: bool = False) -> Array:
    """`layout.output_buffer`, which for the order channels-last also takes a slice of the channels."""
    if out is not None and not add and _is_dense_or_slice(out, order):
        return out
    return layout.output_buffer(out, shape, like, order, add)
