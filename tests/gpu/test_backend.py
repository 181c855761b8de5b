"""The two back ends offer the same planners, and a GPU's plan holds nothing that belongs to one run."""

import gc
import inspect
import re
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from support import ROOT, assert_close

from hotloop import kernels, optim
from hotloop.kernels.core import disk_cache
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu import backend as cpu
from hotloop.kernels.cuda import backend as cuda
from hotloop.kernels.cuda import tuning
from hotloop.kernels.cuda.runtime import launcher

pytestmark = pytest.mark.every_case
CALLERS = "".join(path.read_text() for folder in ("core", "ops") for path in (ROOT / "kernels" / folder).glob("*.py"))
PLANNERS = set(re.findall(r"(?:backend_of\([^()]*\)|\.backend)\.(\w+)\.(\w+)", CALLERS))
PLANNERS |= {("conv", "convolve"), ("conv", "images_at_a_time"), ("recurrent", "forward")}  # called through a variable
PLANNERS |= {("conv", "load_kernels")}  # called by the graph
X = np.random.default_rng(0).standard_normal((5, 7)).astype(np.float32)


def parameters(planner):
    """The names, kinds and defaults of a function's parameters, or of those of a class's public methods."""
    if inspect.isclass(planner):
        methods = inspect.getmembers(planner, inspect.isfunction)
        return {name: parameters(method) for name, method in methods if name == "__init__" or name[0] != "_"}
    return [(p.name, p.kind, p.default) for p in inspect.signature(planner).parameters.values()]


def test_both_back_ends_have_the_same_modules():
    assert cuda.__all__ == cpu.__all__
    assert {module for module, _ in PLANNERS} == set(cpu.__all__) - {"link"}


@pytest.mark.parametrize(("module", "name"), sorted(PLANNERS))
def test_a_planner_has_the_same_parameters_in_both(module, name):
    assert parameters(getattr(getattr(cuda, module), name)) == parameters(getattr(getattr(cpu, module), name))


@pytest.mark.parametrize(("backend", "others"), [(cpu, ("cuda", "ops")), (cuda, ("cpu", "ops"))], ids=["cpu", "cuda"])
def test_a_back_end_imports_neither_the_other_nor_an_operation(backend, others):
    assert not [module for module in disk_cache.dependencies(backend.__name__) if module.split(".")[2] in others]


def test_one_plan_serves_other_arrays_and_numbers():
    def call(x, rate, seed):
        return kernels.dropout(x, rate, seed=seed)

    call(cupy.asarray(X), 0.5, 0)
    stored = plans.nbytes
    found = call(cupy.asarray(-X), 0.25, 1).get()
    assert plans.nbytes == stored
    assert_close(found, call(-X, 0.25, 1), np.float32)


def test_a_kept_plan_still_checks_indices_and_overlaps():
    table, memory = cupy.asarray(X), cupy.asarray(np.ones((10, 7), np.float32))
    for indices in np.array([0, 4]), np.array([3, 1]):
        np.testing.assert_array_equal(kernels.embedding(table, indices).get(), X[indices])
    with pytest.raises(ValueError, match=r"indices must be in \[0, 5\), got 5"):
        kernels.embedding(table, np.array([0, 5]))
    kernels.softmax(memory[::2], out=memory[1::2])  # their spans meet, but not their elements
    with pytest.raises(ValueError, match="out must not share memory with x"):
        kernels.softmax(memory[::2], out=memory[::2])


def test_a_plan_keeps_no_memory_on_the_gpu(emulated):
    plans.clear()
    x, emulated.allocations = cupy.asarray(X), []
    kernels.huber_loss(x, x, 2.0)
    kernels.batch_norm(x)
    kernels.rnn(x[None], x, x[:, :5], mask=np.array([[1, 0, 1, 1, 0]]), training=False)
    gc.collect()
    assert emulated.allocations
    assert all(reference() is None for reference in emulated.allocations)


def test_an_optimisers_step_is_a_launch_for_each_chunk_of_tensors_and_nothing_else(emulated):
    sizes = [0, 1, 5000, 0, 4096, *range(7, 7 + tuning.UPDATE_TENSORS)]
    params = [optim.Parameter(*(cupy.asarray(np.ones(size, "f4")) for _ in "pg")) for size in sizes]
    opt = optim.Adam(params, lr=0.25)
    opt.step()
    params[1].grad = cupy.asarray(np.ones(1, "f4"))
    emulated.events, emulated.allocations = [], []
    opt.step()
    assert [kernel.name for kernel, _ in emulated.events] == ["update_kernel"] * 2
    assert not emulated.allocations
    assert_close(np.concatenate([param.data.get() for param in params]), np.full(sum(sizes), 0.5), np.float32)


def test_ptx_from_another_toolkit_is_not_served(monkeypatch, tmp_path):
    disk_cache.set_cache_dir(tmp_path)
    kernel = launcher.Kernel(SimpleNamespace(py_func=launcher.variants), 32)  # any function of ours will do
    numba_cuda, banner = launcher.versions()
    assert re.search(rb"release \d+\.\d+", banner)
    assert (kernel.cached(lambda: b"first"), kernel.cached(lambda: b"again")) == (b"first", b"first")
    monkeypatch.setattr(launcher, "versions", lambda: (numba_cuda, b"release 99.0"))
    assert kernel.cached(lambda: b"second") == b"second"
