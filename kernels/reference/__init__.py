"""What each kernel computes, in plain float64 NumPy. It shares no code with the kernels, and they never call it.

These are definitions and test oracles: slow, and with no checks. Options are spelled as for the operations.
"""

from .activation import activate, activate_backward
from .attention import attention
from .batch_norm import batch_norm, batch_norm_backward
from .conv import conv, conv_backward
from .conv_transpose import conv_transpose
from .elementwise import prelu
from .loss import huber_loss, huber_loss_backward, loss, softmax_cross_entropy
from .matmul import matmul, matmul_backward
from .norm import group_norm, layer_norm, local_response_norm, rms_norm
from .pool import avg_pool, avg_pool_backward, lp_pool, max_pool, max_pool_backward
from .recurrent import gru, lstm, recurrent, rnn
from .rowwise import rowwise
from .scan import selective_scan
from .softmax import softmax, softmax_backward
from .sparse import embedding, embedding_backward, sparse_apply_proximal_gradient_descent
from .update import adam_step, apply_proximal_gradient_descent
from .upsample import upsample

__all__ = [
    "activate",
    "activate_backward",
    "adam_step",
    "apply_proximal_gradient_descent",
    "attention",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward",
    "conv_transpose",
    "embedding",
    "embedding_backward",
    "group_norm",
    "gru",
    "huber_loss",
    "huber_loss_backward",
    "layer_norm",
    "local_response_norm",
    "loss",
    "lp_pool",
    "lstm",
    "matmul",
    "matmul_backward",
    "max_pool",
    "max_pool_backward",
    "prelu",
    "recurrent",
    "rms_norm",
    "rnn",
    "rowwise",
    "selective_scan",
    "softmax",
    "softmax_backward",
    "softmax_cross_entropy",
    "sparse_apply_proximal_gradient_descent",
    "upsample",
]
