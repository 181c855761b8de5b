"""hotloop's optimisers as PyTorch's. Each keeps its state in tensors, and wraps one of ours that has views of them."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hotloop import optim
from hotloop.kernels import RowSparse
from hotloop.kernels.core import devices
from hotloop.kernels.cpu.runtime import threads

from .execution import as_array
from .registration import REALS

_Place = tuple[Any, ...]


def _place(tensor: Tensor) -> _Place:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Views:
    """Arrays on the memory of a parameter and of its states, which serve until that moves."""

    def __init__(self, tensor: Tensor, state: dict[str, Any]) -> None:
        self.parameter, self.places = optim.Parameter(as_array(tensor)), self.places_of(tensor, state)
        self.state = {key: as_array(value) for key, value in state.items() if key != "step"}

    @staticmethod
    def places_of(tensor: Tensor, state: dict[str, Any]) -> list[_Place]:
        return [_place(tensor), *[(key, _place(value)) for key, value in state.items() if key != "step"]]


def _gradient(grad: Tensor) -> Any:
    if not grad.is_sparse:
        return as_array(grad)
    if grad.sparse_dim() != 1:
        raise ValueError(f"a sparse grad must have whole rows, as nn.Embedding's; got {grad.sparse_dim()} sparse axes")
    return RowSparse(as_array(grad._indices()[0]), as_array(grad._values()), tuple(grad.shape))


def _plain(value: Any) -> Any:
    """An option with Python's numbers in place of tensors."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if torch.is_tensor(value) else value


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
        if views is None or views.places != _Views.places_of(tensor, state):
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
        inner_state = self._inner.state[parameter]
        state["step"] = inner_state["step"]
        if len(inner_state) > len(state):
            state.update({key: torch.from_dlpack(value) for key, value in inner_state.items() if key not in state})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. All gradients are checked first, and all dense ones then take one launch."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = [[tensor for tensor in group["params"] if tensor.grad is not None] for group in self.param_groups]
        tensors = [tensor for group in groups for tensor in group]
        with threads.Following(torch.get_num_threads()), devices.entered(next((t for t in tensors if t.is_cuda), None)):
            self._inner.param_groups = [
                self._options(group) | {"params": [*map(self._viewed, members)]}
                for group, members in zip(self.param_groups, groups, strict=True)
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
    """Adam with the options of `torch.optim.Adam`, whose `state_dict` it reads and writes."""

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
    """`hotloop.optim`'s proximal update. Of an `nn.Embedding(sparse=True)`, it touches only the rows that were used."""

    _kind = optim.ProximalGradientDescent

    def __init__(self, params: Iterable[Any], lr: float = 1e-2, l1: float = 0.0, l2: float = 0.0) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2)
