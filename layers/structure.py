"""What a network consists of, however it was given: its options, parameters and shapes, and the data that fits."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from hotloop.kernels import checks, devices
from hotloop.kernels.checks import Array, Shape
from hotloop.kernels.recycling import Pool

from . import allocation, batches, context, fusion, settings, summary
from .batches import Batch
from .embedding import Embedding
from .formats import Formats
from .output import BaseOutputLayer
from .replaying import Replayer
from .shapes import Dims
from .topology import Topology, naming
from .trainable import Trainable
from .unit import Unit

_OPTIONS = "seed", "dtype", "device", "defaults", "tbptt_length", "tbptt_back_length", "data_format", "mini_batch"
_MOST_SHAPES = 1024  # that are remembered


def checked_shape(name: str, shape: Any) -> Dims:
    if not isinstance(shape, tuple | list) or not shape:
        raise TypeError(f"{name} must be a tuple such as (features,), (T, features) or (C, H, W), got {shape!r}")
    return tuple(None if size is None else checks.integer(name, size, 1) for size in shape)


class Structure(Trainable):
    stop_training = False  # for a callback to set
    history: Any = None  # of the last `fit`
    _bookmark: Any = None  # where that has got to

    def __init__(
        self,
        topology: Topology,
        *,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        defaults: Mapping[str, Any] | None = None,
        tbptt_length: int | None = None,
        tbptt_back_length: int | None = None,
        data_format: str | Sequence[str] | None = None,
        mini_batch: bool = True,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        if dtype is None or not any(dtype == real for real in checks.REALS):
            raise TypeError(f"dtype must be float32 or float64, got {dtype!r}")
        self.seed = None if seed is None else checks.integer("seed", seed, 0)
        self.dtype, self.device = np.dtype(dtype), checks.choice("device", device, ("cpu", "cuda"))
        self.defaults, self.mini_batch = allocation.checked_defaults(defaults), checks.flag("mini_batch", mini_batch)
        self.data_format, self._formats, self._topology = data_format, Formats(data_format), topology
        given = [node.vertex.output_shape() for node in topology.nodes[: topology.input_count]]
        self._shapes = topology.infer([*map(self._formats.inward_shape, given)], context.Pass(self.dtype))
        self.tbptt_length, self.tbptt_back_length = self._checked_truncation(tbptt_length, tbptt_back_length)
        self._rng, self._clock = np.random.default_rng(self.seed), (0, 0)
        self._states: dict[str, Any] = {}  # of `rnn_time_step`
        self._state_rows: int | None = None
        self._slots = allocation.collect(topology, self._shapes, self.defaults, self.dtype)
        self._share(*allocation.vectors(self._slots, devices.nothing(self.dtype, self.device), self._rng, params))

    def _checked_truncation(self, length: int | None, back: int | None) -> tuple[int | None, int | None]:
        if length is None:
            if back is not None:
                raise ValueError(f"tbptt_back_length needs a tbptt_length, got only {back}")
            return None, None
        if not any(self._timed_inputs()) or not any(len(self._shapes[i]) == 2 for i in self._topology.scored):
            raise ValueError("tbptt_length needs an input and an output layer that are sequences, got none of one")
        length = checks.integer("tbptt_length", length, 1)
        return length, None if back is None else checks.integer("tbptt_back_length", back, 1)

    def _share(self, params: Array, gradients: Array) -> None:
        allocation.attach(self._topology, params, gradients, self._rng)
        self._bind(params, gradients)
        self._wanted, self._pairs = self._topology.wanted(), fusion.candidates(self._topology)
        self._regularised = [s for s in self._slots.values() if settings.is_regularised(s) and not s.frozen]
        self._memory, self._known_shapes = Pool(), dict[tuple[Shape, ...], list[Dims]]()
        self._replayer = Replayer(self._topology, self.dtype, self._memory)

    def __getstate__(self) -> dict[str, Any]:
        derived = "_slots", "_table", "_regularised", "_known_shapes", "_replayer"
        parameters = {key: slot.parameter for key, slot in self._slots.items()}
        return {name: value for name, value in vars(self).items() if name not in derived} | {"_kept": parameters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make the views again, which pickling and `deepcopy` cannot keep."""
        if any(node.vertex.built for node in state["_topology"].nodes):
            raise TypeError("a network's layers belong to it alone: copy it with copy.deepcopy")
        vars(self).update(state)
        self._slots = allocation.collect(self._topology, self._shapes, self.defaults, self.dtype)
        self._share(self._params, self._gradients)
        for key, param in vars(self).pop("_kept").items():
            slot = self._slots[key]
            slot.exposed, slot.parameter = True, param
            if param is not None:
                param.data, param.grad = slot.data, None if param.grad is None else slot.grad

    def _arguments(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in _OPTIONS} | {"dtype": self.dtype.name}

    def _units(self) -> Iterator[Unit]:
        return (unit for node in self._topology.nodes for unit in node.vertex._tree())

    def _index(self, layer: Any) -> int:
        """The node that has this name, or that is or holds this layer."""
        nodes, name = self._topology.nodes, str(layer) if isinstance(layer, str | int | np.integer) else None
        for index in self._topology.steps:
            if name == nodes[index].name or any(unit is layer for unit in nodes[index].vertex._tree()):
                return index
        for index in self._topology.steps:
            if name is not None and name == nodes[index].unit.name:
                return index
        known = [nodes[i].unit.name or nodes[i].name for i in self._topology.steps]
        raise KeyError(f"layer must be one of the network's, or one of the names {known}; got {layer!r}")

    def layer(self, name: str | int) -> Any:
        """The layer or vertex with this name or index."""
        return self._topology.nodes[self._index(name)].unit

    def summary(self, file: IO[str] | None = None) -> None:
        """Print each layer's class, inputs, output shape and parameters."""
        print(summary.table(self._topology, [*map(self._formats.outward_shape, self._shapes)], self._slots), file=file)

    # Data.

    def _input_names(self) -> list[str]:
        return [node.name for node in self._topology.nodes[: self._topology.input_count]]

    def _output_names(self) -> list[str]:
        """Of the output layers."""
        self._scorers()
        return [self._topology.nodes[index].name for index in self._topology.scored]

    def _timed_inputs(self) -> list[bool]:
        return [len(shape) == 2 or kind == 2 for shape, kind in zip(self._shapes, self._topology.indices, strict=False)]

    def _scorers(self) -> list[BaseOutputLayer]:
        topology = self._topology
        if not topology.scored:
            last = type(topology.nodes[topology.outputs[-1]].unit).__name__
            raise ValueError(f"a loss needs an OutputLayer at the end of the network, got {last}")
        return topology.scorers

    def _shapes_for(self, inputs: Sequence[Array]) -> list[Dims]:
        """Those of all nodes. Where lengths are open, this is what checks that the layers can take the actual ones."""
        given, topology = tuple([x.shape[1:] for x in inputs]), self._topology
        if (found := self._known_shapes.get(given)) is not None:
            return found
        if list(given) == self._shapes[: len(given)]:
            found = self._shapes
        else:
            found = topology.infer(given, context.Pass(self.dtype))
            for node in topology.nodes[topology.input_count :]:
                sources, had = [found[i] for i in node.inputs], [s.spec.shape for s in node.vertex._slots.values()]
                with naming(node, sources), context.within(context.Pass(self.dtype)):
                    if (needed := node.vertex._param_shapes(sources)) != had:
                        raise ValueError(f"its parameters must keep their shapes {had}, but would need {needed}")
        if len(self._known_shapes) >= _MOST_SHAPES:
            self._known_shapes.clear()
        return self._known_shapes.setdefault(given, found)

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
            factors.append(batches.checked_weights(its_weights[0], its_weights[1], shape, self._formats, self.dtype))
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
