"""A user's formulas as functions of JAX's arrays, with derived gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hotloop.kernels.ops import records
from hotloop.kernels.ops.elementwise import common_shape
from hotloop.kernels.ops.records import Record
from hotloop.kernels.ops.rowwise import result_shapes

from .. import formulas, row_formulas
from .definitions import FORMULAS
from .differentiation import Operation, apply
from .functions import is_number, number_as, reals


def _arrays(operands: Sequence[Any]) -> list[Any]:
    """Arrays and numbers as arrays of one dtype."""
    if not operands or any(operand is None for operand in operands):
        raise TypeError(f"operands must be arrays and numbers, got {'None' if operands else 'none'}")
    like = next((operand for operand in operands if not is_number(operand)), jnp.zeros(()))
    return [*reals(**{f"operands[{i}]": number_as(like, operand) for i, operand in enumerate(operands)}).values()]


def _elementwise(formula: str, operands: Sequence[Any]) -> list[Any]:
    return [FORMULAS.activated(formula, *jnp.broadcast_arrays(*operands))]


def _batches(arrays: Sequence[Any]) -> dict[str, Any]:
    """The operands with equally many axes, and before those a batch of one, to which `vmap` can add."""
    ndim = 1 + max(array.ndim for array in arrays)
    return {"operands": tuple(array[(None,) * (ndim - array.ndim)] for array in arrays)}


def _operation(name: str, record: Record, definition: Callable[..., Any]) -> Operation:
    return Operation(name, record, definition, dict.fromkeys(("operands", *record.results), 0))


_ELEMENTWISE = _operation("elementwise", records.elementwise, _elementwise)
_ROWWISE = {
    count: _operation(f"rowwise to {count}", record, functools.partial(row_formulas.evaluated, FORMULAS))
    for count, record in row_formulas.RECORDS.items()
}


def elementwise(formula: Callable[..., Any], *operands: Any) -> jax.Array:
    """`kernels.elementwise`: `formula(*operands)` for each element of arrays and numbers, which broadcast."""
    arrays = _arrays(operands)
    name = formulas.name_of_elementwise(formula, len(arrays))
    common_shape([array.shape for array in arrays])  # so that an error has the user's own shapes
    return apply(_ELEMENTWISE, _batches(arrays), formula=name)[0].squeeze(0)


def rowwise(formula: Callable[..., Any], *operands: Any, axis: int = -1) -> Any:
    """`kernels.rowwise`: `formula(row, *operands)` for each element, where `row` reduces along `axis`."""
    arrays = _arrays(operands)
    name, count, gives_tuple = row_formulas.name_of(formula, len(arrays))
    ndim = len(result_shapes(formulas.named(name), arrays, axis)[0])  # which checks the shapes and the axis
    results = [y.squeeze(0) for y in apply(_ROWWISE[count], _batches(arrays), formula=name, axis=1 + axis % ndim)]
    return tuple(results) if gives_tuple else results[0]
