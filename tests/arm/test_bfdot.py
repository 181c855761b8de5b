"""For `make test-arm`, which runs this on an emulated Neoverse V1 beside the tests of the products themselves."""

import pytest

from hotloop.kernels.core.dtypes import FLOAT32
from hotloop.kernels.cpu.gemm.microkernel import row_microkernel
from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.conversions import PAIR
from hotloop.kernels.cpu.simd import pairs


@pytest.mark.skipif(target.NAME != "neoverse-v1", reason="needs the CPU that `make test-arm` names")
def test_bfloat16_products_take_the_instruction_by_default():
    assembly = row_microkernel.assembly(FLOAT32, b=PAIR)
    assert pairs.ARE_USED
    assert "bfdot" in assembly
    assert "fmla" not in assembly
