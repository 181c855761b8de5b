"""Convolution (cross-correlation, as in PyTorch) over 1 to 3 spatial axes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import checks, geometry, layout, packing
from .activations import forward_address, through_activation
from .checks import Array, DType, Shape, Tensor
from .cpu import conv_plan
from .cpu.conv_data import convolve
from .cpu.conv_plan import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Plan
from .cpu.conv_weights import weight_gradient
from .cpu.product import lanewise_product, tile_product
from .geometry import Padding, PerAxis, Slide
from .packing import Packed

ALGORITHMS = ("auto", "direct")


class ConvGradients(NamedTuple):
    dx: Array | None
    dw: Array | None
    dbias: Array | None


class _Geometry(NamedTuple):
    """What the three passes share."""

    batch: int
    channels: int
    filters: int
    groups: int
    axes: tuple[Slide, ...]

    @property
    def y_shape(self) -> Shape:
        return geometry.output_shape(self.batch, self.filters, self.axes)


def _geometry(
    x: Array, w: Array, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, algorithm: str
) -> _Geometry:
    checks.choice("algorithm", algorithm, ALGORITHMS)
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
    return _Geometry(x.shape[0], x.shape[1], w.shape[0], groups, axes)


@functools.lru_cache(maxsize=1024)
def _plan(kind: int, g: _Geometry, size: int, source: Shape, dest: Shape, w: Shape, add: bool) -> Plan:
    """The plan of one pass, for arrays with these strides."""
    weights = geometry.strides(w, size)
    per_group = g.filters // g.groups * weights.n
    if kind == BACKWARD_DATA:
        weights.n, weights.c = weights.c, weights.n
    window = geometry.window(g.batch, g.channels, g.axes)
    arrays = geometry.strides(source, size), geometry.strides(dest, size), weights
    plan = Plan(kind, size, window, g.filters, g.groups, *arrays, per_group, add)
    if conv_plan.plan(np.dtype(np.float32), plan) != conv_plan.OK:  # all other errors have been refused by name
        raise ValueError(f"x and w must give a convolution of at most 2**56 steps, got one with outputs {g.y_shape}")
    return plan


def _product(plan: Plan, dtype: DType) -> int:
    return (lanewise_product if plan.lanewise else tile_product).address(dtype)


def _convolve(
    kind: int, g: _Geometry, source: Array, w: Array, snapshot: Packed | None, dest: Array, bias: Array | None = None,
    activation: int = 0, add: bool = False,
) -> Array:  # fmt: skip
    """The forward pass or the data gradient, from `source` into `dest`."""
    if g.batch:
        plan = _plan(kind, g, w.itemsize, source.strides, dest.strides, w.strides, add)
        form = kind, g.groups, *((axis.stride, axis.dilation) for axis in g.axes if kind == BACKWARD_DATA)
        args = plan, _product(plan, w.dtype), source, w, bias, dest, activation
        packing.launch(convolve, w.dtype, plan.schedule, snapshot, form, plan.schedule.shared_bytes, *args)
    return dest


def _like(x: Array, shape: Shape) -> Array:
    return layout.empty(shape, x.dtype, layout.image_order(x))


def conv(
    x: Tensor,
    w: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    algorithm: str = "auto",
    out: Tensor | None = None,
) -> Array:
    """`activation(x * w + bias)`, for x (N, C, *spatial), w (K, C/groups, *kernel) and bias (K,), at any strides.

    `stride` and `dilation` are an integer or one for each axis. `padding` is an integer, one integer or
    (before, after) pair for each axis, "valid", "same" (ceil(size / stride) outputs) or "causal" (1-D only).
    The result is (N, K, *outputs): channels-first in memory if x is, and otherwise channels-last, which is faster.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x.dtype)
    g = _geometry(x, w, stride, padding, dilation, groups, algorithm)
    bias, function = checks.vector("bias", bias, x.dtype, g.filters), checks.activation(activation)
    out = checks.output(out, x.dtype, g.y_shape, x=x, w=w, bias=bias)
    y = _like(x, g.y_shape) if out is None else out
    return _convolve(FORWARD, g, x, w, snapshot, y, bias, forward_address(function, x.dtype))


def _backward_weights(g: _Geometry, dy: Array, x: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
    if g.batch:
        w_strides = (0,) * x.ndim if dw is None else dw.strides
        plan = _plan(BACKWARD_WEIGHTS, g, x.itemsize, x.strides, dy.strides, w_strides, add)
        weight_gradient.launch(x.dtype, plan.schedule, plan, _product(plan, x.dtype), x, dy, dw, dbias)
    elif not add:
        for gradient in dw, dbias:
            if gradient is not None:
                gradient.fill(0)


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
    activation: str | None = None,
    y: Tensor | None = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> ConvGradients:
    """The gradients of `conv` for x, w and the bias, each in its operand's memory order.

    With an activation, pass the forward call's `bias` too; its result `y` saves computing the convolution again.
    """
    x = geometry.images(x)
    w, snapshot = packing.unwrap("w", w, x.dtype)
    g = _geometry(x, w, stride, padding, dilation, groups, algorithm)
    bias, function = checks.vector("bias", bias, x.dtype, g.filters), checks.activation(activation)
    dy = checks.real("dy", dy, x.dtype, g.y_shape)
    y = None if y is None else checks.real("y", y, x.dtype, g.y_shape)
    shapes = {"dx": x.shape, "dw": w.shape, "dbias": (g.filters,)}
    dx, dw, dbias = checks.gradient_outputs(needs, out, accumulate, x.dtype, shapes, dy=dy, x=x, w=w, bias=bias, y=y)
    if function is not None:
        dy = through_activation(
            function, dy, y, lambda: _convolve(FORWARD, g, x, w, snapshot, _like(x, g.y_shape), bias)
        )
    if needs[1] or needs[2]:
        add = accumulate and dw is not None
        if needs[1] and dw is None:
            dw = layout.empty(w.shape, x.dtype, layout.order_of(w))
        sums = layout.workplace(dbias, (g.filters,), x.dtype, (0,), accumulate) if needs[2] else None
        _backward_weights(g, dy, x, dw, sums, add)
        dbias = None if sums is None else layout.deliver(sums, dbias, accumulate)
    if needs[0]:
        add, dx = accumulate and dx is not None, _like(x, x.shape) if dx is None else dx
        _convolve(BACKWARD_DATA, g, dy, w, snapshot, dx, add=add)
    return ConvGradients(dx, dw, dbias)
