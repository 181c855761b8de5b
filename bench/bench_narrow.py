"""What narrow snapshots save where a call reads each weight once: a step of an LSTM, and a GEMM of one row."""

import functools

import numpy as np
import pytest

from hotloop import kernels
from hotloop.bench import timing

DTYPES = "bfloat16", "float16", "int8"


def lstm_step(rng, dtype, units=1024):
    x, h, c = (rng.standard_normal(shape, "f4") for shape in [(1, 1, units), (1, units), (1, units)])
    weights = [rng.standard_normal((4 * units, units), "f4") * units**-0.5 for _ in range(2)]
    bias, snapshots = rng.standard_normal(4 * units, "f4"), [kernels.pack(w, dtype=dtype) for w in weights]
    return lambda: kernels.lstm(x, *snapshots, bias, h0=h, c0=c, training=False).y


def row_product(rng, dtype, size=4096):
    row, matrix = rng.standard_normal((1, size), "f4"), rng.standard_normal((size, size), "f4")
    return functools.partial(kernels.matmul, row, kernels.pack(matrix, dtype=dtype))


CASES = {"one step of an LSTM of 1,024 units": lstm_step, "one row times 64 MB": row_product}


@pytest.mark.benchmark(max_time=0.7, min_rounds=5)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_narrow_against_float32(benchmark, case, dtype, capsys):
    contenders = {kept or "float32": CASES[case](np.random.default_rng(0), kept) for kept in (None, dtype)}
    exact, rounded = (run() for run in contenders.values())
    error = np.std(rounded - exact) / np.std(exact)
    assert error < 0.02  # the steps of int8 are about 1 / 30 of a normal weight's deviation
    wide, narrow = timing.best_times(contenders, 1).values()
    benchmark.extra_info.update(float32_seconds=wide, ratio=wide / narrow, error=float(error))
    with capsys.disabled():
        times = f"{narrow * 1e3:.3f} ms against {wide * 1e3:.3f} ms"
        print(f"\n{case}, {dtype}: {times}, {wide / narrow:.2f}x, with an error of {error:.1e}", end="")
    benchmark(contenders[dtype])
