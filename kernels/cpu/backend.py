"""What operations can ask of the CPU: a module of planners for each, and `link`. `cuda.backend` has the same."""

from . import (
    activation,
    batch_norm,
    copying,
    elementwise,
    matmul,
    norm,
    pool,
    response_norm,
    softmax,
    sparse,
    sums,
    update,
)
from .conv import passes as conv
from .loss import passes as loss
from .recurrent import passes as recurrent
from .runtime.runner import link

__all__ = [
    "activation", "batch_norm", "conv", "copying", "elementwise", "link", "loss", "matmul", "norm", "pool", "recurrent",
    "response_norm", "softmax", "sparse", "sums", "update",
]  # fmt: skip
