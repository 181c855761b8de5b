"""For each class of `torch.nn` that can be accelerated, its `forward` on our kernels.

A `forward` that raises TypeError or ValueError has changed nothing, and PyTorch's is then called in its place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import functions, operators, stacks

_CELLS = {"LSTM": ("lstm", 4), "GRU": ("gru", 3), "RNN_TANH": ("rnn tanh", 1), "RNN_RELU": ("rnn relu", 1)}


def _batched(run: Callable[[Tensor], Tensor], x: Tensor, rank: int) -> Tensor:
    """`run(x)`, for an x with `rank` spatial axes that may lack the batch axis."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"input must have {rank + 1} or {rank + 2} axes, got shape {tuple(x.shape)}")
    return run(x) if x.ndim > rank + 1 else run(x[None]).squeeze(0)


def _conv(module: Any, input: Tensor) -> Tensor:
    def run(x: Tensor) -> Tensor:
        padding = module.padding
        if module.padding_mode != "zeros":
            x, padding = F.pad(x, module._reversed_padding_repeated_twice, mode=module.padding_mode), 0
        w, bias, stride, dilation = module.weight, module.bias, module.stride, module.dilation
        usual = type(padding) is tuple and len(padding) == len(stride) == len(dilation) == w.ndim - 2 == x.ndim - 2
        if usual and min(stride) > 0 and x.dtype == w.dtype == (w if bias is None else bias).dtype:
            return operators.conv(x, w, bias, stride, padding, padding, dilation, module.groups, None)  # checked enough
        return functions.conv(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=module.groups)

    return _batched(run, input, len(module.kernel_size))


def _conv_transpose(module: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    if module.padding_mode != "zeros":
        raise ValueError(f"padding_mode must be 'zeros', got {module.padding_mode!r}")
    rank, stride, padding, dilation = len(module.kernel_size), module.stride, module.padding, module.dilation
    extra = module._output_padding(input, output_size, stride, padding, module.kernel_size, rank, dilation)
    window = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
    w, bias, groups = module.weight, module.bias, module.groups
    return _batched(lambda x: functions.conv_transpose(x, w, bias, **window, groups=groups), input, rank)


def _recurrent(module: Any, input: Any, hx: Any = None) -> tuple[Any, Any]:
    cell, gates = _CELLS[module.mode]
    table = functools.partial(stacks.biases, module, gates=gates, summed=cell != "gru")
    return stacks.run(module, cell, int(cell == "lstm"), table, input, hx)


def _huber_loss(module: Any, input: Tensor, target: Tensor) -> Tensor:
    if input.shape != target.shape or module.reduction not in ("none", "sum", "mean"):
        raise ValueError("the target must be like the input, and the reduction one of PyTorch's")
    return functions.huber_loss(input, target, delta=float(module.delta), reduction=module.reduction)


def _batch_norm(module: Any, input: Tensor) -> Tensor:
    """Batch norm in training, which also updates the module's running statistics."""
    module._check_input_dim(input)
    weight, bias, mean, var = module.weight, module.bias, module.running_mean, module.running_var
    if (count := input.numel() // input.shape[1]) < 2 or module.eps <= 0:
        raise ValueError("training needs several values for each channel, and a positive eps")
    tracks = module.track_running_stats
    if tracks and (mean is None or mean.dtype != input.dtype or mean.shape != input.shape[1:2]):
        raise ValueError("the running statistics must be like the input's")
    y, batch_mean, batch_var = functions.batch_norm(input, weight, bias, eps=module.eps)
    if tracks:
        module.num_batches_tracked.add_(1)
        share = 1 / module.num_batches_tracked.to(mean.dtype) if module.momentum is None else module.momentum
        with torch.no_grad():
            # Like PyTorch, this leaves their versions alone: an earlier call in evaluation mode may have saved them.
            for running, measured in (mean, batch_mean), (var, batch_var * (count / (count - 1))):
                (running if torch.compiler.is_compiling() else running.data).lerp_(measured, share)
    return y


def _pool(rank: int, average: bool) -> Callable[..., Tensor]:
    def forward(module: Any, input: Tensor) -> Tensor:
        size, padding = module.kernel_size, module.padding
        window = {"stride": module.stride or None, "padding": padding, "ceil_mode": module.ceil_mode}
        if average:
            window["count_include_pad"] = module.count_include_pad
        else:
            window["dilation"] = module.dilation
        if padding and any(2 * a > b for a, b in zip(_per_axis(padding, rank), _per_axis(size, rank), strict=True)):
            raise ValueError(f"padding must be at most half of the window, got {padding}")
        pool = functions.avg_pool if average else functions.max_pool
        return _batched(lambda x: pool(x, size, **window), input, rank)

    return forward


def _per_axis(value: Any, rank: int) -> Any:
    return value if isinstance(value, tuple | list) else [value] * rank


_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_POOLS = nn.modules.pooling._MaxPoolNd, nn.modules.pooling._AvgPoolNd
_FAMILIES: dict[Any, Any] = {
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): _conv,
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): _conv_transpose,
    (nn.LSTM, nn.GRU, nn.RNN): _recurrent,
    _NORMS: _batch_norm,
    (nn.HuberLoss,): _huber_loss,
}
FORWARDS = {kind: forward for kinds, forward in _FAMILIES.items() for kind in kinds} | {
    getattr(nn, f"{name}Pool{rank}d"): _pool(rank, name == "Avg") for name in ("Max", "Avg") for rank in (1, 2, 3)
}


def is_faster(module: nn.Module, x: Tensor) -> bool:
    """Batch norm and pooling are bound by memory, so they win only on some inputs. These limits were measured."""
    if isinstance(module, _NORMS):
        return module.training and torch.is_grad_enabled() and x.numel() >= 1 << 20
    if not isinstance(module, _POOLS):
        return True
    if x.numel() < 1 << 17 or x.ndim < 3 or x.shape[1] < 8:
        return False
    if x.is_contiguous():
        return x.requires_grad or not isinstance(module, nn.MaxPool1d)
    return isinstance(module, nn.AvgPool3d) or (isinstance(module, nn.MaxPool2d) and x.numel() >= 1 << 21)
