"""CuPy's own arrays, over memory that is full of NaN and ends at a guard page.

Views, strides and flags are CuPy's code. Of what would need its kernels there are only copies, fills, and logic on
integers and booleans. Arithmetic on reals is refused, as are NumPy's access and operands on the host.
"""

import functools
import weakref
from types import SimpleNamespace

import cupy
import numpy as np
from support import guarded_bytes

from .driver import Device, gpu, refuse_during_capture, replace

_LOGIC = "and", "or", "invert", "eq", "ne", "lt", "le", "gt", "ge"
_ARITHMETIC = "add", "sub", "mul", "truediv", "pow", "matmul"
_view_of = cupy.ndarray.__getitem__


def _pointer(address, size, owner, device):
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, device), 0)


def _pooled(size):
    """As in CuPy's pool, memory is handed out again for the same size and stream."""
    free = gpu.pool.setdefault((gpu.device, gpu.stream, size), [])
    (memory := free.pop() if free else guarded_bytes(size)).fill(0xFF)
    weakref.finalize(lent := memory[:], free.append, memory)
    return lent


def _allocate(size):
    memory = (guarded_bytes if gpu.pool is None else _pooled)(-(-size // 16) * 16)
    if size and gpu.allocations is not None:
        gpu.allocations.append(weakref.ref(memory))
    return _pointer(memory.ctypes.data, size, memory, gpu.device)


def _opened(value):
    """NumPy's view of an array, or of those in an index."""
    if isinstance(value, tuple):
        return tuple(map(_opened, value))
    if not isinstance(value, cupy.ndarray):
        return value
    layout = {"shape": value.shape, "strides": value.strides, "typestr": value.dtype.str, "version": 3}
    offered = SimpleNamespace(__array_interface__=layout | {"data": (value.data.ptr or 16, False)}, of=value)
    return np.asarray(offered).view(value.dtype)  # the interface has no name for bfloat16


def _stored(values):
    """A copy in the same memory order."""
    values = np.array(values, order="K")
    array = cupy.ndarray(values.shape, values.dtype, _allocate(values.nbytes), values.strides if values.size else None)
    _opened(array)[...] = values
    return array


def _on_its_device(method):
    @functools.wraps(method)
    def call(self, *args, **options):
        with self.device:
            return method(self, *args, **options)

    return call


def _asarray(value, dtype=None):
    if isinstance(value, cupy.ndarray):
        assert dtype is None
        return value if value.data.device_id == gpu.device else _stored(_opened(value))
    if (given := getattr(value, "__cuda_array_interface__", None)) is None:
        refuse_during_capture("an upload")
        return _stored(np.array(np.asarray(value, dtype), order="A"))  # CuPy uploads in C's order, or in Fortran's
    return cupy.ndarray(
        given["shape"], given["typestr"], _pointer(given["data"][0], 0, value, gpu.device), given["strides"]
    )


def _get(self, order="C"):
    refuse_during_capture("a download")
    gpu.note("download")
    return np.array(_opened(self), order=order)


def _astype(self, dtype, order="K", copy=True):
    assert self.data.device_id == gpu.device, "CuPy would put the result on the current GPU"
    result = (values := _opened(self)).astype(dtype, order, copy=copy)
    return self if result is values else _stored(result)


def _is_basic(index):
    return not any(
        isinstance(i, list | np.ndarray | cupy.ndarray) for i in (index if type(index) is tuple else [index])
    )


@_on_its_device
def _getitem(self, index):
    return _view_of(self, index) if _is_basic(index) else _stored(_opened(self)[_opened(index)])


def _setitem(self, index, value):
    if isinstance(value, np.ndarray | list) and np.ndim(value):
        raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
    _opened(self)[_opened(index)] = _opened(value)


def _fill(self, value):
    assert self.data.device_id == gpu.device, "CuPy would fill the array on another GPU's stream"
    _setitem(self, ..., value)


@_on_its_device
def _reshape(self, *shape, copy=None, reshape=cupy.ndarray.reshape):
    try:
        return reshape(self, *shape, copy=False)
    except ValueError:
        if copy is False:
            raise
        return reshape(self.copy(), *shape, copy=False)


def _refuse(*_, **__):
    raise TypeError("arithmetic on a GPU's reals is for hotloop's kernels")


def _logic(name, reals=False):
    @_on_its_device
    def method(self, *args, **options):
        if any(isinstance(arg, np.ndarray) for arg in args):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if self.dtype.kind in "fV" and not reals:
            _refuse()
        return _stored(getattr(_opened(self), name)(*_opened(args), **options))

    return method


def install():
    cupy.cuda.set_allocator(_allocate)
    replace(
        cupy,
        asarray=_asarray,
        from_dlpack=lambda value: _asarray(SimpleNamespace(__cuda_array_interface__=value.exported())),
    )
    replace(
        cupy.ndarray,
        device=property(lambda self: Device(self.data.device_id)),
        get=_get,
        item=lambda self: _get(self).item(),
        __int__=lambda self: int(_get(self)),
        __float__=lambda self: float(_get(self)),
        __bool__=lambda self: bool(_get(self)),
        __reduce__=lambda self: (_asarray, (_get(self),)),
        __deepcopy__=lambda self, _: self.copy(),
        __dlpack_device__=lambda self: (2, self.data.device_id),
        __getitem__=_getitem,
        __setitem__=_setitem,
        __array_ufunc__=_refuse,
        fill=_fill,
        astype=_astype,
        copy=_on_its_device(lambda self, order="C": _astype(self, self.dtype, order)),
        reshape=_reshape,
        ravel=lambda self: self.astype(self.dtype, "C", copy=False).reshape(-1),
        flatten=lambda self: self.copy().reshape(-1),
        any=_logic("any", reals=True),
        **{name: _logic(name) for name in ("min", "max", "sum", "cumsum")},
        **{f"__{name}__": _logic(f"__{name}__") for name in _LOGIC},
        **{f"__{side}{name}__": _refuse for name in _ARITHMETIC for side in ("", "r")},
    )
