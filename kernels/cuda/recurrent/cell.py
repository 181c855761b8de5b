"""A recurrent step, fused: the product with `w_hh`, and then any cell's formula, in both passes.

A warp has 8 units of 4 sequences. Four lanes share each unit's sums, and shuffles leave each of them the gates of one
sequence. A *phase* is one stage of one step. A block that has all units of its sequences needs only its own barrier
between phases, so it runs them all in one launch, with the weights in shared memory if they fit. Otherwise the units
are spread over blocks, and each phase is a launch.

Sequences are batch-major and dense: `hs` (stages, N, T, H) has each phase's input h, `kept` (stages, slots, N, T, H)
what the backward formula needs, and the gates' arrays are (N, T, gates * H).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import DType
from hotloop.kernels.cuda.jit import formulas, indexing
from hotloop.kernels.cuda.jit.indexing import Divisor
from hotloop.kernels.cuda.jit.intrinsics import (
    Value,
    at_most,
    exchanged,
    fma,
    load_quad,
    loop,
    shared,
    unrolled,
    when,
    where,
)
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Bytes, Kernel, Ptr, variants
from hotloop.kernels.formulas.cells import Program

UNITS, SEQUENCES = 8, 4  # of a warp
MOST_WARPS = 8  # in a block: with more, a thread would have too few registers
_GATES_AT_ONCE = 4


class Plan(NamedTuple):
    batch: Any
    steps: Any
    hidden: Any
    reverse: Any
    reset: Any
    blocks: Divisor  # along the units
    units: Any  # of a block
    warps: Divisor  # of a block, along the units
    groups: Any  # and along the sequences
    fused: Any  # whether the product is made here
    rows: Any  # of the weights: w_hh, or for the backward pass its transpose
    columns: Any
    pitch: Any  # of their copy in shared memory, or 0
    mask: tuple[Any, Any]  # steps
    y: tuple[Any, Any, Any]  # steps; also those of dy


class _Worker(NamedTuple):
    """What one thread works on, in all phases."""

    sequence: Value
    unit: Value  # the first of its warp
    stop: Value  # of the block's units
    lane: Value
    weights: Value  # in global memory

    def row(self, plan: Plan, number: Value) -> Value:
        """A row of the weights: in shared memory if the block keeps them there."""
        kept = plan.pitch > 0
        return where(kept, shared(self.weights), self.weights) + number * where(kept, plan.pitch, plan.columns)


@unrolled
def _begin(plan: Plan, block: Value, thread: Value, threads: Value, w: Value) -> _Worker:
    def copy(i: Value, _: None) -> None:
        shared(w)[i // plan.columns * plan.pitch + i % plan.columns] = w[i]

    when(plan.pitch > 0, lambda: loop(thread, plan.rows * plan.columns, threads, copy))
    (outer, part), (group, warp) = indexing.divided(block, plan.blocks), indexing.divided(thread // 32, plan.warps)
    first, stop = part * plan.units + warp * UNITS, at_most((part + 1) * plan.units, plan.hidden)
    return _Worker((outer * plan.groups + group) * SEQUENCES + thread % 4, first, stop, thread % 32, w)


def _product(
    plan: Plan, worker: _Worker, rows: Sequence[Value], inputs: Value, step: Value, terms: Value
) -> list[Value]:
    """Each of these rows of weights times the `inputs` of the thread's sequence, which are `step` apart."""
    part = worker.lane % 4
    starts = [inputs + at_most(worker.sequence - part + i, plan.batch - 1) * step for i in range(SEQUENCES)]

    def add(chosen: Sequence[Value], k: Value, sums: Any) -> Any:
        right, left = ([load_quad(start + k, 1, terms - k) for start in side] for side in (starts, chosen))
        for lane in range(4):
            sums = tuple(
                tuple(fma(a[lane], b[lane], x) for b, x in zip(right, row, strict=True))
                for a, row in zip(left, sums, strict=True)
            )
        return sums

    def halved(sums: Sequence[Value], half: int) -> list[Value]:
        upper, pairs = part & half != 0, zip(sums[:half], sums[half:], strict=True)
        return [where(upper, b, a) + exchanged(where(upper, a, b), half) for a, b in pairs]

    found = []
    for first in range(0, len(rows), _GATES_AT_ONCE):
        chosen = rows[first : first + _GATES_AT_ONCE]
        zeros = ((inputs.zero,) * SEQUENCES,) * len(chosen)
        found += [
            halved(halved(sums, 2), 1)[0] for sums in loop(4 * part, terms, 16, functools.partial(add, chosen), zeros)
        ]
    return found


class _Cell(NamedTuple):
    """A thread's sequence and unit at one step. Those that do not exist stand in for the last, and store nothing."""

    live: Value
    present: Value
    sequence: Value
    unit: Value
    t: Value
    row: Value  # among the N * T

    def each(self, plan: Plan, start: Value, count: int) -> list[Value]:
        """Pointers to this cell's elements in an array (count, N, H)."""
        return [start + ((i * plan.batch + self.sequence) * plan.hidden + self.unit) for i in range(count)]

    def history(self, plan: Plan, start: Value, index: int) -> Value:
        """The pointer to this cell's element in an array (..., N, T, H)."""
        return start + ((index * plan.batch * plan.steps + self.row) * plan.hidden + self.unit)

    def gate(self, plan: Plan, start: Value, gates: int, index: int) -> Value:
        return start + ((self.row * gates + index) * plan.hidden + self.unit)

    def output(self, plan: Plan, y: Value) -> Value:
        return y + indexing.dot((self.sequence, self.t, self.unit), plan.y)

    def carried(self, plan: Plan, new: Value, old: Value) -> Value:
        return where(self.present, new, where(plan.reset != 0, 0, old))


def _each_stage(program: Program, stage: Callable[..., None]) -> Callable[..., None]:
    """The function that runs one phase, from `stage(number, first gate, plan, worker, cell, step, arrays)`."""

    @unrolled
    def phase(plan: Plan, worker: _Worker, number: Value, first_unit: Value, arrays: Any, mask: Value) -> None:
        i, unit = number // len(program.stages), first_unit + worker.lane // 4
        t, sequence = where(plan.reverse != 0, plan.steps - 1 - i, i), at_most(worker.sequence, plan.batch - 1)
        present = when(mask.present, lambda: mask[indexing.dot((sequence, t), plan.mask)] != 0, True)
        live = (worker.sequence < plan.batch) & (unit < worker.stop)
        cell = _Cell(live, present, sequence, at_most(unit, worker.stop - 1), t, sequence * plan.steps + t)
        for s in range(len(program.stages)):
            first = sum(earlier.gates for earlier in program.stages[:s])
            when(number % len(program.stages) == s, functools.partial(stage, s, first, plan, worker, cell, i, arrays))

    return phase


def _kernel(program: Program, stage: Callable[..., None], direction: int) -> Kernel:
    phase = _each_stage(program, stage)

    @cuda.jit
    def steps(plan: Plan, w: Ptr, arrays: tuple[Ptr, ...], mask: Bytes, first: int, count: int) -> None:
        worker = _begin(plan, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x, w)
        for i in range(count):
            cuda.syncthreads()
            unit = worker.unit
            while unit < worker.stop:  # a range would divide
                phase(plan, worker, first + direction * i, unit, arrays, mask)
                unit += plan.warps.value * UNITS

    return Kernel(steps, 32 * MOST_WARPS)


@variants
def forward(dtype: DType, program: Program) -> Kernel:
    """The forward kernel. Where the plan is not fused, `given` has the recurrent products."""

    def stage(s: int, first: int, plan: Plan, worker: _Worker, cell: _Cell, i: Value, arrays: Any) -> None:
        products, given, params, hs, states, kept, y, last_h = arrays
        gates, last = range(first, first + program.stages[s].gates), s + 1 == len(program.stages)
        places, zero = cell.each(plan, states, program.registers), y.zero
        x = [cell.gate(plan, products, program.gates, g)[0] for g in gates]
        old = [
            when(cell.live, functools.partial(place.__getitem__, 0), zero)
            for place in (cell.history(plan, hs, s), *places)
        ]
        p = [params[j * plan.hidden + cell.unit] for j in range(program.params)]
        rows = [worker.row(plan, g * plan.hidden + cell.unit) for g in gates]
        inputs = hs + (s * plan.batch * plan.steps + cell.t) * plan.hidden
        r = _product(plan, worker, rows, inputs, plan.steps * plan.hidden, plan.hidden * plan.fused)
        r = when(plan.fused == 0, lambda: tuple(cell.gate(plan, given, program.gates, g)[0] for g in gates), tuple(r))
        results = formulas.compiled(program.stages[s].forward)((*x, *r, *old, *p))

        def keep() -> None:
            for j, value in enumerate(results[len(old) :]):
                cell.history(plan, kept, s * program.slots + j)[0] = value

        def store() -> None:
            following = cell.history(plan, hs, (s + 1) % len(program.stages))
            if last:
                cell.output(plan, y)[0] = where(cell.present, results[0], 0)
                following += where(plan.reverse != 0, -plan.hidden, plan.hidden)
                following = where(i + 1 < plan.steps, following, cell.each(plan, last_h, 1)[0])
            for place, new, before in zip((following, *places), results, old, strict=False):
                place[0] = cell.carried(plan, new, before)
            when(kept.present, keep)

        when(cell.live, store)

    return _kernel(program, stage, 1)


@variants
def backward(dtype: DType, program: Program) -> Kernel:
    """The backward kernel. A phase first adds to `dh` what the weights pass back from the next. `dr` may be `dx`."""

    def stage(s: int, first: int, plan: Plan, worker: _Worker, cell: _Cell, i: Value, arrays: Any) -> None:
        dy, params, hs, kept, dh, dstates, dparams, dx, dr = arrays
        definition, last = program.stages[s], s + 1 == len(program.stages)
        start, later = 0 if last else first + definition.gates, program.stages[(s + 1) % len(program.stages)]
        t = cell.t + where(plan.reverse != 0, -1, cell.t.zero + 1) if last else cell.t
        terms = later.gates * plan.hidden * (where(i + 1 < plan.steps, plan.fused, 0) if last else plan.fused)
        row, width = worker.row(plan, cell.unit) + start * plan.hidden, program.gates * plan.hidden
        saved = [cell.history(plan, kept, s * program.slots + j)[0] for j in range(definition.kept)]
        (through,) = _product(plan, worker, [row], dr + (t * width + start * plan.hidden), plan.steps * width, terms)

        def step() -> None:
            places = cell.each(plan, dh, 1) + cell.each(plan, dstates, program.registers)
            sums = cell.each(plan, dparams, program.params)
            old, before = [places[0][0] + through, *(place[0] for place in places[1:])], [place[0] for place in sums]
            total = when(dy.present, lambda: old[0] + cell.output(plan, dy)[0], old[0]) if last else old[0]
            p = [params[j * plan.hidden + cell.unit] for j in range(program.params)]
            results = iter(
                formulas.compiled(definition.backward)((total, *old[1:], cell.history(plan, hs, s)[0], *p, *saved))
            )
            for place, value in zip(places, old, strict=True):
                place[0] = cell.carried(plan, next(results), value)
            for place, value in zip(sums, before, strict=True):
                place[0] = value + where(cell.present, next(results), 0)
            for g, value in enumerate([next(results) for _ in range(definition.gates)]):
                recurrent = next(results) if definition.apart >> g & 1 else value
                cell.gate(plan, dx, program.gates, first + g)[0] = where(cell.present, value, 0)
                cell.gate(plan, dr, program.gates, first + g)[0] = where(cell.present, recurrent, 0)

        when(cell.live, step)

    return _kernel(program, stage, -1)
