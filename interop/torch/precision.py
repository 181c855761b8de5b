"""PyTorch's dtypes as ours, and the 16-bit products that PyTorch does faster on a CPU with instructions for them."""

import numpy as np
import torch

from hotloop.kernels.core.checks import DType
from hotloop.kernels.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

# The dtypes of real operands. Our bfloat16 needs no package beside NumPy.
DTYPES: dict[torch.dtype, DType] = {
    torch.float32: FLOAT32, torch.float64: FLOAT64, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16,
}  # fmt: skip
HALVES = frozenset([torch.bfloat16, torch.float16])

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
capabilities = torch.cpu.get_capabilities()
_AMX = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
# With one of these, oneDNN has a GEMM for the dtype, which is at least as fast as its float32 one.
_VECTOR_INSTRUCTIONS = {torch.bfloat16: ("avx512_bf16", "bf16"), torch.float16: ("avx512_fp16",)}
_THIN = 16  # a product with a side this short waits for memory, and not for arithmetic

HAS_AMX = "this CPU has AMX for its dtype, which PyTorch uses"
HAS_INSTRUCTIONS = "this CPU has instructions for its dtype, which PyTorch uses for so large a product"


def is_autocasting() -> bool:
    """Whether autocast is on for the CPU."""
    return is_any_autocast_enabled() and torch.is_autocast_enabled("cpu")  # the first is the quicker question


def from_torch(dtype: torch.dtype) -> DType:
    return DTYPES[dtype] if dtype in DTYPES else np.dtype(str(dtype).removeprefix("torch."))


def to_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def check_real(name: str, tensor: torch.Tensor) -> torch.dtype:
    """The dtype of an operation's first operand, which must be real. On a GPU, most kernels then refuse 16 bits."""
    if (dtype := tensor.dtype) not in DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {dtype}")
    return dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic, and of the statistics that a backward pass is given."""
    return torch.float32 if dtype in HALVES else dtype


def why_pytorch_multiplies(dtype: torch.dtype, shortest_side: int = 1) -> str | None:
    """Why a product, a convolution, attention or a recurrent layer in this dtype is left to PyTorch, or else None.

    `shortest_side` is the least of the product's rows, columns and terms. A recurrent layer gives none.
    """
    if dtype not in HALVES:
        return None
    if capabilities.get(_AMX[dtype]):
        return HAS_AMX
    if shortest_side > _THIN and any(map(capabilities.get, _VECTOR_INSTRUCTIONS[dtype])):
        return HAS_INSTRUCTIONS
    return None
