"""The routines of optimisers' update rules, and the multi-tensor kernel that runs them. They are bandwidth-bound.

A routine finds the parameter and its states through `arrays`, which holds each one's address and row pitch. Its
gradient may be of 16 bits, and is then widened as it is loaded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.core.devices import Array
from hotloop.kernels.formulas.updates import Rule

from .copying import stream_span
from .jit.compiler import Routine, inline
from .jit.integers import ceil_div, clip
from .jit.memory import Doubles, Ints, Ptr, as_ints, call, is_narrow, itemsize, pointer_at, prefetch, wide_or_null
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.formulas import Ptrs, Vecs, compiled, for_each, rows_at, specialised, splat_each
from .simd.vector import Vec, first_lane, lanes, load_first, splat, store_first
from .tuning import LINE_BYTES, SCATTERED_LINES, STREAM_BYTES

# A tensor's row in the table: its gradient's address, its size, its routine, its factors' address and its `arrays`.
MOST_ARRAYS = 4
_GRADIENT, _SIZE, _ROUTINE, _FACTORS, _ARRAYS = range(5)
_ROW_WORDS = _ARRAYS + 2 * MOST_ARRAYS
SUMMED = 1  # among 16-bit gradients, this is added to the address of a row that is a float32 sum of several


@inline
def _load(pointer: Ptr, i: int, n: int) -> Vec:
    """A table of single values needs no mask."""
    return splat(pointer, pointer[i]) if n == 1 else load_first(pointer + i, n)


def _store(pointer: Ptr, value: Vec, i: int, n: int) -> None:
    if n == 1:
        pointer[i] = first_lane(value)
    else:
        store_first(pointer + i, value, n)


@inline
def prefetch_row(row: Ptr, width: int) -> None:
    """Prefetch the start of a row. The hardware prefetcher follows a long one by itself."""
    reach = min(width, SCATTERED_LINES * LINE_BYTES // itemsize(row))
    for i in range(0, reach, LINE_BYTES // itemsize(row)):
        prefetch(row + i)
    prefetch(row + (reach - 1))


@inline
def rows_ahead(like: Ptr, width: int) -> int:
    return clip(SCATTERED_LINES // ceil_div(width * itemsize(like), LINE_BYTES), 1, SCATTERED_LINES)


_load_each, _store_each = for_each(lambda pointer, i, n: _load(pointer, i, n)), for_each(_store)
_prefetch_each = for_each(lambda row, width: prefetch_row(row, width))


def _runner(source: str) -> Callable[[Ptr, Ptrs, Vecs, int], None]:
    formula = compiled(source)

    @inline
    def one(g: Ptr, arrays: Ptrs, factors: Vecs, i: int, n: int) -> None:
        _store_each(arrays, formula((_load(g, i, n),) + _load_each(arrays, i, n) + factors), i, n)  # noqa: RUF005

    @inline
    def run(g: Ptr, arrays: Ptrs, factors: Vecs, count: int) -> None:
        whole = count - count % lanes(g)
        for i in range(0, whole, lanes(g)):
            one(g, arrays, factors, i, lanes(g))
        if whole < count:
            one(g, arrays, factors, whole, count - whole)

    return run


@functools.cache
def dense_routine(rule: Rule) -> Routine:
    """The routine that applies a rule to `count` contiguous elements from `first` on."""
    run, array_count, factor_count = _runner(rule.source), 1 + len(rule.states), len(rule.names)

    def dense(g: Ptr, arrays: Ints, factors: Doubles, first: int, count: int) -> None:
        like = wide_or_null(g)
        run(g + first, rows_at(like, arrays, first, array_count), splat_each(like, factors, factor_count), count)

    return specialised(Routine, dense, f"{rule.name}_dense", rule.source, array_count, factor_count)


@functools.cache
def sparse_routine(rule: Rule) -> Routine:
    """The routine that applies a rule to `entries` in turn, each a row's number and the address of its gradient.

    `like` and `g` give only the types of the arrays and of the gradients.
    """
    run, array_count, factor_count = _runner(rule.source), 1 + len(rule.states), len(rule.names)

    def sparse(like: Ptr, g: Ptr, arrays: Ints, factors: Doubles, entries: Ints, count: int, width: int) -> None:
        vectors, ahead = splat_each(like, factors, factor_count), rows_ahead(like, width)
        for k in range(-ahead, count):
            if k + ahead < count:
                _prefetch_each(rows_at(like, arrays, entries[2 * (k + ahead)], array_count), width)
                prefetch_row(pointer_at(entries[2 * (k + ahead) + 1], g), width)
            if k >= 0:
                rows, gradient = rows_at(like, arrays, entries[2 * k], array_count), entries[2 * k + 1]
                if is_narrow(g) and gradient & SUMMED:
                    run(pointer_at(gradient - SUMMED, wide_or_null(g)), rows, vectors, width)
                else:
                    run(pointer_at(gradient, g), rows, vectors, width)

    return specialised(Routine, sparse, f"{rule.name}_sparse", rule.source, array_count, factor_count)


@Kernel
def update_all(item: Item, table: Ints, tensors: int) -> None:
    """Update many tensors as one long vector. An item of phase 1 is a stretch of it, so small tensors share an item.

    Phase 0 leaves in shared memory where each tensor starts, and where the last ends.
    """
    starts = as_ints(item.shared)
    if item.phase == 0:
        starts[0] = 0
        for i in range(tensors):
            starts[i + 1] = starts[i] + table[i * _ROW_WORDS + _SIZE]
        return
    position, length = stream_span(item, starts[tensors])
    stop = position + length
    low, high = 0, tensors - 1
    while low < high:  # find the first tensor that ends after `position`
        middle = (low + high) // 2
        low, high = (low, middle) if starts[middle + 1] > position else (middle + 1, high)
    while position < stop:
        row, end = table + low * _ROW_WORDS, min(starts[low + 1], stop)
        call(row[_ROUTINE], row[_GRADIENT], row + _ARRAYS, row[_FACTORS], position - starts[low], end - position)
        position, low = end, low + 1


def update(groups: Sequence[tuple[Rule, Array, Sequence[Sequence[Array]]]]) -> None:
    """Plan one launch for all groups: each a rule, its packed factors, and tensors (gradient, parameter, states).

    The factors are on the host. The arrays of a tensor are dense in one order. All have one dtype, but for any 16-bit
    gradients of float32 parameters.
    """
    table, nbytes, count = list[Any](), 0, 0
    for rule, factors, tensors in groups:
        for grad, *arrays in tensors:
            parameter = arrays[0]
            table += grad, grad.size, dense_routine(rule).address(parameter.dtype, g=grad.dtype), factors
            for array in (*arrays, *[None] * (MOST_ARRAYS - len(arrays))):
                table += array, 1  # a row pitch of one element
            nbytes, count = nbytes + parameter.nbytes, count + 1
    schedule = Schedule(
        1, ceil_div(nbytes, STREAM_BYTES), shared_bytes=8 * (count + 1), work=nbytes // VECTOR_BYTES * 24
    )
    update_all.add_step(parameter.dtype, schedule, tuple(table), count)
