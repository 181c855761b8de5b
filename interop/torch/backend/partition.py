"""Preparing the joint graph of a training step, so that the forward graph saves only what our kernels read.

Some of ATen's backward operators are replaced by the functions here. These have rules of their own, and their
bodies run only if a rule refuses. A norm then takes on the backward pass of its activation, and max pooling needs no
indices; so neither is kept from fusing in the forward graph.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from ..precision import DTYPES
from .aliasing import ALIASES, original

aten = torch.ops.aten
_KEEP_VALUES = *ALIASES, aten.clone.default
# By backward operator: the forward one, and the place of the tensor that it reads. The other arguments are numbers.
_ACTIVATIONS = {
    aten.threshold_backward.default: ((aten.relu.default, aten.threshold.default), 1),
    aten.elu_backward.default: ((aten.elu.default, aten.celu.default), 5),
    **{
        getattr(aten, f"{name}_backward").default: ((getattr(aten, name).default,), 1)
        for name in [
            "gelu",
            "hardsigmoid",
            "hardswish",
            "hardtanh",
            "leaky_relu",
            "mish",
            "sigmoid",
            "silu",
            "softplus",
            "tanh",
        ]
    },
}


# By the backward operator of a norm: the place of a statistic, which leads to the forward node.
_STATISTICS = {
    aten.native_batch_norm_backward.default: 5,
    aten.native_group_norm_backward.default: 2,
    aten.native_layer_norm_backward.default: 3,
}
# An operator with all its arguments but the tensors: (operator, those before the last tensor, those after, options).
Applied: TypeAlias = tuple[Any, tuple[Any, ...], tuple[Any, ...], tuple[tuple[str, Any], ...]]
# An activation's backward operator; and its forward one, if the former reads the result and not the input.
Activation: TypeAlias = tuple[Applied, Applied | None]


def apply(applied: Applied, *tensors: Any, function_of: Callable[[Any], Any] = lambda target: target) -> Any:
    target, before, after, options = applied
    return function_of(target)(*tensors[:-1], *before, tensors[-1], *after, **dict(options))


def _before(activation: Activation | None, dy: Tensor, z: Tensor) -> Tensor:
    """The gradient at an activation's input z."""
    if activation is None:
        return dy
    backward, forward = activation
    return apply(backward, dy, z if forward is None else apply(forward, z))


def batch_norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, activation: Any, needs: Sequence[bool], mean: Tensor, spread: Tensor,
    training: bool, eps: float,
) -> Any:  # fmt: skip
    """`spread` is `1 / sqrt(var + eps)` of the batch in training, and otherwise the running variance."""
    if weight is not None:
        mean, spread = mean.to(weight.dtype), spread.to(weight.dtype)
    running, measured = ((None, None), (mean, spread)) if training else ((mean, spread), (None, None))
    dy = _before(activation, dy, torch.native_batch_norm(x, weight, bias, *running, training, 0.0, eps)[0])
    return aten.native_batch_norm_backward(dy, x, weight, *running, *measured, training, eps, needs)


def group_norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, activation: Any, needs: Sequence[bool], groups: int, eps: float
) -> Any:
    x, sizes = x.contiguous(), (*x.shape[:2], x.shape[2:].numel(), groups)
    z, *statistics = aten.native_group_norm(x, weight, bias, *sizes, eps)
    dy = _before(activation, dy, z).contiguous()
    return aten.native_group_norm_backward(dy, x, *statistics, weight, *sizes, needs)


def layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, activation: Any, needs: Sequence[bool], rank: int, eps: float
) -> Any:
    z, *statistics = aten.native_layer_norm(x, shape := x.shape[x.ndim - rank :], weight, bias, eps)
    return aten.native_layer_norm_backward(_before(activation, dy, z), x, shape, *statistics, weight, bias, needs)


def max_pool_backward(dy: Tensor, x: Tensor, *window: Any) -> Tensor:
    name = f"max_pool{x.ndim - 2}d_with_indices"
    return getattr(aten, f"{name}_backward")(dy, x, *window, getattr(aten, name)(x, *window)[1])


def adaptive_max_pool_backward(dy: Tensor, x: Tensor) -> Tensor:
    name = f"adaptive_max_pool{x.ndim - 2}d"
    return getattr(aten, f"{name}_backward")(dy, x, getattr(aten, name)(x, dy.shape[2:])[1])


def _maker(node: Any) -> Any:
    """The node with several results, of which this is one."""
    node = original(node, _KEEP_VALUES)
    return node.args[0] if isinstance(node, fx.Node) and node.target is operator.getitem else None


def _applied(node: fx.Node, place: int) -> Applied:
    return node.target, tuple(node.args[1:place]), tuple(node.args[place + 1 :]), tuple(node.kwargs.items())


def _absorbed_activation(dy: fx.Node, norm: fx.Node) -> tuple[Any, Activation | None]:
    """If `dy` is the gradient through an activation of the norm's result: the one after it, and that activation."""
    if dy.target not in _ACTIVATIONS or len(dy.users) > 1 or len(dy.all_input_nodes) > 2:
        return dy, None
    forward_targets, place = _ACTIVATIONS[dy.target]
    z, forward = original(dy.args[place], _KEEP_VALUES), None
    if z.target in forward_targets and len(z.all_input_nodes) == 1:
        z, forward = original(z.args[0], _KEEP_VALUES), _applied(z, 0)
    return (dy.args[0], (_applied(dy, place), forward)) if _maker(z) is norm and z.args[1] == 0 else (dy, None)


def _unrounded(statistic: fx.Node) -> fx.Node:
    """A batch's statistic in float32, as our kernel gives it. ATen declares it in the 16 bits of its input."""
    narrow = original(statistic)
    if narrow.meta["val"].itemsize > 2:
        return statistic
    with narrow.graph.inserting_after(narrow):
        wide = narrow.graph.call_function(aten._to_copy.default, (narrow,), {"dtype": torch.float32})
    wide.meta = narrow.meta | {"val": narrow.meta["val"].float()}
    return wide


def _norm_backward(node: fx.Node) -> tuple[Any, ...] | None:
    """Our function for the backward operator of a norm, and its arguments."""
    args: Any = node.args
    norm = _maker(args[_STATISTICS[node.target]])
    if norm is None or norm.kwargs:
        return None
    function: Any
    if node.target is aten.native_batch_norm_backward.default:
        training, eps = args[7:9]
        statistics = map(_unrounded, args[5:7]) if training else args[3:5]
        function, affine, rest = batch_norm_backward, norm.args[1:3], (*statistics, training, eps)
    elif node.target is aten.native_group_norm_backward.default:
        function, affine, rest = group_norm_backward, norm.args[1:3], norm.args[6:8]
    else:
        function, affine, rest = layer_norm_backward, norm.args[2:4], (len(args[2]), norm.args[4])
    dy, activation = _absorbed_activation(args[0], norm)
    return function, dy, args[1], *affine, activation, args[-1], *rest


def _replacement(node: fx.Node) -> tuple[Any, ...] | None:
    """The function that stands in for a node's operator, and its arguments."""
    x = node.args[1].meta.get("val") if len(node.args) > 1 and isinstance(node.args[1], fx.Node) else None
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or x.device.type != "cpu":
        return None
    if node.target in _STATISTICS:
        return _norm_backward(node)
    for rank in 2, 3:
        if x.ndim == rank + 2 and node.target is getattr(aten, f"max_pool{rank}d_with_indices_backward").default:
            return max_pool_backward, *node.args[:-1]
        if x.ndim == rank + 2 and node.target is getattr(aten, f"adaptive_max_pool{rank}d_backward").default:
            return adaptive_max_pool_backward, *node.args[:2]
    return None


def _pad_again(node: fx.Node) -> None:
    """Let a convolution's backward node pad x itself, which costs nothing once that is folded in, and saves a copy."""
    if (padded := original(node.args[1], _KEEP_VALUES)).target is aten.constant_pad_nd.default:
        with node.graph.inserting_before(node):
            node.update_arg(1, again := node.graph.node_copy(padded))
        again.meta["partitioner_tag"] = node.meta.get("partitioner_tag")


def replace_backward_operators(joint: fx.Graph) -> None:
    for node in [node for node in joint.nodes if node.op == "call_function"]:
        if replacement := _replacement(node):
            node.target, node.args = replacement[0], replacement[1:]
        elif node.target is aten.convolution_backward.default:
            _pad_again(node)
    joint.eliminate_dead_code()
