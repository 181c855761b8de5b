"""Operations as calls of XLA's foreign function interface.

There is one handler. Each call has a description, with a function's name, its options and the shapes of its buffers,
and a hash of that as its key. The handler's compiled half (`kernels/cpu/runtime/xla.py`) runs the plans that it has
been given. For any other call it turns to the half that is here, which makes the plan.
"""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hotloop.kernels.core import dtypes
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Plan, Planner
from hotloop.kernels.core.strides import dense_strides
from hotloop.kernels.cpu.runtime import xla
from hotloop.kernels.ops.dispatch import new_planner, plan_for
from hotloop.kernels.ops.records import Named

from ..buffers import Address, view_at

# The structs below are those of this version. By the interface's rules, a later minor version may only rename fields
# or add some at a struct's end; any other change makes a new major version.
VERSION = 0, 3
_TARGET, _METADATA, _INVALID_ARGUMENT = "hotloop", 1, 3


def _struct(**fields: Any) -> Any:
    """A struct of XLA's C interface. Each starts with its size and a link to extensions."""
    return type("Struct", (ctypes.Structure,), {"_fields_": [("bytes", c_size_t), ("link", c_void_p), *fields.items()]})


_Version = _struct(major=c_int, minor=c_int)
_Buffer = _struct(dtype=c_int, data=c_size_t, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _struct(size=c_int64, types=c_void_p, entries=POINTER(POINTER(_Buffer)))
_Texts = _struct(size=c_int64, types=c_void_p, names=c_void_p, entries=POINTER(POINTER(c_size_t)))  # (address, length)
_Error = _struct(message=c_char_p, code=c_int)
_Api = _struct(version=_Version, internal=c_void_p, create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error)))
_Frame = _struct(api=POINTER(_Api), context=c_void_p, stage=c_int, args=_Buffers, results=_Buffers, attributes=_Texts)


class _Metadata(ctypes.Structure):
    _fields_ = ("bytes", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32)


class _Extension(ctypes.Structure):
    _fields_ = ("bytes", c_size_t), ("kind", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata))


_planners: dict[str, Callable[..., None]] = {}  # the functions that `call` has been given, by name


def _add_steps(description: bytes, planner: Planner) -> None:
    """Plan the call that `call` has described. The slots are its operands and then its results, all row-major."""

    def view(shape: list[int], dtype: str) -> Any:
        sizes, kind = tuple(shape), dtypes.canonical(np.dtype(dtype))
        return view_at(planner.given(), sizes, dense_strides(sizes, None, kind.itemsize), kind)

    name, options, operands, results = json.loads(description)
    _planners[name]([view(*layout) for layout in operands], [view(*layout) for layout in results], **options)


def _plan(description: bytes) -> Plan:
    return plan_for(description, None, functools.partial(_add_steps, description))


@functools.lru_cache(maxsize=1024)
def _key(description: bytes) -> int:
    return int.from_bytes(hashlib.sha256(description).digest()[:8]) >> 1


def _answer(frame: Any, may_publish: bool) -> int | None:
    """Answer XLA's question for our version; or hand the call's plan to the compiled half; or run it."""
    if frame.link and (extension := _Extension.from_address(frame.link)).kind == _METADATA:
        # XLA drops old minor versions after a year. Its own is the one that a handler would get by being recompiled.
        metadata = extension.metadata.contents
        (metadata.version.major, metadata.version.minor), metadata.traits = version(), 0  # type: ignore[misc]
        return None
    try:
        buffers = frame.args.entries[: frame.args.size] + frame.results.entries[: frame.results.size]
        description = ctypes.string_at(*frame.attributes.entries[0][:2])
        get_plan = functools.partial(_plan, description)
        if may_publish and _compiled_half().publish(_key(description), get_plan, len(buffers)):
            return xla.PUBLISHED
        get_plan().run([Address.from_address(buffer.contents.data) for buffer in buffers])
    except BaseException as error:  # which must not reach ctypes: XLA would go on with results that nothing has written
        failure = _Error(ctypes.sizeof(_Error), None, f"hotloop: {error!r}".encode(), _INVALID_ARGUMENT)
        return frame.api.contents.create_error(failure)
    return None


@ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame), c_int64)
def _python_half(frame: Any, may_publish: int) -> int | None:
    return _answer(frame.contents, bool(may_publish))


@ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
def _python_alone(frame: Any) -> int | None:
    return _answer(frame.contents, False)


@functools.cache
def _compiled_half() -> xla.Handler:
    handler = xla.Handler(_python_half)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # XLA keeps its address until the process ends
    return handler


def version() -> tuple[int, int] | None:
    """The version of this jaxlib's interface, from its header."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
        major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
        return major, minor
    return None


def _wait_for_queued_calls(process: int) -> None:
    """At exit, JAX waits for XLA without releasing the GIL, so a queued call that turned to Python would never end.

    A device runs its programs in order. Waiting for a new one thus also covers those whose results have been dropped.
    """
    if os.getpid() != process:  # a forked child has none of XLA's threads
        return
    with contextlib.suppress(RuntimeError), jax.set_mesh(None), jax.disable_jit(False):
        for device in jax.local_devices(backend="cpu"):
            jax.jit(lambda: 0, out_shardings=jax.sharding.SingleDeviceSharding(device))().block_until_ready()


_registering = threading.Lock()


def is_available() -> bool:
    """Whether this jaxlib can call the handler, which is registered the first time that this is asked."""
    with _registering:
        return _register()


@functools.cache
def _register() -> bool:
    if (found := version()) is None or found[0] != VERSION[0] or found < VERSION:
        warnings.warn(
            f"hotloop needs version {VERSION} of XLA's FFI or a later minor one, but this jaxlib has {found}: "
            "its functions use jax.pure_callback, which copies the results, and accelerate moves nothing",
            stacklevel=2,
        )
        return False
    handler = c_void_p(_compiled_half().address) if xla.IS_SUPPORTED else _python_alone
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    atexit.register(_wait_for_queued_calls, os.getpid())
    return True


def _number(option: Any) -> Any:
    """An option that JSON cannot hold, such as NumPy's integer, as Python's number."""
    if not isinstance(option, np.generic):
        raise TypeError(f"an option must be one of Python's values, got {type(option).__name__}")
    return option.item()


def as_json(options: Any) -> str:
    return json.dumps(options, default=_number)


def described(add_steps: Callable[..., None], operands: Sequence[Any], results: Sequence[Any], options: Named) -> bytes:
    """The description of a `call`. Mistakes are refused now, by a planner that is dropped and so compiles no kernel."""
    _planners[name := f"{add_steps.__module__}.{add_steps.__qualname__}"] = add_steps
    layouts = [[(array.shape, array.dtype.name) for array in group] for group in (operands, results)]
    description = as_json([name, options, *layouts]).encode()
    plan_for(("checked", description), None, lambda _: _add_steps(description, new_planner(None)))
    return description


def call(add_steps: Callable[..., None], operands: Sequence[Any], results: Sequence[Any], options: Named) -> list[Any]:
    """An operation of JAX that runs the steps of `add_steps(operands, results, **options)`, which is given views.

    Each of `results` has a shape and a dtype. The options are kept in XLA's program, as JSON.
    """
    description = described(add_steps, operands, results, options)
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]

    def callback(*values: Any) -> list[Array]:
        made = [np.empty(result.shape, result.dtype) for result in shapes]
        _plan(description).run([np.asarray(value, order="C") for value in values] + made)
        return made

    if is_available():
        return jax.ffi.ffi_call(_TARGET, shapes)(*operands, call=description.decode(), key=np.int64(_key(description)))
    return jax.pure_callback(callback, shapes, *operands)
