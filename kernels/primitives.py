"""The primitives of our CPU kernels, for writing your own. See docs/primitives.md.

Only `kernel` is called from Python. The rest is for the code inside one, where no bounds are checked.
"""

from .cpu.jit.compiler import inline
from .cpu.jit.integers import ceil_div
from .cpu.jit.memory import Bytes, Ints, Ptr, prefetch
from .cpu.jit.pointers import Bools, Int8s, Int32s, Read
from .cpu.jit.target import VECTOR_BYTES
from .cpu.runtime.launcher import Item
from .cpu.simd.tile import add_rows, listed_rows, rank1, spaced_rows, store_rows
from .cpu.simd.tile import zeros as zero_tile
from .cpu.simd.vector import fma, lane_max, lane_sum, lanes, load, load_first, splat, sqrt, store, store_first, where
from .cpu.simd.vmath import exp, log, sigmoid, tanh
from .cpu.tuning import TILE_ROWS, TILE_VECTORS
from .ops.custom import kernel

__all__ = [
    "TILE_ROWS", "TILE_VECTORS", "VECTOR_BYTES", "Ints", "Item", "Ptr", "add_rows", "ceil_div", "exp", "fma", "inline",
    "kernel", "lane_max", "lane_sum", "lanes", "listed_rows", "load", "load_first", "log", "prefetch", "rank1",
    "sigmoid", "spaced_rows", "splat", "sqrt", "store", "store_first", "store_rows", "tanh", "where", "zero_tile",
]  # fmt: skip
__all__ += ["Bools", "Bytes", "Int8s", "Int32s", "Read"]
