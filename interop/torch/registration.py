"""From a kernel and its gradient to a pair of operators in `torch.library`.

Plain eager code does not go through the dispatcher, which takes longer than a small kernel.
"""

import abc
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..needs import spread
from .execution import execute

_LIBRARY = torch.library.Library("hotloop", "DEF")
_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])
REALS = torch.float32, torch.float64


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which these operators do not follow."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_watched(tensors: Sequence[Any]) -> bool:
    """Whether anything needs to see the operator."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or tensors[0].is_meta
    )


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("hotloop's kernels have no second derivative: for one, use interop.torch.restore(model)")


class Operator(abc.ABC):
    """`hotloop::name(*tensors, *options)`, and `hotloop::name_backward`. Its methods get arrays in place of tensors."""

    name: str
    tensors: str  # as in a schema
    options: str
    results: int = 1
    differentiable: int = 1  # the results that are; the backward pass gets the others

    def __init__(self) -> None:
        self._count, given = self.tensors.count(",") + 1, ", ".join(filter(None, [self.tensors, self.options]))
        _LIBRARY.define(f"{self.name}({given}) -> ({', '.join(['Tensor'] * self.results)})")
        before = "".join(f"Tensor? result{i}, " for i in range(self.results))
        _LIBRARY.define(f"{self.name}_backward(bool[] needs, {before}{given}) -> Tensor[]")
        self.op, self.backward_op = (getattr(torch.ops.hotloop, self.name + end).default for end in ("", "_backward"))
        for op, run, fake in (
            (self.op, self.run_repeatably, self._fake),
            (self.backward_op, self._run_backward, self._gradients),
        ):
            _LIBRARY.impl(op, run, "CompositeExplicitAutograd")
            torch.library.register_fake(op, fake, lib=_LIBRARY)
        torch.library.register_autograd(self.op, self._pull, setup_context=self._keep, lib=_LIBRARY)
        torch.library.register_autograd(self.backward_op, _refuse, lib=_LIBRARY)
        methods = {"forward": staticmethod(self._run_and_keep), "backward": staticmethod(self._pull)}
        self._function: Any = type(f"Hotloop{type(self).__name__}", (torch.autograd.Function,), methods)

    @abc.abstractmethod
    def allocate(self, *args: Any) -> list[Tensor]:
        """The results, from tensors that may be fake."""

    @abc.abstractmethod
    def forward(self, out: list[Any], *args: Any) -> None: ...

    @abc.abstractmethod
    def backward(self, out: list[Any], results: list[Any], *args: Any) -> None:
        """`out` has None for what is not needed. `results` has their gradients, and then those that have none."""

    def __call__(self, *args: Any) -> Any:
        tensors = args[: self._count]
        if is_transformed():
            raise RuntimeError(f"hotloop's {self.name} does not work under torch.func or forward-mode differentiation")
        if _is_watched(tensors):
            return self.op(*args)
        return self._function.apply(*args) if needs_gradient(tensors) else self._run(*args)

    def _fake(self, *args: Any) -> Any:
        made = self.allocate(*args)
        return made[0] if self.results == 1 else tuple(made)

    def _run(self, *args: Any) -> Any:
        made = execute(self.allocate, self.forward, args)
        return made[0] if self.results == 1 else tuple(made)

    def run_repeatably(self, *args: Any) -> Any:
        """PyTorch expects an operator's results to be the same in every call, to the last unused element."""
        return self._run(*args)

    def _gradients(self, needs: Sequence[bool], *rest: Any) -> list[Tensor]:
        return self._like_needed(*rest, needs)

    def _like_needed(self, *args: Any) -> list[Tensor]:
        return [torch.empty_like(own) for own, needed in zip(args[self.results :], args[-1], strict=False) if needed]

    def _write_needed(self, out: list[Any], *args: Any) -> None:
        self.backward(spread(out, args[-1]), list(args[: self.results]), *args[self.results : -1])

    def _run_backward(self, needs: Sequence[bool], *rest: Any) -> list[Tensor]:
        return execute(self._like_needed, self._write_needed, (*rest, needs))

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        others = output[self.differentiable :] if self.results > 1 else ()
        ctx.save_for_backward(*others, *inputs[: self._count])
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        ctx.options = inputs[self._count :]

    def _run_and_keep(self, ctx: Any, *args: Any) -> Any:
        self._keep(ctx, args, output := self._run(*args))
        return output

    def _pull(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, given = list(ctx.needs_input_grad[: self._count]), upstream[: self.differentiable]
        if all(gradient is None for gradient in given):
            return (None,) * (self._count + len(ctx.options))
        if any(own is not None and torch._C._functorch.is_legacy_batchedtensor(own) for own in given):
            raise RuntimeError(f"hotloop's {self.name} takes no batched gradients: use interop.torch.restore(model)")
        tensors = *given, *ctx.saved_tensors
        plain = not (torch.is_grad_enabled() or is_transformed() or _is_watched(tensors[self.results :] + given))
        made = (self._run_backward if plain else self.backward_op)(needs, *tensors, *ctx.options)
        return *spread(made, needs), *[None] * len(ctx.options)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
