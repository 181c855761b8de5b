"""Rules for views and constants, and for the operators that only move values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Value

from .table import Site, lowers

# Views.


@lowers(
    "alias", "detach", "view", "_unsafe_view", "_reshape_alias", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze",
    is_repeated=True,
)  # fmt: skip
def _reshape(site: Site, x: Value, *_: Any) -> Value:
    return build.reshape(site.graph, x, site.shape)


@lowers("permute", is_repeated=True)
def _permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return build.transpose(site.graph, x, [dim % x.ndim for dim in dims])


@lowers("t", "transpose.int", is_repeated=True)
def _transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = [*range(x.ndim)]
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return build.transpose(site.graph, x, axes)


@lowers("expand", is_repeated=True)
def _expand(site: Site, x: Value, size: Any, implicit: bool = False) -> Value:
    return build.broadcast(site.graph, x, site.shape)


@lowers("slice.Tensor", is_repeated=True)
def _slice(site: Site, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return build.along(site.graph, x, dim, slice(start, end, step))


@lowers("select.int", is_repeated=True)
def _select(site: Site, x: Value, dim: int, index: int) -> Value:
    return build.reshape(site.graph, _slice(site, x, dim, index, index + 1 or None), site.shape)


@lowers("split.Tensor", "split_with_sizes", is_repeated=True)
def _split(site: Site, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    is_even = isinstance(sizes, int)
    bounds = [*range(0, x.shape[dim], sizes), None] if is_even else itertools.accumulate(sizes, initial=0)
    return [_slice(site, x, dim, start, stop) for start, stop in itertools.pairwise(bounds)]


@lowers("unbind.int", is_repeated=True)
def _unbind(site: Site, x: Value, dim: int = 0) -> list[Value]:
    return [_select(site, x, dim, index) for index in range(x.shape[dim])]


def _memory_order(shape: Sequence[int], strides: Sequence[int], offset: int | None, size: int) -> list[int]:
    """The axes from the slowest to the fastest, of a layout that must cover the first `size` places in memory."""
    if offset or math.prod(shape) != size or not Value(tuple(shape), np.dtype(np.uint8), tuple(strides)).is_dense:
        raise ValueError("its strides do more than rearrange a whole tensor")
    return sorted(range(len(shape)), key=lambda axis: -strides[axis])


def _traced_order(site: Site) -> list[int]:
    """The memory order that PyTorch would give the node's first argument."""
    if not site.sizes.fills_its_memory(traced := site.node.args[0].meta["val"]):
        raise ValueError("its input lies within more memory")
    like = site.sizes.value(traced)
    return sorted(range(like.ndim), key=lambda axis: -(like.strides or ())[axis])


def _reinterpreted(site: Site, x: Value, order: Sequence[int], new_order: Sequence[int]) -> Value:
    """What the memory of x holds if it has one order, as an array of the result's shape in another."""
    values = build.reshape(site.graph, build.transpose(site.graph, x, order), [site.shape[axis] for axis in new_order])
    return build.transpose(site.graph, values, [*map(new_order.index, range(len(new_order)))])


@lowers("as_strided", is_repeated=True)
def _as_strided(site: Site, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Value:
    """ATen's global average pooling calls it, to mark a result as channels-last."""
    return _reinterpreted(site, x, _traced_order(site), _memory_order(shape, strides, offset, x.size))


@lowers("as_strided_scatter")
def _as_strided_scatter(
    site: Site, x: Value, source: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Value:
    return _reinterpreted(site, source, _memory_order(shape, strides, offset, x.size), _traced_order(site))


# Constants.


def _filled(site: Site, number: float) -> Value:
    return build.broadcast(site.graph, build.number(site.graph, number, site.dtype), site.shape)


@lowers("zero", "zeros", "zeros_like", "new_zeros", is_repeated=True)
@lowers("empty.memory_format", "empty_like", "new_empty", "new_empty_strided", is_repeated=True)
def _zeros(site: Site, *_: Any, **__: Any) -> Value:
    return _filled(site, 0)


@lowers("ones", "ones_like", "new_ones", is_repeated=True)
def _ones(site: Site, *_: Any, **__: Any) -> Value:
    return _filled(site, 1)


@lowers("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar", is_repeated=True)
def _full(site: Site, *args: Any, **_: Any) -> Value:
    return _filled(site, args[-1] if site.node.meta["val"].is_floating_point() else bool(args[-1]))


# Copies.


@lowers("clone", "_to_copy", mixes=True)
def _cast(site: Site, x: Value, **_: Any) -> Value:
    return build.converted(site.graph, x, site.dtype, must_round=True)


@lowers("copy", "fill.Tensor", mixes=True)
def _copy(site: Site, _: Value, source: Value, non_blocking: bool = False) -> Value:
    return build.broadcast(site.graph, _cast(site, source), site.shape)


@lowers("flip")
def _flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return build.flip(site.graph, x, [dim % x.ndim for dim in dims if x.ndim])


@lowers("cat", promotes=True)
def _cat(site: Site, parts: Sequence[Value], dim: int = 0) -> Value:
    return build.concatenate(site.graph, [_cast(site, part) for part in parts], dim)


@lowers("stack", promotes=True)
def _stack(site: Site, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(site, [_with_axis(site, part, dim) for part in parts], dim)


@lowers("constant_pad_nd")
def _pad(site: Site, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    amounts = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (x.ndim - len(pad) // 2)]
    return build.pad(site.graph, x, amounts[::-1], value)


def _padded_along(site: Site, x: Value, axis: int, before: int, after: int) -> Value:
    return build.pad(site.graph, x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])


@lowers("slice_backward")
def _slice_backward(site: Site, dy: Value, sizes: Sequence[int], dim: int, start: Any, end: Any, step: int) -> Value:
    axis, positions = dim % len(sizes), range(sizes[dim])[start:end:step]
    if step > 1 and len(positions) > 1:  # a new axis, padded to the step, puts zeros behind each position
        outer, inner = dy.shape[:axis], dy.shape[axis + 1 :]
        single = build.reshape(site.graph, dy, (*outer, len(positions), 1, *inner))
        spaced = _padded_along(site, single, axis + 1, 0, step - 1)
        dy = build.reshape(site.graph, spaced, (*outer, len(positions) * step, *inner))
    return _padded_along(site, dy, axis, positions.start, sizes[axis] - positions.start - dy.shape[axis])


def _with_axis(site: Site, x: Value, dim: int) -> Value:
    shape = [1 if axis == dim % len(site.shape) else n for axis, n in enumerate(site.shape)]
    return build.reshape(site.graph, x, shape)


@lowers("select_backward")
def _select_backward(site: Site, dy: Value, sizes: Sequence[int], dim: int, index: int) -> Value:
    return _slice_backward(site, _with_axis(site, dy, dim), sizes, dim, index, index + 1 or None, 1)


@lowers("slice_scatter")
def _slice_scatter(
    site: Site, x: Value, source: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    positions = range(x.shape[dim])[start:end:step]
    if step > 1 and len(positions) > 1:
        raise ValueError(f"its slice has a step of {step}")
    before = [_slice(site, x, dim, 0, positions[0])] if positions[0] else []
    after = [_slice(site, x, dim, positions[-1] + 1)] if positions[-1] + 1 < x.shape[dim] else []
    return build.concatenate(site.graph, [*before, source, *after], dim)


@lowers("select_scatter")
def _select_scatter(site: Site, x: Value, source: Value, dim: int, index: int) -> Value:
    return _slice_scatter(site, x, _with_axis(site, source, dim), dim, index, index + 1 or None)


@lowers("roll")
def _roll(site: Site, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    x = x if dims else build.reshape(site.graph, x, (x.size,))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if cut := -shift % x.shape[dim]:
            x = build.concatenate(site.graph, [_slice(site, x, dim, cut), _slice(site, x, dim, 0, cut)], dim)
    return build.reshape(site.graph, x, site.shape)


@lowers("repeat")
def _repeat(site: Site, x: Value, repeats: Sequence[int]) -> Value:
    lengths = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = build.reshape(site.graph, x, [n for length in lengths for n in (1, length)])
    tiled = build.broadcast(site.graph, spaced, [n for pair in zip(repeats, lengths, strict=True) for n in pair])
    return build.reshape(site.graph, tiled, site.shape)


def _rearranged(site: Site, x: Value, split: Sequence[int], axes: Sequence[int]) -> Value:
    """x with its axes split, put in another order, and joined to the result's. `split` leaves out the first."""
    parts = build.reshape(site.graph, x, (x.size // math.prod(split), *split))
    return build.reshape(site.graph, build.transpose(site.graph, parts, axes), site.shape)


@lowers("pixel_shuffle")
def _pixel_shuffle(site: Site, x: Value, factor: int) -> Value:
    return _rearranged(site, x, (site.shape[-3], factor, factor, *x.shape[-2:]), (0, 1, 4, 2, 5, 3))


@lowers("pixel_unshuffle")
def _pixel_unshuffle(site: Site, x: Value, factor: int) -> Value:
    return _rearranged(site, x, (x.shape[-3], site.shape[-2], factor, site.shape[-1], factor), (0, 1, 3, 5, 2, 4))


@lowers("channel_shuffle")
def _channel_shuffle(site: Site, x: Value, groups: int) -> Value:
    return _rearranged(site, x, (groups, x.shape[1] // groups, x.size // x.shape[0] // x.shape[1]), (0, 2, 1, 3))
