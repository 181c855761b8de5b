"""numba-cuda, imported with what it needs."""

import functools

import numpy as np

from hotloop.kernels.core.devices import missing

if not hasattr(np, "row_stack"):  # which NumPy 2.5 has dropped, and numba-cuda 0.30 still names
    np.row_stack = np.vstack  # type: ignore[attr-defined, unused-ignore]

try:
    import numba_cuda
    from numba import cuda
    from numba.cuda import types
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.extending import intrinsic
except ImportError as error:
    raise missing("numba-cuda", error) from error

__all__ = ["cuda", "intrinsic", "types", "versions"]


@functools.cache
def versions() -> tuple[str, bytes]:
    """What identifies the compiler: numba-cuda's version, and an empty module's PTX, which names NVVM's release."""
    compiler = nvvm.NVVM()
    major, minor, *_ = compiler.get_ir_version()
    empty = f"""
        target triple = "nvptx64-nvidia-cuda"
        target datalayout = "{compiler.data_layout}"
        !nvvmir.version = !{{!0}}
        !0 = !{{i32 {major}, i32 {minor}}}
    """
    return numba_cuda.__version__, nvvm.compile_ir(empty, arch="compute_80")
