"""The guard of Winograd's algorithm: which tiles of a box it may compute, and which pixels it leaves to the direct one.

A tile mixes all of its inputs, so each output's rounding error follows the largest of them, and one that is not finite
spoils them all. The guard takes each pixel's *magnitude*, the largest absolute value of its channels, and compares:

- Forward and for the data gradient, each output's window must hold a pixel within `MOST_RANGE` of the tile's largest.
- For the weight gradient, each tap must have a product of two pixels within `MOST_RANGE` of the largest possible.
  Magnitudes cannot show a value that only some channels of the other array mask, so x and dy must each also stay within
  `MOST_SPREAD`.

With at most two outputs to a filter, F(2, r), an output's arithmetic never touches an input outside its own window.
Along such an axis the outputs are judged one by one, so that no input outside a window can move a bit of its output.
"""

from typing import NamedTuple

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.conv.direct.selection import ALL, NONE, SOME, Selection, flag_at, part_of, selection_in
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import clip
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr
from hotloop.kernels.cpu.simd.magnitudes import Extremes, extremes, measure_pixels, merge
from hotloop.kernels.cpu.simd.vector import by_dtype
from hotloop.kernels.cpu.window import Axis, Box, Span, box_at

from .plan import LIVE_TILES, SELECTS, TILE_IS_LIVE, Plan, Tiling, is_causal, spacing
from .transforms import TiledImages, covered, phases_of, pixel_at, tiled_axis

MOST_RANGE = 32.0
MOST_SPREAD = 1024.0


@inline
def most_magnitude(like: Ptr) -> float:
    """Two factors up to this leave room for the transforms' gains and a sum of millions of terms, without overflow."""
    return by_dtype(like, 2.0**40, 2.0**480)


@inline
def least_magnitude(like: Ptr) -> float:
    return by_dtype(like, 2.0**-64, 2.0**-500)


@inline
def least_product(like: Ptr) -> float:
    """Below this, terms that the transforms have scaled down would underflow before those of the direct sum."""
    return by_dtype(like, 2.0**-90, 2.0**-950)


@inline
def is_extreme(like: Ptr, smallest_positive: float, largest: float) -> bool:
    """Whether magnitudes in this range could overflow or underflow in a tile."""
    return largest > most_magnitude(like) or 0 < smallest_positive < least_magnitude(like)


@inline
def measure(a: TiledImages, width: int, magnitudes: Ptr) -> None:
    """The magnitudes, in row-major order, of the pixels that the tiles cover of channels-last images."""
    d, h, w = covered(a.d), covered(a.h), covered(a.w)
    for n in range(a.images):
        for z in range(d.length):
            plane, to = pixel_at(a, n, d.first + z, h.first, w.first), (n * d.length + z) * h.length * w.length
            measure_pixels(plane, a.h.step, h.length, a.w.step, w.length, width, magnitudes + to)


class _Windows(NamedTuple):
    """Along one axis of a box, output `o` reads the inputs from `o * step + low` up to `o * step + high`.

    Those bounds are shifted right by `shift`. Outputs and inputs are counted from the box's first that is in the array.
    """

    outputs: int
    inputs: int
    tile: int  # its outputs
    together: int  # outputs that share their inputs' rounding errors
    step: int
    low: int
    high: int
    shift: int


@inline
def _windows_along(kind: int, axis: Axis, tiling: Tiling, span: Span, phase: int) -> _Windows:
    source = tiled_axis(kind, False, axis, tiling, span, phase, 0, 0)[1]
    outputs, inputs = covered(tiled_axis(kind, True, axis, tiling, span, phase, 0, 0)[1]).length, covered(source)
    origin, together = source.origin - inputs.first, tiling.writes if tiling.m > 2 else 1
    step, low, high, shift = axis.stride, origin, origin + axis.taps, 0
    if kind == BACKWARD_DATA:  # the stride is 1 or 2, so a shift divides by it
        offset = axis.before % axis.stride
        high = offset + ((axis.taps - 1 - offset) // axis.stride + origin + 1) * axis.stride
        step, low, shift = 1, high - axis.taps, axis.stride - 1
    return _Windows(outputs, inputs.length, tiling.writes, together, step, low, high, shift)


class _Geometry(NamedTuple):
    d: _Windows
    h: _Windows
    w: _Windows


@inline
def _geometry(p: Plan, box: Box, phase: int) -> _Geometry:
    kind, v = p.direct.kind, p.direct.window
    d_phase, h_phase, w_phase = phases_of(p, phase)
    return _Geometry(
        _windows_along(kind, v.d, p.d, box.d, d_phase),
        _windows_along(kind, v.h, p.h, box.h, h_phase),
        _windows_along(kind, v.w, p.w, box.w, w_phase),
    )


@inline
def _inputs_of(a: _Windows, first: int, count: int) -> Span:
    """What `count` outputs read, less the padding."""
    start = clip(first * a.step + a.low >> a.shift, 0, a.inputs)
    return Span(start, clip((first + count - 1) * a.step + a.high >> a.shift, 0, a.inputs) - start)


@inline
def _outputs_of(a: _Windows, first: int, count: int) -> Span:
    """Those of `count` outputs that are in the array."""
    return Span(first, clip(a.outputs - first, 0, count))


@inline
def _extremes_in(image: Ptr, height: int, width: int, d: Span, h: Span, w: Span) -> Extremes:
    corner = image + ((d.first * height + h.first) * width + w.first)
    return extremes(corner, d.length, height * width, h.length, width, w.length)


@inline
def _select(selection: Selection, n: int, d: Span, h: Span, w: Span) -> int:
    """Select a box of pixels for the direct algorithm. Returns their number."""
    for z in range(d.first, d.first + d.length):
        for y in range(h.first, h.first + h.length):
            for x in range(w.first, w.first + w.length):
                flag_at(selection, n, z, y, x)[0] = 1
    return d.length * h.length * w.length


# The forward pass and the data gradient.


@inline
def _no_window_is_padding(a: _Windows) -> bool:
    return a.together == 1 or min(_inputs_of(a, 0, 1).length, _inputs_of(a, a.outputs - 1, 1).length) > 0


@inline
def _window_reaches(image: Ptr, g: _Geometry, d: Span, h: Span, w: Span, largest: float) -> bool:
    for z in range(d.first, d.first + d.length):
        for y in range(h.first, h.first + h.length):
            for x in range(w.first, w.first + w.length):
                if image[(z * g.h.inputs + y) * g.w.inputs + x] * MOST_RANGE >= largest:
                    return True
    return False


@inline
def _outputs_are_safe(image: Ptr, g: _Geometry, z: int, y: int, x: int, all_read: bool) -> bool:
    """Whether the outputs that share their errors, from (z, y, x) on, are safe. `all_read` rules out empty windows."""
    d, h, w = g
    mixed = _inputs_of(d, z, d.together), _inputs_of(h, y, h.together), _inputs_of(w, x, w.together)
    smallest, _, largest = _extremes_in(image, h.inputs, w.inputs, mixed[0], mixed[1], mixed[2])
    if is_extreme(image, largest, largest):
        return False
    if largest == 0 or (all_read and largest <= MOST_RANGE * smallest):
        return True
    for i in range(z, min(z + d.together, d.outputs)):
        for j in range(y, min(y + h.together, h.outputs)):
            for k in range(x, min(x + w.together, w.outputs)):
                if not _window_reaches(
                    image, g, _inputs_of(d, i, 1), _inputs_of(h, j, 1), _inputs_of(w, k, 1), largest
                ):
                    return False
    return True


@inline
def _judge_image(
    image: Ptr, g: _Geometry, box: Box, all_read: bool, most: int, selection: Selection, n: int, live: Ints
) -> int:
    """Select the unsafe outputs of a box's image `n`, and set `live`. Returns how many; it stops beyond `most`."""
    d, h, w = g
    refused = 0
    for i in range(0, box.d.length * d.tile, d.tile):
        for j in range(0, box.h.length * h.tile, h.tile):
            for k in range(0, box.w.length * w.tile, w.tile):
                live[0] = 0
                for z in range(i, min(i + d.tile, d.outputs), d.together):
                    for y in range(j, min(j + h.tile, h.outputs), h.together):
                        for x in range(k, min(k + w.tile, w.outputs), w.together):
                            if _outputs_are_safe(image, g, z, y, x, all_read):
                                live[0] = 1
                            else:
                                planes, rows = _outputs_of(d, z, d.together), _outputs_of(h, y, h.together)
                                refused += _select(selection, n, planes, rows, _outputs_of(w, x, w.together))
                if refused > most:
                    return refused
                live += 1
    return refused


@inline
def box_selection(p: Plan, selection_map: Bytes, group: int, box: Box, phase: int) -> Selection:
    """The flags of the pixels that a box writes."""
    v = p.direct.window
    d_phase, h_phase, w_phase = phases_of(p, phase)
    d, h, w = spacing(v.d), spacing(v.h), spacing(v.w)
    first = (
        d_phase + box.d.first * p.d.writes * d,
        h_phase + box.h.first * p.h.writes * h,
        w_phase + box.w.first * p.w.writes * w,
    )
    return part_of(selection_in(p.direct, selection_map, group, box.n.first), 0, first, (d, h, w))


@routine
def judge_outputs(
    p: Plan, parts: Ptr, count: int, merged: Ptr, group: int, number: int, phase: int, selection_map: Bytes,
    verdict: Ints,
) -> None:  # fmt: skip
    """Fill in the verdict on a box, and select its unsafe outputs. `parts` has the magnitudes of `count` chunks of its
    source's channels."""
    box = box_at(p.grid, number)
    g = _geometry(p, box, phase)
    d, h, w = g
    pixels, statuses = d.inputs * h.inputs * w.inputs, selection_map + (group * p.direct.window.batch + box.n.first)
    merge(parts, count, p.magnitudes_pitch, box.n.length * pixels, merged)
    verdict[LIVE_TILES], verdict[SELECTS] = box.n.length * box.d.length * box.h.length * box.w.length, 0

    # Most boxes pass as a whole. Then so would each of their tiles, so no image's bits depend on another image.
    smallest, smallest_positive, largest = extremes(merged, 1, 0, 1, 0, box.n.length * pixels)
    all_read = _no_window_is_padding(d) and _no_window_is_padding(h) and _no_window_is_padding(w)
    alike = d.together * h.together * w.together == 1 or (all_read and largest <= MOST_RANGE * smallest)
    for n in range(box.n.length):
        alike &= statuses[n] != ALL
    if alike and not is_extreme(merged, smallest_positive, largest):
        return

    selection, tiles = box_selection(p, selection_map, group, box, phase), box.d.length * box.h.length * box.w.length
    v, outputs = p.direct.window, d.outputs * h.outputs * w.outputs
    kind = p.direct.kind
    most = outputs if is_causal(kind, v.d) or is_causal(kind, v.h) or is_causal(kind, v.w) else outputs // 2
    for n in range(box.n.length):
        live, refused = verdict + (TILE_IS_LIVE + n * tiles), most + 1
        if statuses[n] != ALL:
            refused = _judge_image(merged + n * pixels, g, box, all_read, most, selection, n, live)
        if refused > most:  # the few tiles that are left would cost more than they save
            _select(selection, n, Span(0, d.outputs), Span(0, h.outputs), Span(0, w.outputs))
        for tile in range(tiles):
            live[tile] = 0 if refused > most else live[tile]
            verdict[LIVE_TILES] -= 1 - live[tile]
        if refused:
            verdict[SELECTS] = 1
            if statuses[n] == NONE:  # other threads may store the same
                statuses[n] = SOME


# The weight gradient.


@inline
def _terms_of(a: _Windows, tap: int, outputs: Span) -> Span:
    """Those of the outputs whose tap reads no padding; or if there are none, the box's nearest that does."""
    halves = a.step - 1  # the stride is 1 or 2
    first = max(-(a.low + tap >> halves), 0)
    stop = min((a.inputs - 1 - a.low - tap >> halves) + 1, a.outputs)
    start = clip(outputs.first, first, stop - 1)
    return Span(start, clip(outputs.first + outputs.length, start + 1, stop) - start if first < stop else 0)


@inline
def _no_tap_is_padding(a: _Windows) -> bool:
    everything = Span(0, a.outputs)
    for tap in range(a.high - a.low):  # noqa: SIM110, as Numba has no generators
        if not _terms_of(a, tap, everything).length:
            return False
    return True


@inline
def _tap_reaches(x: Ptr, dy: Ptr, g: _Geometry, d: Span, h: Span, w: Span, largest: float) -> bool:
    """Whether a tap has a product within range of `largest`. `x` is at what the first output reads through the tap."""
    for i in range(d.first, d.first + d.length):
        for j in range(h.first, h.first + h.length):
            x_row = x + (i * g.d.step * g.h.inputs + j * g.h.step) * g.w.inputs
            dy_row = dy + (i * g.h.outputs + j) * g.w.outputs
            for k in range(w.first, w.first + w.length):
                if MOST_RANGE * x_row[k * g.w.step] * dy_row[k] >= largest:
                    return True
    return False


@inline
def _are_moderate(like: Ptr, x: Extremes, dy: Extremes) -> bool:
    """Whether x and dy have no outliers, and will neither overflow nor underflow. Pooling leaves zeros in dy."""
    largest = max(x.largest, dy.largest)
    if min(x.largest, dy.largest) == 0:
        return largest <= most_magnitude(like)
    even = x.largest <= MOST_SPREAD * x.smallest and dy.largest <= MOST_SPREAD * dy.smallest_positive
    within = least_magnitude(like) <= min(x.smallest, dy.smallest_positive) and largest <= most_magnitude(like)
    return even and within and 1.0 * x.largest * dy.largest >= least_product(like)


@inline
def _terms_are_safe(x: Ptr, dy: Ptr, g: _Geometry, planes: Span, rows: Span, columns: Span) -> bool:
    """Whether Winograd's algorithm may sum the weight gradient's terms of the tile that has these outputs."""
    d, h, w = g
    mixed = _inputs_of(d, planes.first, d.tile), _inputs_of(h, rows.first, h.tile), _inputs_of(w, columns.first, w.tile)
    of_x = _extremes_in(x, h.inputs, w.inputs, mixed[0], mixed[1], mixed[2])
    of_dy = _extremes_in(dy, h.outputs, w.outputs, planes, rows, columns)
    if not _are_moderate(x, of_x, of_dy):
        return False
    largest = 1.0 * of_x.largest * of_dy.largest
    for i in range(d.high - d.low if largest else 0):
        d_terms = _terms_of(d, i, planes)
        for j in range(h.high - h.low):
            h_terms, row = _terms_of(h, j, rows), x + ((d.low + i) * h.inputs + h.low + j) * w.inputs
            for k in range(w.high - w.low):
                if not _tap_reaches(row + (w.low + k), dy, g, d_terms, h_terms, _terms_of(w, k, columns), largest):
                    return False
    return True


@inline
def local_selection(p: Plan, flags: Bytes) -> Selection:
    """Flags for the pixels of one box of the weight gradient."""
    g = p.pieces
    return Selection(flags, g.depth * g.height * g.width, g.height * g.width, g.width, 1)


@inline
def judge_terms(p: Plan, x: Ptr, dy: Ptr, box: Box, phase: int, flags: Bytes, verdict: Ints) -> None:
    """Fill in the verdict on a box, from the magnitudes of x and dy. If it selects any pixel, it sets all `flags`."""
    g = _geometry(p, box, phase)
    d, h, w = g
    images, x_pixels, dy_pixels = box.n.length, d.inputs * h.inputs * w.inputs, d.outputs * h.outputs * w.outputs
    merge(x, 1, 0, images * x_pixels, x)
    merge(dy, 1, 0, images * dy_pixels, dy)
    verdict[LIVE_TILES], verdict[SELECTS] = images * box.d.length * box.h.length * box.w.length, 0

    of_x, of_dy = extremes(x, 1, 0, 1, 0, images * x_pixels), extremes(dy, 1, 0, 1, 0, images * dy_pixels)
    all_read = _no_tap_is_padding(d) and _no_tap_is_padding(h) and _no_tap_is_padding(w)
    alike = all_read and 1.0 * of_x.largest * of_dy.largest <= MOST_RANGE * of_x.smallest * of_dy.smallest
    if alike and _are_moderate(x, of_x, of_dy):
        return

    selection, tile, tiles = local_selection(p, flags), 0, verdict[LIVE_TILES]
    for place in range(images * selection.n):
        flags[place] = 0
    for n in range(images):
        for i in range(box.d.length):
            for j in range(box.h.length):
                planes, rows = _outputs_of(d, i * d.tile, d.tile), _outputs_of(h, j * h.tile, h.tile)
                for k in range(box.w.length):
                    columns = _outputs_of(w, k * w.tile, w.tile)
                    live = _terms_are_safe(x + n * x_pixels, dy + n * dy_pixels, g, planes, rows, columns)
                    if not live:
                        _select(selection, n, planes, rows, columns)
                        verdict[LIVE_TILES], verdict[SELECTS] = verdict[LIVE_TILES] - 1, 1
                    verdict[TILE_IS_LIVE + tile] = int(live)
                    tile += 1
        if 2 * verdict[LIVE_TILES] < tiles:  # the few that are left would cost more than they save
            for m in range(images):
                _select(selection, m, Span(0, d.outputs), Span(0, h.outputs), Span(0, w.outputs))
            verdict[LIVE_TILES] = 0
            return
