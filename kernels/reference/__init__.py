"""What each kernel computes, in plain float64 NumPy. It shares no code with the kernels, and they never call it.

These are definitions and test oracles: slow, and with no checks. Options are spelled as for the front functions.
"""

from .elementwise import activate, activate_backward, adam_step
from .linear import matmul, matmul_backward
from .losses import softmax, softmax_backward, softmax_cross_entropy, softmax_cross_entropy_backward
from .normalization import batch_norm, batch_norm_backward
from .windows import avg_pool, avg_pool_backward, conv, conv_backward, max_pool, max_pool_backward

__all__ = [
    "activate",
    "activate_backward",
    "adam_step",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward",
    "matmul",
    "matmul_backward",
    "max_pool",
    "max_pool_backward",
    "softmax",
    "softmax_backward",
    "softmax_cross_entropy",
    "softmax_cross_entropy_backward",
]
