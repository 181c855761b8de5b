"""Letting the backward graph repeat element-wise operators, so that their results need not be saved.

A formula that a model writes out, such as GELU's or RMS norm's, would save an array for each of its steps, and so make
a pass over memory for each. Repeated from the array that they start from, the steps join the backward formula.
"""

from torch import Tensor, fx

from .aliasing import ALIASES, original
from .rules.elementwise import ELEMENTWISE

_MOST_STEPS = 12


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _size(node: fx.Node) -> str | None:
    """A node's shape as text, which compares symbolic sizes without adding a guard."""
    return str(traced.shape) if isinstance(traced := node.meta.get("val"), Tensor) else None


def _readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read a value, looking through aliases of it."""
    return [reader for user in node.users for reader in (_readers(user) if user.target in ALIASES else [user])]


def _is_saved(node: fx.Node, size: str | None) -> bool:
    """Whether the backward graph keeps a value whatever is repeated among the arrays of this size."""
    readers = [reader for reader in _readers(node) if _is_backward(reader)]
    is_step = node.target in ELEMENTWISE and _size(node) == size
    return any(not is_step or reader.target not in ELEMENTWISE for reader in readers)


def _steps(node: fx.Node, size: str | None, found: dict[fx.Node, None]) -> bool:
    """Whether a value follows element-wise from saved ones. The steps are added to `found` in order.

    No other tensor may be saved, since the user is free to change such a one before the backward pass.
    """
    if node in found or _size(node) is None or (node.target not in ALIASES and _is_saved(node, size)):
        return True
    if _size(node) != size or not (node.target in ELEMENTWISE or node.target in ALIASES):
        return False
    if not all(_steps(source, size, found) for source in node.all_input_nodes):
        return False
    found[node] = None
    return len(found) <= _MOST_STEPS


def repeat_formulas(graph: fx.Graph) -> None:
    """In a joint graph, give the element-wise backward nodes copies of the element-wise forward ones that they read."""
    repeated: dict[fx.Node, dict[fx.Node, None]] = {}
    for node in [node for node in graph.nodes if _is_backward(node) and node.target in ELEMENTWISE]:
        for source in node.all_input_nodes:
            maker, found = original(source), dict[fx.Node, None]()
            if not _is_backward(maker) and _steps(source, _size(node), found) and maker in found:
                repeated.setdefault(node, {}).update(found)
    copies: dict[fx.Node, fx.Node] = {}
    for node, steps in repeated.items():
        with graph.inserting_before(node):
            for step in [step for step in steps if step not in copies]:
                copies[step] = graph.node_copy(step, lambda source: copies.get(source, source))
                copies[step].meta["partitioner_tag"] = "is_backward"
        for source in [source for source in node.all_input_nodes if source in steps]:
            node.replace_input_with(source, copies[source])
    graph.eliminate_dead_code()
