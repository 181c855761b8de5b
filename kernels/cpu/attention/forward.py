"""The forward pass. An item takes a block of one head's queries past the keys, block by block.

For each panel of queries, a block's scores go from the first product through the softmax into the second while they
are in L1. Where the queries make too few items, the keys are split too, and a second kernel merges the splits.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, address_of, null, stored_like
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, scratch_note
from hotloop.kernels.cpu.simd.vector import (
    at_least,
    first_lane,
    fma,
    lanes,
    load,
    load_first,
    splat,
    store,
    store_first,
)

from .extents import seen_keys
from .panels import (
    copy_rows,
    enqueue_result,
    load_rows,
    lowest,
    multiply_panel,
    offset,
    pack_queries,
    result_row,
    set_vectors,
    store_rows,
    transpose,
    write_panels,
)
from .plan import ROWS_AT_ONCE, Plan, Strides
from .prefetching import clear_queue, enqueue
from .scores import score_panel
from .softmax import Dropout, dropout_from, dropped, extend_softmax, finish_softmax, weight_of

_NOTED_BLOCKS = 1 << 16  # a thread's note has the number of its packed blocks below this, and whose they are above


class _Place(NamedTuple):
    """An item's block of queries, and its keys."""

    n: int
    head: int
    g: int
    split: int
    source: int  # a number for the head of keys and the split
    first: int
    size: int
    start: int  # the first key of the split


@inline
def _place_of(p: Plan, number: int) -> _Place:
    blocks, group = ceil_div(p.queries, p.query_block), p.heads // p.groups
    rest, block = divmod(number, blocks)
    source, member = divmod(rest, group)
    rest, split = divmod(source, p.key_splits)
    n, g = divmod(rest, p.groups)
    first, start = (blocks - 1 - block) * p.query_block, split * p.split_length  # with `causal`, the longest goes first
    return _Place(n, g * group + member, g, split, source, first, min(p.query_block, p.queries - first), start)


@inline
def _is_packed(item: Item, p: Plan, place: _Place, j: int) -> bool:
    """Whether an earlier item of this thread has left the block of keys from `j` on in the scratch."""
    source, blocks = divmod(scratch_note(item)[0], _NOTED_BLOCKS)
    is_kept = p.kept_blocks * p.key_block == p.split_length
    return is_kept and source == place.source and j - place.start < blocks * p.key_block


@inline
def _packed_block(item: Item, p: Plan, k: Ptr, v: Ptr, scale: float, place: _Place, j: int) -> Ptr:
    """Pack a block of keys, scaled, and of values, transposed. Returns the address for `keys_at` and `values_at`."""
    number, keys = (j - place.start) // p.key_block, min(p.key_block, p.keys - j)
    block = item.scratch + number % p.kept_blocks * p.block_size
    if not _is_packed(item, p, place, j):
        k, v = k + offset(p.k, 0, place.n, place.g, j), v + offset(p.v, 0, place.n, place.g, j)
        copy_rows(k, p.k.row, block + p.keys_at, p.features, keys, p.features, scale, 0)
        transpose(v, p.v.row, block + p.values_at, p.transposed_pitch, keys, p.value_features)
        scratch_note(item)[0] = place.source * _NOTED_BLOCKS + number + 1
    return block


@inline
def _enqueue_keys(item: Item, p: Plan, k: Ptr, v: Ptr, place: _Place, j: int) -> None:
    if not _is_packed(item, p, place, j):
        keys = min(p.key_block, p.keys - j)
        enqueue(item.scratch, k + offset(p.k, 0, place.n, place.g, j), keys, p.features, p.k.row)
        enqueue(item.scratch, v + offset(p.v, 0, place.n, place.g, j), keys, p.value_features, p.v.row)


@inline
def _look_ahead(item: Item, p: Plan, q: Ptr, k: Ptr, v: Ptr, y: Bytes, place: _Place, j: int, stop: int) -> None:
    """Queue what follows the block of keys from `j` on: the next block; and near the end, y and the next item."""
    scratch, left = item.scratch, ceil_div(stop - j, p.key_block)
    if left > 1:
        clear_queue(scratch)
        _enqueue_keys(item, p, k, v, place, j + p.key_block)
    if left == 2 or (left == 1 and j == place.start):
        result = result_row(y, p.y, place.split, place.n, place.head, place.first)
        enqueue_result(scratch, result, p.y, place.size, p.value_features)
        after = _place_of(p, item.number + 1)
        enqueue(scratch, q + offset(p.q, 0, after.n, after.head, after.first), after.size, p.features, p.q.row)
        _enqueue_keys(item, p, k, v, after, after.start)


@inline
def _drop_weights(p: Plan, weights: Ptr, keys: int, dropout: Dropout) -> None:
    panel, row_length = p.panel, p.keys
    for i in range(0, panel, lanes(weights)):
        for key in range(0, keys, ROWS_AT_ONCE):
            at = weights + (key * panel + i)
            store_rows(at, panel, dropped(load_rows(at, panel), dropout, i * row_length + key, row_length))


@Kernel
def attend(
    item: Item, p: Plan, tables: Ints, q: Ptr, k: Ptr, v: Ptr, mask: Bytes, like: Ptr, extents: Ints, y: Bytes,
    logsumexp: Ptr, split_totals: Ptr, rows: int, scale: float, rate: float, random_key: int, random_start: int,
) -> None:  # fmt: skip
    """Set y and `logsumexp`, which has so many `rows`; or their copies for one split of the keys, and its totals."""
    scratch, panel, width, place = item.scratch, p.panel, p.value_features, _place_of(p, item.number)
    n, head, _, split, _, first, count, start = place
    padded, dropout, terms = round_up(count, panel), Dropout(rate, random_key, random_start), stored_like(mask, like)
    queries, sums, scores = scratch + p.queries_at, scratch + p.sums_at, scratch + p.scores_at
    maxima, totals = scratch + p.maxima_at, scratch + p.totals_at
    pack_queries(q + offset(p.q, 0, n, head, first), p.q.row, count, p.features, queries, panel)
    set_vectors(maxima, padded, lowest(maxima))
    set_vectors(totals, padded, 0.0)
    clear_queue(scratch)
    may_skip_start = address_of(extents) != 0 or (p.causal != 0 and start > 0)  # or else the first block sets the sums
    if may_skip_start:
        set_vectors(sums, padded * width, 0.0)
    stop = min(start + p.split_length, seen_keys(p, extents, n, head, first, count)[1])
    for j in range(start, stop, p.key_block):
        block, add = _packed_block(item, p, k, v, scale, place, j), int(may_skip_start or j > start)
        if p.prefetches:
            _look_ahead(item, p, q, k, v, y, place, j, stop)
        for at in range(0, count, panel):
            i, weighted, right = first + at, sums + at * width, queries + at * p.features
            low, high = seen_keys(p, extents, n, head, i, panel)
            low = max(low, j)
            keys = min(high, j + p.key_block, stop) - low
            if keys > 0:
                left, values = block + (p.keys_at + (low - j) * p.features), block + (p.values_at + low - j)
                score_panel(scores, null(sums), scratch, p, tables, right, left, terms, extents, n, head, i, low, keys)
                extend_softmax(scores, keys, panel, maxima + at, totals + at, weighted, width * add)
                if rate:
                    _drop_weights(p, scores, keys, dropout_from(dropout, p, n, head, i, low))
                multiply_panel(scratch, p, tables, p.weighting, values, width, keys, scores, weighted, add)
    row = split * rows + (n * p.heads + head) * p.queries + first
    for at in range(0, count, lanes(sums)):
        factor = finish_softmax(load(maxima + at), load(totals + at), count - at, logsumexp, split_totals, row + at)
        factor *= 1 / (1 - rate)
        column = sums + (at // panel * panel * width + at % panel)
        for feature in range(0, width * panel, panel):
            store(column + feature, load(column + feature) * factor)
    write_panels(sums, panel, count, width, result_row(y, p.y, split, n, head, first), p.y, q)


@Kernel
def merge_splits(
    item: Item, p: Plan, copies: Ptr, maxima: Ptr, totals: Ptr, rows: int, y: Ptr, strides: Strides, logsumexp: Ptr
) -> None:
    """Set y and `logsumexp` for one head's block of queries, from the dense results of the splits of the keys."""
    width, weights = p.value_features, item.scratch
    flat_head, number = divmod(item.number, ceil_div(p.queries, p.query_block))
    n, head = divmod(flat_head, p.heads)
    for i in range(number * p.query_block, min((number + 1) * p.query_block, p.queries)):
        row, maximum, total = flat_head * p.queries + i, splat(maxima, lowest(maxima)), splat(totals, 0.0)
        for split in range(p.key_splits):
            maximum = at_least(maximum, maxima[split * rows + row])
        for split in range(p.key_splits):
            weight = weight_of(maxima[split * rows + row] - maximum) * totals[split * rows + row]
            weights[split] = first_lane(weight)
            total += weight
        factor = finish_softmax(maximum, total, 1, logsumexp, null(totals), row)
        dest = y + offset(strides, 0, n, head, i)
        for at in range(0, width, lanes(y)):
            value = splat(copies, 0.0)
            for split in range(p.key_splits):
                value = fma(load_first(copies + ((split * rows + row) * width + at), width - at), weights[split], value)
            store_first(dest + at, value * factor, width - at)
