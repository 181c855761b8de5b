"""Freezing: all that depends only on the weights is computed once, and kept in a snapshot.

Of a constant that kernels pack, a snapshot keeps only the forms that its programs read, and a checksum. When a new size
needs another form, the constant is derived again, and the checksum tells whether it still is the same.
"""

import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.packing import FormKeeper, Packing
from hotloop.kernels.core.strides import dense_strides

from . import build
from .ir import Graph, Node, Value, needed_nodes


class Constant(NamedTuple):
    key: Hashable  # how it is derived from the weights, which is the same in the graphs for other input shapes
    is_packed: bool


class Snapshot:
    """The constants that programs have derived from one set of weights. Each lasts while a program needs it."""

    def __init__(self) -> None:
        self.by_key = weakref.WeakValueDictionary[Constant, Any]()
        self.by_program = weakref.WeakKeyDictionary[Any, Any]()  # a program's steps, with its constants built in

    def clear(self) -> None:
        self.by_program.clear()
        self.by_key.clear()


class PackedForms:
    """What a snapshot has of a packed constant. The form None is the constant itself, which some kernels read."""

    def __init__(self) -> None:
        self.arrays = weakref.WeakValueDictionary[Hashable, Array]()
        self.checksum: int | None = None


class Packer(FormKeeper):
    """Gives one program the forms of a packed constant, and makes the missing ones until `derive` is taken away."""

    def __init__(self, kept: PackedForms, derive: Callable[[], Array]) -> None:
        self._kept, self._forms = kept, kept.arrays
        self.derive: Any = derive
        self.has_changed = False  # whether the constant no longer is what the snapshot's other forms were made from

    def unpacked(self) -> Array:
        if (array := self._forms.get(None)) is None:
            array = self._forms[None] = self.derive()
            checksum = zlib.crc32(array.ravel("K"))
            self.has_changed |= self._kept.checksum not in (None, checksum)
            self._kept.checksum = checksum
        return array

    def _new_form(self, form: Hashable, packing: Packing) -> Array:
        packed = self._forms[form] = packing.plan.run([self.unpacked()])
        return packed


def _derivation(result: Value, inputs: dict[Any, int]) -> Hashable:
    """All steps from the numbered inputs to a value. It is flat, since a nested one would double at each residual."""
    places: dict[Any, int] = {None: -1, result: 0}
    pending, steps = [result], list[Hashable]()
    for value in pending:
        for source in value.sources:
            if source not in places:
                places[source] = len(pending)
                pending.append(source)
        if value.node is None:
            steps.append(inputs[value])
        else:
            steps.append((value.op, value.node.outputs.index(value), value.shape, *map(places.get, value.sources)))
    return tuple(steps)


def _is_frozen(node: Node) -> bool:
    return any(value.is_frozen for value in node.outputs)


def extract_constants(graph: Graph) -> tuple[Graph, list[Constant]]:
    """Move a graph's frozen nodes to a new one with the same inputs, whose outputs become further inputs of the old."""
    folded, constants = Graph(), list[Constant]()
    folded.inputs, folded.nodes = [*graph.inputs], [n for n in graph.nodes if _is_frozen(n) or not n.inputs]
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    stand_ins: dict[tuple[Value, bool], Value] = {}

    def stand_in(value: Value, is_packed: bool) -> Value:
        if (value, is_packed) not in stand_ins:
            if value.dtype is None:
                kept = value
            else:
                strides = value.strides or dense_strides(value.shape, None, value.dtype.itemsize)
                kept = build.copy(folded, value, strides)
            folded.outputs.append(kept)
            constants.append(Constant(_derivation(value, numbers), is_packed))
            stand_ins[value, is_packed] = graph.input(Value(kept.shape, kept.dtype, kept.strides, True, is_packed))
        return stand_ins[value, is_packed]

    def thawed(value: Any, is_packed: bool = False) -> Any:
        """What a node that runs in every call reads in place of a value. A view is kept only if it is packed."""
        if value is None or not value.is_frozen:
            return value
        if is_packed or value.base is value:
            return stand_in(value, is_packed)
        return graph.apply(value.op, [thawed(value.sources[0])], value.shape)

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if not _is_frozen(node):
            node.inputs = tuple([thawed(value, index in node.op.weights) for index, value in enumerate(node.inputs)])
            graph.nodes.append(node)
    folded.nodes = [node for node in needed_nodes(folded.nodes, folded.outputs) if not node.op.has_effects]
    return folded, constants
