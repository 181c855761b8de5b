import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_gradient, on_any_threads, place

from hotloop import kernels

KINDS = pytest.mark.parametrize("kind", ["bernoulli", "alpha", "gaussian"])


@KINDS
def test_draws_follow_from_the_seed_and_shape_alone(kind, dtype):
    rng, values = np.random.default_rng(2), np.ones((3, 21, 5, 67), dtype)
    expected = kernels.dropout(values.astype(float), 0.3, seed=7, kind=kind)
    for _ in range(4):
        x = place(values, rng)
        assert_close(on_any_threads(lambda x=x: [kernels.dropout(x, 0.3, seed=7, kind=kind)])[0], expected, dtype)
    assert not np.allclose(kernels.dropout(values, 0.3, seed=8, kind=kind), expected)


def test_draws_are_the_same_on_every_machine():
    kept = [0, 1, 4, 7, 8, 13, 14, 15, 16, 17, 21, 23]
    assert np.flatnonzero(kernels.dropout(np.ones(24), 0.5, seed=0)).tolist() == kept


@KINDS
def test_dropouts_gradient(kind):
    rng, options = np.random.default_rng(3), {"seed": 1, "kind": kind, "shared_axes": (-1,)}
    x, dy = rng.standard_normal((2, 6, 9, 4))
    dx = kernels.dropout_backward(dy, 0.4, **options).dx
    assert_gradient(lambda: np.sum(kernels.dropout(x, 0.4, **options) * dy), x, dx, rng)


def test_bernoulli_draws_are_fair_and_independent():
    ones = np.ones((1000, 1024), np.float32)
    y, following = (kernels.dropout(ones, 0.25, seed=seed) for seed in (0, 1))
    assert set(np.unique(y)) == {0, np.float32(4 / 3)}
    bound = 4.5 / 1000  # deviations of a mean of a million terms of variance 1
    a, b = ((v - 1) * 3**0.5 for v in (y, following))
    products = a, a * b, *(a * np.roll(a, shift, axis) for axis in (0, 1) for shift in (1, 2, 16, 256))
    assert max(abs(product.mean()) for product in products) < bound
    assert np.array_equal(kernels.dropout(ones, 0, seed=0), ones)


def test_gaussian_draws_are_normal():
    z = kernels.dropout(np.ones(10**6), 0.5, seed=0, kind="gaussian") - 1
    quantiles = torch.special.ndtr(torch.tensor(np.sort(z))).numpy()
    assert abs(quantiles - np.arange(z.size) / z.size).max() < 1.95e-3  # Kolmogorov's bound at a level of 0.001


def test_alpha_dropout_takes_pytorchs_two_values():
    theirs = F.alpha_dropout(torch.ones(1000, dtype=torch.float64), 0.2, training=True).unique()
    assert_close(np.unique(kernels.dropout(np.ones(1000), 0.2, seed=0, kind="alpha")), theirs, np.float64)


def test_shared_axes_drop_whole_channels_and_hide_their_nan():
    y = kernels.dropout(np.full((8, 9, 4, 5), np.nan), 0.5, seed=0, shared_axes=(2, 3))
    assert set((y == 0).sum((2, 3)).flat) == {0, 20}


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "rate must be in", lambda: kernels.dropout(X, 1, seed=0)),
        (TypeError, "seed must be an integer", lambda: kernels.dropout(X, 0.5, seed=None)),
        (ValueError, "kind must be one of", lambda: kernels.dropout(X, 0.5, seed=0, kind="spatial")),
        (ValueError, "shared_axes must be different axes", lambda: kernels.dropout(X, 0.5, seed=0, shared_axes=[2])),
    ],
)
def test_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
