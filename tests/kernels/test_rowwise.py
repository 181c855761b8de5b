"""Row formulas and their derived gradients. Each formula compiles for each way in which its operands vary."""

import numpy as np
import pytest
from support import assert_close, assert_gradient, normal, on_any_threads

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.math import exp, log, sqrt


def rms_norm(row, x, weight, eps):
    return x / sqrt(row.mean(x * x) + eps) * weight


def softmax_and_logsumexp(row, x, mask, scale):
    z = x * scale + mask
    total = row.sum(exp(z - row.max(z)))
    return exp(z - row.max(z)) / total, row.max(z) + log(total)


def spread(row, x):
    return row.max(x) - row.min(x - row.mean(x))


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def check(formula, operands, axis, dtype, rng):
    """Results against NumPy; gradients of float32 against those of float64, and those against finite differences."""
    wide = [np.array(operand, np.float64) for operand in operands]
    expected = reference.rowwise(formula, *wide, axis=axis)
    dys = tuple(normal(rng, dtype, *y.shape) for y in as_tuple(expected))

    def backward(dys, operands):
        return kernels.rowwise_backward(dys if isinstance(expected, tuple) else dys[0], formula, *operands, axis=axis)

    def loss():
        results = as_tuple(reference.rowwise(formula, *wide, axis=axis))
        return sum(np.sum(y * dy) for y, dy in zip(results, dys, strict=True))

    made = on_any_threads(lambda: (*as_tuple(kernels.rowwise(formula, *operands, axis=axis)), *backward(dys, operands)))
    for y, wanted in zip(made, as_tuple(expected), strict=False):
        assert_close(y, wanted, dtype)
    gradients = made[len(dys) :]
    if dtype == np.float32:
        doubles = [w if isinstance(operand, np.ndarray) else operand for w, operand in zip(wide, operands, strict=True)]
        exact = backward(tuple(dy.astype(np.float64) for dy in dys), doubles)
        for gradient, wanted in zip(gradients, exact, strict=True):
            terms = max(dys[0].size // wanted.size, 1)  # which may cancel, whereas their errors add up
            assert_close(gradient, wanted, dtype, scale=max(np.abs(wanted).max(), terms**0.5))
        gradients = exact
    for array, gradient in zip(wide, gradients, strict=True):
        assert_gradient(loss, array, gradient, rng, probes=2)


@pytest.mark.parametrize(
    ("shape", "weight", "axis"),
    [((5, 33), (33,), -1), ((1, 7), (7,), 1), ((2, 70001), (70001,), -1), ((3, 19, 2, 5), (19, 1, 1), 1)],
)
def test_a_norm_with_a_weight_for_each_column(shape, weight, axis, dtype):
    rng = np.random.default_rng(shape)
    check(rms_norm, [normal(rng, dtype, *shape), normal(rng, dtype, *weight), 0.25], axis, dtype, rng)


@pytest.mark.parametrize(
    ("shape", "mask", "scale"),
    [
        ((2, 3, 5, 21), (5, 21), (2, 3, 5, 1)),
        ((2, 3, 5, 21), (2, 1, 5, 21), (3, 1, 1)),  # a launch for each example
        ((65, 2, 2, 3), (65, 1, 2, 3), (2, 1, 1)),  # too many for that
    ],
)
def test_two_results_and_operands_that_are_shared_by_some_rows(shape, mask, scale, dtype):
    rng = np.random.default_rng(shape)
    operands = [normal(rng, dtype, *lengths, layout="row-major") for lengths in (shape, mask, scale)]
    check(softmax_and_logsumexp, operands, -1, dtype, rng)


def test_nested_extremes(dtype):
    rng = np.random.default_rng(0)
    check(spread, [normal(rng, dtype, 6, 37)], -1, dtype, rng)


def test_ties_share_the_gradient_and_nan_spreads_over_its_row(dtype):
    x = np.array([[3, 1, 3, 1], [0, np.nan, 1, 2], [2, 2, 2, 2]], dtype)
    np.testing.assert_array_equal(kernels.rowwise(spread, x), [[4], [np.nan], [2]])
    (dx,) = kernels.rowwise_backward(np.ones((3, 1), dtype), spread, x)
    np.testing.assert_array_equal(dx, [[0.75, -0.25, 0.75, -0.25], [np.nan] * 4, [0.25] * 4])


def test_infinities_are_as_in_numpy(dtype):
    x = np.array([[[-np.inf] * 3, [0, -np.inf, 1]], [[np.inf, 0, 1], [np.nan, 0, 1]]], dtype)
    operands = x, np.zeros((2, 3), dtype), np.ones((2, 2, 1), dtype)
    with np.errstate(invalid="ignore"):
        expected = reference.rowwise(softmax_and_logsumexp, *operands)
    for y, wanted in zip(kernels.rowwise(softmax_and_logsumexp, *operands), expected, strict=True):
        assert_close(y, wanted, dtype)
