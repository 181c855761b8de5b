"""Where the elements of a GEMM lie: `C[m, n] = sum over k of A[m, k] * B[k, n]`, for both of its kernels.

A may be *gathered* from an image: one of its sides is then pixels and the other (tap, channel), and what falls outside
the image is zero. So a convolution needs no unfolded copy.

An element's coordinates in the image are packed into one integer, its *position*, so that three instructions check them
all. Each axis has a field whose top bit is a *guard*, and which holds the coordinate plus that bit's value. The guard
is therefore set if the coordinate is not negative, and is clear after the axis's length is subtracted if it is less.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.indexing import Divisor
from hotloop.kernels.cuda.jit.intrinsics import I32, I64, Value, at_most, cast, held, i32, where
from hotloop.kernels.cuda.tuning import TileShape


class Side(NamedTuple):
    """The rows or the columns of a matrix. An index has four digits, from the fastest on; a plain side uses one step.

    Pixels are (w, h, d, image), and taps (channel, w, h, d), with the channels rounded up to what is loaded at once.
    """

    lengths: tuple[Divisor, ...]
    steps: tuple[Any, ...]
    first_length: Any  # of the first digit, before it was rounded up
    moves: tuple[Any, ...]  # what each of the digits w, h and d adds to the position
    origin: Any  # and what is added anyway


class Image(NamedTuple):
    """The fields of a position."""

    lengths: Any = 0
    guards: Any = 0


class Operand(NamedTuple):
    outer: Side  # along m or n
    inner: Side  # along k; for C, along n
    start: Any
    batch_steps: tuple[Any, Any]


class Plan(NamedTuple):
    m: Any
    n: Any
    k: Any
    grid: tuple[Divisor, ...]  # the tiles along n and m, the parts of k (split-K), and the inner axis of the batch
    span: Any  # the terms in one part of k
    part_step: Any  # from one partial result to the next
    image: Image
    a: Operand
    b: Operand
    c: Operand
    bias_step: Any  # along the inner axis of the batch
    add: Any
    operand_steps: tuple[Any, ...]  # for each of the epilogue's operands: along n, the rows' four digits and the batch


class Place(NamedTuple):
    """What an index along one side adds to an element's offset, and to its position in the image."""

    offset: Value
    room: Value  # the elements that exist from here on
    position: Value


def locate(side: Side, index: Value, stop: Value, position_bits: int, has_pixels: bool) -> Place:
    """The place of an index along a side that is plain, if there are no `position_bits`, or else has pixels or taps."""
    if not position_bits:
        return Place(index * side.steps[0], i32(stop) - index, i32(0))
    digits, word = indexing.digits(index, side.lengths), I32 if position_bits == 32 else I64
    moved = indexing.dot(digits[:3] if has_pixels else digits[1:], [cast(move, word) for move in side.moves])
    room = where(index < i32(stop), i32(side.first_length) - digits[0], 0)
    return Place(indexing.dot(digits, [cast(step, word) for step in side.steps]), room, moved + cast(side.origin, word))


class Reading(NamedTuple):
    """What a kernel knows of A or B when it is compiled."""

    along_k: bool  # whether its neighbours in memory are those along k, or along the outer side
    position_bits: int = 0  # if it is gathered: 32 or 64, for offsets too

    def outer_place(self, operand: Operand, index: Value, stop: Value) -> Place:
        return locate(operand.outer, index, stop, self.position_bits, has_pixels=self.along_k)

    def inner_place(self, operand: Operand, index: Value, stop: Value) -> Place:
        return locate(operand.inner, index, stop, self.position_bits, has_pixels=not self.along_k)

    def are_in_image(self, plan: Plan, common: Place, others: Sequence[Place], exist: Value) -> list[Value]:
        """Whether elements `exist` and are not padding. They have a `common` place along one side."""
        if not self.position_bits:
            return [exist] * len(others)
        lengths, guards = (cast(field, common.position.type) for field in plan.image)
        complement = held(~(common.position - where(exist, lengths, 0)))  # whose guards agree where all is well
        return [((common.position + p.position) ^ (complement - p.position)) & guards == 0 for p in others]


class Block(NamedTuple):
    """The part of a GEMM that one block computes."""

    row: Value
    column: Value
    first: Value  # of its part of k
    stop: Value
    a: Value  # where its matrices start
    b: Value
    c: Value
    bias: Value
    batch: tuple[Value, ...]  # its indices


def block_of(plan: Plan, tile: TileShape, number: Value, a: Value, b: Value, c: Value, bias: Value) -> Block:
    j, i, part, *batch = indexing.digits(number, plan.grid)
    a, b, c = (
        pointer + (operand.start + indexing.dot(batch, operand.batch_steps))
        for pointer, operand in ((a, plan.a), (b, plan.b), (c, plan.c))
    )
    first = part * i32(plan.span)
    stop = i32(at_most(first + plan.span, plan.k))
    c, bias = c + part * plan.part_step, bias + batch[0] * plan.bias_step
    return Block(i * tile.rows, j * tile.columns, first, stop, a, b, c, bias, tuple(batch))
