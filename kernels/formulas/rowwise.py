"""A user's row formula: tracing it, and lowering it to a program of `rows`.

The trace holds each reduction as an ordinary value, such as `row_sum(t3)`, and does not depend on the operands' shapes.
Those only decide which values vary along the row, and so how the trace is differentiated and lowered.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, TypeAlias

from . import rows, tracing
from .captures import remembered
from .rows import Kind, Program, Results
from .tracing import Real, Slope, Value, select

SUM, MEAN, MAX, MIN = REDUCTIONS = "row_sum({0})", "row_mean({0})", "row_max({0})", "row_min({0})"
ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE = "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} / {1}", "-{0}"
_MOST_REDUCTIONS = 60  # in a program: the CPU's kernel has a bit of one word for each, and for each sweep
_DEAR_COST = 20  # of an elementary function, beside 1 for arithmetic
_KEEPING_COST = 10  # of storing a value and loading it again


class Row:
    """The first argument of a row formula. Each method reduces a term over the row in which the element lies."""

    def __init__(self, length: Value) -> None:
        self._length = length
        self._known: dict[tuple[str, str], Value] = {}

    def _reduced(self, code: str, term: Value, slope: Slope) -> Value:
        """A reduction that is written twice is one value. `slope` gives the gradient of each element's term."""
        return self._known.setdefault((code, _identity([term])), Value(code, [term], [slope]))

    def _extreme(self, code: str, term: Value) -> Value:
        def slope(d: Value, extreme: Value) -> Value:
            is_tied = term == extreme
            return select(is_tied, d / Value(SUM, [tracing.real(is_tied)]), _only_nan(extreme))

        return self._reduced(code, term, slope)

    def sum(self, term: Real) -> Value:
        return self._reduced(SUM, tracing.real(term), lambda d, _: d)

    def mean(self, term: Real) -> Value:
        return self._reduced(MEAN, tracing.real(term), lambda d, _: d / self._length)

    def max(self, term: Real) -> Value:
        """The largest term, or NaN if any is NaN. Terms that tie share the gradient equally."""
        return self._extreme(MAX, tracing.real(term))

    def min(self, term: Real) -> Value:
        """The smallest term, or NaN if any is NaN. Terms that tie share the gradient equally."""
        return self._extreme(MIN, tracing.real(term))


RowFormula: TypeAlias = Callable[Concatenate[Row, ...], Any]


def _only_nan(x: Value) -> Value:
    """NaN where x is NaN, and 0 elsewhere."""
    return select(x == x, 0, x)


def _identity(values: Sequence[Value]) -> str:
    """A text that is equal only for values that compute the same."""
    return tracing.source(values, {})


class Trace:
    """What a row formula computed when it was run. It can stand for the formula, whatever happens to that later.

    `source` is `def formula(v)`, from the operands to a tuple of results. Besides the functions of element-wise
    sources, it calls `row_sum`, `row_mean`, `row_max` and `row_min`, whose argument need not vary along the row.
    """

    def __init__(self, formula: RowFormula, count: int) -> None:
        *self.operands, self.length = tracing.arguments(count + 1)
        made = formula(Row(self.length), *self.operands)
        self.gives_tuple = isinstance(made, tuple | list) and len(made) > 0
        self.results = [tracing.real(result) for result in (made if self.gives_tuple else [made])]
        self.source = _identity(self.results)
        # Equal values can have different slopes, as `relu(x)` and `maximum(x, 0)` do, so the key has those too.
        slopes = tracing.vjp(self.results, [Value("dy")] * len(self.results), self.operands)
        self._key = f"{count} {self.gives_tuple}\n{self.source}{_identity(slopes)}"

    def plan_key(self) -> str:
        """A text that identifies the formula and its gradients, in any process."""
        return self._key

    def has_extremes(self) -> bool:
        return any(value.code in (MAX, MIN) for value in tracing.ancestors(self.results))

    def varying_results(self, varying_operands: Sequence[bool]) -> list[bool]:
        """Whether each result varies along the row, if the flagged operands do."""
        varies = Variation(operand for operand, flag in zip(self.operands, varying_operands, strict=True) if flag)
        return [*map(varies, self.results)]


@remembered
def _traced(formula: RowFormula, count: int) -> Trace:
    try:
        return Trace(formula, count)
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"formula must be a function of a row and {count} value{'s' * (count != 1)} that returns a value or a "
            f"tuple of them, written with row.sum, row.mean, row.max, row.min, arithmetic, comparisons and "
            f"hotloop.kernels.math, but {getattr(formula, '__name__', formula)} failed: {error}"
        ) from error


def traced(formula: RowFormula | Trace, count: int) -> Trace:
    """The trace of `formula(row, *operands)` for so many operands."""
    if not isinstance(formula, Trace):
        return _traced(formula, count)
    if len(formula.operands) != count:
        raise TypeError(f"operands must have {len(formula.operands)} entries for this formula, got {count}")
    return formula


class Variation:
    """Tells whether a value varies along the row, given the arguments that do."""

    def __init__(self, varying: Iterable[Value]) -> None:
        self._known = {value.serial: True for value in varying}

    def __call__(self, asked: Value) -> bool:
        known = self._known
        for value in tracing.ancestors([asked], known):
            if value.serial not in known:
                known[value.serial] = value.code not in REDUCTIONS and any(known[o.serial] for o in value.operands)
        return known[asked.serial]


def source_for_empty_rows(result: Value) -> str:
    """The element-wise source of a result that does not vary along the row, for rows of no elements."""
    reductions = [value for value in tracing.ancestors([result]) if value.code in REDUCTIONS]
    given = {value.serial: tracing.real(0 if value.code == SUM else math.nan).code for value in reductions}
    return tracing.source([result], given)


def _reduction(row: rows.Row, code: str, term: Value) -> Value:
    """One of the `REDUCTIONS` by those of a program, whose maximum passes over NaN."""
    if code in (SUM, MEAN):
        return row.sum(term) if code == SUM else row.mean(term)
    return (row.max(term) if code == MAX else -row.max(-term)) + row.sum(_only_nan(term))


def _best_to_keep(sweeps: Sequence[Sequence[Value]], varies: Variation) -> Value | None:
    """The value that saves the most if later sweeps load it from memory, or None if none is worth that."""
    computed = [tracing.ancestors(sweep) for sweep in sweeps]
    costs = {v.serial: _DEAR_COST if tracing.is_dear(v.code) else 1 for values in computed for v in values if varies(v)}

    def cost(values: Iterable[Value]) -> int:
        return sum(costs.get(value.serial, 0) for value in values)

    best, most, seen = None, _KEEPING_COST, set[int]()
    for number, values in enumerate(computed[:-1], 1):
        whole = sum(map(cost, computed[number:]))
        for value in values:
            if value.serial in costs and value.serial not in seen and not value.is_mask:
                seen.add(value.serial)
                rest = (tracing.ancestors(sweep, [value.serial]) for sweep in sweeps[number:])
                saving = whole - sum(cost(other for other in needed if other is not value) for needed in rest)
                if saving > most:
                    best, most = value, saving
    return best


def lowered(inputs: Sequence[Value], kinds: Sequence[Kind], results: Results) -> Program:
    """The program that computes traced values, from `inputs` of these kinds."""
    outputs = [value for values in results for value in values]
    names, _ = tracing.name_values([*inputs, *outputs], {})

    def formula(row: rows.Row, *arguments: Value) -> Results:
        made = {names[value.serial]: argument for value, argument in zip(inputs, arguments, strict=True)}
        along_row = Kind.PER_ELEMENT, Kind.PER_COLUMN
        varies = Variation(argument for argument, kind in zip(arguments, kinds, strict=True) if kind in along_row)
        for value in tracing.ancestors(outputs):
            if (name := names[value.serial]) in made:
                continue
            operands = [made[names[operand.serial]] for operand in value.operands]
            if value.code in REDUCTIONS:
                made[name] = _reduction(row, value.code, *operands)
            else:
                made[name] = Value(value.code, operands, mask=value.is_mask)
        if len(row.reductions) > _MOST_REDUCTIONS:
            raise ValueError(
                f"formula must need at most {_MOST_REDUCTIONS} reductions in a pass, where a max or a min counts as "
                f"two; got {len(row.reductions)}"
            )
        per_element, per_row, per_column = ([made[names[value.serial]] for value in values] for values in results)
        if per_element:  # a kept value waits in the first of them
            numbers = sorted({sweep for *_, sweep in row.reductions})
            sweeps = [[term for _, term, sweep in row.reductions if sweep == number] for number in numbers]
            row.kept = _best_to_keep([*sweeps, per_element + per_column], varies)
        return Results(per_element, per_row, per_column)

    return rows.program_of("rowwise", tuple(kinds), formula)
