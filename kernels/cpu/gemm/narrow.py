"""What a GEMM does about a narrow b outside the micro-kernel: widening a packed panel, and applying int8's scales."""

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ptr, itemsize
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, store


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
