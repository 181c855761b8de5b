"""What Winograd's algorithm must keep of the direct one: errors that stay in their windows, and causality."""

import runpy

import numpy as np
import pytest
from convolutions import assert_errors_stay_in_their_windows, exact, finite, passes, roughen, winograd_case
from support import ROOT, normal, on_any_threads, place

from hotloop import kernels

pytestmark = pytest.mark.cpu


def rough_case(rng, dtype):
    x, w, _, options = winograd_case(rng, dtype)
    dy = normal(rng, dtype, *kernels.conv(x, w, **options, algorithm="direct").shape)
    roughen(rng, x, 1e20 if dtype == np.float32 else 1e200)
    roughen(rng, dy, 1e13)
    return x, w, dy, options


@pytest.mark.parametrize("seed", range(100))
def test_errors_stay_in_their_windows_in_any_geometry(seed, dtype):
    x, w, dy, options = rough_case(np.random.default_rng(seed), dtype)
    results = on_any_threads(lambda: passes(x, w, dy, **options, algorithm="winograd"))
    assert_errors_stay_in_their_windows(results, x, w, dy, options)


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize("padding", [(1, 1), (0, 0), (2, 0)])
@pytest.mark.parametrize(
    ("x_shape", "filters"),
    [
        ((1, 24, 70, 90), 40),
        ((3, 300, 7, 7), 200),
        ((3, 270, 18, 13), 72),
        ((37, 16, 5, 6), 16),
        ((1, 32, 9, 14, 14), 32),
    ],
)
def test_errors_stay_in_their_windows_across_every_block_size(x_shape, filters, padding, layout, dtype):
    rng, rank = np.random.default_rng(filters + padding[0]), len(x_shape) - 2
    x, w = normal(rng, dtype, *x_shape, layout=layout), normal(rng, dtype, filters, x_shape[1], *[3] * rank)
    options = {"padding": [padding] * rank}
    dy = normal(rng, dtype, *kernels.conv(x, w, **options).shape, layout=layout)
    for images in x, dy, x, dy:
        roughen(rng, images, 1e13)
    for algorithm in "auto", "winograd":
        results = passes(x, w, dy, **options, algorithm=algorithm)
        assert_errors_stay_in_their_windows(results, x, w, dy, options)
        np.testing.assert_equal(passes(x, kernels.pack(w), dy, **options, algorithm=algorithm), results)


@pytest.mark.parametrize("seed", range(30))
def test_bias_activation_and_accumulation_reach_each_output_once(seed, dtype):
    rng = np.random.default_rng(seed)
    x, w, dy, options = rough_case(rng, dtype)
    options, bias = options | {"algorithm": "winograd"}, normal(rng, dtype, len(w))
    y, dx, dw = passes(x, w, dy, **options)
    shifted, tolerance = y + bias.reshape(-1, *[1] * (x.ndim - 2)), 64 * np.finfo(dtype).eps
    fused = kernels.conv(x, w, bias, **options, activation="leakyrelu", out=normal(rng, dtype, *y.shape))
    np.testing.assert_array_equal(fused[y == 0], np.where(shifted > 0, shifted, dtype.type(0.01) * shifted)[y == 0])
    out = [normal(rng, dtype, *array.shape) for array in (x, w)]
    expected = [np.where(shifted > 0, shifted, 0.01 * shifted), out[0] + dx, out[1] + dw]
    kernels.conv_backward(dy, x, w, **options, needs=(True, True, False), out=(*out, None), accumulate=True)
    # A long direct sum takes the bias or the old value early, so it rounds by the measure of its terms.
    sizes = exact(abs(finite(x)), abs(w), abs(finite(dy)), {k: v for k, v in options.items() if k != "algorithm"})
    for actual, value, size in zip((fused, *out), expected, sizes, strict=True):
        known = np.isfinite(value)
        np.testing.assert_array_equal(np.isfinite(actual), known)
        assert (abs(actual[known] - value[known]) <= tolerance * (1 + size[known])).all()


@pytest.fixture
def operands(dtype):
    """For which "auto" takes Winograd's algorithm."""
    rng = np.random.default_rng(0)
    x, dy = (normal(rng, dtype, 2, 64, 30, 30, layout="channels-last") for _ in range(2))
    return x, normal(rng, dtype, 64, 64, 3, 3, layout="row-major", scale=0.05), dy


def test_only_the_tiles_round_a_fill_value_leave_winograd(operands):
    x, w, dy = operands
    clean, direct = passes(x, w, dy, padding=1), passes(x, w, dy, padding=1, algorithm="direct")
    x[1, :, 14, 14] = dy[1, :, 14, 14] = np.nan
    for before, other, after in zip(clean[:2], direct, passes(x, w, dy, padding=1), strict=False):
        assert (before != other).mean() > 0.5
        assert np.isnan(after).sum() == np.isnan(after[1, :, 13:16, 13:16]).sum() == 9 * 64
        after[1, :, 6:22, 6:22] = before[1, :, 6:22, 6:22]
        np.testing.assert_array_equal(after, before)


def test_activations_of_usual_ranges_stay_with_winograd(operands):
    x, w, dy = operands
    x[...], dy[...] = x.clip(0), dy * np.exp(0.4 * x[:, :1]) * [[[[1]]], [[[1e-4]]]]
    for ours, direct in zip(passes(x, w, dy, padding=1), passes(x, w, dy, padding=1, algorithm="direct"), strict=True):
        assert (ours != direct).any(1).all()


@pytest.mark.parametrize("function", [kernels.conv, kernels.conv_transpose])
def test_a_partial_convolution_keeps_its_holes_and_no_sum_is_negative(function, operands):
    x, w, _ = operands
    x[...], x[:, :, 5:18, 7:19] = 100 * x**2, 0
    y, hole = function(x, abs(w), padding=1), np.zeros((2, 64, 30, 30), bool)
    hole[:, :, 6:17, 8:18] = True
    np.testing.assert_array_equal(np.sign(y), ~hole)


@pytest.mark.parametrize("fill", [-9999, 1e9, 1e20])
@pytest.mark.parametrize("place", [(0, 0), (10, 10), (29, 13)])
def test_a_fill_value_under_a_masked_loss_leaves_dw_alone(fill, place, operands):
    (x, w, dy), (i, j) = operands, place
    dy[0, :, max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2] = 0
    expected = exact(x, w, dy, {"padding": [(1, 1)] * 2})[2]
    x[0, 3, i, j] = fill
    error = abs(kernels.conv_backward(dy, x, w, padding=1).dw - expected).max()
    assert error < 512 * np.finfo(x.dtype).eps * abs(expected).max()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("place", range(10, 16))
def test_a_fill_value_reaches_no_filter_whose_own_loss_is_masked(place, transposed, operands):
    x, w, dy = operands
    backward = kernels.conv_transpose_backward if transposed else kernels.conv_backward
    dy[0, :32, place - 1 : place + 2, place - 1 : place + 2] = 0
    expected = backward(dy, x, w, padding=1, algorithm="direct").dw
    x[0, 3, place, place] = 1e9
    error = abs(backward(dy, x, w, padding=1).dw - expected)
    assert (error[:, :32] if transposed else error[:32]).max() < 512 * np.finfo(x.dtype).eps * abs(expected).max()


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("small", range(3))
def test_results_near_underflow_are_as_good_as_the_direct_ones(small, padding, operands):
    x, w, dy = operands
    arrays = [x, w, dy if padding else dy[:, :, 2:, 2:]]
    arrays[small] *= 1000 * np.finfo(x.dtype).smallest_normal
    directs = passes(*arrays, padding=padding, algorithm="direct")
    for ours, direct in zip(passes(*arrays, padding=padding), directs, strict=True):
        assert abs(ours - direct).max() <= 0.01 * abs(direct).max()  # the direct sums lose that much of their terms


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("taps", "deviation"), [(3, 0.25), (3, 0.4), (5, 0.5), (5, 0.8)])
def test_a_narrow_gaussian_of_scattered_pixels_is_not_negative(taps, deviation, padding, operands):
    x, rng = operands[0], np.random.default_rng(0)
    x[...] = abs(x) * (rng.random(x[:, :1].shape) < 0.15)
    bell = np.exp(-0.5 * ((np.arange(taps) - taps // 2) / deviation) ** 2)
    w = (rng.random((64, 64, 1, 1)) * np.outer(bell, bell)).astype(x.dtype)
    assert kernels.conv(x, w, padding=padding).min() >= 0


@pytest.mark.parametrize("large", range(3))
@pytest.mark.parametrize("layout", ["row-major", "scrambled"])
def test_results_near_overflow_are_finite(large, layout, operands):
    x, w, dy = operands
    arrays = [x, place(w, np.random.default_rng(0), layout), dy]
    arrays[large] *= np.finfo(x.dtype).max / (20 if large == 1 else 10)
    arrays[2 - large if large != 1 else 0] *= 1 if large == 1 else 0.01
    arrays[1] *= 1 if large == 1 else 0.1
    for ours, direct in zip(passes(*arrays, padding=1), passes(*arrays, padding=1, algorithm="direct"), strict=True):
        assert np.isfinite(direct).all()
        np.testing.assert_allclose(ours / abs(direct).max(), direct / abs(direct).max(), atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_gives_the_direct_results(value, operands):
    x, w, dy = operands
    w[63, 63, 1, 1] = value
    np.testing.assert_equal(passes(x, w, dy, padding=1)[:2], passes(x, w, dy, padding=1, algorithm="direct")[:2])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("masked", [np.s_[:, :], np.s_[41, :], np.s_[:, 17]], ids=["all", "one filter", "one channel"])
def test_a_masked_filter_gives_the_direct_bits(masked, packed, operands):
    x, w, dy = operands
    w[masked][..., 2, 1] = 0
    direct, w = passes(x, w, dy, padding=1, algorithm="direct"), kernels.pack(w) if packed else w
    np.testing.assert_equal(passes(x, w, dy, padding=1)[:2], direct[:2])
    np.testing.assert_array_equal(kernels.conv_transpose(dy, w, padding=1), direct[1])


def test_scattered_zeros_and_a_dead_filter_are_no_mask(operands):
    x, w, _ = operands
    w[abs(w) < 0.03], w[5] = 0, 0
    y = kernels.conv(x, w, padding=1)
    assert (y != kernels.conv(x, w, padding=1, algorithm="direct")).mean() > 0.5
    assert not y[:, 5].any()


def padded_by_hand(mode, amount, padding):
    return lambda x, w: kernels.conv(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(amount, 0)], mode), w, padding=padding)


def with_padding(function, padding, **options):
    return lambda x, w: function(x, w, padding=padding, **options)


def data_gradient(padding, size):
    """Of an x that is `size` long."""
    return lambda dy, w: kernels.conv_backward(dy, np.ones((*dy.shape[:-1], size), dy.dtype), w, padding=padding).dx


CAUSAL = {  # along the last axis: the sizes, the taps, and the function
    "one axis": ((500,), (3,), with_padding(kernels.conv, "causal")),
    "one axis of taps": ((20, 60), (1, 3), with_padding(kernels.conv, [0, (2, 0)])),
    "padded before": ((24, 40), (3, 3), with_padding(kernels.conv, [1, (2, 0)])),
    "padded before, dilated": ((24, 40), (3, 3), with_padding(kernels.conv, [2, (4, 0)], dilation=2)),
    "padded before, 5 taps": ((24, 40), (5, 5), with_padding(kernels.conv, [2, (4, 0)])),
    "padded before, 2 taps": ((24, 40), (3, 2), with_padding(kernels.conv, [1, (1, 0)])),
    "padded before, 3-D": ((6, 8, 40), (3, 3, 3), with_padding(kernels.conv, [1, 1, (2, 0)])),
    "to be cut off": ((24, 40), (3, 3), with_padding(kernels.conv, [1, 2])),
    "zeros by hand": ((24, 40), (3, 3), padded_by_hand("constant", 2, [1, 0])),
    "zeros by hand, no padding at all": ((24, 40), (3, 3), padded_by_hand("constant", 2, 0)),
    "the first frame by hand": ((24, 40), (3, 3), padded_by_hand("edge", 2, [1, 0])),
    "a reflection by hand": ((6, 8, 40), (3, 3, 3), padded_by_hand("reflect", 2, [1, 1, 0])),
    "shifted by hand": ((24, 40), (3, 3), padded_by_hand("constant", 1, 1)),
    "transposed": ((24, 40), (3, 3), with_padding(kernels.conv_transpose, [1, 0])),
    "transposed, one axis": ((500,), (3,), with_padding(kernels.conv_transpose, "causal")),
    "transposed and trimmed": ((24, 40), (3, 3), with_padding(kernels.conv_transpose, [1, (0, 2)])),
    "transposed with a stride": (
        (24, 40),
        (4, 4),
        lambda x, w: kernels.conv_transpose(x, w, stride=2, padding=[1, 0])[..., ::2],
    ),
    "data gradient, padded after": ((24, 40), (3, 3), data_gradient([1, (0, 2)], 40)),
    "data gradient": ((24, 40), (3, 3), data_gradient([1, 0], 42)),
}


@pytest.mark.parametrize("factor", [-3, 0, 1e9, np.nan])
@pytest.mark.parametrize("case", CAUSAL)
def test_no_earlier_bit_moves_on_a_causal_axis(case, factor, dtype):
    rng, (sizes, taps, function) = np.random.default_rng(0), CAUSAL[case]
    x, w = normal(rng, dtype, 2, 64, *sizes), normal(rng, dtype, 64, 64, *taps)
    if x.ndim > 3:
        x[0, :, 0, ..., :30] = 0  # a border that is blank so far
    before = function(x, w)
    for time in range(30, 24, -1):
        x[..., time:] = factor * normal(rng, dtype, *x[..., time:].shape)
        after = function(x, w)
        assert np.array_equal(after[..., :time], before[..., :time])
        assert not np.array_equal(after[..., time], before[..., time])


def test_an_unpadded_convolution_keeps_winograd(operands):
    x, w, _ = operands
    assert (kernels.conv(x, w) != kernels.conv(x, w, algorithm="direct")).mean() > 0.5


@pytest.mark.parametrize(
    ("case", "in_float64"), [("3x3, 14 x 14", 2e-12), ("11 taps, 2,000", 2e-12), ("3x3x3, 16 x 24 x 24", 2e-11)]
)
def test_the_most_uneven_data_stay_within_the_documented_bound(case, in_float64, dtype):
    errors = runpy.run_path(ROOT / "bench" / "errors.py")
    assert errors["window_error"](*errors["SHAPES"][case], dtype) < (1e-3 if dtype == np.float32 else in_float64)
