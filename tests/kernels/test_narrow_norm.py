"""Sums, the norms and softmax on 16-bit arrays, against PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import assert_close, channel_slice, leaves, normal, on_any_threads, peak_bytes, with_gradients

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core.layout import zeros
from hotloop.kernels.ops import sums

pytestmark = pytest.mark.cpu

# Round the edges of a vector, of a tile and of a box; rows that are cut into parts; and no rows.
MATRICES = [(5,), (3, 1), (4, 15), (70, 16), (2, 67, 17), (40, 1100), (3, 70_001), (0, 4)]
# Channels-last: several pixels in a line, with some left over; a box with only some groups; one with only some pixels.
IMAGES = [(2, 4, 4, 4), (3, 6, 37, 37), (2, 34, 33), (2, 1100, 3), (1, 20, 91, 90)]
LAYOUTS = ["row-major", "channels-last"]


def check_norm(name, oracle, x, vectors, *args, **options):
    """Both passes, at any number of threads. Each result has the dtype of the array that it belongs to."""
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_backward")
    dy, given = normal(np.random.default_rng(0), x.dtype, *x.shape), (x, *args, *vectors)
    ours = on_any_threads(lambda: (forward(*given, **options), *backward(dy, *given, **options)))
    inputs = leaves(*exact(x, *vectors))
    expected = with_gradients(oracle(*inputs), inputs, dy)
    for actual, wanted, like in zip(ours, expected, (x, x, *vectors), strict=True):
        assert_rounded(actual, wanted, like.dtype, ulps=64)


def gain_and_shift(rng, length):
    """Half of the cases have float32 vectors."""
    dtype = np.float32 if rng.random() < 0.5 else BFLOAT16
    return [normal(rng, dtype, length) for _ in range(2)]


@pytest.mark.parametrize("channels", [1, 3, 8, 45, 1100])
@pytest.mark.parametrize("pixels", [(1, 1), (1, 3), (64, 33)])
def test_sums_are_float32(pixels, channels):
    for layout, batch in zip(LAYOUTS, (1, 2), strict=True):
        x = normal(np.random.default_rng(channels), BFLOAT16, batch, channels, *pixels, layout=layout)
        scale = (x.size / channels) ** 0.5
        assert_close(sums.per_channel(x), exact(x)[0].sum((0, 2, 3)), np.float32, scale=scale)
    assert_close(sums.reduce_to(x, x.shape[1:]), exact(x)[0].sum(0), np.float32)


@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_layer_norm(shape):
    rng = np.random.default_rng(shape)
    x, vectors = normal(rng, BFLOAT16, *shape), gain_and_shift(rng, shape[-1])
    check_norm("layer_norm", lambda x, *rest: F.layer_norm(x, shape[-1:], *rest, eps=0.01), x, vectors, eps=0.01)


@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_rms_norm_whose_default_eps_is_that_of_float32(shape):
    rng, eps = np.random.default_rng(shape), float(np.finfo(np.float32).eps)
    x, weight = normal(rng, FLOAT16, *shape, scale=2 * eps**0.5), normal(rng, FLOAT16, shape[-1])
    check_norm("rms_norm", lambda x, weight: F.rms_norm(x, shape[-1:], weight, eps=eps), x, [weight])
    assert_rounded(kernels.rms_norm(x), reference.rms_norm(x), FLOAT16)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", IMAGES, ids=str)
def test_group_norm_does_not_round_the_gradient_that_it_keeps(shape, layout):
    rng, groups = np.random.default_rng(shape), 10 if shape[1] > 1000 else 2
    x, vectors = normal(rng, BFLOAT16, *shape, layout=layout), gain_and_shift(rng, shape[1])
    check_norm(
        "group_norm", lambda x, *rest: F.silu(F.group_norm(x, groups, *rest)), x, vectors, groups, activation="swish"
    )
    _, *all_sums = kernels.group_norm_backward(x, x, groups, *vectors, activation="swish")
    dx, *only_sums = kernels.group_norm_backward(x, x, groups, *vectors, activation="swish", needs=(False, True, True))
    assert dx is None
    assert all(map(np.array_equal, only_sums, all_sums))


def test_group_norm_of_a_slice_of_channels():
    rng = np.random.default_rng(0)
    (x, _), (out, is_intact) = (channel_slice(rng, BFLOAT16, 2, 160, 5, 3) for _ in range(2))
    assert_rounded(kernels.group_norm(x, 4, out=out), reference.group_norm(*exact(x), 4), BFLOAT16)
    assert is_intact()


@pytest.mark.parametrize("shape", [*IMAGES, (40, 19)], ids=str)
def test_batch_norm_in_training_has_float32_statistics(shape):
    rng = np.random.default_rng(shape)
    x, dy = (normal(rng, BFLOAT16, *shape, layout="channels-last") for _ in range(2))
    vectors = gain_and_shift(rng, shape[1])
    y, mean, var = on_any_threads(lambda: kernels.batch_norm(x, *vectors))
    expected = reference.batch_norm(*exact(x, *vectors))
    for actual, wanted, like in zip((y, mean, var), expected, (BFLOAT16, np.float32, np.float32), strict=True):
        assert_rounded(actual, wanted, like)
    gradients = kernels.batch_norm_backward(dy, x, *vectors, mean=mean, var=var)
    expected = reference.batch_norm_backward(*exact(dy, x, *vectors), mean=expected[1], var=expected[2])
    for actual, wanted, like in zip(gradients, expected, (x, *vectors), strict=True):
        assert_rounded(actual, wanted, like.dtype, ulps=64)


@pytest.mark.parametrize("parameters", [BFLOAT16, np.float32], ids=str)
def test_batch_norm_by_running_statistics(parameters):
    rng = np.random.default_rng(0)
    x, dy = (normal(rng, BFLOAT16, 3, 5, 37, layout="row-major") for _ in range(2))
    weight, bias, mean, var = rng.uniform(0.5, 2, (4, 5)).astype(parameters)
    given, wide = {"mean": mean, "var": var}, dict(zip(("mean", "var"), exact(mean, var), strict=True))
    result = kernels.batch_norm(x, weight, bias, **given)
    assert_rounded(result.y, reference.batch_norm(*exact(x, weight, bias), **wide)[0], BFLOAT16)
    assert result.var.dtype == np.float32
    assert np.array_equal(result.var, wide["var"])
    outs = [np.empty_like(array) for array in (x, weight, bias)]
    kernels.batch_norm_backward(dy, x, weight, bias, **given, training=False, out=outs)
    expected = reference.batch_norm_backward(*exact(dy, x, weight, bias), **wide, training=False)
    for actual, wanted in zip(outs, expected, strict=True):
        assert_rounded(actual, wanted, actual.dtype)


def test_accumulated_gradients_are_rounded_once():
    rng = np.random.default_rng(0)
    x, dy, dx = (normal(rng, BFLOAT16, 30, 100) for _ in range(3))
    weight, dweight, dbias = (normal(rng, BFLOAT16, 100) for _ in range(3))
    inputs, old = leaves(*exact(x, weight, weight)), exact(dx, dweight, dbias)
    _, *gradients = with_gradients(F.layer_norm(inputs[0], (100,), *inputs[1:]), inputs, dy)
    ours = kernels.layer_norm_backward(dy, x, weight, out=(dx, dweight, dbias), accumulate=True)
    for actual, before, gradient in zip(ours, old, gradients, strict=True):
        assert_rounded(actual, before + gradient.numpy(), BFLOAT16)


@pytest.mark.parametrize("shape", [(3, 1, 2), (2, 7, 3, 3), (2, 35, 90)], ids=str)
def test_local_response_norm(shape):
    x, options = normal(np.random.default_rng(shape), BFLOAT16, *shape), {"alpha": 0.7, "k": 2.0}
    check_norm("local_response_norm", lambda x: F.local_response_norm(x, 5, **options), x, [], 5, **options)


@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_softmax_does_not_round_the_exponentials_that_it_keeps(shape, half):
    x = normal(np.random.default_rng(shape), half, *shape, scale=2)
    (y,), expected = on_any_threads(lambda: (kernels.softmax(x),)), reference.softmax(*exact(x))
    assert_rounded(y, expected, half, scale=expected.max(initial=0))
    if half == BFLOAT16:
        wanted = reference.softmax_backward(*exact(x, y))
        assert_rounded(kernels.softmax_backward(x, y).dx, wanted, half, scale=8 * expected.max(initial=0))


def test_results_that_bypass_the_cache(monkeypatch):
    monkeypatch.setattr("hotloop.kernels.cpu.rows.UNCACHED_BYTES", 0)
    x = normal(np.random.default_rng(0), BFLOAT16, 7, 96, layout="row-major")
    for start in 0, 1:
        out = zeros((x.size + start,), BFLOAT16)[start:].reshape(x.shape)
        assert_rounded(kernels.softmax(x, out=out), reference.softmax(*exact(x)), BFLOAT16)


def test_softmax_makes_no_widened_copy():
    x = np.zeros((2048, 512), BFLOAT16)
    out = np.empty_like(x)
    assert peak_bytes(lambda: kernels.softmax(x, out=out)) < x.nbytes // 8


def test_float16_overflows_only_in_the_result_and_a_nan_stays_in_its_row():
    x = np.array([[6e4, 6e4, 0, 0], [1, np.nan, 2, 3]], FLOAT16)
    y = kernels.rms_norm(x, np.array([1, -6e4, 1, 1], FLOAT16))
    np.testing.assert_array_equal(y, np.array([[2**0.5, -np.inf, 0, 0], [np.nan] * 4], FLOAT16))


def test_tensors_need_no_conversion():
    x = torch.randn(3, 20, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert_rounded(kernels.layer_norm(x, torch.ones(20)), F.layer_norm(x.double(), (20,)), BFLOAT16)


def test_other_mixes_are_refused_by_name():
    x, narrow, wide = np.ones((2, 4), BFLOAT16), np.ones(4, BFLOAT16), np.ones(4, np.float32)
    for message, call in {
        "bias must be float32 .* got bfloat16": lambda: kernels.layer_norm(x, wide, narrow),
        "bias must be bfloat16 .* got float32": lambda: kernels.group_norm(x, 2, narrow, wide),
        "weight must be bfloat16 .* got float16": lambda: kernels.layer_norm(x, wide.astype(FLOAT16)),
        "weight must be bfloat16 .* got float32": lambda: kernels.rms_norm(x, wide),
        "weight must be float32 .* got bfloat16": lambda: kernels.layer_norm(x.astype(np.float32), narrow),
        "mean must be bfloat16 .* got float32": lambda: kernels.batch_norm(x, narrow, mean=wide, var=wide),
        "dy must be bfloat16 .* got float32": lambda: kernels.softmax_backward(x.astype(np.float32), x),
        r"\(dweight\) must be float32": lambda: kernels.layer_norm_backward(x, x, wide, out=(None, narrow, None)),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
