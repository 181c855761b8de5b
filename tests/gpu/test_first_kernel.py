"""The steps from a bare machine to one kernel's result, in their order. The first that fails names what is missing."""

import platform

import cupy
import numpy as np

from hotloop import kernels
from hotloop.kernels.core import devices

VALUES = np.linspace(-2, 2, 1001, dtype=np.float32)


def test_cupy_finds_a_gpu_of_a_supported_capability():
    print(f"\nPython {platform.python_version()}, NumPy {np.__version__}, CuPy {cupy.__version__}")
    assert devices.cupy().cuda.runtime.getDeviceCount() > 0
    print(devices.facts(0))  # which refuses an older GPU


def test_an_array_goes_to_the_gpu_and_back():
    np.testing.assert_array_equal(cupy.asarray(VALUES).get(), VALUES)


def test_cupy_compiles_and_runs_a_kernel_of_its_own():
    np.testing.assert_array_equal(cupy.asarray(VALUES).astype(np.float64).get(), VALUES)


def test_numba_cuda_finds_its_compiler():
    import numba

    from hotloop.kernels.cuda.jit import toolkit

    version, ptx = toolkit.versions()
    facts = [line for line in ptx.decode().splitlines() if "release" in line or line.startswith(".version")]
    print(f"\nNumba {numba.__version__}, numba-cuda {version}", *facts, sep="\n")
    assert facts


def test_our_kernel_compiles_loads_and_gives_the_right_values():
    np.testing.assert_array_equal(kernels.activate(cupy.asarray(VALUES), "relu").get(), np.maximum(VALUES, 0))
