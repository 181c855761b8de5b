"""A user's formulas as functions of tensors, with derived gradients."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels.core.views import View
from hotloop.kernels.ops import records
from hotloop.kernels.ops.records import Named, Record

from .. import formulas, row_formulas
from . import autocast
from .composites import FORMULAS
from .functions import check_tensors
from .naming import named
from .operators import as_number
from .precision import DTYPES, widened
from .registration import Operator, empty_image

_MOST_OPERANDS = 12


def _present(args: Sequence[Any]) -> list[Any]:
    return [operand for operand in args[:_MOST_OPERANDS] if operand is not None]


def _narrowest(operands: Sequence[Any]) -> Any:
    """An operand with the result's dtype. Beside 16 bits, a number comes as a float32 tensor without axes."""
    return min(operands, key=lambda operand: operand.itemsize)


class _Formula(Operator):
    """An operator whose arguments are the operands, with None to fill their places up, a formula's name and options."""

    def __init__(self, record: Record, name: str, evaluate: Callable[..., Sequence[Tensor]], *options: str) -> None:
        """`evaluate(formula, operands, *options)` gives the results by PyTorch's operations."""
        optional = [f"Tensor? operand{index}" for index in range(1, _MOST_OPERANDS)]
        super().__init__(record, name, ", ".join(["Tensor operand0", *optional, "str formula", *options]), evaluate)

    def composite(self, *args: Any) -> Any:
        dtype, operands = _narrowest(_present(args)).dtype, [x.to(widened(x.dtype)) for x in _present(args)]
        results = [y.to(dtype) for y in self._composite(args[_MOST_OPERANDS], operands, *args[_MOST_OPERANDS + 1 :])]
        return tuple(results) if len(results) > 1 else results[0]

    def operation(self, *args: Any) -> tuple[Record, Named]:
        like = _narrowest(operands := _present(args))
        if isinstance(like, View):
            operands = [view if view.dtype == like.dtype else as_number(view) for view in operands]
        options = dict(zip(self._names[_MOST_OPERANDS:], args[_MOST_OPERANDS:], strict=True))
        return self.record, {**options, "formula": formulas.named(options["formula"]), "operands": tuple(operands)}

    def _allocate(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        """The results have the memory format of the first operand with the most axes."""
        (record, arguments), dtype = self.operation(*args), _narrowest(_present(args)).dtype
        like = max([x for x in _present(args) if x.dtype == dtype], key=lambda x: x.ndim)
        results = [empty_image(like, shape) for shape in record.result_shapes(arguments)]
        return tuple(results) if len(results) > 1 else results[0]


def _evaluate_elements(formula: str, operands: Sequence[Tensor]) -> list[Tensor]:
    return [FORMULAS.activated(formula, *torch.broadcast_tensors(*operands))]


_ELEMENTWISE = _Formula(records.elementwise, "elementwise", _evaluate_elements)
_evaluate_rows = functools.partial(row_formulas.evaluated, FORMULAS)
_ROWWISE = {
    count: _Formula(record, "rowwise" + f"_{count}" * (count > 1), _evaluate_rows, "int axis")
    for count, record in row_formulas.RECORDS.items()
}


def _checked(operands: Sequence[Any]) -> list[Tensor]:
    """The tensors among the operands, which must have one real dtype."""
    given = {f"operands[{i}]": value for i, value in enumerate(operands) if not isinstance(value, numbers.Real)}
    if not given or any(value is None for value in given.values()):
        got = "None" if given else "no tensor"
        raise TypeError(f"operands must be tensors and numbers, with at least one tensor; got {got}")
    check_tensors(**given)
    return [*given.values()]


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # a product keeps the number variable, where `new_full` compiles for each value
        return like.new_ones((), dtype=widened(like.dtype)) * number
    return like.new_full((), number, dtype=widened(like.dtype))


def _tensors(operands: Sequence[Any]) -> list[Tensor | None]:
    """The operands of a `_Formula`, from tensors and numbers."""
    if len(operands) > _MOST_OPERANDS:
        raise ValueError(f"operands must have at most {_MOST_OPERANDS} entries, got {len(operands)}")
    tensors = [operand for operand in operands if not isinstance(operand, (float, int))]
    dtypes = [tensor.dtype if isinstance(tensor, Tensor) else None for tensor in tensors]
    if not (dtypes and dtypes[0] in DTYPES and dtypes.count(dtypes[0]) == len(dtypes)):
        tensors = _checked(operands)
    like = tensors[0]
    made = [x if isinstance(x, Tensor) else _as_tensor(x, like) for x in operands]
    return [*made, *[None] * (_MOST_OPERANDS - len(made))]


@autocast.promoting
def elementwise(formula: Callable[..., Any], *operands: Tensor | float) -> Tensor:
    """`kernels.elementwise`: `formula(*operands)` for each element of tensors and numbers, which broadcast."""
    return _ELEMENTWISE(*_tensors(operands), named(formulas.name_of_elementwise, formula, len(operands)))


@autocast.promoting
def rowwise(formula: Callable[..., Any], *operands: Tensor | float, axis: int = -1) -> Any:
    """`kernels.rowwise`: `formula(row, *operands)` for each element, where `row` reduces along `axis`."""
    tensors, (name, count, gives_tuple) = _tensors(operands), named(row_formulas.name_of, formula, len(operands))
    made = _ROWWISE[count](*tensors, name, axis)
    return (made,) if gives_tuple and count == 1 else made
