"""What AOTAutograd calls: a graph that finds or makes the program for its inputs' layouts, and runs it."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from hotloop.kernels.core.plan import picker, plans
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.graph.compile import Program
from hotloop.kernels.graph.loading import load_kernels

from .. import scope
from . import tensors
from .lowering import Interface, Lowering, Placement, freeable_bytes
from .sizes import SYMBOLIC, has_layout, is_open
from .weights import Layouts, Snapshots, layouts

graphs = weakref.WeakValueDictionary[int, "CompiledGraph"]()  # all that Dynamo keeps, from the oldest on


class _Specialised(NamedTuple):
    program: Program
    placements: list[Placement]

    @property
    def nbytes(self) -> int:
        return self.program.nbytes + 128 * len(self.placements)


class CompiledGraph:
    def __init__(
        self, module: fx.GraphModule, interface: Interface, owners: Any, weights: Collection[int] = ()
    ) -> None:
        """`weights` are the inputs that are a model's. Each call adds the memory of one to the weak set `owners`."""
        self._module, self.interface, self.owners = module, interface, owners
        self._boxed_call = True  # so AOTAutograd passes one list, and keeps no reference to what is in it
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        # Only PyTorch reads an input whose size is left open, so it is no part of a program's key.
        traced = [None if is_open(fake, interface.open_symbols) else fake for fake in traced]
        plain = [i for i, fake in enumerate(traced) if has_layout(fake)]
        self._weights = picker([i for i in plain if i in weights or i in interface.frozen])
        self._data = [i for i in plain if i not in weights and i not in interface.frozen]
        self._numbers = picker([i for i, fake in enumerate(traced) if isinstance(fake, SYMBOLIC)])
        self._identity = object()  # in the keys of the plan cache, which must not keep the graph alive
        self._layouts = Layouts()
        self._snapshots = Snapshots(self._layouts) if interface.frozen else None
        self.placements: list[Placement] | None = None  # of the last call
        self.stages = 0
        graphs[id(self)] = self

    def _specialise(self, inputs: Sequence[Any]) -> _Specialised:
        def made(refusal: str | None) -> _Specialised:
            lowered = Lowering(self._module, self.interface, inputs, refusal)
            freeable = freeable_bytes(self.interface, lowered.graph)
            keeps_arena = self.interface.kind == "inference"
            program = Program(lowered.graph, tensors.Tensors(), freeable, keeps_arena, self.interface.narrow_dtype)
            load_kernels(lowered.graph)
            if self._snapshots and (weights := self._weights([*inputs])):  # folding and packing are planned only now
                program.settle([*inputs], self._snapshots.of(weights).snapshot)
            return _Specialised(program, lowered.placements)

        try:
            return made(None)
        except Exception as error:  # a model must not fail because of us
            return made(f"hotloop could not compile the graph: {error!r}")

    @scope.hidden_from_dynamo
    def __call__(self, given: list[Any]) -> list[Any]:
        inputs = [*given]
        given.clear()
        if (count := torch.get_num_threads()) == threads.get_num_threads():  # the usual case, without a `with`
            return self._run(inputs, count)
        with threads.Following(count):
            return self._run(inputs, count)

    def _run(self, inputs: list[Any], thread_count: int) -> list[Any]:
        if self.interface.kind == "backward":  # Dynamo's guards have not seen these tensors
            for i in self._data:
                if not tensors.has_own_values(inputs[i]):
                    inputs[i] = inputs[i].clone()
        snapshot, weight_layouts = None, None
        if weights := self._weights(inputs):
            self.owners.add(weights[0].untyped_storage())
            if self._snapshots is None:
                weight_layouts = self._layouts.number(weights)
            else:
                snapshot, weight_layouts = self._snapshots.of(weights)[:2]
        key = (
            self._identity,
            thread_count,
            weight_layouts,
            *self._numbers(inputs),
            layouts([inputs[i] for i in self._data]),
        )
        specialised = plans.get(key)
        reads_weights = snapshot and not (specialised and specialised.program in snapshot.by_program)
        if reads_weights and self._snapshots and self._layouts.number(weights) != weight_layouts:
            self._snapshots.of(weights, anew=True)  # the old one was of other layouts
            return self._run(inputs, thread_count)
        program, self.placements = specialised or plans.made(key, lambda: self._specialise(inputs))
        self.stages = program.stages
        return program.run(inputs, snapshot)
