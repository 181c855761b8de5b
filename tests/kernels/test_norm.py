"""Layer normalisation and local response normalisation."""

import numpy as np
import pytest
import torch.nn.functional as F
from kernel_pairs import check_pair
from support import assert_close, normal

from hotloop import kernels
from hotloop.kernels import reference


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(5,), (3, 1), (4, 15), (70, 16), (2, 67, 17), (9, 1100), (0, 4)])
def test_layer_norm(shape, affine, dtype):
    rng = np.random.default_rng(len(shape))
    arrays = [normal(rng, dtype, *shape), *(normal(rng, dtype, shape[-1]) for _ in range(2 * affine))]
    check_pair("layer_norm", lambda x, *rest: F.layer_norm(x, shape[-1:], *rest, eps=0.01), arrays, dtype, eps=0.01)


def test_layer_norm_of_constant_rows_and_of_a_large_mean():
    x = np.full((2, 37), 0.1, np.float32)
    assert not kernels.layer_norm(x, eps=0).any()
    assert not kernels.layer_norm_backward(x, x, eps=0).dx.any()
    x = (1e6 + np.random.default_rng(0).standard_normal((3, 200_000))).astype(np.float32)
    assert_close(kernels.layer_norm(x), reference.layer_norm(x), np.float32)


@pytest.mark.parametrize(("size", "beta"), [(1, 0.5), (4, 0.75), (5, 0.75), (41, 1.3)])
@pytest.mark.parametrize("shape", [(3, 1, 2), (2, 7, 3, 3), (2, 16, 90), (1, 35, 2, 3, 4)])
def test_local_response_norm(shape, size, beta, dtype):
    x, options = normal(np.random.default_rng(size), dtype, *shape), {"alpha": 0.7, "beta": beta, "k": 2.0}
    check_pair("local_response_norm", lambda x: F.local_response_norm(x, size, **options), [x], dtype, size, **options)


def test_a_nan_stays_within_its_pixel_and_window():
    x = np.ones((4, 9))
    x[1, 8] = np.nan
    assert np.argwhere(np.isnan(kernels.local_response_norm(x, 3))).tolist() == [[1, 7], [1, 8]]
    assert np.isnan(kernels.local_response_norm_backward(np.ones_like(x), x, 3).dx).sum(1).tolist() == [0, 3, 0, 0]


X = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"weight must have shape \(4,\)", lambda: kernels.layer_norm(X, np.ones(3))),
        ("at least one value on its last axis", lambda: kernels.layer_norm(X[..., :0])),
        ("eps must be in", lambda: kernels.layer_norm(X, eps=-1)),
        ("size must be at least 1", lambda: kernels.local_response_norm(X, 0)),
        ("k must be positive", lambda: kernels.local_response_norm(X, 3, k=0)),
    ],
)
def test_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()
