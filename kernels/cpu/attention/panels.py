"""Attention's operands as the micro-kernel takes them, and its products."""

from typing import Any

from llvmlite import ir
from numba import types

from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.gemm.microkernel import ROW_WORDS, STRETCH, multiply_and_fetch
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, call, itemsize, null, primitive
from hotloop.kernels.cpu.simd.formulas import load_each, store_each
from hotloop.kernels.cpu.simd.vector import Vec, VectorType, emit_shuffle, lanes, load, splat, store
from hotloop.kernels.cpu.tuning import TILE_BYTES, TILE_ROWS

from .plan import ROWS_AT_ONCE, Plan, Product, Strides
from .prefetching import dequeue, has_queued

_ROWS = tuple(range(ROWS_AT_ONCE))


@inline
def offset(strides: Strides, split: int, n: int, head: int, row: int) -> int:
    return split * strides.split + n * strides.batch + head * strides.head + row * strides.row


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


@inline
def scale_vectors(x: Ptr, count: int, factor: float) -> None:
    """Scale scratch memory, in whole vectors."""
    for i in range(0, count, lanes(x)):
        store(x + i, load(x + i) * factor)


@inline
def pack_queries(rows: Ptr, pitch: int, count: int, features: int, panels: Ptr, panel: int) -> None:
    """Transpose a row for each query into panels with a lane for each. The lanes beyond `count` hold anything."""
    for i in range(0, count, panel):
        copy_block(rows + i * pitch, 1, pitch, panels + i * features, panel, 1, features, min(panel, count - i), 0)


@inline
def unpack_queries(panels: Ptr, panel: int, count: int, features: int, rows: Ptr, pitch: int) -> None:
    for i in range(0, count, panel):
        copy_block(panels + i * features, 1, panel, rows + i * pitch, pitch, 1, min(panel, count - i), features, 0)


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
            p.microkernel, a, rows, count, columns, first, terms, tables, b, c, width, null(c), null(rows), ahead, add, 1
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
        _multiply(scratch, p, tables, product, a, top, bottom, first, terms, b + j * terms, c + j, min(step, width - j), 1)
