"""Rules for pooling, upsampling, and padding with an image's own pixels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hotloop import kernels
from hotloop.kernels.graph.ir import Value
from hotloop.kernels.graph.nodes import channels_last
from hotloop.kernels.ops import resample
from hotloop.kernels.ops.pool import pool_slides

from .. import operators, partition
from .convolution import per_axis
from .table import Site, lowers


def _batched(x: Value, rank: int) -> Value:
    if x.ndim != rank + 2:
        raise ValueError("its input has no batch axis")
    return x


def _window(
    x: Value, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> dict[str, Any]:
    given = {"kernel_size": size, "stride": stride or size, "padding": padding, "dilation": dilation}
    window: dict[str, Any] = {name: per_axis(values, x.ndim - 2) for name, values in given.items()}
    pool_slides(x.shape[2:], **window, ceil_mode=ceil_mode)  # which refuses what the kernel would
    return window | {"ceil_mode": ceil_mode}


def _max_pool(rank: int, site: Site, x: Value, *window: Any) -> list[Value]:
    return [site.call(kernels.max_pool, channels_last, x=_batched(x, rank), **_window(x, *window))]


@lowers(partition.max_pool_backward)
def _max_pool_backward(site: Site, dy: Value, x: Value, *window: Any) -> Value:
    return site.call(kernels.max_pool_backward, channels_last, [x.shape], dy=dy, x=x, **_window(x, *window))[0]


def _averaging(
    x: Value, size: Any, stride: Any = (), padding: Any = (0,), ceil_mode: bool = False, count_include_pad: bool = True,
    divisor: int | None = None,
) -> dict[str, Any]:  # fmt: skip
    if divisor is not None:
        raise ValueError("it has a divisor_override")
    return _window(x, size, stride, padding, (1,), ceil_mode) | {"count_include_pad": count_include_pad}


def _avg_pool(rank: int, site: Site, x: Value, *window: Any) -> Value:
    return site.call(kernels.avg_pool, channels_last, x=_batched(x, rank), **_averaging(x, *window))


def _avg_pool_backward(rank: int, site: Site, dy: Value, x: Value, *window: Any) -> Value:
    options = _averaging(_batched(x, rank), *window)
    return site.call(kernels.avg_pool_backward, channels_last, [x.shape], dy=dy, x=x, **options)[0]


def _even_window(x: Value, outputs: Sequence[int]) -> list[int]:
    pairs = [*zip(x.shape[2:], outputs, strict=True)]
    if any(size % out for size, out in pairs):
        raise ValueError("its windows differ in size")
    return [size // out for size, out in pairs]


def _adaptive_max_pool(rank: int, site: Site, x: Value, _: Any) -> list[Value]:
    return _max_pool(rank, site, x, _even_window(_batched(x, rank), site.shape[2:]))


@lowers(partition.adaptive_max_pool_backward)
def _adaptive_max_pool_backward(site: Site, dy: Value, x: Value) -> Value:
    return _max_pool_backward(site, dy, x, _even_window(x, dy.shape[2:]))


def _resampled(site: Site, x: Value, axes: Any) -> Value:
    axes = tuple(axes)
    if all(axis.size == axis.out for axis in axes) and all(axis.rule == "average" for axis in axes):
        return x
    return site.call(resample.resample, channels_last, x=_batched(x, len(axes)), axes=axes)


def _resampled_back(site: Site, dy: Value, axes: Any) -> Value:
    axes = tuple(axes)
    return site.call(resample.resample_backward, channels_last, dy=_batched(dy, len(axes)), axes=axes)


def _adaptive_avg_pool(rank: int, site: Site, x: Value, _: Any) -> Value:
    return _resampled(site, x, map(resample.adaptive_average, x.shape[-rank:], site.shape[-rank:]))


def _adaptive_avg_pool_backward(rank: int, site: Site, dy: Value, x: Value) -> Value:
    return _resampled_back(site, dy, map(resample.adaptive_average, x.shape[-rank:], dy.shape[-rank:]))


def _padded(mode: str, x: Value, pad: Sequence[int]) -> list[Any]:
    triples = zip(x.shape[::-1], pad[::2], pad[1::2], strict=False)
    return [resample.padded(size, before, after, mode) for size, before, after in triples][::-1]


def _pad(mode: str, site: Site, x: Value, pad: Sequence[int]) -> Value:
    return _resampled(site, x, _padded(mode, x, pad))


def _pad_backward(mode: str, site: Site, dy: Value, x: Value, pad: Sequence[int]) -> Value:
    return _resampled_back(site, dy, _padded(mode, x, pad))


def _interpolation(mode: str, sizes: Any, outs: Any, align_corners: Any, scales: Sequence[Any]) -> list[Any]:
    triples = zip(sizes, outs, [*scales, None, None, None], strict=False)
    if mode.startswith("nearest"):
        return [resample.nearest(size, out, scale, mode != "nearest") for size, out, scale in triples]
    along = resample.cubic if mode == "bicubic" else resample.linear
    return [along(size, out, align_corners, scale) for size, out, scale in triples]


@lowers(operators.upsample._opoverload)
def _upsample(site: Site, x: Value, size: Sequence[int], mode: str, align_corners: Any, scales: Any) -> Value:
    if not mode.startswith("nearest"):
        return _resampled(site, x, _interpolation(mode, x.shape[2:], size, align_corners, scales or ()))
    traced_strides = site.sizes.numbers(site.node.args[0].meta["val"].stride())
    is_channels_last = x.ndim > 3 and traced_strides is not None and traced_strides[1] == 1
    scales = scales or [None] * len(size)
    return _resampled(site, x, resample.nearest_forward(x.shape, size, scales, mode != "nearest", is_channels_last))


@lowers(operators.upsample_backward._opoverload)
def _upsample_backward(site: Site, dy: Value, size: Sequence[int], mode: str, align_corners: Any, scales: Any) -> Value:
    return _resampled_back(site, dy, _interpolation(mode, size, dy.shape[2:], align_corners, scales or ()))


_BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _rank in 2, 3:
    for _name, _rule in _BY_RANK.items():
        lowers(_name.format(_rank))(functools.partial(_rule, _rank))
for _name, _mode in ("reflection", "reflect"), ("replication", "replicate"):
    lowers(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(functools.partial(_pad, _mode))
    lowers(*(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(functools.partial(_pad_backward, _mode))
