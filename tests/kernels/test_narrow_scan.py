"""The selective scan in 16 bits: each result is the float64 one of the same inputs, rounded once."""

import numpy as np
import pytest
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import normal, place

from hotloop import kernels
from hotloop.kernels import reference

pytestmark = pytest.mark.cpu


def operands(rng, dtype, batch, steps, channels, states):
    """x, delta, a, b, c and d; h0; dy; and dh."""
    x, b, c, dy = (normal(rng, dtype, batch, steps, size) for size in (channels, states, states, channels))
    delta = place(rng.uniform(0, 0.5, x.shape).astype(dtype), rng)
    a = place(-rng.uniform(0.1, 4, (channels, states)).astype(dtype), rng)
    h0, dh = (normal(rng, dtype, batch, channels, states) for _ in range(2))
    return [x, delta, a, b, c, normal(rng, dtype, channels)], h0, dy, dh


def gradients_in_float64(arrays, h0, dy, dh):
    """By the kernel, which the tests of float64 compare with PyTorch and with finite differences."""
    dy, *arrays, h0, dh = exact(dy, *arrays, h0, dh)
    return kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=dh)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 0, 3, 2), (2, 31, 7, 3), (1, 33, 64, 9), (2, 70, 70, 17)], ids=str)
def test_both_passes_round_once(sizes, seed):
    arrays, h0, dy, dh = operands(np.random.default_rng([*sizes, seed]), BFLOAT16, *sizes)
    if not seed:
        arrays[-1] = h0 = dh = None
    y, h, saved = kernels.selective_scan(*arrays, h0=h0)
    assert saved.dtype == np.float32
    gradients = kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=dh, saved=saved if seed else None)
    expected = *reference.selective_scan(*arrays, h0=h0), *gradients_in_float64(arrays, h0, dy, dh)
    for pair in zip((y, h, *gradients), expected, strict=True):
        assert_rounded(*pair, BFLOAT16)


def test_gradients_are_added_before_they_are_rounded():
    rng = np.random.default_rng(0)
    arrays, h0, dy, dh = operands(rng, BFLOAT16, 2, 40, 35, 3)
    out = [normal(rng, BFLOAT16, *array.shape) for array in (*arrays, h0)]
    expected = [sum(pair) for pair in zip(exact(*out), gradients_in_float64(arrays, h0, dy, dh), strict=True)]
    kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=dh, out=out, accumulate=True)
    for pair in zip(out, expected, strict=True):
        assert_rounded(*pair, BFLOAT16)


def test_a_state_may_pass_the_range_of_float16():
    x, one = np.full((1, 3, 1), 60000, FLOAT16), np.ones((1, 3, 1), FLOAT16)
    y, h, _ = kernels.selective_scan(x, one, np.zeros((1, 1), FLOAT16), one, one / 4)
    assert_rounded(y, [[[15000], [30000], [45000]]], FLOAT16)
    assert h.item() == np.inf
