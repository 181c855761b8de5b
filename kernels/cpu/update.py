"""An update rule's routines, and the kernel that steps many tensors in one launch. Memory bandwidth bounds them.

A routine finds the parameter and its states through `arrays`, which holds each one's address and row pitch.
"""

from collections.abc import Callable

from .copy import stream_span
from .jit.compiler import Routine, inline
from .jit.integers import ceil_div, clip
from .jit.memory import Doubles, Ints, Ptr, as_doubles, as_ints, call, itemsize, pointer_at, prefetch
from .runtime.launcher import Item, Kernel
from .simd.formulas import Ptrs, Vecs, compiled, for_each, rows_at, specialised, splat_each
from .simd.vector import Vec, first_lane, lanes, load_first, splat, store_first
from .tuning import LINE_BYTES, SCATTERED_LINES

# A tensor's row in the table: its gradient's address, its size, its routine, its `arrays` and its factors.
MOST_ARRAYS, FACTOR_WORDS = 4, 12
_GRADIENT, _SIZE, _ROUTINE, _ARRAYS = range(4)
_FACTORS = _ARRAYS + 2 * MOST_ARRAYS
_ROW_WORDS = _FACTORS + FACTOR_WORDS


@inline
def _load(pointer: Ptr, i: int, n: int) -> Vec:
    return (
        splat(pointer, pointer[i]) if n == 1 else load_first(pointer + i, n)
    )  # a table of single values needs no mask


def _store(pointer: Ptr, value: Vec, i: int, n: int) -> None:
    if n == 1:
        pointer[i] = first_lane(value)
    else:
        store_first(pointer + i, value, n)


@inline
def prefetch_row(row: Ptr, width: int) -> None:
    """Ask for the start of a row. The hardware follows a long one by itself."""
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


def dense_routine(name: str, source: str, array_count: int, factor_count: int) -> Routine:
    """From the formula `(g, *arrays, *factors) -> arrays`. It updates `count` elements from `first` on."""
    run = _runner(source)

    def dense(g: Ptr, arrays: Ints, factors: Doubles, first: int, count: int) -> None:
        run(g + first, rows_at(g, arrays, first, array_count), splat_each(g, factors, factor_count), count)

    return specialised(Routine, dense, f"{name}_dense", source, array_count, factor_count)


def sparse_routine(name: str, source: str, array_count: int, factor_count: int) -> Routine:
    """From the same formula. It applies `entries` in turn, each a row's number and the address of its gradient."""
    run = _runner(source)

    def sparse(like: Ptr, arrays: Ints, factors: Doubles, entries: Ints, count: int, width: int) -> None:
        vectors, ahead = splat_each(like, factors, factor_count), rows_ahead(like, width)
        for k in range(-ahead, count):
            if k + ahead < count:
                _prefetch_each(rows_at(like, arrays, entries[2 * (k + ahead)], array_count), width)
                prefetch_row(pointer_at(entries[2 * (k + ahead) + 1], like), width)
            if k >= 0:
                rows = rows_at(like, arrays, entries[2 * k], array_count)
                run(pointer_at(entries[2 * k + 1], like), rows, vectors, width)

    return specialised(Routine, sparse, f"{name}_sparse", source, array_count, factor_count)


@Kernel
def update(item: Item, table: Ints, tensors: int) -> None:
    """The tensors are taken as one long vector, and an item of phase 1 is a stretch of it, so small ones share an item.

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
        call(
            row[_ROUTINE],
            row[_GRADIENT],
            row + _ARRAYS,
            as_doubles(row + _FACTORS),
            position - starts[low],
            end - position,
        )
        position, low = end, low + 1
