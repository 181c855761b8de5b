"""From the arguments of a network's methods to a `Batch` that is known to fit it."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices, streams
from hotloop.kernels.core.checks import Array, Shape
from hotloop.layers.core import batches, masks, screening
from hotloop.layers.core.batches import Batch, Columns, Entries, Given
from hotloop.layers.core.screening import Origin
from hotloop.layers.core.shapes import Dims
from hotloop.layers.embedding import Embedding
from hotloop.layers.targets import Target

from . import frames, fusion, presence
from .frames import KnownColumns
from .structure import Structure


def _has_one_row(data: Any) -> bool:
    return len(data) == 1 if isinstance(data, list | tuple) else tuple(getattr(data, "shape", ()))[:1] == (1,)


class Intake(Structure):
    """There are two steps. `_columns_of` tells which data are for which input or output layer, and matches the columns
    of frames. `_checked_inputs` or `_checked_batch` then converts and checks them, or any of their rows.

    `owner` goes before the arguments' names in messages. A call that trains gives a dict as `learnt`, which gets the
    names of the columns that the network does not know yet, for `_remember_columns`.
    """

    def _inputs(self, x: Any, mask: Any = None) -> Batch:
        return self._checked_inputs(self._columns_of(Given(x, mask=mask), labelled=False))

    def _batch(self, given: Given, learnt: KnownColumns | None = None) -> Batch:
        return self._checked_batch(self._columns_of(given, learnt=learnt), training=learnt is not None)

    # Which data are which.

    def _lists_examples(self, x: Sequence[Any], stepping: bool) -> bool:
        """Whether the arrays in a list are examples of the only input, and not whole batches."""
        shape, axes = self._shapes[0], len(x[0].shape)
        if len(x) > 1:
            return axes <= len(shape)
        fewest = self._topology.indices[0] or (1 if shape == (1,) else len(shape) + 1)  # the axes of a batch
        return axes < fewest - (stepping and self._timed_inputs()[0])

    def _columns_of(
        self, given: Given, labelled: bool = True, owner: str = "", learnt: KnownColumns | None = None,
        stepping: bool = False,
    ) -> Columns:  # fmt: skip
        """The data of each input and output layer. Without `labelled`, only x and its mask count.

        With `stepping`, a sequence may lack its time axis.
        """
        inputs, outputs = self._input_names(), self._output_names() if labelled else []
        x = batches.by_name(owner + "x", given.x, inputs, True, lambda x: self._lists_examples(x, stepping))

        def are_rows(arrays: Sequence[Any]) -> bool:
            return len(arrays) > 1 or (arrays[0].shape[0] != 1 and _has_one_row(x[0][1]))

        columns = [x]
        for field, value, names in zip(Given._fields[1:], given[1:], (outputs, inputs, outputs, outputs), strict=True):
            columns.append(batches.by_name(owner + field, value, names, False, are_rows) if names else [])
        if all(value is None or type(value) is np.ndarray for entries in columns for _, value in entries):
            return columns
        frames.check_row_order([entry for entries in columns for entry in entries])
        _, y, mask, label_mask, sample_weight = columns
        for index in range(len(inputs)):
            self._match_columns("x", index, index, [x, mask], learnt)
        for place, index in enumerate(self._topology.scored if labelled else ()):
            if self._topology.scorers[place].takes_labels:
                self._match_columns("y", index, place, [y, label_mask, sample_weight], learnt)
            else:
                y[place] = y[place][0], None
        return columns

    def _match_columns(
        self, argument: str, index: int, place: int, groups: list[Entries], learnt: KnownColumns | None
    ) -> None:
        """Put the columns of the node's data, `groups[0][place]`, and of their masks and weights in the known order."""
        key, (name, value) = (argument, self._topology.nodes[index].name), groups[0][place]
        given, known = frames.column_names(value), self._known_columns.get(key) or (learnt or {}).get(key)
        if learnt is not None and known is None and given is not None:
            numbered_steps = None in self._shapes[index] and all(isinstance(label, int) for label in given)
            if not numbered_steps:  # whose count may change
                learnt[key] = known = frames.check_distinct(name, given)
        groups[0][place] = name, frames.arranged(name, value, known)
        for entries in groups[1:]:
            name, value = entries[place]
            entries[place] = name, frames.arranged_beside(name, value, given, known)

    # The checks.

    def _checked_inputs(self, columns: Columns, stepping: bool = False) -> Batch:
        if (device := devices.number(self._params)) is not None:
            streams.refuse_capture("a network's pass on unchecked data, in memory that is then freed", device)
        topology, inputs, input_masks = self._topology, list[Array](), []
        for i, ((name, value), its_mask) in enumerate(zip(columns[0], columns[2], strict=True)):
            kind = topology.indices[i]
            value, origin = screening.unwrapped(name, value)
            value = checks.within_reach(name, value, self._params)
            value = devices.to_host(value) if kind else value  # where indices are checked
            inputs.append(x := batches.checked_input(name, value, self._shapes[i], self._formats, kind, stepping))
            if len(x) != len(inputs[0]):
                raise ValueError(f"{name} must have {len(inputs[0])} examples like the first input, got {len(value)}")
            input_masks.append(mask := batches.checked_mask(*its_mask, x, self._formats, kind))
            if not origin.screened:
                self._screen(name, x, mask, origin, screening.finite(self.dtype))
            for layer in topology.readers(i) if kind else ():
                if layer is not None and isinstance(core := fusion.core_of(layer), Embedding):
                    if origin is not screening.UNKNOWN:  # the layer's own message would not name the user's row
                        self._screen(name, x, mask, origin, screening.classes(core.n_in))
                    core.rows_of(x, mask, name)
        self._shapes_for(inputs)
        return Batch(tuple(inputs), tuple(input_masks))

    def _screen(self, name: str, x: Array, mask: Array | None, origin: Origin, domain: screening.Domain) -> None:
        """Refuse the values of an input that are outside the domain, unless its mask hides them."""
        if not domain.holds(x):
            wrong = domain.outside(x := devices.to_host(x))
            domain.refuse(name, x, wrong if mask is None else wrong & masks.spread(mask, x.ndim), origin, "mask")

    def _checked_examples(self, columns: Columns) -> Batch:
        """The checked inputs, of which there must be at least one example."""
        batch = self._checked_inputs(columns)
        if batch.rows == 0:
            raise ValueError(f"{columns[0][0][0]} must have at least one example, got shape {batch.inputs[0].shape}")
        return batch

    def _checked_batch(self, columns: Columns, training: bool = False) -> Batch:
        """Where only a pass can tell the outputs' rows, the labels are checked as far as can be, and left as given."""
        batch, topology = self._checked_examples(columns), self._topology
        found, labels, weights, factors = self._shapes_for(batch.inputs), [], [], []
        for index, scorer, (name, value), its_mask, its_weights in zip(
            topology.scored, topology.scorers, columns[1], columns[3], columns[4], strict=True
        ):
            given: Any = None
            shape = batch.rows, *found[index]
            if scorer.takes_labels:
                if value is None:
                    raise TypeError(f"{name} must be a NumPy array or another form of the labels, got None")
                given, origin = screening.unwrapped(name, value)
                given = checks.within_reach(name, batches.numbers(name, given), self._params)
                given = self._formats.inward(given) if given.ndim == len(shape) else given
                shape = self._guessed(shape, given)
                if scorer._labels_on_host or given.shape != shape or given.dtype.kind != "f":
                    given = devices.to_host(given)
            if training:
                scorer._criterion_for(shape).check_learns(name)
            label_mask = batches.checked_weights(*its_mask, shape, self._formats, self.dtype)
            factors.append(batches.checked_factors(*its_weights, shape, self._formats, self.dtype))
            if given is not None:
                if factors[-1] is not None:
                    scorer._criterion_for(shape).check_weights(its_weights[0], shape, factors[-1])
                target = Target(scorer, given, label_mask, factors[-1], self.dtype, False)
                present = functools.partial(self._present, batch, index, shape)
                checked = target.checked_labels(name, shape, origin, present)
                given, label_mask = given if topology.changes_rows else checked, target.label_mask
            labels.append(given)
            weights.append(label_mask)
        return Batch(batch.inputs, batch.masks, tuple(labels), tuple(weights), tuple(factors))

    @abc.abstractmethod
    def _mask_in_a_pass(self, batch: Batch, index: int) -> Array | None:
        """The mask of a node's outputs, from running the network as far as that."""

    def _present(self, batch: Batch, index: int, shape: Shape) -> Array | None:
        """What the feature masks leave of an output layer's outputs, which have this shape; or None for all."""
        if all(mask is None for mask in batch.masks):
            return None
        topology, shapes = self._topology, self._shapes_for(batch.inputs)

        def mask_of(part: Batch) -> Array | None:
            if self._predictable_masks:
                return presence.predicted_mask(topology, shapes, part, index, self._params)
            return self._mask_in_a_pass(part, index)

        mask = presence.in_parts(mask_of, batch, shapes) if shape[0] == batch.rows else mask_of(batch)
        if mask is not None and len(mask) != shape[0]:
            raise ValueError(f"y must have {len(mask)} rows like the outputs, got {shape[0]}")
        return topology.scorers[topology.scored.index(index)]._scored(mask, shape)

    def _guessed(self, shape: Dims, labels: Array) -> Shape:
        """The outputs' shape, with the labels' lengths for those that only a pass can tell."""
        if not self._topology.changes_rows or not labels.ndim:
            return shape
        return tuple(labels.shape[min(i, labels.ndim - 1)] if n is None or not i else n for i, n in enumerate(shape))

    def _chunks(self, batch: Batch) -> Iterator[Batch]:
        """The parts of a batch for truncated BPTT: every array that has steps is cut along them."""
        inputs, outputs = self._timed_inputs(), [len(self._shapes[index]) == 2 for index in self._topology.scored]
        fields = [
            [(array, timed and array is not None) for array, timed in zip(arrays, flags, strict=True)]
            for arrays, flags in zip(batch, (inputs, inputs, outputs, outputs, outputs), strict=True)
        ]
        lengths = {array.shape[1] for field in fields for array, has_steps in field if has_steps}
        if len(lengths) > 1:
            raise ValueError(f"truncated BPTT needs inputs and labels of one length, got {sorted(lengths)}")
        assert self.tbptt_length is not None
        for start in range(0, lengths.pop(), self.tbptt_length):
            steps = slice(start, start + self.tbptt_length)
            yield Batch._make(tuple(a[:, steps] if has_steps else a for a, has_steps in field) for field in fields)
