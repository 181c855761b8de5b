"""Matrix products."""

import numpy as np

from ._arrays import Array, double
from .elementwise import activate, activate_backward


def matmul(a: Array, b: Array, bias: Array | None = None, *, activation: str | None = None) -> Array:
    shift = 0 if bias is None else double(bias) if np.ndim(b) > 1 else double(bias)[0]
    return activate(double(a) @ double(b) + shift, activation)


def _unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    gradient = gradient.sum(axis=tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def matmul_backward(
    dy: Array, a: Array, b: Array, *, bias: Array | None = None, activation: str | None = None
) -> tuple[Array, Array, Array]:
    left, right = double(a if a.ndim > 1 else a[None]), double(b if b.ndim > 1 else b[:, None])
    dz = activate_backward(dy, matmul(a, b, bias), activation).reshape((left @ right).shape)
    da, db = _unbroadcast(dz @ right.mT, left.shape), _unbroadcast(left.mT @ dz, right.shape)
    return da.reshape(a.shape), db.reshape(b.shape), _unbroadcast(dz, dz.shape[-1:])
