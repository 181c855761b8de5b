"""Transposed convolution: a convolution's passes with their roles exchanged."""

from collections.abc import Sequence

from . import checks, geometry, layout, packing, sums
from .activations import forward_address, through_activation
from .checks import ActivationLike, Array, Shape, Tensor
from .conv_passes import Geometry, checked_geometry, convolve, weight_gradient
from .convolution import ConvGradients
from .cpu.conv_plan import BACKWARD_DATA, FORWARD
from .geometry import Padding, PerAxis
from .packing import Packed


def _geometry(
    x: Array, w: Array, stride: PerAxis, padding: Padding, output_padding: PerAxis, dilation: PerAxis, groups: int,
    algorithm: str,
) -> tuple[Geometry, Shape]:  # fmt: skip
    """The convolution that takes the result back to x, and the result's shape."""
    groups = checks.integer("groups", groups, 1)
    if w.ndim != x.ndim or w.size == 0 or w.shape[0] != x.shape[1]:
        raise ValueError(
            f"w must be (C, K/groups, *kernel), none empty, for x (N, C, ...) of shape {x.shape}; got {w.shape}"
        )
    if x.shape[1] % groups:
        raise ValueError(f"groups must divide the {x.shape[1]} channels of x, got {groups}")
    axes = geometry.transposed_slides(x.shape[2:], w.shape[2:], stride, padding, output_padding, dilation)
    if algorithm == "auto" and any(axis.before == 0 < axis.after for axis in axes):  # causal: only the end is trimmed
        algorithm = "direct"
    g = checked_geometry(len(x), w.shape[1] * groups, x.shape[1], groups, axes, algorithm)
    return g, (len(x), g.channels, *(axis.size for axis in axes))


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
    activation: ActivationLike = None,
    algorithm: str = "auto",
    out: Tensor | None = None,
) -> Array:
    """The transpose of `conv`, plus the bias, for x (N, C, *spatial), w (C, K/groups, *kernel) and bias (K,).

    Along an axis, the result has `(size - 1) * stride + (taps - 1) * dilation + 1` positions, less the padding, plus
    `output_padding` at the end. With "same", and with "causal", which trims only the end, it has `size * stride`.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x.dtype)
    g, shape = _geometry(x, w, stride, padding, output_padding, dilation, groups, algorithm)
    bias, function = checks.vector("bias", bias, x.dtype, g.channels), checks.activation(activation)
    out = checks.output(out, x.dtype, shape, x=x, w=w, bias=bias)
    y = layout.image_like(x, shape) if out is None else out
    return convolve(BACKWARD_DATA, g, x, w, snapshot, y, bias, forward_address(function, x.dtype))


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
    activation: ActivationLike = None,
    y: Tensor | None = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> ConvGradients:
    """The gradients of `conv_transpose`; the arguments are as for `conv_backward`."""
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x.dtype)
    g, shape = _geometry(x, w, stride, padding, output_padding, dilation, groups, algorithm)
    bias, function = checks.vector("bias", bias, x.dtype, g.channels), checks.activation(activation)
    dy, y = checks.real("dy", dy, x.dtype, shape), None if y is None else checks.real("y", y, x.dtype, shape)
    shapes = {"dx": x.shape, "dw": w.shape, "dbias": (g.channels,)}
    dx, dw, dbias = checks.gradient_outputs(needs, out, accumulate, x.dtype, shapes, dy=dy, x=x, w=w, bias=bias, y=y)
    if function is not None:
        dy = through_activation(
            function, dy, y, lambda: convolve(BACKWARD_DATA, g, x, w, snapshot, layout.image_like(x, shape), bias)
        )
    if needs[0]:
        add, dx = accumulate and dx is not None, layout.image_like(x, x.shape) if dx is None else dx
        convolve(FORWARD, g, dy, w, snapshot, dx, add=add)
    if needs[1]:
        add, dw = (
            accumulate and dw is not None,
            layout.empty(w.shape, x.dtype, layout.order_of(w)) if dw is None else dw,
        )
        weight_gradient(g, x, dy, dw, None, add)
    if needs[2]:
        dbias = layout.deliver(sums.per_channel(dy), dbias, accumulate)
    return ConvGradients(dx, dw, dbias)
