"""The conventions that `rowwise` shares with the other operations, its refusals, and the cost of derived gradients."""

import numpy as np
import pytest
from narrow import BFLOAT16, assert_rounded, exact
from support import assert_close

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.cpu import rows
from hotloop.kernels.math import exp, log, sqrt, where
from hotloop.kernels.ops import dispatch

X, DY = np.random.default_rng(0).standard_normal((2, 3, 20))
WEIGHT = np.linspace(1, 2, 20)


def rms_norm(row, x, weight, eps):
    return x / sqrt(row.mean(x * x) + eps) * weight


def softmax(row, x, temperature):
    top = row.max(x)
    term = exp((x - where(top == -np.inf, 0, top)) / temperature)
    return term / row.sum(term)


def log_softmax(row, x):
    return x - row.max(x) - log(row.sum(exp(x - row.max(x))))


def layer_norm(row, x, weight):
    deviation = x - row.mean(x)
    return deviation / sqrt(row.mean(deviation**2) + 1e-5) * weight


def test_out_needs_and_accumulate():
    out = np.full((20, 3), np.nan).T
    assert kernels.rowwise(rms_norm, X, WEIGHT, 0.5, out=out) is out
    assert_close(out, reference.rms_norm(X, WEIGHT, eps=0.5), np.float64)
    dx, dweight = kernels.rms_norm_backward(DY, X, WEIGHT, eps=0.5)
    outs = np.ones_like(X), np.ones_like(WEIGHT), None
    made = kernels.rowwise_backward(DY, rms_norm, X, WEIGHT, 0.5, needs=(True, True, False), out=outs, accumulate=True)
    assert all(a is b for a, b in zip(made, outs, strict=True))
    assert_close(outs[0], dx + 1, np.float64)
    assert_close(outs[1], dweight + 1, np.float64)
    alone = kernels.rowwise_backward(DY, rms_norm, X, WEIGHT, 0.5, needs=(False, True, False))
    assert alone[0] is alone[2] is None
    assert_close(alone[1], dweight, np.float64)


def test_numbers_change_without_a_new_plan_and_captured_state_is_noticed(monkeypatch):
    state = {"eps": 0.0}

    def formula(row, x, weight, eps):
        return rms_norm(row, x, weight, eps + state["eps"] if state["eps"] else eps)

    for state["eps"] in 0.0, 1.0:
        assert_close(kernels.rowwise(formula, X, WEIGHT, 2), reference.rowwise(formula, X, WEIGHT, 2), np.float64)
    monkeypatch.setattr(dispatch, "new_planner", None)
    assert_close(kernels.rowwise(formula, X, WEIGHT, 3), reference.rms_norm(X, WEIGHT, eps=4), np.float64)


def test_16_bits_are_rounded_once():
    def formula(row, x, weight):
        total = row.sum(term := exp(x * weight))
        return term / total, log(total)

    x, dy, weight = (array.astype(BFLOAT16) for array in (X, DY, WEIGHT))
    made = *kernels.rowwise(formula, x, weight), *kernels.rowwise_backward((dy, None), formula, x, weight)
    x, dy, weight = exact(x, dy, weight)
    y, logsumexp = reference.rowwise(formula, x, weight)
    dz = reference.softmax_backward(dy, y)
    for actual, expected in zip(made, (y, logsumexp, dz * weight, (dz * x).sum(0)), strict=True):
        assert_rounded(actual, expected, BFLOAT16)


def test_no_rows_and_empty_rows():
    assert kernels.rowwise(rms_norm, X[:0], WEIGHT, 1.0).shape == (0, 20)
    dx, dweight, deps = kernels.rowwise_backward(X[:0], rms_norm, X[:0], WEIGHT, 1.0)
    assert (dx.shape, dweight.tolist(), deps.tolist()) == ((0, 20), [0] * 20, 0)

    def formula(row, x, offset):
        return row.sum(x * offset) + offset, row.mean(x)

    total, mean = kernels.rowwise(formula, X[:, :0], X[:, :1])
    np.testing.assert_array_equal([total, mean], [X[:, :1], np.full((3, 1), np.nan)])
    _, doffset = kernels.rowwise_backward((DY[:, :1], None), formula, X[:, :0], X[:, :1])
    np.testing.assert_array_equal(doffset, DY[:, :1])


@pytest.mark.parametrize(
    ("formula", "others", "sweeps"),
    [(rms_norm, (WEIGHT, 0.125), 2), (softmax, (2.0,), 3), (log_softmax, (), 3), (layer_norm, (WEIGHT,), 3)],
)
def test_a_derived_gradient_takes_no_more_sweeps_than_its_formula(formula, others, sweeps, monkeypatch):
    def count(program, *_):
        raise LookupError(len(program.sweeps))

    monkeypatch.setattr(rows, "run", count)
    x = np.ones((7, 20))  # a shape for which no other test has left a plan
    with pytest.raises(LookupError, match=str(sweeps)):
        kernels.rowwise_backward(x, formula, x, *others, needs=[True] + [False] * len(others))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.rowwise(lambda x: x, X), "formula must be a function of a row and 1 value "),
        (lambda: kernels.rowwise(lambda row, x: row.median(x), X), "formula must be .* row.sum, .*median"),
        (lambda: kernels.rowwise(lambda row, x: max(x, row.mean(x)), X), "cannot branch"),
        (lambda: kernels.rowwise(lambda row, x: sum(row.max(x * i) for i in range(31)), X), "at most 60 reductions"),
        (lambda: kernels.rowwise(log_softmax, X, axis=2), "operands must have an axis 2"),
        (lambda: kernels.rowwise(log_softmax, X[:, :0]), "must have a value on axis 1 for a max or a min"),
        (lambda: kernels.rowwise(layer_norm, X, WEIGHT[1:]), "operands must broadcast together"),
        (lambda: kernels.rowwise(log_softmax, X, out=X), r"out must not share memory with operands\[0\]"),
        (lambda: kernels.rowwise(lambda row, x: (x, x), X, out=DY), "out must be a tuple with .* each of 2 results"),
        (lambda: kernels.rowwise(lambda row, x: (x, x), X, out=(DY, DY)), r"out\[1\] must not share memory"),
        (lambda: kernels.rowwise_backward(DY, lambda row, x: row.sum(x), X), r"dy must have shape \(3, 1\)"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_dividing_by_a_rows_value_rounds_once_and_takes_fill_values():
    x = np.random.default_rng(0).uniform(1, 100, (50, 9)).astype(np.float32)
    x[0] = np.finfo(np.float32).max
    np.testing.assert_array_equal(kernels.rowwise(lambda row, x: x / row.max(x), x), x / x.max(1, keepdims=True))
