"""The micro-kernel's NEON code, cross-compiled on this machine."""

import re

import pytest
from support import run_python

pytestmark = pytest.mark.slow
LINUX, MACOS = "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0"


def unrolled_loops(triple, cpu, routine, variant):
    """The instructions of each basic block with at least 96 multiply-adds: four terms for a whole tile."""
    code = f"""
        from cross_compiling import compile_for
        compile_for({triple!r}, {cpu!r})
        from hotloop.kernels.core.dtypes import FLOAT32, FLOAT64
        from hotloop.kernels.cpu.jit.compiler import ROUTINES
        from hotloop.kernels.cpu.jit.conversions import PAIR
        from hotloop.kernels.cpu.simd import pairs
        assert pairs.ARE_USED == {cpu == "neoverse-v1"}
        print(ROUTINES[{routine!r}].assembly({variant}))
    """
    assembly = run_python(code, env={"HOTLOOP_BFLOAT16_DOTS": None}).stdout
    blocks = re.split(r"^(?:\.?LBB\w+:|\t(?:b|b\.\w+|[ct]bn?z)\t.*)", assembly, flags=re.MULTILINE)
    blocks = [re.findall(r"^\t([a-z].*)", block, flags=re.MULTILINE) for block in blocks]
    return [block for block in blocks if sum(line.startswith(("fmla", "bfdot")) for line in block) >= 96]


@pytest.mark.parametrize(
    ("triple", "cpu", "routine", "variant", "instruction", "count"),
    [
        (LINUX, "neoverse-n1", "tile_microkernel", "FLOAT32", "fmla", 4),
        (LINUX, "neoverse-v1", "tile_microkernel", "FLOAT32, b=PAIR", "bfdot", 4),
        (LINUX, "neoverse-n1", "gemm_plain_multiply_plain", "FLOAT64", "fmla", 2),
        (MACOS, "apple-m1", "gemm_plain_multiply_plain", "FLOAT32", "fmla", 2),
    ],
)
def test_the_hot_loops_multiply_by_lane_and_spill_no_vector(triple, cpu, routine, variant, instruction, count):
    loops = unrolled_loops(triple, cpu, routine, variant)
    assert len(loops) == count
    for loop in loops:
        products = [line for line in loop if re.match(rf"{instruction}\b.*\[\d\]$", line)]
        others_on_vectors = [line for line in loop if line not in products and re.search(r"\b[vqds]\d+\b", line)]
        assert all(re.match(r"ld(r|p|ur)\t", line) and "[sp" not in line for line in others_on_vectors), loop
        assert len(products) > 2 * len(others_on_vectors)
