"""hotloop's kernels in JAX, on the CPU. See docs/jax.md."""

from ..extras import require

require("jax")

from .acceleration import accelerate, enabled, report
from .attention import dot_product_attention
from .custom import custom_op
from .derived import elementwise, rowwise
from .functions import conv, conv_transpose, gru, huber_loss, lstm, recurrent, rnn
from .scan import selective_scan

__all__ = [
    "accelerate", "conv", "conv_transpose", "custom_op", "dot_product_attention", "elementwise", "enabled", "gru",
    "huber_loss", "lstm", "recurrent", "report", "rnn", "rowwise", "selective_scan",
]  # fmt: skip
