"""Every test in this folder runs with results, temporaries and scratch each between guard pages, full of NaN, and with
threads for even the smallest work. runtime/test_widths.py runs the folder again for each other vector width, and
gpu/run.py on a GPU. Tests of kernels that need the real allocator and threads are in tests/runtime/."""

import pytest
from support import guard_memory

from hotloop.kernels.core import plan


@pytest.fixture(autouse=True)
def _guarded_memory(monkeypatch):
    guard_memory(monkeypatch)
    yield
    plan.plans.clear()
