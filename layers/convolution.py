"""Convolutions. The 1-D form takes sequences (T, F), the 2-D forms (C, H, W), and the 3-D forms (C, D, H, W)."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from hotloop import kernels
from hotloop._options import Count, Flag, one_of
from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import ActivationLike, Array, Shape
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.problems import Slide
from hotloop.kernels.core.settings import CONV_ALGORITHMS
from hotloop.kernels.ops.conv import checked_convolution

from . import activations
from .activations import Activation
from .base.layer import Layer
from .base.passes import Result
from .core import masks, shapes, windows
from .core.shapes import Dims, channels_second
from .core.trainable import ParamSpec, bias

_PLAIN: Any = kernels.conv, kernels.conv_backward
_TRANSPOSED: Any = kernels.conv_transpose, kernels.conv_transpose_backward


def check_strict(sizes: Dims, axes: Sequence[Slide]) -> None:
    for size, axis in zip(sizes, axes, strict=True):
        left = (axis.before + axis.size + axis.after - (axis.taps - 1) * axis.dilation - 1) % axis.stride
        if size is not None and left:
            raise ValueError(f"with strict=True the windows must cover the input, but {left} of {size} would be left")


@dataclasses.dataclass(eq=False)
class Convolution(Layer):
    """The options are those of `kernels.conv`. `strict` refuses an input whose end no window reaches."""

    activation: Activation = dataclasses.field(default="identity", kw_only=True)
    n_out: int
    kernel_size: PerAxis = 5
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    strict: Flag = False
    has_bias: Flag = True
    algorithm: Annotated[str, one_of(*CONV_ALGORITHMS)] = "auto"

    _rank: ClassVar[int] = 2
    _transposed: ClassVar[bool] = False  # whether it is `kernels.conv_transpose`, and has an `output_padding`
    _foldable: ClassVar[bool] = True  # whether W has a filter for each output channel, on its first axis

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kernel()
        filters, groups = self._filters(1)
        if checks.integer("n_out", filters, 1) % checks.integer("groups", groups, 1):
            raise ValueError(f"groups must divide n_out={filters}, got {groups}")

    def _filters(self, channels: int) -> tuple[int, int]:
        """The number of filters and of their groups, for an input with so many channels."""
        return self.n_out, getattr(self, "groups", 1)

    def _kernel(self) -> Shape:
        return geometry.per_axis("kernel_size", self.kernel_size, self._rank)

    def _geometry(self: Any) -> dict[str, Any]:
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return options | {"output_padding": self.output_padding} if self._transposed else options

    def _sizes(self, input_shape: Dims, sizes: Shape) -> list[int]:
        if self._transposed:
            return [axis.size for axis in geometry.transposed_slides(sizes, self._kernel(), **self._geometry())]
        axes = geometry.slides(sizes, self._kernel(), **self._geometry())
        given = shapes.spatial(input_shape, self._rank)
        if self.strict:
            check_strict(given, axes)
        if None not in given:
            channels = shapes.features(input_shape)
            checked_convolution(1, channels, *self._filters(channels), axes, self.algorithm)
        return [axis.out for axis in axes]

    def output_shape(self, input_shape: Dims) -> Dims:
        shapes.spatial(input_shape, self._rank)
        filters, groups = self._filters(channels := shapes.features(input_shape))
        if channels % groups:
            raise ValueError(f"groups must divide the input's {channels} channels, got {groups}")
        resized = shapes.resized(input_shape, self._rank, lambda sizes: self._sizes(input_shape, sizes))
        return shapes.with_features(resized, filters)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        (filters, groups), taps = self._filters(channels := shapes.features(input_shape)), self._kernel()
        strides = math.prod(geometry.per_axis("stride", self.stride, self._rank))
        fans = channels // groups * math.prod(taps), filters // groups * math.prod(taps) / strides
        order = (*range(2, 2 + self._rank), 1, 0)  # filters last: the order in which the kernels read and write them
        sizes = (channels, filters // groups) if self._transposed else (filters, channels // groups)
        weight = ParamSpec((*sizes, *taps), order=order, fans=fans, units=int(self._transposed))
        return {"W": weight, "b": bias(getattr(self, "n_out", filters))} if self.has_bias else {"W": weight}

    def _windows(self, x: Array, mask: Array) -> windows.Windows:
        axes = geometry.slides(channels_second(x).shape[2:], self._kernel(), **self._geometry())
        return windows.Windows(mask, x, axes, self.padding)

    def _may_rearrange(self) -> bool:
        """Whether a padded example's windows may differ from the batch's. If not, the mask stays as it is."""
        strides = geometry.per_axis("stride", self.stride, self._rank)
        dilations = geometry.per_axis("dilation", self.dilation, self._rank)
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(self._kernel(), dilations, strict=True)]
        pads = geometry.pads(self.padding, (1,) * self._rank, spans, strides)
        return max(strides) > 1 or any(sum(pair) != span - 1 for pair, span in zip(pads, spans, strict=True))

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        if self._transposed:
            axes = geometry.transposed_slides(x.shape[2:], self._kernel(), **self._geometry())
            return windows.transposed_mask(mask, x, axes)
        if not self._may_rearrange():
            return mask if x.ndim == 3 else np.broadcast_to(masks.any_along(mask, [1]), (len(x), 1, *x.shape[2:]))
        return windows.as_mask(self._windows(x, mask).present())

    def _convolve(self, x: Array, weight_key: str, bias_key: str, **options: Any) -> Result:
        """One call of the kernel, with the parameters of these keys. The bias may be absent."""
        forward, backward = _TRANSPOSED if self._transposed else _PLAIN
        params, images = self.param_table(), channels_second(x)
        w, b = params[weight_key], params.get(bias_key)
        y = forward(images, w, b, **options)

        def vjp(dy: Array, needs_dx: bool) -> Array | None:
            wanted = self._binding.gradient_options(needs_dx, weight_key, bias_key)
            dx = backward(channels_second(dy), images, w, bias=b, y=y, **options, **wanted).dx
            return None if dx is None else channels_second(dx)

        return Result(channels_second(y), vjp)

    def _filter(self, x: Array, activation: ActivationLike, options: dict[str, Any]) -> Result:
        groups = self._filters(x.shape[shapes.feature_axis(x.ndim)])[1]
        return self._convolve(x, "W", "b", activation=activation, groups=groups, **options)

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        fused, separate = activations.split(self.activation, training)
        options = self._geometry() | {"algorithm": self.algorithm}
        if mask is None:
            result = self._filter(x, fused, options)
        elif not self._transposed and self._may_rearrange():
            sliding = self._windows(x, mask)
            moved, moving_vjp = sliding.inputs(x)
            padding = 0 if sliding.rearranged else self.padding
            result = self._filter(moved, fused, options | {"padding": padding}).after(moving_vjp)
        else:
            result = self._filter(masks.applied(x, mask), fused, options).after(lambda dx: masks.applied(dx, mask))
        result = result.activated(separate, self._binding.random(training))
        return result.masked(self.output_mask(x, mask)) if mask is not None and self._rank == 1 else result


@dataclasses.dataclass(eq=False, kw_only=True)
class ConvolutionLayer(Convolution):
    """`kernels.conv` on images, with W (n_out, C / groups, *kernel_size) and b (n_out,)."""

    groups: int = 1


@dataclasses.dataclass(eq=False, kw_only=True)
class Convolution1DLayer(Convolution):
    """`kernels.conv` along time, with W (n_out, F / groups, kernel_size) and b (n_out,). `padding` may be "causal"."""

    groups: int = 1

    _rank = 1


@dataclasses.dataclass(eq=False)
class Convolution3DLayer(Convolution):
    """`kernels.conv` on volumes, with W (n_out, C / groups, *kernel_size) and b (n_out,)."""

    kernel_size: PerAxis = 2
    _: KW_ONLY
    groups: int = 1

    _rank = 3


@dataclasses.dataclass(eq=False, kw_only=True)
class Deconvolution2DLayer(Convolution):
    """`kernels.conv_transpose` on images, with W (C, n_out / groups, *kernel_size) and b (n_out,)."""

    groups: int = 1
    output_padding: PerAxis = 0

    _transposed, _foldable = True, False


@dataclasses.dataclass(eq=False)
class Deconvolution3DLayer(Convolution):
    """`kernels.conv_transpose` on volumes, with W (C, n_out / groups, *kernel_size) and b (n_out,)."""

    kernel_size: PerAxis = 2
    _: KW_ONLY
    groups: int = 1
    output_padding: PerAxis = 0

    _rank, _transposed, _foldable = 3, True, False


@dataclasses.dataclass(eq=False)
class DepthwiseConvolution2DLayer(Convolution):
    """m = `depth_multiplier` filters for each channel, with W (C * m, 1, *kernel_size). Output c * m + j reads c."""

    n_out: ClassVar[int]  # type: ignore[misc]  # this removes the field: the number follows from the input
    _: KW_ONLY
    depth_multiplier: Count = 1

    def _filters(self, channels: int) -> tuple[int, int]:
        return channels * self.depth_multiplier, channels


@dataclasses.dataclass(eq=False)
class SeparableConvolution2DLayer(DepthwiseConvolution2DLayer):
    """A depthwise convolution with W, then one of 1 x 1 with pW (n_out, C * m, 1, 1), the bias and the activation."""

    n_out: Count  # type: ignore[misc]

    _foldable = False

    def output_shape(self, input_shape: Dims) -> Dims:
        return shapes.with_features(super().output_shape(input_shape), self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        specs = super().declare(input_shape)
        return {"W": specs["W"], "pW": ParamSpec((self.n_out, specs["W"].shape[0], 1, 1), order=(2, 3, 1, 0)), **specs}

    def _filter(self, x: Array, activation: ActivationLike, options: dict[str, Any]) -> Result:
        depthwise = self._convolve(x, "W", "", groups=x.shape[1], **options)
        pointwise = self._convolve(depthwise.value, "pW", "b", activation=activation)
        return Result(pointwise.value, lambda dy, needs_dx: depthwise.vjp(pointwise.vjp(dy, True), needs_dx))
