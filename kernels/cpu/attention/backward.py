"""The backward pass, in five products for each pair of a block of queries and a block of keys.

    scores = q @ k.T                      weights = exp(scores - logsumexp)
    gradients = weights * (dy @ v.T - delta), where a query's delta is the dot product of its y and dy
    dq += gradients @ k                   dk += gradients.T @ q                   dv += weights.T @ dy

An item takes one head of keys with all its queries. Where those are too few, a head's blocks of keys and its blocks of
queries are each dealt to some *parts*. In iteration t, an item pairs part i of the keys with part i + t of the queries,
so no two items add to the same rows, and each sum has a fixed order.

A y of 16 bits is too coarse for the deltas. They are then the sums of `weights * (dy @ v.T)` over the keys. Where one
block holds all the keys, a panel has those terms at hand. Otherwise phase 0 computes them, in two further products.
"""

from typing import NamedTuple

from hotloop.kernels.cpu.copying import pack_panels
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, address_of, is_narrow, stored_like
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import (
    Vec,
    at_least,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    lanes,
    load,
    load_first,
    splat,
    store,
    weighted,
    where,
)
from hotloop.kernels.cpu.simd.vmath import log
from hotloop.kernels.cpu.tuning import TILE_ROWS
from hotloop.kernels.formulas.attention import COARSE_LOGSUMEXP

from .extents import seen_keys
from .panels import (
    add_product,
    copy_rows,
    enqueue_result,
    load_rows,
    lowest,
    multiply_panel,
    offset,
    pack_queries,
    registers_of,
    result_row,
    set_vectors,
    store_rows,
    transpose,
    write_panels,
    write_rows,
)
from .plan import KEY_MULTIPLE, QUERY_STATISTICS, ROWS_AT_ONCE, BackwardPlan, Plan
from .prefetching import clear_queue, enqueue
from .scores import HIDDEN, score_panel
from .softmax import Dropout, dropout_from, dropped, extend_softmax, weight_of


class _Operands(NamedTuple):
    """The kernel's arguments. A gradient that is not needed is null."""

    tables: Ints
    dy: Ptr
    q: Ptr
    k: Ptr
    v: Ptr
    mask: Ptr
    extents: Ints
    y: Ptr
    dq: Bytes
    dk: Bytes
    dv: Bytes
    dmask: Bytes
    scale: float
    dropout: Dropout


class _Queries(NamedTuple):
    """A block of one head's queries."""

    n: int
    head: int
    first: int
    size: int


class _Place(NamedTuple):
    """An item's head of keys, and its two parts."""

    n: int
    g: int
    key_split: int
    query_split: int
    start: int  # its first key
    query_part: int  # the number of its first block of queries


@inline
def _key_step(p: Plan, b: BackwardPlan) -> int:
    """The distance between a part's blocks of keys."""
    return p.key_splits * b.parts * p.key_block


@inline
def _query_block(p: Plan, n: int, g: int, number: int) -> _Queries:
    """The blocks are counted through the heads of queries, from the first that uses head `g` of the keys."""
    member, block = divmod(number, ceil_div(p.queries, p.query_block))
    first = block * p.query_block
    return _Queries(n, g * (p.heads // p.groups) + member, first, min(p.query_block, p.queries - first))


@inline
def _maxima_of(item: Item, p: Plan, b: BackwardPlan, queries: _Queries) -> Ptr:
    """Where phase 0 leaves what is subtracted from these queries' scores. A second term lies `padded_queries` on."""
    return item.shared + (QUERY_STATISTICS * (queries.n * p.heads + queries.head) * b.padded_queries + queries.first)


@inline
def _deltas_of(item: Item, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries) -> Ptr:
    """Where these queries' deltas are. Those that phase 0 computes follow the two terms of their `logsumexp`."""
    if is_narrow(given.y) and p.key_block < p.keys:
        return _maxima_of(item, p, b, queries) + 2 * b.padded_queries
    return item.scratch + b.deltas_at


@inline
def _measure_again(item: Item, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries, at: int) -> None:
    """Take the softmax of a panel of queries over all keys, for their maxima and the logarithms of their totals."""
    scratch, panel, n, head, i = item.scratch, p.panel, queries.n, queries.head, queries.first + at
    packed, keys, scores = scratch + p.queries_at, scratch + p.keys_at, scratch + p.scores_at
    maxima = _maxima_of(item, p, b, queries) + at
    totals, g = maxima + b.padded_queries, head // (p.heads // p.groups)
    pack_queries(given.q + offset(p.q, 0, n, head, i), p.q.row, min(panel, p.queries - i), p.features, packed, panel)
    set_vectors(maxima, panel, lowest(maxima))
    slopes, mask, extents = scratch + b.slopes_at, given.mask, given.extents
    start, stop = seen_keys(p, extents, n, head, i, panel)
    for j in range(start, stop, p.key_block):
        count = min(p.key_block, stop - j)
        copy_rows(given.k + offset(p.k, 0, n, g, j), p.k.row, keys, p.features, count, p.features, given.scale, 0)
        score_panel(scores, slopes, scratch, p, given.tables, packed, keys, mask, extents, n, head, i, j, count)
        extend_softmax(scores, count, panel, maxima, totals, scores, 0)
    for lane in range(0, panel, lanes(totals)):
        store(totals + lane, log(at_least(load(totals + lane), 1.0)))


@inline
def _split_logsumexp(item: Item, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries, logsumexp: Ptr) -> None:
    """Write each `logsumexp` of a block as two terms: itself and zero, unless rounding has made it too coarse."""
    source = logsumexp + ((queries.n * p.heads + queries.head) * p.queries + queries.first)
    maxima = _maxima_of(item, p, b, queries)
    for at in range(0, queries.size, p.panel):
        largest = splat(source, 0.0)
        for i in range(at, at + p.panel, lanes(source)):
            value = load_first(source + i, queries.size - i) if i < queries.size else splat(source, 0.0)
            value = where(value == HIDDEN, 0.0, value)
            store(maxima + i, value)
            store(maxima + (b.padded_queries + i), splat(source, 0.0))
            largest = at_least(largest, abs(value))
        if lane_max(largest) > COARSE_LOGSUMEXP:
            _measure_again(item, p, b, given, queries, at)


@inline
def _extend_deltas(
    p: Plan, scores: Ptr, gradients: Ptr, keys: int, maxima: Ptr, logarithms: Ptr, deltas: Ptr, totals: Ptr,
    dropout: Dropout,
) -> None:  # fmt: skip
    """Turn a panel of scores into weights. Add those to `totals`, and their products with `gradients` to `deltas`."""
    panel, row_length, spare = p.panel, p.keys, (round_up(keys, ROWS_AT_ONCE) - keys) * p.panel
    set_vectors(scores + keys * panel, spare, HIDDEN)
    set_vectors(gradients + keys * panel, spare, 0.0)
    for i in range(0, panel, lanes(scores)):
        maximum, logarithm = load_rows(maxima + i, 0), load_rows(logarithms + i, 0)
        delta = total = splat(scores, 0.0)
        for key in range(0, keys, ROWS_AT_ONCE):
            score = scores + (key * panel + i)
            weights = weight_of(load_rows(score, panel) - maximum - logarithm)
            store_rows(score, panel, weights)
            total += _sum_of_rows(weights)
            if dropout.rate:
                weights = dropped(weights, dropout, i * row_length + key, row_length)
            delta += _sum_of_rows(weights * load_rows(gradients + (key * panel + i), panel))
        store(deltas + i, load(deltas + i) + delta)
        store(totals + i, load(totals + i) + total)


@inline
def _sum_of_rows(wide: Vec) -> Vec:
    a, b, c, d = registers_of(wide)
    return (a + b) + (c + d)


@inline
def _finish_deltas(deltas: Ptr, totals: Ptr, count: int, rate: float) -> None:
    """Divide by the totals, which differ from 1 by the rounding error of `logsumexp`, and by the share that is kept."""
    for i in range(0, count, lanes(deltas)):
        total = load(totals + i)
        store(deltas + i, where(total == 0.0, 0.0, load(deltas + i) / (total * (1 - rate))))


@inline
def _enqueue_keys(scratch: Ptr, p: Plan, given: _Operands, n: int, g: int, j: int, keys: int) -> None:
    enqueue(scratch, given.k + offset(p.k, 0, n, g, j), keys, p.features, p.k.row)
    enqueue(scratch, given.v + offset(p.v, 0, n, g, j), keys, p.value_features, p.v.row)


@inline
def _sum_deltas(item: Item, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries) -> None:
    """Take a block of queries past all the keys, for its deltas."""
    n, head, first, count = queries
    scratch, panel, width, g = item.scratch, p.panel, p.value_features, head // (p.heads // p.groups)
    maxima, deltas = _maxima_of(item, p, b, queries), _deltas_of(item, p, b, given, queries)
    scores, gradients, totals = scratch + p.scores_at, scratch + b.gradients_at, scratch + p.totals_at
    pack_queries(given.q + offset(p.q, 0, n, head, first), p.q.row, count, p.features, scratch + p.queries_at, panel)
    pack_queries(given.dy + offset(b.dy, 0, n, head, first), b.dy.row, count, width, scratch + b.dy_at, panel)
    set_vectors(deltas, round_up(count, panel), 0.0)
    set_vectors(totals, round_up(count, panel), 0.0)
    start, stop = seen_keys(p, given.extents, n, head, first, count)
    for j in range(start, stop, p.key_block):
        end = min(j + p.key_block, stop)
        _copy_keys(p, given, n, g, j, end - j, scratch)
        if p.prefetches:
            clear_queue(scratch)
            _enqueue_keys(scratch, p, given, n, g, end, min(p.key_block, stop - end))
        for at in range(0, count, panel):
            keys = min(seen_keys(p, given.extents, n, head, first + at, panel)[1], end) - j
            if keys > 0:
                _multiply_by_keys(scratch, p, b, given, queries, at, scratch, j, 0, keys, scores, gradients)
                dropout, terms = dropout_from(given.dropout, p, n, head, first + at, j), maxima + at
                logarithms = terms + b.padded_queries
                _extend_deltas(p, scores, gradients, keys, terms, logarithms, deltas + at, totals + at, dropout)
    _finish_deltas(deltas, totals, count, given.dropout.rate)


@inline
def _copy_keys(p: Plan, given: _Operands, n: int, g: int, j: int, keys: int, block: Ptr) -> None:
    """Copy a block of k, scaled, and of v."""
    k, v = given.k + offset(p.k, 0, n, g, j), given.v + offset(p.v, 0, n, g, j)
    copy_rows(k, p.k.row, block + p.keys_at, p.features, keys, p.features, given.scale, 0)
    copy_rows(v, p.v.row, block + p.values_at, p.value_features, keys, p.value_features, 1.0, 0)


@inline
def _multiply_by_keys(
    scratch: Ptr, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries, at: int, block: Ptr, j: int, top: int,
    keys: int, scores: Ptr, gradients: Ptr,
) -> None:  # fmt: skip
    """Compute a panel's scores and `dy @ v.T`, from row `top` of a block of keys on."""
    tables, slopes, n, head, i = given.tables, scratch + b.slopes_at, queries.n, queries.head, queries.first + at
    left, right = block + (p.keys_at + top * p.features), scratch + (p.queries_at + at * p.features)
    score_panel(scores, slopes, scratch, p, tables, right, left, given.mask, given.extents, n, head, i, j + top, keys)
    left, right = block + (p.values_at + top * p.value_features), scratch + (b.dy_at + at * p.value_features)
    multiply_panel(scratch, p, tables, b.value_scoring, left, keys, p.value_features, right, gradients, 0)


@inline
def _pack_keys(p: Plan, b: BackwardPlan, given: _Operands, place: _Place, j: int, block: Ptr) -> None:
    """Pack a block of k, scaled, as it is and transposed; and of v. Their gradients' sums start at zero."""
    keys = min(p.key_block, p.keys - j)
    _copy_keys(p, given, place.n, place.g, j, keys, block)
    transpose(block + p.keys_at, p.features, block + b.transposed_keys_at, p.transposed_pitch, keys, p.features)
    set_vectors(block + b.dk_at, keys * b.key_pitch, 0.0)
    set_vectors(block + b.dv_at, keys * b.value_pitch, 0.0)


@inline
def _write_keys(p: Plan, b: BackwardPlan, given: _Operands, place: _Place, j: int, block: Ptr, add: int) -> None:
    """Set a block of dk and of dv, or `add` to them, from their sums."""
    keys = min(p.key_block, p.keys - j)
    if address_of(given.dk):
        dk = result_row(given.dk, b.dk, place.query_split, place.n, place.g, j)
        write_rows(block + b.dk_at, b.key_pitch, keys, p.features, given.scale, dk, b.dk, given.q, add)
    if address_of(given.dv):
        dv = result_row(given.dv, b.dv, place.query_split, place.n, place.g, j)
        write_rows(block + b.dv_at, b.value_pitch, keys, p.value_features, 1.0, dv, b.dv, given.q, add)


@inline
def _pack_query_block(scratch: Ptr, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries) -> None:
    """Pack q and dy, as they are for dk and dv, and transposed for the scores and their gradients.

    Find the deltas, unless y has 16 bits.
    """
    n, head, first, count = queries
    q, dy = given.q + offset(p.q, 0, n, head, first), given.dy + offset(b.dy, 0, n, head, first)
    y, width = given.y + offset(p.y, 0, n, head, first), p.value_features
    for at in range(0, count, p.panel):  # a panel's rows are read again while they are in L1
        rows, q_rows, dy_rows = min(p.panel, count - at), q + at * p.q.row, dy + at * b.dy.row
        pack_panels(q_rows, p.q.row, 1, rows, p.features, scratch + b.q_rows_at, count, at)
        transpose(q_rows, p.q.row, scratch + (p.queries_at + at * p.features), p.panel, rows, p.features)
        pack_panels(dy_rows, b.dy.row, 1, rows, width, scratch + b.dy_rows_at, count, at)
        transpose(dy_rows, b.dy.row, scratch + (b.dy_at + at * width), p.panel, rows, width)
        for i in range(at, at if is_narrow(y) else at + rows):
            delta, y_row, dy_row = splat(scratch, 0.0), y + i * p.y.row, dy + i * b.dy.row
            for feature in range(0, width, lanes(y)):
                left = width - feature
                delta = fma(load_first(y_row + feature, left), load_first(dy_row + feature, left), delta)
            scratch[b.deltas_at + i] = lane_sum(delta)


@inline
def _differentiate_softmax(
    p: Plan, scores: Ptr, gradients: Ptr, keys: int, maxima: Ptr, logarithms: Ptr, deltas: Ptr, dropout: Dropout,
    are_weights: bool,
) -> None:  # fmt: skip
    """Turn a panel of scores, unless they `are_weights` already, into weights. Apply dropout to those, and turn their
    gradients into the scores' gradients."""
    panel, row_length, kept = p.panel, p.keys, 1 / (1 - dropout.rate)
    for i in range(0, panel, lanes(scores)):
        maximum, logarithm, delta = load_rows(maxima + i, 0), load_rows(logarithms + i, 0), load_rows(deltas + i, 0)
        for key in range(0, keys, ROWS_AT_ONCE):
            score, gradient = scores + (key * panel + i), gradients + (key * panel + i)
            weights = load_rows(score, panel)
            if not are_weights:
                weights = weight_of(weights - maximum - logarithm)
                store_rows(score, panel, weights)
            if not dropout.rate:
                store_rows(gradient, panel, weights * (load_rows(gradient, panel) - delta))
        for key in range(0, keys if dropout.rate else 0, ROWS_AT_ONCE):
            score, gradient = scores + (key * panel + i), gradients + (key * panel + i)
            factors = dropped(splat(delta, kept), dropout, i * row_length + key, row_length)
            weights = load_rows(score, panel)
            store_rows(score, panel, weights * factors)
            store_rows(gradient, panel, weights * fma(load_rows(gradient, panel), factors, -delta))


@inline
def _write_dmask(
    p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries, at: int, j: int, gradients: Ptr, keys: int
) -> None:
    count = min(p.panel, queries.size - at)
    row = queries.first // p.query_block if b.sums_queries else queries.first + at
    dest = result_row(given.dmask, b.dmask, 0, queries.n, queries.head, row) + j * b.dmask.itemsize
    if not b.sums_queries:
        write_panels(gradients, p.panel, count, keys, dest, b.dmask, given.q)
        return
    sums = stored_like(dest, gradients)
    for key in range(keys):
        total = splat(sums, 0.0)
        for i in range(0, count, lanes(sums)):
            total += keep_first(load(gradients + (key * p.panel + i)), count - i, 0.0)
        sums[key] += lane_sum(total)


@inline
def _take_panel(
    item: Item, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries, at: int, block: Ptr, j: int, top: int,
    keys: int,
) -> None:  # fmt: skip
    """Compute a panel's weights and the gradients of its scores, from row `top` of a block of keys on. Add to dq."""
    scratch, tables, n, head, i = item.scratch, given.tables, queries.n, queries.head, queries.first + at
    scores, slopes = scratch + (p.scores_at + at * p.key_block + top * p.panel), scratch + b.slopes_at
    gradients = scores + (b.gradients_at - p.scores_at)
    _multiply_by_keys(scratch, p, b, given, queries, at, block, j, top, keys, scores, gradients)
    maxima, deltas = _maxima_of(item, p, b, queries) + at, _deltas_of(item, p, b, given, queries) + at
    logarithms, dropout = maxima + b.padded_queries, dropout_from(given.dropout, p, n, head, i, j + top)
    sums_deltas = is_narrow(given.y) and p.key_block >= p.keys
    if sums_deltas:
        totals = scratch + p.totals_at
        set_vectors(deltas, p.panel, 0.0)
        set_vectors(totals, p.panel, 0.0)
        _extend_deltas(p, scores, gradients, keys, maxima, logarithms, deltas, totals, dropout)
        _finish_deltas(deltas, totals, p.panel, dropout.rate)
    _differentiate_softmax(p, scores, gradients, keys, maxima, logarithms, deltas, dropout, sums_deltas)
    if address_of(given.dmask):
        _write_dmask(p, b, given, queries, at, j + top, gradients, keys)
    if p.formula:
        for place in range(0, keys * p.panel, lanes(scores)):
            store(gradients + place, weighted(load(gradients + place), load(slopes + place)))
    if address_of(given.dq):
        left, sums = block + (b.transposed_keys_at + top), scratch + (p.sums_at + at * p.features)
        multiply_panel(scratch, p, tables, p.weighting, left, p.features, keys, gradients, sums, 1)


@inline
def _bottom(p: Plan, given: _Operands, queries: _Queries, at: int, j: int) -> int:
    """Where a panel's keys end in the block from `j` on: after whole tiles, or at the block's end."""
    stop = seen_keys(p, given.extents, queries.n, queries.head, queries.first + at, p.panel)[1]
    return min(round_up(stop - j, TILE_ROWS), p.key_block, p.keys - j)


@inline
def _take_pair(
    item: Item, p: Plan, b: BackwardPlan, given: _Operands, queries: _Queries, block: Ptr, j: int, start: int
) -> None:
    """Add the terms of a block of queries and the block of keys from `j` on, leaving out most keys before `start`.

    Each panel takes at least the keys of the one before it. So a key's terms are those from some panel to the last.
    """
    scratch, tables, count = item.scratch, given.tables, queries.size
    top = bottom = max(start - j, 0) // KEY_MULTIPLE * KEY_MULTIPLE
    for at in range(0, count, p.panel):
        bottom = max(bottom, _bottom(p, given, queries, at, j))
        if top < bottom:
            _take_panel(item, p, b, given, queries, at, block, j, top, bottom - top)
    for at in range(0, count, p.panel):
        bottom = max(top, _bottom(p, given, queries, at, j))
        if top < bottom and address_of(given.dk):
            left, right, sums = scratch + b.gradients_at, scratch + b.q_rows_at, block + b.dk_at
            add_product(scratch, p, tables, b.key_gradient, left, top, bottom, at, count, right, sums, b.key_pitch)
        if top < bottom and address_of(given.dv):
            left, right, sums = scratch + p.scores_at, scratch + b.dy_rows_at, block + b.dv_at
            add_product(scratch, p, tables, b.value_gradient, left, top, bottom, at, count, right, sums, b.value_pitch)
        top = bottom


@inline
def _place_of(p: Plan, b: BackwardPlan, number: int, iteration: int) -> _Place:
    rest, part = divmod(number, b.parts)
    rest, key_split = divmod(rest, p.key_splits)
    rest, query_split = divmod(rest, b.query_splits)
    n, g = divmod(rest, p.groups)
    start, query_part = (key_split * b.parts + part) * p.key_block, query_split * b.parts + (part + iteration) % b.parts
    return _Place(n, g, key_split, query_split, start, query_part)


@inline
def _enqueue_queries(scratch: Ptr, p: Plan, b: BackwardPlan, given: _Operands, place: _Place, number: int) -> None:
    n, head, first, count = _query_block(p, place.n, place.g, number)
    enqueue(scratch, given.q + offset(p.q, 0, n, head, first), count, p.features, p.q.row)
    enqueue(scratch, given.dy + offset(b.dy, 0, n, head, first), count, p.value_features, b.dy.row)
    if not is_narrow(given.y):
        enqueue(scratch, given.y + offset(p.y, 0, n, head, first), count, p.value_features, p.y.row)


@inline
def _look_ahead(item: Item, p: Plan, b: BackwardPlan, given: _Operands, place: _Place, following: int) -> None:
    """Queue the block of queries that has this number; or if there is none, dk, dv and the next item's first blocks."""
    scratch, keys = item.scratch, min(p.key_block, p.keys - place.start)
    if following < p.heads // p.groups * ceil_div(p.queries, p.query_block):
        _enqueue_queries(scratch, p, b, given, place, following)
        return
    if address_of(given.dk) and address_of(given.dv):
        dk = result_row(given.dk, b.dk, place.query_split, place.n, place.g, place.start)
        dv = result_row(given.dv, b.dv, place.query_split, place.n, place.g, place.start)
        enqueue_result(scratch, dk, b.dk, keys, p.features)
        enqueue_result(scratch, dv, b.dv, keys, p.value_features)
    after = _place_of(p, b, item.number + 1, item.lap)
    _enqueue_keys(scratch, p, given, after.n, after.g, after.start, keys)
    _enqueue_queries(scratch, p, b, given, after, after.query_part)


@inline
def _take_queries(
    item: Item, p: Plan, b: BackwardPlan, given: _Operands, place: _Place, number: int, first: int, stop: int
) -> None:
    """Take one block of queries past the packed blocks of keys, which start between `first` and `stop`."""
    scratch, queries, apart = item.scratch, _query_block(p, place.n, place.g, number), _key_step(p, b)
    seen_start, seen = seen_keys(p, given.extents, place.n, queries.head, queries.first, queries.size)
    seen, sums = min(seen, stop), scratch + p.sums_at
    dq = result_row(given.dq, b.dq, place.key_split, place.n, queries.head, queries.first)
    resumes = item.lap > 0 or first > place.start
    if resumes and (seen <= first or stop <= seen_start):
        return
    _pack_query_block(scratch, p, b, given, queries)
    if address_of(given.dq) and resumes:
        pack_queries(stored_like(dq, sums), b.dq.row, queries.size, p.features, sums, p.panel)
    else:
        set_vectors(sums, p.query_block * p.features, 0.0)
    for j in range(first, seen, apart):
        if p.prefetches and j + apart >= seen:
            clear_queue(scratch)
            enqueue_result(scratch, dq, b.dq, queries.size if address_of(given.dq) else 0, p.features)
            _look_ahead(item, p, b, given, place, number + b.query_splits * b.parts)
        block = scratch + (j - first) // apart * p.block_size
        _take_pair(item, p, b, given, queries, block, j, seen_start)
    if address_of(given.dq):
        write_panels(sums, p.panel, queries.size, p.features, dq, b.dq, given.q)


@inline
def _take_parts(item: Item, p: Plan, b: BackwardPlan, given: _Operands) -> None:
    """Pair a part of the keys with a part of the queries. As many keys as the scratch holds are packed at a time."""
    place, apart = _place_of(p, b, item.number, item.lap), _key_step(p, b)
    query_blocks = p.heads // p.groups * ceil_div(p.queries, p.query_block)
    end = max(p.keys, place.start + 1)  # a part without keys still writes zeros to dq
    for first in range(place.start, end, p.kept_blocks * apart):
        stop = min(first + p.kept_blocks * apart, p.keys)
        for j in range(first, stop, apart):
            _pack_keys(p, b, given, place, j, item.scratch + (j - first) // apart * p.block_size)
        for number in range(place.query_part, query_blocks, b.query_splits * b.parts):
            _take_queries(item, p, b, given, place, number, first, stop)
        for j in range(first, stop, apart):
            _write_keys(p, b, given, place, j, item.scratch + (j - first) // apart * p.block_size, item.lap)


@Kernel
def differentiate(
    item: Item, p: Plan, b: BackwardPlan, tables: Ints, dy: Ptr, q: Ptr, k: Ptr, v: Ptr, mask: Bytes, like: Ptr,
    y: Ptr, logsumexp: Ptr, extents: Ints, dq: Bytes, dk: Bytes, dv: Bytes, dmask: Bytes, scale: float, rate: float,
    random_key: int, random_start: int,
) -> None:  # fmt: skip
    """Set the gradients that are not null. dmask must hold zeros if it sums over queries, or if keys are skipped.

    A gradient may have 16 bits only if each of its elements is written once.
    """
    dropout = Dropout(rate, random_key, random_start)
    given = _Operands(tables, dy, q, k, v, stored_like(mask, like), extents, y, dq, dk, dv, dmask, scale, dropout)
    clear_queue(item.scratch)
    if item.phase == 0:
        n, number = divmod(item.number, p.heads * ceil_div(p.queries, p.query_block))
        queries = _query_block(p, n, 0, number)
        _split_logsumexp(item, p, b, given, queries, logsumexp)
        if is_narrow(y) and p.key_block < p.keys:
            _sum_deltas(item, p, b, given, queries)
    else:
        _take_parts(item, p, b, given)
