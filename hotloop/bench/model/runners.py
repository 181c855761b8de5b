"""How a contender runs a workload: one call of inference, or one training step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .workload import Workload


class Results(NamedTuple):
    outputs: Sequence[Any]
    gradients: Sequence[Tensor] = ()


class Inference:
    """`function` is the model, and `convert` gives it its inputs in the form that suits it."""

    def __init__(self, work: Workload, function: Any, convert: Callable[[Sequence[Tensor]], Sequence[Any]]) -> None:
        self._function = function
        self._traced, self._timed = (convert([x.clone() for x in inputs]) for inputs in (work.traced, work.timed))

    def first_call(self) -> None:
        self._function(*self._traced)

    def results(self) -> Results:
        """The results for the inputs that the first call has not seen."""
        torch.manual_seed(0)
        return Results(self._function(*self._timed))

    def step(self) -> None:
        """What is timed."""
        self._function(*self._timed)


class Training(Inference):
    """A step is the forward pass, a squared error against random targets, the backward pass, and fused Adam."""

    def __init__(
        self, work: Workload, function: Any, convert: Callable[[Sequence[Tensor]], Sequence[Any]], autocasts: bool
    ) -> None:
        super().__init__(work, function, convert)
        self._targets, self._has_dropout = work.targets, work.has_dropout
        self._autocast = functools.partial(torch.autocast, "cpu", work.dtype if autocasts else None, autocasts)
        self._parameters = [parameter for parameter in function.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(self._parameters, lr=1e-6, fused=True)  # so the weights hardly move

    def _both_passes(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        self.optimizer.zero_grad()
        with self._autocast():
            outputs = self._function(*inputs)
        pairs = [(y, target) for y, target in zip(outputs, self._targets, strict=True) if y.requires_grad]
        if not pairs:
            raise ValueError("no result of the model has a gradient")
        torch.autograd.backward([nn.functional.mse_loss(y.to(target.dtype), target) for y, target in pairs])
        return outputs

    def first_call(self) -> None:
        self._both_passes(self._traced)

    def results(self) -> Results:
        """Contenders draw different noise, so they are compared with dropout off, which compiles a second graph."""
        for part in self._function.modules() if self._has_dropout else ():
            part.training = isinstance(part, nn.modules.batchnorm._NormBase)
        torch.manual_seed(0)
        outputs = [y.detach() for y in self._both_passes(self._timed)]
        self._function.train()
        return Results(outputs, [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters])

    def step(self) -> None:
        self._both_passes(self._timed)
        self.optimizer.step()


def in_pytorch(
    work: Workload, module: nn.Module, convert: Callable[[Sequence[Tensor]], Sequence[Any]] = list
) -> Inference:
    if work.is_training:
        return Training(work, module, convert, work.uses_autocast)
    return Inference(work, module, convert)
