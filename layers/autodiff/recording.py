"""The reverse-mode tape: values that remember how they were made, and the walk back through them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.core import checks
from hotloop.kernels.ops import mapping

_serial = itertools.count()


class Node:
    """A value, or a tuple of them. `pull(gradient, needs)` gives the gradient of each parent that is needed, or None.

    A node with an `effect` is a layer's pass, whose `pull` writes that layer's gradients: it is always called.
    """

    __slots__ = "effect", "parents", "pull", "serial", "tracked", "value"

    def __init__(
        self, value: Any, parents: Sequence[Any] = (), pull: Callable[[Any, list[bool]], Any] | None = None,
        tracked: bool = False, effect: bool = False,
    ) -> None:  # fmt: skip
        if hasattr(value, "mask"):
            value = checks.plain("x", value)
        own = [parent if isinstance(parent, Node) and parent.tracked else None for parent in parents]
        self.value, self.serial, self.effect = value, next(_serial), effect
        self.tracked: bool = tracked or effect or any(parent is not None for parent in own)
        self.parents, self.pull = (own, pull) if self.tracked else ([], None)


def added(a: Any, b: Any) -> Any:
    """The sum of two gradients, where None is zero. Neither is changed: another consumer may hold it too."""
    if a is None or b is None:
        return b if a is None else a
    return tuple(map(added, a, b)) if isinstance(a, tuple) else mapping.evaluate(lambda a, b: a + b, a, b)


def gradients(result: Node, upstream: Any, targets: Sequence[Node]) -> list[Any]:
    """For each target, or None if the result does not depend on it."""
    found, pending = dict[int, Node](), [result]
    while pending:
        node = pending.pop()
        if found.setdefault(node.serial, node) is node and node.pull is not None:
            pending += [parent for parent in node.parents if parent is not None and parent.serial not in found]
    nodes, wanted = [found[serial] for serial in sorted(found)], {target.serial for target in targets}
    for node in nodes:
        if node.effect or any(parent is not None and parent.serial in wanted for parent in node.parents):
            wanted.add(node.serial)
    totals = {result.serial: upstream}
    for node in reversed(nodes):
        if node.pull is None or node.serial not in wanted or (total := totals.pop(node.serial, None)) is None:
            continue
        needs = [parent is not None and parent.serial in wanted for parent in node.parents]
        for parent, needed, gradient in zip(node.parents, needs, node.pull(total, needs), strict=True):
            if needed and parent is not None:
                totals[parent.serial] = added(totals.get(parent.serial), gradient)
    return [totals.get(target.serial) for target in targets]
