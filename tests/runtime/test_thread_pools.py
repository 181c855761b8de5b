"""Kernels run on the threads that PyTorch uses, whatever Numba's own code runs on."""

import sys
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.slow
# With the folder of pip's TBB.
ENVIRONMENT = {"LD_LIBRARY_PATH": f"{sys.prefix}/lib", "NUMBA_NUM_THREADS": 2, "OMP_DYNAMIC": "false"}
ENVIRONMENT |= {"OPENBLAS_NUM_THREADS": 1}  # a compile loads SciPy's, which would start threads too
ENVIRONMENT |= dict.fromkeys(["NUMBA_THREADING_LAYER", "NUMBA_THREADING_LAYER_PRIORITY", "OMP_NUM_THREADS"])
STEPS = """
import os, signal, numba, numpy as np

def new_threads(work):
    before = set(os.listdir("/proc/self/task"))
    work()
    return len(set(os.listdir("/proc/self/task")) - before)

def ours():
    import hotloop
    hotloop.set_num_threads(2)
    x = np.arange(10**6, dtype="f")
    return new_threads(lambda: np.testing.assert_array_equal(hotloop.kernels.activate(x, "relu"), x))

def pytorchs():
    import torch
    torch.set_num_threads(2)
    return new_threads(lambda: torch.ones(10**6).exp())

def numbas():
    numba.get_num_threads()
    return numba.threading_layer()

def our_layer():
    from hotloop.kernels.cpu.runtime import threads
    return threads.pool().layer
"""
needs_tbb = pytest.mark.skipif(not Path(sys.prefix, "lib", "libtbb.so.12").exists(), reason="TBB is not installed")


def printed(code, **variables):
    return run_python(STEPS + code, env=ENVIRONMENT | variables).stdout.split()


@needs_tbb
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("pytorchs(), ours(), numbas()", "1 0 tbb"),
        ("ours(), pytorchs(), numbas()", "1 0 tbb"),
        ("numbas(), pytorchs(), ours()", "tbb 1 0"),
    ],
)
def test_one_openmp_thread_serves_both_and_numba_keeps_tbb(steps, expected):
    assert printed(f"print({steps}, our_layer())") == [*expected.split(), "omp"]


@pytest.mark.parametrize(
    ("code", "variables"),
    [
        ("", {"NUMBA_THREADING_LAYER": "workqueue"}),
        ("", {"NUMBA_THREADING_LAYER_PRIORITY": "workqueue omp tbb"}),
        ("numba.config.THREADING_LAYER = 'workqueue'\n", {}),
    ],
)
def test_a_layer_that_the_user_names_is_used(code, variables):
    assert printed(code + "ours()\nprint(our_layer())", **variables) == ["workqueue"]


def test_pytorchs_runtime_is_taken_up_if_there_was_none_before():
    code = """
from unittest import mock
with mock.patch("hotloop.kernels.cpu.runtime.openmp._runtime", lambda: None):
    ours()
import hotloop.interop.torch
print(pytorchs(), ours(), our_layer())
"""
    assert printed(code) == ["1", "0", "omp"]


def test_a_runtime_may_give_fewer_threads_than_were_asked_for():
    assert printed("print(ours())", OMP_THREAD_LIMIT=1) == ["0"]


def test_a_forked_child_can_use_openmp_after_our_kernels():
    code = """
ours()
if (child := os.fork()) == 0:
    signal.alarm(120)
    os._exit(pytorchs() != 1)
print(os.waitpid(child, 0)[1], ours())
"""
    assert printed(code) == ["0", "1"]
