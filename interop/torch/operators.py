"""The operators, but for `convolution`'s and the recurrent one. A result has the memory format of PyTorch's own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop import kernels
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS
from hotloop.kernels.ops import records
from hotloop.kernels.ops.records import Named, Record

from .. import formulas
from . import composites
from .convolution import conv
from .registration import Operator, empty_image


class Pool(Operator):
    """Average pooling, or max pooling if `count_include_pad` is None."""

    def operation(self, *args: Any) -> tuple[Record, Named]:
        if args[-1] is None:
            return records.max_pool, dict(zip(self._names, args[:-1], strict=False))
        return super().operation(*args)

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        is_3d_average = len(shape) == 5 and args[-1] is not None
        return empty_image(args[0], shape, torch.contiguous_format if is_3d_average else None)


class Norm(Operator):
    """A norm, whose tensors are first x, the weight and the bias."""

    def unread(self, *args: Any) -> Sequence[int]:
        return (2,) if args[-1] == "identity" else ()


def _linear(x: Any, w: Any, bias: Any, out: Any, **fusion: Any) -> Any:
    return kernels.matmul(x, w.T, bias, out=out, **fusion)


def _linear_backward(
    dy: Any, x: Any, w: Any, bias: Any, needs: Any, out: Any, activation: Any = None, operands: Any = (), y: Any = None
) -> None:
    out = out[0], None if out[1] is None else out[1].T, *out[2:]
    kernels.matmul_backward(dy, x, w.T, bias=bias, activation=activation, operands=operands, y=y, needs=needs, out=out)


_LINEAR = Record(
    _linear, _linear_backward, ("x", "w", "bias", "*operands"), lambda x, w, **_: [(*x.shape[:-1], w.shape[0])]
)


class Linear(Operator):
    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return args[0].new_empty(shape)

    def unread(self, *args: Any) -> Sequence[int]:
        return (2,)


def as_number(view: Any) -> Scalar:
    return Scalar(view.slot.planner.prepare(float, view), float)


class Fused(Operator):
    """A product's operator with an epilogue. The operands follow x, w and the bias, and None fills their places up."""

    def __init__(self, product: Operator) -> None:
        self._product, parameters = product, product.parameters.split(", ")
        parameters[3:3] = [f"Tensor? operand{index}" for index in range(MOST_OPERANDS)]
        schema = ", ".join([*parameters, "str activation"])
        super().__init__(product.record, f"fused_{product.name}", schema, self._unfused, saved=["y"])

    def _parts(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The product's arguments, and the operands."""
        operands = tuple([operand for operand in args[3 : self._tensors] if operand is not None])
        return (*args[:3], *args[self._tensors : -1]), operands

    def _unfused(self, *args: Any) -> Tensor:
        product, operands = self._parts(args)
        return composites.FORMULAS.activated(args[-1], self._product(*product), *operands)

    def operation(self, *args: Any) -> tuple[Record, Named]:
        product, operands = self._parts(args)
        record, arguments = self._product.operation(*product)
        if isinstance(x := args[0], View):  # beside 16 bits, a number has come as a float32 tensor without axes
            operands = tuple([view if view.dtype == x.dtype else as_number(view) for view in operands])
        return record, {**arguments, "activation": formulas.named(args[-1]), "operands": operands}

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return self._product.first_result(shape, *self._parts(args)[0])


class HuberLoss(Operator):
    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        return torch.empty_like(args[0]) if shape else args[0].new_empty(())


batch_norm = Norm(
    records.batch_norm,
    "batch_norm",
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? var, float eps, str activation",
    composites.batch_norm,
)
group_norm = Norm(
    records.group_norm,
    "group_norm",
    "Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, str activation",
    composites.group_norm,
)
huber_loss = HuberLoss(
    records.huber_loss,
    "huber_loss",
    "Tensor predictions, Tensor labels, Tensor? weights, float delta, str reduction",
    composites.huber_loss,
    run_time=1,
)
linear = Linear(_LINEAR, "linear", "Tensor x, Tensor w, Tensor? bias", F.linear)
pool = Pool(
    records.avg_pool,
    "pool",
    "Tensor x, int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool? count_include_pad",
    composites.pool,
)
fused_conv, fused_linear = Fused(conv), Fused(linear)
