"""hotloop's kernels in JAX, on the CPU. See docs/jax.md."""

from ..extras import require

require("jax")

from .acceleration import accelerate, enabled, report
from .functions import conv, conv_transpose, gru, huber_loss, lstm, recurrent, rnn
from .scan import selective_scan

__all__ = [
    "accelerate", "conv", "conv_transpose", "enabled", "gru", "huber_loss", "lstm", "recurrent", "report", "rnn",
    "selective_scan",
]  # fmt: skip
