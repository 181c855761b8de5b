"""Running an operation on tensors, by a plan that also has PyTorch allocate the results."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels.core import checks, cuda_tensors, devices, dlpack, streams
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.views import Scalar, Slot, View
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.ops.dispatch import plan_for

from ..buffers import Address, view_at
from .precision import from_torch

_address = Address.from_address
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # Inductor's, in a quarter of the time of `empty_strided`

threads.choose_pool_again()  # kernels may have run before PyTorch was imported


def as_array(tensor: Tensor) -> Any:
    """A tensor's memory as NumPy's or CuPy's array. Unlike `Tensor.numpy`, this leaves the storage resizable."""
    tensor = tensor.detach().resolve_neg()
    if tensor._is_zerotensor():  # a gradient of autograd's that has no memory
        tensor = tensor.clone()
    return dlpack.from_dlpack(tensor) if tensor.is_cpu else checks.view("a tensor", tensor)


def as_array_on_its_stream(tensor: Tensor) -> Any:
    """`as_array`, in less time, for a call that has made PyTorch's stream current."""
    array = cuda_tensors.as_array(tensor) if tensor.is_cuda else None
    return as_array(tensor) if array is None else array


def address_of(tensor: Tensor) -> Address:
    return _address(tensor.data_ptr())


def _view(slot: Slot, tensor: Tensor, memory: Any) -> View:
    """The view for a slot that holds a tensor's `memory`, which is an address or an array."""
    if not isinstance(memory, Address):
        return slot.planner.like(slot, memory)
    dtype = from_torch(tensor.dtype)
    return view_at(slot, tuple(tensor.shape), tuple([step * dtype.itemsize for step in tensor.stride()]), dtype)


def _allocated(planner: Planner, like: Tensor) -> tuple[Scalar, View]:
    """A tensor with this layout that is allocated in each run, and the view of its memory."""
    layout = tuple(like.shape), like.stride()
    if like.is_cpu:
        allocate = functools.partial(empty_on_cpu, *layout, like.dtype)
    else:
        allocate = functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
    tensor, memory_of = Scalar(planner.prepare(allocate)), address_of if like.is_cpu else as_array_on_its_stream
    return tensor, _view(planner.prepare(memory_of, tensor), like, memory_of(like))


def execute(
    allocate: Callable[..., Any], write: Callable[..., None], x: Tensor, tensors: Sequence[Tensor | None],
    numbers: Sequence[float], options: Sequence[Any], device: int | None = None,
) -> Any:  # fmt: skip
    """A new tensor, or a tuple or list of them, like `allocate(*tensors, *numbers, *options)`, on the device of x.

    `write(outs, *tensors, *numbers, *options)` adds the steps that fill them, and is given views in place of tensors.
    Both functions are called only when a plan is made. The `numbers` may change without a new plan.
    """
    if device is None and x.is_cuda:
        with streams.entered(x):
            if not streams.is_pytorchs_current(device := x.get_device()):
                raise RuntimeError(
                    "a function of interop.torch must be captured on PyTorch's stream, as by torch.cuda.graph, which "
                    "keeps its temporary tensors; got a capture of another stream"
                )
            for tensor in tensors:
                if tensor is not None and tensor.is_cpu and not tensor.is_floating_point():
                    streams.refuse_capture("the integers that are now on the CPU, such as dropout's seed")
            return execute(allocate, write, x, tensors, numbers, options, device)
    key: list[Any] = [write, pickle.dumps(options)]  # the quickest way to make a key of lists
    slots: list[Any] = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif tensor.is_cpu and (start := tensor.data_ptr()) and not (start % tensor.itemsize or tensor.is_neg()):
            key += tensor.shape, tensor.stride(), tensor.dtype
            slots.append(_address(start))
        else:
            slots.append(array := as_array_on_its_stream(tensor))
            key += array.shape, array.strides, array.dtype, devices.number(array), getattr(array.flags, "aligned", True)

    def describe(planner: Planner) -> Any:
        memories = iter(slots)
        views = [None if tensor is None else _view(planner.given(), tensor, next(memories)) for tensor in tensors]
        scalars = [Scalar(planner.given(), float) for _ in numbers]
        single = isinstance(likes := allocate(*tensors, *numbers, *options), Tensor)
        results = [_allocated(planner, like) for like in ([likes] if single else likes)]
        write([view for _, view in results], *views, *scalars, *options)
        return results[0][0] if single else type(likes)(tensor for tensor, _ in results)

    slots += numbers
    if (count := torch.get_num_threads()) == threads.get_num_threads():  # the usual case, without the cost of a `with`
        return plan_for(tuple(key), device, describe).run(slots)
    with threads.Following(count):
        return plan_for(tuple(key), device, describe).run(slots)
