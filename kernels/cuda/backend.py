"""What operations can ask of a GPU: a module of planners for each, and `link`. `cpu.backend` has the same."""

from . import (
    conv,
    copying,
    elementwise,
    loss,
    matmul,
    mixture,
    pool,
    resample,
    response_norm,
    rows,
    scan,
    sparse,
    sums,
    update,
)
from .attention import passes as attention
from .recurrent import passes as recurrent
from .runtime.runner import link

__all__ = [
    "attention", "conv", "copying", "elementwise", "link", "loss", "matmul", "mixture", "pool", "recurrent",
    "resample", "response_norm", "rows", "scan", "sparse", "sums", "update",
]  # fmt: skip
