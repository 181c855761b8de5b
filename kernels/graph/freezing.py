"""Freezing: all that depends only on the weights is computed once, and kept in a snapshot.

Of a constant that kernels pack, a snapshot keeps only the forms that its programs read, and a checksum. When a new size
needs another form, the constant is derived again, and the checksum tells whether it still is the same.
"""

import functools
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.core.packing import FormKeeper, Packing
from hotloop.kernels.core.strides import dense_strides

from . import build
from .ir import Graph, Node, Value, needed_nodes
from .narrowing import has_narrowable_weights, narrowed_strides
from .nodes import Foreign


class Constant(NamedTuple):
    key: Hashable  # how it is derived from the weights, which is the same in the graphs for other input shapes
    is_packed: bool
    narrow_dtype: DType | None  # in which it is kept, if it is a float32 matrix that is kept in fewer bits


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
        self.scales: Sequence[Array] = ()  # one vector, if the constant is of int8


class Packer(FormKeeper):
    """Gives one program the forms of a packed constant, and makes the missing ones until `derive` is taken away.

    `derive` gives the constant, and then its scales if it has any.
    """

    def __init__(self, kept: PackedForms, derive: Callable[[], Sequence[Array]]) -> None:
        self._kept, self._forms = kept, kept.arrays
        self.derive: Any = derive
        self.has_changed = False  # whether the constant no longer is what the snapshot's other forms were made from

    def unpacked(self) -> Array:
        if (array := self._forms.get(None)) is None:
            array, *self._kept.scales = self.derive()
            self._forms[None], checksum = array, 0
            for part in array, *self._kept.scales:
                checksum = zlib.crc32(part.ravel("K").view(np.uint8), checksum)
            self.has_changed |= self._kept.checksum not in (None, checksum)
            self._kept.checksum = checksum
        return array

    @property
    def _scales(self) -> Array:  # type: ignore[override]
        if not self._kept.scales:
            self.unpacked()
        return self._kept.scales[0]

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
            number = value.node.outputs.index(value)
            steps.append((value.op, number, value.shape, value.dtype, *map(places.get, value.sources)))
    return tuple(steps)


def _is_frozen(node: Node) -> bool:
    return any(value.is_frozen for value in node.outputs)


def _uncopied(graph: Graph, weights: Value) -> Value:
    """An input as it is in each run. It goes through a foreign call, so that its layout is checked."""
    op = Foreign(lambda array: (array,), None, may_be_kept=False)
    return graph.add(op, [weights], [Value(weights.shape, weights.dtype, weights.strides)])[0]


def extract_constants(graph: Graph, narrow_dtype: DType | None = None) -> tuple[Graph, list[Constant]]:
    """Move a graph's frozen nodes to a new one with the same inputs, whose outputs become further inputs of the old.

    The matrices of float32 products are kept in `narrow_dtype`, if that is given. Any other reader of such weights, as
    a tied embedding is, then reads the input itself: so its result is exact, and no float32 copy is kept.
    """
    folded, constants = Graph(), list[Constant]()
    folded.inputs, folded.nodes = [*graph.inputs], [n for n in graph.nodes if _is_frozen(n) or not n.inputs]
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    narrowed = {node for node in graph.nodes if narrow_dtype is not None and has_narrowable_weights(node)}
    narrowed_inputs = {node.inputs[1].base for node in narrowed} & {*graph.inputs}

    @functools.cache
    def stand_in(value: Value, is_packed: bool, narrow: DType | None) -> Value:
        if value in narrowed_inputs and not is_packed:
            return _uncopied(graph, value)
        kept, given = value, Value(value.shape, value.dtype, value.strides, True, is_packed)
        if narrow is not None:
            kept = build.copy(folded, value, narrowed_strides(value.shape, narrow, value.dtype.itemsize))
            given.dtype, given.strides = narrow, narrowed_strides(value.shape, narrow, narrow.itemsize)
        elif value.dtype is not None:
            given.strides = value.strides or dense_strides(value.shape, None, value.dtype.itemsize)
            kept = build.copy(folded, value, given.strides)
        folded.outputs.append(kept)
        constants.append(Constant(_derivation(value, numbers), is_packed, narrow))
        return graph.input(given)

    def thawed(value: Any, is_packed: bool = False, is_narrowed: bool = False) -> Any:
        """What a node that runs in every call reads in place of a value. A view is kept only if it is packed."""
        if value is None or not value.is_frozen:
            return value
        if is_packed or value.base is value:
            return stand_in(value, is_packed, narrow_dtype if is_packed and is_narrowed else None)
        return graph.apply(value.op, [thawed(value.sources[0])], value.shape)

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if not _is_frozen(node):
            places = enumerate(node.inputs)
            node.inputs = tuple([thawed(value, i in node.op.weights, node in narrowed) for i, value in places])
            graph.nodes.append(node)
    folded.nodes = [node for node in needed_nodes(folded.nodes, folded.outputs) if not node.op.has_effects]
    return folded, constants
