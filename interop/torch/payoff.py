"""Whether our kernel is faster than PyTorch's, judged by shapes alone, so that a program's results repeat."""

from collections.abc import Sequence

from torch import Tensor


def convolution(
    x: Tensor, w: Tensor, stride: Sequence[int], dilation: Sequence[int], transposed: bool, groups: int
) -> bool:
    return True


def batch_norm(x: Tensor, training: bool) -> bool:
    return training and x.numel() >= 1 << 20


def group_norm(x: Tensor, groups: int) -> bool:
    return True


def pool(x: Tensor, size: Sequence[int], is_maximum: bool) -> bool:
    if x.numel() < 1 << 17 or x.shape[1] < 8:
        return False
    if x.is_contiguous():
        return x.requires_grad or not (is_maximum and x.ndim == 3)
    return x.ndim == 5 if not is_maximum else x.ndim == 4 and x.numel() >= 1 << 21


def huber_loss(x: Tensor) -> bool:
    return True
