"""How many threads kernels use, and the pool that they come from."""

import contextlib
import ctypes
import importlib
import math
import multiprocessing
import operator
import os
import threading
from pathlib import Path
from typing import NamedTuple

import numba

from hotloop.kernels.core import settings

from . import contention, openmp

MOST_THREADS = 1024
_NUMBAS_PRIORITY = ["tbb", "omp", "workqueue"]
# The address of the C function by which a thread offers its core to others, or 0.
GIVE_WAY = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value if hasattr(os, "sched_yield") else 0


class Pool(NamedTuple):
    layer: str  # as Numba names them: "omp", "tbb" or "workqueue"
    parallel_for: int  # the address of the threading layer's entry point
    most_threads: int
    gate: "threading.Lock | None"  # to be held round a launch, where the layer cannot be entered twice


def _cgroup_cpus(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota of this process's control group and its ancestors, in cores."""
    cpus = math.inf
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                files = ["cpu.max"]  # version 2
            elif "cpu" in controllers.split(","):
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            innermost = Path(group.lstrip("/"))
            for folder in (innermost, *innermost.parents):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    text = " ".join((root / controllers / folder / name).read_text() for name in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        cpus = min(cpus, quota / period)
    return cpus


def quota() -> int:
    """The cores that this process's control group may use in all."""
    return math.ceil(min(_cgroup_cpus(), MOST_THREADS))


def _openmp_count() -> int:
    """The limit that `OMP_NUM_THREADS` sets. In a list, the first entry is for the outermost parallel regions."""
    with contextlib.suppress(ValueError):
        if (count := int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])) > 0:
            return count
    return MOST_THREADS  # OpenMP ignores such a value too


def _default_count() -> int:
    # Numba's count is NUMBA_NUM_THREADS, or else the size of the affinity mask.
    return min(numba.config.NUMBA_NUM_THREADS, _openmp_count(), quota())


def _was_forked() -> bool:
    """Whether this process was forked before hotloop was imported, as far as Linux tells."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


class _Limit(threading.local):
    count = _default_count()  # the process-wide count, which `Following` overrides for one Python thread


limit = _Limit()
_forked = _was_forked()
_pool: Pool | None = None
_starting = threading.Lock()
_monitor = None if os.environ.get("OMP_DYNAMIC", "").strip().lower() == "false" else contention.Monitor()


def _after_fork() -> None:
    global _forked
    _forked = True  # the parent's workers do not exist here, and GNU OpenMP would wait for them or abort


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def get_num_threads() -> int:
    """The most threads that a kernel uses. It is 1 in a forked child."""
    return 1 if _forked else limit.count


def usable_count() -> int:
    """The threads that a launch may use at this moment: `get_num_threads()`, or fewer while the cores are contended."""
    count = get_num_threads()
    return count if count == 1 or _monitor is None else _monitor.allowed(count)


class Following:
    """Within a `with`, this Python thread's kernels use another library's number of threads."""

    def __init__(self, count: int) -> None:
        self._count = min(count, MOST_THREADS)

    def __enter__(self) -> None:
        self._outer, limit.count = vars(limit).get("count"), self._count

    def __exit__(self, *_: object) -> None:
        if self._outer is None:
            del limit.count
        else:
            limit.count = self._outer


def set_num_threads(n: int) -> None:
    """Let kernels use up to `n` threads, in the whole process. Results do not depend on it."""
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, got {n!r}")
    if not 1 <= n <= MOST_THREADS:
        raise ValueError(f"n must be between 1 and {MOST_THREADS}, got {n}")
    _Limit.count = operator.index(n)
    settings.changes.value += 1


def pool() -> Pool:
    """The thread pool, which is chosen on first use: OpenMP's, unless the user has named a layer to Numba."""
    global _pool
    if (chosen := _pool) is None:
        with _starting:
            chosen = _pool = _pool or _openmp_pool() or _numba_pool()
    return chosen


def choose_pool_again() -> None:
    """Forget the pool. Call it after importing a library that may have brought another OpenMP runtime."""
    global _pool
    _pool = None


def _openmp_pool() -> Pool | None:
    """A pool on OpenMP, if it is there and allowed. Numba's pool is not started, so the user's code is unaffected."""
    config = numba.config
    reordered = "NUMBA_THREADING_LAYER_PRIORITY" in os.environ or config.THREADING_LAYER_PRIORITY != _NUMBAS_PRIORITY
    if reordered or str(config.THREADING_LAYER).lower() != "default":
        return None
    parallel_for = openmp.parallel_for()
    return None if parallel_for is None else Pool("omp", parallel_for, MOST_THREADS, None)


def _numba_pool() -> Pool:
    start_method = multiprocessing.get_start_method(allow_none=True)
    # Starting sets OpenMP's thread count, which PyTorch reads too. That setting is per thread, so spend a thread on it.
    starter = threading.Thread(target=_try_to_start)
    starter.start()
    starter.join()
    numba.get_num_threads()  # if the start failed, this raises the same error in the caller's thread
    multiprocessing.set_start_method(start_method, force=True)  # Numba fixes it, which would deny the user a choice
    layer = numba.threading_layer()
    module = importlib.import_module(f"numba.np.ufunc.{'workqueue' if layer == 'workqueue' else layer + 'pool'}")
    most = MOST_THREADS if layer == "omp" else numba.config.NUMBA_NUM_THREADS  # only OpenMP grows its pool
    return Pool(layer, module.parallel_for, most, threading.Lock() if layer == "workqueue" else None)


def _try_to_start() -> None:
    with contextlib.suppress(ValueError):
        numba.get_num_threads()
