"""Rows of a table, chosen by index: the embedding lookup, its row-sparse gradient, and sparse updates.

The cost of each follows the rows that it touches, whatever the size of the table.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, layout, locking, streams
from hotloop.kernels.core.checks import Array, DType, Like, Shape, Tensor
from hotloop.kernels.core.views import backend_of, converted
from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

from .copying import copy, reshape
from .dispatch import planned
from .update import checked_gradient, proximal_factors

_UNSIGNED = np.dtype(np.uint64)


def _largest(values: Array) -> int:
    return values.item(values.argmax()) if type(values) is np.ndarray else int(values.max())  # `max` is slow to start


def within_rows(given: Array, name: str, rows: int) -> Array:
    with streams.entered(given):
        words = given.astype(checks.WORD, "C")
        largest = _largest(words.view(_UNSIGNED)) if words.size else -1  # as unsigned, a negative index is a large one
    if largest >= rows:
        given, words = devices.to_host(given), devices.to_host(words)
        place = np.unravel_index(np.argmax(words.view(_UNSIGNED) >= rows), words.shape)
        raise ValueError(f"{name} must be in [0, {rows}), got {given[place]} at {name}[{', '.join(map(str, place))}]")
    return words


def _listed(name: str, indices: Tensor) -> Tensor:
    """Convert indices that are given as a list or as a NumPy scalar to an array."""
    if isinstance(indices, list | np.generic):
        return checks.plain(name, indices, checks.WORD if isinstance(indices, list) and not indices else None)
    return indices


def checked_indices(name: str, indices: Tensor, rows: int, like: Like) -> Array:
    """Check that indices are in [0, rows). Returns a row-major int64 copy, which the caller cannot change later."""
    given = checks.within_reach(name, _listed(name, indices), like)
    if given.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {given.dtype}")
    return converted(within_rows, given, checks.WORD, name, rows, device=devices.number(given))


def _check_table(name: str, shape: Shape) -> None:
    if not shape or 0 in shape[1:]:
        raise ValueError(f"{name} must have at least one axis, and rows that are not empty; got shape {shape}")


def _checked_rows(name: str, values: Tensor, indices: Tensor, like: Array | None, shape: Shape) -> tuple[Array, Array]:
    """Check the values and the indices of a row-sparse gradient for a table of this shape."""
    indices = checked_indices("indices", indices, shape[0], checks.view(name, values) if like is None else like)
    if indices.ndim != 1:
        raise ValueError(f"indices must have one axis, got shape {indices.shape}")
    shape = indices.shape + shape[1:]
    if like is None:
        return checks.real(name, values, None, shape, halves=True), indices
    return checked_gradient(name, values, like, shape), indices


@planned()
def _update_dense_rows(rule: Rule, factors: Array, grad: Tensor, indices: Array, merge: bool, *tables: Array) -> None:
    grad = grad if layout.has_dense_rows(grad) else grad.copy()
    backend_of(grad).sparse.update_rows(rule, factors, tables, grad, indices, merge)


def update_rows(rule: Rule, factors: Array, tables: Sequence[Array], grad: Array, indices: Array, merge: bool) -> None:
    """Apply a rule to checked rows of a parameter and of its states. With `merge`, duplicates are summed first."""
    if indices.size and all(map(layout.has_dense_rows, tables)):
        _update_dense_rows(rule, factors, grad, indices, merge, *tables)
    elif indices.size:  # work on dense copies of the rows that are touched
        rows, places = np.unique(devices.to_host(indices), return_inverse=True)
        copies = [table[rows].astype(table.dtype, order="C", copy=False) for table in tables]
        _update_dense_rows(rule, factors, grad, places, merge, *copies)
        for table, updated in zip(tables, copies, strict=True):
            table[rows] = updated


@planned()
def _proximal_rows(var: Tensor, factors: Array, grad: Tensor, indices: Tensor, duplicates: str) -> None:
    merge = checks.choice("duplicates", duplicates, ("sequential", "sum")) == "sum"
    table = checks.writable("var", var, None, None)
    _check_table("var", table.shape)
    grad, indices = _checked_rows("grad", grad, indices, table, table.shape)
    checks.apart("var", table, {"grad": grad})
    update_rows(updates.proximal, factors, [table], grad, indices, merge)


def sparse_apply_proximal_gradient_descent(
    var: Tensor,
    alpha: float,
    l1: float,
    l2: float,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
    *,
    duplicates: str = "sequential",
) -> Tensor:
    """`apply_proximal_gradient_descent` on the row `var[indices[k]]` with `grad[k]`, for each k. Returns `var`.

    A row that is listed twice is updated twice, in that order, as by TensorFlow's op. With `duplicates="sum"` it is
    updated once, by the sum of its gradients. If an argument or an index is bad, nothing is changed.
    """
    factors = proximal_factors(alpha, l1, l2)
    with locking.held(var, checks.flag("use_locking", use_locking)):
        _proximal_rows(var, factors, grad, _listed("indices", indices), duplicates)
    return var


@dataclasses.dataclass(frozen=True, eq=False)
class RowSparse:
    """An array of `shape` that is zero but for some rows: row `indices[k]` gets `values[k]`, and duplicates add up."""

    indices: Array
    values: Array
    shape: Shape

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list):
            raise TypeError(f"shape must be a tuple of integers, got {self.shape!r}")
        shape = tuple(checks.integer("shape", n, 0) for n in self.shape)
        _check_table("shape", shape)
        values, indices = _checked_rows("values", self.values, self.indices, None, shape)
        vars(self).update(indices=indices, values=values, shape=shape)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def checked(self, like: Array, shape: Shape) -> tuple[Array, Array]:
        """The values and the indices, checked again (they are mutable) as the gradient of a parameter like `like`."""
        if self.shape != shape:
            raise ValueError(f"grad must have shape {shape}, got {self.shape}")
        return _checked_rows("grad", self.values, self.indices, like, shape)

    def to_dense(self) -> Array:
        return _added(layout.zeros(self.shape, self.values), *self.checked(self.values, self.shape))


def _added(table: Array, values: Array, indices: Array) -> Array:
    merge = dtypes.canonical(table.dtype) in dtypes.HALVES  # so that each row is rounded once
    update_rows(updates.add, np.frombuffer(updates.add.pack({})), [table], values, indices, merge)
    return table


class EmbeddingGradient(NamedTuple):
    dtable: RowSparse | Array | None


def _lookup(table: Tensor, indices: Tensor) -> tuple[Array, Array, Shape]:
    array = checks.view("table", table)
    _check_table("table", array.shape)
    checks.dtype_and_size("table", array, halves=True)  # not `real`, which would copy an unaligned table
    indices = checked_indices("indices", indices, len(array), array)
    return array, indices, indices.shape + array.shape[1:]


@planned()
def _gather(table: Tensor, indices: Tensor, out: Tensor | None) -> Array:
    table, indices, shape = _lookup(table, indices)
    out = checks.output(out, table, shape, table=table)
    if not (getattr(table.flags, "aligned", True) and layout.has_dense_rows(table)):
        # A dense copy of the table would cost its whole size, so NumPy picks the rows.
        rows = table[indices].astype(table.dtype, order="C", copy=False)
        return rows if out is None else copy(rows, out)
    y = layout.output_buffer(out, shape, table, layout.row_major(len(shape)))
    if indices.size:
        backend_of(table).sparse.gather(table, indices, y.reshape(indices.size, -1))
    return layout.write_back(y, out)


def embedding(table: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Array:
    """`table[indices]`, for integers of any shape in [0, rows)."""
    return _gather(table, _listed("indices", indices), out)


def embedding_backward(
    dy: Tensor,
    table: Tensor,
    indices: Tensor,
    *,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> EmbeddingGradient:
    """The gradient of `embedding`: a `RowSparse`, whose values may be a view of `dy`; or the dense array in `out`."""
    with streams.entered(dy, (table, indices, out)):
        table, indices, shape = _lookup(table, indices)
        dy = checks.real("dy", dy, table, shape)
        (given,) = checks.gradient_outputs(needs, out, accumulate, dy, {"dtable": table.shape}, dy=dy, table=table)
        if not needs[0]:
            return EmbeddingGradient(None)
        values, indices = reshape(dy, (indices.size, *table.shape[1:])), indices.reshape(-1)
        if given is None:
            return EmbeddingGradient(RowSparse(indices, values, table.shape))
        if not accumulate:
            given.fill(0)
        return EmbeddingGradient(_added(given, values, indices))
