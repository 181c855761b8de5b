"""The operator for convolutions, which has derivatives of any order on our kernels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops import records
from hotloop.kernels.ops.records import Named, Record

from ..buffers import spread
from . import composites, scope
from .registration import Operator, empty_image, is_transformed, needed_gradients


def _memory_format(*args: Any) -> torch.memory_format | None:
    """That of the results of PyTorch's own convolution, in both passes; or None if it has no such convolution."""
    x, w, _, stride, before, _, dilation, groups, output_padding, _ = args
    if x.ndim == 3 or x.is_meta:
        return torch.contiguous_format
    window = stride, before, dilation, output_padding is not None, output_padding or [0] * len(stride), groups
    try:
        return torch._C._conv_determine_backend_memory_format(x, w, torch._C._select_conv_backend(x, w, None, *window))
    except RuntimeError:  # if we have none either, the operation says why
        return None


class Convolution(Operator):
    """A convolution, which is transposed if it has an `output_padding`."""

    def operation(self, *args: Any) -> tuple[Record, Named]:
        x, w, bias, stride, before, after, dilation, groups, output_padding, algorithm = args
        window = {"stride": stride, "padding": [*zip(before, after, strict=True)], "dilation": dilation}
        arguments = {"x": x, "w": w, "bias": bias, "groups": groups, "algorithm": algorithm, **window}
        if output_padding is None:
            return records.conv, arguments
        return records.conv_transpose, arguments | {"output_padding": output_padding}

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return empty_image(args[0], shape, _memory_format(*args))

    def empty_gradient(self, index: int, *args: Any) -> Tensor:
        x, w, *_, groups, output_padding, _ = args
        if index == 2:  # of the bias, which need not be given
            return x.new_empty(w.shape[0] if output_padding is None else w.shape[1] * groups)
        return empty_image(args[index], args[index].shape, _memory_format(*args))

    def unread(self, *args: Any) -> Sequence[int]:
        return (2,)

    def composite_gradients(self, needs: Sequence[bool], upstream: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        return [*itertools.compress(composites.conv_backward(upstream[0], needs, *args), needs)]

    def differentiable_gradients(
        self, needs: Sequence[bool], upstream: Sequence[Any], args: Sequence[Any]
    ) -> Sequence[Any]:
        return HotloopConvGradients.apply(upstream[0], args[0], args[1], needs, args[3:])


def gradients(dy: Tensor, x: Tensor, w: Tensor, needs: Sequence[bool], options: Sequence[Any]) -> list[Any]:
    """The gradients for x, w and the bias, with None for those that are not needed."""
    args = x, w, None, *options
    if is_transformed():
        return composites.conv_backward(dy, needs, x, w, None, *options)
    if torch.is_grad_enabled():
        return spread(conv.differentiable_gradients(needs, [dy], args), needs)
    return spread(conv.run_backward(needs, dy, *args), needs)


class HotloopConvGradients(torch.autograd.Function):
    """The backward pass as a differentiable function.

    The sum of `dy * conv(x, w)` is linear in each of the three tensors, and its gradient for each is one of the three
    passes. So the derivatives of any pass are the other two, with the incoming gradient in the place of one tensor.
    """

    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, needs: Sequence[bool], options: Sequence[Any]) -> Any:
        ctx.save_for_backward(dy, x, w)
        ctx.set_materialize_grads(False)
        ctx.made, ctx.options = needs, options
        return tuple(conv.run_backward(needs, dy, x, w, None, *options))

    @staticmethod
    @scope.hidden_from_dynamo
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        (dy, x, w), (for_dx, for_dw, for_dbias) = ctx.saved_tensors, spread(incoming, ctx.made)
        needs_dy, needs_x, needs_w = needed_gradients(ctx, (dy, x, w))
        terms, to_x, to_w = [], None, None
        if for_dx is not None:
            terms += [conv(for_dx, w, None, *ctx.options)] if needs_dy else []
            to_w = gradients(dy, for_dx, w, [False, True, False], ctx.options)[1] if needs_w else None
        if for_dw is not None:
            terms += [conv(x, for_dw, None, *ctx.options)] if needs_dy else []
            to_x = gradients(dy, x, for_dw, [True, False, False], ctx.options)[0] if needs_x else None
        if for_dbias is not None and needs_dy:
            terms.append(for_dbias.reshape(-1, *[1] * (dy.ndim - 2)).expand(dy.shape))
        return sum(terms[1:], terms[0]) if terms else None, to_x, to_w, None, None


conv = Convolution(
    records.conv,
    "conv",
    "Tensor x, Tensor w, Tensor? bias, int[] stride, SymInt[] before, SymInt[] after, int[] dilation, int groups, "
    "int[]? output_padding, str algorithm",
    composites.conv,
)
