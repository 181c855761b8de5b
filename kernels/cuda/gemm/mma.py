"""The GEMM kernel for the tensor cores, in TF32, bfloat16 or float16. Sums are float32.

Shared memory is a ring of three or more stages, each with a k-tile of A and one of B. While the warps multiply one,
asynchronous copies fill the others, so one barrier for each k-tile is enough. A warp loads the fragments of its next
step before it multiplies those of this one, also across that barrier. In the end the sums pass through shared memory,
so that neighbouring threads write neighbouring quads.

The planner sees to it that each operand has whole chunks, a whole number of chunks apart. Only the address of a user's
array is not known to it: where that is not aligned to a chunk, a slower loop copies element by element.
"""

from typing import Any, NamedTuple

from hotloop.kernels.core.devices import DType
from hotloop.kernels.cuda.jit.intrinsics import (
    I64,
    Quad,
    Value,
    as_bytes,
    at_most,
    barrier,
    cast,
    choose,
    held,
    i32,
    is_aligned,
    load_aligned,
    loop,
    shared,
    unrolled,
    when,
    where,
)
from hotloop.kernels.cuda.jit.tensor_cores import CHUNK_BYTES, commit_copies, copy_async, wait_for_copies, warp_product
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Kernel, Ptr, variants
from hotloop.kernels.cuda.tuning import TileShape

from .addressing import Block, Operand, Place, Plan, Reading, block_of
from .k_tile import KTile
from .result import RowWriter

Sums = tuple[tuple[Quad, ...], ...]  # a lane's part of each 16 x 8 of the warp's tile
Fragments = tuple[tuple[Quad, ...], ...]  # of A, and of B

_MOST_PADDING = 8  # of a row of sums in shared memory


def shared_bytes(dtype: DType, tile: TileShape) -> int:
    stages = tile.stages * (tile.rows + tile.columns) * tile.depth * dtype.itemsize
    return max(stages, tile.rows * (tile.columns + _MOST_PADDING) * 4)


class _Copier(NamedTuple):
    """Brings a block's k-tiles of one operand into shared memory. Beyond the block's part of k they have zeros.

    What a tile holds beyond m or n reaches only sums that are never written.
    """

    plan: Plan
    operand: Operand
    reading: Reading
    layout: KTile
    source: Value
    first: Value  # along the outer side
    length: Value
    stop: Value  # along k
    thread: Value
    threads: int

    def _indices(self) -> tuple[list[Value], list[Value]]:
        """Where a thread's chunks start in a k-tile: along the outer side, and along k."""
        (line, more_lines), (chunk, more_chunks) = self.layout.shares(self.thread, self.threads)
        lines, starts = (
            [line + more for more in more_lines],
            [(chunk + more) * self.layout.chunk for more in more_chunks],
        )
        return (lines, starts) if self.reading.along_k else (starts, lines)

    def outer_places(self) -> list[Place]:
        """What stays the same from one k-tile to the next. Their offsets count bytes."""
        indices = [self.first + index for index in self._indices()[0]]
        within = [where(index < i32(self.length), index, 0) for index in indices]
        places = [self.reading.outer_place(self.operand, index, self.length) for index in within]
        return [Place(held(cast(p.offset, I64) * self.layout.itemsize), p.room, held(p.position)) for p in places]

    def start_copies(self, k_tile: Value, outer_places: list[Place], k: Value) -> None:
        (line, more_lines), (chunk, more_chunks) = self.layout.shares(self.thread, self.threads)
        for i, term in enumerate(self._indices()[1]):
            inner = self.reading.inner_place(self.operand, k + term, self.stop)
            source = as_bytes(self.source + inner.offset)
            for j, exists in enumerate(self.reading.are_in_image(self.plan, inner, outer_places, k + term < self.stop)):
                more = (more_lines[j], more_chunks[i]) if self.reading.along_k else (more_lines[i], more_chunks[j])
                copy_async(self.layout.at(k_tile, line, chunk, *more), source + outer_places[j].offset, exists)

    def copy_elements(self, k_tile: Value, k: Value) -> None:
        def element(line: Value, position: Value) -> Value:
            index, term = (line, position) if self.reading.along_k else (position, line)
            outer = self.reading.outer_place(self.operand, self.first + index, self.length)
            inner = self.reading.inner_place(self.operand, k + term, self.stop)
            (exists,) = self.reading.are_in_image(self.plan, outer, [inner], (outer.room > 0) & (inner.room > 0))
            return when(exists, lambda: self.source[outer.offset + inner.offset], self.source.zero)

        self.layout.fill(k_tile, self.source, self.thread, self.threads, element)


class _Product:
    """One block's work. All of its threads take each step together."""

    def __init__(
        self, tile: TileShape, readings: tuple[Reading, Reading], itemsize: int, plan: Plan, block: Block, thread: Value
    ) -> None:
        self.tile, self.plan, self.block, self.thread, self.lane = tile, plan, block, thread, thread % 32
        sides = (plan.a, tile.rows, block.a, block.row, plan.m), (plan.b, tile.columns, block.b, block.column, plan.n)
        self.copiers = [
            _Copier(
                plan, operand, reading, KTile(width, tile.depth, itemsize, reading.along_k), source, first, length,
                block.stop, thread, tile.threads,
            )
            for reading, (operand, width, source, first, length) in zip(readings, sides, strict=True)
        ]  # fmt: skip
        self.left, self.right = (copier.layout for copier in self.copiers)
        self.stage_bytes = self.left.nbytes + self.right.nbytes
        self.stages = [as_bytes(shared(block.a)) + number * self.stage_bytes for number in range(tile.stages)]
        across = tile.columns // tile.warp_columns
        self.warp_row = thread // 32 // across * tile.warp_rows
        self.warp_column = thread // 32 % across * tile.warp_columns

    def _k_tiles(self, stage: Value) -> tuple[Value, Value]:
        """The k-tiles of A and B in the stage that starts here."""
        return stage, stage + self.left.nbytes

    def _fragments(self, stage: Value, step: Any) -> Fragments:
        a, b = self._k_tiles(stage)
        return (
            self.left.fragments(a, self.warp_row, self.tile.warp_rows, step, self.lane, True),
            self.right.fragments(b, self.warp_column, self.tile.warp_columns, step, self.lane, False),
        )

    def _multiply(self, sums: Sums, fragments: Fragments) -> Sums:
        of_a, of_b = self.left.rounded(fragments[0]), self.right.rounded(fragments[1])
        return warp_product(self.block.a.type.pointee, of_a, of_b, sums)

    def _zeros(self) -> Sums:
        return (((self.block.a.zero,) * 4,) * (self.tile.warp_columns // 8),) * (self.tile.warp_rows // 16)

    def pipelined(self) -> Sums:
        stages, depth, steps, block = self.tile.stages, self.tile.depth, self.left.steps, self.block
        places = [copier.outer_places() for copier in self.copiers]

        def start_copies(operand: int, stage: Value, k: Value) -> None:
            self.copiers[operand].start_copies(self._k_tiles(stage)[operand], places[operand], k)

        def take_k_tile(k: Value, state: Any) -> Any:
            """Multiply one stage, and refill the one before it, which all warps had read by the last barrier."""
            sums, fragments, number, stage, free = state
            is_last = number == stages - 1
            following = stage + where(is_last, i32(1 - stages) * self.stage_bytes, self.stage_bytes)
            for step in range(steps):
                if step == steps - 1:
                    commit_copies()
                    wait_for_copies(stages - 2)
                    barrier()
                ahead = self._fragments(following, 0) if step == steps - 1 else self._fragments(stage, step + 1)
                for operand in 0, 1:
                    if step == min(operand, steps - 2):
                        start_copies(operand, free, k + (stages - 1) * depth)
                sums, fragments = self._multiply(sums, fragments), ahead
            return sums, fragments, where(is_last, 0, number + 1), following, stage

        for number in range(stages - 1):
            for operand in 0, 1:
                start_copies(operand, self.stages[number], block.first + number * depth)
            commit_copies()
        wait_for_copies(stages - 2)
        barrier()
        state = self._zeros(), self._fragments(self.stages[0], 0), i32(0), self.stages[0], self.stages[-1]
        sums, *_ = loop(block.first, block.stop, depth, take_k_tile, state)
        wait_for_copies(0)  # the last ones write zeros to where the sums go next
        return sums

    def unaligned(self) -> Sums:
        terms = self.tile.depth // self.left.steps

        def take_k_tile(k: Value, sums: Sums) -> Sums:
            barrier()
            for copier, k_tile in zip(self.copiers, self._k_tiles(self.stages[0]), strict=True):
                copier.copy_elements(k_tile, k)
            barrier()
            return loop(i32(0), at_most(self.block.stop - k, held(i32(self.tile.depth))), terms, take_step, sums)

        def take_step(term: Value, sums: Sums) -> Sums:
            return self._multiply(sums, self._fragments(self.stages[0], term // terms))

        return loop(self.block.first, self.block.stop, self.tile.depth, take_k_tile, self._zeros())

    def finish(self, sums: Sums, source: str, operands: Any) -> None:
        """Write the result. In shared memory, its rows are in the fragments' order, and its columns in their own."""
        tile, memory, (g, t) = self.tile, shared(self.block.a), (self.lane // 4, self.lane % 4)
        pitch = tile.columns + (_MOST_PADDING // 2 if self.right.is_read_in_quads else _MOST_PADDING)  # for the banks
        corner = memory + ((self.warp_row + g) * pitch + self.warp_column + self.right.outer_index(0, 2 * t))
        barrier()
        for i, row in enumerate(sums):
            for j, quad in enumerate(row):
                for number, value in enumerate(quad):
                    corner[(16 * i + number // 2 * 8) * pitch + self.right.outer_index(j, number % 2)] = value
        barrier()
        columns = [self.thread % 8 * 4 + first for first in range(0, tile.columns, 32)]
        writer = RowWriter(self.plan, self.block, columns, source, operands)

        def write(row: Value, _: None) -> None:
            quads = [load_aligned(memory + (row * pitch + column)) for column in columns]
            writer.write(self.left.outer_index(row // 8, row % 8), quads)

        loop(self.thread // 8, tile.rows, tile.threads // 8, write)


@variants
def kernel(
    dtype: DType, itemsize: int, tile: TileShape, of_a: Reading, of_b: Reading, source: str, operand_count: int
) -> Kernel:
    """The kernel for factors of this size, whose epilogue has this `source` and so many operands."""

    @unrolled
    def body(
        plan: Plan, number: Value, thread: Value, a: Value, b: Value, c: Value, bias: Value, operands: Any
    ) -> None:
        product = _Product(tile, (of_a, of_b), itemsize, plan, block_of(plan, tile, number, a, b, c, bias), thread)
        aligned = is_aligned(a, CHUNK_BYTES) & is_aligned(b, CHUNK_BYTES)
        product.finish(choose(aligned, product.pipelined, product.unaligned), source, operands)

    @cuda.jit
    def tiles(plan: Plan, a: Ptr, b: Ptr, c: Ptr, bias: Ptr, operands: tuple[Ptr, ...]) -> None:
        body(plan, cuda.blockIdx.x, cuda.threadIdx.x, a, b, c, bias, operands)

    return Kernel(tiles, tile.threads, tile.resident)
