import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close, assert_gradient, leaves, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference

LOGITS = {"from_logits": True}
CASES = [(name, {"beta": 2} if name == "fmeasure" else {}) for name in kernels.LOSSES]
CASES += [(name, LOGITS) for name in ("xent", "mcxent", "kl_divergence", "poisson")]
each_loss = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
INF, NAN = np.inf, np.nan


def operands(name, options, shape, rng):
    """Values that float32 holds exactly, within each loss's domain."""
    shape = (shape[0], 1 + shape[1] % 2) if name == "fmeasure" else shape
    positive = name in ("msle", "xent", "poisson", "mcxent", "kl_divergence", "fmeasure") and options != LOGITS
    a, y = rng.uniform(0.05, 0.95, shape) if positive else rng.standard_normal(shape), rng.uniform(0.1, 0.9, shape)
    if name == "mixture_density":
        width = min(shape[1], 11)
        a, y = rng.standard_normal((shape[0], (width + 2) * (1 + shape[1] % 19), *shape[2:])) / 2, y[:, :width]
    return [array.astype(np.float32).astype(np.float64) for array in (a, y)]


@each_loss
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (300, 16), (9, 33), (2, 700), (2, 5, 4, 3)], ids=str)
def test_values_and_gradients(name, options, shape, dtype):
    rng = np.random.default_rng(shape)
    a, y = operands(name, options, shape, rng)
    unreduced = reference.loss(name, a, y, reduction="none", **options).shape
    w = np.array(rng.integers(1, 9, [rng.choice([n, 1]) for n in unreduced]) / 4)
    reduction = rng.choice(["none", "sum", "mean", "mean_by_weight", "mean_by_nonzero_weight_count"])
    dloss = np.array(rng.integers(-8, 9, unreduced * (reduction == "none")) / 4 + 0.125)
    options = {**options, "reduction": str(reduction)}
    if name == "mcxent":
        options["class_weights"] = (rng.integers(4, size=shape[1]) / 2).astype(dtype)

    def both(kind):
        arrays = [place(array.astype(kind), np.random.default_rng(i)) for i, array in enumerate((a, y, w))]
        typed = {key: value.astype(kind) if key == "class_weights" else value for key, value in options.items()}
        return kernels.loss(name, *arrays, **typed), *kernels.loss_backward(
            name, *arrays, dloss=dloss.astype(kind), **typed
        )

    ours, value = on_any_threads(lambda: both(dtype)), reference.loss(name, a, y, w, **options)
    assert_close(ours[0], value, dtype)
    if dtype == np.float32:  # against float64, which the other half of these tests checks
        for actual, expected in zip(ours[1:], both(np.float64)[1:], strict=True):
            assert_close(actual, expected, dtype, ulps=64, scale=max(abs(expected).max(), abs(value).max(), 1))
        return
    size = max(abs(value).sum(), 1)  # differences of a large loss carry its rounding
    for array, gradient in zip((a, y, w), ours[1:], strict=True):
        objective = lambda: (reference.loss(name, a, y, w, **options) * dloss).sum() / size  # noqa: E731
        assert_gradient(objective, array, gradient / size, rng, probes=2)


@pytest.mark.parametrize(
    ("name", "options", "oracle"),
    [
        ("mse", {}, F.mse_loss),
        ("mae", {}, F.l1_loss),
        ("xent", {}, F.binary_cross_entropy),
        ("xent", LOGITS, F.binary_cross_entropy_with_logits),
        ("poisson", LOGITS, F.poisson_nll_loss),
        ("kl_divergence", LOGITS, lambda a, y: F.kl_div(a.log_softmax(1), y, reduction="batchmean")),
        ("cosine_proximity", {}, lambda a, y: -F.cosine_similarity(a, y).mean()),
    ],
)
def test_agrees_with_pytorch(name, options, oracle, dtype):
    a, y = (array.astype(dtype) for array in operands(name, options, (40, 21), np.random.default_rng(0)))
    ta, ty = leaves(a, y)
    (value := oracle(ta, ty)).backward()
    ours = kernels.loss(name, a, y, **options), *kernels.loss_backward(name, a, y, **options)[:2]
    for actual, expected in zip(ours, (value, ta.grad, ty.grad), strict=True):
        assert_close(actual, expected, dtype, scale=float(expected.detach().abs().max()))


@each_loss
def test_a_nan_shows_unless_its_weight_is_zero(name, options, dtype):
    a, y = (array.astype(dtype) for array in operands(name, options, (4, 11), np.random.default_rng(0)))
    a[2, -1] = NAN
    values = kernels.loss(name, a, y, reduction="none", **options)
    assert np.isnan(values).sum() == 1
    assert np.isnan(kernels.loss_backward(name, a, y, **options)[name == "wasserstein"][2, -1])
    w = np.array(~np.isnan(values), dtype)
    results = kernels.loss(name, a, y, w, **options), *kernels.loss_backward(name, a, y, w, **options)
    assert all(np.isfinite(result).all() for result in results)


@each_loss
def test_an_empty_batch_has_no_loss(name, options, dtype):
    a, y = (array.astype(dtype) for array in operands(name, options, (0, 3), np.random.default_rng(0)))
    assert kernels.loss(name, a, y, **options) == 0
    assert [g.shape for g in kernels.loss_backward(name, a, y, **options)] == [a.shape, y.shape, ()]


@pytest.mark.parametrize(
    ("name", "options", "a", "y", "value", "gradient"),
    [
        ("xent", LOGITS, [1e4, -1e4, INF, -INF], [0, 1, 1, 0], 2e4, [1, -1, 0, 0]),
        ("xent", LOGITS, [-50], [0], np.exp(-50), [np.exp(-50)]),
        ("xent", {}, [0, 1], [1, 0], -2 * np.log(1e-5), [0, 0]),
        ("kl_divergence", LOGITS, [1e4, 0, -INF], [0, 1, 0], 1e4, [1, -1, 0]),
        ("poisson", {}, [0], [0], 0, [1]),
        ("poisson", LOGITS, [-INF], [0], 0, [0]),
        ("hinge", {}, [1, -1], [1, 1], 2, [0, -1]),
        ("msle", {}, [INF], [1], INF, [NAN]),
        ("cosine_proximity", {}, [0, 0], [3, 4], 0, [-0.6e5, -0.8e5]),
        ("multilabel", {}, [1e4, 1e4 + 1, 3e4], [1, 0, 1], np.e / 2, [-np.e / 2, np.e / 2, 0]),
        ("multilabel", {}, [1, 2], [1, 1], 0, [0, 0]),
        ("fmeasure", {}, [0], [0], 0, [0]),
        (
            "mixture_density",
            {},
            [0, 0, 0, 0, 1e3, 1e25],
            [0],
            5e5 + np.log(8 * np.pi) / 2,
            [-0.5, 0.5, 1 - 1e6, 0, 1e3, 0],
        ),
    ],
)
def test_extreme_values(name, options, a, y, value, gradient, dtype):
    arrays, options = (np.array([a], dtype), np.array([y], dtype)), {**options, "reduction": "sum"}
    np.testing.assert_allclose(kernels.loss(name, *arrays, **options), value, rtol=1e-6)
    np.testing.assert_allclose(kernels.loss_backward(name, *arrays, **options)[0], [gradient], rtol=1e-6)


def test_a_label_of_zero_has_its_gradient(dtype):
    a, y = np.array([2.0], dtype), np.zeros(1, dtype)
    np.testing.assert_allclose(kernels.loss_backward("poisson", a, y).dlabels, -np.log(2), rtol=1e-6)


def test_a_class_is_found_in_any_part_of_a_long_row(dtype):
    rng, classes = np.random.default_rng(0), 100_003
    logits, class_weights = rng.normal(size=(4, classes)).astype(dtype), rng.uniform(1, 2, classes).astype(dtype)
    labels, options = np.array([0, 40_000, 77_777, classes - 1]), {"class_weights": class_weights, "reduction": "none"}
    slopes, rows = reference.softmax(logits), np.arange(4)
    losses = -np.log(slopes[rows, labels]) * class_weights[labels]
    slopes[rows, labels] -= 1
    assert_close(kernels.softmax_cross_entropy(logits, labels, **options), losses, dtype)
    dlogits = kernels.softmax_cross_entropy_backward(logits, labels, **options).dpredictions
    assert_close(dlogits, slopes * class_weights[labels, None], dtype)
