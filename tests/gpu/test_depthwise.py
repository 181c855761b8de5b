"""Both sets of depthwise kernels, at the edges of their tiles. The data are small integers, so each sum is exact."""

import cupy
import numpy as np
import pytest
from narrow import BFLOAT16, FLOAT16

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda.depthwise import planes, strips

ORDERS = "channels-first", "channels-last"


def integers(rng, *shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


def uploaded(array, order, offset=0):
    """A copy on the GPU, which starts `offset` elements into its memory."""
    axes = [0, *range(2, array.ndim), 1] if order == "channels-last" else [*range(array.ndim)]
    stored = array.transpose(axes)
    memory = cupy.asarray(np.concatenate([np.zeros(offset, array.dtype), stored.ravel()]))
    return memory[offset:].reshape(stored.shape).transpose(np.argsort(axes).tolist())


def problem(shape, taps, **options):
    """x, w, the bias, dy, and the options with the groups."""
    rng, options = np.random.default_rng(sum(shape)), {**options, "groups": shape[1]}
    x, w = integers(rng, *shape), integers(rng, shape[1], 1, *taps)
    return x, w, integers(rng, len(w)), integers(rng, *reference.conv(x, w, **options).shape), options


def passes(x, w, bias, dy, options, order, offset=0):
    """y, dx and dw."""
    x, dy, w = uploaded(x, order, offset), uploaded(dy, order, offset), cupy.asarray(w)
    gradients = kernels.conv_backward(dy, x, w, needs=(True, True, False), **options)[:2]
    return [array.get() for array in (kernels.conv(x, w, cupy.asarray(bias), **options), *gradients)]


def check(x, w, bias, dy, options, order, offset=0):
    expected = reference.conv(x, w, bias, **options), *reference.conv_backward(dy, x, w, **options)[:2]
    for pair in zip(passes(x, w, bias, dy, options, order, offset), expected, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("taps", "stride", "before"),
    [((3, 3), 1, 1), ((3, 3), 2, 1), ((4,), 1, 3), ((5, 5), 2, 1), ((7, 7), 1, 3), ((31,), 1, 15), ((9,), 2, 6)],
)
def test_whole_and_ragged_tiles(taps, stride, before, order):
    options = {"stride": stride, "padding": [(before, side - 1 - before) for side in taps]}
    for batch, channels, *size in (5, 8, 9, 16), (1, 72, 2, 8), (3, 7, 14, 14), (2, 4, 7, 5), (3, 2, 20, 72):
        check(*problem((batch, channels, *size[-len(taps) :]), taps, **options), order)
    check(*problem((2, 8, *[8] * len(taps)), taps, **options), order, offset=1)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("size", [(5, 8), (6, 5)])
def test_an_infinity_reaches_only_the_taps_that_meet_it(size, order):
    x, w, bias, dy, options = problem((2, 4, *size), (3, 3), padding=1)
    x[1, 2, -1, -1], dy = np.inf, np.ones_like(dy)
    expected = np.zeros(w.shape)
    expected[2, 0, 1:, 1:] = np.inf
    dw = passes(x, w, bias, dy, options, order)[2]
    np.testing.assert_array_equal(np.where(np.isfinite(dw), 0, dw), expected)


@pytest.mark.parametrize("order", ORDERS)
def test_an_epilogue_with_operands_and_gradients_that_accumulate(order):
    for width in 12, 7:
        x, w, bias, dy, options = problem((3, 8, 6, width), (3, 3), padding=1)
        image, scale, weights = uploaded(x, order), bias[:, None, None], cupy.asarray(w)
        operands = uploaded(dy, order), cupy.asarray(scale)
        y = kernels.conv(image, weights, **options, activation=lambda z, a, b: z * b + a, operands=operands)
        np.testing.assert_array_equal(y.get(), reference.conv(x, w, **options) * scale + dy)
        out = uploaded(x, order), cupy.asarray(w), cupy.asarray(bias)
        kernels.conv_backward(operands[0], image, weights, **options, out=out, accumulate=True)
        for actual, old, new in zip(out, (x, w, bias), reference.conv_backward(dy, x, w, **options), strict=True):
            np.testing.assert_array_equal(actual.get(), old + new)


@pytest.mark.parametrize(("order", "half"), [("channels-first", BFLOAT16), ("channels-last", FLOAT16)])
def test_16_bits_are_summed_in_float32_and_rounded_once(order, half):
    for shape in (9, 8, 12, 16), (3, 7, 9, 6):
        x, w, bias, dy, options = problem(shape, (3, 3), padding=1)
        x, w, dy = 25 * x + 1, 13 * w + 1, 2 * dy + 1  # they have 8 bits, and their sums more than either dtype
        expected = reference.conv(x, w, bias, **options), *reference.conv_backward(dy, x, w, **options)[:2]
        narrow = [array.astype(half) for array in (x, w, bias, dy)]
        with np.errstate(over="ignore"):
            for actual, exact in zip(passes(*narrow, options, order), expected, strict=True):
                assert actual.dtype == half
                np.testing.assert_array_equal(actual.astype(float), exact.astype(half).astype(float))


def test_images_that_need_64_bit_indices(monkeypatch):
    for module in planes, strips:
        monkeypatch.setattr(module, "NARROW", 1)
    plans.clear()
    check(*problem((2, 8, 6, 11), (3, 3), padding=1, stride=2), "channels-first")
    plans.clear()


@pytest.mark.parametrize("order", ORDERS)
def test_sizes_share_their_kernels_and_no_image_is_copied(order, emulated):
    launched = []
    for shape in (2, 8, 8, 8), (5, 19, 13, 30):
        emulated.events = []
        passes(*problem(shape, (3, 3), padding=1), order)
        launched.append([event[0] for event in emulated.events if event != "download"])
    first, second = ([kernel for kernel in found if kernel.name.startswith("depthwise")] for found in launched)
    assert first == second
    assert len(first) == 3
    assert len(launched[1]) <= 6  # the others rearrange the weights twice, and add the parts of their gradient
