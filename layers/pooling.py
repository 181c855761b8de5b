"""Pooling over windows, and over whole sequences or images."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, TypeAlias

from hotloop import kernels
from hotloop._options import Flag, one_of
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.math import maximum, where
from hotloop.kernels.ops import mapping
from hotloop.kernels.ops.pool import pool_slides

from . import tape
from .autodiff.variable import Variable, values_of
from .base.layer import Layer
from .base.passes import Params, Result, masked
from .convolution import check_strict
from .core import masks, shapes, windows
from .core.shapes import Dims, channels_second
from .noise import Noisy

_KERNELS: dict[str, Any] = {
    "max": (kernels.max_pool, kernels.max_pool_backward),
    "avg": (kernels.avg_pool, kernels.avg_pool_backward),
    "pnorm": (kernels.lp_pool, kernels.lp_pool_backward),
}
_Power: TypeAlias = Annotated[float, functools.partial(checks.number, least=1)]


@dataclasses.dataclass(eq=False)
class _Subsampling(Layer):
    pooling: Annotated[str, one_of(*_KERNELS)] = "max"
    kernel_size: PerAxis = 2
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: Flag = False
    strict: Flag = False
    count_include_pad: Flag = False
    pnorm: _Power = 2

    _rank: ClassVar[int] = 2

    def _geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")}

    def _options(self) -> dict[str, Any]:
        by_pooling: Any = {"max": {}, "avg": {"count_include_pad": self.count_include_pad}, "pnorm": {"p": self.pnorm}}
        return self._geometry() | by_pooling[self.pooling]

    def output_shape(self, input_shape: Dims) -> Dims:
        def resize(sizes: Shape) -> list[int]:
            axes = pool_slides(sizes, **self._geometry())
            if self.strict:
                check_strict(shapes.spatial(input_shape, self._rank), axes)
            return [axis.out for axis in axes]

        return shapes.resized(input_shape, self._rank, resize)

    def _windows(self, x: Array, mask: Array) -> tuple[windows.Windows, dict[str, Any]]:
        """The windows over a masked batch, and the kernels' options for the inputs that those give."""
        axes = pool_slides(channels_second(x).shape[2:], **self._geometry())
        counts_padding = self.pooling == "avg" and self.count_include_pad
        sliding = windows.Windows(mask, x, axes, self.padding, self.ceil_mode, rearrange=counts_padding)
        return sliding, self._geometry() | ({"padding": 0, "ceil_mode": False} if sliding.rearranged else {})

    def _present(self, sliding: windows.Windows, geometry: dict[str, Any], dtype: DType) -> Array:
        """The outputs that are present, as images. A dilated window may step over all inputs that are."""
        return sliding.present(by_channel=True) & (kernels.max_pool(sliding.pixels.astype(dtype), **geometry) > 0)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return windows.as_mask(self._present(*self._windows(x, mask), x.dtype))

    def _pool(self, x: Array, options: dict[str, Any]) -> Noisy:
        (forward, backward), images = _KERNELS[self.pooling], channels_second(x)
        y = forward(images, **options)
        saved = options | {"y": y} if self.pooling == "pnorm" else options
        return channels_second(y), lambda dy: channels_second(backward(channels_second(dy), images, **saved).dx)

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        y, vjp = self._pool(x, self._options()) if mask is None else self._pool_masked(x, mask)
        return Result(y, lambda dy, needs_dx: vjp(dy) if needs_dx else None)

    def _pool_masked(self, x: Array, mask: Array) -> Noisy:
        """An average takes zeros for what is hidden, and is then divided by the share of its window that counts."""
        sliding, geometry = self._windows(x, mask)
        x, moving_vjp = sliding.inputs(x, -math.inf if self.pooling == "max" else 0.0)
        y, pooling_vjp = self._pool(x, self._options() | geometry)
        shares = self._present(sliding, geometry, x.dtype).astype(x.dtype)
        if self.pooling == "avg":
            counted = sliding.pixels | sliding.border() if self.count_include_pad else sliding.pixels
            means = kernels.avg_pool(counted.astype(x.dtype), **self._options() | geometry)
            shares = mapping.evaluate(mapping.masked, shares, means)

        def divided(values: Array) -> Array:
            return mapping.evaluate(lambda v, share: where(share > 0, v / share, 0), values, channels_second(shares))

        return divided(y), lambda dy: moving_vjp(pooling_vjp(divided(dy)))


class SubsamplingLayer(_Subsampling):
    """Pooling of images: "max", "avg" or "pnorm". `stride` defaults to `kernel_size`."""


class Subsampling1DLayer(_Subsampling):
    """Pooling along the time of sequences, with the options of `SubsamplingLayer`."""

    _rank = 1


class Subsampling3DLayer(_Subsampling):
    """Pooling of volumes, with the options of `SubsamplingLayer`."""

    _rank = 3


@dataclasses.dataclass(eq=False)
class GlobalPoolingLayer(Layer):
    """The "max", "avg", "sum" or "pnorm" over time or space, or over those `axes`, which count from the batch axis.

    What is masked is left out, and where all is masked the result is 0 and stays masked.
    """

    pooling: Annotated[str, one_of(*_KERNELS, "sum")] = "max"
    _: KW_ONLY
    axes: Sequence[int] | None = None
    keepdims: Flag = False
    pnorm: _Power = 2

    _defines_masking = True

    def _axes(self, ndim: int) -> Sequence[int]:
        spatial = [axis for axis in range(1, ndim) if axis != shapes.feature_axis(ndim)]
        axes = spatial if self.axes is None else checks.axes("axes", self.axes, ndim)
        if not axes or not set(axes) <= set(spatial):
            raise ValueError(f"axes must be some of the input's axes of time or space, {spatial}; got {self.axes}")
        return axes

    def output_shape(self, input_shape: Dims) -> Dims:
        if not 2 <= len(input_shape) <= 4:
            raise ValueError(f"the input must be a sequence, an image or a volume, got shape {input_shape}")
        axes = self._axes(len(input_shape) + 1)
        return tuple(1 if i in axes else n for i, n in enumerate(input_shape, 1) if self.keepdims or i not in axes)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        present = masks.any_along(masks.spread(mask, x.ndim), self._axes(x.ndim), self.keepdims)
        if masks.unless_full(present) is None:
            return None
        return masks.condensed(present, (len(x), *self.output_shape(x.shape[1:])))

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        axes, shape = self._axes(x.ndim), (len(x), *self.output_shape(x.shape[1:]))
        count: Any = float(math.prod(x.shape[axis] for axis in axes))
        if mask is not None:
            mask = masks.spread(mask, x.ndim)
            present = Variable(values_of(x, mask)[1]).sum(axes, keepdims=True)
            count = present * (count / math.prod(mask.shape[axis] for axis in axes))
            x = tape.where(mask, x, -math.inf) if self.pooling == "max" else masked(x, mask)
        if self.pooling in ("sum", "avg"):
            y = x.sum(axes, keepdims=True)
            y = y if self.pooling == "sum" else tape.elementwise(lambda y, n: y / maximum(n, 1), y, count)
            return y.reshape(shape)
        order = (0, 2, 1) if x.ndim == 3 else tuple(range(x.ndim))
        images, window = x.transpose(order), [x.shape[axis] if axis in axes else 1 for axis in order[2:]]
        y = tape.max_pool(images, window) if self.pooling == "max" else tape.lp_pool(images, self.pnorm, window)
        y = y.transpose(order)
        return (y if mask is None else tape.elementwise(lambda n, y: where(n > 0, y, 0), count, y)).reshape(shape)
