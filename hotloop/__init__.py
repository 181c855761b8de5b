"""hotloop: deep-learning kernels written in Python with Numba."""

from hotloop.kernels.cpu.cache import get_cache_dir, set_cache_dir
from hotloop.kernels.cpu.threads import get_num_threads, set_num_threads

from ._version import __version__

__all__ = ["__version__", "get_cache_dir", "get_num_threads", "set_cache_dir", "set_num_threads"]
