"""16-bit gradients on float32 parameters, and rows of 16-bit tables."""

import numpy as np
import pytest
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import normal, on_any_threads, place, planned_steps

from hotloop import kernels, optim
from hotloop.kernels import RowSparse, reference

pytestmark = pytest.mark.cpu

SHAPES = (), (0,), (1,), (7,), (8,), (3, 11), (2, 5, 3, 4), (40_001,)


def widened(grad):
    if isinstance(grad, RowSparse):
        return RowSparse(grad.indices, widened(grad.values), grad.shape)
    return grad.astype(np.float32)


def assert_same_bits(ours, expected):
    assert [array.tobytes() for array in ours] == [array.tobytes() for array in expected]


def stepped(kind, start, steps):
    """The parameters and their states after a step for each list of gradients."""
    opt = kind(params := [optim.Parameter(data.copy()) for data in start])
    for grads in steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        opt.step()
    return [np.asarray(array) for param in params for array in (param.data, *opt.state[param].values())]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_adam_has_the_bits_of_the_widened_gradient(shape, half):
    rng = np.random.default_rng(0)
    grad, start = normal(rng, half, *shape), [abs(normal(rng, np.float32, *shape)) for _ in range(3)]

    def step(grad):
        param, *moments = (place(array, rng) for array in start)
        return kernels.adam_step(param, grad, *moments, 3, lr=0.1, weight_decay=0.1), *moments

    assert_same_bits(on_any_threads(lambda: step(grad)), step(widened(grad)))


def test_every_value_is_widened_exactly(half):
    grad = np.arange(1 << 16, dtype=np.uint16).view(half)
    ours, expected = (
        kernels.apply_proximal_gradient_descent(np.zeros(grad.shape, np.float32), 1, 0, 0, given)
        for given in (grad, widened(grad))
    )
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_dense_proximal_update_agrees_with_the_reference(shape):
    rng = np.random.default_rng(1)
    var, grad = normal(rng, np.float32, *shape), normal(rng, BFLOAT16, *shape)
    expected = reference.apply_proximal_gradient_descent(var, 0.5, 0.2, 0.3, *exact(grad))
    kernels.apply_proximal_gradient_descent(var, 0.5, 0.2, 0.3, grad)
    np.testing.assert_allclose(var, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("duplicates", ["sequential", "sum"])
@pytest.mark.parametrize("row", [(), (3,), (8,), (2, 19), (301,)], ids=str)
def test_the_sparse_proximal_update_has_the_bits_of_the_widened_gradient(row, duplicates):
    rng = np.random.default_rng(2)
    for rows, count in (1, 2), (9, 0), (50, 60), (700, 5000):
        start, grad = normal(rng, np.float32, rows, *row), normal(rng, BFLOAT16, count, *row)

        def step(grad, start=start, indices=rng.integers(rows, size=count)):  # noqa: B008
            var = place(start, rng)
            return [
                kernels.sparse_apply_proximal_gradient_descent(var, 0.1, 0.2, 0.3, grad, indices, duplicates=duplicates)
            ]

        assert_same_bits(on_any_threads(lambda: step(grad)), step(widened(grad)))  # noqa: B023


def test_gradients_may_mix_dtypes_and_change_them_between_steps():
    rng = np.random.default_rng(3)
    start = [normal(rng, np.float32, *shape) for shape in SHAPES]
    dtypes = np.dtype(np.float32), BFLOAT16, FLOAT16
    steps = [[normal(rng, dtypes[(i + step) % 3], *shape) for i, shape in enumerate(SHAPES)] for step in range(4)]
    expected = stepped(optim.Adam, start, [[*map(widened, grads)] for grads in steps])
    assert_same_bits(on_any_threads(lambda: stepped(optim.Adam, start, steps)), expected)


@pytest.mark.parametrize("shape", [(), (9,)], ids=str)
def test_a_gradient_with_the_strides_of_its_parameter_is_not_taken_for_float32(shape):
    start, values = [np.ones(shape, np.float32)], np.full((*shape, 2), 0.5)
    steps = [[values[..., 0].astype(np.float32)], *([values.astype(half)[..., 0]] for half in (BFLOAT16, FLOAT16))]
    assert_same_bits(stepped(optim.Adam, start, steps), stepped(optim.Adam, start, steps[:1] * 3))


def test_an_optimiser_sums_duplicate_rows_in_float32():
    rng = np.random.default_rng(4)
    start = [normal(rng, np.float32, 30, 13)]
    grads = [RowSparse(rng.integers(30, size=50), normal(rng, BFLOAT16, 50, 13), (30, 13)) for _ in range(2)]
    ours, expected = (
        stepped(optim.ProximalGradientDescent, start, [[grad] for grad in given])
        for given in (grads, map(widened, grads))
    )
    assert_same_bits(ours, expected)


def test_a_mixed_step_is_one_launch_and_copies_no_gradient():
    params = [optim.Parameter(np.ones(99, np.float32), np.ones(99, dtype)) for dtype in (np.float32, BFLOAT16, FLOAT16)]
    assert len(planned_steps(optim.Adam(params).step)) == 1


@pytest.mark.parametrize(
    ("data", "grad", "message"),
    [
        (BFLOAT16, BFLOAT16, "(param|var) must be float32 or float64, got bfloat16"),
        (FLOAT16, np.float32, "(param|var) must be float32 or float64, got float16"),
        (np.float64, BFLOAT16, "grad must be float64 like the other arrays, got bfloat16"),
        (np.float32, np.float64, "grad must be float32 like the other arrays, or bfloat16 or float16; got float64"),
        (np.float32, np.int8, "grad must be float32 like the other arrays, or bfloat16 or float16; got int8"),
    ],
)
def test_other_mixes_are_refused_and_change_nothing(data, grad, message):
    param, first, second = arrays = np.ones((3, 4), data)
    grad = np.ones(4, grad)
    for call in (
        lambda: kernels.adam_step(param, grad, first, second, 1),
        lambda: kernels.apply_proximal_gradient_descent(param, 1, 0, 0, grad),
        lambda: kernels.sparse_apply_proximal_gradient_descent(param, 1, 0, 0, grad, np.arange(4)),
    ):
        with pytest.raises(TypeError, match=message):
            call()
    assert (arrays == 1).all()


@pytest.mark.parametrize("row", [(), (5,), (8,), (3, 37)], ids=str)
def test_rows_of_a_table_and_their_gradient(row):
    rng = np.random.default_rng(5)
    for layout in "row-major", "scrambled":
        table, indices = normal(rng, BFLOAT16, 20, *row, layout=layout), rng.integers(17, size=(4, 9))
        y, out = kernels.embedding(table, indices), normal(rng, BFLOAT16, 4, 9, *row)
        assert y.dtype == BFLOAT16
        assert_same_bits([y, kernels.embedding(table, indices, out=out)], [table[indices]] * 2)

        dy, dtable = normal(rng, BFLOAT16, *y.shape), normal(rng, BFLOAT16, *table.shape, layout=layout)
        expected, (old,) = reference.embedding_backward(*exact(dy, table), indices), exact(dtable)
        assert_rounded(kernels.embedding_backward(dy, table, indices).dtable.to_dense(), expected, BFLOAT16)
        for accumulate in True, False:
            kernels.embedding_backward(dy, table, indices, out=(dtable,), accumulate=accumulate)
            assert_rounded(dtable, expected + accumulate * old, BFLOAT16)


def test_the_gradient_of_a_lookup_needs_the_dtype_of_the_table():
    with pytest.raises(TypeError, match="dy must be float32 like the other arrays, got float16"):
        kernels.embedding_backward(np.ones((1, 2), FLOAT16), np.ones((3, 2), np.float32), [0])
