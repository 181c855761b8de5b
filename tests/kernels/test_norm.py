"""Layer normalisation, local response normalisation, p-norm pooling and upsampling."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels
from hotloop.kernels import reference


def check(name, oracle, arrays, dtype, *args, **options):
    """Against PyTorch, the reference and finite differences; and with `out` and `accumulate`."""
    rng, forward, backward = np.random.default_rng(0), getattr(kernels, name), getattr(kernels, f"{name}_backward")
    inputs, given = leaves(*arrays), (*arrays[:2], *args)
    y = oracle(*inputs)
    dy = normal(rng, dtype, *y.shape)
    ours = on_any_threads(lambda: (forward(*arrays, *args, **options), *backward(dy, *given, **options)))
    for mine, theirs in zip(ours, with_gradients(y, inputs, dy), strict=False):
        assert_close(mine, theirs, dtype, ulps=64)
    assert_close(ours[0], getattr(reference, name)(*arrays, *args, **options), dtype, ulps=64)
    outs = [normal(rng, dtype, *result.shape) for result in ours]
    expected = [ours[0], *(out + gradient for out, gradient in zip(outs[1:], ours[1:], strict=True))]
    forward(*arrays, *args, **options, out=outs[0])
    backward(dy, *given, **options, out=outs[1:], accumulate=True)
    assert all(map(np.array_equal, outs, expected))
    if dtype == np.float64 and dy.size < 2000:
        for array, gradient in zip(arrays, ours[1:], strict=False):
            assert_gradient(lambda: np.sum(forward(*arrays, *args, **options) * dy), array, gradient, rng, probes=1)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(5,), (3, 1), (4, 15), (70, 16), (2, 67, 17), (9, 1100), (0, 4)])
def test_layer_norm(shape, affine, dtype):
    rng = np.random.default_rng(len(shape))
    arrays = [normal(rng, dtype, *shape), *(normal(rng, dtype, shape[-1]) for _ in range(2 * affine))]
    check("layer_norm", lambda x, *rest: F.layer_norm(x, shape[-1:], *rest, eps=0.01), arrays, dtype, eps=0.01)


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
    check("local_response_norm", lambda x: F.local_response_norm(x, size, **options), [x], dtype, size, **options)


def test_a_nan_stays_within_its_pixel_and_window():
    x = np.ones((4, 9))
    x[1, 8] = np.nan
    assert np.argwhere(np.isnan(kernels.local_response_norm(x, 3))).tolist() == [[1, 7], [1, 8]]
    assert np.isnan(kernels.local_response_norm_backward(np.ones_like(x), x, 3).dx).sum(1).tolist() == [0, 3, 0, 0]


@pytest.mark.parametrize("p", [1, 2, 2.5])
@pytest.mark.parametrize(("channels", "stride", "padding", "dilation"), [(3, 2, 0, 1), (19, 1, 1, 2)])
def test_lp_pool(p, channels, stride, padding, dilation, dtype):
    def oracle(x):
        return F.conv2d(x.abs() ** p, x.new_ones(channels, 1, 3, 2), None, stride, padding, dilation, channels) ** (
            1 / p
        )

    x = normal(np.random.default_rng(1), dtype, 2, channels, 7, 6)
    check("lp_pool", oracle, [x], dtype, p, (3, 2), stride=stride, padding=padding, dilation=dilation)
    assert not kernels.lp_pool(x * 0, p, 1).any()
    assert not kernels.lp_pool_backward(x, x * 0, p, 1).dx.any()


def test_dilated_average_pooling(dtype):
    x, options = normal(np.random.default_rng(2), dtype, 2, 5, 9, 8), {"stride": 1, "padding": 2, "dilation": 2}
    for include in True, False:
        y = kernels.avg_pool(x, 3, count_include_pad=include, **options)
        assert_close(y, reference.avg_pool(x, 3, count_include_pad=include, **options), dtype)
        dx = kernels.avg_pool_backward(y, x, 3, count_include_pad=include, **options).dx
        assert_close(dx, reference.avg_pool_backward(y, x, 3, count_include_pad=include, **options), dtype)


@pytest.mark.parametrize(
    ("shape", "factors"), [((2, 3, 5), (3,)), ((2, 17, 4, 9), (2, 1)), ((1, 1, 2, 3, 4), (2, 3, 2))]
)
@pytest.mark.parametrize("seed", range(3))
def test_upsample(shape, factors, seed, dtype):
    x = normal(np.random.default_rng(seed), dtype, *shape)
    check("upsample", lambda x: F.interpolate(x, scale_factor=factors), [x], dtype, factors)


X = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"weight must have shape \(4,\)", lambda: kernels.layer_norm(X, np.ones(3))),
        ("at least one value on its last axis", lambda: kernels.layer_norm(X[..., :0])),
        ("eps must be in", lambda: kernels.layer_norm(X, eps=-1)),
        ("size must be at least 1", lambda: kernels.local_response_norm(X, 0)),
        ("k must be positive", lambda: kernels.local_response_norm(X, 3, k=0)),
        ("p must be in", lambda: kernels.lp_pool(X, 0.5, 2)),
        ("scale_factor must be at least 1", lambda: kernels.upsample(X, 0)),
        (r"dy must have shape \(2, 3, 8\)", lambda: kernels.upsample_backward(X, X, 2)),
    ],
)
def test_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()
