import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels
from hotloop.kernels import reference


def random_case(rng, dtype):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 9]))
    channels, filters = rng.choice([1, 3, 16, 33] if groups < 9 else [1, 1, 2], 2)
    taps, stride, dilation = (rng.choice(values, rank) for values in ([1, 2, 3, 4], [1, 2, 2, 3], [1, 1, 2, 3]))
    sizes = rng.integers(1, [200, 14, 5][rank - 1], rank)
    padding = rng.integers(0, np.minimum(((sizes - 1) * stride + (taps - 1) * dilation) // 2, 4) + 1)
    options = {
        "stride": stride,
        "padding": padding,
        "output_padding": rng.integers(0, np.maximum(stride, dilation)),
        "dilation": dilation,
    }
    x, w = normal(rng, dtype, 2, channels * groups, *sizes), normal(rng, dtype, channels * groups, filters, *taps)
    return x, w, normal(rng, dtype, filters * groups), {k: v.tolist() for k, v in options.items()} | {"groups": groups}


def check(rng, x, w, bias, options, ulps=32, **extra_options):
    inputs = leaves(x, w, bias)
    expected = getattr(F, f"conv_transpose{x.ndim - 2}d")(*inputs, **options)
    dy, options = normal(rng, x.dtype, *expected.shape), options | extra_options
    ours = on_any_threads(
        lambda: (kernels.conv_transpose(x, w, bias, **options), *kernels.conv_transpose_backward(dy, x, w, **options))
    )
    for actual, value in zip(ours, with_gradients(expected, inputs, dy), strict=True):
        assert_close(actual, value, x.dtype, ulps, max(value.abs().max().item(), (dy.size / len(bias)) ** 0.5))


@pytest.mark.parametrize("seed", range(80))
def test_random_geometries_agree_with_pytorch(seed, dtype):
    rng = np.random.default_rng(seed)
    check(rng, *random_case(rng, dtype))


@pytest.mark.parametrize(
    ("taps", "options"),
    [
        (4, {"stride": 2, "padding": 1}),
        (3, {"stride": 2, "padding": 1, "output_padding": 1}),
        (3, {"dilation": 3, "output_padding": 2}),
    ],
)
def test_with_winograd(taps, options, dtype):
    rng = np.random.default_rng(0)
    x, w, bias = normal(rng, dtype, 2, 24, 9, 14), normal(rng, dtype, 24, 20, taps, taps), normal(rng, dtype, 20)
    check(rng, x, w, bias, options, 256, algorithm="winograd")
    assert_close(
        kernels.conv_transpose(x, w, bias, **options), reference.conv_transpose(x, w, bias, **options), dtype, 256
    )


@pytest.mark.parametrize("seed", range(6))
def test_gradients_through_an_activation_agree_with_finite_differences(seed):
    rng = np.random.default_rng(seed)
    x, w, bias, options = random_case(rng, np.float64)
    w /= 8
    options["activation"] = ["tanh", "swish"][seed % 2]
    y = kernels.conv_transpose(x, w, bias, **options)
    dy, out = rng.standard_normal(y.shape), [np.ones(array.shape) for array in (x, w, bias)]
    kernels.conv_transpose_backward(dy, x, w, bias=bias, y=y, out=out, accumulate=True, **options)
    for array, gradient in zip((x, w, bias), out, strict=True):
        assert_gradient(lambda: (kernels.conv_transpose(x, w, bias, **options) * dy).sum(), array, gradient - 1, rng)


@pytest.mark.parametrize(
    ("padding", "stride", "expected"),
    [
        ("valid", 2, [1, 10, 102, 20, 200]),
        ("same", 2, [1, 10, 102, 20]),
        ("same", 1, [12, 120]),
        ("same", 4, [1, 10, 100, 0, 2, 20, 200, 0]),
        ("causal", 1, [1, 12]),
        ([(2, 0)], 2, [102, 20, 200]),
    ],
)
def test_padding_forms(padding, stride, expected, dtype):
    x, w = np.array([[[1, 2]]], dtype), np.array([[[1, 10, 100]]], dtype)
    assert kernels.conv_transpose(x, w, stride=stride, padding=padding).ravel().tolist() == expected


def test_an_empty_batch(dtype):
    x, w = np.ones((0, 2, 5), dtype), np.ones((2, 3, 2), dtype)
    dx, dw, dbias = kernels.conv_transpose_backward(kernels.conv_transpose(x, w), x, w)
    assert (dx.shape, dw.any(), dbias.tolist()) == (x.shape, False, [0, 0, 0])


def test_one_tap_whose_output_padding_makes_up_for_its_padding(dtype):
    x, w = (normal(np.random.default_rng(0), dtype, *shape, layout="row-major") for shape in [(1, 2, 200), (2, 3, 1)])
    options = {"padding": 1, "output_padding": 2, "dilation": 3}
    assert_close(kernels.conv_transpose(x, w, **options), reference.conv_transpose(x, w, **options), dtype)
