"""What a call from `@njit` code costs, on tiny arrays: in all, and with an empty kernel in place of each of its own."""

import functools
import timeit

import numpy as np
import pytest
from numba import njit

import hotloop
from hotloop import kernels
from hotloop.kernels.cpu.runtime.launcher import Kernel
from hotloop.kernels.primitives import Item, Ptr, kernel

CALLS = 1000
PACKED = kernels.pack(np.ones((4, 4), "f4"))


@kernel
def fill(item: Item, x: Ptr, value: float):
    x[item.number] = value


@Kernel
def idle(item: Item) -> None:
    pass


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


def call_seconds(run):
    return min(timeit.repeat(run, number=1, repeat=20)) / CALLS


@pytest.mark.benchmark(max_time=0.05, min_rounds=5)
@pytest.mark.parametrize("case", CASES)
def test_a_call_from_njit(benchmark, case, capsys, monkeypatch):
    arrays = *np.ones((3, 4, 4), "f4"), np.ones((1, 2, 2, 2), "f4"), np.ones((2, 2, 3, 3), "f4"), np.arange(4)
    compiled = functools.partial(njit(repeated(njit(CASES[case]))), *arrays)
    whole, in_python = call_seconds(compiled), call_seconds(functools.partial(repeated(CASES[case]), *arrays))
    benchmark(compiled)

    address = idle.address(np.dtype("f4"))
    monkeypatch.setattr(Kernel, "address_for", lambda *_: address)
    hotloop.set_num_threads(hotloop.get_num_threads())  # which makes compiled code plan again
    beyond = call_seconds(compiled)
    benchmark.extra_info.update(call_seconds=whole, beyond_kernels_seconds=beyond, python_call_seconds=in_python)
    with capsys.disabled():
        times = f"{whole * 1e6:.2f} us, of which {beyond * 1e6:.2f} us beyond its kernels"
        print(f"\n{case}: {times}; from Python {in_python * 1e6:.2f} us", end="")
