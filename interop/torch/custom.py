"""A user's forward and backward functions as an operator of PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor
from torch.autograd import Function

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.ops.records import Named, Record

from ..custom import Definition, Names, in_record
from .precision import check_real, from_torch, to_torch
from .registration import Operator, is_transformed

_SCHEMA_TYPES = {float: "Scalar?", str: "str?", tuple: "SymInt[]?"}


class _FinalGradients(Function):
    """Gradients in a graph of their own, as `create_graph=True` asks, which only fails if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, definition: Definition, compute: Callable[[], Any], *tensors: Any) -> Any:
        ctx.definition = definition
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise ctx.definition.without_derivatives("a second derivative")


class _Custom(Operator):
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        first, *others = definition.operands
        parameters = [f"Tensor {first}", *[f"Tensor? {name}" for name in others]]
        parameters += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in definition.options.items()]
        super().__init__(definition.record, definition.name, ", ".join(parameters), self.composite)

    def composite(self, *args: Any) -> NoReturn:
        raise self._definition.without_derivatives("torch.func, forward mode or batched gradients")

    def operation(self, *args: Any) -> tuple[Record, Named]:
        return self.record, dict(zip(map(in_record, self._names), args, strict=True))

    def first_result(self, shape: Shape, *args: Any) -> Tensor:
        dtype = self.record.result_dtype(self.record.all_results[0], from_torch(args[0].dtype))
        return args[0].new_empty(shape, dtype=to_torch(dtype))

    def empty_gradient(self, index: int, *args: Any) -> Tensor:
        return args[index].new_empty(args[index].shape)

    def composite_gradients(self, needs: Sequence[bool], upstream: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        if is_transformed():
            self.composite()

        def compute() -> Sequence[Tensor]:
            made = self.op(*args) if self._saved else ()
            results = [(made,)[place] if isinstance(made, Tensor) else made[place] for place in self._saved.values()]
            return self.backward_op(needs, *upstream, *results, *args)

        return _FinalGradients.apply(self._definition, compute, *upstream, *args[: self._tensors])


def custom_op(
    forward: Callable[..., Any], backward: Callable[..., Any] | None = None, *, results: Names = "y", saved: Names = (),
    shapes: Callable[..., Any] | None = None, dtypes: Mapping[str, Any] | None = None, zero_results: bool = True,
    zero_gradients: bool = True,
) -> Any:  # fmt: skip
    """A differentiable function of tensors, from two functions that launch your kernels. See docs/operators.md.

    `forward(x, w, y, eps)` takes the operands, then the `results` and the `saved` arrays that it fills, and then the
    options. `backward(dy, x, w, dx, dw, eps)` takes any of those by name, and gradients by the name with a `d` before
    it. What they fill starts as zeros. If one writes every element, `zero_results=False` or `zero_gradients=False`
    saves that pass.

    A result has the first operand's shape and dtype, unless `shapes`, a function of operands and options, or `dtypes`
    say otherwise. The function that is returned takes the operands and the options, and its `op` is the operator in
    `torch.library`.
    """
    definition = Definition(forward, backward, results, saved, shapes, dtypes, zero_results, zero_gradients)
    operator, names = _Custom(definition), definition.operands
    places, is_single = tuple(map(definition.results.index, definition.returned)), len(definition.results) == 1

    def call(operands: Sequence[Any], options: Sequence[Any]) -> Any:
        for place, operand in enumerate(operands):
            if not isinstance(operand, Tensor) and (operand is not None or not place):
                raise definition.refuse_operand(names[place], operand, "a tensor")
        check_real(names[0], operands[0])
        made = operator(*operands, *definition.checked_options(options))
        if is_single:
            return made
        return made[places[0]] if len(places) == 1 else tuple([made[place] for place in places])

    function = definition.function(call)
    function.op = operator.op
    return function
