"""The kernels at the vector widths that this process does not use."""

import concurrent.futures
import re

import pytest
from support import ROOT, run_python

from hotloop.kernels.cpu.jit import target

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not target.IS_X86, reason="names x86 CPUs")]
CPUS = {128: "x86-64", 256: "x86-64-v3", 512: "x86-64-v4"}


def by_name(bits):
    return {"NUMBA_CPU_NAME": CPUS[bits], "NUMBA_CPU_FEATURES": "", "HOTLOOP_VECTOR_BITS": None}


def kernel_tests_at(bits, left_out):
    # Of the narrow tests, which compile every kernel again, the sample has those of the conversions and the copies.
    chosen = (
        ["-k", f"not {left_out} and (not test_narrow or test_narrow_elementwise)", "--most-cases=5"] if left_out else []
    )
    code = f"""
        import pytest
        from hotloop.kernels.cpu.jit import target
        assert target.VECTOR_BITS == {bits}
        raise SystemExit(pytest.main(["-q", "-x", "--tb=short", "-p", "no:cacheprovider", "tests/kernels", *{chosen}]))
    """
    env = by_name(bits) if bits < target.VECTOR_BITS else {"HOTLOOP_VECTOR_BITS": bits}
    return run_python(code, env={**env, "OMP_WAIT_POLICY": "passive"}, cwd=ROOT).stdout


def test_kernel_tests_pass_at_the_other_widths(request):
    """A width beyond the CPU's runs with the same tiles, blocks and masks, each vector split into narrower ones."""
    left_out = (None, None) if request.config.getoption("every_case") else ("float32", "float64")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for report in pool.map(kernel_tests_at, [bits for bits in CPUS if bits != target.VECTOR_BITS], left_out):
            assert int(re.search(r"(\d+) passed", report)[1]) > 300


@pytest.mark.parametrize(("bits", "register", "sums"), [(256, "ymm", 12), (512, "zmm", 24)])
def test_the_hot_loop_keeps_its_tile_in_registers(bits, register, sums, dtype):
    code = f"""
        import numpy as np
        from hotloop.kernels.cpu.jit.compiler import ROUTINES
        print(ROUTINES["tile_microkernel"].assembly(np.dtype("{dtype}")))
    """
    blocks = re.split(r"^\.LBB\w+:", run_python(code, env=by_name(bits)).stdout, flags=re.MULTILINE)
    loop = max(blocks, key=lambda block: block.count("vfmadd")).partition("\tj")[0]
    assert len(re.findall(rf"vfmadd\w+\s.*%{register}", loop)) == 8 * sums  # it is unrolled
    assert "%rsp" not in loop


def test_numba_cpu_features_select_the_width():
    code = "from hotloop.kernels.cpu.jit import target; print(target.VECTOR_BITS)"
    for features, bits in ("+avx", 128), ("+avx2,+fma", 256), ("+avx512f", 512):
        assert int(run_python(code, env={**by_name(128), "NUMBA_CPU_FEATURES": features}).stdout) == bits


def test_avx_512_has_one_dot_product_for_each_pair_and_does_not_use_it_unasked():
    code = """
        from hotloop.kernels.core.dtypes import FLOAT32
        from hotloop.kernels.cpu.gemm.microkernel import row_microkernel
        from hotloop.kernels.cpu.jit.conversions import PAIR
        from hotloop.kernels.cpu.simd import pairs
        assert not pairs.ARE_USED
        print(row_microkernel.assembly(FLOAT32, b=PAIR))
    """
    env = {**by_name(512), "NUMBA_CPU_FEATURES": "+avx512bf16", "HOTLOOP_BFLOAT16_DOTS": None}
    assembly = run_python(code, env=env).stdout
    assert re.search(r"vdpbf16ps\s.*%zmm", assembly)
    assert "vfmadd" not in assembly
