"""The selective scan."""

import numpy as np

from ._arrays import Array, double


def selective_scan(
    x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array | None = None, *, h0: Array | None = None
) -> tuple[Array, Array]:
    """The outputs and the last state."""
    x, delta, a, b, c = map(double, (x, delta, a, b, c))
    h = np.zeros((len(x), *a.shape)) if h0 is None else double(h0)
    y = np.zeros(x.shape) if d is None else double(d) * x
    for t in range(x.shape[1]):
        step = delta[:, t, :, None]
        h = np.exp(step * a) * h + step * x[:, t, :, None] * b[:, t, None, :]
        y[:, t] += (h * c[:, t, None, :]).sum(axis=2)
    return y, h
