"""One pass through a network's nodes, forwards and then perhaps backwards."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.kernels.core.checks import Array
from hotloop.layers.autodiff import recording
from hotloop.layers.base.passes import Result, Vjp
from hotloop.layers.base.vertex import GraphVertex, run_vertex
from hotloop.layers.core import shapes
from hotloop.layers.core.shapes import Dims

from .topology import Topology


class Execution:
    """The values and masks of the nodes, by their numbers. In training, each node's pass is recorded as on the tape."""

    def __init__(
        self, topology: Topology, inputs: Sequence[Array], masks: Sequence[Array | None],
        pairs: Sequence[tuple[int, int]] = (),
    ) -> None:  # fmt: skip
        """`pairs` are the nodes that may run as one. A pass that is recorded as a graph has none."""
        rest = [None] * len(topology.steps)
        self.topology, self.pairs = topology, pairs
        self.values: list[Any] = [*inputs, *rest]
        self.masks: list[Array | None] = [*masks, *rest]
        self.scores: dict[int, Result] = {}
        self._records: dict[int, recording.Node] = {}
        self._reached: set[int] = set()

    def forward(
        self, steps: Sequence[int], vertices: Sequence[GraphVertex | None], expected: Sequence[Dims], training: bool,
        targets: Mapping[int, Any], kept: Sequence[int],
    ) -> None:  # fmt: skip
        """Output layers that have `targets` give their losses. Values that are not `kept` go after their last use.

        A vertex is None where an earlier one has done its work.
        """
        topology, values, masks = self.topology, self.values, self.masks
        for index in steps:
            node, vertex = topology.nodes[index], vertices[index]
            inputs, input_masks = [values[i] for i in node.inputs], [masks[i] for i in node.inputs]
            try:
                if vertex is None:
                    result = Result(inputs[0], lambda dy, _: [dy], input_masks[0])
                else:
                    result = run_vertex(vertex, inputs, training, input_masks, targets.get(index))
            except Exception as error:
                error.add_note(f"in {node.label}")
                raise
            if index in targets:
                self.scores[index] = result._replace(vjp=None)
            elif (got := result.value.shape[1:]) != expected[index] and not shapes.fits(got, expected[index]):
                raise ValueError(f"{node.label} must give the shape {expected[index]} that it declared, got {got}")
            if training and result.vjp is not None and topology.wants_gradient[index]:
                self._record(index, result.vjp)
            values[index], masks[index] = result.value, result.mask
            del result  # whose vjp holds the inputs
            for source in node.inputs:
                if topology.consumers[source][-1] == index and source not in kept:
                    values[source] = None

    def _record(self, index: int, vjp: Vjp) -> None:
        node, reached = self.topology.nodes[index], self._reached

        def noted_vjp(dy: Any, needs: list[bool]) -> Any:
            reached.add(index)
            try:
                return vjp(dy, needs)
            except Exception as error:
                error.add_note(f"in {node.label}")
                raise

        parents = [self._records.get(source) for source in node.inputs]
        self._records[index] = recording.Node(None, parents, noted_vjp, effect=True)

    def backward(self) -> set[int]:
        """Go back from the losses. Returns the nodes that have made their gradients."""
        losses = [self._records[index] for index in self.scores if index in self._records]
        recording.gradients(losses, [1.0] * len(losses))
        return self._reached
