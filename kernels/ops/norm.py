"""Normalisation within an example: layer normalisation, and local response normalisation."""

import math
from collections.abc import Sequence
from typing import Any

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, shortcuts
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.cpu import norm as rows_cpu
from hotloop.kernels.cpu import response_norm as response_cpu
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import STREAM_BYTES, STRIP_BYTES, SUM_TERMS

from . import sums
from .activation import InputGradient
from .batch_norm import BatchNormGradients, with_channels


def _rows(x: Tensor) -> Array:
    array = checks.real("x", x)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"x must have at least one value on its last axis, got shape {array.shape}")
    return array


def _row_plan(x: Array) -> tuple[Schedule, layout.Order, tuple[int, int, int]]:
    """The schedule, an order with the last axis last, and the kernels' rows, columns and block."""
    count, last = x.shape[-1], x.ndim - 1
    rows, block = x.size // count, clip(STREAM_BYTES // (count * x.itemsize), 8, SUM_TERMS)
    schedule = Schedule(ceil_div(rows, block), work=rows * (ceil_div(count * x.itemsize, VECTOR_BYTES) + 4) * 16)
    return schedule, (*(axis for axis in layout.order_of(x) if axis != last), last), (rows, count, block)


@shortcuts.quick
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5, out: Tensor | None = None
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` along the last axis, with the biased variance and 0 / 0 = 0."""
    x, eps = _rows(x), checks.number("eps", eps, 0)
    weight, bias = (checks.vector(name, v, x, x.shape[-1]) for name, v in (("weight", weight), ("bias", bias)))
    out = checks.output(out, x, x.shape, x=x, weight=weight, bias=bias)
    schedule, order, sizes = _row_plan(x)
    y = layout.workplace(out, x.shape, x, order)
    if devices.on_gpu(x):
        cuda.normalization.layer_norm(layout.dense(x, order), weight, bias, eps, y, order)
    else:
        rows_cpu.normalise.launch(x.dtype, schedule, layout.dense(x, order), weight, bias, eps, y, *sizes)
    return layout.deliver(y, out)


@devices.placed
def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> BatchNormGradients:
    """The gradients of `layer_norm` for x, the weight and the bias."""
    x, eps = _rows(x), checks.number("eps", eps, 0)
    dy, weight = checks.real("dy", dy, x, x.shape), checks.vector("weight", weight, x, x.shape[-1])
    shapes = {"dx": x.shape, "dweight": x.shape[-1:], "dbias": x.shape[-1:]}
    outs = checks.gradient_outputs(needs, out, accumulate, x, shapes, dy=dy, x=x, weight=weight)
    schedule, order, sizes = _row_plan(x)
    dx = layout.workplace(outs[0], x.shape, x, order, accumulate) if needs[0] else None
    inputs = layout.dense(dy, order), layout.dense(x, order), weight, eps
    if devices.on_gpu(x):
        totals = cuda.normalization.layer_norm_backward(*inputs, dx, order)
    else:
        parts = layout.empty((schedule.first, 2, x.shape[-1]), x)
        rows_cpu.normalise_backward.launch(x.dtype, schedule, *inputs, dx, parts, *sizes)
        totals = sums.reduce_to(parts, parts.shape[1:])
    made: list[Any] = [dx, *totals]
    results = zip(needs, made, outs, strict=True)
    return BatchNormGradients(*(layout.deliver(d, given, accumulate) if need else None for need, d, given in results))


def _response(
    x: Array, size: int, alpha: float, beta: float, k: float
) -> tuple[Schedule, response_cpu.Plan, list[float]]:
    size, channels, step = checks.integer("size", size, 1), x.shape[1], VECTOR_BYTES // x.itemsize
    factors = [checks.positive("k", k), checks.number("alpha", alpha, 0) / size, checks.number("beta", beta, 0)]
    before, after = min(size // 2, channels - 1), min((size - 1) // 2, channels - 1)
    pixels, margin = len(x) * math.prod(x.shape[2:]), round_up(before, step)
    pitch = round_up(channels, step) + margin
    block = max(2 * STRIP_BYTES // (pitch * x.itemsize), 1)
    plan = response_cpu.Plan(pixels, channels, before, after, block, margin, pitch, margin + block * pitch)
    work = pixels * pitch // step * (30 + before + after)
    return Schedule(ceil_div(pixels, block), scratch_bytes=2 * plan.size * x.itemsize, work=work), plan, factors


@devices.placed
def local_response_norm(
    x: Tensor, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, out: Tensor | None = None
) -> Array:
    """`x / (k + alpha / size * s)**beta` for x (N, C, ...), where s sums the squares of `size` nearby channels."""
    x = with_channels(x)
    (schedule, plan, factors), order = _response(x, size, alpha, beta, k), layout.channels_last(x.ndim)
    out = checks.output(out, x, x.shape, x=x)
    y = layout.workplace(out, x.shape, x, order)
    if devices.on_gpu(x):
        cuda.normalization.response_norm([layout.dense(x, order), y], (plan.before, plan.after), factors)
    else:
        response_cpu.normalise.launch(x.dtype, schedule, plan, layout.dense(x, order), *factors, y)
    return layout.deliver(y, out, order=layout.image_order(x))


@devices.placed
def local_response_norm_backward(
    dy: Tensor,
    x: Tensor,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `local_response_norm`."""
    x = with_channels(x)
    (schedule, plan, factors), order = _response(x, size, alpha, beta, k), layout.channels_last(x.ndim)
    dy = checks.real("dy", dy, x, x.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x)
    if not needs[0]:
        return InputGradient(None)
    dx, inputs = layout.workplace(given, x.shape, x, order, accumulate), (layout.dense(v, order) for v in (dy, x))
    if devices.on_gpu(x):
        cuda.normalization.response_norm([*inputs, dx], (plan.before, plan.after), factors)
    else:
        response_cpu.normalise_backward.launch(x.dtype, schedule, plan, *inputs, *factors, dx)
    return InputGradient(layout.deliver(dx, given, accumulate, layout.image_order(x)))
