"""What the two passes of the time loop have in common."""

from typing import NamedTuple

from hotloop.kernels.cpu.gemm.microkernel import STRETCH, multiply_scaled
from hotloop.kernels.cpu.gemm.prefetching import Region
from hotloop.kernels.cpu.jit.compiler import inline, routine
from hotloop.kernels.cpu.jit.integers import ceil_div, even_size
from hotloop.kernels.cpu.jit.memory import (
    Bytes,
    Ints,
    Ptr,
    Struct,
    address_of,
    as_bytes,
    call,
    itemsize,
    local_ints,
    null,
    struct,
)
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, splat, store, store_first
from hotloop.kernels.cpu.tuning import DEPTH, PANEL_BYTES

from .plan import Loop, Problem


@struct
class Code(Struct):
    """The addresses of the routines that a pass calls."""

    product: int  # the micro-kernel for panels of w_ih, and for the weight gradients
    step_product: int  # the micro-kernel for panels of w_hh
    normalise: int
    unpacked: int  # the GEMM on weights that are not packed
    first_stage: int
    second_stage: int
    projection_product: int  # in the forward pass, the micro-kernel for panels of w_hr


class Share(NamedTuple):
    """An item's share of each turn of the time loop: some sequences, some units, and some columns of h."""

    first: int  # sequences
    stop: int
    low: int  # units, in whole vectors
    high: int
    h_low: int  # the same as the units, unless there is a projection
    h_high: int
    gaps: int  # the padding before its rows: one `Loop.gap` for each earlier group


@inline
def _block_of(padded: int, grain: int, block: int, blocks: int) -> tuple[int, int]:
    grains = ceil_div(padded, grain)
    return grains * block // blocks * grain, min(grains * (block + 1) // blocks * grain, padded)


@inline
def share_of(q: Problem, loop: Loop, group: int, block: int, blocks: int) -> Share:
    low, high = _block_of(loop.padded, loop.grain, block, blocks)
    h_low, h_high = _block_of(loop.padded_outputs, loop.panel, block, blocks) if q.projection else (low, high)
    first, stop = q.batch * group // loop.groups, q.batch * (group + 1) // loop.groups
    return Share(first, stop, low, high, h_low, h_high, group * loop.gap)


@inline
def gates_of(q: Problem, stage: int) -> tuple[int, int]:
    """A stage's first gate, and how many it has."""
    return (q.early_gates, q.gates - q.early_gates) if stage else (0, q.early_gates)


@inline
def piece_at(loop: Loop, low: int, high: int, turned: int, offset: int) -> tuple[int, int]:
    """The first unit and the size of a piece. Odd steps are `turned`: they start with the weights still in cache."""
    last = (high - low - 1) // loop.piece * loop.piece
    unit = low + (last - offset if turned else offset)
    return unit, min(loop.piece, high - unit)


@inline
def set_array(arrays: Ints, index: int, pointer: Ptr, pitch: int) -> None:
    arrays[2 * index], arrays[2 * index + 1] = address_of(pointer), pitch


@routine
def multiply_panels(
    a: Ptr, rows: Ints, count: int, columns: Ints, terms: int, b: Bytes, b_itemsize: int, scales: Ptr, panel: int,
    c: Ptr, width: int, add: int, product: int, spacing: int, turned: int,
) -> None:  # fmt: skip
    """A GEMM of the listed rows with `width` columns of a packed B, which start at the beginning of a panel.

    Only the micro-kernel `product` knows the dtype of B, so that this and its callers are compiled once for all.
    `scales` is null, unless that dtype is int8.

    If `turned`, it starts from the last panel, which an earlier call may have left in cache. Where it also adds, as in
    the backward pass, it starts from the last terms too. Forward results do not depend on `turned` or `panel`.
    """
    depth = even_size(terms, PANEL_BYTES // (panel * b_itemsize) if add else DEPTH, STRETCH)
    runs, last, deepest = local_ints(2), (width - 1) // panel * panel, (terms - 1) // depth * depth
    runs[0], runs[1] = terms, 0
    for done in range(0, terms, depth):
        k = deepest - done if turned and add else done
        for offset in range(0, width, panel):
            j = last - offset if turned else offset
            stop, part, start = min(k + depth, terms), min(panel, width - j), b + j * terms * b_itemsize
            if address_of(scales):
                multiply_scaled(
                    product, a, rows, count, columns, k, stop, runs, start, c + j, part, null(c), null(rows),
                    Region(c, 0, 0, 0), add or k, spacing, scales + j,
                )  # fmt: skip
            else:
                call(product, a, rows, count, columns, k, stop, runs, start, c + j, part, null(c), add or k, spacing)


@inline
def multiply_wide_panels(
    a: Ptr, rows: Ints, count: int, columns: Ints, terms: int, b: Ptr, panel: int, c: Ptr, width: int, add: int,
    product: int, spacing: int, turned: int,
) -> None:  # fmt: skip
    """`multiply_panels` for a B that has the dtype of A and C."""
    multiply_panels(
        a,
        rows,
        count,
        columns,
        terms,
        as_bytes(b),
        itemsize(b),
        null(b),
        panel,
        c,
        width,
        add,
        product,
        spacing,
        turned,
    )


@routine
def blend(source: Ptr, pitch: int, count: int, dest: Ptr, slots: int, low: int, high: int, units: int) -> None:
    """Set the units from `low` up to `high` of a blended row from `count` plain rows of `units`, or else zeros."""
    step = lanes(dest)
    for j in range(low, high, step):
        for i in range(slots):
            value = load_first(source + (i * pitch + j), units - j) if i < count else splat(dest, 0.0)
            store(dest + (j * slots + i * step), value)


@routine
def unblend(source: Ptr, slots: int, dest: Ptr, pitch: int, count: int, low: int, high: int, units: int) -> None:
    """Copy the units from `low` up to `high` of a blended row to `count` plain rows."""
    step = lanes(dest)
    for j in range(low, high, step):
        for i in range(count):
            store_first(dest + (i * pitch + j), load(source + (j * slots + i * step)), units - j)


@inline
def set_state(q: Problem, share: Share, n: int, h: Ptr, state: Ptr, from_h: Ptr, from_state: Ptr) -> None:
    """Set a sequence's rows `h` and `state` from whole arrays, of which the second is (states, N, H). Null is zeros."""
    given_h, given_states = 1 if address_of(from_h) else 0, q.states if address_of(from_state) else 0
    at, low, high, outputs = n * q.hidden, share.low, share.high, q.projection or q.hidden
    blend(from_h + n * outputs, 0, given_h, h, 1, share.h_low, share.h_high, outputs)
    blend(from_state + at, q.batch * q.hidden, given_states, state, q.registers, low, high, q.hidden)


@inline
def get_state(q: Problem, share: Share, n: int, h: Ptr, state: Ptr, to_h: Ptr, to_state: Ptr) -> None:
    at, low, high, outputs = n * q.hidden, share.low, share.high, q.projection or q.hidden
    unblend(h, 1, to_h + n * outputs, 0, 1, share.h_low, share.h_high, outputs)
    unblend(state, q.registers, to_state + at, q.batch * q.hidden, q.states, low, high, q.hidden)
