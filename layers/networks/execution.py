"""One pass through a network's nodes, forwards and then perhaps backwards."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.kernels.core.checks import Array
from hotloop.layers.autodiff.recording import added
from hotloop.layers.base.unit import Result
from hotloop.layers.base.vertex import GraphVertex
from hotloop.layers.core import shapes
from hotloop.layers.core.shapes import Dims

from .topology import Topology


class Execution:
    def __init__(self, topology: Topology, inputs: Sequence[Array], masks: Sequence[Array | None]) -> None:
        rest = [None] * len(topology.steps)
        self._topology = topology
        self.values: list[Any] = [*inputs, *rest]
        self.masks: list[Array | None] = [*masks, *rest]
        self.scores: dict[int, Result] = {}
        self._pulls: dict[int, Any] = {}

    def forward(
        self, steps: Sequence[int], vertices: Sequence[GraphVertex | None], expected: Sequence[Dims], training: bool,
        targets: Mapping[int, Any], kept: Sequence[int],
    ) -> None:  # fmt: skip
        """Output layers that have `targets` give their losses. Values that are not `kept` go after their last use."""
        nodes, consumers, values, masks = self._topology.nodes, self._topology.consumers, self.values, self.masks
        for index in steps:
            node, vertex = nodes[index], vertices[index]
            inputs, given = [values[i] for i in node.inputs], [masks[i] for i in node.inputs]
            try:
                if vertex is None:
                    result = Result(inputs[0], given[0], (lambda dy, _: [dy]) if training else None)
                else:
                    result = vertex._run(inputs, training, given, targets.get(index))
            except Exception as error:
                error.add_note(f"in {node.label}")
                raise
            if index in targets:
                self.scores[index] = result._replace(pull=None)
            elif (got := result.value.shape[1:]) != expected[index] and not shapes.fits(got, expected[index]):
                raise ValueError(f"{node.label} must give the shape {expected[index]} that it declared, got {got}")
            values[index], masks[index], self._pulls[index] = result[:3]
            for source in node.inputs:
                if consumers[source][-1] == index and source not in kept:
                    values[source] = None

    def backward(self, wanted: Sequence[bool]) -> set[int]:
        """From the losses. Returns the nodes that have made their gradients."""
        nodes, reached = self._topology.nodes, set()
        gradients: dict[int, Any] = dict.fromkeys(self.scores)
        while self._pulls:
            index, pull = self._pulls.popitem()  # the last first
            if pull is None or index not in gradients or not wanted[index]:
                continue
            sources = nodes[index].inputs
            try:
                found = pull(gradients.pop(index), [wanted[source] for source in sources])
            except Exception as error:
                error.add_note(f"in {nodes[index].label}")
                raise
            reached.add(index)
            for source, gradient in zip(sources, found, strict=False):
                if wanted[source] and gradient is not None:
                    gradients[source] = added(gradients.get(source), gradient)
        return reached
