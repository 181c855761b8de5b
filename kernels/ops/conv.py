"""Convolution (cross-correlation, as in PyTorch) over 1 to 3 spatial axes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from hotloop.kernels.core import checks, geometry, layout, packing, settings
from hotloop.kernels.core.checks import ActivationLike, Array, Shape, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.problems import BACKWARD_DATA, FORWARD, Convolution, Slide
from hotloop.kernels.core.views import Scalar, backend_of
from hotloop.kernels.cpu.conv.passes import require_winograd
from hotloop.kernels.formulas.activations import checked_activation

from .activation import activation_vjp
from .dispatch import planned
from .sums import per_channel


class ConvGradients(NamedTuple):
    dx: Array | None
    dw: Array | None
    dbias: Array | None


def checked_convolution(
    batch: int, channels: int, filters: int, groups: int, axes: tuple[Slide, ...], algorithm: str
) -> Convolution:
    if checks.choice("algorithm", algorithm, settings.CONV_ALGORITHMS) == "auto":
        algorithm = settings.get_conv_algorithm()
    g = Convolution(batch, channels, filters, groups, axes, algorithm)
    if algorithm == "winograd":
        require_winograd(g)
    return g


def _convolution(
    x: Array, w: Array, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, algorithm: str
) -> Convolution:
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
    return checked_convolution(x.shape[0], x.shape[1], w.shape[0], groups, axes, algorithm)


class Call(NamedTuple):
    """The checked operands of a convolution; or of its transpose, whose forward pass is `g`'s data gradient."""

    x: Array
    w: Array
    snapshot: Scalar | None
    g: Convolution
    transposed: bool = False

    @property
    def y_shape(self) -> Shape:
        return self.g.x_shape if self.transposed else self.g.y_shape

    def forward(self, bias: Tensor | None, activation: ActivationLike, out: Tensor | None) -> Array:
        x, shape = self.x, self.y_shape
        bias, function = checks.vector("bias", bias, x, shape[1]), checked_activation(activation)
        out = checks.output(out, x, shape, x=x, w=self.w, bias=bias)
        y = layout.image_like(x, shape) if out is None else out
        if len(x):
            kind = BACKWARD_DATA if self.transposed else FORWARD
            backend_of(x).conv.convolve(kind, self.g, x, self.w, self.snapshot, y, bias, function, False)
        return y

    def backward(
        self, dy: Tensor, bias: Tensor | None, activation: ActivationLike, y: Tensor | None, needs: Sequence[bool],
        out: Sequence[Tensor | None] | None, accumulate: bool,
    ) -> ConvGradients:  # fmt: skip
        x, w, shape, passes = self.x, self.w, self.y_shape, backend_of(self.x).conv
        bias, function = checks.vector("bias", bias, x, shape[1]), checked_activation(activation)
        dy, y = checks.real("dy", dy, x, shape), None if y is None else checks.real("y", y, x, shape)
        shapes, inputs = {"dx": x.shape, "dw": w.shape, "dbias": shape[1:2]}, {"dy": dy, "x": x, "w": w, "bias": bias}
        dx, dw, dbias = checks.gradient_outputs(needs, out, accumulate, x, shapes, **inputs, y=y)
        add_dx, add_dw, totals = accumulate and dx is not None, accumulate and dw is not None, None
        dx = layout.image_like(x, x.shape) if needs[0] and dx is None else dx
        dw = layout.empty(w.shape, x, layout.order_of(w)) if needs[1] and dw is None else dw
        copies_dy = self.transposed and needs[2] and not layout.is_dense(dy, layout.order_of(dy))
        count = passes.images_at_a_time(dy) if function is not None or copies_dy else max(len(x), 1)
        for start in range(0, max(len(x), 1), count):
            images = slice(start, start + count)
            part, dz = self._replace(x=x[images], g=self.g._replace(batch=len(x[images]))), dy[images]
            if function is not None:
                recompute = functools.partial(part.forward, bias, None, None)
                dz = activation_vjp(function, dz, None if y is None else y[images], recompute)
            sums = layout.output_buffer(dbias, shape[1:2], x, (0,), accumulate or start > 0) if needs[2] else None
            part._weight_gradients(dz, dw, sums, add_dw or start > 0)
            totals = sums if totals is None or sums is None else layout.copy(sums, totals, add=True)
            if dx is not None and len(x):
                kind = FORWARD if self.transposed else BACKWARD_DATA
                passes.convolve(kind, part.g, dz, w, self.snapshot, dx[images], None, None, add_dx)
        return ConvGradients(dx, dw, None if totals is None else layout.write_back(totals, dbias, accumulate))

    def _weight_gradients(self, dy: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
        """Set, or add to, dw; and set the contiguous dbias."""
        weight_gradient = backend_of(dy).conv.weight_gradient
        if not len(dy):
            for gradient in dbias, None if add else dw:
                if gradient is not None:
                    gradient.fill(0)
        elif self.transposed:
            if dw is not None:
                weight_gradient(self.g, self.x, dy, dw, None, add)
            if dbias is not None:
                layout.copy(per_channel(dy), dbias)
        elif dw is not None or dbias is not None:
            weight_gradient(self.g, dy, self.x, dw, dbias, add)  # the kernel sums dy as it goes


@planned()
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
    w, snapshot = packing.unwrap("w", w, x)
    g = _convolution(x, w, stride, padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g).forward(bias, activation, out)


@planned()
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
    w, snapshot = packing.unwrap("w", w, x)
    g = _convolution(x, w, stride, padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g).backward(dy, bias, activation, y, needs, out, accumulate)
