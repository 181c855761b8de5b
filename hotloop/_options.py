"""The options of layers, callbacks and schedules. One that is `Annotated` with a `check(name, value)` is checked by it.

Layers keep their options as copies that cannot be changed in place. Networks derive shapes and plans from them, and
would not notice a change inside a list. So the only way to change an option is to assign to it, which is either heeded
or refused.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeAlias

import numpy as np

from hotloop.kernels.core import checks, devices

Check: TypeAlias = Callable[[str, Any], Any]  # raises, or gives the value as it is to be kept
_DEEPEST = 32  # containers, one in another. No option needs as many, but a list may hold itself


def one_of(*choices: str) -> Check:
    return functools.partial(checks.choice, choices=choices)


def check_type(name: str, value: Any, kinds: Any, need: str) -> Any:
    """Return the value if it is an instance of `kinds`, which `need` describes for the message."""
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {need}, got {value!r}")
    return value


def of_type(kinds: Any, need: str) -> Check:
    return functools.partial(check_type, kinds=kinds, need=need)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def checked_path(name: str, path: Any) -> str:
    return os.fspath(check_type(name, path, str | os.PathLike, "a path"))


def check_writable(name: str, path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"{name} must name a file that can be written, got {path}")


non_negative: Check = functools.partial(checks.number, least=0)
Flag: TypeAlias = Annotated[bool, checks.flag]
Count: TypeAlias = Annotated[int, functools.partial(checks.integer, least=1)]
CountFromZero: TypeAlias = Annotated[int, functools.partial(checks.integer, least=0)]
Number: TypeAlias = Annotated[float, checks.number]
NotNegative: TypeAlias = Annotated[float, non_negative]
Positive: TypeAlias = Annotated[float, checks.positive]
Share: TypeAlias = Annotated[float, checks.share]  # in [0, 1]
Rate: TypeAlias = Annotated[float, functools.partial(checks.number, least=0, below=1)]


@functools.lru_cache(maxsize=1024)
def checks_of(kind: type) -> dict[str, Sequence[Check]]:
    """The checks of each option that a class has from hotloop's own. Those that a user adds are left alone."""
    ours = [inspect.get_annotations(base) for base in reversed(kind.__mro__) if base.__module__.startswith("hotloop.")]
    found = {name: getattr(hint, "__metadata__", ()) for hints in ours for name, hint in hints.items()}
    return {name: its_checks for name, its_checks in found.items() if its_checks}


def checked_options(holder: Any) -> dict[str, Any]:
    """What the checks make of an object's options."""
    found = checks_of(holder.__class__).items()
    return {name: check(name, getattr(holder, name)) for name, its_checks in found for check in its_checks}


class ReadOnlyDict(dict[Any, Any]):
    """A dict that refuses changes. Its `copy()`, and `|`, give plain dicts."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("an option cannot be changed in place: assign a new dict to it")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # the object that has it as an option freezes it again


def frozen(name: str, value: Any, depth: int = 0) -> Any:
    """An option with tuples for its lists, and read-only copies of its dicts and arrays."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth > _DEEPEST:
        raise ValueError(f"{name} must be nested at most {_DEEPEST} deep, but is deeper")
    if isinstance(value, list) or type(value) is tuple:
        return tuple([frozen(name, entry, depth + 1) for entry in value])
    if isinstance(value, Mapping):
        return ReadOnlyDict({key: frozen(name, entry, depth + 1) for key, entry in value.items()})
    if hasattr(value, "__array__") and not isinstance(value, np.generic) and not callable(value):
        array = np.asanyarray(devices.to_host(value)).copy()
        array.flags.writeable = False
        return array
    return value


def freeze(holder: Any, names: Iterable[str]) -> None:
    """Replace those of these attributes that an object has by their frozen copies."""
    attributes = vars(holder)
    attributes.update({name: frozen(name, attributes[name]) for name in names if name in attributes})
