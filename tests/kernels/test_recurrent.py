"""The time loop: every cell, at sizes round each tile edge and in each way of splitting the work."""

import numpy as np
import pytest
from recurrences import KINDS, Problem, random_mask
from support import assert_close, assert_gradient, on_any_threads, place

import hotloop
from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.cpu.recurrent import passes as recurrent_passes


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_match_autograd(kind, dtype, seed):
    rng = np.random.default_rng(seed)
    batch, steps = (1, 2, 3, 7, 8, 13)[seed % 6], int(rng.integers(1, 8))
    features, hidden = rng.choice([1, 2, 5, 6, 7, 8, 15, 16, 17, 31, 33, 48, 65, 70], 2).tolist()
    options = {"reverse": seed % 4 > 1, "masked": rng.choice(["carry", "reset"]).item()}
    if rng.random() < 0.6:
        options["mask"] = place(random_mask(rng, batch, steps), rng)
    problem = Problem(kind, rng, dtype, batch, steps, features, hidden, **options)
    results = on_any_threads(problem.run)
    problem.check(results)
    inferred = problem.forward(training=False)
    assert inferred.saved is None
    for ours, trained, defined in zip(inferred[:-1], results, problem.forward(reference), strict=False):
        np.testing.assert_array_equal(ours, trained)
        assert_close(ours, defined, dtype, ulps=64)


@pytest.mark.parametrize(
    ("batch", "steps", "features", "hidden"),
    [
        pytest.param(1, 9, 9, 301, id="one sequence, blocks of units"),
        pytest.param(1, 1, 530, 150, id="one step"),
        pytest.param(5, 9, 20, 300, id="blocks of units"),
        pytest.param(50, 6, 5, 299, id="groups and blocks"),
        pytest.param(201, 2, 3, 9, id="more groups than threads"),
        pytest.param(1, 110, 4, 10, id="chunks of steps"),
        pytest.param(9, 45, 40, 9, id="helpers and waves"),
        pytest.param(530, 3, 40, 19, id="slices of the weight gradients"),
        pytest.param(6, 23, 1900, 95, id="weights too large for waves"),
        pytest.param(4, 9, 1100, 12, id="blocks of features"),
    ],
)
@pytest.mark.parametrize("kind", ["peephole", "projected", "gru", "reset-before", "layer-norm"])
def test_each_split_of_the_work_gives_the_same_right_bits(kind, dtype, batch, steps, features, hidden):
    rng = np.random.default_rng(hidden)
    mask = random_mask(rng, batch, steps) if batch > 1 else None
    problem = Problem(
        kind, rng, dtype, batch, steps, features, hidden, mask=mask, masked=("carry", "reset")[hidden % 2]
    )
    problem.check(on_any_threads(problem.run))


@pytest.mark.cpu
def test_the_splits_above_are_reached(monkeypatch):
    plans, complete = [], recurrent_passes._complete
    monkeypatch.setattr(
        recurrent_passes, "_complete", lambda f, plan, task: complete(f, plan, task) or plans.append(plan)
    )
    hotloop.set_num_threads(15)
    for shape in (1, 9, 9, 301), (50, 6, 5, 299), (9, 45, 40, 9), (530, 3, 40, 19), (6, 23, 1900, 95):
        Problem("gru", np.random.default_rng(0), np.float64, *shape).run()
    (single, both, helped, *_), (single_back, _, segmented, sliced, large) = plans[::2], plans[1::2]
    assert min(single.loop.blocks, single_back.loop.blocks, both.loop.blocks, both.loop.groups) > 1
    assert helped.helpers > 0
    assert min(segmented.segments, sliced.slices, large.segment) > 1


@pytest.mark.parametrize("steps", [2, 9])
@pytest.mark.parametrize(("hidden", "outputs"), [(90, 1), (5, 77), (280, 290)])
def test_a_projection_of_any_width(dtype, steps, hidden, outputs):
    rng = np.random.default_rng(steps)
    problem = Problem("projected", rng, dtype, 4, steps, 3, hidden, outputs=outputs, mask=random_mask(rng, 4, steps))
    problem.check(on_any_threads(problem.run))


@pytest.mark.parametrize(
    ("batch", "steps", "features", "hidden"),
    [(1, 1, 530, 150), (2, 3, 7, 301), (4, 2, 33, 3), (5, 1, 1, 1), (23, 1, 130, 71), (3, 3, 64, 16)],
)
@pytest.mark.parametrize("kind", ["projected", "reset-before", "layer-norm"])
def test_a_few_steps_on_weights_that_are_not_packed(kind, dtype, batch, steps, features, hidden):
    rng = np.random.default_rng(hidden)
    mask = random_mask(rng, batch, steps) if batch > 2 else None
    problem = Problem(kind, rng, dtype, batch, steps, features, hidden, "row-major", mask=mask, reverse=batch == 3)
    results = on_any_threads(problem.run)
    problem.check(results)
    np.testing.assert_array_equal(problem.forward(training=False).y, results[0])
    assert_close(problem.forward(w_hh=kernels.pack(problem.arrays["w_hh"])).y, results[0], dtype, ulps=64)


@pytest.mark.parametrize("steps", [2, 9])
def test_gradients_match_finite_differences(kind, steps):
    rng = np.random.default_rng(1)
    problem = Problem(kind, rng, np.float64, 4, steps, 3, 5, mask=random_mask(rng, 4, steps))
    gradients = problem.backward(problem.forward().saved)
    for array, gradient in zip(problem.arrays.values(), gradients, strict=False):
        assert_gradient(problem.loss, array, gradient, rng, probes=3)


@pytest.mark.parametrize("masked", ["carry", "reset"])
@pytest.mark.parametrize("steps", [2, 9])
def test_nan_under_the_mask_changes_nothing(kind, dtype, masked, steps):
    rng = np.random.default_rng(2)
    mask = random_mask(rng, 9, steps)
    problem = Problem(kind, rng, dtype, 9, steps, 5, 11, mask=mask, masked=masked)
    clean = problem.run()
    problem.arrays["x"][~mask], problem.upstream["dy"][~mask] = np.nan, np.inf
    for before, after in zip(clean, problem.run(), strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (3, 0), (1, 0), (0, 0)])
def test_no_sequences_or_no_steps(kind, dtype, batch, steps):
    problem = Problem(kind, np.random.default_rng(3), dtype, batch, steps, 4, 9)
    result = problem.forward()
    gradients = problem.backward(result.saved)
    assert result.y.shape == (batch, steps, problem.outputs)
    np.testing.assert_array_equal(result.h, problem.arrays["h0"])
    np.testing.assert_array_equal(gradients.dh0, problem.upstream["dh"])
    for name, array in problem.arrays.items():
        assert getattr(gradients, f"d{name}").shape == array.shape
        assert name.endswith("0") or not getattr(gradients, f"d{name}").any()


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("kind", ["lstm", "projected", "reset-before"])
def test_stepping_with_packed_weights_gives_the_bits_of_one_call(kind, dtype, batch):
    problem = Problem(kind, np.random.default_rng(4), dtype, batch, 4, 21, 37)
    whole, arrays = problem.run(), dict(problem.arrays)
    packed = {name: kernels.pack(arrays[name]) for name in arrays if name.startswith("w_")}
    for some in packed, {"w_hh": packed["w_hh"]}, {"w_ih": packed["w_ih"]}:
        for ours, theirs in zip(problem.run(**some), whole, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    arrays["w_ih"][...] = arrays["w_hh"][...] = np.nan
    states = {}
    for t in range(4):
        y, *last, _ = problem.forward(x=arrays["x"][:, t : t + 1], training=False, **packed, **states)
        states = dict(zip(("h0", "c0"), last, strict=False))
        np.testing.assert_array_equal(y[:, 0], whole[0][:, t])
        for snapshot in packed.values():  # so that packing again would show
            if snapshot._forms:
                snapshot._weights = np.full_like(snapshot._weights, np.nan)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_out_and_needs(kind, dtype, accumulate, seed):
    rng = np.random.default_rng(seed)
    steps = 2 if seed else 9
    problem = Problem(kind, rng, dtype, 4, steps, 7, 10, mask=random_mask(rng, 4, steps), reverse=seed == 1)
    plain, out = problem.forward(), place(np.full((4, steps, problem.outputs), np.nan, dtype), rng)
    assert problem.forward(out=out).y is out
    np.testing.assert_array_equal(out, plain.y)
    gradients = problem.backward(plain.saved)
    needs = [g is not None and rng.random() < 0.6 for g in gradients]
    start = 1 if accumulate else np.nan
    outs = [place(np.full_like(g, start), rng) if need else None for g, need in zip(gradients, needs, strict=True)]
    results = problem.backward(plain.saved, needs=needs, out=outs, accumulate=accumulate)
    for result, given, gradient in zip(results, outs, gradients, strict=True):
        assert result is given
        if given is not None:
            np.testing.assert_array_equal(given, gradient + 1 if accumulate else gradient)
