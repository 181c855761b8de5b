"""Replacing some functions in Dynamo's graph, before AOTAutograd traces it.

Some would become operators that suit our kernels badly. For others, PyTorch's fake kernels declare other strides than
its real ones give, and our results would have those. A change of layout within a graph costs nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._prims_common import make_channels_last_strides_for, make_contiguous_strides_for, suggest_memory_format
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq

from .. import autocast
from ..precision import DTYPES, widened
from . import attention_forms
from .operators import UPSAMPLING, cross_entropy, dropout, upsample


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Tensor:  # fmt: skip
    """`F.interpolate`, whose arguments Dynamo has already checked by tracing it."""
    given, rank = scale_factor if size is None else size, input.ndim - 2
    entries = [*given] if isinstance(given, tuple | list) else [given] * rank
    kinds = (int, float) if size is None else (int, torch.SymInt)
    if antialias or (mode, rank) not in UPSAMPLING or not all(isinstance(entry, kinds) for entry in entries):
        return F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    scales = None if size is not None or recompute_scale_factor else [*map(float, entries)]
    if size is None:
        pairs = zip(input.shape[2:], entries, strict=True)
        entries = [n * int(scale) if scale == int(scale) else torch.sym_int(n * scale) for n, scale in pairs]
    y = upsample(input, entries, mode, None if mode.startswith("nearest") else bool(align_corners), scales)
    return _in_format_of(input, y) if rank > 1 else y


def _instance_norm(
    input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    """`F.instance_norm`. ATen makes it a batch norm of one example, which needs the channels first in memory."""
    if running_mean is not None or running_var is not None or not use_input_stats or input.ndim < 3:
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return F.group_norm(input.contiguous(), input.shape[1], weight, bias, eps)


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout`, by our own noise from a seed that PyTorch draws. Drawing all of it would take ten times as long."""
    if not (training and isinstance(p, float) and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    y = dropout(input, torch.randint(1 << 62, (), device="cpu"), p)
    return input.copy_(y) if inplace else y


def _cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """`F.cross_entropy`. For class numbers, ATen would write three more arrays as large as the logits."""
    is_plain = size_average is None and reduce is None and label_smoothing == 0 and input.dtype in DTYPES
    if not (is_plain and target.dtype is torch.int64 and input.ndim > 1 and input.numel()):
        return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)
    if torch.is_autocast_enabled("cpu"):
        input, weight = autocast.converted((input, weight), torch.float32)
    labels = target.masked_fill(is_ignored := target == ignore_index, 0)
    weights = (~is_ignored).to(input.dtype) if weight is None else weight[labels].masked_fill(is_ignored, 0)
    losses = cross_entropy(input, labels, weights, "none")
    if reduction == "none":
        return losses
    wide = widened(losses.dtype)  # a sum in float16 would soon overflow
    return (losses.sum(dtype=wide) / (1 if reduction == "sum" else weights.sum(dtype=wide))).to(losses.dtype)


def _laid_out(y: Tensor, memory_format: torch.memory_format) -> Tensor:
    """y with the strides of a new tensor in this format. `contiguous` would keep those of the axes of length 1."""
    if not any(statically_known_true(n == 1) for n in y.shape):
        return y.contiguous(memory_format=memory_format)
    is_row_major = memory_format is torch.contiguous_format
    strides = make_contiguous_strides_for(y.shape) if is_row_major else make_channels_last_strides_for(y.shape)
    return y if statically_known_true(sym_eq(y.stride(), tuple(strides))) else y.clone(memory_format=memory_format)


def _in_format_of(x: Tensor, y: Tensor) -> Tensor:
    """y in the memory format that ATen's kernels choose for an input x."""
    return _laid_out(y, suggest_memory_format(x))


def _dense_format(x: Tensor) -> torch.memory_format | None:
    """The first memory format in which x is contiguous, whatever the strides of its axes of length 1."""
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return next((found for found in formats if x.is_contiguous(memory_format=found)), None)


def _batch_norm(input: Tensor, *args: Any, **options: Any) -> Tensor:
    return _laid_out(F.batch_norm(input, *args, **options), _dense_format(input) or suggest_memory_format(input))


def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return _in_format_of(input, F.channel_shuffle(input, groups))


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    y = torch.roll(input, shifts, dims)
    return _in_format_of(input, y) if isinstance(dims, int) or dims else y


def _max_pool1d(input: Tensor, *args: Any, **options: Any) -> Tensor:
    y = F.max_pool1d(input, *args, **options)
    return y if y.requires_grad else y.contiguous()


def _pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    """`F.pad`. ATen makes circular padding a write to a slice for each edge, and each would copy the whole image."""
    if mode in ("reflect", "replicate") and input.ndim == 5:
        return _in_format_of(input, F.pad(input, pad, mode, value))
    if mode != "circular" or not all(isinstance(amount, int) and amount >= 0 for amount in pad):
        return F.pad(input, pad, mode, value)
    for axis, before, after in zip(range(-1, -input.ndim, -1), pad[::2], pad[1::2], strict=False):
        head = [input.narrow(axis, input.shape[axis] - before, before)] if before else []
        tail = [input.narrow(axis, 0, after)] if after else []
        input = torch.cat([*head, input, *tail], axis)
    return input.clone(memory_format=torch.contiguous_format)


def _cat(tensors: Sequence[Tensor], *args: Any, **options: Any) -> Tensor:
    """`torch.cat`, without the empty vector with which a cache of keys starts."""
    first, *rest = tensors
    is_start = rest and first.ndim == 1 and statically_known_true(first.shape[0] == 0) and first.dtype is rest[0].dtype
    if is_start and not first.requires_grad and "out" not in options:
        return torch.cat(rest, *args, **options).contiguous()
    return torch.cat(tensors, *args, **options)


def _method(name: str) -> Callable[..., Tensor]:
    return lambda self, *args, **options: getattr(self, name)(*args, **options)


def _reshaping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function that reshapes. An axis of length 1 in its result gets the stride that ATen gives it, which is that
    of `unsqueeze`. The fake kernel gives another, and later operators choose their memory format by it.
    """

    def reshaped(input: Tensor, *args: Any, **options: Any) -> Tensor:
        if (y := function(input, *args, **options)) is input:
            return y
        for axis in reversed(range(y.ndim - 1)):
            has_stride = statically_known_true(y.stride(axis) == y.stride(axis + 1) * y.shape[axis + 1])
            if not has_stride and statically_known_true(y.shape[axis] == 1):
                y = y.squeeze(axis).unsqueeze(axis)
        return y

    return reshaped


def _pointwise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An element-wise function. If its tensors have one shape and are contiguous in one format, ATen's kernel makes a
    new tensor in that format, where the fake kernel may keep their strides for the axes of length 1.
    """

    def applied(*args: Any, **options: Any) -> Tensor:
        y, given = function(*args, **options), [arg for arg in (*args, *options.values()) if isinstance(arg, Tensor)]
        if any(x is y or not statically_known_true(sym_eq(x.shape, y.shape)) for x in given):
            return y
        formats = {*map(_dense_format, given)}
        return _laid_out(y, found) if len(formats) == 1 and (found := formats.pop()) else y

    return applied


_RESHAPINGS = "flatten", "reshape", "reshape_as", "unflatten", "view", "view_as"  # the methods

_REPLACEMENTS: dict[Any, Any] = {
    **{name: _reshaping(_method(name)) for name in _RESHAPINGS},
    **{function: _reshaping(function) for function in (torch.flatten, torch.reshape, torch.unflatten)},
    F.batch_norm: _batch_norm,
    F.channel_shuffle: _channel_shuffle,
    F.cross_entropy: _cross_entropy,
    F.dropout: _dropout,
    F.instance_norm: _instance_norm,
    F.interpolate: _interpolate,
    F.max_pool1d: _max_pool1d,
    F.multi_head_attention_forward: attention_forms.multi_head,
    F.pad: _pad,
    F.scaled_dot_product_attention: attention_forms.fused,
    torch._transformer_encoder_layer_fwd: attention_forms.encoder_layer,
    torch._C._nn.pad: _pad,
    torch.cat: _cat,
    torch.roll: _roll,
    "roll": _roll,  # the method
}


def _replacement(node: fx.Node, result: Tensor) -> Any:
    if node.target in _REPLACEMENTS:
        return _REPLACEMENTS[node.target]
    if result.ndim not in (4, 5) or free_unbacked_symbols(result):
        return None
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if not any(statically_known_true(n == 1) for n in result.shape[1:]) or not _is_pointwise(name):
        return None
    return _pointwise(_method(name) if node.op == "call_method" else node.target)


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, {"truediv": "div"}.get(name, name), None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
    return name != "clone" and any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _real_result(node: fx.Node) -> Tensor | None:
    """The fake tensor for a call's result, or for the first of attention's two, if our kernels could compute it."""
    result: Any = node.meta.get("example_value") if node.op in ("call_function", "call_method") else None
    if node.target is F.multi_head_attention_forward:
        result = result and result[0]
    return result if type(result) is FakeTensor and result.device.type == "cpu" and result.dtype in DTYPES else None


def _outside_forward_mode(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes whose tensors have no tangents, which our operators would drop."""
    levels = 0
    for node in graph.nodes:
        name = getattr(node.target, "__name__", None)
        levels += (name == "_enter_dual_level") - (name == "_exit_dual_level")
        if not levels:
            yield node


def prepare(module: fx.GraphModule) -> None:
    """Make the replacements in a graph and in its subgraphs, such as those of checkpointed blocks."""
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for node in _outside_forward_mode(part.graph):
            if _real_result(node) is not None:
                attention_forms.fuse_written_out(node)
            if node.target is F.multi_head_attention_forward:
                attention_forms.skip_unread_weights(node)
        for node in _outside_forward_mode(part.graph):
            if (result := _real_result(node)) is not None and (replacement := _replacement(node, result)):
                node.op, node.target = "call_function", replacement
        part.recompile()
