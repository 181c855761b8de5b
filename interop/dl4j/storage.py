"""How each layer's parameters lie in Deeplearning4j's flat vector.

Most matrices are (in, out) and column-major there, which is our (out, in) read row-major.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hotloop import layers as L
from hotloop.kernels.core.checks import Array, Shape
from hotloop.layers.base.vertex import Unit
from hotloop.layers.convolution import Convolution
from hotloop.layers.core.formats import Formats
from hotloop.layers.embedding import Embedding

from .entries import Entry
from .releases import Release

Unpack: TypeAlias = Callable[[Array, Shape], Array]  # from a key's part of the vector to an array of our shape
Storage: TypeAlias = Mapping[str, Unpack]  # in the order of the vector


def _gates(flat: Array, shape: Shape) -> Array:
    """An LSTM's parameter in our order of gates.

    Deeplearning4j stores candidate, forget, output, input; and then any peepholes as forget, output, input.
    """
    hidden, peepholes = divmod(shape[0], 4)
    rows = np.arange(4 * hidden).reshape(4, hidden)[[3, 1, 0, 2]].ravel()
    return flat.reshape(shape)[[*rows, *(4 * hidden + i for i in (2, 0, 1)[:peepholes])]]


def _permuted(*axes: int) -> Unpack:
    """The unpacker of a parameter whose axis i is the stored axis `axes[i]`."""
    return lambda flat, shape: flat.reshape([shape[axes.index(i)] for i in range(len(axes))]).transpose(axes)


def _weights(unit: Unit, formats: Formats, release: Release, layer: Entry) -> Unpack:
    if isinstance(unit, Embedding):
        return _permuted(1, 0)
    if isinstance(unit, L.Deconvolution3DLayer):
        return _permuted(4, 3, 0, 1, 2)
    if isinstance(unit, L.Convolution1DLayer) and release.conv1d_has_taps_first(layer):
        return _permuted(2, 1, 0)
    if isinstance(unit, L.DepthwiseConvolution2DLayer | L.SeparableConvolution2DLayer):
        if isinstance(unit, L.SeparableConvolution2DLayer) or release.up_to_beta2:  # (multiplier, in, height, width)
            return lambda flat, shape: flat.reshape(unit.depth_multiplier, -1, *shape[2:]).swapaxes(0, 1).reshape(shape)
        return _permuted(3, 2, 0, 1)
    if isinstance(unit, L.PReLU):
        return lambda flat, shape: formats.inward(flat.reshape(formats.outward_shape(shape), order="F")[None])[0]
    return np.reshape


def of(unit: Unit, formats: Formats, release: Release, layer: Entry, conf: Entry) -> Storage:
    """The storage of a unit that has its slots. It was made from the configuration `layer`, which lies in `conf`."""
    specs = {key: slot.spec for key, slot in unit._slots.items()}
    if isinstance(unit, L.LSTM | L.GravesBidirectionalLSTM):
        return dict.fromkeys(specs, _gates)
    if isinstance(unit, L.BatchNormalization) and "var" in specs:
        variance: Storage = {"var": lambda flat, _: release.plain_variance(flat, unit.eps, layer, conf)}
        return {key: variance.get(key, np.reshape) for key in specs}
    keys = list(specs)
    if isinstance(unit, Convolution):
        keys.sort(key=lambda key: key != "b")
    elif isinstance(unit, L.SameDiffLayer | L.SameDiffOutputLayer | L.SameDiffGraphVertex):
        keys.sort(key=lambda key: specs[key].role == "bias")
    return {key: _weights(unit, formats, release, layer) if key == "W" else np.reshape for key in keys}


def our_axes(unit: Unit, key: str, rank: int, axes: Sequence[int]) -> Any:
    """The axes of one of our parameters that stand for these of the stored one."""
    theirs: Sequence[int] = range(rank)  # the stored axis for each of ours
    if isinstance(unit, L.DepthwiseConvolution2DLayer | L.PReLU) and key == "W":
        raise ValueError(f"hotloop cannot map a norm constraint on the W of a {type(unit).__name__}")
    if rank == 1:
        theirs = [1]
    elif rank == 2 and not isinstance(unit, Embedding):
        theirs = 1, 0
    elif isinstance(unit, L.Deconvolution3DLayer):
        theirs = 4, 3, 0, 1, 2
    return [ours for ours, axis in enumerate(theirs) if axis in axes or not axes]
