"""The public operations. Each checks its arguments, allocates its results and runs kernels. See docs/kernels.md."""

from hotloop._pickling import publish

from . import name_clash

if __name__ != "kernels" or not name_clash.import_hidden_package(__name__):
    from . import math, primitives
    from .formulas.cells import cell
    from .njit.registration import register as _register_with_numba
    from .ops.activation import ACTIVATIONS, activate, activate_backward
    from .ops.attention import attention, attention_backward
    from .ops.batch_norm import batch_norm, batch_norm_backward
    from .ops.conv import conv, conv_backward
    from .ops.conv_transpose import conv_transpose, conv_transpose_backward
    from .ops.dropout import dropout, dropout_backward
    from .ops.elementwise import elementwise, elementwise_backward, prelu, prelu_backward
    from .ops.loss import (
        LOSSES,
        huber_loss,
        huber_loss_backward,
        loss,
        loss_backward,
        softmax_cross_entropy,
        softmax_cross_entropy_backward,
    )
    from .ops.matmul import matmul, matmul_backward
    from .ops.norm import (
        group_norm,
        group_norm_backward,
        layer_norm,
        layer_norm_backward,
        local_response_norm,
        local_response_norm_backward,
        rms_norm,
        rms_norm_backward,
    )
    from .ops.packing import pack
    from .ops.pool import avg_pool, avg_pool_backward, lp_pool, lp_pool_backward, max_pool, max_pool_backward
    from .ops.recurrent import gru, gru_backward, lstm, lstm_backward, recurrent, recurrent_backward, rnn, rnn_backward
    from .ops.rowwise import rowwise, rowwise_backward
    from .ops.scan import selective_scan, selective_scan_backward
    from .ops.softmax import softmax, softmax_backward
    from .ops.sparse import RowSparse, embedding, embedding_backward, sparse_apply_proximal_gradient_descent
    from .ops.update import adam_step, apply_proximal_gradient_descent
    from .ops.upsample import upsample, upsample_backward

__all__ = [
    "ACTIVATIONS",
    "LOSSES",
    "RowSparse",
    "activate",
    "activate_backward",
    "adam_step",
    "apply_proximal_gradient_descent",
    "attention",
    "attention_backward",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "cell",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "dropout",
    "dropout_backward",
    "elementwise",
    "elementwise_backward",
    "embedding",
    "embedding_backward",
    "group_norm",
    "group_norm_backward",
    "gru",
    "gru_backward",
    "huber_loss",
    "huber_loss_backward",
    "layer_norm",
    "layer_norm_backward",
    "local_response_norm",
    "local_response_norm_backward",
    "loss",
    "loss_backward",
    "lp_pool",
    "lp_pool_backward",
    "lstm",
    "lstm_backward",
    "math",
    "matmul",
    "matmul_backward",
    "max_pool",
    "max_pool_backward",
    "pack",
    "prelu",
    "prelu_backward",
    "primitives",
    "recurrent",
    "recurrent_backward",
    "rms_norm",
    "rms_norm_backward",
    "rnn",
    "rnn_backward",
    "rowwise",
    "rowwise_backward",
    "selective_scan",
    "selective_scan_backward",
    "softmax",
    "softmax_backward",
    "softmax_cross_entropy",
    "softmax_cross_entropy_backward",
    "sparse_apply_proximal_gradient_descent",
    "upsample",
    "upsample_backward",
]

publish(globals())
if __name__ != "kernels":
    _register_with_numba(globals())
