"""`print` in a kernel, which hands each value to Python by its address."""

import builtins
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit.memory import I8, I64, primitive
from hotloop.kernels.cpu.primitives.arguments import Definition, refusal, starred
from hotloop.kernels.cpu.simd.tile import TileType
from hotloop.kernels.cpu.simd.vector import MaskType, VectorType

from . import watch

_Formatter = Callable[[int], str]  # gives the text of the value at an address
_calls: list[list[_Formatter]] = []  # for each `print` that has been compiled


def _numbers(dtype: str, shape: tuple[int, ...], address: int) -> str:
    memory = ctypes.string_at(address, np.empty(shape, dtype).nbytes)
    return str(np.frombuffer(memory, dtype).reshape(shape)[()])


def _string(address: int) -> str:
    data, length, width = (ctypes.c_int64 * 3).from_address(address)
    return "".join(map(chr, np.frombuffer(ctypes.string_at(data, length * width), f"u{width}").tolist()))


def _formatter(kind: types.Type) -> _Formatter:
    if kind == types.unicode_type:
        return _string
    if isinstance(kind, types.Number | types.Boolean):
        return functools.partial(_numbers, str(kind), ())
    if isinstance(kind, MaskType):
        return functools.partial(_numbers, "bool", (kind.llvm.count,))
    if isinstance(kind, VectorType):
        return functools.partial(_numbers, str(kind.dtype), (kind.lanes,))
    if isinstance(kind, TileType):
        return functools.partial(_numbers, str(kind.dtype), (kind.rows, kind.vectors * kind.vector.lanes))
    raise refusal("each value", "a string, a number, a boolean, a vector, a mask or a tile", kind)


def _print_in_python(call: int, addresses: Any) -> None:
    try:
        builtins.print(*(formatter(addresses[i]) for i, formatter in enumerate(_calls[call])))
    except BaseException as error:  # such as an interrupt, which ctypes would swallow
        watch.stop(error)


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))(_print_in_python)


def _emit_address(context: Any, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> ir.Value:
    """Put a value on the stack, as its formatter reads it."""
    if kind == types.unicode_type:
        text = cgutils.create_struct_proxy(kind)(context, builder, value)
        value = cgutils.pack_array(
            builder, [builder.ptrtoint(text.data, I64), text.length, builder.zext(text.kind, I64)]
        )
    elif isinstance(kind, MaskType):
        value = builder.zext(value, ir.VectorType(I8, kind.llvm.count))
    elif isinstance(kind, types.Boolean):
        value = builder.zext(value, I8)
    return builder.ptrtoint(cgutils.alloca_once_value(builder, value), I64)


@primitive
def print(_: Any, *values: Any) -> Definition:
    """What a kernel calls in place of Python's `print`."""
    kinds = [*map(types.unliteral, values)]
    formatters = [*map(_formatter, kinds)]

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        addresses = [_emit_address(context, builder, *pair) for pair in zip(kinds, args, strict=True)]
        table = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, addresses, I64))
        callback = I64(ctypes.cast(_CALLBACK, ctypes.c_void_p).value)
        signature = ir.FunctionType(ir.VoidType(), [I64, table.type])
        builder.call(builder.inttoptr(callback, signature.as_pointer()), [I64(len(_calls)), table])
        _calls.append(formatters)
        return context.get_dummy_value()

    return starred((types.none(*kinds), emit))
