"""How attention is cut into blocks and work items, and where each block lies in an item's scratch.

Scores are held transposed, in *panels* with a row for each key and a lane for each query. So a query's maximum and sum
are taken lane by lane, and a panel of weights is a packed B for the next product as it stands.
An `itemsize` that is passed here is that of the scratch, which is float32 for operands of 16 bits.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.integers import ceil_div, clip, even_size, round_up
from hotloop.kernels.core.problems import LARGEST_SIZE, Attention
from hotloop.kernels.cpu.jit.integers import spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import (
    ATTENTION_BACKWARD_KEYS,
    ATTENTION_BACKWARD_QUERIES,
    ATTENTION_CACHED_BYTES,
    ATTENTION_FORWARD_KEYS,
    ATTENTION_KEPT_BYTES,
    ATTENTION_STREAMED_KEYS,
    BLOCK_BYTES,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    TILE_ROWS,
    TILE_VECTORS,
)

from .prefetching import QUEUE_BYTES

ROWS_AT_ONCE = 4  # of a panel that go through an exponential together, which hides its latency
KEY_MULTIPLE = 12  # a block of keys has whole tiles and whole groups of `ROWS_AT_ONCE`
QUERY_STATISTICS = 3  # that the backward pass shares for each query: two terms of its logsumexp, and its delta
_FEW_ITEMS = 8  # to get so many items, the work is cut finer than is efficient on one core
_PACKING_WORK = 6  # vector instructions for a vector of an operand
_SOFTMAX_WORK = 24  # vector instructions for a vector of scores


@struct
class Strides(Struct):
    """The strides of an array (N, heads, rows, columns) in elements. A result may have a copy for each split."""

    split: int
    batch: int
    head: int
    row: int
    column: int
    itemsize: int  # 0 for no array, and 1 for a boolean mask


@struct
class Product(Struct):
    """Where the micro-kernel's two tables for one product start, in a plan's array of tables."""

    rows: int
    columns: int


@struct
class Plan(Struct):
    """What all the kernels know. A name that ends in `_at` is an offset in the scratch, in elements."""

    heads: int
    groups: int
    queries: int
    keys: int
    features: int
    value_features: int
    causal: int
    first_head: int  # for a launch on some of the heads: the number of the first, and the flat index of its first score
    first_score: int
    microkernel: int  # addresses; `formula` is 0 without a score function
    formula: int
    q: Strides
    k: Strides
    v: Strides
    mask: Strides
    extents: Strides  # whose rows are panels
    y: Strides
    prefetches: int  # whether the operands are too large to be in L2 already
    panel: int  # the queries in a panel
    query_block: int
    key_block: int
    transposed_pitch: int  # of a transposed block of values or of keys
    kept_blocks: int  # the blocks of keys that the scratch has room for ...
    block_size: int  # ... and the elements that each takes, with all that is packed beside it
    key_splits: int  # each split of the keys writes a copy of y or of dq ...
    split_length: int
    scoring: Product  # keys times queries
    weighting: Product  # values times weights, or keys times the scores' gradients
    queries_at: int
    sums_at: int  # of y or of dq
    maxima_at: int
    totals_at: int
    scores_at: int
    mask_at: int
    keys_at: int
    values_at: int


@struct
class BackwardPlan(Struct):
    """What only the backward kernel knows."""

    dy: Strides
    dq: Strides
    dk: Strides
    dv: Strides
    dmask: Strides
    sums_queries: int  # whether dmask has one row for each block of queries, with their sum
    query_splits: int  # each writes a copy of dk and dv
    parts: int  # of a split of the keys and of one of the queries, and so the number of iterations
    padded_queries: int  # of a head, in the shared memory
    value_scoring: Product  # values times dy
    key_gradient: Product
    value_gradient: Product
    key_pitch: int  # of the sums of dk and dv
    value_pitch: int
    dy_at: int
    q_rows_at: int
    dy_rows_at: int
    deltas_at: int
    gradients_at: int
    slopes_at: int
    transposed_keys_at: int
    dk_at: int
    dv_at: int


class _Matrix(NamedTuple):
    """The A of a product. Its columns are contiguous in runs, which lie `run_step` apart."""

    rows: int
    a_row: int
    c_row: int
    columns: int
    run: int = 1
    run_step: int = 1


Tables = np.ndarray[Any, np.dtype[np.int64]]


@functools.lru_cache(maxsize=64)
def _tables(*matrices: _Matrix) -> tuple[Tables, list[Product]]:
    """The micro-kernel's tables for some products, in one array that starts with a range of all columns."""
    pieces, products = [np.array([LARGEST_SIZE, 0])], []
    for matrix in matrices:
        rows = np.minimum(np.arange(round_up(matrix.rows, TILE_ROWS)), matrix.rows - 1)
        runs, within = np.divmod(np.arange(matrix.columns), matrix.run)
        row_table, start = np.outer(rows, (matrix.a_row, matrix.c_row, 0)).ravel(), sum(map(len, pieces))
        products.append(Product(start, start + len(row_table)))
        pieces += row_table, runs * matrix.run_step + within
    return np.concatenate(pieces, dtype=np.int64), products


class _Scratch:
    """Hands out regions of the scratch, each from the start of a cache line."""

    def __init__(self, itemsize: int) -> None:
        self.size, self._line = round_up(QUEUE_BYTES, LINE_BYTES) // itemsize, LINE_BYTES // itemsize

    def take(self, elements: int) -> int:
        start = self.size
        self.size += round_up(elements, self._line)
        return start


def _described(problem: Attention, itemsize: int) -> Plan:
    sizes = "heads", "groups", "queries", "keys", "features", "value_features", "causal"
    rows = problem.batch * (problem.heads * problem.queries + problem.groups * problem.keys)
    prefetches = rows * (problem.features + problem.value_features) * itemsize > ATTENTION_CACHED_BYTES
    return Plan(**{name: getattr(problem, name) for name in sizes}, prefetches=prefetches)


def _seen_keys(problem: Attention) -> int:
    return min(problem.keys, problem.queries) if problem.causal else problem.keys


def _work(problem: Attention, itemsize: int, passes: int) -> int:
    """Roughly the vector instructions of so many products of each kind, with the softmax and the packing."""
    width, keys = problem.features + problem.value_features, _seen_keys(problem)
    of_head = (
        problem.queries * keys * (passes * width + _SOFTMAX_WORK) + (problem.queries + keys) * width * _PACKING_WORK
    )
    return problem.batch * problem.heads * of_head * itemsize // VECTOR_BYTES


def _pieces(items: int, length: int, efficient: int, least: int, work: int) -> int:
    """Into how many pieces to cut a length, to make more of so many items: pieces of the efficient size until there are
    dozens of items, and of the least size until there are a few. An even number suits two cores."""
    few = min(ceil_div(min(_FEW_ITEMS, work // ITEM_WORK), items), length // least)
    pieces = max(min(ceil_div(ITEMS, items), round(length / efficient)), few, 1)
    return pieces + 1 if pieces > 1 and pieces * items % 2 else pieces


def _panel(queries: int, itemsize: int) -> int:
    """The width of the panels: a whole tile, unless a narrower one saves more in padding than it loses in speed."""
    lanes = VECTOR_BYTES // itemsize

    def cost(vectors: int) -> float:
        return round_up(queries, vectors * lanes) * (1.4 if vectors == 1 else 1 + (TILE_VECTORS - vectors) / 20)

    return min(range(TILE_VECTORS, 0, -1), key=cost) * lanes


def _key_block(keys: int, most: int, problem: Attention, itemsize: int) -> int:
    """A block size for the keys. Large heads take smaller blocks, which still fit L2."""
    fitting = BLOCK_BYTES // (itemsize * (problem.features + problem.value_features))
    return even_size(keys, clip(fitting, 4 * KEY_MULTIPLE, most), KEY_MULTIPLE)


def _pitch(keys: int, itemsize: int) -> int:
    return spread_pitch(round_up(keys, VECTOR_BYTES // itemsize), itemsize)


def has_few_queries(problem: Attention, itemsize: int) -> bool:
    """Whether a head's queries would leave most of a vector's lanes empty."""
    return problem.queries <= max(VECTOR_BYTES // itemsize // 2, 1)


def plan_forward(problem: Attention, itemsize: int) -> tuple[Plan, Tables, Schedule]:
    p, scratch, work = _described(problem, itemsize), _Scratch(itemsize), _work(problem, itemsize, 1)
    heads, keys, width = problem.batch * p.heads, _seen_keys(problem), p.features + p.value_features
    p.panel = _panel(p.queries, itemsize)
    length = ceil_div(p.queries, _pieces(heads, p.queries, 256, 64, work))
    p.query_block = even_size(p.queries, min(length, max(2 * BLOCK_BYTES // (width * itemsize), 64)), p.panel)
    items = heads * ceil_div(p.queries, p.query_block)
    length = ceil_div(keys, _pieces(items, keys, 2048, 256, work))
    p.key_block = _key_block(length, ATTENTION_FORWARD_KEYS, problem, itemsize)
    p.transposed_pitch, p.split_length = _pitch(p.key_block, itemsize), round_up(length, p.key_block)
    p.key_splits = ceil_div(keys, p.split_length)
    is_shared = items > problem.batch * p.groups and p.split_length * width * itemsize <= ATTENTION_KEPT_BYTES
    p.kept_blocks = p.split_length // p.key_block if is_shared else 1
    tables, (p.scoring, p.weighting) = _tables(
        _Matrix(p.key_block, p.features, p.panel, p.features),
        _Matrix(p.value_features, p.transposed_pitch, p.panel, p.key_block),
    )
    p.queries_at, p.sums_at = scratch.take(p.query_block * p.features), scratch.take(p.query_block * p.value_features)
    p.maxima_at, p.totals_at = scratch.take(p.query_block), scratch.take(p.query_block)
    p.scores_at, p.mask_at = scratch.take(p.key_block * p.panel), scratch.take(2 * p.key_block * p.panel)
    p.keys_at = scratch.take((p.key_block + 1) * p.features)  # a tile of an odd number of rows reads one more
    p.values_at = scratch.take(p.value_features * p.transposed_pitch)
    p.block_size = scratch.size - p.keys_at
    scratch.take((p.kept_blocks - 1) * p.block_size)
    return p, tables, Schedule(items * p.key_splits, scratch_bytes=scratch.size * itemsize, work=work)


def plan_few_queries(problem: Attention, itemsize: int) -> tuple[Plan, Tables, Schedule]:
    """Here a block of queries is all those that share a head of keys. Each has a row of scores, and a vector for its
    maximum and for its total."""
    p, scratch, work = _described(problem, itemsize), _Scratch(itemsize), _work(problem, itemsize, 1)
    items, keys, lanes = problem.batch * p.groups, _seen_keys(problem), VECTOR_BYTES // itemsize
    p.query_block, p.key_block = p.heads // p.groups * p.queries, ATTENTION_STREAMED_KEYS
    p.split_length = round_up(ceil_div(keys, _pieces(items, keys, 2048, 256, work)), p.key_block)
    p.key_splits = ceil_div(keys, p.split_length)
    pitch = round_up(p.value_features, lanes)
    tables, (p.scoring, p.weighting) = _tables(
        _Matrix(p.query_block, p.features, p.key_block, 0), _Matrix(p.query_block, p.key_block, pitch, p.key_block)
    )
    p.queries_at, p.sums_at = scratch.take(p.query_block * p.features), scratch.take(p.query_block * pitch)
    p.maxima_at, p.totals_at = scratch.take(p.query_block * lanes), scratch.take(p.query_block * lanes)
    p.scores_at, p.values_at = scratch.take(p.query_block * p.key_block), scratch.take(p.key_block * pitch)
    return p, tables, Schedule(items * p.key_splits, scratch_bytes=scratch.size * itemsize, work=work)


def _split_backward(problem: Attention, p: Plan, b: BackwardPlan, work: int) -> None:
    """Make up the items by parts, which take no memory, and by splits where one of the two lengths is short."""
    items, queries = problem.batch * p.groups, p.heads // p.groups * p.queries
    b.parts = _pieces(items, min(queries, p.keys), 512, 128, work)
    items *= b.parts
    b.query_splits = p.key_splits = 1
    if queries > 2 * p.keys:
        b.query_splits = _pieces(items, queries // b.parts, max(8 * p.keys // b.parts, 1024), 256, work)
    elif p.keys > 2 * queries:
        p.key_splits = _pieces(items, p.keys // b.parts, max(8 * queries // b.parts, 1024), 256, work)


def _join_keys(problem: Attention, p: Plan, b: BackwardPlan, itemsize: int, work: int) -> bool:
    """Give each item all of a head's keys as one block, unless that is too large or leaves too few items.

    Returns whether it did. Only splits of the queries can then make more items.
    """
    key_bytes, panel_bytes = (p.keys * width * itemsize for width in (p.features + p.value_features, p.panel))
    if key_bytes > ATTENTION_KEPT_BYTES or panel_bytes > BLOCK_BYTES:
        return False
    items, queries = problem.batch * p.groups, p.heads // p.groups * p.queries
    splits = _pieces(items, queries, max(8 * p.keys, 1024), 128, work)
    if items * splits < min(items * b.parts * b.query_splits * p.key_splits, _FEW_ITEMS):
        return False
    b.parts, b.query_splits, p.key_splits = 1, splits, 1
    return True


def plan_backward(problem: Attention, itemsize: int, is_narrow: bool) -> tuple[Plan, BackwardPlan, Tables, Schedule]:
    """Narrow operands get one block of keys where possible, which saves the two products that find the deltas."""
    p, b, scratch, work = _described(problem, itemsize), BackwardPlan(), _Scratch(itemsize), _work(problem, itemsize, 3)
    lanes, group = VECTOR_BYTES // itemsize, p.heads // p.groups
    _split_backward(problem, p, b, work)
    p.panel = _panel(p.queries, itemsize)
    is_joined = is_narrow and _join_keys(problem, p, b, itemsize, work)
    length = ceil_div(p.queries, ceil_div(b.parts * b.query_splits, group))
    fitting = BLOCK_BYTES // (itemsize * max(p.features + p.value_features, p.keys if is_joined else 0))
    p.query_block = even_size(length, clip(fitting, 64, ATTENTION_BACKWARD_QUERIES), p.panel)
    length = ceil_div(p.keys, b.parts * p.key_splits)
    if is_joined:
        p.key_block = round_up(p.keys, KEY_MULTIPLE)
    else:
        p.key_block = _key_block(length, ATTENTION_BACKWARD_KEYS, problem, itemsize)
    b.key_pitch, b.value_pitch = round_up(p.features, lanes), round_up(p.value_features, lanes)
    p.transposed_pitch, b.padded_queries = _pitch(p.key_block, itemsize), round_up(p.queries, p.panel)
    by_panel = p.query_block, p.panel, p.key_block * p.panel
    tables, (p.scoring, b.value_scoring, p.weighting, b.key_gradient, b.value_gradient) = _tables(
        _Matrix(p.key_block, p.features, p.panel, p.features),
        _Matrix(p.key_block, p.value_features, p.panel, p.value_features),
        _Matrix(p.features, p.transposed_pitch, p.panel, p.key_block),
        _Matrix(p.key_block, p.panel, b.key_pitch, *by_panel),
        _Matrix(p.key_block, p.panel, b.value_pitch, *by_panel),
    )
    p.queries_at, p.sums_at, b.q_rows_at = (scratch.take(p.query_block * b.key_pitch) for _ in range(3))
    b.dy_at, b.dy_rows_at = (scratch.take(p.query_block * b.value_pitch) for _ in range(2))
    b.deltas_at, p.totals_at = scratch.take(p.query_block), scratch.take(p.query_block)
    p.scores_at, b.gradients_at = (scratch.take(p.query_block * p.key_block) for _ in range(2))
    b.slopes_at, p.mask_at = scratch.take(p.key_block * p.panel), scratch.take(2 * p.key_block * p.panel)
    p.keys_at, b.dk_at = (scratch.take(p.key_block * b.key_pitch) for _ in range(2))
    b.transposed_keys_at = scratch.take(p.features * p.transposed_pitch)
    p.values_at, b.dv_at = (scratch.take(p.key_block * b.value_pitch) for _ in range(2))
    p.block_size = scratch.size - p.keys_at
    p.kept_blocks = even_size(ceil_div(length, p.key_block), ATTENTION_KEPT_BYTES // (p.block_size * itemsize), 1)
    scratch.take((p.kept_blocks - 1) * p.block_size)
    heads = problem.batch * p.heads
    schedule = Schedule(
        first=heads * ceil_div(p.queries, p.query_block),
        second=problem.batch * p.groups * b.query_splits * p.key_splits * b.parts,
        iterations=b.parts,
        scratch_bytes=scratch.size * itemsize,
        shared_bytes=QUERY_STATISTICS * heads * b.padded_queries * itemsize,
        work=work,
    )
    return p, b, tables, schedule
