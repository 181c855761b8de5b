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
from hotloop.kernels.cpu.simd.vector import lanes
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
from .microkernel import RANGE_WORDS, Extras, list_matrix, multiply, row_table_words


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
    p.columns = even_size(p.n, max(p.columns // _shortfall(p, wanted), (2 if p.a_column == 1 else 4) * panel), panel)
    crowded = p.a_row * size % 4096 == 0 and p.columns >= 16 * panel  # rows in the same cache sets, and read often
    p.a_pitch = spread_pitch(round_up(p.depth, step), size) if p.a_column != 1 or crowded else 0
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
def _multiply(
    item: Item, p: Plan, microkernel: int, a: Ptr, height: int, b: Ptr, j: int, start: int, c: Ptr, c_row: int,
    bias: Ptr, add: int, tile_steps: Ints,
) -> None:  # fmt: skip
    """Compute one block of c, over the split of the sum from `start`. a, c and bias point at the block.

    b is the whole matrix: packed, if the plan shares it.
    """
    rows = as_ints(item.scratch)
    columns = rows + row_table_words(p.rows)
    ranges = columns + p.depth
    list_matrix(rows, height, p.a_pitch or p.a_row, c_row, columns, p.depth, 1, ranges)
    width, panel = min(p.columns, p.n - j), TILE_BYTES // itemsize(c)
    for k in range(start, max(min(start + p.split_length, p.k), 1), p.depth):  # once even if the sum is empty
        depth = min(p.depth, p.k - k)
        left = a + k * p.a_column
        if p.a_pitch:
            copy_block(left, p.a_row, p.a_column, item.scratch + p.a_at, p.a_pitch, 1, height, depth, 0)
            left = item.scratch + p.a_at
        for at in range(0, width, panel):
            if p.share_b:
                right = _shared_b(p, b, k, j + at)
            else:
                right = item.scratch + (p.b_at + at % (MATMUL_ITEM_PANELS * panel) * depth)
                if at % (MATMUL_ITEM_PANELS * panel) == 0:
                    _pack_b(p, b, k, j + at, min(MATMUL_ITEM_PANELS * panel, width - at), right)
            following, ahead_bytes = right + depth * panel, depth * TILE_BYTES * p.share_b
            if p.share_b and at + panel >= width:  # the next k-tile's first panel, or the next item's
                next_j = j + width if j + width < p.n else 0
                following = _shared_b(p, b, k + depth, j) if k + depth < p.k else _shared_b(p, b, 0, next_j)
            first_bias = bias + at if k == 0 and address_of(bias) else null(bias)
            extras = Extras(first_bias, tile_steps if k + depth == p.k else null(tile_steps), following, ahead_bytes)
            part = min(panel, width - at)
            multiply(microkernel, left, rows, height, columns, 0, depth, ranges, right, c + at, part, extras, add, 1)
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
            _multiply(
                item, p, microkernel, a + i * p.a_row, height, right, j, start, dest, pitch, shift, adds, tile_steps
            )
    else:
        for other in range(p.splits - 1):
            copy_block(others + other * p.m * padded, padded, 1, c, p.c_row, 1, height, width, 1)
    if (item.phase == 2 or p.splits == 1) and not address_of(tile_steps):
        apply_epilogue(epilogue, c, p.c_row, height, width, c, p.c_row, 1, i, j)
