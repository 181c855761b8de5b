"""Layers, networks and their options as plain data, and back. Nothing is ever imported by a name in that data."""

import abc
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from hotloop import _options
from hotloop.kernels import math
from hotloop.optim import Updater, schedules

from . import context

CustomObjects: TypeAlias = Mapping[str, Any] | Iterable[Any] | None
MOST_AXES = 32
MOST_TWO_WAYS = 2  # bidirectional layers, one in another: each copies what it holds

_BUILT_IN: dict[str, type] = {}
_MARKS = {"class", "object", "schedule", "updater_kind", "items"}  # a dict with one of these keys stands for an object
_CUSTOM = "user-defined"  # no field can have this name
_MATH = {f"math.{name}": getattr(math, name) for name in math.__all__}
_named: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("named", default=None)


def is_ours(definition: Any) -> bool:
    """Whether a class or a function is defined in `hotloop.layers`, and not by a user."""
    return bool(f"{definition.__module__}.".startswith("hotloop.layers."))


def register(kind: type) -> None:
    """Make a class known by its name, if it is a public one of ours."""
    if is_ours(kind) and not kind.__name__.startswith("_"):
        _BUILT_IN[kind.__name__] = kind


def field_values(self: Any) -> dict[str, Any]:
    """The arguments of a dataclass's constructor. Those that its `repr` hides are left out while they are None."""
    fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
    given = {field: getattr(self, field.name) for field in fields if field.init}
    return {field.name: value for field, value in given.items() if field.repr or value is not None}


def config_of(self: Any) -> dict[str, Any]:
    """The class's name, under "class", and the constructor's arguments, as plain data."""
    head = {"class": type(self).__name__} if is_built_in(self) else {"class": _name(type(self)), _CUSTOM: True}
    return head | {name: plain(value) for name, value in self._arguments().items()}


class Described(abc.ABC):  # noqa: B024 (layers and vertices are registered as virtual subclasses)
    """A dataclass whose options are checked and frozen, and which can be made again from its `config`."""

    _arguments, config = field_values, property(config_of)

    def __init_subclass__(cls) -> None:
        register(cls)

    def __post_init__(self) -> None:
        _options.checked_options(self)
        freeze_options(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickling and `deepcopy` make arrays writable, and older pickles hold lists."""
        vars(self).update(state)
        freeze_options(self)


def built_in_bases(kind: type) -> list[Any]:
    """Our own classes among a class and its bases, the nearest first."""
    return [base for base in kind.__mro__ if is_ours(base)]


@functools.lru_cache(maxsize=1024)
def built_in_options(kind: type) -> frozenset[str]:
    """The fields that a class has from our own. Those that a user adds are left alone."""
    bases = filter(dataclasses.is_dataclass, built_in_bases(kind))
    return frozenset(field.name for base in bases for field in dataclasses.fields(base))


def freeze_options(holder: Any) -> None:
    _options.freeze(holder, built_in_options(holder.__class__))


def is_built_in(value: Any) -> bool:
    return _BUILT_IN.get(type(value).__name__) is type(value)


def _name(value: Any) -> str:
    name, named = getattr(value, "__name__", type(value).__name__), _named.get()
    if named is not None and named.setdefault(name, value) is not value:
        raise ValueError(f"functions and classes are saved by name, so theirs must differ; got two named {name!r}")
    return name


def custom_names() -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Collects the user's classes and functions that a `config` names meanwhile, and refuses two of one name."""
    return context.holding(_named, {})


def plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Described):
        return value.config
    if isinstance(value, tuple | list):
        return [plain(entry) for entry in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key not in _MARKS for key in value):
            return {key: plain(entry) for key, entry in value.items()}
        return {"items": plain(list(value.items()))}
    if isinstance(value, schedules.Schedule):
        return {"schedule": value.config}
    if isinstance(value, Updater):
        return {"updater_kind": value.kind, **plain(value.options)}
    if _named.get() is not None and not callable(value):
        raise TypeError(f"an option must be plain data, a function or a class to be saved, got {value!r}")
    return {"object": next((name for name, known in _MATH.items() if known is value), None) or _name(value)}


def supplied(name: str, custom: Mapping[str, Any], built_in: Mapping[str, Any] | None = None) -> Any:
    if built_in is not None and name in built_in:
        return built_in[name]
    if name not in custom:
        raise ValueError(f"custom_objects must supply {name!r}, which this hotloop does not have; got {list(custom)}")
    return custom[name]


def rebuilt(value: Any, custom: Mapping[str, Any], **more: Any) -> Any:
    """The object that `plain` turned into this data."""
    if isinstance(value, list):
        return [rebuilt(entry, custom) for entry in value]
    if not isinstance(value, dict):
        return value
    if "schedule" in value and "class" not in value:
        return schedules.from_config(value["schedule"], custom)
    rest = {key: rebuilt(entry, custom) for key, entry in value.items()}
    if "class" in rest:
        name, is_custom = rest.pop("class"), rest.pop(_CUSTOM, False)
        return supplied(name, custom, None if is_custom else _BUILT_IN)(**rest | more)
    if "updater_kind" in rest:
        return Updater(rest.pop("updater_kind"), **rest)
    if "items" in rest:
        return {tuple(key) if isinstance(key, list) else key: entry for key, entry in rest["items"]}
    return supplied(rest["object"], custom, _MATH) if "object" in rest else rest


def check_cost(value: Any, key: str = "", two_ways: int = 0) -> None:
    """Refuses a config whose network would take far longer to build than its length suggests."""
    if isinstance(value, dict):
        if (two_ways := two_ways + (value.get("class") == "BidirectionalLayer")) > MOST_TWO_WAYS:
            raise ValueError(f"bidirectional layers may be nested {MOST_TWO_WAYS} deep, but are deeper")
        for name, entry in value.items():
            check_cost(entry, key if key == "inputs" else name, two_ways)
    elif isinstance(value, list):
        if key == "inputs" or key.endswith("shape"):
            check_axes(key, value)
        for entry in value:
            check_cost(entry, key, two_ways)


def check_axes(name: str, shape: list[Any]) -> None:
    if (count := sum(isinstance(size, int | None) for size in shape)) > MOST_AXES:
        raise ValueError(f"{name} may have {MOST_AXES} axes, got {count}")


def by_name(custom_objects: CustomObjects) -> Mapping[str, Any]:
    if isinstance(custom_objects, Mapping):
        return custom_objects
    if not isinstance(custom_objects, list | tuple | set | None):
        raise TypeError(f"custom_objects must be a list, or a dict by name; got {type(custom_objects).__name__}")
    return {getattr(entry, "__name__", type(entry).__name__): entry for entry in custom_objects or ()}


def from_config(config: dict[str, Any], custom_objects: CustomObjects = None, **arguments: Any) -> Any:
    """A new layer, vertex or network from its `config`, and any further `arguments` of its constructor.

    `custom_objects` supplies the classes and functions of your own: a list of them, or a dict by name.
    """
    if not isinstance(config, dict) or "class" not in config:
        raise TypeError(f"config must be a dict with the key 'class', got {config!r}")
    return rebuilt(config, by_name(custom_objects), **arguments)
