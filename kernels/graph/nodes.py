"""The operations of a graph that compute. Each plans itself by calling `kernels.ops` with views."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from hotloop.kernels.core import layout, packing
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS
from hotloop.kernels.ops import batch_norm, conv, conv_chain, matmul, sums
from hotloop.kernels.ops.epilogue import MixedOperands

from .ir import Formula, Memory, Op, Value


def significant(order: Order, shape: Shape) -> Order:
    """A memory order without the axes of length 1, whose places in it mean nothing."""
    return tuple([axis for axis in order if shape[axis] > 1])


def prevailing_order(arrays: Sequence[Any], shape: Shape) -> Order:
    """The order that most of the arrays of this shape have. Those that the graph has made itself settle a tie."""
    votes, orders = collections.Counter[Order](), {}
    for array in arrays:
        if array.shape == shape and all(step or n == 1 for n, step in zip(shape, array.strides, strict=True)):
            order = layout.order_of(array)
            orders[key := significant(order, shape)] = order
            votes[key] += 2 if array.slot.nbytes is None else 3
    if votes:
        return orders[votes.most_common(1)[0][0]]
    return layout.channels_last(len(shape)) if len(shape) > 3 else layout.row_major(len(shape))


@dataclasses.dataclass(frozen=True)
class Map(Op):
    """An element-wise formula, whose inputs broadcast to the output. Any of them may have 16 bits, and so may that."""

    formula: Formula
    must_round: bool = False  # whether its result is a cast to 16 bits, so that no other formula may take it in

    def reads_gaps(self, index: int) -> bool:
        return True

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        order = prevailing_order(inputs, outputs[0].shape)
        out = memory.empty(outputs[0], order)
        backend_of(out).elementwise.evaluate(self.formula.source, inputs, [], [out], order)
        return [out]


@dataclasses.dataclass(frozen=True)
class Sum(Op):
    """The sum over the axes that have length 1 in the output. That of 16-bit values is float32."""

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        return [sums.reduce_to(inputs[0], outputs[0].shape)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Host(Op):
    """An operation that can apply a formula to its first result. That formula's operands follow its three inputs."""

    epilogue: Formula | None = None

    def takes(self, operands: Sequence[Value], result: Value) -> bool:
        """Whether its kernel reads such operands, for such a result, without a pass of their own."""
        return not operands


def _is_addressable(operand: Value, shape: Shape, axis: int) -> bool:
    """Whether an operand is as large as the result, or varies along one axis at the most."""
    lengths = (1,) * (len(shape) - operand.ndim) + operand.shape
    return lengths == shape or operand.size == lengths[axis]


def _has_only_vectors(operands: Sequence[Any], result: Value) -> bool:
    return all(operand.size < result.size for operand in operands)


@dataclasses.dataclass(frozen=True)
class Conv(Host):
    """A convolution of (x, w, bias). If it is `transposed`, it is the data gradient of `problem`."""

    weights = (1,)
    problem: Convolution
    transposed: bool = False

    def reads_gaps(self, index: int) -> bool:
        return index == 0

    def takes(self, operands: Sequence[Value], result: Value) -> bool:
        return len(operands) <= MOST_OPERANDS and all(_is_addressable(v, result.shape, 1) for v in operands)

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (x, w, bias, *operands), (y,) = inputs, outputs
        out = memory.empty(y, layout.channels_last(y.ndim), _has_only_vectors(operands, y))
        call = conv.Call(x, *packing.unwrap("w", w, x), self.problem, self.transposed)
        return [call.forward(bias, self.epilogue, MixedOperands(operands), out)]


@dataclasses.dataclass(frozen=True)
class ConvChain(Op):
    """Convolutions that each read the one before. After x come the weights, bias and operands of each in turn."""

    convs: tuple[Conv, ...]
    counts: tuple[int, ...]  # of each one's inputs

    @property
    def weights(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(1 + sum(self.counts[:i]) for i in range(len(self.counts)))

    def reads_gaps(self, index: int) -> bool:
        return index == 0

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        stages = []
        for op, first, count in zip(self.convs, self.weights, self.counts, strict=True):
            (w, bias, *operands), axes = inputs[first : first + count], op.problem.axes
            window = [a.stride for a in axes], [(a.before, a.after) for a in axes], [a.dilation for a in axes]
            stages.append(conv_chain.Stage(w, bias, *window, op.problem.groups, op.epilogue, MixedOperands(operands)))
        out = memory.empty(outputs[0], layout.channels_last(outputs[0].ndim))
        return [conv_chain.conv_chain(inputs[0], stages, out=out)]


@dataclasses.dataclass(frozen=True)
class ConvWeightGradient(Op):
    """The gradients of a `Conv` for w and the bias, from (x, dy, w). Of w, only the layout is used."""

    problem: Convolution
    transposed: bool = False

    def reads_gaps(self, index: int) -> bool:
        return True

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        (x, dy, w), needs = inputs, [False, *map(memory.is_needed, outputs)]
        dw = memory.empty(outputs[0], layout.order_of(w), True) if needs[1] else None
        dbias = memory.empty(outputs[1], (0,)) if needs[2] else None
        call = conv.Call(x, w, None, self.problem, self.transposed)
        return call.backward(dy, None, None, (), None, needs, (None, dw, dbias), False)[1:]


@dataclasses.dataclass(frozen=True)
class Matmul(Host):
    """The product of (a, b, bias), which are matrices or batches of them."""

    weights = (1,)

    def reads_gaps(self, index: int) -> bool:
        return index < 2

    def takes(self, operands: Sequence[Value], result: Value) -> bool:
        return len(operands) <= MOST_OPERANDS and all(_is_addressable(v, result.shape, -1) for v in operands)

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        a, b, bias, *operands = inputs
        adapts = bias is None and self.epilogue is None and not isinstance(b, packing.PackedView)
        out = memory.empty(outputs[0], layout.row_major(outputs[0].ndim), adapts)
        return [matmul.matmul(a, b, bias, activation=self.epilogue, operands=MixedOperands(operands), out=out)]


@dataclasses.dataclass(frozen=True)
class BatchNorm(Host):
    """Batch norm of (x, weight, bias) by the batch's own statistics. It gives y, the mean and the biased variance."""

    eps: float

    def reads_gaps(self, index: int) -> bool:
        return True

    def takes(self, operands: Sequence[Value], result: Value) -> bool:
        return [(operand.shape, operand.dtype) for operand in operands] in ([], [(result.shape, result.dtype)])

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        x, weight, bias, *operands = inputs
        out = memory.empty(outputs[0], layout.image_order(x))
        if operands:
            return batch_norm.batch_norm_with_operand(x, weight, bias, operands[0], self.eps, self.epilogue, out)
        return batch_norm.batch_norm(x, weight, bias, eps=self.eps, activation=self.epilogue, out=out)


def channels_last(x: Array) -> Order:
    return layout.channels_last(x.ndim)


@dataclasses.dataclass(frozen=True)
class Call(Op):
    """Any other operation that takes `out`. A backward function takes `needs` too, and all but dx are vectors."""

    function: Callable[..., Any]
    names: tuple[str, ...]  # of the inputs, as the function's parameters
    options: tuple[tuple[str, Hashable], ...]
    order: Callable[[Array], Order]  # that in which the kernel writes its first result, given x or else the first input
    is_backward: bool = False

    def reads_gaps(self, index: int) -> bool:
        return self.order in (channels_last, layout.image_order)

    def _arguments(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(self.options) | dict(zip(self.names, inputs, strict=True))

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        arguments = self._arguments(inputs)
        order = self.order(arguments.get("x", inputs[0]))
        if not self.is_backward:
            return [self.function(**arguments, out=memory.empty(outputs[0], order))]
        needs = [*map(memory.is_needed, outputs)]
        outs = [memory.empty(v, order if v is outputs[0] else (0,)) if memory.is_needed(v) else None for v in outputs]
        return self.function(**arguments, needs=needs, out=outs)


@dataclasses.dataclass(frozen=True)
class Norm(Call, Host):
    """A norm of (x, weight, bias) within each example, whose function takes an activation."""

    def _arguments(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return super()._arguments(inputs) | {"activation": self.epilogue}


@dataclasses.dataclass(frozen=True)
class Foreign(Op):
    """A call that the framework makes itself, between two stages. It takes and returns the framework's own objects."""

    call: Callable[..., Sequence[Any]] = dataclasses.field(compare=False)
    key: Hashable  # which tells it from calls that compute something else
    has_effects: bool = False
    may_be_kept: bool = True
    # For a profile: the name of the framework's operator, if it is one, and why our kernels do not run it.
    name: str | None = dataclasses.field(default=None, compare=False)
    reason: str | None = dataclasses.field(default=None, compare=False)
