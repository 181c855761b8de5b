"""Convolution (cross-correlation, as in PyTorch) over 1 to 3 spatial axes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import checks, dtypes, geometry, layout, packing, settings
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.problems import BACKWARD_DATA, FORWARD, Convolution, Slide
from hotloop.kernels.core.views import Scalar, backend_of
from hotloop.kernels.formulas.epilogue import Epilogue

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


class _Gradient(NamedTuple):
    """A gradient that is made from the parts of a batch in turn."""

    result: Array | None
    accumulates: bool
    is_shared: bool  # whether it is a sum over all images, so that each later part adds to it
    total: Array | None  # what the parts write to: the result itself, or float32 sums that are rounded at the end

    def adds(self, first_image: int) -> bool:
        return (self.accumulates and self.total is self.result) or (self.is_shared and first_image > 0)


def _gradient(result: Array | None, accumulates: bool, is_shared: bool, needs_wide_total: bool) -> _Gradient:
    total = result
    if result is not None and result.dtype in dtypes.HALVES and needs_wide_total:
        total = layout.empty(result.shape, layout.widened(result), layout.order_of(result))
    return _Gradient(result, accumulates, is_shared, total)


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
        return self._convolve(bias, fusion.epilogue(shape), y)

    def _convolve(self, bias: Array | None, epilogue: Epilogue | None, y: Array) -> Array:
        if len(self.x):
            kind = BACKWARD_DATA if self.transposed else FORWARD
            backend_of(y).conv.convolve(kind, self.g, self.x, self.w, self.snapshot, y, bias, epilogue, False)
        return y

    def _sums(self, bias: Array | None) -> Array:
        """The input of the activation, which is not rounded to 16 bits."""
        z = layout.empty(self.y_shape, layout.widened(self.x), layout.image_order(self.x))
        return self._convolve(bias, None, z)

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
        add_dx, add_dw, add_dbias, *add_operands = (accumulate and gradient is not None for gradient in given)
        dx = layout.image_like(x, x.shape) if needs[0] and dx is None else dx
        dw = layout.empty(w.shape, x, layout.order_of(w)) if needs[1] and dw is None else dw
        dbias = layout.empty(shape[1:2], x) if needs[2] and dbias is None else dbias
        doperands = fusion.gradient_arrays(needs[3:], given[3:])
        copies_dy = self.transposed and needs[2] and not layout.is_dense(dy, layout.order_of(dy))
        count = passes.images_at_a_time(dy) if fusion.activation is not None or copies_dy else max(len(x), 1)
        shared, in_parts = [operand.ndim < x.ndim or len(operand) == 1 for operand in fusion.operands], count < len(x)
        of_w, of_bias = _gradient(dw, add_dw, True, in_parts), _gradient(dbias, add_dbias, True, True)
        of_operands = [
            _gradient(doperand, add, is_shared, is_shared and in_parts)
            for doperand, add, is_shared in zip(doperands, add_operands, shared, strict=True)
        ]
        for start in range(0, max(len(x), 1), count):
            images = slice(start, start + count)
            part = self._replace(x=x[images], g=self.g._replace(batch=len(x[images])))
            dz = fusion._replace(operands=_of_images(fusion.operands, shared, images)).backward(
                dy[images],
                None if y is None else y[images],
                functools.partial(part._sums, bias),
                layout.image_order(x),
                _of_images([gradient.total for gradient in of_operands], shared, images),
                [gradient.adds(start) for gradient in of_operands],
            )
            total = of_bias.total
            sums = None if total is None else layout.output_buffer(total, total.shape, total, (0,), of_bias.adds(start))
            part._weight_gradients(dz, of_w.total, sums, of_w.adds(start))
            if sums is not None:
                layout.write_back(sums, total, of_bias.adds(start))
            if dx is not None and len(x):
                kind = FORWARD if self.transposed else BACKWARD_DATA
                passes.convolve(kind, part.g, dz, w, self.snapshot, dx[images], None, None, add_dx)
        for gradient in of_w, of_bias, *of_operands:
            if gradient.total is not None:
                layout.write_back(gradient.total, gradient.result, gradient.accumulates)
        return with_operands(ConvGradients, len(doperands))(dx, dw, dbias, *doperands)

    def _weight_gradients(self, dy: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
        """Set, or add to, dw; and set dbias, which is contiguous and not narrow."""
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
    x = geometry.images(x, halves="on any device")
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
    x = geometry.images(x, halves="on any device")
    w, snapshot = packing.unwrap("w", w, x)
    g = convolution_of(x, w, stride, padding, dilation, groups, algorithm)
    return Call(x, w, snapshot, g).backward(dy, bias, activation, operands, y, needs, out, accumulate)
