"""The objects of a configuration, however their version of Deeplearning4j tags and spells them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.layers.core.config import check_axes

from .arrays import strided

T = TypeVar("T")
_REQUIRED: Any = object()
_DL4J_PACKAGES = "org.deeplearning4j.", "org.nd4j."


class Entry:
    """A JSON object of a configuration. Fields are found whatever their case; null and "NaN" count as absent."""

    def __init__(self, fields: Any, name: str = "") -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{name or 'a part of the configuration'} must be an object, got {str(fields)[:60]}")
        self.raw, self.name = fields, name
        self._fields = {key.lower(): value for key, value in fields.items() if value is not None and value != "NaN"}
        self.simple_name = name.replace("$", ".").rpartition(".")[2]
        # A class of the user's own is never taken for a built-in one of the same name.
        self.kind = self.simple_name.lower() if "." not in name or name.startswith(_DL4J_PACKAGES) else name

    def __contains__(self, field: str) -> bool:
        return field.lower() in self._fields

    def get(self, field: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and field not in self:
            raise ValueError(f"{self.name or 'the configuration'} must have the field {field}, but has none")
        return self._fields.get(field.lower(), default)

    def shape(self, field: str) -> tuple[int, ...]:
        sizes = self.get(field)
        if not isinstance(sizes, list) or not all(isinstance(size, int) for size in sizes):
            raise ValueError(f"the {field} of {self.name} must be a list of integers, got {str(sizes)[:60]}")
        check_axes(f"the {field} of {self.name}", sizes)
        return tuple(sizes)

    def count(self, field: str, default: Any = _REQUIRED) -> int:
        """A checked integer field, for use in a product, where a list or a text would be repeated instead."""
        return checks.integer(f"the {field} of {self.name}", self.get(field, default), 0)

    def first(self, *fields: str, default: Any = _REQUIRED) -> Any:
        """The first of these fields that is present, for a field that has had several names."""
        return self.get(next((field for field in fields if field in self), fields[0]), default)

    def child(self, *fields: str) -> "Entry":
        return tagged(self.first(*fields))

    def options(self, **names: str) -> dict[str, Any]:
        """Those of these fields that are present, each under the name of our option: `ours="theirs"`."""
        return {ours: self.get(theirs) for ours, theirs in names.items() if theirs in self}

    def refuse(self, what: str) -> NoReturn:
        raise ValueError(f"hotloop cannot map the {what} {self.name}")

    def find(self, table: Mapping[str, T], what: str, prefix: str = "", suffix: str = "") -> T:
        """The table's entry for this object's class, less a prefix and a suffix. An unknown class is refused."""
        key = self.kind.removeprefix(prefix).removesuffix(suffix)
        return table[key] if key in table else self.refuse(what)


def tagged(value: Any) -> Entry:
    """The entry for an object that names its class: under "@class" or "type", as a wrapper's key, or as a string."""
    if isinstance(value, str):
        return Entry({}, value)
    if isinstance(value, dict):
        if isinstance(name := value.get("@class", value.get("type")), str):
            return Entry(value, name)
        if len(value) == 1:
            ((name, fields),) = value.items()
            return Entry(fields, name)
    raise ValueError(f"an object must name its class, got {str(value)[:60]}")


def all_tagged(value: Any) -> Iterator[Entry]:
    """All objects with an "@class" in a value, at any depth."""
    if isinstance(value, dict) and isinstance(value.get("@class"), str):
        yield tagged(value)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from all_tagged(inner)


def array(value: Any) -> Array:
    """An array in a configuration, which is a list, `{shape, data}`, or a buffer with strides."""
    if isinstance(value, list):
        return np.array(value, float)
    entry = Entry(value, "an array")
    if "dataBuffer" in entry:
        data = np.array(entry.get("dataBuffer"), float).ravel()
        return strided(data, entry.shape("shapeField"), entry.shape("strideField"), entry.count("offsetField", 0))
    data, shape = np.array(entry.get("data"), float), entry.shape("shape")
    if math.prod(shape) != data.size:
        raise ValueError(f"an array of shape {shape} must have as many values, got {data.size}")
    return data.reshape(shape)
