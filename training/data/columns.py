"""Columns: the arrays of a data set, each with a row per example. They are in memory, or read a batch at a time."""

import mmap
from typing import Any, cast

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.core import screening
from hotloop.layers.core.arrays import as_array, is_pandas
from hotloop.layers.core.screening import Excerpt

Rows = slice | Array  # no row is listed twice
_RESIDENT_BYTES = 16 << 20  # a memory map up to this size may stay in memory
_SCATTERED_ROWS = 8  # the rows that are read between two releases of pages: the system may map 2 MiB for each


def is_column(value: Any) -> bool:
    return hasattr(value, "shape")


def _mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class LazyColumn:
    """A column that is read by the batch, from any array that takes slices and rising indices, as HDF5's do."""

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source, self.shape = name, source, tuple(source.shape)

    def _read(self, rows: Rows) -> Any:
        """The rows in any form that `as_array` takes."""
        if isinstance(rows, slice):
            return self._source[rows]
        order = rows.argsort()
        return np.asanyarray(self._source[rows[order]])[order.argsort()]

    def may_lack_values(self) -> bool:
        """Whether only reading all of it can show that it has no NaN, infinity or masked entry."""
        nothing = self._source[0:0]
        return np.ma.isMaskedArray(nothing) or as_array(self._name, nothing).dtype.kind == "f"

    def __getitem__(self, rows: Rows) -> Array:
        try:
            values = self._read(rows)
        except TypeError as error:
            raise TypeError(
                f"{self._name} must give its rows by a slice, and unless shuffle is False or 'batch' by an array of "
                f"indices; but a {type(self._source).__name__} failed: {error}"
            ) from error
        return as_array(self._name, values)


class _SparseColumn(LazyColumn):
    def _read(self, rows: Rows) -> Any:
        return self._source[rows]

    def may_lack_values(self) -> bool:
        return not screening.finite(np.dtype(np.float32)).holds(as_array(self._name, self._source.data))


class _MappedColumn(LazyColumn):
    """A memory map, whose pages are released once read. They stay in the system's cache, but leave the process."""

    def __init__(self, name: str, source: Array, mapping: mmap.mmap) -> None:
        super().__init__(name, np.asarray(source))
        modes, link = [], cast(Any, source)
        while isinstance(link, np.ndarray):
            modes.append(getattr(link, "mode", None))
            link = link.base
        shared = not {"r", "r+", "w+"}.isdisjoint(modes)  # a private map would lose what has been written to it
        self._mapping = mapping
        self._releases_pages = shared and len(mapping) > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED")

    def _copy(self, rows: Rows) -> Array:
        values = self._source[rows].copy() if isinstance(rows, slice) else self._source[rows]
        if self._releases_pages:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return values

    def _read(self, rows: Rows) -> Array:
        if isinstance(rows, slice) or not self._releases_pages:
            return self._copy(rows)
        return np.concatenate([self._copy(rows[i : i + _SCATTERED_ROWS]) for i in range(0, len(rows), _SCATTERED_ROWS)])


def in_memory(name: str, value: Any) -> Any:
    """A batch's array, of any kind, read whole."""
    wrapped = column(name, value)
    return wrapped[:] if isinstance(wrapped, LazyColumn) else wrapped


def column(name: str, value: Any) -> Array | Excerpt | LazyColumn | None:
    """A user's array as a column. Its kind is told from its attributes, so that no other library need be imported."""
    if value is None:
        return None
    wrapped: Array | Excerpt | LazyColumn
    if isinstance(value, Excerpt | LazyColumn):
        wrapped = value
    elif (mapping := _mapping(value)) is not None:
        wrapped = LazyColumn(name, value) if np.ma.isMaskedArray(value) else _MappedColumn(name, value, mapping)
    elif hasattr(value, "tocsr"):
        wrapped = _SparseColumn(name, value.tocsr())
    elif hasattr(value, "__dlpack__") or is_pandas(value) or devices.is_on_a_gpu(value):
        wrapped = as_array(name, value)
    elif is_column(value) and hasattr(value, "__getitem__") and value.shape:
        wrapped = LazyColumn(name, value)
    else:
        wrapped = as_array(name, value)
    if not wrapped.shape:
        raise ValueError(f"{name} must have a row for each example, got a single value")
    return wrapped
