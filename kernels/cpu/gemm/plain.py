"""The micro-kernel's tile loop for the inside of a plain matrix, whose rows and columns need no tables and no masks.

It adds the same terms in the same order. Less work between two tiles leaves the FMA units idle for a shorter time.
"""

from collections.abc import Callable

from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, itemsize, local_ints
from hotloop.kernels.cpu.simd import tile
from hotloop.kernels.cpu.tuning import TILE_BYTES, TILE_ROWS, TILE_VECTORS

from .microkernel import ROW_WORDS, STRETCH, prefetch_operands, take_steps
from .prefetching import REGION_WORDS, prefetch_turn


def _tiles_with(spacing: int) -> Callable[..., None]:
    @inline
    def tiles(
        a: Ptr, rows: Ints, count: int, depth: int, b: Ptr, c: Ptr, bias: Ptr, epilogue: Ints, region: Ints, add: int
    ) -> None:
        panel, a_row, c_row = TILE_BYTES // itemsize(c), rows[ROW_WORDS] - rows[0], rows[ROW_WORDS + 1] - rows[1]
        left, apart, dest = a + rows[0], rows[TILE_ROWS * ROW_WORDS] - rows[0], c + rows[1]
        while count > 0:
            sums = tile.zeros(c, TILE_ROWS, TILE_VECTORS)
            a_rows, k = tile.spaced_rows(sums, left, a_row if spacing == 1 else 1), 0
            tile.prefetch_rows(sums, tile.spaced_rows(sums, dest, c_row))
            if address_of(epilogue):
                prefetch_operands(sums, rows, c, epilogue)
            while k + STRETCH <= depth:
                prefetch_turn(region)
                sums = tile.rank_n(sums, a_rows, k * spacing, b + k * panel, STRETCH, spacing)
                k += STRETCH
            while k < depth:
                sums = tile.rank1(sums, a_rows, k * spacing, b + k * panel)
                k += 1
            c_rows = tile.spaced_rows(sums, dest, c_row)
            if address_of(bias):
                sums = tile.add_rows(sums, tile.spaced_rows(sums, bias, 0), panel)
            if add:
                sums = tile.add_rows(sums, c_rows, panel)
            if address_of(epilogue):
                sums = take_steps(sums, rows, c, panel, epilogue)
            tile.store_rows(sums, c_rows, panel)
            left, dest, rows = left + apart, dest + TILE_ROWS * c_row, rows + TILE_ROWS * ROW_WORDS
            count -= TILE_ROWS

    return tiles


_by_rows, _by_tiles = _tiles_with(1), _tiles_with(TILE_ROWS)


@routine
def multiply_plain(
    a: Ptr, rows: Ints, count: int, depth: int, b: Ptr, c: Ptr, bias: Ptr, epilogue: Ints, ahead: Ints, add: int,
    spacing: int,
) -> None:  # fmt: skip
    """Multiply two or more whole tiles of the listed rows by a whole panel, and prefetch the region `ahead`.

    `spacing` is 1 if the rows of a are contiguous, and `TILE_ROWS` if those of each tile lie side by side.
    """
    region = local_ints(REGION_WORDS)  # a copy, which can stay in registers
    for word in range(REGION_WORDS):
        region[word] = ahead[word]
    if spacing == 1:
        _by_rows(a, rows, count, depth, b, c, bias, epilogue, region, add)
    else:
        _by_tiles(a, rows, count, depth, b, c, bias, epilogue, region, add)
