"""The forward pass for one query or a few against many keys, as in decoding from a cache. It is bandwidth-bound.

Keys are read where they are, and the lanes of the scores are keys. An item takes a split of one head of keys, and all
the queries that share that head, so the cache is read once.
"""

from hotloop.kernels.cpu.copying import copy_block, pack_panels
from hotloop.kernels.cpu.gemm.dots import dot_width, multiply_columns
from hotloop.kernels.cpu.gemm.matvec import matvec
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, as_bytes, call, itemsize, null, prefetch, stored_like
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import (
    at_least,
    first_lane,
    fma,
    lane_max,
    lane_sum,
    lanes,
    load,
    splat,
    store,
)
from hotloop.kernels.cpu.tuning import LINE_BYTES

from .extents import mask_from
from .panels import add_product, copy_rows, lowest, offset, result_row, set_vectors, write_rows
from .plan import Plan
from .prefetching import clear_queue
from .scores import HIDDEN
from .softmax import Dropout, dropout_from, dropped, finish_softmax, weight_of

_KEYS_AHEAD = 16  # the hardware prefetcher does not follow rows that are far apart


@inline
def _prefetch_rows(rows: Ptr, pitch: int, count: int, width: int) -> None:
    for row in range(count):
        for at in range(0, width, LINE_BYTES // itemsize(rows)):
            prefetch(rows + (row * pitch + at))


@inline
def _adjust_scores(p: Plan, scores: Ptr, mask: Ptr, n: int, head: int, i: int, j: int, keys: int) -> None:
    """Apply the formula and the masks to one query's scores, and hide the rest of their last vector."""
    padded = round_up(keys, lanes(scores))
    if p.formula:
        call(p.formula, scores, null(scores), 1, padded, i, j, head, 1)
    terms, step = mask_from(p, mask, n, head, i, j), p.mask.column
    if p.mask.itemsize == 1:
        for key in range(keys):
            if not as_bytes(terms)[key * step]:
                scores[key] = HIDDEN
    elif p.mask.itemsize:
        copy_block(terms, 0, step, scores, 0, 1, 1, keys, 1)
    for key in range(max(min(keys, i + 1 - j), 0) if p.causal else keys, padded):
        scores[key] = HIDDEN


@inline
def _extend_softmax(scores: Ptr, keys: int, maximum: Ptr, total: Ptr, sums: Ptr, width: int, dropout: Dropout) -> None:
    """Turn one query's scores into weights. Its maximum is in every lane, and its total is spread over the lanes."""
    largest, added = load(maximum), splat(scores, 0.0)
    for key in range(0, keys, lanes(scores)):
        largest = at_least(largest, load(scores + key))
    largest = splat(scores, lane_max(largest))
    for key in range(0, keys, lanes(scores)):
        weights = weight_of(load(scores + key) - largest)
        added += weights
        store(scores + key, dropped(weights, dropout, key, 1) if dropout.rate else weights)
    shrinkage = weight_of(load(maximum) - largest)
    store(maximum, largest)
    store(total, fma(load(total), shrinkage, added))
    for at in range(0, width, lanes(sums)):
        store(sums + at, load(sums + at) * shrinkage)


@Kernel
def attend_few(
    item: Item, p: Plan, tables: Ints, q: Ptr, k: Ptr, v: Ptr, mask: Bytes, like: Ptr, y: Bytes, logsumexp: Ptr,
    split_totals: Ptr, rows: int, scale: float, rate: float, random_key: int, random_start: int,
) -> None:  # fmt: skip
    """Set y and `logsumexp`, which has so many `rows`; or their copies for one split of the keys, and its totals."""
    scratch, step, count, group, width = item.scratch, lanes(q), p.query_block, p.heads // p.groups, p.value_features
    rest, g = divmod(item.number, p.groups)
    n, split = divmod(rest, p.key_splits)
    pitch, dropout = round_up(width, step), Dropout(rate, random_key, random_start)
    queries, sums, scores = scratch + p.queries_at, scratch + p.sums_at, scratch + p.scores_at
    maxima, totals, values = scratch + p.maxima_at, scratch + p.totals_at, scratch + p.values_at
    for member in range(group):
        source, dest = q + offset(p.q, 0, n, g * group + member, 0), queries + member * p.queries * p.features
        copy_rows(source, p.q.row, dest, p.features, p.queries, p.features, scale, 0)
    set_vectors(maxima, count * step, lowest(maxima))
    set_vectors(totals, count * step, 0.0)
    set_vectors(sums, count * pitch, 0.0)
    clear_queue(scratch)
    stop = min((split + 1) * p.split_length, p.keys, p.queries if p.causal else p.keys)
    for j in range(split * p.split_length, stop, p.key_block):
        keys, k_rows, v_rows = min(p.key_block, stop - j), k + offset(p.k, 0, n, g, j), v + offset(p.v, 0, n, g, j)
        for key in range(0, keys, dot_width(q)):
            _prefetch_rows(k_rows + (key + _KEYS_AHEAD) * p.k.row, p.k.row, dot_width(q), p.features)
            _prefetch_rows(v_rows + key * p.v.row, p.v.row, dot_width(q), width)
            right, table = k_rows + key * p.k.row, tables + p.scoring.rows
            multiply_columns(queries, table, count, p.features, right, p.k.row, keys - key, scores + key)
        for row in range(count):
            head, i, weights = g * group + row // p.queries, row % p.queries, scores + row * p.key_block
            _adjust_scores(p, weights, stored_like(mask, like), n, head, i, j, keys)
            noise = dropout_from(dropout, p, n, head, i, j)
            _extend_softmax(weights, keys, maxima + row * step, totals + row * step, sums + row * pitch, width, noise)
        if count == 1:
            matvec(scores, keys, v_rows, p.v.row, 1, width, values)
            copy_block(values, 0, 1, sums, 0, 1, 1, pitch, 1)
        else:
            pack_panels(v_rows, p.v.row, 1, keys, width, values, keys, 0)
            add_product(scratch, p, tables, p.weighting, scores, 0, count, 0, keys, values, sums, pitch)
    first_row = split * rows + (n * p.groups + g) * count
    for row in range(count):
        maximum, total = load(maxima + row * step), splat(totals, lane_sum(load(totals + row * step)))
        factor = finish_softmax(maximum, total, 1, logsumexp, split_totals, first_row + row) * (1 / (1 - rate))
        result = result_row(y, p.y, split, n, g * group + row // p.queries, row % p.queries)
        write_rows(sums + row * pitch, pitch, 1, width, first_lane(factor), result, p.y, q, 0)
