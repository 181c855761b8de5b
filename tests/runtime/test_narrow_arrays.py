"""What all operations share about narrow numbers: other libraries' arrays, refusals, memory and compiles."""

import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from narrow import BFLOAT16, FLOAT16
from support import planned_steps, run_python

from hotloop import kernels
from hotloop.kernels import matmul, pack

A, W = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("bfloat16", [lambda v: torch.from_numpy(v).bfloat16(), lambda v: jnp.asarray(v, "bfloat16")])
def test_other_libraries_bfloat16_is_read_in_place(bfloat16):
    y = kernels.matmul(bfloat16(A), bfloat16(W.T.copy()).T)
    assert y.dtype == BFLOAT16
    np.testing.assert_array_equal(y, A @ W)


def test_tensors_and_snapshots_need_no_further_package():
    code = """
        import pickle, sys
        sys.modules["ml_dtypes"] = None
        import torch
        from hotloop import kernels
        a, w, out = torch.arange(6.0).reshape(2, 3), torch.arange(12.0).reshape(3, 4), torch.empty(2, 4).bfloat16()
        kernels.matmul(kernels.activate(a.bfloat16(), None), w.bfloat16(), out=out)
        assert torch.equal(out.float(), a @ w)
        assert (kernels.matmul(a, snapshot := kernels.pack(w, torch.bfloat16)) == (a @ w).numpy()).all()
        print(pickle.dumps(snapshot).hex())
    """
    snapshot = pickle.loads(bytes.fromhex(run_python(code).stdout))
    assert snapshot.dtype == BFLOAT16
    np.testing.assert_array_equal(kernels.matmul(A, snapshot), A @ W)


def test_a_bfloat16_scalar_is_a_number_to_an_epilogue():
    a, w = A.astype(BFLOAT16), W.astype(BFLOAT16)
    np.testing.assert_array_equal(matmul(a, w, activation=lambda z, y: z * y, operands=[a[0, 2]]), 2 * A @ W)


def int8_that_matmul_has_used():
    kernels.matmul(np.ones(3, np.float32), snapshot := kernels.pack(np.ones((3, 3), np.float32), "int8"))
    return snapshot


HALF_A, HALF_W = A.astype(FLOAT16), W.astype(FLOAT16)
REFUSALS = {
    "b must be bfloat16 like .*, got float16": lambda: matmul(A.astype(BFLOAT16), HALF_W),
    "b must be float32 like .*, got bfloat16": lambda: matmul(A, W.astype(BFLOAT16)),
    "bias must be float16 like .*, got float32": lambda: matmul(HALF_A, HALF_W, W[0]),
    "out must be float16 like .*, got float32": lambda: matmul(HALF_A, HALF_W, out=A @ W),
    "a must be bfloat16, float16, float32 or float64, got int8": lambda: matmul(np.int8(A), np.int8(W)),
    "b must be float64 like .*, got int8": lambda: matmul(np.float64(A), pack(W, "int8")),
    "b must be float16 like .*, got int8": lambda: matmul(HALF_A, pack(W, "int8")),
    "b must be float32 like .*, got float16": lambda: kernels.matmul_backward(A @ W, A, pack(W, "float16")),
    "w must be float32 like .*, got float16": lambda: kernels.conv(A[None], pack(A[None], "float16")),
    "dtype must be one of 'bfloat16', 'float16', 'int8'; got 'int4'": lambda: pack(W, "int4"),
    "w must be float32 or have 16 bits.* got float64": lambda: pack(np.float64(W), "bfloat16"),
    r"w must be a matrix .* got shape \(1, 3, 4\)": lambda: pack(W[None], "int8"),
    "w_ih must be a snapshot with a scale for each index of axis 0": lambda: kernels.rnn(
        A[None], int8_that_matmul_has_used(), W[:, :3]
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_mixed_and_unsupported_dtypes_are_refused_by_name(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("int8", 1)])
def test_a_narrow_snapshot_that_has_been_used_holds_only_narrow_weights(dtype, size):
    w = np.ones((1024, 1024), np.float32)
    kernels.matmul(w[:1], kernels.pack(w, dtype))  # compiles, and grows the scratch
    tracemalloc.start()
    kernels.matmul(w[:1], snapshot := kernels.pack(w, dtype))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert snapshot.shape == w.shape
    assert w.size * size <= held < 1.1 * w.size * size


@pytest.mark.parametrize(("m", "n", "k"), [(1, 4096, 4096), (2048, 2048, 2048), (30_000, 64, 256)])
def test_a_product_widens_no_whole_operand(m, n, k):
    a, b = np.zeros((m, k), BFLOAT16), np.zeros((k, n), BFLOAT16)
    ((_, _, schedule),) = planned_steps(lambda: kernels.matmul(a, b))
    assert schedule.shared_bytes + schedule.scratch_bytes < 2 << 20


def test_float32_loads_no_code_for_narrow_numbers():
    code = """
        import sys
        import numpy as np
        from hotloop import kernels
        from hotloop.kernels.cpu.jit.compiler import ROUTINES
        x, w = np.ones((2, 16, 9, 9), np.float32), np.ones((16, 16, 3, 3), np.float32)
        kernels.conv_backward(kernels.conv(x, kernels.pack(w), activation="gelu"), x, w)
        kernels.layer_norm(kernels.matmul(x, kernels.pack(x[0, 0]), activation=lambda z, y: z * y, operands=[x]))
        kernels.rnn(kernels.attention(x, x, x).y[0], x[0, 0], x[0, 0])
        loaded = {str(variant) for routine in ROUTINES.values() for variant in routine._addresses}
        print(*loaded, "ml_dtypes" in sys.modules)
    """
    assert run_python(code).stdout.split() == ["float32", "False"]
