"""Attention's products on the tensor cores, for bfloat16 and float16 heads of up to a tile's `depth` of features.

As in the GEMM, asynchronous copies fill a ring of stages with swizzled tiles, from which `ldmatrix` takes fragments.
The owned rows lie before that ring, and are copied once. Each warp has whole rows of the scores. Their sums are laid
out just as the next product takes its left factor, so the weights are rounded to 16 bits and stay in registers. That
is the method of FlashAttention-2 (arXiv:2307.08691).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.cuda.gemm.k_tile import KTile
from hotloop.kernels.cuda.jit.intrinsics import (
    Quad,
    Tree,
    Value,
    as_bytes,
    at_most,
    barrier,
    choose,
    exchanged,
    held,
    i32,
    is_aligned,
    loop,
    quick_exp2,
    rounded_pair,
    shared,
    store_quad,
    when,
    where,
)
from hotloop.kernels.cuda.jit.tensor_cores import CHUNK_BYTES, commit_copies, copy_async, wait_for_copies, warp_product
from hotloop.kernels.cuda.tuning import TileShape

from .products import Matrix, Products, Stop, Tile

_ITEMSIZE = 2


def shared_bytes(tile: TileShape, owned: int) -> int:
    """For so many owned matrices, and two walked ones."""
    return (owned * tile.rows + tile.stages * 2 * tile.columns) * tile.depth * _ITEMSIZE


def _blocks(tile: Tile) -> Sequence[Sequence[Quad]]:
    """A thread's part of each 16 x 8 of a tile, in the order of `mma`."""
    return [
        [(*upper[j : j + 2], *lower[j : j + 2]) for j in range(0, len(upper), 2)]
        for upper, lower in zip(tile[::2], tile[1::2], strict=True)
    ]


def _from_blocks(blocks: Sequence[Sequence[Quad]]) -> Tile:
    return tuple(tuple(value for quad in row for value in quad[i : i + 2]) for row in blocks for i in (0, 2))


class MmaProducts(Products):
    """Each matrix's rows have whole chunks, a whole number of chunks apart. Its address need not be aligned."""

    lanes = 4

    def __init__(self, tile: TileShape, thread: Value, like: Value) -> None:
        super().__init__(tile, thread, like)
        self._lane, self._warp_row = thread % 32, thread // 32 * tile.warp_rows
        self.rows = [self._warp_row + self._lane // 4 + first for first in range(0, tile.warp_rows, 8)]
        self.first_column = self._lane % 4 * 2
        self._owned = KTile(tile.rows, tile.depth, _ITEMSIZE, along_k=True)
        self._walked = KTile(tile.columns, tile.depth, _ITEMSIZE, along_k=True)
        self._walked_as_terms = KTile(tile.depth, tile.columns, _ITEMSIZE, along_k=False)  # the same bytes
        self._memory = as_bytes(shared(like))

    def column_offsets(self, width: int) -> Sequence[int]:
        return [first + i for first in range(0, width, 8) for i in (0, 1)]

    def _copy_chunks(self, layout: KTile, dest: Value, source: Matrix) -> None:
        (line, more_lines), (chunk, more_chunks) = layout.shares(self.thread, self.tile.threads)
        start = source.start + (line * source.step + chunk * layout.chunk)
        lines_left = i32(at_most(source.rows, layout.lines)) - line
        for lines in more_lines:
            for chunks in more_chunks:
                exists = (lines < lines_left) & ((chunk + chunks) * layout.chunk < i32(source.columns))
                place = start + lines * source.step + chunks * layout.chunk
                copy_async(layout.at(dest, line, chunk, lines, chunks), place, exists)

    def _copy_elements(self, layout: KTile, dest: Value, source: Matrix) -> None:
        def element(line: Value, position: Value) -> Value:
            exists = (line < source.rows) & (position < source.columns)
            return when(exists, lambda: source.start[line * source.step + position], self.like.zero)

        layout.fill(dest, self.like, self.thread, held(i32(self.tile.threads)), element)

    def _copy_in(self, layout: KTile, offset: Any, sources: Sequence[Matrix], are_aligned: Value) -> None:
        def copy(method: Callable[[KTile, Value, Matrix], None]) -> None:
            for number, source in enumerate(sources):
                method(layout, self._memory + offset + number * layout.nbytes, source)

        choose(are_aligned, lambda: copy(self._copy_chunks), lambda: copy(self._copy_elements))

    def walk(
        self, owned: Sequence[Matrix], walked: Sequence[Matrix], start: Value, end: Value,
        body: Callable[[Stop, Tree], Tree], state: Tree,
    ) -> Tree:  # fmt: skip
        tile, are_aligned = self.tile, is_aligned(owned[0].start, CHUNK_BYTES)
        for matrix in *owned[1:], *walked:
            are_aligned &= is_aligned(matrix.start, CHUNK_BYTES)
        size = len(walked) * self._walked.nbytes
        stages = [len(owned) * self._owned.nbytes + number * size for number in range(tile.stages)]

        def fill(stage: Any, row: Value) -> None:
            sources = [matrix._replace(rows=at_most(matrix.rows, end)).from_row(row) for matrix in walked]
            self._copy_in(self._walked, stage, sources, are_aligned)
            commit_copies()

        def visit(row: Value, carried: Any) -> Any:
            """Use one stage, and refill the one before it, which all warps have read by the barrier."""
            state, stage, free = carried
            wait_for_copies(tile.stages - 2)
            barrier()
            fill(free, row + (tile.stages - 1) * tile.columns)
            return (
                body(Stop(owned, walked, row, stage), state),
                where(stage == stages[-1], stages[0], stage + size),
                stage,
            )

        barrier()
        self._copy_in(self._owned, 0, owned, are_aligned)
        for number, stage in enumerate(stages[:-1]):
            fill(stage, start + number * tile.columns)
        state, *_ = loop(start, end, tile.columns, visit, (state, i32(stages[0]), i32(stages[-1])))
        wait_for_copies(0)  # so that shared memory is free for other uses
        return state

    def dot_products(self, stop: Stop, which: int) -> Tile:
        owned, walked = (
            self._memory + which * self._owned.nbytes,
            self._memory + stop.stage + which * self._walked.nbytes,
        )
        sums = _blocks(self.zeros(self.tile.columns))
        for step in range(self._owned.steps):
            left = self._owned.fragments(owned, self._warp_row, self.tile.warp_rows, step, self._lane, True)
            right = self._walked.fragments(walked, 0, self.tile.columns, step, self._lane, False)
            sums = warp_product(self.like.type.pointee, left, right, sums)
        return _from_blocks(sums)

    def add_weighted(self, sums: Tile, weights: Tile, stop: Stop, which: int, feature: Value) -> Tile:
        """`feature` is 0, since a tile has all of them."""
        walked, totals = self._memory + stop.stage + which * self._walked.nbytes, _blocks(sums)
        half = self.like.type.pointee
        words = [[rounded_pair(q[i], q[i + 1], half) for q in row for i in (0, 2)] for row in _blocks(weights)]
        for step in range(self._walked_as_terms.steps):
            left = [tuple(row[4 * step : 4 * step + 4]) for row in words]
            right = self._walked_as_terms.fragments(walked, 0, self.tile.depth, step, self._lane, False)
            totals = warp_product(half, left, right, totals)
        return _from_blocks(totals)

    def exp(self, x: Value) -> Value:
        return quick_exp2(x * math.log2(math.e))

    def store(self, dest: Matrix, tile: Tile) -> None:
        """Neighbouring lanes first swap pairs, so that each has four columns in a row."""
        is_odd = self._lane % 2 != 0
        first = self._lane % 2 * 8 + self._lane % 4 // 2 * 4
        for row, values in zip(self.rows, tile, strict=True):
            start = dest.start + (row * dest.step + first)
            room = where(row < dest.rows, i32(at_most(dest.columns, len(values) * self.lanes)) - first, 0)
            for j in range(0, len(values), 4):
                pairs = [*zip(values[j : j + 2], values[j + 2 : j + 4], strict=True)]
                got = [exchanged(where(is_odd, near, far), 1) for near, far in pairs]
                before = (where(is_odd, other, near) for (near, _), other in zip(pairs, got, strict=True))
                after = (where(is_odd, far, other) for (_, far), other in zip(pairs, got, strict=True))
                store_quad(start + j * self.lanes, 1, room - j * self.lanes, (*before, *after))
