"""A 1 x 1 convolution of channels-first arrays is `w @ image` for each image, which needs nothing to be transposed."""

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.cpu.matmul import column_sums, matmul, ones
from hotloop.kernels.formulas.activations import Activation

_FEWEST_PIXELS = 32  # they are the tiles' columns
_FEWEST_FOR_TRANSPOSING = 128  # for each image, the input gradient copies the weights
_LEAST_WORK = 1 << 23  # of an image's share of the weight gradient, which is a launch of its own


def _matrices(images: Array) -> Array:
    return images.reshape(*images.shape[:2], -1)


def _pixels(g: Convolution, source: Array, dest: Array) -> int:
    """The pixels of an image, or 0 if the convolution is no such product."""
    if g.groups > 1 or min(g.channels, g.filters) < 2 or not (source.flags.c_contiguous and dest.flags.c_contiguous):
        return 0
    plain = all(axis.taps == axis.stride == 1 and axis.size == axis.out and not axis.before for axis in g.axes)
    return plain * source[0, 0].size


def convolve(
    backward: bool, g: Convolution, source: Array, w: Array, dest: Array, bias: Array | None, activation: Activation | None,
    add: bool,
) -> bool:  # fmt: skip
    """The forward pass or the data gradient, as one GEMM for each image. Returns False if that does not apply."""
    if (pixels := _pixels(g, source, dest)) < (_FEWEST_FOR_TRANSPOSING if backward else _FEWEST_PIXELS):
        return False
    matrix, results = w.reshape(w.shape[:2]), _matrices(dest)
    if bias is not None:
        matmul(bias[:, np.newaxis], ones((1, 1, pixels), w), results, add=add)
    matmul(matrix.T if backward else matrix, _matrices(source), results, None, activation, add or bias is not None)
    return True


def weight_gradient(g: Convolution, dy: Array, x: Array, dw: Array, dbias: Array | None, add: bool) -> bool:
    """The weight gradient, as one GEMM for each image. Returns False if that does not apply."""
    pixels = _pixels(g, x, dy)
    if pixels < _FEWEST_PIXELS or pixels * dw.size < _LEAST_WORK or not dw.flags.c_contiguous:
        return False
    for i, (upstream, image) in enumerate(zip(_matrices(dy), _matrices(x), strict=True)):
        matmul(upstream, image.T, dw.reshape(dw.shape[:2]), add=add or i > 0)
        if dbias is not None:
            column_sums(upstream.T, dbias, i > 0)
    return True
