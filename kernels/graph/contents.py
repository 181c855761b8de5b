"""Where a graph meets steps that were planned without it: which value each view of a recorded pass stands for.

Such steps refer to fixed memory. A value that they read is therefore *pinned* there, and what they leave is read from
where it is *stored*. They keep their order, and each gives a *mark*, for which the readers of its memory wait.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.views import NeedsValues, Slot, View

from . import build
from .ir import Graph, Memory, Op, Value
from .layouts import StageMemory
from .views import Assemble


@dataclasses.dataclass(frozen=True)
class Stored(Op):
    """What lies in fixed memory. Its input, if it has one, is the mark of the last steps that used that memory."""

    is_view = True
    slot: Slot
    strides: Shape
    offset: int

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        return [View(self.slot, outputs[0].shape, self.strides, outputs[0].dtype, self.offset)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pinned(Assemble):
    """A copy that fills the memory of a slot. As with any `Assemble`, the value is made there if it can be."""

    slot: Slot


class PinningMemory(StageMemory):
    def empty(self, value: Value, order: Order, adapts: bool = False) -> Any:
        if isinstance(value.op, Pinned) and value.op.strides is not None:
            return View(value.op.slot, value.shape, value.op.strides, value.dtype)
        return super().empty(value, order, adapts)


def _sorted_axes(view: View) -> list[tuple[int, int, int]]:
    """Each axis's stride, length and number, from the fastest on. The stride of an axis of length 1 means nothing."""
    return sorted((view.strides[axis] * (n > 1), n, axis) for axis, n in enumerate(view.shape))


def transposition(view: View, other: View) -> Order | None:
    """The `axes` for which `view.transpose(axes)` is the other view, if there are any."""
    if view.slot is not other.slot or view.offset != other.offset or view.ndim != other.ndim:
        return None
    axes = [0] * view.ndim
    for (*found, source), (*needed, dest) in zip(_sorted_axes(view), _sorted_axes(other), strict=True):
        if found != needed:
            return None
        axes[dest] = source
    return tuple(axes)


class Contents:
    """The graph of a pass that is being recorded, and what the memory of that pass holds so far."""

    def __init__(self) -> None:
        self.graph = Graph()
        self._computed: dict[Slot, tuple[View, Value]] = {}  # results of nodes that are not pinned yet
        self._marks: dict[Slot, Value] = {}
        self._stored: dict[tuple[Any, ...], Value] = {}
        self._read: set[Slot] = set()
        self._written: set[Slot] = set()

    def define(self, view: View, value: Value) -> None:
        """Note that a view, which is all of some new memory, stands for this value."""
        self._computed[view.slot] = view, value

    def is_readable(self, view: View) -> bool:
        """Whether a node may read a view. Memory of the caller's that has been written to may be written to again."""
        return view.slot.nbytes is not None or view.slot not in self._written

    def value(self, view: View) -> Value:
        """The value for a node to read."""
        self._read.add(slot := view.slot)
        if slot in self._computed:
            whole, value = self._computed[slot]
            if (axes := transposition(whole, view)) is not None:
                return build.transpose(self.graph, value, axes)
            self._marks[slot] = self._pin(slot)
        marks = [self._marks[slot]] if slot in self._marks else []
        if (key := (slot, *view.layout, *marks)) not in self._stored:
            op = Stored(slot, view.strides, view.offset)
            (self._stored[key],) = self.graph.add(op, marks, [Value(view.shape, view.dtype)])
        return self._stored[key]

    def _pin(self, slot: Slot) -> Value:
        view, value = self._computed.pop(slot)
        return self.graph.apply(Pinned(((0,) * view.ndim,), None, view.strides, slot=slot), [value], view.shape)

    def overwrite(self, views: Iterable[View]) -> None:
        """Note that steps are about to write to memory that may have been in use."""
        for view in views:
            if view.slot in self._read:  # fusion may move the node that reads it to a later place
                raise NeedsValues(f"{view!r} is overwritten after a node has read it")
            self._written.add(view.slot)

    def add_fixed(self, op: Op, inputs: Sequence[Value], slots: Iterable[Slot], results: Sequence[Value] = ()) -> None:
        """Add a node that also uses the memory of these slots. Its first output is its mark."""
        slots = dict.fromkeys(slots)
        pins = [self._pin(slot) for slot in slots if slot in self._computed]
        pins += [self._marks[slot] for slot in slots if slot in self._marks and self._marks[slot].dtype is not None]
        mark, *_ = self.graph.add(op, [*inputs, *pins], [Value((), None), *results])
        self._marks |= {slot: mark for slot in slots if slot.nbytes is not None or slot in self._written}
