"""The losses on 16-bit arrays."""

import numpy as np
import pytest
import torch
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.ops.loss import REDUCTIONS

pytestmark = pytest.mark.cpu


def weights_and_dloss(rng, unreduced, reduction):
    """Weights that are broadcast along some axes and have some zeros, and an incoming gradient like the loss."""
    weights = rng.uniform(0.5, 2, [rng.choice([n, n, 1]) for n in unreduced])
    weights = np.where(rng.random(weights.shape) < 0.2, 0, weights).astype(BFLOAT16)
    return place(weights, rng), normal(rng, BFLOAT16, *unreduced * (reduction == "none"))


def assert_each_rounded(ours, expected, half=BFLOAT16):
    """The float32 error of each result is taken relative to its own largest value, since a mean's gradient is small."""
    for actual, wanted in zip(ours, expected, strict=True):
        assert_rounded(actual, wanted, half, ulps=256, scale=np.abs(wanted).max(initial=0))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (9, 33), (2, 5, 4, 3), (37, 1001), (0, 3)], ids=str)
def test_an_element_wise_loss(shape, reduction):
    rng = np.random.default_rng([*shape, len(reduction)])
    a, y = (normal(rng, BFLOAT16, *shape) for _ in range(2))
    weights, dloss = weights_and_dloss(rng, shape, reduction)
    for given in (a, y, weights), (a, y):
        (value,) = on_any_threads(lambda: (kernels.huber_loss(*given, reduction=reduction),))  # noqa: B023
        assert_each_rounded([value], [reference.huber_loss(*exact(*given), reduction=reduction)])
        ours = kernels.huber_loss_backward(*given, reduction=reduction, dloss=dloss)
        expected = reference.huber_loss_backward(*exact(*given), reduction=reduction, dloss=exact(dloss)[0])
        assert_each_rounded(ours[:2], expected[:2])
        assert_rounded(ours.dweights, expected[2], BFLOAT16, ulps=256)


@pytest.mark.parametrize(
    ("name", "columns", "options"),
    [
        ("mcxent", (33, 33), {"from_logits": True}),
        ("mcxent", (1100, 0), {"from_logits": True}),  # class numbers
        ("fmeasure", (2, 2), {"beta": 2}),
        ("mixture_density", (5 * 13, 11), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_row_wise_loss(name, columns, options, reduction):
    """The gradients are compared with those in float64, which test_loss.py checks by finite differences."""
    rng, options = np.random.default_rng([*columns, len(reduction)]), {**options, "reduction": reduction}
    a, y = (place(rng.uniform(0.1, 0.9, (45, n)).astype(BFLOAT16), rng) for n in columns)
    y = y if y.size else rng.integers(columns[0], size=len(a))
    weights, dloss = weights_and_dloss(rng, () if name == "fmeasure" else (len(a),), reduction)
    narrow = {"class_weights": rng.uniform(0.5, 2, columns[0]).astype(BFLOAT16)} if name == "mcxent" else {}
    wide = dict(zip(narrow, exact(*narrow.values()), strict=True))
    arrays = [exact(array)[0] if array.dtype == BFLOAT16 else array for array in (a, y, weights)]
    value = kernels.loss(name, a, y, weights, **options, **narrow)
    assert_each_rounded([value], [reference.loss(name, *arrays, **options, **wide)])
    ours = kernels.loss_backward(name, a, y, weights, dloss=dloss, **options, **narrow)
    expected = kernels.loss_backward(name, *arrays, dloss=exact(dloss)[0], **options, **wide)
    assert_each_rounded(ours[: 1 + (y.ndim > 1)], expected[: 1 + (y.ndim > 1)])
    assert_rounded(ours.dweights, expected.dweights, BFLOAT16, ulps=256)


def test_accumulated_gradients_are_rounded_once():
    rng = np.random.default_rng(0)
    a, y, weights, *outs = (normal(rng, BFLOAT16, 30, 70) for _ in range(6))
    gradients = reference.huber_loss_backward(*exact(a, y, weights), reduction="sum")
    expected = [old + gradient for old, gradient in zip(exact(*outs), gradients, strict=True)]
    kernels.huber_loss_backward(a, y, weights, reduction="sum", out=outs, accumulate=True)
    assert_each_rounded(outs, expected)


def test_float16_rounds_neither_the_sum_nor_a_scalar_weight():
    a, y = np.full(100_000, 3, FLOAT16), np.zeros(100_000, FLOAT16)
    assert kernels.huber_loss(a, y, 1.0, reduction="sum") == np.inf
    assert kernels.huber_loss(a, y, 1.0, reduction="mean") == 2.5
    assert kernels.huber_loss(a, y, 1e-9, reduction="sum") == np.float16(2.5e-4)


def test_dloss_may_be_a_bfloat16_scalar_or_tensor():
    a, y = np.ones(2, BFLOAT16), np.zeros(2, BFLOAT16)
    for dloss in BFLOAT16.type(-3), torch.tensor(-3, dtype=torch.bfloat16):
        assert kernels.huber_loss_backward(a, y, dloss=dloss).dpredictions.tolist() == [-1.5, -1.5]


def test_a_zero_weight_hides_a_nan():
    a, y = np.array([[1, 3], [np.nan, np.inf]], BFLOAT16), np.zeros((2, 2), BFLOAT16)
    weights = np.array([[1], [0]], BFLOAT16)
    assert kernels.huber_loss(a, y, weights) == 1.5
    assert np.isnan(kernels.huber_loss(a, y))
    assert kernels.huber_loss_backward(a, y, weights).dpredictions.tolist() == [[0.5, 0.5], [0, 0]]


def test_mixed_dtypes_are_refused_by_name():
    a, wide = np.ones((2, 3), BFLOAT16), np.ones((2, 3), np.float32)
    for name, call in {
        "labels": lambda: kernels.softmax_cross_entropy(a, wide),
        "weights": lambda: kernels.huber_loss(a, a, wide),
        "class_weights": lambda: kernels.softmax_cross_entropy(a, a, class_weights=wide[0]),
        "dloss": lambda: kernels.huber_loss_backward(a, a, reduction="none", dloss=wide),
        "out": lambda: kernels.huber_loss(a, a, out=np.ones((), np.float32)),
    }.items():
        with pytest.raises(TypeError, match=f"{name} must be bfloat16 like the other arrays, got float32"):
            call()
