"""What the tests share: arrays between guard pages, awkward layouts, comparisons, and child processes."""

import ctypes
import itertools
import json
import mmap
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hotloop

ROOT = Path(__file__).parents[2]
_libc = ctypes.CDLL(None, use_errno=True)


def guarded_bytes(size, at_end=True):
    """`size` bytes, all NaN as reals, that end (or start) at a page which no access is allowed to."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[page : page + inner] = 0xFF
    for offset in 0, page + inner:
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + inner - size if at_end else page
    return memory[start : start + size]


def guard_memory(monkeypatch):
    """Put results, temporaries and scratch each between guard pages, and use threads for even the smallest work."""
    from hotloop.kernels.core import layout, plan
    from hotloop.kernels.cpu.jit import target
    from hotloop.kernels.cpu.runtime import launcher, scratch, threads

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
    if target.IS_ARM:  # a workspace holds counters, and an atomic access that is not aligned is a bus error there
        for name in "borrow", "fresh":
            monkeypatch.setattr(scratch, name, lambda size: guarded_bytes(size + -size % 8))
    monkeypatch.setattr(launcher, "PAGE_BYTES", 64)  # no slack behind a thread's scratch
    monkeypatch.setattr(launcher, "THREAD_WORK", 1)
    monkeypatch.setattr(threads, "_monitor", None)  # all threads run, however busy the machine is
    plan.plans.clear()


LAYOUTS = "row-major", "channels-last", "scrambled"


def place(values, rng, layout=None):
    """`values` next to a guard page. "scrambled" has axes in any order, some reversed and some with gaps of NaN."""
    values = np.asarray(values)
    ndim, layout = values.ndim, layout or rng.choice(LAYOUTS)
    order, steps = list(range(ndim)), [1] * ndim
    if layout == "channels-last" and ndim > 2:
        order = [0, *range(2, ndim), 1]
    elif layout == "scrambled":
        order, steps = list(rng.permutation(ndim)), rng.choice([1, 1, -1, 2, -2], ndim)
    shape = [max((values.shape[i] - 1) * abs(steps[i]) + 1, 0) for i in order]
    memory = guarded_bytes(int(np.prod(shape)) * values.itemsize, rng.random() < 0.6).view(values.dtype).reshape(shape)
    array = memory.transpose(np.argsort(order).tolist())[(*(slice(None, None, step) for step in steps), ...)]
    array[...] = values
    return array


def normal(rng, dtype, *shape, layout=None, scale=1.0):
    return place((rng.standard_normal(shape) * scale).astype(dtype), rng, layout)


def channel_slice(rng, dtype, *shape):
    """A normal array that is some of the channels of a channels-last one, and a check that the others are still NaN."""
    before, after = rng.integers(1, 6), rng.integers(0, 6)
    whole = place(np.full((shape[0], before + shape[1] + after, *shape[2:]), np.nan, dtype), rng, "channels-last")
    part = whole[:, before : before + shape[1]]
    part[...] = rng.standard_normal(shape)
    return part, lambda: np.isnan(np.delete(whole, range(before, before + shape[1]), 1)).all()


def assert_close(actual, expected, dtype, ulps=32, scale=None):
    """Within `ulps` roundings of the largest expected value (at least 1). Errors of sums grow as the root of their
    length, as the sums of random terms do, so one bound serves all sizes. NaN must match NaN."""
    expected = np.asarray(expected.detach() if hasattr(expected, "detach") else expected)
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    scale = scale or np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=ulps * np.finfo(dtype).eps * scale)


def on_any_threads(compute):
    """The tuple of arrays from `compute()`, after checking that 1, 2, 3 and 16 threads give the same bits."""
    results = []
    for count in 1, 2, 3, 16:
        hotloop.set_num_threads(count)
        results.append(compute())
        assert [a.tobytes() for a in results[-1]] == [a.tobytes() for a in results[0]], f"{count} threads differ from 1"
    return results[0]


def leaves(*arrays):
    """float64 PyTorch copies that collect gradients."""
    import torch

    return [torch.from_numpy(np.array(a, np.float64, order="C")).requires_grad_() for a in arrays]


def with_gradients(y, inputs, dy):
    import torch

    return y, *torch.autograd.grad(y, inputs, torch.from_numpy(np.array(dy, np.float64, order="C")))


def assert_gradient(loss, array, gradient, rng, probes=6):
    """Central differences of `loss()` along random directions of the float64 `array`, which is restored."""
    start = array.copy()
    for _ in range(probes):
        direction, values = rng.standard_normal(array.shape), []
        for step in 1e-6, -1e-6:
            array[...] = start + step * direction
            values.append(float(loss()))
        array[...] = start
        # The truncation error is about 1e-12, and rounding adds about 1e-16 / 1e-6 of the loss's terms.
        np.testing.assert_allclose(np.sum(gradient * direction), (values[0] - values[1]) / 2e-6, rtol=1e-6, atol=1e-6)


def planned_steps(call):
    """The kernel, the dtype and the schedule of each step in the plans that a call needs."""
    from hotloop.kernels.core.plan import plans
    from hotloop.kernels.cpu import backend

    plans.clear()
    with mock.patch.object(backend, "link", wraps=backend.link) as link:
        call()
    return [step.launch for linking in link.call_args_list for step in linking.args[0].steps]


def peak_bytes(call):
    call()  # compiles, and grows the scratch
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def outside_vectors(name):
    """The cases in a JSON file of other projects' results, as test parameters; skipped without the folder."""
    folder = os.environ.get("HOTLOOP_TEST_VECTORS")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip(reason="HOTLOOP_TEST_VECTORS is not set"))]
    return [pytest.param(case, id=case["name"]) for case in json.loads(Path(folder, name).read_text())]


def run_python(code, *, check=True, env=None, **options):
    """Run `code` in a new process. A value of None in `env` removes the variable."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": paths, **(env or {})}
    merged = {name: str(value) for name, value in merged.items() if value is not None}
    command = [sys.executable, "-P", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=merged, capture_output=True, text=True, timeout=3600, **options)
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result
