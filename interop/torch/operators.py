"""The operators. A result has the memory format that PyTorch's own would have, and a gradient that of its tensor."""

from typing import Any

import torch
from torch import Tensor

from hotloop import kernels
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops import records
from hotloop.kernels.ops.records import Named, Record

from .. import recurrence
from .registration import Operator, empty_image


class Convolution(Operator):
    """A convolution, which is transposed if it has an `output_padding`."""

    def operation(self, *args: Any) -> tuple[Record, Named]:
        x, w, bias, stride, before, after, dilation, groups, output_padding = args
        window = {"stride": stride, "padding": [*zip(before, after, strict=True)], "dilation": dilation}
        arguments = {"x": x, "w": w, "bias": bias, "groups": groups, **window}
        if output_padding is None:
            return records.conv, arguments
        return records.conv_transpose, arguments | {"output_padding": output_padding}

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        x, w, _, stride, before, _, dilation, groups, output_padding = args
        if x.ndim == 3 or x.is_meta:
            return x.new_empty(shape)
        window = stride, before, dilation, output_padding is not None, output_padding or [0] * len(stride), groups
        try:
            backend = torch._C._select_conv_backend(x, w, None, *window)
            return empty_image(x, shape, torch._C._conv_determine_backend_memory_format(x, w, backend))
        except RuntimeError:  # PyTorch has no such convolution; if we have none either, the operation says why
            return empty_image(x, shape)


class Pool(Operator):
    """Average pooling, or max pooling if `count_include_pad` is None."""

    def operation(self, *args: Any) -> tuple[Record, Named]:
        if args[-1] is None:
            return records.max_pool, dict(zip(self._names, args[:-1], strict=False))
        return super().operation(*args)

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        is_3d_average = len(shape) == 5 and args[-1] is not None
        return empty_image(args[0], shape, torch.contiguous_format if is_3d_average else None)


def _linear(x: Any, w: Any, bias: Any, out: Any) -> Any:
    return kernels.matmul(x, w.T, bias, out=out)


def _linear_backward(dy: Any, x: Any, w: Any, needs: Any, out: Any) -> None:
    dx, dw, dbias = out
    kernels.matmul_backward(dy, x, w.T, needs=needs, out=(dx, None if dw is None else dw.T, dbias))


_LINEAR = Record(_linear, _linear_backward, ("x", "w", "bias"), lambda x, w, **_: [(*x.shape[:-1], w.shape[0])])


class Linear(Operator):
    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return args[0].new_empty(shape)


class HuberLoss(Operator):
    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return torch.empty_like(args[0]) if shape else args[0].new_empty(())


class Recurrence(Operator):
    """Any recurrent layer. Its last option, `time_major`, chooses the memory order of y."""

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        x, time_major, (batch, _, hidden) = args[0], args[-1], shape
        return x.new_empty_strided(shape, (hidden, batch * hidden, 1)) if time_major else x.new_empty(shape)


batch_norm = Operator(
    records.batch_norm, "batch_norm", "Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? var, float eps"
)
conv = Convolution(
    records.conv,
    "conv",
    "Tensor x, Tensor w, Tensor? bias, int[] stride, SymInt[] before, SymInt[] after, int[] dilation, int groups, "
    "int[]? output_padding",
)
huber_loss = HuberLoss(
    records.huber_loss,
    "huber_loss",
    "Tensor predictions, Tensor labels, Tensor? weights, float delta, str reduction",
    run_time=1,
)
linear = Linear(_LINEAR, "linear", "Tensor x, Tensor w, Tensor? bias")
pool = Pool(
    records.avg_pool,
    "pool",
    "Tensor x, int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool? count_include_pad",
)
recurrent = Recurrence(
    recurrence.RECORD,
    "recurrent",
    "Tensor x, Tensor w_ih, Tensor w_hh, Tensor params, Tensor? h0, Tensor? state0, Tensor? mask, str cell, "
    "bool reverse, bool training, bool time_major",
)
