"""Pickles and copies that name nothing private, so that modules and attributes can be renamed.

A pickle names a class or a function by its `__module__`, which `publish` sets to the public one. An object's state is
the dict of its public attributes and of the user's. A class lists its private ones in `_private_attributes`: those
that matter are stored under keys that never change, and the others are derived again. Pickles of version 0.1 kept to
neither rule, and `_pickles_0_1` translates them.
"""

import importlib.machinery
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# For each private attribute of a class: the key under which a pickle stores it, or None if it is left out.
PrivateAttributes: TypeAlias = Mapping[str, str | None]
_STORED = "hotloop.state"  # no attribute has this name


def publish(namespace: Mapping[str, Any]) -> None:
    """Make a package, given by its `globals()`, the `__module__` of the classes and functions in its `__all__`."""
    for definition in map(namespace.get, namespace["__all__"]):
        if isinstance(definition, type | types.FunctionType):
            definition.__module__ = namespace["__name__"]


def _private_attributes(kind: type) -> PrivateAttributes:
    return {name: key for base in kind.__mro__ for name, key in vars(base).get("_private_attributes", {}).items()}


def _separated(attributes: Mapping[str, Any], private: PrivateAttributes) -> dict[str, Any]:
    stored = {key: attributes[name] for name, key in private.items() if key and name in attributes}
    return {name: value for name, value in attributes.items() if name not in private} | {_STORED: stored}


def public_state(holder: Any, **computed: Any) -> dict[str, Any]:
    """What an object's `__getstate__` gives. `computed` is stored as if the object had these attributes too."""
    return _separated(vars(holder) | computed, _private_attributes(type(holder)))


def restore_public(holder: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Give an unpickled object its public attributes and the user's, and return the stored private ones by name.

    The object's `__setstate__` then derives its other private attributes, and sets these.
    """
    if _STORED not in state:
        from . import _pickles_0_1

        state = _separated(state, _pickles_0_1.private_attributes(type(holder)))
    vars(holder).update({name: value for name, value in state.items() if name != _STORED})
    stored = state[_STORED]
    return {name: stored[key] for name, key in _private_attributes(type(holder)).items() if key in stored}


class Call:
    """An argument in the result of `__reduce__`, which becomes `function(*args)` when unpickled or deep-copied."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _FormerModules:
    """A finder for `import`, with stand-ins for the modules of version 0.1 that no longer exist."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("hotloop."):
            return None
        from . import _pickles_0_1

        return _pickles_0_1.stand_in(name)


# After the search of the packages' folders, and before the finder of an editable install of some other version.
sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder) + 1, _FormerModules)
