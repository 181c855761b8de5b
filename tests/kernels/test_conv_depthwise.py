"""Depthwise convolutions, and groups of a few channels."""

import numpy as np
import pytest
from convolutions import check_against_torch
from support import LAYOUTS, assert_close, normal

from hotloop import kernels
from hotloop.kernels import reference


def random_case(rng, dtype):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([2, 5, 16, 19, 40]))
    channels, filters = [(1, 1), (1, 2), (1, 3), (1, 20), (2, 2), (3, 3), (4, 4), (8, 8), (2, 7), (19, 1)][
        rng.integers(10)
    ]
    taps, stride, dilation = (
        rng.choice(values, rank) for values in ([1, 2, 3, 3, 4, 7], [1, 1, 2, 3], [1, 1, 1, 2, 9])
    )
    dilation = np.minimum(dilation, [9, 9, 2][rank - 1])
    pads = rng.integers(0, 5, (rank, 2)) * rng.integers(2)
    sizes = np.maximum((taps - 1) * dilation + 1 - pads.sum(1), 1) + rng.integers(0, [300, 24, 5][rank - 1], rank)
    x, w = (
        normal(rng, dtype, rng.integers(1, 3), channels * groups, *sizes),
        normal(rng, dtype, filters * groups, channels, *taps),
    )
    options = {"stride": stride.tolist(), "padding": pads.tolist(), "dilation": dilation.tolist(), "groups": groups}
    return x, w, normal(rng, dtype, len(w)), options


@pytest.mark.parametrize("seed", range(100))
def test_random_geometries_agree_with_pytorch(seed, dtype):
    rng = np.random.default_rng(seed)
    check_against_torch(rng, *random_case(rng, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("x_shape", "per_group", "stride"),
    [
        ((2, 64, 160, 161), 1, 1),  # results that go past the cache
        ((2, 64, 160, 161), 1, 2),
        ((1, 1500, 9, 70), 1, 1),  # blocks of channels, and rows that are cut
        ((1, 600, 9, 40), 6, 1),
    ],
)
def test_shapes_that_cross_every_block_size(x_shape, per_group, stride, layout, dtype):
    rng = np.random.default_rng(0)
    x, w = normal(rng, dtype, *x_shape, layout=layout), normal(rng, dtype, x_shape[1], per_group, 3, 3)
    options = {"stride": stride, "padding": [(1, 1)] * 2, "groups": x_shape[1] // per_group}
    check_against_torch(rng, x, w, normal(rng, dtype, len(w)), options)
    assert np.array_equal(kernels.conv(x, kernels.pack(w), **options), kernels.conv(x, w, **options))


@pytest.mark.parametrize("seed", range(20))
def test_activations_and_given_outputs(seed, dtype):
    rng = np.random.default_rng(seed)
    x, w, bias, options = random_case(rng, dtype)
    expected = reference.conv(x, w, bias, **options, activation="elu")
    y, dy = normal(rng, dtype, *expected.shape), normal(rng, dtype, *expected.shape)
    assert_close(kernels.conv(x, w, bias, **options, activation="elu", out=y), expected, dtype)
    out = [normal(rng, dtype, *array.shape) for array in (x, w, bias)]
    expected = [old + new for old, new in zip(out, reference.conv_backward(dy, x, w, **options), strict=True)]
    kernels.conv_backward(dy, x, w, **options, out=out, accumulate=True)
    for actual, value in zip(out, expected, strict=True):
        assert_close(actual, value, dtype, scale=max(abs(value).max(), (dy.size / len(w)) ** 0.5))


@pytest.mark.parametrize("per_group", [1, 3, 4])
def test_a_nan_stays_in_its_group_and_its_window(per_group, dtype):
    x, w = np.ones((1, 8 * per_group, 12, 12), dtype), np.ones((8 * per_group, per_group, 3, 3), dtype)
    x[0, per_group, 5, 8] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[0, per_group : 2 * per_group, 4:7, 7:10] = True
    assert np.array_equal(np.isnan(kernels.conv(x, w, padding=1, groups=8)), expected)


@pytest.mark.parametrize("per_group", [1, 2, 4, 8])
@pytest.mark.parametrize(("taps", "stride"), [(2, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
def test_channels_last_rows_of_every_width_and_padding(taps, stride, per_group, dtype):
    """These are read in place, in tiles of several widths that skip the padding."""
    rng = np.random.default_rng(taps * per_group)
    w, bias = normal(rng, dtype, 32, per_group, 2, taps), normal(rng, dtype, 32)
    for outputs in 1, 4, 6, 7, 14, 19:
        pads = rng.integers(0, taps + 1, 2).tolist() if rng.integers(2) else [taps // 2] * 2
        x = np.moveaxis(normal(rng, dtype, 2, 3, max((outputs - 1) * stride + taps - sum(pads), 1), 32), -1, 1)
        options = {"stride": stride, "padding": [(1, 0), pads], "groups": 32 // per_group}
        y = kernels.conv(x, w, bias, **options, activation="relu6")
        assert_close(y, reference.conv(x, w, bias, **options, activation="relu6"), dtype)
        expected = reference.conv_backward(y, x, w, **options)
        for actual, value in zip(kernels.conv_backward(y, x, w, **options), expected, strict=True):
            assert_close(actual, value, dtype)
