"""The nodes of a graph that PyTorch runs, between the stages of our kernels."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from hotloop.kernels.core.strides import dense_strides
from hotloop.kernels.graph.ir import Graph, Value
from hotloop.kernels.graph.nodes import Foreign

from . import tensors
from .aliasing import is_view
from .rules.table import operators

# These read only the layout and the dtype of their first argument.
READ_NO_VALUES = frozenset(
    operators(
        "empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like",
        "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
    )
)  # fmt: skip
# An operator may give other strides than were traced, and `view` could then fail.
_SAFER = dict.fromkeys(operators("view", "_unsafe_view"), torch.reshape)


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


def operator_name(node: fx.Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return getattr(target, "__name__", node.name)


def call(
    graph: Graph, node: fx.Node, arguments: Any, results: Sequence[Value], is_returned: bool, reason: str | None
) -> Any:
    """Add a node's own operator. `arguments` are its args and kwargs, with values in place of nodes.

    Returns the value of its result, or a list of them.
    """
    inputs: list[Value] = []

    def placed(argument: Any) -> Any:
        if isinstance(argument, Value):
            inputs.append(argument)
            return _Input(len(inputs) - 1)
        return argument

    args, options = map_aggregate(arguments, placed)
    is_sequence = isinstance(traced := node.meta.get("val"), tuple | list)
    is_atens = getattr(node.target, "namespace", None) == "aten"
    has_effects = node.is_impure() or not is_atens or torch.Tag.nondeterministic_seeded in node.target.tags
    gives_tensors = all(isinstance(result, Tensor) for result in (traced if is_sequence else [traced]))
    may_be_kept = gives_tensors and not (has_effects or is_returned or is_view(node))
    may_be_kept = may_be_kept and all(value.dtype is None or value.is_dense for value in results)
    function = functools.partial(_call, _SAFER.get(node.target, node.target), args, options, is_sequence)
    op = Foreign(function, (node.name, repr((args, options))), has_effects, may_be_kept, operator_name(node), reason)
    values = graph.add(op, inputs, results)
    return [*values] if is_sequence else values[0]


def attribute(graph: Graph, module: fx.GraphModule, node: fx.Node, result: Value) -> Value:
    """Add the reading of a constant tensor or of a subgraph, which the module holds."""
    read = operator.attrgetter(node.target)
    return graph.add(Foreign(lambda: (read(module),), node.name, may_be_kept=False), [], [result])[0]


def constant(graph: Graph, number: Any) -> Value:
    """Add a Python number, or None, that the graph returns."""
    return graph.add(Foreign(lambda: (number,), None), [], [Value((), None)])[0]


def blank(graph: Graph, like: Value) -> Value:
    """Add a tensor with this layout and no values."""
    allocate = tensors.Tensors.allocator(like.shape, like.strides or (), like.dtype)
    return graph.add(Foreign(lambda: (allocate(),), None), [], [like])[0]


def restrided(graph: Graph, x: Value, like: Value) -> Value:
    """Add x with the strides of `like`."""
    strides = tensors.in_elements(like.strides or (), like.dtype)
    return graph.add(Foreign(lambda tensor: (tensors.restrided(tensor, strides),), strides), [x], [like])[0]


def converted(graph: Graph, x: Value, shape: tuple[int, ...], dtype: Any) -> Value:
    """Add a row-major copy of x in another dtype."""
    to, result = tensors.TO_TORCH[dtype], Value(shape, dtype, dense_strides(shape, None, dtype.itemsize))
    op = Foreign(lambda tensor: (tensor.to(to, memory_format=torch.contiguous_format),), to)
    return graph.add(op, [x], [result])[0]


def typed(graph: Graph, x: Value, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Value:
    """Add x, an integer or boolean tensor with these strides in elements, as a value that a stage can read."""
    result = Value(shape, dtype, tuple([stride * dtype.itemsize for stride in strides]))
    return graph.add(Foreign(lambda tensor: (tensor,), dtype, may_be_kept=False), [x], [result])[0]
