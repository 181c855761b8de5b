"""The language of reductions along rows, in which softmax, the norms and the row-wise losses are written.

A formula is a Python function of a `Row` and of one element's operands, whose annotations say how each varies:

    def softmax(row: Row, x: PerElement) -> Results:
        term = exp(x - row.max(x))
        return Results([term / row.sum(term)])

`traced` runs it once and gives a `Program`, which names no back end. A program goes over each row in several *sweeps*.
Reductions that do not depend on one another share a sweep, and the last sweep makes the results.

The arrays have four axes: (examples, groups, columns, positions). A row is one group of one example, so it holds all
that group's columns at all positions. For group norm the columns are channels. For batch norm the groups are, and the
whole batch is one example. A matrix is the case of one group and one position.
"""

import enum
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

from hotloop.kernels.core.devices import Array
from hotloop.kernels.math import at_least, where

from . import tracing
from .activations import Activation
from .tracing import Real, Value

EXAMPLES, GROUPS, COLUMNS, POSITIONS = range(4)
# The kinds of reduction, and the value from which each starts.
STARTS = {"sum": 0.0, "mean": 0.0, "estimate": 0.0, "max": -math.inf}
SAMPLE = 8  # an estimate reads at least one in so many elements


class Kind(enum.Enum):
    """How an operand varies."""

    PER_ELEMENT = enum.auto()
    PER_ROW = enum.auto()
    PER_COLUMN = enum.auto()  # with the group and the column, like a norm's weight
    NUMBER = enum.auto()  # not at all. A formula has at most one, and it may change from call to call
    ONE_HOT = enum.auto()  # 1 in the column whose int64 number is given for each row, and else 0


PerElement: TypeAlias = Annotated[Real, Kind.PER_ELEMENT]
PerRow: TypeAlias = Annotated[Real, Kind.PER_ROW]
PerColumn: TypeAlias = Annotated[Real, Kind.PER_COLUMN]
Number: TypeAlias = Annotated[Real, Kind.NUMBER]
OneHot: TypeAlias = Annotated[Real, Kind.ONE_HOT]


class Results(NamedTuple):
    """What a formula returns."""

    per_element: Sequence[Real]
    per_row: Sequence[Real] = ()
    per_column: Sequence[Real] = ()  # terms, which are summed over all examples and positions


class Sweep(NamedTuple):
    """One pass over a row. Its sources take `(*inputs, *all reductions, kept value)`.

    They give the terms of its reductions, and then the kept value if the sweep `keeps` it. Those of the last sweep give
    the elements' results, and then the columns' terms.
    """

    reductions: tuple[int, ...]
    keeps: bool
    is_dear: bool  # whether it computes an activation or the kept value
    source: str  # computes the kept value again wherever it is needed, and never gives it
    reusing_source: str  # takes the kept value from its argument, if an earlier sweep has made that
    # `reusing_source` in two steps. The first gives what it needs of values that are the same at all positions.
    invariant_source: str
    varying_source: str  # takes those values as further arguments
    invariants: int  # their number


class Program(NamedTuple):
    name: str
    inputs: tuple[Kind, ...]
    reductions: tuple[str, ...]
    sweeps: tuple[Sweep, ...]
    row_source: str  # gives the rows' results
    element_results: int
    row_results: int
    column_results: int


class Row:
    """Records what a formula asks of the row in which its element lies."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._ready: dict[int, int] = {}  # by the serial of a reduction's result, the first sweep that can use it
        self.reductions: list[tuple[str, Value, int]] = []  # the kind, the term and the sweep of each
        self.kept: Value | None = None
        self.activated: Value | None = None
        self._present: tuple[Value, Value] | None = None  # the mask, and the number of elements that it shows

    def _reduced(self, kind: str, term: Real) -> Value:
        result, term = Value(f"v[{self._inputs + len(self.reductions)}]"), tracing.real(term)
        sweep = max(self._ready.get(value.serial, 0) for value in tracing.ancestors([term]))
        if self.reductions and self.reductions[0][0] == "estimate":  # which has the first sweep to itself
            sweep = max(sweep, 1)
        self._ready[result.serial] = sweep + 1
        self.reductions.append((kind, term, sweep))
        return result

    def restrict(self, present: Value) -> None:
        """From here on, means and estimates cover only the elements where `present` is 1. Elsewhere it is 0."""
        self._present = present, at_least(self.sum(present), 1)

    def sum(self, term: Real) -> Value:
        return self._reduced("sum", term)

    def mean(self, term: Real) -> Value:
        if self._present is None:
            return self._reduced("mean", term)
        return self.sum(where(self._present[0], term, 0)) / self._present[1]

    def estimate(self, term: Real) -> Value:
        """The mean of a sample of the row, as a formula's first reduction.

        Whatever the values, it lies within `sqrt(SAMPLE)` standard deviations of the whole row's mean.
        """
        return self._reduced("estimate", term) if self._present is None else self.mean(term)

    def max(self, term: Real) -> Value:
        """The largest term that is not NaN."""
        return self._reduced("max", term)

    def keep(self, value: Value) -> Value:
        """Marks the one value that is too dear to compute in every sweep. It may wait in the first result's memory."""
        self.kept = value
        return value

    def activate(self, activation: Activation | None, z: Value) -> Value:
        if activation is None:
            return z
        self.activated = activation.value(z)
        return self.activated

    def activation_vjp(self, activation: Activation | None, z: Value, dy: Value) -> Value:
        """The gradient at the activation's input `z`. The later sweeps compute it again, unless that is dear."""
        if activation is None:
            return dy
        y = self.activate(activation, z)
        dz = activation.gradient(y if activation.from_output else z, dy)
        return self.keep(dz) if tracing.is_dear(activation.gradient_sources[0]) else dz


def _split(results: list[Value], stored: dict[int, str], elements: list[Value], count: int) -> tuple[str, str, int]:
    """A sweep's `invariant_source`, `varying_source` and `invariants`. The first takes `count` arguments."""
    varying, invariant = {*stored, *(value.serial for value in elements)}, set()
    for value in tracing.ancestors(results, stored):
        if any(other.serial in varying for other in (value, *value.operands)):
            varying.add(value.serial)
        elif not (value.is_mask or value.code.startswith("splat")):
            invariant.add(value.serial)
    needed = [value for value in tracing.ancestors(results, {*invariant, *stored}) if value.serial in invariant]
    given = stored | {value.serial: f"v[{i}]" for i, value in enumerate(needed, count)}
    return tracing.source(needed, {}), tracing.source(results, given), len(needed)


@functools.cache
def traced(formula: Callable[..., Results], *options: Any) -> Program:
    """The program of `formula(*options, row, *inputs)`."""
    parameters = [*inspect.signature(formula).parameters.values()][len(options) + 1 :]
    if bare := [parameter.name for parameter in parameters if not hasattr(parameter.annotation, "__metadata__")]:
        raise TypeError(f"{bare[0]} must be annotated with how it varies, such as PerElement or PerColumn")
    inputs = tuple(parameter.annotation.__metadata__[0] for parameter in parameters)
    return program_of(formula.__name__, inputs, functools.partial(formula, *options))


def program_of(name: str, inputs: tuple[Kind, ...], formula: Callable[..., Results]) -> Program:
    """The program of `formula(row, *inputs)`, for inputs of these kinds."""
    row, arguments = Row(len(inputs)), tracing.arguments(len(inputs))
    results = formula(row, *arguments)
    elements = [value for value, kind in zip(arguments, inputs, strict=True) if kind is Kind.PER_ELEMENT]
    per_element, per_row, per_column = ([*map(tracing.real, values)] for values in results)
    sweeps, stored, kept_at = [], dict[int, str](), len(inputs) + len(row.reductions)
    for number in range(max((sweep for *_, sweep in row.reductions), default=-1) + 2):
        members = tuple(i for i, (*_, sweep) in enumerate(row.reductions) if sweep == number)
        values = [row.reductions[i][1] for i in members] or per_element + per_column
        computed = tracing.ancestors(values, stored)
        kept = [value for value in computed if value is row.kept and members and not stored]
        is_dear = bool(kept) or any(value is row.activated for value in computed)
        source, reusing_source = tracing.source(values, {}), tracing.source(values + kept, stored)
        split = _split(values + kept, stored, elements, kept_at + 1)
        sweeps.append(Sweep(members, bool(kept), is_dear, source, reusing_source, *split))
        stored |= {value.serial: f"v[{kept_at}]" for value in kept}
    kinds, counts = tuple(kind for kind, *_ in row.reductions), map(len, results)
    return Program(name, inputs, kinds, tuple(sweeps), tracing.source(per_row, {}), *counts)


def matrix(array: Array, order: Sequence[int]) -> Array:
    """The four axes of an array that is dense in `order`, with a row for each run of the last axis in that order."""
    columns = array.shape[order[-1]]
    return array.transpose(order).reshape(array.size // columns, 1, columns, 1, copy=False)


def grouped(array: Array, groups: int) -> Array:
    """The four axes of an (N, C, ...) array that is dense with its channels first or last."""
    examples, channels, *spatial = array.shape
    return array.reshape(examples, groups, channels // groups, math.prod(spatial), copy=False)


def by_channel(array: Array) -> Array:
    """The four axes of an (N, C, ...) array that is dense with its channels first or last, with a row per channel."""
    planes = array.reshape(*array.shape[:2], math.prod(array.shape[2:]), copy=False).swapaxes(0, 1)
    has_gaps = planes.shape[2] > 1 and planes.strides[0] > planes.strides[2]
    return planes[None] if has_gaps else planes.reshape(1, len(planes), 1, -1, copy=False)


def per_column(vector: Array | None, default: float, groups: int = 1) -> Any:
    """A contiguous vector as a `PerColumn` operand, or with one column as a `PerRow` one. `default` is a number."""
    return default if vector is None else vector.reshape(1, groups, -1, 1)


def per_row(array: Array | None, default: float | None) -> Any:
    """A row-major array with a value for each row of a matrix, as a `PerRow` operand or result."""
    return default if array is None else array.reshape(array.size, 1, 1, 1, copy=False)
