"""The time loop on 16-bit arrays, and on narrow snapshots under float32 activations."""

import numpy as np
import pytest
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from recurrences import KINDS, Problem, random_mask
from support import assert_close, normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference

pytestmark = pytest.mark.cpu
ULPS = 64  # of float32: a step's roundings go through all the later steps


def check(problem):
    for ours, theirs in zip(results := on_any_threads(problem.run), problem.expected(), strict=True):
        assert_rounded(ours, theirs, problem.dtype, ULPS)
    np.testing.assert_array_equal(*exact(problem.forward(training=False).y, results[0]))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients_are_rounded_once(kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    batch, steps = (1, 2, 3, 7, 8, 25)[seed], int(rng.integers(1, 8))
    features, hidden = rng.choice([1, 2, 5, 6, 7, 8, 15, 16, 17, 31, 33, 48, 65, 70], 2).tolist()
    options = {"reverse": seed % 4 > 1, "masked": rng.choice(["carry", "reset"]).item()}
    if rng.random() < 0.6:
        options["mask"] = place(random_mask(rng, batch, steps), rng)
    check(Problem(kind, rng, BFLOAT16, batch, steps, features, hidden, **options))


@pytest.mark.parametrize(
    ("batch", "steps", "features", "hidden"),
    [
        pytest.param(1, 9, 9, 401, id="one sequence, blocks of units"),
        pytest.param(1, 1, 530, 150, id="one step"),
        pytest.param(23, 1, 130, 71, id="one step of many sequences"),
        pytest.param(2, 3, 64, 301, id="a few steps"),
        pytest.param(50, 6, 5, 299, id="groups and blocks"),
        pytest.param(1, 110, 4, 10, id="chunks of steps"),
        pytest.param(9, 45, 40, 9, id="helpers and segments"),
        pytest.param(530, 3, 40, 19, id="slices of the weight gradients"),
        pytest.param(4, 9, 1100, 12, id="blocks of features"),
    ],
)
@pytest.mark.parametrize("kind", ["projected", "reset-before"])
def test_each_split_of_the_work(kind, batch, steps, features, hidden):
    rng = np.random.default_rng(hidden)
    mask = random_mask(rng, batch, steps) if batch > 1 else None
    check(Problem(kind, rng, BFLOAT16, batch, steps, features, hidden, "row-major", mask=mask))


@pytest.mark.parametrize("steps", [2, 9])
def test_added_gradients_are_rounded_once(steps):
    rng = np.random.default_rng(steps)
    problem = Problem("projected", rng, BFLOAT16, 4, steps, 7, 10, mask=random_mask(rng, 4, steps))
    outs = [None if i == 2 else normal(rng, BFLOAT16, *array.shape) for i, array in enumerate(problem.arrays.values())]
    before = exact(*outs)
    gradients = problem.backward(problem.forward().saved, out=outs, accumulate=True)
    for ours, theirs, out, start in zip(gradients, problem.expected()[3:], outs, before, strict=True):
        assert out is None or ours is out
        assert_rounded(ours, theirs.numpy() + (0 if out is None else start), BFLOAT16, ULPS)


@pytest.mark.parametrize("steps", [2, 9])
def test_absent_operands_and_gradients_that_are_not_needed(steps):
    rng = np.random.default_rng(steps)
    problem = Problem("lstm", rng, BFLOAT16, 3, steps, 5, 11)
    for array in *(problem.arrays[name] for name in ("bias", "h0", "c0")), problem.upstream["dy"]:
        array[...] = 0
    expected, y = problem.expected(), normal(rng, BFLOAT16, 3, steps, 11, layout="scrambled")
    saved = problem.forward(bias=None, h0=None, c0=None, out=y).saved
    assert_rounded(y, expected[0], BFLOAT16, ULPS)
    for place_of_gradient, gradient in enumerate(expected[3:]):
        needs, out = [i == place_of_gradient for i in range(7)], normal(rng, BFLOAT16, *gradient.shape)
        problem.backward(saved, dy=None, needs=needs, out=[out if needed else None for needed in needs])
        assert_rounded(out, gradient, BFLOAT16, ULPS)


def test_a_float16_output_overflows_but_the_state_does_not():
    x, one = np.float16([60000, 60000, -60000, 1, np.nan]).reshape(1, 5, 1), np.ones((1, 1), np.float16)
    y = kernels.rnn(x, one, one, activation="relu", training=False).y
    assert y.dtype == FLOAT16
    np.testing.assert_array_equal(y.ravel(), [60000, np.inf, 60000, 60000, np.nan])


def kept(w, dtype):
    """The values that a snapshot of some weights should hold."""
    if dtype != "int8":
        return exact(w.astype({"bfloat16": BFLOAT16, "float16": FLOAT16, None: w.dtype}[dtype]))[0]
    scales = np.abs(w).max(1, keepdims=True) / np.float32(127)
    return np.rint(w / scales).astype(np.float64) * scales


@pytest.mark.parametrize(
    ("batch", "steps", "features", "hidden"), [(1, 1, 530, 150), (1, 30, 9, 301), (5, 2, 21, 37), (26, 9, 3, 70)]
)
@pytest.mark.parametrize(
    ("kind", "dtypes"),
    [
        ("lstm", ("int8", "int8")),
        ("projected", ("bfloat16", None, "int8")),
        ("reset-before", ("int8", "bfloat16")),
        ("reset-before", (None, "int8")),
        ("layer-norm", ("float16", "int8")),
    ],
)
def test_narrow_snapshots_under_float32_activations(kind, dtypes, batch, steps, features, hidden):
    rng = np.random.default_rng(hidden)
    mask = random_mask(rng, batch, steps) if batch > 1 else None
    problem = Problem(kind, rng, np.float32, batch, steps, features, hidden, "row-major", mask=mask)
    snapshots, defined = {}, dict(zip(problem.arrays, exact(*problem.arrays.values()), strict=True))
    for name, dtype in zip(("w_ih", "w_hh", "w_hr"), dtypes, strict=False):
        w = problem.arrays[name]
        w *= rng.uniform(0.2, 1.2, (len(w), 1))  # so that each row has a scale of its own
        snapshots[name], defined[name] = kernels.pack(w, dtype=dtype) if dtype else w, kept(w, dtype)
    results = on_any_threads(lambda: problem.forward(**snapshots, training=False)[:-1])
    for ours, theirs in zip(results, problem.forward(reference, **defined), strict=False):
        assert_close(ours, theirs, np.float32, ULPS)


@pytest.mark.parametrize("batch", [1, 25])
def test_snapshots_of_16_bit_weights_change_no_bit(batch):
    problem = Problem("projected", np.random.default_rng(batch), BFLOAT16, batch, 5, 21, 37)
    snapshots = {name: kernels.pack(w) for name, w in problem.arrays.items() if name.startswith("w_")}
    assert [a.tobytes() for a in problem.run(**snapshots)] == [a.tobytes() for a in problem.run()]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_backward_pass_refuses_a_narrow_snapshot(dtype):
    problem = Problem("lstm", np.random.default_rng(0), np.float32, 2, 4, 3, 5)
    saved = problem.forward(w_hh=kernels.pack(problem.arrays["w_hh"], dtype=dtype)).saved
    with pytest.raises(TypeError, match=f"w_hh must be float32 for a backward pass.*{dtype}"):
        problem.backward(saved)


@pytest.mark.parametrize("name", ["w_ih", "w_hh", "b_hh", "h0", "state0", "params"])
def test_mixed_dtypes_are_refused_by_name(name):
    problem = Problem("custom", np.random.default_rng(0), BFLOAT16, 2, 4, 3, 5)
    with pytest.raises(TypeError, match=f"{name}.*bfloat16.*float32"):
        problem.forward(**{name: problem.arrays[name].astype(np.float32)})
