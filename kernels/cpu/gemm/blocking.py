"""The plan of the blocked GEMM: its blocks, its work items and its memory, from sizes and strides alone."""

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import (
    BLOCK_BYTES,
    DEPTH,
    FEW_ROWS_DEPTH,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    MATMUL_COLUMNS,
    MATMUL_DEPTH,
    MATMUL_ITEM_PANELS,
    MATMUL_ROWS,
    MOST_DOT_ROWS,
    MOST_NARROW_ROWS,
    MOST_RUN_ROWS,
    STRIP_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    UNCACHED_BYTES,
)

from .few_rows import LEAST_RUN_BYTES, SUM_ROW_BYTES
from .microkernel import (
    RANGE_WORDS,
    STRETCH,
    row_table_words,
)

_CALLS_FOR_A = 8  # so many take about as long as a block of a takes to come from memory

# What a block costs beyond its arithmetic, as a share of that. The figures were fitted to timings with AVX2.
_PACK_B, _READ_B = 6.0, 1.5  # divided by the block's rows
_PACK_A, _READ_A = 0.4, 0.05  # divided by its panels
_ADD_SPLIT = 30.0  # divided by the terms in a split; and twice that if c does not fit L2
_IDLE = 0.3  # divided by the number of items: what threads save in waiting at the end, if that number is doubled


@struct
class Plan(Struct):
    # Given.
    itemsize: int  # of the dtype in which it computes
    batch: int
    m: int  # c is (m, n), with contiguous rows, and a is (m, k)
    n: int
    k: int
    a_row: int  # strides, in elements
    a_column: int
    b_row: int
    b_column: int
    c_row: int
    keeps_b: int  # whether the caller keeps a packed b from call to call
    bias_by_row: int  # whether the bias has a value for each row of c, and not for each column
    narrow_a: int  # for an operand that is narrow, the size of its elements; and otherwise 0
    narrow_b: int
    narrow_c: int
    by_pairs: int  # whether a and b are of bfloat16, and the micro-kernel is to take two terms at a time
    # Derived.
    rows: int  # of a block of c
    columns: int
    depth: int  # terms in a k-tile, which is one pass over a block
    split_length: int  # terms in one split of the sum: a multiple of depth
    splits: int
    total_rows: int  # of a block whose splits an item adds up
    streams_b: int  # whether a has so few rows that b is read where it is, without the micro-kernel
    share_b: int  # whether phase 0 packs b; if not, each item packs the part that it needs
    reads_narrow: int  # whether the micro-kernel reads narrow panels; if not, an item widens each before it uses it
    a_pitch: int  # of an item's copy of a, or 0 if a is read where it is
    by_tiles: int  # whether that copy has the rows of each tile side by side, which saves transposing a.T
    calls_for_a: int  # how many calls of the micro-kernel prefetch the next block of a
    a_at: int  # offsets in an item's scratch, behind the tables
    b_at: int
    stage_at: int
    splits_at: int  # offset in the shared memory, behind the packed b
    schedule: Schedule


@inline
def _items(p: Plan) -> int:
    return p.batch * ceil_div(p.m, p.rows) * ceil_div(p.n, p.columns) * max(ceil_div(p.k, p.split_length), 1)


@inline
def _most_depth(p: Plan, crowded: bool) -> int:
    """The most terms in a k-tile."""
    if p.keeps_b or (p.share_b and not p.by_tiles):
        return MATMUL_DEPTH
    if p.by_tiles:  # a narrow block of c stays in cache, and short passes leave room for the next block of a
        return DEPTH // (4 if 2 * p.columns <= p.rows and not p.share_b else 2)
    is_tall = 2 * p.rows > MATMUL_ROWS  # such a block of c is worth few passes, unless a may have to be copied
    return DEPTH // (1 if is_tall and p.a_column == 1 and not crowded else 2)


@inline
def _cut_sum(p: Plan, splits: int, most_depth: int) -> None:
    """Cut the sum into even splits of whole k-tiles. A packed b that is kept has the same k-tiles in every plan."""
    length = ceil_div(p.k, splits)
    p.depth = even_size(p.k, most_depth, 1) if p.keeps_b else even_size(length, most_depth, STRETCH)
    p.split_length = round_up(max(length, 1), p.depth)


@inline
def _make_up_items(p: Plan, panel: int, most_depth: int, wanted: int) -> None:
    """Halve the blocks' rows, their columns or the splits, whichever costs least, while the items are too few."""
    splits = 1
    while 3 * _items(p) < 2 * wanted:
        of_b = _PACK_B if p.narrow_b or not p.share_b else _READ_B if p.a_column == 1 else 2 * _READ_B
        of_a = _READ_A if p.a_column == 1 and not p.narrow_a else _PACK_A
        if p.b_column == 1 and not p.share_b:  # fewer columns also make shorter runs in b
            of_a += 2 * _PACK_B / p.rows
        by_rows = of_b / p.rows if p.rows > TILE_ROWS else 1.0
        by_columns = of_a * panel / p.columns if p.columns > panel else 1.0
        by_splits = _ADD_SPLIT * splits / max(p.k, 1) * (2 if p.m * p.n * p.itemsize > 2 * BLOCK_BYTES else 1)
        if min(by_rows, by_columns, by_splits) * _items(p) > _IDLE:
            return
        if by_rows <= min(by_columns, by_splits):
            p.rows = even_size(p.m, ceil_div(p.rows, 2 * TILE_ROWS) * TILE_ROWS, TILE_ROWS)
        elif by_columns <= by_splits:
            p.columns = even_size(p.n, ceil_div(p.columns, 2 * panel) * panel, panel)
        else:
            splits *= 2
            _cut_sum(p, splits, most_depth)


@inline
def _block_for_tiles(p: Plan, size: int, wanted: int) -> int:
    """Choose the blocks of a product that runs on register tiles. Returns the elements of scratch that it needs."""
    step, panel, line = VECTOR_BYTES // size, TILE_BYTES // size, LINE_BYTES // size
    p.rows, p.columns = even_size(p.m, MATMUL_ROWS, TILE_ROWS), even_size(p.n, MATMUL_COLUMNS, panel)
    crowded = p.a_row * size % 4096 == 0  # the rows of a lie in the same cache sets
    most_depth = _most_depth(p, crowded)
    _cut_sum(p, 1, most_depth)
    if p.share_b:  # a block of a stays in L2
        block = BLOCK_BYTES * 2 // 3 if p.by_tiles else BLOCK_BYTES
        p.rows = even_size(p.m, min(block // size // p.depth, MATMUL_ROWS), TILE_ROWS)
    _make_up_items(p, panel, most_depth, wanted)
    if p.by_tiles and not p.narrow_a and p.n <= 2 * panel and 0 < p.a_column * size <= STRIP_BYTES // 4:
        p.by_tiles = 0  # so few panels do not pay for a copy of a, whose columns lie close enough to stay in L1
    elif p.by_tiles:  # with room for the last vector's excess, and tiles that start in different cache sets
        p.a_pitch = round_up(p.depth, line) + line // 2
    elif p.a_column != 1 or p.narrow_a or (crowded and p.columns >= 16 * panel):
        p.a_pitch = spread_pitch(round_up(p.depth, step), size)
    p.calls_for_a = 0 if p.keeps_b and p.k * p.n * (p.narrow_b or size) > 2 * BLOCK_BYTES else _CALLS_FOR_A
    p.a_at = round_up((row_table_words(p.rows) + p.depth + RANGE_WORDS) * 8 // size, line)
    p.b_at = p.a_at + round_up(p.rows * p.a_pitch, line)
    p.reads_narrow = p.share_b != 0 and p.narrow_b != 0 and not p.by_pairs and p.rows <= MOST_NARROW_ROWS
    if p.share_b:
        return p.b_at + (p.depth * panel if p.narrow_b and not p.reads_narrow else 0)
    return p.b_at + p.depth * MATMUL_ITEM_PANELS * panel


@inline
def _has_few_rows(p: Plan) -> bool:
    """Whether b is best read where it is, and not packed."""
    if p.m == 1 or (p.b_row != 1 and p.b_column != 1):
        return p.b_row == 1 or p.b_column == 1
    size = p.itemsize
    if p.keeps_b or p.a_column != 1 or p.k * p.n * size <= BLOCK_BYTES:
        return False
    if p.b_row == 1:  # each dot product ends with a sum over the lanes, which only a long one repays
        return p.k * size >= LEAST_RUN_BYTES and p.m <= min(MOST_DOT_ROWS, p.k * size // (2 * VECTOR_BYTES))
    crowded = p.b_row * size % 4096 == 0  # the rows of b share cache sets, and do not stay for a second tile
    return p.n * size >= LEAST_RUN_BYTES and p.m <= (TILE_ROWS if crowded else MOST_RUN_ROWS)


@inline
def _even(parts: int) -> int:
    """One part, or else an even number of them, which two threads can share."""
    return round_up(parts, 2) if parts > 1 else 1


@inline
def _block_for_few_rows(p: Plan, size: int, wanted: int) -> int:
    """Choose the blocks of a few rows times b: long in b's contiguous direction, with the rows of a and c in cache."""
    strip, line, wanted = STRIP_BYTES // size, LINE_BYTES // size, ceil_div(wanted, p.batch)
    p.rows, height = p.m, round_up(p.m, 2)
    most_depth = min(4 * strip if p.b_row == 1 else FEW_ROWS_DEPTH, BLOCK_BYTES // (p.m * size))
    if p.b_row == 1:
        p.columns = even_size(p.n, clip(round_up(ceil_div(p.n, _even(wanted)), 4), 4, strip), 4)
    else:  # each split has as many rows of sums to add, so more rows make fewer items
        panel, wanted = TILE_BYTES // size, min(wanted, max(wanted // p.m, 2))
        parts = _even(ceil_div(p.n, strip if p.m > 1 else 2 * STRIP_BYTES // max(p.narrow_b or size, 2)))
        p.columns = round_up(ceil_div(max(p.n, 1), parts), panel)
    blocks = max(ceil_div(p.n, p.columns), 1)
    _cut_sum(p, _even(max(wanted * 4 // (3 * blocks), 1)), most_depth)
    p.a_pitch = spread_pitch(round_up(p.depth, line), size) if p.narrow_a else 0
    p.a_at = round_up(height * FEW_ROWS_DEPTH if p.m > 1 else p.depth, line)
    p.b_at = p.a_at + p.m * p.a_pitch
    return p.b_at + (height * SUM_ROW_BYTES // size if p.m > 1 else round_up(p.columns, line))


@inline
def stage_pitch(p: Plan) -> int:
    return spread_pitch(round_up(p.columns, LINE_BYTES // p.itemsize), p.itemsize)


@inline
def shared_splits(p: Plan) -> int:
    """How many splits are summed in the shared memory. The first is summed in c, unless that is narrow."""
    return p.splits if p.narrow_c and p.splits > 1 else p.splits - 1


@inline
def plan_gemm(p: Plan) -> None:
    """Fill in the derived fields of a plan."""
    size, batch, m, n, k = p.itemsize, p.batch, p.m, p.n, p.k
    step = VECTOR_BYTES // size
    p.streams_b = _has_few_rows(p)
    p.by_tiles = p.a_row == 1 and p.a_column != 1 and not p.by_pairs
    # Blocks of a transposed a are low if they share b, and each reads all of it.
    is_tall = m > 2 * MATMUL_ROWS and k * n * size <= UNCACHED_BYTES if p.by_tiles else m > MATMUL_ROWS
    p.share_b = not p.streams_b and (p.keeps_b != 0 or (batch == 1 and is_tall and not p.narrow_b))
    padded = round_up(n, step)
    work = batch * (m + 2) * (n if p.streams_b else padded) * max(k, 1) // step
    wanted = clip(work // (16 * ITEM_WORK), 2 if work > 2 * ITEM_WORK else 1, ITEMS)
    scratch = _block_for_few_rows(p, size, wanted) if p.streams_b else _block_for_tiles(p, size, wanted)
    p.splits = max(ceil_div(k, p.split_length), 1)
    p.total_rows = even_size(m, min(BLOCK_BYTES // (p.splits * p.columns * size), p.rows), 1)
    p.splits_at = round_up(k * padded * p.share_b * (p.narrow_b or size), LINE_BYTES) // size
    p.stage_at = round_up(scratch, LINE_BYTES // size)
    if p.narrow_c and p.splits == 1:
        scratch = p.stage_at + p.rows * stage_pitch(p)
    schedule = p.schedule
    schedule.first = ceil_div(k, p.depth) * ceil_div(n, p.columns) * p.share_b
    schedule.second = _items(p)
    schedule.third = batch * ceil_div(m, p.total_rows) * ceil_div(n, p.columns) if p.splits > 1 else 0
    schedule.scratch_bytes = scratch * size
    schedule.shared_bytes = (p.splits_at + shared_splits(p) * batch * m * padded) * size
    schedule.work = work
