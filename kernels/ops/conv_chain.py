"""Convolutions that follow one another, such as the expansion, depthwise filter and projection of a MobileNet block."""

from collections.abc import Sequence
from typing import NamedTuple

from hotloop.kernels.core import checks, geometry, layout, packing
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.packing import Packed

from .conv import conv
from .dispatch import planned
from .epilogue import EpilogueLike, Operands


class Stage(NamedTuple):
    """The arguments of one call of `conv`, apart from its x."""

    w: Tensor | Packed
    bias: Tensor | None = None
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    activation: EpilogueLike = None
    operands: Operands = ()


@planned("operands")
def conv_chain(x: Tensor, stages: Sequence[Stage], *, out: Tensor | None = None) -> Array:
    """What calling `conv` for each stage in turn gives. `out` must share no memory with x or any stage's arrays."""
    x = z = geometry.images(x)
    if not stages:
        raise ValueError("stages must have at least one entry, got none")
    for number, stage in enumerate(stages, 1):
        w = packing.unwrap("w", stage.w, x)[0]
        axes = geometry.slides(z.shape[2:], w.shape[2:], stage.stride, stage.padding, stage.dilation)
        shape = len(x), len(w), *(axis.out for axis in axes)
        if number < len(stages):
            y = layout.empty(shape, x, layout.channels_last(x.ndim))
        else:
            y = layout.image_like(x, shape) if out is None else checks.writable("out", out, x, shape, x=x)
        z = conv(z, **stage._asdict(), out=y)
    return z
