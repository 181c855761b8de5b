"""PyTorch's tensors as the arrays of a graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.graph.ir import Value

from ...buffers import Address
from ..execution import address_of, as_array, empty_on_cpu
from ..precision import DTYPES, widened

INTEGERS: dict[torch.dtype, Any] = {torch.int64: np.dtype(np.int64), torch.bool: np.dtype(bool)}  # which we only read
TO_TORCH = {dtype: name for name, dtype in (DTYPES | INTEGERS).items()}
_address, _data_ptr = Address.from_address, Tensor.data_ptr


def in_elements(strides: Shape, dtype: Any) -> Shape:
    return tuple([stride // dtype.itemsize for stride in strides])


def has_own_values(tensor: Tensor) -> bool:
    """Whether a tensor's memory holds its values, which that of a lazy negation or of autograd's zeros does not."""
    return not (tensor.is_neg() or tensor._is_zerotensor())


def restrided(tensor: Tensor, strides: Shape) -> Tensor:
    """The tensor itself if it has these strides, which are in elements, and otherwise such a copy."""
    if tensor.stride() == strides and has_own_values(tensor):
        return tensor
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    result[distinct].copy_(tensor[distinct])
    return result


def fits(tensor: Tensor, shape: Shape, dtype: torch.dtype) -> bool:
    return tensor.shape == shape and tensor.dtype is dtype and tensor.is_cpu


def _conformed(shape: Shape, strides: Shape, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if tensor.dtype is not dtype and widened(tensor.dtype) is widened(dtype):
        tensor = tensor.to(dtype)  # the fake kernels of ATen's norms mix up float32 and 16 bits
    if not fits(tensor, shape, dtype):
        raise RuntimeError(
            f"an operator must return what its fake kernel declares, a {dtype} tensor of shape {shape} on the CPU; "
            f"got a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return restrided(tensor, strides)


class Tensors:
    """The `Framework` of `kernels.graph`."""

    @staticmethod
    def allocator(shape: Shape, strides: Shape, dtype: Any) -> Callable[[], Tensor]:
        return functools.partial(empty_on_cpu, shape, in_elements(strides, dtype), TO_TORCH[dtype])

    @staticmethod
    def viewer(shape: Shape, strides: Shape, offset: int, dtype: Any) -> Callable[[Tensor], Tensor]:
        steps, start = in_elements(strides, dtype), offset // dtype.itemsize
        return lambda tensor: tensor.as_strided(shape, steps, start)

    @staticmethod
    def conformer(value: Value) -> Callable[[Tensor], Tensor]:
        strides = in_elements(value.strides or (), value.dtype)
        return functools.partial(_conformed, value.shape, strides, TO_TORCH[value.dtype])

    @staticmethod
    def addresses(tensors: list[Tensor]) -> list[Address]:
        return [*map(_address, map(_data_ptr, tensors))]

    address = staticmethod(address_of)
    as_numpy = staticmethod(as_array)
