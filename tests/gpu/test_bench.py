"""Each kind of the GPU's benchmarks agrees with its peer, at a small size and with PyTorch on the CPU."""

import os
import time

import pytest
import torch

SIZES = {
    "matmul": (9, 7, 5),
    "conv": ((2, 8, 9, 9), 8, 3, 2, 2),
    "channels_first_conv": ((2, 8, 9, 9), 8, 3, 1, 8),
    "recurrent": ("gru", 3, 4, 5),
    "attention": (2, 3, 5, 4, True),
    "scan": (2, 8, 3, 4),
    "huber": (100,),
    "adam": (3, 10),
    "proximal": (50, 4, 9),
}


@pytest.fixture
def bench(import_benchmark):
    return import_benchmark("on_gpu")


@pytest.mark.every_case
@pytest.mark.parametrize("kind", SIZES)
def test_a_case(kind, bench):
    bench.check(bench.Case(getattr(bench, kind), SIZES[kind], "float32", None), "cpu")


def test_every_kind_is_tested_and_in_the_short_benchmark(bench):
    assert {case.make.__name__ for case in bench.CASES.values()} == set(SIZES)
    assert {case.make.__name__ for name, case in bench.CASES.items() if name.startswith(bench.SHORT)} == set(SIZES)
    assert all(any(name.startswith(start) for name in bench.CASES) for start in bench.SHORT)


@pytest.mark.parametrize("wrong", [[1.0, 2.001], [1.0, float("nan")], [[1.0, 2.0]]])
def test_a_wrong_result_is_noticed(wrong, bench):
    def make(device):
        (found,), _ = device.both(torch.tensor(wrong).numpy())
        return lambda: [found], lambda: [torch.tensor([1.0, 2.0])]

    with pytest.raises(AssertionError, match="result 0"):
        bench.check(bench.Case(make, (), "float32", None), "cpu")


def test_a_worker_goes_on_after_an_exception_a_crash_and_a_hang(bench):
    with bench.Worker(60) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(bench.Failure, match="ValueError: invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) != first
        with pytest.raises(bench.Failure, match="status 7"):
            worker.call(os._exit, 7)
        assert worker.call(abs, -1) == 1
    with bench.Worker(0.1) as worker, pytest.raises(bench.Failure, match="no result within"):
        worker.call(time.sleep, 600)


def test_the_table_goes_on_after_a_failure(bench, monkeypatch, capsys):
    def call(_, function, case):
        if function in case.sizes:
            raise bench.Failure("the reason\nand more")
        return (0.002, 0.001) if function is bench.race else None

    failing = {"wrong": (bench.check,), "crashing": (bench.race,), "slow": ()}
    monkeypatch.setattr(bench, "CASES", {name: bench.Case(None, at, "tf32", 0.7) for name, at in failing.items()})
    monkeypatch.setattr(bench.Worker, "call", call)
    assert not bench.table([*failing])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| wrong | | | | FAILED: the reason |",
        "| crashing | | | | FAILED: the reason |",
        "| slow | 2 | 1 | 0.50x | 0.7x missed |",
    ]
    assert bench.table(["slow"])
