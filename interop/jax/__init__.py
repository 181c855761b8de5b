"""hotloop's kernels in JAX, on the CPU. See docs/jax.md."""

from ..extras import require

require("jax")

from .functions import conv, gru, huber_loss, lstm

__all__ = ["conv", "gru", "huber_loss", "lstm"]
