"""`hotloop info`: what hotloop finds on this machine."""

import contextlib
import importlib.util
import os
import platform
import subprocess
from pathlib import Path

import numba
import numpy as np

from hotloop.kernels.cpu import tuning
from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.runtime import threads

from . import __version__, get_cache_dir, get_num_threads


def cpu() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _gpu() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        names = []
    if not names:
        return "none found"
    ready = all(map(importlib.util.find_spec, ("cupy", "numba_cuda")))
    return ", ".join(names) + ("" if ready else " (to use it: pip install 'hotloop[cuda]')")


def cache_is_writable() -> bool:
    folder = get_cache_dir().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def report() -> str:
    versions = f"Python {platform.python_version()}, Numba {numba.__version__}, NumPy {np.__version__}"
    warning = "" if cache_is_writable() else " (not writable: new kernels are compiled in each process)"
    facts = {
        "hotloop": f"{__version__} ({versions})",
        "CPU": f"{cpu()}, compiled for {target.NAME}",
        "vector width": f"{target.VECTOR_BITS} bits, register tile {tuning.TILE_ROWS} x {tuning.TILE_VECTORS} vectors",
        "threads": f"{get_num_threads()} ({threads.pool().layer})",
        "cache folder": f"{get_cache_dir().absolute()}{warning}",
        "GPU": _gpu(),
    }
    return "\n".join(f"{name:14}{value}" for name, value in facts.items())
