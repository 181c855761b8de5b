"""The cases of `hotloop bench all` under pytest-benchmark, which can store runs and compare them."""

import functools
import time

import pytest

from hotloop.bench import catalogue, convolutions, reports, timing


def pytest_generate_tests(metafunc):
    cases = catalogue.CASES
    if metafunc.config.getoption("--passes"):
        cases = [
            case._replace(name=f"{case.name}: {only}", build=functools.partial(case.build, only=only))
            for case in cases
            if case.operation == "conv"
            for only in convolutions.PASSES
        ]
    metafunc.parametrize("case", cases, ids=[f"{case.operation} {case.name}" for case in cases])


@pytest.mark.benchmark(max_time=0.7, min_rounds=5)
def test_speed(benchmark, table, case):
    if case.missing:
        pytest.skip(f"needs {case.missing}")
    contenders, checked = (race := case.build()).checked()
    result = timing.rated(timing.best_times(contenders, 1), race.flops, race.moved, race.dtype)
    table.append(row := reports.row(case, result, checked))
    benchmark.extra_info.update(row)
    time.sleep(0.2)  # until the last peer's threads have stopped spinning
    benchmark(race.ours)
