"""From an operation's record to a pair of operators in `torch.library`, with their fake kernels and autograd.

Plain eager code does not go through PyTorch's dispatcher, which takes longer than a small kernel.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import Function, forward_ad

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops.records import Named, Record

from .. import formulas
from ..buffers import spread, write_results
from . import scope
from .execution import execute
from .precision import HALVES, from_torch, to_torch

_LIBRARY = torch.library.Library("hotloop", "DEF")
_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])
_BATCHING: Any = torch._C._parse_dispatch_key("VmapMode")  # of `is_grads_batched` and `vectorize`
# A CUDA graph cannot hold our operators, whose workspace is CuPy's and whose seeds and masks are read on the host.
_TAGS = (torch.Tag.cudagraph_unsafe,)
REALS = torch.float32, torch.float64


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or batching is at work, which our kernels do not follow."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_dynamo_compiling() and torch._C._dispatch_tls_is_dispatch_key_included(_BATCHING)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the Python round it that only `torch.func` needs."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def needed_gradients(ctx: Any, tensors: Sequence[Tensor | None], parameters_at: int | None = None) -> list[bool]:
    """For a function's first arguments, whether this backward pass needs their gradients, as PyTorch's nodes ask.

    Asking about a leaf that `autograd.grad` wants takes 15 µs. So one such from `parameters_at` on speaks for the rest.
    """
    needs = list(ctx.needs_input_grad[: len(tensors)])
    if torch.compiler.is_compiling() or torch.autograd._is_checkpoint_valid():  # which says that all are needed
        return needs
    edges = spread(ctx.next_functions, [tensor is not None for tensor in tensors])
    for place in itertools.compress(range(len(needs)), needs):
        try:
            needs[place] = torch._C._will_engine_execute_node(edges[place][0])
        except RuntimeError:  # which it raises for such a leaf
            if parameters_at is not None and place >= parameters_at:
                break
    return needs


def gradients_through(
    composite: Callable[..., Any], needs: Sequence[bool], upstream: Sequence[Any], args: Sequence[Any]
) -> Sequence[Any]:
    """The gradients that are needed, by differentiating `composite(*args)`, which uses PyTorch's own operations."""
    create_graph, options = torch.is_grad_enabled(), args[len(needs) :]
    with torch.enable_grad(), scope.on_pytorch():
        # Through views, a gradient leaves out the paths by which one argument was computed from another.
        # One that has been frozen or detached since the forward pass needs its gradient all the same.
        tensors = [
            tensor.view_as(tensor).requires_grad_() if needed else tensor
            for tensor, needed in zip(args, needs, strict=False)
        ]
        results = composite(*tensors, *options)
        pairs = zip([results] if isinstance(results, Tensor) else results, upstream, strict=False)
        used = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
        wanted = [*itertools.compress(tensors, needs)]
        if not used:
            return [None] * len(wanted)
        results, upstream = zip(*used, strict=True)
        return torch.autograd.grad(results, wanted, upstream, create_graph=create_graph, allow_unused=True)


def needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether a compiler, a tracer, a mode or a subclass of `Tensor` has to see the operator."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or tensors[0].is_meta
    )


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
    A last option may be `str activation`, with a name from `formulas.name_of`.

    `composite` takes the same arguments, and gives the same results by PyTorch's operations. `saved` names results
    that the backward pass is to be given although it could do without them.
    """

    def __init__(
        self, record: Record, name: str, parameters: str, composite: Callable[..., Any], run_time: int = 0,
        saved: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self.record, self.name, self.parameters, self._composite = record, name, parameters, composite
        self._names = [parameter.split()[-1] for parameter in parameters.split(",")]
        self._tensors = parameters.count("Tensor")
        self._options_at = self._tensors + run_time
        self._differentiable, self._results = len(record.results), len(record.all_results)
        self._saved = {name: record.all_results.index(name) for name in [*saved, *record.saved_results]}
        self._given = self._differentiable + len(self._saved)  # tensors that only the backward operator takes
        _LIBRARY.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * self._results)})", tags=_TAGS)
        given = "".join(f"Tensor? result{i}, " for i in range(self._given))
        _LIBRARY.define(f"{name}_backward(bool[] needs, {given}{parameters}) -> Tensor[]", tags=_TAGS)
        self.op, self.backward_op = (getattr(torch.ops.hotloop, name + end).default for end in ("", "_backward"))
        repeatably = functools.partial(self._write, repeatable=True)
        _LIBRARY.impl(self.op, lambda *args: self._run(repeatably, args), "CompositeExplicitAutograd")
        _LIBRARY.impl(self.backward_op, self.run_backward, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._allocate, lib=_LIBRARY)
        torch.library.register_fake(
            self.backward_op, lambda needs, *args: self._allocate_gradients(*args, needs), lib=_LIBRARY
        )
        traced_vjp = functools.partial(self._vjp, True)
        torch.library.register_autograd(self.op, traced_vjp, setup_context=self._save, lib=_LIBRARY)
        methods = {"forward": self._run_and_save, "backward": lambda *args: self._vjp(False, *args)}
        title = "Hotloop" + name.title().replace("_", "")
        self._function: Any = type(title, (Function,), {key: staticmethod(value) for key, value in methods.items()})
        self._apply = bare_apply(self._function)

    def __call__(self, *args: Any) -> Any:
        tensors = args[: self._tensors]
        if is_transformed():
            return self.composite(*args)
        if needs_dispatcher(tensors):
            return self.op(*args)
        return self._function.apply(*args) if needs_gradient(tensors) else self._run(self._write, args)

    def on_ordinary_tensors(self, *args: Any) -> Any:
        """A quicker call, for one who knows that nothing traces or transforms it."""
        return self._apply(*args) if needs_gradient(args[: self._tensors]) else self._run(self._write, args)

    def composite(self, *args: Any) -> Any:
        """The results by PyTorch's operations. Like our kernels, they work in float32 on 16-bit tensors."""
        if (dtype := args[0].dtype) not in HALVES:
            return self._composite(*args)
        results = self._composite(*[arg.float() if getattr(arg, "dtype", None) == dtype else arg for arg in args])
        if isinstance(results, Tensor):
            return results.to(dtype)
        pairs = zip(self.record.all_results, results, strict=True)
        return tuple([result if name in self.record.dtypes else result.to(dtype) for name, result in pairs])

    # What a subclass may change.

    def operation(self, *args: Any) -> tuple[Record, Named]:
        """The operation that the operator's arguments stand for, and its arguments."""
        arguments = {name: arg for name, arg in zip(self._names, args, strict=True) if self.record.takes(name)}
        if "activation" in arguments:
            arguments["activation"] = formulas.named(arguments["activation"])
        return self.record, arguments

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        """A new tensor in the memory format that PyTorch's own operator would give. The tensors may be fake."""
        return empty_image(args[0], shape)

    def empty_gradient(self, index: int, *args: Any) -> Tensor:
        """A new tensor for the gradient of `args[index]`."""
        return torch.empty_like(args[index])

    def unread(self, *args: Any) -> Sequence[int]:
        """The places of tensors whose values no gradient depends on. They may change before the backward pass."""
        return ()

    def composite_gradients(self, needs: Sequence[bool], upstream: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        """The gradients that are needed, by PyTorch's own operations, which can be differentiated and batched."""
        return gradients_through(self.composite, needs, upstream, args)

    def differentiable_gradients(
        self, needs: Sequence[bool], upstream: Sequence[Any], args: Sequence[Any]
    ) -> Sequence[Any]:
        """The gradients that are needed, of ordinary tensors, for a second derivative."""
        return self.composite_gradients(needs, upstream, args)

    # The forward pass.

    def _allocate(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        record, arguments = self.operation(*args)
        shape, *others = record.result_shapes(arguments)
        results, x = [self.first_result(shape, *args)], args[0]
        for name, shape in zip(record.all_results[1:], others, strict=True):
            results.append(x.new_empty(shape, dtype=to_torch(record.result_dtype(name, from_torch(x.dtype)))))
        return tuple(results) if others else results[0]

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
        return [self.empty_gradient(i, *args[self._given : -1]) for i, needed in enumerate(args[-1]) if needed]

    def _write_gradients(self, outs: list[Any], *args: Any) -> None:
        record, arguments = self.operation(*args[self._given : -1])
        upstream, saved = args[: self._differentiable], args[self._differentiable : self._given]
        outs = spread(outs, args[-1])[: len(record.operands_in(arguments))]
        results = dict(zip(self._saved, saved, strict=True))
        record.gradients(arguments, results, upstream, needs=[out is not None for out in outs], out=outs)

    def run_backward(self, needs: Sequence[bool], *args: Any) -> list[Tensor]:
        """The gradients that are needed, on our kernels."""
        numbers_at, options_at = self._given + self._tensors, self._given + self._options_at
        parts = args[:numbers_at], args[numbers_at:options_at], (*args[options_at:], needs)
        return execute(self._allocate_gradients, self._write_gradients, args[self._given], *parts)

    # Autograd.

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results, tensors, unread = output if self._results > 1 else (output,), list(inputs[: self._tensors]), {}
        for place in self.unread(*inputs):
            unread[place], tensors[place] = tensors[place], None
        ctx.unread, ctx.options = unread, inputs[self._tensors :]
        ctx.save_for_backward(*map(results.__getitem__, self._saved.values()), *tensors)
        if self._results > self._differentiable:
            ctx.mark_non_differentiable(*results[self._differentiable :])
        ctx.set_materialize_grads(False)

    def _run_and_save(self, ctx: Any, *args: Any) -> Any:
        self._save(ctx, args, output := self._run(self._write, args))
        return output

    @scope.hidden_from_dynamo
    def _vjp(self, is_traced: bool, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """`is_traced` says that the forward pass went through the dispatcher."""
        upstream, saved = gradients[: self._differentiable], ctx.saved_tensors
        results, tensors = saved[: len(self._saved)], list(saved[len(self._saved) :])
        for place, tensor in ctx.unread.items():
            tensors[place] = tensor
        needs, args = needed_gradients(ctx, tensors, 1), (*tensors, *ctx.options)
        if not (any(needs) and (present := [gradient for gradient in upstream if gradient is not None])):
            return (None,) * len(self._names)
        if is_transformed():
            made = self.composite_gradients(needs, upstream, args)
        elif not needs_dispatcher([*present, *saved]):
            if torch.is_grad_enabled():
                made = self.differentiable_gradients(needs, upstream, args)
            else:
                made = self.run_backward(needs, *upstream, *results, *args)
        elif (is_traced or torch.compiler.is_compiling()) and not torch.is_grad_enabled():
            made = self.backward_op(needs, *upstream, *results, *args)
        else:
            made = self.composite_gradients(needs, upstream, args)
        return *spread(made, needs), *[None] * len(ctx.options)
