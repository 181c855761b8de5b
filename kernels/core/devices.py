"""Where arrays live: on the host as NumPy arrays, or on a GPU as CuPy arrays.

CuPy owns a GPU's memory and streams. It is imported when the first array on a GPU is seen, or one is asked for.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import dtypes
from .strides import Shape
from .views import View, as_array

Array: TypeAlias = np.ndarray[Any, Any]  # or CuPy's, or in a planner a `View`: all have the same attributes
DType: TypeAlias = dtypes.DType
Like: TypeAlias = Array | DType  # a dtype and a device. A dtype alone stands for the host

_DLPACK_GPUS = 2, 13  # DLPack's device types for CUDA memory and for CUDA managed memory
_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE


def missing(name: str, error: ImportError) -> ImportError:
    return ImportError(f"running on a GPU needs {name}, which `pip install 'hotloop[cuda]'` brings; but: {error}")


@functools.cache
def cupy() -> Any:
    """Import CuPy, and check that it finds a GPU."""
    try:
        import cupy as module
    except ImportError as error:
        raise missing("CuPy", error) from error
    try:
        module.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"running on a GPU needs an NVIDIA GPU with a driver for CUDA 13, but: {error}") from error
    return module


class Facts(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # the most shared memory that a block can have


@functools.cache
def facts(device: int) -> Facts:
    properties = cupy().cuda.runtime.getDeviceProperties(device)
    if (capability := (properties["major"], properties["minor"])) < (8, 0):
        raise RuntimeError(f"the GPU must have compute capability 8.0 or more, got {capability[0]}.{capability[1]}")
    return Facts(capability, properties["sharedMemPerBlockOptin"])


def on_gpu(value: Any) -> bool:
    """Whether `value` is a CuPy array, or the `View` of one."""
    return type(value) is not np.ndarray and number(value) is not None


def number(like: Any) -> int | None:
    """The number of the GPU that holds an array, or None for anything else."""
    if (kind := type(like)) is View:
        return like.slot.device
    is_cupys = kind is not np.ndarray and issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return like.data.device_id if is_cupys else None


def described(like: Like) -> str:
    return "the CPU" if (gpu := number(like)) is None else f"GPU {gpu}"


def dtype_of(like: Like) -> DType:
    return like if isinstance(like, np.dtype) else like.dtype


def namespace(like: Like) -> Any:
    """The module, NumPy or CuPy, that makes arrays on the device of `like`."""
    return cupy() if on_gpu(like) else np


# Other libraries' arrays.


def is_on_a_gpu(value: Any) -> bool:
    """Whether an array of any library is on a GPU."""
    if type(value) is getattr(sys.modules.get("cupy"), "ndarray", None):
        return True  # to ask it would be to ask the driver
    if hasattr(value, "__dlpack_device__"):
        try:
            return value.__dlpack_device__()[0] in _DLPACK_GPUS
        except (BufferError, RuntimeError, ValueError):
            pass
    return hasattr(value, "__cuda_array_interface__")


def adopted(name: str, value: Any) -> Array:
    """Any library's GPU array as a CuPy array on the same memory."""
    if not isinstance(array := value, cupy().ndarray):
        take = cupy().from_dlpack if hasattr(value, "__dlpack__") else cupy().asarray
        try:
            array = take(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name} must be readable on the GPU without a copy, but: {error}") from error
    if math.gcd(array.data.ptr, *array.strides) % array.itemsize:
        raise ValueError(f"{name} must be aligned to its dtype on the GPU, got an unaligned array")
    return array


def is_writeable(array: Array, given: Any = None) -> bool:
    """Whether `array` may be written to. CuPy has no such flag, so the caller's `given` original decides."""
    if isinstance(array, View):
        return array.flags.writeable
    if not on_gpu(array):
        return bool(array.flags.num & _WRITEABLE)  # `flags.writeable` warns for the results of `np.broadcast_arrays`
    return (
        given is None or given is array or not getattr(given, "__cuda_array_interface__", {"data": (0, 0)})["data"][1]
    )


# Memory.


def empty(shape: Shape, dtype: DType, strides: Shape | None, device: int) -> Array:
    """A new array on a GPU. The strides are those of a dense array."""
    module = cupy()
    if module.cuda.runtime.getDevice() != device:
        with module.cuda.Device(device):
            return empty(shape, dtype, strides, device)
    return module.ndarray(shape, dtype, module.cuda.alloc(math.prod(shape) * dtype.itemsize), strides)


def strided(shape: Shape, strides: Shape, dtype: DType, offset: int, array: Array) -> Array:
    """A view into the memory of `array`, `offset` bytes from its first element. Nothing is checked."""
    dtype = dtypes.in_numpy(dtype)
    if on_gpu(array):
        return cupy().ndarray(shape, dtype, array.data + offset, strides)  # type: ignore[operator]
    if array.flags.c_contiguous and 0 not in shape:
        return np.ndarray(shape, dtype, array, offset, strides)
    return _at(data_address(array) + offset, shape, strides, dtype, array)


def _at(start: int, shape: Shape, strides: Shape, dtype: DType, owner: Array | None) -> Array:
    read_only = owner is None or not is_writeable(owner)
    interface = {
        "shape": shape,
        "strides": strides,
        "typestr": dtype.str,
        "data": (start or 8, read_only),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def nothing(dtype: DType, device: str) -> Like:
    """A `Like` for this dtype: on the host if `device` is "cpu", and otherwise on the current GPU."""
    return dtype if device == "cpu" else cupy().empty(0, dtype)


def like(array: Array) -> Like:
    """A `Like` for an array's dtype and device, which does not keep the array's memory alive."""
    return array.dtype if (device := number(array)) is None else empty((0,), array.dtype, None, device)


def wait_for(array: Array) -> None:
    """If the array is on a GPU, wait for the current stream there, so that any other stream may use the array next."""
    if on_gpu(array):
        with cupy().cuda.Device(number(array)):
            cupy().cuda.get_current_stream().synchronize()


def to_host(array: Any) -> Any:
    """Copy a CuPy array to the host, waiting for the GPU. Anything else is returned as it is."""
    return array.get() if on_gpu(array) else array


def moved(array: Array, like: Like) -> Array:
    """The array if it is on the device of `like`, or else a copy there."""
    if type(array) is type(like) is np.ndarray or number(array) == number(like):
        return array
    if not on_gpu(like):
        return to_host(array)
    if isinstance(like, View) and array.dtype == like.dtype:
        return as_array(array, like)
    with cupy().cuda.Device(number(like)):
        return cupy().asarray(array)


def converted(array: Any, like: Like) -> Array:
    """An array or a number as an array with the dtype and the device of `like`, copied only if necessary."""
    if isinstance(like, View):
        return as_array(array, like)
    dtype = dtype_of(like)
    return moved(array.astype(dtype, copy=False) if on_gpu(array) else np.asarray(array, dtype), like)


def converter(dtype: DType, device: int | None) -> Callable[[Any], Array]:
    """A function that makes a row-major array of this dtype, on the host or on a GPU, from any array or number."""
    if device is None:
        return functools.partial(np.asarray, dtype=dtype, order="C")
    like = empty((0,), dtype, None, device)
    return lambda value: moved(value.astype(dtype, "C") if on_gpu(value) else np.asarray(value, dtype, "C"), like)


# Addresses.

DATA_FIELD = object.__basicsize__  # NumPy's C interface fixes `data` as the first field after the object's header
_word_at = ctypes.c_size_t.from_address


def data_address(array: Any) -> int:
    """The address of the first element of a NumPy array or a ctypes object, in a fraction of the usual time."""
    return _word_at(id(array) + DATA_FIELD).value


def address(array: Any) -> int:
    return array.data.ptr if on_gpu(array) else data_address(array)


def outline_at(start: int, like: Any) -> Array:
    """A NumPy array with the layout of `like` at any address, to see what overlaps. It must not be read."""
    return _at(start, like.shape, like.strides, like.dtype, None)


def outline(array: Array) -> Array:
    return outline_at(address(array), array) if on_gpu(array) else array


def overlap(a: Array, b: Array) -> bool:
    """False only if the arrays have no element in common."""
    try:
        return np.shares_memory(outline(a), outline(b), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
