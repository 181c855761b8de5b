"""The operators that `preparation` puts in a graph. Their bodies run wherever no rule takes them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop import kernels
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops import records

from ..execution import as_array
from ..registration import Operator, empty_image

# By mode and number of spatial axes: the name of ATen's operator.
UPSAMPLING = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("trilinear", 3): "upsample_trilinear3d",
    ("bicubic", 2): "upsample_bicubic2d",
}


def _last_arguments(align_corners: bool | None, scales: Sequence[float] | None) -> list[Any]:
    return [*([] if align_corners is None else [align_corners]), *(scales or [])]


def _empty_result(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    return empty_image(x, (*x.shape[:2], *size))


def _as_declared(y: Tensor, x: Tensor, size: Sequence[int]) -> Tensor:
    return y if y.stride() == (like := _empty_result(x, size)).stride() else like.copy_(y)


@torch.library.custom_op("hotloop::upsample", mutates_args=())
def upsample(
    x: Tensor, size: Sequence[int], mode: str, align_corners: bool | None, scales: Sequence[float] | None
) -> Tensor:
    """One of ATen's upsampling operators, under a name that nothing decomposes."""
    y = getattr(torch.ops.aten, UPSAMPLING[mode, len(size)]).default(x, size, *_last_arguments(align_corners, scales))
    return _as_declared(y, x, size)


@torch.library.custom_op("hotloop::upsample_backward", mutates_args=())
def upsample_backward(
    dy: Tensor, size: Sequence[int], mode: str, align_corners: bool | None, scales: Sequence[float] | None
) -> Tensor:
    """The gradient of `upsample` for an x of this size. Most of ATen's cannot be traced with symbolic sizes."""
    backward = getattr(torch.ops.aten, f"{UPSAMPLING[mode, len(size)]}_backward").default
    dx = backward(dy, dy.shape[2:], (*dy.shape[:2], *size), *_last_arguments(align_corners, scales))
    return _as_declared(dx, dy, size)


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.options = inputs[0].shape[2:], *inputs[2:]


upsample.register_fake(_empty_result)
upsample_backward.register_fake(_empty_result)
upsample.register_autograd(lambda ctx, dy: (upsample_backward(dy, *ctx.options), *[None] * 4), setup_context=_remember)


@torch.library.custom_op("hotloop::dropout", mutates_args=())
def dropout(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    """`kernels.dropout`. Its gradient is the same call, so only the seed is saved."""
    y = torch.empty_like(x)
    kernels.dropout(as_array(x), rate, seed=int(seed), out=as_array(y))
    return y


def _remember_draw(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rate = inputs[2]


dropout.register_fake(lambda x, seed, rate: torch.empty_like(x))
dropout.register_autograd(
    lambda ctx, dy: (dropout(dy, *ctx.saved_tensors, ctx.rate), None, None), setup_context=_remember_draw
)


class _CrossEntropy(Operator):
    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return args[0].new_empty(shape)


cross_entropy = _CrossEntropy(
    records.softmax_cross_entropy,
    "cross_entropy",
    "Tensor logits, Tensor labels, Tensor weights, str reduction",
    lambda logits, labels, weights, _: F.cross_entropy(logits, labels, reduction="none") * weights,
)
