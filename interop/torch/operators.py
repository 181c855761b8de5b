"""The operators. Results have the memory format that PyTorch's own would have, and a gradient that of its tensor."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from hotloop import kernels
from hotloop.kernels.ops import copying

from .. import recurrence
from ..needs import wanted
from .execution import execute
from .registration import Operator


def _image(like: Tensor, shape: Any, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format is None:
        memory_format = torch.contiguous_format if like.is_contiguous() else suggest_memory_format(like)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


class Convolution(Operator):
    name, tensors = "conv", "Tensor x, Tensor w, Tensor? bias"
    options = "int[] stride, SymInt[] before, SymInt[] after, int[] dilation, int groups, int[]? output_padding"

    def allocate(self, *args: Any) -> list[Tensor]:
        """It is transposed if it has an `output_padding`."""
        x, w, _, stride, before, after, dilation, groups, extra = args
        sizes = []
        for i, size in enumerate(x.shape[2:]):
            lost = (w.shape[2 + i] - 1) * dilation[i] - before[i] - after[i]
            sizes.append(
                1 + ((size - lost - 1) // stride[i] if extra is None else (size - 1) * stride[i] + lost + extra[i])
            )
        if any(size < 1 for size in sizes):
            raise ValueError(f"x must be large enough for one output on each axis, got shape {tuple(x.shape)}")
        memory_format: Any = torch.contiguous_format
        if x.ndim > 3 and not x.is_meta:
            window = stride, before, dilation, extra is not None, extra or [0] * len(sizes), groups
            try:
                backend = torch._C._select_conv_backend(x, w, None, *window)
                memory_format = torch._C._conv_determine_backend_memory_format(x, w, backend)
            except RuntimeError:  # PyTorch has no such convolution; if we have none either, the kernel says why
                memory_format = None
        return [_image(x, (x.shape[0], w.shape[0] if extra is None else w.shape[1] * groups, *sizes), memory_format)]

    @staticmethod
    def _window(stride: Any, before: Any, after: Any, dilation: Any, groups: int, extra: Any) -> dict[str, Any]:
        given = {"stride": stride, "padding": list(zip(before, after, strict=True)), "dilation": dilation}
        if before == after and all(
            len(set(each)) == 1 for each in (stride, before, dilation)
        ):  # which is checked sooner
            given = {"stride": stride[0], "padding": before[0], "dilation": dilation[0]}
        return given | {"groups": groups} | ({} if extra is None else {"output_padding": extra})

    def forward(self, out: list[Any], *args: Any) -> None:
        (kernels.conv if args[-1] is None else kernels.conv_transpose)(*args[:3], **self._window(*args[3:]), out=out[0])

    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        run = kernels.conv_backward if args[-1] is None else kernels.conv_transpose_backward
        run(results[0], args[0], args[1], **self._window(*args[3:]), **wanted(out))


class Linear(Operator):
    name, tensors, options = "linear", "Tensor x, Tensor w, Tensor? bias", ""

    def allocate(self, *args: Any) -> list[Tensor]:
        return [args[0].new_empty((*args[0].shape[:-1], args[1].shape[0]))]

    def forward(self, out: list[Any], *args: Any) -> None:
        kernels.matmul(args[0], args[1].T, args[2], out=out[0])

    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        dx, dw, dbias = out
        kernels.matmul_backward(results[0], args[0], args[1].T, **wanted([dx, None if dw is None else dw.T, dbias]))


class BatchNorm(Operator):
    name, results = "batch_norm", 3
    tensors, options = "Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? var", "float eps"

    def allocate(self, *args: Any) -> list[Tensor]:
        x = args[0]
        return [_image(x, x.shape), x.new_empty(x.shape[1]), x.new_empty(x.shape[1])]

    def forward(self, out: list[Any], *args: Any) -> None:
        *given, mean, var, eps = args
        _, *statistics = kernels.batch_norm(*given, mean=mean, var=var, eps=eps, out=out[0])
        for own, place in zip(statistics, out[1:], strict=True):
            copying.copy(own, place)

    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        (dy, mean, var), (x, weight, _, stored, _, eps) = results, args
        options = {"mean": mean, "var": var, "eps": eps, "training": stored is None}
        kernels.batch_norm_backward(dy, x, weight, **options, **wanted(out[:3]))


class Pool(Operator):
    """Without `count_include_pad`, it takes the maximum."""

    name, tensors = "pool", "Tensor x"
    options = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool? count_include_pad"

    def allocate(self, *args: Any) -> list[Tensor]:
        (x, *window, ceil_mode, _), sizes = args, []
        for size, taps, stride, padding, dilation in zip(x.shape[2:], *window, strict=True):
            last = (size + 2 * padding - (taps - 1) * dilation - 1 + (stride - 1) * ceil_mode) // stride
            if last < 0:
                raise ValueError(f"x must be at least as large as the window, got shape {tuple(x.shape)}")
            sizes.append(last + (0 if ceil_mode and last * stride >= size + padding else 1))
        always_first = x.ndim == 5 and args[-1] is not None  # as PyTorch's 3-D average
        return [_image(x, (*x.shape[:2], *sizes), torch.contiguous_format if always_first else None)]

    @staticmethod
    def _window(*options: Any) -> dict[str, Any]:
        names = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "count_include_pad"
        given = {name: value for name, value in zip(names, options, strict=True) if value is not None}
        return given | {name: given[name][0] for name in names[:4] if len(set(given[name])) == 1}

    def forward(self, out: list[Any], *args: Any) -> None:
        (kernels.max_pool if args[-1] is None else kernels.avg_pool)(args[0], **self._window(*args[1:]), out=out[0])

    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        run = kernels.max_pool_backward if args[-1] is None else kernels.avg_pool_backward
        run(results[0], args[0], **self._window(*args[1:]), **wanted(out))


class HuberLoss(Operator):
    name, tensors = "huber_loss", "Tensor predictions, Tensor labels, Tensor? weights"
    options = "float delta, str reduction"

    def allocate(self, *args: Any) -> list[Tensor]:
        return [torch.empty_like(args[0]) if args[-1] == "none" else args[0].new_empty(())]

    def forward(self, out: list[Any], *args: Any) -> None:
        kernels.huber_loss(*args[:3], delta=args[3], reduction=args[4], out=out[0])

    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        kernels.huber_loss_backward(*args[:3], delta=args[3], reduction=args[4], dloss=results[0], **wanted(out))


class Recurrence(Operator):
    name, results, differentiable = "recurrent", 4, 3
    tensors = "Tensor x, Tensor w_ih, Tensor w_hh, Tensor params, Tensor? h0, Tensor? state0, Tensor? mask"
    options = "str cell, bool reverse, bool training, bool time_major"

    def allocate(self, *args: Any) -> list[Tensor]:
        x, _, w_hh, *_, cell, _, training, time_major = args
        (n, t, h), *rest = recurrence.result_shapes(cell, x.shape, w_hh.shape[1], x.itemsize, x.is_cuda, training)
        y = x.new_empty_strided((n, t, h), (h, n * h, 1)) if time_major else x.new_empty((n, t, h))
        return [y, *map(x.new_empty, rest)]

    def forward(self, out: list[Any], *args: Any) -> None:
        recurrence.forward(out, *args[:-1])

    def run_repeatably(self, *args: Any) -> Any:
        def write(out: list[Any], *args: Any) -> None:
            out[3].fill(0)
            self.forward(out, *args)
            recurrence.make_repeatable(args[-4], out[0], out[3])

        return tuple(execute(self.allocate, write, args))

    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        x, w_ih, w_hh, params, _, _, mask, cell, reverse, *_ = args
        recurrence.backward(out[:6], results[:3], results[3], x, w_ih, w_hh, params, mask, cell, reverse)


conv, linear, batch_norm, pool = Convolution(), Linear(), BatchNorm(), Pool()
huber_loss, recurrent = HuberLoss(), Recurrence()
