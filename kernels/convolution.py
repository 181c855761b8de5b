"""Convolution (cross-correlation, as in PyTorch) over 1 to 3 spatial axes, and its transpose."""

from collections.abc import Sequence
from typing import NamedTuple

from . import checks, geometry, layout, packing
from .activations import forward_address, through_activation
from .checks import ActivationLike, Array, Tensor
from .conv_passes import Geometry, checked_geometry, convolve, weight_gradient
from .cpu.conv_plan import BACKWARD_DATA, FORWARD
from .geometry import Padding, PerAxis
from .packing import Packed


class ConvGradients(NamedTuple):
    dx: Array | None
    dw: Array | None
    dbias: Array | None


def _geometry(
    x: Array, w: Array, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, algorithm: str
) -> Geometry:
    groups = checks.integer("groups", groups, 1)
    if w.ndim != x.ndim or w.size == 0:
        raise ValueError(f"w must be (K, C/groups, *kernel) with {x.ndim} axes like x, none empty; got shape {w.shape}")
    if x.shape[1] != w.shape[1] * groups:
        raise ValueError(
            f"x must have {w.shape[1] * groups} channels on axis 1 for w of shape {w.shape} and groups={groups}, "
            f"got shape {x.shape}"
        )
    if w.shape[0] % groups:
        raise ValueError(f"groups must divide the {w.shape[0]} filters of w, got {groups}")
    axes = geometry.slides(x.shape[2:], w.shape[2:], stride, padding, dilation)
    return checked_geometry(x.shape[0], x.shape[1], w.shape[0], groups, axes, algorithm)


def conv(
    x: Tensor,
    w: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: ActivationLike = None,
    algorithm: str = "auto",
    out: Tensor | None = None,
) -> Array:
    """`activation(x * w + bias)`, for x (N, C, *spatial), w (K, C/groups, *kernel) and bias (K,), at any strides.

    `stride` and `dilation` are an integer or one for each axis. `padding` is an integer, one integer or
    (before, after) pair for each axis, "valid", "same" (ceil(size / stride) outputs) or "causal" (1-D only).
    The result is (N, K, *outputs): channels-first in memory if x is, and otherwise channels-last, which is faster.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x.dtype)
    g = _geometry(x, w, stride, padding, dilation, groups, algorithm)
    bias, function = checks.vector("bias", bias, x.dtype, g.filters), checks.activation(activation)
    out = checks.output(out, x.dtype, g.y_shape, x=x, w=w, bias=bias)
    y = layout.image_like(x, g.y_shape) if out is None else out
    return convolve(FORWARD, g, x, w, snapshot, y, bias, forward_address(function, x.dtype))


def conv_backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor | Packed,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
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
    """The gradients of `conv` for x, w and the bias, each in its operand's memory order.

    With an activation, pass the forward call's `bias` too; its result `y` saves computing the convolution again.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x.dtype)
    g = _geometry(x, w, stride, padding, dilation, groups, algorithm)
    bias, function = checks.vector("bias", bias, x.dtype, g.filters), checks.activation(activation)
    dy = checks.real("dy", dy, x.dtype, g.y_shape)
    y = None if y is None else checks.real("y", y, x.dtype, g.y_shape)
    shapes = {"dx": x.shape, "dw": w.shape, "dbias": (g.filters,)}
    dx, dw, dbias = checks.gradient_outputs(needs, out, accumulate, x.dtype, shapes, dy=dy, x=x, w=w, bias=bias, y=y)
    if function is not None:
        dy = through_activation(
            function, dy, y, lambda: convolve(FORWARD, g, x, w, snapshot, layout.image_like(x, g.y_shape), bias)
        )
    if needs[1] or needs[2]:
        add = accumulate and dw is not None
        if needs[1] and dw is None:
            dw = layout.empty(w.shape, x.dtype, layout.order_of(w))
        totals = layout.workplace(dbias, (g.filters,), x.dtype, (0,), accumulate) if needs[2] else None
        weight_gradient(g, dy, x, dw, totals, add)
        dbias = None if totals is None else layout.deliver(totals, dbias, accumulate)
    if needs[0]:
        add, dx = accumulate and dx is not None, layout.image_like(x, x.shape) if dx is None else dx
        convolve(BACKWARD_DATA, g, dy, w, snapshot, dx, add=add)
    return ConvGradients(dx, dw, dbias)
