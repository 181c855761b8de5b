"""Whatever an operation is given, it ends in the right answer or a clear error, and its inputs stay as they are."""

import pytest
from support import run_python

from hotloop import kernels

NAMES = [name for name in kernels.__all__ if callable(getattr(kernels, name))]


@pytest.fixture(scope="module")
def report():
    """A line for each call and each fault, which starts with the operation's name. One process makes them all."""
    code = """
        import resource
        import hostile
        from hotloop import kernels
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        for fault in hostile.faults(kernels.__all__):
            print("FAULT", fault)
    """
    return run_python(code, env={"NUMBA_NUM_THREADS": 2}).stdout.splitlines()


@pytest.mark.parametrize("name", NAMES)
def test_spoiled_arguments_under_a_memory_cap(name, report):
    assert sum(line.startswith(f"{name} ") for line in report) > 10
    assert not [line for line in report if line.startswith(f"FAULT {name} ")]
    assert len(report) > 10_000
