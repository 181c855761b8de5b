"""Planning an operation, from its record, on buffers that a framework owns: its operands, and its results too."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core.checks import DType, Shape
from hotloop.kernels.core.views import Slot, View
from hotloop.kernels.ops.records import Named, Record

REQUIRED = frozenset(["x", "w", "w_ih", "w_hh", "predictions", "labels"])  # the arguments that are never None


class Address(ctypes.c_char):
    """What a slot holds for a buffer on the host. `Address.from_address` takes a tenth of the time of a NumPy array."""

    flags = np.empty(3)[::2].flags  # those of an array that is not contiguous: `devices.strided` then uses the address


def view_at(slot: Slot, shape: Shape, strides: Shape, dtype: DType) -> View:
    """The view of the buffer whose `Address` a slot holds."""
    slot.layout = ()  # which no view has, so the plan makes a NumPy array for a preparation that reads the values
    return View(slot, shape, strides, dtype)


def spread(values: Iterable[Any], present: Iterable[Any]) -> list[Any]:
    """The values in the places where `present` is true, with None in the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]


def write_results(record: Record, outs: Sequence[Any], arguments: Named) -> None:
    """Add the steps of the forward pass, which fill the views `outs`.

    The first result is computed in place, and so is one for which the forward function has a parameter `<name>_out`.
    """
    parameters = ["out", *[f"{name}_out" for name in record.all_results[1:]]]
    buffers = dict(zip(parameters, outs, strict=True))
    in_place = {name: out for name, out in buffers.items() if record.takes(name)}
    for (name, out), result in zip(buffers.items(), record.run({**arguments, **in_place}).values(), strict=True):
        if name not in in_place:
            out[...] = result
