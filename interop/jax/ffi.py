"""Kernels as calls of XLA's foreign function interface.

There is one handler, and an attribute of the call names the function that it runs and has its options. That function
gets XLA's own buffers as NumPy arrays. It holds the GIL for its checks, and the kernels release it.
"""

import atexit
import contextlib
import ctypes
import functools
import json
import re
import warnings
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from hotloop.kernels.core.checks import Array

from ..needs import spread

KNOWN_VERSIONS = ((0, 3),)  # whose structs are those below
_TARGET, _METADATA, _INVALID_ARGUMENT = "hotloop", 1, 3
_TYPES = {1: "|b1", 11: "<f4", 12: "<f8"}
Run = Callable[..., None]  # (results, *arrays, *options)


def _struct(**fields: Any) -> Any:
    """Each starts with its size and a link."""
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


_functions: dict[str, Run] = {}  # those that `call` has been given, by name


@functools.lru_cache(maxsize=1024)
def _writer(description: bytes) -> Callable[[list[Array], Sequence[Array]], None]:
    """The function from results and operands that `call` has described."""
    name, present, wanted, options = json.loads(description)
    return lambda out, given: _functions[name](spread(out, wanted), *spread(given, present), *options)


def _arrays(buffers: Any) -> list[Array]:
    found = []
    for entry in buffers.entries[: buffers.size]:
        own = entry.contents
        layout = {"shape": tuple(own.dims[: own.rank]), "typestr": _TYPES[own.dtype], "data": (own.data or 64, False)}
        found.append(np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3})))
    return found


@ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
def _handler(pointer: Any) -> int | None:
    frame = pointer.contents
    if frame.link and (extension := _Extension.from_address(frame.link)).kind == _METADATA:
        own = extension.metadata.contents
        (own.version.major, own.version.minor), own.traits = version(), 0  # type: ignore[misc]
        return None
    try:
        _writer(ctypes.string_at(*frame.attributes.entries[0][:2]))(_arrays(frame.results), _arrays(frame.args))
    except BaseException as error:  # which must not reach ctypes: XLA would go on with results that nothing has written
        failure = _Error(ctypes.sizeof(_Error), None, f"hotloop: {error!r}".encode(), _INVALID_ARGUMENT)
        return frame.api.contents.create_error(failure)
    return None


def version() -> tuple[int, int] | None:
    """Of this jaxlib's interface, from its header."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
        major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
        return major, minor
    return None


def _wait() -> None:
    """A call that started after Python had ended would crash."""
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


def call(run: Run, results: Sequence[Any], arrays: Sequence[Any], *options: Any) -> list[Any]:
    """`run(results, *arrays, *options)`, as an operation of JAX.

    A result is given as a shape and dtype. It may be None, and so may an array.
    The options are data that JSON can hold. They are kept in XLA's program, so nothing here grows with their number.
    """
    present, wanted = ([own is not None for own in given] for given in (arrays, results))
    _functions[name := f"{run.__module__}.{run.__qualname__}"] = run
    description = json.dumps([name, present, wanted, options])

    def made(*given: Any) -> list[Array]:
        _writer(description.encode())(
            out := [np.empty(own.shape, own.dtype) for own in shapes], [*map(np.asarray, given)]
        )
        return out

    shapes = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in results if own is not None]
    operands = [own for own in arrays if own is not None]
    if not _is_registered():
        return spread(jax.pure_callback(made, shapes, *operands, vmap_method="sequential"), wanted)
    return spread(jax.ffi.ffi_call(_TARGET, shapes, vmap_method="sequential")(*operands, call=description), wanted)
