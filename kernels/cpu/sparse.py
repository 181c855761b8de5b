"""Rows of a table, chosen by index: looking them up, and updating them.

An update gives each row to one *bucket*, by a hash of its number. A bucket is a work item, and takes its entries in
their given order. So duplicates apply in sequence, and the result does not depend on how many buckets there are.
"""

from collections.abc import Sequence

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.formulas.updates import Rule

from .copying import copy_run
from .jit.compiler import inline
from .jit.integers import ceil_div, clip
from .jit.memory import Doubles, Ints, Ptr, address_of, as_bytes, as_ints, call, is_narrow, itemsize, pointer_at
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .runtime.threads import get_num_threads
from .simd.vector import lanes, load_first, store_first
from .tuning import ITEM_WORK, ITEMS, LINE_BYTES, MISS_WORK, STREAM_BYTES
from .update import SUMMED, prefetch_row, rows_ahead, sparse_routine


@Kernel
def gather_rows(
    item: Item, count: int, width: int, per_item: int, table: Ptr, pitch: int, indices: Ints, out: Ptr
) -> None:
    first, stop, ahead = item.number * per_item, min((item.number + 1) * per_item, count), rows_ahead(table, width)
    for k in range(first - ahead, stop):
        if k + ahead < stop:
            prefetch_row(table + indices[k + ahead] * pitch, width)
        if k >= first:
            copy_run(table + indices[k] * pitch, out + k * width, width)


def shared_bytes(count: int, chunks: int, buckets: int, merged_row_bytes: int) -> int:
    """The shared memory of `scatter_rows`.

    It holds each chunk's bucket bounds and, for each entry, its place in the sorted chunk and two words in its bucket's
    list. Merging adds two slots of a hash table for each entry, and a row for every second one.
    """
    return 8 * (chunks * (buckets + 1) + (5 if merged_row_bytes else 3) * count) + count // 2 * merged_row_bytes


@inline
def _hashed(key: int, multiplier: int, size: int) -> int:
    """Hash a key to a number below `size`. No product overflows 63 bits."""
    return ((key & 0xFFFFFFFF) * multiplier & 0xFFFFFFFF) * min(size, 0x7FFFFFFF) >> 32


@inline
def _bucket(row: int, shift: int, buckets: int) -> int:
    return _hashed(row >> shift, 0x61C88647, buckets)


@inline
def _sort_chunk(indices: Ints, first: int, stop: int, shift: int, buckets: int, ends: Ints, places: Ints) -> None:
    """A stable counting sort. Bucket b gets `places[ends[b - 1] : ends[b]]`, and the first starts at `first`."""
    for b in range(buckets + 1):
        ends[b] = 0
    for k in range(first, stop):
        ends[_bucket(indices[k], shift, buckets) + 1] += 1
    ends[0] = first
    for b in range(buckets):
        ends[b + 1] += ends[b]
    for k in range(first, stop):
        b = _bucket(indices[k], shift, buckets)
        places[ends[b]] = k
        ends[b] += 1


@inline
def _add_rows(a: Ptr, b: Ptr, dest: Ptr, width: int) -> None:
    for i in range(0, width, lanes(dest)):
        store_first(dest + i, load_first(a + i, width - i) + load_first(b + i, width - i), width - i)


@inline
def _merge(entries: Ints, count: int, slots: Ints, grad: Ptr, sums: Ptr, width: int) -> int:
    """Sum duplicate rows of `grad` in `sums`, leaving one entry for each row. Returns the number of entries."""
    for i in range(2 * count):
        slots[i] = -1
    unique, free, mark = 0, sums, SUMMED if is_narrow(grad) else 0
    for k in range(count):
        row, gradient = entries[2 * k], entries[2 * k + 1]
        slot = _hashed(row, 0x2C1B3C6D, 2 * count)
        while slots[slot] >= 0 and entries[2 * slots[slot]] != row:
            slot = slot + 1 if slot + 1 < 2 * count else 0
        if slots[slot] < 0:
            slots[slot], entries[2 * unique], entries[2 * unique + 1] = unique, row, gradient
            unique += 1
            continue
        earlier = entries[2 * slots[slot] + 1]
        if address_of(sums) <= earlier < address_of(free):
            total = pointer_at(earlier - mark, sums)
            _add_rows(total, pointer_at(gradient, grad), total, width)
        else:
            _add_rows(pointer_at(earlier, grad), pointer_at(gradient, grad), free, width)
            entries[2 * slots[slot] + 1], free = address_of(free) + mark, free + width
    return unique


@Kernel
def scatter_rows(
    item: Item, routine: int, count: int, width: int, chunks: int, buckets: int, merge: int, arrays: Ints,
    factors: Doubles, indices: Ints, grad: Ptr, pitch: int,
) -> None:  # fmt: skip
    """Apply a sparse routine to the rows at `indices`. With `merge`, the gradients of a row are summed first.

    Phase 0 sorts each chunk of the indices by bucket, and phase 1 runs the buckets.
    """
    bounds = as_ints(item.shared)
    places = bounds + chunks * (buckets + 1)
    if item.phase == 0:
        shift = 4 if width * itemsize(item.shared) < LINE_BYTES else 0  # keep together the rows that share cache lines
        first, stop = count * item.number // chunks, count * (item.number + 1) // chunks
        _sort_chunk(indices, first, stop, shift, buckets, bounds + item.number * (buckets + 1), places)
        return
    bucket, before, listed = item.number, 0, 0  # the entries of the buckets before this one, and of this one
    for chunk in range(chunks if bucket else 0):
        before += bounds[chunk * (buckets + 1) + bucket - 1] - count * chunk // chunks
    entries = places + (count + 2 * before)
    for chunk in range(chunks):
        ends = bounds + chunk * (buckets + 1)
        for place in range(ends[bucket - 1] if bucket else count * chunk // chunks, ends[bucket]):
            k = places[place]
            entries[2 * listed], entries[2 * listed + 1] = indices[k], address_of(grad + k * pitch)
            listed += 1
    if merge:
        sums = pointer_at(address_of(places + 5 * count), item.shared) + before // 2 * width
        listed = _merge(entries, listed, places + (3 * count + 2 * before), grad, sums, width)
    call(routine, as_bytes(grad), as_bytes(grad), arrays, factors, entries, listed, width)


def _work(count: int, row_bytes: int) -> int:
    return count * (MISS_WORK + ceil_div(row_bytes, VECTOR_BYTES) * 8)


def gather(table: Array, indices: Array, y: Array) -> None:
    """`y = table[indices]`, for a row-major matrix y that is not empty, and a table whose rows are dense."""
    (count, width), size = y.shape, y.itemsize
    per_item = clip(STREAM_BYTES // (width * size), 1, 1024)
    schedule = Schedule(ceil_div(count, per_item), work=_work(count, width * size))
    gather_rows.add_step(y.dtype, schedule, count, width, per_item, table, table.strides[0] // size, indices, y)


def update_rows(rule: Rule, factors: Array, tables: Sequence[Array], grad: Array, indices: Array, merge: bool) -> None:
    """Apply a rule to some rows of a parameter and of its states. All rows are dense, and there is at least one."""
    count, size, threads = indices.size, widened(grad.dtype).itemsize, get_num_threads()
    width = grad.size // count
    work = _work(count, width * size) * len(tables)
    buckets = clip(work // ITEM_WORK, 1, 2 * threads if threads > 1 else 1)
    chunks = clip(count // 2048, 1, min(buckets, ITEMS))
    schedule = Schedule(
        chunks, buckets, shared_bytes=shared_bytes(count, chunks, buckets, merge * width * size), work=work
    )
    arrays = tuple(word for table in tables for word in (table, table.strides[0] // table.itemsize))
    routine = sparse_routine(rule).address(widened(grad.dtype), like=tables[0].dtype, g=grad.dtype)
    sizes = routine, count, width, chunks, buckets, merge
    scatter_rows.add_step(
        grad.dtype, schedule, *sizes, arrays, factors, indices, grad, grad.strides[0] // grad.itemsize
    )
