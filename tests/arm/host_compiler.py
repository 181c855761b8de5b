"""A pytest plugin for the emulated Python, which has the host's Python compile the standard routines for it.

A compile under qemu is many times slower. Other routines, such as a test's formulas, are still compiled there.
"""

import os
import subprocess
from pathlib import Path

import pytest

CLONE = Path(__file__).parents[2]


@pytest.fixture(scope="session", autouse=True)
def _host_compiler():
    from hotloop.kernels.core import disk_cache
    from hotloop.kernels.cpu.jit import compiler, target

    assert target.IS_ARM
    program = CLONE / "tests/helpers/cross_compiling.py"
    command = os.environ["HOTLOOP_HOST_PYTHON"], program, target.TRIPLE, target.NAME
    options = {"env": os.environ | {"PYTHONPATH": str(CLONE)}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    object_file = compiler.Routine.object_file

    def from_the_host(routine, variant):
        if (entry := routine.cache_entry(variant)) and not disk_cache.has(entry):
            print(routine.name, compiler._tag(variant), file=host.stdin, flush=True)
            is_known = {"True\n": True, "False\n": False}[host.stdout.readline()]
            assert disk_cache.has(entry) == is_known, "both Pythons must have the same Numba and llvmlite"
        return object_file(routine, variant)

    with subprocess.Popen(command, text=True, **options) as host, pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler.Routine, "object_file", from_the_host)
        yield
