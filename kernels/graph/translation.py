"""From a recorded call of an operation to nodes. Each rule gets a call that the operation itself has checked."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.views import Slot, View, backend_of, symbols
from hotloop.kernels.formulas.activations import checked_activation
from hotloop.kernels.ops import copying, mapping, norm, pool
from hotloop.kernels.ops.activation import activate, activate_backward
from hotloop.kernels.ops.batch_norm import batch_norm, batch_norm_backward
from hotloop.kernels.ops.conv import conv, conv_backward
from hotloop.kernels.ops.conv_transpose import conv_transpose, conv_transpose_backward
from hotloop.kernels.ops.elementwise import elementwise
from hotloop.kernels.ops.matmul import matmul
from hotloop.kernels.ops.upsample import upsample

from . import build, nodes
from .contents import Contents, transposition
from .ir import Formula, Memory, Op, Value

_FORWARD_OF: dict[Any, Any] = {
    conv_backward: conv,
    conv_transpose_backward: conv_transpose,
    batch_norm_backward: batch_norm,
    norm.layer_norm_backward: norm.layer_norm,
    norm.rms_norm_backward: norm.rms_norm,
    norm.group_norm_backward: norm.group_norm,
}
_CONVOLUTIONS = conv, conv_transpose, conv_backward, conv_transpose_backward
_RESIZINGS = pool.max_pool, pool.avg_pool, upsample


class RecordedCall(NamedTuple):
    operation: Any
    arguments: dict[str, Any]  # by name, with the defaults
    results: Sequence[Any]  # views that no step writes; None for a gradient that is not needed
    convolution: Any  # the checked `Convolution`, if the operation is one


@dataclasses.dataclass(frozen=True, eq=False)
class Backward(Op):
    """A backward operation that writes the parameters' gradients to fixed memory. It gives a mark, and any dx."""

    has_effects = True
    operation: Any
    names: tuple[str, ...]  # of the inputs, as the operation's parameters
    options: dict[str, Any]
    gradients: Sequence[Any]
    order: Order  # of dx

    def reads_gaps(self, index: int) -> bool:
        return self.operation in _CONVOLUTIONS

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        out = memory.empty(outputs[1], self.order) if outputs[1:] else None, *self.gradients
        arrays = dict(zip(self.names, inputs, strict=False))
        self.operation(**arrays, **self.options, needs=[array is not None for array in out], out=out)
        return [None, out[0]][: len(outputs)]


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, View) and isinstance(b, View):
        return transposition(a, b) == layout.row_major(a.ndim)
    return not (isinstance(a, View) or isinstance(b, View)) and a == b


def _normalised_by_statistics(**arguments: Any) -> Any:
    return batch_norm(**arguments).y


def _follows_product(x: Value) -> bool:
    """Whether a value is the result of a product, or of an activation of that."""
    source = x.sources[0] if isinstance(x.op, nodes.Map) and len(x.sources) == 1 else x
    return isinstance(source.op, nodes.Conv | nodes.Matmul)


@functools.lru_cache(maxsize=256)
def _formula(function: Callable[..., Any], count: int) -> Formula:
    """One of an `Activation`'s functions, which never change."""
    return Formula(function, count)


class Translator:
    """Adds the nodes for calls to the graph of some `Contents`."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._graph, self._value = contents, contents.graph, contents.value
        self._makers: dict[Slot, RecordedCall] = {}
        self._rules: dict[Any, Callable[[RecordedCall], Sequence[Value | None]]] = {
            **dict.fromkeys(_FORWARD_OF, self._backward),
            **dict.fromkeys((norm.layer_norm, norm.rms_norm, norm.group_norm), self._norm),
            **dict.fromkeys((conv, conv_transpose), self._conv),
            **dict.fromkeys((conv_backward, conv_transpose_backward), self._conv_backward),
            **dict.fromkeys((elementwise, mapping.evaluate), self._elementwise),
            **dict.fromkeys(_RESIZINGS, self._resizing),
            matmul: self._matmul,
            batch_norm: self._batch_norm,
            activate: self._activate,
            activate_backward: self._activate_backward,
            copying.concatenate: self._concatenate,
        }

    def takes(self, operation: Any, arguments: dict[str, Any]) -> bool:
        """Whether a call can become nodes: a plain one, on arrays of one dtype, for a result that is new."""
        if operation not in self._rules or arguments.get("accumulate"):
            return False
        out, operands = arguments.get("out"), arguments.get("operands", ())
        if (out[0] if out is not None and operation in _FORWARD_OF else out) is not None:
            return False
        is_formula = operation in (elementwise, mapping.evaluate)
        if not all(is_formula and isinstance(operand, View | int | float) for operand in operands):
            return False
        views: list[Any] = symbols([value for name, value in arguments.items() if name != "out"])
        if not all(isinstance(view, View) and view.size and self._contents.is_readable(view) for view in views):
            return False
        if not all(view.slot.aligned and view.dtype == views[0].dtype and view.dtype.kind == "f" for view in views):
            return False
        if any(view.slot.device != view.slot.planner.device for view in views):  # the operation would upload it
            return False
        if operation in _CONVOLUTIONS or operation in _RESIZINGS:  # their nodes make channels-last results
            return (x := arguments["x"]).ndim > 2 and layout.image_order(x) == layout.channels_last(x.ndim)
        return operation is not matmul or arguments["a"].ndim >= arguments["b"].ndim == 2

    def add(self, call: RecordedCall) -> None:
        for view, value in zip(call.results, self._rules[call.operation](call), strict=False):
            if value is not None:
                self._contents.define(view, value)
                self._makers[view.slot] = call

    def _values(self, call: RecordedCall, *names: str) -> list[Any]:
        return [None if (view := call.arguments[name]) is None else self._value(view) for name in names]

    def _split(self, arguments: dict[str, Any], *left_out: str) -> tuple[dict[str, Value], dict[str, Any]]:
        """The values of the arrays among some arguments, and the other arguments."""
        kept = {name: given for name, given in arguments.items() if name not in ("out", *left_out)}
        arrays = {name: self._value(given) for name, given in kept.items() if isinstance(given, View)}
        return arrays, {name: given for name, given in kept.items() if name not in arrays}

    # Forward operations. An activation becomes a formula of its own, which fusion places.

    def _activated(self, call: RecordedCall, z: Value) -> Value:
        function = checked_activation(call.arguments["activation"])
        return z if function is None else build.elementwise(self._graph, _formula(function.value, 1), z)

    def _activate(self, call: RecordedCall) -> list[Value]:
        return [self._activated(call, *self._values(call, "x"))]

    def _elementwise(self, call: RecordedCall) -> list[Value]:
        operands = [self._value(v) if isinstance(v, View) else v for v in call.arguments["operands"]]
        return [build.elementwise(self._graph, call.arguments["formula"], *operands)]

    def _concatenate(self, call: RecordedCall) -> list[Value]:
        return [build.concatenate(self._graph, [*map(self._value, call.arguments["parts"])], call.arguments["axis"])]

    def _conv(self, call: RecordedCall) -> list[Value]:
        x, w, bias = self._values(call, "x", "w", "bias")
        z = build.convolve(self._graph, x, w, bias, call.convolution, call.operation is conv_transpose)
        return [self._activated(call, z)]

    def _matmul(self, call: RecordedCall) -> list[Value]:
        return [self._activated(call, build.matmul(self._graph, *self._values(call, "a", "b", "bias")))]

    def _resizing(self, call: RecordedCall) -> list[Value]:
        arrays, options = self._split(call.arguments)
        op = nodes.Call(call.operation, tuple(arrays), tuple(options.items()), nodes.channels_last)
        return [self._graph.apply(op, [*arrays.values()], call.results[0].shape)]

    def _norm(self, call: RecordedCall) -> list[Value]:
        (arrays, options), order = self._split(call.arguments, "activation"), layout.order_of(call.results[0])
        function = _normalised_by_statistics if call.operation is batch_norm else call.operation
        op = nodes.Norm(function, tuple(arrays), tuple(options.items()), lambda _: order)
        return [self._activated(call, self._graph.apply(op, [*arrays.values()], call.results[0].shape))]

    def _batch_norm(self, call: RecordedCall) -> list[Value]:
        """By given statistics, it is a formula where a product can take that on. Alone, its own kernel is faster."""
        x, weight, bias, mean, var = self._values(call, "x", "weight", "bias", "mean", "var")
        eps = float(call.arguments["eps"])
        if mean is not None and not _follows_product(x):
            return [*self._norm(call), mean, var]
        if mean is not None:
            z = build.normalise(self._graph, x, weight, bias, mean, var, eps)
        else:
            results = [Value(view.shape, view.dtype) for view in call.results]
            z, mean, var = self._graph.add(nodes.BatchNorm(eps), [x, weight, bias], results)
        return [self._activated(call, z), mean, var]

    # Backward operations.

    def _activation_gradient(self, arguments: dict[str, Any]) -> Value:
        """The gradient at an activation's input, which is needed as `x` only if the output `y` will not do."""
        function, dy = checked_activation(arguments["activation"]), self._value(arguments["dy"])
        if function is None:
            return dy
        from_output = arguments["y"] is not None and function.from_output
        formula = _formula(function.gradient if from_output else function.vjp, 2)
        return build.elementwise(self._graph, formula, self._value(arguments["y" if from_output else "x"]), dy)

    def _activate_backward(self, call: RecordedCall) -> list[Value]:
        return [] if call.results[0] is None else [self._activation_gradient(call.arguments)]

    def _with_later_activation(self, call: RecordedCall) -> dict[str, Any]:
        """A backward call's arguments, changed so that it also goes through the activation that followed its forward
        call, if nothing else has read that call's result.
        """
        arguments, later = call.arguments, self._makers.get(call.arguments["dy"].slot)
        if later is None or later.operation is not activate_backward or checked_activation(arguments["activation"]):
            return arguments
        axes, earlier = transposition(later.results[0], arguments["dy"]), self._makers.get(later.arguments["x"].slot)
        if axes is None or earlier is None or earlier.operation is not _FORWARD_OF[call.operation]:
            return arguments
        dy, z, y = (
            view if (view := later.arguments[name]) is None else view.transpose(axes) for name in ("dy", "x", "y")
        )
        forward = earlier.arguments | dict(zip(("mean", "var"), earlier.results[1:], strict=False))
        shared = forward.keys() & arguments.keys() - {"out"}
        if not (_is_same(z, earlier.results[0]) and all(_is_same(forward[name], arguments[name]) for name in shared)):
            return arguments
        return (
            arguments | {"dy": dy, "activation": later.arguments["activation"]} | ({"y": y} if "y" in arguments else {})
        )

    def _add_backward(
        self, call: RecordedCall, arrays: dict[str, Value], options: dict[str, Any], dx: View | None
    ) -> list[Value]:
        gradients, results = call.results[1:], [] if dx is None else [Value(dx.shape, dx.dtype)]
        written = [view for view in gradients if view is not None]
        self._contents.overwrite(written)
        op = Backward(call.operation, tuple(arrays), options, gradients, () if dx is None else layout.order_of(dx))  # type: ignore[arg-type]
        self._contents.add_fixed(op, [*arrays.values()], [view.slot for view in written], results)
        return results

    def _backward(self, call: RecordedCall) -> list[Value]:
        """A norm takes on the activation after it, since its kernel computes that one's input again at little cost."""
        return self._add_backward(call, *self._split(self._with_later_activation(call), "needs"), call.results[0])

    def _conv_backward(self, call: RecordedCall) -> list[Value]:
        """The data gradient becomes a node of its own, so that the formulas after it can be its epilogue.

        A call stays whole if it has to compute its result again, or takes a large batch through an activation in parts.
        """
        arguments, dy = call.arguments, call.arguments["dy"]
        is_large = backend_of(dy).conv.images_at_a_time(dy) < len(dy)
        for whole in [arguments, self._with_later_activation(call)] if is_large else [arguments]:
            if (function := checked_activation(whole["activation"])) is not None:
                is_cheap = whole["y"] is not None and function.from_output
                if (is_large and is_cheap) or (whole is arguments and not is_cheap):
                    return self._add_backward(call, *self._split(whole, "needs"), call.results[0])
        dz = self._activation_gradient(arguments)
        arrays, options = self._split(arguments, "needs", "dy", "y", "activation", "bias")
        if any(view is not None for view in call.results[1:]):
            self._add_backward(call, arrays | {"dy": dz}, options, None)
        if call.results[0] is None:
            return []
        return [build.convolve(self._graph, dz, arrays["w"], None, call.convolution, call.operation is conv_backward)]
