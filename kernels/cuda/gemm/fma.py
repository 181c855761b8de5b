"""The GEMM kernel for float32 and float64, by fused multiply-adds. It reads its operands at any strides.

A block keeps a tile of C in registers and walks along k. While it multiplies one k-tile of A and B from shared memory,
the next is on its way from global memory, in quads along whichever side is contiguous; one barrier for each k-tile
separates the two buffers. A warp has 32 columns and 32 or 64 rows, and a thread 8 columns of 4 or 8 rows.
"""

import functools
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import DType
from hotloop.kernels.cuda.jit.intrinsics import (
    Quad,
    Value,
    fma,
    i32,
    load_aligned,
    load_quad,
    shared,
    store_aligned,
    unrolled,
    where,
)
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Kernel, Ptr, variants
from hotloop.kernels.cuda.tuning import TileShape

from .addressing import Block, Operand, Place, Plan, Reading, block_of
from .result import RowWriter

Sums = tuple[tuple[Value, ...], ...]  # a thread's rows of 8


def _offset(k: Any, i: Any, width: int) -> Any:
    """An offset in a k-tile. The padding spreads four rows of it, and every fourth row, over all banks."""
    return k * (width + 8) + k // 4 * 8 + i


def _buffer_size(tile: TileShape) -> int:
    return _offset(tile.depth, 0, tile.rows) + _offset(tile.depth, 0, tile.columns)


def shared_bytes(dtype: DType, tile: TileShape) -> int:
    return 2 * _buffer_size(tile) * dtype.itemsize


class _Loader(NamedTuple):
    """How a block brings in the k-tiles of one operand."""

    tile: TileShape
    width: int
    reading: Reading

    def spots(self, thread: Value) -> list[tuple[Value, Value]]:
        """The (outer, k) in a k-tile of each of a thread's quads. All have the same place along the quads."""
        quads = (self.tile.depth if self.reading.along_k else self.width) // 4
        across, count = thread % quads * 4, self.width * self.tile.depth // 4
        lines = [thread // quads + first // quads for first in range(0, count, self.tile.threads)]
        return [(line, across) if self.reading.along_k else (across, line) for line in lines]

    def outer_places(self, operand: Operand, first: Value, stop: Value, thread: Value) -> tuple[Place, ...]:
        spots = self.spots(thread)[: None if self.reading.along_k else 1]
        return tuple(self.reading.outer_place(operand, first + i, stop) for i, _ in spots)

    def fetch(
        self, plan: Plan, operand: Operand, start: Value, outer: Any, k: Value, stop: Value, thread: Value
    ) -> tuple[Quad, ...]:
        along_k, gathered = self.reading
        spots = self.spots(thread)[: 1 if along_k else None]
        inner = [self.reading.inner_place(operand, i32(k) + term, stop) for _, term in spots]
        (quad,), lines = (inner, outer) if along_k else (outer, inner)
        step = 1 if gathered else (operand.inner if along_k else operand.outer).steps[0]
        inside = self.reading.are_in_image(plan, quad, lines, quad.room > 0)
        counts = [where(is_in & (line.room > 0), quad.room, 0) for is_in, line in zip(inside, lines, strict=True)]
        return tuple(
            load_quad(start + (quad.offset + line.offset), step, count)
            for line, count in zip(lines, counts, strict=True)
        )

    def put(self, k_tile: Value, quads: tuple[Quad, ...], thread: Value) -> None:
        for (i, k), quad in zip(self.spots(thread), quads, strict=True):
            place = k_tile + _offset(k, i, self.width)
            if self.reading.along_k:
                for lane, value in enumerate(quad):
                    place[_offset(lane, 0, self.width)] = value
            else:
                store_aligned(place, quad)


def _corner(tile: TileShape, thread: Value) -> tuple[Value, Value]:
    """A thread's first row and column in the tile. Its rows come in fours, which are 32 apart."""
    warp, across = thread // 32, tile.columns // 32
    return warp // across * tile.warp_rows + thread % 32 // 4 * 4, warp % across * 32 + thread % 4 * 8


@variants
def kernel(dtype: DType, tile: TileShape, of_a: Reading, of_b: Reading, source: str, operand_count: int) -> Kernel:
    """The kernel whose epilogue has this `source`, and so many operands."""
    assert (tile.warp_columns, tile.stages) == (32, 2)
    left, right, depth = _Loader(tile, tile.rows, of_a), _Loader(tile, tile.columns, of_b), tile.depth

    def k_tiles(block: Block, buffer: Value) -> tuple[Value, Value]:
        start = shared(block.c) + i32(buffer) * _buffer_size(tile)
        return start, start + _offset(depth, 0, tile.rows)

    @unrolled
    def begin(plan: Plan, number: Value, thread: Value, *pointers: Value) -> Any:
        block = block_of(plan, tile, number, *pointers)
        of_rows = left.outer_places(plan.a, block.row, plan.m, thread)
        of_columns = right.outer_places(plan.b, block.column, plan.n, thread)
        return block, (of_rows, of_columns), ((block.c.zero,) * 8,) * (tile.warp_rows // 8)

    @unrolled
    def fetch(plan: Plan, block: Block, places: Any, k: Value, thread: Value) -> Any:
        """The thread's quads of the k-tiles of A and B that start at k. Beyond the block's part of k they are zeros."""
        return (
            left.fetch(plan, plan.a, block.a, places[0], k, block.stop, thread),
            right.fetch(plan, plan.b, block.b, places[1], k, block.stop, thread),
        )

    @unrolled
    def put(block: Block, quads: Any, buffer: Value, thread: Value) -> None:
        for loader, k_tile, fetched in zip((left, right), k_tiles(block, buffer), quads, strict=True):
            loader.put(k_tile, fetched, thread)

    @unrolled
    def multiply(block: Block, sums: Sums, buffer: Value, thread: Value) -> Sums:
        a, b = map(Value.__add__, k_tiles(block, buffer), _corner(tile, thread))
        for k in range(depth):
            column = [x for i in range(0, tile.warp_rows, 32) for x in load_aligned(a + _offset(k, i, tile.rows))]
            row = [x for i in (0, 4) for x in load_aligned(b + _offset(k, i, tile.columns))]
            sums = tuple(tuple(map(functools.partial(fma, x), row, line)) for x, line in zip(column, sums, strict=True))
        return sums

    @unrolled
    def finish(plan: Plan, block: Block, sums: Sums, thread: Value, operands: Any) -> None:
        row, column = _corner(tile, thread)
        writer = RowWriter(plan, block, (column, column + 4), source, operands)
        for i, values in enumerate(sums):
            writer.write(row + (i // 4 * 32 + i % 4), (values[:4], values[4:]))

    @cuda.jit
    def tiles(plan: Plan, a: Ptr, b: Ptr, c: Ptr, bias: Ptr, operands: tuple[Ptr, ...]) -> None:
        thread, buffer = cuda.threadIdx.x, 0
        block, places, sums = begin(plan, cuda.blockIdx.x, thread, a, b, c, bias)
        put(block, fetch(plan, block, places, block.first, thread), buffer, thread)
        for k in range(block.first, block.stop, depth):
            cuda.syncthreads()
            following = fetch(plan, block, places, k + depth, thread)
            sums = multiply(block, sums, buffer, thread)
            buffer ^= 1
            put(block, following, buffer, thread)
        finish(plan, block, sums, thread, operands)

    return Kernel(tiles, tile.threads, tile.resident)
