"""The passes of a convolution as GEMMs whose A is gathered from a channels-last image.

| Pass            | Rows                                 | Terms         | B                       |
| Forward         | Pixels of y                          | (tap, channel)| The weights             |
| Input gradient  | Pixels of dx, by remainder of stride | (tap, filter) | The weights of its taps |
| Weight gradient | (tap, channel)                       | Pixels of dy  | dy                      |

Groups are the GEMM's batch. Where a group has one channel, `depthwise` does the work instead.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import DType
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.integers import ceil_div, round_up
from hotloop.kernels.core.packing import packed_form
from hotloop.kernels.core.problems import BACKWARD_DATA, Convolution, Link, Slide
from hotloop.kernels.core.strides import Shape
from hotloop.kernels.core.views import Scalar
from hotloop.kernels.formulas.epilogue import Epilogue

from . import depthwise, sums
from .gemm import factors, tiled
from .gemm.addressing import Image, Operand
from .gemm.factors import Precision
from .jit import indexing

_WIDE = 2**31  # from here on, positions and offsets take 64 bits


class _Reach(NamedTuple):
    """Along one axis, the i-th of `pixels` and the t-th of `taps` meet the source at this coordinate."""

    pixels: int
    taps: int
    origin: int
    pixel_move: int
    tap_move: int


def _forward(axis: Slide) -> _Reach:
    return _Reach(axis.out, axis.taps, -axis.before, axis.stride, axis.dilation)


def _remainders(axis: Slide) -> Iterator[tuple[_Reach, slice, slice]]:
    """For the input gradient: each class of pixels, with the slices of them and of their taps."""
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    for start in range(min(axis.stride, axis.size)):
        reaching = (
            t for t in range(min(period, axis.taps)) if (start + axis.before - t * axis.dilation) % axis.stride == 0
        )
        first = next(reaching, axis.taps)
        counts = ceil_div(axis.size - start, axis.stride), ceil_div(axis.taps - first, period)
        origin = (start + axis.before - first * axis.dilation) // axis.stride
        reach = _Reach(*counts, origin, 1, -axis.dilation * period // axis.stride)
        yield reach, slice(start, None, axis.stride), slice(first, None, period)


def _grouped(image: Array, groups: int) -> Array:
    """From (N, C, *spatial) to (1, groups, N, d, h, w, C / groups)."""
    spatial = (1,) * (5 - image.ndim) + image.shape[2:]
    return image.reshape(1, len(image), groups, -1, *spatial, copy=False).transpose(0, 2, 1, 4, 5, 6, 3)


def _grouped_weights(w: Array, groups: int) -> Array:
    """From (K, C / groups, *taps) to (1, groups, d, h, w, C / groups, K / groups)."""
    spatial = (1,) * (5 - w.ndim) + w.shape[2:]
    return w.reshape(1, groups, len(w) // groups, w.shape[1], *spatial, copy=False).transpose(0, 1, 4, 5, 6, 3, 2)


def _fields(reaches: Sequence[_Reach], lengths: Shape) -> tuple[list[int], int]:
    """The lowest bit of each axis's field in a position, which is 0 for an axis that is absent; and all the guards."""
    units, guards = [0, 0, 0], 0
    for axis, (reach, length) in enumerate(zip(reaches, lengths, strict=False)):
        spans = (reach.pixels - 1) * reach.pixel_move, max(reach.taps - 1, 0) * reach.tap_move
        lowest, highest = (reach.origin + sum(end(span, 0) for span in spans) for end in (min, max))
        units[axis] = 1 << guards.bit_length()
        guards |= units[axis] << max(length - 1 - min(lowest, 0), highest).bit_length()
    if guards >= 2**63:
        raise ValueError(f"x's coordinates must fit in 63 bits on the GPU, padding included; got {guards.bit_length()}")
    return units, guards


def _wrapped(value: int) -> int:
    """The int64 with the same lowest 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def _gathered(
    source: Array, reaches: tuple[_Reach, ...], matrices: Array, precision: Precision, for_weights: bool
) -> tiled.Problem:
    """The GEMM whose A is gathered from a grouped image, and whose B is `matrices`: (groups, k, columns)."""
    shape, steps = source.shape, indexing.steps(source)
    axes, along = reaches[::-1], steps[5:2:-1]
    units, guards = _fields(axes, shape[5:2:-1])
    counts, taps, origins, pixel_moves, tap_moves = zip(*axes, *[_Reach(1, 1, 0, 0, 0)] * (3 - len(axes)), strict=True)

    def times(moves: Shape) -> list[int]:
        return [move * step for move, step in zip(moves, along, strict=True)]

    def packed(values: Shape) -> tuple[int, ...]:
        return tuple(_wrapped(value * unit) for value, unit in zip(values, units, strict=True))

    origin, image = _wrapped(guards + sum(packed(origins))), Image(sum(packed(shape[5:2:-1])), guards)
    pixels = tiled.side((*counts, shape[2]), (*times(pixel_moves), steps[2]), packed(pixel_moves), origin)
    filters = tiled.side((shape[-1], *taps), (1, *times(tap_moves)), packed(tap_moves), multiple=precision.vector)
    sides = (filters, pixels) if for_weights else (pixels, filters)
    k = shape[2] * math.prod(counts) if for_weights else round_up(shape[-1], precision.vector) * math.prod(taps)
    group_step, k_step, column_step = indexing.steps(matrices)
    a = Operand(*sides, sum(times(origins)), (steps[1], 0))
    b = tiled.plain_operand(column_step or 1, k_step, (group_step, 0))
    lengths = *counts, shape[2], shape[-1] + precision.vector, *taps
    farthest = sum((n - 1) * abs(step) for n, step in zip(lengths, pixels.steps + filters.steps, strict=True) if n)
    b_along_k, position_bits = precision.on_tensor_cores and k_step == 1, 32 if max(guards, farthest) < _WIDE else 64
    return tiled.Problem(a, b, k, precision, not for_weights, b_along_k, image, position_bits)


def _as_matrices(w: Array, precision: Precision, snapshot: Scalar | None) -> Array:
    """From (1, groups, *taps, terms, columns) to (groups, k, columns), with the terms of a tap in whole vectors."""
    (groups, *taps), (terms, columns) = w.shape[1:-2], w.shape[-2:]
    k = math.prod(taps) * round_up(terms, precision.vector)
    if terms % precision.vector == 0:
        with contextlib.suppress(ValueError):
            matrices = w.reshape(groups, k, columns, copy=False)
            readable = [matrices, matrices.mT] if precision.on_tensor_cores else [matrices]
            if any(factors.has_vectors(view, precision) for view in readable):
                return matrices
    view: Any = w
    pack = functools.partial(factors.padded, precision=precision, axes=2)
    padded = pack(w) if snapshot is None else packed_form(snapshot, w, ("conv", view.layout, precision.dtype), pack)
    return padded.reshape(groups, k, padded.shape[-1])[..., :columns]


def convolve(
    kind: int, g: Convolution, source: Array, w: Array, snapshot: Scalar | None, dest: Array, bias: Array | None,
    epilogue: Epilogue | None, add: bool,
) -> None:  # fmt: skip
    """Set `dest`, or add to it, from the forward pass or the data gradient of a batch that is not empty."""
    backward, is_depthwise = kind == BACKWARD_DATA, g.groups == g.channels > 1
    if is_depthwise and depthwise.can_write(g, source, dest):
        return depthwise.convolve(backward, g, source, w, dest, bias, epilogue, add)
    if (dest.shape[1] > 1 and dest.strides[1] != dest.itemsize) or (add and epilogue is not None):
        staged = layout.empty(dest.shape, layout.widened(dest) if add else dest, layout.channels_last(dest.ndim))
        convolve(kind, g, source, w, snapshot, staged, bias, epilogue, False)
        layout.copy(staged, dest, add=add)
        return
    precision = factors.precision_of(source, w)
    image = factors.with_vectors(_grouped(source, g.groups), precision)
    weights, result = _grouped_weights(w, g.groups), _grouped(dest, g.groups)
    weights = weights.swapaxes(-1, -2) if backward else weights
    bias = None if bias is None else bias.reshape(g.groups, -1)
    epilogue = epilogue and epilogue.viewed(lambda operand: _grouped(operand, g.groups))
    classes: Any = [_remainders(axis) if backward else [(_forward(axis), slice(None), slice(None))] for axis in g.axes]
    for chosen in itertools.product(*classes):
        reaches, pixels, taps = zip(*chosen, strict=True)
        matrices = _as_matrices(weights[..., *taps, :, :], precision, snapshot)
        problem = _gathered(image, reaches, matrices, precision, False)
        part = operator.itemgetter((..., *pixels, slice(None)))
        tiled.run(problem, image, matrices, part(result), bias, epilogue and epilogue.viewed(part), add)


def weight_gradient(g: Convolution, dy: Array, x: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
    """Set, or add to, dw; and set the contiguous dbias. One of them may be None. The batch is not empty."""
    if dbias is not None:
        sums.add([dy], [dbias.reshape(-1, *[1] * (dy.ndim - 2))])
    if dw is None:
        return
    if g.groups == g.channels > 1:
        return depthwise.weight_gradient(g, dy, x, dw, add)
    precision, dy = factors.precision_of(x, dy), layout.dense(dy, layout.channels_last(dy.ndim))
    image = factors.with_vectors(_grouped(x, g.groups), precision)
    matrices = _grouped(dy, g.groups).reshape(g.groups, -1, g.filters // g.groups, copy=False)
    matrices = factors.with_vectors(matrices, precision)
    problem = _gathered(image, tuple(map(_forward, g.axes)), matrices, precision, True)
    tiled.run(problem, image, matrices, _grouped_weights(dw, g.groups), add=add)


def load_kernels(kind: int, g: Convolution, dtype: DType) -> None:
    """A GPU's kernels are compiled with the first plan that launches them, so there is nothing to load ahead."""


def images_at_a_time(dy: Array) -> int:
    """A backward pass takes the whole batch at once, since a part of it might not fill the GPU."""
    return max(len(dy), 1)


def fuse_chain(x: Array, links: Sequence[Link], y: Array) -> bool:
    """Whether a chain of convolutions was planned as one launch. A GPU takes them one by one."""
    return False
