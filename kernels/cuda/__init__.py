"""The CUDA back end: `@cuda.jit` kernels, and the planning of their launches on checked CuPy arrays.

A module is imported when it is first named, so that nothing needs numba-cuda until a GPU's array has been seen.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import conv, copying, elementwise, loss, matmul, norm, sparse, sums, update, windows
    from .recurrent import passes as recurrent_passes

__all__ = [
    "convolution", "copying", "losses", "mapping", "matmul", "normalization", "recurrent", "scatter", "summing",
    "update", "windows",
]  # fmt: skip


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
