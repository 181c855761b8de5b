"""Runs the programs of `formulas.rows`.

A row belongs to part of a warp, which reduces by shuffles, or if it is long to a block. Every sweep after the first
reads the row from the cache. The column sums are a second step, which computes their terms from the rows' reductions.

The rows of a batch norm are too few and too long for that. There each sweep is a launch of `sums` or `elementwise`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, clip
from hotloop.kernels.core.views import View
from hotloop.kernels.formulas.rows import COLUMNS, POSITIONS, STARTS, Kind, Program, Sweep

from . import elementwise, sums
from .copying import uploaded
from .jit import formulas, indexing
from .jit.indexing import Divisor, divided, divisor, dot
from .jit.intrinsics import Value, at_least, at_most, barrier, cast, exchanged, loop, shared, unrolled, when
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, Ptr, variants
from .tuning import LONG_ROW, THREADS

_SPECIAL = Kind.NUMBER, Kind.ONE_HOT  # the inputs that a kernel does not read from an array of reals


class Plan(NamedTuple):
    rows: Any
    length: Any  # of a row
    shift: Any  # the logarithm of a row's threads
    groups: Divisor
    run: Divisor  # the length of the row's faster axis
    steps: tuple[tuple[Any, ...], ...]  # of each array: along the examples, the groups, and the slower and faster axis


def _combine(kind: str, total: Value, term: Value) -> Value:
    return at_least(total, term) if kind == "max" else total + term


def _with_arguments(source: str, arguments: tuple[str, ...], skipped: int = 0) -> str:
    """A source that gets a program's arguments from expressions, and leaves out its first `skipped` results."""
    named = source.replace("def formula", "def sweep")
    return f"{named}def formula(v):\n    return sweep(({', '.join(arguments)}, None))[{skipped}:]\n"


def _across(x: Value, kind: str, group: Value, thread: Value, like: Value) -> Value:
    """The reduction over a row's threads, in all of them."""
    combine = functools.partial(_combine, kind)
    for distance in 16, 8, 4, 2, 1:
        x = when(group > distance, functools.partial(lambda x, d: combine(x, exchanged(x, d)), x, distance), x)

    def between_warps() -> Value:
        barrier()
        when(thread % 32 == 0, lambda: shared(like).__setitem__(thread // 32, x))
        barrier()
        return functools.reduce(combine, [shared(like)[warp] for warp in range(THREADS // 32)])

    return when(group > 32, between_warps, x)


@variants
def _kernel(
    dtype: DType, program: Program, arguments: tuple[str, ...], inputs: int, wanted: tuple[bool, ...], is_matrix: bool
) -> Kernel:
    """Its arrays are `inputs` many, the results that are `wanted`, and for column sums each of the reductions.

    The `arguments` are expressions of `v = (*inputs, *reductions, number, one-hot)`.
    """
    places = {result: inputs + sum(wanted[:result]) for result, needed in enumerate(wanted) if needed}

    @unrolled
    def row(plan: Plan, n: Value, thread: Value, arrays: Any, given: Value, labels: Value) -> None:
        group, real = 1 << plan.shift, arrays[0].zero.type
        live, lane, number = n >> plan.shift < plan.rows, n & group - 1, at_most(n >> plan.shift, plan.rows - 1)
        indices: Any = (number, 0) if is_matrix else divided(number, plan.groups)
        starts = [array + dot(indices, steps[:2]) for array, steps in zip(arrays, plan.steps, strict=True)]
        label, known = when(labels.present, lambda: labels[number], -1), [arrays[0].zero] * len(program.reductions)

        def offset(array: int, j: Value) -> Value:
            return j * plan.steps[array][3] if is_matrix else dot(divided(j, plan.run), plan.steps[array][2:])

        def evaluated(source: str, j: Value) -> tuple[Value, ...]:
            elements = (starts[i][offset(i, j)] for i in range(inputs))
            formula = formulas.compiled(_with_arguments(source, arguments))
            return formula((*elements, *known, given, cast(label == j, real)))

        def reduce(sweep: Sweep) -> None:
            kinds = [program.reductions[i] for i in sweep.reductions]

            def add(j: Value, parts: Any) -> Any:
                return tuple(map(_combine, kinds, parts, evaluated(sweep.source, j)))

            parts = loop(lane, plan.length, group, add, tuple(cast(STARTS[kind], real) for kind in kinds))
            for i, kind, part in zip(sweep.reductions, kinds, parts, strict=True):
                total = _across(part, kind, group, thread, arrays[0])
                known[i] = total / cast(plan.length, real) if kind in ("mean", "estimate") else total

        def store(source: str, results: range, j: Value, _: None = None) -> None:
            for result, value in zip(results, evaluated(source, j), strict=False):
                if result in places:
                    starts[places[result]][offset(places[result], j)] = value

        def store_for_the_row() -> None:
            store(program.row_source, range(program.element_results, len(wanted)), lane)
            for start, value in zip(starts[inputs + len(places) :], known, strict=False):
                start[0] = value

        for sweep in program.sweeps[:-1]:
            reduce(sweep)
        when(live & (lane == 0), store_for_the_row)
        if any(wanted[: program.element_results]):
            each = functools.partial(store, program.sweeps[-1].source, range(program.element_results))
            when(live, lambda: loop(lane, plan.length, group, each))

    @cuda.jit
    def sweeps(plan: Plan, arrays: tuple[Ptr, ...], given: float, labels: Ints) -> None:
        row(plan, cuda.blockIdx.x * THREADS + cuda.threadIdx.x, cuda.threadIdx.x, arrays, given, labels)

    return Kernel(sweeps, THREADS)


def _launch_each_sweep(
    program: Program, arguments: tuple[str, ...], inputs: list[Array], number: float, results: Sequence[Array | None]
) -> None:
    """For a program without maxima and column sums, in which a sweep has either sums or means."""
    x, elements = inputs[0], program.element_results
    reductions = [layout.empty((*x.shape[:2], 1, 1), x) for _ in program.reductions]
    arrays = inputs + reductions
    for sweep in program.sweeps[:-1]:
        count = 1 if program.reductions[sweep.reductions[0]] == "sum" else x.shape[COLUMNS] * x.shape[POSITIONS]
        totals = [reductions[i] for i in sweep.reductions]
        sums.run(_with_arguments(sweep.source, arguments), arrays, totals, [number], count)
    for source, operands, made in (
        (program.row_source, [array[:, :, :1, :1] for array in arrays], results[elements:]),
        (program.sweeps[-1].source, arrays, results[:elements]),
    ):
        if wanted := [result for result in made if result is not None]:
            elementwise.run(_with_arguments(source, arguments), operands, wanted, [number])


def run(program: Program, inputs: Sequence[Any], results: Sequence[Array | None]) -> Array:
    """Adds the steps of a program, and returns its column sums as the rows of a matrix.

    The first input has all four axes, at any strides. The others broadcast to it or are plain numbers. The results for
    elements come before those for rows. Any may be None, and one may be an input too if there are no column sums.
    """
    x, count = inputs[0], program.column_results
    examples, groups, columns, positions = x.shape
    if not x.size:
        return layout.zeros((count, groups * columns), x)
    given = dict(zip(program.inputs, inputs, strict=True))
    number, labels = given.get(Kind.NUMBER, 0.0), given.get(Kind.ONE_HOT)
    read = [i for i, value in enumerate(inputs) if isinstance(value, View) and value is not labels]
    after = len(read) + len(program.reductions)
    places = {i: place for place, i in enumerate(read)}
    places |= {i: after + (kind is Kind.ONE_HOT) for i, kind in enumerate(program.inputs) if kind in _SPECIAL}
    arguments = tuple(f"v[{places[i]}]" if i in places else f"splat(v[0], {value})" for i, value in enumerate(inputs))
    arguments += tuple(f"v[{i}]" for i in range(len(read), after))
    length, is_matrix = columns * positions, groups == positions == 1
    totals = layout.empty((count, 1, groups, columns, 1), x)
    if not (program.reductions or count) or (program.row_results and examples == 1 and not is_matrix):
        _launch_each_sweep(program, arguments, [inputs[i] for i in read], number, results)
        return totals
    reductions = [layout.empty((examples, groups, 1, 1), x) for _ in program.reductions if count]
    arrays = [inputs[i] for i in read] + [result for result in results if result is not None] + reductions

    by_position = positions > 1 and (columns == 1 or x.strides[POSITIONS] < x.strides[COLUMNS])
    order = (0, 1, COLUMNS, POSITIONS) if by_position else (0, 1, POSITIONS, COLUMNS)
    shift = THREADS.bit_length() - 1 if length > LONG_ROW else clip((ceil_div(length, 4) - 1).bit_length(), 2, 5)
    steps = tuple(indexing.steps(array.transpose(order)) for array in arrays)
    plan = Plan(examples * groups, length, shift, divisor(groups), divisor(x.shape[order[-1]]), steps)
    wanted = tuple(result is not None for result in results)
    kernel = _kernel(x.dtype, program, arguments, len(read), wanted, is_matrix)
    launch = Launch(kernel, plan, ceil_div(plan.rows << shift, THREADS), THREADS // 32 * x.itemsize)
    launch.add_step(tuple(arrays), number, None if labels is None else uploaded(labels))

    if count:
        source = _with_arguments(program.sweeps[-1].source, arguments, program.element_results)
        sums.run(source, arrays[: len(read)] + reductions, list(totals), [number])
    return totals.reshape(count, groups * columns)
