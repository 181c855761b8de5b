"""Element-wise activations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, shortcuts
from hotloop.kernels.core.checks import ActivationLike, Array, DType, Tensor
from hotloop.kernels.cpu import activation as cpu
from hotloop.kernels.cpu.activation import Activation

ACTIVATIONS = ("identity", *cpu.ACTIVATIONS)
_COST = 8  # instructions for a vector, between the cheapest activation and the dearest


class InputGradient(NamedTuple):
    dx: Array | None


def forward_address(function: Activation | None, dtype: DType) -> int:
    """What a kernel takes as its fused activation."""
    return 0 if function is None else function.forward.address(dtype)


def _unless_same(array: Array, out: Tensor | None) -> Array | None:
    """`array`, or None if `out` is that very array: an element-wise result may replace its operand."""
    if out is None:
        return array
    other = checks.view("out", out)
    same = (devices.address(other), other.shape, other.strides) == (devices.address(array), array.shape, array.strides)
    return None if same else array


@shortcuts.quick
def activate(x: Tensor, activation: ActivationLike, *, out: Tensor | None = None) -> Array:
    """Apply one of `ACTIVATIONS`, or a function written with `kernels.math`, to each element of `x`.

    `out` may be `x` itself.
    """
    x, function = checks.real("x", x), checks.activation(activation)
    out = checks.output(out, x, x.shape, x=_unless_same(x, out))
    order = layout.order_of(x)
    if function is None or devices.on_gpu(x):
        y = layout.empty(x.shape, x, order) if out is None else out
        if function is not None:
            return cuda.mapping.activate(function, x, y)
        return y if _unless_same(x, y) is None else layout.copy(x, y)
    y = layout.workplace(out, x.shape, x, order)
    cpu.apply.launch(
        x.dtype, layout.stream(x.nbytes, _COST), forward_address(function, x.dtype), layout.dense(x, order), y, x.size
    )
    return layout.deliver(y, out)


def through_activation(
    function: Activation, dy: Array, y: Array | None, get_input: Callable[[], Array], out: Array | None = None
) -> Array:
    """The gradient at an activation's input: from its output `y` where that will do, and else from `get_input()`."""
    if y is not None and function.backward_from_output is not None:
        routine, v = function.backward_from_output, y
    else:
        routine, v = function.backward, get_input()
    order = layout.order_of(v)
    dx = layout.workplace(out, v.shape, v, order)
    if devices.on_gpu(v):
        cuda.mapping.activate_backward(function, routine is not function.backward, v, dy, dx)
        return dx
    v, dy = layout.dense(v, order), layout.dense(dy, order)
    cpu.apply_backward.launch(v.dtype, layout.stream(v.nbytes, _COST), routine.address(v.dtype), v, dy, dx, v.size)
    return dx


@shortcuts.quick
def activate_backward(
    dy: Tensor,
    x: Tensor,
    activation: ActivationLike,
    *,
    y: Tensor | None = None,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `activate`. Giving its result `y` saves computing it again."""
    x, function = checks.real("x", x), checks.activation(activation)
    dy = checks.real("dy", dy, x, x.shape)
    y = None if y is None else checks.real("y", y, x, x.shape)
    (dx,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x, y=y)
    if not needs[0]:
        return InputGradient(None)
    if function is None:
        result = layout.copy(dy, layout.workplace(dx, x.shape, x, layout.order_of(x), accumulate))
    else:
        result = through_activation(function, dy, y, lambda: x, None if accumulate else dx)
    return InputGradient(layout.deliver(result, dx, accumulate))
