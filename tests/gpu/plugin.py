"""What `--gpu` changes."""

import importlib
import itertools
import os

import cupy
import pytest
from support import ROOT

import hotloop

from . import mirror


def pytest_configure(config):
    if config.getoption("gpu") == "emulated":
        from . import emulator

        emulator.install()
    elif os.environ.get("HOTLOOP_TEST_UNPOOLED"):  # so that compute-sanitizer knows where each array ends
        cupy.cuda.set_allocator(None)


def pytest_collection_modifyitems(config, items):
    is_real = config.getoption("gpu") == "real"
    left_out = [
        item for item in items if item.get_closest_marker("cpu") or (is_real and "emulated" in item.fixturenames)
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def emulated(request):
    """The emulator's settings and records. On a real GPU, a test that takes them is left out."""
    if request.config.getoption("gpu") != "emulated":
        pytest.skip("needs the emulator")
    from .emulator import gpu

    yield gpu
    gpu.__init__()


@pytest.fixture
def import_benchmark(monkeypatch):
    """Imports a module of bench/. PyTorch's choices of TF32, which the benchmarks change, are put back afterwards."""
    import torch

    monkeypatch.syspath_prepend(ROOT / "bench")
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    yield importlib.import_module
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


@pytest.fixture(autouse=True)
def _on_the_gpu(request, monkeypatch):
    """Where a test tries several numbers of the CPU's threads, the emulator's threads run in several orders."""
    if request.path.parent.name != "gpu":
        mirror.install(monkeypatch)
    if request.config.getoption("gpu") == "emulated":
        from .emulator import ORDERS, gpu

        orders = itertools.cycle(ORDERS)
        monkeypatch.setattr(hotloop, "set_num_threads", lambda _: setattr(gpu, "order", next(orders)))
