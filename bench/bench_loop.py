"""What the training loop adds to its steps, and what a second MPI rank gains, on the demo's network.

The two sides of each comparison take turns, and the median of their ratios counts.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hotloop
from hotloop import _demo, optim, training


def setup(rows):
    net, rng = _demo.network((1, 28, 28)), np.random.default_rng(0)
    return net, optim.Adam(net.parameters()), rng.random((rows, 1, 28, 28), "f"), rng.integers(10, size=rows)


def turns(rounds, *contenders):
    """The contenders' times in each round, after a first round that compiles."""
    found = []
    for _ in range(rounds + 1):
        found.append([])
        for run in contenders:
            start = time.perf_counter()
            run()
            found[-1].append(time.perf_counter() - start)
    return found[1:]


def report(capsys, title, times, steps):
    first, second = (statistics.median(column) / steps * 1e3 for column in zip(*times, strict=True))
    ratio = statistics.median(a / b for a, b in times)
    with capsys.disabled():
        print(f"\n{title}: {first:.2f} ms against {second:.2f} ms a step, {ratio:.3f}x")


def test_the_loops_overhead(capsys):
    """The loop runs with shuffling, a metric and callbacks."""
    net, opt, x, y = setup(64 * 10)
    options = {"metrics": ["accuracy"], "callbacks": [training.TerminateOnNaN(), training.EarlyStopping("loss")]}
    times = turns(
        25,
        lambda: training.fit(net, opt, x, y, batch_size=64, verbose=0, **options),
        lambda: [training.train_on_batch(net, opt, x[i : i + 64], y[i : i + 64]) for i in range(0, len(x), 64)],
    )
    report(capsys, "fit against train_on_batch", times, 10)


def one_and_all(batch_size, steps):
    """Time one rank against all, under mpiexec. While rank 0 trains alone, the others sleep."""
    from mpi4py import MPI

    world, (single, several) = MPI.COMM_WORLD, (setup(batch_size * steps) for _ in range(2))
    hotloop.set_num_threads(1)

    def alone():
        if world.rank == 0:
            training.fit(*single, batch_size=batch_size, verbose=0)
        arrived = world.Ibarrier()
        while not arrived.Test():
            time.sleep(0.002 * (world.rank > 0))

    times = turns(7, alone, lambda: training.fit(*several, batch_size=batch_size, verbose=0, comm=world))
    if world.rank == 0:
        print(json.dumps(times))


@pytest.mark.parametrize(("batch_size", "steps"), [(64, 20), (256, 6)])
def test_two_ranks(batch_size, steps, capsys):
    command = [
        Path(sys.executable).with_name("mpiexec"),
        "-n",
        "2",
        sys.executable,
        __file__,
        f"{batch_size}",
        f"{steps}",
    ]
    times = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    report(capsys, f"one rank against two, each with one thread, batch {batch_size}", times, steps)


if __name__ == "__main__":
    one_and_all(*map(int, sys.argv[1:]))
