"""Replacing some functions in Dynamo's graph, before AOTAutograd traces it.

Some would become operators that suit our kernels badly. For others, PyTorch's fake kernels declare other strides than
its real ones give, and our results would have those. A change of layout within a graph costs nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor

from ..registration import REALS
from .operators import UPSAMPLING, dropout_noise, upsample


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
    return upsample(input, entries, mode, None if mode.startswith("nearest") else bool(align_corners), scales)


def _instance_norm(
    input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    """`F.instance_norm`. ATen makes it a batch norm of one example, which needs the channels first in memory."""
    if running_mean is not None or running_var is not None or not use_input_stats or input.ndim < 3:
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return F.group_norm(input.contiguous(), input.shape[1], weight, bias, eps)


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout`. PyTorch draws the noise as it does in eager mode, and the product can join our formulas."""
    if not (training and isinstance(p, float) and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    noise = dropout_noise(torch.empty_like(input), 1 - p)
    return input.mul_(noise).mul_(1 / (1 - p)) if inplace else input * noise * (1 / (1 - p))


def _in_format_of(x: Tensor, y: Tensor) -> Tensor:
    """y in the memory format that ATen's kernels choose for an input x."""
    return y.contiguous(memory_format=torch.contiguous_format if x.is_contiguous() else suggest_memory_format(x))


def _batch_norm(input: Tensor, *args: Any, **options: Any) -> Tensor:
    return _in_format_of(input, F.batch_norm(input, *args, **options))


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


_REPLACEMENTS: dict[Any, Any] = {
    F.batch_norm: _batch_norm,
    F.channel_shuffle: _channel_shuffle,
    F.dropout: _dropout,
    F.instance_norm: _instance_norm,
    F.interpolate: _interpolate,
    F.max_pool1d: _max_pool1d,
    F.pad: _pad,
    torch._C._nn.pad: _pad,
    torch.roll: _roll,
    "roll": _roll,  # the method
}


def prepare(module: fx.GraphModule) -> None:
    """Make the replacements in a graph and in its subgraphs, such as those of checkpointed blocks."""
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for node in part.graph.nodes:
            if node.op in ("call_function", "call_method") and node.target in _REPLACEMENTS:
                result = node.meta.get("example_value")
                if type(result) is FakeTensor and result.device.type == "cpu" and result.dtype in REALS:
                    node.op, node.target = "call_function", _REPLACEMENTS[node.target]
        part.recompile()
