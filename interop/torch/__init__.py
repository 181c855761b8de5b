"""hotloop's kernels in PyTorch. See docs/pytorch.md."""

from hotloop._pickling import publish

from ..extras import require

require("torch")

from .acceleration import accelerate, report, restore
from .functions import (
    avg_pool,
    batch_norm,
    conv,
    conv_transpose,
    gru,
    huber_loss,
    linear,
    lstm,
    max_pool,
    recurrent,
    rnn,
)
from .modules import PeepholeLSTM, Recurrent
from .optim import Adam, ProximalGradientDescent

__all__ = [
    "Adam", "PeepholeLSTM", "ProximalGradientDescent", "Recurrent", "accelerate", "avg_pool", "batch_norm", "conv",
    "conv_transpose", "gru", "huber_loss", "linear", "lstm", "max_pool", "recurrent", "report", "restore", "rnn",
]  # fmt: skip

publish(globals())
