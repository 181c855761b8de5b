"""Rows of a table, chosen by index: looking them up, and updating them. A thread has a quad of a row.

For an update, the entries are sorted by row and then by position. The threads of a row's first entry go through all of
them with the row in registers, so duplicates apply in their given order, as on the CPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.formulas.updates import Rule

from . import sorting, update
from .copying import uploaded
from .jit import formulas, indexing
from .jit.indexing import Divisor
from .jit.intrinsics import Quad, Value, load_quad, store_quad, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, Ptr, variants
from .tuning import THREADS


class Plan(NamedTuple):
    count: Any  # of entries
    width: Any
    quads: Divisor
    steps: tuple[tuple[Any, Any], ...]  # of the entries' matrix, and of each table


@unrolled
def _share(plan: Plan, n: Value) -> tuple[Value, Value]:
    """A thread's entry and first column."""
    entry, quad = indexing.divided(n, plan.quads)
    return entry, 4 * quad


def _at(plan: Plan, arrays: Any, i: int, row: Value, column: Value) -> tuple[Value, Value, Value]:
    """The pointer, step and count of a quad in the i-th array."""
    return arrays[i] + indexing.dot((row, column), plan.steps[i]), plan.steps[i][1], plan.width - column


@variants
def _gatherer(dtype: DType) -> Kernel:
    @unrolled
    def copy(plan: Plan, arrays: Any, entry: Value, row: Value, column: Value) -> None:
        store_quad(*_at(plan, arrays, 0, entry, column), load_quad(*_at(plan, arrays, 1, row, column)))

    @cuda.jit
    def gather(plan: Plan, arrays: tuple[Ptr, ...], indices: Ints) -> None:
        entry, column = _share(plan, cuda.blockIdx.x * THREADS + cuda.threadIdx.x)
        if entry < plan.count:
            copy(plan, arrays, entry, indices[entry], column)

    return Kernel(gather, THREADS)


@variants
def _scatterer(dtype: DType, source: str, merge: bool) -> Kernel:
    formula = formulas.compiled(source)

    @unrolled
    def read(plan: Plan, arrays: Any, row: Value, column: Value) -> tuple[Quad, ...]:
        return tuple(load_quad(*_at(plan, arrays, i, row, column)) for i in range(1, len(arrays)))

    @unrolled
    def gradient(plan: Plan, arrays: Any, key: Value, bits: Value, column: Value) -> Quad:
        return load_quad(*_at(plan, arrays, 0, key & (1 << bits) - 1, column))

    @unrolled
    def applied(g: Quad, values: Any, factors: Any) -> tuple[Quad, ...]:
        return formulas.on_quads(formula, (g, *values), factors)

    @unrolled
    def plus(a: Quad, b: Quad) -> Quad:
        return tuple(map(Value.__add__, a, b))

    @unrolled
    def write(plan: Plan, arrays: Any, row: Value, column: Value, values: Any) -> None:
        for i, quad in enumerate(values, 1):
            store_quad(*_at(plan, arrays, i, row, column), quad)

    @cuda.jit
    def scatter(plan: Plan, arrays: tuple[Ptr, ...], keys: Ints, bits: int, factors: tuple[float, ...]) -> None:
        entry, column = _share(plan, cuda.blockIdx.x * THREADS + cuda.threadIdx.x)
        if entry >= plan.count or (entry and keys[entry - 1] >> bits == keys[entry] >> bits):
            return
        row = keys[entry] >> bits
        values, g = read(plan, arrays, row, column), gradient(plan, arrays, keys[entry], bits, column)
        while entry + 1 < plan.count and keys[entry + 1] >> bits == row:
            entry += 1
            following = gradient(plan, arrays, keys[entry], bits, column)
            if merge:
                g = plus(g, following)
            else:
                values, g = applied(g, values, factors), following
        write(plan, arrays, row, column, applied(g, values, factors))

    return Kernel(scatter, THREADS)


def _add_step(kernel: Kernel, arrays: Sequence[Array], *args: Any) -> None:
    """Launch a thread for each quad of the first array. The rows of all arrays are dense."""
    matrices = tuple(array.reshape(len(array), -1, copy=False) for array in arrays)
    (count, width), quads = matrices[0].shape, ceil_div(matrices[0].shape[1], 4)
    steps: Any = tuple(map(indexing.steps, matrices))
    plan = Plan(count, width, indexing.divisor(quads), steps)
    Launch(kernel, plan, ceil_div(count * quads, THREADS)).add_step(matrices, *args)


def gather(table: Array, indices: Array, y: Array) -> None:
    """`y = table[indices]`, for a row-major matrix y that is not empty, and a table whose rows are dense."""
    _add_step(_gatherer(y.dtype), [y, table], uploaded(indices))


def update_rows(rule: Rule, factors: Array, tables: Sequence[Array], grad: Array, indices: Array, merge: bool) -> None:
    """Apply a rule to some rows of a parameter and of its states. All rows are dense, and there is at least one."""
    keys, bits = sorting.sorted_keys(uploaded(indices))
    kernel = _scatterer(grad.dtype, rule.source, merge)
    _add_step(kernel, [grad, *tables], keys, bits, update.factors_of(rule, factors))
