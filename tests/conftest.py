import os
import signal
from pathlib import Path

import numpy as np
import pytest

# The tests, and the processes that they start, leave the user's own cache alone.
os.environ.setdefault("HOTLOOP_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernel-cache"))


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["emulated", "real"], help="run tests/gpu, and the kernels' tests on that GPU")
    parser.addoption("--every-dtype", action="store_true", help="test each other vector width in both dtypes, not one")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C
    if config.getoption("gpu"):
        config.pluginmanager.import_plugin("gpu.plugin")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "gpu" and not config.getoption("gpu") else None


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    import hotloop

    count = hotloop.get_num_threads()
    yield
    hotloop.set_num_threads(count)
