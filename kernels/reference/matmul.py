"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, double, unbroadcast
from .epilogue import epilogue, epilogue_backward


def matmul(
    a: Array, b: Array, bias: Array | None = None, *, activation: Any = None, operands: Sequence[Any] = ()
) -> Array:
    shift = 0 if bias is None else double(bias) if np.ndim(b) > 1 else double(bias)[0]
    return epilogue(double(a) @ double(b) + shift, activation, operands)


def matmul_backward(
    dy: Array, a: Array, b: Array, *, bias: Array | None = None, activation: Any = None, operands: Sequence[Any] = ()
) -> tuple[Array, ...]:
    left, right = double(a if a.ndim > 1 else a[None]), double(b if b.ndim > 1 else b[:, None])
    dz, *doperands = epilogue_backward(dy, matmul(a, b, bias), activation, operands)
    dz = dz.reshape((left @ right).shape)
    da, db = unbroadcast(dz @ right.mT, left.shape), unbroadcast(left.mT @ dz, right.shape)
    return da.reshape(a.shape), db.reshape(b.shape), unbroadcast(dz, dz.shape[-1:]), *doperands
