"""Convolutions. The 1-D form takes sequences (T, F), the 2-D forms (C, H, W), and the 3-D forms (C, D, H, W)."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import ActivationLike, Array, Shape
from hotloop.kernels.core.geometry import Padding, PerAxis, Slide
from hotloop.kernels.cpu.conv.passes import ALGORITHMS, checked_geometry

from . import activations
from .base.layer import FusedActivationLayer, Pull, followed_by
from .core import masks, shapes, windows
from .core.shapes import Dims, channels_second
from .core.trainable import ParamSpec, bias


def check_strict(sizes: Dims, axes: Sequence[Slide]) -> None:
    for size, axis in zip(sizes, axes, strict=True):
        left = (axis.before + axis.size + axis.after - (axis.taps - 1) * axis.dilation - 1) % axis.stride
        if size is not None and left:
            raise ValueError(f"with strict=True the windows must cover the input, but {left} of {size} would be left")


@dataclasses.dataclass(eq=False, kw_only=True)
class Sliding(FusedActivationLayer):
    """The options are those of `kernels.conv`. `strict` refuses an input whose end no window reaches."""

    kernel_size: PerAxis = 5
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    strict: bool = False
    has_bias: bool = True
    algorithm: str = "auto"

    _rank: ClassVar[int] = 2
    _kernels: ClassVar[Any] = kernels.conv, kernels.conv_backward
    _foldable: ClassVar[bool] = True  # whether W has a filter for each output channel, on its first axis

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("strict", self.strict)
        checks.flag("has_bias", self.has_bias)
        checks.choice("algorithm", self.algorithm, ALGORITHMS)
        self._kernel()

    @abstractmethod
    def _filters(self, channels: int) -> tuple[int, int]:
        """The number of them, and of their groups."""

    def _replays(self) -> bool:
        return activations.is_fixed(self.activation)

    def _kernel(self) -> Shape:
        return geometry.per_axis("kernel_size", self.kernel_size, self._rank)

    def _geometry(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def _sizes(self, input_shape: Dims, sizes: Shape) -> list[int]:
        axes, given = (
            geometry.slides(sizes, self._kernel(), **self._geometry()),
            shapes.spatial(input_shape, self._rank),
        )
        if self.strict:
            check_strict(given, axes)
        if None not in given:
            channels = shapes.features(input_shape)
            checked_geometry(1, channels, *self._filters(channels), axes, self.algorithm)
        return [axis.out for axis in axes]

    def output_shape(self, input_shape: Dims) -> Dims:
        shapes.spatial(input_shape, self._rank)
        filters, groups = self._filters(channels := shapes.features(input_shape))
        if channels % groups:
            raise ValueError(f"groups must divide the input's {channels} channels, got {groups}")
        resized = shapes.resized(input_shape, self._rank, lambda sizes: self._sizes(input_shape, sizes))
        return shapes.with_features(resized, filters)

    def _weight(self, channels: int) -> ParamSpec:
        (filters, groups), taps = self._filters(channels), math.prod(self._kernel())
        strides = math.prod(geometry.per_axis("stride", self.stride, self._rank))
        fans = channels // groups * taps, filters // groups * taps / strides
        order = (*range(2, 2 + self._rank), 1, 0)  # filters last: the order in which the kernels read and write them
        return ParamSpec((filters, channels // groups, *self._kernel()), order=order, fans=fans)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        outputs = shapes.features(self.output_shape(input_shape))
        return {"W": self._weight(shapes.features(input_shape))} | ({"b": bias(outputs)} if self.has_bias else {})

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
        if not self._may_rearrange():
            return mask if x.ndim == 3 else np.broadcast_to(masks.any_along(mask, [1]), (len(x), 1, *x.shape[2:]))
        return windows.as_mask(self._windows(x, mask).present())

    def _zeroed(self, x: Array, mask: Array) -> Array | None:
        return self.output_mask(x, mask) if self._rank == 1 else None

    def _convolve(self, x: Array, keys: tuple[str, str], **options: Any) -> tuple[Array, Pull]:
        """`keys` are those of the weights and the bias."""
        (forward, backward), (w, b), x = self._kernels, map(self.param_table().get, keys), channels_second(x)
        y = forward(x, w, b, **options)

        def pull(dy: Array, needs_dx: bool) -> Array | None:
            dx = backward(channels_second(dy), x, w, bias=b, y=y, **options, **self._wanted(needs_dx, *keys)).dx
            return None if dx is None else channels_second(dx)

        return channels_second(y), pull

    def _options(self, x: Array) -> dict[str, Any]:
        groups = self._filters(x.shape[shapes.feature_axis(x.ndim)])[1]
        return self._geometry() | {"groups": groups, "algorithm": self.algorithm}

    def _filter(self, x: Array, activation: ActivationLike, options: dict[str, Any]) -> tuple[Array, Pull]:
        return self._convolve(x, ("W", "b"), activation=activation, **options)

    def _compute(self, x: Array, training: bool, activation: ActivationLike, mask: Array | None) -> tuple[Array, Pull]:
        if mask is None:
            return self._filter(x, activation, self._options(x))
        if not self._may_rearrange():
            y, pull = self._filter(masks.applied(x, mask), activation, self._options(x))
            return y, followed_by(pull, lambda dx: masks.applied(dx, mask))
        sliding = self._windows(x, mask)
        x, through = sliding.inputs(x)
        y, pull = self._filter(x, activation, self._options(x) | ({"padding": 0} if sliding.rearranged else {}))
        return y, followed_by(pull, through)


@dataclasses.dataclass(eq=False)
class _Counted(FusedActivationLayer):
    """Puts these first among a convolution's arguments."""

    n_out: int


@dataclasses.dataclass(eq=False)
class _Grouped(Sliding, _Counted):
    kernel_size: PerAxis = 5
    _: KW_ONLY
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.integer("n_out", self.n_out, 1) % checks.integer("groups", self.groups, 1):
            raise ValueError(f"groups must divide n_out={self.n_out}, got {self.groups}")

    def _filters(self, channels: int) -> tuple[int, int]:
        return self.n_out, self.groups


class ConvolutionLayer(_Grouped):
    """`kernels.conv` on images, with W (n_out, C / groups, *kernel_size) and b (n_out,)."""


class Convolution1DLayer(_Grouped):
    """The same along time, with W (n_out, F / groups, kernel_size). `padding` may be "causal"."""

    _rank = 1


@dataclasses.dataclass(eq=False)
class Convolution3DLayer(_Grouped):
    """The same on volumes."""

    kernel_size: PerAxis = 2

    _rank = 3


@dataclasses.dataclass(eq=False)
class _Transposed(_Grouped):
    _: KW_ONLY
    output_padding: PerAxis = 0

    _kernels, _foldable = (kernels.conv_transpose, kernels.conv_transpose_backward), False

    def _replays(self) -> bool:
        return False

    def _geometry(self) -> dict[str, Any]:
        return super()._geometry() | {"output_padding": self.output_padding}

    def _sizes(self, input_shape: Dims, sizes: Shape) -> list[int]:
        return [axis.size for axis in geometry.transposed_slides(sizes, self._kernel(), **self._geometry())]

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        axes = geometry.transposed_slides(x.shape[2:], self._kernel(), **self._geometry())
        return windows.transposed_mask(mask, x, axes)

    def _may_rearrange(self) -> bool:
        return False

    def _weight(self, channels: int) -> ParamSpec:
        shape = channels, self.n_out // self.groups, *self._kernel()
        return super()._weight(channels)._replace(shape=shape, units=1)


class Deconvolution2DLayer(_Transposed):
    """`kernels.conv_transpose` on images, with W (C, n_out / groups, *kernel_size) and b (n_out,)."""


@dataclasses.dataclass(eq=False)
class Deconvolution3DLayer(_Transposed):
    """The same on volumes."""

    kernel_size: PerAxis = 2

    _rank = 3


@dataclasses.dataclass(eq=False)
class DepthwiseConvolution2DLayer(Sliding):
    """m = `depth_multiplier` filters for each channel, with W (C * m, 1, *kernel_size). Output c * m + j reads c."""

    kernel_size: PerAxis = 5
    _: KW_ONLY
    depth_multiplier: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("depth_multiplier", self.depth_multiplier, 1)

    def _filters(self, channels: int) -> tuple[int, int]:
        return channels * self.depth_multiplier, channels


@dataclasses.dataclass(eq=False)
class SeparableConvolution2DLayer(DepthwiseConvolution2DLayer, _Counted):
    """A depthwise convolution with W, then one of 1 x 1 with pW (n_out, C * m, 1, 1), the bias and the activation."""

    _foldable = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("n_out", self.n_out, 1)

    def output_shape(self, input_shape: Dims) -> Dims:
        return shapes.with_features(super().output_shape(input_shape), self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        specs = super().declare(input_shape)
        return {"W": specs["W"], "pW": ParamSpec((self.n_out, specs["W"].shape[0], 1, 1), order=(2, 3, 1, 0)), **specs}

    def _filter(self, x: Array, activation: ActivationLike, options: dict[str, Any]) -> tuple[Array, Pull]:
        middle, first = self._convolve(x, ("W", ""), **options)
        y, second = self._convolve(middle, ("pW", "b"), activation=activation)
        return y, lambda dy, needs_dx: first(second(dy, True), needs_dx)
