"""From a graph of ATen's operators, and the inputs of one call, to a graph of `kernels.graph`.

Each node can have two values. *Ours* has whatever layout the compiler finds best. *PyTorch's* is a tensor with the
strides that were traced, which is made only for a node that PyTorch runs, or for an output.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from hotloop.kernels.core.strides import dense_strides
from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Graph, Value
from hotloop.kernels.graph.nodes import Foreign

from . import tensors
from .rules import RULES, Rule, Site
from .sizes import SYMBOLIC, Sizes

aten = torch.ops.aten
_UNDECLARED_VIEWS = aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default


class Interface(NamedTuple):
    """What AOTAutograd expects of a graph's inputs and outputs."""

    kind: str  # "inference", "forward" or "backward"
    frozen: Collection[int] = ()  # the inputs of which a snapshot is taken
    visible: int | None = None  # how many outputs the user gets; the others are saved for our backward graph
    primals: Sequence[Any] = ()  # of a backward graph: the fake tensors whose gradients its outputs are


class Placement(NamedTuple):
    """Where one of a graph's operators runs."""

    name: str
    operator: str
    reason: str | None  # why it runs on PyTorch, if it does


def _is_view(node: fx.Node) -> bool:
    """Whether a node's result may share memory with an argument."""
    schema = getattr(node.target, "_schema", None)
    return schema is None or node.target in _UNDECLARED_VIEWS or any(result.alias_info for result in schema.returns)


def _returned(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory a caller may get, and then change."""
    found, pending = set(), graph.output_node().all_input_nodes
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes if _is_view(node) else []
    return found


def _has_no_gaps(value: Value) -> bool:
    strides = value.strides or ()
    order = tuple(sorted(range(value.ndim), key=lambda axis: -strides[axis]))
    dense = dense_strides(value.shape, order, value.dtype.itemsize)
    return all(n == 1 or a == b for n, a, b in zip(value.shape, strides, dense, strict=True))


def _attribute(module: fx.GraphModule, name: str) -> tuple[Any]:
    return (operator.attrgetter(name)(module),)


@dataclasses.dataclass(frozen=True)
class _Input:
    """Among a node's arguments, the place of one that is known only at run time."""

    number: int


def _filled(template: Any, given: Sequence[Any]) -> Any:
    if type(template) is _Input:
        return given[template.number]
    if isinstance(template, list):
        return [_filled(part, given) for part in template]
    if isinstance(template, tuple | dict):  # which only a higher-order operator takes
        return map_aggregate(template, lambda part: _filled(part, given))
    return template


def _call(target: Any, args: Any, options: Any, is_sequence: bool, *given: Any) -> Any:
    """PyTorch's results for a node's run-time inputs."""
    result = target(*[_filled(arg, given) for arg in args], **{k: _filled(v, given) for k, v in options.items()})
    return result if is_sequence else (result,)


class Lowering:
    """`graph` is the result. With a `refusal`, which says why, PyTorch runs all nodes."""

    def __init__(
        self, module: fx.GraphModule, interface: Interface, inputs: Sequence[Any], refusal: str | None = None
    ) -> None:
        self.graph, self.placements = Graph(), list[Placement]()
        placeholders = module.graph.find_nodes(op="placeholder")
        self._sizes = Sizes([node.meta.get("val") for node in placeholders], inputs)
        self._returned, self._refusal = _returned(module.graph), refusal
        self._ours: dict[fx.Node, Any] = {}  # a value, a number that is known, or a list of values
        self._theirs: dict[fx.Node, Any] = {}
        self._computed: set[fx.Node] = set()  # by our kernels; PyTorch repeats the views and masks that it needs
        self._converted: dict[tuple[fx.Node, Any], Value] = {}
        if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes):
            self._refusal = "the graph changes a tensor in place"
        for number, (node, given) in enumerate(zip(placeholders, inputs, strict=True)):
            self._take_input(node, given, number in interface.frozen and self._refusal is None)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                op = Foreign(functools.partial(_attribute, module, node.target), node.name, may_be_kept=False)
                self._ours[node] = self._theirs[node] = self.graph.add(op, [], [self._value(node.meta.get("val"))])[0]
            elif node.op == "call_function":
                self._lower(node)
        results = tree_leaves(module.graph.output_node().args[0])
        primals = interface.primals if len(interface.primals) == len(results) else [None] * len(results)
        for number, (result, primal) in enumerate(zip(results, primals, strict=True)):
            is_saved = interface.visible is not None and number >= interface.visible
            self.graph.outputs.append(self._output(result, is_saved, primal))

    # Values.

    def _value(self, traced: Any) -> Value:
        """A new value with a fake tensor's layout. It has no dtype unless our kernels can read it."""
        if isinstance(traced, Tensor) and traced.layout is torch.strided and traced.device.type == "cpu":
            dtype, shape = tensors.TO_NUMPY.get(traced.dtype), self._sizes.numbers(traced.shape)
            strides = self._sizes.numbers(traced.stride())
            if dtype is not None and shape is not None and strides is not None and 0 not in shape:
                return Value(shape, dtype, tuple([stride * dtype.itemsize for stride in strides]))
        return Value((), None)

    def _take_input(self, node: fx.Node, given: Any, is_frozen: bool) -> None:
        value: Any = self.graph.input(self._value(traced := node.meta.get("val")))
        self._ours[node] = given if isinstance(traced, SYMBOLIC) else value
        if value.dtype is not None and (given.shape != value.shape or given.dtype is not tensors.TO_TORCH[value.dtype]):
            value.dtype = None
        dtype: Any = value.dtype
        if dtype is None or (strides := tuple([n * given.itemsize for n in given.stride()])) == value.strides:
            self._theirs[node] = self._ours[node]
            value.is_frozen = (
                is_frozen and value.dtype is not None and _has_no_gaps(value) and node not in self._returned
            )
        else:  # which is usual for what our forward graph has saved
            value.strides = strides

    def _pytorchs(self, node: fx.Node) -> Any:
        if node not in self._theirs:
            if node.op == "placeholder":
                like = self._value(node.meta["val"])
                strides = tensors.in_elements(like.strides or (), like.dtype)
                op = Foreign(lambda tensor: (tensors.restrided(tensor, strides),), node.name)
                self._theirs[node] = self.graph.add(op, [self._ours[node]], [like])[0]
            elif node in self._computed:
                self._theirs[node] = self._copy(node, self._value(node.meta["val"]).strides)
            elif node.target is operator.getitem:
                self._theirs[node] = self._pytorchs(node.args[0])[node.args[1]]
            else:
                self._leave_to_pytorch(node)
        return self._theirs[node]

    def _copy(self, node: fx.Node, strides: Any) -> Value:
        return build.copy(self.graph, self._ours[node], strides, node not in self._returned)

    def _output(self, node: Any, is_saved: bool, primal: Any) -> Value:
        """Our backward graph reads any layout. A gradient gets that of its tensor, or autograd would copy it."""
        ours = self._ours[node] if isinstance(node, fx.Node) else node
        if isinstance(ours, Value) and ours.base.node and not isinstance(ours.base.op, Foreign):
            is_real = node.meta["val"].dtype in tensors.TO_NUMPY
            if is_saved and is_real and not ours.base.op.is_view:
                return ours
            like = self._value(primal)
            if is_real and like.dtype is not None and like.shape == ours.shape and _has_no_gaps(like):
                return self._copy(node, like.strides)
        result = self._pytorchs(node) if isinstance(ours, Value) else ours
        if isinstance(result, Value):
            return result
        return self.graph.add(Foreign(lambda: (result,), None), [], [Value((), None)])[0]

    # Nodes.

    def _lower(self, node: fx.Node) -> None:
        traced, source = node.meta.get("val"), node.args[0] if node.args else None
        if isinstance(traced, SYMBOLIC) and (number := self._sizes.number(traced)) is not None:
            self._ours[node] = self._theirs[node] = number
        elif node.target is operator.getitem and isinstance(self._ours.get(source), list):
            self._ours[node] = self._ours[source][node.args[1]]
            if source in self._computed and self._ours[node] is not None:
                self._computed.add(node)
        else:
            rule, reason = RULES.get(node.target), self._refusal
            if rule is None:
                reason = reason or "hotloop has no kernel for it"
            elif reason is None:
                try:
                    self._apply(rule, node)
                except (TypeError, ValueError) as error:
                    reason = str(error)
            if reason is not None:
                self._ours[node] = self._leave_to_pytorch(node)
            if not (rule and rule.is_repeated) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(traced)):
                name = getattr(node.target, "overloadpacket", node.target).__name__
                self.placements.append(Placement(node.name, name, reason))

    def _apply(self, rule: Rule, node: fx.Node) -> None:
        """Lower a node by its rule, or raise an error that says why not."""
        traced = node.meta.get("val")
        results = [*traced] if isinstance(traced, tuple | list) else [traced]
        first = next((result for result in results if isinstance(result, Tensor)), None)
        if first is None or first.device.type != "cpu" or first.layout is not torch.strided:
            raise TypeError("its result is no ordinary tensor on the CPU")
        dtype = tensors.TO_NUMPY.get(first.dtype)
        if first.dtype is torch.bool and rule.is_repeated:  # we hold a mask as zeros and ones
            dtypes = (getattr(self._ours[source], "dtype", None) for source in node.all_input_nodes)
            dtype = next((found for found in dtypes if found is not None), None)
        if dtype is None:
            raise TypeError(f"{first.dtype} is not supported")
        shapes = [self._sizes.numbers(result.shape) if isinstance(result, Tensor) else None for result in results]
        if (shape := self._sizes.numbers(first.shape)) is None or 0 in shape:
            raise ValueError("its result is empty, or has a size that depends on the data")
        args, options = map_arg((node.args, node.kwargs), lambda source: self._operand(source, dtype, rule.promotes))
        made = rule.function(Site(self.graph, node, shape, dtype, self._sizes), *args, **options)
        values = [*made] if isinstance(traced, tuple | list) else [made]
        values += [None] * (len(results) - len(values))
        used = {user.args[1] for user in node.users if user.users} if isinstance(traced, tuple | list) else {0}
        for index in [index for index in range(len(results)) if index in used and results[index] is not None]:
            if values[index] is None or values[index].shape != shapes[index]:
                raise ValueError(f"its result number {index} is used, which hotloop's kernel does not give")
            if not rule.is_repeated and not ((like := self._value(results[index])).dtype and _has_no_gaps(like)):
                raise ValueError("its result has gaps in memory")
        self._ours[node] = values if isinstance(traced, tuple | list) else made
        if not rule.is_repeated:
            self._computed.add(node)

    def _operand(self, node: fx.Node, dtype: Any, promotes: bool) -> Any:
        """Our value of a node, for a rule that computes in `dtype`. PyTorch converts a mask or an integer to that."""
        ours = self._ours[node]
        if not isinstance(ours, Value) or (ours.dtype is not None and ours.dtype == dtype):
            return ours
        if not isinstance(traced := node.meta.get("val"), Tensor):
            raise TypeError("it takes a number that depends on the data")
        shape = self._sizes.numbers(traced.shape) if traced.layout is torch.strided else None
        if shape is None or 0 in shape or traced.device.type != "cpu":
            raise TypeError("it takes a tensor that is empty, sparse, not on the CPU or of a size that depends on data")
        if not promotes or traced.is_complex():
            raise TypeError(f"it takes a tensor of {traced.dtype}")
        if (node, dtype) not in self._converted:
            to = tensors.TO_TORCH[dtype]
            op = Foreign(lambda tensor: (tensor.to(to, memory_format=torch.contiguous_format),), to)
            like = Value(shape, dtype, dense_strides(shape, None, dtype.itemsize))
            self._converted[node, dtype] = self.graph.add(op, [self._pytorchs(node)], [like])[0]
        return self._converted[node, dtype]

    def _leave_to_pytorch(self, node: fx.Node) -> Any:
        inputs: list[Value] = []

        def placed(theirs: Any) -> Any:
            if isinstance(theirs, Value):
                inputs.append(theirs)
                return _Input(len(inputs) - 1)
            return [*map(placed, theirs)] if isinstance(theirs, list) else theirs

        args, options = map_arg((node.args, node.kwargs), lambda source: placed(self._pytorchs(source)))
        is_sequence = isinstance(traced := node.meta.get("val"), tuple | list)
        results = [*traced] if is_sequence else [traced]
        is_atens = getattr(node.target, "namespace", None) == "aten"
        has_effects = node.is_impure() or not is_atens or torch.Tag.nondeterministic_seeded in node.target.tags
        may_be_kept = not (has_effects or _is_view(node) or node in self._returned)
        may_be_kept = may_be_kept and all(isinstance(result, Tensor) for result in results)
        key = node.name, repr((args, options))
        op = Foreign(functools.partial(_call, node.target, args, options, is_sequence), key, has_effects, may_be_kept)
        values = self.graph.add(op, inputs, map(self._value, results))
        self._theirs[node] = [*values] if is_sequence else values[0]
        return self._theirs[node]


def freeable_bytes(interface: Interface, graph: Graph) -> int:
    """About how much of the inputs' memory only the call refers to: that of the tensors which were saved for it."""
    return sum(value.nbytes for value in graph.inputs) if interface.kind == "backward" else 0
