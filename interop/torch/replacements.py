"""The replacements for ATen's convolutions, norms, pooling, attention and Huber loss.

Each hands back what PyTorch would refuse, so that a mistake gets PyTorch's message, and what `payoff` expects PyTorch
to do faster.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from . import attention, convolution, operators, payoff
from .precision import DTYPES, HALVES, why_pytorch_multiplies, widened
from .registration import is_transformed, needs_gradient
from .scope import SLOWER
from .takeover import replaces

Ints = Sequence[int]
_REDUCTIONS = "none", "mean", "sum"  # in the order of ATen's numbers


def why_not(x: Tensor, *others: Tensor | None) -> str | None:
    """Why our kernels cannot take these tensors, of which x is the input."""
    dtype = x.dtype
    if dtype not in DTYPES:
        return f"{dtype} is not supported"
    for tensor in others:
        if tensor is not None and tensor.dtype is not dtype:
            return "its tensors differ in dtype"
    return None if x.numel() else "its input is empty"


def _why_no_norm(x: Tensor, *vectors: Tensor | None) -> str | None:
    """Beside a 16-bit x, a norm's vectors may all be float32, as they are under autocast."""
    are_wide = all(vector is None or vector.dtype is widened(x.dtype) for vector in vectors)
    return why_not(x) if are_wide else why_not(x, *vectors)


def _per_axis(values: Ints, rank: int) -> Ints:
    return values if len(values) != 1 else [*values] * rank


def _convolution_options(
    is_training: bool, x: Tensor, w: Tensor, stride: Ints, padding: Ints, dilation: Ints, transposed: bool,
    extra: Ints, groups: int,
) -> tuple[Any, ...] | str:  # fmt: skip
    """The options of our operator for those of ATen's."""
    rank = w.ndim - 2
    if not len(stride) == len(padding) == len(dilation) == len(extra) == rank:
        stride, padding, dilation, extra = (_per_axis(values, rank) for values in (stride, padding, dilation, extra))
    if x.ndim != w.ndim or not 1 <= len(stride) == len(padding) == len(dilation) == rank <= 3:
        return "its tensors and options differ in their numbers of axes"
    if min(stride) < 1 or groups < 1 or not w.numel():
        return "its stride, groups or weights are empty"
    if x.dtype in HALVES:
        positions = x.numel() // x.shape[1] // (1 if transposed else math.prod(stride))
        if reason := why_pytorch_multiplies(x.dtype, min(positions, len(w) // groups, math.prod(w.shape[1:]))):
            return reason
    if not payoff.convolution(x, w, stride, transposed, groups, is_training):
        return SLOWER
    return stride, padding, padding, dilation, groups, extra if transposed else None, "auto"


@replaces("convolution")
def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Any:
    options = why_not(x, w, bias) or _convolution_options(needs_gradient((x, w)), x, w, *window)
    return options if type(options) is str else convolution.conv.on_ordinary_tensors(x, w, bias, *options)


@replaces("convolution_backward")
def _convolution_backward(dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Ints | None, *window_and_needs: Any) -> Any:
    if is_transformed():
        return "its gradients are batched"
    *window, needs = window_and_needs
    options = why_not(x, w, dy) or _convolution_options(True, x, w, *window)
    return options if type(options) is str else tuple(convolution.gradients(dy, x, w, needs, options))


@replaces("batch_norm")
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float, cudnn_enabled: bool,
) -> Any:  # fmt: skip
    if not (2 <= x.ndim <= 5 and payoff.batch_norm(x, training)):
        return SLOWER
    if reason := _why_no_norm(x, weight, bias, running_mean, running_var):
        return reason
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    if len(running) == 1 or any(tensor.shape != x.shape[1:2] or tensor.requires_grad for tensor in running):
        return "its running statistics are no constant vectors"
    if (count := x.numel() // x.shape[1]) < 2 or not eps > 0:
        return "it has one value for each channel, or no eps"
    y, mean, var = operators.batch_norm.on_ordinary_tensors(x, weight, bias, None, None, eps, "identity")
    # Like PyTorch, this leaves their versions alone: an earlier call in evaluation mode may have saved them.
    for average, measured, factor in zip(running, (mean, var), (1, count / (count - 1)), strict=False):
        torch.add(measured * (momentum * factor), average, alpha=1 - momentum, out=average.data)
    return y


@replaces("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:  # fmt: skip
    if not (2 <= x.ndim <= 5 and groups > 0 and eps > 0 and payoff.group_norm(x, groups)):
        return SLOWER
    if needs_gradient((x, weight, bias)) and not x.is_contiguous(memory_format=suggest_memory_format(x)):
        return "PyTorch saves a copy of such an input, which may then change in place"
    return _why_no_norm(x, weight, bias) or operators.group_norm.on_ordinary_tensors(
        x, weight, bias, groups, eps, "identity"
    )


def _pooled(
    rank: int, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool,
    count_include_pad: bool | None,
) -> Any:  # fmt: skip
    if x.ndim != rank + 2 or not payoff.pool(x, count_include_pad is None):
        return SLOWER
    window = [_per_axis(values, rank) for values in (size, stride or size, padding, dilation)]
    if any(2 * pad > taps for pad, taps in zip(window[2], window[0], strict=True)):
        return "its padding is more than half of its window"
    return why_not(x) or operators.pool.on_ordinary_tensors(x, *window, ceil_mode, count_include_pad)


def _replace_pooling(rank: int) -> None:
    @replaces(f"max_pool{rank}d")
    def maximum(
        x: Tensor, size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
    ) -> Any:
        return _pooled(rank, x, size, stride, padding, dilation, ceil_mode, None)

    if rank == 1:
        return  # PyTorch averages along one axis as along two

    @replaces(f"avg_pool{rank}d")
    def average(
        x: Tensor, size: Ints, stride: Ints = (), padding: Ints = (0,), ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> Any:  # fmt: skip
        if divisor_override is not None:
            return "divisor_override is not supported"
        return _pooled(rank, x, size, stride, padding, (1,), ceil_mode, count_include_pad)


for _rank in 1, 2, 3:
    _replace_pooling(_rank)


@replaces("scaled_dot_product_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    if query.ndim < 2 or key.ndim < 2 or (mask is not None and mask.ndim < 2):
        return "a tensor has too few axes"
    if reason := why_pytorch_multiplies(query.dtype, min(query.shape[-2], *key.shape[-2:])):
        return reason
    is_fused = attention.is_fused_in_pytorch(query, key, value, mask, dropout_p)
    is_training = needs_gradient((query, key, value, mask))
    if not payoff.attention(query, key, is_fused, is_training):
        return SLOWER
    if reason := why_not(query, key, value):
        return reason
    if not torch._C._get_flash_sdp_enabled():
        return "`sdpa_kernel` has ruled fused kernels out"
    if is_causal and mask is not None and not is_fused:
        return "it has a mask beside is_causal"
    if dropout_p and (not torch.is_grad_enabled() or torch._C._current_graph_task_id() >= 0):
        # These are the two runs of a reentrant checkpoint. Only one of them may be in our scope.
        return "a checkpoint may run it again, and must then get the same dropout"
    # A program may change in place whatever PyTorch saves only a copy of. Without its fused kernel, that is everything.
    saves_copies = is_training and not is_fused
    if saves_copies:
        query, key, value = query.clone(), key.clone(), value.clone()
    if mask is not None and is_training and (saves_copies or mask.dtype is torch.bool):
        mask = mask.clone()
    y = attention.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
    return y.clone() if saves_copies else y


@replaces("huber_loss")
def _huber_loss(predictions: Tensor, labels: Tensor, reduction: int = 1, delta: float = 1.0) -> Any:
    if predictions.shape != labels.shape or reduction not in range(3) or not payoff.huber_loss(predictions):
        return SLOWER
    return why_not(predictions, labels) or operators.huber_loss.on_ordinary_tensors(
        predictions, labels, None, delta, _REDUCTIONS[reduction]
    )
