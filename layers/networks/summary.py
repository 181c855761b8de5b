"""A network as a table."""

from collections.abc import Mapping, Sequence

from hotloop.layers.base.vertex import Unit
from hotloop.layers.core import shapes
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import Slot

from .topology import Topology


def _kind(unit: Unit) -> str:
    inner = getattr(unit, "layer", None) or getattr(unit, "vertex", None)
    return type(unit).__name__ + (f"({_kind(inner)})" if isinstance(inner, Unit) else "")


def table(topology: Topology, output_shapes: Sequence[Dims], slots: Mapping[str, Slot]) -> str:
    rows = [("Name", "Class", "Inputs", "Output", "Parameters", "Their shapes")]
    for node, shape in zip(topology.nodes, output_shapes, strict=True):
        name = f"{node.name} {node.unit.name}" if node.unit.name not in (None, node.name) else node.name
        sources, count = ", ".join(topology.nodes[i].name for i in node.inputs), f"{node.vertex.num_params():,}"
        described = ", ".join(f"{key} {slot.spec.shape}" for key, slot in node.vertex._slots.items())
        rows.append((name, _kind(node.unit), sources, shapes.text(shape), count, described))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{cell:{'<<<<><'[i]}{widths[i]}}" for i, cell in enumerate(row)).rstrip() for row in rows]
    total, frozen = (sum(s.spec.size for s in slots.values() if s.frozen or not only) for only in (False, True))
    learned = sum(slot.spec.size for slot in slots.values() if slot.parameter is not None)
    counts = f"{total:,} parameters: {learned:,} trainable, {frozen:,} frozen, {total - learned - frozen:,} statistics"
    return "\n".join([*lines, counts])
