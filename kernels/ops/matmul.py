"""Matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import checks, layout, packing
from hotloop.kernels.core.checks import ActivationLike, Array, Shape, Tensor
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.formulas.activations import checked_activation

from .activation import activation_vjp
from .dispatch import planned


class MatmulGradients(NamedTuple):
    da: Array | None
    db: Array | None
    dbias: Array | None


class _Operands(NamedTuple):
    a: Array  # with two axes or more, like b
    b: Array
    bias: Array | None
    full: Shape  # of the result, with the axes that a vector a or b would drop
    shape: Shape  # of the result


def product_shapes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The shape of `a @ b`, with and without the axes that a vector a or b drops. Sizes may be symbolic if b is 2-D."""
    if not a or not b:
        raise ValueError(f"a and b must have at least one axis, got shapes {a} and {b}")
    rows, (terms, *columns) = a[-2:-1], b[-2:]
    if a[-1] != terms:
        raise ValueError(f"b must have {a[-1]} rows, as a has columns; got shapes {a} and {b}")
    try:
        batch = a[:-2] if len(b) <= 2 else np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a and b must broadcast, got shapes {a} and {b}") from None
    return (*batch, *(rows or [1]), *(columns or [1])), (*batch, *rows, *columns)


def _operands(a: Array, b: Array, bias: Tensor | None) -> _Operands:
    full, shape = product_shapes(a.shape, b.shape)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return _Operands(left, right, checks.vector("bias", bias, a, full[-1]), full, shape)


@planned()
def matmul(
    a: Tensor,
    b: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    out: Tensor | None = None,
) -> Array:
    """`activation(a @ b + bias)`, for a (..., M, K), b (..., K, N) and bias (N,), at any strides.

    Batch axes broadcast, and a vector for a or b drops an axis of the result, as in NumPy. The result is row-major.
    """
    a = checks.real("a", a)
    b, snapshot = packing.unwrap("b", b, a)
    left, right, bias, full, shape = _operands(a, b, bias)
    function = checked_activation(activation)
    out = checks.output(out, a, shape, a=a, b=b, bias=bias)
    y = layout.empty(shape, a) if out is None else out
    whole = y if full == shape else y.reshape(full, copy=False)
    backend_of(a).matmul.matmul(left, right, whole, bias, function, False, snapshot)
    return y


def _summed_product(a: Array, b: Array, c: Array, add: bool) -> None:
    """`a @ b` into `c`, summed over the batch axes that `c` lacks or has once. They join the product's own sum."""
    if max(a.ndim, b.ndim, c.ndim) == 2:
        return backend_of(c).matmul.matmul(a, b, c, add=add)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank, own = len(batch), (1,) * (len(batch) + 2 - c.ndim) + c.shape[:-2]
    summed = [axis for axis in range(rank) if own[axis] == 1]
    kept = [axis for axis in range(rank) if own[axis] != 1]
    outer, terms = tuple(batch[axis] for axis in kept), math.prod(batch[axis] for axis in summed) * a.shape[-1]

    def folded(v: Array) -> Array:
        whole = np.broadcast_to(v, batch + v.shape[-2:]).transpose(*kept, *summed, rank, rank + 1)
        return whole.reshape(*outer, terms, v.shape[-1])

    backend_of(c).matmul.matmul(folded(a.mT).mT, folded(b), c.reshape(outer + c.shape[-2:], copy=False), add=add)


def _like(array: Array) -> Array:
    return layout.empty(array.shape, array, layout.order_of(array))


@planned()
def matmul_backward(
    dy: Tensor,
    a: Tensor,
    b: Tensor | Packed,
    *,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    y: Tensor | None = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> MatmulGradients:
    """The gradients of `matmul` for a, b and the bias, each in its operand's memory order.

    With an activation, pass the forward call's `bias` too; its result `y` saves computing the product again.
    """
    a = checks.real("a", a)
    b, _ = packing.unwrap("b", b, a)
    left, right, bias, full, shape = _operands(a, b, bias)
    function = checked_activation(activation)
    dy = checks.real("dy", dy, a, shape)
    y = None if y is None else checks.real("y", y, a, shape)
    shapes = {"da": a.shape, "db": b.shape, "dbias": full[-1:]}
    da, db, dbias = checks.gradient_outputs(needs, out, accumulate, a, shapes, dy=dy, a=a, b=b, bias=bias, y=y)
    if function is not None:
        dy = activation_vjp(function, dy, y, lambda: matmul(a, b, bias))
    dy = dy.reshape(full)
    if needs[0]:
        add, da = accumulate and da is not None, _like(a) if da is None else da
        _summed_product(dy, right.mT, da.reshape(left.shape, copy=False), add)
    if needs[1]:
        add, db = accumulate and db is not None, _like(b) if db is None else db
        _summed_product(left.mT, dy, db.reshape(right.shape, copy=False), add)
    if needs[2]:
        add, dbias = accumulate and dbias is not None, layout.empty(full[-1:], a) if dbias is None else dbias
        backend_of(a).matmul.column_sums(dy, dbias, add)
    return MatmulGradients(da, db, dbias)
