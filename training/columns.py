"""The kinds of array that the loop reads rows from: those in memory, and those that are read a batch at a time."""

import mmap
from typing import Any, cast

import numpy as np

from hotloop.kernels import checks
from hotloop.kernels.checks import Array

Rows = slice | Array  # which are all different
_RESIDENT_BYTES = 16 << 20  # a memory map up to this size may stay in memory
_SCATTERED_ROWS = 8  # that are mapped at once: with each, the system may map 2 MiB


def is_column(value: Any) -> bool:
    return hasattr(value, "shape")


def _mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class Lazy:
    """Anything with a `shape` that takes a slice or rising indices, as an HDF5 dataset does."""

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source, self.shape = name, source, tuple(source.shape)

    def _read(self, rows: Rows) -> Array:
        if isinstance(rows, slice):
            return np.asarray(self._source[rows])
        order = rows.argsort()
        return np.asarray(self._source[rows[order]])[order.argsort()]

    def __getitem__(self, rows: Rows) -> Array:
        try:
            return self._read(rows)
        except TypeError as error:
            raise TypeError(
                f"{self._name} must give its rows by a slice, and unless shuffle is False or 'batch' by an array of "
                f"indices; but a {type(self._source).__name__} failed: {error}"
            ) from error


class _Sparse(Lazy):
    def _read(self, rows: Rows) -> Array:
        return self._source[rows].toarray()


class _Mapped(Lazy):
    """Pages that have been read are given back. They stay in the system's cache, but no longer count as ours."""

    def __init__(self, name: str, source: Array, mapping: mmap.mmap) -> None:
        super().__init__(name, np.asarray(source))
        modes, link = [], cast(Any, source)
        while isinstance(link, np.ndarray):
            modes.append(getattr(link, "mode", None))
            link = link.base
        shared = not {"r", "r+", "w+"}.isdisjoint(modes)  # a private map would lose what has been written to it
        self._mapping = mapping
        self._gives_back = shared and len(mapping) > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED")

    def _copy(self, rows: Rows) -> Array:
        values = self._source[rows].copy() if isinstance(rows, slice) else self._source[rows]
        if self._gives_back:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return values

    def _read(self, rows: Rows) -> Array:
        if isinstance(rows, slice) or not self._gives_back:
            return self._copy(rows)
        return np.concatenate([self._copy(rows[i : i + _SCATTERED_ROWS]) for i in range(0, len(rows), _SCATTERED_ROWS)])


def _frame_values(name: str, frame: Any) -> Array:
    dtypes = dict(frame.dtypes) if frame.ndim == 2 else {frame.name: frame.dtype}
    if odd := [column for column, dtype in dtypes.items() if dtype.kind not in "biuf"]:
        raise TypeError(f"{name} must hold real numbers, got {dtypes[odd[0]]} in the column {odd[0]!r}")
    common = np.result_type(
        *(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in dtypes.values())
    )
    missing = common.kind != "f" and np.any(frame.isna().to_numpy())
    return frame.to_numpy(
        float if missing else common, **({"na_value": np.nan} if missing or common.kind == "f" else {})
    )


def in_memory(name: str, value: Any) -> Any:
    """A batch's array, of any kind, as NumPy's."""
    found = column(name, value)
    return found[:] if isinstance(found, Lazy) else found


def column(name: str, value: Any) -> Array | Lazy | None:
    """No library is imported for this: a value's kind is told from its attributes."""
    if value is None:
        return None
    found: Array | Lazy
    if isinstance(value, np.ndarray):
        found = checks.view(name, value) if (mapping := _mapping(value)) is None else _Mapped(name, value, mapping)
    elif hasattr(value, "tocsr"):
        found = _Sparse(name, value.tocsr())
    elif hasattr(value, "to_numpy") and hasattr(value, "dtypes") and hasattr(value, "isna"):
        found = _frame_values(name, value)
    elif hasattr(value, "__dlpack__"):
        found = checks.view(name, value.detach() if hasattr(value, "detach") else value)
    elif is_column(value) and hasattr(value, "__getitem__"):
        found = Lazy(name, value)
    elif isinstance(value, list | tuple | range):
        try:
            found = np.array(value)
        except ValueError as error:
            raise ValueError(f"{name} must have rows of one shape, but: {error}") from None
    else:
        raise TypeError(f"{name} must be an array or a table, got {type(value).__name__}")
    if not found.shape:
        raise ValueError(f"{name} must have a row for each example, got a single value")
    return found
