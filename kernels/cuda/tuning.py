"""The sizes by which the planners divide their work. None has been tuned on a GPU.

They depend on no property of a device but its compute capability, so that the order of every sum follows from that and
from the shapes. `bench/sweep_tiles.py` times other GEMM tiles, and prints rows for `TILES`.
"""

from typing import NamedTuple, TypeAlias

BLOCKS = 264  # that fill a large GPU: two for each SM of an H100
THREADS = 256  # in a block of a kernel that memory bandwidth bounds
GRAPH_LAUNCHES = 3  # of a plan, from which on it is worth a CUDA graph


class TileShape(NamedTuple):
    """The part of a GEMM's result that one block computes."""

    rows: int
    columns: int
    depth: int  # the terms in a k-tile
    warp_rows: int
    warp_columns: int
    stages: int  # k-tiles in shared memory
    resident: int  # blocks on an SM, which limits a thread's registers

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)


# A table has the tiles for each precision, from the widest on. The last serves all problems that suit no other.
Table: TypeAlias = dict[str, tuple[TileShape, ...]]
_BY_FMA: Table = {
    "float64": (TileShape(64, 64, 8, 32, 32, 2, 2), TileShape(64, 32, 8, 32, 32, 2, 4)),
    "float32": (
        TileShape(128, 128, 16, 64, 32, 2, 1),
        TileShape(128, 64, 16, 64, 32, 2, 2),
        TileShape(64, 32, 16, 32, 32, 2, 6),
    ),
}
# Attention in 16 bits takes the first tile whose depth holds a head's features. Its rows are a multiple of its columns.
_ATTENTION: Table = {
    "attention": (TileShape(128, 64, 64, 32, 64, 3, 2), TileShape(128, 64, 128, 16, 64, 2, 1)),
    "attention backward": (TileShape(64, 64, 64, 16, 64, 3, 2), TileShape(128, 64, 128, 16, 64, 3, 1)),
}
TILES: dict[tuple[int, int], Table] = {
    (8, 0): {  # A100: 164 KiB of shared memory in an SM
        **_BY_FMA,
        **_ATTENTION,
        "tf32": (
            TileShape(256, 128, 32, 64, 64, 3, 1),
            TileShape(256, 64, 16, 64, 64, 4, 2),
            TileShape(64, 32, 32, 32, 32, 3, 4),
        ),
        "16 bits": (
            TileShape(256, 128, 64, 64, 64, 3, 1),
            TileShape(256, 64, 32, 64, 64, 4, 2),
            TileShape(64, 32, 64, 32, 32, 3, 4),
        ),
    },
    (8, 6): {  # 100 KiB, which is the least. It also serves every capability that has no table
        **_BY_FMA,
        "attention": (TileShape(128, 64, 64, 32, 64, 2, 2), TileShape(128, 64, 128, 16, 64, 2, 1)),
        "attention backward": (TileShape(64, 64, 64, 16, 64, 2, 2), TileShape(128, 32, 128, 16, 32, 2, 1)),
        "tf32": (
            TileShape(128, 128, 32, 64, 64, 3, 1),
            TileShape(256, 64, 16, 64, 64, 4, 1),
            TileShape(64, 32, 32, 32, 32, 3, 2),
        ),
        "16 bits": (
            TileShape(128, 128, 64, 64, 64, 3, 1),
            TileShape(256, 64, 32, 64, 64, 4, 1),
            TileShape(64, 32, 64, 32, 32, 3, 2),
        ),
    },
    (9, 0): {  # H100: 228 KiB
        **_BY_FMA,
        **_ATTENTION,
        "tf32": (
            TileShape(128, 128, 32, 64, 64, 3, 2),
            TileShape(256, 64, 16, 64, 64, 4, 2),
            TileShape(64, 32, 32, 32, 32, 3, 4),
        ),
        "16 bits": (
            TileShape(128, 128, 64, 64, 64, 3, 2),
            TileShape(256, 64, 32, 64, 64, 4, 2),
            TileShape(64, 32, 64, 32, 32, 3, 4),
        ),
    },
}


def tiles_for(capability: tuple[int, int]) -> Table:
    return TILES.get(capability, TILES[8, 6])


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
DEPTHWISE_ROWS = {3: 4, 5: 4, 7: 2}  # of a thread's tile at a stride of 1, by the side of a square filter; even
DEPTHWISE_LONGEST = 32  # taps of a 1-D filter. Longer ones, and other squares, need a channels-last copy
DEPTHWISE_IMAGES = 2, 8  # through which a thread takes its tile: at least, and at most

SUM_TERMS = 4, 64  # that a thread of a reduction adds one after the other: at least, and at most
LONG_ROW = 1024  # elements, beyond which a reduction along a row takes a block and not part of a warp

UPDATE_ELEMENTS = 4096  # that one block of an optimiser's step updates
UPDATE_TENSORS = 32  # in one launch of it. Their addresses are among the kernel's 4 KiB of arguments

ATTENTION_BY_FMA = TileShape(32, 32, 64, 4, 32, 1, 1)  # where the tensor cores do not serve

ONE_LAUNCH_BYTES = 512 << 10  # of a cell's w_hh, up to which one SM reads it in less time than a launch takes
FUSED_TERMS = 1 << 28  # of a recurrent step's product, beyond which the GEMM is worth launches of its own
