"""Weights that are packed once and used many times."""

import functools
import operator
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from . import checks, devices, dtypes, streams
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
    _scales: Array  # for weights of int8, the float32 by which each output channel is multiplied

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
        # Which axis of a matrix has the output channels shows only when it is used. Until then, a snapshot of int8 has
        # one of its own kind for each axis, and its own weights only give the shape.
        self._by_output_axis: dict[int, Packed] = {}

    @classmethod
    def _of_int8(cls, by_output_axis: dict[int, tuple[Array, Array]]) -> "Packed":
        """A snapshot of int8, from the integers and the scales for each output axis. A channel's integers are a row."""
        parts = {}
        for axis, (rows, scales) in by_output_axis.items():
            parts[axis] = part = cls(rows.T if axis else rows)
            part._scales = scales
        snapshot = cls(np.broadcast_to(np.int8(0), part.shape))
        snapshot._by_output_axis = parts
        return snapshot

    def _for_output_axis(self, name: str, axis: int) -> "Packed":
        if (part := self._by_output_axis.get(axis)) is None:
            raise ValueError(
                f"{name} must be a snapshot with a scale for each index of axis {axis}, got one whose first use chose "
                f"axis {1 - axis}: pack the weights once for each kind of use"
            )
        self._by_output_axis = {axis: part}
        return part

    @property
    def shape(self) -> Shape:
        return self._weights.shape

    @property
    def dtype(self) -> DType:
        return self._weights.dtype

    def _new_form(self, form: Hashable, packing: Packing) -> Array:
        if devices.on_gpu(self._weights):
            streams.refuse_capture("the packing of a snapshot, into memory that it may not keep")
        packed, kept = packing.plan.run([self._weights]), sum(array.nbytes for array in [*self._forms.values()])
        if kept < max(_MOST_TIMES * self._weights.nbytes, _LEAST_BYTES):
            devices.wait_for(packed)
            self._forms[form] = packed
        return packed

    def __setstate__(self, state: Any) -> None:
        """Unpickle a snapshot of int8, or one of bfloat16 from its bits."""
        is_int8 = isinstance(state, dict)
        made = Packed._of_int8(state) if is_int8 else Packed(state.view(dtypes.in_numpy(dtypes.BFLOAT16)))
        vars(self).update(vars(made))

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={dtypes.described(self.dtype)})"


class PackedView(NamedTuple):
    """What a planner is given in place of a `Packed`."""

    weights: Any
    snapshot: Scalar


def unwrap(name: str, w: Any, like: Array, output_axis: int | None = None) -> tuple[Array, Scalar | None]:
    """The checked weights, and the snapshot that they come from, if any.

    An operation that takes narrow weights beside a float32 `like` on the CPU names the axis of their output channels.
    """
    weights, snapshot = w if isinstance(w, PackedView) else (w, None)
    takes_narrow = output_axis is not None and like.dtype == dtypes.FLOAT32 and not devices.on_gpu(like)
    if snapshot is None or not takes_narrow or weights.dtype not in dtypes.NARROW:
        return checks.real(name, weights, like), snapshot
    checks.beside(name, weights, like)
    if weights.dtype == dtypes.INT8 and snapshot.kind is Packed:
        planner, (height, width) = snapshot.slot.planner, weights.shape
        snapshot = Scalar(planner.prepare(Packed._for_output_axis, snapshot, name, output_axis))
        slot = planner.prepare(operator.attrgetter("_weights"), snapshot)
        weights = planner.held_by(slot, weights.shape, (1, height) if output_axis else (width, 1), dtypes.INT8, None)
    return weights, snapshot


def scales_of(snapshot: Any, w: Array, output_axis: int) -> Array:
    """The view of the scales of the int8 weights that `unwrap` gave with this snapshot."""
    planner = snapshot.slot.planner
    slot = planner.prepare(operator.attrgetter("_scales"), snapshot)
    return planner.held_by(slot, (w.shape[output_axis],), (dtypes.FLOAT32.itemsize,), dtypes.FLOAT32, None)


def packed_form(snapshot: Scalar, w: Any, form: Hashable, pack: Callable[[Any], Any]) -> Array:
    """A view of `pack(w)`, which the snapshot computes on first use and then keeps under the name `form`.

    `w` is a view of the snapshot's weights. `pack` adds its steps to a plan of their own, and returns a dense view.
    It may be called again later, and so should refer to no view.
    """
    planner, packed = snapshot.slot.planner, (packing := Packing(w, pack)).result()
    slot = planner.prepare(FormKeeper._form, snapshot, form, packing)
    return planner.held_by(slot, packed.shape, packed.strides, packed.dtype, planner.device)
