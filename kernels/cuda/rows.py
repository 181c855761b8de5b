"""Formulas that reduce along the rows of a matrix, and then give values for its rows and for its elements.

A formula is given a `Row`, whose `sum` and `max` stand for reductions. Those that do not depend on one another share a
sweep over the row, which after the first comes from the cache. A row belongs to part of a warp, which reduces by
shuffles, or if it is long to a block.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, clip
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.tracing import Real

from .jit import formulas, indexing
from .jit.intrinsics import Value, at_least, at_most, barrier, cast, exchanged, loop, shared, unrolled, when
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, Ptr, variants
from .tuning import LONG_ROW, THREADS

Results = tuple[list[Real], list[Real]]  # a formula's values for a row, and for an element
_COMBINE: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "max": (-math.inf, at_least),
}


class Program(NamedTuple):
    """Each source is of `(*inputs, *numbers, hot, *all reductions)`."""

    sweeps: tuple[
        tuple[tuple[tuple[int, str], ...], str], ...
    ]  # the number and kind of its reductions, and their terms
    per_row: str
    per_element: str
    counts: tuple[int, int, int]  # of reductions, and of the two kinds of results


class Row:
    """`hot` is 1 in the column of the row's label, and 0 elsewhere."""

    def __init__(self, given: int) -> None:
        self.hot, self._first = tracing.Value(f"v[{given}]"), given + 1
        self.reductions: list[tuple[int, str, tracing.Value]] = []  # each with its sweep
        self._sweeps: dict[int, int] = {}  # by the serial of a result

    def _reduced(self, kind: str, term: Real) -> tracing.Value:
        result, term = tracing.Value(f"v[{self._first + len(self.reductions)}]"), tracing.real(term)
        sweep = self._sweeps[result.serial] = 1 + max(self._sweeps.get(v.serial, -1) for v in tracing.ancestors([term]))
        self.reductions.append((sweep, kind, term))
        return result

    def sum(self, term: Real) -> tracing.Value:
        return self._reduced("sum", term)

    def max(self, term: Real) -> tracing.Value:
        return self._reduced("max", term)


@functools.cache
def traced(formula: Callable[..., tuple[Sequence[Real], Sequence[Real]]], given: int, *options: Any) -> Program:
    """From `formula(*options, row, *inputs, *numbers)`, which gives the results for a row and those for an element."""
    results, sweeps = formula(*options, row := Row(given), *tracing.arguments(given)), []
    for sweep in sorted({number for number, _, _ in row.reductions}):
        members = [(i, kind, term) for i, (number, kind, term) in enumerate(row.reductions) if number == sweep]
        sweeps.append((tuple(member[:2] for member in members), tracing.source([member[2] for member in members], {})))
    per_row, per_element = (tracing.source([*map(tracing.real, values)], {}) for values in results)
    return Program(tuple(sweeps), per_row, per_element, (len(row.reductions), len(results[0]), len(results[1])))


class Plan(NamedTuple):
    rows: Any
    columns: Any
    shift: Any  # the logarithm of a row's threads
    steps: tuple[tuple[Any, Any], ...]  # of the inputs and the results


def _across(x: Value, kind: str, group: Value, thread: Value, like: Value) -> Value:
    """The reduction over a row's threads, in all of them."""
    combine = _COMBINE[kind][1]
    for distance in 16, 8, 4, 2, 1:
        x = when(group > distance, functools.partial(lambda x, d: combine(x, exchanged(x, d)), x, distance), x)

    def between_warps() -> Value:
        barrier()
        when(thread % 32 == 0, lambda: shared(like).__setitem__(thread // 32, x))
        barrier()
        return functools.reduce(combine, [shared(like)[warp] for warp in range(THREADS // 32)])

    return when(group > 32, between_warps, x)


@variants
def _kernel(dtype: DType, program: Program, inputs: int, numbers: int) -> Kernel:
    reductions, row_results, _ = program.counts

    @unrolled
    def row(plan: Plan, n: Value, thread: Value, arrays: Any, given: Any, labels: Value) -> None:
        group, like = 1 << plan.shift, arrays[0]
        live, lane, number = n >> plan.shift < plan.rows, n & group - 1, at_most(n >> plan.shift, plan.rows - 1)
        starts = [array + number * steps[0] for array, steps in zip(arrays, plan.steps, strict=True)]
        label, known = when(labels.present, lambda: labels[number], -1), [like.zero] * reductions

        def evaluated(source: str, j: Value) -> tuple[Value, ...]:
            elements = (starts[i][j * plan.steps[i][1]] for i in range(inputs))
            return formulas.compiled(source)((*elements, *given, cast(label == j, like.zero.type), *known))

        def sweep(members: Any, source: str) -> None:
            def add(j: Value, parts: Any) -> Any:
                terms = zip(members, parts, evaluated(source, j), strict=True)
                return tuple(_COMBINE[kind][1](part, term) for (_, kind), part, term in terms)

            nothing = tuple(cast(_COMBINE[kind][0], like.zero.type) for _, kind in members)
            for (i, kind), part in zip(members, loop(lane, plan.columns, group, add, nothing), strict=True):
                known[i] = _across(part, kind, group, thread, like)

        def store(source: str, first: int, j: Value, _: None = None) -> None:
            for i, value in enumerate(evaluated(source, j), first):
                starts[i][j * plan.steps[i][1]] = value

        for members, source in program.sweeps:
            sweep(members, source)
        when(live & (lane == 0), lambda: store(program.per_row, inputs, lane))
        each = functools.partial(store, program.per_element, inputs + row_results)
        when(live, lambda: loop(lane, plan.columns, group, each))

    @cuda.jit
    def reduce(plan: Plan, arrays: tuple[Ptr, ...], given: tuple[float, ...], labels: Ints) -> None:
        row(plan, cuda.blockIdx.x * THREADS + cuda.threadIdx.x, cuda.threadIdx.x, arrays, given, labels)

    return Kernel(reduce, THREADS)


def run(
    program: Program, inputs: Sequence[Array], results: Sequence[Array], numbers: Sequence[float] = (),
    labels: Array | None = None,
) -> None:  # fmt: skip
    """All broadcast to the first input, which is a matrix. The results for rows come first, and are columns."""
    arrays, dtype = (*inputs, *results), inputs[0].dtype
    rows, columns = inputs[0].shape
    shift = THREADS.bit_length() - 1 if columns > LONG_ROW else clip((ceil_div(columns, 4) - 1).bit_length(), 2, 5)
    steps: Any = tuple(indexing.steps(array, 2) for array in arrays)
    kernel, plan = _kernel(dtype, program, len(inputs), len(numbers)), Plan(rows, columns, shift, steps)
    launch = Launch(kernel, plan, ceil_div(rows << shift, THREADS), THREADS // 32 * dtype.itemsize)
    launch.add_step(arrays, tuple(numbers), labels)


def matrix(array: Array, order: Sequence[int]) -> Array:
    """A view of an array that is dense in this order, with a row for each run of its last axis."""
    return array.transpose(order).reshape(array.size // array.shape[order[-1]], array.shape[order[-1]], copy=False)
