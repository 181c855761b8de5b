"""Element-wise formulas of several arrays, and PReLU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference


def formula(a, b, c, scale, f=m):
    return f.where(a > b, f.tanh(a * b), c) * scale + c * c


@pytest.mark.parametrize("seed", range(60))
def test_any_shapes_and_strides_agree_with_autograd(seed, dtype):
    rng = np.random.default_rng(seed)
    full = rng.choice([[1, 17, 40_000], [1, 5, 16, 300], [1, 2, 7, 33], [1, 2, 3, 9]][seed % 4], seed % 4 + 1)
    shapes = [np.where(rng.random(len(full)) < 0.3, 1, full)[rng.integers(2) * (i > 0) :] for i in range(3)]
    arrays = [normal(rng, dtype, *shape) for shape in shapes]
    dy = normal(rng, dtype, *np.broadcast_shapes(*map(tuple, shapes)))
    ours = on_any_threads(
        lambda: (kernels.elementwise(formula, *arrays, 0.5), *kernels.elementwise_backward(dy, formula, *arrays, 0.5))
    )
    inputs = leaves(*arrays, 0.5)
    for mine, theirs in zip(ours, with_gradients(formula(*inputs, f=torch), inputs, dy), strict=True):
        assert_close(mine, theirs, dtype, scale=8 * (dy.size / mine.size) ** 0.5)


def test_out_needs_and_accumulate(dtype):
    rng = np.random.default_rng(0)
    a, b, dy, out, db = (normal(rng, dtype, *shape) for shape in [(5, 19), (19,), (5, 19), (5, 19), (19,)])
    assert kernels.elementwise(lambda a, b: a * b, a, b, out=out) is out
    np.testing.assert_array_equal(out, a * b)
    expected, options = db + (a * dy).sum(0), {"needs": (False, True), "out": (None, db), "accumulate": True}
    assert kernels.elementwise_backward(dy, lambda a, b: a * b, a, b, **options)[0] is None
    assert_close(db, expected, dtype)


def test_empty_arrays_scalars_and_memory_order():
    assert kernels.elementwise(lambda a, b: a * b, np.ones((0, 3)), np.ones(3)).shape == (0, 3)
    assert not kernels.elementwise_backward(np.ones((0, 3)), lambda a, b: a * b, np.ones((0, 3)), np.ones(3))[1].any()
    assert kernels.elementwise(lambda a, b: a * b, np.array(2.0), 3) == 6
    images = np.ones((2, 4, 5, 3)).transpose(0, 3, 1, 2)
    assert kernels.elementwise(lambda a, b: a * b, np.ones((3, 1, 1)), images).strides == images.strides


@pytest.mark.cpu
def test_a_numpy_scalar_is_an_array_without_axes():
    x = np.arange(4, dtype=np.float32)
    for scale in x.max(), x.mean():  # the second call runs the first one's plan
        np.testing.assert_array_equal(kernels.elementwise(lambda a, b: a * b, x, scale), x * scale)
        assert kernels.elementwise_backward(x, lambda a, b: a * b, x, scale)[1] == 14


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.cpu
def test_broadcast_arrays_are_read_without_a_warning():
    a, b = np.broadcast_arrays(np.arange(3.0), np.arange(2.0)[:, None])
    np.testing.assert_array_equal(kernels.elementwise(lambda a, b: a * b, a, b), a * b)


@pytest.mark.parametrize("weight", [(1,), (5,), (5, 1, 7), (1, 3, 1), (5, 3, 7)])
def test_prelu(weight, dtype):
    rng = np.random.default_rng(1)
    x, dy, w = normal(rng, dtype, 4, 5, 3, 7), normal(rng, dtype, 4, 5, 3, 7), normal(rng, dtype, *weight)
    x[0, 0], inputs = 0, leaves(x, w)
    inputs[0].data[0, 0] = 0
    y = F.prelu(*inputs) if len(weight) == 1 else torch.where(inputs[0] > 0, inputs[0], inputs[0] * inputs[1])
    ours = kernels.prelu(x, w), *kernels.prelu_backward(dy, x, w)
    for mine, theirs in zip(ours, with_gradients(y, inputs, dy), strict=True):
        assert_close(mine, theirs, dtype)
    assert_close(ours[0], reference.prelu(x, w), dtype)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"must broadcast.*\(2, 3\), \(2,\)", lambda: kernels.elementwise(m.maximum, X, X[:, 0])),
        (TypeError, r"operands\[1\] must be float64", lambda: kernels.elementwise(m.maximum, X, X.astype("f4"))),
        (TypeError, "must include an array", lambda: kernels.elementwise(m.exp, 1.0)),
        (TypeError, "function of 2 values.*cannot branch", lambda: kernels.elementwise(max, X, X)),
        (TypeError, "function of 1 values", lambda: kernels.elementwise(lambda a: (a, a), X)),
        (ValueError, "out must not share memory", lambda: kernels.elementwise(m.exp, X, out=X)),
        (ValueError, "dy must have shape", lambda: kernels.elementwise_backward(X.T, m.exp, X)),
        (ValueError, r"weight must have shape \(C,\)", lambda: kernels.prelu(X, np.ones(2))),
    ],
)
def test_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
