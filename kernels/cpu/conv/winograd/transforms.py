"""Winograd's transforms of images, as one pass along each axis. Vectors run over channels.

A few tiles of a row go through all passes while they are in L1, and share the passes along d and h where they overlap.
"""

from typing import NamedTuple

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.copying import copy_block, fill
from hotloop.kernels.cpu.gemm.epilogue import apply_epilogue
from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.integers import ceil_div, round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, call, is_narrow, null, wide_or_null
from hotloop.kernels.cpu.simd.formulas import compiled, for_each, spaced, specialised
from hotloop.kernels.cpu.simd.vector import lanes, load, store
from hotloop.kernels.cpu.window import Axis, Box, Span, inside

from .plan import LIVE_TILES, TILE_IS_LIVE, Plan, Tiling, spacing

_load_each = for_each(lambda pointer: load(pointer))
_store_each = for_each(lambda pointer, value: store(pointer, value))
_add_each = for_each(lambda value, term: value + term)


def pass_routine(source_code: str, reads: int, writes: int, takes_bias: bool) -> Routine:
    """The routine that `apply_pass` calls, made from a formula of `reads` values that gives `writes` values."""
    formula = compiled(source_code)

    def apply(
        source: Ptr, s_tap: int, s_outer: int, s_inner: int, dest: Ptr, d_tap: int, d_outer: int, d_inner: int,
        outer: int, inner: int, width: int, bias: Ptr,
    ) -> None:  # fmt: skip
        if s_inner == width and d_inner == width and width % lanes(dest) == 0 and not address_of(bias):
            inner, width = 1, inner * width
        for i in range(outer):
            for j in range(inner):
                s, d = source + (i * s_outer + j * s_inner), dest + (i * d_outer + j * d_inner)
                c = 0
                while c < width:
                    values = formula(_load_each(spaced(s + c, s_tap, reads)))
                    if takes_bias and address_of(bias):
                        values = _add_each(values, load(bias + c))
                    _store_each(spaced(d + c, d_tap, writes), values)
                    c += lanes(dest)

    return specialised(Routine, apply, "winograd_pass", source_code, takes_bias)


class Lines(NamedTuple):
    """A grid of lines to transform. Along each, values are `tap` apart."""

    data: Ptr
    tap: int
    outer: int
    inner: int


@inline
def apply_pass(address: int, a: Lines, b: Lines, outer: int, inner: int, width: int, bias: Ptr) -> None:
    """Set `outer` x `inner` lines of b from those of a, in `width` channels rounded up to whole vectors."""
    call(address, a.data, a.tap, a.outer, a.inner, b.data, b.tap, b.outer, b.inner, outer, inner, width, bias)


class TiledAxis(NamedTuple):
    """How the tiles of a box lie on one axis of one phase of an array."""

    tiles: int
    origin: int  # of the first tile
    advance: int
    length: int  # of a tile
    size: int  # of the array
    step: int  # its stride
    points: int
    routine: int


class TiledImages(NamedTuple):
    """The images of a box, from its first on, with the way in which its tiles lie on them."""

    data: Ptr
    images: int
    image_step: int
    channel_step: int
    d: TiledAxis
    h: TiledAxis
    w: TiledAxis


@inline
def tiled_axis(
    kind: int, is_dest: bool, axis: Axis, t: Tiling, span: Span, phase: int, step: int, address: int
) -> tuple[int, TiledAxis]:
    """The offset of the phase's first position, and how the tiles lie on that phase."""
    apart, size = spacing(axis), axis.out if is_dest != (kind == BACKWARD_DATA) else axis.size
    if is_dest:
        origin, first, advance, length = 0, phase, t.writes, t.writes
    else:
        back = ((axis.taps - 1) * apart - axis.before) // axis.stride if kind == BACKWARD_DATA else axis.before
        origin, first = divmod(phase - back, apart)
        advance, length = t.advance, t.reads
    size, pitch = max(ceil_div(size - first, apart), 0), step * min(apart, size)
    return (first if size else 0) * step, TiledAxis(
        span.length, origin + span.first * advance, advance, length, size, pitch, t.points, address
    )


@inline
def phases_of(p: Plan, phase: int) -> tuple[int, int, int]:
    rest, w_phase = divmod(phase, p.w.phases)
    d_phase, h_phase = divmod(rest, p.h.phases)
    return d_phase, h_phase, w_phase


@inline
def tiled_images(p: Plan, is_dest: bool, data: Ptr, box: Box, phase: int, routines: Ints) -> TiledImages:
    """`routines` holds, for each axis, the addresses of its passes for the source, the weights and the dest."""
    q, v, which = p.direct, p.direct.window, routines + 2 * is_dest
    strides = q.dest if is_dest else q.source
    d_phase, h_phase, w_phase = phases_of(p, phase)
    d_at, d = tiled_axis(q.kind, is_dest, v.d, p.d, box.d, d_phase, strides.d, which[0])
    h_at, h = tiled_axis(q.kind, is_dest, v.h, p.h, box.h, h_phase, strides.h, which[3])
    w_at, w = tiled_axis(q.kind, is_dest, v.w, p.w, box.w, w_phase, strides.w, which[6])
    return TiledImages(
        data + (box.n.first * strides.n + d_at + h_at + w_at), box.n.length, strides.n, strides.c, d, h, w
    )


@inline
def covered(side: TiledAxis) -> Span:
    """The array's positions that the tiles cover."""
    first, stop = inside(side.origin, 1, (side.tiles - 1) * side.advance + side.length, side.size)
    return Span(side.origin + first, stop - first)


@inline
def _with_step(s: TiledAxis, step: int) -> TiledAxis:
    return TiledAxis(s.tiles, s.origin, s.advance, s.length, s.size, step, s.points, s.routine)


@inline
def needs_stage(a: TiledImages) -> bool:
    """Whether the passes cannot work on these images where they are."""
    return a.channel_step != 1 or is_narrow(a.data)


@inline
def channels_of(a: TiledImages, first: int, stage: Ptr, width: int, staged: bool) -> tuple[TiledImages, TiledImages]:
    """The images from a channel on; and the channels-last ones for the passes, which are in the stage if `staged`."""
    given = TiledImages(a.data + first * a.channel_step, a.images, a.image_step, a.channel_step, a.d, a.h, a.w)
    if not staged:
        return given, TiledImages(wide_or_null(given.data), a.images, a.image_step, a.channel_step, a.d, a.h, a.w)
    d, h, w, pitch = covered(a.d), covered(a.h), covered(a.w), round_up(width, lanes(stage))
    row, plane = w.length * pitch, h.length * w.length * pitch
    data = stage + -(d.first * plane + h.first * row + w.first * pitch)
    return given, TiledImages(
        data, a.images, d.length * plane, 1, _with_step(a.d, plane), _with_step(a.h, row), _with_step(a.w, pitch)
    )


@inline
def copy_images(a: TiledImages, b: TiledImages, width: int, add: int, epilogue: Ints, channel: int) -> None:
    """Copy, or add, to b what the tiles cover of a. An epilogue is applied to a first, which starts at `channel`."""
    d, h, w = covered(a.d), covered(a.h), covered(a.w)
    rows, pixels = h.length, w.length
    if a.h.step == pixels * a.w.step and b.h.step == pixels * b.w.step:  # long rows transpose faster
        rows, pixels = min(rows, 1), rows * pixels
    for n in range(a.images):
        for z in range(d.first, d.first + d.length):
            for y in range(h.first, h.first + rows):
                source, dest = pixel_at(a, n, z, y, w.first), pixel_at(b, n, z, y, w.first)
                sums = wide_or_null(source)  # a narrow source is an input, and has no epilogue
                apply_epilogue(epilogue, sums, a.w.step, pixels, width, dest, b.w.step, b.channel_step, 0, channel)
                copy_block(source, a.w.step, a.channel_step, dest, b.w.step, b.channel_step, pixels, width, add)


@inline
def pixel_at(a: TiledImages, n: int, z: int, y: int, x: int) -> Ptr:
    return a.data + (n * a.image_step + z * a.d.step + y * a.h.step + x * a.w.step)


class _TileStrip(NamedTuple):
    """Some neighbouring tiles of one row, which go through the passes together."""

    number: int  # of the first, in the box
    tiles: int
    pixels: int  # that they span along w
    skipped: int  # of those, before the array's first ...
    columns: int  # ... and in the array
    data: Ptr  # at the first of these columns
    z: int
    y: int
    whole: bool  # whether the array has all their planes and rows, and the channels fill vectors


@inline
def _strip_count(a: TiledImages, strip_tiles: int) -> int:
    return a.images * a.d.tiles * a.h.tiles * ceil_div(a.w.tiles, strip_tiles)


@inline
def _strip_at(a: TiledImages, strip_tiles: int, number: int, width: int) -> _TileStrip:
    d, h, w = a.d, a.h, a.w
    row, k = divmod(number, ceil_div(w.tiles, strip_tiles))
    rest, j = divmod(row, h.tiles)
    n, i = divmod(rest, d.tiles)
    k *= strip_tiles
    z, y, x = d.origin + i * d.advance, h.origin + j * h.advance, w.origin + k * w.advance
    tiles = min(strip_tiles, w.tiles - k)
    pixels = (tiles - 1) * w.advance + w.length
    first, stop = inside(x, 1, pixels, w.size)
    whole = min(z, y) >= 0 and z + d.length <= d.size and y + h.length <= h.size and width % lanes(a.data) == 0
    return _TileStrip(
        row * w.tiles + k, tiles, pixels, first, stop - first, pixel_at(a, n, z, y, x + first), z, y, whole
    )


@inline
def live_tiles(verdict: Ints, tiles: int) -> Ints:
    """For each of a box's tiles, whether Winograd's algorithm computes it; or null if it computes all."""
    return null(verdict) if verdict[LIVE_TILES] == tiles else verdict + TILE_IS_LIVE


@inline
def is_live(live: Ints, tile: int) -> bool:
    return not address_of(live) or live[tile] != 0


@inline
def _has_live_tile(r: _TileStrip, live: Ints) -> bool:
    tile = r.number
    while tile < r.number + r.tiles and not is_live(live, tile):
        tile += 1
    return tile < r.number + r.tiles


@inline
def transform(
    p: Plan, a: TiledImages, width: int, live: Ints, buffers: Ptr, dest: Ptr, point_step: int, tile_step: int,
    panel_step: int,
) -> None:  # fmt: skip
    """Set `dest[point * point_step + tile * tile_step + channel]` from channels-last images, for the `live` tiles.

    With a `panel_step`, each `tile_step` channels make a panel, which is that far from the last.
    """
    d, h, w, none, pitch = a.d, a.h, a.w, null(dest), round_up(width, lanes(dest))
    edge, planes, rows = buffers, buffers + p.buffer_size, buffers + 2 * p.buffer_size
    for number in range(_strip_count(a, p.strip_tiles)):
        r = _strip_at(a, p.strip_tiles, number, width)
        if not _has_live_tile(r, live):
            continue
        source, line, row = Lines(r.data, h.step, d.step, w.step), r.columns * pitch, r.pixels * pitch
        if not r.whole:
            source = Lines(edge, line, h.length * line, pitch)
            for i in range(d.length):
                for j in range(h.length):
                    to = edge + (i * h.length + j) * line
                    if 0 <= r.z + i < d.size and 0 <= r.y + j < h.size:
                        copy_block(r.data + (i * d.step + j * h.step), w.step, 1, to, pitch, 1, r.columns, width, 0)
                    else:
                        fill(to, line, 0.0)
        if d.points > 1:
            along_d = Lines(source.data, source.outer, source.tap, source.inner)
            apply_pass(
                d.routine, along_d, Lines(planes, h.length * line, line, pitch), h.length, r.columns, width, none
            )
            source = Lines(planes, line, h.length * line, pitch)
        to_rows = Lines(rows + r.skipped * pitch, row, h.points * row, pitch)
        apply_pass(h.routine, source, to_rows, d.points, r.columns, width, none)
        if r.columns < r.pixels:
            for i in range(d.points * h.points):
                fill(rows + i * row, r.skipped * pitch, 0.0)
                fill(rows + (i * row + r.skipped * pitch + line), row - r.skipped * pitch - line, 0.0)
        for c in range(0, width, tile_step):
            part = min(tile_step, width - c)
            apart = round_up(part, lanes(dest)) if panel_step else tile_step
            to_points = Lines(
                dest + (c // tile_step * panel_step + r.number * apart), point_step, w.points * point_step, apart
            )
            along_w = Lines(rows + c, pitch, row, w.advance * pitch)
            apply_pass(w.routine, along_w, to_points, d.points * h.points, r.tiles, part, none)


@inline
def transform_back(
    p: Plan, source: Ptr, a: TiledImages, width: int, live: Ints, buffers: Ptr, bias: Ptr, add: int,
    epilogue: Ints, channel: int,
) -> None:  # fmt: skip
    """Set, or add to, channels-last images from `source[point * p.dest_pitch + tile * p.block + channel]`.

    `bias` is null, or fills whole vectors. The images start at the result's `channel`.
    Tiles that are not `live` may get any values.
    """
    d, h, w, none, pitch = a.d, a.h, a.w, null(source), round_up(width, lanes(source))
    edge, planes, rows = buffers, buffers + p.buffer_size, buffers + 2 * p.buffer_size
    for number in range(_strip_count(a, p.strip_tiles)):
        r = _strip_at(a, p.strip_tiles, number, width)
        if not _has_live_tile(r, live):
            continue
        line, row, direct = r.columns * pitch, r.pixels * pitch, r.whole and not add
        points = Lines(source + r.number * p.block, p.dest_pitch, w.points * p.dest_pitch, p.block)
        apply_pass(
            w.routine, points, Lines(rows, pitch, row, w.advance * pitch), d.points * h.points, r.tiles, width, none
        )
        made = Lines(r.data, h.step, d.step, w.step) if direct else Lines(edge, line, h.length * line, pitch)
        along_h = Lines(rows, row, h.points * row, pitch)
        if d.points > 1:
            apply_pass(
                h.routine, along_h, Lines(planes, line, h.length * line, pitch), d.points, r.columns, width, none
            )
            along_d = Lines(made.data, made.outer, made.tap, made.inner)
            apply_pass(
                d.routine, Lines(planes, h.length * line, line, pitch), along_d, h.length, r.columns, width, bias
            )
        else:
            apply_pass(h.routine, along_h, made, 1, r.columns, width, bias)
        if address_of(epilogue) or not direct:
            for i in range(min(d.length, d.size - r.z)):
                for j in range(min(h.length, h.size - r.y)):
                    results = made.data + (i * made.outer + j * made.tap)
                    place = r.data + (i * d.step + j * h.step)
                    apply_epilogue(epilogue, results, made.inner, r.columns, width, place, w.step, 1, 0, channel)
                    if not direct:
                        copy_block(results, pitch, 1, place, w.step, 1, r.columns, width, add)
