"""Attention's operands as the micro-kernel takes them, and its products.

The scratch of 16-bit operands is float32. So is a result to which more will be added, and the shapes decide which those
are. The kernels therefore take their results as bytes, and one compiled variant writes either dtype.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.gemm.microkernel import ROW_WORDS, STRETCH, multiply_and_fetch
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, call, is_narrow, itemsize, null, primitive, stored_like
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.simd.formulas import load_each, store_each
from hotloop.kernels.cpu.simd.tile import transpose_square
from hotloop.kernels.cpu.simd.vector import (
    Vec,
    VectorType,
    by_dtype,
    emit_shuffle,
    lanes,
    load,
    load_first,
    splat,
    store,
    store_first,
)
from hotloop.kernels.cpu.tuning import TILE_BYTES, TILE_ROWS

from .plan import ROWS_AT_ONCE, Plan, Product, Strides
from .prefetching import dequeue, enqueue, has_queued

_ROWS = tuple(range(ROWS_AT_ONCE))
_LOWEST_32, _LOWEST_64 = float(np.finfo(np.float32).min), -sys.float_info.max


@inline
def offset(strides: Strides, split: int, n: int, head: int, row: int) -> int:
    return split * strides.split + n * strides.batch + head * strides.head + row * strides.row


@inline
def result_row(result: Bytes, strides: Strides, split: int, n: int, head: int, row: int) -> Bytes:
    return result + offset(strides, split, n, head, row) * strides.itemsize


@inline
def enqueue_result(scratch: Ptr, first: Bytes, strides: Strides, rows: int, width: int) -> None:
    enqueue(scratch, first, rows, width * strides.itemsize, strides.row * strides.itemsize)


@inline
def lowest(like: Ptr) -> float:
    """The lowest finite value of a pointer's dtype."""
    return by_dtype(like, _LOWEST_32, _LOWEST_64)


@inline
def load_rows(panel: Ptr, pitch: int) -> Vec:
    """One wide vector, of a register from each of `ROWS_AT_ONCE` rows. A pitch of 0 repeats one register."""
    return load_each(panel, _ROWS, pitch, 0, 1)[0]


@inline
def store_rows(panel: Ptr, pitch: int, value: Vec) -> None:
    store_each(panel, _ROWS, pitch, 0, (value,), 0, 1)


@primitive
def registers_of(_: Any, wide: Any) -> Any:
    """The tuple of a wide vector's registers."""
    kind = VectorType(wide.dtype)
    result = types.UniTuple(kind, wide.lanes // kind.lanes)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        orders = [list(range(first, first + kind.lanes)) for first in range(0, wide.lanes, kind.lanes)]
        return context.make_tuple(builder, result, [emit_shuffle(builder, args[0], args[0], o) for o in orders])

    return result(wide), emit


@inline
def set_vectors(x: Ptr, count: int, value: float) -> None:
    """Fill scratch memory, in whole vectors."""
    for i in range(0, count, lanes(x)):
        store(x + i, splat(x, value))


@routine
def copy_rows(source: Ptr, s_row: int, dest: Ptr, d_row: int, rows: int, width: int, factor: float, add: int) -> None:
    """Set contiguous rows, or `add` to them, a multiple of others."""
    step, factors = lanes(dest), splat(dest, factor)
    paired = 0 if add else width - width % (2 * step)
    for _ in range(rows):
        for j in range(0, paired, 2 * step):
            store(dest + j, load(source + j) * factors)
            store(dest + (j + step), load(source + (j + step)) * factors)
        for j in range(paired, width, step):
            value = load_first(source + j, width - j) * factors
            store_first(dest + j, value + load_first(dest + j, width - j) if add else value, width - j)
        source, dest = source + s_row, dest + d_row


@routine
def transpose(source: Ptr, s_row: int, dest: Ptr, d_row: int, rows: int, columns: int) -> None:
    """`dest[j, i] = source[i, j]` for a small block, on which `copy_block` would spend half its time in prefetching.

    It runs along the rows of the side whose rows are further apart. The last squares overlap the others.
    """
    step = lanes(dest)
    if min(rows, columns) < step:
        copy_block(source, 1, s_row, dest, d_row, 1, columns, rows, 0)
        return
    runs, length, s_run, d_run, s_step, d_step = rows, columns, s_row, 1, 1, d_row
    if abs(d_row) > abs(s_row):
        runs, length, s_run, d_run, s_step, d_step = columns, rows, 1, d_row, s_row, 1
    for run in range(0, runs, step):
        s, d = source + min(run, runs - step) * s_run, dest + min(run, runs - step) * d_run
        for at in range(0, length - step + 1, step):
            transpose_square(s + at * s_step, s_row, d + at * d_step, d_row, VECTOR_BYTES)
        if length % step:
            transpose_square(s + (length - step) * s_step, s_row, d + (length - step) * d_step, d_row, VECTOR_BYTES)


@inline
def pack_queries(rows: Ptr, pitch: int, count: int, features: int, panels: Ptr, panel: int) -> None:
    """Transpose a row for each query into panels with a lane for each. The lanes beyond `count` hold anything."""
    for i in range(0, count, panel):
        transpose(rows + i * pitch, pitch, panels + i * features, panel, min(panel, count - i), features)


@inline
def _is_rounded(strides: Strides, q: Ptr) -> bool:
    """Whether a result has 16 bits, as q has. Otherwise it has the dtype of the scratch."""
    return is_narrow(q) and strides.itemsize == itemsize(q)


@inline
def write_panels(panels: Ptr, panel: int, count: int, features: int, result: Bytes, strides: Strides, q: Ptr) -> None:
    """Transpose panels into a result's rows, one for each query."""
    for i in range(0, count, panel):
        source, at, queries = panels + i * features, i * strides.row, min(panel, count - i)
        if _is_rounded(strides, q):
            transpose(source, panel, stored_like(result, q) + at, strides.row, features, queries)
        else:
            transpose(source, panel, stored_like(result, panels) + at, strides.row, features, queries)


@inline
def write_rows(
    sums: Ptr, pitch: int, rows: int, width: int, factor: float, result: Bytes, strides: Strides, q: Ptr, add: int
) -> None:
    """Set a result's rows, or `add` to them, a multiple of some sums."""
    if _is_rounded(strides, q):
        copy_rows(sums, pitch, stored_like(result, q), strides.row, rows, width, factor, add)
    else:
        copy_rows(sums, pitch, stored_like(result, sums), strides.row, rows, width, factor, add)


@routine
def _multiply(
    scratch: Ptr, p: Plan, tables: Ints, product: Product, a: Ptr, top: int, bottom: int, first: int, terms: int,
    b: Ptr, c: Ptr, width: int, add: int,
) -> None:  # fmt: skip
    """Call the micro-kernel on one panel, and have it prefetch what is next in the queue."""
    rows, columns, count = tables + (product.rows + top * ROW_WORDS), tables + product.columns, bottom - top
    if has_queued(scratch):
        ahead = dequeue(scratch, count // TILE_ROWS * ((terms - first) // STRETCH))
        multiply_and_fetch(
            p.microkernel,
            a,
            rows,
            count,
            columns,
            first,
            terms,
            tables,
            b,
            c,
            width,
            null(c),
            null(rows),
            ahead,
            add,
            1,
        )
    else:
        call(p.microkernel, a, rows, count, columns, first, terms, tables, b, c, width, null(rows), add, 1)


@inline
def multiply_panel(
    scratch: Ptr, p: Plan, tables: Ints, product: Product, a: Ptr, rows: int, terms: int, b: Ptr, c: Ptr, add: int
) -> None:
    """Set the panel c, or `add` to it, the product of a matrix and the panel b."""
    _multiply(scratch, p, tables, product, a, 0, rows, 0, terms, b, c, p.panel, add)


@inline
def add_product(
    scratch: Ptr, p: Plan, tables: Ints, product: Product, a: Ptr, top: int, bottom: int, first: int, terms: int,
    b: Ptr, c: Ptr, width: int,
) -> None:  # fmt: skip
    """Add to rows `top` up to `bottom` of c the terms from `first` on of `a @ b`, for a b from `pack_panels`."""
    step = TILE_BYTES // itemsize(c)
    for j in range(0, width, step):
        _multiply(
            scratch, p, tables, product, a, top, bottom, first, terms, b + j * terms, c + j, min(step, width - j), 1
        )
