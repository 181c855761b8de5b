"""Rules for the norms and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from hotloop import kernels
from hotloop.kernels.core import layout
from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.formulas.activations import Activation
from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Formula, Value
from hotloop.kernels.graph.nodes import BatchNorm, Norm
from hotloop.kernels.math import fma, sqrt, where

from .. import partition
from .elementwise import FUNCTION_OF
from .table import Site, lowers

_INVERSE_DEVIATION = Formula(lambda var, eps: 1 / sqrt(var + eps), 2)
_INVERSE_SQUARE = Formula(lambda x: 1 / (x * x), 1)
_BLEND = Formula(lambda old, kept, new, share: fma(new, share, old * kept), 4)


@functools.lru_cache(maxsize=256)
def _activation(calls: Any) -> Activation | None:
    """What a backward kernel needs of an activation that `partition` has found."""
    if calls is None:
        return None
    (backward, forward), apply = calls, functools.partial(partition.apply, function_of=FUNCTION_OF.__getitem__)
    return Activation(
        lambda z: z if forward is None else apply(forward, z), lambda saved, dy: apply(backward, dy, saved)
    )


def _checked_eps(eps: float) -> float:
    """With an eps of 0, our kernels take 0 / 0 for 0 where PyTorch gives NaN."""
    if not 0 < eps < math.inf:
        raise ValueError(f"its eps is {eps}")
    return float(eps)


@lowers("_native_batch_norm_legit_no_training", mixes=True)
def _batch_norm_in_inference(
    site: Site, x: Value, weight: Any, bias: Any, mean: Value, var: Value, momentum: float, eps: float
) -> list[Value]:
    return [build.normalise(site.graph, x, weight, bias, mean, var, eps)]


@lowers("_native_batch_norm_legit.no_stats", mixes=True)
def _batch_norm_without_averages(
    site: Site, x: Value, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Sequence[Value | None]:
    return _batch_norm(site, x, weight, bias, None, None, training, momentum, eps)


@lowers("_native_batch_norm_legit_functional", mixes=True)
def _batch_norm(
    site: Site, x: Value, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float,
    eps: float,
) -> Sequence[Value | None]:  # fmt: skip
    """Gives y, the batch's mean and `1 / sqrt(var + eps)`, and the new running averages."""
    graph, count = site.graph, x.size // x.shape[1]
    if not training:
        y = build.normalise(graph, x, weight, bias, running_mean, running_var, eps)
        return y, None, None, running_mean, running_var
    if count == 1:
        raise ValueError("it has one value for each channel")
    results = [Value(x.shape, x.dtype), *(Value(x.shape[1:2], widened(x.dtype)) for _ in range(2))]
    y, mean, var = graph.add(BatchNorm(_checked_eps(eps)), [x, weight, bias], results)
    inverse = build.elementwise(graph, _INVERSE_DEVIATION, var, eps)
    if running_mean is None:
        return y, mean, inverse
    new_mean = build.elementwise(graph, _BLEND, running_mean, 1 - momentum, mean, momentum)
    new_var = build.elementwise(graph, _BLEND, running_var, 1 - momentum, var, momentum * count / (count - 1))
    return y, mean, inverse, new_mean, new_var


@lowers(partition.batch_norm_backward, mixes=True)
def _batch_norm_backward(
    site: Site, dy: Value, x: Value, weight: Any, bias: Any, activation: Any, needs: Any, mean: Value, spread: Value,
    training: bool, eps: float,
) -> Sequence[Value]:  # fmt: skip
    var, eps = (build.elementwise(site.graph, _INVERSE_SQUARE, spread), 0.0) if training else (spread, eps)
    return site.call(
        kernels.batch_norm_backward, layout.image_order, [x.shape, *[x.shape[1:2]] * 2], dy=dy, x=x, weight=weight,
        bias=bias, mean=mean, var=var, eps=eps, activation=_activation(activation), training=training,
    )  # fmt: skip


@lowers("native_group_norm", mixes=True)
def _group_norm(site: Site, x: Value, weight: Any, bias: Any, *sizes: Any) -> list[Value]:
    options = {"groups": sizes[3], "eps": _checked_eps(sizes[4])}
    return [site.call(kernels.group_norm, layout.image_order, kind=Norm, x=x, weight=weight, bias=bias, **options)]


@lowers(partition.group_norm_backward, mixes=True)
def _group_norm_backward(
    site: Site, dy: Value, x: Value, weight: Any, bias: Any, activation: Any, needs: Any, groups: int, eps: float
) -> Sequence[Value]:
    return site.call(
        kernels.group_norm_backward, layout.image_order, [x.shape, *[x.shape[1:2]] * 2], dy=dy, x=x, weight=weight,
        bias=bias, groups=groups, eps=_checked_eps(eps), activation=_activation(activation),
    )  # fmt: skip


def _with_one_row_axis(site: Site, rank: int, **arrays: Value | None) -> dict[str, Any]:
    """The arrays with their last `rank` axes joined."""
    return {
        name: array and build.reshape(site.graph, array, (*array.shape[:-rank], math.prod(array.shape[-rank:])))
        for name, array in arrays.items()
    }


@lowers("native_layer_norm", mixes=True)
def _layer_norm(site: Site, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Value]:
    rows = _with_one_row_axis(site, len(shape), x=x, weight=weight, bias=bias)
    y = site.call(
        kernels.layer_norm, layout.last_axis_fastest, rows["x"].shape, kind=Norm, eps=_checked_eps(eps), **rows
    )
    return [build.reshape(site.graph, y, x.shape)]


@lowers(partition.layer_norm_backward, mixes=True)
def _layer_norm_backward(
    site: Site, dy: Value, x: Value, weight: Any, bias: Any, activation: Any, needs: Any, rank: int, eps: float
) -> Sequence[Value]:
    rows = _with_one_row_axis(site, rank, dy=dy, x=x, weight=weight, bias=bias)
    shapes = [rows["x"].shape, *[rows["x"].shape[-1:]] * 2]
    options: dict[str, Any] = {"eps": _checked_eps(eps), "activation": _activation(activation)}
    dx, *vectors = site.call(kernels.layer_norm_backward, layout.last_axis_fastest, shapes, **options, **rows)
    return build.reshape(site.graph, dx, x.shape), *(build.reshape(site.graph, v, x.shape[-rank:]) for v in vectors)


@lowers("_weight_norm_interface")
def _weight_norm(site: Site, v: Value, g: Value, dim: int = 0) -> Sequence[Value]:
    squares = build.elementwise(site.graph, build.PRODUCT, v, v)
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norm = build.elementwise(site.graph, sqrt, build.total(site.graph, squares, others))
    return build.elementwise(site.graph, build.PRODUCT, v, build.elementwise(site.graph, build.QUOTIENT, g, norm)), norm


@lowers("_weight_norm_interface_backward", mixes=True)
def _weight_norm_backward(site: Site, dw: Value, v: Value, g: Value, norm: Value, dim: int) -> Sequence[Value]:
    graph, others = site.graph, [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    along_v = build.total(graph, build.elementwise(graph, build.PRODUCT, dw, v), others)
    dg, scale = (build.elementwise(graph, build.QUOTIENT, vector, norm) for vector in (along_v, g))
    share = build.elementwise(graph, build.QUOTIENT, dg, norm)
    return build.elementwise(graph, lambda dw, v, share, scale: (dw - v * share) * scale, dw, v, share, scale), dg


def _with_axis_last(site: Site, x: Value, dim: int) -> Value:
    """x with an axis and the last one exchanged."""
    if not x.ndim:
        raise ValueError("its input has no axes")
    axes = [*range(x.ndim)]
    axes[dim], axes[-1] = axes[-1], axes[dim]
    return build.transpose(site.graph, x, axes)


def _row_major(x: Any) -> layout.Order:
    return layout.row_major(x.ndim)


@lowers("_softmax")
def _softmax(site: Site, x: Value, dim: int, half_to_float: bool) -> Value:
    rows = _with_axis_last(site, x, dim)
    return _with_axis_last(site, site.call(kernels.softmax, _row_major, rows.shape, x=rows), dim)


@lowers("_safe_softmax")
def _safe_softmax(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row that is wholly masked gives zeros, and not NaN."""
    return build.elementwise(site.graph, lambda y, x: where(x == -math.inf, 0, y), _softmax(site, x, dim, False), x)


@lowers("_softmax_backward_data")
def _softmax_backward(site: Site, dy: Value, y: Value, dim: int, _: Any) -> Value:
    dy, y = _with_axis_last(site, dy, dim), _with_axis_last(site, y, dim)
    return _with_axis_last(site, site.call(kernels.softmax_backward, _row_major, [y.shape], dy=dy, y=y)[0], dim)
