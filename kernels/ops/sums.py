"""Sums of checked arrays: of a whole one, and over the axes along which an operand was broadcast."""

from collections.abc import Sequence

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import backend_of

from .dispatch import planned

_SHRUNK = 2.0**-70  # a factor under which no square overflows


@planned()
def total_array(x: Tensor, of: str = "values") -> Array:
    """The sum of an array's "values", "nonzeros", "magnitudes" or "squares", as a vector of one.

    The result is float64 on the CPU, and has the dtype of x on a GPU.
    """
    return backend_of(x).sums.total(layout.dense(x, layout.order_of(x)), of)


def total(x: Array, of: str = "values") -> float:
    return total_array(x, of).item()


@planned()
def norm(vectors: Sequence[Tensor]) -> Array:
    """The L2 norm of contiguous vectors together, even if their squares overflow, as an array with no axes."""
    return backend_of(vectors[0]).sums.norm(vectors, _SHRUNK)


@planned()
def _summed(x: Tensor, shape: Shape) -> Array:
    if x.size == 0:
        return layout.zeros(shape, x)
    return backend_of(x).sums.sum_to(x, (1,) * (x.ndim - len(shape)) + shape, layout.order_of(x)).reshape(shape)


def reduce_to(x: Array, shape: Shape) -> Array:
    """Sum `x` over the axes along which `shape` was broadcast. The result may be x itself."""
    return x if x.shape == shape else _summed(x, shape)


@planned()
def per_channel(x: Tensor) -> Array:
    """A new vector of the sums of x (N, C, ...) over all other axes."""
    sums = reduce_to(x, (1, x.shape[1], *[1] * (x.ndim - 2)))
    return (sums.copy() if sums is x else sums).reshape(-1)
