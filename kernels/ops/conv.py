"""Convolution (cross-correlation, as in PyTorch) over 1 to 3 spatial axes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import checks, geometry, layout, packing, settings
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.problems import BACKWARD_DATA, FORWARD, Convolution, Slide
from hotloop.kernels.core.views import Scalar, backend_of

from .dispatch import planned
from .epilogue import EpilogueLike, Operands, checked_fusion, with_operands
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
    if algorithm == "winograd" and not geometry.winograd_is_possible(axes):
        raise ValueError(
            f"algorithm='winograd' needs several taps on two axes or more, and on each axis at most "
            f"{geometry.WINOGRAD_TAPS} taps and a stride of 1, or of 2 with several taps and no dilation; "
            f"or in 1-D, at least 3 taps, a stride of 1, and half the kernel's reach as padding on each side; "
            f"got taps {[axis.taps for axis in axes]}, strides {[axis.stride for axis in axes]}, "
            f"dilations {[axis.dilation for axis in axes]} and padding {[(axis.before, axis.after) for axis in axes]}"
        )
    return Convolution(batch, channels, filters, groups, axes, algorithm)


def convolution_of(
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


def _of_images(arrays: Sequence[Any], shared: Sequence[bool], images: slice) -> tuple[Any, ...]:
    """The part of each array that belongs to some images of the batch, unless the array is shared or is None."""
    return tuple(v if is_shared or v is None else v[images] for v, is_shared in zip(arrays, shared, strict=True))


class Call(NamedTuple):
    """The checked arguments of a convolution; or of its transpose, whose forward pass is `g`'s data gradient."""

    x: Array
    w: Array
    snapshot: Scalar | None
    g: Convolution
    transposed: bool = False

    @property
    def y_shape(self) -> Shape:
        return self.g.x_shape if self.transposed else self.g.y_shape

    def forward(self, bias: Tensor | None, activation: EpilogueLike, operands: Operands, out: Tensor | None) -> Array:
        x, shape = self.x, self.y_shape
        bias = checks.vector("bias", bias, x, shape[1])
        fusion = checked_fusion(activation, operands, x, shape)
        out = checks.output(out, x, shape, x=x, w=self.w, bias=bias, **fusion.named)
        y = layout.image_like(x, shape) if out is None else out
        if len(x):
            kind = BACKWARD_DATA if self.transposed else FORWARD
            backend_of(x).conv.convolve(kind, self.g, x, self.w, self.snapshot, y, bias, fusion.epilogue(shape), False)
        return y

    def backward(
        self, dy: Tensor, bias: Tensor | None, activation: EpilogueLike, operands: Operands, y: Tensor | None,
        needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool,
    ) -> ConvGradients:  # fmt: skip
        x, w, shape, passes = self.x, self.w, self.y_shape, backend_of(self.x).conv
        bias = checks.vector("bias", bias, x, shape[1])
        fusion = checked_fusion(activation, operands, x, shape)
        dy, y = checks.real("dy", dy, x, shape), None if y is None else checks.real("y", y, x, shape)
        needs, shapes = fusion.completed(needs), {"dx": x.shape, "dw": w.shape, "dbias": shape[1:2]}
        inputs = {"dy": dy, "x": x, "w": w, "bias": bias, "y": y, **fusion.named}
        given = checks.gradient_outputs(needs, out, accumulate, x, shapes | fusion.gradient_shapes, **inputs)
        dx, dw, dbias = given[:3]
        add_dx, add_dw, _, *add_operands = (accumulate and gradient is not None for gradient in given)
        dx = layout.image_like(x, x.shape) if needs[0] and dx is None else dx
        dw = layout.empty(w.shape, x, layout.order_of(w)) if needs[1] and dw is None else dw
        doperands, totals = fusion.gradient_arrays(needs[3:], given[3:]), None
        copies_dy = self.transposed and needs[2] and not layout.is_dense(dy, layout.order_of(dy))
        count = passes.images_at_a_time(dy) if fusion.activation is not None or copies_dy else max(len(x), 1)
        for start in range(0, max(len(x), 1), count):
            images = slice(start, start + count)
            part = self._replace(x=x[images], g=self.g._replace(batch=len(x[images])))
            # An operand that all images share has one gradient, to which each later part of the batch adds.
            shared = [operand.ndim < x.ndim or len(operand) == 1 for operand in fusion.operands]
            dz = fusion._replace(operands=_of_images(fusion.operands, shared, images)).backward(
                dy[images],
                None if y is None else y[images],
                functools.partial(part.forward, bias, None, (), None),
                layout.image_order(x),
                _of_images(doperands, shared, images),
                [add or (is_shared and start > 0) for add, is_shared in zip(add_operands, shared, strict=True)],
            )
            sums = layout.output_buffer(dbias, shape[1:2], x, (0,), accumulate or start > 0) if needs[2] else None
            part._weight_gradients(dz, dw, sums, add_dw or start > 0)
            totals = sums if totals is None or sums is None else layout.copy(sums, totals, add=True)
            if dx is not None and len(x):
                kind = FORWARD if self.transposed else BACKWARD_DATA
                passes.convolve(kind, part.g, dz, w, self.snapshot, dx[images], None, None, add_dx)
        dbias = None if totals is None else layout.write_back(totals, dbias, accumulate)
        return with_operands(ConvGradients, len(doperands))(dx, dw, dbias, *doperands)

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


@planned("operands")
def conv(
    x: Tensor,
    w: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: EpilogueLike = None,
    operands: Operands = (),
    algorithm: str = "auto",
    out: Tensor | None = None,
) -> Array:
    """`activation(x * w + bias, *operands)`, for x (N, C, *spatial), w (K, C/groups, *kernel) and bias (K,).

    The arrays may have any strides. `operands` are numbers, and arrays that broadcast to the result as in NumPy; with
    them, `activation` is a formula such as `lambda z, skip: relu(z + skip)`. `out` must not be one of them.

    `stride` and `dilation` are an integer or one for each axis. `padding` is an integer, one integer or
    (before, after) pair for each axis, "valid", "same" (ceil(size / stride) outputs) or "causal" (1-D only).
    The result is (N, K, *outputs): channels-first in memory if x is, and otherwise channels-last, which is faster.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x)
    g = convolution_of(x, w, stride, padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g).forward(bias, activation, operands, out)


@planned("operands")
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
    activation: EpilogueLike = None,
    operands: Operands = (),
    y: Tensor | None = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> ConvGradients:
    """The gradients of `conv` for x, w, the bias and then each of the `operands`, each in its array's memory order.

    With an activation, pass the forward call's `bias` too; its result `y` saves computing the convolution again.
    `needs` and `out` have an entry for each gradient. If `needs` has three, all the operands' gradients are needed.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x)
    g = convolution_of(x, w, stride, padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g).backward(dy, bias, activation, operands, y, needs, out, accumulate)
