"""A user's forward and backward functions as an operation of JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from hotloop.kernels.core import checks

from ..custom import Definition, Names, in_record
from .differentiation import Operation, apply


def custom_op(
    forward: Callable[..., Any], backward: Callable[..., Any] | None = None, *, results: Names = "y", saved: Names = (),
    shapes: Callable[..., Any] | None = None, dtypes: Mapping[str, Any] | None = None, zero_results: bool = True,
    zero_gradients: bool = True,
) -> Any:  # fmt: skip
    """A differentiable function of JAX's arrays, from two functions that launch your kernels. See docs/operators.md.

    `forward(x, w, y, eps)` takes the operands, then the `results` and the `saved` arrays that it fills, and then the
    options. `backward(dy, x, w, dx, dw, eps)` takes any of those by name, and gradients by the name with a `d` before
    it. What they fill starts as zeros. If one writes every element, `zero_results=False` or `zero_gradients=False`
    saves that pass.

    A result has the first operand's shape and dtype, unless `shapes`, a function of operands and options, or `dtypes`
    say otherwise. The function that is returned takes the operands and the options.
    """
    definition = Definition(forward, backward, results, saved, shapes, dtypes, zero_results, zero_gradients)
    for name, dtype in definition.dtypes.items():
        if dtype.itemsize == 8 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"dtypes[{name!r}] must have at most 32 bits unless jax_enable_x64 is set, got {dtype}")

    def refuse(**_: Any) -> NoReturn:
        raise definition.without_derivatives("forward mode or a second derivative")

    operation, names = Operation(definition.name, definition.record, refuse), definition.operands
    places = [*map(definition.results.index, definition.returned)]

    def call(operands: Sequence[Any], options: Sequence[Any]) -> Any:
        arrays = {}
        for name, operand in zip(names, operands, strict=True):
            if not hasattr(operand, "shape") and (operand is not None or name == names[0]):
                raise definition.refuse_operand(name, operand, "an array")
            arrays[in_record(name)] = None if operand is None else jnp.asarray(operand)
        checks.real(names[0], np.empty(0, jnp.result_type(arrays[in_record(names[0])])), halves=True)
        named = dict(zip(map(in_record, definition.options), definition.checked_options(options), strict=True))
        made = apply(operation, arrays, with_by_products=max(places) >= len(operation.record.results), **named)
        return made[places[0]] if len(places) == 1 else tuple([made[place] for place in places])

    return definition.function(call)
