import os
import signal
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest

# The tests, and the processes that they start, leave the user's own cache alone.
os.environ.setdefault("HOTLOOP_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernel-cache"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use to its makers
QUICK_CASES = 24  # of each test function, in the quick part


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["emulated", "real"], help="run tests/gpu, and the kernels' tests on that GPU")
    parser.addoption("--every-case", action="store_true", help="run all of tests/kernels at the other vector widths")
    parser.addoption("--most-cases", type=int, help="run a seeded sample of so many cases of each test function")
    parser.addoption("--part", choices=["quick", "rest"], help="a sample of the tests that are not slow, or all others")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C
    if config.getoption("gpu"):
        config.pluginmanager.import_plugin("gpu.plugin")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "gpu" and not config.getoption("gpu") else None


def _sampled(items, most):
    """A seeded sample of up to so many cases of each test function."""
    cases = {}
    for item in items:
        name = item.nodeid if item.get_closest_marker("every_case") else item.nodeid.partition("[")[0]
        cases.setdefault(name, []).append(item)
    return {item for name, group in cases.items() for item in Random(name).sample(group, min(most, len(group)))}


@pytest.hookimpl(trylast=True)  # after -k has chosen
def pytest_collection_modifyitems(config, items):
    kept = _sampled(items, most) if (most := config.getoption("most_cases")) else set(items)
    if part := config.getoption("part"):
        quick = _sampled([item for item in items if not item.get_closest_marker("slow")], QUICK_CASES)
        kept = kept & quick if part == "quick" else kept - quick
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=["bfloat16", "float16"])
def half(request):
    """Each 16-bit dtype, as NumPy's arrays have it."""
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, request.param, request.param))


def _replace_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def _shared_settings(module):
    """A getter and a setter for each thing that outlives a test of this module."""
    import hotloop

    yield hotloop.get_num_threads, hotloop.set_num_threads
    yield hotloop.get_conv_algorithm, hotloop.set_conv_algorithm
    yield hotloop.get_allow_tf32, hotloop.set_allow_tf32
    yield lambda: os.environ | {"PYTEST_CURRENT_TEST": ""}, _replace_environment  # pytest itself changes that one
    yield hotloop.get_cache_dir, lambda _: hotloop.set_cache_dir(None)
    if torch := sys.modules.get("torch"):
        yield torch.get_num_threads, torch.set_num_threads
    if generator := getattr(module, "RNG", None):
        yield lambda: generator.bit_generator.state, lambda state: setattr(generator.bit_generator, "state", state)


@pytest.fixture(autouse=True)
def _same_start_for_every_test(request):
    """Seeds PyTorch, and afterwards puts back what the test has changed, so that none depends on those before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    settings = [(read, write, read()) for read, write in _shared_settings(request.module)]
    yield
    for read, write, before in settings:
        if read() != before:
            write(before)
