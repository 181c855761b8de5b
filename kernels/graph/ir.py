"""A graph: nodes that each apply an operation to values. No value is ever changed, and none has a layout yet."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.views import Slot, View
from hotloop.kernels.formulas import tracing


@functools.lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape, dtype: Any) -> bool:
    view: Any = View(Slot(None), shape, strides, dtype)
    return layout.is_dense(view, layout.order_of(view))


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in a graph. One with no dtype is any object that only the caller's framework understands."""

    shape: Shape
    dtype: Any
    strides: Shape | None = None  # in bytes; known from the start only for an array that comes from the framework
    is_frozen: bool = False  # whether it depends on nothing but weights of which a snapshot is taken
    is_packed: bool = False  # whether it is given in the forms that its readers pack
    node: "Node | None" = None  # which makes it, unless it is an input of the graph
    uses: int = 0  # by nodes, and as an output of the graph

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is None else self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its strides, which must be known, leave no gaps and give each element a place of its own."""
        return _is_dense(self.shape, self.strides, self.dtype)

    @property
    def op(self) -> Any:
        return self.node and self.node.op

    @property
    def sources(self) -> tuple[Any, ...]:
        """The inputs of its node."""
        return self.node.inputs if self.node else ()

    @property
    def base(self) -> "Value":
        """The value of which this one is a view, or else itself."""
        return node.inputs[0].base if (node := self.node) and node.op.is_view and node.inputs else self


class Memory(Protocol):
    """What an operation asks for the views of its results."""

    def empty(self, value: Value, order: Order, adapts: bool = False) -> Any:
        """Memory in this order, which may have gaps. If the operation `adapts`, it may get another order."""

    def is_needed(self, value: Value) -> bool: ...

    def constant(self, array: Array) -> Any:
        """The view of an array that has no axes."""


class Op:
    """What a node does. Each kind is a frozen dataclass, so equal operations on equal values give equal results."""

    is_view: ClassVar[bool] = False  # whether it computes nothing, so that each stage that needs it repeats it
    weights: tuple[int, ...] = ()  # the inputs that a snapshot should pack
    has_effects: bool = False  # such as drawing random numbers; such nodes keep their order, and none is dropped
    may_be_kept: bool = True  # whether a snapshot may keep its results, which it must not if a user gets them

    def reads_gaps(self, index: int) -> bool:
        """Whether the input with this number may be a slice of a larger array, without being copied for it."""
        return False

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        """Add the steps for the views of the inputs, and return the views of the outputs."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: Any
    inputs: tuple[Any, ...]  # values, and None for an optional one that is left out
    outputs: tuple[Value, ...]

    @property
    def reads(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]


class Formula:
    """An element-wise function as it was traced. It can be called within other formulas, and compared."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        self._arguments = tracing.arguments(count)
        self._result = tracing.real(function(*self._arguments))
        self.source = tracing.source([self._result], {})

    def __call__(self, *values: Any) -> Any:
        pairs = zip(self._arguments, values, strict=True)
        return tracing.substituted(self._result, {argument.serial: tracing.real(value) for argument, value in pairs})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Formula):
            return False
        return self.source == other.source and len(self._arguments) == len(other._arguments)

    def __hash__(self) -> int:
        return hash(self.source)

    def __len__(self) -> int:
        """The number of lines in its source."""
        return self.source.count("\n")


class Graph:
    """Nodes in an order in which they can run."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []

    def input(self, value: Value) -> Value:
        self.inputs.append(value)
        return value

    def add(self, op: Op, inputs: Iterable[Value | None], outputs: Iterable[Value]) -> tuple[Value, ...]:
        self.nodes.append(node := Node(op, tuple(inputs), tuple(outputs)))
        frozen = set()
        for value in node.reads:
            value.uses += 1
            if (maker := value.node) is None or maker.inputs or not maker.op.is_view:  # it is no number
                frozen.add(value.is_frozen)
        is_frozen = op.may_be_kept and frozen == {True}
        for value in node.outputs:
            value.node, value.is_frozen = node, is_frozen
        return node.outputs

    def apply(self, op: Op, inputs: Sequence[Any], shape: Shape, dtype: Any = None) -> Value:
        """Add a node with one result, which by default has the dtype of the first input."""
        return self.add(op, inputs, [Value(tuple(shape), inputs[0].dtype if dtype is None else dtype)])[0]

    def prune(self) -> None:
        """Drop the nodes that nothing needs, and count each value's uses afresh."""
        self.nodes = needed_nodes(self.nodes, self.outputs)
        for value in self.inputs:
            value.uses = 0
        for node in self.nodes:
            for value in node.outputs:
                value.uses = 0
            for value in node.inputs:
                if value is not None:
                    value.uses += 1
        for value in self.outputs:
            value.uses += 1

    def rewrite(self, rule: Callable[["Graph", Node], Sequence[Value] | None]) -> None:
        """Offer each node in turn to a rule, which may add others and return the values that replace its outputs."""
        nodes, self.nodes, replaced = self.nodes, [], dict[Any, Any]()
        for node in nodes:
            if replaced:
                node.inputs = tuple(map(replaced.get, node.inputs, node.inputs))
            if (values := rule(self, node)) is None:
                self.nodes.append(node)
                continue
            for old, new in zip(node.outputs, values, strict=True):
                replaced[old], new.uses = new, new.uses + old.uses
            _release(node)
        if len(replaced) or len(self.nodes) != len(nodes):
            self.outputs = [replaced.get(value, value) for value in self.outputs]
            self.prune()


def _release(node: Node) -> None:
    """Take a replaced node out of the counts of uses, and with it the nodes that only it needed."""
    for value in node.reads:
        value.uses -= 1
        if value.node and not (value.op.has_effects or any(output.uses for output in value.node.outputs)):
            _release(value.node)


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that lead to the outputs or have effects, in their order."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.op.has_effects or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]
