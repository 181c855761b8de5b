import itertools

import numpy as np
import pytest
from convolutions import check_against_torch, winograd_case
from support import LAYOUTS, assert_close, assert_gradient, normal

import hotloop
from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.cpu.conv.winograd import matrices, plan

WINOGRAD = {"algorithm": "winograd"}


def ulps(dtype):
    """The transforms amplify rounding; float64 affords larger tiles, which do so more."""
    return 64 if dtype == np.float32 else 512


@pytest.mark.parametrize(
    ("m", "taps", "stride"), [(m, r, s) for m in (2, 4) for r in (2, 3, 4, 5) for s in (1, 2)] + [(6, 3, 1)]
)
def test_the_matrices_make_a_convolution_and_its_data_gradient(m, taps, stride):
    b, g, a = matrices.matrices(m, taps, stride, None)
    o, t, i = np.ogrid[:m, :taps, : b.shape[1]]
    np.testing.assert_allclose(np.einsum("op,pt,pi->oti", a, g, b), i == o * stride + t, atol=1e-13)
    for shift in range(stride):
        b, g, a = matrices.matrices(m, taps, stride, shift)
        i, t, o = np.ogrid[: m * stride, :taps, : b.shape[1]]
        expected = i + shift == (o - (taps - 1 - shift) // stride) * stride + t
        np.testing.assert_allclose(np.einsum("ip,pt,po->ito", a, g, b), expected, atol=1e-13)
        assert (g[plan.weight_points(m, taps, stride) - 1 :] == g[-1]).all()


@pytest.mark.parametrize("seed", range(80))
def test_random_geometries_agree_with_pytorch(seed, dtype):
    rng = np.random.default_rng(seed)
    x, w, bias, options = winograd_case(rng, dtype)
    check_against_torch(rng, x, w, bias, options | WINOGRAD, ulps(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("x_shape", "filters"),
    [
        ((1, 24, 70, 130), 40),  # many boxes in one image, and a sliced weight gradient
        ((3, 300, 7, 7), 200),  # weights that are larger than the images
        ((5, 270, 26, 18), 72),  # several passes over the sum
        ((37, 16, 5, 6), 16),  # several images in a box
        ((1, 20, 9, 20, 20), 20),
    ],
)
def test_shapes_that_cross_every_block_size(x_shape, filters, layout, dtype):
    rng, rank = np.random.default_rng(0), len(x_shape) - 2
    x, w = (
        normal(rng, dtype, *x_shape, layout=layout),
        normal(rng, dtype, filters, x_shape[1], *[3] * rank, layout=layout),
    )
    check_against_torch(rng, x, w, normal(rng, dtype, filters), {"padding": [(1, 1)] * rank, **WINOGRAD}, ulps(dtype))
    assert np.array_equal(kernels.conv(x, kernels.pack(w), **WINOGRAD), kernels.conv(x, w, **WINOGRAD))


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (2, 2)])
@pytest.mark.parametrize("size", range(13, 21))
def test_tiles_that_overhang_the_image_by_any_amount(size, taps, stride):
    rng, dtype = np.random.default_rng(size), np.float32
    x, w = normal(rng, dtype, 3, 40, size, 33 - size, layout="channels-last"), normal(rng, dtype, 48, 40, taps, taps)
    options = {"padding": [(size // 2 % 2, 1), (1, 1)], "stride": stride, **WINOGRAD}
    check_against_torch(rng, x, w, normal(rng, dtype, 48), options, ulps(dtype))


@pytest.mark.parametrize(
    ("x_shape", "filters", "taps", "stride"),
    [
        ((1, 200, 7, 7), 150, 3, 1),
        ((1, 150, 12, 9), 185, 3, 2),
        ((2, 70, 4, 5, 6), 135, 3, 1),
        ((1, 150, 6, 9), 130, 5, 1),
    ],
)
def test_a_snapshot_of_large_weights_gives_the_same_bits_from_one_packed_form(x_shape, filters, taps, stride, dtype):
    rng, options = np.random.default_rng(0), {"padding": taps // 2, "stride": stride}
    x, w = normal(rng, dtype, *x_shape), normal(rng, dtype, filters, x_shape[1], *[taps] * (len(x_shape) - 2))
    snapshot = kernels.pack(w)
    for algorithm in "winograd", "direct":
        y, expected = (kernels.conv(x, weights, **options, algorithm=algorithm) for weights in (snapshot, w))
        np.testing.assert_array_equal(y, expected)
        assert sum(form.nbytes for form in snapshot._forms.values()) < 1.2 * w.nbytes


def test_a_snapshot_for_large_images_keeps_only_winograds_form(dtype):
    rng = np.random.default_rng(0)
    x, w = normal(rng, dtype, 1, 128, 48, 48, layout="channels-last"), normal(rng, dtype, 80, 128, 3, 3)
    x[0, :, 20:30, 20:30] = 0  # for the direct kernel
    snapshot = kernels.pack(w)
    np.testing.assert_array_equal(kernels.conv(x, snapshot, padding=1), kernels.conv(x, w, padding=1))
    assert sum(form.nbytes >= w.nbytes for form in snapshot._forms.values()) == 1


@pytest.mark.parametrize("seed", range(20))
def test_activations_and_given_outputs(seed, dtype):
    rng = np.random.default_rng(seed)
    x, w, bias, options = winograd_case(rng, dtype)
    w *= w[0].size ** -0.5
    expected = reference.conv(x, w, bias, **options, activation="tanh")
    y, dy = normal(rng, dtype, *expected.shape), normal(rng, dtype, *expected.shape)
    kernels.conv(x, w, bias, **options, **WINOGRAD, activation="tanh", out=y)
    assert_close(y, expected, dtype, ulps(dtype), scale=4)
    out = [normal(rng, dtype, *array.shape) for array in (x, w, bias)]
    expected = [old + new for old, new in zip(out, reference.conv_backward(dy, x, w, **options), strict=True)]
    kernels.conv_backward(dy, x, w, **options, **WINOGRAD, out=out, accumulate=True)
    for actual, value in zip(out, expected, strict=True):
        assert_close(actual, value, dtype, ulps(dtype), scale=max(abs(value).max(), (dy.size / len(w)) ** 0.5))


@pytest.mark.parametrize("seed", range(4))
def test_gradients_agree_with_finite_differences(seed):
    rng = np.random.default_rng(seed)
    x, w, bias, options = winograd_case(rng, np.float64)
    dy = rng.standard_normal(kernels.conv(x, w, **options).shape)
    dy /= (dy.size * w[0].size) ** 0.5  # a loss of about 1
    for array, gradient in zip((x, w, bias), kernels.conv_backward(dy, x, w, **options, **WINOGRAD), strict=True):
        assert_gradient(lambda: (kernels.conv(x, w, bias, **options, **WINOGRAD) * dy).sum(), array, gradient, rng, 2)


def passes(x, w, **options):
    y = kernels.conv(x, w, padding=1, **options)
    return y, *kernels.conv_backward(x[:, : len(w)], x, w, padding=1, **options)[:2]


def test_auto_takes_it_where_it_pays_unless_it_is_switched_off(dtype):
    rng = np.random.default_rng(0)
    x, w = normal(rng, dtype, 4, 64, 24, 24), normal(rng, dtype, 64, 64, 3, 3)
    direct, fast = passes(x, w, algorithm="direct"), passes(x, w, **WINOGRAD)
    assert not any(itertools.starmap(np.array_equal, zip(direct, fast, strict=True)))
    np.testing.assert_equal(passes(x, w), fast)
    np.testing.assert_equal(passes(x[:, :3], w[:3, :3]), passes(x[:, :3], w[:3, :3], algorithm="direct"))
    hotloop.set_conv_algorithm("direct")
    try:
        assert hotloop.get_conv_algorithm() == "direct"
        np.testing.assert_equal([passes(x, w), passes(x, w, **WINOGRAD)], [direct, fast])
    finally:
        hotloop.set_conv_algorithm("auto")


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
@pytest.mark.parametrize(("rank", "dilation"), [(2, 10**5), (2, 2**32), (3, 2**21)])
def test_a_dilation_far_beyond_the_image_leaves_the_middle_tap(rank, dilation, algorithm, dtype):
    x, w = np.ones((1, 32, *[4] * rank), dtype), np.ones((32, 32, *[3] * rank), dtype)
    options, dw = {"padding": "same", "dilation": dilation, "algorithm": algorithm}, np.zeros(w.shape)
    dw[:, :, *[1] * rank] = 4**rank
    results = kernels.conv(x, w, **options), *kernels.conv_backward(x, x, w, **options)[:2]
    for actual, expected in zip(results, (32 * x, 32 * x, dw), strict=True):
        assert_close(actual, expected, dtype, ulps(dtype))
