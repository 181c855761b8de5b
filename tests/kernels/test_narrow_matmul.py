import pickle

import numpy as np
import pytest
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import assert_close, normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.cpu.simd import pairs
from hotloop.kernels.math import sigmoid

EDGES = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 100]
LARGE = [
    (400, 600, 1024), (35, 700, 1100), (20, 30, 9000), (3000, 10, 70), (1, 2501, 303), (1, 5, 9000), (903, 1, 5001),
    (3, 1031, 331), (12, 2100, 40), (29, 301, 1700),
]  # fmt: skip


def check(rng, a, b):
    bias = normal(rng, a.dtype, b.shape[-1] if b.ndim > 1 else 1)
    y = reference.matmul(*exact(a, b, bias))
    dy = normal(rng, a.dtype, *y.shape)
    ours = on_any_threads(lambda: (kernels.matmul(a, b, bias), *kernels.matmul_backward(dy, a, b)))
    for actual, expected in zip(ours, (y, *reference.matmul_backward(*exact(dy, a, b))), strict=True):
        assert_rounded(actual, expected, a.dtype, scale=max(np.abs(expected).max(initial=1), max(a.shape) ** 0.5))


@pytest.mark.parametrize("seed", range(20))
def test_sizes_round_the_tile_edges(seed, half):
    rng = np.random.default_rng([seed, half.num])
    m, n, k = rng.choice(EDGES, 3)
    check(rng, normal(rng, half, m, k), normal(rng, half, k, n))


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "scrambled"])
@pytest.mark.parametrize(("m", "n", "k"), LARGE)
def test_sizes_that_cross_every_block(m, n, k, order):
    rng = np.random.default_rng(m)
    a, b = (normal(rng, BFLOAT16, *shape, layout="scrambled") for shape in ((m, k), (k, n)))
    if order != "scrambled":
        a, b = (
            place(v, rng, "row-major") if o == "C" else place(v.T, rng, "row-major").T
            for v, o in zip((a, b), order, strict=True)
        )
    check(rng, a, b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((7,), (7,)), ((3, 4, 7), (7,)), ((7,), (3, 7, 5)), ((2, 1, 4, 7), (3, 7, 5)), ((2, 10, 3000), (2, 3000, 40))],
)
def test_vectors_and_batches(a_shape, b_shape):
    rng = np.random.default_rng(0)
    check(rng, normal(rng, BFLOAT16, *a_shape), normal(rng, BFLOAT16, *b_shape))


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(16))
def test_dot_products_of_pairs(seed, monkeypatch):
    """On a CPU that lacks the instruction, two FMAs stand in for it."""
    monkeypatch.setattr(pairs, "ARE_USED", True)
    rng = np.random.default_rng(seed)
    m, n, k = rng.choice(EDGES[2:], 3) if seed > 2 else [(70, 45, 1201), (9, 20, 5001), (300, 33, 64)][seed]
    a, b, bias = normal(rng, BFLOAT16, m, k), normal(rng, BFLOAT16, k, n), normal(rng, BFLOAT16, n)
    a[-1, -1], b[0, -1] = np.inf, np.nan  # which must not meet the zero that fills an odd pair, nor other sums
    with np.errstate(invalid="ignore"):
        expected = reference.matmul(*exact(a, b, bias))
    for weights in b, kernels.pack(b):
        assert_rounded(kernels.matmul(a, weights, bias), expected, BFLOAT16)


def gated(z, gate, skip, factor):
    return z * sigmoid(gate) * factor + skip


@pytest.mark.parametrize("activation", ["relu", "tanh", gated])
@pytest.mark.parametrize(("m", "n", "k"), [(13, 21, 9), (13, 21, 6000), (1, 70, 50), (300, 530, 40)])
def test_an_epilogue_and_added_gradients_are_rounded_once(activation, m, n, k):
    rng = np.random.default_rng(k)
    a, b = normal(rng, BFLOAT16, m, k), normal(rng, BFLOAT16, k, n, scale=k**-0.5)
    bias, y, dy = normal(rng, BFLOAT16, n), normal(rng, BFLOAT16, m, n), normal(rng, BFLOAT16, m, n)
    arrays = [normal(rng, BFLOAT16, n), normal(rng, BFLOAT16, m, n)] if callable(activation) else []
    number = [1.001] * len(arrays[:1])  # which bfloat16 would take for 1
    ours = {"activation": activation, "operands": (*arrays, *number)}
    defined = {"activation": activation, "operands": (*exact(*arrays), *number)}
    assert_rounded(kernels.matmul(a, b, bias, out=y, **ours), reference.matmul(*exact(a, b, bias), **defined), BFLOAT16)
    expected = reference.matmul_backward(*exact(dy, a, b), bias=exact(bias)[0], **defined)
    for accumulate in False, True:
        out = [normal(rng, BFLOAT16, *v.shape) for v in (a, b, bias, *arrays)]
        before, needs = exact(*out), [True] * len(out) + [False] * len(number)
        given = {"y": y, "needs": needs, "out": out + [None] * len(number), "accumulate": accumulate}
        kernels.matmul_backward(dy, a, b, bias=bias, **ours, **given)
        for actual, gradient, start in zip(out, expected, before, strict=False):
            assert_rounded(actual, gradient + start * accumulate, BFLOAT16)


def test_float16_overflows_only_in_the_result():
    a, b = np.float16([[60000, 60000, -60000], [60000, 60000, 0], [np.nan, 0, 0]]), np.ones((3, 20), np.float16)
    np.testing.assert_array_equal(kernels.matmul(a, b)[:, -1], [60000, np.inf, np.nan])


def kept(w, dtype):
    """The values that a snapshot of b should hold."""
    if dtype != "int8":
        return exact(w.astype(BFLOAT16 if dtype == "bfloat16" else FLOAT16))[0]
    scales = np.abs(w).max(0) / np.float32(127)
    return np.rint(w / np.where(scales, scales, 1)).astype(np.float64) * scales


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(("k", "n"), [(1, 1), (40, 70), (3000, 21), (900, 603)])
def test_narrow_weights_under_float32_activations(k, n, dtype):
    rng = np.random.default_rng(k)
    w, bias = normal(rng, np.float32, k, n), normal(rng, np.float32, n)
    w *= np.float32(10) ** rng.uniform(-1, 1, n)
    w[:, n // 2] = 0
    snapshot, b = kernels.pack(w, dtype=dtype), kept(w, dtype)
    assert (snapshot.shape, snapshot.dtype.name) == (w.shape, dtype)
    w[...] = np.nan
    for rows in (), (1,), (2,), (5,), (23,), (300,), (2, 7):
        a, out = normal(rng, np.float32, *rows, k), normal(rng, np.float32, *rows, n)
        (y,) = on_any_threads(lambda a=a: (kernels.matmul(a, snapshot, bias, activation="relu"),))
        assert_close(y, reference.matmul(a, b, bias, activation="relu"), np.float32)
        assert_close(kernels.matmul(a, pickle.loads(pickle.dumps(snapshot)), out=out), a @ b, np.float32)


@pytest.mark.cpu
@pytest.mark.parametrize("rows", [1, 7, 100])
def test_a_snapshot_of_16_bit_weights_serves_16_bit_activations(rows, half):
    rng = np.random.default_rng(rows)
    a, w = normal(rng, half, rows, 900), normal(rng, np.float32, 900, 50)
    for snapshot in kernels.pack(w, half), kernels.pack(w.astype(half)):
        assert_rounded(kernels.matmul(a, snapshot), np.matmul(*exact(a, w.astype(half))), half)


@pytest.mark.cpu
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_channel_in_int8(bad):
    w = np.ones((9, 3), np.float32)
    w[4, 1] = bad
    np.testing.assert_allclose(kernels.matmul(np.ones(9, np.float32), kernels.pack(w, "int8")), [9, np.nan, 9], 1e-6)
