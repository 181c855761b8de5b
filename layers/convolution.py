"""Layers that slide a window over images."""

import dataclasses
import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from hotloop import kernels
from hotloop.kernels import checks, geometry
from hotloop.kernels.checks import Array, Shape
from hotloop.kernels.conv_passes import checked_geometry
from hotloop.kernels.geometry import Padding, PerAxis
from hotloop.kernels.pooling import pool_slides

from .base import FusedActivationLayer, Layer, xavier
from .trainable import ParamSpec


def _spatial(input_shape: Shape, rank: int) -> Shape:
    if len(input_shape) != rank + 1:
        raise ValueError(f"the input must have channels and {rank} spatial axes, got shape {input_shape}")
    return input_shape[1:]


@dataclasses.dataclass(eq=False)
class ConvolutionLayer(FusedActivationLayer):
    """`kernels.conv` on (C, H, W) inputs, with W (n_out, C / groups, *kernel_size) and b (n_out,)."""

    n_out: int
    kernel_size: PerAxis = 5
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    has_bias: bool = True
    algorithm: str = "auto"

    _rank: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.integer("n_out", self.n_out, 1) % checks.integer("groups", self.groups, 1):
            raise ValueError(f"groups must divide n_out={self.n_out}, got {self.groups}")

    def _kernel(self) -> Shape:
        return geometry.per_axis("kernel_size", self.kernel_size, self._rank)

    def output_shape(self, input_shape: Shape) -> Shape:
        axes = geometry.slides(
            _spatial(input_shape, self._rank), self._kernel(), self.stride, self.padding, self.dilation
        )
        if input_shape[0] % self.groups:
            raise ValueError(f"groups must divide the input's {input_shape[0]} channels, got {self.groups}")
        checked_geometry(1, input_shape[0], self.n_out, self.groups, axes, self.algorithm)
        return int(self.n_out), *(axis.out for axis in axes)

    def declare(self, input_shape: Shape) -> dict[str, ParamSpec]:
        channels, taps = input_shape[0] // self.groups, math.prod(self._kernel())
        fan_out = self.n_out // self.groups * taps / math.prod(geometry.per_axis("stride", self.stride, self._rank))
        order = (*range(2, 2 + self._rank), 1, 0)  # filters last: the order in which the kernels read and write them
        weight = ParamSpec((self.n_out, channels, *self._kernel()), xavier(channels * taps, fan_out), order)
        return {"W": weight, "b": ParamSpec((self.n_out,))} if self.has_bias else {"W": weight}

    def _options(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", "activation", "algorithm")
        }

    def forward(self, x: Array, training: bool = False) -> Array:
        p = self.param_table()
        y = kernels.conv(x, p["W"], p.get("b"), **self._options())
        self._keep(training, x, y)
        return y

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (x, y), p, g = self._kept(), self.param_table(), self.gradient_table()
        needs, out = (needs_dx, True, "b" in p), (None, g["W"], g.get("b"))
        return kernels.conv_backward(dy, x, p["W"], bias=p.get("b"), y=y, needs=needs, out=out, **self._options()).dx


@dataclasses.dataclass(eq=False)
class SubsamplingLayer(Layer):
    """Pooling of (C, H, W) inputs, "max" or "avg". `stride` defaults to `kernel_size`."""

    pooling: str = "max"
    kernel_size: PerAxis = 2
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = 0
    ceil_mode: bool = False
    count_include_pad: bool = False

    _rank: ClassVar[int] = 2

    def __post_init__(self) -> None:
        checks.choice("pooling", self.pooling, ("max", "avg"))

    def output_shape(self, input_shape: Shape) -> Shape:
        axes = pool_slides(
            _spatial(input_shape, self._rank), self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        )
        return input_shape[0], *(axis.out for axis in axes)

    def _options(self) -> dict[str, Any]:
        names = ["kernel_size", "stride", "padding", "ceil_mode"] + ["count_include_pad"] * (self.pooling == "avg")
        return {name: getattr(self, name) for name in names}

    def forward(self, x: Array, training: bool = False) -> Array:
        self._keep(training, x)
        return (
            kernels.max_pool(x, **self._options()) if self.pooling == "max" else kernels.avg_pool(x, **self._options())
        )

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (x,) = self._kept()
        if not needs_dx:
            return None
        if self.pooling == "max":
            return kernels.max_pool_backward(dy, x, **self._options()).dx
        return kernels.avg_pool_backward(dy, x, **self._options()).dx
