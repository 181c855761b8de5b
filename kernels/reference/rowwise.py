"""Row formulas, evaluated by NumPy."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array, double


def rowwise(formula: Callable[..., Any], *operands: Any, axis: int = -1) -> Any:
    """Calls the formula on whole arrays, so it may also print or assert."""
    shape = np.broadcast_shapes(*map(np.shape, operands))
    row_shape = [1 if other == axis % len(shape) else length for other, length in enumerate(shape)]

    def along_rows(reduction: Callable[..., Array]) -> Callable[[Any], Array]:
        return lambda term: reduction(np.broadcast_to(double(term), shape), axis=axis, keepdims=True)

    def for_all_rows(result: Any) -> Array:
        return double(result) * np.ones(row_shape)

    row = types.SimpleNamespace(**{name: along_rows(getattr(np, name)) for name in ("sum", "mean", "max", "min")})
    made = formula(row, *map(double, operands))
    return tuple(map(for_all_rows, made)) if isinstance(made, tuple | list) else for_all_rows(made)
