"""Pooling, upsampling and resampling of 16-bit arrays."""

import numpy as np
import pytest
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import channel_slice, normal, on_any_threads, planned_steps

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.ops import resample as ops

pytestmark = pytest.mark.cpu

CHANNELS = 1, 2, 3, 8, 19, 32, 77, 300


def random_pooling(rng, channels):
    """An array, a window's size, and options."""
    rank = int(rng.integers(1, 4))
    taps, dilation = rng.integers(1, 5, rank), rng.integers(1, 3, rank)
    options = {
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": rng.integers(0, taps // 2 + 1).tolist(),
        "dilation": dilation.tolist(),
        "ceil_mode": bool(rng.integers(2)),
    }
    sizes = taps * dilation + rng.integers(0, [2000, 50, 10][rank - 1], rank)
    return normal(rng, BFLOAT16, rng.integers(1, 3), channels, *sizes), taps.tolist(), options


def lp_pool_gradient(dy, x, p, size, **options):
    shares = dy / reference.lp_pool(x, p, size, **options) ** (p - 1) * size ** (x.ndim - 2)
    return reference.avg_pool_backward(shares, x, size, **options) * np.sign(x) * abs(x) ** (p - 1)


GRADIENTS = {
    "max_pool": reference.max_pool_backward,
    "avg_pool": reference.avg_pool_backward,
    "lp_pool": lp_pool_gradient,
    "upsample": lambda dy, x, factors: reference.avg_pool(dy, factors) * np.prod(factors),
}


def check_passes(name, rng, x, *args, accumulate=False, **options):
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_backward")
    expected = getattr(reference, name)(*exact(x), *args, **options)
    dy = normal(rng, x.dtype, *expected.shape)
    y, dx = on_any_threads(lambda: (forward(x, *args, **options), backward(dy, x, *args, **options).dx))
    assert_rounded(y, expected, x.dtype)
    expected = GRADIENTS[name](*exact(dy, x), *args, **options)
    assert_rounded(dx, expected, x.dtype)
    (old,) = exact(dx := normal(rng, x.dtype, *x.shape))
    assert backward(dy, x, *args, **options, out=(dx,), accumulate=accumulate).dx is dx
    assert_rounded(dx, expected + accumulate * old, x.dtype)
    assert backward(dy, x, *args, **options, out=(None,), accumulate=True).dx.dtype == x.dtype


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("seed", range(16))
def test_random_poolings_are_rounded_once(seed, name):
    rng = np.random.default_rng(seed)
    x, size, options = random_pooling(rng, CHANNELS[seed // 2])
    check_passes(name, rng, x, size, accumulate=bool(seed % 2), **options)


def test_a_large_window_is_staged_by_blocks_of_channels():
    rng = np.random.default_rng(0)
    check_passes("avg_pool", rng, normal(rng, BFLOAT16, 2, 150, 50, 41), (49, 40), stride=1)


@pytest.mark.parametrize("accumulate", [False, True])
def test_p_norms_are_rounded_once(accumulate):
    rng = np.random.default_rng(1)
    x = normal(rng, BFLOAT16, 2, 11, 9, 8)
    check_passes("lp_pool", rng, x, 3, 3, stride=2, accumulate=accumulate)
    y = kernels.lp_pool(x, 3, 2)
    with_y, without = (kernels.lp_pool_backward(y, x, 3, 2, y=given).dx for given in (y, None))
    np.testing.assert_array_equal(*exact(with_y, without))


@pytest.mark.parametrize("channels", CHANNELS[:6])
def test_upsampling_is_rounded_once(channels):
    rng = np.random.default_rng(channels)
    for rank in 1, 2, 3:
        x, factors = normal(rng, BFLOAT16, 2, channels, *rng.integers(1, 7, rank)), rng.integers(1, 4, rank).tolist()
        check_passes("upsample", rng, x, factors, accumulate=rank == 2)


def test_float16_is_summed_beyond_its_range_and_keeps_nan():
    x = np.array([[[60_000, 60_000, 1, np.nan, -np.inf, 2]]], FLOAT16)
    np.testing.assert_array_equal(kernels.avg_pool(x, 2).ravel(), [60_000, np.nan, -np.inf])
    np.testing.assert_array_equal(kernels.max_pool(x, 2).ravel(), [60_000, np.nan, 2])
    np.testing.assert_array_equal(kernels.upsample_backward(x, x[..., :3], 2).dx.ravel(), [np.inf, np.nan, -np.inf])


def random_axis(rng, kind, most):
    size, out = rng.integers(2, most, 2).tolist()
    if kind == "padded":
        return ops.padded(size, *rng.integers(0, size, 2).tolist(), "reflect")
    return getattr(ops, kind)(size, out, *[False] * (kind in ("linear", "cubic")))


@pytest.mark.parametrize("kind", ["nearest", "linear", "cubic", "adaptive_average", "padded"])
def test_resampling_is_that_of_float32_rounded_once(kind):
    for seed, channels in enumerate(CHANNELS):
        rng = np.random.default_rng(seed)
        rank = 1 + seed % 3
        axes = [random_axis(rng, kind, [400, 30, 8][rank - 1]) for _ in range(rank)]
        for function, sizes in (ops.resample, "size"), (ops.resample_backward, "out"):
            source = normal(rng, BFLOAT16, 2, channels, *(getattr(axis, sizes) for axis in axes))
            (result,) = on_any_threads(lambda: [function(source, axes)])  # noqa: B023
            assert_rounded(result, function(source.astype(np.float32), axes), BFLOAT16, ulps=4)


@pytest.mark.parametrize("channels", [1, 5, 19])
def test_long_averages_agree_with_their_definition(channels):
    x = normal(np.random.default_rng(channels), BFLOAT16, 1, channels, 140, 150)
    y = ops.resample(x, [ops.adaptive_average(140, 2), ops.adaptive_average(150, 1)])
    assert_rounded(y, exact(x)[0].reshape(1, channels, 2, 1, -1).mean(-1), BFLOAT16, ulps=1)


def test_slices_of_channels_are_used_in_place():
    rng = np.random.default_rng(2)
    (x, _), (dy, _), (dx, is_untouched) = (channel_slice(rng, BFLOAT16, 2, 9, size) for size in (9, 7, 9))
    for call in (
        lambda: ops.resample_backward(dy, [ops.linear(9, 7, True)], out=dx),
        lambda: kernels.max_pool_backward(dy, x, 3, stride=1, out=(dx,)),
    ):
        assert len(planned_steps(call)) == 1
        call()
        assert is_untouched()
    assert_rounded(dx, reference.max_pool_backward(*exact(dy, x), 3, stride=1), BFLOAT16)


def test_mixed_dtypes_are_refused():
    x = np.ones((1, 2, 4), BFLOAT16)
    with pytest.raises(TypeError, match="dy must be bfloat16 like the other arrays, got float16"):
        kernels.max_pool_backward(x[..., :2].astype(FLOAT16), x, 2)
    with pytest.raises(TypeError, match="out must be bfloat16 like the other arrays, got float32"):
        kernels.upsample(x, 1, out=x.astype(np.float32))
