"""hotloop: deep-learning kernels written in Python with Numba."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a clone, kernels/ and the other subpackages lie beside this folder. Only an install moves them into it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).resolve().parent.parent))

from hotloop import interop, kernels
from hotloop.kernels.core.disk_cache import get_cache_dir, set_cache_dir
from hotloop.kernels.core.settings import get_allow_tf32, get_conv_algorithm, set_allow_tf32, set_conv_algorithm
from hotloop.kernels.cpu.runtime.threads import get_num_threads, set_num_threads

from ._version import __version__

if TYPE_CHECKING:
    from hotloop import bench, layers, optim, training
    from hotloop.training.saving import load, save

__all__ = [
    "__version__",
    "bench",
    "get_allow_tf32",
    "get_cache_dir",
    "get_conv_algorithm",
    "get_num_threads",
    "interop",
    "kernels",
    "layers",
    "load",
    "optim",
    "save",
    "set_allow_tf32",
    "set_cache_dir",
    "set_conv_algorithm",
    "set_num_threads",
    "training",
]


def __getattr__(name: str) -> Any:
    """Import on first use whatever the kernels do not need, which saves a third of the start-up time."""
    if name in ("load", "save"):
        return getattr(importlib.import_module(f"{__name__}.training.saving"), name)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
