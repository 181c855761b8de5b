"""Which nodes of a graph of ATen's operators may share memory."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
ALIASES = aten.detach.default, aten.alias.default
_UNDECLARED_VIEWS = aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default


def is_view(node: fx.Node) -> bool:
    """Whether a node's result may share memory with an argument."""
    schema = getattr(node.target, "_schema", None)
    return schema is None or node.target in _UNDECLARED_VIEWS or any(result.alias_info for result in schema.returns)


def original(node: Any, aliases: tuple[Any, ...] = ALIASES) -> Any:
    """The node whose values an argument passes on, through any number of these operators."""
    return original(node.args[0], aliases) if isinstance(node, fx.Node) and node.target in aliases else node


def returned_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory a caller may get, and then change."""
    found, pending = set(), graph.output_node().all_input_nodes
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes if is_view(node) else []
    return found


def writes_in_place(graph: fx.Graph) -> bool:
    """Whether a node changes an argument, which AOTAutograd leaves in a graph only for the likes of `Tensor.set_`."""
    return any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in graph.nodes)
