"""hotloop's optimisers as PyTorch's. The state is PyTorch's tensors, of which the optimiser inside has views."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hotloop import optim
from hotloop.kernels import RowSparse
from hotloop.kernels.core import devices
from hotloop.kernels.cpu.runtime import threads

from .execution import array
from .registration import REALS

_Place = tuple[Any, ...]


def _place(tensor: Tensor) -> _Place:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Views:
    """Arrays on the memory of a parameter and of its states, which serve until that moves."""

    def __init__(self, tensor: Tensor, state: dict[str, Any]) -> None:
        self.parameter, self.places = optim.Parameter(array(tensor)), self.of(tensor, state)
        self.state = {key: array(value) for key, value in state.items() if key != "step"}

    @staticmethod
    def of(tensor: Tensor, state: dict[str, Any]) -> list[_Place]:
        return [_place(tensor), *[(key, _place(value)) for key, value in state.items() if key != "step"]]


def _gradient(grad: Tensor) -> Any:
    if not grad.is_sparse:
        return array(grad)
    if grad.sparse_dim() != 1:
        raise ValueError(f"a sparse grad must have whole rows, as nn.Embedding's; got {grad.sparse_dim()} sparse axes")
    return RowSparse(array(grad._indices()[0]), array(grad._values()), tuple(grad.shape))


def _plain(value: Any) -> Any:
    return (
        tuple(map(_plain, value))
        if isinstance(value, tuple | list)
        else value.item()
        if torch.is_tensor(value)
        else value
    )


class _Bridged(torch.optim.Optimizer):
    _kind: ClassVar[Any]

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        super().__init__(params, defaults)
        self._start()

    def _start(self) -> None:
        self._inner = self._kind([optim.Parameter(np.zeros(1))])
        self._views: dict[Tensor, _Views] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        return {
            name: _plain(group.get(name, default))
            for name, default in self.defaults.items()
            if name != "differentiable"
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._kind([optim.Parameter(np.zeros(1))], **self._options(param_group))
        super().add_param_group(param_group)

    def _viewed(self, tensor: Tensor) -> optim.Parameter:
        state, views = self.state.get(tensor, {}), self._views.get(tensor)
        if views is None or views.places != _Views.of(tensor, state):
            if tensor.dtype not in REALS:
                raise TypeError(f"each parameter must be float32 or float64, got {tensor.dtype}")
            self._inner.state.pop(views and views.parameter, None)
            views = self._views[tensor] = _Views(tensor, state)
            self._inner.state[views.parameter] = views.state
        self._inner.state[views.parameter]["step"] = int(state.get("step", 0))
        views.parameter.grad = _gradient(tensor.grad)
        return views.parameter

    def _take_state(self, tensor: Tensor) -> None:
        parameter, state = self._views[tensor].parameter, self.state[tensor]
        own = self._inner.state[parameter]
        state["step"] = own["step"]
        if len(own) > len(state):
            state.update({key: torch.from_dlpack(value) for key, value in own.items() if key not in state})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """All gradients are checked first, and then all dense ones take one launch."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = [[tensor for tensor in group["params"] if tensor.grad is not None] for group in self.param_groups]
        tensors = [tensor for group in groups for tensor in group]
        with threads.Following(torch.get_num_threads()), devices.entered(next((t for t in tensors if t.is_cuda), None)):
            self._inner.param_groups = [
                self._options(group) | {"params": [*map(self._viewed, own)]}
                for group, own in zip(self.param_groups, groups, strict=True)
            ]
            try:
                self._inner.step()
            finally:
                self._inner.zero_grad()
            for tensor in tensors:
                self._take_state(tensor)
        torch.autograd.graph.increment_version(tensors)
        return loss


class Adam(_Bridged):
    """As `torch.optim.Adam`, whose `state_dict` it reads and writes."""

    _kind = optim.Adam

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, amsgrad: bool = False, *, maximize: bool = False,
        decoupled_weight_decay: bool = False, foreach: bool | None = None, fused: bool | None = None,
    ) -> None:  # fmt: skip
        """`foreach` and `fused` make no difference."""
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)


class ProximalGradientDescent(_Bridged):
    """As `hotloop.optim`'s. For an `nn.Embedding(sparse=True)`, it touches only the rows that were used."""

    _kind = optim.ProximalGradientDescent

    def __init__(self, params: Iterable[Any], lr: float = 1e-2, l1: float = 0.0, l2: float = 0.0) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2)
