"""What a case consists of: hotloop and its peers as functions that return the same arrays.

Every contender allocates its own results and, unless the case says otherwise, packs its own weights.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

Shape = tuple[int, ...]


class Race(NamedTuple):
    contenders: dict[str, Callable[[], Sequence[Any]]]
    flops: float = 0
    moved: float = 0  # bytes that must be read and written, where memory is the limit
    dtype: str = "float32"
    steps_to_check: int = 1  # of contenders that change their own state


def normal(*shape: int, dtype: str = "float32") -> np.ndarray:
    """Random values, channels-last if they are images."""
    values = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if len(shape) > 2 else values


def autograd(op: Callable[..., torch.Tensor], dy: np.ndarray, *inputs: np.ndarray) -> dict[str, Callable[[], Any]]:
    """PyTorch's value and gradients, in both of its memory formats."""

    def contender(layout: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], Any]:
        upstream, *leaves = (layout(torch.from_numpy(a)) for a in (dy, *inputs))
        leaves = [leaf.requires_grad_() for leaf in leaves]
        return lambda: (y := op(*leaves), *torch.autograd.grad(y, leaves, upstream))

    return {"torch": contender(torch.Tensor.contiguous), "torch-channels-last": contender(torch.clone)}
