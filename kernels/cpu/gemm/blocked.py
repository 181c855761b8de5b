"""The blocked GEMM `c = epilogue(a @ b + bias)`, or a batch of them.

Phase 0 packs all of b, if many blocks of rows will use it. In phase 1 an item computes a block of c. Where that costs
less than smaller blocks, the sum is cut into *splits* (split-K), an item takes one, and phase 2 adds them in order.

Each of a, b and c may be narrow. An item widens its block of a, and its panels of b, as it packs them; only a packed b
that is kept stays narrow. A narrow c is summed in a stage, or in the splits, and is rounded at the end. Where the CPU
has dot products for bfloat16, an item packs pairs in place of widened numbers.
"""

from hotloop.kernels.cpu.copying import copy_block, pack_panels
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ints,
    Ptr,
    address_of,
    as_bytes,
    as_ints,
    is_narrow,
    itemsize,
    local_ints,
    null,
    stored_like,
    wide_or_null,
    wide_size,
)
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, store
from hotloop.kernels.cpu.tuning import (
    MATMUL_ITEM_PANELS,
    TILE_BYTES,
    TILE_HEIGHTS,
    TILE_ROWS,
)

from .blocking import Plan, shared_splits, stage_pitch
from .epilogue import apply_epilogue, in_tile
from .few_rows import SUM_ROW_BYTES, multiply_few_rows
from .microkernel import (
    ROW_WORDS,
    STRETCH,
    close_rows,
    list_matrix,
    multiply_scaled,
    row_table_words,
    set_row,
)
from .narrow import pair_panel, pair_rows, scale_rows, widen_panel
from .plain import multiply_plain
from .prefetching import REGION_WORDS, Region, describe, region_of, share_of

_LEAST_PLAIN_ROWS = 8 * TILE_ROWS  # with fewer, the last tiles must take their part in the prefetching
_LOWEST_TILE = TILE_HEIGHTS[0]


@inline
def _pack_b(p: Plan, b: Ptr, k: int, j: int, width: int, dest: Ptr) -> None:
    depth = min(p.depth, p.k - k)
    pack_panels(b + (k * p.b_row + j * p.b_column), p.b_row, p.b_column, depth, min(width, p.n - j), dest, depth, 0)


@inline
def _shared_b(p: Plan, shared: Ptr, k: int, j: int) -> Ptr:
    return shared + (k * round_up(p.n, lanes(shared)) + j * min(p.depth, p.k - k))


@inline
def _copy_tile_rows(source: Ptr, dest: Ptr) -> None:
    for r in range(0, TILE_ROWS, lanes(dest)):
        store(dest + r, load(source + r))


@inline
def _pack_tiles(a: Ptr, a_column: int, height: int, depth: int, dest: Ptr, apart: int) -> None:
    """Copy a block of a whose columns are contiguous, so that each tile's rows are side by side, term after term.

    Whole vectors are stored, of which the next term overwrites the excess. Four terms go together.
    """
    step = lanes(a)
    whole = max(height - round_up(TILE_ROWS, step) + TILE_ROWS, 0) // TILE_ROWS * TILE_ROWS  # rows that need no mask
    for k in range(0, depth, 4):
        source, to, done = a + k * a_column, dest + k * TILE_ROWS, whole if k + 4 <= depth else 0
        for top in range(0, done, TILE_ROWS):
            _copy_tile_rows(source + top, to)
            _copy_tile_rows(source + (top + a_column), to + TILE_ROWS)
            _copy_tile_rows(source + (top + 2 * a_column), to + 2 * TILE_ROWS)
            _copy_tile_rows(source + (top + 3 * a_column), to + 3 * TILE_ROWS)
            to += apart
        for top in range(done, height, TILE_ROWS):
            for term in range(min(depth - k, 4)):
                for r in range(0, min(TILE_ROWS, height - top), step):
                    store(
                        to + (term * TILE_ROWS + r), load_first(source + (term * a_column + top + r), height - top - r)
                    )
            to += apart


@inline
def _list_block(p: Plan, rows: Ints, height: int, c_row: int, columns: Ints, ranges: Ints) -> None:
    a_column = TILE_ROWS if p.by_tiles else 1 if p.a_pitch else p.a_column
    list_matrix(rows, height, p.a_pitch or p.a_row, c_row, columns, p.depth, a_column, ranges)
    if p.by_tiles:
        for i in range(height):
            set_row(rows, i, i // TILE_ROWS * TILE_ROWS * p.a_pitch + i % TILE_ROWS, i * c_row, 0)
        close_rows(rows, height)


@inline
def _next_block(p: Plan, i: int, j: int, k: int, start: int) -> tuple[int, int, int]:
    """The row, column and term at which a thread goes on after a k-tile: in this item, or most likely in the next."""
    if k + p.depth < min(start + p.split_length, p.k):
        return i, j, k + p.depth
    if j + p.columns < p.n:
        return i, j + p.columns, start
    return (i + p.rows, 0, start) if i + p.rows < p.m else (0, 0, start + p.split_length)


@inline
def _b_region(p: Plan, b: Ptr, k: int, j: int) -> Region:
    """What is read next of b, from this place on: a packed panel, or the columns that an item packs together."""
    depth, panel = min(p.depth, p.k - k), TILE_BYTES // wide_size(b)
    if p.share_b:
        return region_of(_shared_b(p, b, k, j), depth, panel, panel, 1)
    width = min(MATMUL_ITEM_PANELS * panel, p.n - j)
    return region_of(b + (k * p.b_row + j * p.b_column), depth, p.b_row, width, p.b_column)


@inline
def _multiply_panel(
    microkernel: int, a: Ptr, rows: Ints, count: int, columns: Ints, depth: int, ranges: Ints, b: Bytes, c: Ptr,
    width: int, bias: Ptr, steps: Ints, ahead: Region, add: int, spacing: int, scales: Ptr, b_is_narrow: bool,
) -> None:  # fmt: skip
    """Multiply listed rows by a panel: the whole tiles in the plain loop, and the edges in the micro-kernel."""
    if spacing and not b_is_narrow and count >= _LEAST_PLAIN_ROWS and width * itemsize(c) == TILE_BYTES:
        rest, region = count % TILE_ROWS, local_ints(REGION_WORDS)
        rest += TILE_ROWS if 0 < rest <= _LOWEST_TILE else 0  # of which the micro-kernel makes two better tiles
        describe(ahead, (count - rest) // TILE_ROWS * (depth // STRETCH), region)
        multiply_plain(a, rows, count - rest, depth, stored_like(b, c), c, bias, steps, region, add, spacing)
        rows, count, ahead = rows + (count - rest) * ROW_WORDS, rest, Region(ahead.start, 0, 0, 0)
    if count:
        multiply_scaled(
            microkernel, a, rows, count, columns, 0, depth, ranges, b, c, width, bias, steps, ahead, add, spacing,
            scales,
        )  # fmt: skip


@inline
def _multiply(
    item: Item, p: Plan, microkernel: int, a: Ptr, i: int, b: Ptr, j: int, start: int, c: Ptr, c_row: int, bias: Ptr,
    scales: Ptr, add: int, tile_steps: Ints,
) -> None:  # fmt: skip
    """Compute the block of c at row `i` and column `j`, over the split of the sum from `start`.

    c, bias and scales point at the block. a and b are the whole matrices; b is packed, if the plan shares it.
    """
    rows, height = as_ints(item.scratch), min(p.rows, p.m - i)
    columns = rows + row_table_words(p.rows)
    ranges = columns + p.depth
    _list_block(p, rows, height, c_row, columns, ranges)
    width, panel = min(p.columns, p.n - j), TILE_BYTES // itemsize(c)
    panels, group = ceil_div(width, panel), 1 if p.share_b else MATMUL_ITEM_PANELS
    by_pairs = is_narrow(a) and is_narrow(b) and p.by_pairs != 0
    spacing = TILE_ROWS if p.by_tiles else 1 if p.a_pitch or p.a_column == 1 else 0
    for k in range(start, max(min(start + p.split_length, p.k), 1), p.depth):  # once even if the sum is empty
        depth = min(p.depth, p.k - k)
        block, terms = a + (i * p.a_row + k * p.a_column), ceil_div(depth, 2) if by_pairs else depth
        if by_pairs:
            pair_rows(block, p.a_row, p.a_column, height, depth, item.scratch + p.a_at, p.a_pitch)
        elif p.by_tiles:
            _pack_tiles(block, p.a_column, height, depth, item.scratch + p.a_at, TILE_ROWS * p.a_pitch)
        elif p.a_pitch:
            copy_block(block, p.a_row, p.a_column, item.scratch + p.a_at, p.a_pitch, 1, height, depth, 0)
        left = item.scratch + p.a_at if p.a_pitch else wide_or_null(block)
        next_i, next_j, next_k = _next_block(p, i, j, k, start)
        next_a = region_of(
            a + (next_i * p.a_row + next_k * p.a_column), min(p.rows, p.m - next_i), p.a_row,
            min(p.depth, p.k - next_k), p.a_column,
        )  # fmt: skip
        # Each group of panels prefetches the next. If the next block of a is a new one, the last calls take that:
        # with all their rows if b is shared, and else with a part of them, in proportion to the sizes.
        for_a = min(p.calls_for_a, panels) if next_j == 0 and next_a.rows else 0
        for_b = round_up(height * for_a * panel // (for_a * panel + height) + 1, TILE_ROWS)
        for_b = 0 if p.share_b else min(for_b, height)
        for number in range(panels):
            at, within = number * panel, number % MATMUL_ITEM_PANELS if group > 1 else 0
            copy, part = item.scratch + (p.b_at + within * panel * depth), min(panel, width - at)
            right = as_bytes(copy)
            if not p.share_b:
                if not within:
                    _pack_b(p, b, k, j + at, min(group * panel, width - at), copy)
                if by_pairs:
                    pair_panel(copy, depth, part, copy)
            elif by_pairs:
                pair_panel(_shared_b(p, b, k, j + at), depth, part, copy)
            elif is_narrow(b) and not p.reads_narrow:
                widen_panel(_shared_b(p, b, k, j + at), depth, part, scales + at, copy)
            else:
                right = as_bytes(_shared_b(p, b, k, j + at))
            following = at + (group - within) * panel
            ahead = _b_region(p, b, k, j + following) if following < width else _b_region(p, b, next_k, next_j)
            if group > 1:
                ahead = share_of(ahead, within, min(group, panels - number + within))
            first_bias = bias + at if k == 0 and address_of(bias) else null(bias)
            steps = tile_steps if k + depth == p.k else null(tile_steps)
            share_of_a, middle = number - panels + for_a, for_b if number >= panels - for_a else height
            for top, stop in (0, middle), (middle, height):
                if top < stop:
                    _multiply_panel(
                        microkernel, left, rows + top * ROW_WORDS, stop - top, columns, terms, ranges, right,
                        c + at, part, first_bias, steps, ahead if top < middle else share_of(next_a, share_of_a, for_a),
                        add, spacing, scales + at, by_pairs or p.reads_narrow != 0,
                    )  # fmt: skip
        add = 1


@inline
def _stream_b(
    item: Item, p: Plan, a: Ptr, b: Ptr, width: int, start: int, c: Ptr, c_row: int, bias: Ptr, scales: Ptr, add: int
) -> None:
    """Compute a block of a c that has few rows, over the split from `start`. b points at the block's first column."""
    x, y, y_row = item.scratch, item.scratch + p.b_at, SUM_ROW_BYTES // itemsize(c)
    for k in range(start, max(min(start + p.split_length, p.k), 1), p.depth):
        depth, block = min(p.depth, p.k - k), a + k * p.a_column
        left, a_row, a_column = wide_or_null(block), p.a_row, p.a_column
        if is_narrow(a):
            left, a_row, a_column = item.scratch + p.a_at, p.a_pitch, 1
            copy_block(block, p.a_row, p.a_column, left, a_row, 1, p.m, depth, 0)
        multiply_few_rows(left, a_row, a_column, p.m, depth, b + k * p.b_row, p.b_row, p.b_column, width, x, y)
        if itemsize(b) == 1:
            scale_rows(y, y_row, p.m, width, scales)
        if k == 0 and address_of(bias):
            copy_block(bias, 0, 1, y, y_row, 1, p.m, width, 1)
        copy_block(y, y_row, 1, c, c_row, 1, p.m, width, add)
        add = 1


@Kernel
def matmul(
    item: Item, p: Plan, microkernel: int, a: Ptr, b: Ptr, bias: Ptr, c: Ptr, starts: Ints, add: int, epilogue: Ints,
    scales: Ptr, panels: Ptr,
) -> None:  # fmt: skip
    """Set c, or `add` to it. Only one of `add` and `epilogue` may be given. The bias is not narrow.

    `starts` is null for one product. For a batch it holds, for each product, its offsets in a, b and c.
    If the plan shares b, `panels` holds its packed form; if that is null, the shared memory does.
    A b of int8 has `scales` for its columns, and is either streamed or kept.
    """
    packed = stored_like(panels, b) if address_of(panels) else stored_like(item.shared, b)
    rest, j = divmod(item.number, ceil_div(p.n, p.columns))
    j *= p.columns
    if item.phase == 0:
        _pack_b(p, b, rest * p.depth, j, p.columns, _shared_b(p, packed, rest * p.depth, j))
        return
    rows = p.rows if item.phase == 1 else p.total_rows
    rest, i = divmod(rest, ceil_div(p.m, rows))
    i *= rows
    matrix, split = divmod(rest, p.splits if item.phase == 1 else 1)
    if address_of(starts):
        a, b, c = a + starts[3 * matrix], b + starts[3 * matrix + 1], c + starts[3 * matrix + 2]
    height, width, padded = min(rows, p.m - i), min(p.columns, p.n - j), round_up(p.n, lanes(c))
    c += i * p.c_row + j
    others = item.shared + (p.splits_at + (matrix * shared_splits(p) * p.m + i) * padded + j)  # the later splits
    sums, sums_row, adds = wide_or_null(c), p.c_row, add  # the first split, to which those are added
    if is_narrow(c):
        sums, sums_row, adds = item.scratch + p.stage_at, stage_pitch(p), 0
        if p.splits > 1:
            sums, sums_row = others + (p.splits - 1) * p.m * padded, padded
    tile_steps = null(epilogue) if p.streams_b or p.splits > 1 else in_tile(epilogue)
    if item.phase == 1:
        dest, pitch, adds = (others + (split - 1) * p.m * padded, padded, 0) if split else (sums, sums_row, adds)
        shift = bias + j if address_of(bias) and not p.bias_by_row else null(bias)
        if address_of(bias) and p.bias_by_row and split == 0:
            copy_block(bias + i, 1, 0, dest, pitch, 1, height, width, adds)
            adds = 1
        start = split * p.split_length
        if p.streams_b:
            _stream_b(item, p, a, b + j * p.b_column, width, start, dest, pitch, shift, scales + j, adds)
        else:
            right = packed if p.share_b else b
            _multiply(item, p, microkernel, a, i, right, j, start, dest, pitch, shift, scales + j, adds, tile_steps)
    else:
        for other in range(p.splits - 1):
            copy_block(others + other * p.m * padded, padded, 1, sums, sums_row, 1, height, width, 1)
    if item.phase == 2 or p.splits == 1:
        if not address_of(tile_steps):
            apply_epilogue(epilogue, sums, sums_row, height, width, c, p.c_row, 1, i, j)
        if is_narrow(c):
            copy_block(sums, sums_row, 1, c, p.c_row, 1, height, width, add)
