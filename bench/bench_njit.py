"""What a call from `@njit` code costs. Each time includes a tiny kernel, and so is an upper bound."""

import functools

import numpy as np
import pytest
from numba import njit

from hotloop import kernels
from hotloop.bench import timing
from hotloop.kernels.primitives import Item, Ptr, kernel

CALLS = 1000
PACKED = kernels.pack(np.ones((4, 4), "f4"))


@kernel
def fill(item: Item, x: Ptr, value: float):
    x[item.number] = value


# Each takes the call's number, three matrices, images, filters and class numbers.
CASES = {
    "matmul": lambda i, a, b, c, x, w, labels: kernels.matmul(a, b),
    "matmul, out": lambda i, a, b, c, x, w, labels: kernels.matmul(a, b, out=c),
    "matmul, snapshot, relu": lambda i, a, b, c, x, w, labels: kernels.matmul(a, PACKED, activation="relu"),
    "matmul_backward": lambda i, a, b, c, x, w, labels: kernels.matmul_backward(c, a, b),
    "conv": lambda i, a, b, c, x, w, labels: kernels.conv(x, w, padding=1),
    "conv_backward": lambda i, a, b, c, x, w, labels: kernels.conv_backward(x, x, w, padding=1),
    "huber_loss": lambda i, a, b, c, x, w, labels: kernels.huber_loss(a, b, delta=i + 0.5),
    "huber_loss_backward": lambda i, a, b, c, x, w, labels: kernels.huber_loss_backward(a, b, delta=i + 0.5),
    "softmax_cross_entropy": lambda i, a, b, c, x, w, labels: kernels.softmax_cross_entropy(a, labels),
    "softmax_cross_entropy_backward": lambda i, a, b, c, x, w, labels: kernels.softmax_cross_entropy_backward(
        a, labels
    ),
    "adam_step": lambda i, a, b, c, x, w, labels: kernels.adam_step(a[0], b[0], c[0], c[1], i, lr=1 / i),
    "proximal": lambda i, a, b, c, x, w, labels: kernels.apply_proximal_gradient_descent(a, 1 / i, 0.1, 0.1, b),
    "sparse proximal": lambda i, a, b, c, x, w, labels: kernels.sparse_apply_proximal_gradient_descent(
        a, 1 / i, 0.1, 0.1, b, labels
    ),
    "launch": lambda i, a, b, c, x, w, labels: fill.launch(1, c, i),
}


def repeated(call):
    def loop(a, b, c, x, w, labels):
        for i in range(1, CALLS + 1):
            call(i, a, b, c, x, w, labels)

    return loop


@pytest.mark.benchmark(max_time=0.1, min_rounds=5)
@pytest.mark.parametrize("case", CASES)
def test_a_call_from_njit(benchmark, case, capsys):
    arrays = *np.ones((3, 4, 4), "f4"), np.ones((1, 2, 2, 2), "f4"), np.ones((2, 2, 3, 3), "f4"), np.arange(4)
    loops = {"njit": njit(repeated(njit(CASES[case]))), "Python": repeated(CASES[case])}
    contenders = {name: functools.partial(loop, *arrays) for name, loop in loops.items()}
    for run in contenders.values():
        run()
    compiled, interpreted = (seconds / CALLS for seconds in timing.best_times(contenders, 0.2).values())
    benchmark.extra_info.update(call_seconds=compiled, python_call_seconds=interpreted)
    with capsys.disabled():
        print(f"\n{case}: {compiled * 1e6:.2f} us from @njit, {interpreted * 1e6:.2f} us from Python", end="")
    benchmark(contenders["njit"])
