"""Every test in this folder runs with results, temporaries and scratch each between guard pages, full of NaN, and with
threads for even the smallest work. runtime/test_widths.py runs the folder again for each other vector width, and
gpu/run.py on a GPU. Tests of kernels that need the real allocator and threads are in tests/runtime/."""

import itertools

import numpy as np
import pytest
from support import guarded_bytes

from hotloop.kernels.core import layout, plan
from hotloop.kernels.cpu.runtime import launcher, scratch, threads


@pytest.fixture(autouse=True)
def _guarded_memory(monkeypatch):
    sides = itertools.cycle([True, True, False])

    def guarded(size, shape, dtype, strides, raw=None):
        memory = guarded_bytes(size, next(sides))
        if raw is not None:  # which may be zeros
            memory[:] = raw[:size]
        return np.ndarray(shape, dtype, memory, 0, strides)

    monkeypatch.setattr(layout, "aligned", guarded)
    monkeypatch.setattr(layout, "SMALL_BYTES", -1)
    monkeypatch.setattr(plan, "SEPARATE_BUFFERS", True)
    monkeypatch.setattr(scratch, "borrow", guarded_bytes)
    monkeypatch.setattr(launcher, "PAGE_BYTES", 64)  # no slack behind a thread's scratch
    monkeypatch.setattr(launcher, "THREAD_WORK", 1)
    monkeypatch.setattr(threads, "_monitor", None)  # all threads run, however busy the machine is
    plan.plans.clear()
    yield
    plan.plans.clear()
