import numpy as np
import pytest
from convolutions import check_against_torch
from support import assert_close, assert_gradient, normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference


def random_case(rng, dtype):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, 5]))
    channels, filters = rng.choice([1, 2, 3, 7, 8, 16, 17, 33, 48, 70] if groups == 1 else [1, 1, 3, 16, 20], 2)
    if rng.random() < 0.2:  # depthwise
        channels, filters, groups = 1, 1, int(rng.choice([2, 7, 16, 33, 70, 150]))
    taps, stride, dilation = (
        rng.choice(values, rank) for values in ([1, 1, 2, 3, 3, 5], [1, 1, 2, 3, 7], [1, 1, 2, 3])
    )
    pads = rng.integers(0, 5, (rank, 2)) * rng.integers(2)
    sizes = np.maximum((taps - 1) * dilation + 1 - pads.sum(1), 1) + rng.integers(0, [500, 30, 7][rank - 1], rank)
    x = normal(rng, dtype, rng.integers(1, 4), channels * groups, *sizes)
    w = normal(rng, dtype, filters * groups, channels, *taps)
    options = {"stride": stride.tolist(), "padding": pads.tolist(), "dilation": dilation.tolist(), "groups": groups}
    return x, w, normal(rng, dtype, len(w)), options


@pytest.mark.parametrize("seed", range(150))
def test_random_geometries_agree_with_pytorch(seed, dtype):
    rng = np.random.default_rng(seed)
    check_against_torch(rng, *random_case(rng, dtype))


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "pad"),
    [
        ((1, 24, 70, 90), (40, 24, 3, 3), 1, 1),  # many boxes in one image, and a sliced weight gradient
        ((3, 300, 7, 7), (200, 300, 3, 3), 1, 1),  # several passes over the sum, and blocks of channels
        ((4, 260, 13, 15), (530, 260, 1, 1), 1, 0),  # read in place
        ((3, 260, 5, 7), (270, 260, 1, 1), 1, 0),  # so few pixels that the weight gradient is one GEMM
        ((5, 150, 37, 39), (40, 150, 1, 1), 1, 0),  # a weight gradient that is one GEMM with a split sum
        ((5, 18, 37, 39), (330, 18, 1, 1), 1, 0),  # whole pixels in a block, whose splits several items add up
        ((2, 64, 21, 21), (96, 64, 1, 1), 2, 0),  # read in place, with pixels that no tap reaches
        ((2, 32, 44, 59), (24, 32, 2, 2), 2, 0),  # a data gradient that reads in place, but for the last column
        ((2, 32, 43, 60), (24, 32, 2, 2), 3, 0),  # and one that does so throughout
        ((1, 24, 61, 90), (24, 24, 4, 4), 2, 1),  # one patch for all remainders, in boxes at every border
        ((2, 3, 65, 67), (64, 3, 7, 7), 2, 3),
        *(((2, 48, 19, 23), (k, 48, 3, 3), 1, 1) for k in (1, 2, 3, 4)),  # lanes along the sum
        ((1, 2, 30, 31), (960, 2, 3, 3), 1, 2),
        ((1, 16, 3000), (16, 16, 50), 1, 30),  # more taps than marks
        ((1, 20, 9, 20, 20), (20, 20, 3, 3, 3), 1, 1),
    ],
)
def test_shapes_that_cross_every_block_size(x_shape, w_shape, stride, pad, layout, dtype):
    rng = np.random.default_rng(0)
    x, w = normal(rng, dtype, *x_shape, layout=layout), normal(rng, dtype, *w_shape, layout=layout)
    options = {"stride": stride, "padding": [(pad, pad)] * (x.ndim - 2), "algorithm": "direct"}
    check_against_torch(rng, x, w, normal(rng, dtype, len(w)), options)


@pytest.mark.parametrize(("batch", "filters"), [(1, 1), (1, 3), (2, 4), (1, 21)])
def test_one_tap_from_channels_last_to_channels_first(batch, filters, dtype):
    rng = np.random.default_rng(0)
    x, w = normal(rng, dtype, batch, 16, 37, 41, layout="channels-last"), normal(rng, dtype, filters, 16, 1, 1)
    bias, out = normal(rng, dtype, filters), np.full((batch, filters, 37, 41), np.nan, dtype)
    skip = normal(rng, dtype, *out.shape, layout="row-major")
    kernels.conv(x, w, bias, activation=lambda z, skip: z + skip, operands=[skip], out=out)
    assert_close(out, reference.conv(x, w, bias) + skip, dtype, 32)


@pytest.mark.parametrize("seed", range(40))
def test_activations_padding_forms_and_outputs_agree_with_the_reference(seed, dtype):
    rng = np.random.default_rng(1000 + seed)
    x, w, bias, options = random_case(rng, dtype)
    w *= w[0].size ** -0.5
    options["padding"] = rng.choice(["same", "causal"]) if x.ndim == 3 else "same"
    options["activation"] = ["tanh", "swish", None][seed % 3]  # from the output, from the input, and none
    expected = reference.conv(x, w, bias, **options)
    y, dy = normal(rng, dtype, *expected.shape), normal(rng, dtype, *expected.shape)
    assert kernels.conv(x, w, bias, **options, out=y) is y
    assert_close(y, expected, dtype)

    needs, accumulate = tuple(rng.random(3) < 0.7), seed % 2
    out = [
        normal(rng, dtype, *v.shape) if need and rng.random() < 0.8 else None
        for v, need in zip((x, w, bias), needs, strict=True)
    ]
    before = [0 if o is None or not accumulate else o.copy() for o in out]
    given = {"bias": bias, "y": y if seed % 4 else None, "needs": needs, "out": out, "accumulate": accumulate}
    ours = kernels.conv_backward(dy, x, w, **options, **given)
    for i, gradient in enumerate(reference.conv_backward(dy, x, w, bias=bias, **options)):
        assert (ours[i] is not None) == needs[i]
        assert out[i] is None or ours[i] is out[i]
        if needs[i]:
            assert_close(
                ours[i], gradient + before[i], dtype, scale=max(abs(gradient).max(), (dy.size / len(w)) ** 0.5)
            )


@pytest.mark.parametrize("seed", range(6))
def test_gradients_agree_with_finite_differences(seed):
    rng = np.random.default_rng(seed)
    x, w, bias, options = random_case(rng, np.float64)
    w *= w[0].size ** -0.5
    options["activation"] = "tanh"
    dy = rng.standard_normal(kernels.conv(x, w, **options).shape)
    for array, gradient in zip((x, w, bias), kernels.conv_backward(dy, x, w, bias=bias, **options), strict=True):
        assert_gradient(lambda: (kernels.conv(x, w, bias, **options) * dy).sum(), array, gradient, rng)


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ("valid", [321, 432]),
        ("same", [210, 321, 432, 43]),
        ("causal", [100, 210, 321, 432]),
        ([(0, 1)], [321, 432, 43]),
    ],
)
def test_padding_forms(padding, expected, dtype):
    x, w = np.array([[[1, 2, 3, 4]]], dtype), np.array([[[1, 10, 100]]], dtype)
    assert kernels.conv(x, w, padding=padding).ravel().tolist() == expected


def test_same_padding_puts_the_odd_element_last(dtype):
    x, w = np.array([[[1, 2, 3, 4]]], dtype), np.array([[[1, 10, 100]]], dtype)
    assert kernels.conv(x, w, padding="same", stride=2).ravel().tolist() == [321, 43]


def test_results_follow_the_inputs_memory_order(dtype):
    rng = np.random.default_rng(0)
    for layout, axes in ("row-major", (0, 1, 2, 3)), ("channels-last", (0, 2, 3, 1)):
        x, w = normal(rng, dtype, 2, 4, 6, 6, layout=layout), normal(rng, dtype, 5, 4, 3, 3, layout=layout)
        y = kernels.conv(x, w)
        assert all(v.transpose(axes).flags.c_contiguous for v in (y, *kernels.conv_backward(y, x, w)[:2]))


def test_an_empty_batch_gives_zero_gradients(dtype):
    x, w = np.ones((0, 2, 5), dtype), np.ones((3, 2, 2), dtype)
    y = kernels.conv(x, w)
    dx, dw, dbias = kernels.conv_backward(y, x, w)
    assert (y.shape, dx.shape) == ((0, 3, 4), x.shape)
    assert (dw.tolist(), dbias.tolist()) == ((0 * w).tolist(), [0, 0, 0])


def test_a_nan_reaches_only_the_outputs_that_read_it(dtype):
    x, w = np.ones((2, 4, 9, 9), dtype), np.ones((6, 2, 3, 3), dtype)
    x[1, 2, 4, 4] = np.nan
    expected = np.zeros((2, 6, 9, 9), bool)
    expected[1, 3:, 3:6, 3:6] = True
    assert np.array_equal(np.isnan(kernels.conv(x, w, padding=1, groups=2, activation="relu")), expected)


def test_broadcast_sliced_and_transposed_weights(dtype):
    x = np.ones((1, 1, 1, 1), dtype)
    for w in (
        np.broadcast_to(x, (2, 1, 1, 1)),
        np.array([1, 5, 1], dtype).reshape(3, 1, 1, 1)[::2],
        np.ones((1, 1, 1, 2), dtype).T,
    ):
        assert kernels.conv(x, w).ravel().tolist() == [1, 1]
        gradients = kernels.conv_backward(np.broadcast_to(x, (1, 2, 1, 1)), x, w)
        assert [g.ravel().tolist() for g in gradients] == [[2], [1, 1], [1, 1]]


def test_broadcast_inputs(dtype):
    rng = np.random.default_rng(0)
    x = np.broadcast_to(normal(rng, dtype, 1, 20, 1, 9), (3, 20, 8, 9))
    w = np.broadcast_to(normal(rng, dtype, 18, 1, 3, 1), (18, 20, 3, 3))
    check_against_torch(rng, x, w, np.broadcast_to(dtype.type(2), 18), {"padding": [(1, 1), (0, 2)]})


def test_negative_strides(dtype):
    x, w = np.array([[[1, 2, 3, 4]]], dtype)[..., ::-1], np.array([[[1, 10]]], dtype)
    for flipped in x, x[::-1]:
        assert kernels.conv(flipped, w).ravel().tolist() == [34, 23, 12]


def test_dilated_backward(dtype):
    x, w = np.ones((1, 1, 7, 7), dtype), np.ones((1, 1, 3, 3), dtype)
    y = kernels.conv(x, w, dilation=2)
    dx, dw, _ = kernels.conv_backward(np.ones_like(y), x, w, dilation=2)
    assert y[0, 0].tolist() == dw[0, 0].tolist() == [[9] * 3] * 3
    assert dx[0, 0, 0].tolist() == [1, 1, 2, 1, 2, 1, 1]


def test_depthwise_in_three_dimensions(dtype):
    x, w = np.ones((1, 2, 4, 4, 4), dtype), np.ones((2, 1, 3, 3, 3), dtype)
    y = kernels.conv(x, w, groups=2)
    dx, dw, _ = kernels.conv_backward(np.ones_like(y), x, w, groups=2)
    assert (set(y.flat), set(dw.flat), dx[0, 1, 0, 0, 0], dx[0, 1, 1, 1, 1]) == ({27}, {8}, 1, 8)


@pytest.mark.cpu
def test_offsets_beyond_32_bits():
    try:
        x = np.zeros((1, 1, 2**31 + 1), np.float32)  # only the pages that are touched take memory
    except MemoryError:
        pytest.skip("needs 8 GiB of address space")
    x[..., -1] = 7
    w = np.ones((1, 1, 1), np.float32)
    y = kernels.conv(x, w, stride=2**30)
    assert y.ravel().tolist() == [0, 0, 7]
    assert kernels.conv(x, np.ones((1, 1, 3), np.float32), dilation=2**30).item() == 7
    assert kernels.conv_backward(y, x, w, stride=2**30, needs=(False, True, False)).dw.item() == 49


def test_changed_weights_are_noticed(dtype):
    rng = np.random.default_rng(0)
    x, w = normal(rng, dtype, 1, 3, 9), place(np.ones((2, 3, 2), dtype), rng)
    first = kernels.conv(x, w)
    w *= -1
    assert np.array_equal(kernels.conv(x, w), -first)


@pytest.mark.parametrize(("shape", "filters"), [((3, 5, 6, 7), 4), ((2, 19, 131), 33), ((2, 120, 6, 10, 9), 131)])
def test_one_tap_on_channels_first_arrays(shape, filters, dtype):
    rng, shapes = np.random.default_rng(0), (shape, (filters, shape[1], *[1] * (len(shape) - 2)), (filters,))
    x, w, bias, *sums = (normal(rng, dtype, *shape, layout="row-major", scale=0.3) for shape in shapes * 2)
    y, starts = kernels.conv(x, w, bias, activation="tanh"), [total.copy() for total in sums]
    assert_close(y, reference.conv(x, w, bias, activation="tanh"), dtype)
    kernels.conv_backward(y, x, w, out=sums, accumulate=True)
    fresh = on_any_threads(lambda: kernels.conv_backward(y, x, w))
    for gradient, total, start, expected in zip(fresh, sums, starts, reference.conv_backward(y, x, w), strict=True):
        assert_close(gradient, expected, dtype)
        assert_close(total, start + expected, dtype)
