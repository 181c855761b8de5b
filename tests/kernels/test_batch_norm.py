import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import LAYOUTS, assert_close, assert_gradient, leaves, normal, on_any_threads, place, with_gradients

from hotloop import kernels
from hotloop.kernels import reference

SHAPES = [
    (5, 1),
    (9, 3),
    (700, 130),
    (40, 5000),
    (3, 7, 11),
    (4, 1, 33, 33),
    (9, 48, 20, 21),
    (2, 67, 3, 4, 5),
    (1, 2, 90000),
    (1, 3, 97, 97),
    (100003, 3),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_agrees_with_pytorch(shape, layout, training, dtype):
    rng = np.random.default_rng(shape)
    x, dy = normal(rng, dtype, *shape, layout=layout), normal(rng, dtype, *shape)
    weight, bias, mean, var = (normal(rng, dtype, shape[1]) for _ in range(4))
    stored = {} if training else {"mean": mean, "var": var * var + 1}

    def both():
        y, mean, var = kernels.batch_norm(x, weight, bias, **stored)
        return y, *kernels.batch_norm_backward(dy, x, weight, mean=mean, var=var, training=training)

    inputs = leaves(x, weight, bias)
    running = [torch.tensor(np.array(v, np.float64)) for v in stored.values()] or [None, None]
    theirs = with_gradients(F.batch_norm(inputs[0], *running, *inputs[1:], training=training), inputs, dy)
    for actual, expected in zip(on_any_threads(both), theirs, strict=True):
        sums = (x.size / shape[1]) ** 0.5 if actual.ndim == 1 else 1
        assert_close(actual, expected, dtype, ulps=64, scale=max(expected.abs().max().item(), sums))


@pytest.mark.parametrize("seed", range(24))
def test_activations_and_outputs_agree_with_the_reference(seed, dtype):
    rng = np.random.default_rng(seed)
    shape, activation = SHAPES[seed % 8], [None, "tanh", "swish"][seed % 3]
    x, y, dy = (normal(rng, dtype, *shape) for _ in range(3))
    affine = [normal(rng, dtype, shape[1]) if rng.random() < 0.7 else None for _ in range(2)]
    result = kernels.batch_norm(x, *affine, eps=0.01, activation=activation, out=y)
    assert result.y is y
    for actual, expected in zip(result, reference.batch_norm(x, *affine, eps=0.01, activation=activation), strict=True):
        assert_close(actual, expected, dtype, ulps=64)

    options = {"mean": result.mean, "var": result.var, "eps": 0.01, "activation": activation, "training": seed % 5 > 0}
    gradients, needs = reference.batch_norm_backward(dy, x, *affine, **options), tuple(rng.random(3) < 0.6)
    out = [normal(rng, dtype, *g.shape) if need else None for g, need in zip(gradients, needs, strict=True)]
    expected = [None if o is None else g + o * (seed % 2) for g, o in zip(gradients, out, strict=True)]
    ours = kernels.batch_norm_backward(dy, x, *affine, **options, needs=needs, out=out, accumulate=seed % 2)
    for actual, given, value in zip(ours, out, expected, strict=True):
        assert actual is given
        if given is not None:
            assert_close(actual, value, dtype, ulps=64, scale=max(abs(value).max(), (x.size / shape[1]) ** 0.5))


def test_gradients_agree_with_finite_differences():
    rng = np.random.default_rng(0)
    x, dy, weight, bias = (rng.standard_normal(shape) for shape in ((4, 3, 5), (4, 3, 5), 3, 3))
    _, mean, var = kernels.batch_norm(x)
    gradients = kernels.batch_norm_backward(dy, x, weight, bias, mean=mean, var=var, activation="elu")
    for array, gradient in zip((x, weight, bias), gradients, strict=True):
        assert_gradient(
            lambda: (kernels.batch_norm(x, weight, bias, activation="elu").y * dy).sum(), array, gradient, rng
        )


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
def test_a_large_mean_does_not_drown_the_variance(layout):
    rng = np.random.default_rng(0)
    x = place((10_000 + rng.standard_normal((64, 3, 5000))).astype(np.float32), rng, layout)
    np.testing.assert_allclose(kernels.batch_norm(x).var, x.astype(np.float64).var(axis=(0, 2)), rtol=1e-5)


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize("channels", [1, 32])
@pytest.mark.parametrize("pixel", [0, 1])
def test_an_outlier_does_not_spoil_the_statistics(pixel, channels, layout):
    values = np.zeros((64, channels, 28, 28), np.float32)
    values[0, :, 0, pixel] = 7.7
    _, mean, var = kernels.batch_norm(place(values, np.random.default_rng(0), layout))
    # Up to 512 equal terms are added to the outlier's, and each addition can round the same way.
    np.testing.assert_allclose(var, values.astype(np.float64).var(axis=(0, 2, 3)), rtol=256 * np.finfo(np.float32).eps)
    np.testing.assert_allclose(mean, 7.7 / (64 * 28 * 28), rtol=0, atol=1e-6 * var[0] ** 0.5)


def test_constant_channels_and_nan_stay_in_their_channel(dtype):
    x = np.full((6, 3, 4), 0.1, dtype)
    x[2, 1, 3] = np.nan
    y, _, var = kernels.batch_norm(x, activation="relu")
    np.testing.assert_array_equal(var, [0, np.nan, 0])
    assert np.isnan(y[:, 1]).all()
    assert not y[:, ::2].any()
