"""Arrays (N, C, *spatial) for the kernels that need only the channels of each pixel to be adjacent in memory.

A slice of the channels of a channels-last array will do, so these kernels use their part of a concatenation in place.
"""

from . import layout
from .devices import Array, Like
from .strides import Shape


def has_adjacent_channels(array: Array) -> bool:
    return array.shape[1] == 1 or array.strides[1] == array.itemsize


def readable(array: Array) -> Array:
    """The array itself if its channels are adjacent, or else a channels-last copy."""
    return array if has_adjacent_channels(array) else layout.dense(array, layout.channels_last(array.ndim))


def output_buffer(out: Array | None, shape: Shape, like: Like, add: bool = False) -> Array:
    """The array for a kernel to overwrite: `out` if that will do, or else a new one. `layout.write_back` follows."""
    if out is not None and not add and has_adjacent_channels(out):
        return out
    return layout.empty(shape, like, layout.channels_last(len(shape)))
