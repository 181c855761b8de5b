"""Winograd's algorithm along one axis: its results, its guard, and the paddings that must not take it."""

import numpy as np
import pytest
from convolutions import assert_errors_stay_in_their_windows, check_against_torch, passes, roughen
from support import normal, on_any_threads

from hotloop import kernels
from hotloop.kernels import reference

WINOGRAD = {"algorithm": "winograd"}


def ulps(dtype):
    return 256 if dtype == np.float32 else 512


def random_case(rng, dtype):
    groups, taps = int(rng.choice([1, 1, 1, 3])), int(rng.choice([3, 3, 4, 5, 6, 7, 7, 8, 11, 11, 12, 13, 31]))
    channels, filters = rng.choice([1, 3, 8, 16, 16, 32, 33, 70, 150], 2)
    dilation, length = int(rng.choice([1, 1, 2, 3, 5, 40, 130])), rng.integers(1, rng.choice([12, 100, 900]))
    x = normal(rng, dtype, rng.integers(1, 4), channels * groups, length)
    w = normal(rng, dtype, filters * groups, channels, taps, scale=(channels * taps) ** -0.5)
    return x, w, {"padding": [(taps // 2 * dilation,) * 2], "dilation": dilation, "groups": groups}


@pytest.mark.parametrize("seed", range(40))
def test_random_geometries_agree_with_pytorch(seed, dtype):
    rng = np.random.default_rng(seed)
    x, w, options = random_case(rng, dtype)
    check_against_torch(rng, x, w, normal(rng, dtype, len(w)), options | WINOGRAD, ulps(dtype))


@pytest.mark.parametrize("seed", range(40))
def test_errors_stay_in_their_windows(seed, dtype):
    rng = np.random.default_rng(100 + seed)
    x, w, options = random_case(rng, dtype)
    dy = normal(rng, dtype, *kernels.conv(x, w, **options).shape)
    roughen(rng, x, 1e20 if dtype == np.float32 else 1e200)
    roughen(rng, dy, 1e13)
    results = on_any_threads(lambda: passes(x, w, dy, **options, **WINOGRAD))
    assert_errors_stay_in_their_windows(results, x, w, dy, options)
    np.testing.assert_equal(passes(x, kernels.pack(w), dy, **options, **WINOGRAD), results)
    np.testing.assert_array_equal(kernels.conv(x[-1:], w, **options, **WINOGRAD), results[0][-1:])


@pytest.mark.parametrize("seed", range(16))
def test_bias_epilogue_and_accumulation_reach_each_output_once(seed, dtype):
    rng = np.random.default_rng(200 + seed)
    x, w, options = random_case(rng, dtype)
    bias, shape = normal(rng, dtype, len(w)), kernels.conv(x, w, **options).shape
    skip, y, dy = (normal(rng, dtype, *shape) for _ in range(3))
    for silent in x, dy:  # which leaves some tiles to the direct algorithm
        silent[0, :, 1 + silent.shape[2] // 3 : silent.shape[2] // 2] = 0
    kernels.conv(x, w, bias, **options, **WINOGRAD, activation=lambda z, skip: z + skip, operands=(skip,), out=y)
    dx = normal(rng, dtype, *x.shape)
    expected = reference.conv(x, w, bias, **options) + skip, dx + reference.conv_backward(dy, x, w, **options)[0]
    only_dx = {"needs": (True, False, False), "out": (dx, None, None), "accumulate": True}
    kernels.conv_backward(dy, x, w, **options, **WINOGRAD, **only_dx)
    for actual, value in zip((y, dx), expected, strict=True):
        np.testing.assert_allclose(actual, value, rtol=0, atol=ulps(dtype) * np.finfo(dtype).eps * abs(value).max())


@pytest.fixture(params=[(3, 1), (7, 3), (11, 5)], ids=str)
def vocoder(request, dtype):
    """Operands for which "auto" takes Winograd's algorithm, with "same" padding; and their dilation."""
    rng, (taps, dilation) = np.random.default_rng(0), request.param
    return normal(rng, dtype, 2, 64, 900, layout="channels-last"), normal(rng, dtype, 64, 64, taps), dilation


@pytest.mark.cpu
@pytest.mark.parametrize("function", [kernels.conv, kernels.conv_transpose])
def test_only_the_tiles_round_a_nan_or_silence_leave_winograd(function, vocoder):
    x, w, dilation = vocoder
    options, half = {"padding": "same", "dilation": dilation}, w.shape[2] // 2 * dilation
    clean = function(x, w, **options)
    assert (clean != function(x, w, **options, algorithm="direct")).mean() > 0.5
    x[1, 5, 200], x[1, :, 500:600] = np.nan, 0
    y = function(x, w, **options)
    assert np.isnan(y).sum() == np.isnan(y[1, :, 200 - half : 201 + half : dilation]).sum() == 64 * w.shape[2]
    assert not y[1, :, 500 + half : 600 - half].any()
    y[1, :, 130:270], y[1, :, 430:670] = clean[1, :, 130:270], clean[1, :, 430:670]
    np.testing.assert_array_equal(y, clean)


@pytest.mark.parametrize("function", [kernels.conv, kernels.conv_transpose])
def test_whatever_may_be_causal_gives_the_direct_bits(function, vocoder):
    x, w, dilation = vocoder
    reach, masked, shifted = (w.shape[2] - 1) * dilation, w.copy(), x.copy()
    masked[..., w.shape[2] // 2 + 1 :], shifted[..., 0] = 0, 0
    cases = [(x, w, padding) for padding in ("causal", 0, reach, [(reach // 2 + 1, reach // 2 - 1)], reach // 2 - 1)]
    for source, weights, padding in [*cases, (x, masked, "same"), (shifted, w, "same")]:
        options = {"padding": padding, "dilation": dilation}
        direct = function(source, weights, **options, algorithm="direct")
        np.testing.assert_array_equal(function(source, weights, **options), direct)
        np.testing.assert_array_equal(function(source, kernels.pack(weights), **options), direct)


def test_a_dilation_far_beyond_the_sequence_leaves_the_middle_tap(dtype):
    x, w = np.ones((1, 32, 9), dtype), np.ones((32, 32, 7), dtype)
    y = kernels.conv(x, w, padding="same", dilation=2**32, **WINOGRAD)
    np.testing.assert_allclose(y, 32, rtol=ulps(dtype) * np.finfo(dtype).eps)
