"""PyTorch's tensors on a GPU. Nothing here imports PyTorch: whoever has a tensor has done that."""

import functools
import sys
from typing import Any

from . import devices, dtypes
from .devices import Array, DType
from .strides import Shape, byte_span


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def current_stream(device: int) -> int:
    """The handle of PyTorch's current stream, which Inductor's code asks for in the same way."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(device)


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, steps: Shape, torch_dtype: Any) -> tuple[Shape, DType, Shape, int]:
    """A tensor's shape, dtype and strides in CuPy's terms, and the bytes that it spans."""
    dtype = dtypes.in_numpy(dtypes.named(str(torch_dtype).removeprefix("torch.")))
    strides = tuple(step * dtype.itemsize for step in steps)
    return tuple(shape), dtype, strides, 0 if 0 in shape else byte_span(shape, strides, dtype.itemsize)[1]


def as_array(tensor: Any) -> Array | None:
    """CuPy's array on a tensor's memory, for use on PyTorch's current stream. It keeps the tensor alive.

    This takes a fraction of the time of DLPack. It gives None for a tensor whose values are not simply at an aligned
    address, such as a sparse or an empty one.
    """
    try:
        address, (shape, dtype, strides, size) = tensor.data_ptr(), _layout(tensor.shape, tensor.stride(), tensor.dtype)
    except (RuntimeError, TypeError):
        return None
    if not address or address % dtype.itemsize or tensor.is_neg():
        return None
    cupy = devices.cupy()
    memory = cupy.cuda.UnownedMemory(address, size, tensor, tensor.get_device())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
