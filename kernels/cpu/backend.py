"""What operations can ask of the CPU: a module of planners for each, and `link`. `cuda.backend` has the same."""

from . import copying, elementwise, matmul, pool, resample, response_norm, rows, scan, sparse, sums, update
from .attention import passes as attention
from .conv import passes as conv
from .loss import mixture
from .loss import reduction as loss
from .recurrent import passes as recurrent
from .runtime.runner import link

__all__ = [
    "attention", "conv", "copying", "elementwise", "link", "loss", "matmul", "mixture", "pool", "recurrent",
    "resample", "response_norm", "rows", "scan", "sparse", "sums", "update",
]  # fmt: skip
