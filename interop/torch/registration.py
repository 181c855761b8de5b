"""From an operation's record to a pair of operators in `torch.library`, with their fake kernels and autograd.

Plain eager code does not go through PyTorch's dispatcher, which takes longer than a small kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops.records import Named, Record

from ..buffers import spread, write_gradients, write_results
from .execution import execute

_LIBRARY = torch.library.Library("hotloop", "DEF")
_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])
REALS = torch.float32, torch.float64


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which these operators do not follow."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether a compiler, a tracer, a mode or a subclass of `Tensor` has to see the operator."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or tensors[0].is_meta
    )


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("hotloop's kernels have no second derivative: for one, use interop.torch.restore(model)")


def empty_image(like: Tensor, shape: Shape, memory_format: torch.memory_format | None = None) -> Tensor:
    """A new tensor, by default in the memory format of `like` if it has as many axes."""
    if memory_format is None:
        row_major = like.is_contiguous() or len(shape) != like.ndim
        memory_format = torch.contiguous_format if row_major else suggest_memory_format(like)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


class Operator:
    """The operators `hotloop::name` and `hotloop::name_backward` for a record.

    `parameters` is the inside of a schema, with the names of the operation's parameters: the record's operands, any
    other tensors, and then the options. The first `run_time` options are numbers that may change without a new plan.
    """

    def __init__(self, record: Record, name: str, parameters: str, run_time: int = 0) -> None:
        self.record, self.name = record, name
        self._names = [parameter.split()[-1] for parameter in parameters.split(",")]
        self._tensors = parameters.count("Tensor")
        self._options_at = self._tensors + run_time
        self._differentiable, self._results = len(record.results), len(record.all_results)
        self._saved = [record.all_results.index(saved) for saved in record.saved_results]
        self._given = self._differentiable + len(self._saved)  # tensors that only the backward operator takes
        _LIBRARY.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * self._results)})")
        given = "".join(f"Tensor? result{i}, " for i in range(self._given))
        _LIBRARY.define(f"{name}_backward(bool[] needs, {given}{parameters}) -> Tensor[]")
        self.op, self.backward_op = (getattr(torch.ops.hotloop, name + end).default for end in ("", "_backward"))
        repeatably = functools.partial(self._write, repeatable=True)
        _LIBRARY.impl(self.op, lambda *args: self._run(repeatably, args), "CompositeExplicitAutograd")
        _LIBRARY.impl(self.backward_op, self._run_backward, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._allocate, lib=_LIBRARY)
        torch.library.register_fake(
            self.backward_op, lambda needs, *args: self._allocate_gradients(*args, needs), lib=_LIBRARY
        )
        torch.library.register_autograd(self.op, self._vjp, setup_context=self._save, lib=_LIBRARY)
        torch.library.register_autograd(self.backward_op, _refuse_second_derivative, lib=_LIBRARY)
        title = name.title().replace("_", "") if type(self) is Operator else type(self).__name__
        methods = {"forward": staticmethod(self._run_and_save), "backward": staticmethod(self._vjp)}
        self._function: Any = type(f"Hotloop{title}", (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> Any:
        tensors = args[: self._tensors]
        if is_transformed():
            raise RuntimeError(f"hotloop's {self.name} does not work under torch.func or forward-mode differentiation")
        if _needs_dispatcher(tensors):
            return self.op(*args)
        return self._function.apply(*args) if needs_gradient(tensors) else self._run(self._write, args)

    # What a subclass may change.

    def operation(self, *args: Any) -> tuple[Record, Named]:
        """The operation that the operator's arguments stand for, and its arguments."""
        return self.record, {name: arg for name, arg in zip(self._names, args, strict=True) if self.record.takes(name)}

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        """A new tensor in the memory format that PyTorch's own operator would give. The tensors may be fake."""
        return empty_image(args[0], shape)

    # The forward pass.

    def _allocate(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        record, arguments = self.operation(*args)
        shape, *others = record.result_shapes(arguments)
        first = self.first_result(shape, *args)
        return (first, *map(args[0].new_empty, others)) if others else first

    def _write(self, outs: list[Any], *args: Any, repeatable: bool = False) -> None:
        """The dispatcher expects `repeatable` results: the same in every call, even in elements that nothing reads."""
        record, arguments = self.operation(*args)
        write_results(
            record, outs, {**arguments, "repeatable": repeatable} if record.takes("repeatable") else arguments
        )

    def _run(self, write: Any, args: Sequence[Any]) -> Any:
        tensors, numbers = args[: self._tensors], args[self._tensors : self._options_at]
        return execute(self._allocate, write, args[0], tensors, numbers, args[self._options_at :])

    # The backward pass. Its arguments are the `_given` tensors, those of the forward pass, and `needs`.

    def _allocate_gradients(self, *args: Any) -> list[Tensor]:
        return [
            torch.empty_like(tensor) for tensor, needed in zip(args[self._given :], args[-1], strict=False) if needed
        ]

    def _write_gradients(self, outs: list[Any], *args: Any) -> None:
        record, arguments = self.operation(*args[self._given : -1])
        write_gradients(record, spread(outs, args[-1]), args[: self._given], arguments)

    def _run_backward(self, needs: Sequence[bool], *args: Any) -> list[Tensor]:
        numbers_at, options_at = self._given + self._tensors, self._given + self._options_at
        parts = args[:numbers_at], args[numbers_at:options_at], (*args[options_at:], needs)
        return execute(self._allocate_gradients, self._write_gradients, args[self._given], *parts)

    # Autograd.

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = output if self._results > 1 else (output,)
        ctx.save_for_backward(*map(results.__getitem__, self._saved), *inputs[: self._tensors])
        ctx.mark_non_differentiable(*results[self._differentiable :])
        ctx.set_materialize_grads(False)
        ctx.options = inputs[self._tensors :]

    def _run_and_save(self, ctx: Any, *args: Any) -> Any:
        self._save(ctx, args, output := self._run(self._write, args))
        return output

    def _vjp(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, upstream = list(ctx.needs_input_grad[: self._tensors]), gradients[: self._differentiable]
        if not (present := [gradient for gradient in upstream if gradient is not None]):
            return (None,) * len(self._names)
        if any(map(torch._C._functorch.is_legacy_batchedtensor, present)):
            raise RuntimeError(f"hotloop's {self.name} takes no batched gradients: use interop.torch.restore(model)")
        saved = ctx.saved_tensors
        plain = not (torch.is_grad_enabled() or is_transformed() or _needs_dispatcher([*present, *saved]))
        made = (self._run_backward if plain else self.backward_op)(needs, *upstream, *saved, *ctx.options)
        return *spread(made, needs), *[None] * len(ctx.options)
