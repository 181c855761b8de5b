"""A copy of a user's kernel, with all the helpers and values that it reads, and a fingerprint of that copy.

The copy is what gets compiled. Its functions have no globals but those that entered the fingerprint, and no compiler
has seen them before. So the code cannot depend on anything else, and an entry of the disk cache cannot be stale.
"""

import builtins
import dis
import hashlib
import math
import operator
import struct
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import builtin_registry

from hotloop.kernels.core import disk_cache
from hotloop.kernels.cpu.jit.compiler import INLINED
from hotloop.kernels.cpu.primitives import functions

from . import refusals
from .refusals import Place

_LIBRARIES = builtins, math, operator, np, numba
_MOST_FROZEN_BYTES = 10**6  # Numba puts the address of a larger array into the code
_ALLOCATING = "array", "arange", "empty", "empty_like", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"
_ALLOCATORS = {id(value) for value in (list, dict, set, *(getattr(np, name) for name in _ALLOCATING))}
_REFUSED = {"RAISE_VARARGS": refusals.RAISE, "MAKE_FUNCTION": refusals.NESTED, "IMPORT_NAME": refusals.IMPORT}
_REFUSED |= dict.fromkeys(["BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET"], refusals.ALLOCATION)
_REFUSED["BUILD_STRING"] = refusals.F_STRING
_ELEMENTARY = "cos", "erf", "exp", "expm1", "fma", "log", "log1p", "maximum", "minimum", "power", "sin", "sqrt", "tanh"
# The primitive that a kernel calls in place of a function of `math` or NumPy, by that function's identity.
_REPLACEMENTS = {
    id(getattr(library, name)): getattr(functions, name)
    for library in (math, np)
    for name in _ELEMENTARY
    if hasattr(library, name)
}
_MISSING = object()


class Reading(NamedTuple):
    """A function's use of a global or a closure cell: its name, and then the attributes that are taken in turn."""

    path: tuple[str, ...]
    is_cell: bool
    place: Place


def _steps(code: types.CodeType) -> Iterator[tuple[dis.Instruction, Place]]:
    """The instructions of the code, and of the functions that it defines."""
    for step in dis.get_instructions(code):
        if step.opname != "EXTENDED_ARG":
            yield step, Place(code.co_filename, (step.positions and step.positions.lineno) or code.co_firstlineno)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _steps(inner)


def _readings(code: types.CodeType) -> list[Reading]:
    found, is_open = list[Reading](), False
    for step, place in _steps(code):
        if is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] = found[-1]._replace(path=(*found[-1].path, step.argval))
            continue
        is_cell = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
        if is_open := is_cell or step.opname == "LOAD_GLOBAL":
            found.append(Reading((step.argval,), is_cell, place))
    return found


def _root(function: Any, name: str, is_cell: bool) -> Any:
    """The present value of a function's global or closure cell."""
    if not is_cell:
        return function.__globals__.get(name, getattr(builtins, name, _MISSING))
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _through_modules(function: Any, reading: Reading) -> tuple[str, Any]:
    """The first value along a reading's path that is no module, and its name."""
    value, taken = _root(function, reading.path[0], reading.is_cell), 1
    while isinstance(value, types.ModuleType) and taken < len(reading.path):
        value, taken = getattr(value, reading.path[taken], _MISSING), taken + 1
    return ".".join(reading.path[:taken]), value


def primitive_name(value: Any) -> str | None:
    """The name that one of our functions has in its module, or None if it is not ours or was made by a call."""
    names = vars(sys.modules[value.__module__]).items() if callable(value) and _is_ours(value) else ()
    return next((name for name, known in names if known is value), None)


def _is_ours(value: Any) -> bool:
    return disk_cache.covers(getattr(value, "__module__", None) or "")


def _launches(value: Any) -> bool:
    """Whether this is an operation or a user's kernel. Numba can call those, but not from within a work item."""
    home = getattr(value if isinstance(value, types.FunctionType) else type(value), "__module__", None) or ""
    return home == "hotloop.kernels" or home.startswith("hotloop.kernels.ops.")


def _library_name(value: Any) -> str | None:
    """The name of a function or a class of Python's, NumPy's or Numba's, or None for anything else."""
    name, home = getattr(value, "__name__", None), getattr(value, "__module__", None) or ""
    for library in _LIBRARIES:
        is_at_home = isinstance(value, np.ufunc) or home.lstrip("_").partition(".")[0] == library.__name__
        if is_at_home and isinstance(name, str) and vars(library).get(name) is value:
            return f"{library.__name__}.{name}"
    return None


def _overloaded_by_others() -> set[int]:
    """The identities of the functions that code other than Numba's and ours has told Numba how to compile."""
    found = set()
    for value, kind in builtin_registry.globals:
        for template in getattr(kind, "templates", ()):
            if overload := getattr(template, "_overload_func", None):
                # Numba writes some overloads of builtins, for `jitclass`, with `exec`.
                home = overload.__module__ or ("numba" if getattr(value, "__module__", None) == "builtins" else "")
                if home.partition(".")[0] not in ("numba", "hotloop"):
                    found.add(id(value))
    return found


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


class Snapshot:
    """The copy of a kernel's `function`. It refuses what the bytecode alone shows a kernel cannot do."""

    allows_print = False

    def __init__(self, function: Callable[..., None]) -> None:
        self.helpers: list[Callable[..., Any]] = []  # the copies of `@inline` functions, which Numba must be told of
        self.signatures: list[tuple[CPUDispatcher, list[Any]]] = []  # of the `@njit` functions that declare theirs
        self.named: list[tuple[str, Any, Place]] = []  # what the kernel and its `@inline` helpers read, and where
        self._hash, self._is_complete = hashlib.sha256(), True
        self._overloaded = _overloaded_by_others()
        self._copies: dict[int, tuple[int, Any]] = {}
        self._open: list[Any] = []  # the kernel, and the `@inline` helpers that are being copied
        self.function = self._blank(function)
        self._fill(function, self.function, is_inlined=True)
        # None if the kernel reads something that has no fingerprint.
        self.fingerprint = self._hash.hexdigest() if self._is_complete else None

    def _mark(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _blank(self, function: Any) -> Any:
        """A function with the same code and defaults, and as yet no globals."""
        cells = tuple(types.CellType() for _ in function.__code__.co_freevars)
        copy = types.FunctionType(function.__code__, {"__builtins__": builtins}, function.__name__, None, cells)
        self._value(function.__code__)
        copy.__defaults__ = self._value(function.__defaults__)
        copy.__kwdefaults__ = dict(self._value(tuple((function.__kwdefaults__ or {}).items()))) or None
        return copy

    def _check(self, function: Any, readings: Sequence[Reading], is_inlined: bool) -> None:
        for step, place in _steps(function.__code__):
            if (reason := _REFUSED.get(step.opname)) and (is_inlined or reason is refusals.RAISE):
                raise place.refusal(reason)
        for reading in readings:
            name, value = _through_modules(function, reading)
            if _launches(value):
                raise reading.place.refusal(refusals.operation(name))
            if not is_inlined:
                continue
            if value is _MISSING:
                raise reading.place.refusal(refusals.undefined(name))
            if (value is print and not self.allows_print) or id(value) in _ALLOCATORS:
                raise reading.place.refusal(refusals.PRINT if value is print else refusals.ALLOCATION)
            if isinstance(value, list | dict | set):
                raise reading.place.refusal(refusals.unusable(name, value))
            if any(value is caller for caller in self._open[1:]):
                raise reading.place.refusal(refusals.RECURSION)
            if id(value) not in _REPLACEMENTS:
                self.named.append((name, value, reading.place))

    def _fill(self, function: Any, copy: Any, is_inlined: bool) -> None:
        """Give a blank function copies of all that its original reads."""
        code, readings, depth = function.__code__, _readings(function.__code__), len(self._open)
        self._open += [function] * is_inlined
        self._check(function, readings, is_inlined)
        paths: dict[tuple[str, bool], list[tuple[str, ...]]] = {}
        for reading in readings:
            paths.setdefault((reading.path[0], reading.is_cell), []).append(reading.path[1:])
        for (name, is_cell), attributes in paths.items():
            if (value := self._attributes(_root(function, name, is_cell), attributes)) is _MISSING:
                continue
            if is_cell:
                copy.__closure__[code.co_freevars.index(name)].cell_contents = value
            else:
                copy.__globals__[name] = value
        del self._open[depth:]

    def _attributes(self, value: Any, paths: Sequence[tuple[str, ...]]) -> Any:
        """The copy of a value from which these paths of attributes are read. That of a module has no others."""
        if not (isinstance(value, types.ModuleType) and all(paths)):
            return self._value(value)
        module = types.ModuleType(value.__name__)
        for name in dict.fromkeys(path[0] for path in paths):
            self._mark("attribute", name)
            part = self._attributes(getattr(value, name, _MISSING), [path[1:] for path in paths if path[0] == name])
            if part is not _MISSING:
                setattr(module, name, part)
        return module

    def _value(self, value: Any) -> Any:
        """Add a value to the fingerprint, and return its copy, or the value itself if that cannot change."""
        value, kind = _REPLACEMENTS.get(id(value), value), type(value)
        if kind in (bool, int, str, bytes, types.NoneType, types.EllipsisType):
            self._mark(value)
        elif kind in (float, complex):
            self._mark(kind.__name__, struct.pack("dd", value.real, value.imag))
        elif kind is np.ndarray or isinstance(value, np.number | np.bool_):
            return self._array(value)
        elif isinstance(value, np.dtype | numba.types.Number | numba.types.Boolean):
            self._mark(kind.__name__, str(value))
        elif kind is tuple or _is_named_tuple(kind):
            self._mark("tuple", len(value), getattr(kind, "_fields", None))
            return tuple.__new__(kind, [self._value(part) for part in value])
        elif kind is types.CodeType:
            self._mark(value.co_code, value.co_exceptiontable, value.co_flags, value.co_names, value.co_varnames)
            self._mark(value.co_cellvars, value.co_freevars, value.co_argcount, value.co_kwonlyargcount)
            self._value(value.co_consts)
        elif name := primitive_name(value):
            self._mark("primitive", disk_cache.entry(name, value.__module__))
        elif name := _library_name(value):
            self._mark("function", name)
            self._is_complete &= id(value) not in self._overloaded
        elif _is_ours(value) and isinstance(source := getattr(value, "source", None), str):  # made by `formula`
            self._mark("formula", source)
        elif _is_named_tuple(value):
            self._mark("class", value._fields)
            self._value(value.__new__.__defaults__)
        elif kind is CPUDispatcher or (kind is types.FunctionType and value in INLINED and not _is_ours(value)):
            return self._helper(value)
        else:
            self._is_complete = False
        return value

    def _array(self, array: Any) -> Any:
        if array.dtype.hasobject or not array.flags.forc or array.nbytes > _MOST_FROZEN_BYTES:
            self._is_complete = False
            return array
        copy = array.copy("K")
        self._mark(type(copy).__name__, str(copy.dtype), copy.shape, copy.strides)
        self._hash.update(copy.tobytes())
        return copy

    def _helper(self, helper: Any) -> Any:
        if id(helper) in self._copies:
            number, copy = self._copies[id(helper)]
            self._mark("helper", number)
            return copy
        if type(helper) is not CPUDispatcher:
            self._mark("inline")
            self.helpers.append(copy := self._blank(helper))
            self._copies[id(helper)] = len(self._copies), copy
            self._fill(helper, copy, is_inlined=True)
            return copy
        # Under Python's error model, a division by zero would end the item without a word.
        options = helper.targetoptions | {"error_model": "numpy"}
        pipeline, function = helper._compiler.pipeline_class, self._blank(helper.py_func)
        copy = CPUDispatcher(function, helper.locals, options, pipeline)
        self._copies[id(helper)] = len(self._copies), copy
        signatures = [] if helper._can_compile else helper.nopython_signatures
        ordered = {name: sorted(option) if isinstance(option, set) else option for name, option in options.items()}
        self._mark("njit", sorted(ordered.items()), helper.locals, signatures)
        self._is_complete &= pipeline is numba.core.compiler.Compiler
        self._fill(helper.py_func, function, is_inlined=False)
        if signatures:
            self.signatures.append((copy, signatures))
        return copy
