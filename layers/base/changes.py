"""Assigning to an option of a layer or a vertex. It is tried on a copy, so a refusal changes nothing."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from hotloop._options import frozen
from hotloop.layers.core import context
from hotloop.layers.core.config import built_in_options
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import Trainable

from .unit import SETTINGS, declared, derive_again

_PROBES = 48, 97  # stand in for open lengths, to show a change in how the outputs' lengths follow them


def _holds_layers(value: Any) -> bool:
    return isinstance(value, Trainable) or (isinstance(value, tuple) and any(map(_holds_layers, value)))


def _structure(unit: Any, shapes: Sequence[Dims]) -> dict[str, Any]:
    """What a network takes from a unit when it is built."""
    outputs: list[Dims | None] = [tuple(unit.output_shape(*shapes))]
    for length in _PROBES if any(None in shape for shape in shapes) else ():
        try:
            outputs.append(tuple(unit.output_shape(*[tuple(n or length for n in shape) for shape in shapes])))
        except ValueError:
            outputs.append(None)
    specs = declared(unit, shapes)
    return {
        "parameters": [(key, spec.shape) for key, spec in specs.items()],
        "initial values": [spec.init for spec in specs.values() if not callable(spec.init)],
        "outputs' shape": outputs,
        "inputs": list(getattr(unit, "_references", list)()),
    }


def _check_structure(unit: Any, trial: Any, name: str) -> None:
    with context.within(context.Pass(unit.params().dtype)):
        old, new = (_structure(each, unit._binding.input_shapes) for each in (unit, trial))
    if changed := [what for what in old if old[what] != new[what]]:
        raise AttributeError(
            f"this {name} would change the {changed[0]} of a {type(unit).__name__} that is part of a network: make a "
            "new layer and network"
        )


def _changed_attributes(unit: Any, name: str, value: Any) -> dict[str, Any]:
    """The attributes that a unit has once an option is set, with all that its constructor derives from that.

    It raises what the constructor would, or an AttributeError if the change cannot take effect.
    """
    parts, kind = [part for _, part in unit._parts()], type(unit).__name__
    if _holds_layers(value) or _holds_layers(getattr(unit, name)):
        raise AttributeError(f"the {name} of a {kind} cannot be replaced: make a new one")
    trial = copy.deepcopy(unit) if parts else copy.copy(unit)
    vars(trial)[name] = value
    derive_again(trial)
    if [part.config for _, part in trial._parts()] != [part.config for part in parts]:
        raise AttributeError(f"{name} is read when a {kind} is made: make a new one")
    if unit.built:
        _check_structure(unit, trial, name)
    return {name: value} if parts else vars(trial)


def _with_option(unit: Any, name: str, value: Any) -> dict[str, Any]:
    """The attributes that change when an option is set."""
    attributes, built = vars(unit), unit.built
    if built and name in SETTINGS:
        raise AttributeError(f"{name} is read when the network is built: give a new one clone({name}=...)")
    if built and name in getattr(unit, "_initial_options", ()):  # those that only its initialisers read
        raise AttributeError(f"{name} is read when the network is built: write to param_table() instead")
    constructed = (built or "_constructed" in attributes) and "_on_trial" not in attributes
    if constructed and name not in ("name", *SETTINGS) and value is not attributes.get(name, unit):
        return _changed_attributes(unit, name, value)
    return {name: value}


def assign(unit: Any, name: str, value: Any, plainly: Callable[[str, Any], None]) -> None:
    """A unit's `__setattr__`. `plainly` sets an attribute that is no option of ours."""
    if name not in built_in_options(unit.__class__):
        plainly(name, value)
    elif value is None and name not in vars(unit) and getattr(unit, name, unit) is None:
        vars(unit)[name] = None  # the constructor's default for each setting, which changes nothing
        return
    else:
        vars(unit).update(_with_option(unit, name, frozen(name, value)))
    if name in unit.__dataclass_fields__ and not context.is_in_pass():  # in a pass, a field holds a layer's state
        unit._binding.revision.key = None
        for mirror in getattr(unit, "_mirrors", ()):  # a wrapper's copies of it
            setattr(mirror, name, value)
