"""Fingerprints that tell whether a user's formula may have changed, which is far quicker than tracing it again."""

import builtins
import dis
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from hotloop.kernels import math as formulas

F = TypeVar("F", bound=Callable[..., Any])

_CONSTANTS = {bool, int, float, str, type(None), np.float32, np.float64, np.int64}
_MODULES = {"math", "hotloop", "hotloop.kernels", "hotloop.kernels.math"}
_BUILTINS = "abs", "enumerate", "float", "int", "len", "list", "map", "range", "reversed", "sum", "tuple", "zip"
_FIXED = {id(getattr(builtins, name)) for name in _BUILTINS}
_FIXED |= {id(getattr(operator, name)) for name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs")}
_FIXED |= {id(f) for module in (math, formulas) for f in vars(module).values() if callable(f)}
_UNKNOWN = object()
_MOST_KEPT = 4096


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    """The global names that the code reads. An import counts as the empty name, which resolves to nothing known."""
    steps = [step for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")]
    names = ["" if step.opname == "IMPORT_NAME" else step.argval for step in steps]
    names += [name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _global_names(inner)]
    return list(dict.fromkeys(names))


@functools.lru_cache(maxsize=1024)
def _all_names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _all_names(part))
    return *code.co_names, *inner


def _parts(f: Any) -> list[Any]:
    """What a function or a `partial` depends on besides its arguments: its code, defaults, globals and closure."""
    if isinstance(f, functools.partial):
        return [f.func, f.args, *f.keywords.items()]
    names = [f.__globals__.get(name, getattr(builtins, name, _UNKNOWN)) for name in _global_names(f.__code__)]
    try:
        closure = [cell.cell_contents for cell in f.__closure__ or ()]
    except ValueError:  # not assigned yet
        closure = [_UNKNOWN]
    return [f.__code__, f.__defaults__, *(f.__kwdefaults__ or {}).items(), *names, *closure]


def fingerprint(*values: Any) -> Hashable:
    """A key that is equal only for functions and constants that compute the same. None if any reads mutable state."""
    found, seen, marks = list(values), dict[int, int](), list[Any]()
    modules, names = list[dict[str, Any]](), list[str]()  # any of the names may be looked up in any of the modules
    for value in found:
        kind = type(value)
        if kind in _CONSTANTS:
            marks.append(repr(value))
        elif id(value) in _FIXED:
            marks.append(value)
        elif id(value) in seen:
            marks.append(seen[id(value)])
        else:
            seen[id(value)], mark = len(marks), value
            if kind is types.CodeType:
                names += _all_names(value)
                parts = [module[name] for module in modules for name in _all_names(value) if name in module]
            elif kind is types.ModuleType and value.__name__ in _MODULES:
                modules.append(vars(value))
                parts = [modules[-1][name] for name in names if name in modules[-1]]
            elif kind is tuple or (kind in (types.FunctionType, functools.partial) and not value.__dict__):
                mark, parts = kind, value if kind is tuple else _parts(value)
            else:
                return None
            marks.append((mark, len(parts)))
            found += parts
    return tuple(marks)


def remembered(derive: F) -> F:
    """Like `functools.cache`, for arguments that are formulas and constants: they are compared by `fingerprint`."""
    kept: dict[Hashable, Any] = {}

    @functools.wraps(derive)
    def get(*args: Any) -> Any:
        if (key := fingerprint(*args)) is None:
            return derive(*args)
        if (result := kept.get(key)) is None:
            if len(kept) >= _MOST_KEPT:
                kept.clear()
            result = kept[key] = derive(*args)
        return result

    return cast(F, get)
