"""The passes of a convolution as products whose A is gathered from a channels-last image.

| Pass            | Rows                                 | Terms         | B                       |
| Forward         | Pixels of y                          | (tap, channel)| The weights             |
| Input gradient  | Pixels of dx, by remainder of stride | (tap, filter) | The weights of its taps |
| Weight gradient | (tap, channel)                       | Pixels of dy  | dy                      |

Groups are the products' batch. Where a group has one channel, `windows` does the work instead.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.geometry import Slide
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.cpu.activation import Activation
from hotloop.kernels.cpu.conv.passes import Geometry
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up

from . import elementwise, matmul, sums, windows
from .gemm.microkernel import Operand
from .jit import indexing
from .matmul import Problem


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
    """As (1, groups, d, h, w, C / groups, K / groups)."""
    spatial = (1,) * (5 - w.ndim) + w.shape[2:]
    return w.reshape(1, groups, len(w) // groups, w.shape[1], *spatial, copy=False).transpose(0, 1, 4, 5, 6, 3, 2)


@functools.lru_cache(maxsize=1024)
def _gathered(shape: Shape, steps: Shape, reaches: tuple[_Reach, ...], b: Operand, for_weights: bool) -> Problem:
    """For a grouped source."""
    axes = [*reaches[::-1], *[_Reach(1, 1, 0, 0, 0)] * (3 - len(reaches))]
    (counts, taps, origins, pixel_moves, tap_moves), image, along = (
        zip(*axes, strict=True),
        shape[5:2:-1],
        steps[5:2:-1],
    )
    ends = [
        abs(a.origin) + a.pixels * a.pixel_move * (a.pixels > 1) + a.taps * abs(a.tap_move) * (a.taps > 1) for a in axes
    ]
    if max(*ends, *image) > matmul.LARGEST:
        raise ValueError(f"x must have at most {matmul.LARGEST} positions on an axis on the GPU, padding included")

    def times(moves: Shape) -> list[int]:
        return [move * step for move, step in zip(moves, along, strict=True)]

    pixels = matmul.side((*counts, shape[2]), (*times(pixel_moves), steps[2]), pixel_moves, origins)
    filters = matmul.side((shape[-1], *taps), (1, *times(tap_moves)), tap_moves, quads=True)
    sides = (filters, pixels) if for_weights else (pixels, filters)
    k = shape[2] * math.prod(counts) if for_weights else round_up(shape[-1], 4) * math.prod(taps)
    return Problem(Operand(*sides, sum(times(origins)), (steps[1], 0)), b, k, not for_weights, image)


def _as_matrices(w: Array) -> Array:
    """From (1, groups, d, h, w, terms, columns) to (groups, k, columns), with aligned rows and terms in whole quads."""
    (groups, *taps), (terms, columns) = w.shape[1:-2], w.shape[-2:]
    shape = groups, math.prod(taps) * round_up(terms, 4), columns
    if terms % 4 == 0 and w.strides[-1] == w.itemsize:
        try:
            return w.reshape(shape, copy=False)
        except ValueError:
            pass
    packed = layout.empty((1, groups, *taps, round_up(terms, 4), round_up(columns, 4)), w)
    if terms % 4:
        packed.fill(0)
    layout.copy(w, packed[..., :terms, :columns])
    return packed.reshape(*shape[:2], packed.shape[-1])[..., :columns]


def _plain(matrices: Array) -> Operand:
    group, k, column = indexing.steps(matrices)
    return matmul.operand(column or 1, k, (group, 0))


def with_channels_last(image: Array) -> Array:
    """The image, or a copy if its channels are not contiguous."""
    plain = image.shape[1] == 1 or image.strides[1] == image.itemsize
    return image if plain else layout.dense(image, layout.channels_last(image.ndim))


def convolve(
    backward: bool, g: Geometry, source: Array, w: Array, snapshot: Packed | None, dest: Array, bias: Array | None,
    activation: Activation | None, add: bool,
) -> None:  # fmt: skip
    """The forward pass or the input gradient."""
    if dest.shape[1] > 1 and dest.strides[1] != dest.itemsize:
        staged = layout.empty(dest.shape, dest, layout.channels_last(dest.ndim))
        convolve(backward, g, source, w, snapshot, staged, bias, activation, False)
        layout.copy(staged, dest, add=add)
        return
    if g.groups == g.channels > 1:
        windows.depthwise(backward, g, with_channels_last(source), w, dest, bias, add)
        elementwise.activate(activation, dest, dest)
        return
    image, weights, result = (
        _grouped(with_channels_last(source), g.groups),
        _grouped_weights(w, g.groups),
        _grouped(dest, g.groups),
    )
    everything = slice(None), slice(None)
    classes: Any = [_remainders(axis) if backward else [(_forward(axis), *everything)] for axis in g.axes]
    forms = {} if snapshot is None else snapshot._forms
    for chosen in itertools.product(*classes):
        reaches, pixels, taps = zip(*chosen, strict=True)
        if (matrices := forms.get(form := (backward, g.groups, repr(taps)))) is None:
            own = weights[..., *taps, :, :]
            matrices = _as_matrices(own.swapaxes(-1, -2) if backward else own)
            if snapshot is not None:
                snapshot._keep(form, matrices)
        problem = _gathered(image.shape, indexing.steps(image), reaches, _plain(matrices), False)
        shift = None if bias is None else bias.reshape(g.groups, -1)
        matmul.run(problem, image, matrices, result[..., *pixels, :], shift, activation, add)


def weight_gradients(g: Geometry, dy: Array, x: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
    if dbias is not None:
        sums.add([dy], [dbias.reshape(-1, *[1] * (dy.ndim - 2))])
    if dw is None:
        return
    x, dy = with_channels_last(x), layout.dense(dy, layout.channels_last(dy.ndim))
    if g.groups == g.channels > 1:
        return windows.depthwise_weight_gradient(g, dy, x, dw, add)
    image, matrices = (
        _grouped(x, g.groups),
        _grouped(dy, g.groups).reshape(g.groups, -1, g.filters // g.groups, copy=False),
    )
    problem = _gathered(image.shape, indexing.steps(image), tuple(map(_forward, g.axes)), _plain(matrices), True)
    matmul.run(problem, image, matrices, _grouped_weights(dw, g.groups), add=add)
