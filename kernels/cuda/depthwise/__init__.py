"""Depthwise convolution, in which each group has one channel.

`planes` takes channels-first images with the common filters. All else is channels-last, by a copy if need be, and goes
to `images` and `weights`, which share the register tile in `strips`.
"""

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.cuda import sums
from hotloop.kernels.cuda.epilogue import IDENTITY
from hotloop.kernels.formulas.epilogue import Epilogue

from . import images, planes, weights


def _with_channels_last(image: Array) -> Array:
    """The image, or a copy if its channels are not contiguous."""
    return image if image.strides[1] == image.itemsize else layout.dense(image, layout.channels_last(image.ndim))


def can_write(g: Convolution, source: Array, dest: Array) -> bool:
    """Whether `convolve` takes this result as it is. It takes any whose channels are contiguous."""
    return dest.strides[1] == dest.itemsize or planes.can_run(g, source, dest)


def convolve(
    backward: bool, g: Convolution, source: Array, w: Array, dest: Array, bias: Array | None,
    epilogue: Epilogue | None, add: bool,
) -> None:  # fmt: skip
    """Set `dest`, or add to it, from the forward pass or the data gradient."""
    if planes.can_run(g, source, dest):
        planes.convolve(backward, g, source, w, dest, bias, epilogue or IDENTITY, add)
    else:
        images.convolve(backward, g, _with_channels_last(source), w, dest, bias, epilogue or IDENTITY, add)


def _add_up(parts: Array, dest: Array, add: bool) -> None:
    total = layout.empty(dest.shape, parts) if add else dest
    sums.add([parts], [total])
    layout.write_back(total, dest, add)


def weight_gradient(g: Convolution, dy: Array, x: Array, dw: Array, add: bool) -> None:
    """Set, or add to, dw. Each of a channel's several filters has launches of its own."""
    if planes.can_run(g, dy, x):
        return _add_up(planes.partial_gradients(g, dy, x), dw[:, 0], add)
    dy, x = _with_channels_last(dy), _with_channels_last(x)
    for j in range(multiplier := g.filters // g.channels):
        _add_up(weights.partial_gradients(g, dy[:, j::multiplier], x), dw[j::multiplier, 0], add)
