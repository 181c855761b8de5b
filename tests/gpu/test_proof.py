"""The emulator and the compiler's checks can fail; and the GEMM kernel has the instructions that it should."""

import re

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hotloop
from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda import copying, rows, sums
from hotloop.kernels.cuda.attention import kernels as attention
from hotloop.kernels.cuda.gemm import fma, mma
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
def without(monkeypatch):
    """Takes the i-th call of an instruction out of the IR that the emulator runs, in each kernel that has one."""
    from .emulator import translation

    def forget():
        for factory in fma.kernel, mma.kernel, attention.kernel, sums._kernel, rows._kernel, copying._transposer:
            factory.cache_clear()
        plans.clear()

    def remove(instruction, index):
        def edited(text, name, compiled=translation.compiled):
            for call in [*re.finditer(rf"^ *call void .*{instruction}.*\s*\(\)$", text, re.MULTILINE)][index:][:1]:
                text = text[: call.start()] + text[call.end() :]
            return compiled(text, name)

        monkeypatch.setattr(translation, "compiled", edited)
        monkeypatch.setattr(Kernel, "cached", lambda _, make, *facts: make())
        forget()

    yield remove
    forget()


def is_right(call, expected, emulated, tolerance):
    results = [call(cupy.asarray(A)).get() for emulated.order in ORDERS]
    return all(np.allclose(result, expected, tolerance, tolerance * abs(expected).max()) for result in results)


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
def test_a_removed_barrier_shows(call, expected, barrier, emulated, without):
    assert is_right(call, expected, emulated, 1e-4)
    without("barrier0", barrier)
    assert not is_right(call, expected, emulated, 1e-4)


def product_in_tf32(a):
    hotloop.set_allow_tf32(True)
    return kernels.matmul(a[:, :256], a[:, :256].T)


def attention_in_16_bits(a):
    q = a[:, :960].astype(np.float16).reshape(1, 1, -1, 64)[:, :, :300]
    return kernels.attention(q, q, q).y


Q = A[:, :960].astype(np.float16).astype(np.float32).reshape(1, 1, -1, 64)[:, :, :300]
PIPELINES = {
    "GEMM": (product_in_tf32, A[:, :256] @ A[:, :256].T),
    "attention": (attention_in_16_bits, reference.attention(Q, Q, Q)[0]),
}


@pytest.mark.parametrize(
    ("name", "instruction", "index"),
    [*(("GEMM", "wait_group", i) for i in (0, 1)), ("GEMM", "barrier0", 1), ("attention", "wait_group", 0)],
)
def test_a_removed_wait_for_asynchronous_copies_shows(name, instruction, index, emulated, without):
    assert is_right(*PIPELINES[name], emulated, 2e-3)
    without(instruction, index)
    assert not is_right(*PIPELINES[name], emulated, 2e-3)


def test_a_copy_that_is_never_waited_for_is_caught(without):
    without("wait_group", 2)
    with pytest.raises(AssertionError, match="never waits for"):
        product_in_tf32(cupy.asarray(A))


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
    (kernel,) = {kernel for kernel, _ in emulated.events if kernel.name.startswith("gemm")}
    code = assembling.instructions(kernel.compile(capability), capability)
    assert ("HMMA.1688.F32.TF32" in code, code.count("FFMA") >= 512) == (tf32, not tf32)
    loads = (r"LDGSTS\S*\.128", "LDSM") if tf32 else (r"LDG\.E\.128", r"STS\.128")
    for wide in *loads, r"LDS\.128", r"STG\.E\.128":
        assert re.search(wide, code)
    assert not re.search(r"\b(LDL|STL|DMUL|DADD|DFMA|ATOM\w*|RED\w*)\b", code)
