import numpy as np
import pytest
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels
from hotloop.kernels import reference


def check_against_torch(rng, a, b):
    bias = normal(rng, a.dtype, b.shape[-1] if b.ndim > 1 else 1)
    ta, tb, tbias = inputs = leaves(a, b, bias)
    ty = ta @ tb + (tbias if b.ndim > 1 else tbias[0])
    dy = normal(rng, a.dtype, *ty.shape)
    ours = on_any_threads(lambda: (kernels.matmul(a, b, bias), *kernels.matmul_backward(dy, a, b)))
    theirs = with_gradients(ty, inputs, dy)
    definition = reference.matmul(a, b, bias), *reference.matmul_backward(dy, a, b)
    for actual, expected, defined in zip(ours, theirs, definition, strict=True):
        scale = max(np.abs(defined).max(initial=1), max(*a.shape, *b.shape) ** 0.5)
        assert_close(actual, expected, a.dtype, scale=scale)
        assert_close(actual, defined, a.dtype, scale=scale)


@pytest.mark.parametrize("seed", range(60))
def test_sizes_round_the_tile_edges(seed, dtype):
    rng = np.random.default_rng(seed)
    m, n, k = rng.choice([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 100], 3)
    check_against_torch(rng, normal(rng, dtype, m, k), normal(rng, dtype, k, n))


@pytest.mark.parametrize("layout", ["row-major", "scrambled"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (400, 600, 1024),
        (35, 700, 1100),
        (20, 30, 9000),
        (3000, 10, 70),
        (1, 900, 900),
        (1, 2501, 303),
        (1, 5, 9000),
        (903, 1, 5001),
        (130, 300, 700),
        (3001, 15, 250),  # db reads a transposed a in place
    ],
)
def test_sizes_that_cross_every_block(m, n, k, layout, dtype):
    rng = np.random.default_rng(m)
    check_against_torch(rng, normal(rng, dtype, m, k, layout=layout), normal(rng, dtype, k, n, layout=layout))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(2, 1031, 131), (3, 256, 264), (5, 300, 1100), (7, 523, 389), (10, 33, 9001), (12, 2100, 40), (29, 301, 1700)],
)
def test_a_few_rows_times_weights_that_are_read_in_place(m, n, k, order, dtype):
    rng = np.random.default_rng(m)
    a, b = normal(rng, dtype, m, k + 3, layout="row-major")[:, :k], np.asarray(normal(rng, dtype, k, n), order=order)
    check_against_torch(rng, a, b)
    bias, skip = normal(rng, dtype, n), normal(rng, dtype, m, n)
    y = kernels.matmul(a, b, bias, activation=lambda z, other: z + other, operands=(skip,))
    assert_close(y, reference.matmul(a, b, bias) + skip, dtype, scale=k**0.5)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)), ((7,), (7, 5)), ((4, 7), (7,)), ((3, 4, 7), (7, 5)), ((3, 4, 7), (7,)), ((7,), (3, 7, 5)),
        ((4, 7), (3, 7, 5)), ((2, 3, 4, 7), (2, 3, 7, 5)), ((2, 1, 4, 7), (3, 7, 5)), ((1, 4, 7), (1, 1, 7, 5)),
        ((0, 4, 7), (7, 5)), ((0, 4, 7), (1, 7, 5)), ((2, 10, 3000), (2, 3000, 40)),
        ((2, 3, 200), (2, 200, 500)),
    ],
)  # fmt: skip
@pytest.mark.parametrize("seed", range(3))
def test_vectors_and_batches(a_shape, b_shape, seed, dtype):
    rng = np.random.default_rng(seed)
    check_against_torch(rng, normal(rng, dtype, *a_shape), normal(rng, dtype, *b_shape))


@pytest.mark.parametrize("rows", [1, 7])
def test_a_long_float32_sum_stays_accurate(rows):
    rng = np.random.default_rng(0)
    a, b = rng.random((rows, 1_000_000), np.float32), rng.random((1_000_000, 5), np.float32)
    assert_close(kernels.matmul(a, b), a.astype(float) @ b.astype(float), np.float32, ulps=8)


def test_broadcast_strides(dtype):
    rng = np.random.default_rng(0)
    a, b = np.broadcast_to(normal(rng, dtype, 1, 30), (20, 30)), np.broadcast_to(normal(rng, dtype, 30, 1), (30, 40))
    check_against_torch(rng, a, b)


@pytest.mark.parametrize("activation", kernels.ACTIVATIONS)
@pytest.mark.parametrize("k", [9, 6000])  # a short sum, and a sliced one
def test_fused_activations_into_given_outputs(activation, k, dtype):
    rng = np.random.default_rng(list(activation.encode()))
    a, b, bias = normal(rng, dtype, 13, k), normal(rng, dtype, k, 21, scale=k**-0.5), normal(rng, dtype, 21)
    y, dy = normal(rng, dtype, 13, 21), normal(rng, dtype, 13, 21)
    assert kernels.matmul(a, b, bias, activation=activation, out=y) is y
    assert_close(y, reference.matmul(a, b, bias, activation=activation), dtype)
    expected = reference.matmul_backward(dy, a, b, bias=bias, activation=activation)
    for accumulate in False, True:
        out = [normal(rng, dtype, *v.shape) for v in (a, b, bias)]
        before = [o * accumulate for o in out]
        given = {"y": y if accumulate else None, "out": out, "accumulate": accumulate}
        kernels.matmul_backward(dy, a, b, bias=bias, activation=activation, **given)
        for actual, gradient, start in zip(out, expected, before, strict=True):
            assert_close(actual, gradient + start, dtype)


def test_gradients_agree_with_finite_differences():
    rng = np.random.default_rng(0)
    a, b, bias, dy = (rng.standard_normal(shape) for shape in ((2, 5, 7), (7, 4), 4, (2, 5, 4)))
    gradients = kernels.matmul_backward(dy, a, b, bias=bias, activation="gelu")
    for array, gradient in zip((a, b, bias), gradients, strict=True):
        assert_gradient(lambda: (kernels.matmul(a, b, bias, activation="gelu") * dy).sum(), array, gradient, rng)


def test_needs_leaves_gradients_out_and_the_rest_keep_their_operands_order(dtype):
    a, b = np.ones((5, 7), dtype), np.ones((4, 7), dtype).T
    da, db, dbias = kernels.matmul_backward(np.ones((5, 4), dtype), a, b, needs=(False, True, False))
    assert (da, dbias) == (None, None)
    assert db.flags.f_contiguous
    assert set(db.flat) == {5}
