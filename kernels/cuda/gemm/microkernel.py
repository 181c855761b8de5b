"""The one GEMM kernel, under `matmul`, convolution and the cells: `C[m, n] = sum over k of A[m, k] * B[k, n]`.

A block keeps a tile of C in registers and walks along k. While it multiplies one k-tile of A and B from shared memory,
the next is on its way from global memory, in quads along whichever side is contiguous; one barrier for each k-tile
separates the two buffers. A warp has 32 columns and 32 or 64 rows, and a thread 8 columns of 4 or 8 rows. With TF32,
rows and columns are dealt to the tensor cores' fragments so that a thread ends up with those same elements.

A may be *gathered* from an image: one of its sides is then pixels and the other (tap, channel), and what falls outside
the image is zero. So a convolution needs no unfolded copy. The bias and the epilogue are applied in registers.
"""

import functools
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import DType
from hotloop.kernels.cuda.epilogue import inlined
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.indexing import Divisor
from hotloop.kernels.cuda.jit.intrinsics import (
    Quad,
    Value,
    at_most,
    below,
    fma,
    i32,
    load_aligned,
    load_quad,
    mma,
    shared,
    store_aligned,
    store_quad,
    to_tf32,
    unrolled,
    when,
    where,
)
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Kernel, Ptr, variants
from hotloop.kernels.cuda.tuning import TILE_SHAPES, TileShape


class Tile(TileShape):
    """A tile's threads, and the layout of its operands in shared memory."""

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (32 * self.row_quads)

    def k_tile_size(self, width: int) -> int:
        return self.place(self.depth, 0, width)

    @staticmethod
    def place(k: Any, i: Any, width: int) -> Any:
        """An offset in a k-tile. The padding spreads four rows of it, and every fourth row, over all banks."""
        return k * (width + 8) + k // 4 * 8 + i

    @property
    def shared(self) -> int:
        """The elements of both buffers."""
        return 2 * (self.k_tile_size(self.rows) + self.k_tile_size(self.columns))


TILES = {size: tuple(map(Tile._make, shapes)) for size, shapes in TILE_SHAPES.items()}


class Side(NamedTuple):
    """The rows or the columns of a matrix. An index has four digits, from the fastest on; a plain side uses one step.

    Pixels are (w, h, d, image), and taps (channel, w, h, d), with the channels rounded up to whole quads.
    """

    lengths: tuple[Divisor, ...]
    steps: tuple[Any, ...]
    first_length: Any  # of the first digit, before it was rounded up
    moves: tuple[Any, ...]  # what a digit adds to its coordinate in the image
    origins: tuple[Any, ...]  # and what is added anyway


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
    image: tuple[Any, ...]  # its lengths
    a: Operand
    b: Operand
    c: Operand
    bias_step: Any  # along the inner axis of the batch
    add: Any
    operand_steps: tuple[Any, ...]  # for each of the epilogue's operands: along n, the rows' four digits and the batch


class _Place(NamedTuple):
    offset: Value
    room: Value  # the elements that exist from here on
    coordinates: tuple[Value, ...]


def _locate(side: Side, kind: str, index: Value, stop: Value) -> _Place:
    if kind == "plain":
        return _Place(index * side.steps[0], i32(stop) - index, ())
    digits = indexing.digits(index, side.lengths)
    moving = zip(digits[:3] if kind == "pixels" else digits[1:], side.moves, side.origins, strict=True)
    coordinates = tuple(digit * i32(move) + i32(origin) for digit, move, origin in moving)
    return _Place(
        indexing.dot(digits, side.steps), where(index < i32(stop), i32(side.first_length) - digits[0], 0), coordinates
    )


class _Loader(NamedTuple):
    """How a block brings in the k-tiles of one operand. Quads lie `along_k`, or along the outer side."""

    tile: Tile
    width: int
    along_k: bool
    gathered: bool

    def spots(self, thread: Value) -> list[tuple[Value, Value]]:
        """The (outer, k) in a k-tile of each of a thread's quads. All have the same place along the quads."""
        quads = (self.tile.depth if self.along_k else self.width) // 4
        across, count = thread % quads * 4, self.width * self.tile.depth // 4
        lines = [thread // quads + first // quads for first in range(0, count, self.tile.threads)]
        return [(line, across) if self.along_k else (across, line) for line in lines]

    def kinds(self) -> tuple[str, str]:
        return ("plain", "plain") if not self.gathered else ("pixels", "taps") if self.along_k else ("taps", "pixels")

    def outer_places(self, operand: Operand, first: Value, stop: Value, thread: Value) -> tuple[_Place, ...]:
        spots = self.spots(thread)[: None if self.along_k else 1]
        return tuple(_locate(operand.outer, self.kinds()[0], first + i, stop) for i, _ in spots)

    def fetch(
        self, plan: Plan, operand: Operand, start: Value, outer: Any, k: Value, stop: Value, thread: Value
    ) -> Any:
        spots = self.spots(thread)[: 1 if self.along_k else None]
        inner = [_locate(operand.inner, self.kinds()[1], i32(k) + term, stop) for _, term in spots]
        (quad,), lines = (inner, outer) if self.along_k else (outer, inner)
        step, found = 1 if self.gathered else (operand.inner if self.along_k else operand.outer).steps[0], []
        for line in lines:
            exists = line.room > 0
            for a, b, length in zip(quad.coordinates, line.coordinates, plan.image, strict=False):
                exists &= below(a + b, i32(length))
            found.append(load_quad(start + (quad.offset + line.offset), step, where(exists, quad.room, 0)))
        return tuple(found)

    def put(self, k_tile: Value, quads: tuple[Quad, ...], thread: Value, tensor_cores: bool) -> None:
        for (i, k), quad in zip(self.spots(thread), quads, strict=True):
            values = tuple(map(to_tf32, quad)) if tensor_cores else quad
            place = k_tile + self.tile.place(k, i, self.width)
            if self.along_k:
                for lane, value in enumerate(values):
                    place[self.tile.place(lane, 0, self.width)] = value
            else:
                store_aligned(place, values)


Sums = tuple[tuple[Value, ...], ...]  # a thread's rows of 8


def _corner(tile: Tile, thread: Value) -> tuple[Value, Value, Value, Value]:
    """The warp's first row and column in the tile, and `divmod(lane, 4)`."""
    warp, across = thread // 32, tile.columns // 32
    return warp // across * (32 * tile.row_quads), warp % across * 32, thread % 32 // 4, thread % 4


def _by_fma(tile: Tile, sums: Sums, a: Value, b: Value, thread: Value) -> Sums:
    row, column, g, t = _corner(tile, thread)
    a, b = a + (row + 4 * g), b + (column + 8 * t)
    for k in range(tile.depth):
        left = [x for i in range(tile.row_quads) for x in load_aligned(a + tile.place(k, 32 * i, tile.rows))]
        right = [x for i in (0, 4) for x in load_aligned(b + tile.place(k, i, tile.columns))]
        sums = tuple(tuple(map(functools.partial(fma, x), right, line)) for x, line in zip(left, sums, strict=True))
    return sums


def _by_mma(tile: Tile, sums: Sums, a: Value, b: Value, thread: Value) -> Sums:
    """A fragment's rows g and g + 8 are two of the thread's four, and the j-th fragment's column n is 4 n + j."""
    (row, column, g, t), rows = _corner(tile, thread), [list(line) for line in sums]
    a, b = a + (t * (tile.rows + 8) + row + 4 * g), b + (t * (tile.columns + 8) + column + 4 * g)
    for k in range(0, tile.depth, 8):
        right = [load_aligned(b + tile.place(k + half, 0, tile.columns)) for half in (0, 4)]
        for quad in range(tile.row_quads):
            early, late = (load_aligned(a + tile.place(k + half, 32 * quad, tile.rows)) for half in (0, 4))
            for i in 0, 2:
                upper, lower = rows[4 * quad + i : 4 * quad + i + 2]
                for j in range(4):
                    factors = (*early[i : i + 2], *late[i : i + 2]), (right[0][j], right[1][j])
                    upper[j], upper[4 + j], lower[j], lower[4 + j] = mma(*factors, (*upper[j::4], *lower[j::4]))
    return tuple(map(tuple, rows))


class _Block(NamedTuple):
    row: Value
    column: Value
    first: Value  # of its part of k
    stop: Value
    a: Value  # where its matrices start
    b: Value
    c: Value
    bias: Value
    batch: tuple[Value, ...]  # its indices
    a_places: tuple[_Place, ...]
    b_places: tuple[_Place, ...]


@variants
def kernel(
    dtype: DType, tile: Tile, a_along_k: bool, b_along_k: bool, gathered: bool, tensor_cores: bool, source: str,
    operand_count: int,
) -> Kernel:  # fmt: skip
    """The kernel whose epilogue has this `source`, and so many operands."""
    left, right = _Loader(tile, tile.rows, a_along_k, gathered), _Loader(tile, tile.columns, b_along_k, False)
    depth, epilogue = tile.depth, inlined(source)

    def k_tiles(block: _Block, buffer: Value) -> tuple[Value, Value]:
        start = shared(block.c) + i32(buffer) * (tile.shared // 2)
        return start, start + tile.k_tile_size(tile.rows)

    @unrolled
    def begin(plan: Plan, number: Value, thread: Value, a: Value, b: Value, c: Value, bias: Value) -> Any:
        j, i, part, *batch = indexing.digits(number, plan.grid)
        row, column, first = i * tile.rows, j * tile.columns, part * i32(plan.span)
        a, b, c = (
            pointer + (operand.start + indexing.dot(batch, operand.batch_steps))
            for pointer, operand in ((a, plan.a), (b, plan.b), (c, plan.c))
        )
        outer = left.outer_places(plan.a, row, plan.m, thread), right.outer_places(plan.b, column, plan.n, thread)
        stop = i32(at_most(first + plan.span, plan.k))
        c, bias = c + part * plan.part_step, bias + batch[0] * plan.bias_step
        zeros = ((c.zero,) * 8,) * (4 * tile.row_quads)
        return _Block(row, column, first, stop, a, b, c, bias, tuple(batch), *outer), zeros

    @unrolled
    def fetch(plan: Plan, block: _Block, k: Value, thread: Value) -> Any:
        """The thread's quads of the k-tiles of A and B that start at k. Beyond the block's part of k they are zeros."""
        return (
            left.fetch(plan, plan.a, block.a, block.a_places, k, block.stop, thread),
            right.fetch(plan, plan.b, block.b, block.b_places, k, block.stop, thread),
        )

    @unrolled
    def put(block: _Block, quads: Any, buffer: Value, thread: Value) -> None:
        for loader, k_tile, fetched in zip((left, right), k_tiles(block, buffer), quads, strict=True):
            loader.put(k_tile, fetched, thread, tensor_cores)

    @unrolled
    def multiply(block: _Block, sums: Sums, buffer: Value, thread: Value) -> Sums:
        return (_by_mma if tensor_cores else _by_fma)(tile, sums, *k_tiles(block, buffer), thread)

    @unrolled
    def finish(plan: Plan, block: _Block, sums: Sums, thread: Value, operands: Any) -> None:
        row, column, g, t = _corner(tile, thread)
        column, step = block.column + column + 8 * t, plan.c.inner.steps[0]
        room = i32(plan.n) - column
        shifts = [load_quad(block.bias + (column + j), 1, where(block.bias.present, room - j, 0)) for j in (0, 4)]

        def plus(place: Value, count: Value, quad: Quad) -> Quad:
            return tuple(map(Value.__add__, quad, load_quad(place, step, count)))

        for i, values in enumerate(sums):
            index = block.row + row + 4 * g + i // 4 * 32 + i % 4
            line = _locate(plan.c.outer, "pixels", index, plan.m)
            indices = *(indexing.digits(index, plan.c.outer.lengths) if operand_count else ()), *block.batch
            starts = [
                (p + indexing.dot(indices, s[1:]), s[0]) for p, s in zip(operands, plan.operand_steps, strict=True)
            ]
            for j, shift in zip((0, 4), shifts, strict=True):
                place, count = block.c + (line.offset + (column + j) * step), where(line.room > 0, room - j, 0)
                places = [(start + (column + j) * along, along) for start, along in starts]
                quad = epilogue(tuple(map(Value.__add__, values[j : j + 4], shift)), places, count)
                store_quad(place, step, count, when(plan.add != 0, functools.partial(plus, place, count, quad), quad))

    @cuda.jit
    def tiles(plan: Plan, a: Ptr, b: Ptr, c: Ptr, bias: Ptr, operands: tuple[Ptr, ...]) -> None:
        thread, buffer = cuda.threadIdx.x, 0
        block, sums = begin(plan, cuda.blockIdx.x, thread, a, b, c, bias)
        put(block, fetch(plan, block, block.first, thread), buffer, thread)
        for k in range(block.first, block.stop, depth):
            cuda.syncthreads()
            following = fetch(plan, block, k + depth, thread)
            sums = multiply(block, sums, buffer, thread)
            buffer ^= 1
            put(block, following, buffer, thread)
        finish(plan, block, sums, thread, operands)

    return Kernel(tiles, tile.threads, tile.resident)
