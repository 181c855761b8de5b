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

SUM_TERMS = 4, 64  # that a thread of a reduction adds one after the other: at least, and at most
LONG_ROW = 1024  # elements, beyond which a reduction along a row takes a block and not part of a warp

UPDATE_ELEMENTS = 4096  # that one block of an optimiser's step updates
UPDATE_TENSORS = 32  # in one launch of it. Their addresses are among the kernel's 4 KiB of arguments

ATTENTION_TILE = 32  # queries, and keys, in a tile of scores
ATTENTION_FEATURES = 64  # that a block stages at a time, and that it owns of a result; no fewer than a tile's side

ONE_LAUNCH_BYTES = 512 << 10  # of a cell's w_hh, up to which one SM reads it in less time than a launch takes
FUSED_TERMS = 1 << 28  # of a recurrent step's product, beyond which the GEMM is worth launches of its own
