"""Transposed convolution: a convolution's passes with their roles exchanged."""

from collections.abc import Sequence

from hotloop.kernels.core import checks, geometry, packing
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.problems import Convolution

from .conv import Call, ConvGradients, checked_convolution
from .dispatch import planned
from .epilogue import EpilogueLike, Operands


def _convolution(
    x: Array, w: Array, stride: PerAxis, padding: Padding, output_padding: PerAxis, dilation: PerAxis, groups: int,
    algorithm: str,
) -> Convolution:  # fmt: skip
    """The convolution that takes the result back to x."""
    groups = checks.integer("groups", groups, 1)
    if w.ndim != x.ndim or w.size == 0 or w.shape[0] != x.shape[1]:
        raise ValueError(
            f"w must be (C, K/groups, *kernel), none empty, for x (N, C, ...) of shape {x.shape}; got {w.shape}"
        )
    if x.shape[1] % groups:
        raise ValueError(f"groups must divide the {x.shape[1]} channels of x, got {groups}")
    axes = geometry.transposed_slides(x.shape[2:], w.shape[2:], stride, padding, output_padding, dilation)
    return checked_convolution(len(x), w.shape[1] * groups, x.shape[1], groups, axes, algorithm)


@planned("operands")
def conv_transpose(
    x: Tensor,
    w: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: EpilogueLike = None,
    operands: Operands = (),
    algorithm: str = "auto",
    out: Tensor | None = None,
) -> Array:
    """The transpose of `conv`, plus the bias, for x (N, C, *spatial), w (C, K/groups, *kernel) and bias (K,).

    `activation` and `operands` are applied to that sum as in `conv`.

    Along an axis, the result has `(size - 1) * stride + (taps - 1) * dilation + 1` positions, less the padding, plus
    `output_padding` at the end. With "same", and with "causal", which trims only the end, it has `size * stride`.
    """
    x = geometry.images(x, halves="on any device")
    w, snapshot = packing.unwrap("w", w, x)
    g = _convolution(x, w, stride, padding, output_padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g, transposed=True).forward(bias, activation, operands, out)


@planned("operands")
def conv_transpose_backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor | Packed,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
    bias: Tensor | None = None,
    activation: EpilogueLike = None,
    operands: Operands = (),
    y: Tensor | None = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> ConvGradients:
    """The gradients of `conv_transpose`; the arguments are as for `conv_backward`."""
    x = geometry.images(x, halves="on any device")
    w, snapshot = packing.unwrap("w", w, x)
    g = _convolution(x, w, stride, padding, output_padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g, transposed=True).backward(dy, bias, activation, operands, y, needs, out, accumulate)
