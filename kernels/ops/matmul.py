"""Matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, packing, shortcuts
from hotloop.kernels.core.checks import ActivationLike, Array, DType, Shape, Tensor
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.cpu.activation import Activation
from hotloop.kernels.cpu.gemm import blocked as cpu
from hotloop.kernels.cpu.gemm.microkernel import tile_product

from . import sums
from .activation import forward_address, through_activation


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


def _operands(a: Array, b: Array, bias: Tensor | None) -> _Operands:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"a and b must have at least one axis, got shapes {a.shape} and {b.shape}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"b must have {left.shape[-1]} rows, as a has columns; got shapes {a.shape} and {b.shape}")
    try:
        batch = left.shape[:-2] if right.ndim == 2 else np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a and b must broadcast, got shapes {a.shape} and {b.shape}") from None
    m, n = left.shape[-2], right.shape[-1]
    shape = (*batch, *(m,) * (a.ndim > 1), *(n,) * (b.ndim > 1))
    return _Operands(left, right, checks.vector("bias", bias, a, n), (*batch, m, n), shape)


def ones(shape: Shape, dtype: DType) -> Array:
    """A single 1, broadcast to `shape`. It lies in a `bytes` object, which makes it a constant to a script."""
    return np.ndarray(shape, dtype, dtype.type(1).tobytes(), strides=(0,) * len(shape))


def _merged_rows(array: Array) -> Array | None:
    """A batch of matrices as a view of one tall matrix, if there is such a view."""
    try:
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1], copy=False)
    except ValueError:
        return None


def product(
    a: Array,
    b: Array,
    c: Array,
    bias: Array | None = None,
    activation: Activation | None = None,
    add: bool = False,
    snapshot: Packed | None = None,
) -> None:
    """Set, or add to, `c` from `a @ b`, whose batch axes broadcast to those of `c`. Any strides will do.

    `snapshot`, if given, is where b comes from.
    """
    if c.size == 0:
        return
    if devices.on_gpu(c):
        return cuda.matmul.matmul(a, b, c, bias, activation, add)
    scattered_rows = c.shape[-1] > 1 and c.strides[-1] != c.itemsize  # the kernel stores rows, and streams a lone one
    if (scattered_rows or c.shape[-1] == 1) and c.shape[-2] > 1 and c.strides[-2] == c.itemsize and bias is None:
        return product(b.mT, a.mT, c.mT, None, activation, add)
    if scattered_rows:
        staged = layout.empty(c.shape, c)
        product(a, b, staged, bias, activation, snapshot=snapshot)
        layout.copy(staged, c, add=add)
        return
    if c.ndim > 2 and b.ndim == 2 and (tall_a := _merged_rows(a)) is not None and (tall := _merged_rows(c)) is not None:
        a, c = tall_a, tall
    size, batch, starts = c.itemsize, c.shape[:-2], None
    if math.prod(batch) > 1:
        steps = [layout.element_strides(np.broadcast_to(v, batch + v.shape[-2:]))[:-2] for v in (a, b, c)]
        starts = np.ascontiguousarray(np.indices(batch).T @ np.array(steps, np.int64).T)
    strides = a.strides[-2] // size, a.strides[-1] // size, b.strides[-2] // size, b.strides[-1] // size
    keep_b = snapshot is not None and b.ndim == 2
    plan = cpu.plan(size, math.prod(batch), *c.shape[-2:], a.shape[-1], (*strides, c.strides[-2] // size), add, keep_b)
    tiles = 0 if plan.by_vector else tile_product.address(c.dtype)
    args = plan, tiles, a, b, bias, c, starts, forward_address(activation, c.dtype)
    packing.launch(cpu.matmul, c.dtype, plan.schedule, snapshot, "matmul", plan.slices_at * size, *args)


@shortcuts.quick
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
    function = checks.activation(activation)
    out = checks.output(out, a, shape, a=a, b=b, bias=bias)
    y = layout.empty(shape, a) if out is None else out
    whole = y if full == shape else y.reshape(full, copy=False)
    product(left, right, whole, bias, function, snapshot=snapshot)
    return y


def _summed_product(a: Array, b: Array, c: Array, add: bool) -> None:
    """`a @ b` into `c`, summed over the batch axes that `c` lacks or has once. They join the product's own sum."""
    if max(a.ndim, b.ndim, c.ndim) == 2:
        return product(a, b, c, add=add)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank, own = len(batch), (1,) * (len(batch) + 2 - c.ndim) + c.shape[:-2]
    summed = [axis for axis in range(rank) if own[axis] == 1]
    kept = [axis for axis in range(rank) if own[axis] != 1]
    outer, terms = tuple(batch[axis] for axis in kept), math.prod(batch[axis] for axis in summed) * a.shape[-1]

    def folded(v: Array) -> Array:
        whole = np.broadcast_to(v, batch + v.shape[-2:]).transpose(*kept, *summed, rank, rank + 1)
        return layout.reshape(whole, (*outer, terms, v.shape[-1]))

    product(folded(a.mT).mT, folded(b), c.reshape(outer + c.shape[-2:], copy=False), add=add)


def _like(array: Array) -> Array:
    return layout.empty(array.shape, array, layout.order_of(array))


@shortcuts.quick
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
    function = checks.activation(activation)
    dy = checks.real("dy", dy, a, shape)
    y = None if y is None else checks.real("y", y, a, shape)
    shapes = {"da": a.shape, "db": b.shape, "dbias": full[-1:]}
    da, db, dbias = checks.gradient_outputs(needs, out, accumulate, a, shapes, dy=dy, a=a, b=b, bias=bias, y=y)
    if function is not None:
        dy = through_activation(function, dy, y, lambda: matmul(a, b, bias))
    dy = dy.reshape(full)
    if needs[0]:
        add, da = accumulate and da is not None, _like(a) if da is None else da
        _summed_product(dy, right.mT, da.reshape(left.shape, copy=False), add)
    if needs[1]:
        add, db = accumulate and db is not None, _like(b) if db is None else db
        _summed_product(left.mT, dy, db.reshape(right.shape, copy=False), add)
    if needs[2]:
        add, dbias = accumulate and dbias is not None, layout.empty(full[-1:], a) if dbias is None else dbias
        if devices.on_gpu(dy):
            layout.copy(sums.reduce_to(dy, full[-1:]), dbias, add=add)
        else:
            _summed_product(ones((1, full[-2]), a.dtype), dy, dbias[None], add)
    return MatmulGradients(da, db, dbias)
