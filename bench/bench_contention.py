"""The throughput of two training processes on the same cores, against that of one alone.

Each worker is a process that trains for a given time whenever it is asked. `OMP_DYNAMIC=false` keeps all threads in
use, which shows what the launcher's response to contention gains, and what it costs a process that is alone.
"""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from hotloop import _demo, optim, training
from hotloop import layers as L

SECONDS, ROUNDS = 1.5, 3


def network_step(net, x):
    opt, y = optim.Adam(net.parameters()), np.arange(len(x)) % 10
    return lambda: training.train_on_batch(net, opt, x, y)


def random(*shape):
    return np.random.default_rng(0).random(shape, "f")


def cnn():
    return network_step(_demo.network((1, 28, 28)), random(64, 1, 28, 28))


def mlp():
    stack = [L.DenseLayer(128, activation="relu"), L.OutputLayer(10)]
    return network_step(L.MultiLayerNetwork(stack, input_shape=(784,)), random(64, 784))


def lstm():
    """An LSTM whose batch is so small that the threads synchronise after each time step."""
    stack = [L.LastTimeStepLayer(L.LSTM(256)), L.OutputLayer(10)]
    return network_step(L.MultiLayerNetwork(stack, input_shape=(None, 64)), random(4, 50, 64))


def torch_cnn():
    """An accelerated PyTorch CNN. PyTorch's operations between ours go on using all of its threads."""
    import torch
    from torch import nn

    from hotloop.interop import torch as bridge

    stack = [part for _ in range(4) for part in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
    model, x = bridge.accelerate(nn.Sequential(*stack)), torch.randn(16, 64, 28, 28)
    opt = bridge.Adam(model.parameters())

    def step():
        opt.zero_grad()
        model(x).mean().backward()
        opt.step()

    return step


def serve(step):
    """For each line of the input, train for so many seconds, and print the steps in a second."""
    for _ in range(5):
        step()
    for line in sys.stdin:
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < float(line):
            step()
            steps += 1
        print(steps / elapsed, flush=True)


@contextlib.contextmanager
def worker(model, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", __file__, model], env=env, text=True, **pipes) as process:
        total_rate([process], 0.01)
        yield process


def total_rate(workers, seconds=SECONDS):
    for process in workers:
        print(seconds, file=process.stdin, flush=True)
    return sum(float(process.stdout.readline()) for process in workers)


@pytest.mark.parametrize("model", ["cnn", "mlp", "lstm", "torch_cnn"])
def test_two_processes_against_one(model, capsys):
    """The two settings take turns. A process that is alone starts with the limit that contention has left it."""
    settings = {"default": {}, "OMP_DYNAMIC=false": {"OMP_DYNAMIC": "false"}}
    with contextlib.ExitStack() as stack:
        pairs = [[stack.enter_context(worker(model, **settings[title])) for _ in range(2)] for title in settings]
        rates = [[(total_rate(pair[:1]), total_rate(pair)) for pair in pairs] for _ in range(ROUNDS)]
    with capsys.disabled():
        for title, (alone, together) in zip(settings, np.median(rates, axis=0), strict=True):
            print(f"\n{model}, {title}: alone {alone:.1f} steps/s; two together do {together / alone:.2f}x that")


if __name__ == "__main__":
    serve(globals()[sys.argv[1]]())
