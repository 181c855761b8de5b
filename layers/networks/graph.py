"""A network of any shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.layers.base.layer import Layer, check_inner
from hotloop.layers.base.vertex import GraphVertex, InputVertex, LayerVertex

from .network import Network
from .structure import checked_shape
from .topology import Node, Topology, ordered


def _entry(name: str, entry: Any) -> tuple[GraphVertex, list[str]]:
    """A vertex and the names of its inputs."""
    given: Any = entry if isinstance(entry, tuple | list) and entry else [None]
    unit, *sources = given
    sources = list(sources[0]) if len(sources) == 1 and isinstance(sources[0], tuple | list) else sources
    if not isinstance(unit, Layer | GraphVertex) or not sources or not all(isinstance(s, str) for s in sources):
        raise TypeError(f"vertices[{name!r}] must be a layer or a vertex and then its inputs' names, got {entry!r}")
    if isinstance(unit, GraphVertex):
        return unit, sources
    check_inner(f"vertices[{name!r}]", unit, outputs=True)
    return LayerVertex(unit), sources


def _named(argument: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"{argument} must be a dict by name with at least one entry, got {given!r}")
    return given


class ComputationGraph(Network):
    """Layers and vertices by name, each with the names of its inputs: `{"sum": (ElementWiseVertex(), "a", "b")}`.

    They may be listed in any order. `inputs` has the shape of one example for each name, and `outputs` is a name or a
    list of them. Keys are prefixed by the vertex's name: "dense_W". The options are those of `MultiLayerNetwork`.
    """

    def __init__(
        self,
        vertices: Mapping[str, Sequence[Any]],
        *,
        inputs: Mapping[str, Sequence[int | None] | InputVertex],
        outputs: str | Sequence[str],
        **options: Any,
    ) -> None:
        self.input_shapes = {
            name: checked_shape(f"inputs[{name!r}]", given.shape if isinstance(given, InputVertex) else given)
            for name, given in _named("inputs", inputs).items()
        }
        entries = {name: _entry(name, entry) for name, entry in _named("vertices", vertices).items()}
        self.vertex_inputs = {name: sources for name, (_, sources) in entries.items()}
        self.outputs = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
        self.vertices: dict[str, GraphVertex] = {name: InputVertex(shape) for name, shape in self.input_shapes.items()}
        self._check_names({name: vertex for name, (vertex, _) in entries.items()})
        self.vertices |= {name: vertex for name, (vertex, _) in entries.items()}
        sources = {name: [*self.vertex_inputs.get(name, ()), *v._references()] for name, v in self.vertices.items()}
        numbers = {name: number for number, name in enumerate(ordered(sources))}
        nodes = [
            Node(n, self.vertices[n], tuple(map(numbers.__getitem__, sources[n])), f"vertex {n!r}") for n in numbers
        ]
        topology = Topology(nodes, [numbers[name] for name in self.outputs])
        for index in topology.steps:
            if not topology.consumers[index] and index not in topology.outputs:
                raise ValueError(f"{nodes[index].label} must lead to one of the outputs {self.outputs}, but is unused")
            if topology.consumers[index] and nodes[index].vertex._scorer() is not None:
                reader = nodes[topology.consumers[index][0]].name
                raise ValueError(f"{nodes[index].label} has a loss and must end the graph, but {reader!r} reads it")
        super().__init__(topology, **options)
        self.output_shapes = {name: self._formats.outward_shape(self._shapes[numbers[name]]) for name in self.outputs}

    def _check_names(self, vertices: Mapping[str, GraphVertex]) -> None:
        inputs = list(self.input_shapes)
        for name, vertex in vertices.items():
            if name in inputs:
                raise ValueError(f"vertex {name!r} must not have the name of an input, but it does")
            for source in self.vertex_inputs[name]:
                if source not in vertices and source not in inputs:
                    raise ValueError(f"vertex {name!r} must read inputs or vertices, got the unknown name {source!r}")
            for source in vertex._references():
                if source not in inputs:
                    raise ValueError(f"vertex {name!r} must refer to one of the inputs {inputs}, got {source!r}")
        known = all(isinstance(name, str) and name in vertices for name in self.outputs)
        if not self.outputs or not known or len(set(self.outputs)) < len(self.outputs):
            raise ValueError(f"outputs must name different vertices among {list(vertices)}, got {list(self.outputs)}")

    def _arguments(self) -> dict[str, Any]:
        vertices = {name: [self.vertices[name], *sources] for name, sources in self.vertex_inputs.items()}
        return {"vertices": vertices, "inputs": self.input_shapes, "outputs": self.outputs} | super()._arguments()

    def __repr__(self) -> str:
        return f"ComputationGraph({len(self.vertex_inputs)} vertices, from {self.input_shapes} to {self.output_shapes})"
