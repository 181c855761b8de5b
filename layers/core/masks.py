"""Feature masks: booleans (N, 1) for whole examples, (N, T) for sequences, or like the images with some axes 1."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.ops import mapping

from .shapes import channels_second


def spread(mask: Array, ndim: int) -> Array:
    """The mask, shaped to broadcast against a batch of so many axes."""
    return mask.reshape(mask.shape + (1,) * (ndim - mask.ndim))


def applied(x: Array, mask: Array | None) -> Array:
    """x, with zeros where it is masked. It is its own gradient."""
    return x if mask is None else mapping.evaluate(mapping.masked, spread(mask, x.ndim), x)


def any_along(mask: Array, axes: Iterable[int], keepdims: bool = True) -> Array:
    """Whether anything is present along these axes, which do not include the batch's."""
    return cast(Array, mask.any(axis=tuple(axes), keepdims=keepdims))


def per_example(mask: Array) -> Array:
    return mask.any(axis=tuple(range(1, mask.ndim))).reshape(-1, 1)


def unless_full(mask: Array | None) -> Array | None:
    """The mask, or None if it hides nothing. One on a GPU is kept: to look at it would be to wait."""
    return None if mask is None or (not devices.on_gpu(mask) and mask.all()) else mask


def examples_left(mask: Array | None) -> Array | None:
    """The mask of the examples that have anything present, or None if all have."""
    return None if mask is None else unless_full(per_example(mask))


def condensed(present: Array, shape: Shape) -> Array:
    """The mask of a batch of this shape, from booleans that broadcast to it. A step or a vector needs one feature."""
    if len(shape) <= 2:
        return per_example(present)
    if len(shape) == 3:
        return np.broadcast_to(present.any(axis=2), shape[:2])
    return present[:, :1] if (present == present[:, :1]).all() else present


def per_row(mask: Array, x: Array) -> Array:
    """The mask of the rows of a dense product of x, each of which is a step or an example."""
    return mask if x.ndim == 3 else per_example(mask)


def fitted(mask: Array | None, y: Array) -> Array | None:
    """The mask that a layer hands on, if it suits the layer's outputs. Vectors keep what is left of each example."""
    if mask is None:
        return None
    if mask.dtype == bool and len(mask) == len(y):
        if y.ndim <= 2:
            return per_example(mask)
        broadcasts = mask.ndim == y.ndim and all(n in (1, m) for n, m in zip(mask.shape, y.shape, strict=True))
        if mask.shape == y.shape[:2] if y.ndim == 3 else broadcasts:
            return mask
    raise ValueError(
        f"the mask must be booleans that suit the outputs {y.shape}, got {mask.dtype} of shape {mask.shape}: "
        "a layer that changes lengths needs an output_mask"
    )


def moved(mask: Array, x: Array, move: Callable[[Array], Array]) -> Array:
    """The mask of what a layer makes of x. `move` does to images what the layer does to positions."""
    if x.ndim == 3:
        return channels_second(move(mask[:, None].astype(x.dtype)))[..., 0].astype(bool)
    pixels = np.broadcast_to(mask, (*mask.shape[:2], *x.shape[2:]))
    return move(pixels.astype(x.dtype)).astype(bool)


def union(masks: Sequence[Array | None]) -> Array | None:
    """What is present in any of them. An absent mask hides nothing."""
    given = [mask for mask in masks if mask is not None]
    return np.logical_or.reduce(np.broadcast_arrays(*given)) if len(given) == len(masks) else None


def last_steps(mask: Array) -> Array:
    """Each sequence's last step that is present, or -1."""
    return np.where(mask.any(axis=1), mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1), -1)


def only_last(mask: Array) -> Array:
    """The mask of each sequence's last present step alone."""
    return mask & (mask[:, ::-1].cumsum(axis=1)[:, ::-1] == 1)
