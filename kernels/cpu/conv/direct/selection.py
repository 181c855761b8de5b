"""Selections: which output pixels the direct convolution computes, where it finishes what Winograd's has left.

A pass's *selection map* is bytes. It starts with the status of each image of each group, and goes on with a flag for
each of their output pixels, in row-major order.
"""

from typing import NamedTuple

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Bytes, address_of, null
from hotloop.kernels.cpu.window import Span

from .plan import Plan

NONE, SOME, ALL = range(3)  # an image's status: how many of its pixels are selected


class Selection(NamedTuple):
    """The flags of a box of pixels, and the steps between them. Null flags select every pixel."""

    flags: Bytes
    n: int
    d: int
    h: int
    w: int


@inline
def dest_sizes(p: Plan) -> tuple[int, int, int]:
    v = p.window
    return (v.d.size, v.h.size, v.w.size) if p.kind == BACKWARD_DATA else (v.d.out, v.h.out, v.w.out)


@inline
def image_pixels(p: Plan) -> int:
    depth, height, width = dest_sizes(p)
    return depth * height * width


@inline
def every_status_is(status: int, p: Plan, selection_map: Bytes, group: int, images: Span) -> bool:
    """Whether these images of a group all have `status`. A span beyond the batch goes on into the next groups."""
    statuses, n = selection_map + (group * p.window.batch + images.first), 0
    while n < images.length and statuses[n] == status:
        n += 1
    return n == images.length


@inline
def whole_map_is(status: int, p: Plan, selection_map: Bytes) -> bool:
    return every_status_is(status, p, selection_map, 0, Span(0, p.groups * p.window.batch))


@inline
def selection_in(p: Plan, selection_map: Bytes, group: int, image: int) -> Selection:
    """The flags of a group's images, from `image` on."""
    _, height, width = dest_sizes(p)
    batch, pixels = p.window.batch, image_pixels(p)
    flags = selection_map + (p.groups * batch + (group * batch + image) * pixels)
    return Selection(flags, pixels, height * width, width, 1)


@inline
def every_pixel(like: Bytes) -> Selection:
    return Selection(null(like), 0, 0, 0, 0)


@inline
def flag_at(s: Selection, n: int, z: int, y: int, x: int) -> Bytes:
    return s.flags + (n * s.n + z * s.d + y * s.h + x * s.w)


@inline
def part_of(s: Selection, n: int, first: tuple[int, int, int], steps: tuple[int, int, int]) -> Selection:
    """The pixels from `first` on, `steps` apart, of the images from `n` on."""
    return Selection(flag_at(s, n, first[0], first[1], first[2]), s.n, s.d * steps[0], s.h * steps[1], s.w * steps[2])


@inline
def selected_range(s: Selection, n: int, z: int, y: int, start: int, length: int) -> tuple[int, int]:
    """The first range of selected pixels from `start` on, in a row of `length`. It is empty if there is none."""
    if not address_of(s.flags):
        return start, length
    row = flag_at(s, n, z, y, 0)
    while start < length and not row[start * s.w]:
        start += 1
    stop = start
    while stop < length and row[stop * s.w]:
        stop += 1
    return start, stop


@inline
def selected_count(s: Selection, images: int, depth: int, height: int, width: int) -> int:
    if not address_of(s.flags):
        return images * depth * height * width
    count = 0
    for n in range(images):
        for z in range(depth):
            for y in range(height):
                row = flag_at(s, n, z, y, 0)
                for x in range(width):
                    count += int(row[x * s.w] != 0)
    return count
