"""The proximal update, sparse and dense, and the embedding lookup."""

import numpy as np
import pytest
from support import assert_close, assert_gradient, normal, on_any_threads, outside_vectors, place

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels import sparse_apply_proximal_gradient_descent as sparse_step

# The table's shape, and the number of indices.
CASES = [((1,), 3), ((50,), 400), ((5000,), 5000), ((9, 1), 5), ((40, 3), 90), ((300, 16), 4200), ((20, 33), 60)]
CASES += [((7, 2, 5), 11), ((6, 1000), 9), ((4, 3), 0), ((0, 3), 0)]
INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("case", outside_vectors("proximal_tf.json"))
def test_tensorflow_vectors(case):
    var, expected = np.array(case["var"], case["dtype"]), np.array(case["expected"])
    grad = np.array(case["grad"], case["dtype"]).reshape(-1, *var.shape[1:])
    sparse_step(var, case["alpha"], case["l1"], case["l2"], grad, np.array(case["indices"], case["index_dtype"]))
    np.testing.assert_allclose(var, expected, rtol=0, atol=1e-6 if var.dtype == np.float32 else 1e-12)
    assert np.array_equal(var == 0, expected == 0)


@pytest.mark.parametrize("duplicates", ["sequential", "sum"])
@pytest.mark.parametrize("layout", ["row-major", "reversed", "scrambled"])
@pytest.mark.parametrize(("shape", "count"), CASES)
def test_agrees_with_the_reference(shape, count, layout, duplicates, dtype):
    rng = np.random.default_rng([*shape, count])
    start, grad = normal(rng, dtype, *shape), normal(rng, dtype, count, *shape[1:])
    indices = place(rng.integers(max(shape[0], 1), size=count).astype(rng.choice([np.int32, np.int64])), rng)

    def step():
        var = place(start[::-1], rng, "row-major")[::-1] if layout == "reversed" else place(start, rng, layout)
        assert sparse_step(var, 0.3, 0.8, 0.5, grad, indices, duplicates=duplicates) is var
        return [var]

    (var,) = on_any_threads(step)
    expected = reference.sparse_apply_proximal_gradient_descent(
        start, 0.3, 0.8, 0.5, grad, indices, duplicates=duplicates
    )
    assert_close(var, expected, dtype, ulps=8)
    assert np.array_equal(var == 0, expected == 0)
    untouched = np.setdiff1d(np.arange(shape[0]), indices)
    assert np.array_equal(var[untouched], start[untouched])


@pytest.mark.parametrize("shape", [(), (0,), (15,), (17, 3), (3, 5, 4001)])
def test_the_dense_form_has_the_bits_of_the_sparse_one(shape, dtype):
    rng = np.random.default_rng(shape)
    start, grad = normal(rng, dtype, *shape), normal(rng, dtype, *shape)
    (var,) = on_any_threads(lambda: [kernels.apply_proximal_gradient_descent(place(start, rng), 0.3, 0.8, 0.5, grad)])
    assert_close(var, reference.apply_proximal_gradient_descent(start, 0.3, 0.8, 0.5, grad), dtype, ulps=4)
    assert np.array_equal(var.ravel(), sparse_step(start.flatten(), 0.3, 0.8, 0.5, grad.ravel(), np.arange(var.size)))


@pytest.mark.parametrize(
    ("grad", "duplicates", "expected"),
    [([1, -2], "sequential", 0.4375), ([-2, 1], "sequential", 0.0625), ([1, -2], "sum", 0.625)],
)
def test_duplicates(grad, duplicates, expected, dtype):
    assert sparse_step(np.ones(1, dtype), 0.5, 0.5, 2, np.array(grad, dtype), [0, 0], duplicates=duplicates) == expected


@pytest.mark.parametrize(
    ("scalars", "expected"),
    [
        ((1, 1, 0), [NAN, INF, -INF, 0, -0.0, 2]),
        ((0, 1, 1), [NAN, INF, -INF, 0, -0.5, 3]),
        ((1, -1, 1), [NAN, INF, -INF, 0, -0.25, 1.5]),
        ((1, NAN, 1), [NAN, INF, -INF, 0, -0.25, 1.5]),
        ((-1, 1, 0), [NAN, INF, -INF, 0, -1.5, 4]),
        ((1, 0, -1), [NAN, INF, -INF, NAN, -INF, INF]),
        ((1, 1, INF), [NAN, NAN, NAN, 0, -0.0, 0]),
        ((NAN, 1, 1), [NAN] * 6),
    ],
)
def test_special_values_go_through_the_formula(scalars, expected, dtype):
    var = np.array([[NAN, INF, -INF, 0, -0.5, 3]], dtype)
    sparse_step(var, *(np.array(scalar, dtype) for scalar in scalars), np.zeros_like(var), [0])
    np.testing.assert_array_equal(var[0], expected)
    assert np.signbit(var[0, 4]) or np.isnan(var[0, 4])


@pytest.mark.parametrize("layout", ["row-major", "scrambled"])
@pytest.mark.parametrize(("shape", "count"), CASES)
def test_embedding(shape, count, layout, dtype):
    rng = np.random.default_rng([*shape, count])
    table = normal(rng, dtype, *shape, layout=layout)
    indices = place(rng.integers(max(shape[0], 1), size=(2, count // 2) if count % 2 == 0 else count), rng)
    dy, out = normal(rng, dtype, *indices.shape, *shape[1:]), normal(rng, dtype, *shape)
    y, dtable = on_any_threads(
        lambda: (kernels.embedding(table, indices), kernels.embedding_backward(dy, table, indices).dtable.to_dense())
    )
    expected = reference.embedding_backward(dy, table, indices)
    assert np.array_equal(y, reference.embedding(table, indices))
    assert_close(dtable, expected, dtype)
    for times in 1, 2:
        kernels.embedding_backward(dy, table, indices, out=(out,), accumulate=times == 2)
        assert_close(out, times * expected, dtype)


def test_the_embedding_gradient_agrees_with_finite_differences():
    rng = np.random.default_rng(0)
    table, indices, dy = rng.standard_normal((5, 3)), rng.integers(5, size=(4, 2)), rng.standard_normal((4, 2, 3))
    gradient = kernels.embedding_backward(dy, table, indices).dtable.to_dense()
    assert_gradient(lambda: (kernels.embedding(table, indices) * dy).sum(), table, gradient, rng)
