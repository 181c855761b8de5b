"""Options, which are the fields of our dataclasses. One that is `Annotated` with a `check(name, value)` is checked.

Options are kept as copies that cannot be changed in place. Networks derive shapes and plans from their options, and
would not notice a change inside a list. So the only way to change an option is to assign to it, which is either heeded
or refused.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NoReturn, TypeAlias

import numpy as np

from hotloop.kernels.core import checks, devices

_DEEPEST = 32  # containers, one in another. No option needs as many, but a list may hold itself


def one_of(*choices: str) -> Callable[[str, Any], str]:
    return functools.partial(checks.choice, choices=choices)


Flag: TypeAlias = Annotated[bool, checks.flag]
Count: TypeAlias = Annotated[int, functools.partial(checks.integer, least=1)]
Number: TypeAlias = Annotated[float, checks.number]
NotNegative: TypeAlias = Annotated[float, functools.partial(checks.number, least=0)]
Positive: TypeAlias = Annotated[float, checks.positive]
Share: TypeAlias = Annotated[float, checks.share]  # in [0, 1]
Rate: TypeAlias = Annotated[float, functools.partial(checks.number, least=0, below=1)]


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
