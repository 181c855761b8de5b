"""The record of a computation, and the one walk back through it, for the tape's operations and a network's nodes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.core import checks
from hotloop.kernels.ops import mapping

_serial = itertools.count()


class Node:
    """A value, or a tuple of them, that remembers how it was made.

    `pull` is its vjp (vector-Jacobian product): `pull(gradient, needs)` gives the gradient of each parent that needs
    one, or None. A node with an `effect` is a layer's pass, whose vjp writes the gradients of the layer's parameters,
    and so is called even if no parent needs anything.
    """

    __slots__ = "effect", "parents", "pull", "serial", "tracked", "value"

    def __init__(
        self, value: Any, parents: Sequence[Any] = (), pull: Callable[[Any, list[bool]], Any] | None = None,
        tracked: bool = False, effect: bool = False,
    ) -> None:  # fmt: skip
        if hasattr(value, "mask"):
            value = checks.plain("x", value)
        followed = [parent if isinstance(parent, Node) and parent.tracked else None for parent in parents]
        self.value, self.serial, self.effect = value, next(_serial), effect
        self.tracked: bool = tracked or effect or any(parent is not None for parent in followed)
        self.parents, self.pull = (followed, pull) if self.tracked else ([], None)


def added(a: Any, b: Any) -> Any:
    """The sum of two gradients, where None is zero. Neither is changed: another consumer may hold it too."""
    if a is None or b is None:
        return b if a is None else a
    return tuple(map(added, a, b)) if isinstance(a, tuple) else mapping.evaluate(lambda a, b: a + b, a, b)


def _ancestors(results: Sequence[Node]) -> list[Node]:
    """The nodes that these results were made from, themselves included, in the order in which they were made."""
    found, pending = dict[int, Node](), list[Node | None](results)
    while pending:
        if (node := pending.pop()) is not None and node.serial not in found:
            found[node.serial] = node
            pending += node.parents
    return [found[serial] for serial in sorted(found)]


def gradients(results: Sequence[Node], upstreams: Sequence[Any], targets: Sequence[Node] = ()) -> list[Any]:
    """The gradient at each target, or None if no result depends on it. `upstreams` are the gradients at the results.

    The walk uses the record up: each node lets go of its vjp, so that the arrays which that holds can be used again.
    """
    wanted, steps = {target.serial for target in targets}, []
    for node in _ancestors(results):
        needs = [parent is not None and parent.serial in wanted for parent in node.parents]
        if node.effect or any(needs):
            wanted.add(node.serial)
            steps.append((node, needs))
    totals = {result.serial: upstream for result, upstream in zip(results, upstreams, strict=True)}
    while steps:
        node, needs = steps.pop()
        vjp, node.pull = node.pull, None
        if vjp is None or node.serial not in totals:
            continue
        for parent, needed, gradient in zip(node.parents, needs, vjp(totals.pop(node.serial), needs), strict=True):
            if needed and parent is not None and gradient is not None:
                totals[parent.serial] = added(totals.get(parent.serial), gradient)
    return [totals.get(target.serial) for target in targets]
