"""Convolutions that follow one another, such as the expansion, depthwise filter and projection of a MobileNet block."""

from collections.abc import Sequence
from typing import NamedTuple

from hotloop.kernels.core import checks, geometry, layout, packing
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.problems import FORWARD, Link
from hotloop.kernels.core.views import backend_of

from .conv import convolution_of
from .dispatch import planned
from .epilogue import EpilogueLike, Operands, checked_fusion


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


def _checked_link(stage: Stage, x: Array) -> tuple[Link, dict[str, Array | None]]:
    """A stage that takes this x, and its arrays by name."""
    w, snapshot = packing.unwrap("w", stage.w, x)
    g = convolution_of(x, w, stage.stride, stage.padding, stage.dilation, stage.groups, "auto")
    bias = checks.vector("bias", stage.bias, x, g.filters)
    fusion = checked_fusion(stage.activation, stage.operands, x, g.y_shape)
    return Link(g, w, snapshot, bias, fusion.epilogue(g.y_shape)), {"w": w, "bias": bias, **fusion.named}


@planned("operands")
def conv_chain(x: Tensor, stages: Sequence[Stage], *, out: Tensor | None = None) -> Array:
    """What calling `conv` for each stage in turn gives. `out` must share no memory with x or any stage's arrays.

    The back end may fuse the stages, so that the results between them never reach memory.
    """
    x = geometry.images(x, halves=True)
    if not stages:
        raise ValueError("stages must have at least one entry, got none")
    links, images, inputs = [], [x], dict[str, Array | None](x=x)
    for number, stage in enumerate(stages):
        link, arrays = _checked_link(stage, images[-1])
        links.append(link)
        inputs |= {f"stages[{number}].{name}": array for name, array in arrays.items()}
        images.append(layout.empty(link.g.y_shape, x, layout.channels_last(x.ndim)))  # no memory, unless a step uses it
    out = checks.output(out, x, images[-1].shape, **inputs)
    y = images[-1] = layout.image_like(x, images[-1].shape) if out is None else out
    if len(x) and not backend_of(x).conv.fuse_chain(x, links, y):
        for (g, w, snapshot, bias, epilogue), source, dest in zip(links, images, images[1:], strict=False):
            backend_of(x).conv.load_kernels(FORWARD, g, x.dtype)  # so that another size compiles nothing
            backend_of(x).conv.convolve(FORWARD, g, source, w, snapshot, dest, bias, epilogue, False)
    return y
