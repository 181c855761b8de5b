"""Compiled code as a Python builtin function, which costs a tenth of what a call through ctypes does.

This is the only compiled code that knows of Python. It turns each argument into one 64-bit word, releases the GIL, and
calls `void function(int64 *words, int64 count)`.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine
from hotloop.kernels.cpu.jit.memory import (
    DATA_FIELD,
    Ints,
    as_doubles,
    call,
    call_for_float,
    call_for_int,
    data_address,
    local_ints,
    pointer_at,
)

MOST_ARGUMENTS = 48

# A builtin's `self` is an array of these words, and then of the kind of each argument.
_API = (
    "PyLong_AsLongLong", "PyFloat_AsDouble", "PyErr_Occurred", "PyErr_BadArgument", "PyEval_SaveThread",
    "PyEval_RestoreThread", "Py_IncRef",
)  # fmt: skip
_AS_INT, _AS_FLOAT, _FAILED, _REFUSE, _RELEASE, _ACQUIRE, _KEEP, _NONE, _FUNCTION, _COUNT, _KINDS = range(11)
_INT, _FLOAT, _MEMORY = range(3)
_DATA = DATA_FIELD // 8
_METH_FASTCALL = 0x80


def _enter(self: Ints, args: Ints, count: int) -> int:
    """Returns the address of None, or 0 with an exception set."""
    setup, words = pointer_at(self[_DATA], self), local_ints(MOST_ARGUMENTS)
    if count != setup[_COUNT]:
        call(setup[_REFUSE])
        return 0
    for i in range(count):
        if setup[_KINDS + i] == _MEMORY:
            words[i] = 0 if args[i] == setup[_NONE] else pointer_at(args[i], args)[_DATA]
            continue
        if setup[_KINDS + i] == _INT:
            words[i] = call_for_int(setup[_AS_INT], args[i])
        else:
            as_doubles(words)[i] = call_for_float(setup[_AS_FLOAT], args[i])
        if call_for_int(setup[_FAILED]):
            return 0
    thread = call_for_int(setup[_RELEASE])
    call(setup[_FUNCTION], words, count)
    call(setup[_ACQUIRE], thread)
    call(setup[_KEEP], setup[_NONE])
    return setup[_NONE]


_ENTER = Routine(_enter)


@functools.cache
def _factory() -> Callable[[Any], Callable[..., None]]:
    """Makes a builtin from its `self`."""
    probe = ctypes.c_int64()
    if data_address(probe) != ctypes.addressof(probe):  # type: ignore[arg-type]
        raise RuntimeError("hotloop needs CPython's layout of ctypes objects, which this interpreter does not have")
    name = ctypes.create_string_buffer(b"kernel")
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(name), _ENTER.address(ANY_DTYPE), _METH_FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition)))  # a PyMethodDef must outlive its functions
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda self: kind(("PyCFunction_NewEx", ctypes.pythonapi))(definition, self, None)


def builtin(function: int, parameters: Sequence[Any]) -> Callable[..., None]:
    """A Python function that calls the code at the address `function`.

    A parameter is `int`, `float`, or anything else for memory: a NumPy array, a ctypes object or None, unchecked.
    """
    if len(parameters) > MOST_ARGUMENTS:
        raise TypeError(f"a compiled function can have {MOST_ARGUMENTS} parameters, got {len(parameters)}")
    api = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _API]
    kinds = [{int: _INT, float: _FLOAT}.get(parameter, _MEMORY) for parameter in parameters]
    return _factory()(np.array([*api, id(None), function, len(kinds), *kinds], np.int64))


def word(parameter: Any, argument: Any) -> int:
    """What a builtin makes of an argument."""
    if parameter is float:
        return struct.unpack("q", struct.pack("d", argument))[0]
    return int(argument) if parameter is int else 0 if argument is None else data_address(argument)
