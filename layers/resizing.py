"""Layers that repeat, pad, crop or rearrange positions. A mask is treated as the values are."""

import dataclasses
import math
from typing import Any, ClassVar

from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.geometry import PerAxis

from . import tape
from .autodiff.variable import Variable
from .base.layer import Layer
from .base.passes import Params
from .core import masks, shapes, windows
from .core.shapes import Dims


def _pairs(name: str, value: Any, rank: int) -> list[tuple[int, int]]:
    """A (before, after) for each axis, from one amount, one for each axis, such pairs, or the pairs laid flat."""
    entries = list(value) if isinstance(value, tuple | list) else [value] * rank
    if len(entries) == 2 * rank:
        entries = [entries[i : i + 2] for i in range(0, 2 * rank, 2)]
    pairs = [entry if isinstance(entry, tuple | list) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{name} must have an integer or a (before, after) for each of {rank} axes, got {value!r}")
    return [(checks.integer(name, first, 0), checks.integer(name, last, 0)) for first, last in pairs]


@dataclasses.dataclass(eq=False)
class _Upsampling(Layer):
    size: PerAxis = 2

    _rank: ClassVar[int] = 2

    def output_shape(self, input_shape: Dims) -> Dims:
        return shapes.resized(input_shape, self._rank, self._sizes)

    def _sizes(self, sizes: Shape) -> list[int]:
        return [n * factor for n, factor in zip(sizes, geometry.per_axis("size", self.size, self._rank), strict=True)]

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.moved(mask, x, lambda m: tape.upsample(Variable(m), self.size).value)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        if self._rank == 1:
            return tape.upsample(x.transpose(0, 2, 1), self.size).transpose(0, 2, 1)
        return tape.upsample(x, self.size)


class Upsampling1D(_Upsampling):
    """Repeats each step of a sequence `size` times."""

    _rank = 1


class Upsampling2D(_Upsampling):
    """Repeats each pixel `size` times each way."""


class Upsampling3D(_Upsampling):
    """Repeats each voxel `size` times each way."""

    _rank = 3


@dataclasses.dataclass(eq=False)
class _Padding(Layer):
    padding: Any = 1

    _rank: ClassVar[int] = 2

    def output_shape(self, input_shape: Dims) -> Dims:
        return shapes.resized(input_shape, self._rank, self._sizes)

    def _sizes(self, sizes: Shape) -> list[int]:
        return [n + sum(pair) for n, pair in zip(sizes, _pairs("padding", self.padding, self._rank), strict=True)]

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return windows.padded_mask(mask, x, _pairs("padding", self.padding, self._rank))

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        pairs = _pairs("padding", self.padding, self._rank)
        return tape.pad(x, [(0, 0), *pairs, (0, 0)] if self._rank == 1 else [(0, 0), (0, 0), *pairs])


class ZeroPadding1DLayer(_Padding):
    """Zeros round a sequence: an amount, or (before, after)."""

    _rank = 1


class ZeroPaddingLayer(_Padding):
    """Zeros round an image: an amount, one for each axis, or (top, bottom, left, right)."""


class ZeroPadding3DLayer(_Padding):
    """Zeros round a volume: an amount, one for each axis, or six."""

    _rank = 3


@dataclasses.dataclass(eq=False)
class _Cropping(Layer):
    cropping: Any = 1

    _rank: ClassVar[int] = 2

    def output_shape(self, input_shape: Dims) -> Dims:
        return shapes.resized(input_shape, self._rank, self._sizes)

    def _sizes(self, sizes: Shape) -> list[int]:
        left = [n - sum(pair) for n, pair in zip(sizes, _pairs("cropping", self.cropping, self._rank), strict=True)]
        if min(left) < 1:
            raise ValueError(f"cropping must leave something of each axis, got {self.cropping!r}")
        return left

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return windows.cropped_mask(mask, x, _pairs("cropping", self.cropping, self._rank))

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        kept = [slice(first, -last or None) for first, last in _pairs("cropping", self.cropping, self._rank)]
        return x[:, kept[0]] if self._rank == 1 else x[:, :, *kept]


class Cropping1DLayer(_Cropping):
    """Cuts steps off a sequence: an amount at each end, or (before, after)."""

    _rank = 1


class Cropping2DLayer(_Cropping):
    """Cuts the edges off an image: an amount, one for each axis, or (top, bottom, left, right)."""


class Cropping3DLayer(_Cropping):
    """Cuts the edges off a volume: an amount, one for each axis, or six."""

    _rank = 3


def _blocked_shape(shape: Dims, blocks: Shape, padding: list[tuple[int, int]]) -> Dims:
    axes = zip(shapes.spatial(shape, 2), padding, strict=True)
    sizes = [None if n is None else n + sum(pair) for n, pair in axes]
    if any(n is not None and n % block for n, block in zip(sizes, blocks, strict=True)):
        raise ValueError(f"the blocks {blocks} must divide the height and width, got {tuple(sizes)}")
    return shape[0], *(None if n is None else n // block for n, block in zip(sizes, blocks, strict=True))


def _blocked(x: Variable, blocks: Shape) -> Variable:
    """The images with the axes (n, y, i, x, j, c), where the pixel is at (y * block + i, x * block + j)."""
    (n, channels, height, width), (a, b) = x.shape, blocks
    return x.transpose(0, 2, 3, 1).reshape(n, height // a, a, width // b, b, channels)


@dataclasses.dataclass(eq=False)
class SpaceToDepth(Layer):
    """Moves squares of B x B pixels, B = `block`, to the channels: (i, j) of channel c becomes (i * B + j) * C + c."""

    block: int = 2

    def output_shape(self, input_shape: Dims) -> Dims:
        block = checks.integer("block", self.block, 1)
        channels, *sizes = _blocked_shape(input_shape, (block, block), [(0, 0)] * 2)
        return channels * block**2, *sizes

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.moved(masks.any_along(mask, [1]), x, lambda m: tape.max_pool(Variable(m), self.block).value)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        channels, *sizes = self.output_shape(x.shape[1:])
        pixels = _blocked(x, (self.block, self.block)).transpose(0, 1, 3, 2, 4, 5)
        return pixels.reshape(len(x), *sizes, channels).transpose(0, 3, 1, 2)


@dataclasses.dataclass(eq=False)
class SpaceToBatch(Layer):
    """Pads, and moves blocks of pixels to the batch: (i, j) of example n becomes example (i * width + j) * N + n."""

    blocks: PerAxis = 2
    padding: Any = 0

    _changes_rows = True

    def output_shape(self, input_shape: Dims) -> Dims:
        blocks = geometry.per_axis("blocks", self.blocks, 2)
        return _blocked_shape(input_shape, blocks, _pairs("padding", self.padding, 2))

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return self._moved_to_batch(windows.padded_mask(mask, x, _pairs("padding", self.padding, 2)))

    def _moved_to_batch(self, padded: Any) -> Any:
        """The padded images, a variable or an array, with their blocks moved to the batch axis."""
        pixels = _blocked(padded, geometry.per_axis("blocks", self.blocks, 2)).transpose(2, 4, 0, 1, 3, 5)
        return pixels.reshape(math.prod(pixels.shape[:3]), *pixels.shape[3:]).transpose(0, 3, 1, 2)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        self.output_shape(x.shape[1:])  # checks that the blocks divide the image
        return self._moved_to_batch(tape.pad(x, [(0, 0), (0, 0), *_pairs("padding", self.padding, 2)]))
