"""hotloop beside its peers. Results are compared first, which also compiles everything, and only then timed."""

import functools
import time

import cases
import convolutions
import numpy as np
import pytest
import sequences
import within_layers

CASES = cases.CASES | convolutions.CASES | sequences.CASES | within_layers.CASES
PEERS = {  # by the first word of a case; the others race PyTorch in both of its memory formats
    "matmul": ("numpy", "torch", "jax"),
    "inference": ("torch-channels-last", "onnxruntime"),
    "proximal": ("torch", "tensorflow")[: 1 + cases.HAS_TENSORFLOW],
    **dict.fromkeys(("huber", "recurrent"), ("torch", "jax")),
    **dict.fromkeys(("cross-entropy", "adam", "training", "epoch", "packed", "saturated", "layer"), ("torch",)),
}


def contenders_of(case):
    return "hotloop", *PEERS.get(case.split()[0], ("torch", "torch-channels-last"))


@functools.lru_cache(maxsize=1)
def checked(case):
    race = (CASES | convolutions.BY_PASS)[case]()
    assert set(race.contenders) == set(contenders_of(case))
    for _ in range(race.steps_to_check):
        results = {
            name: [np.asarray(v.detach() if hasattr(v, "detach") else v).copy() for v in run()]
            for name, run in race.contenders.items()
        }
        for name, values in results.items():
            for ours, theirs in zip(results["hotloop"], values, strict=True):
                limit = (2e-4 if theirs.dtype == np.float32 else 1e-10) * abs(theirs).max()  # the peers round too
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit, err_msg=f"hotloop and {name} differ")
    return race


def pytest_generate_tests(metafunc):
    names = convolutions.BY_PASS if metafunc.config.getoption("--passes") else CASES
    metafunc.parametrize(("case", "contender"), [(case, name) for case in names for name in contenders_of(case)])


@pytest.mark.benchmark(max_time=0.7, min_rounds=5)
def test_speed(benchmark, record, case, contender):
    race, benchmark.group = checked(case), case
    time.sleep(0.2)  # until the last contender's threads have stopped spinning
    benchmark(race.contenders[contender])
    record(case, contender, race)
