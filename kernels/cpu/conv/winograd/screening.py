"""The screening before Winograd's forward pass or data gradient: what leaves whole images to the direct algorithm.

Phase 0 looks at the weights. A tile would spread one that is not finite, and overflow or underflow with extreme
ones. Where a tap is masked or negligible, it would let the inputs under that tap move the output's last bits. Phase 1
looks for images that start with zeros, as after causal padding by hand, and makes the selection map.
"""

from hotloop.kernels.core.problems import BACKWARD_DATA
from hotloop.kernels.cpu.conv.direct.plan import Plan as DirectPlan
from hotloop.kernels.cpu.conv.direct.selection import ALL, NONE, image_pixels, selection_in
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import clip
from hotloop.kernels.cpu.jit.memory import Bytes, Ints, Ptr, address_of, as_ints
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.magnitudes import largest_of
from hotloop.kernels.cpu.window import Axis, Strides, offset

from .guard import MOST_SPREAD, least_magnitude, least_product, most_magnitude
from .plan import Plan, is_causal


@inline
def _list_tap_offsets(q: DirectPlan, offsets: Ints) -> None:
    for tap in range(q.taps):
        rest, w = divmod(tap, q.window.w.taps)
        d, h = divmod(rest, q.window.h.taps)
        offsets[tap] = offset(q.weights, 0, d, h, w)


@inline
def _is_dense(q: DirectPlan) -> bool:
    """Whether the weights fill one piece of memory from their first element on, in any order of axes."""
    v, s = q.window, q.weights
    last = (q.groups - 1) * q.per_group + (q.inputs - 1) * s.c
    last += offset(s, q.outputs - 1, v.d.taps - 1, v.h.taps - 1, v.w.taps - 1)
    return min(q.per_group, s.n, s.c, s.d, s.h, s.w) >= 0 and last + 1 == q.groups * q.outputs * q.inputs * q.taps


@inline
def _largest_weight(q: DirectPlan, weights: Ptr, offsets: Ints, first: int, stop: int) -> float:
    """The largest magnitude in a share of the weights, which is counted in dest channels of all groups."""
    if _is_dense(q):
        return largest_of(weights + first * q.inputs * q.taps, 1, (stop - first) * q.inputs * q.taps)
    largest = 0.0
    for channel in range(first, stop):
        group, j = divmod(channel, q.outputs)
        for tap in range(q.taps):
            start = weights + (group * q.per_group + j * q.weights.n + offsets[tap])
            largest = max(largest, largest_of(start, q.weights.c, q.inputs))
    return largest


@inline
def _may_be_masked(q: DirectPlan, weights: Ptr, offsets: Ints, by_dest: bool, share: int, shares: int) -> bool:
    """Whether a dest channel, or a source channel, has a tap that is negligible throughout, and another that is not.

    Negligible is zero, or tiny beside the largest of the taps' first weights. So a tap's first weight mostly settles
    that. Weights with so many zeros that the search gets long count as masked.
    """
    s = q.weights
    channels, step, others, other_step = (q.outputs, s.n, q.inputs, s.c) if by_dest else (q.inputs, s.c, q.outputs, s.n)
    first, stop = q.groups * channels * share // shares, q.groups * channels * (share + 1) // shares
    patience = (2 + (stop - first) // 16) * q.taps * others
    for channel in range(first, stop):
        group, place = divmod(channel, channels)
        start, negligible, negligible_taps = weights + (group * q.per_group + place * step), 0.0, 0
        for tap in range(q.taps):
            negligible = max(negligible, abs(start[offsets[tap]]) / MOST_SPREAD)
        for tap in range(q.taps):
            passed = 0
            while passed < others and abs(start[offsets[tap] + passed * other_step]) <= negligible:
                passed += 1
            negligible_taps, patience = negligible_taps + int(passed == others), patience - passed
        if 0 < negligible_taps < q.taps or patience < 0:
            return True
    return False


@inline
def _is_zero(image: Ptr, s: Strides, channels: int, depth: int, height: int, width: int) -> bool:
    for z in range(depth):
        for y in range(height):
            for x in range(width):
                for c in range(channels):
                    if image[offset(s, 0, z, y, x) + c * s.c] != 0:
                        return False
    return True


@inline
def _searched_length(kind: int, axis: Axis) -> int:
    """The source's positions; on a causal axis only those of the first window, lest later ones change the algorithm."""
    size, before = axis.size, axis.before
    if kind == BACKWARD_DATA:
        size, before = axis.out, (axis.taps - 1) * axis.dilation - axis.before
    return clip((axis.taps - 1) * axis.dilation + 1 - before, 1, size) if is_causal(kind, axis) else size


@inline
def _starts_with_zeros(p: Plan, image: Ptr) -> bool:
    """Whether the first slice is zero along an axis on which a tile mixes the windows."""
    q, v = p.direct, p.direct.window
    d, h, w = _searched_length(q.kind, v.d), _searched_length(q.kind, v.h), _searched_length(q.kind, v.w)
    for m, depth, height, width in ((p.d.m, 1, h, w), (p.h.m, d, 1, w), (p.w.m, d, h, 1)):
        if m > 2 and _is_zero(image, q.source, q.inputs, depth, height, width):
            return True
    return False


@Kernel
def screen(item: Item, p: Plan, selection_map: Bytes, source: Ptr, weights: Ptr, faults: Ptr) -> None:
    """`faults` holds whether each item of phase 0 has found one; if it is null, the shared memory does."""
    q, faults = p.direct, faults if address_of(faults) else item.shared
    shares = p.screening.first
    if item.phase == 0:
        channels, offsets = q.groups * q.outputs, as_ints(item.scratch)
        _list_tap_offsets(q, offsets)
        first, stop = channels * item.number // shares, channels * (item.number + 1) // shares
        largest = _largest_weight(q, weights, offsets, first, stop)
        found = largest > most_magnitude(weights) or largest * least_magnitude(weights) < least_product(weights)
        for by_dest in (True, False):
            found = found or _may_be_masked(q, weights, offsets, by_dest, item.number, shares)
        faults[item.number] = 1.0 if found else 0.0
        return
    images, pixels, unfit = q.groups * q.window.batch, image_pixels(q), largest_of(faults, 1, shares) > 0
    for number in range(images * item.number // p.screening.second, images * (item.number + 1) // p.screening.second):
        group, n = divmod(number, q.window.batch)
        image = source + (group * q.inputs * q.source.c + n * q.source.n)
        direct = unfit or (not p.forced and _starts_with_zeros(p, image))
        selection_map[number], flags = ALL if direct else NONE, selection_in(q, selection_map, group, n).flags
        for pixel in range(pixels):
            flags[pixel] = int(direct)
