"""What a network consists of, however it was given: its options, parameters and shapes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from hotloop import _pickling
from hotloop._options import freeze
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.recycling import Pool
from hotloop.layers.base import settings
from hotloop.layers.base.unit import parameter_shapes, tree
from hotloop.layers.base.vertex import Unit
from hotloop.layers.core import context
from hotloop.layers.core.config import built_in_bases
from hotloop.layers.core.formats import Formats
from hotloop.layers.core.shapes import Dims, check_size, text
from hotloop.layers.core.trainable import Slot, Trainable
from hotloop.layers.output import BaseOutputLayer

from . import allocation, frames, fusion, presence
from .frames import KnownColumns
from .topology import Topology, naming

_OPTIONS = "seed", "dtype", "device", "defaults", "tbptt_length", "tbptt_back_length", "data_format", "mini_batch"
_TRUNCATION = "tbptt_length", "tbptt_back_length"
_READ_AT_BUILD = (
    "seed", "dtype", "device", "defaults", "data_format", "layers", "preprocessors", "input_shape", "vertices",
    "vertex_inputs", "input_shapes", "outputs",
)  # fmt: skip
_GUARDED = frozenset([*_READ_AT_BUILD, *_OPTIONS])
_MOST_SHAPES = 1024  # that are remembered


def checked_shape(name: str, shape: Any) -> Dims:
    if not isinstance(shape, tuple | list) or not shape:
        raise TypeError(f"{name} must be a tuple such as (features,), (T, features) or (C, H, W), got {shape!r}")
    check_size(name, sizes := tuple(None if size is None else checks.integer(name, size, 1) for size in shape))
    return sizes


def _kind(unit: Unit) -> str:
    inner = getattr(unit, "layer", None) or getattr(unit, "vertex", None)
    return type(unit).__name__ + (f"({_kind(inner)})" if isinstance(inner, Unit) else "")


def _summary(topology: Topology, output_shapes: Sequence[Dims], slots: Mapping[str, Slot]) -> str:
    rows = [("Name", "Class", "Inputs", "Output", "Parameters", "Their shapes")]
    for node, shape in zip(topology.nodes, output_shapes, strict=True):
        name = f"{node.name} {node.unit.name}" if node.unit.name not in (None, node.name) else node.name
        sources, count = ", ".join(topology.nodes[i].name for i in node.inputs), f"{node.vertex.num_params():,}"
        described = ", ".join(f"{key} {slot.spec.shape}" for key, slot in node.vertex._slots.items())
        rows.append((name, _kind(node.unit), sources, text(shape), count, described))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{cell:{'<<<<><'[i]}{widths[i]}}" for i, cell in enumerate(row)).rstrip() for row in rows]
    total, frozen = (sum(s.spec.size for s in slots.values() if s.frozen or not only) for only in (False, True))
    learned = sum(slot.spec.size for slot in slots.values() if slot.parameter is not None)
    counts = f"{total:,} parameters: {learned:,} trainable, {frozen:,} frozen, {total - learned - frozen:,} statistics"
    return "\n".join([*lines, counts])


class Structure(Trainable):
    stop_training = False  # for a callback to set
    history: Any = None  # of the last `fit`
    _resume_state: Any = None  # where that has got to
    _known_columns: KnownColumns = {}  # noqa: RUF012 (it is replaced, never changed)
    _private_attributes: ClassVar[_pickling.PrivateAttributes] = {
        "_params": "params", "_gradients": "gradients", "_parameters": "parameters", "_rng": "random",
        "_clock": "clock", "_states": "recurrent_states", "_state_rows": "recurrent_rows",
        "_resume_state": "resume_state", "_known_columns": "columns",
    } | dict.fromkeys([
        "_formats", "_topology", "_shapes", "_slots", "_table", "_pairs", "_predictable_masks",
        "_regularised", "_memory", "_known_shapes",
    ])  # fmt: skip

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
        if not isinstance(dtype, str | type | np.dtype) or not any(dtype == real for real in checks.REALS):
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
        data, gradients = allocation.vectors(self._slots, devices.nothing(self.dtype, self.device), self._rng, params)
        allocation.attach(topology, data, gradients, self._rng)
        self._params, self._gradients = data, gradients
        self._table = {key: slot.data for key, slot in self._slots.items()}
        self._pairs = fusion.candidates(topology)
        self._predictable_masks = presence.is_predictable(topology)
        self._regularised = [s for s in self._slots.values() if settings.is_regularised(s) and not s.frozen]
        self._memory, self._known_shapes = Pool(), dict[tuple[Shape, ...], list[Dims]]()
        freeze(self, _READ_AT_BUILD)

    def __setattr__(self, name: str, value: Any) -> None:
        """Once the network is built, only the options that each step reads can be set."""
        if name in _GUARDED and self.built:
            if name in _READ_AT_BUILD:
                raise AttributeError(
                    f"{name} is read when the network is built: build a new one from its layers' clones"
                )
            if name in _TRUNCATION:
                lengths = [value if option == name else getattr(self, option) for option in _TRUNCATION]
                value = self._checked_truncation(*lengths)[_TRUNCATION.index(name)]
            else:
                value = checks.flag(name, value)
        super().__setattr__(name, value)

    def _checked_truncation(self, length: int | None, back: int | None) -> tuple[int | None, int | None]:
        if length is None:
            if back is not None:
                raise ValueError(f"tbptt_back_length needs a tbptt_length, got only {back}")
            return None, None
        if not any(self._timed_inputs()) or not any(len(self._shapes[i]) == 2 for i in self._topology.scored):
            raise ValueError("tbptt_length needs an input and an output layer that are sequences, got none of one")
        length = checks.integer("tbptt_length", length, 1)
        return length, None if back is None else checks.integer("tbptt_back_length", back, 1)

    def __getstate__(self) -> dict[str, Any]:
        return _pickling.public_state(self, _parameters={key: slot.parameter for key, slot in self._slots.items()})

    def __copy__(self) -> NoReturn:
        raise TypeError("a network's layers belong to it alone: copy it with copy.deepcopy")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Build the network again round its stored vectors, and round the parameters that its optimiser holds."""
        stored, kind = _pickling.restore_public(self, state), built_in_bases(type(self))[0]
        vectors = allocation.Vectors(stored.pop("_params"), stored.pop("_gradients"))
        kind.__init__(self, **kind._arguments(self), params=vectors)
        self._rng.bit_generator.state = stored.pop("_rng").bit_generator.state
        parameters = stored.pop("_parameters")
        vars(self).update(stored)
        for key, param in parameters.items():
            slot = self._slots[key]
            slot.exposed, slot.parameter = True, param
            if param is not None:
                param.data, param.grad = slot.data, None if param.grad is None else slot.grad

    def _arguments(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in _OPTIONS} | {"dtype": self.dtype.name}

    def _units(self) -> Iterator[Unit]:
        return (unit for node in self._topology.nodes for unit in tree(node.vertex))

    def _index(self, layer: Any) -> int:
        """The node that has this name, or that is or holds this layer."""
        nodes, name = self._topology.nodes, str(layer) if isinstance(layer, str | int | np.integer) else None
        for index in self._topology.steps:
            if name == nodes[index].name or any(unit is layer for unit in tree(nodes[index].vertex)):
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
        if file is not None and not hasattr(file, "write"):
            raise TypeError(f"file must be an open text file or None, got {file!r}")
        print(_summary(self._topology, [*map(self._formats.outward_shape, self._shapes)], self._slots), file=file)

    # Inputs and outputs.

    @property
    def input_columns(self) -> dict[str, list[Any]]:
        """The names of the columns of each input that was a data frame in training, in the order that they had."""
        return {name: list(names) for name, names in frames.described(self._known_columns)["x"].items()}

    @property
    def label_columns(self) -> dict[str, list[Any]]:
        """The names of the columns of each output layer's labels in training. Its outputs are in this order."""
        return {name: list(names) for name, names in frames.described(self._known_columns)["y"].items()}

    def _remember_columns(self, learnt: KnownColumns) -> None:
        """Keep the names of the columns that it has just been trained on."""
        if learnt:
            self._known_columns = learnt | self._known_columns

    def _input_names(self) -> list[str]:
        return [node.name for node in self._topology.nodes[: self._topology.input_count]]

    def _output_names(self) -> list[str]:
        """The names of the output layers."""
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
        """The output shapes of all nodes. With open lengths, this checks that the layers take the actual ones."""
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
                    if (needed := parameter_shapes(node.vertex, sources)) != had:
                        raise ValueError(f"its parameters must keep their shapes {had}, but would need {needed}")
        if len(self._known_shapes) >= _MOST_SHAPES:
            self._known_shapes.clear()
        return self._known_shapes.setdefault(given, found)
