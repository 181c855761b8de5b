"""A network's structure: its vertices in the order in which they run, their shapes, and where gradients are wanted."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hotloop.layers.base.binding import Revision
from hotloop.layers.base.layer import Layer
from hotloop.layers.base.unit import tree
from hotloop.layers.base.vertex import GraphVertex, InputVertex, LayerVertex, Unit
from hotloop.layers.core import context
from hotloop.layers.core.shapes import Dims, check_size
from hotloop.layers.output import BaseOutputLayer


class Node(NamedTuple):
    name: str
    vertex: GraphVertex
    inputs: tuple[int, ...]  # the numbers of earlier nodes
    place: str  # for messages, such as "layers[2]"

    @property
    def unit(self) -> Unit:
        """The layer or vertex that the user gave."""
        return self.vertex.layer if isinstance(self.vertex, LayerVertex) else self.vertex

    @property
    def label(self) -> str:
        return f"{self.place} ({type(self.unit).__name__}{f' {self.unit.name!r}' if self.unit.name else ''})"

    @property
    def blocks(self) -> bool:
        layer = self.vertex._layer()
        return self.vertex._blocks or (layer is not None and layer._blocks)

    @property
    def first_layer(self) -> Layer | None:
        """The layer that sees its input as it comes."""
        bare = not any(isinstance(unit, LayerVertex) and unit.preprocessor is not None for unit in tree(self.vertex))
        return self.vertex._layer() if bare else None


@contextlib.contextmanager
def naming(node: Node, shapes: Sequence[Dims]) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"{node.place}, {node.unit!r}: {error}") from error
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{node.label}, on inputs {', '.join(map(str, shapes))}: {error}") from error


def ordered(sources: Mapping[str, Sequence[str]]) -> list[str]:
    """The names, each after its sources, and otherwise as they are given."""
    done: dict[str, None] = {}
    for start in sources:
        path = [start]
        while path:
            waiting = next((name for name in sources[path[-1]] if name not in done), None)
            if waiting is None:
                done[path.pop()] = None
            elif waiting in path:
                cycle = [waiting, *reversed(path[path.index(waiting) :])]
                raise ValueError(f"vertices must form no cycle, got {' -> '.join(map(repr, cycle))}")
            else:
                path.append(waiting)
    return list(done)


class Topology:
    """The nodes of a network in the order in which they run, the inputs first."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.nodes, self.outputs, self.revision = nodes, outputs, Revision()
        self.input_count = sum(isinstance(node.vertex, InputVertex) and not node.inputs for node in nodes)
        self.steps = range(self.input_count, len(nodes))
        self.consumers: list[list[int]] = [[] for _ in nodes]
        seen: set[int] = set()
        for index, node in enumerate(nodes):
            for source in node.inputs:
                self.consumers[source].append(index)
            for unit in tree(node.vertex):
                if unit.built or id(unit) in seen:
                    raise ValueError(f"{node.place} must be a new layer, got a {type(unit).__name__} that is in use")
                seen.add(id(unit))
        self.scored = [index for index in outputs if nodes[index].vertex._scorer() is not None]
        self.scorers: list[BaseOutputLayer] = [nodes[index].vertex._scorer() for index in self.scored]
        self.changes_rows = any(unit._changes_rows for node in nodes for unit in tree(node.vertex))

    def readers(self, index: int) -> list[Layer | None]:
        """What reads the values of an input; not only its length or its mask."""
        nodes = [self.nodes[i] for i in self.consumers[index]]
        return [n.first_layer for n in nodes if index in n.inputs[: len(n.inputs) - len(n.vertex._references())]]

    @functools.cached_property
    def indices(self) -> list[int]:
        """For each input, the `_indices` that all its readers agree on, or else 0."""
        kinds = [{layer._indices() if layer else 0 for layer in self.readers(i)} for i in range(self.input_count)]
        return [kind.pop() if len(kind) == 1 else 0 for kind in kinds]

    def infer(self, input_shapes: Sequence[Dims], run: context.Pass) -> list[Dims]:
        """The shape of each node's outputs."""
        shapes = list(input_shapes)
        for node in self.nodes[self.input_count :]:
            given = [shapes[source] for source in node.inputs]
            with naming(node, given), context.within(run):
                shapes.append(tuple(node.vertex.output_shape(*given)))
                check_size("the output of one example", shapes[-1])
        return shapes

    @functools.cached_property
    def wants_gradient(self) -> list[bool]:
        """For each node of a built network, whether it or anything that its gradient reaches learns."""
        wants = [False] * self.input_count
        for node in self.nodes[self.input_count :]:
            learns = any(not slot.frozen for slot in node.vertex._slots.values())
            wants.append(learns or (not node.blocks and any(wants[source] for source in node.inputs)))
        return wants

    def ancestors(self, indices: Sequence[int]) -> list[int]:
        """The steps that these nodes' outputs need, themselves included."""
        needed = set(indices)
        for index in reversed(self.steps):
            if index in needed:
                needed.update(self.nodes[index].inputs)
        return [index for index in self.steps if index in needed]
