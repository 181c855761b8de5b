"""Each operation of the tape: its value against NumPy or its kernel, and its gradients by finite differences."""

import functools

import numpy as np
import pytest
from recurrences import odd_cell
from support import assert_close, assert_gradient

from hotloop import kernels
from hotloop import layers as L
from hotloop.layers import tape
from hotloop.layers.autodiff import recording
from hotloop.layers.tape import Variable

M, IMAGES, SEQUENCES = (3, 4), (2, 3, 5, 4), (2, 3, 4)
CONSTANT = np.arange(4)


class Plain:
    """The same names, for arrays."""

    concatenate, stack, pad = map(staticmethod, (np.concatenate, np.stack, np.pad))

    def __getattr__(self, name):
        return getattr(kernels, name, None) or getattr(kernels.math, name)


def joined(results, count):
    return functools.reduce(lambda a, b: a + b.sum(), results[1:count], results[0])


OPERATIONS = {
    "arithmetic": (lambda f, a, b: (a + b) * (2 - a) / (3 + b * b) - 1 / (1 + abs(a)) + -b, M, (4,)),
    "constants": (lambda f, a: CONSTANT * a + (CONSTANT - a) / 2 + np.float32(3) * a + a @ np.eye(4), M),
    "powers": (lambda f, a, b: a**3 + (a * a + 1) ** 0.7 + 2**b + (a * a + 1) ** b, M, M),
    "comparisons": (lambda f, a, b: f.where(a > b, a, 2 * b) + (a <= 0) * b + (b != 0) * 1.0 + (a == a) * 1.0, M, M),
    "a value used twice": (lambda f, a: (b := f.tanh(a)) * b + b @ b.T @ a, M),
    "views": (lambda f, a: a.transpose(2, 0, 1)[::-1, 1, None].reshape(-1, 2).T[..., 1:] + a[0, 0, 0], SEQUENCES),
    "reductions": (
        lambda f, a: a.sum(1, keepdims=True) * a.mean() + a.max((0, 2))[:, None] - a.min(-1, keepdims=True),
        SEQUENCES,
    ),
    "joining": (
        lambda f, a, b: f.stack([f.concatenate([a, b, np.ones((3, 1))], -1), f.pad(a, [(0, 0), (1, 2)])], 1),
        M,
        (3, 2),
    ),
    **{
        name: (lambda f, a, name=name: getattr(f, name)(a), M)
        for name in ("cos", "erf", "exp", "expm1", "relu", "sigmoid", "sin", "softplus")
    },
    **{name: (lambda f, a, name=name: getattr(f, name)(a * a + 1), M) for name in ("log", "log1p", "sqrt")},
    "bounds": (lambda f, a, b: f.maximum(a, b) + f.minimum(a, 0.1) * f.sign(b) + f.clip(b, -0.5, 0.5), M, M),
    "elementwise": (lambda f, a, b: f.elementwise(lambda a, b, c: kernels.math.tanh(a * b) * c, a, b, 3.0), M, (3, 1)),
    "rowwise": (
        lambda f, a, b: joined(f.rowwise(lambda row, a, b: (a * b, row.sum(a * b)), a, b, axis=0), 2),
        M,
        (3, 1),
    ),
    "matmul": (lambda f, a, b, c: f.matmul(a, b, c, activation="gelu"), SEQUENCES, (4, 2), (2,)),
    "conv": (lambda f, x, w, b: f.conv(x, w, b, padding=1, activation="tanh"), IMAGES, (2, 3, 3, 3), (2,)),
    "conv_transpose": (lambda f, x, w: f.conv_transpose(x, w, stride=2), IMAGES, (3, 2, 2, 2)),
    "pooling": (lambda f, x: f.max_pool(x, 2) + f.avg_pool(x, 2) * f.lp_pool(x, 2, 2), IMAGES),
    "upsample": (lambda f, x: f.local_response_norm(f.upsample(x, 2), 3, alpha=0.5), IMAGES),
    "activate": (lambda f, a: f.softmax(f.activate(a, "mish"), axis=0), M),
    "rms_norm": (lambda f, a, w: f.rms_norm(a, w, activation="tanh"), M, (4,)),
    "group_norm": (lambda f, a, w, b: f.group_norm(a, 2, w, b, eps=0.1), M, (4,), (4,)),
    "layer_norm": (lambda f, a, w, b: f.layer_norm(a, w, b), M, (4,), (4,)),
    "batch_norm": (lambda f, a, w, b: y if isinstance(y := f.batch_norm(a, w, b), Variable) else y.y, M, (4,), (4,)),
    "embedding": (lambda f, a: f.embedding(a, np.array([[2, 0], [2, 2]])), M),
    "huber_loss": (lambda f, a, y, w: f.huber_loss(a, y, w * w, delta=0.5, reduction="mean_by_weight"), M, M, (3, 1)),
    "softmax_cross_entropy": (lambda f, a: f.softmax_cross_entropy(a, np.array([3, 0, 1]), reduction="none"), M),
    "loss": (lambda f, a, y: f.loss("cosine_proximity", a, y), M, M),
    "lstm": (lambda f, x, a, b, c: joined(f.lstm(x, a, b, c0=c, reverse=True), 3), SEQUENCES, (8, 4), (8, 2), (2, 2)),
    "gru's last output": (lambda f, x, a, b, c: f.gru(x, a, b, b_hh=c)[1], SEQUENCES, (6, 4), (6, 2), (6,)),
    "rnn": (lambda f, x, a, b: f.rnn(x, a, b, mask=np.array([[1, 0, 1]] * 2))[0], SEQUENCES, (2, 4), (2, 2)),
    "selective_scan": (
        lambda f, x, a, b, h: joined(f.selective_scan(x, f.sigmoid(x), -abs(a), b, b * b, h0=h), 2),
        SEQUENCES,
        (4, 2),
        (2, 3, 2),
        (2, 4, 2),
    ),
    "recurrent": (
        lambda f, x, a, b, p: joined(f.recurrent(odd_cell, x, a, b, params=p), 3),
        SEQUENCES,
        (6, 4),
        (6, 2),
        (2, 2),
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(name):
    rng, (operation, *shapes) = np.random.default_rng(0), OPERATIONS[name]
    arrays = [rng.standard_normal(shape) for shape in shapes]
    inputs = [Variable(array, tracked=True) for array in arrays]
    y = operation(tape, *inputs)
    assert_close(y.value, operation(Plain(), *arrays), np.float64)
    dy = np.asarray(rng.standard_normal(y.shape))
    for array, gradient in zip(arrays, recording.gradients([y], [dy], inputs), strict=True):
        assert gradient.shape == array.shape
        assert_gradient(lambda: np.sum(operation(Plain(), *arrays) * dy), array, gradient, rng, probes=2)


def test_stop_gradient_and_inference_record_nothing():
    x = Variable(np.full(2, 3.0), tracked=True)
    assert recording.gradients([x * tape.stop_gradient(x)], [np.ones(2)], [x])[0].tolist() == [3, 3]
    assert (Variable(np.ones(2)) * 2).pull is None


def test_a_long_tape_needs_no_recursion():
    y = x = Variable(np.ones(1), tracked=True)
    for _ in range(3000):
        y = y + x
    assert recording.gradients([y], [np.ones(1)], [x])[0] == 3001


def test_open_lengths_are_followed_through_a_users_function():
    layer = L.SameDiffLambdaLayer(lambda x: tape.concatenate([x, x], 2)[:, 1:])
    assert L.MultiLayerNetwork([layer], input_shape=(None, 3)).output_shape == (None, 6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.tanh, "Variable"),
        (lambda x: np.concatenate([x, x]), "NumPy would lose"),
        (lambda x: x if x > 0 else -x, "cannot decide an if"),
        (lambda x: x[:, [0, 1]], "index must be integers and slices"),
        (lambda x: x[:, True], "index must be integers and slices"),
        (lambda x: x.value, "must return a tape.Variable"),
        (lambda x: x.sum(0), "must keep the batch axis"),
        (lambda x: x + np.ones(5), "must broadcast together"),
    ],
)
def test_a_mistake_is_found_at_construction(function, message):
    with pytest.raises((TypeError, ValueError), match=rf"layers\[0\] \(SameDiffLambdaLayer\).*{message}"):
        L.MultiLayerNetwork([L.SameDiffLambdaLayer(function)], input_shape=(3,))
