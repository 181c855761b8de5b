"""The GEMMs of a box in Winograd's forward pass and data gradient: one for each point of the transformed weights.

A GEMM has a row for each live tile, but for two savings. With a stride, the points of a filter of one tap all have the
same weights, so they are further rows of one GEMM. And a tile that overhangs the array has no row for the points that
only its missing outputs need: 7 outputs in two tiles of 4 take 11 products, not 12.
"""

from hotloop.kernels.cpu.gemm.microkernel import close_rows, extend_ranges, row_table_words, set_row
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip
from hotloop.kernels.cpu.jit.memory import Ints, local_ints
from hotloop.kernels.cpu.tuning import TILE_ROWS

from .plan import FIRST_POINT, GEMM_WORDS, ROW_COUNT, ROWS_AT, Plan, Tiling
from .transforms import TiledAxis, TiledImages, is_live

# The role of a point of the weights along one axis. GEMMs with the same roles on all axes have the same table of rows.
_FOR_ALL_OUTPUTS, _FOR_LAST_OUTPUT, _REPEATED, _ROLES = range(4)
_TABLES = _ROLES**3


@inline
def _role(t: Tiling, side: TiledAxis, point: int, trims: bool) -> int:
    is_last = point == t.weight_points - 1
    if is_last and t.weight_points < t.points:
        return _REPEATED
    overhangs = trims and side.origin + side.tiles * side.advance > side.size
    return _FOR_LAST_OUTPUT if overhangs and (is_last or point == t.infinity) else _FOR_ALL_OUTPUTS


@inline
def _tiles_with(t: Tiling, side: TiledAxis, role: int, repeat: int) -> int:
    """How many of the box's tiles along an axis have an output that needs this point."""
    output = (t.m - 1 if role == _FOR_LAST_OUTPUT else repeat) * (t.writes // t.m)
    return clip(ceil_div(side.size - side.origin - output, side.advance), 0, side.tiles)


@inline
def _list_rows(p: Plan, dest: TiledImages, live: Ints, roles: tuple[int, int, int], pitch: int, rows: Ints) -> int:
    """Fill in a table of rows, whose offsets count from the GEMM's first point. Returns its length."""
    d, h, w, count = dest.d, dest.h, dest.w, 0
    for i in range(p.d.m if roles[0] == _REPEATED else 1):
        for j in range(p.h.m if roles[1] == _REPEATED else 1):
            for k in range(p.w.m if roles[2] == _REPEATED else 1):
                point = (i * h.points + j) * w.points + k
                a_offset, c_offset = point * p.source_pitch, point * p.dest_pitch
                planes, height = _tiles_with(p.d, d, roles[0], i), _tiles_with(p.h, h, roles[1], j)
                width = _tiles_with(p.w, w, roles[2], k)
                for n in range(dest.images):
                    for z in range(planes):
                        for y in range(height):
                            first = ((n * d.tiles + z) * h.tiles + y) * w.tiles
                            for tile in range(first, first + width):
                                if is_live(live, tile):
                                    set_row(rows, count, a_offset + tile * pitch, c_offset + tile * p.block, 0)
                                    count += 1
    close_rows(rows, count)
    return count


@inline
def list_gemms(p: Plan, dest: TiledImages, live: Ints, pitch: int, words: Ints) -> None:
    """Fill in the list of GEMMs and the micro-kernel's tables, in an item's scratch. Tiles are `pitch` apart in A."""
    for k in range(p.depth):
        words[p.columns_at + k] = k
    extend_ranges(words + p.ranges_at, 0, p.depth, 0)
    starts, counts, gemm, free = local_ints(_TABLES), local_ints(_TABLES), words + p.gemms_at, 0
    for table in range(_TABLES):
        starts[table] = -1
    # A register tile of fewer rows takes no less time, and does not prefetch.
    trims = dest.images * dest.d.tiles * dest.h.tiles * dest.w.tiles > TILE_ROWS
    for i in range(p.d.weight_points):
        for j in range(p.h.weight_points):
            for k in range(p.w.weight_points):
                roles = _role(p.d, dest.d, i, trims), _role(p.h, dest.h, j, trims), _role(p.w, dest.w, k, trims)
                table = (roles[0] * _ROLES + roles[1]) * _ROLES + roles[2]
                if starts[table] < 0:
                    starts[table], counts[table] = free, _list_rows(p, dest, live, roles, pitch, words + free)
                    free += row_table_words(counts[table])
                gemm[FIRST_POINT] = (i * p.h.points + j) * p.w.points + k
                gemm[ROWS_AT], gemm[ROW_COUNT] = starts[table], counts[table]
                gemm += GEMM_WORDS
