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
        return layout.zeros(shape, layout.widened(x))
    return backend_of(x).sums.sum_to(x, (1,) * (x.ndim - len(shape)) + shape, layout.order_of(x)).reshape(shape)


def reduce_to(x: Array, shape: Shape) -> Array:
    """Sum `x` over the axes along which `shape` was broadcast. The sums of a 16-bit x are float32.

    Where there is nothing to add, the result may be x itself, in its own dtype.
    """
    return x if x.shape == shape else _summed(x, shape)


@planned()
def per_channel(x: Tensor) -> Array:
    """A new vector of the sums of x (N, C, ...) over all other axes. It is float32 if x has 16 bits."""
    sums = reduce_to(x, (1, x.shape[1], *[1] * (x.ndim - 2)))
    return (layout.copy(x, layout.empty(x.shape, layout.widened(x))) if sums is x else sums).reshape(-1)


def write_back_sums(sums: Array, out: Array | None, like: Array, add: bool = False) -> Array:
    """`layout.write_back` for sums that may be float32. Without an `out`, they are rounded to the dtype of `like`."""
    return layout.converted(sums, like) if out is None else layout.write_back(sums, out, add)
