"""The selective scan as a differentiable function of JAX's arrays, and its definition in JAX's own operations."""

from typing import Any

import jax
import jax.numpy as jnp

from hotloop.kernels.ops import records
from hotloop.kernels.ops.scan import check_shapes

from .differentiation import Operation, apply
from .functions import reals


def _definition(x: Any, delta: Any, a: Any, b: Any, c: Any, d: Any, h0: Any) -> list[Any]:
    def advance(h: Any, step: Any) -> tuple[Any, Any]:
        x_t, delta_t, b_t, c_t = step
        h = jnp.exp(delta_t[..., None] * a[None]) * h + (delta_t * x_t)[..., None] * b_t[:, None]
        return h, (h * c_t[:, None]).sum(2)

    first = jnp.zeros_like(x, shape=(len(x), *a.shape)) if h0 is None else h0
    h, y = jax.lax.scan(advance, first, [array.swapaxes(0, 1) for array in (x, delta, b, c)])
    y = y.swapaxes(0, 1)
    return [y if d is None else y + d[None, None] * x, h]


_SCAN = Operation(
    "selective_scan", records.selective_scan, _definition, dict.fromkeys(("x", "delta", "b", "c", "h0", "y", "h"), 0)
)


def selective_scan(
    x: Any, delta: Any, a: Any, b: Any, c: Any, d: Any = None, *, h0: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Mamba's recurrence: `h = exp(delta * a) * h + delta * b * x`, and `y = sum(c * h) + d * x`.

    x and delta are (N, T, C); a is (C, S); b and c are (N, T, S); d is (C,). Returns y, and the last h (N, C, S).
    """
    arrays = reals(x=x, delta=delta, a=a, b=b, c=c, d=d, h0=h0)
    check_shapes(arrays)
    y, h = apply(_SCAN, arrays, saves=("saved",))
    return y, h
