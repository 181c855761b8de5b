"""The GPU and the stream on which a call runs, and its order with other libraries' work on the call's arrays."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np

from . import cuda_tensors, devices
from .cuda_tensors import is_tensor
from .devices import Array

_LEGACY = 1  # what the array interface calls the default stream, which is 0 to CuPy and PyTorch
_CONTAINERS = tuple, list, dict, GeneratorType
_NOWHERE = contextlib.nullcontext()

# For CuPy's and PyTorch's classes, once `taken` has met them: a function that gives the same array in less time, in the
# usual case of one that is aligned and on the current GPU and stream. It gives None for any other.
shortcuts: dict[type, Callable[[Any], Any]] = {}


def is_on_a_gpu(value: Any) -> bool:
    """`devices.is_on_a_gpu`, without PyTorch's `__dlpack_device__`, which is written in Python."""
    return value.is_cuda if is_tensor(value) else devices.is_on_a_gpu(value)


def _named_stream(interface: dict[str, Any]) -> int | None:
    return 0 if (handle := interface.get("stream")) == _LEGACY else handle


def _foreign_leaves(value: Any, own: type) -> list[Any]:
    """What nested tuples, lists, dicts and generators hold, apart from None and from arrays of the class `own`."""
    found = []
    for part in value.values() if isinstance(value, dict) else value:
        if type(part) is not own and part is not None:
            found += _foreign_leaves(part, own) if isinstance(part, _CONTAINERS) else [part]
    return found


def _external(handle: int) -> Any:
    return devices.cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def is_captured(stream: Any) -> bool:
    """Whether the user is capturing a stream as a CUDA graph. The default stream cannot be, and to ask it may fail."""
    return stream.ptr != 0 and stream.is_capturing()


def refuse_capture(what: str, device: int = -1) -> None:
    """Refuse to let the current stream's capture take in a call that depends on `what`, which a graph cannot hold."""
    if is_captured(devices.cupy().cuda.get_current_stream(device)):
        raise RuntimeError(f"this call cannot be captured in a CUDA graph, whose launches would all repeat {what}")


@contextlib.contextmanager
def _ordered(device: int, chosen: int, handles: set[int]) -> Iterator[None]:
    """Make a GPU and a stream current. That stream first waits for the others, and in the end they wait for it.

    If some of the streams are being captured, the rest are left out: a graph cannot wait for work outside it.
    """
    cuda = devices.cupy().cuda
    with cuda.Device(device):
        current = cuda.get_current_stream()
        streams = [current if h == current.ptr else _external(h) for h in (chosen, *handles - {chosen})]
        inner, *others = [*filter(is_captured, streams)] or streams
        for stream in others:
            inner.wait_event(stream.record())
        inner.use()  # a `with` would end on the stream of the `with` around it, and so undo the user's own `use`
        try:
            yield
        finally:
            current.use()
            for stream in others:
                stream.wait_event(inner.record())


def _device_of(value: Any) -> int:
    if devices.on_gpu(value):
        return value.data.device_id
    if is_tensor(value):
        return value.get_device()
    if hasattr(value, "__dlpack_device__"):
        return operator.index(value.__dlpack_device__()[1])
    return devices.adopted("x", value).data.device_id  # type: ignore[attr-defined]


def entered(value: Any, others: Any = ()) -> contextlib.AbstractContextManager[None]:
    """A context for a call on an array and on the nested `others`. It makes that array's GPU current.

    If any of them is PyTorch's tensor, it makes PyTorch's stream current too. That stream, or else CuPy's, first waits
    for those of all the arrays, and in the end they wait for it.
    """
    if type(value) is np.ndarray or not is_on_a_gpu(value):
        return _NOWHERE
    cupy, device, pytorchs = devices.cupy(), _device_of(value), None
    handles = {current := cupy.cuda.get_current_stream(device).ptr}
    for array in _foreign_leaves((value, others), cupy.ndarray):
        if is_tensor(array):
            if pytorchs is None and array.is_cuda:
                handles.add(pytorchs := cuda_tensors.current_stream(device))
        elif (handle := _named_stream(getattr(array, "__cuda_array_interface__", {}))) is not None:
            handles.add(handle)
    if len(handles) == 1 and device == cupy.cuda.runtime.getDevice():
        return _NOWHERE
    return _ordered(device, current if pytorchs is None else pytorchs, handles)


def is_pytorchs_current(device: int) -> bool:
    """Whether the current stream of the current GPU, which has this number, is PyTorch's too."""
    return cuda_tensors.current_stream(device) == devices.cupy().cuda.get_current_stream().ptr


def _usual_array(current_device: Callable[[], int], array: Any) -> Any:
    memory = array.data
    is_usual = memory.device_id == current_device() and not math.gcd(memory.ptr, *array.strides) % array.itemsize
    return array if is_usual else None


def _usual_tensor(current_device: Callable[[], int], tensor: Any) -> Any:
    if not tensor.is_cuda or tensor.requires_grad or (device := tensor.get_device()) != current_device():
        return None
    return cuda_tensors.as_array(tensor) if is_pytorchs_current(device) else None


def taken(name: str, value: Any, is_entered: bool) -> tuple[Array, bool] | None:
    """Any library's GPU array as CuPy's, and whether it may be written to.

    Unless the call `is_entered`, this gives None for an array that needs `entered`: one whose GPU or whose stream is
    not the current one.
    """
    cuda, array, interface = devices.cupy().cuda, None, None
    shortcuts[devices.cupy().ndarray] = functools.partial(_usual_array, cuda.runtime.getDevice)
    if is_tensor(value):
        shortcuts[type(value)] = functools.partial(_usual_tensor, cuda.runtime.getDevice)
        stream: int | None = cuda_tensors.current_stream(value.get_device())
        array = None if value.requires_grad else cuda_tensors.as_array(value)  # DLPack refuses what this leaves
    else:
        interface = None if devices.on_gpu(value) else getattr(value, "__cuda_array_interface__", None)
        stream = _named_stream(interface or {})
    if not (is_entered or stream is None or stream == cuda.get_current_stream().ptr):
        return None
    adopted: Any = devices.adopted(name, value) if array is None else array
    if not (is_entered or adopted.data.device_id == cuda.runtime.getDevice()):
        return None
    return adopted, not (interface and interface["data"][1])
