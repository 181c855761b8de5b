"""What the attention kernels ask of their products. `fma` and `mma` each compute them in their own way.

A block *owns* a tile's rows of some matrices, such as queries, and *walks* over the rows of others, such as keys. In a
tile of scores, the owned rows are the rows, and the walked ones the columns.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from hotloop.kernels.cuda.jit.intrinsics import Tree, Value, exchanged
from hotloop.kernels.cuda.tuning import TileShape

Tile: TypeAlias = tuple[tuple[Value, ...], ...]  # a thread's part of a matrix, by rows


def each(function: Callable[..., Any], *tiles: Any) -> Tile:
    return tuple(tuple(map(function, *rows)) for rows in zip(*tiles, strict=True))


def by_row(function: Callable[..., Any], tile: Tile, *vectors: Sequence[Value]) -> Tile:
    """`function(element, *values)`, with a value from each of the vectors for each row."""
    return tuple(tuple(function(x, *values) for x in row) for row, *values in zip(tile, *vectors, strict=True))


class Matrix(NamedTuple):
    """A part of a matrix whose rows are contiguous. Beyond its shape it counts as zero."""

    start: Value
    step: Value
    rows: Value
    columns: Value

    def from_row(self, row: Any) -> "Matrix":
        return self._replace(start=self.start + row * self.step, rows=self.rows - row)

    def from_column(self, column: Any) -> "Matrix":
        return self._replace(start=self.start + column, columns=self.columns - column)


class Stop(NamedTuple):
    """One tile of a walk."""

    owned: Sequence[Matrix]
    walked: Sequence[Matrix]
    row: Value  # the first of the walked matrices
    stage: Any = None  # where in shared memory their rows lie, if they have been copied ahead


class Products(abc.ABC):
    """A thread's share of a block's products. All of the block's threads must take each step together.

    Of the `tile`, `rows` are owned, `columns` are walked at a time, and `depth` is the most features of a result.
    """

    lanes: int  # so many neighbouring threads share a row
    rows: list[Value]  # that this thread has of every tile
    first_column: Value

    def __init__(self, tile: TileShape, thread: Value, like: Value) -> None:
        self.tile, self.thread, self.like = tile, thread, like

    def zeros(self, width: int) -> Tile:
        return ((self.like.zero,) * (width // self.lanes),) * len(self.rows)

    def across(self, combine: Callable[[Any, Any], Value], row: Sequence[Value]) -> Value:
        """The reduction of a row, in all the threads that hold a part of it."""
        total = functools.reduce(combine, row)
        for power in range(self.lanes.bit_length() - 1):
            total = combine(total, exchanged(total, 1 << power))
        return total

    def columns(self, width: int) -> list[Value]:
        """Those that this thread has of a tile of this width."""
        return [self.first_column + offset for offset in self.column_offsets(width)]

    @abc.abstractmethod
    def column_offsets(self, width: int) -> Sequence[int]:
        """How far each of the `columns` lies from the first."""

    @abc.abstractmethod
    def walk(
        self, owned: Sequence[Matrix], walked: Sequence[Matrix], start: Value, end: Value,
        body: Callable[[Stop, Tree], Tree], state: Tree,
    ) -> Tree:  # fmt: skip
        """`state = body(stop, state)` for each tile of the walked rows from `start` to `end`."""

    @abc.abstractmethod
    def dot_products(self, stop: Stop, which: int) -> Tile:
        """`owned[which] @ walked[which].T`."""

    @abc.abstractmethod
    def add_weighted(self, sums: Tile, weights: Tile, stop: Stop, which: int, feature: Value) -> Tile:
        """`sums + weights @ walked[which]`, for that matrix's columns from `feature` on."""

    @abc.abstractmethod
    def exp(self, x: Value) -> Value:
        """The exponential function, as exact as these products need it."""

    @abc.abstractmethod
    def store(self, dest: Matrix, tile: Tile) -> None:
        """Write what of a tile lies within a matrix."""
