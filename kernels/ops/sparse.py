"""Rows of a table, chosen by index: the embedding lookup, its row-sparse gradient, and sparse updates.

The cost of each follows the rows that it touches, whatever the size of the table.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, locking
from hotloop.kernels.core.checks import Array, DType, Like, Shape, Tensor
from hotloop.kernels.cpu import sparse as cpu
from hotloop.kernels.cpu.jit.integers import ceil_div, clip
from hotloop.kernels.cpu.jit.memory import data_address
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import ITEM_WORK, ITEMS, STREAM_BYTES
from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

from .update import proximal_factors

MISS_WORK = 40  # what reaching a row in memory costs, in vector instructions
_UNSIGNED = np.dtype(np.uint64)


def _largest(values: Array) -> int:
    return values.item(values.argmax()) if type(values) is np.ndarray else int(values.max())  # `max` is slow to start


def checked_indices(name: str, indices: Tensor, rows: int, like: Like) -> Array:
    """A row-major int64 copy, which the caller cannot change after it has been checked."""
    listed = checks.plain(name, indices, None if indices else checks.WORD) if isinstance(indices, list) else indices
    given = checks.within_reach(name, listed, like)
    if given.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {given.dtype}")
    copy = given.astype(checks.WORD, "C")
    if copy.size and _largest(copy.view(_UNSIGNED)) >= rows:  # as unsigned, a negative index is a large one
        given, copy = devices.to_host(given), devices.to_host(copy)
        place = np.unravel_index(np.argmax(copy.view(_UNSIGNED) >= rows), copy.shape)
        raise ValueError(f"{name} must be in [0, {rows}), got {given[place]} at {name}[{', '.join(map(str, place))}]")
    return copy


def _check_table(name: str, shape: Shape) -> None:
    if not shape or 0 in shape[1:]:
        raise ValueError(f"{name} must have at least one axis, and rows that are not empty; got shape {shape}")


def _checked_rows(name: str, values: Tensor, indices: Tensor, like: Array | None, shape: Shape) -> tuple[Array, Array]:
    """Gradients, and the numbers of their rows in a table of this shape."""
    indices = checked_indices("indices", indices, shape[0], checks.view(name, values) if like is None else like)
    if indices.ndim != 1:
        raise ValueError(f"indices must have one axis, got shape {indices.shape}")
    return checks.real(name, values, like, indices.shape + shape[1:]), indices


def _has_dense_rows(table: Array) -> bool:
    return table.flags.c_contiguous or table[:1].flags.c_contiguous


def _work(count: int, row_bytes: int) -> int:
    return count * (MISS_WORK + ceil_div(row_bytes, VECTOR_BYTES) * 8)


@functools.lru_cache(maxsize=1024)
def _prepared_update(
    rule: Rule, dtype: DType, count: int, width: int, merge: bool, workers: int
) -> Callable[..., None]:
    size = width * dtype.itemsize
    work = _work(count, size) * (1 + len(rule.states))
    buckets = clip(work // ITEM_WORK, 1, 2 * workers if workers > 1 else 1)
    chunks = clip(count // 2048, 1, min(buckets, ITEMS))
    schedule = Schedule(chunks, buckets, shared_bytes=cpu.shared_bytes(count, chunks, buckets, merge * size), work=work)
    return cpu.scatter.prepared(dtype, schedule, rule.sparse.address(dtype), count, width, chunks, buckets, merge)


def update_rows(rule: Rule, factors: bytes, tables: Sequence[Array], grad: Array, indices: Array, merge: bool) -> None:
    """Apply a rule to checked rows of a parameter and of its states. With `merge`, duplicates are summed first."""
    if not indices.size:
        return
    if not all(map(_has_dense_rows, tables)):  # work on dense copies of the rows that are touched
        rows, places = np.unique(devices.to_host(indices), return_inverse=True)
        copies = [table[rows].astype(table.dtype, order="C", copy=False) for table in tables]
        update_rows(rule, factors, copies, grad, places, merge)
        for table, copy in zip(tables, copies, strict=True):
            table[rows] = copy
        return
    if not _has_dense_rows(grad):
        grad = layout.dense(grad, layout.row_major(grad.ndim))
    if devices.on_gpu(grad):
        return cuda.scatter.update_rows(rule, factors, tables, grad, devices.moved(indices, grad), merge)
    count, size, arrays = indices.size, grad.itemsize, list[int]()
    for table in tables:
        arrays += data_address(table), table.strides[0] // size
    launch = _prepared_update(rule, grad.dtype, count, grad.size // count, merge, threads.get_num_threads())
    launch(np.array(arrays, checks.WORD), np.frombuffer(factors), indices, grad, grad.strides[0] // size)


@devices.placed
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
    factors = updates.proximal.pack(proximal_factors(alpha, l1, l2))
    merge = checks.choice("duplicates", duplicates, ("sequential", "sum")) == "sum"
    table = checks.writable("var", var, None, None)
    _check_table("var", table.shape)
    grad, indices = _checked_rows("grad", grad, indices, table, table.shape)
    if checks.overlap(table, grad):
        raise ValueError("var must not share memory with grad, but it does")
    with locking.held(table, checks.flag("use_locking", use_locking)):
        update_rows(updates.proximal, factors, [table], grad, indices, merge)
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
        """The values and the indices, which may have been changed in place, as a gradient of such a parameter."""
        if self.shape != shape:
            raise ValueError(f"grad must have shape {shape}, got {self.shape}")
        return _checked_rows("grad", self.values, self.indices, like, shape)

    def to_dense(self) -> Array:
        return _added(
            layout.zeros(self.shape, self.values, layout.row_major(len(self.shape))),
            *self.checked(self.values, self.shape),
        )


def _added(table: Array, values: Array, indices: Array) -> Array:
    update_rows(updates.add, updates.add.pack({}), [table], values, indices, False)
    return table


class EmbeddingGradient(NamedTuple):
    dtable: RowSparse | Array | None


def _lookup(table: Tensor, indices: Tensor) -> tuple[Array, Array, Shape]:
    array = checks.view("table", table)
    _check_table("table", array.shape)
    checks.real("table", array[:0])  # not the whole: an unaligned table would be copied
    indices = checked_indices("indices", indices, len(array), array)
    return array, indices, indices.shape + array.shape[1:]


@functools.lru_cache(maxsize=1024)
def _prepared_lookup(dtype: DType, count: int, width: int) -> Callable[..., None]:
    per_item = clip(STREAM_BYTES // (width * dtype.itemsize), 1, 1024)
    schedule = Schedule(ceil_div(count, per_item), work=_work(count, width * dtype.itemsize))
    return cpu.gather.prepared(dtype, schedule, count, width, per_item)


@devices.placed
def embedding(table: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Array:
    """`table[indices]`, for integers of any shape in [0, rows)."""
    table, indices, shape = _lookup(table, indices)
    out = checks.output(out, table, shape, table=table)
    y = layout.workplace(out, shape, table, layout.row_major(len(shape)))
    if not (getattr(table.flags, "aligned", True) and _has_dense_rows(table)):
        y[...] = table[indices]
    elif indices.size and devices.on_gpu(table):
        cuda.scatter.gather(table, devices.moved(indices, table), y.reshape(indices.size, -1))
    elif count := indices.size:
        _prepared_lookup(y.dtype, count, y.size // count)(table, table.strides[0] // y.itemsize, indices, y)
    return layout.deliver(y, out)


@devices.placed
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
    table, indices, shape = _lookup(table, indices)
    dy = checks.real("dy", dy, table, shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, dy, {"dtable": table.shape}, dy=dy, table=table)
    if not needs[0]:
        return EmbeddingGradient(None)
    values, indices = layout.reshape(dy, (indices.size, *table.shape[1:])), indices.reshape(-1)
    if given is None:
        return EmbeddingGradient(RowSparse(indices, values, table.shape))
    if not accumulate:
        given.fill(0)
    return EmbeddingGradient(_added(given, values, indices))
