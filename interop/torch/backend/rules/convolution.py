"""Rules for convolutions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

from hotloop.kernels.core import geometry
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Value
from hotloop.kernels.graph.nodes import ConvWeightGradient
from hotloop.kernels.ops.conv import checked_convolution

from .table import Site, lowers


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """ATen takes one entry for all axes."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def _problem(
    x: Value, w: Value, stride: Any, padding: Any, dilation: Any, transposed: bool, output_padding: Any, groups: int
) -> Convolution:
    rank, batch = geometry.spatial_rank(x, w), x.shape[0]
    stride, padding, dilation = (per_axis(values, rank) for values in (stride, padding, dilation))
    if not transposed:
        axes = geometry.slides(x.shape[2:], w.shape[2:], stride, padding, dilation)
        return checked_convolution(batch, x.shape[1], w.shape[0], groups, axes, "auto")
    extra = per_axis(output_padding, rank)
    axes = geometry.transposed_slides(x.shape[2:], w.shape[2:], stride, padding, extra, dilation)
    return checked_convolution(batch, w.shape[1] * groups, x.shape[1], groups, axes, "auto")


def _check_size(site: Site, problem: Convolution, w: Value) -> None:
    site.check_product(
        math.prod(problem.y_shape) // problem.filters, w.shape[0] // problem.groups, w.size // w.shape[0]
    )


@lowers("convolution")
def _convolution(site: Site, x: Value, w: Value, bias: Value | None, *window: Any) -> Value:
    problem = _problem(x, w, *window)
    if w.shape[:2] != (problem.filters, problem.channels / problem.groups) or problem.filters % problem.groups:
        raise ValueError(f"its weights of shape {w.shape} do not fit an input of shape {x.shape}")
    _check_size(site, problem, w)
    return build.convolve(site.graph, x, w, bias, problem, window[3])


@lowers("convolution_backward")
def _convolution_backward(site: Site, dy: Value, x: Value, w: Value, _: Any, *window: Any) -> Sequence[Value]:
    problem, transposed = _problem(x, w, *window[:-1]), window[3]
    _check_size(site, problem, w)
    results = Value(w.shape, w.dtype), Value(dy.shape[1:2], w.dtype)
    dw, dbias = site.graph.add(ConvWeightGradient(problem, transposed), [x, dy, w], results)
    return build.convolve(site.graph, dy, w, None, problem, not transposed), dw, dbias


@lowers("mm", "bmm")
def _mm(site: Site, a: Value, b: Value, bias: Value | None = None) -> Value:
    site.check_product(*a.shape[-2:], b.shape[-1])
    return build.matmul(site.graph, a, b, bias)


@lowers("addmm", "baddbmm")
def _addmm(site: Site, addend: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if beta == alpha == 1 and addend.shape == b.shape[-1:]:
        return _mm(site, a, b, addend)
    product = _mm(site, a, b)
    product = product if alpha == 1 else build.elementwise(site.graph, build.PRODUCT, product, alpha)
    return product if beta == 0 else build.elementwise(site.graph, build.AFFINE, addend, beta, product)
