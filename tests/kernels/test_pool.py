import numpy as np
import pytest
import torch.nn.functional as F
from kernel_pairs import check_pair
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, place, with_gradients

from hotloop import kernels
from hotloop.kernels import reference


def random_case(rng, kind, dtype):
    rank = int(rng.integers(1, 4))
    taps = rng.integers(1, 6, rank)
    options = {"stride": rng.integers(1, 5, rank).tolist(), "padding": rng.integers(0, taps // 2 + 1).tolist()}
    options["ceil_mode"] = bool(rng.integers(2))
    if kind == "max":
        options["dilation"] = rng.integers(1, 3, rank).tolist()
    else:
        options["count_include_pad"] = bool(rng.integers(2))
    sizes = (taps - 1) * options.get("dilation", 1) + 1 + rng.integers(0, [3000, 70, 14][rank - 1], rank)
    return normal(rng, dtype, rng.integers(1, 3), rng.choice([1, 3, 8, 17, 64]), *sizes), taps.tolist(), options


def passes(module, kind):
    return getattr(module, f"{kind}_pool"), getattr(module, f"{kind}_pool_backward")


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("seed", range(40))
def test_random_geometries_agree_with_pytorch(seed, kind, dtype):
    rng = np.random.default_rng(seed)
    x, size, options = random_case(rng, kind, dtype)
    if seed % 2:
        x[...] = x.round()  # many ties
    (tx,) = leaves(x)
    ty = getattr(F, f"{kind}_pool{x.ndim - 2}d")(tx, size, **options)
    dy, (forward, backward) = normal(rng, dtype, *ty.shape), passes(kernels, kind)
    ours = on_any_threads(lambda: (forward(x, size, **options), backward(dy, x, size, **options).dx))
    for actual, expected in zip(ours, with_gradients(ty, [tx], dy), strict=True):
        assert_close(actual, expected, dtype, ulps=8)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("seed", range(10))
def test_uneven_padding_and_given_outputs_agree_with_the_reference(seed, kind, dtype):
    rng = np.random.default_rng(100 + seed)
    x, size, options = random_case(rng, kind, dtype)
    options["padding"] = "same" if seed % 2 else [rng.integers(0, taps, 2).tolist() for taps in size]
    (forward, backward), (defined, defined_backward) = passes(kernels, kind), passes(reference, kind)
    expected = defined(x, size, **options)
    y, dy, dx = (normal(rng, dtype, *shape) for shape in (expected.shape, expected.shape, x.shape))
    assert forward(x, size, **options, out=y) is y
    assert_close(y, expected, dtype, ulps=8)
    expected = defined_backward(dy, x, size, **options) + (dx if seed % 3 else 0)
    assert backward(dy, x, size, **options, out=(dx,), accumulate=bool(seed % 3)).dx is dx
    assert_close(dx, expected, dtype, ulps=8)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_gradients_agree_with_finite_differences(kind):
    rng, (forward, backward) = np.random.default_rng(0), passes(kernels, kind)
    x, dy = rng.standard_normal((2, 3, 7, 6)), rng.standard_normal((2, 3, 4, 3))
    gradient = backward(dy, x, 3, stride=2, padding=1).dx
    assert gradient.flags.c_contiguous
    assert_gradient(lambda: (forward(x, 3, stride=2, padding=1) * dy).sum(), x, gradient, rng)


def test_images_that_are_larger_than_the_cache(dtype):
    wide = np.zeros((2, 101, 99, 160), dtype)
    wide[..., :17] = np.random.default_rng(0).standard_normal((2, 101, 99, 17))
    x = np.moveaxis(wide, 3, 1)[:, :17]
    expected = F.max_pool2d(*leaves(x), 3, stride=2, padding=1).detach()
    np.testing.assert_array_equal(kernels.max_pool(x, 3, stride=2, padding=1), expected)


def test_nan_wins_and_negative_infinity_beats_the_padding(dtype):
    x = place(np.array([[[-np.inf, 1, np.nan, 5, 2, 2]]], dtype), np.random.default_rng(0))
    y = kernels.max_pool(x, 2, padding=1)
    np.testing.assert_array_equal(y.ravel(), [-np.inf, np.nan, 5, 2])
    assert kernels.max_pool_backward(np.ones_like(y), x, 2, padding=1).dx.ravel().tolist() == [1, 0, 1, 1, 0, 1]


def test_a_window_over_the_whole_image_stays_accurate():
    x = np.full((1, 2, 300, 300), 0.1, np.float32)
    assert_close(kernels.avg_pool(x, 300), x[..., :1, :1], np.float32, ulps=16)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_a_few_large_windows_are_split_by_channel(kind, dtype):
    rng = np.random.default_rng(0)
    (forward, backward), (defined, defined_backward) = passes(kernels, kind), passes(reference, kind)
    x, dy = normal(rng, dtype, 1, 203, 60, 70), normal(rng, dtype, 1, 203, 1, 2)
    y, dx = on_any_threads(lambda: (forward(x, 60, stride=10), backward(dy, x, 60, stride=10).dx))
    assert_close(y, defined(x, 60, stride=10), dtype, ulps=8)
    assert_close(dx, defined_backward(dy, x, 60, stride=10), dtype, ulps=8)


def test_a_divisor_beyond_64_bits():
    assert kernels.avg_pool(np.ones((1, 1, 2, 2)), 2**32, stride=2**33, padding=2**31).item() == 2.0**-62


def test_an_empty_batch(dtype):
    x = np.ones((0, 3, 4, 4), dtype)
    assert kernels.max_pool_backward(kernels.max_pool(x, 2), x, 2).dx.shape == x.shape


@pytest.mark.parametrize("p", [1, 2, 2.5])
@pytest.mark.parametrize(("channels", "stride", "padding", "dilation"), [(3, 2, 0, 1), (19, 1, 1, 2)])
def test_lp_pool(p, channels, stride, padding, dilation, dtype):
    def oracle(x):
        return F.conv2d(x.abs() ** p, x.new_ones(channels, 1, 3, 2), None, stride, padding, dilation, channels) ** (
            1 / p
        )

    x = normal(np.random.default_rng(1), dtype, 2, channels, 7, 6)
    check_pair("lp_pool", oracle, [x], dtype, p, (3, 2), stride=stride, padding=padding, dilation=dilation)
    assert not kernels.lp_pool(x * 0, p, 1).any()
    assert not kernels.lp_pool_backward(x, x * 0, p, 1).dx.any()


def test_dilated_average_pooling(dtype):
    x, options = normal(np.random.default_rng(2), dtype, 2, 5, 9, 8), {"stride": 1, "padding": 2, "dilation": 2}
    for include in True, False:
        y = kernels.avg_pool(x, 3, count_include_pad=include, **options)
        assert_close(y, reference.avg_pool(x, 3, count_include_pad=include, **options), dtype)
        dx = kernels.avg_pool_backward(y, x, 3, count_include_pad=include, **options).dx
        assert_close(dx, reference.avg_pool_backward(y, x, 3, count_include_pad=include, **options), dtype)


def test_a_p_below_one_is_refused():
    with pytest.raises(ValueError, match="p must be in"):
        kernels.lp_pool(np.ones((2, 3, 4)), 0.5, 2)
