"""Attention's products by fused multiply-adds, for any dtype and any number of features.

A block's threads form a square, and each holds every 16th row and column of a tile. The factors pass through two
buffers in shared memory, a tile's `depth` of features at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.core.devices import DType
from hotloop.kernels.cuda.jit.intrinsics import Tree, Value, at_most, barrier, fma, i32, library, loop, shared, when
from hotloop.kernels.cuda.tuning import TileShape

from .products import Matrix, Products, Stop, Tile


def shared_bytes(tile: TileShape, dtype: DType) -> int:
    return 2 * tile.rows * (tile.depth + 1) * dtype.itemsize


class FmaProducts(Products):
    """For a square tile, whose `depth` is no less than its side."""

    lanes = 16

    def __init__(self, tile: TileShape, thread: Value, like: Value) -> None:
        super().__init__(tile, thread, like)
        self.rows = [thread // self.lanes + first for first in range(0, tile.rows, tile.threads // self.lanes)]
        self.first_column = thread % self.lanes
        self._pitch = tile.depth + 1  # so that a column lies in all banks
        self._left = shared(like)
        self._right = self._left + tile.rows * self._pitch

    def column_offsets(self, width: int) -> Sequence[int]:
        return range(0, width, self.lanes)

    def walk(
        self, owned: Sequence[Matrix], walked: Sequence[Matrix], start: Value, end: Value,
        body: Callable[[Stop, Tree], Tree], state: Tree,
    ) -> Tree:  # fmt: skip
        return loop(start, end, self.tile.columns, lambda row, state: body(Stop(owned, walked, row), state), state)

    def _copy_in(self, buffer: Value, source: Matrix) -> None:
        tile, column = self.tile, self.thread % self.tile.depth

        def copy(row: Value, _: None) -> None:
            exists = (row < source.rows) & (column < source.columns)
            element = when(exists, lambda: source.start[row * source.step + column], self.like.zero)
            buffer[row * self._pitch + column] = element

        loop(self.thread // tile.depth, tile.rows, tile.threads // tile.depth, copy)

    def _multiply(self, sums: Tile, terms: Any, right: Callable[[Value, Value], Value]) -> Tile:
        """Add the product of the left buffer and the right one, in which `right(term, column)` is an offset."""

        def add(term: Value, sums: Tile) -> Tile:
            factors = [self._right[right(term, column)] for column in self.columns(len(sums[0]) * self.lanes)]
            lefts = [self._left[row * self._pitch + term] for row in self.rows]
            return tuple(
                tuple(map(functools.partial(fma, left), factors, row)) for left, row in zip(lefts, sums, strict=True)
            )

        barrier()
        return loop(i32(0), i32(terms), 1, add, sums)

    def dot_products(self, stop: Stop, which: int) -> Tile:
        owned, walked = stop.owned[which], stop.walked[which].from_row(stop.row)

        def add(feature: Value, sums: Tile) -> Tile:
            barrier()
            self._copy_in(self._left, owned.from_column(feature))
            self._copy_in(self._right, walked.from_column(feature))
            terms = at_most(owned.columns - feature, self.tile.depth)
            return self._multiply(sums, terms, lambda term, column: column * self._pitch + term)

        return loop(owned.columns.zero, owned.columns, self.tile.depth, add, self.zeros(self.tile.columns))

    def add_weighted(self, sums: Tile, weights: Tile, stop: Stop, which: int, feature: Value) -> Tile:
        barrier()
        for row, values in zip(self.rows, weights, strict=True):
            for column, value in zip(self.columns(self.tile.columns), values, strict=True):
                self._left[row * self._pitch + column] = value
        self._copy_in(self._right, stop.walked[which].from_row(stop.row).from_column(feature))
        return self._multiply(sums, self.tile.columns, lambda term, column: term * self._pitch + column)

    def exp(self, x: Value) -> Value:
        return library("exp", x)

    def store(self, dest: Matrix, tile: Tile) -> None:
        for row, values in zip(self.rows, tile, strict=True):
            for column, value in zip(self.columns(len(values) * self.lanes), values, strict=True):
                write = functools.partial(dest.start.__setitem__, row * dest.step + column, value)
                when((row < dest.rows) & (column < dest.columns), write)
