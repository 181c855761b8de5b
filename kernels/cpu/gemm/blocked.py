"""The blocked GEMM `c = epilogue(a @ b + bias)`, or a batch of them.

Phase 0 packs all of b, if many blocks of rows will use it. In phase 1 an item computes a block of c. Where c alone
gives too few items, the sum is cut into *splits* (split-K), an item takes one, and phase 2 adds them in order.
"""

from hotloop.kernels.cpu.copying import copy_block, pack_panels
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, even_size, round_up, spread_pitch
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, Struct, address_of, as_ints, itemsize, null, struct
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, Schedule
from hotloop.kernels.cpu.simd.vector import lanes, load_first, store
from hotloop.kernels.cpu.tuning import (
    BLOCK_BYTES,
    DEPTH,
    ITEM_WORK,
    ITEMS,
    LINE_BYTES,
    MATMUL_COLUMNS,
    MATMUL_ITEM_PANELS,
    MATMUL_ROWS,
    STRIP_BYTES,
    TILE_BYTES,
    TILE_ROWS,
)

from .epilogue import apply_epilogue, in_tile
from .matvec import matvec
from .microkernel import RANGE_WORDS, close_rows, list_matrix, multiply_and_fetch, row_table_words, set_row
from .prefetching import Region, region_of, share_of

_CALLS_FOR_A = 8  # so many take about as long as a block of a takes to come from memory


@struct
class Plan(Struct):
    # Given.
    itemsize: int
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
    # Derived.
    rows: int  # of a block of c
    columns: int
    depth: int  # terms in a k-tile, which is one pass over a block
    split_length: int  # terms in one split of the sum: a multiple of depth
    splits: int
    by_vector: int  # whether a is one row, which needs no packing and no tiles
    share_b: int  # whether phase 0 packs b; if not, each item packs the part that it needs
    a_pitch: int  # of an item's copy of a, or 0 if a is read where it is
    by_tiles: int  # whether that copy has the rows of each tile side by side, which saves transposing a.T
    calls_for_a: int  # how many calls of the micro-kernel prefetch the next block of a
    a_at: int  # offsets in an item's scratch, behind the tables
    b_at: int
    splits_at: int  # offset in the shared memory, behind the packed b
    schedule: Schedule


@inline
def _shortfall(p: Plan, wanted: int) -> int:
    """How many times more items there should be, if that is clearly more than once."""
    return max(wanted * 4 // (3 * ceil_div(p.m, p.rows) * ceil_div(p.n, p.columns)), 1)


@inline
def _block_for_tiles(p: Plan, size: int, wanted: int) -> int:
    """Choose the blocks of a product that runs on register tiles. Returns the elements of scratch that it needs."""
    step, panel, line = VECTOR_BYTES // size, TILE_BYTES // size, LINE_BYTES // size
    if p.share_b:  # a block of a stays in L2: with a long sum if b is packed once, and else with many rows
        p.depth = even_size(p.k, DEPTH, 1)
        p.rows = even_size(p.m, min(BLOCK_BYTES // size // p.depth, MATMUL_ROWS), TILE_ROWS)
    else:
        p.rows = even_size(p.m, MATMUL_ROWS, TILE_ROWS)
        p.depth = even_size(p.k, clip(BLOCK_BYTES // size // p.rows, DEPTH // 2, DEPTH), 1)
    p.columns = even_size(p.n, MATMUL_COLUMNS, panel)
    # Make up the number of items. A block reads its b once if that is shared, and its a once if that is not copied, so
    # the former allows few rows and the latter few columns.
    if p.share_b:
        p.rows = min(p.rows, even_size(p.m, max(p.rows // _shortfall(p, wanted), 8 * TILE_ROWS), TILE_ROWS))
    fewest_panels = 2 if p.a_column == 1 else 8 if p.k >= 2 * DEPTH else 4  # a long sum can be split instead
    p.columns = even_size(p.n, max(p.columns // _shortfall(p, wanted), fewest_panels * panel), panel)
    crowded = p.a_row * size % 4096 == 0 and p.columns >= 16 * panel  # rows in the same cache sets, and read often
    p.a_pitch = spread_pitch(round_up(p.depth, step), size) if p.a_column != 1 or crowded else 0
    p.by_tiles = p.a_row == 1 and p.a_column != 1
    if p.by_tiles:  # with room for the last vector's excess, and tiles that start in different cache sets
        p.a_pitch = round_up(p.depth, line) + line // 2
    p.calls_for_a = 0 if p.keeps_b and p.k * p.n * size > 2 * BLOCK_BYTES else _CALLS_FOR_A
    p.a_at = round_up((row_table_words(p.rows) + p.depth + RANGE_WORDS) * 8 // size, line)
    p.b_at = p.a_at + round_up(p.rows * p.a_pitch, line)
    return p.b_at + (0 if p.share_b else p.depth * MATMUL_ITEM_PANELS * panel)


@inline
def _block_for_vector(p: Plan, size: int, wanted: int) -> int:
    """Choose the blocks of a single row times b: long in b's contiguous direction, with the vectors in L1."""
    strip, line = STRIP_BYTES // size, LINE_BYTES // size
    p.rows, p.depth = 1, even_size(p.k, 4 * strip if p.b_row == 1 else 128, 4)
    p.columns = even_size(p.n, clip(p.n // wanted, 4, strip) if p.b_row == 1 else 2 * strip, 4)
    p.b_at = round_up(p.depth, line)
    return p.b_at + round_up(p.columns, line)


@inline
def plan_gemm(p: Plan) -> None:
    """Fill in the derived fields of a plan."""
    size, batch, m, n, k = p.itemsize, p.batch, p.m, p.n, p.k
    step = VECTOR_BYTES // size
    p.by_vector = m == 1 and (p.b_row == 1 or p.b_column == 1)
    p.share_b = not p.by_vector and (p.keeps_b != 0 or (batch == 1 and m > MATMUL_ROWS))
    padded = round_up(n, step)
    work = batch * (m + 2) * (n if p.by_vector else padded) * max(k, 1) // step
    wanted = ceil_div(clip(work // (16 * ITEM_WORK), 2 if work > 2 * ITEM_WORK else 1, ITEMS), batch)
    scratch = _block_for_vector(p, size, wanted) if p.by_vector else _block_for_tiles(p, size, wanted)
    # Split-K is the last resort for making up the items, since each split costs a pass over c.
    p.split_length = even_size(k, ceil_div(k, _shortfall(p, wanted)), p.depth)
    p.splits = max(ceil_div(k, p.split_length), 1)
    p.splits_at = round_up(k * padded * p.share_b, LINE_BYTES // size)
    blocks, schedule = batch * ceil_div(m, p.rows) * ceil_div(n, p.columns), p.schedule
    schedule.first = ceil_div(k, p.depth) * ceil_div(n, p.columns) * p.share_b
    schedule.second = blocks * p.splits
    schedule.third = blocks if p.splits > 1 else 0
    schedule.scratch_bytes = scratch * size
    schedule.shared_bytes = (p.splits_at + (p.splits - 1) * batch * m * padded) * size
    schedule.work = work


@inline
def _pack_b(p: Plan, b: Ptr, k: int, j: int, width: int, dest: Ptr) -> None:
    depth = min(p.depth, p.k - k)
    pack_panels(b + (k * p.b_row + j * p.b_column), p.b_row, p.b_column, depth, min(width, p.n - j), dest, depth, 0)


@inline
def _shared_b(p: Plan, shared: Ptr, k: int, j: int) -> Ptr:
    return shared + (k * round_up(p.n, lanes(shared)) + j * min(p.depth, p.k - k))


@inline
def _pack_tiles(a: Ptr, a_column: int, height: int, depth: int, dest: Ptr, apart: int) -> None:
    """Copy a block of a whose columns are contiguous, so that each tile's rows are side by side, term after term.

    Whole vectors are stored, of which the next term overwrites the excess.
    """
    step = lanes(a)
    for k in range(depth):
        to = dest + k * TILE_ROWS
        for top in range(0, height, TILE_ROWS):
            for r in range(0, TILE_ROWS, step):
                if top + r < height:
                    store(to + r, load_first(a + (top + r), height - top - r))
            to += apart
        a += a_column


@inline
def _list_block(p: Plan, rows: Ints, height: int, c_row: int, columns: Ints, ranges: Ints) -> None:
    list_matrix(rows, height, p.a_pitch or p.a_row, c_row, columns, p.depth, TILE_ROWS if p.by_tiles else 1, ranges)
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
    depth, panel = min(p.depth, p.k - k), TILE_BYTES // itemsize(b)
    if p.share_b:
        return region_of(_shared_b(p, b, k, j), depth, panel, panel, 1)
    width = min(MATMUL_ITEM_PANELS * panel, p.n - j)
    return region_of(b + (k * p.b_row + j * p.b_column), depth, p.b_row, width, p.b_column)


@inline
def _multiply(
    item: Item, p: Plan, microkernel: int, a: Ptr, i: int, b: Ptr, j: int, start: int, c: Ptr, c_row: int, bias: Ptr,
    add: int, tile_steps: Ints,
) -> None:  # fmt: skip
    """Compute the block of c at row `i` and column `j`, over the split of the sum from `start`.

    c and bias point at the block. a and b are the whole matrices; b is packed, if the plan shares it.
    """
    rows, height = as_ints(item.scratch), min(p.rows, p.m - i)
    columns = rows + row_table_words(p.rows)
    ranges = columns + p.depth
    _list_block(p, rows, height, c_row, columns, ranges)
    width, panel = min(p.columns, p.n - j), TILE_BYTES // itemsize(c)
    panels, group = ceil_div(width, panel), 1 if p.share_b else MATMUL_ITEM_PANELS
    for k in range(start, max(min(start + p.split_length, p.k), 1), p.depth):  # once even if the sum is empty
        depth = min(p.depth, p.k - k)
        left = a + (i * p.a_row + k * p.a_column)
        if p.by_tiles:
            _pack_tiles(left, p.a_column, height, depth, item.scratch + p.a_at, TILE_ROWS * p.a_pitch)
        elif p.a_pitch:
            copy_block(left, p.a_row, p.a_column, item.scratch + p.a_at, p.a_pitch, 1, height, depth, 0)
        left = item.scratch + p.a_at if p.a_pitch else left
        next_i, next_j, next_k = _next_block(p, i, j, k, start)
        next_a = region_of(
            a + (next_i * p.a_row + next_k * p.a_column), min(p.rows, p.m - next_i), p.a_row,
            min(p.depth, p.k - next_k), p.a_column,
        )  # fmt: skip
        # Each group of panels prefetches the next. But if the next block of a is a new one, some calls take that: the
        # last ones if b is shared, and else the last of each group.
        for_a = min(p.calls_for_a, panels // group) if next_j == 0 else 0
        for number in range(panels):
            at, within = number * panel, number % MATMUL_ITEM_PANELS if group > 1 else 0
            if p.share_b:
                right = _shared_b(p, b, k, j + at)
            else:
                right = item.scratch + (p.b_at + within * panel * depth)
                if not within:
                    _pack_b(p, b, k, j + at, min(group * panel, width - at), right)
            groups_left = (panels - 1 - number) // MATMUL_ITEM_PANELS if group > 1 else panels - 1 - number
            if groups_left < for_a and within == group - 1:
                ahead = share_of(next_a, for_a - 1 - groups_left, for_a)
            else:
                following = at + (group - within) * panel
                ahead = _b_region(p, b, k, j + following) if following < width else _b_region(p, b, next_k, next_j)
                if group > 1:
                    ahead = share_of(ahead, within, group - (groups_left < for_a))
            first_bias = bias + at if k == 0 and address_of(bias) else null(bias)
            steps = tile_steps if k + depth == p.k else null(tile_steps)
            multiply_and_fetch(
                microkernel, left, rows, height, columns, 0, depth, ranges, right, c + at, min(panel, width - at),
                first_bias, steps, ahead, add, TILE_ROWS if p.by_tiles else 1,
            )  # fmt: skip
        add = 1


@inline
def _multiply_row(item: Item, p: Plan, a: Ptr, b: Ptr, width: int, start: int, c: Ptr, bias: Ptr, add: int) -> None:
    """Compute a block of a c that has one row, over the split from `start`. b points at the block's first column."""
    x, y = item.scratch, item.scratch + p.b_at
    for k in range(start, max(min(start + p.split_length, p.k), 1), p.depth):
        depth = min(p.depth, p.k - k)
        copy_block(a + k * p.a_column, 0, p.a_column, x, 0, 1, 1, depth, 0)
        matvec(x, depth, b + k * p.b_row, p.b_row, p.b_column, width, y)
        if k == 0 and address_of(bias):
            copy_block(bias, 0, 1, y, 0, 1, 1, width, 1)
        copy_block(y, 0, 1, c, 0, 1, 1, width, add)
        add = 1


@Kernel
def matmul(
    item: Item, p: Plan, microkernel: int, a: Ptr, b: Ptr, bias: Ptr, c: Ptr, starts: Ints, add: int, epilogue: Ints,
    panels: Ptr,
) -> None:  # fmt: skip
    """Set c, or `add` to it. Only one of `add` and `epilogue` may be given.

    `starts` is null for one product. For a batch it holds, for each product, its offsets in a, b and c.
    If the plan shares b, `panels` holds its packed form; if that is null, the shared memory does.
    """
    panels = panels if address_of(panels) else item.shared
    rest, j = divmod(item.number, ceil_div(p.n, p.columns))
    j *= p.columns
    if item.phase == 0:
        _pack_b(p, b, rest * p.depth, j, p.columns, _shared_b(p, panels, rest * p.depth, j))
        return
    rest, i = divmod(rest, ceil_div(p.m, p.rows))
    i *= p.rows
    matrix, split = divmod(rest, p.splits if item.phase == 1 else 1)
    if address_of(starts):
        a, b, c = a + starts[3 * matrix], b + starts[3 * matrix + 1], c + starts[3 * matrix + 2]
    height, width, padded = min(p.rows, p.m - i), min(p.columns, p.n - j), round_up(p.n, lanes(c))
    c += i * p.c_row + j
    others = item.shared + (p.splits_at + (matrix * (p.splits - 1) * p.m + i) * padded + j)  # later splits
    tile_steps = null(epilogue) if p.by_vector or p.splits > 1 else in_tile(epilogue)
    if item.phase == 1:
        dest, pitch, adds = (others + (split - 1) * p.m * padded, padded, 0) if split else (c, p.c_row, add)
        shift = bias + j if address_of(bias) and not p.bias_by_row else null(bias)
        if address_of(bias) and p.bias_by_row and split == 0:
            copy_block(bias + i, 1, 0, dest, pitch, 1, height, width, adds)
            adds = 1
        start = split * p.split_length
        if p.by_vector:
            _multiply_row(item, p, a, b + j * p.b_column, width, start, dest, shift, adds)
        else:
            right = panels if p.share_b else b
            _multiply(item, p, microkernel, a, i, right, j, start, dest, pitch, shift, adds, tile_steps)
    else:
        for other in range(p.splits - 1):
            copy_block(others + other * p.m * padded, padded, 1, c, p.c_row, 1, height, width, 1)
    if (item.phase == 2 or p.splits == 1) and not address_of(tile_steps):
        apply_epilogue(epilogue, c, p.c_row, height, width, c, p.c_row, 1, i, j)
