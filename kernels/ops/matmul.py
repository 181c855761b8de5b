"""Matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import checks, layout, packing
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.views import backend_of

from .dispatch import planned
from .epilogue import EpilogueLike, Operands, checked_fusion, with_operands


class MatmulGradients(NamedTuple):
    da: Array | None
    db: Array | None
    dbias: Array | None


class _Product(NamedTuple):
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


def _product(a: Array, b: Array, bias: Tensor | None) -> _Product:
    full, shape = product_shapes(a.shape, b.shape)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return _Product(left, right, checks.vector("bias", bias, a, full[-1]), full, shape)


@planned("operands")
def matmul(
    a: Tensor,
    b: Tensor | Packed,
    bias: Tensor | None = None,
    *,
    activation: EpilogueLike = None,
    operands: Operands = (),
    out: Tensor | None = None,
) -> Array:
    """`activation(a @ b + bias, *operands)`, for a (..., M, K), b (..., K, N) and bias (N,), at any strides.

    Batch axes broadcast, and a vector for a or b drops an axis of the result, as in NumPy. The result is row-major.
    `operands` are numbers, and arrays that broadcast to the result; with them, `activation` is a formula such as
    `lambda z, gate: z * sigmoid(gate)`. `out` must not be one of them.
    """
    a = checks.real("a", a, halves="on any device")
    b, snapshot = packing.unwrap("b", b, a, output_axis=1)
    left, right, bias, full, shape = _product(a, b, bias)
    fusion = checked_fusion(activation, operands, a, shape)
    out = checks.output(out, a, shape, a=a, b=b, bias=bias, **fusion.named)
    y = layout.empty(shape, a) if out is None else out
    whole = y if full == shape else y.reshape(full, copy=False)
    epilogue = fusion.epilogue(shape)
    epilogue = epilogue and epilogue.viewed(lambda operand: operand.reshape(full))
    backend_of(a).matmul.matmul(left, right, whole, bias, epilogue, False, snapshot)
    return y


def _summed_product(a: Array, b: Array, c: Array, add: bool) -> None:
    """`a @ b` into `c`, summed over the batch axes that `c` lacks or has once. They join the product's own sum."""
    if max(a.ndim, b.ndim, c.ndim) == 2:
        return backend_of(c).matmul.matmul(a, b, c, add=add)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank, lengths = len(batch), (1,) * (len(batch) + 2 - c.ndim) + c.shape[:-2]
    summed = [axis for axis in range(rank) if lengths[axis] == 1]
    kept = [axis for axis in range(rank) if lengths[axis] != 1]
    outer, terms = tuple(batch[axis] for axis in kept), math.prod(batch[axis] for axis in summed) * a.shape[-1]

    def folded(v: Array) -> Array:
        whole = np.broadcast_to(v, batch + v.shape[-2:]).transpose(*kept, *summed, rank, rank + 1)
        return whole.reshape(*outer, terms, v.shape[-1])

    backend_of(c).matmul.matmul(folded(a.mT).mT, folded(b), c.reshape(outer + c.shape[-2:], copy=False), add=add)


def _like(array: Array) -> Array:
    return layout.empty(array.shape, array, layout.order_of(array))


@planned("operands")
def matmul_backward(
    dy: Tensor,
    a: Tensor,
    b: Tensor | Packed,
    *,
    bias: Tensor | None = None,
    activation: EpilogueLike = None,
    operands: Operands = (),
    y: Tensor | None = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> MatmulGradients:
    """The gradients of `matmul` for a, b, the bias and then each of the `operands`, each in its array's memory order.

    With an activation, pass the forward call's `bias` too; its result `y` saves computing the product again.
    `needs` and `out` have an entry for each gradient. If `needs` has three, all the operands' gradients are needed.
    """
    a = checks.real("a", a, halves="on any device")
    b, _ = packing.unwrap("b", b, a)
    left, right, bias, full, shape = _product(a, b, bias)
    fusion = checked_fusion(activation, operands, a, shape)
    dy = checks.real("dy", dy, a, shape)
    y = None if y is None else checks.real("y", y, a, shape)
    needs, shapes = fusion.completed(needs), {"da": a.shape, "db": b.shape, "dbias": full[-1:]}
    inputs = {"dy": dy, "a": a, "b": b, "bias": bias, "y": y, **fusion.named}
    da, db, dbias, *given = checks.gradient_outputs(
        needs, out, accumulate, a, shapes | fusion.gradient_shapes, **inputs
    )
    doperands, adds = fusion.gradient_arrays(needs[3:], given), [accumulate and array is not None for array in given]

    def sums() -> Array:
        z = layout.empty(full, layout.widened(a))
        backend_of(a).matmul.matmul(left, right, z, bias)
        return z.reshape(shape)

    dy = fusion.backward(dy, y, sums, layout.row_major(len(shape)), doperands, adds).reshape(full)
    if needs[0]:
        add, da = accumulate and da is not None, _like(a) if da is None else da
        _summed_product(dy, right.mT, da.reshape(left.shape, copy=False), add)
    if needs[1]:
        add, db = accumulate and db is not None, _like(b) if db is None else db
        _summed_product(left.mT, dy, db.reshape(right.shape, copy=False), add)
    if needs[2]:
        add, dbias = accumulate and dbias is not None, layout.empty(full[-1:], a) if dbias is None else dbias
        backend_of(a).matmul.column_sums(dy, dbias, add)
    return with_operands(MatmulGradients, len(doperands))(da, db, dbias, *doperands)
