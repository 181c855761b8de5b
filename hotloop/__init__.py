"""hotloop: deep-learning kernels written in Python with Numba."""

from hotloop import bench, interop, kernels, layers, optim, training
from hotloop.kernels.conv_passes import get_conv_algorithm, set_conv_algorithm
from hotloop.kernels.cpu.cache import get_cache_dir, set_cache_dir
from hotloop.kernels.cpu.threads import get_num_threads, set_num_threads
from hotloop.kernels.precision import get_allow_tf32, set_allow_tf32
from hotloop.training.saving import load, save

from ._version import __version__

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
