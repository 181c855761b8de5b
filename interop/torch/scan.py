"""The selective scan as a differentiable function of tensors, and its operator."""

import torch
from torch import Tensor

from hotloop.kernels.ops import records
from hotloop.kernels.ops.scan import check_shapes

from . import autocast
from .functions import check_tensors
from .registration import Operator, needs_gradient


def _composite(
    x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, h0: Tensor | None, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The operator as a loop of PyTorch's operations. It saves no checkpoints."""
    h, ys = x.new_zeros(len(x), *a.shape) if h0 is None else h0, []
    for x_t, delta_t, b_t, c_t in zip(x.unbind(1), delta.unbind(1), b.unbind(1), c.unbind(1), strict=True):
        h = torch.exp(delta_t[..., None] * a) * h + (delta_t * x_t)[..., None] * b_t[:, None]
        ys.append((h * c_t[:, None]).sum(2))
    y = torch.stack(ys, 1) if ys else torch.zeros_like(x)
    return y if d is None else y + d * x, h, x.new_empty(0)


operator = Operator(
    records.selective_scan,
    "selective_scan",
    "Tensor x, Tensor delta, Tensor a, Tensor b, Tensor c, Tensor? d, Tensor? h0, bool training",
    _composite,
    saved=["saved"],
)


@autocast.promoting
def selective_scan(
    x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None = None, *, h0: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mamba's recurrence: `h = exp(delta * a) * h + delta * b * x`, and `y = sum(c * h) + d * x`.

    x and delta are (N, T, C); a is (C, S); b and c are (N, T, S); d is (C,). Returns y, and the last h (N, C, S).
    """
    given = {"x": x, "delta": delta, "a": a, "b": b, "c": c, "d": d, "h0": h0}
    check_tensors(**given)
    check_shapes(given)
    tensors = tuple(given.values())
    return operator(*tensors, needs_gradient(tensors))[:2]
