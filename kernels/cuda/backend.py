"""What operations can ask of a GPU: a module of planners for each, and `link`. `cpu.backend` has the same."""

from . import (
    activation,
    batch_norm,
    conv,
    copying,
    elementwise,
    loss,
    matmul,
    norm,
    pool,
    response_norm,
    softmax,
    sparse,
    sums,
    update,
)
from .recurrent import passes as recurrent
from .runtime.runner import link

__all__ = [
    "activation", "batch_norm", "conv", "copying", "elementwise", "link", "loss", "matmul", "norm", "pool", "recurrent",
    "response_norm", "softmax", "sparse", "sums", "update",
]  # fmt: skip
