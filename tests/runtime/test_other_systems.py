"""macOS and Windows, as far as mocks can show them: hotloop's modules see only their part of the standard library."""

import sys

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mocks the other systems on Linux")

# What each system lacks. Other libraries keep the real modules, since they run on Linux here.
LINUX_ONLY = ["os.sched_getaffinity", "os.sched_setaffinity"]
POSIX_ONLY = [
    "fcntl", "resource", "mmap.MADV_DONTNEED", "os.fork", "os.register_at_fork", "os.sched_yield", "os.sysconf",
    "time.CLOCK_MONOTONIC", "time.clock_gettime",
]  # fmt: skip
SYSTEMS = {"darwin": LINUX_ONLY, "win32": LINUX_ONLY + POSIX_ONLY}

PRETEND = """
    import builtins, ctypes, importlib, sys

    class Library(ctypes.CDLL):
        def __init__(self, name):
            if name is not None:
                raise OSError(f"no such library: {name}")
            if platform == "win32":
                raise TypeError("argument of type 'NoneType' is not iterable")
            super().__init__(name)

    changed = {"sys.platform": platform, "os.name": "nt" if platform == "win32" else "posix", "ctypes.CDLL": Library}

    class Seen:
        def __init__(self, module):
            self._module = module

        def __getattr__(self, name):
            if (path := f"{self._module.__name__}.{name}") in missing:
                raise AttributeError(path)
            return changed.get(path, getattr(self._module, name))

    def mocked_import(name, namespace=None, *rest, real=builtins.__import__, **options):
        is_ours = (namespace or {}).get("__name__", "").startswith("hotloop")
        if is_ours and name in missing:
            raise ModuleNotFoundError(name)
        module = real(name, namespace, *rest, **options)
        return Seen(module) if is_ours and name in ("ctypes", "mmap", "os", "sys", "time") else module

    def hide_linuxs_folders(event, arguments):
        if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(arguments[0])

    builtins.__import__ = mocked_import
    sys.addaudithook(hide_linuxs_folders)
"""

USE = """
    import time
    import numba, numpy as np, pytest
    import hotloop
    from hotloop import _info, kernels, layers, optim, training
    from hotloop.bench.command import keep_freed_memory
    from hotloop.kernels.core import disk_cache
    from hotloop.kernels.core.plan import Planner
    from hotloop.kernels.cpu import backend, clock

    for module in disk_cache._SOURCES:
        if ".cuda" not in module:
            importlib.import_module(module.removesuffix(".__init__"))
    keep_freed_memory()
    assert "threads" in _info.report()

    hotloop.set_num_threads(2)
    assert (kernels.matmul(np.ones((300, 200), np.float32), np.ones((200, 300), np.float32)) == 200).all()

    x = np.random.default_rng(0).standard_normal((64, 5)).astype(np.float32)
    y = x @ np.arange(5, dtype=np.float32)[:, None]
    net = layers.MultiLayerNetwork([layers.OutputLayer(1, loss="mse")], input_shape=(5,), seed=0)
    opt = optim.SGD(net.parameters(), lr=0.2)
    training.fit(net, opt, x, y, batch_size=32, epochs=30, verbose=0)
    for _ in range(2):  # the second replaces the first
        hotloop.save("model.safetensors", net)
    np.testing.assert_allclose(hotloop.load("model.safetensors")[0].output(x), y, atol=1e-3)

    planner = Planner(backend)
    reading, plan = clock.add_reading(planner), planner.finish(None)
    before = time.monotonic_ns()  # on Linux, this is the clock of `perf_counter` too
    plan.run([])
    assert before <= reading @ [10**9, 1] <= time.monotonic_ns()

    with pytest.raises(hotloop.interop.c.ExportError, match=f"only on Linux, and this system is {platform}"):
        hotloop.interop.c.export("library")
    if platform == "win32":
        with pytest.raises(numba.TypingError, match="only on Linux and macOS"):
            numba.njit(lambda x: kernels.softmax(x))(x)
"""


@pytest.mark.parametrize("platform", SYSTEMS)
def test_kernels_and_networks_work_and_the_rest_says_what_it_needs(platform, tmp_path):
    run_python(f"\n    platform, missing = {platform!r}, {SYSTEMS[platform]}" + PRETEND + USE, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
