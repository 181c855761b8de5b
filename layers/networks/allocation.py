"""Giving a network's vertices their parameters: the two vectors, the settings, and the initial values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop._options import check_type
from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, DType, Like
from hotloop.layers import initializers, noise
from hotloop.layers.base import settings
from hotloop.layers.base.binding import Binding
from hotloop.layers.base.layer import Layer
from hotloop.layers.base.unit import SETTINGS, declared, settings_of, tree
from hotloop.layers.base.vertex import Unit
from hotloop.layers.core import context
from hotloop.layers.core.batches import numbers
from hotloop.layers.core.config import is_built_in
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import Slot, span_of
from hotloop.optim import Parameter

from .topology import Topology, naming


def checked_defaults(defaults: Any) -> dict[str, Any]:
    for name in check_type("defaults", defaults, Mapping | None, "a dict of settings") or ():
        checks.choice("each key of defaults", name, SETTINGS)
    return dict(defaults or {})


def _spread_dropout(unit: Unit, dropout: Any) -> None:
    """Give the default dropout to the layers with weights, unless they or their wrappers have one of their own."""
    if isinstance(unit, Layer) and unit.dropout is not None:
        return
    for _, part in unit._parts():
        _spread_dropout(part, dropout)
    weighted = any(slot.spec.role == "weight" and not slot.frozen for slot in unit._slots.values())
    if isinstance(unit, Layer) and weighted and not (unit._parts() or unit._indices()):
        unit._binding.dropout = dropout


def make_slots(unit: Unit, shapes: Sequence[Dims], frozen: bool = False) -> dict[str, Slot]:
    """Give a unit and its parts their bindings and slots, for inputs of these shapes. A slot has no memory yet."""
    binding = unit._binding = Binding(shapes, frozen, is_built_in(unit))
    if isinstance(unit, Layer) and not (frozen or unit._freezes):
        binding.dropout = noise.input_noise("dropout", unit.dropout)
        if binding.dropout is not None and unit._indices():
            raise ValueError("dropout acts on the input, which must not be indices: put a DropoutLayer after this one")
    initial = getattr(unit, "_initial", None) or {}  # the values from which a clone starts
    unit._slots = {key: Slot(key, spec, frozen, initial.get(key)) for key, spec in declared(unit, shapes).items()}
    for key, slot in unit._slots.items():
        if slot.initial is not None and slot.initial.shape != slot.spec.shape:
            raise ValueError(f"a clone's {key} must keep its shape {slot.initial.shape}, got {slot.spec.shape}")
    for pattern, part in unit._parts():
        inner = make_slots(part, unit._shapes_of(part, shapes), frozen or unit._freezes)
        unit._slots |= {pattern.format(key): slot for key, slot in inner.items()}
    settings.distribute(settings_of(unit), unit._slots)
    return unit._slots


def collect(topology: Topology, shapes: Sequence[Dims], defaults: Mapping[str, Any], dtype: DType) -> dict[str, Slot]:
    """All slots, by the network's keys. Nothing large is allocated."""
    slots: dict[str, Slot] = {}
    dropout = noise.input_noise("dropout", defaults.get("dropout"))
    for node in topology.nodes[topology.input_count :]:
        given = [shapes[source] for source in node.inputs]
        with naming(node, given), context.within(context.Pass(dtype)):
            for key, slot in make_slots(node.vertex, given).items():
                if slots.setdefault(f"{node.name}_{key}", slot) is not slot:
                    raise ValueError(f"its keys must be unique in the network, but {node.name}_{key} is taken")
        _spread_dropout(node.vertex, dropout)
    settings.distribute({name: value for name, value in defaults.items() if name != "dropout"}, slots)
    return slots


def checked_values(params: Any, slots: Mapping[str, Slot]) -> dict[str, Array]:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of arrays by key, got {type(params).__name__}")
    if odd := [key for key in (*slots, *params) if key not in slots or key not in params]:
        raise ValueError(f"params must have the network's keys and no others, but {odd[0]!r} is in only one of them")
    values = {key: devices.to_host(numbers(f"params[{key!r}]", params[key])) for key in slots}
    for key, slot in slots.items():
        if values[key].shape != slot.spec.shape:
            raise ValueError(f"params[{key!r}] must have shape {slot.spec.shape}, got {values[key].shape}")
    return values


class Vectors(NamedTuple):
    params: Array
    gradients: Array


def vectors(slots: Mapping[str, Slot], like: Like, rng: np.random.Generator, params: Any) -> Vectors:
    """The parameters with their initial values, and the gradients. An unpickled network brings both as `params`."""
    if isinstance(params, Vectors):
        return params
    values = {key: slot.initial for key, slot in slots.items()} if params is None else checked_values(params, slots)
    size, start = sum(slot.spec.size for slot in slots.values()), 0
    try:
        data = layout.empty((size,), devices.dtype_of(like))
    except MemoryError as error:
        key = max(slots, key=lambda key: slots[key].spec.size)
        raise MemoryError(f"the parameters must fit in memory, but {key} has shape {slots[key].spec.shape}") from error
    for key, slot in slots.items():
        given, view = values[key], slot.spec.view(data[start : start + slot.spec.size])
        try:
            view[...] = initializers.draw(settings.initialiser(slot), slot.spec, rng) if given is None else given
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from error
        start, slot.initial = start + slot.spec.size, None
    # On the host, the gradient's rows of an embedding that no batch touches take no memory.
    return Vectors(devices.moved(data, like), layout.zeros((size,), like, (0,)))


def attach(topology: Topology, data: Array, gradients: Array, rng: np.random.Generator) -> None:
    """Place all slots in the vectors of the parameters and of the gradients, and complete each unit's binding."""
    start = 0
    for node in topology.nodes:
        if not node.inputs:
            make_slots(node.vertex, [])
        for slot in node.vertex._slots.values():
            slot.place(node.name, data, gradients, start)
            start = slot.span.stop
            if not (slot.frozen or slot.spec.statistic):
                slot.parameter = Parameter(slot.data)
                slot.parameter.options = settings.optimiser_options(slot)
        for unit in tree(node.vertex):
            span, table = span_of(unit), {key: slot.data for key, slot in unit._slots.items()}
            vars(unit).update(_params=data[span], _gradients=gradients[span], _table=table)
            vars(unit).pop("_initial", None)
            binding, slots = unit._binding, () if unit._parts() else unit._slots.items()
            binding.node, binding.rng, binding.revision = node.name, rng, topology.revision
            binding.gradients = {} if binding.frozen else {key: slot.grad for key, slot in slots}
            binding.weight_noise = [(k, s.settings["weight_noise"]) for k, s in slots if "weight_noise" in s.settings]
