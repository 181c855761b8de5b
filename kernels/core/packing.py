"""Weights that are packed once and used many times."""

import functools
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple

from . import checks, devices
from .checks import Array, DType, Shape
from .plan import Plan, Planner
from .views import Scalar, View

# A snapshot stores no more packed forms once they exceed both this multiple of its weights and these bytes.
_MOST_TIMES, _LEAST_BYTES = 8, 1 << 20


class Packing:
    """How to make a packed form. Most plans find theirs in the snapshot, so this is planned only when it is run."""

    nbytes = 2 << 10  # what a plan counts for keeping it

    def __init__(self, w: View, pack: Callable[[Any], Any]) -> None:
        self._target = w.slot.planner.backend, w.slot.planner.device
        self._slot, self._layout, self._pack = (w.slot.layout, w.slot.device), w.layout, pack

    def result(self) -> Any:
        """The view of the packed form, in a new planner that has the steps for it."""
        weights = Planner(*self._target).given()
        weights.layout, weights.device = self._slot
        return self._pack(View(weights, *self._layout))

    @functools.cached_property
    def plan(self) -> Plan:
        packed = self.result()
        return packed.slot.planner.finish(packed)


class FormKeeper:
    """What a plan asks for the packed forms of some weights."""

    _forms: MutableMapping[Hashable, Array]

    def _form(self, form: Hashable, packing: Packing) -> Array:
        return self._new_form(form, packing) if (packed := self._forms.get(form)) is None else packed

    def _new_form(self, form: Hashable, packing: Packing) -> Array:
        raise NotImplementedError


class Packed(FormKeeper):
    """What `pack` returns: a private copy of some weights, and the packed forms of it that kernels have asked for."""

    def __init__(self, weights: Array) -> None:
        if not devices.on_gpu(weights):
            weights.flags.writeable = False
        self._weights = weights
        self._layout = weights.shape, weights.strides, weights.dtype, devices.number(weights)
        self._forms = {}

    @property
    def shape(self) -> Shape:
        return self._weights.shape

    @property
    def dtype(self) -> DType:
        return self._weights.dtype

    def _new_form(self, form: Hashable, packing: Packing) -> Array:
        packed, kept = packing.plan.run([self._weights]), sum(array.nbytes for array in [*self._forms.values()])
        if kept < max(_MOST_TIMES * self._weights.nbytes, _LEAST_BYTES):
            devices.wait_for(packed)
            self._forms[form] = packed
        return packed

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


class PackedView(NamedTuple):
    """What a planner is given in place of a `Packed`."""

    weights: Any
    snapshot: Scalar


def unwrap(name: str, w: Any, like: Array) -> tuple[Array, Scalar | None]:
    """The checked weights, and the snapshot that they come from, if any."""
    weights, snapshot = w if isinstance(w, PackedView) else (w, None)
    return checks.real(name, weights, like), snapshot


def packed_form(snapshot: Scalar, w: Any, form: Hashable, pack: Callable[[Any], Any]) -> Array:
    """A view of `pack(w)`, which the snapshot computes on first use and then keeps under the name `form`.

    `w` is a view of the snapshot's weights. `pack` adds its steps to a plan of their own, and returns a dense view.
    It may be called again later, and so should refer to no view.
    """
    planner, packed = snapshot.slot.planner, (packing := Packing(w, pack)).result()
    slot = planner.prepare(FormKeeper._form, snapshot, form, packing)
    return planner.held_by(slot, packed.shape, packed.strides, packed.dtype, planner.device)
