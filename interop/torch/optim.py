"""hotloop's optimisers as PyTorch's. Each keeps its state in tensors, and wraps one of ours that has views of them."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hotloop import optim
from hotloop.kernels import RowSparse
from hotloop.kernels.core import streams
from hotloop.kernels.cpu.runtime import threads

from .execution import as_array, as_array_on_its_stream
from .registration import REALS

_Place = tuple[Any, ...]
# Keys of a group that choose among PyTorch's implementations of a step. They are kept, and make no difference here.
_IMPLEMENTATION = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


def _place(tensor: Tensor) -> _Place:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _step_tensor(step: Any) -> Tensor:
    """A count of steps as PyTorch keeps it: a real tensor on the host, with no axes."""
    if isinstance(step, Tensor) and step.is_cpu and step.dtype in REALS and not step.ndim:
        return step
    return torch.tensor(float(step), dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device="cpu")


class _Views:
    """Arrays on the memory of a parameter and of its states, which serve until that moves."""

    def __init__(self, tensor: Tensor, state: dict[str, Any]) -> None:
        self.parameter, self.places = optim.Parameter(as_array(tensor)), self.places_of(tensor, state)
        self.state = {key: as_array(value) for key, value in state.items() if key != "step"}
        self.step = _step_tensor(state.get("step", 0))
        self.count = as_array(self.step)

    @staticmethod
    def places_of(tensor: Tensor, state: dict[str, Any]) -> list[_Place]:
        return [_place(tensor), *[(key, _place(value)) for key, value in state.items() if key != "step"]]


def _gradient(grad: Tensor) -> Any:
    if not grad.is_sparse:
        return as_array_on_its_stream(grad)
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
        for group in self.param_groups:
            group.update({name: default for name, default in self.defaults.items() if name not in group})
        for entries in self.state.values():
            if "step" in entries:
                entries["step"] = _step_tensor(entries["step"])
        self._start()

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        if group.get("differentiable", self.defaults.get("differentiable")):
            raise ValueError("differentiable must be False, since a step is one kernel; got True")
        return {
            name: _plain(group.get(name, default))
            for name, default in self.defaults.items()
            if name not in _IMPLEMENTATION
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._kind([optim.Parameter(np.zeros(1))], **self._options(param_group))
        super().add_param_group(param_group)

    def _viewed(self, tensor: Tensor) -> optim.Parameter:
        state, views = self.state.get(tensor, {}), self._views.get(tensor)
        if views is None or views.step is not state.get("step") or views.places != _Views.places_of(tensor, state):
            if tensor.dtype not in REALS:
                raise TypeError(f"each parameter must be float32 or float64, got {tensor.dtype}")
            self._inner.state.pop(views and views.parameter, None)
            views = self._views[tensor] = _Views(tensor, state)
            self._inner.state[views.parameter] = views.state
        self._inner.state[views.parameter]["step"] = int(views.count)
        views.parameter.grad = _gradient(tensor.grad)
        return views.parameter

    def _take_state(self, tensor: Tensor) -> None:
        views, state = self._views[tensor], self.state[tensor]
        inner_state = self._inner.state[views.parameter]
        state["step"], views.count[()] = views.step, inner_state["step"]
        if len(inner_state) > len(state):
            state.update({key: torch.from_dlpack(value) for key, value in inner_state.items() if key not in state})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. All gradients are checked first, and all dense ones then take one launch."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = [[tensor for tensor in group["params"] if tensor.grad is not None] for group in self.param_groups]
        tensors = [tensor for group in groups for tensor in group]
        with threads.Following(torch.get_num_threads()), contextlib.ExitStack() as stack:
            for tensor in {tensor.get_device(): tensor for tensor in tensors if tensor.is_cuda}.values():
                stack.enter_context(streams.entered(tensor))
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
    """Adam with the options, the state and the groups' keys of `torch.optim.Adam`."""

    _kind = optim.Adam

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, amsgrad: bool = False, *, maximize: bool = False,
        decoupled_weight_decay: bool = False, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        """`foreach` and `fused` make no difference. `capturable` and `differentiable` must be False."""
        if capturable:
            raise ValueError("capturable must be False, since the host counts the steps; got True")
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize,
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state:
            state = state | {"defaults": _IMPLEMENTATION | state["defaults"]}
        super().__setstate__(state)


class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True,
            foreach=foreach, fused=fused, capturable=capturable, differentiable=differentiable,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # as in PyTorch, also for a state that was Adam's


class ProximalGradientDescent(_Bridged):
    """`hotloop.optim`'s proximal update. Of an `nn.Embedding(sparse=True)`, it touches only the rows that were used."""

    _kind = optim.ProximalGradientDescent

    def __init__(self, params: Iterable[Any], lr: float = 1e-2, l1: float = 0.0, l2: float = 0.0) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2)
