"""Options are kept as copies that cannot be changed in place.

Networks derive shapes and plans from their options, and would not notice a change inside a list. So the
only way to change an option is to assign to it, which is either heeded or refused.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from hotloop.kernels.core import checks, devices

_DEEPEST = 32  # containers, one in another. No option needs as many, but a list may hold itself
_READ_AT_BUILD = (
    "seed", "dtype", "device", "defaults", "data_format", "layers", "preprocessors", "input_shape", "vertices",
    "vertex_inputs", "input_shapes", "outputs",
)  # fmt: skip
_TRUNCATION = "tbptt_length", "tbptt_back_length"
_OF_NETWORKS = frozenset([*_READ_AT_BUILD, *_TRUNCATION, "mini_batch"])


class ReadOnlyDict(dict[Any, Any]):
    """A dict that refuses changes. Its `copy()`, and `|`, give plain dicts."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("an option cannot be changed in place: assign a new dict to it")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # the object that has it as an option freezes it again


def frozen(name: str, value: Any, depth: int = 0) -> Any:
    """An option with tuples for its lists, and read-only copies of its dicts and arrays."""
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


class NetworkOptions:
    """The part of a network that guards its options. Once it is built, only those that each step reads can be set."""

    _checked_truncation: Callable[[Any, Any], tuple[Any, Any]]

    def _freeze_options(self) -> None:
        freeze(self, _READ_AT_BUILD)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_NETWORKS and "_params" in vars(self):
            value = self._checked_change(name, value)
        super().__setattr__(name, value)

    def _checked_change(self, name: str, value: Any) -> Any:
        if name == "mini_batch":
            return checks.flag(name, value)
        if name not in _TRUNCATION:
            raise AttributeError(f"{name} is read when the network is built: build a new one from its layers' clones")
        lengths = [value if option == name else getattr(self, option) for option in _TRUNCATION]
        return self._checked_truncation(*lengths)[_TRUNCATION.index(name)]
