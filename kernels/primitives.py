"""The primitives of our CPU kernels, for writing your own. See docs/primitives.md.

Only `kernel` is called from Python. The rest is for the code inside one, where only the debug mode checks bounds.
"""

from .cpu.jit.compiler import inline
from .cpu.jit.integers import ceil_div
from .cpu.jit.memory import Bytes, Ints, Ptr
from .cpu.jit.pointers import Bools, Int8s, Int32s, Read
from .cpu.jit.target import VECTOR_BYTES
from .cpu.primitives.functions import (
    cos,
    erf,
    exp,
    expm1,
    fma,
    formula,
    log,
    log1p,
    maximum,
    minimum,
    power,
    sigmoid,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from .cpu.primitives.gemm import multiply, multiply_listed, pack_panels, packed_size
from .cpu.primitives.tiles import (
    add_rows,
    column_numbers,
    listed_rows,
    map_tile,
    per_column,
    per_row,
    rank1,
    row_max,
    row_min,
    row_numbers,
    row_sum,
    spaced_rows,
    store_rows,
    with_register,
    zero_tile,
)
from .cpu.primitives.vectors import (
    any_lane,
    gather,
    lane_max,
    lane_min,
    lane_numbers,
    lane_sum,
    lanes,
    load,
    load_as,
    load_first,
    load_mask,
    pointer,
    prefetch,
    splat,
    store,
    store_first,
    store_mask,
    with_lane,
)
from .cpu.runtime.launcher import Item
from .cpu.tuning import TILE_ROWS, TILE_VECTORS
from .ops.custom import kernel

__all__ = [
    "TILE_ROWS", "TILE_VECTORS", "VECTOR_BYTES", "Ints", "Item", "Ptr", "add_rows", "any_lane", "ceil_div",
    "column_numbers", "cos", "erf", "exp", "expm1", "fma", "formula", "gather", "inline", "kernel", "lane_max",
    "lane_min", "lane_numbers", "lane_sum", "lanes", "listed_rows", "load", "load_as", "load_first", "load_mask", "log",
    "log1p", "map_tile", "maximum", "minimum", "multiply", "multiply_listed", "pack_panels", "packed_size",
    "per_column", "per_row", "pointer", "power", "prefetch", "rank1", "row_max", "row_min", "row_numbers", "row_sum",
    "sigmoid", "sin", "softplus", "spaced_rows", "splat", "sqrt", "store", "store_first", "store_mask", "store_rows",
    "tanh", "where", "with_lane", "with_register", "zero_tile",
]  # fmt: skip
__all__ += ["Bools", "Bytes", "Int8s", "Int32s", "Read"]
