"""Rules for reductions over some axes."""

import math
from collections.abc import Sequence
from typing import Any

from hotloop import kernels
from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Value
from hotloop.kernels.graph.nodes import channels_last
from hotloop.kernels.math import sqrt

from .table import Site, lowers


def _axes(x: Value, dims: Sequence[int] | None) -> list[int]:
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else [*range(x.ndim)]


@lowers("sum", "sum.dim_IntList", promotes=True)
def _sum(site: Site, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return build.reshape(site.graph, build.total(site.graph, x, _axes(x, dims)), site.shape)


@lowers("mean", "mean.dim", mixes=True)
def _mean(site: Site, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return build.reshape(site.graph, build.mean(site.graph, x, _axes(x, dims)), site.shape)


@lowers("var_mean.correction")
def _var_mean(site: Site, x: Value, dims: Any = None, correction: Any = None, keepdim: bool = False) -> list[Value]:
    graph, axes = site.graph, _axes(x, dims)
    mean = build.mean(graph, x, axes)
    squares = build.total(graph, build.elementwise(graph, lambda x, mean: (x - mean) ** 2, x, mean), axes)
    count = max(x.size // mean.size - (1 if correction is None else correction), 0)
    return [
        build.reshape(graph, v, site.shape) for v in (build.elementwise(graph, build.QUOTIENT, squares, count), mean)
    ]


@lowers("var.correction")
def _var(site: Site, *args: Any, **options: Any) -> Value:
    return _var_mean(site, *args, **options)[0]


@lowers("std.correction")
def _std(site: Site, *args: Any, **options: Any) -> Value:
    return build.elementwise(site.graph, sqrt, _var(site, *args, **options))


@lowers("linalg_vector_norm", mixes=True)
def _norm(site: Site, x: Value, ord: float = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if ord not in (1, 2):
        raise ValueError(f"its order is {ord}")
    total = _sum(site, build.elementwise(site.graph, abs if ord == 1 else lambda x: x * x, x), dims)
    return total if ord == 1 else build.elementwise(site.graph, sqrt, total)


@lowers("amax", "max")
def _amax(site: Site, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    """The reduced axes become the one spatial axis of a max pooling, and the others its batch and channels."""
    axes = _axes(x, dims)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    batch, length = x.shape[kept[0]] if len(kept) > 1 else 1, math.prod(x.shape[axis] for axis in axes)
    shape = batch, x.size // batch // length, length
    rows = build.reshape(site.graph, build.transpose(site.graph, x, kept + axes), shape)
    largest = site.call(kernels.max_pool, channels_last, (*shape[:2], 1), x=rows, kernel_size=length)
    return build.reshape(site.graph, largest, site.shape)


@lowers("max.dim")
def _max(site: Site, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_amax(site, x, [dim])]
