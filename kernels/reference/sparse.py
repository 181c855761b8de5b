"""The embedding lookup, its gradient, and the sparse proximal update. Nothing is changed in place."""

import numpy as np

from ._arrays import Array, double
from .update import apply_proximal_gradient_descent


def sparse_apply_proximal_gradient_descent(
    var: Array, alpha: float, l1: float, l2: float, grad: Array, indices: Array, *, duplicates: str = "sequential"
) -> Array:
    if duplicates == "sum":
        grad, indices = embedding_backward(grad, var, indices)[np.unique(indices)], np.unique(indices)
    result = double(var).copy()
    for row, gradient in zip(indices, grad, strict=True):
        result[row] = apply_proximal_gradient_descent(result[row], alpha, l1, l2, gradient)
    return result


def embedding(table: Array, indices: Array) -> Array:
    return double(table)[indices]


def embedding_backward(dy: Array, table: Array, indices: Array) -> Array:
    """The gradient of the table, as a dense array."""
    dtable = np.zeros(table.shape)
    np.add.at(dtable, indices, double(dy))
    return dtable
