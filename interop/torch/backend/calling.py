"""What AOTAutograd calls: a graph that finds or makes the program for its inputs' layouts, and runs it."""

import operator
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.graph.compile import Program
from hotloop.kernels.graph.freezing import Snapshot

from .. import scope
from . import tensors
from .lowering import Interface, Lowering, Placement, freeable_bytes

_shape, _version, _stride, _data_ptr = (
    operator.attrgetter("shape"),
    operator.attrgetter("_version"),
    Tensor.stride,
    Tensor.data_ptr,
)
graphs = weakref.WeakValueDictionary[int, "CompiledGraph"]()  # all that Dynamo keeps, from the oldest on


class _Specialised(NamedTuple):
    program: Program
    placements: list[Placement]

    @property
    def nbytes(self) -> int:
        return self.program.nbytes + 128 * len(self.placements)


class _Kept(NamedTuple):
    """A snapshot, and how to tell whether PyTorch has seen a change to its weights since."""

    snapshot: Snapshot
    counted: list[int]  # the weights that have a version counter, as those made in inference mode do not
    versions: list[int]
    watchers: list[Any]  # weak references to the weights' memory


class CompiledGraph:
    def __init__(
        self, module: fx.GraphModule, interface: Interface, owners: Any, weights: Collection[int] = ()
    ) -> None:
        """`weights` are the inputs that are a model's. Each call adds the memory of one to the weak set `owners`."""
        self._module, self.interface, self.owners = module, interface, owners
        self._boxed_call = True  # so AOTAutograd passes one list, and keeps no reference to what is in it
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        is_plain = [isinstance(fake, Tensor) and fake.layout is torch.strided for fake in traced]
        self._frozen = [i for i in sorted(interface.frozen) if is_plain[i]]
        self._tensors = [i for i in range(len(traced)) if is_plain[i] and i not in interface.frozen]
        self._numbers = [
            i for i, fake in enumerate(traced) if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool)
        ]
        self._first_weight = [i for i in sorted(weights) if is_plain[i]][:1]
        self._identity = object()  # in the keys of the plan cache, which must not keep the graph alive
        self._snapshots: dict[tuple[int, ...], _Kept] = {}  # Dynamo runs one graph for all models of one class
        self.placements: list[Placement] | None = None  # of the last call
        self.stages = 0
        graphs[id(self)] = self

    def _specialise(self, inputs: Sequence[Any]) -> _Specialised:
        def made(refusal: str | None) -> _Specialised:
            lowered = Lowering(self._module, self.interface, inputs, refusal)
            program = Program(lowered.graph, tensors.Tensors(), freeable_bytes(self.interface, lowered.graph))
            return _Specialised(program, lowered.placements)

        try:
            return made(None)
        except Exception as error:  # a model must not fail because of us
            return made(f"hotloop could not compile the graph: {error!r}")

    def _snapshot(self, inputs: Sequence[Any]) -> Snapshot:
        weights = [inputs[i] for i in self._frozen]
        kept = self._snapshots.get(key := tuple(map(_data_ptr, weights)))
        if kept is None or kept.versions != [*map(_version, map(weights.__getitem__, kept.counted))]:
            snapshots, counted = self._snapshots, [i for i, weight in enumerate(weights) if not weight.is_inference()]
            watchers = [weakref.ref(w.untyped_storage(), lambda _: snapshots.pop(key, None)) for w in weights]
            kept = snapshots[key] = _Kept(Snapshot(), counted, [weights[i]._version for i in counted], watchers)
        return kept.snapshot

    @scope.hidden_from_dynamo
    def __call__(self, given: list[Any]) -> list[Any]:
        inputs = [*given]
        given.clear()
        if (count := torch.get_num_threads()) == threads.get_num_threads():  # the usual case, without a `with`
            return self._run(inputs, count)
        with threads.Following(count):
            return self._run(inputs, count)

    def _key(self, inputs: list[Any]) -> tuple[Any, ...]:
        if self.interface.kind == "backward":  # Dynamo's guards have not seen these tensors
            for i in self._tensors:
                if not tensors.has_own_values(inputs[i]):
                    inputs[i] = inputs[i].clone()
        arrays = [inputs[i] for i in self._tensors]
        return *map(_shape, arrays), *map(_stride, arrays), *[inputs[i] for i in self._numbers]

    def _run(self, inputs: list[Any], thread_count: int) -> list[Any]:
        key = self._identity, thread_count, self._key(inputs)
        program, self.placements = plans.get(key) or plans.made(key, lambda: self._specialise(inputs))
        self.stages = program.stages
        for i in self._first_weight:
            self.owners.add(inputs[i].untyped_storage())
        return program.run(inputs, self._snapshot(inputs) if self._frozen else None)
