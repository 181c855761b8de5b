"""The emulator and the compiler's checks can fail; and the GEMM kernel has the instructions that it should."""

import re

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hotloop
from hotloop import kernels
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda import copying, rows, sums
from hotloop.kernels.cuda.gemm import microkernel
from hotloop.kernels.cuda.jit import intrinsics
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Kernel, Launch, Ptr, variants
from hotloop.kernels.ops.dispatch import planned

from .emulator import ORDERS, assembling

A = np.random.default_rng(0).standard_normal((70, 1100)).astype(np.float32)
SINGLE = np.dtype(np.float32)
pytestmark = pytest.mark.usefixtures("emulated")


def test_arrays_refuse_numpy():
    x = cupy.asarray(A)
    for attempt in np.asarray, np.exp, lambda x: x * 2, lambda x: x.sum(), lambda x: A + x, lambda x: x > 0:
        with pytest.raises(TypeError):
            attempt(x)


@pytest.fixture
def without_barrier(monkeypatch):
    """Takes a kernel's i-th barrier out of the IR that the emulator runs."""
    from .emulator import translation

    def forget():
        for factory in microkernel.kernel, sums._kernel, rows._kernel, copying._transposer:
            factory.cache_clear()
        plans.clear()

    def remove(index):
        def edited(text, name, compiled=translation.compiled):
            barrier = re.findall(r'^ *call void @"llvm.nvvm.barrier0"\(\)$', text, re.MULTILINE)[0]
            parts = text.split(barrier)
            return compiled(barrier.join(parts[: index + 1]) + barrier.join(parts[index + 1 :]), name)

        monkeypatch.setattr(translation, "compiled", edited)
        monkeypatch.setattr(Kernel, "cached", lambda _, make, *facts: make())
        forget()

    yield remove
    forget()


@pytest.mark.parametrize(
    ("call", "expected", "barrier"),
    [
        (lambda a: kernels.matmul(a[:, :64], a[:, :64].T), A[:, :64] @ A[:, :64].T, 0),
        (lambda a: kernels.activate(a.T, None, out=cupy.empty(a.T.shape, a.dtype)), A.T, 0),
        (lambda a: kernels.loss("mae", a[0], a[1], reduction="sum"), abs(A[0] - A[1]).sum(), 0),
        *((kernels.softmax, np.exp(A) / np.exp(A).sum(1, keepdims=True), i) for i in (1, 2, 3)),
    ],
    ids=["GEMM", "transpose", "sum", "rows 1", "rows 2", "rows 3"],
)
def test_a_removed_barrier_shows(call, expected, barrier, emulated, without_barrier):
    def all_right():
        results = [call(cupy.asarray(A)).get() for emulated.order in ORDERS]
        return all(np.allclose(result, expected, rtol=1e-4, atol=1e-4 * abs(expected).max()) for result in results)

    assert all_right()
    without_barrier(barrier)
    assert not all_right()


@intrinsics.unrolled
def _shifted_quad(x):
    intrinsics.store_aligned(x, intrinsics.load_aligned(x + 1))


@variants
def _faulty(dtype, fault):
    @cuda.jit
    def misaligned(plan: int, x: Ptr):
        _shifted_quad(x)

    @cuda.jit
    def divergent(plan: int, x: Ptr):
        if cuda.threadIdx.x < 32:
            cuda.syncthreads()

    @cuda.jit
    def widened(plan: int, x: Ptr):
        x[0] *= 0.1

    @cuda.jit
    def spilled(plan: int, x: Ptr):
        room = cuda.local.array(64, np.float32)
        for i in range(64):
            room[i] = x[i] * x[i]  # a plain copy would be optimised away
        x[0] = room[plan[0]]

    return Kernel(locals()[fault], 64)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("misaligned", "misaligned access"), ("divergent", "wait at different"), ("widened", "f64"), ("spilled", "stack")],
)
def test_a_faulty_kernel_is_caught(fault, message):
    with pytest.raises(AssertionError, match=message):
        planned()(lambda x: Launch(_faulty(SINGLE, fault), (0,), 1).add_step(x))(cupy.asarray(A))
    assert_allclose(kernels.activate(cupy.asarray(A), "relu").get(), A.clip(0))


@pytest.mark.parametrize("capability", assembling.CAPABILITIES)
@pytest.mark.parametrize("tf32", [False, True])
def test_the_gemm_kernel_has_wide_accesses_and_with_tf32_tensor_cores(capability, tf32, emulated):
    hotloop.set_allow_tf32(tf32)
    x, w, emulated.events = cupy.asarray(np.ones((1, 8, 9, 9), "f4")), cupy.asarray(np.ones((8, 8, 3, 3), "f4")), []
    kernels.conv(x, w)
    (kernel,) = {kernel for kernel, _ in emulated.events if kernel.name == "gemm_microkernel_kernel"}
    code = assembling.instructions(kernel.compile(capability), capability)
    assert ("HMMA.1688.F32.TF32" in code, code.count("FFMA") >= 512) == (tf32, not tf32)
    for wide in r"LDG\.E\.128", r"LDS\.128", r"STS\.128", r"STG\.E\.128":
        assert re.search(wide, code)
    assert not re.search(r"\b(LDL|STL|DMUL|DADD|DFMA|ATOM\w*|RED\w*)\b", code)
