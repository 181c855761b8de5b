"""A micro-kernel for a B of up to four columns, which would leave most lanes idle: here the lanes run along the sum.

It serves the data gradient of a first layer, and a last layer with few filters. Columns of A must come in contiguous
ranges of whole vectors. For each such vector, B holds one of each of its columns in turn.
"""

from collections.abc import Callable

from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, pointer_at
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_ROWS

from .microkernel import BIAS, ROW_WORDS

THIN_WIDTH = 4


def _tiles_of(height: int, width: int) -> Callable[..., None]:
    @inline
    def tiles(
        a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, b: Ptr, c: Ptr, bias: Ptr, add: int
    ) -> None:
        for row in range(0, count, height):
            sums = tile.zeros(a, height, width)
            a_rows = tile.listed_rows(sums, a, rows + row * ROW_WORDS, ROW_WORDS)
            for k in range(first, stop, lanes(a)):
                sums = tile.multiply_lanes(sums, a_rows, columns[k], b + k * width)
            c_rows = tile.listed_rows(sums, c, rows + (row * ROW_WORDS + 1), ROW_WORDS)
            tile.store_lane_sums(sums, c_rows, bias, add)

    return tiles


# A tile, a row of B and a vector of A fit in 16 registers.
_one, _two = _tiles_of(TILE_ROWS, 1), _tiles_of(TILE_ROWS, 2)
_three, _four = _tiles_of(TILE_ROWS // 2, 3), _tiles_of(TILE_ROWS // 3, THIN_WIDTH)


def _multiply(
    a: Ptr, rows: Ints, count: int, columns: Ints, first: int, stop: int, ranges: Ints, b: Ptr, c: Ptr, width: int,
    extras: Ints, add: int, spacing: int,
) -> None:  # fmt: skip
    """The arguments are those of `tile_microkernel`. The extras must be given, and only their bias is used."""
    bias = pointer_at(extras[BIAS], a)
    if width == 1:
        _one(a, rows, count, columns, first, stop, b, c, bias, add)
    elif width == 2:
        _two(a, rows, count, columns, first, stop, b, c, bias, add)
    elif width == 3:
        _three(a, rows, count, columns, first, stop, b, c, bias, add)
    else:
        _four(a, rows, count, columns, first, stop, b, c, bias, add)


thin_microkernel = Routine(_multiply, "thin_microkernel")
