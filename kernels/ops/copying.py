"""Copies of checked arrays, for the layers and the bridges. Operations use `core.layout`, which takes only views."""

from collections.abc import Sequence

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import backend_of

from .dispatch import planned


@planned()
def copy(source: Tensor, dest: Tensor, *, add: bool = False) -> Array:
    """Set, or add to, `dest` from an array of the same shape and dtype that does not overlap it. Returns `dest`."""
    return layout.copy(source, dest, add=add)


@planned()
def duplicate(array: Tensor, order: layout.Order | None = None, name: str = "x") -> Array:
    """A new dense array with the same values: in the given order, or in that of the array."""
    array = checks.real(name, array, halves="on any device")
    return layout.copy(array, layout.empty(array.shape, array, order or layout.order_of(array)))


def dense(array: Array, order: layout.Order) -> Array:
    """The array itself if it is dense in this order, or else such a copy."""
    return array if layout.is_dense(array, order) else duplicate(array, order)


def reshape(array: Array, shape: Shape) -> Array:
    """`array.reshape(shape)`, with our own kernel making the copy where one is needed."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return duplicate(array, layout.row_major(array.ndim)).reshape(shape)


@planned()
def concatenate(parts: Sequence[Tensor], axis: int) -> Array:
    """Arrays of one dtype and device, joined along an axis that is not negative. Images keep the first's order."""
    first = parts[0]
    shape = *first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]
    y, start = layout.image_like(first, shape) if first.ndim > 3 else layout.empty(shape, first), 0
    for part in parts:
        layout.copy(checks.real("each of parts", part, y), y[*[slice(None)] * axis, start : start + part.shape[axis]])
        start += part.shape[axis]
    return y


@planned("a", "b")
def combine(x: Tensor, a: float, y: Tensor | None, b: float, out: Tensor) -> None:
    """`out = a * x + b * y`, for contiguous vectors of one length and dtype. `out` may be either input, and y None."""
    backend_of(out).copying.combine(x, a, y, b, out)
