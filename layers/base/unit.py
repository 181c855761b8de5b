"""Plain functions on a *unit*, which is a layer or a vertex: its options, its parts, its parameters and its copies."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from hotloop import _pickling
from hotloop._options import check_type, checked_options
from hotloop.kernels.core import checks, devices
from hotloop.layers import initializers
from hotloop.layers.core import config
from hotloop.layers.core.shapes import Dims, check_size
from hotloop.layers.core.trainable import ROLES, ParamSpec, bound

from . import settings

SomeUnit = TypeVar("SomeUnit")

SETTINGS = "dropout", *settings.NAMES
PRIVATE_ATTRIBUTES: _pickling.PrivateAttributes = {"_initial": "initial_values"} | dict.fromkeys(
    ["_slots", "_params", "_gradients", "_table", "_binding", "_saved", "_mirrors", "_constructed"]
)


def settings_of(unit: Any) -> dict[str, Any]:
    """The settings that the unit has been given, apart from its dropout."""
    return {name: value for name in settings.NAMES if (value := getattr(unit, name)) is not None}


def check_options(unit: Any) -> None:
    """The end of a unit's constructor. From here on, an option that is assigned to is tried on a copy first."""
    vars(unit)["_constructed"] = True
    check_type("name", unit.name, str | None, "a string")
    settings.checked(settings_of(unit))
    checked_options(unit)


def derive_again(unit: Any) -> None:
    """Run the built-in part of the constructor on a copy of a unit, which checks its options and derives from them."""
    vars(unit)["_on_trial"] = True
    config.built_in_bases(type(unit))[0].__post_init__(unit)
    del vars(unit)["_on_trial"]


def is_frozen(self: Any) -> bool:
    """Whether it is inside a frozen layer or vertex, and so is to run as at inference even in a training pass."""
    return self._binding.frozen


def tree(unit: Any) -> Iterator[Any]:
    """The unit and all that it holds."""
    yield unit
    for _, part in unit._parts():
        yield from tree(part)


# Parameters.


def _checked_spec(key: Any, spec: Any) -> ParamSpec:
    if not isinstance(key, str) or not isinstance(spec, ParamSpec):
        raise TypeError(f"declare must give a ParamSpec for each name, got {key!r}: {spec!r}")
    checks.choice(f"the role of {key}", spec.role, ROLES)
    if spec.init is not None:
        initializers.checked(f"the init of {key}", spec.init)
    if not isinstance(spec.shape, tuple | list) or None in spec.shape:
        raise ValueError(f"the shape of {key} must be a tuple of fixed sizes, got {spec.shape!r}")
    check_size(key, shape := tuple(checks.integer(f"the shape of {key}", n, 1) for n in spec.shape))
    order = None if spec.order is None else checks.axes(f"the order of {key}", spec.order, len(shape))
    if order is not None and len(order) != len(shape):
        raise ValueError(f"the order of {key} must list all {len(shape)} axes, got {spec.order!r}")
    if spec.fans is not None and not (isinstance(spec.fans, tuple | list) and len(spec.fans) == 2):
        raise TypeError(f"the fans of {key} must be two numbers, got {spec.fans!r}")
    for fan in spec.fans or ():
        checks.positive(f"the fans of {key}", fan)
    return spec._replace(shape=shape, order=order)


def declared(unit: Any, shapes: Sequence[Dims]) -> dict[str, ParamSpec]:
    """The unit's own parameters for inputs of these shapes, checked: a user may have written its `declare`."""
    return {key: _checked_spec(key, spec) for key, spec in unit.declare(*shapes).items()}


def parameter_shapes(unit: Any, shapes: Sequence[Dims]) -> list[Dims]:
    """The shapes of all parameters that the unit, or else its parts, would need for inputs of these shapes."""
    of_parts = [shape for _, part in unit._parts() for shape in parameter_shapes(part, unit._shapes_of(part, shapes))]
    return of_parts or [spec.shape for spec in declared(unit, shapes).values()]


# Copies.


def restore(self: Any, state: dict[str, Any]) -> None:
    """A copy is new, with the same options. A copied network gives its layers their parameters again."""
    stored = _pickling.restore_public(self, state)
    config.freeze_options(self)
    derive_again(self)
    vars(self).update(stored)


def clone(self: SomeUnit, **changes: Any) -> SomeUnit:
    """A copy for another network, which starts from the present values of its parameters.

    `changes` replace settings, such as `lr` or `l2`.
    """
    copied = copy.deepcopy(bound(self))
    for old, new in zip(tree(self), tree(copied), strict=True):
        new._initial = {} if old._parts() else {key: np.array(devices.to_host(v)) for key, v in old._table.items()}
    for name, value in changes.items():
        setattr(copied, checks.choice("a changed setting", name, ("name", *SETTINGS)), value)
    return copied


def twin(unit: SomeUnit, **changes: Any) -> SomeUnit:
    """A stand-in for one pass, which shares all attributes, such as the gradients, but for those in `changes`."""
    made = object.__new__(type(unit))
    vars(made).update(vars(unit), **changes)
    return made
