"""Our operations in PyTorch's own, for what our kernels lack: second derivatives, `torch.func` and batched gradients.

Each function has the arguments of its operator in `operators`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formulas import Evaluator

FORMULAS = Evaluator(
    torch, sigmoid=torch.sigmoid, normal_cdf=torch.special.ndtr, splat=lambda like, number: like.new_full((), number)
)
Ints = Sequence[int]


def _padded(x: Tensor, before: Ints, after: Ints, sign: int = 1) -> Tensor:
    """x with zeros added at the ends of its last axes; or with a sign of -1, with as much cut off."""
    return F.pad(x, [sign * pad for pair in reversed([*zip(before, after, strict=True)]) for pad in pair])


def conv(
    x: Tensor, w: Tensor, bias: Tensor | None, stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    output_padding: Ints | None, algorithm: str,
) -> Tensor:  # fmt: skip
    zeros, transposed = [0] * len(stride), output_padding is not None
    if list(before) == list(after):
        return torch.convolution(x, w, bias, stride, before, dilation, transposed, output_padding or zeros, groups)
    if output_padding is None:
        return torch.convolution(_padded(x, before, after), w, bias, stride, zeros, dilation, False, zeros, groups)
    whole = torch.convolution(x, w, bias, stride, zeros, dilation, True, output_padding, groups)
    return _padded(whole, before, after, -1)


def conv_backward(
    dy: Tensor, needs: Sequence[bool], x: Tensor, w: Tensor, bias: Tensor | None, stride: Ints, before: Ints,
    after: Ints, dilation: Ints, groups: int, output_padding: Ints | None, algorithm: str,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of `conv` for x, w and the bias, with None for those that are not needed."""
    zeros, transposed, is_even = [0] * len(stride), output_padding is not None, list(before) == list(after)
    if not is_even:
        dy, x = (_padded(dy, before, after), x) if transposed else (dy, _padded(x, before, after))
    window = stride, before if is_even else zeros, dilation, transposed, output_padding or zeros, groups
    dx, dw, dbias = torch.ops.aten.convolution_backward(dy, x, w, dy.shape[1:2], *window, needs)
    if needs[0] and not (is_even or transposed):
        dx = _padded(dx, before, after, -1)
    return [gradient if needed else None for gradient, needed in zip((dx, dw, dbias), needs, strict=True)]


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, var: Tensor | None, eps: float,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    y = torch.batch_norm(x, weight, bias, mean, var, mean is None, 0.0, eps, False)
    if mean is None or var is None:
        var, mean = torch.var_mean(x.detach(), [0, *range(2, x.ndim)], correction=0)
    return FORMULAS.activated(activation, y), mean, var


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, activation: str
) -> Tensor:
    return FORMULAS.activated(activation, torch.group_norm(x.contiguous(), groups, weight, bias, eps))


def pool(
    x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool,
    count_include_pad: bool | None,
) -> Tensor:  # fmt: skip
    if count_include_pad is None:
        return getattr(F, f"max_pool{x.ndim - 2}d")(x, kernel_size, stride, padding, dilation, ceil_mode)
    return getattr(F, f"avg_pool{x.ndim - 2}d")(x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def huber_loss(predictions: Tensor, labels: Tensor, weights: Tensor | None, delta: float, reduction: str) -> Tensor:
    errors = predictions - labels
    weights = errors.new_ones(()) if weights is None else weights
    errors = torch.where((weights == 0) & ~errors.isfinite(), 0, errors)  # a zero weight hides NaN and infinity
    clipped = errors.clamp(-delta, delta)
    losses = weights * (clipped * (errors - clipped / 2))
    if reduction in ("none", "sum"):
        return losses if reduction == "none" else losses.sum()
    counted = {"mean": torch.ones_like(weights), "mean_by_weight": weights}.get(reduction, weights != 0)
    divisor = counted.expand_as(losses).sum()
    return torch.where(divisor == 0, 0, losses.sum() / torch.where(divisor == 0, 1, divisor))
