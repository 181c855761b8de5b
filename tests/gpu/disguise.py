"""CUDA tensors for the emulator. Its memory is the host's, so PyTorch's tensors only have to say that they are on it.

Within `on_the_emulator`, every tensor does so, except those that were made with `device="cpu"`, and their views.
"""

import contextlib
from unittest import mock

import ml_dtypes
import torch

from .emulator.arrays import _opened

STREAM = 77  # the handle of PyTorch's current stream


def _exported(tensor):
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    dtype = ml_dtypes.bfloat16 if tensor.dtype is torch.bfloat16 else str(tensor.dtype).removeprefix("torch.")
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": dtype}
    return layout | {"data": (tensor.data_ptr() or 16, False), "owner": tensor}  # which DLPack too keeps alive


@contextlib.contextmanager
def on_the_emulator():
    on_host = {}  # by the address of their memory, which they keep from being used again

    def noting(make):
        def made(*args, **options):
            tensor = make(*args, **options)
            if options.get("device") == "cpu":
                on_host[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        return made

    def is_cpu(tensor):
        return not tensor.is_sparse and tensor.untyped_storage().data_ptr() in on_host

    attributes = {
        "is_cpu": property(is_cpu),
        "is_cuda": property(lambda tensor: not is_cpu(tensor)),
        "get_device": lambda tensor: -1 if is_cpu(tensor) else 0,
        "__dlpack_device__": lambda tensor: (1 if is_cpu(tensor) else 2, 0),
        "exported": _exported,
        "new_full": noting(torch.Tensor.new_full),
    }
    functions = {name: noting(getattr(torch, name)) for name in ("ones", "randint", "tensor")}
    with (
        mock.patch.multiple(torch.Tensor, create=True, **attributes),
        mock.patch.multiple(torch, from_dlpack=lambda array: torch.from_numpy(_opened(array)), **functions),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=STREAM, create=True),
    ):
        yield
