"""What the guard of Winograd's algorithm costs: on ordinary data, and on the data that suits it least."""

import functools
import math
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import pytest

from hotloop import kernels
from hotloop.bench import command, networks, timing

ROOT = Path(__file__).resolve().parent.parent
UNGUARDED = "3b78c11"  # the last commit without the guard
SHAPES = (16, 64, 56, 56), (16, 128, 28, 28), (16, 256, 14, 14), (16, 512, 7, 7), (64, 32, 28, 28), (1, 64, 112, 112)
TURNS = 25
STEPS = ((64, 1, 28, 28), (32, 64)), ((32, 3, 32, 32), (64, 128))


def operands(shape):
    """x, w and dy, channels-last."""
    rng, w_shape = np.random.default_rng(0), (shape[1], shape[1], *[3] * (len(shape) - 2))
    return [np.moveaxis(rng.standard_normal((s[0], *s[2:], s[1]), "f4"), -1, 1) for s in (shape, w_shape, shape)]


def passes(x, w, dy, **options):
    return kernels.conv(x, w, **options), kernels.conv_backward(dy, x, w, needs=(True, True, False), **options)


def serve():
    """Reads the number of a case from each line, and prints its best seconds in one short turn."""
    calls = [functools.partial(passes, *operands(shape), padding=1) for shape in SHAPES]
    calls += [networks.cnn(*step).ours for step in STEPS]
    for line in sys.stdin:
        print(min(timeit.repeat(calls[int(line)], number=1, repeat=5)), flush=True)


def worker(**variables):
    env = os.environ | variables | {"OMP_DYNAMIC": "false"}  # the other worker's start must not cost this one a thread
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], env=env, text=True, **pipes)


def turn(process, case):
    time.sleep(0.02)  # until the other process's threads are asleep
    print(case, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def laid_out(revision, folder):
    """Puts the package of a git revision into `folder`."""
    (package := folder / "hotloop").mkdir(parents=True)
    subpackages = "interop", "kernels", "layers", "optim", "training"
    for paths in (f"{revision}:hotloop",), (revision, *subpackages):
        archive = subprocess.run(["git", "archive", *paths], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)
    return folder


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_the_cost_on_ordinary_data(tmp_path, capsys):
    """The two versions take short turns, and the median ratio counts, so that a noisy host favours neither."""
    cases = range(len(SHAPES) + len(STEPS))
    with worker(PYTHONPATH=str(laid_out(UNGUARDED, tmp_path))) as before, worker() as after:
        ratios = [np.median([turn(after, case) / turn(before, case) for _ in range(TURNS)]) for case in cases]
    with capsys.disabled():
        print("\nTime with the guard over that without")
        for case, ratio in zip((*SHAPES, *STEPS), ratios, strict=True):
            print(f"{ratio:.3f}  {case}")
        for name, part in ("convolutions", ratios[: len(SHAPES)]), ("training steps", ratios[len(SHAPES) :]):
            print(f"{math.prod(part) ** (1 / len(part)):.3f}  geometric mean of the {name}")


def with_outliers(images, share):
    outliers = np.random.default_rng(1).random(images[:, :1].shape) < share
    return np.multiply(images, np.where(outliers, np.float32(1e6), np.float32(1)), out=np.empty_like(images))


def with_nan_except(images, kept):
    spoilt = np.full_like(images, np.nan)
    spoilt[kept] = images[kept]
    return spoilt


def hard_inputs(x, w, dy):
    masked = w.copy(order="K")
    masked[..., -1, -1] = 0
    spoilers = {f"{share:.1%} outliers": functools.partial(with_outliers, share=share) for share in (0.005, 0.02, 0.1)}
    spoilers["all NaN"] = functools.partial(with_nan_except, kept=np.s_[:0])
    spoilers["NaN but for one image"] = functools.partial(with_nan_except, kept=np.s_[:1])
    spoilers["NaN but for a corner of each image"] = functools.partial(with_nan_except, kept=np.s_[..., :6, :6])
    return {name: (spoil(x), w, spoil(dy)) for name, spoil in spoilers.items()} | {"a masked filter": (x, masked, dy)}


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("shape", [*SHAPES, (1, 256, 14, 14), (16, 16, 32, 32), (2, 32, 16, 32, 32)], ids=str)
def test_the_worst_input(shape, padding, capsys):
    x, w, dy = operands(shape)
    dy = dy if padding == "same" else dy[:, :, *[slice(2, None)] * (len(shape) - 2)].copy(order="K")
    inputs = {"ordinary data": (x, w, dy), **hard_inputs(x, w, dy)}
    calls = {name: functools.partial(passes, *arrays, padding=padding) for name, arrays in inputs.items()}
    calls["direct"] = functools.partial(passes, x, w, dy, padding=padding, algorithm="direct")
    times = timing.best_times(calls, 2)
    direct, worst = times.pop("direct"), max(times, key=times.get)
    with capsys.disabled():
        ordinary, most = times["ordinary data"] / direct, times[worst] / direct
        print(f"\n{shape}, {padding}: {ordinary:.2f} of the direct time, and at worst {most:.2f} ({worst})", end="")


if __name__ == "__main__":
    command.keep_freed_memory()
    serve()
