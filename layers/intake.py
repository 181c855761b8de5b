"""From the arguments of a network's methods to a `Batch` that is known to fit it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hotloop.kernels import checks, devices
from hotloop.kernels.checks import Array, Shape

from . import batches
from .batches import Batch
from .embedding import Embedding
from .output import BaseOutputLayer
from .shapes import Dims
from .structure import Structure


class Intake(Structure):
    def _inputs(self, x: Any, mask: Any = None, owner: str = "", stepping: bool = False) -> Batch:
        """`owner` goes before the arguments' names in messages."""
        topology, inputs, masks = self._topology, list[Array](), []
        names = self._input_names()
        given = batches.by_name(owner + "x", x, names, True), batches.by_name(owner + "mask", mask, names, False)
        for i, ((name, value), its_mask) in enumerate(zip(*given, strict=True)):
            kind = topology.indices[i]
            value = checks.within_reach(name, value, self._params)
            value = devices.to_host(value) if kind else value  # where indices are checked
            inputs.append(batches.checked_input(name, value, self._shapes[i], self._formats, kind, stepping))
            if len(inputs[i]) != len(inputs[0]):
                raise ValueError(f"{name} must have {len(inputs[0])} examples like the first input, got {len(value)}")
            masks.append(batches.checked_mask(*its_mask, inputs[i], self._formats, kind))
            for layer in topology.readers(i) if kind else ():
                if layer is not None and isinstance(core := layer._core(), Embedding):
                    core.rows_of(inputs[i], masks[i], name)
        self._shapes_for(inputs)
        return Batch(tuple(inputs), tuple(masks))

    def _examples(self, x: Any, mask: Any = None, owner: str = "") -> Batch:
        """Inputs to learn from."""
        batch = self._inputs(x, mask, owner)
        if batch.rows == 0:
            raise ValueError(f"{owner}x must have at least one example, got shape {batch.inputs[0].shape}")
        return batch

    def _batch(
        self, x: Any, y: Any, mask: Any = None, label_mask: Any = None, sample_weight: Any = None, owner: str = ""
    ) -> Batch:
        names, batch, topology = self._output_names(), self._examples(x, mask, owner), self._topology
        found, labels, weights, factors = self._shapes_for(batch.inputs), [], [], []
        arguments = {"y": y, "label_mask": label_mask, "sample_weight": sample_weight}
        given = [batches.by_name(owner + name, value, names, False) for name, value in arguments.items()]
        for index, scorer, (name, value), its_mask, its_weights in zip(
            topology.scored, topology.scorers, *given, strict=True
        ):
            own: Any = None
            shape = batch.rows, *found[index]
            if scorer.takes_labels:
                own = checks.within_reach(name, batches.numbers(name, value), self._params)
                own = self._formats.inward(own) if own.ndim == len(shape) else own
                shape = self._guessed(shape, own)
                if scorer._labels_on_host or own.shape != shape or own.dtype.kind != "f":
                    own = devices.to_host(own)
            weights.append(batches.checked_weights(its_mask[0], its_mask[1], shape, self._formats, self.dtype))
            factors.append(batches.checked_factors(its_weights[0], its_weights[1], shape, self._formats, self.dtype))
            labels.append(None if own is None else self._labels(scorer, name, own, shape, weights[-1], batch))
            if own is not None and factors[-1] is not None:
                scorer._check_weights(its_weights[0], shape, factors[-1])
        return Batch(batch.inputs, batch.masks, tuple(labels), tuple(weights), tuple(factors))

    def _labels(
        self, scorer: BaseOutputLayer, name: str, labels: Array, shape: Shape, weights: Array | None, batch: Batch
    ) -> Array:
        """Where only a pass can tell the rows or the mask, they are checked as far as possible, and left as given."""
        masks = [mask for mask in batch.masks if mask is not None] if scorer._masks_labels and weights is None else []
        if masks:
            weights = masks[0][..., None] if len(masks) == 1 and masks[0].shape == shape[:2] else np.zeros((1, 1, 1))
        checked = scorer.check_labels(name, labels, shape, weights)
        return labels if masks or self._topology.changes_rows else checked

    def _guessed(self, shape: Dims, labels: Array) -> Shape:
        """The outputs' shape, with the labels' lengths for those that only a pass can tell."""
        if not self._topology.changes_rows or not labels.ndim:
            return shape
        return tuple(labels.shape[min(i, labels.ndim - 1)] if n is None or not i else n for i, n in enumerate(shape))

    def _chunks(self, batch: Batch) -> Iterator[Batch]:
        """For truncated BPTT: all that has steps, cut along them."""
        timed = self._timed_inputs(), [len(self._shapes[index]) == 2 for index in self._topology.scored]
        cut = [
            [a is not None and has for a, has in zip(arrays, timed[i > 1], strict=True)]
            for i, arrays in enumerate(batch)
        ]
        lengths = {
            a.shape[1]
            for arrays, flags in zip(batch, cut, strict=True)
            for a, f in zip(arrays, flags, strict=True)
            if f
        }
        if len(lengths) > 1:
            raise ValueError(f"truncated BPTT needs inputs and labels of one length, got {sorted(lengths)}")
        assert self.tbptt_length is not None
        for start in range(0, lengths.pop(), self.tbptt_length):
            steps = slice(start, start + self.tbptt_length)
            yield Batch(*(
                tuple(a[:, steps] if flag else a for a, flag in zip(arrays, flags, strict=True))
                for arrays, flags in zip(batch, cut, strict=True)
            ))  # fmt: skip
