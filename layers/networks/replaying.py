"""A training pass that comes again with the same shapes is recorded, and from then on replayed without Python."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import WORD, Array, DType
from hotloop.kernels.core.recycling import Pool
from hotloop.kernels.core.replay import Recording
from hotloop.kernels.cpu.conv.passes import get_conv_algorithm
from hotloop.kernels.ops.row_losses import check_class_numbers
from hotloop.layers import noise
from hotloop.layers.base.unit import Unit
from hotloop.layers.core import context, shapes
from hotloop.layers.core.batches import Batch, best_order
from hotloop.layers.core.config import is_built_in
from hotloop.layers.core.shapes import Dims
from hotloop.layers.normalization import BatchNormalization

from .topology import Topology

_MOST_BYTES = 128 << 20  # of all layers' outputs. Beyond that, Python's share is too small to be worth the memory


def _replays(unit: Unit) -> bool:
    quiet = not unit._noisy and noise.is_fixed(getattr(unit, "_dropout", None))
    return is_built_in(unit) and not unit._frozen and quiet and unit._replays()


class _Slots(NamedTuple):
    """The memory from which a pass reads its batch."""

    batch: Batch
    arrays: list[Array | None]
    classes: list[tuple[Array, int]]  # the labels that are class numbers, and their limits

    def load(self, given: Sequence[Array | None]) -> None:
        for own, array in zip(self.arrays, given, strict=True):
            if own is None or array is None:
                continue
            if array.ndim > 3 and array.dtype == own.dtype and array.flags.aligned:
                layout.copy(array, own)
            else:
                own[...] = array
        for labels, classes in self.classes:  # a replay would not notice that a callback has changed them
            if np.maximum.reduce(labels.view(np.uint64), None) >= classes:
                check_class_numbers("y", labels, (len(labels), classes, *labels.shape[1:]))


class Replayer:
    """It keeps one recording: that of the last shapes to have come twice in a row."""

    def __init__(self, topology: Topology, dtype: DType, memory: Pool) -> None:
        self._topology, self._dtype, self._memory = topology, dtype, memory
        self._edits, self._able = -1, False
        units = (unit for node in topology.nodes for unit in node.vertex._tree())
        self._measures_batch = any(isinstance(unit, BatchNormalization) for unit in units)
        self._last: Any = None
        self._recorded: tuple[Any, _Slots, Recording, Any] | None = None  # with its key and its result

    def able(self) -> bool:
        """Whether all layers can be replayed as they are now. An exchange of statistics with other processes cannot."""
        if self._measures_batch and context.peers() is not None:
            return False
        if self._edits != Unit._edits:
            self._edits, self._recorded = Unit._edits, None
            self._able = all(_replays(unit) for node in self._topology.nodes for unit in node.vertex._tree())
        return self._able

    def _slots(self, batch: Batch, expected: Sequence[Dims]) -> _Slots:
        def like(array: Array | None, dtype: DType = self._dtype) -> Any:
            return None if array is None else layout.empty(array.shape, dtype, best_order(array.ndim))

        labels, classes = [], []
        for given, index in zip(batch.labels, self._topology.scored, strict=True):
            if given.ndim > len(expected[index]):
                labels.append(like(given))
            else:
                labels.append(np.empty(given.shape, WORD))
                classes.append((labels[-1], shapes.features(expected[index])))
        own = batch._replace(
            inputs=tuple(map(like, batch.inputs)), labels=tuple(labels), weights=tuple(map(like, batch.weights))
        )
        return _Slots(own, [*own.inputs, *own.labels, *own.weights], classes)

    def run(self, batch: Batch, first_row: int, expected: Sequence[Dims], make: Callable[[Batch], Any]) -> Any:
        """`make(batch)`, whose arrays last until the next call. The batch has no masks or factors."""
        given = *batch.inputs, *batch.labels, *batch.weights
        key = [None if array is None else array.shape for array in given], first_row, get_conv_algorithm()
        again, self._last = key == self._last, key
        if self._recorded is not None and self._recorded[0] == key:
            _, slots, recording, result = self._recorded
            slots.load(given)
            recording.replay()
            return result
        size = batch.rows * sum(math.prod(n or 1 for n in shape) for shape in expected) * self._dtype.itemsize
        with self._memory.active():
            if size > _MOST_BYTES:
                return make(batch)
            slots = self._slots(batch, expected)  # even if it is not recorded: the order of a sum can follow strides
            slots.load(given)
            if not again:
                return make(slots.batch)
        self._memory.clear()  # the recording has its own
        self._recorded, recording = None, Recording()
        with recording.active():
            result = make(slots.batch)
        self._recorded = key, slots, recording, result
        return result
