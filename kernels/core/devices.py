"""Where arrays live: in the host's memory as NumPy's, or on a GPU as CuPy's.

CuPy owns a GPU's memory and streams. It is imported when the first array on a GPU is seen, or one is asked for.
"""

import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np

from hotloop.kernels.cpu.jit.memory import data_address

Array: TypeAlias = np.ndarray[Any, Any]  # or CuPy's, which has the same views and attributes
DType: TypeAlias = np.dtype[Any]
Like: TypeAlias = Array | DType  # a dtype and a device. A dtype alone stands for the host
P = ParamSpec("P")
R = TypeVar("R")

_DLPACK_GPUS = 2, 13  # CUDA's own and its managed memory
_NOWHERE = contextlib.nullcontext()


def missing(name: str, error: ImportError) -> ImportError:
    return ImportError(f"running on a GPU needs {name}, which `pip install 'hotloop[cuda]'` brings; but: {error}")


@functools.cache
def cupy() -> Any:
    """The module, once it is known to have a GPU."""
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
    shared_bytes: int  # that a block can have


@functools.cache
def facts(device: int) -> Facts:
    own = cupy().cuda.runtime.getDeviceProperties(device)
    if (capability := (own["major"], own["minor"])) < (8, 0):
        raise RuntimeError(f"the GPU must have compute capability 8.0 or more, got {capability[0]}.{capability[1]}")
    return Facts(capability, own["sharedMemPerBlockOptin"])


def on_gpu(value: Any) -> bool:
    """Whether it is CuPy's array."""
    kind = type(value)
    return kind is not np.ndarray and issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ()))


def number(like: Any) -> int | None:
    """Of its GPU."""
    return like.data.device_id if on_gpu(like) else None


def described(like: Like) -> str:
    return "the CPU" if (own := number(like)) is None else f"GPU {own}"


def dtype_of(like: Like) -> DType:
    return like if isinstance(like, np.dtype) else like.dtype


def namespace(like: Like) -> Any:
    """NumPy or CuPy."""
    return cupy() if on_gpu(like) else np


# Other libraries' arrays.


def is_on_a_gpu(value: Any) -> bool:
    """For an array of any library."""
    if hasattr(value, "__dlpack_device__"):
        with contextlib.suppress(BufferError, RuntimeError, ValueError):
            return value.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(value, "__cuda_array_interface__")


def adopted(name: str, value: Any) -> Array:
    """Such an array as CuPy's, on the same memory."""
    if not on_gpu(array := value):
        take = cupy().from_dlpack if hasattr(value, "__dlpack__") else cupy().asarray
        try:
            array = take(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name} must be readable on the GPU without a copy, but: {error}") from error
    if array.data.ptr % array.itemsize or math.gcd(*array.strides) % array.itemsize:
        raise ValueError(f"{name} must be aligned to its dtype on the GPU, got an unaligned array")
    return array


def is_writeable(array: Array, given: Any = None) -> bool:
    """CuPy has no such flag, but the array that it was `given` may."""
    if not on_gpu(array):
        return array.flags.writeable
    return (
        given is None or given is array or not getattr(given, "__cuda_array_interface__", {"data": (0, 0)})["data"][1]
    )


@contextlib.contextmanager
def _entered(value: Any) -> Iterator[None]:
    runtime, torch = cupy().cuda, sys.modules.get("torch")
    device: Any = value.__dlpack_device__()[1] if hasattr(value, "__dlpack_device__") else number(adopted("x", value))
    with runtime.Device(operator.index(device)), contextlib.ExitStack() as stack:
        if torch is not None and isinstance(value, torch.Tensor):
            handle = torch.cuda.current_stream(device).cuda_stream
            if handle != (outer := runtime.get_current_stream()).ptr:
                inner = runtime.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
                # Operands and results may be CuPy's arrays, whose other work is on its own stream.
                stack.enter_context(inner).wait_event(outer.record())
                stack.callback(lambda: outer.wait_event(inner.record()))
        yield


def entered(value: Any) -> contextlib.AbstractContextManager[None]:
    """Makes an array's GPU the current one; and for a tensor of PyTorch's, its current stream."""
    return _NOWHERE if type(value) is np.ndarray or not is_on_a_gpu(value) else _entered(value)


def placed(front: Callable[P, R]) -> Callable[P, R]:
    """Runs a front function within `entered`, for its first array on a GPU."""
    kinds = [parameter.annotation for parameter in inspect.signature(front).parameters.values()]
    lead = next(i for i, kind in enumerate(kinds) if Any in (kind, *getattr(kind, "__args__", ())[:1]))

    @functools.wraps(front)
    def call(*args: P.args, **options: P.kwargs) -> R:
        if len(args) > lead and type(args[lead]) is np.ndarray:
            return front(*args, **options)
        with entered(next(filter(is_on_a_gpu, (*args, *options.values())), None)):
            return front(*args, **options)

    return call


# Memory.


def empty(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None, like: Array) -> Array:
    """On the GPU of `like`. The strides are those of a dense array."""
    with like.device:  # type: ignore[attr-defined]
        array = cupy().empty(shape, dtype)
    return array if strides is None else strided(array, shape, strides)


def strided(array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return cupy().ndarray(shape, array.dtype, array.data, strides)


def nothing(dtype: DType, device: str) -> Like:
    """What stands for this dtype on the "cpu", or on the current GPU."""
    return dtype if device == "cpu" else cupy().empty(0, dtype)


def like(array: Array) -> Like:
    """The same for an array's dtype and device. It does not keep the array's memory."""
    return empty((0,), array.dtype, None, array) if on_gpu(array) else array.dtype


def to_host(array: Any) -> Any:
    """It waits for the GPU. Anything but CuPy's array is returned as it is."""
    return array.get() if on_gpu(array) else array


def moved(array: Array, like: Like) -> Array:
    """The array if it is on the device of `like`, or else a copy there."""
    if type(array) is type(like) is np.ndarray or number(array) == number(like):
        return array
    if not on_gpu(like):
        return to_host(array)
    with like.device:  # type: ignore[union-attr]
        return cupy().asarray(array)


def converted(array: Any, like: Like) -> Array:
    """The same with its dtype too."""
    dtype = dtype_of(like)
    return moved(array.astype(dtype, copy=False) if on_gpu(array) else np.asarray(array, dtype), like)


def outline(array: Array) -> Array:
    """A NumPy array with the same addresses, to see what overlaps. It must not be read."""
    if not on_gpu(array):
        return array
    interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address(array) or 8, True)}))


def address(array: Any) -> int:
    return data_address(array) if type(array) is np.ndarray else array.data.ptr
