import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, place, with_gradients

from hotloop import kernels
from hotloop.kernels import reference

SHAPES = [(1, 1), (5, 3), (300, 10), (7, 16), (9, 33), (3, 5000), (2, 5, 4, 3)]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_cross_entropy_agrees_with_pytorch_and_the_reference(shape, soft, reduction, dtype):
    rng = np.random.default_rng(shape)
    logits, rows = normal(rng, dtype, *shape, scale=3), shape[:1] + shape[2:]
    classes = rng.integers(shape[1], size=rows).astype(rng.choice([np.int64, np.int32, np.uint16]))
    labels = place((rng.random(shape) / shape[1]).astype(dtype) if soft else classes, rng)  # not summing to 1
    dloss = normal(rng, dtype, *rows * (reduction == "none"))

    class_weights = place(rng.random(shape[1]).astype(dtype), rng) if reduction != "mean" else None
    options = {"class_weights": class_weights, "reduction": reduction}

    def both():
        gradients = kernels.softmax_cross_entropy_backward(logits, labels, dloss=dloss, **options)
        assert (gradients.dlabels is None) == (not soft)
        return kernels.softmax_cross_entropy(logits, labels, **options), *gradients[: 1 + soft]

    tx, target = leaves(logits, labels)
    weight = None if class_weights is None else leaves(class_weights)[0].detach()
    value = F.cross_entropy(tx, target if soft else target.long(), weight, reduction=reduction)
    ours = on_any_threads(both)
    for actual, expected in zip(ours, with_gradients(value, [tx, target][: 1 + soft], dloss), strict=True):
        assert_close(actual, expected, dtype, ulps=16)
    assert_close(ours[0], reference.softmax_cross_entropy(logits, labels, **options), dtype, ulps=16)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", SHAPES)
def test_softmax_agrees_with_pytorch_and_the_reference(shape, axis, dtype):
    rng = np.random.default_rng(shape)
    x, dy = normal(rng, dtype, *shape, scale=3), normal(rng, dtype, *shape)
    ours = on_any_threads(lambda: (y := kernels.softmax(x, axis=axis), kernels.softmax_backward(dy, y, axis=axis).dx))
    (tx,) = leaves(x)
    y = reference.softmax(x, axis=axis)
    for oracle in with_gradients(tx.softmax(axis), [tx], dy), (y, reference.softmax_backward(dy, y, axis=axis)):
        for actual, expected in zip(ours, oracle, strict=True):
            assert_close(actual, expected, dtype, ulps=16)


def test_gradients_agree_with_finite_differences():
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 6, 11))
    for labels in rng.integers(11, size=6), rng.random((6, 11)):
        gradient = kernels.softmax_cross_entropy_backward(x, labels).dpredictions
        assert_gradient(lambda labels=labels: kernels.softmax_cross_entropy(x, labels), x, gradient, rng)
    assert_gradient(
        lambda: (kernels.softmax(x) * dy).sum(), x, kernels.softmax_backward(dy, kernels.softmax(x)).dx, rng
    )


@pytest.mark.parametrize("one_hot", [False, True])
def test_extreme_logits(one_hot, dtype):
    logits = np.array([[1e30, 0, -1e30], [0, -np.inf, 0], [0, np.nan, 0], [0, -np.inf, 0]], dtype)
    classes = np.array([1, 0, 0, 1])
    labels = np.eye(3, dtype=dtype)[classes] if one_hot else classes
    losses = kernels.softmax_cross_entropy(logits, labels, reduction="none")
    np.testing.assert_allclose(losses, [1e30, np.log(2), np.nan, np.inf], rtol=1e-6)
    gradient = kernels.softmax_cross_entropy_backward(logits, labels, reduction="sum").dpredictions
    np.testing.assert_array_equal(gradient, [[1, -1, 0], [-0.5, 0, 0.5], [np.nan] * 3, [0.5, -1, 0.5]])


def test_an_empty_batch_has_no_loss(dtype):
    logits, labels = np.ones((0, 4), dtype), np.zeros(0, int)
    assert kernels.softmax_cross_entropy(logits, labels) == 0
    assert kernels.softmax_cross_entropy_backward(logits, labels).dpredictions.shape == (0, 4)


def test_given_outputs(dtype):
    rng = np.random.default_rng(0)
    logits, labels, out = normal(rng, dtype, 6, 5), rng.integers(5, size=6), normal(rng, dtype, 6, 5)
    expected = out + (reference.softmax(logits) - np.eye(5)[labels]) * 3 / 6
    kernels.softmax_cross_entropy_backward(logits, labels, dloss=3, out=(out, None, None), accumulate=True)
    assert_close(out, expected, dtype)
    kernels.softmax_cross_entropy(logits, labels, reduction="none", out=out[:, 2])
    assert_close(out[:, 2], reference.softmax_cross_entropy(logits, labels, reduction="none"), dtype)
