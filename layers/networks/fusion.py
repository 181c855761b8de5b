"""For a pass that cannot be a graph, and so runs layer by layer: neighbours that run as one kernel all the same.

A pass that `joining` records has no use for this: the graph compiler fuses it.
"""

import math
from collections.abc import Sequence
from typing import Any

from hotloop.kernels.ops.batch_norm import folded, is_worth_folding
from hotloop.layers.activations import is_formula
from hotloop.layers.base.unit import tree, twin
from hotloop.layers.base.vertex import GraphVertex
from hotloop.layers.convolution import Convolution
from hotloop.layers.core.config import is_built_in
from hotloop.layers.core.shapes import Dims
from hotloop.layers.feedforward import ActivationLayer, DenseLayer
from hotloop.layers.normalization import BatchNormalization, ExampleNormalization

from .topology import Topology

# The layers that can take on an activation.
_WITH_ACTIVATION = DenseLayer, Convolution, BatchNormalization, ExampleNormalization


def core_of(unit: Any) -> Any:
    """The unit without the wrappers that add nothing to its forward pass."""
    return core_of(unit.layer) if hasattr(unit, "_only_wraps") else unit


def _with_core(unit: Any, core: Any) -> Any:
    return twin(unit, layer=_with_core(unit.layer, core)) if hasattr(unit, "_only_wraps") else core


def candidates(topology: Topology) -> list[tuple[int, int]]:
    """The pairs of a node and the only one that reads it, where the first may take on the work of the second."""
    pairs = []
    for index in topology.steps:
        node, core = topology.nodes[index], core_of(topology.nodes[index].vertex)
        if type(core) in (ActivationLayer, BatchNormalization) and node.first_layer is not None:
            (source,) = node.inputs
            plain = all(not (unit._binding.dropout or unit._binding.weight_noise) for unit in tree(node.vertex))
            alone = topology.consumers[source] == [index] and source not in topology.outputs
            stops = topology.nodes[source].blocks and core_of(topology.nodes[source].vertex).frozen
            if plain and alone and (stops or not node.blocks):
                pairs.append((source, index))
    return pairs


def fused(
    topology: Topology, pairs: Sequence[tuple[int, int]], shapes: Sequence[Dims], rows: int, training: bool
) -> list[GraphVertex | None]:
    """What to run for each node; None where an earlier one has done its work."""
    nodes, hosts = topology.nodes, dict[int, int]()
    vertices: list[GraphVertex | None] = [node.vertex for node in nodes]
    for source, index in pairs:
        place = hosts.get(source, source)
        vertex, layer = vertices[place], core_of(nodes[index].vertex)
        host = core_of(vertex)
        if not (isinstance(host, _WITH_ACTIVATION) and is_built_in(host) and host.activation in (None, "identity")):
            continue
        if isinstance(layer, ActivationLayer) and is_formula(layer.activation):
            both = twin(host, activation=layer.activation)
        elif (
            isinstance(layer, BatchNormalization)
            and isinstance(host, Convolution)
            and host._foldable
            and (not training or (layer.frozen and nodes[place].blocks))
            and is_worth_folding(host._table["W"].size, rows * math.prod(n or 1 for n in shapes[index]))
        ):
            p = layer._vectors()
            w, b = folded(host._table["W"], host._table.get("b"), p["gamma"], p["beta"], p["mean"], p["var"], layer.eps)
            both = twin(host, activation=layer.activation, _table={"W": w, "b": b})
        else:
            continue
        vertices[place], vertices[index], hosts[index] = _with_core(vertex, both), None, place
    return vertices
