"""Running a kernel on tensors: through its front function, and once a call has repeated, by a script."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.core import checks, devices, scripts
from hotloop.kernels.core.bounded import BoundedCache
from hotloop.kernels.core.scripts import Script
from hotloop.kernels.cpu.conv import passes as conv_passes
from hotloop.kernels.cpu.runtime import threads

_RECORDED = 3  # which call of a kind is recorded
_memory_at = ctypes.c_char.from_address

threads.choose_pool_again()  # kernels may have run before PyTorch was imported


class _Shortcut(NamedTuple):
    results: list[tuple[Any, Any]]  # the shape and the strides of each
    script: Script


_known = BoundedCache[_Shortcut | int](scripts.MOST_BYTES)  # or how often it has been seen


def array(value: Any) -> Any:
    """A tensor's memory as NumPy's or CuPy's array. Unlike `Tensor.numpy`, it leaves the storage resizable."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach().resolve_neg()
    if value._is_zerotensor():  # a gradient of autograd's that has no memory
        value = value.clone()
    return np.from_dlpack(value) if value.is_cpu else checks.view("a tensor", value)


def _key(write: Callable[..., None], tensors: Sequence[Any], options: Sequence[Any]) -> tuple[Any, ...] | None:
    parts = [write, repr(options), conv_passes.get_conv_algorithm()]
    for own in tensors:
        if own is not None and (not own.is_cpu or own.is_neg() or not own.data_ptr()):
            return None
        parts.append(None if own is None else (own.shape, own.stride(), own.dtype))
    return tuple(parts)


def execute(
    allocate: Callable[..., list[Tensor]], write: Callable[..., None], args: Sequence[Any], count: int, scripted: bool
) -> list[Tensor]:
    """`write(results, *args)`, with arrays for tensors. The first `count` arguments are tensors or None."""
    given = [own for own in args[:count] if own is not None]
    key = _key(write, args[:count], args[count:]) if scripted else None
    known = _known.get(key, 0) if key else _RECORDED
    with threads.Following(torch.get_num_threads()):
        if isinstance(known, _Shortcut):
            made = [given[0].new_empty_strided(*own) for own in known.results]
            known.script.run([_memory_at(own.data_ptr()) for own in given + made])
            return made
        made = allocate(*args)
        with devices.entered(given[0] if given[0].is_cuda else None):
            out, arrays = [*map(array, made)], [*map(array, args)]
            if key is None or known != _RECORDED - 1:
                write(out, *arrays)
            else:
                script = Script([own for own in arrays[:count] if own is not None] + out)
                script.record(lambda: write(out, *arrays))
                if script.proved(out):
                    _known.store(key, _Shortcut([(own.shape, own.stride()) for own in made], script), script.nbytes)
                    return made
    if key is not None and known < _RECORDED:
        _known.store(key, known + 1)
    return made
