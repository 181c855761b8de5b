"""What operations can ask of a GPU: a module of planners for each, and `link`. `cpu.backend` has the same."""

from . import (
    activation,
    batch_norm,
    conv,
    copying,
    elementwise,
    loss,
    matmul,
    pool,
    response_norm,
    rows,
    sparse,
    sums,
    update,
)
from .recurrent import passes as recurrent
from .runtime.runner import link

__all__ = [
    "activation", "batch_norm", "conv", "copying", "elementwise", "link", "loss", "matmul", "pool", "recurrent",
    "response_norm", "rows", "sparse", "sums", "update",
]  # fmt: skip
