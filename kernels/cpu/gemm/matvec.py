"""A vector times a matrix. Each element of the matrix is used once, so it is read where it is, in its own order."""

from hotloop.kernels.cpu.copying import fill
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Ptr, is_narrow, itemsize, prefetch
from hotloop.kernels.cpu.simd.vector import fma, lane_sum, lanes, load, load_first, splat, store
from hotloop.kernels.cpu.tuning import LINE_BYTES


@inline
def _add_rows(x: Ptr, count: int, b: Ptr, pitch: int, width: int, y: Ptr) -> None:
    """The product for a b with contiguous rows. Four at a time are streamed into y, which stays in L1."""
    fill(y, width, 0.0)
    for k in range(0, count - 3, 4):
        row, x0, x1, x2, x3 = b + k * pitch, splat(x, x[k]), splat(x, x[k + 1]), splat(x, x[k + 2]), splat(x, x[k + 3])
        for j in range(0, width, lanes(b)):
            n = width - j
            if is_narrow(b) and j * itemsize(b) % LINE_BYTES == 0:  # so short a run ends before the hardware follows it
                for ahead in range(4, 8):
                    prefetch(row + (ahead * pitch + j))
            total = fma(load_first(row + (pitch + j), n), x1, load_first(row + j, n) * x0)
            total = fma(load_first(row + (3 * pitch + j), n), x3, fma(load_first(row + (2 * pitch + j), n), x2, total))
            store(y + j, load(y + j) + total)
    for k in range(count - count % 4, count):
        for j in range(0, width, lanes(b)):
            store(y + j, fma(load_first(b + (k * pitch + j), width - j), x[k], load(y + j)))


@inline
def _dot_columns(x: Ptr, count: int, b: Ptr, pitch: int, width: int, y: Ptr) -> None:
    """The product for a b with contiguous columns, as four dot products at a time. The last column may be repeated."""
    for j in range(0, width, 4):
        j1, j2, j3 = min(j + 1, width - 1), min(j + 2, width - 1), min(j + 3, width - 1)
        b0, b1, b2, b3 = b + j * pitch, b + j1 * pitch, b + j2 * pitch, b + j3 * pitch
        s0 = s1 = s2 = s3 = splat(x, 0.0)
        for k in range(0, count, lanes(b)):
            n = count - k
            v = load_first(x + k, n)
            s0, s1 = fma(load_first(b0 + k, n), v, s0), fma(load_first(b1 + k, n), v, s1)
            s2, s3 = fma(load_first(b2 + k, n), v, s2), fma(load_first(b3 + k, n), v, s3)
        y[j], y[j1], y[j2], y[j3] = lane_sum(s0), lane_sum(s1), lane_sum(s2), lane_sum(s3)


@routine
def matvec(x: Ptr, count: int, b: Ptr, b_row: int, b_column: int, width: int, y: Ptr) -> None:
    """`y = x @ b`, for b (count, width) with one stride of 1. x is contiguous, and y has room for whole vectors."""
    if b_row == 1:
        _dot_columns(x, count, b, b_column, width, y)
    else:
        _add_rows(x, count, b, b_row, width, y)
