"""Planning equal nodes once. A network repeats its blocks, and the steps of each differ only in their slots."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.plan import Excerpt, Planner
from hotloop.kernels.core.views import Slot, View, symbols

from .ir import Memory, Node, Op, Value
from .views import Assemble


def _described(arrays: Sequence[Any], numbers: dict[Slot, int]) -> Hashable:
    """All that a planner can tell of some arrays, such as which share memory. Their slots are added to `numbers`."""
    facts: list[Hashable] = [*map(type, arrays)]
    for symbol in symbols(arrays):
        facts.append(numbers.setdefault(slot := symbol.slot, len(numbers)))
        if isinstance(symbol, View):
            facts += symbol.layout, slot.layout, slot.nbytes, slot.aligned, slot.writeable
    return tuple(facts)


def _is_hashable(op: Op) -> bool:
    """A call's options may have lists in them."""
    try:
        hash(op)
    except TypeError:
        return False
    return True


class _NotingMemory:
    """Passes a node's requests on, and notes those for its results."""

    def __init__(self, memory: Memory, node: Node) -> None:
        self._memory, self._outputs = memory, node.outputs
        self.requests: list[tuple[int, Order, bool]] = []
        self.granted: list[Any] = []

    def empty(self, value: Value, order: Order, adapts: bool = False) -> Any:
        self.requests.append((self._outputs.index(value), order, adapts))
        self.granted.append(self._memory.empty(value, order, adapts))
        return self.granted[-1]

    def is_needed(self, value: Value) -> bool:
        return self._memory.is_needed(value)

    def constant(self, array: Array) -> Any:
        return self._memory.constant(array)


class _Precedent(NamedTuple):
    requests: list[tuple[int, Order, bool]]
    granted: Hashable  # the description of the memory that it got for them
    slots: dict[Slot, int]
    excerpt: Excerpt


class NodePlanner:
    """Plans the nodes of one stage."""

    def __init__(self, planner: Planner, memory: Memory) -> None:
        self._planner, self._memory = planner, memory
        self._precedents: dict[Hashable, _Precedent] = {}

    def plan(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        """Add a node's steps for the views of its inputs, and return the views of its outputs."""
        op, outputs, memory = node.op, node.outputs, self._memory
        if op.is_view or op.has_effects or isinstance(op, Assemble) or not _is_hashable(op):
            return op.plan(inputs, outputs, memory)
        slots: dict[Slot, int] = {}
        key = op, _described(inputs, slots), *[(v.shape, v.dtype, memory.is_needed(v)) for v in outputs]
        if (earlier := self._precedents.get(key)) is not None:
            granted = [memory.empty(outputs[number], order, adapts) for number, order, adapts in earlier.requests]
            if _described(granted, all_slots := {**slots}) == earlier.granted:
                return self._planner.repeat(earlier.excerpt, dict(zip(earlier.slots, all_slots, strict=True)))
        noting = _NotingMemory(memory, node)
        excerpt = self._planner.excerpt(lambda: op.plan(inputs, outputs, noting))
        self._precedents[key] = _Precedent(noting.requests, _described(noting.granted, slots), slots, excerpt)
        return excerpt.results
