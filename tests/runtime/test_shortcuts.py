"""Small calls that repeat skip their checks, and must not differ from the first."""

import concurrent.futures
import weakref

import hostile
import numpy as np
import pytest

import hotloop
from hotloop import kernels
from hotloop.kernels.core import checks, shortcuts

FORWARD = "activate", "avg_pool", "batch_norm", "conv", "conv_transpose", "matmul", "max_pool", "softmax"


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", ["layer_norm", *(name + end for name in FORWARD for end in ("", "_backward"))])
def test_a_repeated_call_skips_the_checks_and_gives_the_same_bits(name, order, monkeypatch):
    def results(seed):
        given = {
            k: np.array(v, order=order) if isinstance(v, np.ndarray) else v for k, v in each[seed].items() if k != "out"
        }
        made = getattr(kernels, name)(given.pop(next(iter(given))), **given)
        return type(made), [(own.strides, own.tobytes()) for own in (made if isinstance(made, tuple) else [made])]

    each = [hostile.calls(np.random.default_rng(seed))[name] for seed in range(2)]
    shortcuts.forget()
    expected = results(1)
    results(0)
    monkeypatch.setattr(checks, "real", None)
    assert results(1) == expected != results(0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "gates", "more"),
    [
        ("lstm", 4, {"bias": (20,), "c0": (2, 5), "peephole": (3, 5)}),
        ("lstm", 4, {}),
        ("gru", 3, {"b_hh": (15,)}),
        ("rnn", 1, {"bias": (5,), "gain": (2, 5)}),
    ],
)
def test_so_does_a_recurrent_one_and_it_saves_the_same(name, gates, more, packed, training, monkeypatch):
    def results(out):
        gradients = getattr(kernels, name + "_backward")(np.cos(out.y), out.saved) if training else [out.saved]
        return [own if own is None else (own.strides, own.tobytes()) for own in (*out[:-1], *gradients)]

    def call(seed):
        draw = np.random.default_rng(seed).standard_normal
        given = {key: draw(shape) for key, shape in {**more, "h0": (2, 5)}.items()}
        own = weights if packed else [w * seed for w in weights]
        return getattr(kernels, name)(draw((2, 3, 4)), *own, **given, training=training)

    weights = [np.random.default_rng(0).standard_normal((gates * 5, n)) for n in (4, 5)]
    weights = list(map(kernels.pack, weights)) if packed else weights
    shortcuts.forget()
    expected, _ = results(call(1)), call(2)
    with monkeypatch.context() as patch:
        patch.setattr(checks, "real", None)
        first, other = call(1), call(2)
    assert results(first) == expected != results(other)


X, W = np.arange(50.0).reshape(1, 2, 5, 5), np.arange(36.0).reshape(2, 2, 3, 3)


def test_what_only_looks_the_same_is_still_checked():
    for _ in range(3):
        kernels.conv(X, W, stride=1, padding=(1, 1))
    for options in {"stride": True, "padding": (1, 1)}, {"stride": 1, "padding": (1, 1.0)}:
        with pytest.raises(TypeError, match="must be an integer"):
            kernels.conv(X, W, **options)
    with pytest.raises(TypeError, match="plain array"):
        kernels.conv(X, np.ma.array(W), stride=1, padding=(1, 1))


def test_one_array_given_twice_and_views_with_gaps():
    a, b, bias = np.arange(9.0).reshape(3, 3), np.eye(3)[::-1].copy(), np.arange(6.0)[::2]
    for left, right in [(a, a)] * 3 + [(a, b), (b, a)]:
        bias += 1
        np.testing.assert_array_equal(kernels.matmul(left, right), left @ right)
        np.testing.assert_array_equal(kernels.matmul(left, right, bias), left @ right + bias)


def test_threads_share_no_temporaries():
    def work(scale):
        return all((kernels.max_pool(X * scale, 2) == X[..., 1::2, 1::2] * scale).all() for _ in range(2000))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, 2, 3, 4]))


def test_a_change_of_algorithm_is_followed():
    x, w = (np.random.default_rng(0).standard_normal(size, np.float32) for size in [(1, 32, 22, 22), (128, 32, 3, 3)])
    direct = kernels.conv(x, w, padding=1, algorithm="direct")
    assert not any(np.array_equal(kernels.conv(x, w, padding=1), direct) for _ in range(3))
    try:
        hotloop.set_conv_algorithm("direct")
        np.testing.assert_array_equal(kernels.conv(x, w, padding=1), direct)
    finally:
        hotloop.set_conv_algorithm("auto")


def test_out_is_filled_and_still_checked(monkeypatch):
    memory, b = np.arange(18.0).reshape(6, 3), np.eye(3)[::-1].copy()
    for _ in range(2):
        kernels.matmul(memory[:3], b, out=memory[3:])
    with monkeypatch.context() as patch:
        patch.setattr(checks, "real", None)
        out = memory[:3]
        assert kernels.matmul(memory[3:], b * 2, out=out) is out
    np.testing.assert_array_equal(out, np.arange(9).reshape(3, 3) * 2)
    before = memory.copy()
    for rows in slice(0, 3), slice(2, 5):
        with pytest.raises(ValueError, match="out must not share memory with a"):
            kernels.matmul(memory[:3], b, out=memory[rows])
    (out := memory[3:]).flags.writeable = False
    with pytest.raises(ValueError, match="out must be writeable"):
        kernels.matmul(memory[:3], b, out=out)
    np.testing.assert_array_equal(memory, before)


def test_packed_weights_are_told_apart_and_let_go():
    for scale in range(1, 5):  # each takes the address of the last
        packed = kernels.pack(W * scale)
        for _ in range(3):
            np.testing.assert_array_equal(kernels.conv(X, packed), kernels.reference.conv(X, W * scale))
        memory = weakref.ref(packed._weights)
        del packed
        assert memory() is None


def test_a_mask_of_reals_is_read_in_every_call():
    x, w = np.ones((1, 2, 1)), np.ones((1, 1))
    for mask in [[1.0, 0.0]] * 3 + [[0.0, 1.0]]:
        np.testing.assert_allclose(kernels.rnn(x, w, w, mask=np.array([mask])).y.ravel(), np.tanh(mask))


@pytest.mark.parametrize("reduction", ["sum", "mean_by_weight", "mean_by_nonzero_weight_count"])
def test_the_short_way_through_a_loss_gives_all_its_gradients(reduction):
    a, y = np.random.default_rng(0).standard_normal((2, 37))
    short, long = (
        kernels.huber_loss_backward(a, y, reduction=reduction, dloss=3.0, needs=kind([True] * 3))
        for kind in (tuple, list)
    )
    assert [(own.shape, own.tobytes()) for own in short] == [(own.shape, own.tobytes()) for own in long]


def test_a_call_that_overwrites_its_mask_is_not_recorded():
    x, w = np.ones((2, 1, 1)), np.ones((1, 1))
    for _ in range(3):
        kernels.rnn(x, w, w, mask=(mask := np.ones((2, 1))), out=mask[..., None])
        np.testing.assert_allclose(mask, np.tanh(1))


def test_the_short_way_through_a_loss_checks_needs():
    with pytest.raises(TypeError, match="each of needs must be True or False"):
        kernels.huber_loss_backward(X, X, needs=(1.0, 0.0, 0.0))
