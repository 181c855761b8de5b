"""Every tile and cache-block size, in one table.

Sizes depend on the compile target alone, never on a timing or the thread count, so results repeat bit for bit.
"""

from typing import NamedTuple

from .jit import target


class _Row(NamedTuple):
    tile_rows: int  # a register tile has this many rows ...
    tile_vectors: int  # ... of this many vectors; a row of B and a broadcast of A take the other registers
    panel_bytes: int  # the part of a packed B panel that the micro-kernel reads before it stores its tile
    block_bytes: int  # an operand block that stays in L2 beside one more of its size
    gradient_bytes: int  # of the transformed tiles in a box of Winograd's weight gradient

    run_bytes: int  # of the tiles that go through a transform's passes together
    crowded: bool  # whether a pass costs more where an axis of a tile has over 8 points
    cached_bytes: int  # up to this size of a depthwise convolution's images, prefetching costs more than it saves
    matmul_depth: int = 512  # the k-tile of a matrix product whose b is packed as a whole


_TABLE = {
    # (vector bits, vector registers)
    (512, 32): _Row(6, 4, 128 << 10, 320 << 10, 480 << 10, 16 << 10, crowded=True, cached_bytes=0),  # AVX-512
    (256, 16): _Row(
        6, 2, 32 << 10, 160 << 10, 1920 << 10, 64 << 10, crowded=False, cached_bytes=5 << 20, matmul_depth=768
    ),  # AVX2
    (128, 16): _Row(6, 2, 16 << 10, 96 << 10, 576 << 10, 16 << 10, crowded=True, cached_bytes=0),  # SSE
    (128, 32): _Row(6, 4, 32 << 10, 160 << 10, 960 << 10, 16 << 10, crowded=True, cached_bytes=0),  # NEON
}
_ROW = _TABLE[target.VECTOR_BITS, target.VECTOR_REGISTERS]
TILE_ROWS, TILE_VECTORS, PANEL_BYTES, BLOCK_BYTES = _ROW[:4]
WINOGRAD_GRADIENT_BYTES, WINOGRAD_RUN_BYTES, WINOGRAD_CROWDED, CACHED_BYTES = _ROW[4:8]

TILE_HEIGHTS = (2, 4, TILE_ROWS)  # the last rows of a block take the lowest tile that holds them
TILE_BYTES = TILE_VECTORS * target.VECTOR_BYTES  # the width of a tile, and so of a panel of packed B
DEPTH = PANEL_BYTES // TILE_BYTES  # the k-tile: terms that the micro-kernel sums before it stores its tile
MATMUL_DEPTH = _ROW.matmul_depth

# The same for all targets.
LINE_BYTES = 64
ROW_VECTORS = 8  # in the tile of a single row: enough sums to hide the latency of an FMA
MATMUL_ROWS, MATMUL_COLUMNS = 264, 512  # the most in a block of the result
MATMUL_ITEM_PANELS = 2  # of b that an item packs at a time, just before it uses them
MOST_RUN_ROWS, MOST_DOT_ROWS = 12, 36  # of a, for which a large b with contiguous rows, or columns, is not packed
MOST_NARROW_ROWS = 4 * TILE_ROWS  # for more rows of a, a narrow panel of b is widened once, and not by each tile
FEW_ROWS_DEPTH = 128  # the k-tile of such a product, if b's rows are contiguous
CONV_PIXELS = 384  # the most in a box: beyond this, its outputs leave L1 between two passes over a panel
CONV_CHANNELS = 64  # in a block of a weight gradient: enough for packing to cost a few percent
CONV_PARTIAL_BYTES = 8 << 20  # the most memory for partial weight gradients
CONV_TEMPORARY_BYTES = 8 << 20  # the most for the gradient at a fused activation's input, unless one image needs more
SMALL_GROUP = 8  # outputs; up to here, vectors run across the groups of a convolution
WINOGRAD_BYTES = 2 * BLOCK_BYTES  # of a box's transformed tiles, unless that leaves it too few
WINOGRAD_TILES = 28  # the fewest in a box: each reads all the transformed weights, from beyond L2
WINOGRAD_LEAST_WORK = 1 << 20  # of the direct algorithm, in vector instructions: below it, the guard eats the gain
WINOGRAD_CHANNELS = 64  # that are transformed together; and each way in a block of the weight gradient
CELL_VECTORS = min(128 // target.VECTOR_BYTES, 4)  # of units that go through a cell's formula side by side
RECURRENT_BYTES = 2 * BLOCK_BYTES  # recurrent weights up to this size stay in the L2 of every core
RECURRENT_ROWS = 96  # the most sequences in an item
RECURRENT_HOISTED = 96  # the most rows in an item's input GEMM
RECURRENT_HOT_BYTES = 12 << 10  # of the recurrent GEMM's results that the cell takes while they are in L1
RECURRENT_ITERATION_WORK = 2000  # the least, in vector instructions, that an item does between two barriers
RECURRENT_HELPERS = 2  # items for each thread that run the next chunk's input GEMM during the time loop
RECURRENT_UNITS = 64  # the most in a block of a weight gradient ...
RECURRENT_BLOCKS = 6  # ... and fewer, if that is what it takes to get so many blocks
RECURRENT_RUN = DEPTH // 2  # positions that are summed in one pass over such a block
RECURRENT_BATCH_BLOCKS = 2  # each block's gradient GEMMs run on the core whose cache holds its dz
RECURRENT_SEGMENT_BYTES = 4 << 20  # up to this size of weights, the gradient GEMMs run one chunk behind
ATTENTION_FORWARD_KEYS = min((24 << 10) // TILE_BYTES, 264)  # the most in a block: a panel of their scores stays in L1
ATTENTION_BACKWARD_KEYS, ATTENTION_BACKWARD_QUERIES = 132, 128  # the most in a block, whose weights stay in L2
ATTENTION_STREAMED_KEYS = 64  # in a block for few queries: its values are prefetched while its keys are multiplied
ATTENTION_KEPT_BYTES = 1 << 20  # the most for packed keys and values that several blocks of queries use
ATTENTION_CACHED_BYTES = 2 * BLOCK_BYTES  # operands up to this size are not prefetched
STRIP_BYTES = 4 << 10  # a piece of an array that several passes go over while it is in L1
STREAM_BYTES = 64 << 10  # one work item of an element-wise kernel
SUM_TERMS = 64  # terms that a lane adds up before its sum joins a larger one, which bounds the rounding error
SCATTERED_LINES = 16  # cache lines that are prefetched where rows are chosen by index
MISS_WORK = 40  # what reaching a row in memory costs, in vector instructions
UNCACHED_BYTES = 12 << 20  # a result this large, with its operands, would only push them out of the last-level cache
ITEMS = 48  # large work is cut into about this many items or more, whatever the number of threads
ITEM_WORK = 12_000  # the least work, in vector instructions, that is worth an item of its own
THREAD_WORK = 2 * ITEM_WORK  # the least that is worth a thread, whose operands come from another core's cache
