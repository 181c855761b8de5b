"""Convolutions of 16-bit arrays. Each mix of dtypes compiles its kernel again, so float16 takes only the direct one."""

import numpy as np
import pytest
import torch.nn.functional as F
from convolutions import winograd_case
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import LAYOUTS, leaves, normal, on_any_threads, planned_steps, with_gradients

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.cpu.conv import passes
from hotloop.kernels.math import sigmoid
from hotloop.kernels.ops.conv_chain import Stage, conv_chain

DIRECT, WINOGRAD = {"algorithm": "direct", "padding": 1}, {"algorithm": "winograd", "padding": 1}
CASES = {  # the shapes of x and w, and the options
    "direct": ((2, 20, 23, 30), (70, 20, 3, 3), DIRECT),
    "direct in several k-tiles": ((2, 300, 5, 5), (100, 300, 3, 3), DIRECT),
    "direct with a stride": ((2, 24, 21, 30), (24, 24, 4, 4), DIRECT | {"stride": 2}),
    "first layer": ((2, 3, 35, 37), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
    "thin": ((2, 48, 9, 11), (3, 48, 3, 3), DIRECT),
    "one filter": ((2, 5, 300), (1, 5, 4), {"stride": 2}),
    "no images": ((0, 5, 30), (4, 5, 3), {}),
    "1 x 1": ((3, 70, 13, 15), (37, 70, 1, 1), {}),
    "1 x 1 with a GEMM for each image's dw": ((3, 128, 24, 24), (130, 128, 1, 1), {}),
    "depthwise": ((2, 64, 13, 21), (64, 1, 3, 3), {"groups": 64, "padding": 1}),
    "depthwise with a multiplier": ((1, 75, 9, 21), (150, 1, 3, 3), {"groups": 75, "stride": 2}),
    "winograd": ((2, 16, 18, 22), (80, 16, 3, 3), WINOGRAD),
    "winograd in many boxes": ((1, 24, 70, 130), (40, 24, 3, 3), WINOGRAD),
    "winograd with large weights": ((2, 300, 7, 7), (200, 300, 3, 3), WINOGRAD),
    "winograd in 1-D": ((2, 32, 700), (48, 32, 11), WINOGRAD | {"padding": 10, "dilation": 2}),
}


def ulps(options):
    """float32's own error, which Winograd's transforms amplify."""
    return 128 if options.get("algorithm") == "winograd" else 32


def make_case(name, rng, layout):
    x_shape, w_shape, options = CASES[name]
    x = normal(rng, BFLOAT16, *x_shape, layout=layout)
    w = normal(rng, BFLOAT16, *w_shape, layout=layout, scale=np.prod(w_shape[1:]) ** -0.5)
    return x, w, normal(rng, BFLOAT16, len(w)), options


def defined(options):
    return {name: value for name, value in options.items() if name != "algorithm"}


def check(rng, x, w, bias, options, layout=None):
    """All passes, with a snapshot too, and then with the gradients added to earlier ones."""
    y = reference.conv(*exact(x, w, bias), **defined(options))
    dy, snapshot = normal(rng, x.dtype, *y.shape, layout=layout), kernels.pack(w)
    gradients = reference.conv_backward(*exact(dy, x, w), **defined(options))
    ours = on_any_threads(lambda: (kernels.conv(x, w, bias, **options), *kernels.conv_backward(dy, x, w, **options)))
    assert kernels.conv(x, snapshot, bias, **options).tobytes() == ours[0].tobytes()
    out = [normal(rng, x.dtype, *v.shape, layout=layout) for v in (x, w, bias)]
    totals = [start + gradient for start, gradient in zip(exact(*out), gradients, strict=True)]
    kernels.conv_backward(dy, x, snapshot, **options, out=out, accumulate=True)
    for actual, expected in zip((*ours, *out), (y, *gradients, *totals), strict=True):
        scale = max(np.abs(expected).max(initial=1), (dy.size / len(w)) ** 0.5)
        assert_rounded(actual, expected, x.dtype, ulps(options), scale)


def random_window(rng, dtype, groups, channels, filters):
    rank = int(rng.integers(1, 4))
    taps, stride, dilation = (rng.choice(values, rank) for values in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
    pads = rng.integers(0, 5, (rank, 2)) * rng.integers(2)
    sizes = np.maximum((taps - 1) * dilation + 1 - pads.sum(1), 1) + rng.integers(0, [200, 20, 5][rank - 1], rank)
    x = normal(rng, dtype, rng.integers(1, 4), channels * groups, *sizes)
    w = normal(rng, dtype, filters * groups, channels, *taps)
    options = {"stride": stride.tolist(), "padding": pads.tolist(), "dilation": dilation.tolist(), "groups": groups}
    return x, w, normal(rng, dtype, len(w)), options | {"algorithm": "direct"}


@pytest.mark.parametrize("seed", range(20))
def test_random_direct_convolutions(seed, half):
    rng = np.random.default_rng([seed, half.num])
    groups = int(rng.choice([1, 1, 1, 2]))
    check(rng, *random_window(rng, half, groups, *rng.choice([1, 3, 8, 17, 48] if groups == 1 else [16, 21], 2)))


@pytest.mark.parametrize("seed", range(25))
def test_random_depthwise_convolutions_and_small_groups(seed):
    rng = np.random.default_rng(seed)
    channels, filters = [(1, 1), (1, 1), (1, 3), (4, 4), (3, 5)][seed % 5]
    check(rng, *random_window(rng, BFLOAT16, int(rng.choice([2, 7, 16, 33])), channels, filters))


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(15))
def test_random_winograd_convolutions(seed):
    rng = np.random.default_rng(seed)
    x, w, bias, options = winograd_case(rng, BFLOAT16)
    check(rng, x, w, bias, options | {"algorithm": "winograd"})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_each_algorithm_in_each_layout(name, layout):
    rng = np.random.default_rng(0)
    check(rng, *make_case(name, rng, layout), layout)


@pytest.mark.cpu
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_those_that_float32_takes(name, layout):
    x, w, _, options = make_case(name, np.random.default_rng(0), layout)

    def launched(x, w):
        return [step[0].name for step in planned_steps(lambda: kernels.conv(x, w, **options))]

    assert launched(x, w) == launched(x.astype(np.float32), w.astype(np.float32))


def gated(z, gate, skip, factor):
    return z * sigmoid(gate) * factor + skip


def epilogue(activation, rng, shape):
    """The options of an activation, for the kernels and for the reference."""
    if not callable(activation):
        return [{"activation": activation, "operands": ()}] * 2
    arrays = normal(rng, BFLOAT16, shape[1], *[1] * (len(shape) - 2)), normal(rng, BFLOAT16, *shape)
    factor = 1.001  # which bfloat16 would take for 1
    return [{"activation": activation, "operands": (*given, factor)} for given in (arrays, exact(*arrays))]


@pytest.mark.parametrize("activation", ["relu", gated])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_an_epilogue_is_applied_before_the_rounding(name, layout, activation):
    rng = np.random.default_rng(0)
    x, w, bias, options = make_case(name, rng, layout)
    y = normal(rng, BFLOAT16, *kernels.conv(x, w, **options).shape, layout=layout)
    ours, theirs = epilogue(activation, rng, y.shape)
    kernels.conv(x, w, bias, **options, **ours, out=y)
    assert_rounded(y, reference.conv(*exact(x, w, bias), **defined(options), **theirs), BFLOAT16, ulps(options))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("activation", ["relu", "tanh", gated])
def test_gradients_through_an_epilogue_are_rounded_once_over_all_parts_of_a_batch(activation, accumulate, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(passes, "CONV_TEMPORARY_BYTES", 20_000)
    x, w = normal(rng, BFLOAT16, 5, 6, 9, 11), normal(rng, BFLOAT16, 20, 6, 3, 3, scale=0.15)
    bias, dy = normal(rng, BFLOAT16, 20), normal(rng, BFLOAT16, 5, 20, 9, 11)
    assert passes.images_at_a_time(dy) == 2
    ours, theirs = epilogue(activation, rng, dy.shape)
    y = kernels.conv(x, w, bias, **DIRECT, **ours)
    expected = reference.conv_backward(*exact(dy, x, w), bias=exact(bias)[0], padding=1, **theirs)
    out = [normal(rng, BFLOAT16, *v.shape) for v in (x, w, bias, *ours["operands"][:2])]
    before, number = exact(*out), [None] * len(ours["operands"][2:])
    given = {"needs": [v is not None for v in out + number], "out": out + number, "accumulate": accumulate}
    kernels.conv_backward(dy, x, w, bias=bias, y=y, **DIRECT, **ours, **given)
    for actual, gradient, start in zip(out, expected, before, strict=False):
        assert_rounded(actual, gradient + start * accumulate, BFLOAT16)


@pytest.mark.parametrize("needs", [(False, True, False), (False, False, True)])
def test_one_gradient_alone(needs):
    x, w, _, options = make_case("direct", rng := np.random.default_rng(0), None)
    dy, number = normal(rng, BFLOAT16, *kernels.conv(x, w, **options).shape), needs.index(True)
    expected = reference.conv_backward(*exact(dy, x, w), **defined(options))[number]
    assert_rounded(kernels.conv_backward(dy, x, w, **options, needs=needs)[number], expected, BFLOAT16)


@pytest.mark.parametrize(
    ("filters", "options"), [(20, DIRECT), (20, WINOGRAD), (1, {"groups": 24, "output_padding": 1})]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_transposed_convolutions(filters, options, layout):
    rng, options = np.random.default_rng(0), options | {"stride": 2}
    x, w = normal(rng, BFLOAT16, 2, 24, 9, 11, layout=layout), normal(rng, BFLOAT16, 24, filters, 3, 3)
    bias = normal(rng, BFLOAT16, filters * options.get("groups", 1))
    y = F.conv_transpose2d(*(inputs := leaves(*exact(x, w, bias))), **defined(options))
    dy = normal(rng, BFLOAT16, *y.shape, layout=layout)
    ours = kernels.conv_transpose(x, w, bias, **options), *kernels.conv_transpose_backward(dy, x, w, **options)
    for actual, expected in zip(ours, with_gradients(y, inputs, *exact(dy)), strict=True):
        assert_rounded(actual, expected, BFLOAT16, ulps(options))


@pytest.mark.cpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(24, 24), (500,)])
def test_the_guard_keeps_an_outlier_and_a_nan_in_their_windows(size, layout):
    rng, rank = np.random.default_rng(0), len(size)
    x, w = normal(rng, BFLOAT16, 3, 16, *size, layout=layout), normal(rng, BFLOAT16, 16, 16, *[3] * rank)
    x[0, :, *[slice(5, 14)] * rank], x[1, :, *[10] * rank], x[2, 3, *[20] * rank] = 0, 1e18, np.nan
    dx = normal(rng, BFLOAT16, *x.shape, layout=layout)
    y, (start,) = kernels.conv(x, w, **WINOGRAD), exact(dx)
    kernels.conv_backward(
        x, dx.copy(), w, **WINOGRAD, needs=(True, False, False), out=(dx, None, None), accumulate=True
    )
    sums = reference.conv(*exact(x, w), padding=1), start + reference.conv_backward(*exact(x, x, w), padding=1)[0]
    for actual, expected in zip((y, dx), sums, strict=True):
        is_large = abs(expected) > 1e6
        for part in is_large, ~is_large:
            assert_rounded(actual[part], expected[part], BFLOAT16, 128)
    assert not y[0, :, *[slice(6, 13)] * rank].any()

    dy = normal(rng, BFLOAT16, 2, *x.shape[1:], layout=layout)
    dy[1, :, *[slice(9, 12)] * rank] = 0  # a loss that masks the outlier
    dw = kernels.conv_backward(dy, x[:2], w, **WINOGRAD).dw
    assert_rounded(dw, reference.conv_backward(*exact(dy, x[:2], w), padding=1)[1], BFLOAT16, 128)


def test_float16_overflows_only_in_the_result():
    x, w = np.float16([[[60000, 60000, -60000, 0, 60000, 60000, np.nan]]]), np.ones((20, 1, 3), np.float16)
    np.testing.assert_array_equal(kernels.conv(x, w)[0, -1], [60000, 0, 0, np.inf, np.nan])


def test_a_chain_is_its_convolutions_one_by_one():
    rng = np.random.default_rng(0)
    x = normal(rng, BFLOAT16, 2, 16, 9, 11, layout="channels-last")
    expand, depthwise = normal(rng, BFLOAT16, 32, 16, 1, 1), normal(rng, BFLOAT16, 32, 1, 3, 3)
    y = conv_chain(x, [Stage(expand, activation="relu"), Stage(depthwise, padding=1, groups=32)])
    expected = kernels.conv(kernels.conv(x, expand, activation="relu"), depthwise, padding=1, groups=32)
    assert y.tobytes() == expected.tobytes()


def test_mixed_dtypes_are_refused_by_name():
    x, w = np.ones((1, 2, 5), BFLOAT16), np.ones((2, 2, 1), BFLOAT16)
    for call, message in [
        (lambda: kernels.conv(x, w.astype(FLOAT16)), "w must be bfloat16 like the other arrays, got float16"),
        (lambda: kernels.conv(x.astype(np.float32), kernels.pack(w)), "w must be float32 .* got bfloat16"),
        (lambda: kernels.conv_transpose(x, w, np.ones(2, np.float32)), "bias must be bfloat16 .* got float32"),
        (lambda: kernels.conv_backward(x.astype(np.float32), x, w), "dy must be bfloat16 .* got float32"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
