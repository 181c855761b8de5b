"""Running a kernel on tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.core import checks, devices
from hotloop.kernels.cpu.runtime import threads

threads.choose_pool_again()  # kernels may have run before PyTorch was imported


def array(value: Any) -> Any:
    """A tensor's memory as NumPy's or CuPy's array. Unlike `Tensor.numpy`, it leaves the storage resizable."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach().resolve_neg()
    if value._is_zerotensor():  # a gradient of autograd's that has no memory
        value = value.clone()
    return np.from_dlpack(value) if value.is_cpu else checks.view("a tensor", value)


def execute(allocate: Callable[..., list[Tensor]], write: Callable[..., None], args: Sequence[Any]) -> list[Tensor]:
    """`write(results, *args)`, with arrays for tensors."""
    made = allocate(*args)
    with threads.Following(torch.get_num_threads()), devices.entered(made[0] if made[0].is_cuda else None):
        write([*map(array, made)], *map(array, args))
    return made
