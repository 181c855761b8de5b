"""Any formula with reductions along rows, and its derived gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import View, as_array, backend_of, computed
from hotloop.kernels.formulas import row_gradients
from hotloop.kernels.formulas.rows import Kind, Results
from hotloop.kernels.formulas.rowwise import RowFormula, Variation, lowered, source_for_empty_rows, traced
from hotloop.kernels.formulas.tracing import Value

from . import sums
from .dispatch import planned
from .elementwise import checked_operands, common_shape

_MOST_LAUNCHES = 64  # for operands that are broadcast in too many ways for one. Beyond that, they are written out


class _Output(NamedTuple):
    """A result or a gradient. It is summed over the axes along which its shape is broadcast."""

    value: Value
    varies: bool  # along the row
    shape: Shape
    out: Array | None
    add: bool = False


def _padded(shape: Shape, rank: int) -> Shape:
    return (*[1] * (rank - len(shape)), *shape)


def _checked_axis(axis: int, shape: Shape) -> int:
    if not shape or checks.integer("axis", axis, -len(shape)) >= len(shape):
        raise ValueError(f"the operands must have an axis {axis}, got shape {shape}")
    return int(axis) % len(shape)


def _varies(operand: Any, shape: Shape, axis: int) -> bool:
    """Whether an operand has a value for each element of a row."""
    return hasattr(operand, "shape") and bool(_padded(operand.shape, len(shape))[axis] == shape[axis])


def _one_for_each_row(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def result_shapes(formula: RowFormula, operands: Sequence[Any], axis: int = -1, **_: Any) -> list[Shape]:
    """The shape of each of a formula's results. Only the operands' `shape` is read."""
    shape = tuple(common_shape([getattr(operand, "shape", ()) for operand in operands]))
    axis = _checked_axis(axis, shape)
    flags = traced(formula, len(operands)).varying_results([_varies(operand, shape, axis) for operand in operands])
    return [shape if varies else _one_for_each_row(shape, axis) for varies in flags]


def _runs(shape: Shape, arrays: Sequence[Array]) -> list[list[int]]:
    """All axes but the last, in at least two runs. Each array is broadcast along all axes of a run, or along none."""
    axes = [axis for axis, length in enumerate(shape[:-1]) if length > 1]
    runs = [[*run] for _, run in itertools.groupby(axes, lambda axis: [array.shape[axis] == 1 for array in arrays])]
    return runs + [[]] * (2 - len(runs))


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    """A shape with one axis for each run. It ends in a program's four: examples, groups, columns and one position."""
    return *(math.prod(shape[axis] for axis in run) for run in runs), shape[-1], 1


def _part(array: Any, index: Shape) -> Any:
    """The four axes of an array that one launch takes. A number stays as it is."""
    if not isinstance(array, View):
        return array
    return array[tuple(i % length for i, length in zip(index, array.shape, strict=False))]


class _Call:
    """The checked arguments of a call, and the planning of values that are traced from them."""

    def __init__(self, formula: RowFormula, operands: Sequence[Tensor | float], axis: int) -> None:
        self.operands, self.shape, self.like = checked_operands(operands)
        self._axis = axis = _checked_axis(axis, self.shape)
        self.trace = trace = traced(formula, len(operands))
        if self.shape[axis] == 0 and trace.has_extremes():
            raise ValueError(f"the operands must have a value on axis {axis} for a max or a min, got {self.shape}")
        self.varying = [_varies(operand, self.shape, axis) for operand in self.operands.values()]
        self.varying_results = trace.varying_results(self.varying)
        self.result_shapes = [*map(self._computed_shape, self.varying_results)]
        # The largest operand that varies along the row leads: it is the program's first input, and sets the order.
        given = [*self.operands.values()]
        self._lead = max(itertools.compress(range(len(given)), self.varying), key=lambda i: given[i].size)
        self._result_order = layout.order_of(np.broadcast_to(given[self._lead], self.shape))
        self._order = (*(other for other in self._result_order if other != axis), axis)

    def _computed_shape(self, varies: bool) -> Shape:
        return self.shape if varies else _one_for_each_row(self.shape, self._axis)

    def _ordered(self, shape: Shape) -> Shape:
        """A shape with all axes, in the order in which they are walked."""
        return tuple(_padded(shape, len(self.shape))[axis] for axis in self._order)

    def _rows_last(self, array: Array) -> Array:
        return array.reshape(_padded(array.shape, len(self.shape))).transpose(self._order)

    def each_result(self, name: str, given: Any) -> dict[str, Any]:
        """`out` or `dy` by the name of each entry. For a formula that returns a tuple, they are tuples too."""
        count = len(self.result_shapes)
        if not self.trace.gives_tuple:
            return {name: given}
        if not isinstance(given, tuple | list) or len(given) != count:
            got = f"{len(given)} entries" if isinstance(given, tuple | list) else repr(given)
            raise ValueError(f"{name} must be a tuple with an array or None for each of {count} results, got {got}")
        return {f"{name}[{i}]": entry for i, entry in enumerate(given)}

    def run(self, outputs: Sequence[_Output], upstream: Sequence[tuple[Value, Array]] = ()) -> list[Array]:
        """Plans the outputs, which are traced from the operands, the row's length and the `upstream` gradients."""
        values = [*self.trace.operands, self.trace.length, *(value for value, _ in upstream)]
        given: list[Any] = [*self.operands.values(), float(self.shape[self._axis]), *(array for _, array in upstream)]
        if not math.prod(self.shape):
            return [self._without_elements(output, given) for output in outputs]
        shape = self._ordered(self.shape)
        arrays = {i: self._rows_last(array) for i, array in enumerate(given) if hasattr(array, "shape")}
        runs = _runs(shape, [*arrays.values()])
        if math.prod(_merged(shape, runs)[:-4]) > _MOST_LAUNCHES:
            shared = {i: array for i, array in arrays.items() if math.prod(array.shape[:-1]) > 1}
            arrays |= {i: np.broadcast_to(array, (*shape[:-1], array.shape[-1])) for i, array in shared.items()}
            runs = _runs(shape, [*arrays.values()])
        whole, inputs, kinds = _merged(shape, runs), list[Any](), list[Kind]()
        order = [self._lead, *(i for i in range(len(given)) if i != self._lead)]
        for i in order:
            if i in arrays:
                array = arrays[i].reshape(_merged(arrays[i].shape, runs))
                array = array if array.shape[-2] == 1 or array.strides[-2] == array.itemsize else array.copy()
                inputs.append(np.broadcast_to(array, whole) if i == self._lead else array)
                kind = self._kind(array.shape[-2] == shape[-1], given[i].shape, runs)
                kinds.append(Kind.PER_ELEMENT if i == self._lead else kind)
            elif Kind.NUMBER in kinds:
                inputs.append(as_array(given[i], self.like).reshape([1] * len(whole)))
                kinds.append(Kind.PER_ROW)
            else:
                inputs.append(given[i] if checks.kind_of(given[i]) is float else computed(float, given[i]))
                kinds.append(Kind.NUMBER)
        return self._launch(outputs, [values[i] for i in order], kinds, inputs, runs)

    def _kind(self, varies: bool, shape: Shape, runs: Sequence[Sequence[int]]) -> Kind:
        """How an array of this shape varies. A batch of one row is told by the ranks, and so needs no other program."""
        if not varies:
            return Kind.PER_ROW
        examples, lengths = runs[-2], self._ordered(shape)
        is_shared = all(lengths[axis] == 1 for axis in examples) if examples else len(shape) < len(self.shape)
        return Kind.PER_COLUMN if is_shared else Kind.PER_ELEMENT

    def _launch(
        self, outputs: Sequence[_Output], values: Sequence[Value], kinds: Sequence[Kind], inputs: Sequence[Any],
        runs: Sequence[Sequence[int]],
    ) -> list[Array]:  # fmt: skip
        """Runs the program once for each index of the axes before its four."""
        output_kinds = [self._kind(output.varies, output.shape, runs) for output in outputs]
        elements, rows, columns = (
            [i for i, kind in enumerate(output_kinds) if kind is wanted]
            for wanted in (Kind.PER_ELEMENT, Kind.PER_ROW, Kind.PER_COLUMN)
        )
        traces = Results(*([outputs[i].value for i in chosen] for chosen in (elements, rows, columns)))
        program, backend, wide = lowered(values, kinds, traces), backend_of(self.like), layout.widened(self.like)
        made = {i: self._buffer(outputs[i]) for i in elements + rows}
        results = [array.transpose(self._order) for array in made.values()]
        results = [array.reshape(_merged(array.shape, runs), copy=False) for array in results]
        launches = inputs[0].shape[:-4]
        column_sums = layout.empty((*launches, len(columns), math.prod(inputs[0].shape[-3:])), wide)
        for index in np.ndindex(launches):
            found = backend.rows.run(program, [_part(x, index) for x in inputs], [_part(y, index) for y in results])
            if not launches:
                column_sums = found
            elif columns:
                layout.copy(found, column_sums[index])
        summed = [1 if axis in runs[-2] else length for axis, length in enumerate(self._ordered(self.shape))]
        for place, i in enumerate(columns):
            made[i] = column_sums[..., place, :].reshape(summed).transpose(np.argsort(self._order).tolist())
        return [self._finished(output, made[i]) for i, output in enumerate(outputs)]

    def _buffer(self, output: _Output) -> Array:
        """The array into which a program writes an output. It is float32 for 16 bits, unless it is final."""
        shape = self._computed_shape(output.varies)
        if output.shape == shape and (output.varies or layout.widened(self.like) is self.like):
            return layout.output_buffer(output.out, shape, self.like, self._order, output.add)
        return layout.empty(shape, layout.widened(self.like), self._order)

    def _finished(self, output: _Output, made: Array) -> Array:
        """An output as the caller gets it, from an array that has all axes."""
        if made is output.out:
            return made
        made = sums.reduce_to(made, _padded(output.shape, len(self.shape)))
        if output.out is None and output.shape == self.shape:
            made = layout.dense(made, self._result_order)
        return sums.write_back_sums(made.reshape(output.shape), output.out, self.like, output.add)

    def _without_elements(self, output: _Output, given: Sequence[Any]) -> Array:
        """An output where there are no rows, or they are empty."""
        made = layout.zeros(self._computed_shape(output.varies), layout.widened(self.like))
        if made.size:
            zeros = layout.zeros(made.shape, self.like)
            operands = [zeros if _varies(operand, self.shape, self._axis) else operand for operand in given]
            source = source_for_empty_rows(output.value)
            backend_of(made).elementwise.evaluate(source, operands, [], [made], layout.row_major(made.ndim))
        return self._finished(output, made)


@planned("operands")
def rowwise(
    formula: RowFormula, *operands: Tensor | float, axis: int = -1, out: Tensor | Sequence[Tensor | None] | None = None
) -> Any:
    """`formula(row, *operands)` for each element, where `row` reduces along `axis`. The operands broadcast.

    The formula is written as for `elementwise`, and with `row.sum`, `row.mean`, `row.max` and `row.min` of any term. A
    result that is the same all along a row has length 1 on `axis`. If the formula returns a tuple, so does this
    function, and `out` is a tuple too.
    """
    call = _Call(formula, operands, axis)
    outs = [None] * len(call.result_shapes)
    if out is not None:
        checked = dict(call.operands)
        for (name, given), shape in zip(call.each_result("out", out).items(), call.result_shapes, strict=True):
            checked[name] = None if given is None else checks.writable(name, given, call.like, shape, **checked)
        outs = [*checked.values()][len(operands) :]
    results = call.run([*map(_Output, call.trace.results, call.varying_results, call.result_shapes, outs)])
    return tuple(results) if call.trace.gives_tuple else results[0]


@planned("operands")
def rowwise_backward(
    dy: Tensor | Sequence[Tensor | None],
    formula: RowFormula,
    *operands: Tensor | float,
    axis: int = -1,
    needs: Sequence[bool] | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> tuple[Array | None, ...]:
    """The gradient of `rowwise` for each operand, summed over the axes along which that was broadcast.

    If the formula returns a tuple, `dy` is a tuple too, in which None stands for zeros. Elements that tie for a row's
    maximum or minimum share its gradient equally.
    """
    call = _Call(formula, operands, axis)
    trace, needs = call.trace, [True] * len(operands) if needs is None else needs
    dys = {
        name: None if given is None and trace.gives_tuple else checks.real(name, given, call.like, shape)
        for (name, given), shape in zip(call.each_result("dy", dy).items(), call.result_shapes, strict=True)
    }
    shapes = {f"d{name}": getattr(operand, "shape", ()) for name, operand in call.operands.items()}
    outs = checks.gradient_outputs(needs, out, accumulate, call.like, shapes, **dys, **call.operands)
    if not any(needs):
        return (None,) * len(operands)

    numbers = itertools.count(len(operands) + 1)  # the arguments after the operands and the row's length
    values = [None if array is None else Value(f"v[{next(numbers)}]") for array in dys.values()]
    varying = itertools.compress([*trace.operands, *values], call.varying + call.varying_results)
    gradients = row_gradients.gradients(trace, values, Variation(value for value in varying if value is not None))
    adds = [accumulate and given is not None for given in outs]
    outputs = itertools.compress(map(_Output, gradients, call.varying, shapes.values(), outs, adds), needs)
    upstream = [(value, array) for value, array in zip(values, dys.values(), strict=True) if value is not None]
    made = iter(call.run([*outputs], [(value, array) for value, array in upstream if array is not None]))
    return tuple(next(made) if needed else None for needed in needs)
