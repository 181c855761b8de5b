"""The kernels as differentiable functions of tensors. Arguments are those of their namesakes in `hotloop.kernels`."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import ActivationLike
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.settings import CONV_ALGORITHMS
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS
from hotloop.kernels.ops.epilogue import EpilogueLike

from .. import formulas
from ..buffers import REQUIRED
from . import autocast, convolution, operators
from .naming import named
from .precision import HALVES, check_real, widened
from .registration import Operator, needs_gradient

Operands: TypeAlias = Sequence[Tensor | float]


def check_tensors(**given: Tensor | None) -> None:
    """The first tensor must have a real dtype. The others must have its dtype, or be None if they are optional."""
    dtype = None
    for name, tensor in given.items():
        if tensor is None and name not in REQUIRED:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if dtype is None:
            dtype = check_real(name, tensor)
        elif tensor.dtype != dtype:
            raise TypeError(f"{name} must be {dtype} like the other tensors, got {tensor.dtype}")


def _device_of_numbers(x: Tensor) -> Any:
    """Beside 16 bits a number is read on the host, which would wait for a GPU that held it."""
    return "cpu" if x.is_cuda and x.dtype in HALVES else x.device


def _product(
    plain: Operator, fused: Operator, args: Sequence[Any], activation: EpilogueLike, operands: Operands
) -> Tensor:
    """Call a product's operator, or its fused form if there is an epilogue."""
    if not isinstance(operands, tuple | list):
        raise TypeError("operands must be a tuple of tensors and numbers, such as (skip,); got a single value")
    if activation is None and not operands:
        return plain(*args)
    x, name = args[0], named(formulas.name_of, activation, len(operands))
    tensors = []
    for index, operand in enumerate(operands):
        if operand is None:
            raise TypeError("operands must hold tensors and numbers, got None")
        if isinstance(operand, numbers.Real):
            operand = x.new_full((), operand, dtype=widened(x.dtype), device=_device_of_numbers(x))
        else:
            check_tensors(x=x, **{f"operands[{index}]": operand})
        tensors.append(operand)
    return fused(*args[:3], *tensors, *[None] * (MOST_OPERANDS - len(tensors)), *args[3:], name)


def _convolution_arguments(
    x: Tensor, w: Tensor, bias: Tensor | None, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int,
    output_padding: PerAxis | None, algorithm: str,
) -> tuple[Any, ...]:  # fmt: skip
    check_tensors(x=x, w=w, bias=bias)
    rank = geometry.spatial_rank(x, w)
    strides, dilations = geometry.per_axis("stride", stride, rank), geometry.per_axis("dilation", dilation, rank)
    if output_padding is not None and isinstance(padding, str):
        raise TypeError(f"padding must be numbers for a transposed convolution, got {padding!r}")
    spans = [(taps - 1) * dilations[i] + 1 for i, taps in enumerate(w.shape[2:])]
    pads = geometry.pads(padding, tuple(x.shape[2:]), spans, strides)
    extras = None if output_padding is None else list(geometry.per_axis("output_padding", output_padding, rank, 0))
    window = list(strides), [pad[0] for pad in pads], [pad[1] for pad in pads], list(dilations)
    algorithm = checks.choice("algorithm", algorithm, CONV_ALGORITHMS)
    return x, w, bias, *window, checks.integer("groups", groups, 1), extras, algorithm


@autocast.in_low_precision
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    dilation: PerAxis = 1, groups: int = 1, activation: EpilogueLike = None, operands: Operands = (),
    algorithm: str = "auto",
) -> Tensor:  # fmt: skip
    """The convolution of x (N, C, *spatial) with w (K, C/groups, *kernel)."""
    args = _convolution_arguments(x, w, bias, stride, padding, dilation, groups, None, algorithm)
    return _product(convolution.conv, operators.fused_conv, args, activation, operands)


@autocast.in_low_precision
def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, activation: EpilogueLike = None,
    operands: Operands = (), algorithm: str = "auto",
) -> Tensor:  # fmt: skip
    """The transposed convolution of x (N, C, *spatial) with w (C, K/groups, *kernel)."""
    args = _convolution_arguments(x, w, bias, stride, padding, dilation, groups, output_padding, algorithm)
    return _product(convolution.conv, operators.fused_conv, args, activation, operands)


@autocast.in_low_precision
def linear(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, activation: EpilogueLike = None, operands: Operands = ()
) -> Tensor:
    """`activation(x @ w.T + bias, *operands)`."""
    check_tensors(x=x, w=w, bias=bias)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(
            f"w must be (outputs, inputs) for x (..., inputs) of shape {tuple(x.shape)}, got {tuple(w.shape)}"
        )
    return _product(operators.linear, operators.fused_linear, (x, w, bias), activation, operands)


def _check_norm(x: Tensor, **vectors: Tensor | None) -> None:
    """Beside a 16-bit x, the vectors may all be float32."""
    check_tensors(x=x)
    if not all(v is None or (isinstance(v, Tensor) and v.dtype == widened(x.dtype)) for v in vectors.values()):
        check_tensors(x=x, **vectors)
    if not 2 <= x.ndim <= 5:
        raise ValueError(f"x must be (N, C, ...) with up to 5 axes, got shape {tuple(x.shape)}")


@autocast.in_float32_on_gpu
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5,
    activation: ActivationLike = None,
) -> Tensor:  # fmt: skip
    """Group norm of x (N, C, ...). With as many groups as channels, it is instance norm."""
    _check_norm(x, weight=weight, bias=bias)
    return operators.group_norm(
        x, weight, bias, checks.integer("groups", groups, 1), eps, named(formulas.name_of, activation)
    )


@autocast.in_float32_on_gpu
def batch_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, mean: Tensor | None = None,
    var: Tensor | None = None, eps: float = 1e-5, activation: ActivationLike = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Batch norm. Returns y, and the mean and biased variance that it used (by default the batch's), as constants."""
    _check_norm(x, weight=weight, bias=bias, mean=mean, var=var)
    if needs_gradient([mean, var]):
        raise ValueError("mean and var must be constants, got a tensor that requires a gradient")
    return operators.batch_norm(x, weight, bias, mean, var, eps, named(formulas.name_of, activation))


def _pooled(
    x: Tensor, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, *flags: Any
) -> Tensor:
    check_tensors(x=x)
    rank, stride = geometry.spatial_rank(x), size if stride is None else stride
    given = {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}
    window = [list(geometry.per_axis(name, value, rank, int(name != "padding"))) for name, value in given.items()]
    return operators.pool(x, *window, *flags)


@autocast.in_float32_on_gpu
def max_pool(
    x: Tensor, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """The largest value in each window of x (N, C, *spatial)."""
    return _pooled(x, kernel_size, stride, padding, dilation, bool(ceil_mode), None)


@autocast.in_float32_on_gpu
def avg_pool(
    x: Tensor, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:  # fmt: skip
    """The mean of each window of x (N, C, *spatial)."""
    return _pooled(x, kernel_size, stride, padding, 1, bool(ceil_mode), bool(count_include_pad))


@autocast.promoting
def huber_loss(
    predictions: Tensor, labels: Tensor, weights: Tensor | None = None, *, delta: float = 1.0,
    reduction: str = "mean_by_nonzero_weight_count",
) -> Tensor:  # fmt: skip
    """`kernels.huber_loss`, which has gradients for all three tensors."""
    check_tensors(predictions=predictions, labels=labels, weights=weights)
    return operators.huber_loss(predictions, labels, weights, delta, reduction)
