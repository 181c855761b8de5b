"""hotloop's kernels in PyTorch. See docs/pytorch.md."""

from hotloop._pickling import publish

from ..extras import require

require("torch")

from . import products as products
from . import recurrent_replacements as recurrent_replacements
from . import replacements as replacements
from .acceleration import accelerate, restore
from .attention import scaled_dot_product_attention
from .custom import custom_op
from .derived import elementwise, rowwise
from .functions import avg_pool, batch_norm, conv, conv_transpose, group_norm, huber_loss, linear, max_pool
from .modules import PeepholeLSTM, Recurrent
from .optim import Adam, AdamW, ProximalGradientDescent
from .reporting import report
from .scan import selective_scan
from .scope import enabled
from .sequences import gru, lstm, recurrent, rnn
from .takeover import disable, enable

__all__ = [
    "Adam", "AdamW", "PeepholeLSTM", "ProximalGradientDescent", "Recurrent", "accelerate", "avg_pool", "batch_norm",
    "conv", "conv_transpose", "custom_op", "disable", "elementwise", "enable", "enabled", "group_norm", "gru",
    "huber_loss", "linear", "lstm", "max_pool", "recurrent", "report", "restore", "rnn", "rowwise",
    "scaled_dot_product_attention", "selective_scan",
]  # fmt: skip

publish(globals())
