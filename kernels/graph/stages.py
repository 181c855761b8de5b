"""Cutting a graph into stages, each of which becomes one plan, and the framework's calls between them."""

import collections
from collections.abc import Collection
from typing import NamedTuple

from .ir import Graph, Node, Value
from .nodes import Foreign
from .views import Assemble

# A stage allocates all its results first, and frees its inputs last. Where the graph can free much, as a backward pass
# can, a stage therefore ends once its results and spent inputs have this share of those bytes, and at least so many.
_SHARE, _LEAST_BYTES = 10, 8 << 20


class Stage(NamedTuple):
    nodes: list[Node]  # with the views that they read
    inputs: list[Value]
    outputs: list[Value]


def _is_copy(node: Node) -> bool:
    return isinstance(node.op, Assemble) and node.op.strides is not None


def _with_early_copies(nodes: list[Node]) -> list[Node]:
    """The nodes, with each copy of what our kernels make right behind its maker, which can then write it in place."""
    places = {node: place for place, node in enumerate(nodes)}

    def place(node: Node) -> int:
        maker = node.inputs[0].base.node if _is_copy(node) else None
        return places[node if maker is None or isinstance(maker.op, Foreign) or maker.op.is_view else maker]

    return sorted(nodes, key=place)


def _runs(graph: Graph, most_bytes: float) -> list[Node | list[Node]]:
    """The framework's calls and the runs of our nodes. A call goes before or after a run sooner than cut it."""
    order: list[Node | list[Node]] = []
    run: list[Node] = []
    postponed: list[Node] = []
    makers: dict[Value, list[Node]] = {}  # for the values that the open run or a postponed call makes
    outputs, held, nodes = {value.base for value in graph.outputs}, 0, _with_early_copies(graph.nodes)
    last_readers = {value.base: node for node in nodes for value in node.reads if value.base.node is None}
    for node in nodes:
        if node.op.is_view:
            continue
        awaited = [makers[value.base] for value in node.reads if value.base in makers]
        if not isinstance(node.op, Foreign):
            if (held > most_bytes and not _is_copy(node)) or any(group is postponed for group in awaited):
                order += run, *postponed
                run, postponed, makers, held = [], [], {}, 0
            group = run
            held += sum(value.nbytes for value in node.outputs if value in outputs)
            held += sum(value.base.nbytes for value in node.reads if last_readers.get(value.base) is node)
        elif awaited or (postponed and node.op.has_effects):
            group = postponed
        else:
            order.append(node)
            continue
        group.append(node)
        makers |= dict.fromkeys(node.outputs, group)
    return [step for step in (*order, run, *postponed) if step]


def _stage(run: list[Node], wanted: Collection[Value]) -> Stage:
    """`wanted` are the values that the graph returns or that other steps read."""
    nodes: list[Node] = []
    inputs: list[Value] = []
    known: set[Value] = set()

    def provide(value: Value) -> None:
        if value in known:
            return
        if value.node and value.op.is_view:
            add(value.node)
        else:
            inputs.append(value)
            known.add(value)

    def add(node: Node) -> None:
        for value in node.reads:
            provide(value)
        nodes.append(node)
        known.update(node.outputs)

    for node in run:
        add(node)
    for value in wanted:
        provide(value)
    return Stage(nodes, inputs, [*wanted])


def split(graph: Graph, freeable_bytes: int = 0) -> list[Node | Stage]:
    """The steps of a graph. Its inputs hold `freeable_bytes` that nothing else refers to."""
    order = _runs(graph, max(freeable_bytes // _SHARE, _LEAST_BYTES) if freeable_bytes else float("inf"))
    runs = [[step] if isinstance(step, Node) else step for step in order]
    makers = {value: number for number, run in enumerate(runs) for node in run for value in node.outputs}
    wanted = collections.defaultdict[int | None, dict[Value, None]](dict)
    for value in graph.outputs:
        wanted[makers.get(value.base)][value] = None
    for number, run in enumerate(runs):
        for base in (value.base for node in run for value in node.reads):
            if makers.get(base) != number:
                wanted[makers.get(base)][base] = None
    return [step if isinstance(step, Node) else _stage(step, wanted[number]) for number, step in enumerate(order)]
