"""What a GEMM does about narrow operands outside the micro-kernel: widening, int8's scales, and bfloat16's pairs."""

from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ptr, itemsize, stored_like
from hotloop.kernels.cpu.simd.pairs import store_pairs
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, splat, store


@inline
def widen_panel(panel: Ptr, depth: int, width: int, scales: Ptr, dest: Ptr) -> None:
    """Copy a packed panel of `width` columns. If it is of int8, each column is multiplied by its scale."""
    pitch = round_up(width, lanes(dest))
    if itemsize(panel) == 1:
        for j in range(0, width, lanes(dest)):
            scale = load_first(scales + j, width - j)
            for i in range(j, depth * pitch, pitch):
                store(dest + i, load(panel + i) * scale)
    else:
        for i in range(0, depth * pitch, lanes(dest)):
            store(dest + i, load(panel + i))


@inline
def scale_rows(sums: Ptr, pitch: int, count: int, width: int, scales: Ptr) -> None:
    """Multiply each column of some rows, which have room for whole vectors, by its scale."""
    for j in range(0, width, lanes(sums)):
        scale = load_first(scales + j, width - j)
        for i in range(count):
            store(sums + (i * pitch + j), load(sums + (i * pitch + j)) * scale)


@inline
def pair_rows(a: Ptr, a_row: int, a_column: int, height: int, depth: int, dest: Ptr, pitch: int) -> None:
    """Copy a block of a bfloat16 a to rows of pairs, which are `pitch` apart. A last odd term is paired with zero."""
    terms = stored_like(dest, a)
    copy_block(a, a_row, a_column, terms, 2 * pitch, 1, height, depth, 0)
    for i in range(height if depth % 2 else 0):
        terms[2 * i * pitch + depth] = 0.0


@inline
def pair_panel(panel: Ptr, depth: int, width: int, dest: Ptr) -> None:
    """Make a panel of pairs from one whose values are those of bfloat16. It may take that one's place."""
    pitch = round_up(width, lanes(dest))
    for k in range(0, depth, 2):
        for i in range(k * pitch, (k + 1) * pitch, lanes(dest)):
            second = load(panel + (i + pitch)) if k + 1 < depth else splat(dest, 0.0)
            store_pairs(dest + (i - k // 2 * pitch), load(panel + i), second)
