"""Small calls that repeat skip their checks, and must not differ from the first."""

import concurrent.futures

import hostile
import numpy as np
import pytest

import hotloop
from hotloop import kernels
from hotloop.kernels import checks, shortcuts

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
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(1, 32, 20, 20), (64, 32, 3, 3)])
    direct = kernels.conv(x, w, algorithm="direct")
    assert not any(np.array_equal(kernels.conv(x, w), direct) for _ in range(3))
    try:
        hotloop.set_conv_algorithm("direct")
        np.testing.assert_array_equal(kernels.conv(x, w), direct)
    finally:
        hotloop.set_conv_algorithm("auto")
