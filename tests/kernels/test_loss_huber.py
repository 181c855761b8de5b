"""Huber's loss, and with it the weights and reductions that all losses share."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_close,
    assert_gradient,
    leaves,
    normal,
    on_any_threads,
    outside_vectors,
    place,
    with_gradients,
)

from hotloop import kernels
from hotloop.kernels import reference

REDUCTIONS = "none", "sum", "mean", "mean_by_weight", "mean_by_nonzero_weight_count"
SHAPES = [(), (1,), (7,), (16,), (33,), (2, 3, 4), (5, 1, 9), (3, 2, 4, 5, 2), (9000, 3), (3, 9000), (70, 9, 65)]
INF, NAN = np.inf, np.nan


def everything(module, *arrays, dloss=1.0, **options):
    return module.huber_loss(*arrays, **options), *module.huber_loss_backward(*arrays, dloss=dloss, **options)


@pytest.mark.parametrize("case", outside_vectors("huber_nd4j.json"))
def test_nd4j_vectors(case, dtype):
    arrays = [np.array(case[key], dtype) for key in ("predictions", "labels", "weights")]
    actual = kernels.huber_loss(*arrays, delta=case["delta"], reduction=case["reduction"])
    np.testing.assert_allclose(actual, case["expected"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_agrees_with_pytorch_and_the_reference_for_each_broadcast(shape, reduction, dtype):
    rng = np.random.default_rng([*shape, len(reduction)])
    patterns = list(itertools.product(*[(n, 1) for n in shape]))
    for small in None, (), (1, 1), *[patterns[i] for i in rng.permutation(len(patterns))[:8]]:
        a, y = normal(rng, dtype, *shape), normal(rng, dtype, *shape)
        w = np.ones(()) if small is None else rng.uniform(0.5, 2, small) * rng.choice([0, 1, 1, 1, 1], small)
        w = place(np.asarray(w, dtype), rng)
        dloss = normal(rng, dtype, *shape * (reduction == "none"))
        arrays, options = (a, y, None if small is None else w), {"delta": 0.7, "reduction": reduction, "dloss": dloss}

        ta, ty, tw = leaves(a, y, w)
        full = (tw.reshape(()) if w.size == 1 else tw).expand(shape).contiguous()
        value = full * F.huber_loss(ta, ty, delta=0.7, reduction="none")
        divisor = {"mean": a.size, "mean_by_weight": full.sum(), REDUCTIONS[4]: full.count_nonzero()}.get(reduction, 1)
        value = value if reduction == "none" else value.sum() / divisor if divisor else value.sum() * 0
        ours = on_any_threads(lambda arrays=arrays, options=options: everything(kernels, *arrays, **options))
        for oracle in with_gradients(value, (ta, ty, tw), dloss), everything(reference, *arrays, **options):
            for actual, expected, terms in zip(ours, oracle, (1, 1, 1, a.size // w.size), strict=True):
                # Terms of either sign may cancel in dweights, and leave the error of their sum.
                assert_close(actual, expected, dtype, ulps=16 + terms**0.5)


@pytest.mark.parametrize("reduction", REDUCTIONS[1:])
@pytest.mark.parametrize("size", [1, 31, 70_001, 3_300_000])
def test_the_usual_call_gives_the_same_bits_as_any_other(size, reduction, dtype):
    rng = np.random.default_rng(size)
    a, y = (normal(rng, dtype, size, layout="row-major") for _ in range(2))
    options = {"delta": 0.5, "reduction": reduction}
    gradients = kernels.huber_loss_backward(a, y, dloss=3.0, needs=(True, False, False), **options)
    assert gradients[1:] == (None, None)
    assert np.array_equal(gradients.dpredictions, kernels.huber_loss_backward(a, y, dloss=3, **options)[0])
    assert kernels.huber_loss(a, y, **options) == kernels.huber_loss(a, y, out=np.empty((), dtype), **options)
    np.testing.assert_allclose(
        gradients[0], np.clip(a - y, -0.5, 0.5) * 3 / (1 if reduction == "sum" else size), rtol=1e-6
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("small", [(), (6, 1, 1), (1, 5, 3), (6, 5, 3)])
def test_gradients_agree_with_finite_differences(small, reduction):
    rng = np.random.default_rng(0)
    arrays = [*rng.standard_normal((2, 6, 5, 3)), np.array(rng.uniform(-0.5, 2, small))]
    dloss = np.array(rng.standard_normal((6, 5, 3) * (reduction == "none")))
    gradients = kernels.huber_loss_backward(*arrays, reduction=reduction, dloss=dloss)
    for array, gradient in zip(arrays, gradients, strict=True):
        assert_gradient(lambda: (kernels.huber_loss(*arrays, reduction=reduction) * dloss).sum(), array, gradient, rng)


@pytest.mark.parametrize("delta", [1.0, INF])
@pytest.mark.parametrize("error", [3, -3, INF, -INF, 1e30, NAN])
def test_extreme_errors_and_deltas_behave_as_in_pytorch(error, delta, dtype):
    a, y = np.array([error], dtype), np.zeros(1, dtype)
    ta = torch.tensor(a, requires_grad=True)
    (value := F.huber_loss(ta, torch.tensor(y), delta=delta)).backward()
    actual = everything(kernels, a, y, delta=delta)
    np.testing.assert_allclose([actual[0], actual[1][0], -actual[2][0]], [value.item(), *ta.grad, *ta.grad], rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "reduction"),
    [([0] * 6, REDUCTIONS[3]), ([0] * 6, REDUCTIONS[4]), ([0.1, 1e5, 0.7, -0.7, -0.1, -1e5], REDUCTIONS[3])],
)
def test_a_zero_divisor_gives_zeros(weights, reduction, dtype):
    a = np.array([1, 3, NAN, 2, 2, INF] * 5, dtype)
    results = everything(kernels, a, np.zeros_like(a), np.array(weights * 5, dtype), reduction=reduction)
    assert not any(result.any() for result in results)


def test_the_means_differ_in_their_divisors(dtype):
    arrays = np.array([[1, 3], [0, 0], [0, 2]], dtype)
    assert [kernels.huber_loss(*arrays, reduction=name) for name in REDUCTIONS[1:]] == [5, 2.5, 2.5, 5]
    assert kernels.huber_loss(*arrays[:2], 2) == 3


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weights", [[[0], [2]], [[0, 0], [2, 2]], 0])
def test_a_zero_weight_hides_nan_and_infinity(weights, reduction, dtype):
    a, w = np.array([[1, 2], [3, 4]], dtype), np.array(weights, dtype)
    clean = everything(kernels, a, np.array([[1, 2], [0, 0]], dtype), w, reduction=reduction)
    hidden = everything(kernels, a, np.array([[NAN, INF], [0, 0]], dtype), w, reduction=reduction)
    for actual, expected in zip(hidden, clean, strict=True):
        assert np.isfinite(actual).all()
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_empty_arrays(reduction, dtype):
    a = np.ones((0, 3), dtype)
    value, da, dy, dw = everything(kernels, a, a, np.ones((1, 3), dtype), reduction=reduction)
    assert (value.shape, da.shape, dy.shape) == (a.shape * (reduction == "none"), a.shape, a.shape)
    assert (value.sum(), dw.tolist()) == (0, [[0, 0, 0]])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3)))
def test_given_outputs(needs, accumulate, dtype):
    rng = np.random.default_rng(needs)
    arrays = [normal(rng, dtype, *shape) for shape in ((4, 5, 6), (4, 5, 6), (4, 1, 6))]
    out = [normal(rng, dtype, *a.shape) if needed else None for a, needed in zip(arrays, needs, strict=True)]
    before = [a if a is None else a * accumulate for a in out]
    results = kernels.huber_loss_backward(*arrays, needs=needs, out=out, accumulate=accumulate)
    for result, given, old, new in zip(results, out, before, reference.huber_loss_backward(*arrays), strict=True):
        assert result is given
        if given is not None:
            assert_close(given, old + new, dtype)


def test_results_follow_the_memory_order(dtype):
    a = normal(np.random.default_rng(0), dtype, 2, 3, 4, 5, layout="channels-last")
    assert {result.strides for result in everything(kernels, a, a, reduction="none")[:3]} == {a.strides}
