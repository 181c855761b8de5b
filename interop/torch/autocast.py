"""Autocast, where PyTorch does not cast for us: in our own functions, and in its recurrent layers on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import payoff
from .precision import HALVES, is_any_autocast_enabled, is_autocasting, why_pytorch_multiplies
from .registration import needs_gradient
from .scope import SLOWER

F = TypeVar("F", bound=Callable[..., Any])
_ELIGIBLE = HALVES | {torch.float32}


def _mapped(cast_tensor: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A tensor or a sequence of them, cast. All else stays as it is."""
    if isinstance(value, Tensor):
        return cast_tensor(value)
    return [_mapped(cast_tensor, part) for part in value] if _holds_tensors(value) else value


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, tuple | list) and any(isinstance(part, Tensor) for part in value)


def converted(value: Any, dtype: torch.dtype) -> Any:
    """A tensor on the CPU, or a sequence of them, in this dtype. As under autocast, float64 stays as it is."""
    return _mapped(lambda tensor: tensor.to(dtype) if tensor.is_cpu and tensor.dtype in _ELIGIBLE else tensor, value)


def converted_on_gpu(value: Any, is_product: bool = False) -> Any:
    """A tensor on a GPU, or a sequence of them, as CUDA's autocast has it. Only products take 16 bits there."""
    if not (is_any_autocast_enabled() and torch.is_autocast_enabled("cuda")):
        return value
    dtype = torch.get_autocast_dtype("cuda") if is_product else torch.float32
    return _mapped(lambda tensor: tensor.to(dtype) if tensor.is_cuda and tensor.dtype in _ELIGIBLE else tensor, value)


def _casting(function: F, dtype_on_cpu: Callable[[Sequence[Any]], torch.dtype | None], is_product: bool = False) -> F:
    """A function whose tensors are cast under autocast. `dtype_on_cpu(arguments)` may be None, for no cast."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if not is_any_autocast_enabled():
            return function(*args, **options)
        values = [converted_on_gpu(value, is_product) for value in (*args, *options.values())]
        if is_autocasting() and (dtype := dtype_on_cpu(values)) is not None:
            values = [converted(value, dtype) for value in values]
        return function(*values[: len(args)], **dict(zip(options, values[len(args) :], strict=True)))

    return cast(F, call)


def _promoted(values: Sequence[Any]) -> torch.dtype | None:
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.dtype in _ELIGIBLE}
    return torch.float32 if len(dtypes) > 1 else None


def in_low_precision(function: F) -> F:
    """Decorates a product, whose tensors autocast is to convert to its dtype, as it does those of PyTorch's own."""
    return _casting(function, lambda _: torch.get_autocast_dtype("cpu"), is_product=True)


def promoting(function: F) -> F:
    """Decorates a function that under autocast takes a mix of float32 and 16 bits, and then works in float32."""
    return _casting(function, _promoted)


def in_float32_on_gpu(function: F) -> F:
    """Decorates a function that under autocast works in float32 on a GPU, and needs no cast on the CPU."""
    return _casting(function, lambda _: None)


def _lstm_runs_on_onednn(dtype: torch.dtype) -> bool:
    """Whether PyTorch gives oneDNN an LSTM on dense sequences of this dtype, if that has no projection."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype is torch.float32 or (not torch.is_grad_enabled() and torch.ops.mkldnn._is_mkldnn_fp16_supported())


def _result_dtypes(name: str, is_dense_layer: bool, x: Tensor, states: Sequence[Tensor]) -> list[torch.dtype]:
    """The dtypes of the last states. Only the products are cast, so a state that a step adds to keeps its dtype."""
    low, carried = torch.get_autocast_dtype("cpu"), states[-1].dtype
    if name != "lstm":
        return [carried if name == "gru" else low]
    if states[0].shape != states[-1].shape:  # h is the result of a projection
        return [low, carried]
    return [low if is_dense_layer and _lstm_runs_on_onednn(x.dtype) else carried] * 2


def recurrent(
    name: str, is_dense_layer: bool, run: Callable[..., Any], x: Tensor, hx: Any, parameters: Sequence[Any]
) -> Any:
    """What the replacement `run(x, hx)` for a recurrent operator gives under autocast.

    Autocast has no rule for such an operator, only for the products within it. Our kernel reads the float32 weights
    as they are, and its results are rounded to the dtypes that PyTorch's would have.
    """
    low, states = torch.get_autocast_dtype("cpu"), [hx] if isinstance(hx, Tensor) else hx
    weights = {tensor.dtype for tensor in parameters if tensor is not None}
    given = weights | {tensor.dtype for tensor in (x, *states)}
    with_one_dtype = given in ({low}, {torch.float64})
    if not (with_one_dtype or (weights == {torch.float32} and given <= {torch.float32, low} and states)):
        return "its tensors differ in dtype from each other or from autocast"
    if not with_one_dtype:
        if reason := why_pytorch_multiplies(low):
            return reason
        if not payoff.recurrent_under_autocast(states[0], parameters[:2]):
            return SLOWER
        dtypes = _result_dtypes(name, is_dense_layer, x, states)
        copy = needs_gradient([x, *states, *parameters])  # PyTorch saves its casts, so these may then change in place
        x, *states = (tensor.to(torch.float32, copy=copy) for tensor in (x, *states))
    with torch._C._DisableAutocast():
        results = run(x, states[0] if isinstance(hx, Tensor) else states)
    if with_one_dtype or type(results) is str:
        return results
    if isinstance(results, Tensor):
        return results.to(dtypes[0])
    dtypes = dtypes[: len(results) - len(dtypes)] + dtypes  # a layer's y has the dtype of h
    return tuple(map(Tensor.to, results, dtypes))
