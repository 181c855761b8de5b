"""The arithmetic in which a GEMM multiplies, and the copies that give its factors the layout which that needs."""

from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import dtypes, layout, settings
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import round_up
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.tensor_cores import CHUNK_BYTES


class Precision(NamedTuple):
    name: str  # as in `tuning.TILES`
    dtype: DType  # of the factors, in shared memory
    on_tensor_cores: bool

    @property
    def vector(self) -> int:
        """The elements that the kernel loads at once: a chunk, or a quad."""
        return CHUNK_BYTES // self.dtype.itemsize if self.on_tensor_cores else 4


def precision_of(a: Array, b: Array) -> Precision:
    """How two arrays are multiplied. If only one has 16 bits, the product is one of float32."""
    if a.dtype == b.dtype and a.dtype in dtypes.HALVES:
        return Precision("16 bits", a.dtype, True)
    dtype = dtypes.widened(a.dtype)
    if dtype == dtypes.FLOAT32 and settings.get_allow_tf32():
        return Precision("tf32", dtype, True)
    return Precision(dtype.name, dtype, False)


def has_vectors(array: Any, precision: Precision) -> bool:
    """Whether the kernel can load vectors along the last axis. The tensor cores' must be whole and aligned chunks."""
    *steps, last = indexing.steps(array)
    if not precision.on_tensor_cores:
        return last == 1 or array.shape[-1] == 1
    counts = *steps, array.shape[-1], array.offset // array.itemsize
    return last == 1 and array.dtype == precision.dtype and not any(count % precision.vector for count in counts)


def padded(array: Any, precision: Precision, axes: int = 1) -> Array:
    """A row-major copy in the factors' dtype, whose last `axes` are filled up to whole vectors with zeros."""
    shape = (*array.shape[:-axes], *(round_up(length, precision.vector) for length in array.shape[-axes:]))
    whole = array.slot.planner.empty(shape, precision.dtype)
    if shape != array.shape:
        whole.fill(0)
    layout.copy(array, whole[tuple(map(slice, array.shape))])
    return whole


def with_vectors(array: Array, precision: Precision) -> Array:
    """The array itself if it `has_vectors`, or else a view of a padded copy. What was broadcast stays so."""
    if has_vectors(array, precision):
        return array
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides[:-1])]
    return np.broadcast_to(padded(distinct, precision)[..., : array.shape[-1]], array.shape)
