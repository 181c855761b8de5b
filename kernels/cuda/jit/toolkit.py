"""numba-cuda, imported with what it needs."""

import numpy as np

from hotloop.kernels.core.devices import missing

if not hasattr(np, "row_stack"):  # which NumPy 2.5 has dropped, and numba-cuda 0.30 still names
    np.row_stack = np.vstack  # type: ignore[attr-defined, unused-ignore]

try:
    import numba_cuda
    from numba import cuda
    from numba.cuda import types
    from numba.cuda.extending import intrinsic
except ImportError as error:
    raise missing("numba-cuda", error) from error

VERSION = numba_cuda.__version__
__all__ = ["VERSION", "cuda", "intrinsic", "types"]
