"""Max, average and p-norm pooling over 1 to 3 spatial axes."""

from collections.abc import Sequence
from typing import NamedTuple

from hotloop.kernels.core import checks, dtypes, geometry, layout, pixels
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.core.problems import AVERAGE, AVERAGE_WITH_PADDING, MAX, SUM, Slide
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.math import sign, where

from . import mapping
from .activation import InputGradient
from .dispatch import planned


def pool_slides(
    sizes: Shape, kernel_size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> tuple[Slide, ...]:
    taps = geometry.per_axis("kernel_size", kernel_size, len(sizes))
    ceil_mode = checks.flag("ceil_mode", ceil_mode)
    axes = geometry.slides(sizes, taps, kernel_size if stride is None else stride, padding, dilation, ceil_mode)
    for axis in axes:
        if max(axis.before, axis.after) > (axis.taps - 1) * axis.dilation:
            span = (axis.taps - 1) * axis.dilation + 1
            raise ValueError(f"padding must be smaller than the window, which spans {span}; got {padding!r}")
    return axes


class _Pooling(NamedTuple):
    kind: int
    x: Array
    axes: tuple[Slide, ...]

    @property
    def y_shape(self) -> Shape:
        return geometry.output_shape(self.x.shape[0], self.x.shape[1], self.axes)

    def forward(self, out: Tensor | None, like: Array | None = None) -> Array:
        """A new result has the dtype of `like`, or else that of x."""
        x = self.x
        out = checks.output(out, x, self.y_shape, x=x)
        y = pixels.output_buffer(out, self.y_shape, x if like is None else like)
        if y.size:
            backend_of(x).pool.pool(self.kind, self.axes, pixels.readable(x), y)
        return layout.write_back(y, out, order=layout.image_order(x))

    def backward(
        self, dy: Tensor, needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool
    ) -> InputGradient:
        x = self.x
        dy = checks.real("dy", dy, x, self.y_shape)
        (given,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x)
        if not needs[0]:
            return InputGradient(None)
        dx = pixels.output_buffer(given, x.shape, x, accumulate)
        if dx.size:
            arrays = pixels.readable(dy), pixels.readable(x) if self.kind == MAX else None, dx
            backend_of(x).pool.pool_backward(self.kind, self.axes, *arrays)
        return InputGradient(layout.write_back(dx, given, accumulate, layout.image_order(x)))


def _pooling(
    kind: int, x: Tensor, size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> _Pooling:
    x = geometry.images(x, halves=True)
    return _Pooling(kind, x, pool_slides(x.shape[2:], size, stride, padding, dilation, ceil_mode))


def _average(count_include_pad: bool) -> int:
    return AVERAGE_WITH_PADDING if checks.flag("count_include_pad", count_include_pad) else AVERAGE


@planned()
def max_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    out: Tensor | None = None,
) -> Array:
    """The largest value in each window of x (N, C, *spatial). Padding is ignored, and a NaN wins.

    The options are those of `conv`, but `stride` defaults to `kernel_size`. `ceil_mode` keeps a last, partial window.
    """
    return _pooling(MAX, x, kernel_size, stride, padding, dilation, ceil_mode).forward(out)


@planned()
def max_pool_backward(
    dy: Tensor,
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `max_pool`. Of equal maxima in a window, the first in row-major order gets it."""
    return _pooling(MAX, x, kernel_size, stride, padding, dilation, ceil_mode).backward(dy, needs, out, accumulate)


@planned()
def avg_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Tensor | None = None,
) -> Array:
    """The mean of each window of x (N, C, *spatial). Padding counts as zeros unless `count_include_pad` is off."""
    return _pooling(_average(count_include_pad), x, kernel_size, stride, padding, dilation, ceil_mode).forward(out)


@planned()
def avg_pool_backward(
    dy: Tensor,
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `avg_pool`. Of x, only the shape and memory order are used."""
    pooling = _pooling(_average(count_include_pad), x, kernel_size, stride, padding, dilation, ceil_mode)
    return pooling.backward(dy, needs, out, accumulate)


def sum_pool(x: Array, kernel_size: PerAxis, like: Array) -> Array:
    """The sum of each window, in the dtype of `like`, for a stride equal to `kernel_size`."""
    return _pooling(SUM, x, kernel_size, None, 0, 1, False).forward(None, like)


def _norms(powers: _Pooling, p: float, out: Array | None) -> Array:
    """The p-th root of each window's sum."""
    totals = powers.forward(None)
    return mapping.evaluate(lambda total: total ** (1 / p), totals, out=totals if out is None else out)


def _of_powers(pooling: _Pooling, p: float) -> _Pooling:
    """The same pooling of `abs(x)**p`, which is float32 for a 16-bit x."""
    x = pooling.x
    out = layout.empty(x.shape, layout.widened(x), layout.image_order(x)) if x.dtype in dtypes.HALVES else None
    return pooling._replace(x=mapping.evaluate(lambda x: abs(x) ** p, x, out=out))


@planned()
def lp_pool(
    x: Tensor,
    p: float,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    out: Tensor | None = None,
) -> Array:
    """`sum(abs(x)**p)**(1 / p)` over each window of x (N, C, *spatial), for p >= 1. Each p is compiled."""
    pooling, p = _pooling(SUM, x, kernel_size, stride, padding, dilation, ceil_mode), checks.number("p", p, 1)
    out = checks.output(out, pooling.x, pooling.y_shape, x=pooling.x)
    if out is None and pooling.x.dtype in dtypes.HALVES:
        out = layout.image_like(pooling.x, pooling.y_shape)
    return _norms(_of_powers(pooling, p), p, out)


@planned()
def lp_pool_backward(
    dy: Tensor,
    x: Tensor,
    p: float,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    y: Tensor | None = None,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `lp_pool`, which is 0 in a window of zeros. Giving its result `y` saves computing it again.

    A 16-bit y has been rounded, and so is not used.
    """
    pooling, p = _pooling(SUM, x, kernel_size, stride, padding, dilation, ceil_mode), checks.number("p", p, 1)
    x, dy = pooling.x, checks.real("dy", dy, pooling.x, pooling.y_shape)
    y = None if y is None else checks.real("y", y, x, dy.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x, y=y)
    if not needs[0]:
        return InputGradient(None)
    is_narrow = x.dtype in dtypes.HALVES
    if y is None or is_narrow:
        pooling = _of_powers(pooling, p)
        y = _norms(pooling, p, None)
    shares = mapping.evaluate(lambda y, dy: where(y == 0, 0, dy / y ** (p - 1)), y, dy, out=y if is_narrow else None)
    (sums,) = pooling.backward(shares, needs, None, False)
    assert sums is not None
    dx = layout.image_like(x, x.shape) if is_narrow and given is None else sums
    mapping.evaluate(lambda total, x: total * sign(x) * abs(x) ** (p - 1), sums, x, out=dx)
    return InputGradient(layout.write_back(dx, given, accumulate))
