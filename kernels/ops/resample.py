"""Separable linear maps of the spatial axes: interpolation, adaptive average pooling, and padding with an image's
own pixels. `core.axis_maps` describes each axis."""

from collections.abc import Sequence

from hotloop.kernels.core import axis_maps, checks, dtypes, geometry, layout, pixels
from hotloop.kernels.core.axis_maps import AxisMap, adaptive_average, cubic, linear, nearest, nearest_forward, padded
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.views import backend_of

from .dispatch import planned

__all__ = [
    "AxisMap", "adaptive_average", "cubic", "linear", "nearest", "nearest_forward", "padded", "resample",
    "resample_backward",
]  # fmt: skip


def _mapped(name: str, value: Tensor, axes: Sequence[AxisMap], transposed: bool, out: Tensor | None) -> Array:
    source = checks.real(name, value, halves=True)
    sizes, outs = tuple(axis.size for axis in axes), tuple(axis.out for axis in axes)
    if transposed:
        sizes, outs = outs, sizes
    geometry.spatial_rank(source)
    if source.shape[2:] != sizes:
        raise ValueError(f"{name} must have the spatial sizes {sizes} of axes, got shape {source.shape}")
    shape = *source.shape[:2], *outs
    out = checks.output(out, source, shape, **{name: source})
    dest = pixels.output_buffer(out, shape, source)
    if dest.size:
        taps = axis_maps.taps(axes, dtypes.widened(source.dtype), transposed)
        backend_of(source).resample.resample(taps, pixels.readable(source), dest)
    return layout.write_back(dest, out, order=layout.image_order(source))


@planned()
def resample(x: Tensor, axes: Sequence[AxisMap], *, out: Tensor | None = None) -> Array:
    """Apply a map to each of the 1 to 3 spatial axes of x (N, C, *spatial). A new result has the memory order of x."""
    return _mapped("x", x, axes, False, out)


@planned()
def resample_backward(dy: Tensor, axes: Sequence[AxisMap], *, out: Tensor | None = None) -> Array:
    """The gradient of `resample` for x, which is the transposed maps applied to dy."""
    return _mapped("dy", dy, axes, True, out)
