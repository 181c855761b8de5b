"""Sums for other front functions: of a whole array, and over the axes along which an array was broadcast."""

import math
from collections.abc import Sequence

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import devices, layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.cpu import sums as cpu
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import STREAM_BYTES, SUM_TERMS

_SHRUNK = 2.0**-70
_TERMS = {"values": cpu.VALUES, "nonzeros": cpu.NONZEROS, "magnitudes": cpu.MAGNITUDES, "squares": cpu.SQUARES}


def total(x: Array, of: str = "values") -> float:
    """The sum over a dense array of its "values", "nonzeros", "magnitudes" or "squares"."""
    return total_array(x, of).item()


def total_array(x: Array, of: str = "values") -> Array:
    """The same as a vector of one: in float64, or on a GPU in the dtype of x."""
    if devices.on_gpu(x):
        return cuda.summing.total(x, of)
    items, result = ceil_div(x.nbytes, STREAM_BYTES), np.empty(1)
    schedule = Schedule(
        items, 1, scratch_bytes=2 * VECTOR_BYTES, shared_bytes=16 * items, work=x.nbytes // VECTOR_BYTES * 8
    )
    cpu.total.launch(x.dtype, schedule, x, x.size, _TERMS[of], items, result)
    return result


def norm(vectors: Sequence[Array]) -> float | Array:
    """Of all together, even if their squares overflow. On a GPU it stays there, as an array without axes."""
    if devices.on_gpu(vectors[0]):
        return cuda.summing.norm(vectors, _SHRUNK)
    if math.isfinite(found := math.sqrt(sum(total(vector, "squares") for vector in vectors))):
        return found
    smaller = [layout.empty(vector.shape, vector) for vector in vectors]
    for vector, own in zip(vectors, smaller, strict=True):
        layout.combine(vector, _SHRUNK, None, 0, own)
    return math.sqrt(sum(total(vector, "squares") for vector in smaller)) / _SHRUNK


def merged_axes(full: Shape, small: Shape, order: layout.Order) -> list[tuple[int, bool]]:
    """From the slowest on, the lengths of the runs of axes along which `small` is broadcast to `full`, or is not."""
    axes: list[tuple[int, bool]] = []
    for axis in order:
        broadcast = small[axis] == 1
        if full[axis] != 1:
            axes.append((full[axis] * (axes.pop()[0] if axes and axes[-1][1] == broadcast else 1), broadcast))
    return axes


def sum_to(x: Array, shape: Shape, order: layout.Order) -> Array:
    """Sum a non-empty `x` over the axes that are 1 in `shape`. It and the result, which may be x, are dense in `order`.

    Short runs are summed, and then runs of those sums, so the error grows with the logarithm of the length.
    """
    if x.shape == shape:
        return x
    axes, size = merged_axes(x.shape, shape, order), x.itemsize
    lengths = [length for length, _ in axes]
    for axis in sorted((i for i, (_, broadcast) in enumerate(axes) if broadcast), key=lambda i: -lengths[i]):
        while (length := lengths[axis]) > 1:
            outer, inner = math.prod(lengths[:axis]), math.prod(lengths[axis + 1 :])
            run = min(length, SUM_TERMS * (VECTOR_BYTES // size if inner == 1 else 1))
            lengths[axis] = ceil_div(length, run)
            width = STREAM_BYTES // SUM_TERMS // size
            per_item = max(STREAM_BYTES // (run * min(inner, width) * size), 1)
            items = ceil_div(outer * lengths[axis], per_item) * ceil_div(inner, width)
            sums = layout.empty((math.prod(lengths),), x.dtype)
            schedule = Schedule(items, work=x.nbytes // VECTOR_BYTES * 3)
            cpu.sum_runs.launch(x.dtype, schedule, x, sums, outer, length, inner, run, width, per_item)
            x = sums
    return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def reduce_to(x: Array, shape: Shape) -> Array:
    """Sum any `x` down to a shape that broadcasts to its own. The result may be x."""
    if x.shape == shape:
        return x
    if x.size == 0:
        return layout.zeros(shape, x, layout.row_major(len(shape)))
    order = layout.order_of(x)
    if devices.on_gpu(x):
        cuda.summing.add([x], [sums := layout.empty((1,) * (x.ndim - len(shape)) + shape, x, order)])
        return sums.reshape(shape)
    return sum_to(layout.dense(x, order), (1,) * (x.ndim - len(shape)) + shape, order).reshape(shape)


def per_channel(x: Array) -> Array:
    """A fresh vector of the sums of x (N, C, ...) over all other axes."""
    sums = reduce_to(x, (1, x.shape[1], *[1] * (x.ndim - 2)))
    return sums.flatten() if sums is x else sums.ravel()
