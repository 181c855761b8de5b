"""Tables that are cut into batches. Iterables of batches are read by `streams`."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.checks import MOST_ELEMENTS
from hotloop.layers.core import screening
from hotloop.layers.core.batches import Batch, Columns, Given
from hotloop.training.communicator import Communicator

from . import columns, ordering
from .columns import LazyColumn, Rows
from .reader import Reader, map_columns

_CHECKED_AT_ONCE = 1 << 20  # bytes


class Shard(NamedTuple):
    """This rank's part of a batch. A process that works alone has the whole batch as its shard."""

    batch: Batch | None  # None if it is empty
    first_row: int
    rows: int  # of the whole batch


class Table:
    """A source that cuts batches from arrays with a row per example. It checks all of them at construction.

    The exception is a missing value in inputs that are read by the batch, and only once: it is found when it is read.
    """

    def __init__(self, reader: Reader, given: Given, batch_size: int, communicator: Communicator) -> None:
        self.reader, self._communicator, self.batch_size = reader, communicator, batch_size
        self._columns = map_columns(reader.columns(given), columns.column)
        present = [(name, value) for group in self._columns for name, value in group if value is not None]
        if not present:
            raise TypeError(f"{reader.prefix}x must be an array or an iterable of batches, got None")
        first, rows = present[0][0], present[0][1].shape[0]
        for name, value in present:
            if value.shape[0] != rows:
                raise ValueError(f"{name} must have {rows} rows like {first}, got {value.shape[0]}")
        self._cover(range(rows))
        lazy = any(isinstance(value, LazyColumn) for _, value in present)
        self._screened: set[str] = set()  # the inputs that are known to have no missing values
        self._whole = None if lazy and rows else reader.batch(self._read(slice(0, rows)))
        if self._whole is None:
            self._check_in_parts(communicator.rows_of_rank(rows))

    def _cover(self, span: range) -> None:
        self._span, self.samples, self.steps = span, len(span), -(-len(span) // self.batch_size)

    def _read(self, rows: Rows) -> Columns:
        return map_columns(self._columns, lambda name, column: screening.excerpt(column, rows, name in self._screened))

    def _check_in_parts(self, span: slice) -> None:
        """Check these rows of lazy columns, a megabyte at a time.

        Inputs of real numbers are read only if they may lack values and are to be trained on. Zeros stand in for the
        others.
        """
        net, inputs = self.reader.net, self._columns[0]
        reals = [(name, column) for (name, column), kind in zip(inputs, net._topology.indices, strict=True) if not kind]
        masks_read_values = not net._predictable_masks and any(mask is not None for _, mask in self._columns[2])
        unread = {
            name: column[0:0].dtype
            for name, column in ([] if masks_read_values else reals)
            if isinstance(column, LazyColumn) and not (self.reader.fitting and column.may_lack_values())
        }
        read = [c for group in self._columns for name, c in group if c is not None and name not in unread]
        step = max(_CHECKED_AT_ONCE // (8 * sum(int(np.prod(column.shape[1:])) for column in read) + 8), 1)
        step = min(step, max(MOST_ELEMENTS // max(math.prod(column.shape[1:]) or 1 for _, column in inputs), 1))
        for rows in ordering.batches(range(span.start, span.stop), step):

            def part(name: str, column: Any, rows: Rows = rows) -> Any:
                if name not in unread:
                    return screening.excerpt(column, rows)
                zeros = np.broadcast_to(np.zeros((), unread[name]), (ordering.length(rows), *column.shape[1:]))
                return screening.with_origin(zeros, screened=True)

            self.reader.batch(map_columns(self._columns, part))
        self._screened = {name for name, _ in reals} - unread.keys()

    def split(self, fraction: float) -> "Table":
        """Move this fraction of the rows, from the end, to a new table."""
        rows = len(self._span)
        if not 0 < (kept := int(rows * (1 - fraction))) < rows:
            raise ValueError(f"validation_split must leave some of the {rows} rows on each side, got {fraction}")
        tail = copy.copy(self)
        tail._cover(self._span[kept:])
        self._cover(self._span[:kept])
        return tail

    def take(self, rows: Rows) -> Batch:
        return self.reader.batch(self._read(rows)) if self._whole is None else self._whole.take(rows)

    def start(self, shuffle: bool | str = False, key: Sequence[int] = (), done: int = 0) -> None:
        self._order, self.done = ordering.batches(self._span, self.batch_size, shuffle, key, done), done

    def next(self) -> Shard | None:
        if (rows := next(self._order, None)) is None:
            return None
        self.done, count = self.done + 1, ordering.length(rows)
        if self._communicator.size == 1:
            return Shard(self.take(rows), 0, count)
        shard = self._communicator.rows_of_rank(count)
        return Shard(self.take(ordering.part(rows, shard)) if shard.stop > shard.start else None, shard.start, count)


def _holds_arrays(entry: Any) -> bool:
    return isinstance(entry, Mapping) or (
        isinstance(entry, list | tuple)
        and any((columns.is_column(e) and e.shape) or _holds_arrays(e) for e in entry[:3])
    )


def _lists_rows_of_each_input(reader: Reader, x: Sequence[Any], y: Any) -> bool:
    """Whether x has a list of examples for each of several inputs. For single numbers, only the labels can tell."""
    if not (len(x) == len(reader.net._input_names()) > 1 and isinstance(x[0], list | tuple) and x[0]):
        return False
    first, shape = x[0][0], reader.net._shapes[0]
    return columns.is_column(first) and len(first.shape) == len(shape) and (y is not None or shape != (1,))


def is_stream(reader: Reader, x: Any, y: Any = None) -> bool:
    """Whether x is an iterable of batches, as opposed to the examples themselves."""
    if isinstance(x, list | tuple):
        if _lists_rows_of_each_input(reader, x, y):
            return False
        bare = len(x) > 1 == len(reader.net._input_names()) and columns.is_column(x[0]) and y is None
        return bool(x) and (_holds_arrays(x[0]) or (bare and len(x[0].shape) > len(reader.net._shapes[0])))
    if isinstance(x, Mapping | str | bytes) or columns.is_column(x):
        return False
    return isinstance(x, Iterable) or (isinstance(x, Sized) and hasattr(x, "__getitem__"))
