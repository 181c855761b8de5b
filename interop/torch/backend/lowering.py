"""From a graph of ATen's operators, and the inputs of one call, to a graph of `kernels.graph`.

Each node can have two values. *Ours* has whatever layout the compiler finds best. *PyTorch's* is a tensor with the
strides that were traced, which is made only for a node that PyTorch runs, or for an output. It is a copy of ours if
our kernels *compute* the node. A view, a constant or a mask is instead *repeated* by PyTorch, from its own values.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Graph, Value
from hotloop.kernels.graph.nodes import Foreign

from ..precision import DTYPES
from . import aliasing, foreign, tensors
from .rules import RULES, Rule, Site
from .sizes import SYMBOLIC, Sizes, is_open


class Interface(NamedTuple):
    """What AOTAutograd expects of a graph's inputs and outputs."""

    kind: str  # "inference", "forward" or "backward"
    frozen: Collection[int] = ()  # the inputs of which a snapshot is taken
    narrow_dtype: Any = None  # in which that keeps the matrices of float32 products, if the user has asked for one
    visible: int | None = None  # how many outputs the user gets; the others are saved for our backward graph
    primals: Sequence[Any] = ()  # of a backward graph: the fake tensors whose gradients its outputs are
    open_symbols: Collection[Any] = ()  # the sizes that may differ between two runs of one program


class Placement(NamedTuple):
    """Where one of a graph's operators runs."""

    name: str
    operator: str
    reason: str | None  # why it runs on PyTorch, if it does


def _has_several_results(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), tuple | list)


def _traced_results(node: fx.Node) -> list[Any]:
    return [*node.meta["val"]] if _has_several_results(node) else [node.meta.get("val")]


def _used_results(node: fx.Node) -> dict[int, Tensor]:
    """By their numbers, the fake tensors for those of a node's results that something reads."""
    numbers = {user.args[1] for user in node.users if user.users} if _has_several_results(node) else {0}
    return {i: result for i, result in enumerate(_traced_results(node)) if i in numbers and result is not None}


def _has_tensors(traced: Any) -> bool:
    return any(map(_has_tensors, traced)) if isinstance(traced, tuple | list) else isinstance(traced, Tensor)


def _is_readable(value: Value, dtype: Any, rule: Rule) -> bool:
    """Whether a rule whose result has this dtype takes a value as it is."""
    if value.dtype is None:
        return False
    return widened(value.dtype) == widened(dtype) if rule.mixes else value.dtype == dtype


def _obstacle(graph: fx.Graph, inputs: Sequence[Any]) -> str | None:
    """Why our kernels can run no part of a graph, if that is so."""
    if any(isinstance(given, FakeTensor) for given in inputs):
        return "the graph takes fake tensors, which have no memory"
    return "the graph changes a tensor in place" if aliasing.writes_in_place(graph) else None


class Lowering:
    """`graph` is the result. With a `refusal`, which says why, PyTorch runs all nodes."""

    def __init__(
        self, module: fx.GraphModule, interface: Interface, inputs: Sequence[Any], refusal: str | None = None
    ) -> None:
        self.graph, self.placements = Graph(), list[Placement]()
        placeholders = module.graph.find_nodes(op="placeholder")
        self._sizes = Sizes([node.meta.get("val") for node in placeholders], inputs, interface.open_symbols)
        self._open_symbols = interface.open_symbols
        self._returned = aliasing.returned_nodes(module.graph)
        self._refusal = _obstacle(module.graph, inputs) or refusal
        self._ours: dict[fx.Node, Any] = {}  # a value, a number that is known, or a list of values
        self._theirs: dict[fx.Node, Any] = {}
        self._computed: dict[fx.Node, Collection[Tensor]] = {}  # with the fake tensors of all its operator's results
        self._converted: dict[tuple[fx.Node, Any], Value] = {}
        for number, (node, given) in enumerate(zip(placeholders, inputs, strict=True)):
            self._take_input(node, given, number in interface.frozen and self._refusal is None)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._ours[node] = self._theirs[node] = foreign.attribute(self.graph, module, node, self._traced(node))
            elif node.op == "call_function":
                self._lower(node)
        results = tree_leaves(module.graph.output_node().args[0])
        primals = interface.primals if len(interface.primals) == len(results) else [None] * len(results)
        for number, (result, primal) in enumerate(zip(results, primals, strict=True)):
            is_saved = interface.visible is not None and number >= interface.visible
            self.graph.outputs.append(self._output(result, is_saved, primal))

    def _traced(self, node: fx.Node) -> Value:
        """A new value with the layout that was traced for a node."""
        return self._sizes.value(node.meta.get("val"))

    # Inputs and outputs.

    def _take_input(self, node: fx.Node, given: Any, is_frozen: bool) -> None:
        value = self.graph.input(self._traced(node))
        is_known = isinstance(traced := node.meta.get("val"), SYMBOLIC) and not is_open(traced, self._open_symbols)
        self._ours[node] = given if is_known else value
        if value.dtype is None or not tensors.fits(given, value.shape, tensors.TO_TORCH[value.dtype]):
            value.dtype, self._theirs[node] = None, self._ours[node]
            return
        strides = tuple([step * given.itemsize for step in given.stride()])
        if strides == value.strides:  # which is unusual for what our forward graph has saved
            self._theirs[node] = value
        value.strides = strides
        value.is_frozen = is_frozen and value.is_dense and node not in self._returned

    def _output(self, node: Any, is_saved: bool, primal: Any) -> Value:
        """Our backward graph reads any layout. A gradient gets that of its tensor, or autograd would copy it."""
        ours = self._ours[node] if isinstance(node, fx.Node) else node
        if not isinstance(ours, Value):
            return foreign.constant(self.graph, ours)
        if ours.base.node and not isinstance(ours.base.op, Foreign) and node.meta["val"].dtype in DTYPES:
            if is_saved and not ours.base.op.is_view:
                return ours
            like = self._sizes.value(primal)
            if like.dtype is ours.dtype and like.shape == ours.shape and like.is_dense:
                return self._copy(node, like)
        return self._pytorchs(node)

    # PyTorch's values.

    def _copy(self, node: fx.Node, like: Value) -> Value:
        return build.copy(self.graph, self._ours[node], like.strides or (), node not in self._returned)

    def _pytorchs(self, node: fx.Node) -> Any:
        if node not in self._theirs:
            if node.op == "placeholder":
                self._theirs[node] = foreign.restrided(self.graph, self._ours[node], self._traced(node))
            elif node in self._computed and all(map(self._sizes.fills_its_memory, self._computed[node])):
                # A write to a slice gives a result that lies within more memory, which only PyTorch can reproduce.
                self._theirs[node] = self._copy(node, self._traced(node))
            elif node.target is operator.getitem:
                self._theirs[node] = self._pytorchs(node.args[0])[node.args[1]]
            else:
                self._leave_to_pytorch(node)
        return self._theirs[node]

    def _stand_in(self, node: fx.Node) -> Any:
        """A tensor with a node's traced layout and any values, so that its reader need not wait for our kernels."""
        like = self._traced(node)
        return self._pytorchs(node) if like.dtype is None else foreign.blank(self.graph, like)

    def _leave_to_pytorch(self, node: fx.Node, reason: str | None = None) -> Any:
        unread = node.args[0] if node.target in foreign.READ_NO_VALUES else None
        arguments = map_arg((node.args, node.kwargs), lambda x: self._stand_in(x) if x is unread else self._pytorchs(x))
        results = [*map(self._sizes.value, _traced_results(node))]
        self._theirs[node] = foreign.call(self.graph, node, arguments, results, node in self._returned, reason)
        return self._theirs[node]

    # Our values.

    def _lower(self, node: fx.Node) -> None:
        traced, source = node.meta.get("val"), node.args[0] if node.args else None
        if isinstance(traced, SYMBOLIC) and (number := self._sizes.number(traced)) is not None:
            self._ours[node] = self._theirs[node] = number
        elif node.target is operator.getitem and isinstance(self._ours.get(source), list):
            self._ours[node] = self._ours[source][node.args[1]]
            if source in self._computed and self._ours[node] is not None:
                self._computed[node] = self._computed[source]
        else:
            rule = RULES.get(node.target)
            if reason := self._refusal or self._try(rule, node):
                self._ours[node] = self._leave_to_pytorch(node, reason)
            if not (rule and rule.is_repeated) and _has_tensors(traced):
                self.placements.append(Placement(node.name, foreign.operator_name(node), reason))

    def _try(self, rule: Rule | None, node: fx.Node) -> str | None:
        """Lower a node by its rule, or else tell why not."""
        if rule is None:
            is_ours = getattr(node.target, "namespace", None) == "hotloop"
            return "it launches its own kernels, outside the graph" if is_ours else "hotloop has no kernel for it"
        if any(is_open(part.meta.get("val"), self._open_symbols) for part in (node, *node.all_input_nodes)):
            return "its size follows a growing cache, so it is called on its own"
        try:
            site = self._site(rule, node)
            args, options = map_arg((node.args, node.kwargs), lambda x: self._operand(x, site.dtype, rule))
            made = rule.function(site, *args, **options)
        except (TypeError, ValueError) as error:
            return str(error) or repr(error)
        values = [*made] if _has_several_results(node) else [made]
        values += [None] * (len(_traced_results(node)) - len(values))
        used = _used_results(node)
        for index, result in used.items():
            if values[index] is None or values[index].shape != self._sizes.numbers(result.shape):
                return f"its result number {index} is used, which hotloop's kernel does not give"
            if result.dtype in DTYPES:
                values[index] = build.converted(self.graph, values[index], DTYPES[result.dtype])
        self._ours[node] = values if _has_several_results(node) else values[0]
        if not rule.is_repeated:
            self._computed[node] = used.values()
        return None

    def _site(self, rule: Rule, node: fx.Node) -> Site:
        first = next((result for result in _traced_results(node) if isinstance(result, Tensor)), None)
        if first is None or first.device.type != "cpu" or first.layout is not torch.strided:
            raise TypeError("its result is no ordinary tensor on the CPU")
        dtype = DTYPES.get(first.dtype)
        if first.dtype is torch.bool and rule.is_repeated:  # we hold a mask as zeros and ones
            dtypes = (getattr(self._ours[source], "dtype", None) for source in node.all_input_nodes)
            dtype = next((found for found in dtypes if found is not None), None)
        if dtype is None:
            raise TypeError(f"{first.dtype} is not supported")
        if (shape := self._sizes.numbers(first.shape)) is None or 0 in shape:
            raise ValueError("its result is empty, or has a size that depends on the data")
        return Site(self.graph, node, shape, dtype, self._sizes)

    def _operand(self, node: fx.Node, dtype: Any, rule: Rule) -> Any:
        """Our value of a node, for a rule that computes in `dtype`. PyTorch converts a mask or an integer to that."""
        ours, traced = self._ours[node], node.meta.get("val")
        integer = tensors.INTEGERS.get(traced.dtype) if rule.takes_integers and isinstance(traced, Tensor) else None
        if not isinstance(ours, Value) or (integer is None and _is_readable(ours, dtype, rule)):
            return ours
        if not isinstance(traced, Tensor):
            raise TypeError("it takes a number that depends on the data")
        shape = self._sizes.numbers(traced.shape) if traced.layout is torch.strided else None
        if shape is None or 0 in shape or traced.device.type != "cpu":
            raise TypeError("it takes a tensor that is empty, sparse, not on the CPU or of a size that depends on data")
        if traced.is_neg():
            raise TypeError("it takes a tensor that is negated lazily")
        if integer is not None:
            if (node, integer) not in self._converted:
                strides: Any = self._sizes.numbers(traced.stride())
                self._converted[node, integer] = foreign.typed(
                    self.graph, self._pytorchs(node), shape, strides, integer
                )
            return self._converted[node, integer]
        if not rule.promotes or traced.is_complex():
            raise TypeError(f"it takes a tensor of {traced.dtype}")
        dtype = dtype if shape else widened(dtype)  # a scalar keeps its precision
        if (node, dtype) not in self._converted:
            self._converted[node, dtype] = foreign.converted(self.graph, self._pytorchs(node), shape, dtype)
        return self._converted[node, dtype]


def freeable_bytes(interface: Interface, graph: Graph) -> int:
    """About how much of the inputs' memory only the call refers to: that of the tensors which were saved for it."""
    return sum(value.nbytes for value in graph.inputs) if interface.kind == "backward" else 0
