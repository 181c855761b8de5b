"""The shapes of one example: (features,), a sequence (T, features), or an image (C, H, W) or (C, D, H, W).

None stands for a length that may differ from batch to batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hotloop.kernels.core.checks import MOST_ELEMENTS, Array, Shape

Dims: TypeAlias = tuple[Any, ...]

_LARGE = 1 << 20  # stands in for an open length, where a window is fitted to it
_FORMS = {1: "a sequence (T, features)", 2: "an image (C, H, W)", 3: "a volume (C, D, H, W)"}


def feature_axis(ndim: int) -> int:
    """The axis of the features or channels in a batch with so many axes."""
    return 2 if ndim == 3 else 1


def features(shape: Dims) -> int:
    if not shape or shape[feature_axis(len(shape) + 1) - 1] is None:
        raise ValueError(f"the input must have a fixed number of features or channels, got shape {shape}")
    return shape[feature_axis(len(shape) + 1) - 1]


def with_features(shape: Dims, count: int) -> Dims:
    return (shape[0], int(count)) if len(shape) == 2 else (int(count), *shape[1:])


def vector(shape: Dims) -> Dims:
    if len(shape) != 1:
        raise ValueError(f"the input must be a vector of features, got shape {shape}")
    return shape


def size(shape: Dims) -> int:
    if None in shape:
        raise ValueError(f"the input must have a fixed size, got shape {shape}")
    return math.prod(shape)


def check_size(name: str, shape: Dims) -> None:
    """Refuse what no machine could hold, before any loop over it."""
    if math.prod([int(n) for n in shape if n is not None]) > MOST_ELEMENTS:
        raise MemoryError(f"{name} must fit in memory, got shape {shape}")


def fits(shape: Sequence[Any], pattern: Sequence[Any]) -> bool:
    return len(shape) == len(pattern) and all(a == b or None in (a, b) for a, b in zip(shape, pattern, strict=True))


def text(shape: Dims) -> str:
    """The shape of a batch of such examples, as messages show it."""
    return f"({', '.join(['N', *map(str, shape)])}{'' if shape else ','})"


def spatial(shape: Dims, rank: int) -> Dims:
    """The lengths that a window of `rank` axes slides over."""
    if len(shape) != rank + 1:
        raise ValueError(f"the input must be {_FORMS[rank]}, got shape {shape}")
    features(shape)
    return shape[:1] if rank == 1 else shape[1:]


def resized(shape: Dims, rank: int, resize: Callable[[Shape], Sequence[int]]) -> Dims:
    """`shape` with new spatial lengths. An open one stays open."""
    old = spatial(shape, rank)
    new = resize(tuple(_LARGE if n is None else n for n in old))
    lengths = [None if n is None else int(m) for n, m in zip(old, new, strict=True)]
    return (*lengths, shape[1]) if rank == 1 else (shape[0], *lengths)


def channels_second(x: Array) -> Array:
    """A batch of sequences as the kernels' 1-D images, and back. Any other batch stays as it is."""
    return x.swapaxes(1, 2) if x.ndim == 3 else x
