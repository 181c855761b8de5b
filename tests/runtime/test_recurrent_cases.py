"""Faults that recurrent kernels have had elsewhere, and what these refuse."""

import logging
import math

import numpy as np
import pytest
from recurrences import Problem, odd_cell
from support import peak_bytes, run_python

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels.cpu.runtime import scratch


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_each_padded_sequence_is_as_if_it_ran_alone(kind, reverse):
    lengths = np.linspace(500, 1000, 8).astype(int)
    problem = Problem(kind, np.random.default_rng(0), np.float32, 8, 1000, 64, 64, reverse=reverse)
    together = problem.forward(mask=np.arange(1000) < lengths[:, None])
    for n, length in enumerate(lengths):
        row = {name: array[n : n + 1] for name, array in problem.arrays.items() if name.endswith("0")}
        alone = problem.forward(x=problem.arrays["x"][n : n + 1, :length], **row)
        np.testing.assert_array_equal(together.y[n, :length], alone.y[0])
        np.testing.assert_array_equal(together.h[n], alone.h[0])
        assert not together.y[n, length:].any()


def test_an_empty_sequence_keeps_its_state_and_adds_to_no_weight(dtype):
    problem = Problem("peephole", np.random.default_rng(1), dtype, 3, 3, 4, 5, mask=np.arange(3) < [[0], [3], [2]])
    result = problem.forward()
    assert not result.y[0].any()
    np.testing.assert_array_equal([result.h[0], result.c[0]], [problem.arrays["h0"][0], problem.arrays["c0"][0]])
    before = problem.backward(result.saved)
    for array in (*problem.upstream.values(), *(problem.arrays[name] for name in ("x", "h0", "c0"))):
        array[0] *= 3
    after = problem.backward(problem.forward().saved)
    for name in "dw_ih", "dw_hh", "dbias", "dpeephole":
        np.testing.assert_array_equal(getattr(after, name), getattr(before, name))


def test_a_gru_of_one_unit(dtype):
    w, b = np.full((3, 1), 0.5, dtype), np.full(3, 0.5, dtype)
    y = kernels.gru(np.array([[[1], [2]]], dtype), w, w, b, b).y
    np.testing.assert_allclose(y.ravel(), [0.161855, 0.250994], atol=1e-6)


@pytest.mark.parametrize("value", [0.1, -0.1])
def test_saturated_gates_leave_no_subnormal_number(value):
    x, w = np.full((2, 100, 512), value, np.float32), np.full((2048, 512), -0.1, np.float32)
    result = kernels.lstm(x, w, w)
    for array in *result[:3], *kernels.lstm_backward(np.ones_like(result.y), result.saved)[:6]:
        assert np.isfinite(array).all()
        assert not ((array != 0) & (abs(array) < np.finfo(np.float32).tiny)).any()


def test_a_nan_reaches_what_follows_it_and_nothing_else(dtype):
    problem = Problem("lstm", np.random.default_rng(2), dtype, 8, 5, 4, 9)
    problem.arrays["x"][3, 2, 1], expected = np.nan, np.zeros((8, 5, 9), bool)
    expected[3, 2:] = True
    np.testing.assert_array_equal(np.isnan(problem.forward().y), expected)


@pytest.mark.parametrize("batch", [1, 12])
def test_inference_memory_beyond_the_output_does_not_grow(batch, monkeypatch):
    def extra(steps):
        problem = Problem("gru", np.random.default_rng(3), np.float32, batch, steps, 32, 32, "row-major")
        out = np.empty((batch, steps, 32), np.float32)

        def run():
            monkeypatch.setattr(scratch, "arena", scratch._Arena())
            problem.forward(training=False, out=out)

        return peak_bytes(run)

    assert extra(9600) < 1.05 * extra(960)


def test_a_wide_layer_at_batch_one_works_in_a_forked_child():
    run_python("""
        import os, signal
        import numpy as np
        import hotloop
        from recurrences import Problem
        hotloop.set_num_threads(2)
        problem = Problem("lstm", np.random.default_rng(4), np.float32, 1, 20, 64, 1024)
        expected = problem.run()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if all(map(np.array_equal, problem.run(), expected)) else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_no_shape_or_option_causes_a_compile(caplog):
    rng = np.random.default_rng(5)
    for batch in 1, 2:
        Problem("gru", rng, np.float32, batch, 2, 3, 4, "row-major").run()
    with caplog.at_level(logging.INFO, "hotloop.compile"):
        for shape in (1, 1, 9, 300), (33, 7, 50, 21):
            Problem("gru", rng, np.float32, *shape, reverse=True, masked="reset", mask=np.ones(shape[:2])).run()
    assert not caplog.records


@pytest.mark.parametrize("time_major", [False, True])
def test_results_follow_the_memory_order_of_x(time_major):
    x, w = np.ones((4, 3, 2)).swapaxes(0, 1) if time_major else np.ones((3, 4, 2)), np.ones((2, 2))
    result = kernels.rnn(x, w, w)
    assert result.y.strides == kernels.rnn_backward(np.ones((3, 4, 2)), result.saved).dx.strides == x.strides


def test_the_gradient_of_a_projection_is_an_eighth():
    plain, projected = (
        Problem(kind, np.random.default_rng(6), np.float64, 3, 4, 5, 6) for kind in ("lstm", "projected")
    )
    saved = plain.forward().saved
    assert len(plain.backward(saved)) == 7
    assert plain.backward(saved, needs=[True] * 8, out=[None] * 8).dw_hr is None
    saved, dx = projected.forward().saved, np.empty((3, 4, 5))
    assert projected.backward(saved, needs=[True] + [False] * 6, out=[dx] + [None] * 6).dw_hr.shape == (5, 6)
    assert projected.backward(saved, needs=[True] * 7 + [False]).dw_hr is None


def test_an_absent_dy_counts_as_zeros():
    problem = Problem("lstm", np.random.default_rng(6), np.float64, 3, 4, 5, 6)
    saved = problem.forward().saved
    zeros, absent = (problem.backward(saved, dy=dy)[:6] for dy in (np.zeros((3, 4, 6)), None))
    assert all(map(np.array_equal, zeros, absent))


@pytest.mark.parametrize(
    ("kind", "changes", "error", "message"),
    [
        ("lstm", {"x": np.ones((2, 4))}, ValueError, r"x must have shape \(N, T, F\)"),
        ("lstm", {"w_hh": np.ones((15, 5))}, ValueError, r"w_hh must have shape \(4 \* H, H\).*\(15, 5\)"),
        ("lstm", {"w_ih": np.ones((20, 5))}, ValueError, r"w_ih must have shape \(20, 4\).*\(20, 5\)"),
        ("lstm", {"w_ih": np.ones((20, 4), np.float32)}, TypeError, "w_ih.*float64.*float32"),
        ("projected", {"w_hr": np.ones(5)}, ValueError, r"w_hr must have shape \(P, H\).*\(5,\)"),
        ("projected", {"w_hr": np.ones((3, 5))}, ValueError, r"w_hh must have shape \(20, 3\).*\(20, 4\)"),
        ("projected", {"h0": np.ones((2, 5))}, ValueError, r"h0.*\(2, 4\)"),
        ("lstm", {"bias": np.ones(5)}, ValueError, r"bias.*\(20,\).*\(5,\)"),
        ("lstm", {"c0": np.ones((1, 2, 5))}, ValueError, r"c0.*\(2, 5\)"),
        ("lstm", {"peephole": np.ones(15)}, ValueError, r"peephole.*\(3, 5\)"),
        ("lstm", {"mask": np.ones((3, 2))}, ValueError, r"mask must have shape \(2, 3\)"),
        ("lstm", {"mask": np.full((2, 3), 0.5)}, ValueError, "mask must hold only 0 and 1, got 0.5"),
        ("lstm", {"masked": "skip"}, ValueError, "masked.*'skip'"),
        ("lstm", {"gate_activation": "hard"}, ValueError, "gate_activation.*'hard'"),
        ("gru", {"reverse": "yes"}, TypeError, "reverse.*'yes'"),
        ("gru", {"out": np.ones((2, 3, 4))}, ValueError, r"out.*\(2, 3, 5\)"),
        ("layer-norm", {"eps": -1}, ValueError, "eps.*-1"),
        ("custom", {"params": None}, TypeError, r"params must be given.*\(2, 5\)"),
        ("custom", {"state0": [np.ones((2, 5))]}, ValueError, "state0 must have 2 entries"),
        ("custom", {"cell": len}, TypeError, "decorated with @kernels.cell"),
    ],
)
def test_bad_arguments_are_named(kind, changes, error, message):
    with pytest.raises(error, match=message):
        Problem(kind, np.random.default_rng(7), np.float64, 2, 3, 4, 5).forward(**changes)


def test_a_backward_function_takes_only_what_its_own_forward_function_saved():
    problem = Problem("gru", np.random.default_rng(8), np.float64, 2, 3, 4, 5)
    dy, saved = problem.upstream["dy"], problem.forward().saved
    with pytest.raises(TypeError, match="training=False"):
        kernels.gru_backward(dy, problem.forward(training=False).saved)
    with pytest.raises(TypeError, match=r"call of lstm.*what gru saved"):
        kernels.lstm_backward(dy, saved)
    with pytest.raises(ValueError, match=r"dy.*\(2, 3, 5\)"):
        kernels.gru_backward(dy[:, 1:], saved)
    with pytest.raises(ValueError, match="memory"):
        kernels.gru_backward(dy, saved, out=(problem.arrays["x"], *[None] * 5))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, r, h, s, p: (x[0] if x[0] > 0 else h, s), r"in line \d+, `.*x\[0\] if x.*cannot branch"),
        (lambda x, r, h, s, p: (math.tanh(x[0]), s), "hotloop.kernels.math"),
        (lambda x, r, h, s, p: (np.tanh(x[0]), s), "hotloop.kernels.math"),
        (lambda x, r, h, s, p: (x[1], s), "gates=1.*index out of range"),
        (lambda x, r, h, s, p: m.tanh(x[0]), r"must return \(value, \(value,\)\).*got value"),
        (lambda x, r, h: (h, ()), r"takes \(x, r, h, state, p\)"),
    ],
)
def test_a_cell_that_cannot_be_compiled_is_refused_in_its_own_terms(step, message):
    with pytest.raises(TypeError, match=message):
        kernels.recurrent(kernels.cell(states=1)(step), np.ones((1, 1, 1)), np.ones((1, 1)), np.ones((1, 1)))


def test_a_cell_tells_its_sizes_and_refuses_wrong_ones():
    assert (odd_cell.gates, odd_cell.states, odd_cell.params) == (3, 2, 2)
    for sizes in {"gates": 0}, {"states": -1}, {"params": 33}:
        with pytest.raises(ValueError, match=next(iter(sizes))):
            kernels.cell(**sizes)
    with pytest.raises(TypeError, match="with parentheses"):
        kernels.cell(len)
