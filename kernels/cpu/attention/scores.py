"""The scores of a panel of queries: the product with the keys, a user's formula, the mask, and causality."""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.jit.compiler import Routine, inline, routine
from hotloop.kernels.cpu.jit.integers import clip
from hotloop.kernels.cpu.jit.memory import I8, Ints, Ptr, as_bytes, call, primitive
from hotloop.kernels.cpu.simd.formulas import compiled, specialised
from hotloop.kernels.cpu.simd.vector import VectorType, lanes, load, splat, store, where

from .extents import mask_from, plain_keys
from .panels import multiply_panel, set_vectors, transpose
from .plan import Plan

HIDDEN = -math.inf  # the score of a key that takes no part


@primitive
def _lane_numbers(_: Any, like: Any) -> Any:
    kind = VectorType(like.dtype)
    return kind(like), lambda c, b, s, args: ir.Constant(kind.llvm, [float(lane) for lane in range(kind.lanes)])


@primitive
def _load_flags(_: Any, like: Any, flags: Any) -> Any:
    """A byte for each lane, as real numbers."""
    kind = VectorType(like.dtype)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        pointer = builder.bitcast(args[1], ir.VectorType(I8, kind.lanes).as_pointer())
        return builder.uitofp(builder.load(pointer, align=1), kind.llvm)

    return kind(like, flags), emit


@functools.cache
def formula_routine(source: str, with_slope: bool) -> Routine:
    """The routine that applies a score function to a block in place, and may store its slopes."""
    formula = compiled(source)
    keep_slope: Callable[..., Any] = inline(
        (lambda slopes, results: store(slopes, results[1])) if with_slope else (lambda slopes, results: None)
    )

    def run(scores: Ptr, slopes: Ptr, rows: int, width: int, i: int, j: int, head: int, lanes_are_keys: int) -> None:
        """The block starts at query `i` and key `j`. Its rows are keys, unless it is one row of `lanes_are_keys`."""
        for column in range(0, width, lanes(scores)):
            along = _lane_numbers(scores) + column
            queries = splat(scores, i) if lanes_are_keys else along + i
            keys = along + j if lanes_are_keys else splat(scores, j)
            for row in range(rows):
                at = row * width + column
                results = formula((load(scores + at), queries, keys + row, splat(scores, head)))
                store(scores + at, results[0])
                keep_slope(slopes + at, results)

    return specialised(Routine, run, "score", source, with_slope)


@inline
def _mask_keys(p: Plan, scores: Ptr, keys: int, mask: Ptr) -> None:
    """Apply a mask that is the same for all queries, as one for padding is."""
    for key in range(keys):
        row = scores + key * p.panel
        if p.mask.itemsize == 1:
            if not as_bytes(mask)[key * p.mask.column]:
                set_vectors(row, p.panel, HIDDEN)
        elif mask[key * p.mask.column] != 0:
            for i in range(0, p.panel, lanes(scores)):
                store(row + i, load(row + i) + mask[key * p.mask.column])


@inline
def _mask_pairs(p: Plan, scores: Ptr, keys: int, count: int, mask: Ptr, staged: Ptr) -> None:
    """Apply a mask that has a row for each of `count` queries. It is first transposed into a panel."""
    step, panel, row, column = lanes(scores), p.panel, p.mask.row, p.mask.column
    if p.mask.itemsize > 1:
        copy_block(mask, column, row, staged, panel, 1, keys, count, 0)
        for at in range(0, keys * panel, step):
            store(scores + at, load(scores + at) + load(staged + at))
        return
    reals, whole = staged + keys * panel, keys - keys % step if column == 1 else 0
    for i in range(count):
        flags, dest = as_bytes(mask) + i * row, reals + i * keys
        for key in range(0, whole, step):
            store(dest + key, _load_flags(dest, flags + key))
        for key in range(whole, keys):
            dest[key] = flags[key * column]
    transpose(reals, keys, staged, panel, count, keys)
    for at in range(0, keys * panel, step):
        store(scores + at, where(load(staged + at) == 0.0, HIDDEN, load(scores + at)))


@routine
def score_panel(
    scores: Ptr, slopes: Ptr, scratch: Ptr, p: Plan, tables: Ints, packed_queries: Ptr, packed_keys: Ptr, mask: Ptr,
    extents: Ints, n: int, head: int, i: int, j: int, keys: int,
) -> None:  # fmt: skip
    """Compute the panel of scores for the queries from `i` on and the keys from `j` on, which are scaled already."""
    panel = p.panel
    multiply_panel(scratch, p, tables, p.scoring, packed_keys, keys, p.features, packed_queries, scores, 0)
    if p.formula:
        call(p.formula, scores, slopes, keys, panel, i, j, p.first_head + head, 0)
    if p.mask.itemsize:
        plain_start, plain_stop = plain_keys(p, extents, n, head, i)
        before = clip(plain_start - j, 0, keys)
        after = clip(plain_stop - j, before, keys)
        for side in range(2):
            first, stop = (after, keys) if side else (0, before)
            rows, terms = scores + first * panel, mask_from(p, mask, n, head, i, j + first)
            if p.mask.row == 0:
                _mask_keys(p, rows, stop - first, terms)
            elif first < stop:
                _mask_pairs(p, rows, stop - first, min(panel, p.queries - i), terms, scratch + p.mask_at)
    if p.causal:
        for key in range(max(i + 1 - j, 0), keys):
            for column in range(0, panel, lanes(scores)):
                at = scores + (key * panel + column)
                store(at, where(_lane_numbers(scores) < j + key - i - column, HIDDEN, load(at)))
