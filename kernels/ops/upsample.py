"""Nearest-neighbour upsampling."""

from collections.abc import Sequence

import numpy as np

from hotloop.kernels.core import checks, geometry, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.geometry import PerAxis

from .activation import InputGradient
from .dispatch import planned
from .pool import sum_pool


def upsampled_shape(shape: Shape, scale_factor: PerAxis) -> Shape:
    factors = geometry.per_axis("scale_factor", scale_factor, len(shape) - 2)
    return *shape[:2], *(size * factor for size, factor in zip(shape[2:], factors, strict=True))


def _operands(x: Tensor, scale_factor: PerAxis) -> tuple[Array, Shape, Shape]:
    """Check the arguments. Returns x, the factor for each axis, and the result's shape."""
    x = geometry.images(x, halves=True)
    if 0 in x.shape[2:]:
        raise ValueError(f"x must have no empty spatial axis, got shape {x.shape}")
    return x, geometry.per_axis("scale_factor", scale_factor, x.ndim - 2), upsampled_shape(x.shape, scale_factor)


@planned()
def upsample(x: Tensor, scale_factor: PerAxis, *, out: Tensor | None = None) -> Array:
    """Repeat each pixel of x (N, C, *spatial) a whole number of times along each spatial axis."""
    x, factors, shape = _operands(x, scale_factor)
    out = checks.output(out, x, shape, x=x)
    y = layout.image_like(x, shape) if out is None else out
    split = *x.shape[:2], *(n for pair in zip(x.shape[2:], factors, strict=True) for n in pair)
    repeated = np.broadcast_to(np.expand_dims(x, tuple(range(3, len(split), 2))), split)
    layout.copy(repeated, y.reshape(split, copy=False))
    return y


@planned()
def upsample_backward(
    dy: Tensor,
    x: Tensor,
    scale_factor: PerAxis,
    *,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `upsample`. Of x, only the shape and memory order are used."""
    x, factors, shape = _operands(x, scale_factor)
    dy = checks.real("dy", dy, x, shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x)
    if not needs[0]:
        return InputGradient(None)
    sums = sum_pool(dy, factors, layout.widened(x) if accumulate and given is not None else x)
    return InputGradient(layout.write_back(sums, given, accumulate, layout.image_order(x)))
