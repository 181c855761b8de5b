"""The sizes by which the planners divide their work. None has been tuned on a GPU.

They are constants, and not properties of the device, so that the order of every sum follows from the shapes alone.
"""

from typing import NamedTuple

BLOCKS = 264  # that fill a large GPU: two for each SM of an H100
THREADS = 256  # in a block of a kernel that memory bandwidth bounds


class TileShape(NamedTuple):
    """The part of a GEMM's result that one block computes."""

    rows: int
    columns: int
    depth: int  # the terms in a k-tile
    row_quads: int  # a thread has this many times four rows
    resident: int  # blocks on an SM, which limits a thread's registers


TILE_SHAPES = {  # by the size of an element, from the widest on
    4: (TileShape(128, 128, 16, 2, 1), TileShape(128, 64, 16, 2, 2), TileShape(64, 32, 16, 1, 6)),
    8: (TileShape(64, 64, 8, 1, 2), TileShape(64, 32, 8, 1, 4)),
}
SPLIT_TERMS = 256, 16384  # in one part of a split-K GEMM: at least, and at most if memory allows
SPLIT_ELEMENTS = 1 << 24  # the memory that it allows for all partial results

DEPTHWISE_THREADS = 128  # in a block
DEPTHWISE_BLOCKS = 4 * BLOCKS  # that a launch is to have before a thread takes more than its least work
# Channels-last.
DEPTHWISE_QUADS = 16  # of channels, at most, that a block takes of a pixel. Its other threads take neighbouring rows
DEPTHWISE_RESULTS = {4: 8, 8: 4}  # in a thread's strip, by the size of a sum; even
DEPTHWISE_TAPS = {4: (3, 4, 5, 7), 8: (4,)}  # along a row, for which strips are compiled
DEPTHWISE_STRIPS = 8, 64  # that a thread of the weight gradient sums: at least, and at most
# Channels-first.
DEPTHWISE_SQUARES = 3, 5, 7  # the sides of the 2-D filters that need no channels-last copy
DEPTHWISE_LONGEST = 32  # taps of a 1-D filter that needs none
DEPTHWISE_ROWS = 4  # of a thread's tile at a stride of 1; even
DEPTHWISE_IMAGES = 2, 8  # through which a thread takes its tile: at least, and at most

SUM_TERMS = 4, 64  # that a thread of a reduction adds one after the other: at least, and at most
LONG_ROW = 1024  # elements, beyond which a reduction along a row takes a block and not part of a warp

UPDATE_ELEMENTS = 4096  # that one block of an optimiser's step updates
UPDATE_TENSORS = 32  # in one launch of it. Their addresses are among the kernel's 4 KiB of arguments

ATTENTION_TILE = 32  # queries, and keys, in a tile of scores
ATTENTION_FEATURES = 64  # that a block stages at a time, and that it owns of a result; no fewer than a tile's side

ONE_LAUNCH_BYTES = 512 << 10  # of a cell's w_hh, up to which one SM reads it in less time than a launch takes
FUSED_TERMS = 1 << 28  # of a recurrent step's product, beyond which the GEMM is worth launches of its own
