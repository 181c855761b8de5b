"""Operations as calls of XLA's foreign function interface.

There is one handler. Each call has an attribute, its description, with the operation's name, its options and the shapes
of its buffers. That is the key of a plan, which the handler runs on the addresses of XLA's buffers.
"""

import atexit
import contextlib
import ctypes
import functools
import json
import re
import warnings
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.strides import dense_strides
from hotloop.kernels.ops.dispatch import new_planner, plan_for
from hotloop.kernels.ops.records import Named, Record

from ..buffers import Address, spread, view_at, write_gradients, write_results

KNOWN_VERSIONS = ((0, 3),)  # whose structs are those below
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


_records: dict[str, Record] = {}  # those that `call` has been given, by name


def _add_steps(description: bytes, planner: Planner) -> None:
    """Plan the call that `call` has described. The slots are its operands and then its results, all row-major."""

    def view(layout: Any) -> Any:
        if layout is None:
            return None
        shape, dtype = tuple(layout[0]), np.dtype(layout[1])
        return view_at(planner.given(), shape, dense_strides(shape, None, dtype.itemsize), dtype)

    name, names, options, *layouts = json.loads(description)
    given, arrays, outs = ([*map(view, group)] for group in layouts)
    arguments = dict(zip(names, arrays, strict=True)) | options
    if given:
        write_gradients(_records[name], outs, given, arguments)
    else:
        write_results(_records[name], outs, arguments)


def _run(description: bytes, slots: list[Any]) -> None:
    plan_for(description, None, functools.partial(_add_steps, description)).run(slots)


@ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
def _handler(pointer: Any) -> int | None:
    frame = pointer.contents
    if frame.link and (extension := _Extension.from_address(frame.link)).kind == _METADATA:
        metadata = extension.metadata.contents
        (metadata.version.major, metadata.version.minor), metadata.traits = version(), 0  # type: ignore[misc]
        return None
    try:
        buffers = frame.args.entries[: frame.args.size] + frame.results.entries[: frame.results.size]
        addresses = [Address.from_address(buffer.contents.data) for buffer in buffers]
        _run(ctypes.string_at(*frame.attributes.entries[0][:2]), addresses)
    except BaseException as error:  # which must not reach ctypes: XLA would go on with results that nothing has written
        failure = _Error(ctypes.sizeof(_Error), None, f"hotloop: {error!r}".encode(), _INVALID_ARGUMENT)
        return frame.api.contents.create_error(failure)
    return None


def version() -> tuple[int, int] | None:
    """The version of this jaxlib's interface, from its header."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
        major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
        return major, minor
    return None


def _wait() -> None:
    """Wait for all queued calls, since one that started after Python had ended would crash."""
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


@functools.cache
def _is_registered() -> bool:
    if (found := version()) not in KNOWN_VERSIONS:
        warnings.warn(
            f"hotloop knows the versions {KNOWN_VERSIONS} of XLA's FFI, but this jaxlib has {found}: "
            "it uses jax.pure_callback, which copies the results",
            stacklevel=2,
        )
        return False
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform="cpu")
    atexit.register(_wait)
    return True


def _number(option: Any) -> Any:
    """An option that JSON cannot hold, such as NumPy's integer, as Python's number."""
    if not isinstance(option, np.generic):
        raise TypeError(f"an option must be one of Python's values, got {type(option).__name__}")
    return option.item()


def call(record: Record, outs: Sequence[Any], given: Sequence[Any], arrays: Named, options: Named) -> list[Any]:
    """`buffers.write_results` as an operation of JAX; or, if anything is `given`, `buffers.write_gradients`.

    Each of `outs` has the shape and the dtype of a result, or is None. The options are kept in XLA's program.
    """
    _records[name := f"{record.forward.__module__}.{record.forward.__qualname__}"] = record
    groups = given, arrays.values(), outs
    layouts = [[None if array is None else (array.shape, array.dtype.str) for array in group] for group in groups]
    text = json.dumps([name, [*arrays], options, *layouts], default=_number)
    description = text.encode()
    # Mistakes are refused now. The steps go to a planner that is dropped, so that tracing compiles no kernel.
    plan_for(("checked", description), None, lambda _: _add_steps(description, new_planner(None)))
    shapes = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outs if out is not None]
    operands = [array for array in (*given, *arrays.values()) if array is not None]

    def callback(*values: Any) -> list[Array]:
        results = [np.empty(result.shape, result.dtype) for result in shapes]
        _run(description, [np.asarray(value, order="C") for value in values] + results)
        return results

    if _is_registered():
        made = jax.ffi.ffi_call(_TARGET, shapes, vmap_method="sequential")(*operands, call=text)
    else:
        made = jax.pure_callback(callback, shapes, *operands, vmap_method="sequential")
    return spread(made, [out is not None for out in outs])
