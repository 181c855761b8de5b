"""The forward pass. An item takes a block of one head's queries past the keys, block by block.

For each panel of queries, a block's scores go from the first product through the softmax into the second while they
are in L1. Where the queries make too few items, the keys are split too, and a second kernel merges the splits.
"""

from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, null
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

from .panels import (
    load_rows,
    multiply_panel,
    offset,
    pack_queries,
    scale_vectors,
    set_vectors,
    store_rows,
    unpack_queries,
)
from .plan import ROWS_AT_ONCE, Plan, Strides
from .scores import score_panel
from .softmax import Dropout, dropout_from, dropped, extend_softmax, finish_softmax, lowest, weight_of

_NOTED_BLOCKS = 1 << 16  # a thread's note has the number of its packed blocks below this, and whose they are above


@inline
def _packed_block(item: Item, p: Plan, k: Ptr, v: Ptr, source: int, number: int, keys: int) -> Ptr:
    """Pack a block of keys, and its values transposed, unless the thread's last item has left them in the scratch.

    `source` tells apart the heads and the splits, and `number` counts the blocks of a split. Returns the address to
    which `keys_at` and `values_at` are relative.
    """
    note, is_kept = scratch_note(item), p.kept_blocks * p.key_block == p.split_length
    block = item.scratch + (number * p.block_size if is_kept else 0)
    if not (is_kept and note[0] // _NOTED_BLOCKS == source and note[0] % _NOTED_BLOCKS > number):
        copy_block(k, p.k.row, 1, block + p.keys_at, p.features, 1, keys, p.features, 0)
        copy_block(v, 1, p.v.row, block + p.values_at, p.key_block, 1, p.value_features, keys, 0)
        note[0] = source * _NOTED_BLOCKS + number + 1
    return block


@inline
def _drop_weights(p: Plan, weights: Ptr, keys: int, dropout: Dropout) -> None:
    panel, row_length = p.panel, p.keys
    for i in range(0, panel, lanes(weights)):
        for key in range(0, keys, ROWS_AT_ONCE):
            at = weights + (key * panel + i)
            store_rows(at, panel, dropped(load_rows(at, panel), dropout, i * row_length + key, row_length))


@Kernel
def attend(
    item: Item, p: Plan, tables: Ints, q: Ptr, k: Ptr, v: Ptr, mask: Bytes, y: Ptr, logsumexp: Ptr, split_totals: Ptr,
    rows: int, scale: float, rate: float, random_key: int, random_start: int,
) -> None:  # fmt: skip
    """Set y and `logsumexp`, which has so many `rows`; or their copies for one split of the keys, and its totals."""
    scratch, panel, group, width = item.scratch, p.panel, p.heads // p.groups, p.value_features
    blocks = ceil_div(p.queries, p.query_block)
    rest, number = divmod(item.number, blocks)
    source, member = divmod(rest, group)
    rest, split = divmod(source, p.key_splits)
    n, g = divmod(rest, p.groups)
    head, first = g * group + member, (blocks - 1 - number) * p.query_block  # with `causal`, the longest item first
    count = min(p.query_block, p.queries - first)
    padded, dropout = round_up(count, panel), Dropout(rate, random_key, random_start)
    queries, sums, scores = scratch + p.queries_at, scratch + p.sums_at, scratch + p.scores_at
    maxima, totals = scratch + p.maxima_at, scratch + p.totals_at
    pack_queries(q + offset(p.q, 0, n, head, first), p.q.row, count, p.features, queries, panel)
    scale_vectors(queries, padded * p.features, scale)
    set_vectors(maxima, padded, lowest(q))
    set_vectors(totals, padded, 0.0)
    start = split * p.split_length
    stop = min(start + p.split_length, p.keys)
    if p.causal and start:  # some panels may see no key of this split
        set_vectors(sums, padded * width, 0.0)
    for j in range(start, min(stop, first + count) if p.causal else stop, p.key_block):
        keys, resumes = min(p.key_block, stop - j), int(j > start)
        k_rows, v_rows = k + offset(p.k, 0, n, g, j), v + offset(p.v, 0, n, g, j)
        block = _packed_block(item, p, k_rows, v_rows, source, (j - start) // p.key_block, keys)
        for at in range(0, count, panel):
            i, weighted = first + at, sums + at * width
            seen = min(keys, i + panel - j) if p.causal else keys
            if seen > 0:
                right = queries + at * p.features
                score_panel(scores, null(q), scratch, p, tables, right, block + p.keys_at, mask, n, head, i, j, seen)
                extend_softmax(scores, seen, panel, maxima + at, totals + at, weighted, width * resumes)
                if rate:
                    _drop_weights(p, scores, seen, dropout_from(dropout, p, n, head, i, j))
                multiply_panel(p, tables, p.weighting, block + p.values_at, width, seen, scores, weighted, resumes)
    row = split * rows + (n * p.heads + head) * p.queries + first
    for at in range(0, count, lanes(q)):
        factor = finish_softmax(load(maxima + at), load(totals + at), count - at, logsumexp, split_totals, row + at)
        factor *= 1 / (1 - rate)
        column = sums + (at // panel * panel * width + at % panel)
        for feature in range(0, width * panel, panel):
            store(column + feature, load(column + feature) * factor)
    unpack_queries(sums, panel, count, width, y + offset(p.y, split, n, head, first), p.y.row)


@Kernel
def merge_splits(
    item: Item, p: Plan, copies: Ptr, maxima: Ptr, totals: Ptr, rows: int, y: Ptr, strides: Strides, logsumexp: Ptr
) -> None:
    """Set y and `logsumexp` for one head's block of queries, from the dense results of the splits of the keys."""
    width, weights = p.value_features, item.scratch
    flat_head, number = divmod(item.number, ceil_div(p.queries, p.query_block))
    n, head = divmod(flat_head, p.heads)
    for i in range(number * p.query_block, min((number + 1) * p.query_block, p.queries)):
        row, maximum, total = flat_head * p.queries + i, splat(y, lowest(y)), splat(y, 0.0)
        for split in range(p.key_splits):
            maximum = at_least(maximum, maxima[split * rows + row])
        for split in range(p.key_splits):
            weight = weight_of(maxima[split * rows + row] - maximum) * totals[split * rows + row]
            weights[split] = first_lane(weight)
            total += weight
        factor, dest = finish_softmax(maximum, total, 1, logsumexp, null(y), row), y + offset(strides, 0, n, head, i)
        for at in range(0, width, lanes(y)):
            value = splat(y, 0.0)
            for split in range(p.key_splits):
                value = fma(load_first(copies + ((split * rows + row) * width + at), width - at), weights[split], value)
            store_first(dest + at, value * factor, width - at)
