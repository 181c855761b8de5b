"""Sliding windows, padding and cropping over a masked batch.

An example's *extent* is the smallest box that holds all of it that is present. What is hidden outside the extent is
padding, and each example gets the outputs that it would get if it were cut down to its extent. What is hidden inside
is a hole, which holds no value. Masks are worked on in NumPy, on the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import devices, geometry, layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.geometry import Padding
from hotloop.kernels.core.problems import Slide
from hotloop.kernels.math import where
from hotloop.kernels.ops import copying, mapping

from .masks import any_along
from .shapes import channels_second

Pairs = Sequence[tuple[int, int]]  # an amount before and after, for each spatial axis


class Extents(NamedTuple):
    """A mask as images (N, 1 or C, *spatial), and each example's extent. An empty example has the whole size."""

    pixels: Array
    starts: Array  # (N, spatial axes), like the lengths
    lengths: Array

    @classmethod
    def of(cls, mask: Array, x: Array) -> "Extents":
        """The extents in a batch of sequences, images or volumes that has this mask."""
        mask = devices.to_host(mask).astype(bool, copy=False)
        pixels = mask[:, None] if x.ndim == 3 else np.broadcast_to(mask, (*mask.shape[:2], *x.shape[2:]))
        starts, ends = [], []
        for axis in range(2, pixels.ndim):
            used = any_along(pixels, set(range(1, pixels.ndim)) - {axis}, keepdims=False)
            starts.append(used.argmax(1))
            ends.append(used.shape[1] - used[:, ::-1].argmax(1))
        return cls(pixels, np.stack(starts, 1), np.stack(ends, 1) - np.stack(starts, 1))

    def border(self, offsets: Array, before: Array, after: Array, sizes: Shape) -> Array:
        """The zero padding round each extent, in images of `sizes` whose position p is the mask's `p + offsets`."""
        starts = self.starts - offsets
        outer = _boxes(starts - before, before + self.lengths + after, sizes)
        used = any_along(self.pixels, range(1, self.pixels.ndim))
        return outer & ~_boxes(starts, self.lengths, sizes) & used


def as_mask(pixels: Array) -> Array:
    """Images of booleans in the form that layers hand on: (N, T) for sequences."""
    return pixels[:, 0] if pixels.ndim == 3 else pixels


def _along(table: Array, axis: int, rank: int) -> Array:
    """A row for each example, shaped to lie along one spatial axis of images."""
    return table.reshape(len(table), 1, *[table.shape[1] if other == axis else 1 for other in range(rank)])


def _boxes(starts: Array, lengths: Array, sizes: Shape) -> Array:
    """Images of one channel that are true inside each example's box."""
    inside = np.ones((len(starts), 1, *[1] * len(sizes)), bool)
    for axis, size in enumerate(sizes):
        places = np.arange(size) - starts[:, axis, None]
        inside = inside & _along((places >= 0) & (places < lengths[:, axis, None]), axis, len(sizes))
    return inside


def _reached(extents: Extents, pixels: Array, axis: int, first: Array, last: Array) -> Array:
    """Along an axis: whether any input from `first` to `last` is present. Those count from the extent's start."""
    start, length, rank = extents.starts[:, axis, None], extents.lengths[:, axis, None], pixels.ndim - 2
    alike = np.array_equal(first, last)
    first, last = (_along(start + np.minimum(np.maximum(end, 0), length - 1), axis, rank) for end in (first, last))
    if alike:
        return np.take_along_axis(pixels, first, axis + 2)
    running = pixels.cumsum(axis + 2, np.int32)
    later = np.take_along_axis(running, last, axis + 2) > np.take_along_axis(running, first, axis + 2)
    return later | np.take_along_axis(pixels, first, axis + 2)


def _shifted(images: Array, offsets: Array, sizes: Shape) -> Array:
    """Images of `sizes` whose position p holds the value at `p + offsets`, or where there is none, the nearest."""
    rank, channels = len(sizes), images.shape[1]
    rows = np.arange(len(images)).reshape(-1, *[1] * (rank + 1))
    for axis, (size, old) in enumerate(zip(sizes, images.shape[2:], strict=True)):
        rows = rows * old + _along(np.clip(np.arange(size) + offsets[:, axis, None], 0, old - 1), axis, rank)
    table, shape = images.transpose(layout.channels_last(images.ndim)), (images.size // channels, channels)
    if images.dtype == bool:
        moved = table.reshape(shape)[rows[:, 0]]
    else:
        moved = kernels.embedding(copying.reshape(table, shape), rows[:, 0])
    return moved.transpose(0, rank + 1, *range(1, rank + 1))


def _shifted_mask(pixels: Array, offsets: Array, sizes: Shape) -> Array:
    """A mask that is shifted as by `_shifted`, with nothing present where there is no value."""
    return _shifted(pixels, offsets, sizes) & _boxes(-offsets, np.broadcast_to(pixels.shape[2:], offsets.shape), sizes)


def padded_mask(mask: Array, x: Array, amounts: Pairs) -> Array:
    """The mask of x with zeros round it: those next to an example's extent are present."""
    extents, (before, after) = Extents.of(mask, x), np.array(amounts).T
    pixels = np.pad(extents.pixels, [(0, 0), (0, 0), *amounts])
    return as_mask(pixels | extents.border(-before, before, after, pixels.shape[2:]))


def cropped_mask(mask: Array, x: Array, amounts: Pairs) -> Array:
    """The mask of x with its edges cut off: each example loses the edges of its own extent."""
    extents = Extents.of(mask, x)
    sizes = zip(extents.pixels.shape[2:], amounts, strict=True)
    pixels = extents.pixels[:, :, *[slice(before, size - after) for size, (before, after) in sizes]]
    return as_mask(pixels & _boxes(extents.starts, extents.lengths - np.sum(amounts, 1), pixels.shape[2:]))


def transposed_mask(mask: Array, x: Array, axes: Sequence[Slide]) -> Array:
    """The mask of a transposed convolution's outputs. `axes` are from `geometry.transposed_slides`."""
    extents = Extents.of(mask, x)
    pixels, strides = any_along(extents.pixels, [1]), np.array([axis.stride for axis in axes])
    growths = [axis.size - axis.out * axis.stride for axis in axes]
    for number, (axis, growth) in enumerate(zip(axes, growths, strict=True)):
        places = np.arange(axis.size) - extents.starts[:, number, None] * axis.stride
        first, last = (places - max(growth, 0)) // axis.stride, (places - min(growth, 0)) // axis.stride
        pixels = _reached(extents, pixels, number, first, last)
    return as_mask(pixels & _boxes(extents.starts * strides, extents.lengths * strides + growths, pixels.shape[2:]))


@functools.lru_cache(maxsize=4096)
def _window_alone(length: int, axis: Slide, same: bool, ceil_mode: bool) -> tuple[int, int, int]:
    """The padding before and after an example of this length, and the number of its outputs, which is at least 1."""
    padding: Padding = "same" if same else [(axis.before, axis.after)]
    shortest = 1 if same else (axis.taps - 1) * axis.dilation + 1 - axis.before - axis.after
    (slide,) = geometry.slides((max(length, shortest),), (axis.taps,), axis.stride, padding, axis.dilation, ceil_mode)
    return slide.before, slide.after, slide.out


class Windows:
    """The windows of a convolution or a pooling over a masked batch x, whose own windows are `axes`.

    With a stride, an example's windows may not be the batch's: its extent may start between two of those, and "same"
    padding follows its length. The batch is then *rearranged*: each example is moved to where its windows fit, in
    larger images that need no padding. `rearrange` asks for that in any case.
    """

    def __init__(
        self, mask: Array, x: Array, axes: Sequence[Slide], padding: Padding, ceil_mode: bool = False,
        rearrange: bool = False,
    ) -> None:  # fmt: skip
        self._extents, self._axes = (extents := Extents.of(mask, x)), axes
        self._spans = spans = [(axis.taps - 1) * axis.dilation + 1 for axis in axes]
        _, _, strides, _, befores, _, outs = map(np.array, zip(*axes, strict=True))
        alone = [
            [_window_alone(length, axis, padding == "same", ceil_mode) for length in lengths]
            for axis, lengths in zip(axes, extents.lengths.T.tolist(), strict=True)
        ]
        self._before, self._after, self._counts = np.array(alone, int).reshape(len(axes), len(x), 3).T
        self._first = np.minimum(-(-extents.starts // strides), outs - self._counts)  # of each example's outputs
        self._offsets = extents.starts - self._before - self._first * strides
        self.rearranged = rearrange or bool((self._offsets + befores).any())
        self._sizes = tuple((axis.out - 1) * axis.stride + span for axis, span in zip(axes, spans, strict=True))
        self.pixels = _shifted_mask(extents.pixels, self._offsets, self._sizes) if self.rearranged else extents.pixels

    def present(self, by_channel: bool = False) -> Array:
        """The outputs that are present, as images.

        An output stands for the inputs at the middle of its window: all but as many as the padding adds, and at least
        one stride's worth. It is present if any of those is, so "same" padding with stride 1 keeps the mask as it is.
        """
        extents = self._extents
        pixels = extents.pixels if by_channel else any_along(extents.pixels, [1])
        for number, (axis, span) in enumerate(zip(self._axes, self._spans, strict=True)):
            before, after = self._before[:, number, None], self._after[:, number, None]
            places = (np.arange(axis.out) - self._first[:, number, None]) * axis.stride
            reach = span - 1 - before - after
            last = np.minimum(np.maximum(reach, axis.stride - 1), span - 1 - before)
            first = np.maximum(np.minimum(np.minimum(reach, 0), last - axis.stride + 1), -before)
            pixels = _reached(extents, pixels, number, places + first, places + last)
        return pixels & _boxes(self._first, self._counts, pixels.shape[2:])

    def border(self) -> Array:
        """Each example's own padding, in a rearranged batch."""
        return self._extents.border(self._offsets, self._before, self._after, self._sizes)

    def inputs(self, x: Array, fill: float = 0.0) -> tuple[Array, Callable[[Array], Array]]:
        """The batch for the windows to slide over, with `fill` for what is hidden, and the vjp of that step."""
        images, shown = channels_second(x), self._extents.pixels
        sizes = images.shape[2:]
        if self.rearranged:
            images, shown = _shifted(images, self._offsets, self._sizes), self.pixels
        images = mapping.evaluate(lambda x, shown, fill: where(shown, x, fill), images, shown, fill)

        def vjp(gradient: Array) -> Array:
            gradient, kept = channels_second(gradient), shown
            if self.rearranged:
                gradient, kept = _shifted(gradient, -self._offsets, sizes), _shifted_mask(shown, -self._offsets, sizes)
            return channels_second(mapping.evaluate(mapping.masked, kept, gradient))

        return channels_second(images), vjp
