"""Weights that are packed once and used many times."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from . import checks, devices
from .checks import Array, DType, Shape
from .plan import Plan, Planner
from .views import Scalar, View

# A snapshot stores no more packed forms once they exceed both this multiple of its weights and these bytes.
_MOST_TIMES, _LEAST_BYTES = 8, 1 << 20


class Packed:
    """What `pack` returns: a private copy of some weights, and the packed forms of it that kernels have asked for."""

    def __init__(self, weights: Array) -> None:
        if not devices.on_gpu(weights):
            weights.flags.writeable = False
        self._weights = weights
        self._layout = weights.shape, weights.strides, weights.dtype, devices.number(weights)
        self._forms: dict[Hashable, Array] = {}

    @property
    def shape(self) -> Shape:
        return self._weights.shape

    @property
    def dtype(self) -> DType:
        return self._weights.dtype

    def _form(self, form: Hashable, packing: Plan) -> Array:
        if (packed := self._forms.get(form)) is None:
            packed, kept = packing.run([self._weights]), sum(array.nbytes for array in [*self._forms.values()])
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
    """
    outer = snapshot.slot.planner
    inner = Planner(outer.backend, outer.device)
    weights = inner.given()
    weights.layout, weights.device = w.slot.layout, w.slot.device
    packed = pack(View(weights, *w.layout))
    slot = outer.prepare(Packed._form, snapshot, form, inner.finish(packed))
    return outer.held_by(slot, packed.shape, packed.strides, packed.dtype, outer.device)
