"""A cell's formulas as routines, which the time loop calls by address on a list of sequences.

A *blended* row interleaves the gates, states or params: for each vector of hidden units, it holds one vector of each.
Such rows are padded to whole vectors; the spare lanes hold anything, and never mix with other lanes.

A routine finds its matrices, which have a row for each sequence, through `arrays`: each one's address and row pitch.
"""

from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of
from hotloop.kernels.cpu.simd.formulas import (
    compiled,
    load_each,
    places_from,
    rows_at,
    specialised,
    store_each,
    sum_into_each,
)
from hotloop.kernels.cpu.simd.vector import lanes, load, load_first, prefetch_vectors
from hotloop.kernels.cpu.tuning import CELL_VECTORS

FORWARD_ARRAYS, BACKWARD_ARRAYS = 7, 9


def forward_routine(source: str, gates: int, states: int, params: int, kept: int, slots: int) -> Routine:
    """The forward routine of a `cells.Stage` that saves `kept` values, in rows that have `slots` for each unit."""
    formula, first_kept = compiled(source), 1 + states
    fetched_x, fetched_keep = CELL_VECTORS * gates, CELL_VECTORS * slots

    def forward(like: Ptr, arrays: Ints, sequences: Ints, count: int, units: int) -> None:
        """Update `state`, and write `new_h` and, unless it is null, `keep`. All but h and new_h are blended."""
        step = lanes(like)
        for i in range(count):
            x, r, h, state, p, new_h, keep = rows_at(like, arrays, sequences[i], FORWARD_ARRAYS)
            ahead = rows_at(like, arrays, sequences[min(i + 1, count - 1)], FORWARD_ARRAYS)
            for j in range(0, units, CELL_VECTORS * step):
                if i + 1 < count:  # pieces of rows are too short for the hardware's prefetcher
                    prefetch_vectors(ahead[0] + j * gates, fetched_x)
                    if address_of(keep):
                        prefetch_vectors(ahead[6] + j * slots, fetched_keep)
                at = places_from(j, step, units - step, CELL_VECTORS)  # the last vector may be repeated
                products = load_each(x, at, gates, step, gates) + load_each(r, at, gates, step, gates)
                others = load_each(state, at, states, step, states) + load_each(p, at, params, step, params)
                results = formula(products + load_each(h, at, 1, 0, 1) + others)
                store_each(new_h, at, 1, 0, results, 0, 1)
                store_each(state, at, states, step, results, 1, states)
                if address_of(keep):
                    store_each(keep, at, slots, step, results, first_kept, kept)

    return specialised(Routine, forward, "cell_forward", source, gates, states, params, kept, slots)


def backward_routine(source: str, gates: int, states: int, params: int, kept: int, slots: int, apart: int) -> Routine:
    formula = compiled(source)
    first_dp, first_dx, first_dr = 1 + states, 1 + states + params, 1 + states + params + gates

    def backward(like: Ptr, arrays: Ints, sequences: Ints, count: int, units: int, gate_pitch: int) -> None:
        """Take `dh` and `dstate` back through the cell, but not the recurrent GEMM, and add to `dp`.

        `dx` and `dr` get the pre-activations' gradients, with the gates `gate_pitch` apart. `dy` may be null.
        """
        step = lanes(like)
        for i in range(count):
            dy, dh, dstate, h, p, keep, dp, dx, dr = rows_at(like, arrays, sequences[i], BACKWARD_ARRAYS)
            for j in range(0, units, step):
                total = load(dh + j) + load_first(dy + j, units - j) if address_of(dy) else load(dh + j)
                at = (j,)
                after = (total,) + load_each(dstate, at, states, step, states)  # noqa: RUF005
                others = load_each(p, at, params, step, params) + load_each(keep, at, slots, step, kept)
                results = formula(after + load_each(h, at, 1, 0, 1) + others)
                store_each(dh, at, 1, 0, results, 0, 1)
                store_each(dstate, at, states, step, results, 1, states)
                sum_into_each(dp, at, params, step, results, first_dp, params)
                store_each(dx, at, 1, gate_pitch, results, first_dx, gates)
                store_each(dr, at, 1, gate_pitch, results, first_dr, apart)

    return specialised(Routine, backward, "cell_backward", source, gates, states, params, kept, slots, apart)
