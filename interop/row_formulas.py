"""A user's row formulas for the bridges: their names, their records, and their values by a framework's operations."""

from collections.abc import Sequence
from typing import Any

from hotloop import kernels
from hotloop.kernels.formulas.captures import remembered
from hotloop.kernels.formulas.rowwise import RowFormula, Trace, traced
from hotloop.kernels.ops.records import Record
from hotloop.kernels.ops.rowwise import result_shapes

from . import formulas

_RESULTS = "y", "y1", "y2", "y3"


@remembered
def name_of(formula: RowFormula, operands: int) -> tuple[str, int, bool]:
    """A formula's name, which is the same in every process; how many results it has; and whether they are a tuple."""
    trace = traced(formula, operands)
    if len(trace.results) > len(_RESULTS):
        raise ValueError(f"formula must return at most {len(_RESULTS)} values, got {len(trace.results)}")
    return formulas.registered(trace.plan_key(), trace), len(trace.results), trace.gives_tuple


def _for_each_result(formula: Trace, *values: Any) -> Any:
    return values[: len(formula.results)] if formula.gives_tuple else values[0]


def _forward(
    formula: Any, operands: Sequence[Any], axis: int, out: Any, y1_out: Any = None, y2_out: Any = None,
    y3_out: Any = None,
) -> Any:  # fmt: skip
    return kernels.rowwise(formula, *operands, axis=axis, out=_for_each_result(formula, out, y1_out, y2_out, y3_out))


def _backward(
    formula: Any, operands: Sequence[Any], axis: int, needs: Any, out: Any, dy: Any, dy1: Any = None, dy2: Any = None,
    dy3: Any = None,
) -> Any:  # fmt: skip
    upstream = _for_each_result(formula, dy, dy1, dy2, dy3)
    return kernels.rowwise_backward(upstream, formula, *operands, axis=axis, needs=needs, out=out)


# By the number of results, since that of a framework's operator is fixed.
RECORDS = {
    count: Record(_forward, _backward, ("*operands",), result_shapes, _RESULTS[:count])
    for count in range(1, len(_RESULTS) + 1)
}


def evaluated(evaluator: formulas.Evaluator, formula: str, operands: Sequence[Any], axis: int) -> list[Any]:
    """The results of the formula with this name, by the operations of the evaluator's framework."""
    trace, library = formulas.named(formula), evaluator.library
    shape = library.broadcast_shapes(*[operand.shape for operand in operands])

    def along_rows(reduce: Any) -> Any:
        return lambda term: reduce(library.broadcast_to(term, shape), axis=axis, keepdims=True)

    reductions = {"row_sum": library.sum, "row_mean": library.mean, "row_max": library.amax, "row_min": library.amin}
    function = evaluator.with_names(trace.source, {name: along_rows(reduce) for name, reduce in reductions.items()})
    return [*map(library.broadcast_to, function(operands), result_shapes(trace, operands, axis))]
