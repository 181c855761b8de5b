"""Cells that a user writes, and activations given as functions."""

import functools
import pickle
import sys

import numpy as np
import pytest
from recurrences import Problem
from support import assert_close, assert_gradient, normal

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference
from hotloop.kernels.formulas import cells


@kernels.cell(gates=4, states=1)
def own_lstm(x, r, h, state, p):
    c = m.sigmoid(x[1] + r[1]) * state[0] + m.sigmoid(x[0] + r[0]) * m.tanh(x[2] + r[2])
    return m.sigmoid(x[3] + r[3]) * m.tanh(c), (c,)


def test_a_users_lstm_is_the_built_in_one(dtype):
    problem = Problem("lstm", np.random.default_rng(0), dtype, 5, 6, 7, 19)
    a, d = problem.arrays, problem.upstream
    y, h, state, saved = kernels.recurrent(
        own_lstm, a["x"], a["w_ih"], a["w_hh"], a["bias"], h0=a["h0"], state0=(a["c0"],)
    )
    g = kernels.recurrent_backward(d["dy"], saved, dh=d["dh"], dstate=[d["dc"]])
    problem.check((y, h, state[0], g.dx, g.dw_ih, g.dw_hh, g.db_ih, g.dh0, g.dstate0[0]))
    np.testing.assert_array_equal(g.db_hh, g.db_ih)
    assert g.dparams is None


def one_gate(step, rng, **sizes):
    x, w_ih, w_hh = (normal(rng, np.float64, *shape, scale=0.5) for shape in ((3, 4, 2), (5, 2), (5, 5)))
    cell = kernels.cell(**sizes)(step)
    return (x, w_ih, w_hh), lambda: kernels.recurrent(cell, x, w_ih, w_hh)


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda x, r, h, s, p: m.where(x[0] > 0, m.sqrt(x[0]) + m.log(x[0]), r[0]), id="NaN not taken"),
        pytest.param(lambda x, r, h, s, p: (x[0], ()), id="no recurrence"),
        pytest.param(lambda x, r, h, s, p: h + 1, id="no products"),
        pytest.param(lambda x, r, h, s, p: 0.5, id="a constant"),
        pytest.param(lambda x, r, h, s, p: (x[0] > 0) * r[0] + m.maximum(x[0], h) / (2 + h * h), id="masks"),
    ],
)
def test_unusual_steps_have_right_gradients(step):
    rng = np.random.default_rng(1)
    arrays, run = one_gate(step, rng)
    dy, result = rng.standard_normal((3, 4, 5)), run()
    with np.errstate(invalid="ignore"):
        h, (x, w_ih, w_hh) = np.zeros((3, 5)), arrays
        for t in range(4):
            new = step([x[:, t] @ w_ih.T], [h @ w_hh.T], h, (), ())
            h = np.broadcast_to(new[0] if isinstance(new, tuple) else new, h.shape)
            assert_close(result.y[:, t], h, np.float64)
    for array, gradient in zip(arrays, kernels.recurrent_backward(dy, result.saved), strict=False):
        assert_gradient(lambda: np.sum(run().y * dy), array, gradient, rng, probes=2)


def test_a_changed_constant_is_noticed():
    scale = [1.0]
    _, run = one_gate(lambda x, r, h, s, p: scale[0] * x[0], np.random.default_rng(2))
    first = run()
    scale[0] = 2.0
    np.testing.assert_array_equal(run().y, 2 * first.y)
    dx = [kernels.recurrent_backward(first.y, result.saved).dx for result in (first, run())]
    np.testing.assert_array_equal(2 * dx[0], dx[1])  # a backward pass belongs to its own forward pass


@pytest.mark.parametrize("kind", ["lstm", "reset-before", "rnn"])
def test_an_activation_may_be_a_function(kind):
    named = Problem(kind, np.random.default_rng(3), np.float64, 3, 4, 5, 6, activation="softsign")
    for ours, theirs in zip(named.run(activation=lambda v: v / (1 + abs(v))), named.run(), strict=True):
        assert_close(ours, theirs, np.float64)


def test_layer_norm_without_eps_takes_a_constant_row_as_zero(dtype):
    problem = Problem("layer-norm", np.random.default_rng(4), dtype, 3, 4, 5, 9, eps=0)
    result = problem.forward(h0=None)  # the first recurrent product is all zero
    assert_close(result.y, problem.forward(reference, h0=None)[0], dtype, ulps=64)
    assert all(np.isfinite(g).all() for g in problem.backward(result.saved))


SCALE = 1.0


def scaled(v):
    return SCALE * v


@pytest.mark.parametrize("place", ["global", "closure", "default", "keyword", "attribute", "module", "import"])
def test_a_constant_is_watched_wherever_it_lives(place, monkeypatch):
    scale, this = 1.0, sys.modules[__name__]

    def with_default(x, r, h, s, p, scale=1.0):
        return scale * x[0]

    def with_attribute(x, r, h, s, p):
        return with_attribute.scale * x[0]

    def with_import(x, r, h, s, p):
        import test_cells

        return test_cells.SCALE * x[0]

    with_attribute.scale = 1.0
    steps = {
        "global": lambda x, r, h, s, p: sum([scaled(v) for v in x]),
        "closure": lambda x, r, h, s, p: scale * x[0],
        "default": with_default,
        "keyword": functools.partial(with_default, scale=1.0),
        "attribute": with_attribute,
        "module": lambda x, r, h, s, p: this.SCALE * x[0],
        "import": with_import,
    }
    _, run = one_gate(steps[place], np.random.default_rng(2))
    first = run().y
    monkeypatch.setattr(this, "SCALE", 2.0)
    scale = with_attribute.scale = steps["keyword"].keywords["scale"] = 2.0
    with_default.__defaults__ = (2.0,)
    np.testing.assert_array_equal(run().y, 2 * first)


def test_an_unchanged_cell_is_not_traced_again():
    assert cells.program(own_lstm) is cells.program(own_lstm)


def test_a_replaced_function_of_the_math_module_is_noticed(monkeypatch):
    _, run = one_gate(lambda x, r, h, s, p: m.tanh(x[0]), np.random.default_rng(5))
    assert run().y.min() < 0
    monkeypatch.setattr(m, "tanh", m.sigmoid)
    assert run().y.min() > 0


@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize("flat", ["activation", "gate_activation"])
def test_an_activation_without_a_slope(reset_after, flat):
    rng = np.random.default_rng(6)
    problem = Problem("gru", rng, np.float64, 2, 3, 4, 5, reset_after=reset_after, **{flat: lambda v: v > 0})
    for array, gradient in zip(problem.arrays.values(), problem.backward(problem.forward().saved), strict=True):
        assert_gradient(problem.loss, array, gradient, rng, probes=1)


def test_a_cell_can_be_pickled():
    assert pickle.loads(pickle.dumps(own_lstm)) is own_lstm
    assert pickle.loads(pickle.dumps(kernels.cell(states=2)(scaled))).states == 2
