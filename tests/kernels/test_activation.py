from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, place, with_gradients

from hotloop import kernels
from hotloop.kernels import reference

RENAMED = {
    "identity": torch.clone,
    "leakyrelu": F.leaky_relu,
    "swish": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "softplus": partial(F.softplus, threshold=50),
}
each_activation = pytest.mark.parametrize("name", kernels.ACTIVATIONS)


@each_activation
@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 5), (17,), (2, 3, 7, 1001)])
def test_agrees_with_pytorch_and_the_reference(name, shape, dtype):
    rng = np.random.default_rng(len(shape))
    x, dy = normal(rng, dtype, *shape, scale=3), normal(rng, dtype, *shape)
    x[...] = np.where(rng.random(shape) < 0.1, x.round(), x)  # the kinks themselves

    def all_three():
        y = kernels.activate(x, name)
        return y, kernels.activate_backward(dy, x, name).dx, kernels.activate_backward(dy, x, name, y=y).dx

    y, dx, dx_from_y = on_any_threads(all_three)
    # 4 bounds dy. In gelu_tanh the oracles' own rounding of 1 - tanh**2 is multiplied by a cubic, up to about 40.
    ulps = 64 if name == "gelu_tanh" else 16
    (tx,) = leaves(x)
    theirs = with_gradients((RENAMED.get(name) or getattr(F, name))(tx), [tx], dy)
    for value, gradient in theirs, (reference.activate(x, name), reference.activate_backward(dy, x, name)):
        assert_close(y, value, dtype, ulps=4)
        assert_close(dx, gradient, dtype, ulps=ulps, scale=4)
        assert_close(dx_from_y, gradient, dtype, ulps=ulps, scale=4)


@each_activation
def test_gradients_agree_with_finite_differences(name):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 50)) * [[4], [1]]
    assert_gradient(lambda: (kernels.activate(x, name) * dy).sum(), x, kernels.activate_backward(dy, x, name).dx, rng)


@each_activation
def test_nan_is_kept_and_infinities_give_the_limits(name, dtype):
    x = np.array([np.nan, -np.inf, np.inf], dtype)
    far = np.array([-1e30, 1e30])
    limits = reference.activate(far, name)
    limits = np.where(abs(limits) > 1e20, far * np.inf, limits)
    assert_close(kernels.activate(x, name), [np.nan, *limits], dtype, ulps=2)
    slopes = kernels.activate_backward(np.ones(3, dtype), x, name).dx
    assert_close(slopes[1:], reference.activate_backward(np.ones(2), far, name), dtype, ulps=2)


@pytest.mark.parametrize("name", ["identity", "tanh"])
@pytest.mark.parametrize("seed", range(4))
def test_in_place_and_accumulating(name, seed, dtype):
    rng = np.random.default_rng(seed)
    x, dy, dx = (normal(rng, dtype, 4, 9, 30) for _ in range(3))
    expected = dx + reference.activate_backward(dy, x, name)
    assert kernels.activate_backward(dy, x, name, out=(dx,), accumulate=True).dx is dx
    assert_close(dx, expected, dtype, ulps=8)
    expected = reference.activate(x.copy(), name)
    assert kernels.activate(x, name, out=x) is x
    assert_close(x, expected, dtype, ulps=4)


@pytest.mark.parametrize("seed", range(40))
def test_copies_between_any_layouts_are_exact(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 7, 16, 37, 300][: 6 - seed % 4], seed % 4 + 2)
    values = rng.standard_normal(shape).astype(dtype)
    x, out = place(values, rng), normal(rng, dtype, *shape)
    kernels.activate(x, "identity", out=out)
    assert np.array_equal(out, values)


def test_gaps_in_an_output_are_left_alone(dtype):
    whole = np.full((6, 40), 7, dtype)
    kernels.activate(np.ones((6, 13), dtype), "relu", out=whole[:, 3:16])
    kernels.matmul(np.ones((6, 2), dtype), np.ones((2, 13), dtype), out=whole[:, 20:33])
    assert whole.tolist() == [[7] * 3 + [1] * 13 + [7] * 4 + [2] * 13 + [7] * 7] * 6
