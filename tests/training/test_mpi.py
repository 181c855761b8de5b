"""Two and three ranks on this host, against one process."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ranks

from hotloop import training

pytestmark = pytest.mark.slow


def mpiexec(count, argument, folder):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(count), sys.executable, ranks.__file__, argument]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("alone")):
        return ranks.results(None)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_match_one_process_and_only_the_first_prints(count, alone, tmp_path):
    job = mpiexec(count, "results", tmp_path)
    assert job.returncode == 0, job.stderr
    assert [line.split("  ")[0] for line in job.stdout.splitlines()] == ["epoch 1/3", "epoch 2/3", "epoch 3/3"]
    first, *others = (pickle.loads((tmp_path / f"results-{rank}").read_bytes()) for rank in range(count))
    for scenario, expected in alone.items():
        assert first[scenario].keys() == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(
                first[scenario][key], values, rtol=1e-9, atol=1e-11, err_msg=f"{scenario}: {key}"
            )
            assert all(np.array_equal(other[scenario][key], first[scenario][key]) for other in others)


@pytest.mark.parametrize(
    ("when", "message"),
    [("unjoined", "no data"), ("before", "no data"), ("within", "rank 1 has failed"), ("shuffled", "OwnBatches")],
)
def test_a_failure_on_one_rank_ends_the_job(when, message, tmp_path):
    job = mpiexec(2, when, tmp_path)
    assert job.returncode != 0
    assert message in job.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"hotloop\[mpi\]"):
        training.fit(*ranks.mlp(0), ranks.X, ranks.Y, comm="world")
